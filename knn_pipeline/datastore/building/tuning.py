"""Choosing a label set's settings on some rows, and measuring them on others.

`Sweep` screens the representations, joins those that help each other, and refines k and the temperature of the best.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.datastore.building.holdout import MOST_HELD_OUT_ROWS, KeySpace, TuningRows, folds, shuffled
from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.storage.contents import CPU, LabelSet
from knn_pipeline.datastore.storage.manifest import Quality, RequestedSettings, Settings
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.voting.row_votes import calibrated, leave_one_out
from knn_pipeline.errors import Advised
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Outcomes, Scored
from knn_pipeline.scoring.vote import Floats, Ids, labels_of, recalibrate, renumbered, vote
from knn_pipeline.types import Criterion, Representation

logger = logging.getLogger(__name__)

POWERS = 2.0 ** np.arange(-1.25, 3.1, 0.25)

FEWEST_ROWS_TO_TUNE = 10
FEWEST_ROWS_TO_RECALIBRATE = 100
DEFAULT_K = 16
SHORTLIST = 3
MOST_JOINED = 4
KS = (4, 8, 16, 32, 64, 128)

# A temperature is `distance_scale` times √2 to the power of a step.
_STEPS = range(-12, 7)
_SCREEN_STEPS, _SCREEN_K = range(-6, 3, 2), 32
_SCREEN_QUERIES, _REFINE_QUERIES = 2_500, 8_000
_ROWS_TO_JOIN_ON = 6_000
_ROWS_FOR_A_ROUGH_POWER = 1_000
_TRIALS_TO_RECALIBRATE = 8
_NULL_WEIGHTS = (0.35, 0.5, 0.6, 0.7, 0.85, 1.2, 1.5, 2.0)
# A joined representation or a null weight must lower the Brier score by this share, or the simpler setting stays.
_LEAST_GAIN = 0.01

SweepRow = dict[str, str | int | float | None]
_loss = attrgetter("loss")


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


@dataclass(frozen=True)
class Sweep:
    """Tunes what `request` leaves out. Every setting that it tries is appended to `table`.

    Attributes:
        candidates: The representations to choose from. Ties, and pools too small to tell, go to the earlier ones.
        space: Keys to keep, in place of choosing any.
    """

    request: RequestedSettings
    criterion: Criterion
    candidates: Sequence[Representation]
    space: KeySpace | None = None
    table: list[SweepRow] = field(default_factory=list)

    def screen(self, pool: TuningRows, keep: int = SHORTLIST) -> list[KeySpace]:
        """At most `keep` spaces that are worth a fine search."""
        if self.space is not None:
            return [self.space]
        kinds = self.request.projections
        singles = [
            KeySpace((candidate,), kinds[-1], pool.name if "lda" in kinds else None) for candidate in self.candidates
        ]
        if not _tunable(pool):
            return [singles[0]._replace(projection=kinds[0])]
        if "whiten" not in kinds:
            ranked = singles if len(singles) <= keep else [KeySpace.of(t.settings) for t in self._ranked(pool, singles)]
            if "lda" not in kinds:
                return ranked[:keep]
            return [space._replace(fitted_to=name) for space in ranked[:keep] for name in pool.projection_targets()]
        if len(singles) == 1:
            return [singles[0]._replace(projection=kind) for kind in kinds]
        whitened = self._ranked(pool, singles)
        best = [KeySpace.of(trial.settings) for trial in whitened[:SHORTLIST]]
        plain = self._ranked(pool, [space._replace(projection="none") for space in best] if "none" in kinds else [])
        joined = best[0] if self.request.layer else self._join(pool.of(pool.rows[:_ROWS_TO_JOIN_ON]), whitened)
        if keep == 1:
            return [KeySpace.of(plain[0].settings) if plain and plain[0].loss <= whitened[0].loss else joined]
        return list(dict.fromkeys([*(KeySpace.of(trial.settings) for trial in plain[:1]), best[0], joined]))

    def refine(self, pool: TuningRows, spaces: Sequence[KeySpace]) -> Settings:
        if not _tunable(pool):
            found = pool.neighbors(pool.rows[:100], spaces[0], pool.projection(spaces[0]), 32)
            return self._settings(spaces[0], self.request.k or DEFAULT_K, distance_scale(found.distances) / 4)
        trials, held_out = min(
            (self._search_locally(pool, space) for space in spaces), key=lambda found: found[0][0].loss
        )
        if not self._recalibrates(pool, held_out):
            return trials[0].settings
        weight = {"null_weight": self._null_weight(pool, held_out, trials[0])}
        best = [trial.settings.model_copy(update=weight) for trial in trials[:_TRIALS_TO_RECALIBRATE]]
        return min((self._score(pool, held_out, settings, "recalibrate") for settings in best), key=_loss).settings

    def _null_weight(self, pool: TuningRows, held_out: HeldOutVote, even: ScoredSettings) -> float:
        """Rows with no reason lie among those of every reason, and so can draw more of the vote than is due."""
        if not held_out.is_null.any():
            return 1.0
        weighted = (even.settings.model_copy(update={"null_weight": weight}) for weight in _NULL_WEIGHTS)
        best = min((self._score(pool, held_out, settings, "null weight") for settings in weighted), key=_loss)
        return best.settings.null_weight if _gains(best, even) else 1.0

    def _ranked(self, pool: TuningRows, spaces: Sequence[KeySpace], stage: str = "screen") -> list[ScoredSettings]:
        """Each space's best trial on a coarse grid, best first."""
        k, best = self.request.k or _SCREEN_K, []
        for space in spaces:
            held_out = _held_out(pool, pool.rough_neighbors(_SCREEN_QUERIES, space, max(k, 32)))
            scale = distance_scale(held_out.distances)
            settings = (self._settings(space, k, scale * 2 ** (step / 2)) for step in _SCREEN_STEPS)
            best.append(min((self._score(pool, held_out, one, stage) for one in dict.fromkeys(settings)), key=_loss))
        return sorted(best, key=_loss)

    def _join(self, pool: TuningRows, ranked: Sequence[ScoredSettings]) -> KeySpace:
        """Add to the best representation, one at a time, the one that helps most.

        Each round drops the worse half of the candidates that are left.
        """
        by_place = {(trial.settings.layer, trial.settings.pooling): trial for trial in reversed(ranked)}
        first, *others = (trial.settings.representation for trial in sorted(by_place.values(), key=_loss))
        (best,) = self._ranked(pool, [KeySpace((first,), "whiten")], "join")
        while others and len(best.settings.representations) < MOST_JOINED:
            spaces = [KeySpace((*best.settings.representations, other), "whiten") for other in others]
            winner, *rest = self._ranked(pool, spaces, "join")
            if not _gains(winner, best):
                break
            best, others = winner, [trial.settings.joined[-1] for trial in rest[: max(3, len(rest) // 2)]]
        return KeySpace.of(best.settings)

    def _search_locally(self, pool: TuningRows, space: KeySpace) -> tuple[list[ScoredSettings], HeldOutVote]:
        """Score a coarse grid of k and temperatures, and then the best point's neighbours until none is better."""
        ks = [self.request.k] if self.request.k else [k for k in KS if k == KS[0] or k < len(pool.rows)]
        steps = range(1) if self.request.temperature else _STEPS
        held_out = _held_out(pool, pool.held_out_neighbors(_REFINE_QUERIES, space, max(*ks, 32)))
        scale = distance_scale(held_out.distances)

        @cache
        def trial(point: tuple[int, int]) -> ScoredSettings:
            return self._score(
                pool, held_out, self._settings(space, ks[point[0]], scale * 2 ** (point[1] / 2)), "refine"
            )

        points, centre = dict.fromkeys(product(range(len(ks))[::-2], steps[::3])), None
        while centre != (centre := min(points, key=lambda point: trial(point).loss)):
            around = product(range(centre[0] - 1, centre[0] + 2), range(centre[1] - 1, centre[1] + 2))
            points |= dict.fromkeys((i, step) for i, step in around if 0 <= i < len(ks) and step in steps)
        return sorted(map(trial, points), key=_loss), held_out

    def _recalibrates(self, pool: TuningRows, held_out: HeldOutVote) -> bool:
        # A user who gives the temperature expects the paper's formula as it is, with no power or null weight.
        allowed = self.request.temperature is None and pool.labels.guessed is None
        return allowed and len(held_out.true_labels) >= FEWEST_ROWS_TO_RECALIBRATE

    def _score(self, pool: TuningRows, held_out: HeldOutVote, settings: Settings, stage: str) -> ScoredSettings:
        """Score settings together with the power that suits them.

        A high temperature gives near-equal votes, which score badly as they are. Sharpened by a high power they are
        often the best, so a comparison without the power would pass them over.
        """
        probabilities = held_out.vote(settings.k, settings.temperature, settings.null_weight)
        few = slice(_ROWS_FOR_A_ROUGH_POWER)
        if stage == "recalibrate":
            settings = settings.model_copy(update={"power": fit_power(probabilities, held_out.true_labels)})
        elif self._recalibrates(pool, held_out):
            settings = settings.model_copy(
                update={"power": best_power(probabilities[few], held_out.true_labels[few], POWERS)}
            )
        figures = Outcomes.of(recalibrate(probabilities, settings.power), held_out.true_labels).figures()
        del figures["agreement"]
        tried = dict(settings) | {"joined": " ".join(map(str, settings.joined)) or None}
        self.table.append(
            {"label_set": pool.name, "stage": stage, **tried, "rows": len(held_out.true_labels), **figures}
        )
        loss = -figures["accuracy"] if self.criterion == "accuracy" else figures[self.criterion.replace("-", "_")]
        return ScoredSettings((round(loss, 6), round(figures["brier"], 6), settings.k), settings)

    def _settings(self, space: KeySpace, k: int, temperature: float) -> Settings:
        return space.settings(k, self.request.temperature or float(f"{temperature:.3g}"))


def _held_out(pool: TuningRows, found: Neighbors) -> HeldOutVote:
    return HeldOutVote.of(found, pool.labels, pool.rows[: len(found.rows)], pool.null_label)


def _gains(trial: ScoredSettings, beside: ScoredSettings) -> bool:
    return trial.loss < beside.loss and trial.loss[1] < (1 - _LEAST_GAIN) * beside.loss[1]


def _tunable(pool: TuningRows) -> bool:
    enough = pool.labels.defining is None and len(pool.rows) >= FEWEST_ROWS_TO_TUNE
    return enough and bool((pool.units != pool.units[0]).any())


def cross_validate(sweep: Sweep, pool: TuningRows, rows: Rows, *, seed: int) -> Quality | None:
    """Tune afresh without each fold, and score that fold. This measures the procedure, as one split could not."""
    reported = pool.of(pool.rows[pool.labels.confirmed.ids[pool.rows, 0] >= 0])
    if len(reported.rows) < FEWEST_ROWS_TO_TUNE or len(parts := folds(reported.units)) < 2:
        return None
    sweep, scored = replace(sweep, table=[]), []
    for fold in (reported.rows[positions] for positions in parts):
        others = pool.without_units_of(fold)
        settings = sweep.refine(others, sweep.screen(others))
        space = KeySpace.of(settings)
        found = pool.neighbors(fold, space, others.projection(space), settings.k)
        weights = pool.labels.weights(pool.null_label, settings.null_weight)
        probabilities = recalibrate(pool.labels.vote(*found, settings.temperature), settings.power, weights)
        scored.append(_score(probabilities, fold, others.rows, pool.labels, rows))
    return Quality(method="cross-validation", **Scored.joined(scored).summary(seed=seed))


def measure(label_set: LabelSet, report: Ids, rows: Rows, *, seed: int, device: torch.device) -> Quality | None:
    """Score the rows in `report` against the finished store, less their own group and near-copies.

    Model-labelled rows are never scored. Those that were guessed from names do not vote either, since the very labels
    that are held out had a part in those guesses.
    """
    report = report[label_set.labels.confirmed.ids[report, 0] >= 0]
    if from_names := label_set.labels.defining is not None:
        label_set = replace(label_set, labels=label_set.labels.confirmed)
        report = shuffled(label_set.labels.labelled, rows.identity.unit_hashes, seed)[:MOST_HELD_OUT_ROWS]
    if len(report) < FEWEST_ROWS_TO_TUNE:
        return None
    votes = leave_one_out(label_set, report, device=device)
    reached = np.isfinite(votes.distance)
    report, probabilities = report[reached], votes.probabilities[reached]
    parts = folds(rows.identity.units[report]) if len(report) >= FEWEST_ROWS_TO_TUNE else []
    if len(parts) < 2:
        return None
    labelled = label_set.labels.labelled
    scored = [
        _score(probabilities[fold], report[fold], np.setdiff1d(labelled, report[fold]), label_set.labels, rows)
        for fold in parts
    ]
    method: Final = "held-out" if label_set.requested.is_open and not from_names else "leave-one-out"
    return Quality(method=method, **Scored.joined(scored).summary(seed=seed))


def remeasured(label_set: LabelSet, held_out: Ids, rows: Rows, *, seed: int, device: torch.device = CPU) -> LabelSet:
    """After its rows or labels have changed, the label set calibrated and measured on its calibration rows.

    Cross-validation would have to choose the layers again in each fold, and only the chosen layers' keys are stored.
    The calibration rows had no say in any setting, so their figures need no such care.
    """
    quality = measure(label_set, shuffled(held_out, rows.identity.unit_hashes, seed), rows, seed=seed, device=device)
    if quality is None and label_set.quality is not None:
        cause = f"{label_set.name!r} has too few held-out rows to measure it after this change."
        logger.warning(Advised(cause, "`knn-explain tune` measures it on all rows."))
    return calibrated(replace(label_set, quality=quality), held_out, device=device)


def _score(probabilities: Floats, reported: Ids, others: Ids, labels: Labels, rows: Rows) -> Scored:
    """Agreement's table of P(answer | label) comes from `others`, so that no row predicts its own answer."""
    return Scored.of(
        probabilities,
        labels.ids[reported],
        frequencies=labels.frequencies,
        groups=rows.identity.units[reported],
        simulator=rows.answers.simulator(labels, others),
        answers=rows.answers.ids[reported],
    )
