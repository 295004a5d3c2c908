"""python -m benchmarks.discovery PART --data FOLDER --work FOLDER

`--data` holds `banking77/`, `goemotions/` and `cebab/`. Encodings and models are kept in `--work` and used again.
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.discovery import cost, labelling, planted, shortcuts, whole_way
from benchmarks.discovery.data import Files

PARTS = {
    "planted": (planted.precision, 20),
    "properties": (planted.properties, 10),
    "random": (planted.false_alarms, 25),
    "shortcuts": (shortcuts.planted, 10),
    "aspects": (shortcuts.aspects, 1),
    "to-label": (labelling.accuracy, 3),
    "whole-way": (whole_way.errors_removed, 3),
    "time": (cost.beside_a_pass, 1),
    "growth": (cost.growth, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--table", action="append", default=[], help="Such as cebab, or 'cebab, sentiment'.")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--first-seed", type=int, default=1_000, help="The method was developed on seeds under 400.")
    given = parser.parse_args()
    measure, runs = PARTS[given.part]
    seeds = range(given.first_seed, given.first_seed + (given.runs or runs))
    results = pd.DataFrame(measure(Files(given.data, given.work, tuple(given.table)), seeds))
    results.to_csv(given.work / f"{given.part}.csv", index=False)
    print(results.groupby("of", sort=False).mean().round(3).to_string())
