"""Scoring one setting after another on the same neighbours."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Outcomes
from knn_pipeline.scoring.vote import Floats, Ids, labels_of, recalibrate, renumbered, vote
from knn_pipeline.search.exact import Neighbors
from knn_pipeline.storage.manifest import Settings

POWERS = 2.0 ** np.arange(-1.25, 3.1, 0.25)


class ScoredSettings(NamedTuple):
    """Settings that were tried. They sort best first: by the criterion, then the Brier score, then the smaller k."""

    loss: tuple[float, float, int]
    settings: Settings


@dataclass(frozen=True, eq=False)
class HeldOutVote:
    """Held-out rows with their neighbours, to vote with one setting after another. Labels are `renumbered` columns.

    Attributes:
        distances: (n, k).
        neighbor_labels: (n, k, m).
        true_labels: The rows' own (n, m) labels. One that no neighbour has lies past the last column.
        is_null: (n, columns), whether a column is that of the null label.
    """

    distances: Floats
    neighbor_labels: Ids
    true_labels: Ids
    is_null: NDArray[np.bool_]

    @classmethod
    def of(cls, found: Neighbors, labels: Labels, rows: Ids, null_label: str | None = None) -> "HeldOutVote":
        columns, held = renumbered(labels_of(found.rows, labels.ids), len(labels.names))
        matches = labels.ids[rows, :, None] == held[:, None, :]
        true_labels = np.where(matches.any(axis=2), matches.argmax(axis=2), held.shape[1])
        is_null = np.isin(held, [label for label, name in enumerate(labels.names) if name == null_label])
        return cls(found.distances, columns, np.where(labels.ids[rows] >= 0, true_labels, -1), is_null)

    def vote(self, k: int, temperature: float, null_weight: float = 1.0) -> Floats:
        plain = vote(self.distances[:, :k], self.neighbor_labels[:, :k], self.is_null.shape[1], temperature)
        return plain if null_weight == 1 else recalibrate(plain, 1.0, np.where(self.is_null, null_weight, 1.0))


def distance_scale(distances: Floats) -> float:
    """The typical gap between the nearest and the 32nd neighbour. The vote depends on such gaps alone."""
    near = np.where(np.isfinite(distances[:, :32]), distances[:, :32], distances[:, :1])
    near = near[np.isfinite(near[:, 0])]
    for values in (near.max(axis=1) - near[:, 0], near[:, 0]):
        if (values > 0).any():
            return float(np.median(values[values > 0]))
    return 1.0


def best_power(probabilities: Floats, labels: Ids, powers: Floats) -> float:
    """The exponent that brings the top label's probability nearest, in squared error, to whether it is right."""
    voted = probabilities.any(axis=1)
    probabilities, labels = probabilities[voted], labels[voted]
    if not len(labels):
        return 1.0
    correct = Outcomes.of(probabilities, labels).correct
    rows, columns = np.nonzero(probabilities)
    logs = np.log(probabilities[rows, columns] / probabilities.max(axis=1)[rows]).astype(np.float32)
    starts = np.searchsorted(rows, np.arange(len(labels)))
    totals = np.add.reduceat(np.exp(powers.astype(np.float32)[:, None] * logs), starts, axis=1)
    errors = np.square(1 / totals - correct).mean(axis=1, dtype=np.float64)
    # Where every vote is right or unanimous, the rows say nothing for a power other than 1.
    return round(float(powers[(errors + 1e-5 * np.abs(np.log(powers))).argmin()]), 2)


def fit_power(probabilities: Floats, labels: Ids) -> float:
    """`best_power`, to about one part in a hundred."""
    rough = best_power(probabilities, labels, POWERS)
    return best_power(probabilities, labels, rough * 2.0 ** np.linspace(-0.2, 0.2, 17))
