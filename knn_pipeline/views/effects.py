"""A text cut into its passages, for and against the prediction, as every view marks them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from knn_pipeline.explaining.results import FIELDS, Passage, Word
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.types import TextInput

Side = Literal["for", "against", "neither", "unread"]

_MINOR_PASSAGE = 0.03
_MOST_WORDS, _MINOR_WORD = 6, 0.2


@dataclass(frozen=True)
class Segment:
    """A stretch of one field. Between passages, all but `text` is None.

    Attributes:
        index: The passage's position in the explanation's `passages`.
        example: The stored text that is nearest among those with its `reason`.
    """

    text: str
    index: int | None = None
    side: Side | None = None
    effect: float | None = None
    reason: str | None = None
    example: str | None = None


def segments(one: TextInput, passages: Sequence[Passage]) -> list[list[Segment]]:
    """For the text and any second text, the stretches that make it up, in order."""
    largest = max((abs(passage["effect"]) for passage in passages), default=0.0)
    fields = []
    for field, text in zip(FIELDS, one, strict=True):
        if text is None:
            continue
        found, end = [], 0
        for index, passage in enumerate(passages):
            if passage["field"] == field:
                found += [Segment(text[end : passage["start"]]), _segment(text, index, passage, largest)]
                end = passage["end"]
        fields.append([segment for segment in (*found, Segment(text[end:])) if segment.text])
    return fields


def passage_segments(passages: Sequence[Passage]) -> list[Segment]:
    """The passages where their input is not at hand, each named by its offsets."""
    largest = max((abs(passage["effect"]) for passage in passages), default=0.0)
    return [
        replace(_segment("", index, one, largest), text=f"{one['field']}[{one['start']}:{one['end']}]")
        for index, one in enumerate(passages)
    ]


def _segment(text: str, index: int, passage: Passage, largest: float) -> Segment:
    effect, part = passage["effect"], text[passage["start"] : passage["end"]]
    if not passage["read"]:
        return Segment(part, index, "unread")
    return Segment(part, index, side_of(effect, largest), effect, passage["reason"], passage_example(passage))


def side_of(effect: float | None, largest: float) -> Side:
    """`largest` is the size of the text's largest effect. A passage that the model never read has none."""
    if effect is None:
        return "unread"
    return "neither" if abs(effect) <= _MINOR_PASSAGE * largest else "for" if effect > 0 else "against"


def telling_words(one: TextInput, words: Sequence[Word]) -> list[tuple[str, float]]:
    """The few words with the largest effects either way, the strongest for the prediction first."""
    ranked = sorted(words, key=lambda word: -abs(word["effect"]))[:_MOST_WORDS]
    kept = [word for word in ranked if abs(word["effect"]) > _MINOR_WORD * abs(ranked[0]["effect"])]
    return [
        ((one[FIELDS.index(word["field"])] or "")[word["start"] : word["end"]], word["effect"])
        for word in sorted(kept, key=lambda word: -word["effect"])
    ]
