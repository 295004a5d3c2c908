"""e-SNLI (Camburu, Rocktäschel, Lukasiewicz and Blunsom, NeurIPS 2018): sentence pairs, labels and rationales."""

import logging
from dataclasses import replace
from pathlib import Path

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)

HUB_ID = "esnli/esnli"
NAMES = ("esnli", HUB_ID)
LABELS = ("entailment", "neutral", "contradiction")
"""In the order of the Hub's ids."""

_SPELLINGS = {
    "id": ("id", "pairID"),
    "premise": ("premise", "Sentence1"),
    "hypothesis": ("hypothesis", "Sentence2"),
    "label": ("label", "gold_label"),
    "rationale": ("rationale", "explanation_1"),
}


def has_esnli_columns(table: Table) -> bool:
    return all(any(map(table.has, _SPELLINGS[column])) for column in ("premise", "hypothesis"))


def esnli_files(folder: Path, split: str) -> list[Path]:
    """A split's files under the authors' names (`esnli_train_1.csv`), or under plain ones (`train.jsonl.gz`)."""
    stems = ("dev", "validation") if split in ("dev", "validation") else (split,)
    patterns = [pattern for stem in stems for pattern in (f"esnli_{stem}*.csv*", f"{stem}.*", f"*_{stem}.*")]
    return next((found for pattern in patterns if (found := sorted(folder.glob(pattern)))), [])


def read_esnli(source: TableSource, split: str) -> Table:
    """A split from the Hub or from a folder, as `standard_esnli` gives it."""
    folder = Path(source.source)
    if not folder.is_dir():
        # The main branch holds a loading script, which `datasets` no longer runs.
        revision = source.revision or "refs/convert/parquet"
        split = "validation" if split == "dev" else split
        return standard_esnli(read_table(replace(source, source=HUB_ID, revision=revision, split=split)))
    if not (files := esnli_files(folder, split)):
        raise DataError(f"{folder} has no e-SNLI split {split!r}: expected esnli_{split}.csv or {split}.jsonl in it.")
    return standard_esnli(*(read_table(replace(source, source=file, split=None)) for file in files), drop_blank=True)


def standard_esnli(*tables: Table, drop_blank: bool = False) -> Table:
    """The rows under the names id, premise, hypothesis, label and rationale, as far as they have such columns.

    The published files have a few rows with a blank cell. They are left out, and counted, if `drop_blank` is set or
    the columns bear the published names.
    """
    columns: dict[str, list[str | None]] = {}
    for table in tables:
        for name, spellings in _SPELLINGS.items():
            if found := next(filter(table.has, spellings), None):
                columns.setdefault(name, []).extend(table.texts(found))
    if "label" in columns:
        by_id = {str(number): label for number, label in enumerate(LABELS)}
        columns["label"] = [by_id.get(label or "", label) for label in columns["label"]]
    name, rows = tables[0].name, range(sum(map(len, tables)))
    kept = list(rows)
    if drop_blank or tables[0].has("explanation_1"):
        kept = [row for row in rows if all(cells[row] for cells in columns.values())]
    if len(kept) < len(rows):
        logger.warning("%s: left out %d of %d rows that have a blank cell.", name, len(rows) - len(kept), len(rows))
    numbers = [table.row_number(row) for table in tables for row in range(len(table))]
    cells = {column: [values[row] for row in kept] for column, values in columns.items()}
    return Table(cells, name=name, row_numbers=[numbers[row] for row in kept])
