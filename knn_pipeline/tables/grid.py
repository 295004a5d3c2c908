"""From rows of cells, as CSV files and spreadsheets hold them, to batches of a table under its header."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TypeVar

from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables.cells import as_text
from knn_pipeline.tables.source import InputFile, TableSource
from knn_pipeline.tables.table import (
    ColumnRequest,
    Table,
    check_sparseness,
    distinct_names,
    find_column,
    missing_column,
)
from knn_pipeline.text import fold, listing

logger = logging.getLogger(__name__)


T = TypeVar("T")

_TOTALS = {"total", "totals", "grand total", "sum", "合計"}
HEAD_ROWS = 200
_TITLE_ROWS = 30
_USUAL_NAMES = {"text", "sentence", "label", "labels", "id", "review", "comment", "reason", "category", "premise"}
_NUMBER_OR_DATE = re.compile(r"[-+(€$£]?\d[\d\s.,:/%TZ)+-]{0,40}[€$£]?")
# The weights of the signs that a row is the header: a cell is a usual name of a column, is a word above numbers, or is
# short above sentences; the row is the widest, or follows an empty one. A cell that is like those below counts against.
_KNOWN_NAME, _TYPE, _LENGTH, _PLACE = 3.0, 2.0, 1.0, 0.5


class GridRow(NamedTuple):
    """`number` is the row that a spreadsheet shows. It falls behind a text file's `line` where cells hold breaks."""

    number: int
    cells: Sequence[Any]
    line: int = 0


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """At least one batch, so that a table without rows still shows its columns."""
    iterator = iter(items)
    yield list(islice(iterator, size))
    while batch := list(islice(iterator, size)):
        yield batch


def grid_tables(
    rows: Iterable[GridRow],
    file: InputFile,
    request: ColumnRequest,
    *,
    name: str | None = None,
    width: int | None = None,
) -> Iterator[Table]:
    """Batches of the rows under the header, without the blank ones. `width` overrides that of the header."""
    source = replace(file.source, name=name or file.name)
    filled = (row for row in rows if extent(row.cells))
    head = list(islice(filled, HEAD_ROWS + (source.header_row or 0)))
    if not head:
        raise DataError(f"{source} is empty.")
    index = find_header(head, source, request)
    header = None if index is None else head[index]
    file.layout.header_row = header.number if header else None
    names = _column_names(head, index, source, request, width)
    _tell_layout(head, index, source, request)
    body: Iterable[GridRow] = chain(head[0 if index is None else index + 1 :], filled)
    if header:
        body = _without_repeats(body, header, str(source), file.joins)
    for batch in batches(_fitted(body, len(names), str(source)), request.batch_rows):
        columns = {name: [row.cells[i] for row in batch] for i, name in enumerate(names)}
        yield Table(columns, str(source), [row.number for row in batch])


def _column_names(
    head: Sequence[GridRow], index: int | None, source: TableSource, request: ColumnRequest, width: int | None
) -> list[str]:
    if index is None and source.header_row is not None:
        raise DataError(
            f"{source} has nothing in row {source.header_row}.", "Check header_row= (--header-row).", "header_row"
        )
    if index is None:
        names = [""] * (width or Counter(len(row.cells) for row in head).most_common(1)[0][0])
        names = ["text"] if len(names) == 1 and not request.by_number else names
    else:
        cells = head[index].cells
        width = width or min(len(cells), max(extent(row.cells) for row in head[index:]))
        names = [(as_text(cell) or "").strip() for cell in [*cells, *[None] * width][:width]]
    names = distinct_names(names, request, str(source))
    for column in request.required:
        if find_column(column, names, str(source)) is None:
            advice = " If the file has no header, set header=False (--no-header) and use numbers."
            if index is None:
                advice = " No row seems to hold column names. If one does, set header_row= (--header-row)."
            raise missing_column(column, names, str(source), advice=advice)
    return names


def _tell_layout(head: Sequence[GridRow], index: int | None, source: TableSource, request: ColumnRequest) -> None:
    if source.header_row is not None or source.header is False:
        return
    if index is None:
        cause = f"{source}: reading row {head[0].number} as data."
        logger.warning(Advised(cause, "If it holds column names, set header=True (--header).", "header_row"))
        return
    names = head[index].cells[: extent(head[index].cells)]
    doubtful = request.by_number or (len(names) == 1 and fold(str(names[0])) not in _USUAL_NAMES | request.hints)
    if index or (doubtful and not source.header):
        shown = listing([as_text(name) or "" for name in names], most=3)
        cause = f"{source}: taking row {head[index].number} ({shown}) as the header, and reading the rows below it."
        advice = "If that is wrong, set header_row= (--header-row) or header=False (--no-header)."
        logger.warning(Advised(cause, advice, "header_row"))


def _without_repeats(rows: Iterable[GridRow], header: GridRow, name: str, joins: set[int]) -> Iterator[GridRow]:
    """Joining files leaves their headers among the rows. In a single column, only a byte-order mark shows one."""
    names = [fold(as_text(cell) or "") for cell in header.cells[: extent(header.cells)]]
    known, longest, repeats = set(names), max(map(len, names)) + 8, list[str]()
    for row in rows:
        first = str(row.cells[0] or "")
        if (len(header.cells) > 1 or row.line in joins) and len(first) < longest and fold(first) in known:
            found = [fold(as_text(cell) or "") for cell in row.cells[: extent(row.cells)]]
            if found == names:
                repeats.append(str(row.number))
                continue
            if sorted(found) == sorted(names):
                raise DataError(
                    f"{name}, row {row.number} repeats the header in another order, so the rows below it have their "
                    "columns in other places. Put the columns of the joined files in the same order."
                )
        yield row
    if repeats:
        logger.warning("%s: skipped rows that repeat the header: %s.", name, listing(repeats, most=5, quote=False))


def _fitted(rows: Iterable[GridRow], width: int, name: str) -> Iterator[GridRow]:
    """Rows of at least `width` cells."""
    short: list[str] = []
    row, filled = None, 0
    for row in rows:
        if len(row.cells) > width and extent(row.cells) > width:
            raise DataError(
                f"{name}, row {row.number}: expected {width} cells, but found {extent(row.cells)}.",
                "Put quote marks round a text that holds the delimiter, or set delimiter= (--delimiter), "
                "quoting= (--quoting) or header_row= (--header-row).",
                "delimiter",
            )
        if len(row.cells) < width:
            short.append(str(row.number))
            check_sparseness(name, len(short), width, filled := filled + len(row.cells))
            row = GridRow(row.number, [*row.cells, *[None] * (width - len(row.cells))])
        yield row
    if row and fold(str(row.cells[0])).rstrip(":") in _TOTALS:
        logger.warning("%s: row %d looks like a row of totals, but is read as data.", name, row.number)
    if short:
        numbers = listing(short, most=5, quote=False)
        logger.warning("%s: rows with fewer than %d cells were filled up with blanks: %s.", name, width, numbers)


def extent(cells: Sequence[object]) -> int:
    """The number of cells up to the last one that is not blank."""
    count = len(cells)
    while count and (cells[count - 1] is None or not str(cells[count - 1]).strip()):
        count -= 1
    return count


def kind(cell: object) -> Literal["blank", "number", "sentence", "name"]:
    text = "" if cell is None else str(cell)[:200].strip()
    if not text:
        return "blank"
    if not isinstance(cell, str) or _NUMBER_OR_DATE.fullmatch(text):
        return "number"
    words = len(text.split())
    return "sentence" if words >= 5 or text[-1] in "。！" or (words > 1 and text[-1] in ".!") else "name"


def find_header(head: Sequence[GridRow], source: TableSource, request: ColumnRequest) -> int | None:
    """The index of the header among a file's first non-blank rows, or None if it has none."""
    if source.header is False or not head:
        return None
    if source.header_row is not None:
        return next((i for i, row in enumerate(head) if row.number == source.header_row), None)
    top = head[:_TITLE_ROWS]
    usual_extent = Counter(extent(row.cells) for row in reversed(head)).most_common(1)[0][0]
    matches = [request.matches(row.cells) for row in top]
    if best := max(matches):
        # A title can be the very name of a column, but is narrower than the table.
        named = [i for i, count in enumerate(matches) if count == best]
        return next((i for i in named if extent(top[i].cells) >= min(usual_extent, 2)), named[0])
    first = next((i for i, row in enumerate(top) if extent(row.cells) >= usual_extent), 0)
    known = _USUAL_NAMES | request.hints
    scores = {first: _evidence(head, first, known)}
    rivals = list(_later_headers(head, first, known))
    if first and scores[first] < 0:  # The last columns may have no names.
        rivals.append(first - 1)
    for i in rivals:
        if all(kind(cell) in ("name", "blank") for cell in head[i].cells) or _known_names(head, i, known):
            scores[i] = score if (score := _evidence(head, i, known)) >= _LENGTH else -float("inf")
    # A plain header after an empty row starts the table, whatever the details of an export above it are called.
    start = next((i for i in rivals if _follows_gap(head, i) and scores.get(i, 0) >= _KNOWN_NAME), 0)
    scores = {i: score for i, score in scores.items() if i >= start}
    best = max(scores, key=scores.__getitem__)
    # Where the columns are asked for by number, only strong evidence shows a header.
    likely = _known_names(head, best, known) or scores[best] >= (_KNOWN_NAME if request.by_number else 0)
    return best if source.header or likely else None


def _later_headers(head: Sequence[GridRow], first: int, known: set[str]) -> Iterator[int]:
    """Rows that could start the table, if what stands above them is a title or the details of an export."""
    widest, sentences = 0, 0
    for i in range(first + 1, min(len(head) - 1, _TITLE_ROWS)):
        widest = max(widest, extent(head[i - 1].cells))
        sentences += any(kind(cell) == "sentence" for cell in head[i - 1].cells)
        set_apart = _follows_gap(head, i) or extent(head[i].cells) > widest
        if set_apart + bool(_known_names(head, i, known)) + (sentences < 2) >= 2:
            yield i


def _follows_gap(head: Sequence[GridRow], i: int) -> bool:
    return 0 < i < len(head) and head[i].number > head[i - 1].number + 1


def _below(head: Sequence[GridRow], i: int, column: int) -> list[object]:
    rows = (row.cells for row in head[i + 1 :] if row.cells != head[i].cells)  # Joined files repeat their header.
    return [cells[column] for cells in rows if column < len(cells) and cells[column] not in (None, "")]


def _known_names(head: Sequence[GridRow], i: int, known: set[str]) -> int:
    named = ((j, cell) for j, cell in enumerate(head[i].cells) if kind(cell) != "blank" and fold(str(cell)) in known)
    return sum(cell not in _below(head, i, j) for j, cell in named)


def _evidence(head: Sequence[GridRow], i: int, known: set[str]) -> float:
    """Above zero where row `i` differs from the rows below as a header does, and below zero where it is like them."""
    score = _KNOWN_NAME * _known_names(head, i, known)
    score += -_PLACE if _follows_gap(head, i + 1) else _PLACE * _follows_gap(head, i)
    score += _PLACE * (extent(head[i].cells) == max(extent(row.cells) for row in head[i:]))
    for column, cell in enumerate(head[i].cells[:_TITLE_ROWS]):
        if kind(cell) == "blank" or not (below := _below(head, i, column)):
            continue
        usual = Counter(map(kind, below)).most_common(1)[0][0]
        if cell in below or usual == "number":
            score += -_TYPE if cell in below or kind(cell) == "number" else _TYPE
        elif usual == "name" and len(set(below)) <= len(below) / 2:
            score += _LENGTH
        elif usual == "sentence" or kind(cell) != "name":
            score += _LENGTH if _names_sentences(cell, below, alone=len(head[i].cells) == 1) else -_LENGTH
    return score


def _names_sentences(cell: object, below: Sequence[object], *, alone: bool) -> bool:
    """Whether a cell is a short name, or a survey's question above its answers.

    A column that stands `alone` has no others to show that this is a header, so three words count as a short text.
    """
    questions = [str(one).rstrip().endswith(("?", "？")) for one in (cell, *below)]
    if questions[0]:
        return sum(questions[1:]) < len(below) / 10
    return kind(cell) == "name" and not (alone and len(str(cell).split()) > 2)


def table_starts(head: Sequence[GridRow]) -> list[GridRow]:
    """The rows at which a table could begin: the first, and those after an empty or a narrower row."""
    return [
        row
        for i, row in enumerate(head[:_TITLE_ROWS])
        if not i or _follows_gap(head, i) or extent(row.cells) > extent(head[i - 1].cells)
    ]
