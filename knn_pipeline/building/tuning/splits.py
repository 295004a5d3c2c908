"""Which rows fit the settings, which calibrate, and which are reported on.

Rows are dealt by unit, so no text, near-copy or group is ever on two sides. A unit's place in the shuffle follows from
its own hash (`RowIdentity.unit_hashes`), so the others keep theirs when rows are added or removed.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from knn_pipeline.scoring.vote import Ids
from knn_pipeline.search.identity import scrambled

CROSS_VALIDATE_UP_TO_ROWS = 2_000
MOST_HELD_OUT_ROWS = 3_000
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Split:
    """Each part lists rows in a shuffled order that keeps a unit's rows next to each other."""

    method: Literal["held-out", "cross-validation", "leave-one-out", "calibration rows"]
    train: Ids
    calibration: Ids
    report: Ids


def split_rows(rows: Ids, units: Ids, *, seed: int, anything_to_fit: bool) -> Split:
    """Split a label set's `rows`. `units` covers all stored rows, so sets with the same rows get the same split."""
    rows = shuffled(rows, units, seed)
    tenth = min(len(rows) // 10, MOST_HELD_OUT_ROWS)
    if not anything_to_fit:
        # No row can have influenced the settings, so any row may calibrate and be reported on.
        scored = rows[: max(tenth, CROSS_VALIDATE_UP_TO_ROWS // 2)]
        return Split("leave-one-out", rows, scored, scored)
    held_out = max(tenth, min(len(rows) // 5, 400))
    calibration, rest = _deal(rows, units, held_out)
    if len(rows) <= CROSS_VALIDATE_UP_TO_ROWS:
        return Split("cross-validation", rest, calibration, rows)
    report, train = _deal(rest, units, held_out)
    return Split("held-out", train, calibration, report)


def shuffled(rows: Ids, units: Ids, seed: int) -> Ids:
    """A huge unit goes last. Dealt early, it would stand in the way of all the small ones that could be held out."""
    _, members, sizes = np.unique(units[rows], return_inverse=True, return_counts=True)
    return rows[np.lexsort((scrambled(units[rows], seed), sizes[members] > len(rows) // 4))]


def folds(units: Ids, count: int = FOLDS) -> list[Ids]:
    """Cut rows whose units lie next to each other into at most `count` runs of positions, between units."""
    bounds = _bounds(units)
    cuts = np.unique([bounds[np.abs(bounds - goal).argmin()] for goal in np.linspace(0, len(units), count + 1)])
    return np.split(np.arange(len(units)), cuts[1:-1])


def _deal(rows: Ids, units: Ids, wanted: int) -> tuple[Ids, Ids]:
    """Cut off whole units near to `wanted` rows, leaving two units and half of the rows at the least."""
    bounds = _bounds(units[rows])[1:-2]
    bounds = bounds[bounds <= len(rows) // 2]
    cut = int(bounds[np.abs(bounds - wanted).argmin()]) if wanted and len(bounds) else 0
    return rows[:cut], rows[cut:]


def _bounds(units: Ids) -> Ids:
    return np.concatenate([[0], np.flatnonzero(units[1:] != units[:-1]) + 1, [len(units)]])
