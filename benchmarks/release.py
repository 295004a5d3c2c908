"""This checkout's speed beside another's, on a datastore that the other one builds.

git worktree add ../released 34616fe
python -m benchmarks.release beside ../released BLIMP_FOLDER WORK_FOLDER

Each side runs in its own process, in float32, and loading the model is not timed.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

import knn_pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HELD_OUT_PAIRS = 50
CONTROL_ROWS = 2_000
app = typer.Typer()


@app.command(hidden=True)
def side(task: str, work: Path, inputs: int, base_model: str | None = None) -> None:
    """One side's part. It uses only what every release has, and audits no effects, since the first has none."""
    texts, store = json.loads((work / "texts.json").read_text())[:inputs], work / "store"
    if task == "prepare":
        settings = json.loads((work / "settings.json").read_text())
        knn_pipeline.Datastore.build(work / "rows.csv", label_columns="phenomenon", out=store, **settings)
        return print("{}")
    explain, verdicts = knn_pipeline.load(store), None
    explain(texts[:8])
    began = time.perf_counter()
    if task == "audit":
        options = {"base_model": base_model} | ({"effects": False} if hasattr(knn_pipeline, "discover") else {})
        (found,) = knn_pipeline.audit({"text": texts}, datastore=store, control_rows=CONTROL_ROWS, **options).values()
        verdicts = {
            name: [test and test.verdict and test.verdict.outcome for test in (one.robustness, one.importance)]
            for name, one in {"datastore": found, **found.controls}.items()
        }
    elif task == "build":
        settings = json.loads((work / "settings.json").read_text())
        settings |= {"model": explain.model, "tokenizer": explain.tokenizer}
        knn_pipeline.Datastore.build(work / "rows.csv", label_columns="phenomenon", **settings)
    else:
        explain(texts)
    print(json.dumps({"seconds": time.perf_counter() - began, "verdicts": verdicts}))


@app.command()
def beside(
    other: Path,
    blimp: Path,
    work: Path,
    model: str = MODEL,
    base_model: Annotated[str | None, typer.Option(help="The checkpoint before fine-tuning, for the audit.")] = None,
    layer: int = 4,
    stored_pairs: Annotated[int, typer.Option(help="How many pairs of each of the 67 paradigms to store.")] = 75,
    sentences: int = 512,
    audited: int = 300,
    rounds: Annotated[int, typer.Option(help="Turns at explaining. Building and auditing get one.")] = 3,
    only: Annotated[list[str] | None, typer.Option(help="bulk, build or audit. Repeat it for several.")] = None,
) -> None:
    """The datastore has the kNN paper's settings: a block's first token, k = 16 and a temperature of 1."""
    from knn_pipeline.corpora.acceptability import load_blimp

    def run(checkout: Path, task: str, inputs: int) -> dict:
        command = [sys.executable, "-P", __file__, "side", task, work, str(inputs)]
        command += ["--base-model", base_model] if base_model else []
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))

    if not (work / "store").exists():
        work.mkdir(parents=True, exist_ok=True)
        rows = load_blimp(blimp, max_pair_id=HELD_OUT_PAIRS + stored_pairs).to_pandas().sample(frac=1, random_state=0)
        rows[rows.pair_id >= HELD_OUT_PAIRS].to_csv(work / "rows.csv", index=False)
        (work / "texts.json").write_text(json.dumps(rows.text[rows.pair_id < HELD_OUT_PAIRS].tolist()))
        settings = {"model": model, "layer": layer, "site": "ffn_output", "pooling": "first", "precision": "exact"}
        (work / "settings.json").write_text(json.dumps(settings | {"k": 16, "temperature": 1.0}))
        run(other, "prepare", 0)
    tasks = {"bulk": (sentences, rounds), "build": (8, 1), "audit": (audited, 1)}
    for task in only or tasks:
        inputs, turns = tasks[task]
        pairs = [[run(one, task, inputs) for one in (other, Path(__file__).parents[1])] for _ in range(turns)]
        ratio = median(theirs["seconds"] / ours["seconds"] for theirs, ours in pairs)
        print(
            json.dumps({"task": task, "times_faster": ratio, "other": pairs[-1][0], "this": pairs[-1][1]}), flush=True
        )


if __name__ == "__main__":
    app()
