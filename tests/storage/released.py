"""The datastores that releases have written, and the model behind them.

When the format's version rises, `python -m tests.storage.released` writes that version's fixtures. Those of earlier
versions never change.
"""

import json
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from knn_pipeline import Datastore, load
from knn_pipeline.datastore.building.holdout import KeySpace
from knn_pipeline.datastore.building.tuning import Sweep
from knn_pipeline.datastore.storage.manifest import FORMAT_VERSION
from knn_pipeline.types import Representation
from tests.reviews import reviews
from tests.tiny_models import tiny_classifier

FIXTURES = Path(__file__).parents[1] / "fixtures"
INPUTS = ["the parcel was late and slow", {"text": "cheap box", "text_pair": "the dog broke it"}]
JOINED = (Representation(2, "ffn_input", "mean"), Representation(1, "ffn_output", "first"))


def joining():
    """While this is entered, tuning chooses joined keys, which on a tiny model it seldom would."""
    return mock.patch.object(Sweep, "screen", lambda *_: [KeySpace(JOINED, "whiten")])


@torch.no_grad()
def formula_model():
    """Weights from a formula, which no change of a library's random numbers or initialisation can move."""
    model, tokenizer = tiny_classifier(hidden_size=16)
    for name, weight in model.named_parameters():
        steps = np.arange(weight.numel(), dtype=np.int64) + zlib.crc32(name.encode()) % 10_007
        values = (steps**2 * 7_919 % 10_007) / 10_007 - 0.5 + name.endswith("LayerNorm.weight")
        weight.copy_(torch.from_numpy(values).reshape(weight.shape))
    return {"model": model, "tokenizer": tokenizer}


def write(folder, index):
    """Pairs, groups, a kept column, a null label, blank and multiple labels, a projection, and rows added later."""
    rows = reviews(64)
    for row in rows:
        number = row["number"]
        row |= {"second": "説明 007" if number % 5 == 0 else None, "group": number // 2}
        row["mood"] = [] if number % 7 == 0 else [row["mood"], "loud"][: 1 + (number % 3 == 0)]
    store = Datastore.build(
        rows[:60],
        **formula_model(),
        label_columns=["reason", "mood"],
        text_pair_column="second",
        group_column="group",
        keep_columns=["number"],
        null_label={"reason": "nothing"},
        layer={"reason": 1, "mood": 2},
        pooling="mean",
        projection={"mood": "lda"},
        index=index,
        precision="exact",
        source="Made-up reviews",
        license="apache-2.0",
    )
    store.add(rows[60:])
    save(store, folder)


def write_joined(folder):
    """Joined and half-whitened keys, rows of two passages, model-labelled rows, and a removed row."""
    rows = [
        {
            "text": f"{first['text']}. {second['text'].capitalize()}.",
            "suggested_reason" if first["number"] % 4 else "reason": sorted({first["reason"], second["reason"]}),
        }
        for first, second in zip(reviews(40), reviews(40, seed=1), strict=True)
    ]
    with joining():
        store = Datastore.build(rows, **formula_model(), label_columns="reason", precision="exact", embedder="model")
    store.remove(3)
    save(store, folder)


def save(store, folder):
    store.save_pretrained(folder, overwrite=False)
    (folder / ".knn-lock").unlink(missing_ok=True)
    expected = {"label_sets": store.label_sets, "rows": store.to_dataset().to_list(), "results": load(store)(INPUTS)}
    folder.with_suffix(".json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for kind in ("exact", "graph"):
        write(FIXTURES / f"format-{FORMAT_VERSION}" / kind, kind)
    write_joined(FIXTURES / f"format-{FORMAT_VERSION}" / "joined")
