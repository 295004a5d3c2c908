"""Writing tables as CSV, TSV, JSON, JSON Lines, Parquet or xlsx.

Each format is a generator that is sent the batches, and then None. If it is closed earlier, its file is abandoned.
"""

import csv
import datetime
import json
import logging
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors
from knn_pipeline.tables.cells import (
    Column,
    Styled,
    as_list,
    as_text,
    common_schema,
    conformed,
    escape_formula,
    json_ready,
)
from knn_pipeline.tables.table import Table
from knn_pipeline.text import listing

logger = logging.getLogger(__name__)

_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
_CELL_CHARACTERS = 32_767
_SHORTEST_CUT = 200
# What XML cannot hold or would change is written as _xHHHH_, and so is an underscore that would read as such a code.
_XML_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
OutputRows: TypeAlias = "Table | pa.Table | Sequence[Mapping[str, object]]"
_Sink: TypeAlias = Generator[None, Table | None, None]


class TableWriter:
    """Writes batches of rows in the format that the suffix names. The file appears, whole, when the block ends well.

    Text is never stored as a spreadsheet formula. In CSV, TSV and xlsx, nested values are written as JSON.
    The path is checked at construction, before any work is done for it.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self.path, self._overwrite = Path(path).expanduser(), overwrite
        self._shortened: set[str] = set()
        if self.path.suffix.lower() not in _FORMATS:
            raise DataError(
                f"Cannot tell which format to write {self.path} in. Give it one of the suffixes {', '.join(_FORMATS)}."
            )
        with write_errors(self.path, error=DataError):
            self._check_target()
        check_writable(self.path.resolve().parent, error=DataError)

    def __enter__(self) -> Self:
        self._sink = self._file()
        next(self._sink)
        return self

    def write(self, rows: OutputRows, *, added: Mapping[str, Column] | None = None) -> None:
        """Write rows whole, and the `added` columns of results after theirs.

        An added cell that is too long for a spreadsheet is shortened. One of `rows` never is.
        """
        if isinstance(rows, pa.Table):
            rows = Table(dict(zip(rows.column_names, rows.columns, strict=True)))
        elif not isinstance(rows, Table):
            rows = Table({name: [row.get(name) for row in rows] for name in dict.fromkeys(n for r in rows for n in r)})
        for name, cells in (added or {}).items():
            if name in rows.columns:
                raise DataError(f"Some rows have a column {name!r} already, which is the name of a result. Rename it.")
            if self.path.suffix.lower() == ".xlsx":
                cells = [self._fitted(name, cell) for cell in as_list(cells)]
            rows = rows.with_columns({name: cells})
        if rows.columns:
            self._sink.send(rows)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with suppress(StopIteration):
            if failure is None:
                self._sink.send(None)
        with suppress(DataError):  # A full disk fails again on closing.
            self._sink.close()

    def _file(self) -> _Sink:
        with write_errors(self.path, error=DataError), replacing(self.path.resolve()) as draft:
            yield from _FORMATS[self.path.suffix.lower()](draft)
            self._check_target()
        if self._shortened:
            columns = listing(sorted(self._shortened))
            logger.warning("Shortened cells of %s to fit a spreadsheet. The other formats hold them whole.", columns)

    def _fitted(self, name: str, cell: object) -> object:
        """As much of a result as a spreadsheet's cell holds. Lists and dicts stay valid JSON."""
        fitted, size = cell, _CELL_CHARACTERS
        while size and _length(_escaped(fitted)) > _CELL_CHARACTERS:
            fitted = _cut(cell, size := size * 3 // 4)
            self._shortened.add(name)
        return fitted

    def _check_target(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise DataError(f"{self.path} is not an ordinary file. Choose another name.")
        if self.path.exists() and not self._overwrite:
            raise DataError(f"{self.path} exists. Choose another name, or set overwrite=True (--overwrite).")


def write_table(rows: OutputRows, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a whole table as CSV, TSV, JSON, JSON Lines, Parquet or xlsx, by the suffix of `path`."""
    with TableWriter(path, overwrite=overwrite) as writer:
        writer.write(rows)


def _rows(table: Table, header: list[str]) -> Iterator[Sequence[object]]:
    """A batch's rows under a fixed header. The first batch fills in the empty `header`, and gives it as a row too."""
    if not header:
        header += table.columns
        yield header
    if new := [name for name in table.columns if name not in header]:
        raise DataError(f"The column {new[0]!r} is not in the first rows written. Write .jsonl or .parquet.")
    yield from zip(*(as_list(table.columns.get(name, [None] * len(table))) for name in header), strict=True)


def _json(path: Path) -> _Sink:
    """JSON Lines, or one JSON array with a row a line."""
    is_array, before = path.suffix.lower() == ".json", "\n"
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("[" if is_array else "")
        while (table := (yield)) is not None:
            for cells in zip(*map(as_list, table.columns.values()), strict=True):
                line = json.dumps(json_ready(dict(zip(table.columns, cells, strict=True))), ensure_ascii=False)
                file.write(before + line if is_array else line + "\n")
                before = ",\n"
        file.write("\n]\n" if is_array else "")


def _delimited(path: Path) -> _Sink:
    is_csv, header, changed, delimiter = path.suffix.lower() == ".csv", list[str](), 0, ""
    # Without the byte-order mark, Excel takes a CSV file to be in the system's legacy encoding.
    with path.open("w", encoding="utf-8-sig" if is_csv else "utf-8", newline="") as file:
        while (table := (yield)) is not None:
            delimiter = delimiter or ((table.delimiter or ",") if is_csv else "\t")
            for texts in ([as_text(cell) or "" for cell in cells] for cells in _rows(table, header)):
                csv.writer(file, delimiter=delimiter).writerow(escaped := list(map(escape_formula, texts)))
                changed += sum(map(str.__ne__, texts, escaped))
    if changed:
        logger.warning(
            "%s cell(s) start with =, +, - or @, and got an apostrophe in front, so that a spreadsheet does not "
            "run them as formulas. An Excel (.xlsx), JSON Lines or Parquet file holds them exactly.",
            f"{changed:,}",
        )


def _parquet(path: Path) -> _Sink:
    """Parquet needs its schema first, but a column can be all null until late, so batches wait on disk."""
    import pyarrow.parquet as pq

    with tempfile.TemporaryFile(dir=path.parent) as waiting, path.open("wb") as file:
        starts = []
        while (table := (yield)) is not None:
            starts.append(waiting.tell())
            with pa.ipc.new_stream(waiting, (batch := table.arrow).schema) as stream:
                stream.write_table(batch)

        def batches() -> Iterator[pa.Table]:
            for start in starts:
                waiting.seek(start)
                yield pa.ipc.open_stream(waiting).read_all()

        with pq.ParquetWriter(file, schema := common_schema(batches())) as writer:
            for batch in batches():
                writer.write_table(conformed(batch, schema))


def _workbook(path: Path) -> _Sink:
    from openpyxl import Workbook
    from openpyxl.writer.excel import ExcelWriter

    book, header, number = Workbook(write_only=True), list[str](), 0
    sheet = book.create_sheet("Sheet1")
    try:
        while (table := (yield)) is not None:
            for cells in _rows(table, header):
                if (number := number + 1) > _SHEET_ROWS or len(cells) > _SHEET_COLUMNS:
                    raise DataError(
                        f"A sheet holds {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns, but there are more. "
                        "Write .csv or .parquet."
                    )
                sheet.append([_cell(cell, sheet, number) for cell in cells])
        # `Workbook.save` leaves its archive open on a full disk, which prints a traceback when it is collected.
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            ExcelWriter(book, archive).write_data()
    finally:  # So does each of the two generators through which openpyxl writes a sheet.
        if (writer := sheet._writer) is not None:
            for stream in filter(None, (sheet._rows, writer.xf)):
                with suppress(OSError, ValueError):
                    stream.close()
            if Path(writer.out).exists():
                writer.cleanup()


def _cell(value: object, sheet: Any, row: int) -> object:
    from openpyxl.cell import WriteOnlyCell

    content = json_ready(value)
    dated = isinstance(value, datetime.date | datetime.time | datetime.timedelta) and content is not None
    # A spreadsheet has no time zones, no dates before 1900, and numbers of 15 digits.
    if dated and getattr(value, "tzinfo", None) is None and getattr(value, "year", 2000) > 1900:
        content = value
    elif not isinstance(content, float | None) and not (isinstance(content, int) and abs(content) < 10**15):
        content = _escaped(content)
    if isinstance(content, str) and _length(content) > _CELL_CHARACTERS:
        raise DataError(
            f"A spreadsheet cell holds {_CELL_CHARACTERS:,} characters, but one in row {row} has "
            f"{_length(content):,}. Write .csv, .jsonl or .parquet."
        )
    cell = WriteOnlyCell(sheet, content)
    if isinstance(content, str):
        cell.data_type = "s"  # or a text that starts with = would be stored as a formula
    if isinstance(value, Styled) and value.link:
        cell.hyperlink, cell.style = value.link, "Hyperlink"
    if isinstance(value, Styled) and value.number_format:
        cell.number_format = value.number_format
    return cell


def _escaped(value: object) -> str:
    return _XML_UNSAFE.sub(lambda unsafe: f"_x{ord(unsafe[0]):04X}_", as_text(value) or "")


def _length(text: str) -> int:
    """As a spreadsheet counts, for which an emoji is two characters."""
    return len(text.encode("utf-16-le")) // 2


def _cut(value: object, size: int) -> object:
    """About `size` characters of a value. A list's texts share them, and if that is not enough its end goes."""
    if isinstance(value, str):
        return value if len(value) <= size else value[:size] + "…"
    if isinstance(value, Mapping):
        return {key: _cut(item, size) for key, item in value.items()}
    if not isinstance(value, list) or not value:
        return value
    if size // len(value) >= _SHORTEST_CUT:
        return [_cut(item, size // len(value)) for item in value]
    kept = []
    for item in value:
        kept.append(_cut(item, _SHORTEST_CUT))
        if (size := size - len(as_text(kept[-1]) or "") - len(", ")) < 0:
            return kept[:-1]
    return kept


_FORMATS: dict[str, Callable[[Path], _Sink]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
