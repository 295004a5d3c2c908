"""Rates with 95% intervals, from sums that can be kept while streaming."""

import math

from knn_pipeline.analysis.report.results import Change, Estimate, Trend

_Z = 1.959964


def rate(hits: float, rows: float) -> Estimate | None:
    """`hits / rows` with Wilson's score interval, or None without rows.

    Both may be sums of fractions. Values between 0 and 1 vary less than whole hits do, so the interval is then
    on the wide side.
    """
    if rows < 1e-9:
        return None
    value = min(max(hits / rows, 0.0), 1.0)
    centre = (value * rows + _Z**2 / 2) / (rows + _Z**2)
    half = _Z * math.sqrt(value * (1 - value) * rows + _Z**2 / 4) / (rows + _Z**2)
    return Estimate(value=value, low=min(max(centre - half, 0.0), value), high=max(min(centre + half, 1.0), value))


def trend(estimate: Estimate | None, reference: float) -> Trend | None:
    """On which side of `reference` the whole interval lies, if it does."""
    if estimate is None or estimate.low <= reference <= estimate.high:
        return None
    return "higher" if estimate.low > reference else "lower"


def change(before: Estimate | None, after: Estimate | None) -> Change:
    """The difference of two independent rates, with Newcombe's (1998) hybrid score interval."""
    difference = None
    if before and after:
        value = after.value - before.value
        difference = Estimate(
            value=value,
            low=value - math.hypot(after.value - after.low, before.high - before.value),
            high=value + math.hypot(after.high - after.value, before.value - before.low),
        )
    return Change(
        before=before.value if before else None,
        after=after.value if after else None,
        difference=difference,
        trend=trend(difference, 0.0),
    )
