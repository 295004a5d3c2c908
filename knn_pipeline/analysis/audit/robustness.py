"""Robustness equivalence: under growing noise, do prediction and explanation hold and fail together?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knn_pipeline.analysis.audit.verdicts import (
    MIN_CHANGED_ROWS,
    Bootstrap,
    Estimate,
    Samples,
    Verdict,
    estimate,
    judge,
)

MARGIN = 0.1


class Damage(NamedTuple):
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
    """The outcome of the test with noise.

    Attributes:
        correlation: Of "the prediction changed" with "the explanation changed", within noise levels.
        separate_draws_correlation: The same, with the two outputs read under separate draws of noise.
        control_correlation: The same with shuffled labels or, for rationales, under separate draws. It and `verdict`
            are None where this is itself the control.
        prediction_halfway: The level at which half of the largest change is reached; None if nothing changes.
        explanation_halfway: Likewise.
    """

    verdict: Verdict | None
    correlation: Estimate
    separate_draws_correlation: Estimate
    control_correlation: Estimate | None
    prediction_halfway: float | None
    explanation_halfway: float | None
    embedding_rms: float
    curve: tuple[NoisePoint, ...]


def measure_robustness(
    damage: Damage, shuffled: Damage | None, *, levels: Sequence[float], rms: float, bootstrap: Bootstrap
) -> Robustness:
    """Judge changes of shape (levels, 2 draws, rows), and compare with those under shuffled labels if there are any.

    Some rows are fragile whatever the noise, and some cannot change, because noise pushes each output to the answer
    that they have already. Crossing the two draws keeps that, and removes what the outputs share within one draw.
    """
    together, apart = _correlations(damage, bootstrap)
    effects = {
        "noise changes the prediction and the explanation on the same inputs": together,
        "prediction and explanation change together more under shared noise than when each gets its own noise": (
            together - apart
        ),
    }
    control = apart
    if shuffled is not None:
        control, control_apart = _correlations(shuffled, bootstrap)
        effects["shared noise ties prediction and explanation more closely than it does with shuffled labels"] = (
            together - apart - (control - control_apart)
        )
    changed = int(damage.prediction.any(axis=(0, 1)).sum())
    verdict = judge(
        effects,
        margin=MARGIN,
        units=bootstrap.units,
        rule="The first figure is a correlation within each level of noise, and each later one is a difference of "
        f"such correlations. The noise must change the prediction of {MIN_CHANGED_ROWS} inputs or more.",
        obstacle=f"The noise changed the prediction of only {changed} inputs. Use higher levels or more inputs."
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
        correlation=estimate(together),
        separate_draws_correlation=estimate(apart),
        control_correlation=estimate(control),
        prediction_halfway=halfway(levels, [point.prediction_changed.value for point in curve]),
        explanation_halfway=halfway(levels, [point.explanation_changed.value for point in curve]),
        embedding_rms=rms,
        curve=curve,
    )


def _correlations(damage: Damage, bootstrap: Bootstrap) -> list[Samples]:
    """Under the same draw, and under separate draws."""
    draws = damage.explanation, damage.explanation[:, ::-1]
    return [within_level_correlation(damage.prediction, explanation, bootstrap) for explanation in draws]


def halfway(levels: Sequence[float], changed: Sequence[float]) -> float | None:
    """Where the curve, drawn from the origin in straight lines, first reaches half of its height."""
    xs, ys = [0.0, *levels], [0.0, *changed]
    half = max(ys) / 2
    if half == 0:
        return None
    after = next(index for index, y in enumerate(ys) if y >= half)
    return float(np.interp(half, ys[after - 1 : after + 1], xs[after - 1 : after + 1]))


def within_level_correlation(first: ArrayLike, second: ArrayLike, bootstrap: Bootstrap) -> Samples:
    """The correlation of two (levels, draws, rows) arrays within levels, from -1 to 1; 0 if either never varies.

    Across levels any two things that noise breaks would correlate. Within a level they do so only if they break on
    the same rows. Variances are pooled over the levels, so breaking at different levels lowers the figure too.
    """
    a, b = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    mean_a, mean_b, mean_ab, mean_aa, mean_bb = bootstrap.means(np.mean([a, b, a * b, a * a, b * b], axis=2))
    covariance = (mean_ab - mean_a * mean_b).sum(axis=0)
    variances = np.array([(mean_aa - mean_a**2).sum(axis=0), (mean_bb - mean_b**2).sum(axis=0)])
    varies = (variances > 1e-6).all(axis=0)  # the means are summed in float32
    correlation: Samples = np.where(varies, covariance / np.sqrt(np.where(varies, variances.prod(axis=0), 1)), 0.0)
    return correlation.clip(-1, 1)
