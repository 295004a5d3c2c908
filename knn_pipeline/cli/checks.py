"""Checks of the files that a verb is given, which run before the seconds that importing torch takes.

They refuse only what the library would refuse later. They let pass what they cannot see quickly: anything on the Hub,
a pipe, a file of over a gigabyte, or a row far down in a table.
"""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.paths import check_model_location, check_target
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.options import Keyword, Location
from knn_pipeline.text import KnownLabels

if TYPE_CHECKING:
    from knn_pipeline.datastore.storage.manifest import Manifest
    from knn_pipeline.tables.source import TableSource
    from knn_pipeline.tables.table import Table

_MOST_BYTES = 2**30
_MOST_ROWS = 20_000
_MOST_SHEET_ROWS = 500


def check_first(given: Sequence[tuple[Keyword, Any]]) -> None:
    """Check each of a verb's values by its metavar, and then the label sets and the columns that the verb names."""
    from knn_pipeline.tables.reader import check_exists
    from knn_pipeline.tables.writer import TableWriter

    values = {keyword.name: value for keyword, value in given}

    def each(*metavars: str) -> list[tuple[str | None, Any]]:
        chosen = [(keyword.flag, value) for keyword, value in given if keyword.option.metavar in metavars and value]
        return [
            (flag, one) for flag, value in chosen for one in (value if isinstance(value, list | tuple) else [value])
        ]

    taken = {_real_path(getattr(one, "source", one)): flag for flag, one in each("TABLE", "INPUT")}
    for flag, path in each("PAGE", "OUTPUT"):
        if (other := taken.setdefault(_real_path(path), flag)) != flag:
            raise typer.BadParameter(f"It names the same file as {other}. Choose another.", param_hint=flag)
    for _, path in each("PAGE"):
        check_target(path, overwrite=values["overwrite"])
    for _, path in each("OUTPUT"):
        TableWriter(path, overwrite=values["overwrite"])
    for _, table in each("TABLE"):
        check_exists(table)
    check_models(*(model for _, model in each("MODEL")))
    datastore = values.get("datastore")
    manifest = check_names(datastore, values.get("label_sets") or [values.get("label_set")])
    columns = [column for _, column in each("COLUMN")]
    usual = [manifest.columns.text, "text"] if manifest else ["text"]
    data = next((value for keyword, value in given if keyword.option.metavar == "TABLE"), None)
    # A datastore on the Hub and a discovery each record a column of texts, which is not known yet.
    has_texts = "text_column" in values and (manifest or not (datastore or values.get("discovery")))
    rows = first_rows(data, columns, usual) if data and (columns or has_texts) else None
    if rows is not None and (has_texts or values.get("text_column")):
        rows.texts(values["text_column"] or next(filter(rows.has, usual), usual[0]))


def check_labels(rows: "Table", columns: Iterable[str], separator: str | None) -> None:
    """Refuse label columns that no datastore could hold, going by the first `rows` of their table."""
    from knn_pipeline.tables.labels import LabelMerger

    with _without_notices():
        for column in columns:
            labels = rows.labels(column, separator=separator)
            LabelMerger(column)(labels)


def check_there(*names: Location | None) -> None:
    """Refuse local files or folders that are not there."""
    for name in filter(None, names):
        if not os.path.exists(_real_path(name)):  # noqa: PTH110
            raise KnnPipelineError(f"There is no file {str(name)[:300]!r}. Check its path.")


def check_models(*models: object) -> None:
    for name in models:
        if name and isinstance(name, str | os.PathLike):
            check_model_location(os.fspath(name))


def _real_path(name: Location) -> str:
    return os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (Path's methods raise on some mistaken names)


def check_names(
    datastore: Location | None, label_sets: Iterable[str | None] = (), labels: Iterable[str | None] = ()
) -> "Manifest | None":
    """Refuse label sets and labels that a datastore lacks. Return its manifest, unless it is on the Hub."""
    if datastore is None or (not Path(_real_path(datastore)).exists() and is_hub_id(datastore, with_owner=True)):
        return None
    from knn_pipeline.datastore.storage.manifest import read_manifest

    manifest = read_manifest(Path(_real_path(datastore)), str(datastore))[0]
    if unknown := [name for name in label_sets if name is not None and name not in manifest.label_sets]:
        raise KnnPipelineError(
            f"Expected label sets from {list(manifest.label_sets)}, and got {unknown}. Name one of those."
        )
    known = list(dict.fromkeys(name for label_set in manifest.label_sets.values() for name in label_set.labels))
    for label in filter(None, labels):
        if KnownLabels(known).find(label) is None:
            nearest = difflib.get_close_matches(label, known, n=12, cutoff=0)
            raise KnnPipelineError(f"This datastore has no label {label!r:.80}. The nearest are {nearest}.")
    return manifest


def first_rows(data: "TableSource", required: Sequence[str], optional: Sequence[str] = ("text",)) -> "Table | None":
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
