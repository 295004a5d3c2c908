"""Tables whose columns have types: Parquet, Arrow, pandas, and `datasets` from memory, a folder or the Hub."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.hub_access import hub_errors
from knn_pipeline.tables.grid import batches
from knn_pipeline.tables.records import record_keys, record_tables
from knn_pipeline.tables.source import InputFile, TableSource, check_size
from knn_pipeline.tables.table import ColumnRequest, Table, distinct_names
from knn_pipeline.text import listing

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
            whole = parquet.metadata.num_rows <= request.batch_rows
            parts = [parquet.read()] if whole else parquet.iter_batches(request.batch_rows)
            yield from arrow_tables(parts, parquet.schema_arrow, file.name, request)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{file.name} is not a readable Parquet file ({error}). Copy it again.") from None


def arrow_tables(parts: Iterable[pa.Table], schema: pa.Schema, name: str, request: ColumnRequest) -> Iterator[Table]:
    """`parts` are the batches of one table."""
    names, features, start = distinct_names(schema.names, request, name), {}, 1
    with suppress(TypeError, KeyError, ValueError, RecursionError):  # What `datasets` notes, without importing it.
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    for part in parts:
        columns = (column.to_pylist() if pa.types.is_dictionary(column.type) else column for column in part.columns)
        numbers = range(start, start := start + len(part))
        yield _with_class_names(Table(dict(zip(names, columns, strict=True)), name, numbers), features)


def frame_tables(frame: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    names = distinct_names([str(column) for column in frame.columns], request, name)
    columns = {key: _whole_numbers(frame.iloc[:, i]) for i, key in enumerate(names)}
    for span in request.spans(len(frame)):
        yield Table({key: columns[key].iloc[span].tolist() for key in names}, name, range(1, len(frame) + 1)[span])


def _whole_numbers(column: Any) -> Any:
    """One missing value makes pandas hold the labels 0 and 1 as 0.0 and 1.0."""
    if column.dtype.kind == "f" and column.hasnans:
        present = column.dropna()
        if ((present % 1 == 0) & (present.abs() < 2**53)).all():
            return column.astype("Int64")
    return column


def dataset_tables(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    """What a dataset's transform gives takes the place of what is stored. Columns that it leaves out stay."""
    stored, spans = dataset.with_format("arrow"), request.spans(len(dataset))
    tables = arrow_tables((stored[span] for span in spans), dataset.features.arrow_schema, name, request)
    for span, table in zip(spans, tables, strict=True):
        given = dataset[span] if dataset.format["type"] == "custom" and len(table) else {}
        if wrong := [key for key, cells in given.items() if len(cells) != len(table)]:
            raise DataError(
                f"The transform of {name} gave {len(given[wrong[0]]):,} values of {wrong[0]!r} for {len(table):,} "
                "rows. Apply it with map(), or take it off with with_format(None)."
            )
        table = table.with_columns({key: list(cells) for key, cells in given.items()})
        yield _with_class_names(table, dataset.features.to_dict()) if given else table


def stream_tables(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Table]:
    """An `IterableDataset`, whose columns may be unknown until its rows arrive."""
    features = dataset.features.to_dict() if dataset.features else {}
    keys: dict[object, bool] = dict.fromkeys(features, False)
    for batch in batches(enumerate(dataset.with_format(None), 1), request.batch_rows):
        keys |= {key: asked or keys.get(key, False) for key, asked in record_keys(batch, name).items()}
        yield _with_class_names(next(record_tables(batch, keys or request.required, name, request)), features)


def _with_class_names(table: Table, features: Mapping[str, object]) -> Table:
    classes = {key: names for key in table.columns if (names := _class_names(features.get(key)))}
    return table.with_columns({key: [_class_name(cell, classes[key]) for cell in table.values(key)] for key in classes})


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
