"""Tables whose columns have types: Parquet, Arrow, pandas, and `datasets` from memory, a folder or the Hub."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.hub_access import hub_errors
from knn_pipeline.tables.cells import json_ready
from knn_pipeline.tables.columns import ColumnRequest, distinct_names, listing
from knn_pipeline.tables.grid import batches
from knn_pipeline.tables.records import record_keys, record_tables
from knn_pipeline.tables.source import InputFile, TableSource, check_size
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)


def parquet_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    import pyarrow.parquet as pq

    with file.open() as stream:
        try:
            parquet = pq.ParquetFile(stream, pre_buffer=False)
            if file.source.max_bytes is not None:
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                size = sum(group.total_byte_size for group in groups)
                check_size(file.source, size, packed=file.path.stat().st_size)
            parts: Iterable[pa.Table]
            if parquet.metadata.num_rows <= request.batch_rows:
                parts = [parquet.read()]
            else:
                parts = (pa.Table.from_batches([batch]) for batch in parquet.iter_batches(request.batch_rows))
            yield from _typed_tables(parts, _features(parquet.schema_arrow), file.name, request)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{file.name} is not a readable Parquet file ({error}). Copy it again.") from None


def arrow_tables(table: pa.Table, name: str, request: ColumnRequest) -> Iterator[Table]:
    return _typed_tables((table[span] for span in request.spans(len(table))), _features(table.schema), name, request)


def frame_tables(frame: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    names = distinct_names([str(column) for column in frame.columns], request, name)
    columns = [_whole_numbers(frame.iloc[:, i]) for i in range(len(names))]
    for span in request.spans(len(frame)):
        cells = {key: column.iloc[span].tolist() for key, column in zip(names, columns, strict=True)}
        yield Table.from_cells(cells, name=name, row_numbers=range(span.start + 1, span.stop + 1))


def _whole_numbers(column: Any) -> Any:
    """One missing value makes pandas hold the labels 0 and 1 as 0.0 and 1.0."""
    if column.dtype.kind == "f" and column.hasnans:
        present = column.dropna()
        if ((present % 1 == 0) & (present.abs() < 2**53)).all():
            return column.astype("Int64")
    return column


def dataset_tables(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    stored, features = dataset.with_format("arrow"), dataset.features.to_dict()
    spans = request.spans(len(dataset))
    tables = _typed_tables((stored[span] for span in spans), features, name, request)
    if dataset.format["type"] != "custom" or not len(dataset):
        return tables
    return (_transformed(table, dataset[span], features) for table, span in zip(tables, spans, strict=True))


def _transformed(table: Table, batch: Mapping[str, Any], features: Mapping[str, object]) -> Table:
    """What a dataset's transform gives takes the place of what is stored. Columns that it leaves out stay."""
    columns: dict[str, Sequence[object]] = {}
    for key, cells in batch.items():
        if len(cells) != len(table):
            raise DataError(
                f"The transform of {table.name} gave {len(cells):,} values of {key!r} for {len(table):,} rows. "
                "Apply it with map(), or take it off with with_format(None)."
            )
        names = _class_names(features.get(key))
        columns[key] = [_class_name(json_ready(cell), names) for cell in cells] if names else list(cells)
    return table.with_columns(columns)


def stream_tables(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    """An `IterableDataset`, whose columns may be unknown until its rows arrive."""
    features = dataset.features.to_dict() if dataset.features else {}
    keys: dict[object, bool] = dict.fromkeys(features, False)
    for batch in batches(enumerate(dataset.with_format(None), 1), request.batch_rows):
        keys |= {key: asked or keys.get(key, False) for key, asked in record_keys(batch, name).items()}
        for column, feature in features.items():
            if names := _class_names(feature):
                batch = [(n, {**row, column: _class_name(row.get(column), names)}) for n, row in batch]
        yield from record_tables(batch, keys or request.required, name, request)


def _typed_tables(
    parts: Iterable[pa.Table], features: Mapping[str, object], name: str, request: ColumnRequest
) -> Iterator[Table]:
    start = 1
    for part in parts:
        columns = []
        for key, column in zip(part.column_names, part.columns, strict=True):
            if pa.types.is_dictionary(column.type):
                column = pa.array(column.to_pylist(), column.type.value_type)  # A cast fails on some kinds of string.
            if names := _class_names(features.get(key)):
                kind = pa.list_(pa.string()) if pa.types.is_nested(column.type) else pa.string()
                column = pa.array([_class_name(cell, names) for cell in column.to_pylist()], kind)
            columns.append(column)
        arrow = pa.table(columns, names=distinct_names(part.column_names, request, name))
        yield Table(arrow, name=name, row_numbers=range(start, start + arrow.num_rows))
        start += arrow.num_rows


def _features(schema: pa.Schema) -> Mapping[str, object]:
    """What `datasets` notes of the columns, read without importing it."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def _class_names(feature: object) -> list[str]:
    """The names of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    elif isinstance(feature, dict):
        feature = feature.get("feature", feature)
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return []
    return [str(name) for name in feature.get("names") or ()]


def _class_name(cell: object, names: list[str]) -> object:
    """The id -1 marks an unlabelled row."""
    if isinstance(cell, list):
        return [_class_name(item, names) for item in cell]
    if not isinstance(cell, int):
        return None if cell is None else str(cell)
    return None if cell < 0 else names[cell] if cell < len(names) else str(cell)


def open_dataset(source: TableSource) -> Any:
    """A `datasets.Dataset`, mapped from disk."""
    import datasets

    folder = Path(source.source).expanduser()
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(str(folder))
            return saved[choose_split(saved, source)] if isinstance(saved, Mapping) else saved
        if folder.is_dir():
            return _load(str(folder.resolve()), source)
        with hub_errors(f"the dataset {os.fspath(source.source)!r} (there is no such file here)"):
            return _load(os.fspath(source.source), source)
    except KnnPipelineError:
        raise
    except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        advice = "Check config= (--config) and split= (--split), or name a single file."
        raise DataError(f"{source} cannot be loaded as a dataset: {error.__cause__ or error}\n{advice}") from error


def choose_split(splits: Mapping[str, Any], source: TableSource) -> str:
    names = [str(name) for name in splits]
    split = source.split or (names[0] if len(names) == 1 else "train")
    if split not in names:
        raise DataError(f"{source} has no split {split!r}. Set split= (--split) to one of: {listing(names)}.")
    if source.split is None and len(names) > 1:
        logger.warning("%s has the splits %s. Reading 'train'; split= (--split) chooses.", source, listing(names))
    return split


def _load(path: str, source: TableSource) -> Any:
    import datasets

    options = {"name": source.config, "revision": source.revision, "token": source.token}
    builder = datasets.load_dataset_builder(path, **options)
    split = source.split or choose_split(builder.config.data_files or builder.info.splits or {"train": None}, source)
    if builder.name == "csv" and builder.info.features is None:
        # Left to itself, the CSV loader would read the label NA as missing and 007 as 7.
        first = next(iter(builder.as_streaming_dataset().values())).take(1)
        features = datasets.Features({column: datasets.Value("string") for row in first for column in row})
        return datasets.load_dataset(path, split=split, features=features, na_filter=False, **options)
    return datasets.load_dataset(path, split=split, **options)
