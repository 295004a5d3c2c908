"""A text cut into its passages, for and against the prediction, and the reasons that every view lists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from knn_pipeline.explaining.ablation import SHORT
from knn_pipeline.explaining.results import FIELDS, Explanation, Part, Passage, Word
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.types import TextInput

Side = Literal["for", "against", "neither", "unread"]

_MINOR_PASSAGE = 0.03
# Of a long text's passages without a stated reason, so many are marked, if they have this share of the largest effect.
# Background moves a saturated model a little, so they also need this effect, or else twice the deciding passage's.
_MOST_IN_LONG_TEXT, _MINOR_IN_LONG_TEXT, _TELLING = 3, 0.5, 1.0
_MOST_WORDS, _MINOR_WORD = 6, 0.2


@dataclass(frozen=True)
class Segment:
    """A stretch of one field. Between passages, all but `text` is None.

    Attributes:
        index: The passage's position in the explanation's `passages`.
        example: The stored text that is nearest among those with its `reason`.
        deciding: Whether it is the strongest of the first reason's passages or, where none is stated, of all.
    """

    text: str
    index: int | None = None
    side: Side | None = None
    effect: float | None = None
    reason: str | None = None
    example: str | None = None
    deciding: bool = False


@dataclass(frozen=True)
class Bar:
    """A reason's effect. `size` is its share of the largest, and `side` is "neither" unless the answer states it."""

    label: str
    effect: float
    presence: float
    size: float
    side: Side

    @property
    def role(self) -> str:
        return {"for": "decided", "against": "counted against"}.get(self.side, "not stated as a cause")


def segments(one: TextInput, passages: Sequence[Part], answer: Explanation | None = None) -> list[list[Segment]]:
    """For the text and any second text, the stretches that make it up, in order."""
    fields, marks = [], passage_segments(passages, answer)
    for field, text in zip(FIELDS, one, strict=True):
        if text is None:
            continue
        found, end = [], 0
        for passage, mark in zip(passages, marks, strict=True):
            if passage["field"] == field:
                start = passage["start"]
                found += [Segment(text[end:start]), replace(mark, text=text[start : passage["end"]])]
                end = passage["end"]
        fields.append([segment for segment in (*found, Segment(text[end:])) if segment.text])
    return fields


def passage_segments(passages: Sequence[Part], answer: Explanation | None = None) -> list[Segment]:
    """The passages, each named by its offsets. The background of a long text gets neither a side nor a reason."""
    because, despite = (answer["because"] or [], answer["despite"] or []) if answer else ([], [])
    effects, reasons = [one["effect"] for one in passages], [one.get("reason") for one in passages]
    ranked = sorted(range(len(passages)), key=lambda i: -abs(effects[i]))
    largest = max(map(abs, effects), default=0.0)
    deciding = next((i for i in ranked if effects[i] > 0 and (not because or reasons[i] == because[0])), None)
    least = max(_MINOR_IN_LONG_TEXT * largest, 0 if deciding is None else min(_TELLING, 2 * effects[deciding]))
    marks = []
    for i, one in enumerate(passages):
        mark = Segment(f"{one['field']}[{one['start']}:{one['end']}]", i, "unread")
        if one["read"]:
            mark = replace(mark, side="neither", effect=effects[i], deciding=i == deciding)
            is_stated = reasons[i] in (because if effects[i] >= 0 else despite)
            is_strong = i in ranked[:_MOST_IN_LONG_TEXT] and abs(effects[i]) >= least
            if is_stated or is_strong or mark.deciding or len(passages) <= SHORT:
                mark = replace(mark, side=side_of(effects[i], 0 if is_stated else largest))
                if reasons[i]:
                    mark = replace(mark, reason=str(reasons[i]), example=passage_example(cast(Passage, one)))
        marks.append(mark)
    return marks


def reason_bars(answer: Explanation, passages: Iterable[Segment]) -> list[Bar]:
    """The reasons that the answer states, and then those that the marked passages surely hold."""
    sides: dict[str, Side] = dict.fromkeys(answer["because"] or (), "for")
    sides |= dict.fromkeys(answer["despite"] or (), "against")
    sides |= {one.reason: "neither" for one in passages if one.reason and one.reason not in sides}
    shown = [one for name in sides for one in answer["effects"] or () if one["label"] == name]
    largest = max((abs(one["effect"]) for one in shown), default=0.0) or 1.0
    return [Bar(**one, size=abs(one["effect"]) / largest, side=sides[one["label"]]) for one in shown]


def side_of(effect: float | None, largest: float) -> Side:
    """`largest` is the size of the text's largest effect. A passage that the model never read has none."""
    if effect is None:
        return "unread"
    return "neither" if abs(effect) <= _MINOR_PASSAGE * largest else "for" if effect > 0 else "against"


def telling_words(one: TextInput, words: Sequence[Word]) -> list[str]:
    """The few words with the largest effects either way, the strongest for the prediction first."""
    ranked = sorted(words, key=lambda word: -abs(word["effect"]))[:_MOST_WORDS]
    kept = [word for word in ranked if abs(word["effect"]) > _MINOR_WORD * abs(ranked[0]["effect"])]
    return [
        (one[FIELDS.index(word["field"])] or "")[word["start"] : word["end"]] + f" ({word['effect']:+.1f})"
        for word in sorted(kept, key=lambda word: -word["effect"])
    ]
