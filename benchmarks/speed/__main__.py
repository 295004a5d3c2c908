"""Time explaining, building and searching, beside their baselines.

    python -m benchmarks.speed --datastore STORE --blimp BLIMP --out speed.json

STORE holds rows of BLiMP past the first 50 pairs of a paradigm, keyed by a BERT-like classifier. Contenders take
turns within one process; times are medians, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import logging
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets

from benchmarks.speed import encoding, searching
from benchmarks.speed.timing import hardware, race
from benchmarks.speed.workload import Workload
from knn_pipeline.errors import KnnPipelineError


def command_help(work: Workload) -> dict[str, Any]:
    """`knn-explain --help` in a new process, beside starting Python."""
    commands = {"python": ["-c", "pass"], "help": ["-m", "knn_pipeline", "--help"]}
    calls = {
        name: lambda _, arguments=arguments: subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True
        )
        for name, arguments in commands.items()
    }
    return race(calls, rounds=2 * work.options.rounds + 1).to_json()


PARTS: dict[str, Callable[[Workload], dict[str, Any]]] = {
    "bulk": encoding.bulk,
    "single": encoding.single,
    "agreement": encoding.agreement,
    "build": encoding.build,
    "captum": encoding.captum,
    "search": searching.search,
    "help": command_help,
    "large": searching.large,
}


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, but got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--datastore", required=True, help="the datastore's folder")
    add("--model", help="its model's folder, if that has moved")
    add("--blimp", help="BLiMP's folder, or one table of its pairs (default: the Hub)")
    add("--label-set", help="the label set to explain by (default: the first)")
    add("--device", help="default: the first accelerator")
    add("--out", type=Path, help="a JSON file, written again after each part")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="default: all but large")
    add("--build-layers", nargs="+", type=_count, default=[11, 4], metavar="N", help="default: 11 4")
    add("--large-folder", type=Path, help="where the large datastore is kept, and found by a later run")
    for flag, default, text in (
        ("--rounds", 3, "turns of each contender"),
        ("--sentences", 512, "sentences explained in bulk"),
        ("--singles", 48, "sentences explained one at a time"),
        ("--agreement-sentences", 6_700, "sentences on which fast and exact are compared"),
        ("--build-rows", 10_000, "rows built into a datastore"),
        ("--captum-rows", 256, "rows that Captum searches"),
        ("--queries", 500, "vectors searched for"),
        ("--large-factor", 10, "how many times larger the large datastore is"),
        ("--held-out-pairs", 50, "pairs of each paradigm that the datastore lacks"),
    ):
        add(flag, type=_count, default=default, metavar="N", help=f"{text} (default: {default})")
    return parser


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    options = _parser().parse_args(arguments)
    work = Workload(options)
    results = {"hardware": hardware(work.encoder.device), "work": work.to_json()}
    for name in options.only:
        print(f"Timing {name}", file=sys.stderr, flush=True)
        results[name] = PARTS[name](work)
        if options.out:
            options.out.parent.mkdir(parents=True, exist_ok=True)
            options.out.write_text(_as_json(results) + "\n", encoding="utf-8")
    print(_as_json(results))
    return results


def _as_json(results: dict[str, Any]) -> str:
    """With four significant digits, which is more than a timing has."""
    return json.dumps(json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}")), indent=1)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    # Each small build would warn of rare labels.
    logging.getLogger("knn_pipeline.datastore.building").setLevel(logging.ERROR)
    try:
        main()
    except KnnPipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
