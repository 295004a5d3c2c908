"""python -m benchmarks.cost --data FOLDER [--release CHECKOUT]

What an explanation by the built-in example costs, as ratios of times in one run, and where that time goes. Stock is
`text-classification` in batches of 32. The checkout of a release is timed in a process of its own, in the same rounds.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from transformers import pipeline

import knn_pipeline
from benchmarks.speed.timing import hardware, race
from knn_pipeline.explaining import explainer
from knn_pipeline.registration import EXAMPLE_MODEL

ROUNDS, REVIEWS, SINGLES, LONG_REVIEWS = 3, 64, 16, 4
NAMES = ["late delivery", "broke quickly", "good value"]
FIRST_ANSWER = (
    "{}from transformers import pipeline; pipeline({})('It came fast. After two weeks the motor burned out.')"
)
# Answers each line of JSON, which is a list of texts and the options for them.
WORKER = """
import json, sys, knn_pipeline
explain = knn_pipeline.load()
for texts, options in map(json.loads, sys.stdin):
    print(len(explain(texts, **options)), flush=True)
"""


def times(contenders: dict, texts: list[str]) -> dict[str, float]:
    """How many times as long the first contender takes as each of the others, and its milliseconds for a text."""
    for contender in contenders.values():
        contender(["Warm up. Then rest."])
    calls = {name: lambda _, contender=contender: contender(texts) for name, contender in contenders.items()}
    timed, (ours, *others) = race(calls, rounds=ROUNDS, items=dict.fromkeys(calls, len(texts))), contenders
    ratios = {f"times {name}": round(timed.speedup(name, over=ours), 2) for name in others}
    return {"ms": round(timed.milliseconds()[ours])} | ratios


def profile(explain, texts: list[str]) -> dict[str, float]:
    """The share of the time that each step takes."""
    seconds = Counter()

    def timed(name, function, *arguments, **options):
        start, result = time.perf_counter(), function(*arguments, **options)
        seconds[name] += time.perf_counter() - start
        return result

    keys, run = explainer.Explainer._sentence_keys, explainer.Explainer.run
    with (
        patch.object(explainer, "screen", partial(timed, "passages alone", explainer.screen)),
        patch.object(explainer, "ablate", partial(timed, "texts without a passage", explainer.ablate)),
        patch.object(explainer.Explainer, "_sentence_keys", lambda *given: timed("sentence encoder", keys, *given)),
        patch.object(explainer.Explainer, "run", lambda *given: timed("whole texts", run, *given)),
    ):
        timed("votes and results", explain, texts)
    seconds["votes and results"] -= seconds["whole texts"]
    seconds["whole texts"] -= sum(seconds.values()) - seconds["whole texts"] - seconds["votes and results"]
    return {name: round(spent / sum(seconds.values()), 2) for name, spent in seconds.items()}


def first_answers() -> dict[str, float]:
    """In a new process, with the models already downloaded."""
    compileall.compile_dir(Path(knn_pipeline.__file__).parent, quiet=1)  # as pip does for what it installs
    programs = {
        "stock": FIRST_ANSWER.format("", f"'text-classification', model={EXAMPLE_MODEL!r}"),
        "the example": FIRST_ANSWER.format("import knn_pipeline; ", "'knn-explanation'"),
        "names": FIRST_ANSWER.format("import knn_pipeline; ", f"'knn-explanation', reasons={NAMES}"),
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    calls = {name: lambda _, code=code: run([sys.executable, "-c", code]) for name, code in programs.items()}
    timed = race(calls, rounds=ROUNDS)
    return {f"{name}, times stock": round(timed.speedup("stock", over=name), 2) for name in list(programs)[1:]}


def in_checkout(checkout: Path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", WORKER], env=os.environ | {"PYTHONPATH": checkout}, **options
    )

    def explain(texts: list[str], **options) -> None:
        print(json.dumps([texts, options]), file=worker.stdin, flush=True)
        assert int(worker.stdout.readline()) == len(texts)

    return explain


def measure(data: Path, release: Path | None):
    explain, stock = knn_pipeline.load(), pipeline("text-classification", model=EXAMPLE_MODEL, batch_size=32)
    reviews = list(pd.read_csv(data / "cebab" / "dev.csv").text.sample(frac=1, random_state=0))
    plain, released = partial(explain, evidence="none"), release and in_checkout(release)
    long = [" ".join(reviews[REVIEWS + 9 * i : REVIEWS + 9 * i + 9]) for i in range(LONG_REVIEWS)]
    yield "hardware", hardware(explain.device)
    contenders = {"ours": explain, "stock": stock, "none": plain} | ({"release": released} if released else {})
    yield "reviews", times(contenders, reviews[:REVIEWS])
    yield "fast", times({"ours": partial(explain, precision="fast"), "stock": stock}, reviews[:REVIEWS])
    if released:
        yield "none", times({"ours": plain, "release": partial(released, evidence="none")}, reviews[: 4 * REVIEWS])
    yield "profile", profile(explain, reviews[:REVIEWS])
    singly = {name: lambda texts, one=one: list(map(one, texts)) for name, one in (("ours", explain), ("stock", stock))}
    yield "one review", times(singly, reviews[:SINGLES])
    yield "nine reviews joined", times({"ours": partial(explain, precision="fast"), "stock": stock}, long)
    yield "first answer", first_answers()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--release", type=Path)
    for title, figures in measure(**vars(parser.parse_args())):
        print(json.dumps({title: figures}), flush=True)
