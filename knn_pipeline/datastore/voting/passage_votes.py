"""The vote on passages: by a label set's stored passages or, where it has none, by its whole rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch

from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.keys import Keys, Vectors
from knn_pipeline.datastore.storage.contents import CPU, DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.passages import LabelledPassages, Presence, passage_keys
from knn_pipeline.datastore.voting.presence import any_passage, calibrate, fit_presence, held_by
from knn_pipeline.datastore.voting.row_votes import Votes, leave_one_out, vote
from knn_pipeline.scoring.conformal import FEWEST_CALIBRATION_ROWS, Calibration, mean_distance
from knn_pipeline.scoring.vote import Floats, Ids, neighbor_weights, sum_by_label
from knn_pipeline.types import Representation

_ROWS_TO_CALIBRATE = 1_000
_SEARCHES: WeakKeyDictionary[LabelledPassages, ExactSearch] = WeakKeyDictionary()
_ROW_PRESENCE: WeakKeyDictionary[LabelSet, Presence] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PassageVotes:
    """One label set's answers for n passages.

    Attributes:
        probabilities: (n, labels). What a row lacks of 1 is the vote for no reason, unless the null label has that.
        neighbors: The (n, k) stored rows that voted.
        voters: The (n, k) stored passages through which they voted, or None if they voted whole.
        weights: Their (n, k) shares of the vote.
        support: (n,), or None without held-out passages or rows to compare with.
    """

    probabilities: Floats
    neighbors: Neighbors
    voters: Ids | None
    weights: Floats
    support: Floats | None


def null_of(label_set: LabelSet) -> int | None:
    return None if label_set.null_label is None else label_set.labels.names.index(label_set.null_label)


def cuts_at_commas(contents: DatastoreContents) -> bool:
    """Only rows with several labels show that one sentence may hold several reasons."""
    return any(label_set.labels.ids.shape[1] > 1 for label_set in contents.label_sets.values())


def representations_of(label_set: LabelSet) -> tuple[Representation, ...]:
    """The vectors that a vote on a passage needs."""
    stored = label_set.passages
    return label_set.index.representations if stored is None else tuple(stored.encoded.whitening)


def vote_on_passages(
    label_set: LabelSet,
    vectors: Mapping[Representation, Vectors],
    *,
    leave_out: RowIdentity | None = None,
    device: torch.device = CPU,
) -> PassageVotes:
    """`leave_out` holds the identity of each passage's input, to leave out its near-copies and its group."""
    stored = label_set.passages
    if stored is None:
        return as_passage_votes(vote(label_set, label_set.index.keys_of(vectors), leave_out=leave_out, device=device))
    if stored not in _SEARCHES:
        _SEARCHES[stored] = ExactSearch(Keys([stored.points]), label_set.identity[stored.rows])
    found = _SEARCHES[stored].search(
        stored.project(passage_keys(stored.encoded.whitening, vectors)), stored.k, leave_out
    )
    weights = neighbor_weights(found.distances, stored.temperature)
    support = None
    if len(stored.distances) >= FEWEST_CALIBRATION_ROWS:
        held_out = Calibration(np.arange(len(stored.distances)), stored.distances, stored.distances)
        support = held_out.support(mean_distance(found.distances))
    return PassageVotes(
        tally(label_set, stored, found.rows, weights), found.among(stored.rows), found.rows, weights, support
    )


def as_passage_votes(votes: Votes) -> PassageVotes:
    return PassageVotes(votes.probabilities, votes.neighbors, None, votes.weights, votes.support)


def tally(label_set: LabelSet, stored: LabelledPassages, voters: Ids, weights: Floats) -> Floats:
    """The (n, labels) sum of the (n, k) voters' shares, by their weights."""
    labels = label_set.labels
    totals = sum_by_label(weights, labels.ids[stored.rows[voters]], stored.shares[voters], len(labels.names))
    if (null := null_of(label_set)) is not None:
        totals[:, null] = np.maximum(weights.sum(axis=1) - totals.sum(axis=1), 0)
    return totals


def presence_of(label_set: LabelSet, votes: PassageVotes, owners: Ids, whole: Votes | None, count: int) -> Floats:
    """The (count, labels) presences of the inputs that own these passages.

    Args:
        whole: The rows' vote on the whole inputs, which `needs_whole_vote` says when to give.
    """
    null = null_of(label_set)
    if label_set.passages is not None:
        return calibrate(presence_model(label_set), any_passage(votes.probabilities, owners, count, null))
    if whole is not None:
        return calibrate(presence_model(label_set), _membership(label_set, as_passage_votes(whole)))
    each = calibrate(presence_model(label_set), _membership(label_set, votes))
    presence = np.zeros((count, each.shape[1]))
    np.maximum.at(presence, owners, each)
    if null is not None:
        np.minimum.at(presence[:, null], owners, each[:, null])
    return presence


def needs_whole_vote(label_set: LabelSet) -> bool:
    """Whole rows with several labels are calibrated for whole texts. Those with one each stand for passages."""
    return label_set.passages is None and label_set.labels.ids.shape[1] > 1


def presence_model(label_set: LabelSet) -> Presence:
    """That of the stored passages, or else one fitted on first use to the rows' votes on each other."""
    if label_set.passages is not None:
        return label_set.passages.presence
    if label_set not in _ROW_PRESENCE:
        labels = label_set.labels
        rows = labels.labelled[:: max(1, len(labels.labelled) // _ROWS_TO_CALIBRATE)]
        votes = _membership(label_set, as_passage_votes(leave_one_out(label_set, rows)))
        held = held_by(labels.ids[rows], len(labels.names))
        _ROW_PRESENCE[label_set] = fit_presence(votes, held, label_set.identity.groups[rows])
    return _ROW_PRESENCE[label_set]


def _membership(label_set: LabelSet, votes: PassageVotes) -> Floats:
    """The share of the voters that have each label. Unlike the vote, it does not split a row among its labels."""
    labels = label_set.labels.ids[votes.neighbors.rows]
    return sum_by_label(votes.weights, labels, labels >= 0, len(label_set.labels.names))
