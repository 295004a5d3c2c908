"""The quality of a label set, from rows that took no part in choosing its settings."""

import logging
from dataclasses import replace
from typing import Final

import numpy as np
import torch

from knn_pipeline.building.tuning.pool import Pool, Space
from knn_pipeline.building.tuning.splits import folds, shuffled
from knn_pipeline.building.tuning.sweep import FEWEST_ROWS_TO_TUNE, Sweep
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Scored
from knn_pipeline.scoring.vote import Floats, Ids, recalibrate
from knn_pipeline.storage.contents import CPU, LabelSet
from knn_pipeline.storage.manifest import Quality
from knn_pipeline.storage.rows import Rows
from knn_pipeline.voting.rows import calibrated, leave_one_out

logger = logging.getLogger(__name__)


def cross_validate(sweep: Sweep, pool: Pool, rows: Rows, *, seed: int) -> Quality | None:
    """Tune afresh without each fold, and score that fold. This measures the procedure, as one split could not."""
    parts = folds(pool.units)
    if len(pool.rows) < FEWEST_ROWS_TO_TUNE or len(parts) < 2:
        return None
    sweep, scored = replace(sweep, table=[]), []
    for fold in (pool.rows[positions] for positions in parts):
        others = pool.without_units_of(fold)
        settings = sweep.refine(others, sweep.screen(others))
        space = Space.of(settings)
        found = pool.neighbors(fold, space, others.projection(space), settings.k)
        weights = pool.labels.weights(pool.null_label, settings.null_weight)
        probabilities = recalibrate(pool.labels.vote(*found, settings.temperature), settings.power, weights)
        scored.append(_score(probabilities, fold, others.rows, pool.labels, rows))
    return Quality(method="cross-validation", **Scored.joined(scored).summary(seed=seed))


def measure(label_set: LabelSet, report: Ids, rows: Rows, *, seed: int, device: torch.device) -> Quality | None:
    """Score the rows in `report` against the finished store, less their own group and near-copies."""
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
    method: Final = "held-out" if label_set.requested.is_open else "leave-one-out"
    return Quality(method=method, **Scored.joined(scored).summary(seed=seed))


def remeasured(label_set: LabelSet, held_out: Ids, rows: Rows, *, seed: int, device: torch.device = CPU) -> LabelSet:
    """After its rows or labels have changed, the label set calibrated and measured on its calibration rows.

    Cross-validation would have to choose the layers again in each fold, and only the chosen layers' keys are stored.
    The calibration rows had no say in any setting, so their figures need no such care.
    """
    quality = measure(label_set, shuffled(held_out, rows.identity.unit_hashes, seed), rows, seed=seed, device=device)
    if quality is None and label_set.quality is not None:
        logger.warning(
            "%r has too few held-out rows to measure it after this change. `knn-explain tune` measures it on all rows.",
            label_set.name,
        )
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
