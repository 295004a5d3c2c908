"""How right and how calibrated explanations are, beside the answer that ignores the input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.agreement import Simulator
from knn_pipeline.scoring.bootstrap import resamples
from knn_pipeline.scoring.ece import calibration_bins, expected_calibration_error
from knn_pipeline.scoring.labels import probability_of
from knn_pipeline.scoring.vote import Floats, Ids, label_shares

# A vote gives exactly 0 to labels with no neighbour, which would make every log loss infinite.
LOG_LOSS_FLOOR = 1e-6


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One value per row. `agrees` is NaN where the model's answer is not known."""

    confidence: Floats
    correct: NDArray[np.bool_]
    brier: Floats
    log_loss: Floats
    agrees: Floats

    @classmethod
    def of(cls, probabilities: Floats, labels: Ids, agrees: NDArray[np.bool_] | None = None) -> "Outcomes":
        """Score (n, labels) distributions against (n, m) padded label ids.

        The top label is correct when it is any of the row's labels. The Brier score and the log loss are taken
        against an equal share for each of them.
        """
        own, shares = probability_of(probabilities, labels), label_shares(labels)
        return cls(
            confidence=probabilities.max(axis=1),
            correct=(labels == probabilities.argmax(axis=1)[:, None]).any(axis=1),
            brier=np.einsum("ij,ij->i", probabilities, probabilities) + (shares * (shares - 2 * own)).sum(axis=1),
            log_loss=-(shares * np.log(np.maximum(own, LOG_LOSS_FLOOR))).sum(axis=1),
            agrees=np.full(len(labels), np.nan) if agrees is None else agrees.astype(np.float64),
        )

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def figures(self, rows: Ids | slice = slice(None)) -> dict[str, float]:
        return {
            "accuracy": float(self.correct[rows].mean()),
            "ece": expected_calibration_error(self.confidence[rows], self.correct[rows]),
            "brier": float(self.brier[rows].mean()),
            "log_loss": float(self.log_loss[rows].mean()),
            "agreement": float(self.agrees[rows].mean()),
        }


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
        return cls(
            Outcomes.of(probabilities, labels, simulator.guess(probabilities) == answers),
            Outcomes.of(constant, labels, answers == simulator.commonest),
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
        """JSON-ready figures, with 95% bootstrap intervals, the baseline and the reliability table."""
        outcomes, n = self.explanation, len(self.groups)
        figures = _known(outcomes.figures())
        draws = [outcomes.figures(rows) for rows in resamples(n, groups=self.groups, seed=seed)]
        return {
            "rows": n,
            **figures,
            "intervals": {
                name: None if value is None else np.quantile([draw[name] for draw in draws], [0.025, 0.975]).tolist()
                for name, value in figures.items()
            },
            "baseline": _known(self.baseline.figures()),
            "ece_if_calibrated": ece_if_calibrated(outcomes.confidence, seed=seed),
            "reliability": calibration_bins(outcomes.confidence, outcomes.correct),
        }


def ece_if_calibrated(confidences: Floats, *, seed: int = 0, draws: int = 200) -> float:
    """The mean ECE that chance alone gives a perfectly calibrated predictor with these confidences."""
    random = np.random.default_rng(seed)
    right = (random.random(len(confidences)) < confidences for _ in range(draws))
    return float(np.mean([expected_calibration_error(confidences, correct) for correct in right]))


def _known(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: None if np.isnan(value) else value for name, value in figures.items()}
