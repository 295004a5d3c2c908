"""The vote of whole stored rows on a whole text, with its support and prediction sets."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import CPU, LabelSet
from knn_pipeline.scoring.conformal import (
    FEWEST_CALIBRATION_ROWS,
    Calibration,
    mean_distance,
    nonconformity,
    true_label_scores,
)
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, neighbor_weights


@dataclass(frozen=True, eq=False)
class Votes:
    """One label set's answers to n inputs.

    Attributes:
        probabilities: (n, labels), in the order of `LabelSet.labels.names`. All zero for an input with no neighbour.
        neighbors: The (n, k) rows that voted.
        weights: Their (n, k) shares of the plain vote.
        distance: The (n,) mean squared distance to as many neighbours as the stored k.
        support: (n,), or None without calibration rows.
        as_tuned: Whether k and the temperature were the stored ones.
    """

    probabilities: Floats
    neighbors: Neighbors
    weights: Floats
    distance: Floats
    support: Floats | None
    as_tuned: bool


def vote(
    label_set: LabelSet,
    vectors: Vectors,
    *,
    leave_out: RowIdentity | None = None,
    k: int | None = None,
    temperature: float | None = None,
    device: torch.device = CPU,
) -> Votes:
    """Explain (n, hidden) vectors. Another k or temperature than the stored one gets the plain formula."""
    found = label_set.search(vectors, max(k or 0, label_set.settings.k), leave_out=leave_out, device=device)
    k, temperature = k or label_set.settings.k, temperature or label_set.settings.temperature
    as_tuned = (k, temperature) == (label_set.settings.k, label_set.settings.temperature)
    voters = found.nearest(k)
    plain = label_set.labels.vote(*voters, temperature)
    distance = label_set.index.unscaled(vectors, mean_distance(found.nearest(label_set.settings.k).distances))
    return Votes(
        probabilities=label_set.recalibrated(plain) if as_tuned else plain,
        neighbors=voters,
        weights=neighbor_weights(voters.distances, temperature),
        distance=distance,
        support=None if label_set.calibration is None else label_set.calibration.support(distance),
        as_tuned=as_tuned,
    )


def prediction_sets(label_set: LabelSet, votes: Votes, coverage: float) -> NDArray[np.bool_] | None:
    """An (n, labels) mask, or None where the calibration does not apply."""
    if label_set.calibration is None or not votes.as_tuned:
        return None
    return label_set.calibration.admits(nonconformity(votes.probabilities, label_set.labels.frequencies), coverage)


def leave_one_out(label_set: LabelSet, rows: Ids, *, device: torch.device = CPU) -> Votes:
    """Explain stored rows by the store less their own group and duplicates."""
    return vote(label_set, label_set.index.keys.take(rows), leave_out=label_set.identity[rows], device=device)


def calibrated(label_set: LabelSet, rows: Ids, *, device: torch.device = CPU) -> LabelSet:
    """The label set with `rows` as its calibration rows. A vote in which guesses take part is not calibrated."""
    if label_set.labels.guessed is not None:
        return replace(label_set, calibration=None)
    votes = leave_one_out(label_set, rows, device=device)
    scores = true_label_scores(
        nonconformity(votes.probabilities, label_set.labels.frequencies), label_set.labels.ids[rows]
    )
    usable = np.isfinite(votes.distance)
    if usable.sum() < FEWEST_CALIBRATION_ROWS:
        return replace(label_set, calibration=None)
    return replace(label_set, calibration=Calibration(rows[usable], scores[usable], votes.distance[usable]))
