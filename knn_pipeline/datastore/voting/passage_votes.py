"""The vote of stored passages on an input's passages, and the calibrated chance that each holds a reason."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import expit, logit

from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.manifest import PresenceModel
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.scoring.conformal import FEWEST_CALIBRATION_ROWS, Calibration, mean_distance
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, neighbor_weights, sum_by_label

# A reason with less of a passage's vote is taken to be absent from it.
LEAST_SHARE = 0.02
_MOST_SHARE = 0.95

_SEARCHES: WeakKeyDictionary[LabelledPassages, ExactSearch] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PassageVotes:
    """One label set's answers for n passages.

    Attributes:
        keys: (n, d), the passages' own.
        probabilities: (n, labels). What a row lacks of 1 is the vote for no reason, unless the null label has that.
        presence: (n, labels), the calibrated chance that each passage holds each reason. The null label has 0.
        neighbors: The (n, k) stored rows that voted.
        voters: The (n, k) stored passages through which they voted.
        weights: Their (n, k) shares of the vote.
        support: (n,), or None without held-out passages to compare with.
    """

    stored: LabelledPassages
    model: PresenceModel
    keys: Vectors
    probabilities: Floats
    presence: Floats
    neighbors: Neighbors
    voters: Ids
    weights: Floats
    support: Floats | None


def vote_on_passages(
    label_set: LabelSet, stored: LabelledPassages, keys: Vectors, *, leave_out: RowIdentity | None = None
) -> PassageVotes:
    """`leave_out` holds the identity of each passage's input, whose stored near-copies and group do not vote."""
    model = stored.presence
    assert model is not None
    if stored not in _SEARCHES:
        _SEARCHES[stored] = ExactSearch(Keys([stored.points]), label_set.identity[stored.rows[stored.voting]])
    found = _SEARCHES[stored].search(stored.project(keys), stored.k, leave_out).among(stored.voting)
    weights = neighbor_weights(found.distances, stored.temperature)
    support = None
    if len(stored.distances) >= FEWEST_CALIBRATION_ROWS:
        held_out = Calibration(np.arange(len(stored.distances)), stored.distances, stored.distances)
        support = held_out.support(mean_distance(found.distances))
    shares = reason_shares(stored, keys, found.rows, weights)
    cells = np.nonzero(shares >= LEAST_SHARE)
    presence = np.zeros(shares.shape)
    presence[cells] = expit(evidence(shares[cells], stored.closeness(keys)[cells]) @ model.weights)
    if label_set.null is not None:
        shares[:, label_set.null] = np.maximum(weights.sum(axis=1) - shares.sum(axis=1), 0)
    return PassageVotes(stored, model, keys, shares, presence, found.among(stored.rows), found.rows, weights, support)


def reason_shares(stored: LabelledPassages, keys: Vectors, voters: Ids, weights: Floats) -> Floats:
    """The (n, labels) sum of the (n, k) voters' shares, by their weights. The null label gets none."""
    if stored.by_prototypes:
        return stored.judge(keys)[0]
    labels = stored.labels
    return sum_by_label(weights, labels.ids[stored.rows[voters]], stored.shares[voters], len(labels.names))


def evidence(shares: Floats, closeness: Floats) -> Floats:
    """(n, 3): what `PresenceModel.weights` multiply, for n pairs of a passage and a reason.

    Both parts are capped, so that neither a unanimous vote nor a near-copy can make up for a lack of the other.
    """
    columns = logit(np.clip(shares, 0.01, _MOST_SHARE)), np.minimum(closeness, 0), np.ones(len(shares))
    return np.stack(columns, axis=1)


def best_passage(presence: Floats, owners: Ids, count: int, null: int | None) -> Floats:
    """From (passages, labels) chances, those of `count` texts. More passages are no more evidence: the best counts.

    The null label gets the chance that a text holds no reason.
    """
    best = np.zeros((count, presence.shape[1]))
    np.maximum.at(best, owners, presence)
    if null is not None:
        best[:, null] = np.prod(1 - np.delete(best, null, axis=1), axis=1)
    return best
