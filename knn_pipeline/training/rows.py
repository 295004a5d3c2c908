"""The rows that a classifier learns from and is measured on."""

import logging
from itertools import compress

import numpy as np

from knn_pipeline.errors import DataError
from knn_pipeline.search.identity import form_hashes
from knn_pipeline.tables import Data, LabelMerger, read_table
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)

LabelledTexts = list[tuple[TextInput, str]]


def read_rows(data: Data, text_column: str, pair_column: str | None, merger: LabelMerger) -> LabelledTexts:
    table = read_table(data, columns=filter(None, [text_column, pair_column, merger.column]))
    pairs = table.texts(pair_column) if pair_column else [None] * len(table)
    cells = zip(table.texts(text_column), pairs, merger(table.labels(merger.column)), strict=True)
    rows = []
    for i, (text, pair, labels) in enumerate(cells):
        if len(labels) > 1:
            raise DataError(f"{table.name}, row {table.row_number(i)}: expected one label, but got {list(labels)}.")
        if text and labels:
            rows.append((TextInput(text, pair), labels[0]))
    merger.notify()
    if not rows:
        raise DataError(f"{table.name} has no row with both {text_column!r} and {merger.column!r} filled in.")
    if len(rows) < len(table):
        logger.warning("Left out %d rows of %s that have no text or no label.", len(table) - len(rows), table.name)
    return rows


def class_names(rows: LabelledTexts, held_out: LabelledTexts, column: str) -> list[str]:
    labels = sorted({label for _, label in rows})
    if len(labels) < 2:
        raise DataError(
            f"Expected two or more labels in {column!r} (label_column= or --label-column), but got {labels}."
        )
    if unknown := sorted({label for _, label in held_out}.difference(labels)):
        raise DataError(
            f"eval_data= (--eval-data) has labels that no training row has: {unknown[:5]}. Rename or drop them."
        )
    return labels


def unseen(evaluation: LabelledTexts, training: LabelledTexts) -> LabelledTexts:
    """The evaluation rows that are no copy or near-copy of a training row. The others would flatter the model."""
    is_seen = np.isin(*(form_hashes([one for one, _ in side]) for side in (evaluation, training)))
    if evaluation and is_seen.all():
        raise DataError(
            "Expected eval_data= (--eval-data) to hold rows that the model is not trained on, but all of its texts "
            "are among the training rows. Name another table or split."
        )
    if is_seen.any():
        logger.warning("Left out %d evaluation rows that are copies or near-copies of training rows.", is_seen.sum())
    return list(compress(evaluation, ~is_seen))
