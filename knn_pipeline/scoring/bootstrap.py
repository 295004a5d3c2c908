"""Percentile bootstrap intervals."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.vote import Ids

RESAMPLES = 1000


def resamples(n: int, *, groups: NDArray[Any] | None = None, seed: int = 0, count: int = RESAMPLES) -> Iterator[Ids]:
    """Yield row indexes drawn with replacement. Rows of one group are drawn together."""
    random = np.random.default_rng(seed)
    if groups is None:
        yield from (random.integers(n, size=n) for _ in range(count))
        return
    by_group = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[by_group], return_index=True, return_counts=True)
    for _ in range(count):
        drawn = random.integers(len(starts), size=len(starts))
        yield by_group[ranges(starts[drawn], sizes[drawn])]


def interval(
    statistic: Callable[[Ids], float],
    n: int,
    *,
    groups: NDArray[Any] | None = None,
    seed: int = 0,
    level: float = 0.95,
    count: int = RESAMPLES,
) -> tuple[float, float]:
    """The interval of `statistic(row_indexes)`. Resamples on which it is NaN are passed over."""
    values = [statistic(rows) for rows in resamples(n, groups=groups, seed=seed, count=count)]
    low, high = np.nanquantile(values, [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)


def ranges(starts: Ids, sizes: Ids) -> Ids:
    """`range(start, start + size)` for each pair, joined end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))
