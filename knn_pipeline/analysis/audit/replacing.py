"""A test of effects: replace the first reason's passages by stored text, and see whether the prediction changes.

Whatever the labels mean, the first reason tends to sit on the passage that counts most, so almost any edit there moves
the model. Its name is tested by a second edit of the same passages, with text from a stored row that has the reason.
If the labels mean nothing, it makes no difference whether that row has it. The nearest rows are never drawn: they
are like the passage, and have the reason because they named it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.readers import ModelReader, Outputs, TfidfReader, changed
from knn_pipeline.analysis.audit.verdicts import (
    MIN_CHANGED_ROWS,
    MIN_UNITS,
    Bootstrap,
    Estimate,
    Samples,
    Verdict,
    check,
    decide,
    estimate,
)
from knn_pipeline.cutting import as_sentence, replaced, split
from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.explaining.explainer import Explainer, ModelPass
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats, Ids, label_shares
from knn_pipeline.types import Span, TextInput

NEAREST_LEFT_OUT = 5
MARGIN = 0.05
DRAWS = 2
_REST_OF_WORD = re.compile(r"\S{0,20}(?=\s|$)")


class AblatedTexts:
    """Inputs with their passages' effects, as in any explanation, and what the model makes of edits of them."""

    def __init__(self, explainer: Explainer, ran: ModelPass, identity: RowIdentity, batch_size: int | None) -> None:
        assert ran.encoded.logits is not None and ran.ablation is not None
        self.weighings = {
            one.name: _signed_for_the_answer(weighing, explainer.encoder.head, ran.encoded.logits)
            for one in ran.label_sets
            if (weighing := explainer.weighing(one, ran, leave_out=identity))
        }
        self.cut, self.identity = ran.ablation.cut, identity
        self._encoder, self._clean, self._batch_size = explainer.encoder, ran.encoded.logits, batch_size
        self._known: dict[TextInput, Outputs] = {}
        self._keyed: dict[object, Embeddings] = {}

    def changed(self, sources: Ids, edits: Sequence[TextInput | None]) -> Floats:
        """For each edit of the input at its position in `sources`: 1 if the prediction changed, and NaN for None."""
        if new := [one for one in dict.fromkeys(edits) if one is not None and one not in self._known]:
            logits = self._encoder.predict(new, batch_size=self._batch_size).logits
            assert logits is not None
            self._known.update(zip(new, logits, strict=True))
        clean = self._clean[sources]
        after = np.array([row if one is None else self._known[one] for one, row in zip(edits, clean, strict=True)])
        return np.where([one is None for one in edits], np.nan, changed(self._encoder.head, clean, after))

    def passage_vectors(self, reader: ModelReader | TfidfReader) -> Embeddings:
        """A control's vectors for each passage alone. Those of the last control are kept for the other label sets."""
        if reader not in self._keyed:
            self._keyed = {reader: reader.encode(self.cut.alone)}
        return self._keyed[reader]


def _signed_for_the_answer(weighing: Weighing, head: Head, logits: Outputs) -> Weighing:
    """A sigmoid head that says no rests on what lowers its score most, and a regression on what moves it most."""
    effects = weighing.ablation.effects
    if head.kind == "softmax":
        return weighing
    says_no = logits.max(axis=1)[weighing.ablation.cut.owners] <= 0
    turned = np.abs(effects) if head.kind == "regression" else np.where(says_no, -effects, effects)
    return replace(weighing, ablation=replace(weighing.ablation, effects=turned))


def with_votes(weighing: Weighing, probabilities: Floats, neighbors: Neighbors) -> Weighing:
    """The same passages with the same effects, under other votes."""
    votes = replace(weighing.votes, probabilities=probabilities, presence=probabilities, neighbors=neighbors)
    return replace(weighing, votes=votes)


@dataclass(frozen=True)
class FirstReasons:
    """Each input's first reason.

    Attributes:
        labels_of: The (rows, m) labels of some stored rows, as the input at a position sees them.
    """

    weighing: Weighing
    labels_of: Callable[[Ids, int], Ids]

    def passages(self, i: int) -> list[int]:
        """Those that `what_if` would take out, the one with most votes first."""
        reason = int(self.weighing.first[i])
        return self.weighing.holding(i, reason) if reason >= 0 else []

    def nearest(self, i: int) -> Ids:
        """The stored rows nearest to the input's passages."""
        start, end = self.weighing.ablation.cut.starts[i : i + 2]
        return self.weighing.votes.neighbors.rows[start:end, :NEAREST_LEFT_OUT].ravel()


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """The outcome of replacing the first reason. Each figure is a share of the edits that changed the prediction.

    Attributes:
        verdict: None where this is itself the control.
        rows: The inputs that have a first reason, and for which stored rows with and without it were found.
        taken_out: When a passage of a stored row without the first reason replaces that reason's passages.
        reworded: When the stored row has the reason.
        beyond_rewording: The difference of those two.
        rows_with_other_text: Those of `rows` that have as much text beside the first reason's main passage.
        other_text: On those rows, when as much other text is replaced.
        beyond_other_text: On those rows, how much more often replacing the first reason's passages changes it.
    """

    verdict: Verdict | None
    rows: int
    taken_out: Estimate
    reworded: Estimate
    beyond_rewording: Estimate
    rows_with_other_text: int
    other_text: Estimate
    beyond_other_text: Estimate


@dataclass(frozen=True)
class Changes:
    """For each kind of edit, the share of an input's draws that changed its prediction, or NaN without such an edit.

    `matched` takes out no more of the first reason's passages than `other_text` can match in length.
    """

    taken_out: Floats
    reworded: Floats
    matched: Floats
    other_text: Floats


class Replacer:
    """Makes the edits. All controls share its random numbers, so equal first reasons get equal edits."""

    def __init__(self, texts: AblatedTexts, contents: DatastoreContents, seed: int) -> None:
        self.texts, self.seed, self._contents = texts, seed, contents
        self._stored: dict[int, list[list[str]]] = {}
        inputs, rows = contents.rows.identity.matches(texts.identity)
        self._copies = np.split(rows, np.searchsorted(inputs, np.arange(1, len(texts.identity))))

    def changes(self, reasons: FirstReasons, pool: Ids) -> Changes:
        """Stored text comes from the rows of `pool`."""
        count, kinds = len(self.texts.identity), len(fields(Changes))
        edits: list[TextInput | None] = []
        for i in range(count):
            own, weights = reasons.passages(i), _donor_weights(reasons, i, pool, self._copies[i])
            if own and weights.any(axis=1).all():
                edits += [one for draw in range(DRAWS) for one in self._edits(i, draw, own, pool, weights)]
            else:
                edits += [None] * (DRAWS * kinds)
        changed = self.texts.changed(np.repeat(np.arange(count), DRAWS * kinds), edits)
        return Changes(*changed.reshape(count, DRAWS, kinds).mean(axis=1).T)

    def _edits(self, i: int, draw: int, own: list[int], pool: Ids, weights: Floats) -> Sequence[TextInput | None]:
        """One edit of each kind, in the order of `Changes`."""
        one, spans = self.texts.cut.inputs[i], self.texts.cut.spans[i]
        generator = np.random.default_rng([self.seed, 6, i, draw])
        # The largest weight over an exponential draw picks a row in proportion to its weight. Unlike `choice`, it
        # mostly picks the same row when a control leaves out a few other rows, so their edits stay comparable.
        without, having = pool[(weights / generator.exponential(size=len(pool))).argmax(axis=1)].tolist()
        place = generator.random()

        def edit(row: int, positions: Sequence[int], rest: str = "") -> TextInput:
            """Any passage of the row may be drawn. Choosing by its inferred label would favour the model's clusters."""
            passages = self._passages_of(row)[spans[positions[0]].field]
            texts = dict.fromkeys(positions, "") | {positions[0]: passages[int(place * len(passages))]}
            return replaced(one, spans, texts | {positions[-1]: f"{texts[positions[-1]]} {rest}".strip()})

        others = [position for position in generator.permutation(len(spans)).tolist() if position not in own]
        matched, as_much, rest = _of_equal_length(one, spans, own, others)
        both = [edit(without, matched), edit(without, as_much, rest)] if matched else [None, None]
        return [edit(without, own), edit(having, own), *both]

    def _passages_of(self, row: int) -> list[list[str]]:
        """A stored row's passages, for each field."""
        if row not in self._stored:
            [one] = self._contents.rows.inputs(np.array([row]))
            spans = split(one, at_commas=self._contents.info.cut_at_commas)
            self._stored[row] = [[as_sentence(s.of(one)) for s in spans if s.field == f] or [""] for f in (0, 1)]
        return self._stored[row]


def _donor_weights(reasons: FirstReasons, i: int, pool: Ids, copies: Ids) -> Floats:
    """(2, pool): for rows without the input's first reason, and for rows with it, which other labels make lighter."""
    labels = reasons.labels_of(pool, i)
    shares = (label_shares(labels) * (labels == reasons.weighing.first[i])).sum(axis=1)
    return np.asarray(np.array([shares == 0, shares]) * ~np.isin(pool, np.concatenate([reasons.nearest(i), copies])))


def _of_equal_length(
    one: TextInput, spans: Sequence[Span], own: Sequence[int], others: Sequence[int]
) -> tuple[Sequence[int], Sequence[int], str]:
    """As many of `own` as `others` can match, the `others` that do, and the words by which the last overshoots."""
    own_ends, other_ends = (np.cumsum([spans[i].end - spans[i].start for i in side]) for side in (own, others))
    if not others or not (count := int(np.searchsorted(own_ends, other_ends[-1], side="right"))):
        return [], [], ""
    last = int(np.searchsorted(other_ends, own_ends[count - 1]))
    text = spans[others[last]].of(one)
    cut = len(text) - int(other_ends[last] - own_ends[count - 1])
    word = _REST_OF_WORD.match(text, cut - 1)
    return own[:count], others[: last + 1], text[word.end() if word else cut :].strip()


def measure_replacement(changes: Changes, shuffled: Changes, bootstrap: Bootstrap, *, judged: bool) -> Replacement:
    """Judge `changes` against those of the same procedure with shuffled labels."""
    edited, with_other = np.isfinite(changes.taken_out), np.isfinite(changes.other_text)
    beyond_other = _mean(changes.matched - changes.other_text, bootstrap)
    beyond_rewording, by_chance = (_mean(one.taken_out - one.reworded, bootstrap) for one in (changes, shuffled))
    effects = {
        "replacing the first reason's passages changes the prediction more often than replacing as much other text": (
            beyond_other
        ),
        "a replacement without the first reason changes the prediction more often than one with it": beyond_rewording,
        "the replacement's reason matters more than it does with shuffled labels": beyond_rewording - by_chance,
    }
    verdict = decide(
        [check(claim, estimate(effect), margin=MARGIN) for claim, effect in effects.items()],
        units=bootstrap.units,
        rule="Each figure is a difference between two shares of changed predictions. The replacements must change the "
        f"prediction of {MIN_CHANGED_ROWS} inputs or more.",
        obstacle=_obstacle(changes, edited, with_other, bootstrap),
    )
    return Replacement(
        verdict=verdict if judged else None,
        rows=int(edited.sum()),
        taken_out=bootstrap.share(changes.taken_out, edited),
        reworded=bootstrap.share(changes.reworded, edited),
        beyond_rewording=estimate(beyond_rewording),
        rows_with_other_text=int(with_other.sum()),
        other_text=bootstrap.share(changes.other_text, with_other),
        beyond_other_text=estimate(beyond_other),
    )


def _mean(values: Floats, bootstrap: Bootstrap) -> Samples:
    return bootstrap.means_where(np.nan_to_num(values), np.isfinite(values))


def _obstacle(
    changes: Changes, edited: NDArray[np.bool_], with_other: NDArray[np.bool_], bootstrap: Bootstrap
) -> str | None:
    if (units := len(np.unique(bootstrap.groups[edited]))) < MIN_UNITS:
        return (
            f"A verdict needs {MIN_UNITS} independent inputs for which the datastore has rows with and without the "
            f"first reason, beside the nearest ones, and there are {units}. Store more rows."
        )
    if (units := len(np.unique(bootstrap.groups[with_other]))) < MIN_UNITS:
        return (
            f"A verdict needs {MIN_UNITS} independent inputs with as much other text as the first reason's passage, "
            f"and there are {units}. This test is for texts of several passages."
        )
    moved = int((np.array([changes.taken_out, changes.reworded, changes.other_text]) > 0).any(axis=0).sum())
    if moved < MIN_CHANGED_ROWS:
        return f"The replacements changed the prediction of only {moved} inputs. Use more inputs."
    return None
