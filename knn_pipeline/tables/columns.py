"""Matching the columns that a caller asks for to those that a table has."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.text import fold

_LONGEST_NAME = 2_000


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


def listing(items: Sequence[str], *, most: int = 30, quote: bool = True) -> str:
    """Items for a message, cut short. Quoting also makes control characters harmless."""
    shown = [repr(item if len(item) <= 60 else item[:57] + "...") if quote else item for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")
