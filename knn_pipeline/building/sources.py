"""What a build starts from: a labelled table, or the rows of another datastore."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from knn_pipeline.building.requests import PerSet, merge_requests, no_label_column, per_set, suggested_columns
from knn_pipeline.building.storing import SOURCE_TABLE, read_rows, suggested_null_labels, with_background
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.storage.manifest import Columns, Request
from knn_pipeline.storage.rows import TEXT, TEXT_PAIR, Rows, model_labelled_column
from knn_pipeline.tables import Data, LabelMerger, Table, TableSource, iter_table
from knn_pipeline.tables.labels import mark
from knn_pipeline.types import BACKGROUND_LABEL

logger = logging.getLogger(__name__)

_MOST_SHEET_ROWS = 65_536


@dataclass(frozen=True)
class Source:
    """Rows to encode, with the choices that come along with them."""

    rows: Rows
    columns: Columns
    requests: dict[str, Request]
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
        requests = dict.fromkeys(label_columns, Request())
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
        marks = (model_labelled_column(label_set.name) for label_set in label_sets)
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
