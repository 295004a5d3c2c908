"""What an explanation knows of its own limits: split conformal label sets, and support."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.vote import Floats, Ids

LOW_SUPPORT = 0.05
FEWEST_CALIBRATION_ROWS = 5


def nonconformity(probabilities: Floats, frequencies: Floats) -> Floats:
    """An (n, labels) score, lower for labels that enter a set sooner.

    The top label comes first, then the other labels with a vote (−p), then those without, commonest first.
    """
    by_frequency = np.argsort(np.argsort(-frequencies, kind="stable")) + 1.0
    scores = np.where(probabilities > 0, -probabilities, by_frequency)
    scores[np.arange(len(scores)), probabilities.argmax(axis=1)] = -1.0
    return scores


def true_label_scores(scores: Floats, labels: Ids) -> Floats:
    """Each row's lowest score over its own labels: a set covers a row when it holds any one of them."""
    of_labels = np.take_along_axis(scores, np.maximum(labels, 0), axis=1)
    return np.asarray(np.where(labels >= 0, of_labels, np.inf).min(axis=1))


def mean_distance(distances: Floats) -> Floats:
    """The mean over the neighbours that exist, or infinity where there is none."""
    found = np.isfinite(distances)
    counts = found.sum(axis=1)
    return np.where(counts > 0, np.where(found, distances, 0.0).sum(axis=1) / np.maximum(counts, 1), np.inf)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Stored rows that took no part in fitting, each scored against the store less its own group and duplicates."""

    rows: Ids
    scores: Floats
    distances: Floats

    def support(self, distances: Floats) -> Floats:
        """The share of calibration rows that lie at least as far from their neighbours, counting the input itself."""
        farther = len(self.rows) - np.searchsorted(np.sort(self.distances), distances, side="left")
        return np.asarray((1 + farther) / (len(self.rows) + 1))

    def admits(self, scores: Floats, coverage: float) -> NDArray[np.bool_]:
        """Which labels belong in the set. With too few calibration rows to promise `coverage`, all do."""
        rank = math.ceil(round((len(self.rows) + 1) * coverage, 9))
        threshold = np.sort(self.scores)[max(rank, 1) - 1] if rank <= len(self.rows) else np.inf
        return np.asarray(scores <= threshold)
