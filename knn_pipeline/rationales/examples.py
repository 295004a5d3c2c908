"""Rows with an input (I), a label (O) and a rationale (R), and what each of the five models reads and writes of them.

They come from e-SNLI and CoS-E in any of their forms, or from a plain table.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.perturbing import sample_rows
from knn_pipeline.corpora.rationales import PublicSet, public_set, read_file, read_split
from knn_pipeline.datastore.search.identity import plain_form
from knn_pipeline.errors import DataError
from knn_pipeline.options import RationaleTrainOptions, Role
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.table import Table

MAX_LISTED_LABELS = 100
ROLES: dict[Role, str] = {
    "i-or": "reads the input and writes the label, then the rationale",
    "i-o": "reads the input and writes the label",
    "i-r": "reads the input and writes the rationale",
    "r-o": "reads the rationale, with the answer choices if there are any, and writes the label",
    "ir-o": "reads the input and the rationale and writes the label",
}
SEPARATOR = "explanation:"
SEPARATOR_PATTERN = re.compile("explanation ?:")  # word-piece tokenizers decode a space before the colon

Problem = Literal["no_separator", "no_label", "no_rationale", "unknown_label"]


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


def read_examples(data: Data, task: Task, split: str, *, labels: bool = True, rationales: bool = True) -> list[Example]:
    """The rows of a table, or of this split of a public data set, read as the task's models expect them."""
    if task.dataset is None:
        table = read_table(data)
    elif dataset := public_set(data, task.dataset):
        table = read_split(data, dataset, split)
    else:
        table = read_file(data, task.dataset)[1]
    if not len(table):
        raise DataError(f"Expected at least one row, but {table.name} has none.")
    return to_examples(table, task, labels=labels, rationales=rationales)


def read_task(data: Data, options: RationaleTrainOptions) -> tuple[Task, list[Example]]:
    """Training rows with their task. A file of a public data set is recognised unless columns are named."""
    named: dict[str, Any] = {name: value for name, value in options.items() if "_column" in name and value}
    if inputs := options["input_columns"]:
        named["input_columns"] = (inputs,) if isinstance(inputs, str) else tuple(inputs)
    if dataset := public_set(data):
        table = read_split(data, dataset, "train")
    else:
        dataset, table = (None, read_table(data)) if named else read_file(data)
    pairs = table.has("premise") and table.has("hypothesis") and not table.has("input")
    columns = ("premise", "hypothesis") if pairs else ("question",) if dataset else ("input",)
    usual = Task(dataset=dataset, input_columns=columns, choices_column="choices" if table.has("choices") else None)
    task = replace(usual, **named)
    examples = to_examples(table, task, labels=True, rationales=True)
    labels = sorted({example.label for example in examples})
    listed = not task.choices_column and len(labels) <= MAX_LISTED_LABELS
    return replace(task, labels=tuple(labels) if listed else ()), examples


def sample(examples: Sequence[Example], size: int | None, seed: int) -> list[Example]:
    return [examples[row] for row in sample_rows(len(examples), size, seed)]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A label with its rationale.

    Attributes:
        id: The row's `id`, or else its number from 1.
        raw: The text as generated. Of two models, it is a line from each.
        problem: Why that text is not a well-formed answer. Whatever could not be parsed is None.
        truncated: Whether the input was cut to fit the model.
    """

    id: str
    label: str | None
    rationale: str | None
    raw: str
    problem: Problem | None
    truncated: bool


@dataclass(frozen=True)
class Unparsable:
    """Outputs that are not a well-formed answer. They stay in every figure; a missing label is a wrong one."""

    count: int
    by_problem: dict[Problem, int]
    examples: tuple[str, ...]


def unparsable(answers: Sequence[Answer]) -> Unparsable:
    problems = Counter(answer.problem for answer in answers if answer.problem)
    return Unparsable(problems.total(), dict(problems), tuple(answer.raw for answer in answers if answer.problem)[:5])


def arrow(role: str) -> str:
    """`i-or` as the paper writes it: I→OR."""
    return role.upper().replace("-", "→")


def prompt(role: Role, example: Example) -> tuple[str, list[tuple[int, int]]]:
    """What a model reads, and the ranges of characters in it that are the user's own text and not a heading."""
    reads, text, spans = role.partition("-")[0], "", []
    fields = [(f"{name}:", value) for name, value in example.inputs.items() if "i" in reads]
    fields += [("choice:", choice) for choice in example.choices]
    for heading, value in [*fields, (SEPARATOR, example.rationale)] if "r" in reads else fields:
        text += f" {heading} {value}" if text else f"{heading} {value}"
        spans.append((len(text) - len(value), len(text)))
    return text, spans


def target_text(role: Role, example: Example) -> str:
    if role == "i-or":
        return f"{example.label} {SEPARATOR} {example.rationale}"
    return example.rationale if role == "i-r" else example.label


def split_output(raw: str) -> tuple[str, str | None]:
    """The two parts of `label explanation: rationale`. Without a separator they are "" and None."""
    parts = SEPARATOR_PATTERN.split(raw, maxsplit=1)
    return (parts[0].strip(), parts[1].strip()) if len(parts) == 2 else ("", None)


def find_problem(label: str, rationale: str | None, allowed: tuple[str, ...]) -> Problem | None:
    """`allowed` lists the labels, or is empty if any will do."""
    if not label:
        return "no_separator" if rationale is None else "no_label"
    if allowed and label not in allowed:
        return "unknown_label"
    return None if rationale else "no_rationale"
