"""From figures with intervals to a verdict in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from knn_pipeline.analysis.rates import Bootstrap, Samples, estimate
from knn_pipeline.analysis.results import Estimate

# Percentile intervals from fewer independent inputs than this are too narrow to trust.
MIN_INDEPENDENT = 30
MIN_CHANGED = 10


@dataclass(frozen=True)
class Check:
    """One claim that association needs. `margin` is the smallest effect that counts, and `reason` words the result."""

    claim: str
    effect: Estimate
    margin: float
    result: Literal["passed", "failed", "undecided"]
    reason: str


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["associated", "not associated", "inconclusive"]
    reason: str
    checks: tuple[Check, ...]


def check(claim: str, samples: Samples, margin: float, cannot_fail: str = "") -> Check:
    """It passes if the interval is above zero and the figure reaches the margin, and fails if the interval is under it.

    Args:
        cannot_fail: A sentence that says why finding nothing would mean nothing.
    """
    effect = estimate(samples)
    figure = f"the figure is {effect.value:.3f}, with an interval from {effect.low:.3f} to {effect.high:.3f}"
    if effect.low > 0 and effect.value >= margin:
        return Check(claim, effect, margin, "passed", f"The data show that {claim}.")
    if effect.high < margin and not cannot_fail:
        reason = f"If {claim} at all, then by less than the margin of {margin:g}: {figure}."
        return Check(claim, effect, margin, "failed", reason)
    reason = f"It remains open whether {claim}, by the margin of {margin:g}: {figure}. {cannot_fail}"
    return Check(claim, effect, margin, "undecided", reason.strip())


def decide(checks: Sequence[Check], bootstrap: Bootstrap, obstacle: str | None = None) -> Verdict:
    """Combine checks. `obstacle` is a reason why the data cannot answer the question at all."""
    if (inputs := bootstrap.independent()) < MIN_INDEPENDENT:
        obstacle = f"A verdict needs {MIN_INDEPENDENT} independent inputs or more, and there are {inputs}."
    if obstacle:
        checks = [replace(one, result="undecided", reason=obstacle) for one in checks]
    if failed := [one for one in checks if one.result == "failed"]:
        return Verdict("not associated", failed[0].reason, tuple(checks))
    if undecided := [one for one in checks if one.result == "undecided"]:
        return Verdict("inconclusive", undecided[0].reason, tuple(checks))
    return Verdict("associated", " ".join(one.reason for one in checks), tuple(checks))


def too_few_changed(count: int, by_what: str) -> str | None:
    """The obstacle to a verdict where a perturbation hardly moved the model."""
    obstacle = f"{by_what} changed only {count} predictions, and a verdict needs {MIN_CHANGED}. Use more inputs."
    return obstacle if count < MIN_CHANGED else None
