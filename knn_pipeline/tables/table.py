"""Rows in memory, with what a message needs to point at one, and matching their columns to those that are asked for."""

import difflib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa

from knn_pipeline import limits
from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables import exports
from knn_pipeline.tables.cells import Column, as_list, as_text, cell_text, json_ready, to_arrow
from knn_pipeline.tables.labels import ERROR_VALUE, are_one_hot, items_of, labels_of, marked, parsed
from knn_pipeline.text import fold, listing

_LONGEST_NAME = 2_000
logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a caller needs or can use, and how many rows it takes at once.

    With `first_only`, only the first batch is read, so a workbook need not be loaded further.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...]
    batch_rows: int
    first_only: bool = False

    @cached_property
    def names(self) -> set[str]:
        """The required columns that are asked for by name, folded."""
        return {fold(column) for column in self.required if position(column) is None}

    @cached_property
    def hints(self) -> set[str]:
        """Every name that the caller could use, folded. These suggest a header, where the required ones prove it."""
        return self.names | {fold(column) for column in (*self.optional, "text") if position(column) is None}

    @property
    def by_number(self) -> bool:
        return bool(self.required) and not self.names

    def spans(self, rows: int) -> list[slice]:
        """The batches of a table that has this many rows. One without rows has a single empty batch."""
        return [slice(start, min(start + self.batch_rows, rows)) for start in range(0, max(rows, 1), self.batch_rows)]

    def matches(self, cells: Sequence[object], *, hints: bool = False) -> int:
        """How many of the required names, or of the hints, are among these cells."""
        names = self.hints if hints else self.names
        return len(names & {fold(cell) for cell in cells if isinstance(cell, str) and len(cell) <= _LONGEST_NAME})


def position(column: str) -> int | None:
    """The index that a column number (from 1) stands for; None for a name."""
    digits = column.strip()
    return int(digits) - 1 if digits.isascii() and digits.isdigit() and len(digits) < 10 else None


def find_column(column: str, names: Sequence[str], table: str) -> int | None:
    """The index of a column: by exact name, then ignoring case and spacing, then by number."""
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if fold(name) == fold(column)]
    found = found or [i for i, name in enumerate(names) if _words(name) == _words(column) != []]
    if len(found) > 1:
        raise DataError(
            f"{table}: columns {' and '.join(str(i + 1) for i in found)} are all called {column!r}. "
            f"Rename them, or choose one by its number, such as '{found[0] + 1}'."
        )
    if found:
        return found[0]
    index = position(column)
    return index if index is not None and 0 <= index < len(names) else None


def _words(name: str) -> list[str]:
    return fold(name).replace("_", " ").split()


def missing_column(column: str, names: Sequence[str], table: str, *, advice: str = "") -> DataError:
    if len(names) == 1 and not advice:
        advice = " If that is a file's first text and not a column's name, set header=False (--no-header)."
    close = difflib.get_close_matches(fold(column), names, n=1)
    return DataError(
        f"{table} has no column {column!r}. Its columns are: {listing(names) or 'none'}."
        + (f" Did you mean {close[0]!r}?" if close else ""),
        "Choose columns by name or by number from 1, with text_column= (--text-column), "
        f"label_columns= (--label-column) and the like.{advice}",
    )


def distinct_names(names: Sequence[str], request: ColumnRequest, table: str) -> list[str]:
    """Give unnamed columns their number, and repeated names a suffix. A repeated name cannot be asked for."""
    for column in (*request.required, *request.optional):
        find_column(column, names, table)
    distinct: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or str(number)
        while name in distinct:
            name = f"{name} ({number})"
        distinct[name] = None
    return list(distinct)


def check_sparseness(name: str, rows: int, columns: int, filled: int) -> None:
    """A few cells that lie far apart in a small file would fill the memory with blanks."""
    if rows * columns > max(limits.MAX_SPARSE_CELLS, 100 * filled):
        raise DataError(
            f"{name} has {rows:,} rows and {columns:,} columns, but only {filled:,} values. A table this sparse may "
            f"have at most {limits.MAX_SPARSE_CELLS:,} cells. Delete the columns that are not needed."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table, or a batch of its rows. Columns are found by name, ignoring case and spaces, or by number from 1.

    Attributes:
        columns: As they were read: Arrow arrays, or lists of any values. Text formats give None for an empty cell.
        name: What messages call the table.
        row_numbers: The line or row at which the user finds each row, if they do not simply count from 1.
        delimiter: That of the CSV file that it was read from, which a CSV file written from it has too.
        notices: What has been said of it. The batches of one table share this, so that each notice comes once.
        multiple_choice: The columns in which someone has chosen several labels. The batches share this too.
    """

    columns: Mapping[str, Column]
    name: str = "the table"
    row_numbers: Sequence[int] = ()
    delimiter: str | None = None
    notices: set[tuple[str, str]] = field(default_factory=set)
    multiple_choice: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), self.row_numbers))

    @property
    def column_names(self) -> list[str]:
        return list(self.columns)

    @property
    def arrow(self) -> pa.Table:
        return pa.table({name: to_arrow(cells) for name, cells in self.columns.items()})

    def has(self, column: str) -> bool:
        return find_column(str(column), self.column_names, self.name) is not None

    def resolve(self, column: str) -> str:
        """The table's own name for a column."""
        if (index := find_column(str(column), self.column_names, self.name)) is None:
            raise missing_column(str(column), self.column_names, self.name)
        return self.column_names[index]

    def column(self, name: str) -> pa.Array:
        return to_arrow(self.columns[self.resolve(name)])

    def row_number(self, i: int) -> int:
        return self.row_numbers[i] if len(self.row_numbers) else i + 1

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {
            name: [cells[row] for row in rows]
            if isinstance(cells, Sequence)
            else cells.take(pa.array(rows, pa.int64()))
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, row_numbers=list(map(self.row_number, rows)))

    def slice(self, start: int, stop: int) -> "Table":
        columns = {name: cells[start:stop] for name, cells in self.columns.items()}
        return replace(self, columns=columns, row_numbers=list(map(self.row_number, range(len(self))[start:stop])))

    def with_columns(self, columns: Mapping[str, Column]) -> "Table":
        """These columns take the place of those of the same name, or else follow the others."""
        return replace(self, columns={**self.columns, **columns})

    def texts(self, column: str) -> list[str | None]:
        """Texts as typed, apart from `clean_text`; None where a cell is blank."""
        return self._convert(self.resolve(column), cell_text)

    def values(self, column: str) -> list[Any]:
        """Cells as JSON-ready values."""
        return self._convert(self.resolve(column), json_ready)

    def shown(self, column: str) -> list[str | None]:
        """Cells of any type as their author typed them."""
        return self._convert(self.resolve(column), as_text)

    def labels(self, column: str, *, separator: str | None = None) -> list[tuple[str, ...]]:
        """Each row's labels as typed: none for a blank cell, several for a list or where `separator` splits them.

        Where several people answered a question of one choice, the row gets the majority's label. Where each could
        choose several, it gets all their labels.
        """
        rows = [labels or () for labels in self.answers(column, separator=separator, union=True)]
        for i, labels in enumerate(rows):
            if len(labels) > limits.MAX_LABELS_PER_ROW:
                raise DataError(
                    f"{self.name}, row {self.row_number(i)}: a row may have {limits.MAX_LABELS_PER_ROW} labels in "
                    f"{column!r}, and this one has {len(labels):,}.",
                    "Check the column and --label-separator.",
                )
        return rows

    def answers(
        self,
        column: str,
        *,
        separator: str | None = None,
        classes: Sequence[str] | None = None,
        union: bool = False,
        several: bool = False,
    ) -> list[tuple[str, ...] | None]:
        """Like `labels`, but a row without an answer is None, while an empty list says that no label applies.

        Args:
            classes: The names of the positions, if the cells turn out to be lists of zeros and ones.
            union: If False, the majority also decides where each person could choose several labels.
            several: Whether each person could choose several. Otherwise only an answer with several shows that.
        """
        if separator == "":
            raise DataError("label_separator= (--label-separator) is empty. Give the text that stands between labels.")
        name = self.resolve(column)
        cells = self._convert(name, parsed)
        if f"{name}.status" in self.columns or name.endswith(".responses"):
            statuses = map(parsed, as_list(self.columns.get(f"{name}.status", [None] * len(self))))
            cells = self._convert(name, exports.paired, cells, statuses)
        lists = self._convert(name, lambda cell: None if exports.are_responses(cell) else items_of(cell), cells)
        if are_one_hot(lists, classes):
            if classes is None:
                raise DataError(
                    f"{self.name}, column {name!r}: expected labels, but found lists of zeros and ones.",
                    "Turn each into a list of names or, for a file, name the positions with one_hot= (--one-hot), "
                    f"as in --one-hot '{name}=first,second,third'.",
                    "label_columns",
                )
            hot = zip(self.one_hot(name, classes), lists, strict=True)
            return [None if items is None else tuple(labels) for labels, items in hot]

        def given(i: int, cell: Any, items: list[object] | None) -> list[tuple[str, ...]]:
            """What each person answered on a row."""
            if not exports.are_responses(cell):
                labels = labels_of([cell] if items is None else items, separator)
                return [labels] if labels or items is not None else []
            if len(each := exports.submitted(cell)) < len(cell):
                self._tell(name, i, "responses that Argilla marks as drafts or as discarded are left out")
            return [labels_of(items_of(answer) or (), separator) for answer in each]

        rows = self._convert(name, given, range(len(self)), cells, lists)
        return self._vetted(name, self._agreed(name, rows, union, several))

    def one_hot(self, name: str, labels: Sequence[str]) -> list[list[str]]:
        """Each row's labels, from the zeros and ones in the lists of column `name`, or else in a column per label."""
        if name in self.columns:
            return self._convert(name, lambda cell: marked(labels, items_of(cell) or [cell]) if as_text(cell) else [])
        return self._convert(name, lambda *cells: marked(labels, cells), *map(self.values, labels))

    def _agreed(
        self, name: str, rows: list[list[tuple[str, ...]]], union: bool, several: bool
    ) -> list[tuple[str, ...] | None]:
        """One answer for each row, from those of its annotators."""
        agreed = [each[0] if each else None for each in rows]
        disputed = [
            i for i, each in enumerate(rows) if each[1:] and len({frozenset(map(fold, one)) for one in each}) > 1
        ]
        if any(labels[1:] for each in rows for labels in each):
            self.multiple_choice.add(name)
        if not disputed:
            return agreed
        one_choice = not several and name not in self.multiple_choice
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
        verdicts = as_list(self.columns.get("answer", ())) if name in ("label", "accept") else ()
        for i, labels in enumerate(rows):
            if verdicts and labels is not None and verdicts[i] in ("reject", "ignore"):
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

    def _convert(self, name: str, convert: Callable[..., T], *others: Iterable[object]) -> list[T]:
        """Convert a column's cells, or `others` that stand for them, and say where a `DataError` arose."""
        converted: list[T] = []
        try:
            for cells in zip(*others or [as_list(self.columns[name])], strict=True):
                converted.append(convert(*cells))
        except DataError as error:
            place = f"{self.name}, row {self.row_number(len(converted))}, column {name!r}: "
            raise DataError(Advised.of(error, place)) from None
        return converted
