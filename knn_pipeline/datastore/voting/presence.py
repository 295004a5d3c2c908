"""The calibrated probability that a text holds each reason at all."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit, stdtrit

from knn_pipeline.datastore.storage.passages import Presence
from knn_pipeline.scoring.vote import Floats, Ids

FEWEST_ROWS = 10
_FLOOR = 1e-3
_SHARED_PENALTY, _SLOPE_PENALTY, _INTERCEPT_PENALTY = 0.1, 10.0, 1.0


def any_passage(shares: Floats, owners: Ids, count: int, null: int | None) -> Floats:
    """From (passages, labels) votes, the (count, labels) chance that some passage of each text holds a reason.

    The null label takes all of them, and so does not hold for a text of which some passage has a reason.
    """
    logs = np.log(np.clip(1 - shares, 1e-12, 1))
    if null is not None:
        logs[:, null] = np.log(np.clip(shares[:, null], 1e-12, 1))
    totals = np.zeros((count, shares.shape[1]))
    np.add.at(totals, owners, logs)
    chances = -np.expm1(totals)
    if null is not None:
        chances[:, null] = np.exp(totals[:, null])
    return np.asarray(chances)


def calibrate(presence: Presence, votes: Floats) -> Floats:
    return np.asarray(expit(presence.slopes * _log_odds(votes) + presence.intercepts))


def held_by(labels: Ids, n_labels: int) -> NDArray[np.bool_]:
    """From (n, m) padded label ids, an (n, n_labels) mask. Ids of unknown labels are passed over."""
    held = np.zeros((len(labels), n_labels + 1), bool)
    held[np.arange(len(labels))[:, None], labels] = True
    return held[:, :-1]


def fit_presence(votes: Floats, held: NDArray[np.bool_], units: Ids) -> Presence:
    """Platt scaling of held-out (n, labels) votes, with each label's own line drawn towards a shared one.

    Too few rows leave the votes as they are. Votes that do no better than chance give the labels' frequencies.
    """
    count = held.shape[1]
    if len(held) < FEWEST_ROWS or len(np.unique(units)) < 2 or count < 2:
        return Presence(np.ones(count), np.zeros(count))
    if not _beats_chance(votes, held, units):
        return Presence(np.zeros(count), logit((held.sum(axis=0) + 0.5) / (len(held) + 1)))
    # Most votes are exactly 0, and all of one label's that are count as one weighted cell.
    cast, absent = np.nonzero(votes > _FLOOR), votes <= _FLOOR
    labels = np.concatenate([cast[1], np.arange(count)])
    inputs = _log_odds(np.concatenate([votes[cast], np.zeros(count)]))
    cells = np.concatenate([np.ones(len(cast[1])), absent.sum(axis=0)])
    hits = np.concatenate([held[cast], (held & absent).sum(axis=0)])
    penalties = np.concatenate([[_SHARED_PENALTY] * 2, np.repeat([_SLOPE_PENALTY, _INTERCEPT_PENALTY], count)])

    def lines(changes: Floats) -> Presence:
        return Presence(1 + changes[0] + changes[2 : 2 + count], changes[1] + changes[2 + count :])

    def loss(changes: Floats) -> tuple[float, Floats]:
        line = lines(changes)
        scores = line.slopes[labels] * inputs + line.intercepts[labels]
        errors = cells * expit(scores) - hits
        slopes, intercepts = np.bincount(labels, errors * inputs, count), np.bincount(labels, errors, count)
        gradient = np.concatenate([[slopes.sum(), intercepts.sum()], slopes, intercepts]) + 2 * penalties * changes
        return float((cells * np.logaddexp(0, scores) - hits * scores).sum() + penalties @ changes**2), gradient

    return lines(minimize(loss, np.zeros(len(penalties)), jac=True, method="L-BFGS-B", options={"maxiter": 100}).x)


def _log_odds(votes: Floats) -> Floats:
    return np.asarray(logit(np.clip(votes, _FLOOR, 1 - _FLOOR)))


def _beats_chance(votes: Floats, held: NDArray[np.bool_], units: Ids) -> bool:
    """A one-sided t-test, over groups of rows, that rows give their own labels more votes than other rows do."""
    gains = ((votes - votes.mean(axis=0)) * (held - held.mean(axis=0))).sum(axis=1)
    sums = np.bincount(np.unique(units, return_inverse=True)[1], gains)
    # Two neighbours with one label each gain from the other, so every coincidence counts twice.
    error = sums.std(ddof=1) * np.sqrt(2 / len(sums))
    return bool(sums.mean() > stdtrit(len(sums) - 1, 0.95) * error + 1e-12)
