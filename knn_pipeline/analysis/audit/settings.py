"""The size and the strength of an audit, which the audit of a datastore and that of rationales share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.options import Perturbing


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """The options that an audit ran with, which its result records."""

    max_rows: int
    noise_levels: tuple[float, ...]
    ratios: tuple[float, ...]
    seed: int

    @classmethod
    def of(cls, options: Perturbing, seed: int) -> Self:
        levels = ascending(options["noise_levels"], "noise_levels= (--noise-level)")
        ratios = ascending(options["ratios"], "ratios= (--ratio)")
        return cls(max_rows=options["max_rows"], noise_levels=levels, ratios=ratios, seed=seed)


def ascending(values: Sequence[float], name: str) -> tuple[float, ...]:
    """The distinct values of an option that needs at least one."""
    if not values:
        raise KnnPipelineError(f"Expected {name} to hold one or more numbers, but it is empty.")
    return tuple(sorted(set(values)))


def sample_rows(total: int, size: int | None, seed: int) -> NDArray[np.int64]:
    """The indexes, in order, of `size` rows drawn without replacement; all of them if there are no more."""
    if total == 0:
        raise DataError("Expected at least one row, but the table is empty.")
    if size is None or total <= size:
        return np.arange(total)
    return np.sort(np.random.default_rng(seed).choice(total, size, replace=False))
