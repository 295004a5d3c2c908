"""Text pairs: an NLI model over e-SNLI (Camburu et al., 2018), whose neighbours bring their written rationales."""

from pathlib import Path

import datasets
import pandas as pd
import typer

import knn_pipeline


def pairs(folder: Path | None, split: str, rows: int) -> pd.DataFrame:
    """From the Hub, or from a folder of `train.jsonl.gz` and `test.jsonl.gz` with a `rationale` column."""
    if folder is not None:
        return pd.read_json(folder / f"{split}.jsonl.gz", lines=True).sample(rows, random_state=0)
    hub = datasets.load_dataset("esnli/esnli", revision="refs/convert/parquet", split=split)
    sample = hub.shuffle(seed=0).select(range(rows)).to_pandas()
    return sample.assign(label=hub.features["label"].int2str(sample["label"]), rationale=sample["explanation_1"])


def main(data: Path | None = None, model: str = "facebook/bart-large-mnli", rows: int = 400) -> None:
    store = knn_pipeline.Datastore.build(
        pairs(data, "train", rows),
        model=model,
        text_column="premise",
        text_pair_column="hypothesis",
        label_columns=["label"],
        keep_columns=["rationale"],
        group_column="premise",
    )
    pair = {"text": "A man is asleep on a park bench.", "text_pair": "A man is running through the park."}
    knn_pipeline.show(knn_pipeline.load(store)(pair), pair, neighbors=3)

    figures = knn_pipeline.evaluate(pairs(data, "test", rows // 2), datastore=store)["label"]
    print(store.label_sets["label"]["settings"])
    for name in ("accuracy", "ece", "brier", "agreement"):
        print(f"{name}: {figures[name]:.3f} (baseline {figures['baseline'][name]:.3f})")


if __name__ == "__main__":
    typer.run(main)
