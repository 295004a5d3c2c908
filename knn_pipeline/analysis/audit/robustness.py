"""Test 1, robustness equivalence: under growing noise, do prediction and explanation hold and fail together?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.statistics import Bootstrap, Estimate, comovement, estimate
from knn_pipeline.analysis.audit.verdicts import Verdict, check, decide

MARGIN = 0.1
MIN_CHANGED_ROWS = 10


@dataclass(frozen=True)
class Damage:
    """What perturbations did to each row: 0 is nothing, 1 a total loss. Both arrays have one shape, ending in rows."""

    prediction: NDArray[np.float64]
    explanation: NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class NoisePoint:
    """The shares that changed at one level: σ as a multiple of the embeddings' RMS. `variance` is σ² itself."""

    level: float
    variance: float
    prediction_changed: Estimate
    explanation_changed: Estimate


@dataclass(frozen=True, kw_only=True)
class Robustness:
    """The outcome of the first test.

    Attributes:
        correlation: Of "the prediction changed" with "the explanation changed", within noise levels.
        control_correlation: The same for the control. It and `verdict` are None where this is itself the control.
        prediction_halfway: The level at which half of the largest change is reached; None if nothing changes.
        explanation_halfway: Likewise.
    """

    verdict: Verdict | None
    correlation: Estimate
    control_correlation: Estimate | None
    prediction_halfway: float | None
    explanation_halfway: float | None
    embedding_rms: float
    curve: tuple[NoisePoint, ...]


def measure_robustness(
    damage: Damage, control: tuple[str, Damage] | None, *, levels: Sequence[float], rms: float, bootstrap: Bootstrap
) -> Robustness:
    """Judge changes of shape (levels, draws, rows). A control is named in words that can follow "more than"."""
    correlation = comovement(damage.prediction, damage.explanation, bootstrap)
    verdict = control_correlation = None
    if control is not None:
        baseline = comovement(control[1].prediction, control[1].explanation, bootstrap)
        control_correlation = estimate(baseline)
        changed = int(damage.prediction.any(axis=(0, 1)).sum())
        verdict = decide(
            [
                check("prediction and explanation change on the same rows", estimate(correlation), margin=MARGIN),
                check(f"they go together more than {control[0]}", estimate(correlation - baseline), margin=MARGIN),
            ],
            units=bootstrap.units,
            rule=f"The effects are correlations within noise levels. The noise must change the prediction of "
            f"{MIN_CHANGED_ROWS} rows or more.",
            obstacle=f"The noise changed the prediction of only {changed} rows. Use higher levels or more rows."
            if changed < MIN_CHANGED_ROWS
            else None,
        )
    curve = tuple(
        NoisePoint(
            level=level,
            variance=(level * rms) ** 2,
            prediction_changed=bootstrap.mean(prediction.mean(axis=0)),
            explanation_changed=bootstrap.mean(explanation.mean(axis=0)),
        )
        for level, prediction, explanation in zip(levels, damage.prediction, damage.explanation, strict=True)
    )
    return Robustness(
        verdict=verdict,
        correlation=estimate(correlation),
        control_correlation=control_correlation,
        prediction_halfway=halfway(levels, [point.prediction_changed.value for point in curve]),
        explanation_halfway=halfway(levels, [point.explanation_changed.value for point in curve]),
        embedding_rms=rms,
        curve=curve,
    )


def halfway(levels: Sequence[float], changed: Sequence[float]) -> float | None:
    """Where the curve, drawn from the origin in straight lines, first reaches half of its height."""
    xs, ys = [0.0, *levels], [0.0, *changed]
    half = max(ys) / 2
    if half == 0:
        return None
    after = next(index for index, y in enumerate(ys) if y >= half)
    return float(np.interp(half, ys[after - 1 : after + 1], xs[after - 1 : after + 1]))
