"""From whatever the user names as data to examples: e-SNLI and CoS-E in any of their forms, or a plain table."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from knn_pipeline.analysis.audit.options import sample_rows
from knn_pipeline.corpora import cose, esnli
from knn_pipeline.errors import DataError
from knn_pipeline.rationales.examples import Example, PublicSet, Task, to_examples
from knn_pipeline.tables import Data, Table, TableSource, read_table

MAX_LISTED_LABELS = 100

_COSE = Task(dataset="cose", input_columns=("question",), choices_column="choices")
PUBLIC_TASKS: dict[PublicSet, Task] = {
    "esnli": Task(dataset="esnli", input_columns=("premise", "hypothesis")),
    "cose": _COSE,
    "cose-v1.11": replace(_COSE, dataset="cose-v1.11"),
}


def _as_source(data: Data) -> TableSource | None:
    if isinstance(data, str | os.PathLike):
        return TableSource(data)
    return data if isinstance(data, TableSource) else None


def public_set(data: Data, *, trained_on: PublicSet | None = None) -> PublicSet | None:
    """The public data set that this name, Hub id or folder holds with all its splits, if any."""
    if (source := _as_source(data)) is None:
        return None
    name, path = os.fspath(source.source), Path(source.source)
    if os.path.isdir(name):  # noqa: PTH112 (Path's raises on a name that is too long)
        versions = [v for v in cose.VERSIONS if cose.cose_file(path, v, "train") or cose.cose_file(path, v, "dev")]
        files = [file for split in ("test", "dev", "train") for file in esnli.esnli_files(path, split)]
        if not versions:
            return "esnli" if files and esnli.has_esnli_columns(read_table(files[0])) else None
    elif name in esnli.NAMES:
        return "esnli"
    elif name in (*cose.NAMES, "cose-v1.11"):
        versions = ["v1.11"] if name == "cose-v1.11" else list(cose.VERSIONS)
    else:
        return None
    later = source.config == "v1.11" or (not source.config and (trained_on == "cose-v1.11" or "v1.0" not in versions))
    return "cose-v1.11" if later else "cose"


def whole_public_set(data: Data) -> PublicSet | None:
    """As `public_set`, but None where the user has chosen one split of it."""
    return None if isinstance(data, TableSource) and data.split else public_set(data)


def _read_split(data: Data, dataset: PublicSet, split: str) -> Table:
    source = _as_source(data)
    assert source is not None
    if dataset == "esnli":
        return esnli.read_esnli(source, source.split or split)
    return cose.read_cose(source, source.config or ("v1.0" if dataset == "cose" else "v1.11"), source.split or split)


def _standardised(table: Table, data: Data, task: Task) -> Table:
    if task.dataset == "esnli" and esnli.has_esnli_columns(table):
        return esnli.standard_esnli(table)
    if task.dataset in ("cose", "cose-v1.11") and cose.has_cose_columns(table):
        source = _as_source(data)
        return cose.standard_cose(table, Path(source.source) if source else None)
    return table


def read_examples(data: Data, task: Task, *, split: str, labels: bool, rationales: bool) -> list[Example]:
    """The rows of a table, or of this split of a public data set, read as the task's models expect them."""
    if task.dataset and (dataset := public_set(data, trained_on=task.dataset)):
        table = _read_split(data, dataset, split)
    else:
        table = _standardised(read_table(data), data, task)
    if not len(table):
        raise DataError(f"Expected at least one row, but {table.name} has none.")
    return to_examples(table, task, labels=labels, rationales=rationales)


def read_task(
    data: Data,
    *,
    input_columns: Sequence[str] = (),
    label_column: str | None = None,
    rationale_column: str | None = None,
    choices_column: str | None = None,
) -> tuple[Task, list[Example]]:
    """Training rows with their task. A public data set is recognised unless columns are named."""
    named = bool(input_columns or label_column or rationale_column or choices_column)
    if dataset := public_set(data):
        task, table = PUBLIC_TASKS[dataset], _read_split(data, dataset, "train")
    else:
        table = read_table(data)
        task = Task(input_columns=("input",), choices_column="choices" if table.has("choices") else None)
        if not named and esnli.has_esnli_columns(table) and (table.has("explanation_1") or table.has("rationale_2")):
            task = PUBLIC_TASKS["esnli"]
        elif not named and cose.has_cose_columns(table):
            task = PUBLIC_TASKS["cose"]
        elif table.has("premise") and table.has("hypothesis") and not table.has("input"):
            task = replace(task, input_columns=("premise", "hypothesis"))
        table = _standardised(table, data, task)
    task = replace(
        task,
        input_columns=(input_columns,) if isinstance(input_columns, str) else (*(input_columns or task.input_columns),),
        label_column=label_column or task.label_column,
        rationale_column=rationale_column or task.rationale_column,
        choices_column=choices_column or task.choices_column,
    )
    examples = to_examples(table, task, labels=True, rationales=True)
    labels = sorted({example.label for example in examples})
    listed = not task.choices_column and len(labels) <= MAX_LISTED_LABELS
    return replace(task, labels=tuple(labels) if listed else ()), examples


def has_validation_split(data: Data) -> bool:
    """Only e-SNLI has one to spare: CoS-E's dev rows are those to report on."""
    source = _as_source(data)
    if source is None or whole_public_set(data) != "esnli":
        return False
    folder = Path(source.source)
    return not folder.is_dir() or bool(esnli.esnli_files(folder, "dev"))


def sample(examples: Sequence[Example], size: int | None, seed: int) -> list[Example]:
    return [examples[row] for row in sample_rows(len(examples), size, seed)]
