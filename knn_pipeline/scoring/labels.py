"""The labels of many rows, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.vote import Floats, Ids, label_shares, labels_of, normalised, vote

RARE_BELOW = 5


@dataclass(frozen=True, eq=False)
class Labels:
    """`ids` is (rows, most labels on one row): positions in `names`, padded on the right with −1.

    Attributes:
        guessed: The model-labelled rows, which nobody has confirmed, so long as there are any. They measure nothing.
        defining: Only in a label set that started from names: those of them that are a name or a description.
        spans: (n, 4), where people marked the labels in the texts: a row, a start, an end and a label.
    """

    names: tuple[str, ...]
    ids: Ids
    guessed: NDArray[np.bool_] | None = None
    defining: NDArray[np.bool_] | None = None
    spans: Ids | None = None

    @cached_property
    def confirmed(self) -> "Labels":
        """Without the guesses, which must never be taken for the truth."""
        return self if self.guessed is None else Labels(self.names, np.where(self.guessed[:, None], -1, self.ids))

    @cached_property
    def unlabelled(self) -> NDArray[np.bool_]:
        """In a label set that started from names, the user's texts, whose labels are only guessed from those."""
        if self.guessed is None or self.defining is None:
            return np.zeros(len(self.ids), bool)
        return np.asarray(self.guessed & ~self.defining)

    @cached_property
    def labelled(self) -> Ids:
        """The rows that have a label."""
        return np.flatnonzero(self.ids[:, 0] >= 0)

    @cached_property
    def counts(self) -> Ids:
        """How many rows carry each label."""
        return np.bincount(self.ids[self.ids >= 0], minlength=len(self.names))

    @property
    def counts_by_name(self) -> dict[str, int]:
        return dict(zip(self.names, self.counts.tolist(), strict=True))

    @cached_property
    def frequencies(self) -> Floats:
        """The answer that ignores the input: each label's share of all votes."""
        present = self.ids >= 0
        totals = np.bincount(self.ids[present], label_shares(self.ids)[present], minlength=len(self.names))
        return normalised(totals.astype(np.float64))

    @cached_property
    def rare(self) -> NDArray[np.bool_]:
        return self.counts < RARE_BELOW

    def names_of(self, row: int) -> list[str]:
        return [self.names[label] for label in self.ids[row].tolist() if label >= 0]

    def vote(self, neighbors: Ids, distances: Floats, temperature: float) -> Floats:
        """The plain vote of the (n, k) rows in `neighbors`, where −1 stands for none."""
        return vote(distances, labels_of(neighbors, self.ids), len(self.names), temperature)

    def weights(self, null_label: str | None, null_weight: float) -> Floats:
        """What a vote for each label counts."""
        return np.array([null_weight if name == null_label else 1.0 for name in self.names])

    def encode(self, rows: Sequence[Sequence[str]]) -> Ids:
        """Other rows' labels as padded ids. A label that is not in `names` gets the id `len(names)`."""
        position = {name: label for label, name in enumerate(self.names)}
        ids = np.full((len(rows), max([1, *map(len, rows)])), -1)
        for row, labels in zip(ids, rows, strict=True):
            row[: len(labels)] = [position.get(label, len(self.names)) for label in labels]
        return ids


def probability_of(probabilities: Floats, labels: Ids) -> Floats:
    """The (n, m) probabilities of each row's own labels: 0 for padding and for labels that the vote does not know."""
    known = (labels >= 0) & (labels < probabilities.shape[1])
    return np.where(known, np.take_along_axis(probabilities, np.where(known, labels, 0), axis=1), 0.0)


def held_by(labels: Ids, n_labels: int) -> NDArray[np.bool_]:
    """From (n, m) padded label ids, an (n, n_labels) mask. Ids of unknown labels are passed over."""
    held = np.zeros((len(labels), n_labels + 1), bool)
    held[np.arange(len(labels))[:, None], labels] = True
    return held[:, :-1]
