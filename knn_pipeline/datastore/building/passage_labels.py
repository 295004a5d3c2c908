"""Which of its row's labels each stored passage holds, and how far a vote of such passages can be trusted.

Rows are labelled, and their passages are not. This is multiple-instance learning with a noisy-or (Maron and
Lozano-Pérez, 1998): a linear probe gives each passage one reason or none, and a row holds a reason if any of its
passages does. Where a row comes with spans, they label its passages directly.

The vote is then tried on two kinds of held-out rows. Some have reasons that the voters know. For the others, their
reasons are left out of the voters altogether, so that they stand for causes that the datastore has never seen.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import bdtr, bdtrc, expit

from knn_pipeline.datastore.building.tuning import distance_scale
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.manifest import PresenceModel, Statements
from knn_pipeline.datastore.storage.passages import LabelledPassages, Passages
from knn_pipeline.datastore.voting.passage_votes import LEAST_SHARE, best_passage, evidence, reason_shares
from knn_pipeline.scoring.conformal import mean_distance
from knn_pipeline.scoring.labels import Labels, held_by
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, label_shares, neighbor_weights

K = 32
FEWEST_ROWS = 10
# A reason is stated where so many of such statements are right, and where it blames so few rows of an unknown cause.
PRECISION, MOST_BLAMED = 0.9, 0.15
# Presences are calibrated for inputs of which this share have an unknown cause.
_UNKNOWN_SHARE = 0.1

_FOLDS, _FOLDS_OF_FEW_ROWS, _FEW_ROWS = 4, 10, 100
_ENOUGH_HELD_OUT_ROWS = 1_000
_TEMPERATURES = (0.125, 0.25, 0.5, 1.0, 2.0)
# The weights of the vote, the closeness and 1 where there are no rows to fit them on, and the pull towards them.
_USUAL_WEIGHTS, _PULL = (1.0, 1.5, 0.5), 1.0
# Left-out reasons lie nearer than most unknown causes do, so a free fit would give closeness too little weight. And
# where held-out rows are all easy, it would become so sure that no distance could keep a reason from being stated.
_BOUNDS = ((0, 1.5), (1.5, None), (None, 1.5))
_LEAST_THRESHOLD = 0.5
# Model-labelled sets keep to this until people have labelled `_FEW_ROWS`, since fewer give a worse threshold.
_OF_NAMES = PresenceModel(weights=(1.0, 1.5, 0.0), threshold=0.8)
_HOLDS = 0.7  # the inferred share from which a passage is taken to hold a reason
_OPPOSITE = -0.02  # the product of two reasons' leanings
_SIGNIFICANCE = 0.01
_ROWS_TO_CALL_IT_CHANCE = 40

_MOST_LABELS_FOR_A_PROBE = 300
_ROWS_A_LABEL_FOR_A_PROBE = 10
_WEIGHT_DECAY = 0.2
_STEPS = 30
_SUREST = 0.999
# No passage is quite without its row's labels, so that a vote always has something to rank.
_LEAST_SHARE = 1e-4


@dataclass(frozen=True)
class _HeldOut:
    """Some passages, and their nearest neighbours among the `voters`, which were fitted without their rows."""

    voters: LabelledPassages
    rows: Ids
    keys: Vectors
    neighbors: Ids
    distances: Floats
    closeness: Floats

    def shares(self, temperature: float) -> Floats:
        return reason_shares(self.voters, self.keys, self.neighbors, neighbor_weights(self.distances, temperature))


@dataclass(frozen=True)
class _Claims:
    """Each held-out row's reasons that got a vote, with the evidence of the passage that speaks most for each.

    Attributes:
        asked: All the held-out rows, of which some may have no claim.
    """

    asked: Ids
    rows: Ids
    reasons: Ids
    evidence: Floats
    true: NDArray[np.bool_]

    @classmethod
    def of(cls, parts: list[_HeldOut], temperature: float, labels: Ids) -> "_Claims":
        columns = [(np.empty(0, np.int64),) * 3 + (np.empty((0, 3)),)]
        for part in parts:
            shares = part.shares(temperature)
            cells = np.nonzero(shares >= LEAST_SHARE)
            columns.append((part.rows, part.rows[cells[0]], cells[1], evidence(shares[cells], part.closeness[cells])))
        asked, rows, reasons, found = map(np.concatenate, zip(*columns, strict=True))
        order = np.argsort(-found @ _USUAL_WEIGHTS, kind="stable")
        best = order[np.sort(np.unique(np.stack([rows, reasons])[:, order], axis=1, return_index=True)[1])]
        true = (labels[rows[best]] == reasons[best, None]).any(axis=1)
        return cls(np.unique(asked), rows[best], reasons[best], found[best], true)

    def surest(self, weights: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """The presence of each row's surest claim, from the highest down, and whether that claim is true."""
        presence = expit(self.evidence @ weights)
        order = np.argsort(-presence, kind="stable")
        first = order[np.sort(np.unique(self.rows[order], return_index=True)[1])]
        return presence[first], self.true[first]


def label_passages(passages: Passages, rows: Ids, label_set: LabelSet, seed: int) -> LabelledPassages:
    """Infer the labels of passages of the stored `rows`, and calibrate their vote if enough rows can be held out."""
    labels, whole = label_set.labels, inferred(passages, rows, label_set)
    if labels.guessed is not None and labels.defining is None and len(labels.confirmed.labelled) < _FEW_ROWS:
        # Suggested labels flatter a vote. They can show that it is too poor to state a reason, but not how good it is.
        tried = label_passages(passages, rows, replace(label_set, labels=replace(labels, guessed=None)), seed)
        if tried.presence is None or tried.presence.threshold is None:
            return replace(whole, temperature=tried.temperature)
        whole = replace(whole, temperature=tried.temperature, presence=_OF_NAMES)
    # Only people's labels are held out. The other passages have the unit −1, and are always among the voters.
    units, true = np.full(len(rows), -1), labels.confirmed.ids[rows, 0] >= 0
    units[true] = np.unique(scrambled(label_set.identity.units[rows[true]], seed), return_inverse=True)[1]
    if len(np.unique(rows[true])) < FEWEST_ROWS or units.max() < _FOLDS or len(labels.names) < 2:
        return whole

    def held_out(voting: NDArray[np.bool_], asked: NDArray[np.bool_]) -> _HeldOut:
        voters, keys = inferred(passages.select(voting), rows[voting], label_set), passages.keys[asked]
        found = ExactSearch(Keys([voters.points])).search(voters.project(keys), K, settle=False).among(voters.voting)
        return _HeldOut(voters, rows[asked], keys, *found, voters.closeness(keys))

    known, folds = list[_HeldOut](), _FOLDS if units.max() >= _FEW_ROWS else min(_FOLDS_OF_FEW_ROWS, units.max() + 1)
    for fold in range(folds):
        if sum(len(np.unique(part.rows)) for part in known) < _ENOUGH_HELD_OUT_ROWS:
            known.append(held_out(~(own := true & (units % folds == fold)), own))
    subjects = _subjects(whole, label_set.null, seed)
    unknown = [held_out(*masks) for masks in _leaving_out(subjects, whole, true)]

    asked, owners = np.unique(np.concatenate([part.rows for part in known]), return_inverse=True)
    held = held_by(labels.ids[asked], len(labels.names))

    def brier(temperature: float) -> float:
        shares = np.concatenate([part.shares(temperature) for part in known])
        return float(np.square(best_passage(shares, owners, len(asked), label_set.null) - held).sum(axis=1).mean())

    scale = float(np.median([distance_scale(part.distances) for part in known]))
    temperature = min((float(f"{scale * factor:.3g}") for factor in _TEMPERATURES), key=brier)
    claims = [_Claims.of(parts, temperature, labels.ids) for parts in (known, unknown)]
    presence = _calibrated(claims[0], claims[1], label_set)
    return replace(
        whole,
        temperature=temperature,
        presence=presence.model_copy(update={"brier": round(brier(temperature), 4)}),
        distances=np.concatenate([mean_distance(part.distances) for part in known]),
    )


def _subjects(stored: LabelledPassages, null: int | None, seed: int) -> list[list[int]]:
    """The reasons in a random order. Two sides of one subject, such as fast and late delivery, go together."""
    reasons = np.setdiff1d(stored.labels.ids[stored.rows], [-1, -1 if null is None else null])
    reasons = np.random.default_rng(seed).permutation(reasons)
    partners = places = np.arange(len(reasons))
    if 2 < len(reasons) <= _MOST_LABELS_FOR_A_PROBE:
        centres = stored.centres[reasons]
        nearest = (centres @ centres.T - 2 * np.eye(len(reasons))).argmax(axis=1)
        paired = nearest[nearest] == places
        if stored.leanings is not None:
            paired &= (stored.leanings[:, reasons] * stored.leanings[:, reasons[nearest]]).sum(axis=0) < _OPPOSITE
        partners = np.where(paired, nearest, places)
    return [reasons[[place, partners[place]]].tolist() for place in places if place <= partners[place]]


def _leaving_out(
    subjects: list[list[int]], stored: LabelledPassages, true: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.bool_]]]:
    """For each quarter of the subjects: the passages of rows that hold none of them, and the passages that hold one."""
    for fold in range(_FOLDS if len(subjects) > 1 else 0):
        left_out = np.isin(stored.labels.ids[stored.rows], subjects[fold::_FOLDS])
        voting, asked = ~left_out.any(axis=1), true & ((stored.shares * left_out).sum(axis=1) >= _HOLDS)
        voting |= stored.labels.unlabelled[stored.rows]  # Unlabelled texts would hold the unknown causes too.
        if voting.any() and asked.any():
            yield np.asarray(voting), np.asarray(asked)


def _calibrated(known: _Claims, unknown: _Claims, label_set: LabelSet) -> PresenceModel:
    """A logistic regression of whether a claim is true, and the least presence at which claims are true enough."""
    worth = _UNKNOWN_SHARE / (1 - _UNKNOWN_SHARE) * len(known.asked) / max(len(unknown.asked), 1)
    inputs, true = np.concatenate([known.evidence, unknown.evidence]), np.concatenate([known.true, unknown.true])
    counts = np.repeat([1.0, worth], [len(known.true), len(unknown.true)])

    def loss(weights: Floats) -> tuple[float, Floats]:
        scores, change = inputs @ weights, weights - _USUAL_WEIGHTS
        gradient = inputs.T @ (counts * (expit(scores) - true)) + 2 * _PULL * change
        return float(counts @ (np.logaddexp(0, scores) - true * scores) + _PULL * change @ change), gradient

    weights = minimize(loss, np.array(_USUAL_WEIGHTS), jac=True, bounds=_BOUNDS).x.round(4)
    beats_chance = _beats_chance(known, label_set)
    threshold = _threshold(known, unknown, weights) if beats_chance else None
    if label_set.labels.guessed is not None and beats_chance is not False:
        # People confirm the most doubtful guesses first, so their rows understate how right statements are.
        presence, is_true = known.surest(usual := np.array(_OF_NAMES.weights))
        claims = is_true[presence >= (_OF_NAMES.threshold or 1)]
        is_refuted = bdtr(claims.sum(), len(claims), PRECISION) < _SIGNIFICANCE
        if len(known.asked) < _FEW_ROWS or (threshold is None and not is_refuted):
            weights, threshold = usual, _OF_NAMES.threshold
    (presence, is_true), (blaming, is_fair) = known.surest(weights), unknown.surest(weights)
    stated, least = is_true[presence >= (threshold or np.inf)], threshold or np.inf
    with_reason = np.count_nonzero(label_set.labels.ids[known.asked, 0] != label_set.null)
    statements = Statements(
        rows=len(known.asked),
        counts=(int(with_reason), len(stated), len(unknown.asked)),
        stated=min(len(stated) / max(int(with_reason), 1), 1.0),
        right=float(stated.mean()) if len(stated) else None,
        blamed=float((blaming[~is_fair] >= least).sum() / len(unknown.asked)) if len(unknown.asked) else None,
    )
    return PresenceModel(weights=tuple(weights), threshold=threshold, beats_chance=beats_chance, held_out=statements)


def _threshold(known: _Claims, unknown: _Claims, weights: Floats) -> float | None:
    """The least presence that meets both `PRECISION` and `MOST_BLAMED`, judged by each row's surest claim."""
    presence, true = known.surest(weights)
    # One more claim is counted as false, so that a few lucky ones prove nothing.
    enough = presence[np.cumsum(true) / (np.arange(len(true)) + 2) >= PRECISION]
    blaming, is_true = unknown.surest(weights)  # A row with several reasons may still have one that is known.
    too_many = blaming[~is_true][int(MOST_BLAMED * len(unknown.asked)) :]
    return min(float(np.max([_LEAST_THRESHOLD, enough.min(), *too_many[:1] + 1e-6])), 1.0) if len(enough) else None


def _beats_chance(claims: _Claims, label_set: LabelSet) -> bool | None:
    """A binomial test that a group's best claim is true more often than of another row. None if it takes more rows."""
    first = np.unique(label_set.identity.units[claims.rows], return_index=True)[1]  # The best claims come first.
    held = held_by(label_set.labels.ids[claims.asked], len(label_set.labels.names))
    if len(first):
        chance = held.mean(axis=0)[claims.reasons[first]].mean()
        if bdtrc(claims.true[first].sum() - 1, len(first), chance) < _SIGNIFICANCE:
            return True
    return False if len(first) >= _ROWS_TO_CALL_IT_CHANCE else None


def inferred(passages: Passages, rows: Ids, label_set: LabelSet) -> LabelledPassages:
    """Not yet tuned or calibrated."""
    labels = label_set.labels
    reasons, bags = _marked(passages, rows, np.where(labels.ids[rows] == label_set.null, -1, labels.ids[rows]), labels)
    probe, shares = np.empty((passages.keys.shape[1], 0), np.float32), label_shares(reasons)
    by_prototypes, read = passages.usual_tone is not None and needs_prototypes(labels), ~labels.unlabelled[rows]
    if len(labels.names) <= _MOST_LABELS_FOR_A_PROBE:
        fitted, shares[read] = _infer_labels(passages.keys[read], bags[read], reasons[read], len(labels.names))
        if not by_prototypes:
            probe, shares[~read] = fitted, 0
    return LabelledPassages(
        encoded=passages,
        rows=rows,
        labels=labels,
        shares=shares,
        probe=probe,
        k=K,
        temperature=0.25,
        presence=PresenceModel(weights=_USUAL_WEIGHTS) if labels.defining is None else _OF_NAMES,
        distances=np.empty(0),
    )


def needs_prototypes(labels: Labels) -> bool:
    """Whether there are too few rows for a probe, or a reason that started as a name still has hardly any."""
    if labels.defining is None:
        return len(labels.labelled) < _ROWS_A_LABEL_FOR_A_PROBE * len(labels.names)
    return needs_prototypes(labels.confirmed) or bool(labels.confirmed.rare[labels.ids[labels.defining, 0]].any())


def _marked(passages: Passages, rows: Ids, reasons: Ids, labels: Labels) -> tuple[Ids, Ids]:
    """Each passage's possible `reasons`, and the bag of passages that hold them between them, which is usually its row.

    Where spans place all of a row's reasons, each passage is a bag of its own, with those whose spans it overlaps.
    """
    if labels.spans is None:
        return reasons, rows
    reasons, bags, spans = reasons.copy(), rows.copy(), labels.spans[np.isin(labels.spans[:, 0], rows)]
    for row in np.unique(spans[:, 0]):
        own, (_, starts, ends, marked) = np.flatnonzero(rows == row), spans[spans[:, 0] == row].T
        overlaps = (passages.spans[own, 1:2] < ends) & (starts < passages.spans[own, 2:])
        holds = overlaps @ (marked[:, None] == reasons[own[0]])
        if (holds.any(axis=0) | (reasons[own[0]] < 0)).all():
            reasons[own], bags[own] = np.where(holds, reasons[own], -1), -1 - own
    return reasons, bags


def _infer_labels(keys: Vectors, rows: Ids, reasons: Ids, n_labels: int) -> tuple[Vectors, Floats]:
    """The (d, n_labels + 1) probe, scaled so that its scores have a spread of 1, and each passage's (n, m) shares.

    Args:
        keys: (n, d), one for each passage.
        rows: (n,), any numbers that say which passages share a row.
        reasons: (n, m), the padded ids of the reasons of each passage's row.
    """
    _, first, row_of = np.unique(rows, return_index=True, return_inverse=True)
    probe, probabilities = _fit(keys, row_of, held_by(reasons[first], n_labels).astype(np.float32))

    missed = np.zeros((len(first), n_labels + 1))
    np.add.at(missed, row_of, np.log1p(-_SUREST * probabilities))
    # Given that the row does hold a reason, some passage must hold it, however unlikely the probe finds that.
    odds = np.take_along_axis(probabilities / np.maximum(-np.expm1(missed[row_of]), 1e-12), reasons, axis=1)
    odds = np.where(reasons >= 0, odds + _LEAST_SHARE, 0.0)
    sole = np.bincount(row_of)[row_of] == 1
    no_reason = np.where(sole, 0.0, probabilities[:, -1])
    shares = odds / np.maximum(odds.sum(axis=1) + no_reason, 1e-12)[:, None]
    spread = np.sqrt((keys @ probe).var(axis=0).sum())
    return np.asarray(probe / max(spread, 1e-6), np.float32), shares


@torch.inference_mode(False)
@torch.enable_grad()
def _fit(keys: Vectors, row_of: Ids, held: Vectors) -> tuple[Vectors, Floats]:
    """The weights that make the rows' labels likeliest, and the (n, labels + 1) probabilities that they give."""
    inputs, rows, targets = (torch.tensor(array, device="cpu") for array in (keys, row_of, held))
    weights = inputs.new_zeros(keys.shape[1], held.shape[1] + 1).requires_grad_()
    bias = inputs.new_zeros(held.shape[1] + 1).requires_grad_()
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=_STEPS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        reasons = torch.addmm(bias, inputs, weights).softmax(1)[:, :-1]
        missed = torch.zeros_like(targets).index_add(0, rows, torch.log1p(-_SUREST * reasons))
        likelihood = targets * torch.log(1e-6 - torch.expm1(missed)) + (1 - targets) * missed
        total = _WEIGHT_DECAY * weights.square().sum() - likelihood.sum()
        total.backward()  # type: ignore[no-untyped-call]
        return total.detach()

    with torch.autocast("cpu", enabled=False):
        optimizer.step(loss)  # type: ignore[no-untyped-call]
        return weights.detach().numpy(), torch.addmm(bias, inputs, weights).detach().double().softmax(1).numpy()
