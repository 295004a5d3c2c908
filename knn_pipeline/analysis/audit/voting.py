"""The vote over any set of keys, with true or shuffled labels, and its gradient."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, label_shares, labels_of, neighbor_weights, vote

_MOST_HITS = 2**22


@dataclass(frozen=True, kw_only=True)
class Voter:
    """Explains one fixed list of inputs, however their vectors are perturbed.

    Attributes:
        rows: The stored rows that vote, in rising order. `search` is over their keys, after any `projection`.
        leave_out: The inputs' identities.
        shuffle: If set, input i sees on the r-th of `rows` the labels of row `shuffle[(r + shifts[i]) % len(rows)]`.
    """

    labels: Labels
    rows: Ids
    search: ExactSearch
    projection: LinearMap | None
    leave_out: RowIdentity
    k: int
    temperature: float
    shuffle: Ids | None = None
    shifts: Ids | None = None

    def shuffled(self, seed: int) -> Self:
        """The same voter with shuffled labels, which differ for each input.

        One shuffle for all inputs could be lucky for all at once, and a bootstrap over the inputs would not show that.
        """
        random, count = np.random.default_rng([seed, 3]), len(self.rows)
        shuffle = self.rows[random.permutation(count)]
        return replace(self, shuffle=shuffle, shifts=random.integers(count, size=len(self.leave_out)))

    def find(self, vectors: Vectors, k: int | None = None, inputs: Ids | slice = slice(None)) -> Neighbors:
        queries = vectors[inputs] if self.projection is None else self.projection(vectors[inputs])
        return self.search.search(queries, k or self.k, self.leave_out[inputs], settle=False).among(self.rows)

    def labels_of(self, rows: Ids, inputs: Ids | slice = slice(None)) -> Ids:
        """The (n, k, m) labels of (n, k) stored rows, as these n inputs see them."""
        if self.shuffle is not None and self.shifts is not None:
            places = (np.searchsorted(self.rows, rows) + self.shifts[inputs][:, None]) % len(self.rows)
            rows = np.where(rows >= 0, self.shuffle[places], -1)
        return labels_of(rows, self.labels.ids)

    def shares(self, rows: Ids, label: Ids, inputs: Ids | slice = slice(None)) -> Floats:
        """(n, k): how much of the vote of each of these stored rows goes to its input's `label`."""
        labels = self.labels_of(rows, inputs)
        return np.asarray((label_shares(labels) * (labels == label[inputs][:, None, None])).sum(axis=-1))

    def vote(self, found: Neighbors) -> Floats:
        return vote(found.distances, self.labels_of(found.rows), len(self.labels.names), self.temperature)

    def gradient(self, vectors: Vectors, found: Neighbors) -> Vectors:
        """The gradient of the top label's log-odds with respect to each input's vector, (inputs, hidden).

        With the neighbours fixed, the log-odds are log Σ_for exp(−d/τ) − log Σ_against exp(−d/τ). Their gradient is
        2/τ times the weighted mean of the keys for the label less that of the keys against it. Where all k vote for
        it, the nearest row with another label stands against it, or the odds would be infinite.
        """
        top = self.vote(found).argmax(axis=1)
        shares = self.shares(found.rows, top)
        rival = self._nearest_rivals(vectors, np.flatnonzero(~((shares < 1) & (found.rows >= 0)).any(axis=1)), top)
        rows, distances = (np.column_stack(parts) for parts in zip(found, rival, strict=True))
        shares = np.column_stack([shares, np.zeros(len(shares))])
        with np.errstate(divide="ignore"):
            sides = [distances - self.temperature * np.log(side) for side in (shares, 1 - shares)]
        weights_for, weights_against = (neighbor_weights(side, self.temperature) for side in sides)
        weights = (weights_for - weights_against) * weights_against.any(axis=1, keepdims=True)
        needed, columns = np.unique(np.searchsorted(self.rows, rows), return_inverse=True)
        keys, inputs = self.search.keys.take(needed), np.repeat(np.arange(len(rows)), rows.shape[1])
        mixing = csr_array((weights.ravel().astype(np.float32), (inputs, columns.ravel())))
        # The weights sum to zero, so centring the keys changes nothing but the rounding errors, which it shrinks.
        gradient = np.asarray(2 / self.temperature * (mixing @ (keys - keys.mean(axis=0))), np.float32)
        return gradient if self.projection is None else self.projection.pull_back(vectors, gradient)

    def _nearest_rivals(self, vectors: Vectors, inputs: Ids, top: Ids) -> Neighbors:
        """For these inputs, the nearest row without the top label, by ever wider searches. None for the rest."""
        rows, distances, k = np.full(len(vectors), -1), np.full(len(vectors), np.inf), self.k
        while len(inputs) and k < len(self.rows):
            k = min(8 * k, len(self.rows))
            for block in np.array_split(inputs, 1 + (len(inputs) * k - 1) // max(k, _MOST_HITS)):
                found = self.find(vectors, k, block)
                against = (self.shares(found.rows, top, block) == 0) & (found.rows >= 0)
                hit = np.flatnonzero(against.any(axis=1))
                first = hit, against[hit].argmax(axis=1)
                rows[block[hit]], distances[block[hit]] = found.rows[first], found.distances[first]
            inputs = inputs[rows[inputs] < 0]
        return Neighbors(rows, distances)
