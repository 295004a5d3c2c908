"""Reads inputs from a user's table, by the columns of a datastore."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR
from knn_pipeline.tables.reader import Data, iter_table
from knn_pipeline.tables.table import Table
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)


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
    data: Data,
    columns: Columns,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    batch_rows: int = 8_192,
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


def overridden(columns: Columns, **given: str | None) -> tuple[Columns, list[str]]:
    """A datastore's columns with the options that are not None, and the names that a table must then have."""
    changes = {option: value for option, value in given.items() if value is not None}
    return columns.model_copy(update=changes), [name for option, name in changes.items() if option != "label_separator"]
