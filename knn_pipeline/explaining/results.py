"""What the pipeline returns. Results are plain dicts, whose keys never vary; what does not apply is None."""

from typing import Any, Literal, TypedDict

Field = Literal["text", "text_pair"]
FIELDS: tuple[Field, Field] = ("text", "text_pair")


class LabelScore(TypedDict):
    label: str
    score: float


class Span(TypedDict):
    """A part of an input or of a stored row: `row[field][start:end]`."""

    field: Field
    start: int
    end: int


class Neighbor(TypedDict):
    """A stored row that voted. `passage` is the part of it that voted, or None if the whole row did."""

    id: int
    text: str
    text_pair: str | None
    label: str
    labels: list[str]
    distance: float
    weight: float
    fields: dict[str, Any]
    passage: Span | None


class Effect(TypedDict):
    """How much a reason counts for the prediction, and the probability that the text holds it at all."""

    label: str
    effect: float
    presence: float


class Word(Span):
    effect: float


class Part(Span):
    """A passage of the input with its effect. One that the model never read has `read` false."""

    effect: float
    read: bool


class Passage(Part):
    """A passage with its own vote. `reason` is the one that it holds surely enough to say so, if any.

    `no_reason` is the share of the vote for none of the reasons. `labels` shares out the rest, and lists the null
    label too where there is one.
    """

    reason: str | None
    labels: list[LabelScore]
    no_reason: float
    support: float | None
    neighbors: list[Neighbor]


class Explanation(TypedDict):
    """One label set's answer. `because` says why the model decided, and `labels` which examples the text is like."""

    summary: str
    because: list[str] | None
    despite: list[str] | None
    unexplained: float | None
    labels: list[LabelScore]
    reasons: list[LabelScore]
    neighbors: list[Neighbor]
    support: float | None
    prediction_set: list[str] | None
    warnings: list[str]
    effects: list[Effect] | None
    passages: list[Passage] | None
    beats_chance: bool | None


class Target(LabelScore):
    """The output that is explained."""

    predicted: bool


class Result(TypedDict):
    label: str
    score: float
    scores: list[LabelScore] | None
    truncated: bool
    target: Target
    passages: list[Part] | None
    words: list[Word] | None
    explanations: dict[str, Explanation]


class Edit(TypedDict):
    text: str
    text_pair: str | None
    scores: dict[str, float]
    target: Target


class WhatIf(TypedDict):
    """The model's scores on the input, and their mean over the edited texts."""

    target: Target
    before: dict[str, float]
    after: dict[str, float]
    edits: list[Edit]
