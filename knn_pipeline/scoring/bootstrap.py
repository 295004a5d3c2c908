"""Bootstrap intervals."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.vote import Floats, Ids

RESAMPLES = 1000
_MOST_WEIGHTS = 2**22


def resamples(n: int, *, groups: NDArray[Any] | None = None, seed: int = 0) -> Iterator[Ids]:
    """Yield row indexes drawn with replacement. Rows of one group are drawn together."""
    random = np.random.default_rng(seed)
    groups = np.arange(n) if groups is None else groups
    by_group = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[by_group], return_index=True, return_counts=True)
    for _ in range(RESAMPLES):
        drawn = random.integers(len(starts), size=len(starts))
        yield by_group[ranges(starts[drawn], sizes[drawn])]


def interval(
    statistic: Callable[[Ids], float], n: int, *, groups: NDArray[Any] | None = None, seed: int = 0
) -> tuple[float, float]:
    """The 95% interval of `statistic(row_indexes)`. Resamples on which it is NaN are passed over."""
    values = [statistic(rows) for rows in resamples(n, groups=groups, seed=seed)]
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)


def mean_interval(
    values: NDArray[Any], *, bounds: tuple[float, float] = (0, 1), groups: NDArray[Any] | None = None, seed: int = 0
) -> tuple[float, float]:
    """The 95% interval of the mean of `values`, which can only lie within `bounds`. Rows of one group count as one.

    A percentile bootstrap has no width where all rows agree, or form one group. This is the Bayesian bootstrap with
    one imagined group at each bound in turn, which for independent zeros and ones is the Clopper–Pearson interval.
    """
    totals, counts, imagined = weighted_sums(values[:, None], groups=groups, seed=seed)
    return interval_between(totals[:, 0], counts, imagined, bounds)


def weighted_sums(values: NDArray[Any], *, groups: NDArray[Any] | None, seed: int) -> tuple[Floats, Floats, Floats]:
    """For each draw of the groups' weights: the sums of (n, m) values, the count of rows, and an imagined group's."""
    members = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(members, column) for column in (*values.T, np.ones(len(values)))])
    random, step = np.random.default_rng(seed), max(1, _MOST_WEIGHTS // len(sums))
    sizes = np.diff([*range(0, RESAMPLES, step), RESAMPLES])
    drawn = np.concatenate([random.standard_exponential((size, len(sums))) @ sums for size in sizes])
    return drawn[:, :-1], drawn[:, -1], random.standard_exponential(RESAMPLES) * len(values) / len(sums)


def interval_between(
    totals: Floats, counts: Floats, imagined: Floats, bounds: tuple[float, float]
) -> tuple[float, float]:
    low, high = ((totals + imagined * bound) / (counts + imagined) for bound in bounds)
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))


def ranges(starts: Ids, sizes: Ids) -> Ids:
    """`range(start, start + size)` for each pair, joined end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))
