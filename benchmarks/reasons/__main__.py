"""python -m benchmarks.reasons PART... --data FOLDER --work FOLDER

`--data` holds `cebab/`, `banking77/`, `unfair_tos/` and `asap_zh/`. `--work` keeps the models' outputs, so a run that
was stopped goes on quickly. The texts in this folder are model-written.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.reasons import long_texts, unknown
from benchmarks.remembering import remember_in

PARTS = {
    "example": unknown.example,
    "cebab": unknown.cebab,
    "banking": unknown.banking,
    "one-complaint": long_texts.one_complaint,
    "search": long_texts.search,
    "deciding": partial(long_texts.search, deciding=True),
    "contracts": long_texts.contracts,
    "chinese": long_texts.chinese,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    remember_in(arguments.work / "outputs")
    for part in arguments.parts:
        print(json.dumps({part: PARTS[part](arguments.data)}), flush=True)
