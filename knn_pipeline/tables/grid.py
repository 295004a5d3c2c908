"""From rows of cells, as CSV files and spreadsheets hold them, to batches of a table."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

from knn_pipeline.errors import DataError
from knn_pipeline.tables.cells import as_text
from knn_pipeline.tables.columns import Request, check_sparseness, distinct_names, find_column, listing, missing_column
from knn_pipeline.tables.files import InputFile
from knn_pipeline.tables.header import HEAD_ROWS, Row, extent, find_header, is_usual_name
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.text import fold

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TOTALS = {"total", "totals", "grand total", "sum", "合計"}


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """At least one batch, so that a table without rows still shows its columns."""
    iterator = iter(items)
    yield list(islice(iterator, size))
    while batch := list(islice(iterator, size)):
        yield batch


def grid_tables(
    rows: Iterable[Row], file: InputFile, request: Request, *, name: str | None = None, width: int | None = None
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
    body: Iterable[Row] = chain(head[0 if index is None else index + 1 :], filled)
    if header:
        body = _without_repeats(body, header, str(source))
    for batch in batches(_fitted(body, len(names), str(source)), request.batch_rows):
        columns = {name: [row.cells[i] for row in batch] for i, name in enumerate(names)}
        yield Table.from_cells(columns, name=str(source), row_numbers=[row.number for row in batch])


def _column_names(
    head: Sequence[Row], index: int | None, source: TableSource, request: Request, width: int | None
) -> list[str]:
    if index is None and source.header_row is not None:
        raise DataError(f"{source} has nothing in row {source.header_row}, which header_row= (--header-row) names.")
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


def _tell_layout(head: Sequence[Row], index: int | None, source: TableSource, request: Request) -> None:
    if source.header_row is not None or source.header is False:
        return
    if index is None:
        logger.warning(
            "%s: reading row %d as data. If it holds column names, set header=True (--header).", source, head[0].number
        )
        return
    names = head[index].cells[: extent(head[index].cells)]
    doubtful = request.by_number or (len(names) == 1 and not is_usual_name(names[0], request))
    if index or (doubtful and not source.header):
        logger.warning(
            "%s: taking row %d (%s) as the header, and reading the rows below it. "
            "If that is wrong, set header_row= (--header-row) or header=False (--no-header).",
            source,
            head[index].number,
            listing([as_text(name) or "" for name in names], most=3),
        )


def _without_repeats(rows: Iterable[Row], header: Row, name: str) -> Iterator[Row]:
    """Joining files leaves their headers among the rows. In a single column, only a byte-order mark shows one."""
    names = [fold(as_text(cell) or "") for cell in header.cells[: extent(header.cells)]]
    known, longest, repeats = set(names), max(map(len, names)) + 8, list[str]()
    for row in rows:
        first = str(row.cells[0] or "")
        if (len(header.cells) > 1 or row.starts_file) and len(first) < longest and fold(first) in known:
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


def _fitted(rows: Iterable[Row], width: int, name: str) -> Iterator[Row]:
    """Rows of at least `width` cells."""
    short: list[str] = []
    row, filled = None, 0
    for row in rows:
        if len(row.cells) > width and extent(row.cells) > width:
            raise DataError(
                f"{name}, row {row.number}: expected {width} cells, but found {extent(row.cells)}. Put quote marks "
                "round a text that holds the delimiter, or set delimiter= (--delimiter), quoting= (--quoting) or "
                "header_row= (--header-row)."
            )
        if len(row.cells) < width:
            short.append(str(row.number))
            check_sparseness(name, len(short), width, filled := filled + len(row.cells))
            yield Row(row.number, [*row.cells, *[None] * (width - len(row.cells))])
        else:
            yield row
    if row and fold(str(row.cells[0])).rstrip(":") in _TOTALS:
        logger.warning("%s: row %d looks like a row of totals, but is read as data.", name, row.number)
    if short:
        numbers = listing(short, most=5, quote=False)
        logger.warning("%s: rows with fewer than %d cells were filled up with blanks: %s.", name, width, numbers)
