"""The vote over any set of keys, with true or shuffled labels, and its gradient."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.scoring.vote import Floats, Ids, label_shares, labels_of, neighbor_weights, vote

Labelling = Literal["true", "shuffled"]

_MOST_HITS = 2**22


@dataclass(frozen=True, kw_only=True)
class Voter:
    """Explains one fixed list of inputs, however their vectors are perturbed.

    Attributes:
        search: Over the (projected) keys of the labelled rows.
        labels: (stored rows, m) label ids, padded with −1.
        leave_out: The inputs' identities.
        shuffle: A permutation of the stored rows.
        shifts: (inputs,). For input i, row r has the shuffled labels of row `shuffle[(r + shifts[i]) % rows]`, so each
            input gets another permutation of the labels. One permutation for all could be lucky for all at once, and
            a bootstrap over the inputs would not show that in its interval.
    """

    search: ExactSearch
    projection: LinearMap | None
    labels: Ids
    n_labels: int
    leave_out: RowIdentity
    k: int
    temperature: float
    shuffle: Ids
    shifts: Ids

    def find(self, vectors: Vectors) -> Neighbors:
        return self._search(vectors, np.arange(len(vectors)), self.k)

    def vote(self, found: Neighbors, labelling: Labelling) -> Floats:
        labels = self.labels_of(found.rows, np.arange(len(found.rows)), labelling)
        return vote(found.distances, labels, self.n_labels, self.temperature)

    def gradient(self, vectors: Vectors, found: Neighbors, labelling: Labelling) -> Vectors:
        """The gradient of the top label's log-odds with respect to each input's vector, (inputs, hidden).

        With the neighbours fixed, the log-odds are log Σ_for exp(−d/τ) − log Σ_against exp(−d/τ). Their gradient is
        2/τ times the weighted mean of the keys for the label less that of the keys against it. Where all k vote for
        it, the nearest row with another label stands against it, or the odds would be infinite.
        """
        inputs, top = np.arange(len(vectors)), self.vote(found, labelling).argmax(axis=1)
        shares = self._shares(found.rows, inputs, top, labelling)
        unanimous = np.flatnonzero(~((shares < 1) & (found.rows >= 0)).any(axis=1))
        rival = self._nearest_rivals(vectors, unanimous, top, labelling)
        rows, distances = (np.column_stack(parts) for parts in zip(found, rival, strict=True))
        shares = np.column_stack([shares, np.zeros(len(shares))])
        with np.errstate(divide="ignore"):
            sides = [distances - self.temperature * np.log(side) for side in (shares, 1 - shares)]
        weights_for, weights_against = (neighbor_weights(side, self.temperature) for side in sides)
        weights = (weights_for - weights_against) * weights_against.any(axis=1, keepdims=True)
        needed, columns = np.unique(np.maximum(rows, 0), return_inverse=True)
        keys = self.search.keys.take(needed)
        mixing = csr_array((weights.ravel().astype(np.float32), (np.repeat(inputs, rows.shape[1]), columns.ravel())))
        # The weights sum to zero, so centring changes nothing but the rounding.
        gradient = 2 / self.temperature * (mixing @ (keys - keys.mean(axis=0)))
        return np.asarray(
            gradient if self.projection is None else self.projection.pull_back(vectors, gradient), np.float32
        )

    def _search(self, vectors: Vectors, inputs: Ids, k: int) -> Neighbors:
        queries = vectors[inputs] if self.projection is None else self.projection(vectors[inputs])
        return self.search.search(queries, k, self.leave_out[inputs], settle=False)

    def labels_of(self, rows: Ids, inputs: Ids, labelling: Labelling) -> Ids:
        """The (n, k, m) labels of (n, k) rows, as these n inputs see them."""
        read = rows if labelling == "true" else self.shuffle[(rows + self.shifts[inputs, None]) % len(self.shuffle)]
        return labels_of(np.where(rows >= 0, read, -1), self.labels)

    def _shares(self, rows: Ids, inputs: Ids, top: Ids, labelling: Labelling) -> Floats:
        """How much of each neighbour's vote goes to its input's top label."""
        labels = self.labels_of(rows, inputs, labelling)
        return np.asarray((label_shares(labels) * (labels == top[inputs, None, None])).sum(axis=-1))

    def _nearest_rivals(self, vectors: Vectors, inputs: Ids, top: Ids, labelling: Labelling) -> Neighbors:
        """For these inputs, the nearest row without the top label, by ever wider searches. None for the rest."""
        rivals, k = Neighbors(np.full(len(vectors), -1), np.full(len(vectors), np.inf)), self.k
        while len(inputs) and k < len(self.labels):
            k = min(8 * k, len(self.labels))
            for block in np.array_split(inputs, 1 + (len(inputs) * k - 1) // max(k, _MOST_HITS)):
                found = self._search(vectors, block, k)
                against = (self._shares(found.rows, block, top, labelling) == 0) & (found.rows >= 0)
                hit = np.flatnonzero(against.any(axis=1))
                first = against[hit].argmax(axis=1)
                rivals.rows[block[hit]], rivals.distances[block[hit]] = (
                    found.rows[hit, first],
                    found.distances[hit, first],
                )
            inputs = inputs[rivals.rows[inputs] < 0]
        return rivals
