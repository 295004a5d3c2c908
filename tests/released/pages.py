"""The reports and discoveries that releases have saved.

At a release, `python -m tests.released.pages COMMIT` writes one of each, as a page and as JSON. Those of earlier
releases never change.
"""

import gzip
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pandas

from tests.analysis.report.reviews import FAULT, reviews, trained
from tests.helpers import command

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def write(commit):
    trained(Path("model"), FAULT)
    pandas.DataFrame(reviews(480, seed=1)).to_csv("stored.csv", index=False)
    pandas.DataFrame(reviews(180, seed=2)).to_csv("inputs.csv", index=False)
    command("build stored.csv --model model --label-column reason --out store")
    commands = {
        "reports": "report inputs.csv --datastore store --gold-column gold --slice-column shop",
        "discoveries": "discover inputs.csv --model model --gold-column gold",
    }
    for kind, line in commands.items():
        (FIXTURES / kind).mkdir(exist_ok=True)
        for suffix in ("html", "json"):
            command(f"{line} --out {kind}.{suffix}")
            saved = Path(f"{kind}.{suffix}").read_bytes().replace(bytes(Path.cwd()) + b"/", b"")
            (FIXTURES / kind / f"{commit}.{suffix}.gz").write_bytes(gzip.compress(saved, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write(sys.argv[1])
