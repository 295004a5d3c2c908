"""The two tests of effects.

Effects come from deleting passages, so deleting them again would prove nothing. The first test replaces the first
reason's passages by stored text. Whatever the labels mean, the first reason tends to sit on the passage that counts
most, so almost any edit there moves the model. Its name is therefore tested by a second edit of the same passages,
with text from a stored row that has the reason. The other test uses edits that people made.
"""

import logging
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.association import MIN_INDEPENDENT, Verdict, check, decide, too_few_changed
from knn_pipeline.analysis.audit.perturbing import AuditSettings, Outputs, changed, sample_rows
from knn_pipeline.analysis.audit.voting import Voter
from knn_pipeline.analysis.results import Bootstrap, Estimate
from knn_pipeline.cutting import as_sentence, replaced, split
from knn_pipeline.datastore.building.sources import read_batches
from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer, ModelPass
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, label_shares, normalised, sum_by_label
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data
from knn_pipeline.types import Span, TextInput

logger = logging.getLogger(__name__)

EDITED_TEXT, EDITED_TEXT_PAIR = "edited_text", "edited_text_pair"
MARGIN = 0.05
DRAWS = 2
# So many of a passage's nearest rows never replace it: they are like it, and it has its reason from them.
NEAREST_LEFT_OUT = 5
# People's edits are fixed, so more shuffles of the labels cost no pass of the model.
SHUFFLES = 20
_REST_OF_WORD = re.compile(r"\S{0,20}(?=\s|$)")


@dataclass(frozen=True, kw_only=True)
class Edits:
    """A table of edits.

    Attributes:
        inputs: The distinct texts before editing, and `identity` their identities.
        sources: For each edit, its position in `inputs`.
        reasons: By label set, the (edits, m) ids of the labels that each edit took out, padded with −1.
    """

    inputs: list[TextInput]
    identity: RowIdentity
    sources: Ids
    edited: list[TextInput]
    reasons: dict[str, Ids]

    @cached_property
    def words_changed(self) -> Floats:
        """For each edit, how many of the original's words it did not keep."""
        counts = []
        for source, edited in zip(self.sources, self.edited, strict=True):
            before, after = (" ".join(filter(None, one)).split() for one in (self.inputs[source], edited))
            kept = SequenceMatcher(None, before, after).get_matching_blocks()
            counts.append(len(before) - sum(part.size for part in kept))
        return np.array(counts, float)

    def sides(self, label_set: str, first_reasons: Sequence[Ids], opposed: NDArray[np.bool_]) -> Floats:
        """(2, edits): the share of the labellings in which an edit took out the first reason, and another reason.

        Args:
            first_reasons: For each labelling, each input's first reason, or −1.
            opposed: (inputs, labels), the reasons that go with another answer. Taking one out seldom changes the
                prediction, so if such edits counted, any first reason on the prediction's side would pass.
        """
        named, reasons = np.array(first_reasons)[:, self.sources], self.reasons[label_set]
        counts = (named >= 0) & ((reasons >= 0) & ~opposed[self.sources[:, None], reasons]).any(axis=1)
        hit = (named[:, :, None] == reasons).any(axis=2)
        return np.asarray(np.mean([counts & hit, counts & ~hit], axis=1))


@dataclass(frozen=True, kw_only=True)
class EditTest:
    """The outcome of the test with people's edits.

    Attributes:
        verdict: None for the control with shuffled labels, against which the others are judged.
        edits: The edits that count: their text has a first reason, and their own reason does not go against the
            prediction.
        first_reason_edits: Those that took out the first reason. With shuffled labels, the mean over the shuffles.
        first_reason: The share of those that changed the prediction.
        other_reasons: That share among the other edits.
        first_reason_words: How many words such an edit changed, on average.
        other_reasons_words: Likewise.
    """

    verdict: Verdict | None
    edits: int
    first_reason_edits: int
    first_reason: Estimate
    other_reasons: Estimate
    difference: Estimate
    first_reason_words: float
    other_reasons_words: float


def read_edits(
    data: Data, columns: Columns, required: Sequence[str], label_sets: Sequence[LabelSet], settings: AuditSettings
) -> Edits:
    """The edits of at most `settings.max_rows` texts. Label sets without a column in the table get no such test."""
    names = [label_set.name for label_set in label_sets]
    wanted = {"required": [*required, EDITED_TEXT], "optional": [EDITED_TEXT_PAIR, *names]}
    (batch,) = read_batches(data, columns, batch_rows=sys.maxsize, **wanted)
    table, before, identity = batch.table, batch.inputs, batch.identity
    texts = table.texts(EDITED_TEXT)
    pairs = table.texts(EDITED_TEXT_PAIR) if table.has(EDITED_TEXT_PAIR) else [None] * len(table)
    rows = zip(batch.positions, before, strict=True)
    after = [TextInput(texts[row] or one.text, pairs[row] or one.text_pair) for row, one in rows]
    typed = {name: batch.labels(name, columns.label_separator) for name in names}
    if not (named := [label_set for label_set in label_sets if any(typed[label_set.name])]):
        raise DataError(
            f"Expected edits= (--edits) to name the reason that each edit took out, in a column named after one of the "
            f"label sets {names}, but it names none."
        )
    differing = np.flatnonzero([one != edited for one, edited in zip(before, after, strict=True)])
    if not len(differing):
        raise DataError(
            f"Expected {EDITED_TEXT!r} in edits= (--edits) to differ from the text, but in every row it is blank or "
            "the same. Fill it in."
        )
    if idle := len(before) - len(differing):
        logger.warning("Edits left out because their %r is blank or the same as the text: %d.", EDITED_TEXT, idle)
    _, firsts, sources = np.unique(identity.texts[differing], return_index=True, return_inverse=True)
    chosen = sample_rows(len(firsts), settings.max_rows, settings.seed)
    is_kept = np.isin(sources, chosen)
    starts, kept = differing[firsts[chosen]], differing[is_kept]
    return Edits(
        inputs=[before[row] for row in starts],
        identity=identity[starts],
        sources=np.searchsorted(chosen, sources[is_kept]),
        edited=[after[row] for row in kept],
        reasons={label_set.name: _label_ids(label_set, typed[label_set.name])[kept] for label_set in named},
    )


def _label_ids(label_set: LabelSet, typed: Sequence[Sequence[str]]) -> Ids:
    rows = LabelMerger(label_set.name, label_set.labels.names)(typed)
    if unknown := sorted({label for row in rows for label in row}.difference(label_set.labels.names)):
        raise DataError(
            f"Expected the reasons in edits= (--edits) to be labels of {label_set.name!r}, such as "
            f"{list(label_set.labels.names[:5])}, but got {unknown[:5]}. Rename them, or leave those cells blank."
        )
    return label_set.labels.encode(rows)


def measure_edits(changed: Floats, words: Floats, sides: Floats, shuffled: Floats, bootstrap: Bootstrap) -> EditTest:
    """`changed` says for each edit whether the prediction changed, and `words` how large the edit was."""
    difference, by_chance = (np.subtract(*bootstrap.means(changed, one)) for one in (sides, shuffled))
    claim = "edits that took out the first reason change the prediction more often than other edits"
    beyond = "edits of the first reason stand out more than they do with shuffled labels"
    checks = [check(claim, difference, MARGIN), check(beyond, difference - by_chance, MARGIN)]
    obstacle = too_few_changed(int(changed[sides.any(axis=0)].sum()), "The edits")
    if min(texts := [bootstrap.independent(side) for side in sides]) < MIN_INDEPENDENT:
        obstacle = (
            f"A verdict needs {MIN_INDEPENDENT} independent texts with an edit of the first reason, and as many with "
            f"another edit, but there are {texts[0]} and {texts[1]}."
        )
    return EditTest(
        verdict=decide(checks, bootstrap, obstacle),
        edits=round(sides.sum()),
        first_reason_edits=round(sides[0].sum()),
        first_reason=bootstrap.mean(changed, sides[0]),
        other_reasons=bootstrap.mean(changed, sides[1]),
        difference=checks[0].effect,
        first_reason_words=bootstrap.mean(words, sides[0]).value,
        other_reasons_words=bootstrap.mean(words, sides[1]).value,
    )


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """The outcome of replacing the first reason. Each figure is a share of the edits that changed the prediction.

    Attributes:
        verdict: None for the control with shuffled labels, against which the others are judged.
        rows: The inputs that have a first reason, and for which stored rows with and without it were found.
        taken_out: When a passage of a stored row without the first reason replaces that reason's passages.
        reworded: When the stored row has the reason.
        beyond_rewording: The difference of those two.
    """

    verdict: Verdict | None
    rows: int
    taken_out: Estimate
    reworded: Estimate
    beyond_rewording: Estimate


def measure_replacement(changes: Floats, shuffled: Floats, bootstrap: Bootstrap) -> Replacement:
    """Judge what `ExplainedTexts.replaced` gave against what it gave with shuffled labels."""
    taken_out, reworded, matched, other_text = changes
    beyond_other, beyond_rewording = matched - other_text, taken_out - reworded
    effects = {
        "replacing the first reason's passages changes the prediction more often than replacing as much other text": (
            bootstrap.means(beyond_other)
        ),
        "a replacement without the first reason changes the prediction more often than one with it": (
            gain := bootstrap.means(beyond_rewording)
        ),
        "the replacement's reason matters more than it does with shuffled labels": (
            gain - bootstrap.means(shuffled[0] - shuffled[1])
        ),
    }
    checks = [check(claim, effect, MARGIN) for claim, effect in effects.items()]
    edited, with_other = np.isfinite(taken_out), np.isfinite(other_text)
    if (inputs := bootstrap.independent(edited)) < MIN_INDEPENDENT:
        obstacle: str | None = (
            f"A verdict needs {MIN_INDEPENDENT} independent inputs for which the datastore has rows with and without "
            f"the first reason, beside the nearest ones, and there are {inputs}. Store more rows."
        )
    elif (inputs := bootstrap.independent(with_other)) < MIN_INDEPENDENT:
        obstacle = (
            f"A verdict needs {MIN_INDEPENDENT} independent inputs with as much other text as the first reason's "
            f"passage, and there are {inputs}. This test is for texts of several passages."
        )
    else:
        obstacle = too_few_changed((changes[[0, 1, 3]] > 0).any(axis=0).sum(), "The replacements")
    return Replacement(
        verdict=decide(checks, bootstrap, obstacle),
        rows=int(edited.sum()),
        taken_out=bootstrap.share(taken_out),
        reworded=bootstrap.share(reworded),
        beyond_rewording=checks[1].effect,
    )


class ExplainedTexts:
    """Inputs with their passages' effects, as in any explanation, and what the model makes of edits of them."""

    def __init__(
        self, explainer: Explainer, ran: ModelPass, identity: RowIdentity, batch_size: int | None, seed: int
    ) -> None:
        assert ran.encoded.logits is not None and ran.ablation is not None
        self.cut, self.identity, self.seed = ran.ablation.cut, identity, seed
        self._explainer, self._clean, self._batch_size = explainer, ran.encoded.logits, batch_size
        self._known: dict[TextInput, Outputs] = {}
        self._stored_passages = cache(self._cut_stored_row)
        # A sigmoid head that says no rests on what lowers its score most, and a regression on what moves it most.
        kind, effects = explainer.encoder.head.kind, ran.ablation.effects
        says_no = (kind == "sigmoid") & (self._clean.max(axis=1)[self.cut.owners] <= 0)
        signed = np.abs(effects) if kind == "regression" else np.where(says_no, -effects, effects)
        self.weighings = {
            one.name: replace(weighing, ablation=replace(weighing.ablation, effects=signed))
            for one in ran.label_sets
            if (weighing := explainer.weighing(one, ran, leave_out=identity))
        }

    def changed(self, sources: Ids, edits: Sequence[TextInput | None]) -> Floats:
        """For each edit of the input at its position in `sources`: 1 if the prediction changed, and NaN for None."""
        encoder, clean = self._explainer.encoder, self._clean[sources]
        if new := [one for one in dict.fromkeys(edits) if one is not None and one not in self._known]:
            logits = encoder.predict(new, batch_size=self._batch_size).logits
            assert logits is not None
            self._known.update(zip(new, logits, strict=True))
        after = np.array([row if one is None else self._known[one] for one, row in zip(edits, clean, strict=True)])
        return np.where([one is None for one in edits], np.nan, changed(encoder.head, clean, after))

    def replaced(self, weighing: Weighing, voter: Voter, pool: Ids) -> Floats:
        """Replace passages by text from the stored rows in `pool`, whose labels `voter` gives.

        Returns:
            (4, inputs): the share of the draws that changed the prediction, or NaN where there is no such edit. The
            four edits replace the first reason by text without it; the same by text with it; as much of the first
            reason as the other text can match in length; and that other text.
        """
        count, edits = len(self.identity), list[TextInput | None]()
        inputs, copies = self._explainer.contents.rows.identity.matches(self.identity)
        for i, reason in enumerate(weighing.first.tolist()):
            shares = voter.shares(pool[None], weighing.first, np.array([i]))[0]
            nearest = weighing.votes.neighbors.rows[self.cut.places(i), :NEAREST_LEFT_OUT].ravel()
            weights = np.array([shares == 0, shares]) * ~np.isin(pool, np.concatenate([nearest, copies[inputs == i]]))
            can_edit = reason >= 0 and weights.any(axis=1).all()
            for draw in range(DRAWS):
                edits += self._edits(i, draw, weighing.holding(i, reason), pool, weights) if can_edit else [None] * 4
        changes = self.changed(np.repeat(np.arange(count), DRAWS * 4), edits)
        return np.asarray(changes.reshape(count, DRAWS, 4).mean(axis=1).T)

    def _edits(self, i: int, draw: int, own: list[int], pool: Ids, weights: Floats) -> Sequence[TextInput | None]:
        """All controls share these random numbers, so that equal first reasons get equal edits."""
        one, spans, random = self.cut.inputs[i], self.cut.spans[i], np.random.default_rng([self.seed, 6, i, draw])
        # The largest weight over an exponential draw picks a row in proportion to its weight. Unlike `choice`, it
        # mostly picks the same row when a control leaves out a few other rows, so their edits stay comparable.
        without, having = pool[(weights / random.exponential(size=len(pool))).argmax(axis=1)].tolist()
        place = random.random()

        def edit(row: int, positions: Sequence[int], rest: str = "") -> TextInput:
            """Any passage of the row may be drawn. Choosing by its inferred label would favour the model's clusters."""
            passages = self._stored_passages(row)[spans[positions[0]].field]
            texts = dict.fromkeys(positions, "") | {positions[0]: passages[int(place * len(passages))]}
            return replaced(one, spans, texts | {positions[-1]: f"{texts[positions[-1]]} {rest}".strip()})

        others = [position for position in random.permutation(len(spans)).tolist() if position not in own]
        matched, as_much, rest = _of_equal_length(one, spans, own, others)
        both = [edit(without, matched), edit(without, as_much, rest)] if matched else [None, None]
        return [edit(without, own), edit(having, own), *both]

    def _cut_stored_row(self, row: int) -> list[list[str]]:
        """A stored row's passages, for each field."""
        [one] = self._explainer.contents.rows.inputs(np.array([row]))
        spans = split(one, at_commas=self._explainer.contents.info.cut_at_commas)
        return [[as_sentence(span.of(one)) for span in spans if span.field == field] or [""] for field in (0, 1)]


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


class EffectTests:
    """Both tests for one label set. `chance` is their outcome with shuffled labels.

    Args:
        edited: People's edits with the texts that they started from, if they name this label set.
        voter: The datastore's own.
        pool: The stored rows from which replacements are drawn.
    """

    def __init__(
        self, name: str, texts: ExplainedTexts, edited: tuple[Edits, ExplainedTexts] | None, voter: Voter, pool: Ids
    ) -> None:
        self._name, self._texts, self._edited, self._voter, self._pool = name, texts, edited, voter, pool
        self._shuffled_changes = texts.replaced(*self._shuffled(texts, 0), pool)
        self._shuffled_firsts = [self._shuffled(edited[1], i)[0].first for i in range(SHUFFLES)] if edited else []
        self.chance = self._measure(self._shuffled_changes, self._shuffled_firsts)

    def run(
        self, voter: Voter, embed: Callable[[Sequence[TextInput]], Vectors] | None = None
    ) -> tuple[Replacement, EditTest | None]:
        """With the datastore's own votes or, given a control's `embed`, with those of `voter` on each passage."""

        def weighed(texts: ExplainedTexts) -> Weighing:
            if embed is None:
                return texts.weighings[self._name]
            found = replace(voter, leave_out=texts.identity[texts.cut.owners]).find(embed(texts.cut.alone))
            return _with_votes(texts.weighings[self._name], voter.vote(found), found)

        changes = self._texts.replaced(weighed(self._texts), voter, self._pool)
        return self._measure(changes, [weighed(self._edited[1]).first] if self._edited else [])

    def _measure(self, changes: Floats, first_reasons: list[Ids]) -> tuple[Replacement, EditTest | None]:
        bootstrap = Bootstrap(self._texts.identity.units, self._texts.seed)
        replacement = measure_replacement(changes, self._shuffled_changes, bootstrap)
        if self._edited is None:
            return replacement, None
        edits, texts = self._edited
        opposed = texts.weighings[self._name].opposed
        sides, shuffled = (edits.sides(self._name, one, opposed) for one in (first_reasons, self._shuffled_firsts))
        changes = texts.changed(edits.sources, edits.edited)
        bootstrap = Bootstrap(edits.identity.units[edits.sources], texts.seed)
        return replacement, measure_edits(changes, edits.words_changed, sides, shuffled, bootstrap)

    def _shuffled(self, texts: ExplainedTexts, number: int) -> tuple[Weighing, Voter]:
        """The passages keep their neighbours and the neighbours' weights, and only the labels are shuffled."""
        random = np.random.default_rng([texts.seed, 7, number])
        shifts = random.integers(len(self._voter.rows), size=len(texts.identity))
        voter, weighing = replace(self._voter.shuffled(texts.seed), shifts=shifts), texts.weighings[self._name]
        labels = voter.labels_of(weighing.votes.neighbors.rows, texts.cut.owners)
        votes = sum_by_label(weighing.votes.weights, labels, label_shares(labels), len(voter.labels.names))
        return _with_votes(weighing, normalised(votes), weighing.votes.neighbors), voter


def _with_votes(weighing: Weighing, probabilities: Floats, neighbors: Neighbors) -> Weighing:
    """The same passages with the same effects, under other votes."""
    votes = replace(weighing.votes, probabilities=probabilities, presence=probabilities, neighbors=neighbors)
    return replace(weighing, votes=votes)
