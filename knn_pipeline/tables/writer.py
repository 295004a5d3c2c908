"""Writing tables as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."""

import csv
import datetime
import json
import logging
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import IO, Any, Self, TypeAlias

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors
from knn_pipeline.tables.cells import Column, Styled, as_list, as_text, escape_formula, json_ready, to_arrow
from knn_pipeline.tables.columns import listing
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)


_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
_CELL_CHARACTERS = 32_767
_SHORTEST_CUT = 200
# What XML cannot hold or would change is written as _xHHHH_, and so is an underscore that would read as such a code.
_XML_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
OutputRows: TypeAlias = "Table | pa.Table | Sequence[Mapping[str, object]]"


class _Format:
    """Takes batches of rows for one file. Unless `write` is overridden, the first batch fixes the columns."""

    _file: IO[Any]
    _names: list[str] | None = None

    def write(self, batch: Mapping[str, Column]) -> None:
        if self._names is None:
            self._names = list(batch)
            self._append(self._names)
        if new := [name for name in batch if name not in self._names]:
            raise DataError(f"The column {new[0]!r} is not in the first rows written. Write .jsonl or .parquet.")
        blank = [None] * len(next(iter(batch.values())))
        for cells in zip(*(as_list(batch.get(name, blank)) for name in self._names), strict=True):
            self._append(cells)

    def _append(self, cells: Sequence[object]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Write what is still missing from the file."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what is open, whether or not the file is complete."""
        self._file.close()


class _Json(_Format):
    """JSON Lines, or one JSON array with a row a line."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w", encoding="utf-8", newline="")
        self._array = path.suffix.lower() == ".json"
        self._started = False

    def write(self, batch: Mapping[str, Column]) -> None:
        for cells in zip(*map(as_list, batch.values()), strict=True):
            line = json.dumps(json_ready(dict(zip(batch, cells, strict=True))), ensure_ascii=False)
            self._file.write((",\n" if self._started else "[\n") + line if self._array else line + "\n")
            self._started = True

    def finish(self) -> None:
        if self._array:
            self._file.write("\n]\n" if self._started else "[]\n")


class _Delimited(_Format):
    def __init__(self, path: Path) -> None:
        self.delimiter = "," if path.suffix.lower() == ".csv" else "\t"
        # Without the byte-order mark, Excel takes a CSV file to be in the system's legacy encoding.
        self._file = path.open("w", encoding="utf-8-sig" if self.delimiter == "," else "utf-8", newline="")
        self._escaped = 0

    def _append(self, cells: Sequence[object]) -> None:
        texts = [as_text(cell) or "" for cell in cells]
        escaped = list(map(escape_formula, texts))
        self._escaped += sum(map(str.__ne__, texts, escaped))
        csv.writer(self._file, delimiter=self.delimiter).writerow(escaped)

    def finish(self) -> None:
        if self._escaped:
            logger.warning(
                "%s cell(s) start with =, +, - or @, and got an apostrophe in front, so that a spreadsheet does not "
                "run them as formulas. An Excel (.xlsx), JSON Lines or Parquet file holds them exactly.",
                f"{self._escaped:,}",
            )


class _Workbook(_Format):
    def __init__(self, path: Path) -> None:
        import openpyxl

        self._path = path
        self._book = openpyxl.Workbook(write_only=True)
        self._sheet = self._book.create_sheet("Sheet1")
        self._rows = 0
        self._shortened: dict[str, None] = {}

    def shortened(self, name: str, column: Column) -> list[object]:
        """A column of results in which every cell fits. Lists and dicts stay valid JSON."""
        cells = list(as_list(column))
        for i, cell in enumerate(cells):
            size = _CELL_CHARACTERS
            while size and _length(_escaped(cells[i])) > _CELL_CHARACTERS:
                size = size * 3 // 4
                cells[i], self._shortened[name] = _cut(cell, size), None
        return cells

    def _append(self, cells: Sequence[object]) -> None:
        self._rows += 1
        if self._rows > _SHEET_ROWS or len(cells) > _SHEET_COLUMNS:
            raise DataError(
                f"A sheet holds {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns, but there are more. "
                "Write .csv or .parquet."
            )
        self._sheet.append([self._cell(cell) for cell in cells])

    def _cell(self, value: object) -> object:
        from openpyxl.cell import WriteOnlyCell

        content = self._content(value)
        if not isinstance(content, str) and not isinstance(value, Styled):
            return content
        cell = WriteOnlyCell(self._sheet, content)
        if isinstance(content, str):
            cell.data_type = "s"  # or a text that starts with = would be stored as a formula
        if isinstance(value, Styled) and value.link:
            cell.hyperlink, cell.style = value.link, "Hyperlink"
        if isinstance(value, Styled) and value.number_format:
            cell.number_format = value.number_format
        return cell

    def _content(self, value: object) -> object:
        plain = json_ready(value)
        if plain is None or isinstance(plain, float) or (isinstance(plain, int) and abs(plain) < 10**15):
            return plain
        # A spreadsheet has no time zones, and no dates before 1900.
        dated = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
        if dated and getattr(value, "tzinfo", None) is None and getattr(value, "year", 2000) > 1900:
            return value
        if _length(text := _escaped(plain)) > _CELL_CHARACTERS:
            raise DataError(
                f"A spreadsheet cell holds {_CELL_CHARACTERS:,} characters, but one in row {self._rows} has "
                f"{_length(text):,}. Write .csv, .jsonl or .parquet."
            )
        return text

    def finish(self) -> None:
        from openpyxl.writer.excel import ExcelWriter

        # `Workbook.save` leaves its archive open on a full disk, which prints a traceback when it is collected.
        with zipfile.ZipFile(self._path, "w", zipfile.ZIP_DEFLATED) as archive:
            ExcelWriter(self._book, archive).write_data()
        if self._shortened:
            logger.warning(
                "Shortened cells of %s to fit a spreadsheet. The other formats hold them whole.",
                listing(list(self._shortened)),
            )

    def close(self) -> None:
        """openpyxl writes a sheet through two generators. Left open on a full disk, each prints a traceback."""
        if (writer := self._sheet._writer) is not None:
            for stream in filter(None, (self._sheet._rows, writer.xf)):
                with suppress(OSError, ValueError):
                    stream.close()
            if Path(writer.out).exists():
                writer.cleanup()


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


class _Parquet(_Format):
    """Parquet needs its schema first, but a column can be all null until late, so batches wait on disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 (closed by `close`)
        self._starts: list[int] = []
        self._types: dict[str, pa.DataType] = {}
        self._as_text: set[str] = set()

    def write(self, batch: Mapping[str, Column]) -> None:
        table = pa.table(
            {name: to_arrow(cells) if isinstance(cells, Sequence) else cells for name, cells in batch.items()}
        )
        for name, column in zip(table.column_names, table.columns, strict=True):
            kind = pa.null() if name in self._types and column.null_count == len(column) else column.type
            self._widen(name, kind, filled=column.null_count < len(column))
        self._starts.append(self._file.tell())
        with pa.ipc.new_stream(self._file, table.schema) as stream:
            stream.write_table(table)

    def _widen(self, name: str, kind: pa.DataType, *, filled: bool) -> None:
        known = self._types.get(name, pa.null())
        if not filled and kind == pa.string():  # the type of a column that has had no value yet
            kind = pa.null()
        try:
            both = [pa.schema({name: known}), pa.schema({name: kind})]
            self._types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
        except pa.ArrowException:
            self._as_text.add(name)
        if "struct<>" in str(kind):  # Parquet has no type for an empty dict
            self._as_text.add(name)

    def finish(self) -> None:
        import pyarrow.parquet as pq

        textual = self._as_text | {name for name, kind in self._types.items() if kind == pa.null()}
        schema = pa.schema({name: pa.string() if name in textual else kind for name, kind in self._types.items()})
        with self._path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for start in self._starts:
                self._file.seek(start)
                table = pa.ipc.open_stream(self._file).read_all()
                writer.write_table(pa.table([self._conform(table, field) for field in schema], schema=schema))

    def _conform(self, table: pa.Table, field: pa.Field) -> pa.Array:
        if field.name not in table.column_names:
            return pa.nulls(table.num_rows, field.type)
        column = table.column(field.name)
        if column.type == field.type:
            return column
        cells = column.to_pylist()
        return pa.array([as_text(cell) for cell in cells] if field.name in self._as_text else cells, field.type)


_FORMATS: dict[str, Callable[[Path], _Format]] = {
    ".csv": _Delimited,
    ".tsv": _Delimited,
    ".jsonl": _Json,
    ".json": _Json,
    ".parquet": _Parquet,
    ".xlsx": _Workbook,
}


class TableWriter:
    """Writes batches of rows in the format that the suffix names. The file appears, whole, when the block ends well.

    Text is never stored as a spreadsheet formula. In CSV, TSV and xlsx, nested values are written as JSON.
    The path is checked at construction, before any work is done for it.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._overwrite = overwrite
        if self.path.suffix.lower() not in _FORMATS:
            raise DataError(
                f"Cannot tell which format to write {self.path} in. Give it one of the suffixes {', '.join(_FORMATS)}."
            )
        with write_errors(self.path, error=DataError):
            self._check_target()
        check_writable(self.path.resolve().parent, error=DataError)

    def __enter__(self) -> Self:
        self._session = self._open()
        self._output = self._session.__enter__()
        return self

    def write(self, rows: OutputRows, *, added: Mapping[str, Column] | None = None) -> None:
        """Write rows whole, and the `added` columns of results after theirs.

        An added cell that is too long for a spreadsheet is shortened. One of `rows` never is.
        """
        columns = _columns(rows)
        if isinstance(rows, Table) and isinstance(self._output, _Delimited) and self.path.suffix.lower() == ".csv":
            self._output.delimiter = rows.delimiter or self._output.delimiter
        for name, cells in (added or {}).items():
            if name in columns:
                raise DataError(f"Some rows have a column {name!r} already, which is the name of a result. Rename it.")
            columns[name] = self._output.shortened(name, cells) if isinstance(self._output, _Workbook) else cells
        if columns:
            with write_errors(self.path, error=DataError):
                self._output.write(columns)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    @contextmanager
    def _open(self) -> Iterator[_Format]:
        with ExitStack() as stack:
            with write_errors(self.path, error=DataError):
                output = _FORMATS[self.path.suffix.lower()](stack.enter_context(replacing(self.path.resolve())))
            try:
                yield output
                with write_errors(self.path, error=DataError):
                    output.finish()
                    output.close()
                    self._check_target()
                    stack.close()
            finally:
                with suppress(OSError):  # a full disk fails again on closing
                    output.close()

    def _check_target(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise DataError(f"{self.path} is not an ordinary file. Choose another name.")
        if self.path.exists() and not self._overwrite:
            raise DataError(f"{self.path} exists. Choose another name, or set overwrite=True (--overwrite).")


def _columns(rows: OutputRows) -> dict[str, Column]:
    if isinstance(rows, Table):
        return rows.cells()
    if isinstance(rows, pa.Table):
        return Table(rows).cells()
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def write_table(rows: OutputRows, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a whole table as CSV, TSV, JSON, JSON Lines, Parquet or xlsx, by the suffix of `path`."""
    with TableWriter(path, overwrite=overwrite) as writer:
        writer.write(rows)
