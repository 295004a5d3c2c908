"""From measured rows to figures with intervals, and from those to a verdict in plain words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knn_pipeline.scoring.bootstrap import RESAMPLES, mean_interval, resamples

Samples = NDArray[np.float64]
"""A statistic along the last axis: first on the rows as they are, then on each resample."""
MIN_UNITS = 30
"""Percentile intervals from fewer independent rows than this are too narrow to trust."""
MIN_CHANGED_ROWS = 10

RULE = (
    "A check passes if its 95% interval lies above zero and its figure reaches the margin, the least that is taken to "
    "matter. It fails if the whole interval lies under the margin, unless the test was not shown to work on these "
    "inputs. Otherwise it is undecided. The verdict is 'associated' if every check passes, 'not associated' if any "
    "fails, and otherwise 'inconclusive'."
)
CAVEAT = (
    "Passing these tests is necessary for a faithful explanation, and not sufficient: they show that explanation and "
    "prediction move together, not that the explanation is the cause of the prediction."
)

Outcome = Literal["associated", "not associated", "inconclusive"]


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% bootstrap interval."""

    value: float
    low: float
    high: float


def estimate(samples: Samples) -> Estimate:
    low, high = np.quantile(samples[1:], [0.025, 0.975])
    return Estimate(float(samples[0]), float(low), float(high))


class Bootstrap:
    """One fixed set of resamples of the rows, or of their groups.

    Whatever is computed from the same instance is paired: a difference of samples is the samples of the difference.
    """

    def __init__(self, rows: int, *, groups: NDArray[np.int64] | None = None, seed: int = 0) -> None:
        self.groups, self._seed = np.arange(rows) if groups is None else groups, seed
        self.units = len(np.unique(self.groups))
        self._counts = np.ones((1 + RESAMPLES, rows), dtype=np.float32)
        for counts, drawn in zip(self._counts[1:], resamples(rows, groups=groups, seed=seed), strict=True):
            counts[:] = np.bincount(drawn, minlength=rows)
        self._totals = self._counts.sum(axis=1, dtype=np.float64)

    def means(self, values: ArrayLike) -> Samples:
        """(..., rows) to (..., 1 + RESAMPLES)."""
        means: Samples = (np.asarray(values, dtype=np.float32) @ self._counts.T) / self._totals
        return means

    def means_where(self, values: ArrayLike, weights: ArrayLike) -> Samples:
        """The weighted mean of (rows,) values; 0 where no row has any weight."""
        totals, counts = self.means([np.multiply(values, weights), np.asarray(weights)])
        return np.asarray(totals / np.where(counts > 0, counts, 1))

    def mean(self, values: ArrayLike) -> Estimate:
        return estimate(self.means(values))

    def share(self, hits: ArrayLike, where: NDArray[np.bool_] | None = None) -> Estimate:
        """The mean of values from 0 to 1, with an interval that has some width even where they are all the same."""
        kept = slice(None) if where is None else where
        if not len(values := np.asarray(hits, np.float64)[kept]):
            return Estimate(0.0, 0.0, 1.0)
        return Estimate(float(values.mean()), *mean_interval(values, groups=self.groups[kept], seed=self._seed))


@dataclass(frozen=True, kw_only=True)
class Check:
    """One claim that association needs. `margin` is the smallest effect that counts, and `reason` words the result."""

    claim: str
    effect: Estimate
    margin: float
    result: Literal["passed", "failed", "undecided"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    outcome: Outcome
    reason: str
    rule: str
    checks: tuple[Check, ...]


def check(claim: str, effect: Estimate, *, margin: float, cannot_fail: str | None = None) -> Check:
    """Apply `RULE`. `cannot_fail` says why finding nothing would mean nothing, in words that can follow "because"."""
    result: Literal["passed", "failed", "undecided"]
    measured = f"{effect.value:.3f}, with an interval from {effect.low:.3f} to {effect.high:.3f}"
    if effect.low > 0 and effect.value >= margin:
        result, reason = "passed", f"The data show that {claim}."
    elif effect.high >= margin:
        result = "undecided"
        reason = (
            f"The data show that {claim}, but not that the figure reaches the margin of {margin:g}: it is {measured}."
            if effect.low > 0
            else f"The data neither show nor rule out that {claim}: the figure is {measured}."
        )
    elif cannot_fail:
        result = "undecided"
        reason = (
            f"It remains open whether {claim}. The figure is {measured}, which is under the margin of {margin:g}, but "
            f"that decides nothing, because {cannot_fail}."
        )
    else:
        result = "failed"
        if effect.low > 0:
            reason = f"The data show that {claim}, but by less than the margin of {margin:g}: the figure is {measured}."
        elif effect.high < 0:
            reason = f"The data rule out that {claim}: the figure is {measured}."
        else:
            reason = f"If {claim} at all, then by less than the margin of {margin:g}: the figure is {measured}."
    return Check(claim=claim, effect=effect, margin=margin, result=result, reason=reason)


def decide(checks: Sequence[Check], *, units: int, rule: str, obstacle: str | None = None) -> Verdict:
    """Combine checks. `obstacle` is a reason why the data cannot answer the question at all."""
    failed = [one.reason for one in checks if one.result == "failed"]
    undecided = [one.reason for one in checks if one.result == "undecided"]
    outcome: Outcome = "inconclusive"
    if units < MIN_UNITS:
        obstacle = f"A verdict needs {MIN_UNITS} independent inputs or more, and there are {units}."
    if obstacle:
        reason, checks = obstacle, [replace(one, result="undecided", reason=obstacle) for one in checks]
    elif failed:
        outcome, reason = "not associated", failed[0]
    elif undecided:
        reason = undecided[0]
    else:
        outcome, reason = "associated", " ".join(one.reason for one in checks)
    return Verdict(outcome=outcome, reason=reason, rule=f"{RULE} {rule}", checks=tuple(checks))


def judge(effects: Mapping[str, Samples], *, margin: float, units: int, rule: str, obstacle: str | None) -> Verdict:
    """The verdict on claims that share one margin, each with its effect."""
    checks = [check(claim, estimate(effect), margin=margin) for claim, effect in effects.items()]
    return decide(checks, units=units, rule=rule, obstacle=obstacle)
