"""Rates with 95% intervals, from sums that can be kept while streaming."""

import math
from statistics import NormalDist

import numpy as np

from knn_pipeline.analysis.results import Estimate, Record, Trend
from knn_pipeline.scoring.vote import Floats, Ids

Z = 1.959964
_FEWEST_UNITS = 10


class Change(Record):
    """A rate in two reports, as unrelated samples.

    `trend` is set where the `difference` is beyond chance, which for a reason allows for the number of reasons.
    """

    before: float | None
    after: float | None
    difference: Estimate | None
    trend: Trend | None


def rate(hits: float, rows: float, design_effect: float = 1.0) -> Estimate | None:
    """`hits / rows` with Wilson's score interval, or None without rows.

    Both may be sums of fractions. Values between 0 and 1 vary less than whole hits do, so the interval is then
    on the wide side.

    Args:
        design_effect: How many of the rows it takes to tell as much as one independent row.
    """
    if rows < 1e-9:
        return None
    value, rows = min(max(hits / rows, 0.0), 1.0), max(rows / design_effect, min(rows, 1.0))
    centre = (value * rows + Z**2 / 2) / (rows + Z**2)
    half = Z * math.sqrt(value * (1 - value) * rows + Z**2 / 4) / (rows + Z**2)
    return Estimate(value=value, low=min(max(centre - half, 0.0), value), high=max(min(centre + half, 1.0), value))


def design_effect(values: Floats, units: Ids) -> float:
    """By how much the variance of the sum of `values` grows when a unit's rows count as one: 1 for rows alone."""
    alone = float(values @ values)
    return max(1.0, float((np.bincount(units, values) ** 2).sum()) / alone) if alone else 1.0


def correlation_within(values: Floats, units: Ids) -> float:
    """How alike the rows of one unit are, from 0 to 1. It is taken to be 1 where too few units can tell."""
    sizes = np.bincount(units)
    if (sizes > 1).sum() < _FEWEST_UNITS or not (variance := values.var()):
        return 1.0
    residuals = values - values.mean()
    products = (np.bincount(units, residuals) ** 2).sum() - residuals @ residuals
    return float(np.clip(products / (sizes @ (sizes - 1) * variance), 0, 1))


def trend(estimate: Estimate | None, reference: float) -> Trend | None:
    """On which side of `reference` the whole interval lies, if it does."""
    if estimate is None or estimate.low <= reference <= estimate.high:
        return None
    return "higher" if estimate.low > reference else "lower"


def change(before: Estimate | None, after: Estimate | None, *, tests: int = 1) -> Change:
    """The difference of two independent rates, with Newcombe's (1998) hybrid score interval.

    Args:
        tests: How many such differences are looked at. The trend has Bonferroni's correction for them.
    """
    difference, widened = None, None
    if before and after:
        value = after.value - before.value
        difference = Estimate(
            value=value,
            low=value - math.hypot(after.value - after.low, before.high - before.value),
            high=value + math.hypot(after.high - after.value, before.value - before.low),
        )
        factor = NormalDist().inv_cdf(1 - 0.025 / tests) / Z
        low, high = (value + factor * (end - value) for end in (difference.low, difference.high))
        widened = Estimate(value=value, low=low, high=high)
    return Change(
        before=before.value if before else None,
        after=after.value if after else None,
        difference=difference,
        trend=trend(widened, 0.0),
    )
