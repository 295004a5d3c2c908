"""One result of the pipeline or of its `what_if`: its marked passages and its reasons, wherever they are shown."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.ablation import SHORT
from knn_pipeline.explaining.results import FIELDS, Explanation, Neighbor, Part, Passage, Result, Target, WhatIf, Word
from knn_pipeline.explaining.wording import NO_REASONS, passage_example, summary_pieces
from knn_pipeline.types import TextInput
from knn_pipeline.views.blocks import Blocks, Inline, Mark, Meter, Note, Paragraph, Section, Span, Table, Tone
from knn_pipeline.views.html import blocks_html
from knn_pipeline.views.terminal import console, print_blocks
from knn_pipeline.views.text import count, percent, shorten

Side = Literal["for", "against", "neither", "unread"]

_MINOR_PASSAGE = 0.03
# Of a long text's passages without a stated reason, so many are marked, if they have this share of the largest effect.
# Background moves a saturated model a little, so they also need this effect, or else twice the deciding passage's.
_MOST_IN_LONG_TEXT, _MINOR_IN_LONG_TEXT, _TELLING = 3, 0.5, 1.0
_MOST_WORDS, _MINOR_WORD = 6, 0.2
Input = str | TextInput | Mapping[str, str | None]

WARNINGS = {
    "low_support": "This input is unlike the stored examples, so these reasons may not apply to it.",
    "exact_match": "This very text is in the datastore, so the vote mostly repeats its stored label.",
    "rare_label": "The top label has fewer than 5 stored examples.",
    "few_neighbors": "The datastore has fewer labelled rows than k, so all of them voted.",
    "against_prediction": "The first reason usually goes with another prediction. The model may be wrong, or else the "
    "datastore lacks the true reason.",
}
TRUNCATED = "The input was longer than the model takes; only part of it was read."
_TONES: dict[str, Tone] = {"for": "", "against": "warn", "neither": "muted"}
_MAX_BARS, _MOST_OUTPUTS = 6, 3
_MAX_CHARACTERS = 400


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


def show(result: Result | Iterable[Result], text: Input | Iterable[Input] | None = None, *, neighbors: int = 5) -> None:
    """Draw effects, passages and nearest examples: as HTML in a notebook, and as text anywhere else.

    Args:
        result: What the pipeline returned, for one input or for several.
        text: The input or inputs, in which the passages are marked.
        neighbors: How many nearest examples to list per label set.
    """
    single = isinstance(result, Mapping)
    results: list[Any] = [result] if single else list(result)
    if not all(isinstance(one, Mapping) and "explanations" in one for one in results):
        raise KnnPipelineError(
            "Expected what the pipeline returned, as in show(explain(text)), but got something else."
        )
    texts: list[Any] = [None] * len(results)
    if text is not None:
        texts = [text] if single or isinstance(text, str | TextInput | Mapping) else list(text)
    if len(texts) != len(results):
        raise KnnPipelineError(f"Expected one text per result, but got {len(texts)} for {len(results)}.")
    for one, text_input in zip(results, texts, strict=True):
        blocks = explanation_blocks(text_input, one, neighbors=neighbors)
        if "ipykernel" in sys.modules:
            summary = "\n".join(answer["summary"] for answer in one["explanations"].values()) or one["label"]
            sys.modules["IPython.display"].display({"text/html": blocks_html(blocks), "text/plain": summary}, raw=True)
        else:
            print_blocks(blocks)
            console.print()


def explanation_blocks(given: Input | None, result: Result, *, neighbors: int = 5) -> Blocks:
    """The prediction and, for each label set, why: the effects first, and then the vote on the whole text."""
    if isinstance(given, Mapping):
        given = TextInput(str(given["text"]), given.get("text_pair"))
    one = None if given is None else TextInput(*given) if isinstance(given, tuple) else TextInput(given)
    words = ", ".join(telling_words(one, result.get("words") or ())) if one else ""
    why: Blocks = [_why(name, one, result, neighbors) for name in result["explanations"]]
    return [
        *(Paragraph(Span(_cut(text), "bold")) for text in one or () if text is not None),
        _output("Prediction", result),
        _output("Explained", result["target"]) if result["target"]["label"] != result["label"] else None,
        Note(TRUNCATED, "warn") if result["truncated"] else None,
        Paragraph([Span("Words that count most: ", "muted"), words]) if words else None,
        *(why or [_passages(one, result, None), Paragraph(NO_REASONS, "small")]),
    ]


def _output(title: str, output: Result | Target) -> Paragraph:
    score = "" if output["score"] is None else f" ({output['score']:.3f})"  # A regression's is no percentage.
    return Paragraph([Span(f"{title}: ", "muted"), Span(output["label"], "bold"), score])


def _why(name: str, one: TextInput | None, result: Result, neighbors: int) -> Section:
    answer = result["explanations"][name]
    effects: list[list[Inline]] = [
        [
            bar.label,
            Meter(bar.size, tone=_TONES[bar.side]),
            f"{bar.effect:+.1f}",
            Span(f"{bar.role}, {percent(bar.presence)} sure it is there", "muted"),
        ]
        for bar in reason_bars(answer, passage_segments(answer["passages"] or [], answer))
    ]
    sentence = [Span(piece.text, "bold") if piece.is_reason else piece.text for piece in summary_pieces(answer)]
    blocks = [
        Note(sentence, headline=True),
        *(Note(WARNINGS.get(code, code), "warn") for code in answer["warnings"]),
        _listing("Effect of each reason on the prediction", effects),
        _passages(one, result, answer),
        *_vote(answer, answer["neighbors"][:neighbors]),
    ]
    return Section([Span("Why, by ", "muted"), Span(name)], blocks)


def _passages(one: TextInput | None, result: Result, answer: Explanation | None) -> Section | None:
    """Of a long text only the marked passages are listed, the deciding one first. A page can unfold the rest."""
    passages, target = (answer or result)["passages"] or [], result["target"]
    fields = segments(one, passages, answer) if one else []
    listed = [part for field in fields for part in field if part.side] or passage_segments(passages, answer)
    rest: Blocks = []
    if len(passages) > SHORT:
        listed = sorted((part for part in listed if part.side != "neither"), key=lambda part: not part.deciding)
        whole = [Paragraph([Mark(part.text, part.side or "neither") for part in field]) for field in fields]
        rest = [
            Paragraph(f"Not listed: {count(len(passages) - len(listed), 'other passage')}.", "small"),
            Section("The whole text", whole, folded=True, page_only=True) if whole else None,
        ]
    unpredicted = "" if target["predicted"] else f" ({target['score']:.3f}), which is not predicted"
    return _listing(f"Passages, for and against {target['label']}{unpredicted}", [*map(_passage, listed)], rest)


def _passage(part: Segment) -> list[Inline]:
    side = part.side or "neither"
    example = "" if part.example is None else Span(f", like “{_cut(part.example)}”", "muted")
    reason = "" if part.reason is None else Span([Span(part.reason, "tag"), example], "below")
    effect = None if part.effect is None else f"{part.effect:+.1f}"
    return [{"unread": "not read", "neither": ""}.get(side, side), effect, [Span(Mark(_cut(part.text), side)), reason]]


def _vote(answer: Explanation, neighbors: list[Neighbor]) -> Blocks:
    """The terminal leaves out a vote whose first label is not stated, since it would be read as the cause."""
    labels, because, reasons = answer["labels"], answer["because"], {entry["label"] for entry in answer["reasons"]}
    agrees = because is None or any(entry["label"] in because for entry in labels[:1])
    shown = labels[:1] + [entry for entry in labels[1:_MAX_BARS] if entry["score"] >= 0.005]
    if rest := labels[len(shown) :]:
        shown.append({"label": f"({len(rest)} more)", "score": sum(entry["score"] for entry in rest)})
    bars: list[list[Inline]] = [
        [one["label"], Meter(one["score"], tone="" if one["label"] in reasons else "muted"), percent(one["score"])]
        for one in shown
    ]
    notes = [] if agrees else ["This vote says which texts are alike, and not why the model decided."]
    if plausible := answer["prediction_set"]:
        more = f" and {len(plausible) - _MAX_BARS} more" if len(plausible) > _MAX_BARS else ""
        notes.append(f"Prediction set: {', '.join(plausible[:_MAX_BARS])}{more}")
    if answer["support"] is not None:
        notes.append(f"Support: {answer['support']:.2f} (under 0.05 is unlike the stored examples)")
    title, folded = "Labels of the examples that the whole text is like", bool(answer["passages"])
    below, is_long = [Paragraph(note, "small") for note in notes], len(answer["passages"] or ()) > SHORT
    nearest = "Nearest examples, with their share of the vote"
    return [
        _listing(title, bars, below, folded=folded, page_only=not agrees),
        _listing(nearest, [*map(_neighbor, neighbors)], folded=folded, page_only=is_long and not agrees),
    ]


def _neighbor(row: Neighbor) -> list[Inline]:
    fields = [f"{name}: {value}" for name, value in (row["fields"] or {}).items() if value not in (None, "")]
    below = [Span(Span(_cut(field), "muted"), "below") for field in fields]
    return [
        percent(row["weight"]),
        Span(", ".join(row["labels"]), "tag"),
        [_lines(row["text"], row["text_pair"]), below],
    ]


def what_if_blocks(one: TextInput, answer: WhatIf) -> Blocks:
    """The text and each edit of it, with the scores of the target and of the outputs that are highest."""
    before, after, target = answer["before"], answer["after"], answer["target"]
    highest = sorted(before | after, key=lambda name: -max(before.get(name, 0.0), after.get(name, 0.0)))
    names = list(dict.fromkeys([target["label"], *highest]))[:_MOST_OUTPUTS]
    rows = [("Before", before | {names[0]: target["score"]}, _lines(*one))]
    for edit in answer["edits"]:
        title = "Edited" if edit["target"]["predicted"] == target["predicted"] else "Edited, and flipped"
        rows.append(
            (title, edit["scores"] | {names[0]: edit["target"]["score"]}, _lines(edit["text"], edit["text_pair"]))
        )
    if len(answer["edits"]) > 1:
        rows.append(("Mean after", after, ""))
    return [
        Table(["", *names, "Text"], [[Span(title, "muted"), *map(of.get, names), text] for title, of, text in rows])
    ]


def _listing(title: str, rows: list[list[Inline]], below: Blocks = (), **options: Any) -> Section | None:
    return Section(title, [Table([""] * len(rows[0]), rows), *below], **options) if rows else None


def _lines(text: str, pair: str | None) -> Inline:
    return [Span(_cut(text) or "(empty)"), Span(_cut(pair), "below") if pair else ""]


def _cut(text: str) -> str:
    return shorten(text, _MAX_CHARACTERS)
