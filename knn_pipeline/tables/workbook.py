"""Excel workbooks."""

import datetime
import html
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables.cells import ErrorValue, SpeltNumber, Styled
from knn_pipeline.tables.grid import HEAD_ROWS, GridRow, extent, grid_tables, kind, table_starts
from knn_pipeline.tables.source import InputFile, check_size
from knn_pipeline.tables.table import ColumnRequest, Table, check_sparseness, find_column
from knn_pipeline.text import listing

logger = logging.getLogger(__name__)

_MOST_LINKS = 2**20  # Excel allows 65,530 on a sheet, but one link can span any range.
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_LINK = re.compile(rb"<(?:\w+:)?hyperlink ([^<>]*)>")
# Subclasses that can carry a link or a number format, and otherwise behave as the plain types do.
_STYLED = {
    plain: type(plain.__name__, (plain, Styled), {})
    for plain in (str, datetime.date, datetime.datetime, datetime.time, datetime.timedelta)
}


def workbook_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    import openpyxl

    content = io.BytesIO(b"".join(file.chunks()))
    try:
        with zipfile.ZipFile(content) as archive:
            size = sum(member.file_size for member in archive.infolist())
            check_size(file.source, size, packed=file.path.stat().st_size)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            file.layout.sheets = tuple(sheet.title for sheet in book.worksheets)
            sheet = _choose_sheet(book.worksheets, file, request)
            file.layout.sheet = sheet.title
            most = request.batch_rows + HEAD_ROWS + (file.source.header_row or 0) if request.first_only else None
            with sheet._get_source() as stream:  # A sheet that is read row by row tells neither merges nor links.
                xml = stream.read()
            rows = list(_unmerged(islice(_rows(sheet, file.name, _links(sheet, xml)), most), xml))
    except DataError:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in zipfile, the XML parser or openpyxl
        raise DataError(
            f"{file.name} is not a readable .xlsx workbook ({error}). Save it again as .xlsx or CSV; "
            "if it is a zip archive, unpack it."
        ) from error
    width = max((len(row.cells) for row in rows), default=0)
    padded = (GridRow(row.number, [*row.cells, *[None] * (width - len(row.cells))]) for row in rows)
    name = f"{file.name} (sheet {sheet.title!r})" if len(book.worksheets) > 1 else file.name
    return grid_tables(padded, file, request, name=name, width=width)


def _choose_sheet(sheets: list[Any], file: InputFile, request: ColumnRequest) -> Any:
    if file.source.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        index = find_column(str(file.source.sheet), titles, file.name)
        if index is None:
            raise DataError(
                f"{file.name} has no sheet {file.source.sheet!r}.",
                f"Set sheet= (--sheet) to one of: {listing(titles)}.",
                "sheet",
            )
        return sheets[index]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    heads = {sheet: head for sheet in visible if (head := list(islice(_rows(sheet, file.name, {}), HEAD_ROWS)))}
    ranks = {sheet: _rank(head, request) for sheet, head in heads.items()}
    best = [sheet for sheet, rank in ranks.items() if rank == max(ranks.values())] or visible[:1]
    # Two sheets with the columns that were named are equally likely, whatever else they have.
    rivals = [sheet for sheet, rank in ranks.items() if rank[0] == len(request.names) > 0] or best
    if len(rivals) > 1:
        raise DataError(
            f"{file.name} has several sheets that could be meant: {listing([one.title for one in rivals])}.",
            "Choose one with sheet= (--sheet).",
            "sheet",
        )
    if len(heads) > 1 and not request.names:
        logger.warning(
            Advised(f"{file.name} has several sheets. Reading {best[0].title!r}.", "sheet= (--sheet) chooses.", "sheet")
        )
    return best[0]


def _rank(head: list[GridRow], request: ColumnRequest) -> tuple[int, ...]:
    """How likely a sheet is the one meant. Names count most where a header can stand, since a legend lists them too."""
    starts = table_starts(head)
    return (
        max(request.matches(row.cells) for row in starts),
        max(request.matches(row.cells) for row in head),
        max(request.matches(row.cells, hints=True) for row in starts),
        len(head) > 1,
        any(kind(cell) == "sentence" for row in head[1:] for cell in row.cells),
    )


def _links(sheet: Any, xml: bytes) -> dict[tuple[int, int], str]:
    """The addresses that cells link to, by row and column from 1."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path
    from openpyxl.worksheet.cell_range import CellRange

    archive, path = sheet.parent._archive, get_rels_path(sheet._worksheet_path)
    targets = {one.Id: one.Target for one in get_dependents(archive, path)} if path in archive.namelist() else {}
    tags = (dict(re.findall(r'(\w+)="([^"]*)"', tag.decode())) for tag in _LINK.findall(xml))
    links = (
        (cell, targets[tag["id"]] + (f"#{html.unescape(tag['location'])}" if tag.get("location") else ""))
        for tag in tags
        if tag.get("id") in targets
        for row in CellRange(tag["ref"]).rows
        for cell in row
    )
    return dict(islice(links, _MOST_LINKS))


def _rows(sheet: Any, name: str, links: Mapping[tuple[int, int], str]) -> Iterator[GridRow]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    rows = widest = filled = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = [
            None if cell.value is None else _cell(cell, links.get((number, i))) for i, cell in enumerate(cells, 1)
        ]
        rows, widest, filled = rows + bool(cells), max(widest, len(cells)), filled + len(values) - values.count(None)
        if width := extent(values):
            check_sparseness(name, rows, widest, filled)
            yield GridRow(number, values[:width])


def _unmerged(rows: Iterable[GridRow], xml: bytes) -> Iterator[GridRow]:
    """A cell that is merged down a column holds for each of its rows, although only the first has the value."""
    from openpyxl.utils import range_boundaries

    ranges = [range_boundaries(found.decode()) for found in _MERGED.findall(xml)]
    starts: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in ranges:
        starts.setdefault(first, []).append((column - 1, last))
    running: dict[int, tuple[int, object]] = {}
    for number, given, _ in rows:
        running = {column: held for column, held in running.items() if held[0] >= number}
        cells = [*given, *[None] * (max(running, default=-1) + 1 - len(given))]
        for column, (_, value) in running.items():
            cells[column] = value
        running |= {column: (last, cells[column]) for column, last in starts.get(number, ()) if column < len(cells)}
        yield GridRow(number, cells)


def _cell(cell: Any, link: str | None) -> object:
    """A cell's value, which is `Styled` if it has a link or a number format."""
    value: Any = _value(cell)
    number_format = None if isinstance(value, str) or cell.number_format == "General" else cell.number_format
    if not (link or number_format) or isinstance(value, bool | ErrorValue | None):
        return value
    if isinstance(value, int | float):
        value = value if isinstance(value, SpeltNumber) else SpeltNumber(str(value))
    else:
        value = _STYLED[type(value)](*((value,) if isinstance(value, str) else value.__reduce__()[1]))
    value.number_format, value.link = number_format, link
    return value


def _value(cell: Any) -> object:
    """A cell as the spreadsheet shows it, where that loses nothing."""
    value = cell.value
    if cell.data_type == "e":
        return ErrorValue(value)
    if isinstance(value, str):
        return re.sub(r"_x([0-9A-Fa-f]{4})_", lambda code: chr(int(code[1], 16)), value) or None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if isinstance(value, int | float) and not isinstance(value, bool):
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return _number(int(value) if whole else value, cell.number_format or "General")
    return value


def _number(value: float, number_format: str) -> object:
    pattern = number_format.replace("\\", "")
    if isinstance(value, int) and value >= 0 and re.fullmatch(r"0[0 -]*0", pattern):
        # An order number or a postcode. As a number it would lose its zeros in the next program.
        digits = iter(str(value).zfill(pattern.count("0")))
        shown = re.sub("0", lambda _: next(digits), pattern) + "".join(digits)
        if not pattern.strip("0") or len(shown) == len(pattern):
            return shown
    if decimals := re.fullmatch(r"0+\.(0+)", pattern):
        shown = f"{value:0{len(pattern)}.{len(decimals[1])}f}"
        if float(shown) == value:
            return SpeltNumber(shown)
    return value
