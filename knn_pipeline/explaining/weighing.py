"""From the passages' votes and effects to each reason's effect and presence, and to the reasons that decided."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from knn_pipeline.datastore.voting.passage_votes import PassageVotes, best_passage
from knn_pipeline.explaining.ablation import SHORT, Ablation
from knn_pipeline.explaining.predictions import Targets
from knn_pipeline.scoring.vote import Floats, Ids, normalised

LEAST_PRESENCE = 0.05
LEAST_VOTE = 0.15
_MOST_REASONS = 2
# A reason decided if its passages have this share of the largest effect of any passage, and a second reason if they
# have the second share of the first reason's effect.
_TO_DECIDE, _TO_DECIDE_TOO = 0.2, 0.3
# A reason counted against the target if it took this share of the target's log-odds, or of the largest effect. One that
# usually goes with another answer needs only the second share.
_TO_OPPOSE, _TO_OPPOSE_AS_USUAL = 0.15, 0.01
_FAR_MORE = 2.0
# Every further reason is one more chance to be wrong, so it has to be at least this likely.
_SURE_TOO = 0.7
_VERY_SURE = 0.85  # for a reason that usually goes with another answer, or is named though it counted little
_NEGLIGIBLE = 0.05  # In a long text, leaving out any passage at all can move the log-odds by this share.
_AGAINST_ALONE = 0.1  # a passage's tone for the target, from 0 to 1
_CLEAR_LEAD = 2.5  # of a passage's reason over the next one
_SINGLED_OUT = 0.4  # of the target's log-odds
_LEANING_WEIGHT = 3.5


@dataclass(frozen=True, eq=False)
class Weighing:
    """One label set's reasons for n inputs. To ask what other votes would have given, `replace` the `votes`.

    Attributes:
        null: The null label's id.
        opposed: (n, labels), whether each reason usually goes with another answer than the model gave.
        targets: The output that is explained for each input.
    """

    ablation: Ablation
    votes: PassageVotes
    null: int | None
    opposed: NDArray[np.bool_]
    targets: Targets

    @property
    def predicted(self) -> NDArray[np.bool_]:
        return self.targets.predicted

    @property
    def beats_chance(self) -> bool | None:
        """Whether held-out votes told the labels apart at all. None if there were too few rows to tell."""
        return self.votes.model.beats_chance

    @cached_property
    def passage_presence(self) -> Floats:
        """(passages, labels). Among many passages some resemble a reason by chance, unless the model singles them out.

        So in a long text the odds are divided by up to its length in short texts, the less the more a passage counts.
        """
        owners = self.ablation.cut.owners
        lengths = np.maximum(np.diff(self.ablation.cut.starts) / SHORT, 1)[owners]
        singled_out = np.abs(self.ablation.effects) / (_SINGLED_OUT * self._scales[owners] + 1e-12)
        divisors = lengths ** (1 - np.minimum(singled_out, 1))
        presence = self.votes.presence
        return np.asarray(presence / (presence + (1 - presence) * divisors[:, None]))

    @cached_property
    def presence(self) -> Floats:
        """(n, labels). That of the null label is the chance that the text holds no reason."""
        return best_passage(self.passage_presence, self.ablation.cut.owners, len(self.predicted), self.null)

    @cached_property
    def effects(self) -> Floats:
        """(n, labels): effect(c) = Σ over passages j of c's share of j · effect(j)."""
        return self._per_input(self._shares * self.ablation.effects[:, None])

    @cached_property
    def listed(self) -> NDArray[np.bool_]:
        """(n, labels): the reasons that the text may hold or, failing that, the likeliest one that got a vote."""
        votes = self._per_input(self.votes.probabilities)
        presence = np.where(votes > 0, self.presence + 1e-9 * votes, -1)
        likeliest = presence == presence.max(axis=1, keepdims=True)
        return np.asarray((votes > 0) & ((presence >= LEAST_PRESENCE) | likeliest))

    @cached_property
    def first(self) -> Ids:
        """Each input's listed reason with the largest effect, or −1. It is a candidate: `because` is the answer."""
        return np.where(self.listed.any(axis=1), np.where(self.listed, self.effects, -np.inf).argmax(axis=1), -1)

    @cached_property
    def passage_reasons(self) -> Ids:
        """Each passage's reason, if it holds one surely enough to say so. Otherwise −1."""
        shares, sure = self._shares, self.passage_presence >= (self.votes.model.threshold or np.inf)
        best = np.where(sure, shares, -1).argmax(axis=1)
        own, rivals = shares[np.arange(len(best)), best], shares.copy()
        rivals[np.arange(len(best)), best] = 0
        is_clear = own >= _CLEAR_LEAD * (1 - self._several) * rivals.max(axis=1, initial=0)
        return np.where(sure.any(axis=1) & is_clear, best, -1)

    @cached_property
    def because(self) -> list[list[int]]:
        """Each input's reasons that decided, strongest first. This is the one definition that every view uses."""
        found = list[list[int]]()
        for i, counted in enumerate(self._stated_effects * (~self.opposed | (self.presence >= _VERY_SURE))):
            largest = self.ablation.effects[self.ablation.cut.places(i)].max(initial=0)
            reasons = np.flatnonzero((counted > self._noise[i]) & (counted >= _TO_DECIDE * largest) & self.predicted[i])
            if not len(reasons):
                found.append([])
                continue
            # A reason that goes with another answer is a slip of the model's, which matters only if it decided.
            best = reasons[(counted * np.where(self.opposed[i], _TO_DECIDE_TOO, 1))[reasons].argmax()]
            reasons = np.flatnonzero((counted >= _TO_DECIDE_TOO * counted[best]) & ~self.opposed[i] & self._sure[i])
            reasons = np.union1d(reasons, [best])
            found.append(reasons[np.argsort(-counted[reasons], kind="stable")][:_MOST_REASONS].tolist())
        return found

    @cached_property
    def despite(self) -> list[list[int]]:
        """Each input's reasons that counted against the prediction, strongest first."""
        found = []
        for i, counted in enumerate(self._stated_effects):
            least = self._scales[i] * np.where(self.opposed[i], _TO_OPPOSE_AS_USUAL, _TO_OPPOSE)
            reasons = np.flatnonzero((counted < 0) & (-counted >= least) & self._sure[i] & self.predicted[i])
            found.append(reasons[np.argsort(counted[reasons], kind="stable")][:_MOST_REASONS].tolist())
        return found

    @cached_property
    def decided_by(self) -> Ids:
        """Each input's first reason of `because`, or −1."""
        return np.array([reasons[0] if reasons else -1 for reasons in self.because], np.int64)

    @cached_property
    def unexplained_passages(self) -> Ids:
        """The place of each input's passage that counted most, if `because` is empty or counted far less. Else −1."""
        found = np.full(len(self.predicted), -1)
        for i, reasons in enumerate(self.because):
            effects = self.ablation.effects[places := self.ablation.cut.places(i)]
            least = max(self._stated_effects[i, reasons].sum() * _FAR_MORE, self._noise[i])
            if self.predicted[i] and effects.max(initial=0) > least:
                place = places.start + effects.argmax()
                found[i] = place if not reasons or self.passage_reasons[place] < 0 else -1
        return found

    @cached_property
    def unexplained(self) -> Floats:
        """(n,): the share of the effect for the target that lies in passages of no known reason."""
        owners, effects = self.ablation.cut.owners, np.maximum(self.ablation.effects, 0)
        totals = np.bincount(owners, effects, len(self.predicted))
        unnamed = np.bincount(owners, effects * (self.passage_reasons < 0), len(self.predicted))
        return np.asarray(unnamed / np.where(totals > 0, totals, 1))

    @cached_property
    def against(self) -> NDArray[np.bool_]:
        """Whether the reason that decided, or else a likely first one, usually goes with another prediction."""
        reasons = np.where(self.decided_by >= 0, self.decided_by, self.first)
        cells = np.arange(len(reasons)), reasons
        return np.asarray((reasons >= 0) & self.opposed[cells] & (self.presence[cells] >= 0.5) & self.predicted)

    def fitting(self, i: int) -> NDArray[np.bool_]:
        """(labels,): whether each reason usually speaks for input i's target, or at least not against it."""
        if self._leanings is None:
            return np.asarray(~self.opposed[i])
        return np.asarray((self._leanings[self.ablation.cut.places(i)][:1] >= 0).all(axis=0))

    def idle(self, i: int) -> list[int]:
        """The reasons for the target that input i surely holds, and that counted too little to be in the answer."""
        places = self.ablation.cut.places(i)
        held = np.setdiff1d(self.passage_reasons[places], [-1, *self.because[i], *self.despite[i]])
        fits = self.fitting(i)[held]
        is_small = self._stated_effects[i, held] < _TO_DECIDE * self._scales[i]
        return list(held[fits & is_small & (self.presence[i, held] >= _VERY_SURE)][:_MOST_REASONS].tolist())

    def holding(self, i: int, reason: int) -> list[int]:
        """Input i's passage that likeliest holds the reason, then others of its field that are mostly about it."""
        places, spans = self.ablation.cut.places(i), self.ablation.cut.spans[i]
        votes, presence = self.votes.probabilities[places], self.passage_presence[places, reason]
        best = int(np.lexsort((-votes[:, reason], -presence))[0])
        rivals = np.delete(votes, [reason] if self.null is None else [reason, self.null], axis=1)
        is_mostly = (votes[:, reason] >= rivals.max(axis=1, initial=LEAST_VOTE)) & (presence >= presence[best] / 2)
        return [
            best,
            *(j for j in np.flatnonzero(is_mostly).tolist() if j != best and spans[j].field == spans[best].field),
        ]

    @cached_property
    def _scales(self) -> Floats:
        """(n,): what an effect is small or large beside. That is the target's log-odds, or the largest effect."""
        scores = self.targets.scores
        scales = np.zeros(len(scores)) if self.targets.are_values else np.abs(logit(scores.clip(1e-7, 1 - 1e-7)))
        np.maximum.at(scales, self.ablation.cut.owners, np.abs(self.ablation.effects))
        return scales

    @cached_property
    def _noise(self) -> Floats:
        """(n,): the effect up to which a passage decided nothing."""
        return np.where(np.diff(self.ablation.cut.starts) > SHORT, _NEGLIGIBLE * self._scales, 0)

    @cached_property
    def _several(self) -> float:
        """The share of stored rows with several labels. Where it is small, a split vote is doubt, not two reasons."""
        labels = self.votes.stored.labels
        return float(np.mean((labels.ids[labels.labelled] >= 0).sum(axis=1) > 1))

    @cached_property
    def _sure(self) -> NDArray[np.bool_]:
        return self.presence >= _SURE_TOO

    @cached_property
    def _stated_effects(self) -> Floats:
        """(n, labels): the summed effects of the passages that have each as their reason.

        In "the food was good but nothing else was", the praise counts for NEGATIVE only since the complaint leans on
        it. So a passage is no cause if both its reason and the model's score for it alone go against the target.
        """
        stated, effects = self.passage_reasons[:, None] == np.arange(self.opposed.shape[1]), self.ablation.effects
        if self._leanings is not None:
            tones = self.votes.stored.encoded.parts(self.votes.keys)[1]
            alone = tones[np.arange(len(tones)), self.targets.outputs[self.ablation.cut.owners]]
            stated &= ~((self._leanings < 0) & ((alone < _AGAINST_ALONE) & (effects > 0))[:, None])
        return self._per_input(stated * effects[:, None])

    @cached_property
    def _leanings(self) -> Floats | None:
        """(passages, labels): how much more than usual each reason speaks for the target of the passage's input."""
        leanings = self.votes.stored.leanings
        return None if leanings is None else leanings[self.targets.outputs[self.ablation.cut.owners]]

    @cached_property
    def _shares(self) -> Floats:
        """(passages, labels): the votes, with those for reasons moved towards reasons that usually push the same way.

        In "we came for lunch and the waiter was rude" the rude waiter, and not the lunch, made the passage count.
        """
        votes = self.votes.probabilities.copy()
        if self.null is not None:
            votes[:, self.null] = 0
        if self._leanings is None:
            return votes
        pushes = np.sign(self.ablation.effects)[:, None] * self._leanings
        return np.asarray(
            normalised(votes * np.exp(_LEANING_WEIGHT * self._several * pushes)) * votes.sum(axis=1, keepdims=True)
        )

    def _per_input(self, values: Floats) -> Floats:
        totals = np.zeros(self.opposed.shape)
        np.add.at(totals, self.ablation.cut.owners, values)
        if self.null is not None:
            totals[:, self.null] = 0
        return totals
