"""What all results share: frozen records, their DataFrames and saved files, the command to run next, and estimates.

An estimate has a 95% interval: a rate's comes from sums that can be kept while streaming, and others' from a bootstrap.
"""

import json
import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ConfigDict, ValidationError
from pydantic.dataclasses import dataclass

from knn_pipeline.datastore.storage import manifest
from knn_pipeline.errors import DataError
from knn_pipeline.scoring.quality import RESAMPLES, mean_interval, mean_of
from knn_pipeline.scoring.vote import Floats, Ids

if TYPE_CHECKING:
    import pandas as pd

Trend = Literal["higher", "lower"]
R = TypeVar("R", bound="Record")
CLOSING = "</script>"
_MAX_BYTES = 2**29
Z = 1.959964

Samples = Floats
"""A statistic along the last axis: first on the rows as they are, then on each resample."""


class Record(manifest.Record):
    def to_dict(self) -> dict[str, Any]:
        """All figures as plain values: what `--json` prints."""
        return self.model_dump(mode="json")


@dataclass(frozen=True, config=ConfigDict(allow_inf_nan=False))
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def frames_by_label_set(label_sets: Mapping[str, Record], names: Iterable[str]) -> dict[str, "pd.DataFrame"]:
    """For each of these lists of records, one DataFrame over all label sets."""
    return {
        table: frame(
            {"label_set": name, **record.model_dump(exclude={"typical", "typical_errors"})}
            for name, part in label_sets.items()
            for record in getattr(part, table)
        )
        for table in names
    }


def frame(rows: Iterable[Mapping[str, object]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([_flat(row) for row in rows])


def _flat(row: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """`{"share": {"value": 1, "low": 0}}` as `{"share": 1, "share_low": 0}`. Figures by label stay in one cell."""
    flat = {}
    for key, value in row.items():
        name = prefix if prefix and key == "value" else f"{prefix}_{key}" if prefix else key
        flat.update(
            _flat(value, name) if isinstance(value, dict) and key not in ("labels", "effects") else {name: value}
        )
    return flat


def read_saved(kind: type[R], path: str | os.PathLike[str], *, opening: str | None, what: str, advice: str) -> R:
    """A page carries its figures between `opening` and `CLOSING`. `what` and `advice` are for the messages."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(min(os.fstat(file.fileno()).st_size or _MAX_BYTES, _MAX_BYTES))
        text = raw.decode(json.detect_encoding(raw))  # PowerShell's `>` writes UTF-16.
        return kind.model_validate_json((opening and text.partition(opening)[2].partition(CLOSING)[0]) or text)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValidationError, UnicodeDecodeError) as error:
        raise DataError(f"{path} holds no {what}. {advice}") from error


def command(verb: str, *arguments: str, **flags: str | Sequence[str] | None) -> str:
    """Flags that are None are left out, and a list repeats its flag."""
    words = ["knn-explain", verb, *arguments]
    for name, given in flags.items():
        for value in [given] if isinstance(given, str) else given or ():
            words += [f"--{name.replace('_', '-')}", value]
    return shlex.join(words)


def table_name(name: str) -> str:
    """A table's name if it is a file's, and otherwise a blank to fill in."""
    return "DATA" if name.startswith("the ") or name == "standard input" or not Path(name).suffix else name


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
    return Estimate(value, min(max(centre - half, 0.0), value), max(min(centre + half, 1.0), value))


def share(hits: float, rows: float, design_effect: float = 1.0) -> Estimate:
    """`rate`, where there are rows for certain."""
    found = rate(hits, rows, design_effect)
    assert found is not None
    return found


def design_effect(values: Floats, units: Ids) -> float:
    """By how much the variance of the sum of `values` grows when a unit's rows count as one: 1 for rows alone."""
    alone = float(values @ values)
    return max(1.0, float((np.bincount(units, values) ** 2).sum()) / alone) if alone else 1.0


def trend(low: float, high: float) -> Trend | None:
    """On which side of zero the whole interval of a difference lies, if it does."""
    return "higher" if low > 0 else "lower" if high < 0 else None


def change(before: Estimate | None, after: Estimate | None, *, tests: int = 1) -> Change:
    """The difference of two independent rates, with Newcombe's (1998) hybrid score interval.

    Args:
        tests: How many such differences are looked at. The trend has Bonferroni's correction for them.
    """
    difference, way = None, None
    if before and after:
        value, widening = after.value - before.value, NormalDist().inv_cdf(1 - 0.025 / tests) / Z
        below = math.hypot(after.value - after.low, before.high - before.value)
        above = math.hypot(after.high - after.value, before.value - before.low)
        difference = Estimate(value, value - below, value + above)
        way = trend(value - widening * below, value + widening * above)
    old, new = (side.value if side else None for side in (before, after))
    return Change(before=old, after=new, difference=difference, trend=way)


def estimate(samples: Samples) -> Estimate:
    """The statistic with its percentile interval."""
    return Estimate(samples[0], *np.quantile(samples[1:], [0.025, 0.975]))


class Bootstrap:
    """One fixed set of resamples. Rows with the same number in `groups` are drawn together.

    Whatever is computed from the same instance is paired: a difference of samples is the samples of the difference.

    Attributes:
        counts: (1 + RESAMPLES, rows), how often each row is drawn. In the first, each is drawn once.
    """

    def __init__(self, groups: Ids, seed: int = 0) -> None:
        self.groups, self.seed = groups, seed
        random, (names, members) = np.random.default_rng(seed), np.unique(groups, return_inverse=True)
        self.counts = np.ones((1 + RESAMPLES, len(groups)), np.float32)
        for counts in self.counts[1:]:
            counts[:] = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))[members]

    def independent(self, where: ArrayLike = True) -> int:
        """How many groups the rows fall in, or those rows at which `where` is not zero."""
        return len(np.unique(self.groups[np.broadcast_to(where, self.groups.shape) > 0]))

    def means(self, values: ArrayLike, weights: ArrayLike = 1.0) -> Samples:
        """From (..., rows) to (..., 1 + RESAMPLES). NaN is left out, and the mean of no rows is 0."""
        weights = np.isfinite(values) * np.asarray(weights)
        totals, counts = np.array([np.nan_to_num(values) * weights, weights], np.float32) @ self.counts.T
        return np.asarray(totals / np.where(counts > 0, counts, 1).astype(np.float64))

    def mean(self, values: ArrayLike, weights: ArrayLike = 1.0) -> Estimate:
        return estimate(self.means(values, weights))

    def share(self, hits: ArrayLike) -> Estimate:
        """The mean of values from 0 to 1, with an interval that has some width even where they are all the same."""
        values = np.asarray(hits, np.float64)
        return Estimate(mean_of(values) or 0.0, *(mean_interval(values, self.groups, self.seed) or (0.0, 1.0)))
