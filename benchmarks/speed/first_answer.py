"""How long a new process takes to its first answer, with the built-in example. The model is already downloaded."""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import knn_pipeline
from benchmarks.speed.timing import race
from benchmarks.speed.workload import Workload
from knn_pipeline.registration import EXAMPLE_MODEL

_ASK = "from transformers import pipeline; pipeline({})('It came the next day. After two weeks the motor burned out.')"
_OURS = "import knn_pipeline; " + _ASK.format("'knn-explanation'")
_STOCK = _ASK.format(f"'text-classification', model={EXAMPLE_MODEL!r}")


def measure(work: Workload) -> dict[str, Any]:
    """Every run has an empty `KNN_PIPELINE_CACHE`. The example keeps nothing there, so a later run is no quicker."""
    # pip compiles what it installs, but not a checkout.
    compileall.compile_dir(Path(knn_pipeline.__file__).parent, quiet=1)

    def run(code: str) -> None:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"KNN_PIPELINE_CACHE": cache}
            subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, env=environment)

    run(_STOCK)
    timed = race({"stock": lambda _: run(_STOCK), "ours": lambda _: run(_OURS)}, rounds=3 * work.options.rounds)
    return timed.to_json() | {"times_text_classification": timed.speedup("stock", over="ours")}
