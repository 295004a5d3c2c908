"""A language model judges grammar, and is explained by BLiMP's phenomena (Warstadt et al., 2020).

The key is the model's state at the end of the prompt, before it has written anything.
"""

from pathlib import Path

import pandas as pd
import typer
from huggingface_hub import snapshot_download

import knn_pipeline

PROMPT = 'Is this sentence grammatical? Answer Yes or No.\n"{text}"'


def sentences(folder: Path | None, pairs: int) -> pd.DataFrame:
    """The first pairs of each paradigm, from the Hub or from a folder of the authors' files, a sentence a row."""
    if folder is None:
        files = sorted(Path(snapshot_download("nyu-mll/blimp", repo_type="dataset")).rglob("*.parquet"))
        tables = [pd.read_parquet(file).head(pairs) for file in files]
    else:
        tables = [pd.read_json(file, lines=True, nrows=pairs) for file in sorted(folder.glob("*.jsonl*"))]
    blimp = pd.concat(tables).rename_axis("number").reset_index().rename_axis("pair").reset_index()
    phenomenon = blimp["linguistics_term"].replace("s-selection", "argument_structure")
    good = blimp.assign(text=blimp["sentence_good"], phenomenon="ACCEPTABLE")
    return pd.concat([good, blimp.assign(text=blimp["sentence_bad"], phenomenon=phenomenon)])


def main(data: Path | None = None, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", chat: bool = True) -> None:
    rows = sentences(data, pairs=18)
    store = knn_pipeline.Datastore.build(
        rows[rows["number"] >= 4],
        model=model,
        label_columns=["phenomenon"],
        null_label="ACCEPTABLE",
        group_column="pair",
        prompt=PROMPT,
        chat=chat,
        candidate_labels=["Yes", "No"],
    )
    text = "The mothers of Cheryl does bake."
    knn_pipeline.show(knn_pipeline.load(store)(text), text, neighbors=3)

    figures = knn_pipeline.evaluate(rows[rows["number"] < 4], datastore=store)["phenomenon"]
    print(store.label_sets["phenomenon"]["settings"])
    for name in ("accuracy", "ece", "brier", "agreement"):
        print(f"{name}: {figures[name]:.3f} (baseline {figures['baseline'][name]:.3f})")


if __name__ == "__main__":
    typer.run(main)
