"""The one way out for tables."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self, TypeAlias

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors
from knn_pipeline.tables.cells import Column
from knn_pipeline.tables.sinks import DelimitedSink, JsonSink, ParquetSink, Sink, WorkbookSink
from knn_pipeline.tables.table import Table

OutputRows: TypeAlias = "Table | pa.Table | Sequence[Mapping[str, object]]"

_SINKS: dict[str, Callable[[Path], Sink]] = {
    ".csv": partial(DelimitedSink, delimiter=","),
    ".tsv": partial(DelimitedSink, delimiter="\t"),
    ".jsonl": partial(JsonSink, array=False),
    ".json": partial(JsonSink, array=True),
    ".parquet": ParquetSink,
    ".xlsx": WorkbookSink,
}


class TableWriter:
    """Writes batches of rows in the format that the suffix names. The file appears, whole, when the block ends well.

    Text is never stored as a spreadsheet formula. In CSV, TSV and xlsx, nested values are written as JSON.
    The path is checked at construction, before any work is done for it.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._overwrite = overwrite
        if self.path.suffix.lower() not in _SINKS:
            raise DataError(
                f"Cannot tell which format to write {self.path} in. Give it one of the suffixes {', '.join(_SINKS)}."
            )
        with write_errors(self.path, error=DataError):
            self._check_target()
        check_writable(self.path.resolve().parent, error=DataError)

    def __enter__(self) -> Self:
        self._session = self._open()
        self._sink = self._session.__enter__()
        return self

    def write(self, rows: OutputRows, *, added: Mapping[str, Column] | None = None) -> None:
        """Write rows whole, and the `added` columns of results after theirs.

        An added cell that is too long for a spreadsheet is shortened. One of `rows` never is.
        """
        columns = _columns(rows)
        if isinstance(rows, Table) and isinstance(self._sink, DelimitedSink) and self.path.suffix.lower() == ".csv":
            self._sink.delimiter = rows.delimiter or self._sink.delimiter
        for name, cells in (added or {}).items():
            if name in columns:
                raise DataError(f"Some rows have a column {name!r} already, which is the name of a result. Rename it.")
            columns[name] = self._sink.shortened(name, cells) if isinstance(self._sink, WorkbookSink) else cells
        if columns:
            with write_errors(self.path, error=DataError):
                self._sink.write(columns)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    @contextmanager
    def _open(self) -> Iterator[Sink]:
        with ExitStack() as stack:
            with write_errors(self.path, error=DataError):
                sink = _SINKS[self.path.suffix.lower()](stack.enter_context(replacing(self.path.resolve())))
            try:
                yield sink
                with write_errors(self.path, error=DataError):
                    sink.finish()
                    self._check_target()
                    stack.close()
            finally:
                with suppress(OSError):  # a full disk fails again on closing
                    sink.close()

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
