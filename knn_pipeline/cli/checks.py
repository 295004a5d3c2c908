"""Refusing at once what needs no model, before the seconds that importing torch takes.

A verb calls these above its imports. They refuse only what the library would, and let pass what they cannot see
quickly: anything on the Hub, a pipe, a file of over a gigabyte, a row far down.
"""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from knn_pipeline.errors import DatastoreError, KnnPipelineError
from knn_pipeline.example import ENCODED
from knn_pipeline.files.paths import check_model_location
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.limits import MAX_MANIFEST_BYTES

if TYPE_CHECKING:
    from knn_pipeline.storage.manifest import Manifest
    from knn_pipeline.tables import Table, TableSource

_MOST_BYTES = 2**30
_MOST_ROWS = 20_000
_MOST_SHEET_ROWS = 500


def check_first(
    data: "TableSource | None" = None,
    *,
    text_column: str | None = None,
    columns: Iterable[str | None] = (),
    datastore: str | Path | None = None,
    label_sets: Sequence[str] | None = None,
    labels: Iterable[str | None] = (),
    model: str | None = None,
    tables: Iterable[Path | None] = (),
    overwrite: bool = False,
) -> "Table | None":
    """Check a verb's arguments, any of which may be None. Returns the first rows of `data`, if it read them.

    Args:
        text_column: By default that of the datastore, or else `text`.
        columns: The other columns that `data` must have.
        labels: Labels that the datastore must have.
        tables: The tables that the verb will write.
    """
    check_models(model)
    manifest = None if datastore is None else local_manifest(datastore)
    if manifest and (unknown := [name for name in label_sets or () if name not in manifest.label_sets]):
        raise KnnPipelineError(
            f"Expected label sets from {list(manifest.label_sets)}, and got {unknown}. Name one of those."
        )
    for label in filter(None, labels):
        if manifest:
            _check_label(label, manifest)
    for path in filter(None, tables):
        from knn_pipeline.tables import TableWriter

        TableWriter(path, overwrite=overwrite)
    if data is None:
        return None
    usual = [manifest.columns.text, "text"] if manifest else ["text"]
    table = _first_rows(data, [name for name in (text_column, *columns) if name], usual)
    if table is not None and (text_column or manifest or datastore is None):
        table.texts(text_column or next(filter(table.has, usual), usual[0]))
    return table


def check_labels(rows: "Table", columns: Iterable[str], separator: str | None) -> None:
    """Refuse label columns that no datastore could hold, going by the first `rows` of their table."""
    from knn_pipeline.tables import LabelMerger
    from knn_pipeline.tables.labels import check_row_sizes

    with _without_notices():
        for column in columns:
            labels = rows.labels(column, separator=separator)
            check_row_sizes(rows, column, enumerate(labels))
            LabelMerger(column)(labels)


def check_tables(*names: str | Path | None) -> None:
    """Refuse tables that are not there, where it is too early to say which columns they need."""
    from knn_pipeline.tables import TableSource
    from knn_pipeline.tables.reader import check_exists

    for name in filter(None, names):
        check_exists(TableSource(name))


def check_saved_results(*names: str | Path | None) -> None:
    """Refuse pages or JSON files of earlier runs that are not there."""
    for name in filter(None, names):
        if not os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113
            raise KnnPipelineError(f"There is no file {str(name)[:300]!r}. Name a page or JSON file that --out wrote.")


def check_models(*names: str | None) -> None:
    for name in filter(None, names):
        check_model_location(name)


def keep_apart(inputs: dict[str, list[str]], outputs: dict[str, Path | None]) -> None:
    """Not even --overwrite lets an output replace an input, or the other output."""
    taken = {Path(name).resolve(): flag for flag, names in inputs.items() for name in names if len(name) < 1_000}
    for flag, path in outputs.items():
        if path and (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise typer.BadParameter(f"It names the same file as {other}. Choose another.", param_hint=flag)


def local_manifest(datastore: str | Path) -> "Manifest | None":
    """None for a datastore on the Hub."""
    folder = os.path.expanduser(datastore)  # noqa: PTH111 (Path's raises on an unknown user)
    if not os.path.exists(folder) and is_hub_id(datastore, with_owner=True):  # noqa: PTH110
        return None
    from knn_pipeline.storage.manifest import MANIFEST, parse_manifest

    if not os.path.isfile(path := Path(folder, MANIFEST)):  # noqa: PTH113 (Path's raises on a long name)
        raise DatastoreError(
            f"Expected a datastore, but {datastore} is not one: there is no {MANIFEST} in it. "
            "Name the folder that `knn-explain build --out` wrote."
        )
    with path.open("rb") as file:
        return parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), str(datastore))


def or_example(datastore: str | None) -> str | Path:
    """The folder whose manifest the arguments are checked against."""
    return ENCODED if datastore is None else datastore


def _check_label(label: str, manifest: "Manifest") -> None:
    from knn_pipeline.tables import LabelMerger

    known = list(dict.fromkeys(name for label_set in manifest.label_sets.values() for name in label_set.labels))
    if LabelMerger("", known).canonical(label) not in known:
        nearest = difflib.get_close_matches(label, known, n=12, cutoff=0)
        raise KnnPipelineError(f"This datastore has no label {label!r:.80}. The nearest are {nearest}.")


def _first_rows(data: "TableSource", required: Sequence[str], optional: Sequence[str]) -> "Table | None":
    from knn_pipeline.tables import preview_table
    from knn_pipeline.tables.files import suffix_format
    from knn_pipeline.tables.reader import names_dataset

    location = os.path.expanduser(data.source)  # noqa: PTH111
    if data.source == "-" or names_dataset(data):
        return None
    kind = suffix_format(Path(location))
    if os.path.exists(location):  # noqa: PTH110
        path = Path(location)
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
    """They come when the table is read in earnest."""
    logger = logging.getLogger("knn_pipeline.tables")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
