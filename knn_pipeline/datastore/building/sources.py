"""The rows that a build starts from or that `add` brings: a user's labelled table, or another datastore's rows."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.datastore.building.reading import TableBatch, read_batches
from knn_pipeline.datastore.building.requests import merge_requests, no_label_column, per_set, suggested_columns
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import Columns, RequestedSettings
from knn_pipeline.datastore.storage.rows import (
    SPANS,
    TEXT,
    TEXT_PAIR,
    Rows,
    defining_column,
    label_cells,
    model_labelled_column,
    spans_column,
)
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.options import PerSet
from knn_pipeline.tables.cells import common_schema, conformed, to_arrow
from knn_pipeline.tables.labels import LabelMerger, mark, spans_in
from knn_pipeline.tables.reader import Data, iter_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels
from knn_pipeline.types import BACKGROUND_LABEL, SUGGESTED_PREFIX

logger = logging.getLogger(__name__)

_MOST_SHEET_ROWS = 65_536

# The column in which the sheet of `discover` names the table that its rows came from, so that `select` can avoid it.
SOURCE_TABLE = "source_table"
_SOURCE_NAME = re.compile(r" #[0-9a-f]{16}$")
_BATCH_ROWS = 65_536
# Where toxic_spans, Prodigy and Label Studio keep spans, if the label column itself has none.
_SPAN_COLUMNS = ("spans", "annotations")
_LABELS = pa.list_(pa.string())


@dataclass(frozen=True)
class Source:
    """Rows to encode, with the choices that come along with them."""

    rows: Rows
    columns: Columns
    requests: dict[str, RequestedSettings]
    null_labels: dict[str, str] = field(default_factory=dict)
    name: str | None = None

    @classmethod
    def of_table(cls, data: Data, label_columns: Sequence[str], columns: Columns, null_label: PerSet[str]) -> "Source":
        """Without `label_columns`, the label sets are those for which the table has suggestions."""
        required = [name for name in (columns.text, columns.text_pair, *label_columns, columns.group) if name]
        source_name = _public_name(data)
        if not label_columns:
            data, label_columns = _with_suggested_columns(data, columns)
        if taken := {TEXT, TEXT_PAIR}.intersection([*label_columns, *columns.fields]):
            raise KnnPipelineError(
                f"A datastore keeps its inputs as {TEXT!r} and {TEXT_PAIR!r}, so no label column or kept column can "
                f"be called {taken.pop()!r}. Rename that column, or leave it out."
            )
        mergers = {name: LabelMerger(name) for name in label_columns}
        named = per_set("null_label", null_label, label_columns)
        rows = read_rows(data, columns, mergers, required=[*required, *columns.fields], null_labels=named)
        _notify_of_one_hot_columns(rows, label_columns)
        requests = dict.fromkeys(label_columns, RequestedSettings())
        return cls(rows, columns, requests, suggested_null_labels(rows, label_columns), source_name)

    @classmethod
    def of_datastore(
        cls, contents: DatastoreContents, label_columns: Sequence[str], given: Columns | None = None
    ) -> "Source":
        """The same rows, groups and null labels. Settings that were given stay, and the rest are tuned again."""
        if given not in (None, Columns()):
            raise KnnPipelineError(
                "A datastore's rows come with their own text, group and kept columns and their labels already split. "
                "Leave out those options, or build from the original table."
            )
        label_sets, rows, columns = contents.choose(label_columns or None), contents.rows, contents.info.columns
        names = dict.fromkeys([*rows.text_columns, *(label_set.name for label_set in label_sets), *columns.fields])
        marks = (
            column(one.name) for one in label_sets for column in (model_labelled_column, defining_column, spans_column)
        )
        names |= dict.fromkeys(name for name in (*marks, SOURCE_TABLE) if name in rows.table.column_names)
        return cls(
            replace(rows.unasked(), table=rows.table.select(list(names))),
            columns,
            {label_set.name: label_set.requested for label_set in label_sets},
            null_labels_of(label_sets),
            contents.info.source,
        )

    def with_settings(self, **settings: object) -> "Source":
        return replace(self, requests=merge_requests(self.requests, **settings))

    def with_null_labels(self, null_label: PerSet[str], background: Data | None) -> "Source":
        names = list(self.requests)
        null_labels = self.null_labels | per_set("null_label", null_label, names)
        if background is None:
            return replace(self, null_labels=null_labels)
        null_labels = dict.fromkeys(names, BACKGROUND_LABEL) | null_labels
        rows = with_background(self.rows, background, self.columns, null_labels, names)
        return replace(self, rows=rows, null_labels=null_labels)


def _notify_of_one_hot_columns(rows: Rows, label_columns: Sequence[str]) -> None:
    marks = [name for name in label_columns if all(mark(label) is not None for label in rows.labels(name).names)]
    if len(marks) > 1:
        logger.warning(
            "The columns %s hold zeros and ones, and each becomes a label set of its own. To make one label set of "
            "them, set one_hot= (--one-hot), as in --one-hot reason=%s --label-column reason.",
            *(marks, ",".join(marks)),
        )


def _with_suggested_columns(data: Data, columns: Columns) -> tuple[Table, list[str]]:
    """The table, read once since it may be a stream, and each X for which it has a column "suggested_X"."""
    batches = iter_table(data, optional=[columns.text], batch_rows=_MOST_SHEET_ROWS)
    table = next(batches)
    names = suggested_columns(table)
    if not names or next(batches, None) is not None:
        raise no_label_column(table)
    return table, names


def null_labels_of(label_sets: Sequence[LabelSet]) -> dict[str, str]:
    return {label_set.name: label_set.null_label for label_set in label_sets if label_set.null_label is not None}


def _public_name(data: Data) -> str | None:
    """A Hub id, or a file's name without its folder: the name goes on a card that may be published."""
    location = data.source if isinstance(data, TableSource) else data
    if not isinstance(location, str | os.PathLike) or location == "-":
        return None
    return Path(location).name if Path(location).expanduser().exists() else str(location)


def read_rows(
    data: Data,
    columns: Columns,
    mergers: Mapping[str, LabelMerger],
    *,
    required: Sequence[str],
    null_labels: Mapping[str, str] | None = None,
    label_all: Mapping[str, str] | None = None,
) -> Rows:
    """The rows that have a text and at least one label. Large tables go to the cache batch by batch.

    Where the table has a column "suggested_X", it fills the blank cells of X, which are then marked as model-labelled.

    Args:
        mergers: One per label set.
        null_labels: What "no reason" stands for in a table with suggestions, by label set.
        label_all: Labels that every row gets, by label set, in place of reading any.
    """
    tables, identities, unlabelled, name = [], [], 0, "the table"
    optional = [*mergers, *(SUGGESTED_PREFIX + column for column in mergers), *columns.fields]
    optional += [*_SPAN_COLUMNS, *map(spans_column, mergers)]
    for batch in read_batches(data, columns, required=required, optional=optional, batch_rows=_BATCH_ROWS):
        name = batch.table.name
        labels, marks = {}, {}
        for column, merge in mergers.items():
            cells = (
                batch.labels(column, columns.label_separator)
                if label_all is None
                else [(label_all[column],)] * len(batch.inputs)
            )
            if label_all is None and batch.table.has(SUGGESTED_PREFIX + column):
                null_label = (null_labels or {}).get(column, BACKGROUND_LABEL)
                cells = _with_null_label(cells, null_label)
                suggested = _with_null_label(
                    batch.labels(SUGGESTED_PREFIX + column, columns.label_separator), null_label
                )
                marks[column] = [bool(offer and not cell) for cell, offer in zip(cells, suggested, strict=True)]
                cells = [cell or offer for cell, offer in zip(cells, suggested, strict=True)]
            labels[column] = merge(cells)
        kept = np.array([any(row) for row in zip(*labels.values(), strict=True)], bool)
        unlabelled += int((~kept).sum())
        if kept.any():
            tables.append(_spilled(_stored_table(batch, columns, labels, marks, kept)))
            identities.append(batch.identity[np.flatnonzero(kept)])
    if not tables:
        raise DataError(
            f"Expected rows with a text and a label in {list(mergers)}, but {name} has none. "
            "Check the text and label columns (--text-column, --label-column)."
        )
    if unlabelled:
        logger.warning("Skipped %s row(s) of %s that have no label at all.", f"{unlabelled:,}", name)
    for merger in mergers.values():
        if columns.label_separator is None and label_all is None:
            merger.check_unsplit()
        merger.notify()
    rows = Rows.unanswered(_joined(tables, list(mergers)), RowIdentity.joined(identities))
    for column in mergers:
        if marked := int(rows.model_labelled(column).sum()):
            logger.warning(
                "%s row(s) have no label in %r, so they take the one in %r. They are marked as model-labelled.",
                *(f"{marked:,}", column, SUGGESTED_PREFIX + column),
            )
    return rows


def suggested_null_labels(rows: Rows, label_sets: Sequence[str]) -> dict[str, str]:
    """The null label of each set that came with suggestions, and has rows with no reason."""
    return {
        name: label
        for name in label_sets
        if model_labelled_column(name) in rows.table.column_names
        and (label := KnownLabels(rows.labels(name).names).find(BACKGROUND_LABEL))
    }


def appended(rows: Rows, more: Rows, label_sets: Sequence[str]) -> Rows:
    return rows.followed_by(more.identity, _joined([rows.table, more.table], label_sets))


def with_background(
    rows: Rows, data: Data, columns: Columns, null_labels: Mapping[str, str], label_sets: Sequence[str]
) -> Rows:
    """`rows` and then the ordinary rows of `data` under the null labels, less those that are labelled already."""
    mergers = {name: LabelMerger(name, rows.labels(name).names) for name in label_sets}
    ordinary = read_rows(data, columns, mergers, required=(), label_all=null_labels)
    known = np.flatnonzero(np.isin(ordinary.identity.plain_forms, rows.identity.plain_forms))
    if len(known):
        logger.warning("Skipped %s background row(s) whose text has a label already.", f"{len(known):,}")
    return appended(rows, ordinary.without(known), label_sets)


def _with_null_label(cells: Sequence[tuple[str, ...]], null_label: str) -> list[tuple[str, ...]]:
    """In a sheet with suggestions, "no reason" stands for the null label, whoever typed it and however."""
    no_reason = KnownLabels([BACKGROUND_LABEL])
    return [tuple(null_label if no_reason.find(label) else label for label in cell) for cell in cells]


def _spans(batch: TableBatch, column: str, labels: list[tuple[str, ...]]) -> list[list[tuple[int, int, str]]]:
    """Each row's spans of its own labels. A row with a span that does not fit its text gets none."""
    sources = [
        batch.table.values(name) for name in (column, spans_column(column), *_SPAN_COLUMNS) if batch.table.has(name)
    ]
    found, misfits = [], []
    for position, one, own in zip(batch.positions, batch.inputs, labels, strict=True):
        spans = next(filter(None, (spans_in(cells[position], one.text) for cells in sources)), [])
        spans = [(start, end, name) for start, end, label in spans if (name := KnownLabels(own).find(label))]
        fits = all(start >= 0 for start, _, _ in spans)
        found.append(spans if fits else [])
        misfits += [] if fits else [batch.table.row_number(position)]
    if misfits:
        logger.warning(
            "%s: spans of %r lie outside their texts on the row(s) %.200s, so those labels stand for the whole row.",
            *(batch.table.name, column, misfits),
        )
    return found


def _stored_table(
    batch: TableBatch,
    columns: Columns,
    labels: Mapping[str, list[tuple[str, ...]]],
    marks: Mapping[str, list[bool]],
    kept: NDArray[np.bool_],
) -> pa.Table:
    inputs, positions = list(compress(batch.inputs, kept)), list(compress(batch.positions, kept))
    stored = {TEXT: pa.array([text for text, _ in inputs], pa.string())}
    if columns.text_pair:
        stored[TEXT_PAIR] = pa.array([pair for _, pair in inputs], pa.string())
    for name, rows in labels.items():
        stored[name] = label_cells(list(compress(rows, kept)))
        if not columns.text_pair and any(spans := list(compress(_spans(batch, name, rows), kept))):
            stored[spans_column(name)] = pa.array(spans, SPANS)
    for name, marked in marks.items():
        stored[model_labelled_column(name)] = pa.array(compress(marked, kept), pa.bool_())
    for name in columns.fields:
        if name not in stored:
            values = batch.table.values(name) if batch.table.has(name) else [None] * len(batch.table)
            stored[name] = to_arrow([values[position] for position in positions])
    if SOURCE_TABLE not in stored and batch.table.has(SOURCE_TABLE):
        cells = batch.table.shown(SOURCE_TABLE)
        # A user's own column of this name is not stored.
        if any(sources := [cells[i] if _SOURCE_NAME.search(cells[i] or "") else None for i in positions]):
            stored[SOURCE_TABLE] = pa.array(sources, pa.string())
    return pa.table(stored)


def _spilled(table: pa.Table) -> pa.Table:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(pa.py_buffer(Blob.spilled([memoryview(sink.getvalue())]).data)).read_all()


def _joined(tables: list[pa.Table], label_sets: Sequence[str]) -> pa.Table:
    """Join tables whose columns may differ in type: labels become lists, and irreconcilable fields become text."""
    for name in label_sets:
        for i, table in enumerate(tables):
            if table[name].type != _LABELS and any(other[name].type == _LABELS for other in tables):
                lists = pa.array([label and [label] for label in table[name].to_pylist()], _LABELS)
                tables[i] = table.set_column(table.column_names.index(name), name, lists)
    schema = common_schema(tables)
    marks = [
        one.name for one in schema if one.name in map(model_labelled_column, label_sets) and one.type == pa.bool_()
    ]
    filled = {
        table.field(name) for table in tables for name in table.column_names if table[name].null_count < len(table)
    }
    for name in {one.name for one in filled if one.type != schema.field(one.name).type == pa.string()}:
        logger.warning("The values of the kept column %r are of mixed types, so all are stored as text.", name)
    joined = pa.concat_tables(conformed(table, schema) for table in tables)
    return pa.table({name: joined[name].fill_null(False) if name in marks else joined[name] for name in schema.names})
