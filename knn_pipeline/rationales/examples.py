"""Rows with an input, a label and a rationale, from e-SNLI and CoS-E in any of their forms or from a plain table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.settings import sample_rows
from knn_pipeline.corpora import cose, esnli
from knn_pipeline.datastore.search.identity import plain_form
from knn_pipeline.errors import DataError
from knn_pipeline.options import RationaleTrainOptions
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table

PublicSet = Literal["esnli", "cose", "cose-v1.11"]


@dataclass(frozen=True, kw_only=True)
class Example:
    """One row. `label` and `rationale` are empty where they were not needed."""

    id: str
    inputs: Mapping[str, str]
    choices: tuple[str, ...] = ()
    label: str = ""
    rationale: str = ""


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a set of models was trained on, as their configs record it.

    Attributes:
        dataset: The public data set whose file forms are understood, or None for a plain table.
        labels: The possible labels; empty if rows bring their own choices, or if the labels are free text.
    """

    dataset: PublicSet | None = None
    input_columns: tuple[str, ...]
    label_column: str = "label"
    rationale_column: str = "rationale"
    choices_column: str | None = None
    labels: tuple[str, ...] = ()


def copy_groups(examples: Sequence[Example]) -> NDArray[np.int64]:
    """A number for each row, shared by rows whose inputs differ only in case, spaces or punctuation."""
    numbers: dict[tuple[str, ...], int] = {}
    forms = (tuple(map(plain_form, example.inputs.values())) for example in examples)
    return np.array([numbers.setdefault(form, len(numbers)) for form in forms], np.int64)


def squeeze(text: str) -> str:
    """Runs of white space as one space, which is all that most tokenizers keep of them."""
    return " ".join(text.split())


def to_examples(table: Table, task: Task, *, labels: bool, rationales: bool) -> list[Example]:
    """The table's rows. `labels` and `rationales` say whether each row must have one."""
    blank = [""] * len(table)
    inputs = [_filled(table, column, "input_columns (--input-column)") for column in task.input_columns]
    choices = _choices(table, task.choices_column) if task.choices_column else [()] * len(table)
    gold = _filled(table, task.label_column, "label_column (--label-column)") if labels else blank
    why = _filled(table, task.rationale_column, "rationale_column (--rationale-column)") if rationales else blank
    for row, (label, allowed) in enumerate(zip(gold, choices, strict=True)):
        if label and allowed and label not in allowed:
            raise DataError(
                f"{table.name}, row {table.row_number(row)}: the label must be the text of one of the choices "
                f"{list(allowed)}, but is {label!r}. Write the answer itself, not its letter or number."
            )
    ids = table.texts("id") if table.has("id") else blank
    return [
        Example(
            id=ids[row] or str(row + 1),
            inputs={column: cells[row] for column, cells in zip(task.input_columns, inputs, strict=True)},
            choices=choices[row],
            label=gold[row],
            rationale=why[row],
        )
        for row in range(len(table))
    ]


def input_examples(inputs: Sequence[object], task: Task) -> list[Example]:
    """Examples from dicts, or from strings where the model reads a single column."""
    names = [*task.input_columns, *([task.choices_column] if task.choices_column else [])]
    cells: dict[str, list[object]] = {name: [] for name in names}
    for given in inputs:
        row = {names[0]: given} if isinstance(given, str) else given
        if not isinstance(row, Mapping) or not all(name in row for name in names):
            came = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise DataError(f"This model reads dicts with the keys {names}, but got {came}.")
        for name in names:
            cells[name].append(row[name])
    return to_examples(Table(cells, name="the inputs"), task, labels=False, rationales=False)


def _filled(table: Table, column: str, option: str) -> list[str]:
    if not table.has(column):
        raise DataError(
            f"{table.name} has no column {column!r}. Its columns are {table.column_names}. Rename one, or choose "
            f"another with {option} when training."
        )
    texts = table.texts(column)
    if None in texts:
        raise DataError(
            f"{table.name}: {texts.count(None)} rows have no {column!r}, the first being row "
            f"{table.row_number(texts.index(None))}. Fill them in or remove them."
        )
    return [squeeze(text or "") for text in texts]


def _choices(table: Table, column: str) -> list[tuple[str, ...]]:
    """A cell holds a list, or a text with `|` between the choices."""
    rows = []
    for row, cell in enumerate(table.labels(column)):
        choices = cell[0].split("|") if len(cell) == 1 else cell
        if not choices:
            raise DataError(f"{table.name}, row {table.row_number(row)}: {column!r} is blank. List the row's choices.")
        rows.append(tuple(dict.fromkeys(map(squeeze, choices))))
    return rows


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


def read_task(data: Data, **options: Unpack[RationaleTrainOptions]) -> tuple[Task, list[Example]]:
    """Training rows with their task. A public data set is recognised unless columns are named."""
    named: dict[str, Any] = {name: value for name, value in options.items() if "_column" in name and value}
    if inputs := options.get("input_columns"):
        named["input_columns"] = (inputs,) if isinstance(inputs, str) else tuple(inputs)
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
    task = replace(task, **named)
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
