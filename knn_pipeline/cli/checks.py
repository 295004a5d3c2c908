"""Checks of the files that a verb is given, which run before the seconds that importing torch takes.

They refuse only what the library would refuse later. They let pass what they cannot see quickly: anything on the Hub,
a pipe, a file of over a gigabyte, or a row far down in a table.
"""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.paths import check_model_location, check_target
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.options import Location
from knn_pipeline.text import KnownLabels

if TYPE_CHECKING:
    from knn_pipeline.datastore.storage.manifest import Manifest
    from knn_pipeline.tables.source import TableSource
    from knn_pipeline.tables.table import Table

_MOST_BYTES = 2**30
_MOST_ROWS = 20_000
_MOST_SHEET_ROWS = 500


def check_first(
    options: Mapping[str, Any],
    data: "TableSource | None" = None,
    *,
    datastore: str | Path | None = None,
    labels: Iterable[str | None] = (),
    inputs: Mapping[str, Location | list[str] | None] = {},
    outputs: Mapping[str, Location | None] = {},
    page: Path | None = None,
) -> "Table | None":
    """Check the models, the label sets and the columns that `options` name. Return `data`'s first rows, if read.

    Args:
        labels: Labels that the datastore must have.
        inputs: What else the verb will read, by flag. Each must be there, or be a Hub id.
        outputs: The tables that it will write, by flag.
        page: The HTML or JSON file that it will write to --out.
    """
    _check_files({"DATA": data and data.source, **inputs}, outputs, page, overwrite=options.get("overwrite", False))
    check_models(options.get("model"), options.get("base_model"))
    manifest = None if datastore is None else local_manifest(datastore)
    if manifest:
        _check_names(options.get("label_sets") or [options.get("label_set")], labels, manifest)
    if data is None:
        return None
    columns = [value for name, value in options.items() if name.endswith("_column") and value]
    columns += [value for name, values in options.items() if name.endswith("_columns") for value in values]
    usual, text_column = [manifest.columns.text, "text"] if manifest else ["text"], options.get("text_column")
    table = _first_rows(data, columns, usual)
    if table is not None and (text_column or manifest or datastore is None):
        table.texts(text_column or next(filter(table.has, usual), usual[0]))
    return table


def check_labels(rows: "Table", columns: Iterable[str], separator: str | None) -> None:
    """Refuse label columns that no datastore could hold, going by the first `rows` of their table."""
    from knn_pipeline.tables.labels import LabelMerger
    from knn_pipeline.tables.table import check_row_sizes

    with _without_notices():
        for column in columns:
            labels = rows.labels(column, separator=separator)
            check_row_sizes(rows, column, enumerate(labels))
            LabelMerger(column)(labels)


def check_saved_results(*names: Location | None) -> None:
    """Refuse pages or JSON files of earlier runs that are not there."""
    for name in filter(None, names):
        if not os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113
            raise KnnPipelineError(f"There is no file {str(name)[:300]!r}. Name a page or JSON file that --out wrote.")


def check_models(*models: object) -> None:
    for name in models:
        if name and isinstance(name, str | os.PathLike):
            check_model_location(os.fspath(name))


def _check_files(
    inputs: Mapping[str, Any], outputs: Mapping[str, Location | None], page: Path | None, *, overwrite: bool
) -> None:
    """Refuse missing inputs, and an output that cannot be written or that names another file of this run."""
    from knn_pipeline.tables.reader import check_exists
    from knn_pipeline.tables.source import TableSource
    from knn_pipeline.tables.writer import TableWriter

    read = [(name, flag) for flag, one in inputs.items() for name in (one if isinstance(one, list) else [one]) if name]
    taken = {_real_path(name): flag for name, flag in read}
    for flag, path in {"--out": page, **outputs}.items():
        if path and (other := taken.setdefault(_real_path(path), flag)) != flag:
            raise typer.BadParameter(f"It names the same file as {other}. Choose another.", param_hint=flag)
    if page:
        check_target(page, overwrite=overwrite)
    for path in filter(None, outputs.values()):
        TableWriter(path, overwrite=overwrite)
    for name, _ in read:
        check_exists(TableSource(name))


def _real_path(name: Location) -> str:
    return os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (Path's methods raise on some mistaken names)


def local_manifest(datastore: str | Path) -> "Manifest | None":
    """The manifest of a datastore's folder, or None if the datastore is on the Hub."""
    folder = os.path.expanduser(datastore)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not os.path.exists(folder) and is_hub_id(datastore, with_owner=True):  # noqa: PTH110
        return None
    from knn_pipeline.datastore.storage.destination import read_manifest

    return read_manifest(Path(folder), str(datastore))[0]


def _check_names(label_sets: Iterable[str | None], labels: Iterable[str | None], manifest: "Manifest") -> None:
    if unknown := [name for name in label_sets if name is not None and name not in manifest.label_sets]:
        raise KnnPipelineError(
            f"Expected label sets from {list(manifest.label_sets)}, and got {unknown}. Name one of those."
        )
    known = list(dict.fromkeys(name for label_set in manifest.label_sets.values() for name in label_set.labels))
    for label in filter(None, labels):
        if KnownLabels(known).find(label) is None:
            nearest = difflib.get_close_matches(label, known, n=12, cutoff=0)
            raise KnnPipelineError(f"This datastore has no label {label!r:.80}. The nearest are {nearest}.")


def _first_rows(data: "TableSource", required: Sequence[str], optional: Sequence[str]) -> "Table | None":
    """The first rows of a local file, or None where they cannot be read quickly, or could not be read again."""
    from knn_pipeline.tables.reader import names_dataset, preview_table
    from knn_pipeline.tables.source import suffix_format

    if data.source == "-" or names_dataset(data):
        return None
    path = Path(data.source).expanduser()
    kind = suffix_format(path)
    if not path.is_file() or (path.stat().st_size > _MOST_BYTES and kind != "parquet"):
        return None
    with _without_notices():
        rows = _MOST_SHEET_ROWS if kind == "xlsx" else _MOST_ROWS
        preview = preview_table(data, rows=rows, columns=required, optional=optional)
    if preview.problem:
        raise preview.problem
    return preview.table


@contextmanager
def _without_notices() -> Iterator[None]:
    """Hide the reader's notices, which the user gets when the verb itself reads the table."""
    logger = logging.getLogger("knn_pipeline.tables")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
