"""The method itself: the nearest labelled examples vote (Goto, Deguchi, Kamigaito and Watanabe, 2024).

p(c | x) ∝ Σ over the k nearest (key, label) with label = c of exp(−‖key − Enc(x)‖² / τ)
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]
Vectors = NDArray[np.float32]


def neighbor_weights(distances: Floats, temperature: float) -> Floats:
    """Each neighbour's share of the vote, from (n, k) squared distances. A missing neighbour lies at infinity."""
    nearest = distances.min(axis=1, keepdims=True)
    # Measuring from the nearest keeps one weight at 1, so that a tiny temperature cannot give 0/0.
    with np.errstate(over="ignore"):
        weights = np.exp((np.where(np.isfinite(nearest), nearest, 0.0) - distances) / temperature)
    return normalised(weights)


def vote(distances: Floats, neighbor_labels: Ids, n_labels: int, temperature: float) -> Floats:
    """The (n, n_labels) distribution over labels. An input with no neighbour at all gets a row of zeros.

    Args:
        distances: (n, k) squared distances.
        neighbor_labels: (n, k, m) label ids, padded with −1. A neighbour with several labels splits its vote.
    """
    weights = neighbor_weights(distances, temperature)
    return normalised(sum_by_label(weights, neighbor_labels, label_shares(neighbor_labels), n_labels))


def sum_by_label(weights: Floats, neighbor_labels: Ids, shares: Floats | NDArray[np.bool_], n_labels: int) -> Floats:
    """The (n, n_labels) sums of the neighbours' (n, k) weights, each split by its (n, k, m) shares in its labels."""
    cells = np.arange(len(weights))[:, None, None] * n_labels + np.maximum(neighbor_labels, 0)
    totals = np.bincount(cells.ravel(), (weights[:, :, None] * shares).ravel(), minlength=len(weights) * n_labels)
    return totals.reshape(-1, n_labels).astype(np.float64)


def renumbered(neighbor_labels: Ids, n_labels: int) -> tuple[Ids, Ids]:
    """Number the labels anew for each input, so that a vote has columns only for those that its neighbours hold.

    The cost of the vote then does not grow with the number of labels, of which there may be thousands.

    Returns:
        The (n, k, m) labels as column numbers, and the (n, columns) label of each column. Both are padded with −1.
    """
    n, k, _ = neighbor_labels.shape
    if n_labels <= k or (neighbor_labels < 0).all():
        return neighbor_labels, np.broadcast_to(np.arange(n_labels), (n, n_labels))
    flat = neighbor_labels.reshape(n, -1)
    order = np.argsort(flat, axis=1)
    ordered, columns = np.take_along_axis(flat, order, axis=1), np.empty_like(flat)
    np.put_along_axis(columns, order, np.cumsum(np.diff(ordered, axis=1, prepend=-1) > 0, axis=1) - 1, axis=1)
    inputs, places = np.nonzero(flat >= 0)
    labels = np.full((n, columns.max() + 1), -1)
    labels[inputs, columns[inputs, places]] = flat[inputs, places]
    return columns.reshape(neighbor_labels.shape), labels


def recalibrate(probabilities: Floats, power: float, weights: Floats | float = 1.0) -> Floats:
    """Weigh each label's share, and sharpen (power > 1) or soften the result. The power keeps the labels' order."""
    if power == 1 and np.all(weights == 1):
        return probabilities
    return normalised((probabilities * weights) ** power)


def labels_of(neighbors: Ids, labels: Ids) -> Ids:
    """From all rows' padded label ids, the (n, k, m) ones of these neighbours. A missing neighbour, −1, has none."""
    return np.where(neighbors[:, :, None] >= 0, labels[neighbors], -1)


def label_shares(labels: Ids) -> Floats:
    """For label ids padded with −1 along the last axis, an equal share for each label of a row."""
    return normalised((labels >= 0).astype(np.float64))


def normalised(weights: Floats) -> Floats:
    """Scale the last axis to sum to 1, leaving rows of zeros as they are."""
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1.0)


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9))


def ranges(starts: Ids, sizes: Ids) -> Ids:
    """`range(start, start + size)` for each pair, joined end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


def earlier_equals(values: Ids | Vectors) -> Ids:
    """For each value, how many times it occurred before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
