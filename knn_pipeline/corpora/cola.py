"""CoLA (Warstadt, Singh and Bowman, 2018): sentences judged acceptable or not."""

import os
from pathlib import Path
from typing import Literal

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.source import TableSource

HUB_ID = "nyu-mll/glue"
LABELS = ("unacceptable", "acceptable")

_FILES = {"train": ["in_domain_train.tsv"], "validation": ["in_domain_dev.tsv", "out_of_domain_dev.tsv"]}


def load_cola(
    source: str | os.PathLike[str] | None = None, *, split: Literal["train", "validation"] = "train"
) -> pa.Table:
    """The columns `text` and `label` (one of `LABELS`): 8,551 rows to train on, or the 1,043 of both dev sets.

    Args:
        source: The folder of the authors' three TSV files. By default, the Hub.
    """
    if source is None:
        table = read_table(TableSource(HUB_ID, config="cola", split=split), columns=["sentence", "label"])
        return pa.table({"text": table.texts("sentence"), "label": table.texts("label")})
    rows = []
    for name in _FILES[split]:
        table = read_table(TableSource(Path(source) / name, delimiter="\t", header=False, quoting="none"))
        for i, (label, text) in enumerate(zip(table.texts("2"), table.texts("4"), strict=True)):
            if label not in ("0", "1"):
                raise DataError(f"{table.name}, row {table.row_number(i)}: CoLA's labels are 0 and 1, not {label!r}.")
            rows.append({"text": text, "label": LABELS[int(label)]})
    return pa.Table.from_pylist(rows)
