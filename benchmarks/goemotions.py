"""GoEmotions (Demszky et al., ACL 2020): Reddit comments labelled with emotions."""

import os
from pathlib import Path
from typing import Literal

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.source import TableSource

HUB_ID = "google-research-datasets/go_emotions"

# The authors' grouping by sentiment, without their ambiguous emotions and "neutral".
_POSITIVE = "admiration amusement approval caring desire excitement gratitude joy love optimism pride relief"
_NEGATIVE = "anger annoyance disappointment disapproval disgust embarrassment fear grief nervousness remorse sadness"
_SENTIMENTS = dict.fromkeys(_POSITIVE.split(), "positive") | dict.fromkeys(_NEGATIVE.split(), "negative")


def load_goemotions(
    source: str | os.PathLike[str] | None = None, *, split: Literal["train", "validation", "test"] = "train"
) -> pa.Table:
    """The comments that have exactly one emotion, a positive or a negative one: `text`, `emotion` and `sentiment`.

    Args:
        source: The folder of the authors' TSV files and `emotions.txt`. By default, the Hub.
    """
    if source is None:
        table = read_table(TableSource(HUB_ID, config="simplified", split=split), columns=["text", "labels"])
        texts, emotions = table.texts("text"), table.labels("labels")
    else:
        texts, emotions = _read_folder(Path(source), "dev" if split == "validation" else split)
    return pa.Table.from_pylist(
        [
            {"text": text, "emotion": labels[0], "sentiment": _SENTIMENTS[labels[0]]}
            for text, labels in zip(texts, emotions, strict=True)
            if len(labels) == 1 and labels[0] in _SENTIMENTS
        ]
    )


def _read_folder(folder: Path, split: str) -> tuple[list[str | None], list[tuple[str, ...]]]:
    names = {str(i): name for i, name in enumerate(read_table(folder / "emotions.txt").values("text"))}
    table = read_table(TableSource(folder / f"{split}.tsv", delimiter="\t", header=False))
    try:
        return table.texts("1"), [tuple(names[i] for i in ids) for ids in table.labels("2", separator=",")]
    except KeyError as error:
        raise DataError(f"{table.name} has the label id {error}, which emotions.txt does not list.") from None
