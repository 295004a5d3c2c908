"""From the passages' votes and effects to each reason's effect, presence and rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.datastore.voting.passage_votes import PassageVotes
from knn_pipeline.explaining.ablation import Ablation
from knn_pipeline.scoring.vote import Floats, Ids

LEAST_PRESENCE = 0.05
LEAST_VOTE = 0.15


@dataclass(frozen=True, eq=False)
class Weighing:
    """One label set's reasons for n inputs. To ask what other votes would have given, `replace` the `votes`.

    Attributes:
        presence: (n, labels). That of the null label is the chance that the text holds no reason.
        null: The null label's id.
        opposed: (n, labels), whether each reason goes with another answer than the model gave.
        beats_chance: Whether held-out votes told the labels apart at all.
    """

    ablation: Ablation
    votes: PassageVotes
    presence: Floats
    null: int | None
    opposed: NDArray[np.bool_]
    beats_chance: bool

    @cached_property
    def effects(self) -> Floats:
        """(n, labels): effect(c) = Σ over passages j of p(c | passage j) · effect(j). Zero where passages have none."""
        effects = self.ablation.effects
        return self._per_input(np.zeros(len(self.ablation.cut.owners)) if effects is None else effects)

    @cached_property
    def listed(self) -> NDArray[np.bool_]:
        """(n, labels): the reasons that the text may hold or, failing that, the likeliest one that got a vote."""
        voted = self._per_input(np.ones(len(self.ablation.cut.owners))) > 0
        presence = np.where(voted, self.presence, -1)
        return np.asarray(voted & ((presence >= LEAST_PRESENCE) | (presence == presence.max(axis=1, keepdims=True))))

    @cached_property
    def first(self) -> Ids:
        """Each input's listed reason with the largest effect, or −1."""
        return np.where(self.listed.any(axis=1), np.where(self.listed, self.effects, -np.inf).argmax(axis=1), -1)

    @cached_property
    def against(self) -> NDArray[np.bool_]:
        """Whether each input holds its first reason, and that goes with another prediction."""
        cells = np.arange(len(self.first)), self.first
        return np.asarray((self.first >= 0) & self.opposed[cells] & (self.presence[cells] >= LEAST_PRESENCE))

    def holding(self, i: int, reason: int) -> list[int]:
        """Input i's passage with most votes for the reason, then others of its field that are mostly about it."""
        cut = self.ablation.cut
        votes, spans = self.votes.probabilities[cut.starts[i] : cut.starts[i + 1]], cut.spans[i]
        best = int(votes[:, reason].argmax())
        rivals = np.delete(votes, [reason] if self.null is None else [reason, self.null], axis=1)
        mostly = np.flatnonzero(votes[:, reason] >= rivals.max(axis=1, initial=LEAST_VOTE)).tolist()
        return [best, *(j for j in mostly if j != best and spans[j].field == spans[best].field)]

    def _per_input(self, weights: Floats) -> Floats:
        totals = np.zeros(self.presence.shape)
        np.add.at(totals, self.ablation.cut.owners, self.votes.probabilities * weights[:, None])
        if self.null is not None:
            totals[:, self.null] = 0
        return totals
