"""The one way in for tables: whatever the data is, it comes out as `Table`s."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from knn_pipeline.errors import DataError
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.tables import columnar, records
from knn_pipeline.tables.delimited import delimited_tables, looks_delimited
from knn_pipeline.tables.source import ONE_COLUMN, Format, InputFile, Layout, TableSource, suffix_format
from knn_pipeline.tables.table import ColumnRequest, Table
from knn_pipeline.tables.workbook import workbook_tables
from knn_pipeline.text import as_names, fold

Data: TypeAlias = TableSource | Table | str | os.PathLike[str] | Mapping[str, object] | Iterable[object]
"""A file, folder or Hub id; a `Dataset`, `DataFrame` or Arrow table; a list of dicts or strings; a dict of lists."""

_MARKUP = re.compile(r"(<(\?xml|!doctype|html|head|meta|style|body|table)\b|MIME-Version:)", re.IGNORECASE)
_READERS: dict[Format, Callable[[InputFile, ColumnRequest], Iterator[Table]]] = {
    "csv": delimited_tables,
    "tsv": delimited_tables,
    "json": records.json_tables,
    "jsonl": records.json_tables,
    "txt": records.text_tables,
    "parquet": columnar.parquet_tables,
    "xlsx": workbook_tables,
}


@dataclass(frozen=True)
class Preview:
    """A file's first rows, or else the `problem` that stopped them, and how it was read."""

    table: Table | None
    problem: DataError | None
    layout: Layout


def read_table(data: Data, *, columns: Iterable[str] = (), optional: Iterable[str] = ()) -> Table:
    """Read a whole table, with all its columns.

    Args:
        data: What to read. A `TableSource` carries options for reading it.
        columns: The columns that must be there, by name or by number from 1. They help to find the header.
        optional: Columns that will be used if they are there.

    Raises:
        DataError: A column is missing, or the data is unreadable or ambiguous.
    """
    (table,) = iter_table(data, columns=columns, optional=optional, batch_rows=sys.maxsize)
    return table


def iter_table(
    data: Data, *, columns: Iterable[str] = (), optional: Iterable[str] = (), batch_rows: int = 8192
) -> Iterator[Table]:
    """Like `read_table`, in batches. A table without rows gives one empty batch.

    Memory is bounded for all but workbooks, JSON documents and Python lists.
    """
    return _read(data, ColumnRequest(as_names(columns), as_names(optional), batch_rows), Layout())


def preview_table(
    source: TableSource, *, rows: int = 5, columns: Iterable[str] = (), optional: Iterable[str] = ()
) -> Preview:
    """Read a file's first `rows` rows, and say which sheet, header row, delimiter and encoding were taken.

    A file that cannot be read raises nothing, so that the choices made up to there can be shown and changed.
    """
    layout, request = Layout(), ColumnRequest(as_names(columns), as_names(optional), rows, first_only=True)
    try:
        return Preview(next(_read(source, request, layout)), None, layout)
    except DataError as problem:
        return Preview(None, problem, layout)


def _read(data: Data, request: ColumnRequest, layout: Layout) -> Iterator[Table]:
    one_hot = (data.one_hot if isinstance(data, TableSource) else None) or {}
    made = {fold(name) for name in one_hot}
    stored = replace(
        request,
        required=tuple(column for column in request.required if fold(column) not in made),
        optional=(*request.optional, *one_hot),
    )
    notices = data.notices if isinstance(data, Table) else set()
    multiple_choice = set[str]()
    for table in _tables(data, stored, layout):
        for name, labels in one_hot.items():
            if table.has(name) or any(map(table.has, labels)):  # The same flags also serve tables without labels.
                name = table.resolve(name) if table.has(name) else name
                table = table.with_columns({name: table.one_hot(name, labels)})
        for column in request.required:
            table.resolve(column)
        is_split = layout.format == "csv" and layout.delimiter != ONE_COLUMN
        delimiter = layout.delimiter if is_split else table.delimiter
        yield replace(table, notices=notices, multiple_choice=multiple_choice, delimiter=delimiter)


def _tables(data: Any, request: ColumnRequest, layout: Layout) -> Iterable[Table]:
    if isinstance(data, TableSource | str | os.PathLike):
        source = data if isinstance(data, TableSource) else TableSource(data)
        if names_dataset(source):
            return columnar.dataset_tables(columnar.open_dataset(source), str(source), request)
        check_exists(source)
        file = InputFile(source, layout)
        layout.format = _format(file, request)
        return _READERS[layout.format](file, request)
    if _is(data, "pandas", "DataFrame"):
        return columnar.frame_tables(data, "the DataFrame", request)
    if isinstance(data, Table):
        return (data.slice(span.start, span.stop) for span in request.spans(len(data)))
    if _is(data, "datasets", "DatasetDict") or _is(data, "datasets", "IterableDatasetDict"):
        data = data[columnar.choose_split(data, TableSource("the dataset"))]
    if _is(data, "datasets", "Dataset"):
        return columnar.dataset_tables(data, "the dataset", request)
    if _is(data, "datasets", "IterableDataset"):
        return columnar.stream_tables(data, "the dataset", request)
    if _is(data, "polars", "LazyFrame") or _is(data, "polars", "DataFrame"):
        data = data.lazy().collect().to_arrow()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return columnar.arrow_tables(
            (data[span] for span in request.spans(len(data))), data.schema, "the table", request
        )
    if isinstance(data, Iterable) and not isinstance(data, bytes) and not hasattr(data, "read"):
        return records.python_tables(data, "the data", request)
    raise DataError(
        "Expected a path, a Hub id, a Dataset, a DataFrame, a list of dicts or a dict of lists, "
        f"but got a value of type {type(data).__name__}."
    )


def _is(data: object, module: str, name: str) -> bool:
    """An object cannot come from a library that was never imported, so none is imported to ask."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def names_dataset(source: TableSource) -> bool:
    """Whether this is a folder or a Hub id, which `datasets` opens, and not a file."""
    location = os.path.expanduser(source.source)  # noqa: PTH111 (Path's raises on an unknown user)
    # Unlike Path's, these tests do not raise on a name that is too long, such as a text given by mistake.
    if source.source == "-" or os.path.exists(location):  # noqa: PTH110
        return source.source != "-" and os.path.isdir(location)  # noqa: PTH112
    like_file = suffix_format(Path(location)) or location.lower().endswith((".gz", ".zip", ".xls", ".ods"))
    return not like_file and is_hub_id(source.source)


def check_exists(source: TableSource) -> None:
    """Refuse what is neither there nor a Hub id."""
    location = os.path.expanduser(source.source)  # noqa: PTH111
    if source.source != "-" and not os.path.exists(location) and not names_dataset(source):  # noqa: PTH110
        advice = "Download it first, or give" if "://" in location else "Give"
        raise DataError(f"There is no file {str(source)[:300]!r}. {advice} a path, or a Hub id of the form OWNER/NAME.")


def _format(file: InputFile, request: ColumnRequest) -> Format:
    source = file.source
    if not file.start:
        raise DataError(f"{file.name} is empty.")
    if source.format:
        return source.format
    if file.start.startswith(b"PAR1\x15"):
        return "parquet"
    if file.start.startswith(b"PK\x03\x04"):
        return "xlsx"
    if file.suffix_format not in ("xlsx", "parquet") and any(map(_MARKUP.match, file.top(1))):
        raise DataError(
            f"{file.name} holds HTML or XML, whatever its name says. Open it in a spreadsheet, and save it as "
            ".xlsx or CSV.",
            "If each line is a text, set format='txt' (--format txt).",
        )
    if file.suffix_format not in (None, "txt"):
        return file.suffix_format or "txt"
    if source.delimiter or source.quoting:
        return "csv"
    if records.looks_like_json(file):
        return "json"
    return "csv" if not records.looks_like_fasttext(file) and looks_delimited(file, request) else "txt"
