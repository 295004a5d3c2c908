"""What each of the five models reads and writes. I is the input, R the rationale and O the label."""

import re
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


def arrow(role: str) -> str:
    """`i-or` as the paper writes it: I→OR."""
    return role.upper().replace("-", "→")


def source_fields(role: Role, example: Example) -> list[tuple[str, str]]:
    """The prompt as pairs of a heading and the user's text."""
    reads = role.partition("-")[0]
    fields = [(f"{name}:", text) for name, text in example.inputs.items()] if "i" in reads else []
    fields += [("choice:", choice) for choice in example.choices]
    return [*fields, (SEPARATOR, example.rationale)] if "r" in reads else fields


def source_text(role: Role, example: Example) -> str:
    return " ".join(f"{heading} {text}" for heading, text in source_fields(role, example))


def source_spans(role: Role, example: Example) -> list[tuple[int, int]]:
    """Where in `source_text` the user's own text lies, as character ranges."""
    spans, position = [], 0
    for heading, text in source_fields(role, example):
        start = position + len(heading) + 1
        spans.append((start, start + len(text)))
        position = start + len(text) + 1
    return spans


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
