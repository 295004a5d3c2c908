"""Asking the model how much each passage and each word counts for its prediction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from knn_pipeline.cutting import alone, replaced, without, words
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.models.interface import Encoded
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation, Span, TextInput

# Where two passages each suffice, taking either out changes next to nothing. What each does alone tells them apart.
ALONE_WEIGHT = 0.12
MOST_WORDS = 48

Run = Callable[[Sequence[TextInput], Sequence[Representation]], Encoded]


@dataclass(frozen=True, eq=False)
class CutInputs:
    """n inputs as far as the model read them, and their passages, which the arrays list input by input.

    Attributes:
        spans: Each input's passages.
        unread: Each input's ends that the model never read.
    """

    inputs: Sequence[TextInput]
    spans: Sequence[Sequence[Span]]
    unread: Sequence[Sequence[Span]]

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
        return self.each(alone)

    def each(self, rewrite: Callable[[TextInput, Sequence[Span], int], TextInput]) -> list[TextInput]:
        return [
            rewrite(one, spans, i)
            for one, spans in zip(self.inputs, self.spans, strict=True)
            for i in range(len(spans))
        ]


@dataclass(frozen=True, eq=False)
class Ablation:
    """What the model made of the passages.

    Attributes:
        vectors: Of each passage alone.
        effects: Of each passage. None for a model that generates its answer, which has no log-odds.
    """

    cut: CutInputs
    vectors: Mapping[Representation, Vectors]
    effects: Floats | None


def ablate(
    cut: CutInputs, encoded: Encoded, head: Head, representations: Sequence[Representation], run: Run
) -> Ablation:
    """Run each passage alone, and each input without each passage. A text of one passage needs no further pass."""
    owners, known = cut.owners, _Known(cut.inputs, encoded, run)
    singles = known.run(cut.alone, representations)
    vectors = {one: known.vectors(one)[singles] for one in representations}
    if encoded.logits is None:
        return Ablation(cut, vectors, None)
    # An empty text is nothing that a classifier was trained on. Even odds stand for it, where the head has such.
    empty, even_odds = TextInput(""), head.kind == "softmax"
    rests = cut.each(lambda one, spans, i: without(one, spans, [i]))
    blanks = cut.each(
        lambda one, spans, i: without(one, spans, [j for j, s in enumerate(spans) if s[0] == spans[i][0]])
    )
    asked = [one for one in (*rests, *blanks) if one != empty or not even_odds]
    places = dict(zip(asked, known.run(asked, ()).tolist(), strict=True))
    logits = np.concatenate([known.logits(), np.zeros_like(encoded.logits[:1])])
    predicted = encoded.logits.argmax(axis=1)[owners]

    def log_odds(rows: Ids | Sequence[int]) -> Floats:
        return head.log_odds(logits[np.asarray(rows, np.int64)], predicted)

    lost = log_odds(owners) - log_odds([places.get(one, -1) for one in rests])
    gained = log_odds(singles) - log_odds([places.get(one, -1) for one in blanks])
    return Ablation(cut, vectors, (1 - ALONE_WEIGHT) * lost + ALONE_WEIGHT * gained)


def word_effects(ablation: Ablation, encoded: Encoded, head: Head, run: Run) -> list[list[tuple[Span, float]]]:
    """Each input's words. They share their passage's effect, by how far the passage alone moves without each."""
    cut, found = ablation.cut, list[list[tuple[Span, float]]]()
    assert ablation.effects is not None and encoded.logits is not None
    pieces = [
        (i, j, _runs(words(cut.inputs[i], span))) for i, spans in enumerate(cut.spans) for j, span in enumerate(spans)
    ]
    asked = list(cut.alone)
    for i, j, runs in pieces:
        one, spans = cut.inputs[i], cut.spans[i]
        others = {other: "" for other, span in enumerate(spans) if span.field == spans[j].field}
        asked += [replaced(one, spans, others | {j: _less(one, spans[j], word)}) for word in runs]
    sizes = [len(runs) for *_, runs in pieces]
    logits = run(asked, ()).logits
    assert logits is not None
    predicted = encoded.logits.argmax(axis=1)[np.concatenate([cut.owners, np.repeat(cut.owners, sizes)])]
    whole, *rest = np.split(head.log_odds(logits, predicted), np.cumsum([len(pieces), *sizes])[:-1])
    found = [[] for _ in cut.inputs]
    for (i, _, runs), before, after, effect in zip(pieces, whole, rest, ablation.effects, strict=True):
        moves = np.sign([effect]) if len(runs) == 1 else before - after
        found[i] += zip(runs, (abs(effect) * moves / max(np.abs(moves).sum(), 1e-12)).tolist(), strict=True)
    return found


def _runs(spans: Sequence[Span]) -> list[Span]:
    """The words, or runs of them if there are over `MOST_WORDS`."""
    bounds = np.linspace(0, len(spans), min(len(spans), MOST_WORDS) + 1).astype(int)
    return [spans[first]._replace(end=spans[last - 1].end) for first, last in pairwise(bounds)]


def _less(one: TextInput, passage: Span, word: Span) -> str:
    before, after = passage._replace(end=word.start).of(one), passage._replace(start=word.end).of(one)
    return (before.removesuffix(" ") if not after[:1].isalnum() else before) + after


class _Known:
    """The model's outputs for a growing list of inputs, so that none is run twice. It starts with the whole ones."""

    def __init__(self, inputs: Sequence[TextInput], encoded: Encoded, run: Run) -> None:
        self._places = {one: place for place, one in enumerate(inputs)}
        self._parts, self._count, self._run = [encoded], len(inputs), run

    def run(self, inputs: Sequence[TextInput], representations: Sequence[Representation]) -> Ids:
        """Where the outputs for these inputs are."""
        if new := [one for one in dict.fromkeys(inputs) if one not in self._places]:
            self._parts.append(self._run(new, representations))
            self._places |= {one: self._count + place for place, one in enumerate(new)}
            self._count += len(new)
        return np.array([self._places[one] for one in inputs], np.int64)

    def vectors(self, representation: Representation) -> Vectors:
        return np.concatenate([part.vectors[representation] for part in self._parts])

    def logits(self) -> Vectors:
        return np.concatenate([part.logits for part in self._parts if part.logits is not None])
