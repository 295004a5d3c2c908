"""How right and how calibrated explanations are, beside the answer that ignores the input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.bootstrap import interval_between, mean_interval, weighted_sums
from knn_pipeline.scoring.ece import calibration_bins, expected_calibration_error
from knn_pipeline.scoring.labels import probability_of
from knn_pipeline.scoring.vote import Floats, Ids, label_shares, normalised

# A vote gives exactly 0 to labels with no neighbour, which would make every log loss infinite.
LOG_LOSS_FLOOR = 1e-6
_DRAWS = 200
_WORST_LOG_LOSS = float(-np.log(LOG_LOSS_FLOOR))


@dataclass(frozen=True, eq=False)
class Simulator:
    """Tells the model's answer from an explanation alone. How often it is right is the figure `agreement`.

    `table[c, y]` is P(model says y | label c). `commonest` is the answer to give without an explanation.
    """

    table: Floats
    commonest: int

    @classmethod
    def fit(cls, labels: Ids, answers: Ids, n_labels: int) -> "Simulator":
        """Estimate from rows' (n, m) padded label ids and the ids of the model's (n,) answers to them."""
        rows, slots = np.nonzero(labels >= 0)
        counts = np.zeros((n_labels, int(answers.max()) + 1))
        np.add.at(counts, (labels[rows, slots], answers[rows]), label_shares(labels)[rows, slots])
        overall = normalised(counts.sum(axis=0))
        # One imagined row per label gives labels outside the sample the overall shares.
        return cls(normalised(counts + overall), int(overall.argmax()))

    def guess(self, probabilities: Floats) -> Ids:
        """argmax over y of Σ_c p(c | x) · P(model says y | c)."""
        return np.asarray((probabilities @ self.table).argmax(axis=1))


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One value per row. `agrees` is NaN where the model's answer is not known."""

    confidence: Floats
    correct: NDArray[np.bool_]
    brier: Floats
    log_loss: Floats
    agrees: Floats

    @classmethod
    def of(cls, probabilities: Floats, labels: Ids, agrees: Floats | None = None) -> "Outcomes":
        """Score (n, labels) distributions against (n, m) padded label ids.

        The top label is correct when it is any of the row's labels. The Brier score and the log loss are taken
        against an equal share for each of them.
        """
        given, shares = probability_of(probabilities, labels), label_shares(labels)
        return cls(
            confidence=probabilities.max(axis=1),
            correct=(labels == probabilities.argmax(axis=1)[:, None]).any(axis=1),
            brier=np.einsum("ij,ij->i", probabilities, probabilities) + (shares * (shares - 2 * given)).sum(axis=1),
            log_loss=-(shares * np.log(np.maximum(given, LOG_LOSS_FLOOR))).sum(axis=1),
            agrees=np.full(len(labels), np.nan) if agrees is None else agrees,
        )

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def figures(self) -> dict[str, float]:
        known = self.agrees[~np.isnan(self.agrees)]
        return {
            "accuracy": float(self.correct.mean()),
            "ece": expected_calibration_error(self.confidence, self.correct),
            "brier": float(self.brier.mean()),
            "log_loss": float(self.log_loss.mean()),
            "agreement": float(known.mean()) if len(known) else np.nan,
        }

    def intervals(self, groups: Ids, seed: int) -> dict[str, list[float] | None]:
        """The 95% interval of each of `figures`."""
        bins = np.searchsorted(np.arange(1, 10) / 10, self.confidence)
        gaps = (bins[:, None] == np.arange(10)) * (self.correct - self.confidence)[:, None]
        means = {"accuracy": (self.correct, 1), "brier": (self.brier, 2), "log_loss": (self.log_loss, _WORST_LOG_LOSS)}
        values = np.column_stack([*(column for column, _ in means.values()), gaps])
        totals, counts, imagined = weighted_sums(values, groups=groups, seed=seed)
        found: dict[str, list[float] | None] = {
            name: list(interval_between(totals[:, i], counts, imagined, (0, most)))
            for i, (name, (_, most)) in enumerate(means.items())
        }
        found["ece"] = list(interval_between(np.abs(totals[:, len(means) :]).sum(axis=1), counts, imagined, (0, 1)))
        known = ~np.isnan(self.agrees)
        agreement = list(mean_interval(self.agrees[known], groups=groups[known], seed=seed)) if known.any() else None
        return {name: found[name] for name in ("accuracy", "ece", "brier", "log_loss")} | {"agreement": agreement}


@dataclass(frozen=True, eq=False)
class Scored:
    """The outcomes of explanations and of the baseline on the same rows. Rows of one group are resampled together."""

    explanation: Outcomes
    baseline: Outcomes
    groups: Ids

    @classmethod
    def of(
        cls,
        probabilities: Floats,
        labels: Ids,
        *,
        frequencies: Floats,
        groups: Ids,
        simulator: Simulator | None,
        answers: Ids,
    ) -> "Scored":
        constant = np.broadcast_to(frequencies, probabilities.shape)
        if simulator is None:
            return cls(Outcomes.of(probabilities, labels), Outcomes.of(constant, labels), groups)
        unknown = np.where(answers < 0, np.nan, 0.0)
        return cls(
            Outcomes.of(probabilities, labels, unknown + (simulator.guess(probabilities) == answers)),
            Outcomes.of(constant, labels, unknown + (answers == simulator.commonest)),
            groups,
        )

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        return cls(
            Outcomes.joined([part.explanation for part in parts]),
            Outcomes.joined([part.baseline for part in parts]),
            np.concatenate([part.groups for part in parts]),
        )

    def summary(self, *, seed: int = 0) -> dict[str, Any]:
        """JSON-ready figures, with 95% intervals, the baseline and the reliability table."""
        outcomes, n = self.explanation, len(self.groups)
        return {
            "rows": n,
            **_known(outcomes.figures()),
            "intervals": outcomes.intervals(self.groups, seed),
            "baseline": _known(self.baseline.figures()),
            "ece_if_calibrated": ece_if_calibrated(outcomes.confidence, seed=seed),
            "reliability": calibration_bins(outcomes.confidence, outcomes.correct),
        }


def ece_if_calibrated(confidences: Floats, *, seed: int = 0) -> float:
    """The mean ECE that chance alone gives a perfectly calibrated predictor with these confidences."""
    random = np.random.default_rng(seed)
    right = (random.random(len(confidences)) < confidences for _ in range(_DRAWS))
    return float(np.mean([expected_calibration_error(confidences, correct) for correct in right]))


def _known(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: None if np.isnan(value) else value for name, value in figures.items()}
