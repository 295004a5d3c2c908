"""How right and how calibrated explanations are, beside the answer that ignores the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.ece import calibration_bins, expected_calibration_error
from knn_pipeline.scoring.labels import probability_of
from knn_pipeline.scoring.vote import Floats, Ids, label_shares, normalised

# A vote gives exactly 0 to labels with no neighbour, which would make every log loss infinite.
LOG_LOSS_FLOOR = 1e-6
RESAMPLES = 1000
_DRAWS = 200
_MOST_WEIGHTS = 2**22
_WORST = {"brier": 2.0, "log_loss": float(-np.log(LOG_LOSS_FLOOR))}


def mean_of(values: NDArray[Any]) -> float | None:
    """The mean of the (n,) values that are not NaN, if any. Of what `calibration_gaps` gives, it is the ECE."""
    columns = values.reshape(len(values), -1)
    kept = columns[~np.isnan(columns[:, 0])]
    return float(np.abs(kept.mean(axis=0)).sum()) if len(kept) else None


def mean_interval(
    values: NDArray[Any], groups: Ids, seed: int = 0, *, most: float = 1.0, counts: Floats | None = None
) -> list[float] | None:
    """The 95% interval of `mean_of(values)`, which lie between 0 and `most`. Rows of one group count as one.

    A percentile bootstrap has no width where all rows agree, or form one group. This is the Bayesian bootstrap with
    one imagined group at each bound in turn, which for independent zeros and ones is the Clopper–Pearson interval.

    Args:
        counts: What each row adds to the mean's denominator, if not 1.
    """
    columns = np.column_stack([values, np.ones(len(values)) if counts is None else counts])
    if not (kept := ~np.isnan(columns[:, 0])).any():
        return None
    members = np.unique(groups[kept], return_inverse=True)[1]
    sums = np.column_stack([np.bincount(members, column) for column in columns[kept].T])
    random, step = np.random.default_rng(seed), max(1, _MOST_WEIGHTS // len(sums))
    sizes = np.diff([*range(0, RESAMPLES, step), RESAMPLES])
    drawn = np.concatenate([random.standard_exponential((size, len(sums))) @ sums for size in sizes])
    imagined = random.standard_exponential(RESAMPLES) * max(sums[:, -1].mean(), 1)
    low, high = ((np.abs(drawn[:, :-1]).sum(axis=1) + imagined * end) / (drawn[:, -1] + imagined) for end in (0, most))
    return [float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))]


def calibration_gaps(confidences: Floats, correct: NDArray[np.bool_]) -> Floats:
    """(n, 10): in each bin of confidence, the sum of a row's hits less its confidences. A row may have one, or m."""
    gaps, bins = np.zeros((len(correct), 10)), np.searchsorted(np.arange(1, 10) / 10, confidences)
    np.add.at(gaps, (np.arange(len(gaps)), bins.T), (correct - confidences).T)
    return gaps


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
        # Each label gets one extra row that is split like all answers, so a label without rows predicts like them.
        return cls(normalised(counts + overall), int(overall.argmax()))

    def guess(self, probabilities: Floats) -> Ids:
        """argmax over y of Σ_c p(c | x) · P(model says y | c)."""
        return np.asarray((probabilities @ self.table).argmax(axis=1))


class Outcomes(NamedTuple):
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

    def columns(self) -> dict[str, NDArray[Any]]:
        """For each figure, the values whose `mean_of` it is."""
        ece = calibration_gaps(self.confidence, self.correct)
        losses = {"brier": self.brier, "log_loss": self.log_loss}
        return {"accuracy": self.correct, "ece": ece, **losses, "agreement": self.agrees}

    def figures(self) -> dict[str, Any]:
        return {name: mean_of(values) for name, values in self.columns().items()}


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
        agrees = baseline_agrees = None
        if simulator is not None:
            agrees = np.where(answers < 0, np.nan, simulator.guess(probabilities) == answers)
            baseline_agrees = np.where(answers < 0, np.nan, simulator.commonest == answers)
        return cls(Outcomes.of(probabilities, labels, agrees), Outcomes.of(constant, labels, baseline_agrees), groups)

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        def joined(outcomes: list[Outcomes]) -> Outcomes:
            return Outcomes(*map(np.concatenate, zip(*outcomes, strict=True)))

        groups = np.concatenate([part.groups for part in parts])
        return cls(joined([part.explanation for part in parts]), joined([part.baseline for part in parts]), groups)

    def summary(self, *, seed: int = 0) -> dict[str, Any]:
        """JSON-ready figures, with 95% intervals, the baseline and the reliability table."""
        outcomes, random = self.explanation, np.random.default_rng(seed)
        # The answers that a perfectly calibrated predictor with these confidences might have given.
        calibrated = (random.random(len(self.groups)) < outcomes.confidence for _ in range(_DRAWS))
        by_chance = [expected_calibration_error(outcomes.confidence, correct) for correct in calibrated]
        return {
            "rows": len(self.groups),
            **outcomes.figures(),
            "intervals": {
                name: mean_interval(values, self.groups, seed, most=_WORST.get(name, 1))
                for name, values in outcomes.columns().items()
            },
            "baseline": self.baseline.figures(),
            "ece_if_calibrated": float(np.mean(by_chance)),
            "reliability": calibration_bins(outcomes.confidence, outcomes.correct),
        }
