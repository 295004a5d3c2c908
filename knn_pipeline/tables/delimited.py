"""CSV and TSV: choosing the delimiter and the meaning of quote marks. Python's `csv` does the parsing."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Final, NamedTuple

from knn_pipeline import limits
from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables.cells import is_own_header, unescape_formula
from knn_pipeline.tables.grid import HEAD_ROWS, GridRow, extent, find_header, grid_tables, kind
from knn_pipeline.tables.source import ONE_COLUMN, InputFile
from knn_pipeline.tables.table import ColumnRequest, Table

logger = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_HEAD_CHARACTERS = 2**20
_NO_DELIMITER = "\udfff"  # no decoded text holds a lone surrogate, so this delimiter never splits
_SEP_LINE = re.compile(r'"?sep=(.)"?\r?\n?', re.IGNORECASE)


class _Dialect(NamedTuple):
    """One way to split a file's lines, and how its top then looks from the header or first row on.

    `matches` and `hints` count the required and the usable names in that row. `regularity` is the share of the rows
    that have `width` cells.
    """

    delimiter: str
    quoted: bool
    padded: bool = False
    first: GridRow = GridRow(1, [], 1)
    width: int = 1
    matches: int = 0
    regularity: float = 0.0
    hints: int = 0
    has_header: bool = False
    rows: int = 0
    prose: bool = False  # whether the delimiter behaves like punctuation


def delimited_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    dialect = _choose_delimiter(file, request)
    file.layout.delimiter = dialect.delimiter.replace(_NO_DELIMITER, ONE_COLUMN)
    own = dialect.has_header and is_own_header(dialect.first.cells)
    rows = (
        GridRow(number, [(unescape_formula(cell) if own else cell) or None for cell in cells], line)
        for number, cells, line in _parse(_lines(file), dialect._replace(quoted=_uses_quotes(file, dialect)), file.name)
    )
    return grid_tables(rows, file, request)


def looks_delimited(file: InputFile, request: ColumnRequest) -> bool:
    """Whether a file that could be plain text has the columns asked for, or a header over rows of one width."""
    for dialect in _candidates(file, request, _DELIMITERS):
        needs_columns = dialect.matches > 1 or (request.by_number and request.required != ("1",))
        regular = dialect.first.line == 1 and dialect.regularity > 0.9
        likely = (
            dialect.matches
            or (dialect.has_header and not dialect.prose and (dialect.hints or dialect.rows > 2))
            or (dialect.delimiter == "\t" and request.names != {"text"})
        )
        if dialect.width > 1 and (needs_columns or (regular and likely)):
            return True
    return False


def _lines(file: InputFile) -> Iterator[str]:
    for number, line in enumerate(file.lines(), 1):
        yield "\n" if number == 1 and _SEP_LINE.fullmatch(line) else line


def _parse(lines: Iterable[str], dialect: _Dialect, name: str, *, strict: bool = True) -> Iterator[GridRow]:
    """The lines above the dialect's first row are titles. With `strict`, a misplaced quote mark is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    lines, (number, _, first_line) = iter(lines), dialect.first
    for line, title in enumerate(islice(lines, first_line - 1), 1):
        if title.strip(_DELIMITERS + ' "\r\n'):
            yield GridRow(min(line, number - 1), [title], line)
    quoting: Final = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.padded, strict=strict
    )
    line = first_line
    try:
        for cells in reader:
            yield GridRow(number, cells, line)
            number, line = number + 1, first_line + reader.line_num
    except csv.Error:
        raise DataError(
            f"{name}, row {number}: a cell opens with a quote mark but does not end with one. Inside a quoted "
            "cell, write quote marks twice.",
            "If they are ordinary text in this file, set quoting='none' (--quoting none).",
            "quoting",
        ) from None


def _head(file: InputFile) -> list[str]:
    """The first lines. Very long ones say no more of the dialect than a few of them do."""
    head, size = list[str](), 0
    for line in islice(_lines(file), HEAD_ROWS + (file.source.header_row or 0)):
        head.append(line if len(line) <= 2 * _HEAD_CHARACTERS else "\n")
        if (size := size + len(head[-1])) > _HEAD_CHARACTERS and len(head) > (file.source.header_row or 2):
            break
    return head


def _candidates(file: InputFile, request: ColumnRequest, delimiters: str) -> list[_Dialect]:
    """For each delimiter, the better of the readings with and without quoting."""
    head = _head(file)
    quotings = [True, False] if file.source.quoting is None else [file.source.quoting == "standard"]
    tried = ([_try(head, _Dialect(one, quoted), file, request) for quoted in quotings] for one in delimiters)
    return [max(both, key=lambda dialect: (dialect.matches, dialect.regularity)) for both in tried]


def _try(head: Sequence[str], dialect: _Dialect, file: InputFile, request: ColumnRequest) -> _Dialect:
    rows = [row for row in _parse(head, dialect, file.name, strict=False) if extent(row.cells)]
    if not rows:
        return dialect
    index = find_header(rows, file.source, request)
    rows = rows[index or 0 :]
    first, widths = rows[0], Counter(len(row.cells) for row in rows)
    prose = dialect.delimiter in ",;" and _is_prose([row.cells[-1] for row in rows if len(row.cells) > 1])
    later = [cell for cell in first.cells[1:] if cell]
    if not dialect.padded and index is not None and later and all(cell.startswith(" ") for cell in later):
        return _try(head, dialect._replace(padded=True), file, request)._replace(prose=prose)
    width = widths.most_common(1)[0][0] if index is None else len(first.cells)
    matches, hints = request.matches(first.cells), request.matches(first.cells, hints=True)
    found = dialect._replace(first=first, width=width, matches=matches, hints=hints, has_header=index is not None)
    return found._replace(regularity=widths[width] / len(rows), rows=len(rows), prose=prose)


def _is_prose(ends: Sequence[str]) -> bool:
    """Whether these last cells are the ends of sentences: they follow a space, and are neither labels nor numbers."""
    return len({end for end in ends if end.startswith(" ") and kind(end) != "number"}) > 0.7 * len(ends)


def _choose_delimiter(file: InputFile, request: ColumnRequest) -> _Dialect:
    if not any(line.strip(_DELIMITERS + " \r\n") for line in _lines(file)):
        raise DataError(f"{file.name} is empty.")
    announced = _SEP_LINE.fullmatch(next(file.lines(), ""))
    if stated := file.source.delimiter or (announced and announced[1]):
        return _candidates(file, request, stated.replace(ONE_COLUMN, _NO_DELIMITER))[0]
    *candidates, single = _candidates(file, request, _DELIMITERS + _NO_DELIMITER)
    tables = [dialect for dialect in candidates if _is_table(dialect, single, file, request)]
    if not tables:
        return single
    ranks = [(dialect.matches, dialect.hints, dialect.regularity, not dialect.prose) for dialect in tables]
    tied = [dialect for dialect, rank in zip(tables, ranks, strict=True) if rank == max(ranks)]
    if len(tied) > 1 and tied[0].delimiter != "\t":
        readings = " or ".join(f"{dialect.width} cells at {dialect.delimiter!r}" for dialect in tied)
        raise DataError(
            f"{file.name}, row {tied[0].first.number}: the rows split equally well into {readings}.",
            "Choose with delimiter= (--delimiter).",
            "delimiter",
        )
    return tied[0]


def _is_table(dialect: _Dialect, single: _Dialect, file: InputFile, request: ColumnRequest) -> bool:
    """Where no header vouches for a delimiter, the commas in a single column of sentences must not pass for one."""
    if dialect.width == 1 or (dialect.matches, dialect.hints) < (single.matches, single.hints):
        return False
    if dialect.matches or (dialect.hints and dialect.has_header):
        return True
    if dialect.prose and not (request.by_number and request.required != ("1",)):
        return dialect.has_header and dialect.first.line <= single.first.line and dialect.regularity > 0.9
    usual = "\t" if file.layout.format == "tsv" else ","
    return dialect.regularity > 0.5 or (dialect.first.line == 1 and dialect.delimiter == usual)


def _uses_quotes(file: InputFile, dialect: _Dialect) -> bool:
    """Whether quote marks enclose cells. The whole file is consulted, since one stray mark can swallow many rows."""
    if file.source.quoting is not None or not any(b'"' in chunk for chunk in file.chunks()):
        return file.source.quoting == "standard"

    def rows(quoted: bool) -> Iterator[GridRow]:
        found = _parse(_lines(file), dialect._replace(quoted=quoted), file.name)
        return (row for row in found if row.line >= dialect.first.line and extent(row.cells))

    # First the marks are taken as text, and the cells that have any are counted.
    plain_rows = enclosed = needed = stray = 0
    is_tsv, header_quoted = dialect.delimiter == "\t", False
    for row in rows(quoted=False):
        marked = [cell for cell in row.cells if '"' in cell]
        if len(row.cells) != dialect.width and any(cell[0] == '"' or cell[-1] == '"' for cell in marked):
            deque(rows(quoted=True), maxlen=0)  # A broken one is refused now, before any work is done.
            return True  # They hide a delimiter or a line break.
        whole = [cell for cell in marked if re.fullmatch(r'"(?:[^"]|"")*+"', cell)]
        header_quoted |= row.line == dialect.first.line and dialect.hints > 0 and bool(whole)
        plain_rows, enclosed, stray = plain_rows + 1, enclosed + len(whole), stray + len(marked) - len(whole)
        needed += sum('"' in cell[1:-1] or "," in cell for cell in whole)
    try:
        quoted_rows = sum(1 for _ in rows(quoted=True))
    except DataError:
        if not is_tsv and enclosed > stray:
            raise
        return False
    if not header_quoted and quoted_rows < plain_rows and dialect.width > 1:
        cause = f"{file.name} has {quoted_rows} rows if quote marks enclose cells, and {plain_rows} if they are text. "
        cause += f"Reading {plain_rows if is_tsv else quoted_rows}, as is usual for this format."
        logger.warning(Advised(cause, "Choose with --quoting standard or --quoting none.", "quoting"))
        return not is_tsv
    # Many programs write TSV without any quoting, and those that quote do so only where they must.
    return header_quoted or not is_tsv or (not stray and (needed > 0 or enclosed >= plain_rows))
