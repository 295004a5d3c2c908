"""Asking the model how much each passage and each word counts for a target. It needs only the target's log-odds, L.

    effect(j) = 0.88 · (L(text) − L(text without j)) + 0.12 · (what j adds where its like are gone)

The second term finds passages that each suffice, and so hide each other in the first. In a short text it is L of the
passage alone, less L of the empty text. But a classifier leans one way or the other on any sentence that it reads
alone, so in a longer text that would give background an effect. There the passages alone only say which ones to test,
and the second term differs from the first only for those with a known reason, and for a few whose joint removal
does what none does alone.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import TypeVar

import numpy as np

from knn_pipeline.cutting import alone, only, replaced, without, words
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Span, TextInput

T = TypeVar("T")

ADDED_WEIGHT = 0.12
MOST_WORDS = 48
SHORT = 4  # passages
# In a longer text so many passages are left out in turn. Where some have a known reason, up to so many of those are,
# and one other.
_TESTED, _MOST_KNOWN = 4, 8
# More are left out while the texts without them come to no more characters than this in all.
_CHEAP_CHARACTERS = 4_000
# A removal is large if it changes L by this share of the range of the passages alone. Under the second, it
# may well be noise.
_LARGE, _NOISE = 0.25, 0.1
_JOINT_REMOVALS = 3
_DILUTION = 0.3

# L of some texts, each for the target of the input whose position goes with it. NaN where the model gave no answer.
LogOdds = Callable[[Sequence[TextInput], Ids], Floats]
# The work on one input. It yields texts and is sent their L, so that all inputs' texts can share the model's batches.
Steps = Generator[list[TextInput], Floats, T]


@dataclass(frozen=True, eq=False)
class CutInputs:
    """n inputs as far as the model read them, and their passages, which the arrays list input by input.

    Attributes:
        spans: Each input's passages.
        unread: Each input's ends that the model never read.
        calls: How many more times the model may be called for each input.
    """

    inputs: Sequence[TextInput]
    spans: Sequence[Sequence[Span]]
    unread: Sequence[Sequence[Span]]
    calls: Sequence[int]

    @cached_property
    def starts(self) -> Ids:
        """(n + 1,): input i has the passages from `starts[i]` up to `starts[i + 1]`."""
        return np.cumsum([0, *map(len, self.spans)])

    @cached_property
    def owners(self) -> Ids:
        """Each passage's input."""
        return np.repeat(np.arange(len(self.inputs)), np.diff(self.starts))

    @cached_property
    def alone(self) -> list[TextInput]:
        pairs = zip(self.inputs, self.spans, strict=True)
        return [alone(one, spans, j) for one, spans in pairs for j in range(len(spans))]

    def places(self, i: int) -> slice:
        """Where input i's passages are in the arrays."""
        return slice(self.starts[i], self.starts[i + 1])


@dataclass(frozen=True, eq=False)
class Ablation:
    """`effects` has one for each passage of `cut`. One that was not worth testing has 0."""

    cut: CutInputs
    effects: Floats


def foreseen(one: TextInput, spans: Sequence[Span]) -> list[TextInput]:
    """The texts that `screen` and `ablate` ask about in a short input, whatever the answers. A long one gives none."""
    count = len(spans) if len(spans) <= max(SHORT, _cheap_removals(one)) else 0
    texts = (text for j in range(count) for text in (alone(one, spans, j), without(one, spans, [j])))
    return [text for text in dict.fromkeys(texts) if any(text) and text != one]


def _cheap_removals(one: TextInput) -> int:
    return _CHEAP_CHARACTERS // max(len(one.text) + len(one.text_pair or ""), 1)


def screen(cut: CutInputs, log_odds: LogOdds) -> tuple[CutInputs, Floats]:
    """L of each passage alone. Where an input has too few calls for that, some of its passages stay joined."""
    found = _together(list(map(_screen, cut.inputs, cut.spans, cut.calls)), log_odds)
    cut = replace(cut, spans=[spans for spans, _, _ in found], calls=[calls for _, _, calls in found])
    return cut, np.array([score for _, scores, _ in found for score in scores], np.float64)


def ablate(cut: CutInputs, scores: Floats, known: Floats, log_odds: LogOdds) -> Ablation:
    """The effects of passages that `screen` has given these `scores`.

    Args:
        known: The chance that each passage holds some reason. In a long text it tells those from background.
    """
    inputs = enumerate(zip(cut.inputs, cut.spans, cut.calls, strict=True))
    steps = [_effects(*one, scores[cut.places(i)], known[cut.places(i)]) for i, one in inputs]
    found = _together(steps, log_odds)
    effects = np.array([effect for own, _ in found for effect in own], np.float64)
    return Ablation(replace(cut, calls=[calls for _, calls in found]), effects)


def _together(steps: Sequence[Steps[T]], log_odds: LogOdds) -> list[T]:
    """Run the steps of all inputs side by side, with one call of the model for each round."""
    results, asked = dict[int, T](), dict[int, list[TextInput]]()
    answers: dict[int, Floats | None] = dict.fromkeys(range(len(steps)))
    while answers:
        asked.clear()
        for i, answer in answers.items():
            try:
                asked[i] = next(steps[i]) if answer is None else steps[i].send(answer)
            except StopIteration as end:
                results[i] = end.value
        sizes = list(map(len, asked.values()))
        owners = np.repeat(np.array(list(asked), np.int64), sizes)
        scores = log_odds([text for texts in asked.values() for text in texts], owners)
        answers = dict(zip(asked, np.split(scores, np.cumsum(sizes, dtype=int)), strict=False))
    return [results[i] for i in range(len(steps))]


def _screen(one: TextInput, passages: Sequence[Span], calls: int) -> Steps[tuple[list[Span], Floats, int]]:
    """From coarse to fine: the block of passages that speaks most for the target is split, while calls last."""
    count = len(passages)
    fields = [list(own) for _, own in groupby(range(count), lambda j: passages[j].field)]
    blocks = [range(own[0], own[-1] + 1) for own in fields]
    calls -= len(fields)  # The input with each field empty takes one.
    kept = min(calls // 2, count if count <= SHORT else _MOST_KNOWN + _JOINT_REMOVALS)  # for the effects
    # As many parts at each level as still reach a single passage.
    tried = range(min(calls - kept, count), 2, -1)
    parts = next((n for n in tried if n * math.ceil(math.log(count, n) - 1e-9) <= calls - kept), 2)

    def split(block: range, wanted: int) -> None:
        nonlocal calls
        if (wanted := min(wanted, len(block), calls - kept)) > 1:
            place, bounds = blocks.index(block), [len(block) * part // wanted for part in range(wanted + 1)]
            blocks[place : place + 1], calls = [block[start:end] for start, end in pairwise(bounds)], calls - wanted

    for block in list(blocks):
        split(block, max(2, parts * len(block) // count))
    while True:
        spans = [passages[block[0]]._replace(end=passages[block[-1]].end) for block in blocks]
        scores = yield [alone(one, spans, j) for j in range(len(spans))]
        several = [j for j, block in enumerate(blocks) if len(block) > 1]
        if not several or calls - kept < 2:
            return spans, scores, calls
        split(blocks[max(several, key=scores.__getitem__)], parts)


def _effects(
    one: TextInput, spans: Sequence[Span], calls: int, scores: Floats, known: Floats
) -> Steps[tuple[Floats, int]]:
    """One input's effects, and the calls that are left. A text of one or two passages needs no further pass."""
    count, is_known = len(spans), known >= 0.5
    order = np.argsort(-scores, kind="stable")
    tested = np.concatenate([order[is_known[order]][:_MOST_KNOWN], order])
    tested = tested[np.sort(np.unique(tested, return_index=True)[1])]
    if count > SHORT:
        least = min(int(is_known.sum()), _MOST_KNOWN) + 1 if is_known.any() else _TESTED
        tested = tested[: max(_cheap_removals(one), least)]
    # Without its only passage a field is empty, and without one of two it is the other alone. Those have run already.
    if any(len(list(own)) > 2 for _, own in groupby(spans, lambda span: span.field)):
        tested = tested[:calls]
        calls -= len(tested)
    empty = [only(one, spans, span.field, ()) for span in spans] if count <= SHORT else []
    found = yield [one, *(without(one, spans, [j]) for j in tested), *empty]
    whole, lost = found[0], np.zeros(count)
    lost[tested] = np.nan_to_num(whole - found[1 : 1 + len(tested)])
    # Where most passages alone give the target and the whole text does not, one of the untested stands against it.
    if calls > 0 and count > SHORT and whole < 0 < np.median(scores) and (against := scores.argmin()) not in tested:
        (rest,), calls = (yield [without(one, spans, [int(against)])]), calls - 1
        lost[against] = np.nan_to_num(whole - rest)
    pushes = np.nan_to_num(scores - (found[1 + len(tested) :] if count <= SHORT else 0))
    # A mild complaint among harsh ones lowers L a little by diluting them. It does not count against them.
    lost = np.where(lost < 0, np.minimum(lost + _DILUTION * np.maximum(pushes, 0), 0), lost)
    if count <= SHORT:
        return (1 - ADDED_WEIGHT) * lost + ADDED_WEIGHT * pushes, calls

    scores = np.where(np.isnan(scores), np.fmin.reduce(scores), scores)
    large = _LARGE * np.ptp(scores)
    # Where the model is sure of a long text, leaving out any sentence at all moves L a little.
    lost *= np.minimum(np.abs(lost) / max(_NOISE * np.ptp(scores), 1e-12), 1) ** 2
    # A passage with a known reason that suffices alone counts, even if the model leans that way on the rest too.
    is_sure = known >= count / (count + SHORT)  # Among many passages, some look like a reason by chance.
    added = np.where(is_sure & (scores > 0) & (lost >= 0) & (lost.max() < large), np.maximum(scores, lost), lost)
    singly = added.copy()
    alike = [j for j in tested if lost[j] >= 0 and scores[j] >= scores.max() - 2 * large]
    alike = sorted(alike, key=lambda j: (not is_known[j], -lost[j]))[: max(_TESTED, int(is_known[alike].sum()))]
    # If all of them together matter far more than each, find the fewest that do.
    for size in (len(alike), *range(2, min(len(alike), _JOINT_REMOVALS + 1))):
        if lost.max() >= large or size < 2 or calls < 1:
            break
        (rest,), calls = (yield [without(one, spans, alike[:size])]), calls - 1
        if is_large := whole - rest >= large:
            added = singly.copy()
            added[alike[:size]] = whole - rest
        if is_large != (size == len(alike)):
            break
    return (1 - ADDED_WEIGHT) * lost + ADDED_WEIGHT * added, calls


def word_effects(ablation: Ablation, log_odds: LogOdds, *, within_calls: bool) -> list[list[tuple[Span, float]]]:
    """Each input's words. They share their passage's effect, by how far the passage alone moves without each."""
    cut, runs_of = ablation.cut, list[list[Span]]()
    asked, owners = list(cut.alone), cut.owners.tolist()
    for i, (one, spans) in enumerate(zip(cut.inputs, cut.spans, strict=True)):
        effects, most = ablation.effects[cut.places(i)], MOST_WORDS
        if within_calls:
            most = np.clip(cut.calls[i] // max(1, int(np.count_nonzero(effects))), 1, MOST_WORDS)
        for j, span in enumerate(spans):
            runs_of.append(runs := _runs(words(one, span), most if effects[j] else MOST_WORDS))
            if effects[j] and len(runs) > 1:
                others = {other: "" for other, each in enumerate(spans) if each.field == span.field}
                asked += [replaced(one, spans, others | {j: _less(one, span, word)}) for word in runs]
                owners += [i] * len(runs)
    scores = log_odds(asked, np.array(owners, np.int64))
    found, place = [list[tuple[Span, float]]() for _ in cut.inputs], len(runs_of)
    for i, runs, before, effect in zip(cut.owners, runs_of, scores, ablation.effects, strict=False):
        moves = np.full(len(runs), np.sign(effect))
        if effect and len(runs) > 1:
            moves, place = np.nan_to_num(before - scores[place : place + len(runs)]), place + len(runs)
        found[i] += zip(runs, (abs(effect) * moves / max(np.abs(moves).sum(), 1e-12)).tolist(), strict=True)
    return found


def _runs(spans: Sequence[Span], most: int) -> list[Span]:
    """The words, or runs of them if there are over `most`."""
    bounds = np.linspace(0, len(spans), min(len(spans), most) + 1).astype(int)
    return [spans[first]._replace(end=spans[last - 1].end) for first, last in pairwise(bounds)]


def _less(one: TextInput, passage: Span, word: Span) -> str:
    before, after = passage._replace(end=word.start).of(one), passage._replace(start=word.end).of(one)
    return (before.removesuffix(" ") if not after[:1].isalnum() else before) + after
