"""Runs the tests of effects for one label set: with its own votes, with shuffled labels and with each control's.

Effects come from deleting passages, so deleting them again would prove nothing. `replacing` judges the first reason
by edits of another kind, which it makes itself, and `edits` by edits that people made.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knn_pipeline.analysis.audit.edits import Edits, EditsByReason, EditTest, measure_edits
from knn_pipeline.analysis.audit.replacing import (
    AblatedTexts,
    Changes,
    FirstReasons,
    Replacement,
    Replacer,
    measure_replacement,
    with_votes,
)
from knn_pipeline.analysis.audit.verdicts import Bootstrap
from knn_pipeline.analysis.audit.voting import Voter
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.scoring.vote import Floats, Ids, vote

# People's edits are fixed, so more shuffles cost no pass of the model.
SHUFFLES = 20


class EffectResults(NamedTuple):
    effects: Replacement | None = None
    edits: EditTest | None = None


@dataclass(frozen=True)
class EditedTexts:
    """People's edits, and the texts that they started from."""

    edits: Edits
    texts: AblatedTexts
    bootstrap: Bootstrap

    @cached_property
    def changed(self) -> Floats:
        return self.texts.changed(self.edits.sources, self.edits.edited)


class EffectTests:
    """`voter` is the datastore's own, over all its labelled rows. Stored text comes from the rows of `pool`."""

    def __init__(
        self,
        label_set: LabelSet,
        voter: Voter,
        pool: Ids,
        replacer: Replacer,
        edited: EditedTexts | None,
        bootstrap: Bootstrap,
    ) -> None:
        self._label_set, self._voter, self._pool = label_set, voter, pool
        self._replacer, self._bootstrap = replacer, bootstrap
        self._edited = edited if edited and label_set.name in edited.edits.reasons else None

    def own(self) -> EffectResults:
        return self._judged(lambda texts: texts.weighings[self._label_set.name])

    def control(self, voter: Voter, rows: Ids, keys_of: Callable[[AblatedTexts], Vectors]) -> EffectResults:
        """The passages, keyed by `keys_of`, get their votes from the whole stored `rows` of `voter`."""

        def weigh(texts: AblatedTexts) -> Weighing:
            passage_voter = replace(voter, leave_out=texts.identity[texts.cut.owners])
            found = passage_voter.find(keys_of(texts))
            return with_votes(
                texts.weighings[self._label_set.name], passage_voter.vote(found, "true"), found.among(rows)
            )

        return self._judged(weigh)

    def shuffled(self) -> EffectResults:
        return self._results(self._shuffled_changes, self._shuffled_hits, judged=False)

    def _judged(self, weigh: Callable[[AblatedTexts], Weighing]) -> EffectResults:
        reasons = FirstReasons(weigh(self._replacer.texts), lambda rows, _: self._label_set.labels.ids[rows])
        hits = self._hits([weigh(self._edited.texts).first]) if self._edited else None
        return self._results(self._replacer.changes(reasons, self._pool), hits, judged=True)

    def _results(self, changes: Changes, hits: EditsByReason | None, *, judged: bool) -> EffectResults:
        replacement = measure_replacement(changes, self._shuffled_changes, self._bootstrap, judged=judged)
        if not (self._edited and hits and self._shuffled_hits):
            return EffectResults(replacement)
        changed, words, bootstrap = self._edited.changed, self._edited.edits.words_changed, self._edited.bootstrap
        return EffectResults(
            replacement, measure_edits(changed, words, hits, self._shuffled_hits, bootstrap, judged=judged)
        )

    def _hits(self, first_reasons: list[Ids]) -> EditsByReason:
        assert self._edited is not None
        edits, name = self._edited.edits, self._label_set.name
        opposed = self._edited.texts.weighings[name].opposed[edits.sources]
        return EditsByReason.of(np.array(first_reasons), edits.sources, edits.reasons[name], opposed)

    @cached_property
    def _shuffled_changes(self) -> Changes:
        return self._replacer.changes(self._shuffled(self._replacer.texts, 0), self._pool)

    @cached_property
    def _shuffled_hits(self) -> EditsByReason | None:
        if self._edited is None:
            return None
        return self._hits([self._shuffled(self._edited.texts, number).weighing.first for number in range(SHUFFLES)])

    def _shuffled(self, texts: AblatedTexts, number: int) -> FirstReasons:
        """The same voters with the same weights. Each input sees a shuffle of the stored rows' labels of its own."""
        labelled, weighing = self._label_set.labels.labelled, texts.weighings[self._label_set.name]
        shifts = np.random.default_rng([self._replacer.seed, 7, number]).integers(
            len(labelled), size=len(texts.identity)
        )
        voter, neighbors = replace(self._voter, shifts=shifts), weighing.votes.neighbors

        def labels_of(rows: Ids, inputs: Ids) -> Ids:
            return voter.labels_of(np.where(rows >= 0, np.searchsorted(labelled, rows), -1), inputs, "shuffled")

        with np.errstate(divide="ignore"):
            distances = -np.log(weighing.votes.weights)
        probabilities = vote(distances, labels_of(neighbors.rows, texts.cut.owners), voter.n_labels, 1.0)
        return FirstReasons(
            with_votes(weighing, probabilities, neighbors), lambda rows, i: labels_of(rows[None], np.array([i]))[0]
        )
