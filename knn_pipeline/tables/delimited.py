"""CSV and TSV: choosing the delimiter and the meaning of quote marks. Python's `csv` does the parsing."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from knn_pipeline import limits
from knn_pipeline.errors import Advised, DataError
from knn_pipeline.tables.cells import is_own_header, unescape_formula
from knn_pipeline.tables.columns import ColumnRequest
from knn_pipeline.tables.grid import HEAD_ROWS, GridRow, extent, find_header, grid_tables, kind
from knn_pipeline.tables.source import ONE_COLUMN, InputFile
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_HEAD_CHARACTERS = 2**20
_NO_DELIMITER = "\udfff"  # no decoded text holds a lone surrogate, so this delimiter never splits
_SEP_LINE = re.compile(r'"?sep=(.)"?\r?\n?', re.IGNORECASE)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False


@dataclass(frozen=True)
class _Candidate:
    """How the top of a file looks in one dialect, from its header or first row on.

    `matches` and `hints` count the required and the usable names in that row. `regularity` is the share of the rows
    that have `width` cells.
    """

    dialect: _Dialect
    first: GridRow
    width: int
    matches: int
    regularity: float
    hints: int = 0
    has_header: bool = False
    rows: int = 0
    prose: bool = False  # whether the delimiter behaves like punctuation


class _BrokenQuoteError(DataError):
    pass


def delimited_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    candidate = _choose_delimiter(file, request)
    file.layout.delimiter = candidate.dialect.delimiter.replace(_NO_DELIMITER, ONE_COLUMN)
    dialect = replace(candidate.dialect, quoted=_uses_quotes(file, candidate))
    own = candidate.has_header and is_own_header(candidate.first.cells)
    rows = (
        GridRow(number, [(unescape_formula(cell) if own else cell) or None for cell in cells], line)
        for number, cells, line in _parse(_lines(file), dialect, file.name, strict_from=candidate.first)
    )
    return grid_tables(rows, file, request)


def looks_delimited(file: InputFile, request: ColumnRequest) -> bool:
    """Whether a file that could be plain text has the columns asked for, or a header over rows of one width."""
    for candidate in _candidates(file, request, _DELIMITERS):
        needs_columns = candidate.matches > 1 or (request.by_number and request.required != ("1",))
        regular = candidate.first.line == 1 and candidate.regularity > 0.9
        likely = (
            candidate.matches
            or (candidate.has_header and not candidate.prose and (candidate.hints or candidate.rows > 2))
            or (candidate.dialect.delimiter == "\t" and request.names != {"text"})
        )
        if candidate.width > 1 and (needs_columns or (regular and likely)):
            return True
    return False


def _lines(file: InputFile) -> Iterator[str]:
    for number, line in enumerate(file.lines(), 1):
        yield "\n" if number == 1 and _SEP_LINE.fullmatch(line) else line


def _parse(
    lines: Iterable[str], dialect: _Dialect, name: str, *, strict_from: GridRow | None = None
) -> Iterator[GridRow]:
    """With `strict_from`, earlier lines are titles, and a misplaced quote mark from there on is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    lines, (number, _, first_line) = iter(lines), strict_from or GridRow(1, [], 1)
    for line, title in enumerate(islice(lines, first_line - 1), 1):
        if title.strip(_DELIMITERS + ' "\r\n'):
            yield GridRow(min(line, number - 1), [title], line)
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=strict_from is not None,
    )
    line = first_line
    try:
        for cells in reader:
            yield GridRow(number, cells, line)
            number, line = number + 1, first_line + reader.line_num
    except csv.Error:
        raise _BrokenQuoteError(
            Advised(
                f"{name}, row {number}: a cell opens with a quote mark but does not end with one. Inside a quoted "
                "cell, write quote marks twice.",
                "If they are ordinary text in this file, set quoting='none' (--quoting none).",
                "quoting",
            )
        ) from None


def _head(file: InputFile) -> list[str]:
    """The first lines. Very long ones say no more of the dialect than a few of them do."""
    head, size = list[str](), 0
    for line in islice(_lines(file), HEAD_ROWS + (file.source.header_row or 0)):
        head.append(line if len(line) <= 2 * _HEAD_CHARACTERS else "\n")
        if (size := size + len(head[-1])) > _HEAD_CHARACTERS and len(head) > (file.source.header_row or 2):
            break
    return head


def _candidates(file: InputFile, request: ColumnRequest, delimiters: str) -> list[_Candidate]:
    """For each delimiter, the better of the readings with and without quoting."""
    head = _head(file)
    quotings = [True, False] if file.source.quoting is None else [file.source.quoting == "standard"]
    return [
        max(
            (_try(head, _Dialect(delimiter, quoted), file, request) for quoted in quotings),
            key=lambda candidate: (candidate.matches, candidate.regularity),
        )
        for delimiter in delimiters
    ]


def _try(head: Sequence[str], dialect: _Dialect, file: InputFile, request: ColumnRequest) -> _Candidate:
    rows = [row for row in _parse(head, dialect, file.name) if extent(row.cells)]
    if not rows:
        return _Candidate(dialect, GridRow(1, [], 1), 1, 0, 0.0)
    index = find_header(rows, file.source, request)
    rows = rows[index or 0 :]
    first, widths = rows[0], Counter(len(row.cells) for row in rows)
    prose = dialect.delimiter in ",;" and _is_prose([row.cells[-1] for row in rows if len(row.cells) > 1])
    later = [cell for cell in first.cells[1:] if cell]
    if not dialect.padded and index is not None and later and all(cell.startswith(" ") for cell in later):
        return replace(_try(head, replace(dialect, padded=True), file, request), prose=prose)
    width = widths.most_common(1)[0][0] if index is None else len(first.cells)
    matches, hints = request.matches(first.cells), request.matches(first.cells, hints=True)
    return _Candidate(
        dialect, first, width, matches, widths[width] / len(rows), hints, index is not None, len(rows), prose
    )


def _is_prose(ends: Sequence[str]) -> bool:
    """Whether these last cells are the ends of sentences: they follow a space, and are neither labels nor numbers."""
    return len({end for end in ends if end.startswith(" ") and kind(end) != "number"}) > 0.7 * len(ends)


def _choose_delimiter(file: InputFile, request: ColumnRequest) -> _Candidate:
    if not any(line.strip(_DELIMITERS + " \r\n") for line in _lines(file)):
        raise DataError(f"{file.name} is empty.")
    announced = _SEP_LINE.fullmatch(next(file.lines(), ""))
    if stated := file.source.delimiter or (announced and announced[1]):
        return _candidates(file, request, stated.replace(ONE_COLUMN, _NO_DELIMITER))[0]
    *candidates, single = _candidates(file, request, _DELIMITERS + _NO_DELIMITER)
    tables = [candidate for candidate in candidates if _is_table(candidate, single, file, request)]
    if not tables:
        return single
    ranks = [(candidate.matches, candidate.hints, candidate.regularity, not candidate.prose) for candidate in tables]
    tied = [candidate for candidate, rank in zip(tables, ranks, strict=True) if rank == max(ranks)]
    if len(tied) > 1 and tied[0].dialect.delimiter != "\t":
        readings = " or ".join(f"{candidate.width} cells at {candidate.dialect.delimiter!r}" for candidate in tied)
        raise DataError(
            Advised(
                f"{file.name}, row {tied[0].first.number}: the rows split equally well into {readings}.",
                "Choose with delimiter= (--delimiter).",
                "delimiter",
            )
        )
    return tied[0]


def _is_table(candidate: _Candidate, single: _Candidate, file: InputFile, request: ColumnRequest) -> bool:
    """Where no header vouches for a delimiter, the commas in a single column of sentences must not pass for one."""
    if candidate.width == 1 or (candidate.matches, candidate.hints) < (single.matches, single.hints):
        return False
    if candidate.matches or (candidate.hints and candidate.has_header):
        return True
    if candidate.prose and not (request.by_number and request.required != ("1",)):
        return candidate.has_header and candidate.first.line <= single.first.line and candidate.regularity > 0.9
    usual = "\t" if file.layout.format == "tsv" else ","
    return candidate.regularity > 0.5 or (candidate.first.line == 1 and candidate.dialect.delimiter == usual)


def _uses_quotes(file: InputFile, candidate: _Candidate) -> bool:
    """Whether quote marks enclose cells. The whole file is consulted, since one stray mark can swallow many rows."""
    if file.source.quoting is not None:
        return file.source.quoting == "standard"
    if not any(b'"' in chunk for chunk in file.chunks()):
        return False
    plain = _count_plain_rows(file, candidate)
    try:
        rows = _parse(_lines(file), replace(candidate.dialect, quoted=True), file.name, strict_from=candidate.first)
        quoted_rows = sum(1 for row in rows if row.line >= candidate.first.line and extent(row.cells))
    except _BrokenQuoteError:
        if plain is None or (candidate.dialect.delimiter != "\t" and plain.enclosed > plain.stray):
            raise
        return False
    if plain is None or plain.header_quoted:
        return True
    if quoted_rows < plain.rows and candidate.width > 1:
        quoted = candidate.dialect.delimiter != "\t"
        logger.warning(
            Advised(
                f"{file.name} has {quoted_rows} rows if quote marks enclose cells, and {plain.rows} if they are text. "
                f"Reading {quoted_rows if quoted else plain.rows}, as is usual for this format.",
                "Choose with --quoting standard or --quoting none.",
                "quoting",
            )
        )
        return quoted
    # Many programs write TSV without any quoting, and those that quote do so only where they must.
    return candidate.dialect.delimiter != "\t" or (
        not plain.stray and (plain.needed > 0 or plain.enclosed >= plain.rows)
    )


@dataclass
class _PlainReading:
    """Counts of rows, and of cells by their quote marks, when those marks are taken as text."""

    rows: int = 0
    enclosed: int = 0
    needed: int = 0
    stray: int = 0
    header_quoted: bool = False


def _count_plain_rows(file: InputFile, candidate: _Candidate) -> _PlainReading | None:
    """None if some row would not fit the table, which shows that its quote marks hide a delimiter or a line break."""
    counts = _PlainReading()
    for row in _parse(_lines(file), replace(candidate.dialect, quoted=False), file.name, strict_from=candidate.first):
        if row.line < candidate.first.line or not extent(row.cells):
            continue
        marked = [cell for cell in row.cells if '"' in cell]
        if len(row.cells) != candidate.width and any(cell[0] == '"' or cell[-1] == '"' for cell in marked):
            return None
        enclosed = [cell for cell in marked if re.fullmatch(r'"(?:[^"]|"")*+"', cell)]
        counts.header_quoted |= row.line == candidate.first.line and candidate.hints > 0 and bool(enclosed)
        counts.rows += 1
        counts.enclosed += len(enclosed)
        counts.needed += sum('"' in cell[1:-1] or "," in cell for cell in enclosed)
        counts.stray += len(marked) - len(enclosed)
    return counts
