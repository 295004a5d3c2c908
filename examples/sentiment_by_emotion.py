"""A sentiment model, explained by the emotions of GoEmotions (Demszky et al., 2020).

All 43,410 training comments are stored. One with several emotions splits its vote among them.
"""

from pathlib import Path

import pandas as pd
import typer

import knn_pipeline

HUB = "google-research-datasets/go_emotions"


def comments(folder: Path | None, split: str):
    """From the Hub, or from a folder of the authors' files, whose labels are ids such as "3,10"."""
    if folder is None:
        return knn_pipeline.TableSource(HUB, config="simplified", split=split)
    names = (folder / "emotions.txt").read_text().split()
    rows = pd.read_csv(folder / f"{split}.tsv", sep="\t", names=["text", "ids", "id"], dtype=str, na_filter=False)
    return rows.assign(labels=[[names[int(i)] for i in ids.split(",")] for ids in rows["ids"]])


def main(data: Path | None = None, model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> None:
    store = knn_pipeline.Datastore.build(
        comments(data, "train"), model=model, label_columns=["labels"], null_label="neutral"
    )
    text = "I can't believe they cancelled it, I was so looking forward to this."
    knn_pipeline.show(knn_pipeline.load(store)(text), text, neighbors=3)

    figures = knn_pipeline.evaluate(comments(data, "test"), datastore=store)["labels"]
    print(store.label_sets["labels"]["settings"])
    for name in ("accuracy", "ece", "brier", "agreement"):
        print(f"{name}: {figures[name]:.3f} (baseline {figures['baseline'][name]:.3f})")


if __name__ == "__main__":
    typer.run(main)
