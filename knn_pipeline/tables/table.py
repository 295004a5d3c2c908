"""Rows in memory, with what a message needs to point at one."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import pyarrow as pa

from knn_pipeline import limits
from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables import exports
from knn_pipeline.tables.cells import Column, as_list, as_text, cell_text, json_ready, to_arrow
from knn_pipeline.tables.columns import find_column, missing_column
from knn_pipeline.tables.labels import ERROR_VALUE, is_one_hot, items_of, labels_of, marked, parsed
from knn_pipeline.text import fold

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Table:
    """A table, or a batch of its rows. Columns are found by name, ignoring case and spaces, or by number from 1.

    Attributes:
        arrow: The cells. Text formats give strings, with null for an empty cell; `ClassLabel` ids are names.
        name: What messages call the table.
        notices: What has been said of it. The batches of one table share this, so that each notice comes once.
        delimiter: That of the CSV file that it was read from, which a CSV file written from it has too.
    """

    def __init__(
        self,
        arrow: pa.Table,
        *,
        name: str = "the table",
        row_numbers: Sequence[int] | None = None,
        originals: Mapping[str, Sequence[object]] | None = None,
    ) -> None:
        self.arrow = arrow
        self.name = name
        self.notices: set[tuple[str, str]] = set()
        self.delimiter: str | None = None
        self._row_numbers = range(1, arrow.num_rows + 1) if row_numbers is None else row_numbers
        # An Arrow column has one type, which would turn the label 1 into 1.0 beside a 1.5.
        self._originals = originals or {}

    @classmethod
    def from_cells(
        cls, columns: Mapping[str, Sequence[object]], *, name: str, row_numbers: Sequence[int] | None = None
    ) -> Self:
        """From equally long lists of Python values, which may be of mixed types."""
        try:
            arrow = pa.table({column: to_arrow(cells) for column, cells in columns.items()})
        except DataError as error:
            raise DataError(f"{name}: {error}") from None
        mixed = {column: cells for column, cells in columns.items() if set(map(type, cells)) - {str, type(None)}}
        return cls(arrow, name=name, row_numbers=row_numbers, originals=mixed)

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={len(self)}, columns={self.column_names})"

    @property
    def column_names(self) -> list[str]:
        return list(self.arrow.column_names)

    def has(self, column: str) -> bool:
        return find_column(str(column), self.column_names, self.name) is not None

    def resolve(self, column: str) -> str:
        """The table's own name for a column."""
        names = self.column_names
        index = find_column(str(column), names, self.name)
        if index is None:
            raise missing_column(str(column), names, self.name)
        return names[index]

    def column(self, name: str) -> pa.ChunkedArray:
        return self.arrow.column(self.resolve(name))

    def cells(self) -> dict[str, Column]:
        """Every column as it was read, for writing it again."""
        columns = zip(self.column_names, self.arrow.columns, strict=True)
        return {name: self._originals.get(name, column) for name, column in columns}

    def row_number(self, i: int) -> int:
        """The line or row, counted from 1, at which the user finds row `i` of this batch."""
        return self._row_numbers[i]

    def slice(self, start: int, stop: int) -> "Table":
        return Table(
            self.arrow.slice(start, stop - start),
            name=self.name,
            row_numbers=self._row_numbers[start:stop],
            originals={column: cells[start:stop] for column, cells in self._originals.items()},
        )

    def with_columns(self, columns: Mapping[str, Sequence[object]]) -> "Table":
        """These columns take the place of those of the same name, or else follow the others."""
        new = Table.from_cells(columns, name=self.name)
        arrays = {name: table.arrow.column(name) for table in (self, new) for name in table.column_names}
        originals = {**self._originals, **columns}
        return Table(pa.table(arrays), name=self.name, row_numbers=self._row_numbers, originals=originals)

    def texts(self, column: str) -> list[str | None]:
        """Texts as typed, apart from `clean_text`; None where a cell is blank."""
        return self._convert(column, cell_text)

    def values(self, column: str) -> list[Any]:
        """Cells as JSON-ready values."""
        return self._convert(column, json_ready)

    def shown(self, column: str) -> list[str | None]:
        """Cells of any type as their author typed them."""
        return self._convert(column, as_text)

    def labels(self, column: str, *, separator: str | None = None) -> list[tuple[str, ...]]:
        """Each row's labels as typed: none for a blank cell, several for a list or where `separator` splits them.

        Where several people answered a question of one choice, the row gets the majority's label. Where each could
        choose several, it gets all their labels.
        """
        return [labels or () for labels in self.answers(column, separator=separator, union=True)]

    def answers(
        self, column: str, *, separator: str | None = None, classes: Sequence[str] | None = None, union: bool = False
    ) -> list[tuple[str, ...] | None]:
        """Like `labels`, but a row without an answer is None, while an empty list says that no label applies.

        Args:
            classes: The names of the positions, if the cells turn out to be lists of zeros and ones.
            union: If False, the majority also decides where each person could choose several labels.
        """
        if separator == "":
            raise DataError("label_separator= (--label-separator) is empty. Give the text that stands between labels.")
        name = self.resolve(column)
        cells = self._cells(name)
        responses = self._convert(
            name, lambda pair: self._submitted(name, *pair), list(enumerate(self._responses(name)))
        )
        lists = self._convert(
            name, items_of, [None if each is not None else cell for cell, each in zip(cells, responses, strict=True)]
        )
        if _are_one_hot(lists, classes):
            if classes is None:
                raise DataError(
                    Advised(
                        f"{self.name}, column {name!r}: expected labels, but found lists of zeros and ones.",
                        "Turn each into a list of names or, for a file, name the positions with one_hot= (--one-hot), "
                        f"as in --one-hot '{name}=first,second,third'.",
                        "label_columns",
                    )
                )
            hot = zip(self.one_hot(name, classes), lists, strict=True)
            return [None if items is None else tuple(labels) for labels, items in hot]

        def given(i: int) -> list[tuple[str, ...]]:
            """What each person answered on a row."""
            if (each := responses[i]) is not None:
                return [labels_of(items_of(answer) or (), separator) for answer in each]
            labels = labels_of([cells[i]] if (items := lists[i]) is None else items, separator)
            return [labels] if labels or items is not None else []

        return self._vetted(name, self._agreed(name, self._convert(name, given, range(len(self))), union=union))

    def one_hot(self, name: str, labels: Sequence[str]) -> list[list[str]]:
        """Each row's labels, from the zeros and ones in the lists of column `name`, or else in a column per label."""
        if self.has(name):
            return self._convert(name, lambda cell: marked(labels, items_of(cell) or [cell]) if as_text(cell) else [])
        rows = list(zip(*(self._cells(self.resolve(label)) for label in labels), strict=True))
        return self._convert(name, lambda cells: marked(labels, cells), rows)

    def _responses(self, name: str) -> list[list[object] | None]:
        """Each row's responses in Argilla's nested form, or None where a cell holds plain labels."""
        cells = self._convert(name, parsed)
        with_status = f"{name}.status" in self.column_names
        if not with_status and not name.endswith(".responses"):
            return [cell if isinstance(cell, list) and any(map(exports.is_response, cell)) else None for cell in cells]
        statuses = self._convert(f"{name}.status", parsed) if with_status else [None] * len(self)
        return self._convert(name, lambda pair: exports.paired(*pair), list(zip(cells, statuses, strict=True)))

    def _submitted(self, name: str, i: int, responses: list[object] | None) -> list[list[object]] | None:
        if responses is None:
            return None
        if len(each := exports.submitted(responses)) < len(responses):
            self._tell(name, i, "responses that Argilla marks as drafts or as discarded are left out")
        return each

    def _agreed(self, name: str, rows: list[list[tuple[str, ...]]], *, union: bool) -> list[tuple[str, ...] | None]:
        """One answer for each row, from those of its annotators."""
        agreed = [each[0] if each else None for each in rows]
        disputed = [
            i for i, each in enumerate(rows) if each[1:] and len({frozenset(map(fold, one)) for one in each}) > 1
        ]
        if not disputed:
            return agreed
        one_choice = all(len(labels) < 2 for each in rows for labels in each)
        for i in disputed:
            if union and not one_choice:
                agreed[i] = tuple(dict.fromkeys(label for labels in rows[i] for label in labels))
            else:
                agreed[i] = exports.majority(rows[i], one_choice=one_choice)
        outcome = f"The majority decides, and {sum(agreed[i] is None for i in disputed):,} tie(s) count as unlabelled"
        outcome = "Each gets all their labels" if union and not one_choice else outcome
        span = f"rows {self.row_number(0):,} to {self.row_number(len(self) - 1):,}"
        self._tell(name, disputed[0], f"annotators disagree on {len(disputed):,} of the {span}. {outcome}")
        return agreed

    def _vetted(self, name: str, rows: list[tuple[str, ...] | None]) -> list[tuple[str, ...] | None]:
        """Without a spreadsheet's error values, and without the labels that an annotator rejected."""
        verdicts = self._cells("answer") if "answer" in self.column_names else None
        for i, labels in enumerate(rows):
            if verdicts and labels is not None and exports.is_rejected(name, verdicts[i]):
                rows[i] = None
                self._tell(name, i, "rows whose answer is 'reject' or 'ignore', as Prodigy writes, count as unlabelled")
            elif labels and any(map(ERROR_VALUE.fullmatch, labels)):
                rows[i] = tuple(label for label in labels if not ERROR_VALUE.fullmatch(label)) or None
                self._tell(name, i, "a spreadsheet's error values, such as #N/A, count as blank")
        return rows

    def _tell(self, name: str, i: int, what: str) -> None:
        if (name, what) not in self.notices:
            self.notices.add((name, what))
            logger.warning("%s, column %r: %s. The first is in row %d.", self.name, name, what, self.row_number(i))

    def _cells(self, name: str) -> Sequence[Any]:
        return as_list(self._originals[name] if name in self._originals else self.arrow.column(name))

    def _convert(self, column: str, convert: Callable[[Any], T], cells: Sequence[object] | None = None) -> list[T]:
        """Convert a column's cells, or others that stand for them, and say where a `DataError` arose."""
        name = self.resolve(column) if cells is None else column
        converted: list[T] = []
        try:
            for cell in self._cells(name) if cells is None else cells:
                converted.append(convert(cell))
        except DataError as error:
            place = f"{self.name}, row {self.row_number(len(converted))}, column {name!r}: "
            raise DataError(Advised.of(error, place)) from None
        return converted


def check_row_sizes(table: Table, column: str, rows: Iterable[tuple[int, Sequence[str]]]) -> None:
    """Refuse a row with too many labels. `rows` holds positions in `table`, each with its labels."""
    for position, labels in rows:
        if len(labels) > limits.MAX_LABELS_PER_ROW:
            raise DataError(
                f"{table.name}, row {table.row_number(position)}: a row may have {limits.MAX_LABELS_PER_ROW} labels in "
                f"{column!r}, and this one has {len(labels):,}. Check the column and --label-separator."
            )


def _are_one_hot(lists: Sequence[list[object] | None], classes: Sequence[str] | None) -> bool:
    """Only `[0, 1]` can also be two class ids, so that cell alone does not settle it."""
    filled = [items for items in lists if items]
    if not filled or not all(map(is_one_hot, filled)):
        return False
    return len(filled) > 1 or len(filled[0]) > 2 or filled[0][0] == filled[0][1] or len(classes or ()) == 2
