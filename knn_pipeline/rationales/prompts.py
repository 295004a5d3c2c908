"""What each of the five models reads and writes. I is the input, R the rationale and O the label."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from knn_pipeline.options import Role
from knn_pipeline.rationales.examples import Example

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
