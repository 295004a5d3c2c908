"""How the time of `build`, `tune` and `check` grows with rows, equal texts and labels, on a tiny model.

python -m benchmarks.scaling [--rows 10000] [--only rows|equal|labels]

It prints seconds and ratios. Ten times the rows should take at most 12 times as long (20 for `check`), and 5,000 labels
at most 3 times as long as 100. With --cpu-time the seconds are the processor's, which others disturb less.
"""

import logging
import time
from collections.abc import Callable
from typing import Literal

import numpy as np
import typer

from knn_pipeline import Datastore, check_datastore
from knn_pipeline.views.terminal import print_json
from tests.tiny_models import tiny_classifier


def table(count: int, labels: int, equal: bool, words: list[str]) -> dict[str, list[str]]:
    """Texts of eight words, three of which depend on the label. With `equal`, every second text is "ok"."""
    random = np.random.default_rng(0)
    ids = random.permutation(count) % labels
    drawn = np.hstack(
        [random.integers(len(words), size=(labels, 3))[ids], random.integers(len(words), size=(count, 5))]
    )
    texts = [" ".join(words[word] for word in row) for row in random.permuted(drawn, axis=1).tolist()]
    return {
        "text": ["ok" if equal and row % 2 else text for row, text in enumerate(texts)],
        "reason": [f"reason {label}" for label in ids],
    }


def seconds(count: int, labels: int, equal: bool, clock: Callable[[], float]) -> dict[str, float]:
    model, tokenizer = tiny_classifier()
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha() and len(word) > 2)
    rows, times = table(count, labels, equal, words), [clock()]
    store = Datastore.build(rows, model=model, tokenizer=tokenizer, label_columns="reason", device="cpu")
    times.append(clock())
    store.tune()
    times.append(clock())
    check_datastore(store)
    times.append(clock())
    return dict(zip(("build", "tune", "check"), np.diff(times).round(2).tolist(), strict=True))


def main(rows: int = 10_000, only: Literal["rows", "equal", "labels"] | None = None, cpu_time: bool = False) -> None:
    logging.getLogger("knn_pipeline").setLevel(logging.ERROR)
    clock = time.process_time if cpu_time else time.perf_counter
    comparisons = {
        "rows": ((rows, 100, False), (10 * rows, 100, False)),
        "equal": ((rows, 100, True), (10 * rows, 100, True)),
        "labels": ((rows, 100, False), (rows, 5_000, False)),
    }
    seconds(100, 4, False, clock)  # The first call pays for imports.
    measured, results = {}, {}
    for name in [only] if only else comparisons:
        for case in comparisons[name]:
            measured[case] = measured.get(case) or seconds(*case, clock)
        small, large = (measured[case] for case in comparisons[name])
        ratios = {verb: round(large[verb] / small[verb], 1) for verb in small}
        results[name] = {"small": small, "large": large, "ratio": ratios}
    print_json(results)


if __name__ == "__main__":
    typer.run(main)
