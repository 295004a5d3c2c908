"""A user's table as inputs, by the columns of a datastore, and the rows that a build or `add` takes from a source."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pipeline.datastore.building.requests import no_label_column, per_set, suggested_columns
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.storage.rows import (
    SPANS,
    TEXT,
    TEXT_PAIR,
    Answers,
    Rows,
    defining_column,
    label_cells,
    model_labelled_column,
    spans_column,
)
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.options import PerSet
from knn_pipeline.tables.cells import Column, as_list, common_schema, conformed
from knn_pipeline.tables.labels import LabelMerger, mark, spans_in
from knn_pipeline.tables.reader import Data, iter_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels, listing
from knn_pipeline.types import BACKGROUND_LABEL, SUGGESTED_PREFIX, TextInput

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
class TableBatch:
    """The rows of `table` that have a text: their `positions` in it, their inputs and their identities."""

    table: Table
    positions: list[int]
    inputs: list[TextInput]
    identity: RowIdentity

    def labels(self, column: str, separator: str | None) -> list[tuple[str, ...]]:
        """Each input's labels as typed. A table without the column is unlabelled."""
        if not self.table.has(column):
            return [()] * len(self.inputs)
        cells = self.table.labels(column, separator=separator)
        return [cells[position] for position in self.positions]


def read_batches(
    data: Data, columns: Columns, *, required: Sequence[str] = (), optional: Sequence[str] = (), batch_rows: int = 8_192
) -> Iterator[TableBatch]:
    """Read inputs by `columns`, and report the rows without text once all are read.

    `columns` may be a datastore's own, so `text` and `text_pair` stand in where the table lacks those names. The
    group column may be missing too, unless it is `required`.
    """
    wanted = [columns.text, TEXT, columns.text_pair, columns.text_pair and TEXT_PAIR, columns.group, *optional]
    blank, first_blank = 0, ""
    for table in iter_table(data, columns=required, optional=[name for name in wanted if name], batch_rows=batch_rows):
        texts = table.texts(_either(table, columns.text, TEXT))
        nothing: list[str | None] = [None] * len(table)
        pairs = table.texts(_either(table, columns.text_pair, TEXT_PAIR)) if columns.text_pair else nothing
        groups = table.texts(columns.group) if columns.group and table.has(columns.group) else nothing
        inputs = {i: TextInput(text, pairs[i]) for i, text in enumerate(texts) if text is not None}
        if len(inputs) < len(table):
            first_blank = first_blank or f"{table.name}, row {table.row_number(texts.index(None))}"
            blank += len(table) - len(inputs)
        identity = RowIdentity.of(list(inputs.values()), [groups[position] for position in inputs])
        yield TableBatch(table, list(inputs), list(inputs.values()), identity)
    if blank:
        logger.warning("Skipped %s row(s) without text. The first is %s.", f"{blank:,}", first_blank)


def _either(table: Table, name: str, standard: str) -> str:
    return standard if not table.has(name) and table.has(standard) else name


def columns_of(options: Mapping[str, Any], usual: Columns | None = None) -> tuple[Columns, list[str]]:
    """The `usual` columns with those that a verb's options name, and the names that a table must then have."""
    given = {name: options.get(f"{name}_column") for name in ("text", "text_pair", "group")}
    named = [name for name in (*given.values(), options.get("gold_column")) if name is not None]
    given["label_separator"] = options.get("label_separator")
    changes = {name: value for name, value in given.items() if value is not None}
    return (usual or Columns()).model_copy(update=changes), named


def rows_of_table(
    data: Data, names: Sequence[str], columns: Columns, null_label: PerSet[str]
) -> tuple[Rows, tuple[str, ...]]:
    """The rows and their label sets. Without `names`, those are the sets for which the table has suggestions."""
    required = [name for name in (columns.text, columns.text_pair, *names, columns.group, *columns.fields) if name]
    if not names:  # The table is read once, since it may be a stream.
        batches = iter_table(data, optional=[columns.text], batch_rows=_MOST_SHEET_ROWS)
        data = sheet = next(batches)
        if not (names := suggested_columns(sheet)) or next(batches, None) is not None:
            raise no_label_column(sheet)
    if taken := {TEXT, TEXT_PAIR}.intersection([*names, *columns.fields]):
        raise KnnPipelineError(
            f"A datastore keeps its inputs as {TEXT!r} and {TEXT_PAIR!r}, so no label column or kept column can "
            f"be called {taken.pop()!r}. Rename that column, or leave it out."
        )
    rows = read_rows(data, columns, list(map(LabelMerger, names)), per_set("null_label", null_label, names), required)
    if len(marks := [name for name in names if None not in map(mark, rows.labels(name).names)]) > 1:
        logger.warning(
            "The columns %s hold zeros and ones, and each becomes a label set of its own. To make one label set of "
            "them, set one_hot= (--one-hot), as in --one-hot reason=%s --label-column reason.",
            *(listing(marks), ",".join(marks)),
        )
    return rows, tuple(names)


def rows_of_datastore(contents: DatastoreContents, names: Sequence[str]) -> Rows:
    """The same rows for another model, without the columns of other label sets than these."""
    rows, others = contents.rows, contents.label_sets.keys() - set(names)
    theirs = {column(name) for name in others for column in (str, model_labelled_column, defining_column, spans_column)}
    dropped = theirs.intersection(rows.table.column_names).difference(contents.info.columns.fields)
    return replace(rows.unasked(), table=rows.table.drop_columns(list(dropped)))


def null_labels_of(rows: Rows, names: Sequence[str], before: DatastoreContents | None) -> dict[str, str]:
    """Those that the label sets had `before`, or else "no reason" where a set came with that among its suggestions."""
    suggested = (name for name in names if model_labelled_column(name) in rows.table.column_names)
    found = {name: KnownLabels(rows.labels(name).names).find(BACKGROUND_LABEL) for name in suggested}
    earlier = {name: before.label_sets[name].null_label for name in names} if before else {}
    return {name: label for name in names if (label := earlier.get(name) or found.get(name))}


def public_name(data: Data | None) -> str | None:
    """A Hub id, or a file's name without its folder: the name goes on a card that may be published."""
    location = data.source if isinstance(data, TableSource) else data
    if not isinstance(location, str | os.PathLike) or location == "-":
        return None
    return Path(location).name if Path(location).expanduser().exists() else str(location)


def read_rows(
    data: Data,
    columns: Columns,
    mergers: Sequence[LabelMerger],
    null_labels: Mapping[str, str],
    required: Sequence[str] = (),
    ordinary: bool = False,
) -> Rows:
    """The rows that have a text and at least one label. Large tables go to the cache batch by batch.

    Args:
        mergers: One per label set.
        ordinary: Whether every row gets the null labels, in place of any that the table has.
    """
    names, tables, identities, unlabelled, where = [merge.column for merge in mergers], [], [], 0, "the table"
    optional = [*names, *(SUGGESTED_PREFIX + name for name in names), *columns.fields]
    optional += [*_SPAN_COLUMNS, *map(spans_column, names)]
    for batch in read_batches(data, columns, required=required, optional=optional, batch_rows=_BATCH_ROWS):
        table, positions, where = batch.table, batch.positions, batch.table.name
        stored: dict[str, Column] = {TEXT: [one.text for one in batch.inputs]}
        stored |= {TEXT_PAIR: [one.text_pair for one in batch.inputs]} if columns.text_pair else {}
        for merge in mergers:
            stored |= _label_columns(batch, merge, columns, null_labels.get(merge.column, BACKGROUND_LABEL), ordinary)
        kept = np.flatnonzero(np.any([list(map(bool, as_list(stored[name]))) for name in names], axis=0))
        fields = {name: table.values(name) if table.has(name) else [None] * len(table) for name in columns.fields}
        if SOURCE_TABLE not in fields and table.has(SOURCE_TABLE):  # A user's own column of this name is not stored.
            sources = [cell if _SOURCE_NAME.search(cell or "") else None for cell in table.shown(SOURCE_TABLE)]
            fields |= {SOURCE_TABLE: sources} if any(sources) else {}
        stored |= {name: [cells[i] for i in positions] for name, cells in fields.items() if name not in stored}
        unlabelled += len(positions) - len(kept)
        if len(kept):
            tables.append(_spilled(Table(stored).take(kept.tolist()).arrow))
            identities.append(batch.identity[kept])
    if not tables:
        raise DataError(
            f"Expected rows with a text and a label in {listing(names)}, but {where} has none.",
            "Check the text and label columns (--text-column, --label-column).",
        )
    if unlabelled:
        logger.warning("Skipped %s row(s) of %s that have no label at all.", f"{unlabelled:,}", where)
    rows = Rows.unanswered(_joined(tables, names), RowIdentity.joined(identities))
    for merge in mergers:
        if columns.label_separator is None and not ordinary:
            merge.check_unsplit()
        merge.notify()
        if marked := int(rows.model_labelled(merge.column).sum()):
            logger.warning(
                "%s row(s) have no label in %r, so they take the one in %r. They are marked as model-labelled.",
                *(f"{marked:,}", merge.column, SUGGESTED_PREFIX + merge.column),
            )
    return rows


def _label_columns(
    batch: TableBatch, merge: LabelMerger, columns: Columns, null_label: str, ordinary: bool
) -> dict[str, Column]:
    """A label set X with its spans and marks. A column "suggested_X" fills its blank cells, as model-labelled.

    In a sheet with suggestions, "no reason" stands for the null label, whoever typed it and however.
    """
    name, stored, no_reason = merge.column, dict[str, Column](), KnownLabels([BACKGROUND_LABEL])
    if ordinary:
        return {name: label_cells(merge([(null_label,)] * len(batch.inputs)))}
    cells = batch.labels(name, columns.label_separator)
    if batch.table.has(SUGGESTED_PREFIX + name):
        both = list(zip(cells, batch.labels(SUGGESTED_PREFIX + name, columns.label_separator), strict=True))
        stored[model_labelled_column(name)] = [bool(offer and not cell) for cell, offer in both]
        cells = [tuple(null_label if no_reason.find(one) else one for one in cell or offer) for cell, offer in both]
    cells = merge(cells)
    if not columns.text_pair and any(spans := _spans(batch, name, cells)):
        stored[spans_column(name)] = pa.array(spans, SPANS)
    return {name: label_cells(cells), **stored}


def appended(rows: Rows, more: Rows, label_sets: Sequence[str]) -> Rows:
    """`rows` and then `more`, which get new ids."""
    answers = Answers(rows.answers.names, np.concatenate([rows.answers.ids, np.full(len(more), -1)]))
    table, ids = _joined([rows.table, more.table], label_sets), np.r_[rows.ids, rows.next_id + np.arange(len(more))]
    return Rows(table, RowIdentity.joined([rows.identity, more.identity]), answers, ids, rows.next_id + len(more))


def with_background(rows: Rows, data: Data, columns: Columns, null_labels: Mapping[str, str]) -> Rows:
    """`rows` and then the ordinary rows of `data` under the null labels, less those that are labelled already."""
    mergers = [LabelMerger(name, rows.labels(name).names) for name in null_labels]
    ordinary = read_rows(data, columns, mergers, null_labels, ordinary=True)
    known = np.flatnonzero(np.isin(ordinary.identity.plain_forms, rows.identity.plain_forms))
    if len(known):
        logger.warning("Skipped %s background row(s) whose text has a label already.", f"{len(known):,}")
    return appended(rows, ordinary.without(known), list(null_labels))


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
    for name in (one.name for one in schema if one.type == pa.string()):
        parts = (table[name] for table in tables if name in table.column_names)
        if any(part.type != pa.string() and part.null_count < len(part) for part in parts):
            logger.warning("The values of the kept column %r are of mixed types, so all are stored as text.", name)
    joined = pa.concat_tables(conformed(table, schema) for table in tables)
    marks = {pa.field(model_labelled_column(name), pa.bool_()) for name in label_sets}
    return pa.table(
        {one.name: joined[one.name].fill_null(False) if one in marks else joined[one.name] for one in schema}
    )
