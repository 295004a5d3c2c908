"""From intervals to a verdict in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from knn_pipeline.analysis.audit.statistics import Estimate

MIN_UNITS = 30
"""Percentile intervals from fewer independent rows than this are too narrow to trust."""

RULE = (
    "A check passes if its 95% bootstrap interval lies above zero and its value reaches the margin. It fails if the "
    "whole interval lies under the margin. The verdict is 'associated' if every check passes, 'not associated' if any "
    "fails, and otherwise 'inconclusive'."
)
CAVEAT = (
    "Passing both tests is necessary for a faithful explanation, and not sufficient: they show that explanation and "
    "prediction move together, not that the explanation is the cause of the prediction."
)

Outcome = Literal["associated", "not associated", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Check:
    """One claim that association needs. `margin` is the smallest effect that counts."""

    claim: str
    effect: Estimate
    margin: float
    result: Literal["passed", "failed", "undecided"]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    outcome: Outcome
    reason: str
    rule: str
    checks: tuple[Check, ...]


def check(claim: str, effect: Estimate, *, margin: float, can_fail: bool = True) -> Check:
    """Apply `RULE`. `can_fail` is False where the instrument was not shown to work, so finding nothing says nothing."""
    if effect.low > 0 and effect.value >= margin:
        return Check(claim=claim, effect=effect, margin=margin, result="passed")
    failed = can_fail and effect.high < margin
    return Check(claim=claim, effect=effect, margin=margin, result="failed" if failed else "undecided")


def decide(checks: Sequence[Check], *, units: int, rule: str, obstacle: str | None = None) -> Verdict:
    """Combine checks. `obstacle` is a reason why the data cannot answer the question at all."""
    failed = [one.claim for one in checks if one.result == "failed"]
    undecided = [one.claim for one in checks if one.result == "undecided"]
    outcome: Outcome = "inconclusive"
    if units < MIN_UNITS:
        obstacle = f"A verdict needs {MIN_UNITS} independent rows or more, and there are {units}."
    if obstacle:
        reason, checks = obstacle, [replace(one, result="undecided") for one in checks]
    elif failed:
        outcome, reason = "not associated", f"The data rule out that {failed[0]}."
    elif undecided:
        reason = f"The data neither show nor rule out that {undecided[0]}."
    else:
        outcome, reason = "associated", f"The data show that {'; and that '.join(one.claim for one in checks)}."
    return Verdict(outcome=outcome, reason=reason, rule=f"{RULE} {rule}", checks=tuple(checks))
