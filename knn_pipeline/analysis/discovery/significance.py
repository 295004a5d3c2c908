"""The three tests by which a group of flagged rows is more than chance. They share the chance of a false alarm.

In the first, the rows are dealt into three parts, and each part judges the regions that the other two propose.

The second finds a group that is too small to prove itself on a third of the rows. Its neighbourhoods are drawn from the
texts alone, so every row can test them. One passes if it holds more flagged rows than the best neighbourhood does once
the flags are shuffled, which allows exactly for their number.

The third is Fisher's, with Bonferroni's correction, for the slices that plain rules pick out.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.discovery.regions import FINAL_SLACK, Mask, around, likelihood_ratio, notable_rate, propose
from knn_pipeline.analysis.discovery.slices import Slice
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.scoring.vote import Ids

# The chance that rows flagged at random give any group at all is at most this.
FALSE_ALARMS = 0.05
_REGIONS_SHARE, _NEIGHBOURHOODS_SHARE, _SLICES_SHARE = 0.3, 0.5, 0.2
PARTS = 3
# In a larger table, regions are proposed from a sample, so that the cost stays linear. All rows still judge.
_MOST_ROWS, _MOST_FLAGGED = 20_000, 1_500
# A region's edge is uncertain, so a row counts in steps as it crosses a band of so many standard deviations.
_STEPS, _BAND = 8, 3.0
# Counting in steps is the better test for a small region, and a plain count for a large one. The plain count gets this
# share of the region's chance of a false alarm.
_SHARP_SHARE = 0.2
# A region, or a neighbourhood, is a new group only if this share of its flagged rows is in no earlier one.
_HALF_NEW, _MOSTLY_NEW = 0.5, 0.8
# A group is dropped unless its cross-validated rate is above `notable_rate`, with at most this p-value.
_DOUBT = 0.2
_SMALLEST_P = 1e-12  # below this, rounding decides
SHUFFLES = 399
_SIZES = np.array([8, 12, 18, 27, 40, 60, 90, 135, 200])
_CENTRES, _CENTRES_AT_ONCE = 1_500, 250
# A centre is the mean of a row's nearest rows, which keeps their subject and loses the row's own wording.
_AVERAGED = 15
# In log-likelihood: what a slice pays for naming a prediction too, and what a region must add to a better slice.
_COMPOUND, _ADDED = 3.0, 10.0
_CANDIDATES = 3


@dataclass(frozen=True, eq=False)
class Confirmed:
    """The `rows` of a group. Those in `held_out` are in it by a `slice`, or by a region fitted to other rows."""

    rows: Ids
    held_out: Ids
    p_value: float
    slice: Slice | None = None


class _Split(NamedTuple):
    finders: Ids
    judges: Ids


@dataclass(frozen=True, eq=False)
class _Candidate:
    """`inside` and `depth` (0 to `_STEPS`) are over all rows. `share` is its part of `FALSE_ALARMS`."""

    inside: Mask
    depth: NDArray[np.int8]
    judges: Ids
    evidence: float
    share: float

    def p_value(self, flagged: Mask, free: Mask) -> float:
        """On the judges, as if those that are not `free` lay outside, and with Bonferroni's weighted correction."""
        flags, counted = flagged[self.judges], free[self.judges]
        if (sharp := fisher(self.inside[self.judges] & counted, flags)) > FALSE_ALARMS:
            return 1.0
        graded = _tail(self.depth[self.judges] * counted, flags)
        return max(min(sharp / _SHARP_SHARE, graded / (1 - _SHARP_SHARE)), _SMALLEST_P) / self.share


class _Groups:
    """Turns what passed into groups that share no rows."""

    def __init__(self, points: Vectors, flagged: Mask, independent: Ids, splits: Sequence[_Split]) -> None:
        self._points, self._flagged, self._independent, self._splits = points, flagged, independent, splits
        self.free = np.ones(len(points), bool)
        self.confirmed: list[Confirmed] = []

    def add(self, hits: Ids, p_value: float, rivals: Sequence[Ids] = ()) -> None:
        """Each row is in or out by the region that the other parts draw around those of `hits` that they hold.

        Args:
            rivals: The flagged rows of all that passed. The region does not stretch to take in another's.
        """
        from scipy.stats import binom

        inside, flagged = np.zeros(len(self._points), bool), self._flagged & self.free
        for rival in rivals:
            if len(own := np.setdiff1d(rival, hits)) > _MOSTLY_NEW * len(rival):
                flagged[own] = False
        for number, (finders, judges) in enumerate(self._splits):
            if (among := np.isin(finders, hits) & flagged[finders]).any():
                region = around(self._points[finders], flagged[finders], among, FINAL_SLACK)
                rows = judges if number else slice(None)  # the first also decides for the rows that are in no part
                inside[rows] = self._points[rows] @ region.direction >= region.least
        inside &= self.free
        held_out = self._independent[inside[self._independent]]
        notable = notable_rate(self._flagged[self._independent], len(held_out))
        if binom.sf(self._flagged[held_out].sum() - 1, len(held_out), notable) <= _DOUBT:
            self.confirmed.append(Confirmed(np.flatnonzero(inside), held_out, p_value))
            self.free &= ~inside


def confirmed_regions(points: Vectors, flagged: Mask, independent: Ids, gold: Ids) -> tuple[list[Confirmed], int]:
    """The groups that pass, and the number of regions that were proposed.

    Args:
        independent: The rows that may propose and judge, in a random order. The others only fall into groups.
        gold: A number for each row's gold label.
    """
    part = np.empty(len(independent), int)
    part[np.argsort(flagged[independent], kind="stable")] = np.arange(len(independent)) % PARTS
    splits = [_Split(_sample(flagged, independent[part != i]), independent[part == i]) for i in range(PARTS)]
    groups = _Groups(points, flagged, independent, splits)

    proposed = [candidate for split in splits for candidate in _candidates(points, flagged, gold, *split)]
    alone = {candidate: candidate.p_value(flagged, groups.free) for candidate in proposed}
    proposed.sort(key=lambda candidate: (alone[candidate], -candidate.evidence))
    passed = {one: np.flatnonzero(one.inside & flagged) for one in proposed if alone[one] <= FALSE_ALARMS}
    for candidate, hits in passed.items():
        # Every part finds a strong region, and the fringe of another part's version is no group of its own.
        if groups.free[hits].mean() <= _HALF_NEW:
            continue
        if (p_value := max(alone[candidate], candidate.p_value(flagged, groups.free))) <= FALSE_ALARMS:
            groups.add(hits, p_value, list(passed.values()))

    rest, untried = _sample(flagged, independent[groups.free[independent]]), np.ones(len(points), bool)
    for rows, p_value in crowded(points, flagged, rest, FALSE_ALARMS * _NEIGHBOURHOODS_SHARE)[0]:
        hits = rows[flagged[rows]]
        if (untried[hits] & groups.free[hits]).mean() >= _MOSTLY_NEW:
            untried[hits] = False
            groups.add(hits, p_value / _NEIGHBOURHOODS_SHARE)
    return groups.confirmed, len(proposed)


def narrowed(region: Confirmed, predictions: Sequence[str], flagged: Mask, independent: Ids) -> Confirmed:
    """Where nearly all of a region's errors go one way, its rows with that prediction, if that is clearly better."""
    hits = region.held_out[flagged[region.held_out]]
    ((usual, count),) = Counter(predictions[row] for row in hits).most_common(1)
    rows, held_out = (own[[predictions[row] == usual for row in own]] for own in (region.rows, region.held_out))
    gain = _evidence(flagged, independent, held_out) - _evidence(flagged, independent, region.held_out)
    return Confirmed(rows, held_out, region.p_value) if count >= 0.9 * len(hits) and gain >= _COMPOUND else region


def with_slices(regions: list[Confirmed], slices: Sequence[Slice], flagged: Mask, independent: Ids) -> list[Confirmed]:
    """The slices that pass, and the regions that are more than a blurred copy of one. They share no rows."""
    free, kept = np.ones(len(flagged), bool), []
    alone = _passing(slices, flagged, independent, free)
    expected = np.full(len(flagged), flagged[independent].mean())
    for one in alone:
        expected[one.rows] = flagged[one.held_out].mean()
    for region in regions:
        rows, evidence = region.held_out, _evidence(flagged, independent, region.held_out)
        rivals = [one for one in alone if np.isin(rows[flagged[rows]], one.rows).mean() >= 1 / 3]
        added = likelihood_ratio(int(flagged[rows].sum()), len(rows), min(expected[rows].mean(), 0.999))
        # A plain rule wins a close contest. One that needs a prediction too has had many more tries, and loses it.
        margins = [-_ADDED if one.slice and one.slice.is_compound else _COMPOUND for one in rivals]
        bars = [
            _evidence(flagged, independent, one.held_out) + margin for one, margin in zip(rivals, margins, strict=True)
        ]
        if added >= _ADDED or evidence > max(bars, default=-np.inf):
            kept.append(region)
            free[region.rows] = False
    return kept + (_passing(slices, flagged, independent, free) if kept else alone)


def near_misses(
    points: Vectors, slices: Sequence[Slice], flagged: Mask, independent: Ids, rate: float
) -> tuple[list[Confirmed], int | None]:
    """For a table with no group: the likeliest candidates, and the fewest similar rows that pass at this `rate`."""
    rows = _sample(flagged, independent)
    neighbourhoods, needed = crowded(points, flagged, rows, 1)
    # A neighbourhood's p-value is against the best of each shuffle, and so is comparable with a corrected one.
    ranked = [Confirmed(own, own, min(p_value / _NEIGHBOURHOODS_SHARE, 1)) for own, p_value in neighbourhoods]
    for one in slices:
        if (p_value := _slice_p_value(one.inside, flagged, independent, len(slices))) < 1:
            ranked.append(Confirmed(np.flatnonzero(one.inside), independent[one.inside[independent]], p_value, one))
    candidates, free = list[Confirmed](), np.ones(len(flagged), bool)
    for candidate in sorted(ranked, key=lambda one: one.p_value):
        hits = candidate.rows[flagged[candidate.rows]]
        if len(candidates) < _CANDIDATES and len(hits) > 2 and free[hits].mean() >= _MOSTLY_NEW:
            candidates.append(candidate)
            free[hits] = False
    size = max(int(np.ceil(needed / likelihood_ratio(rate, 1, flagged[rows].mean()))), int(_SIZES[0]))
    return candidates, size if 2 * size <= len(rows) else None


def _passing(slices: Sequence[Slice], flagged: Mask, independent: Ids, free: Mask) -> list[Confirmed]:
    """The best slice first. Each must pass on all rows, and again on the `free` rows that better ones leave."""
    found, free = list[Confirmed](), free.copy()
    p_values = {one: _slice_p_value(one.inside, flagged, independent, len(slices)) for one in slices}
    left = [one for one in slices if p_values[one] <= FALSE_ALARMS]
    while True:
        rows = independent[free[independent]]
        left = [one for one in left if _slice_p_value(one.inside, flagged, rows, len(slices)) <= FALSE_ALARMS]
        worth = {one: _evidence(flagged, rows, rows[one.inside[rows]]) - _COMPOUND * one.is_compound for one in left}
        if not left or worth[best := max(left, key=worth.__getitem__)] <= 0:
            return found
        found.append(Confirmed(np.flatnonzero(best.inside & free), rows[best.inside[rows]], p_values[best], best))
        free &= ~best.inside


def _slice_p_value(inside: Mask, flagged: Mask, rows: Ids, tests: int) -> float:
    flags, own = flagged[rows], inside[rows]
    if not own.any() or flags[own].mean() <= flags.mean():
        return 1.0
    return max(fisher(own, flags), _SMALLEST_P) * tests / _SLICES_SHARE


def _evidence(flagged: Mask, rows: Ids, inside: Ids) -> float:
    """That the rows `inside`, which are among `rows`, are flagged notably more often than the others."""
    return float(likelihood_ratio(int(flagged[inside].sum()), len(inside), notable_rate(flagged[rows], len(inside))))


def _sample(flagged: Mask, rows: Ids) -> Ids:
    return rows[np.cumsum(flagged[rows]) <= _MOST_FLAGGED][:_MOST_ROWS]


def _candidates(points: Vectors, flagged: Mask, gold: Ids, finders: Ids, judges: Ids) -> list[_Candidate]:
    regions, candidates = propose(points[finders], flagged[finders], gold[finders]), []
    for region in regions:
        margin = points @ region.direction - region.least
        inside = margin >= 0
        inside[finders] = region.inside
        depth = np.rint(np.clip(margin / (_BAND * max(margin.std(), 1e-6)) + 0.5, 0, 1) * _STEPS).astype(np.int8)
        share = region.evidence**2 / sum(other.evidence**2 for other in regions) * _REGIONS_SHARE / PARTS
        candidates.append(_Candidate(inside, depth, judges, region.evidence, share))
    return candidates


def fisher(inside: Mask, flagged: Mask) -> float:
    """Fisher's exact test, one-sided: the chance of so many flagged rows inside, were they spread at random."""
    from scipy.stats import hypergeom

    return float(hypergeom.sf((inside & flagged).sum() - 1, len(flagged), flagged.sum(), inside.sum()))


def _tail(depth: NDArray[np.int8], flagged: Mask) -> float:
    """The chance of so large a sum of the flagged rows' depths, were every row as likely to be flagged as any other."""
    from scipy.signal import convolve
    from scipy.stats import binom

    sums = np.ones(1)
    for step, count in enumerate(np.bincount(depth).tolist()[1:], 1):
        of_step = np.zeros(step * count + 1)
        of_step[::step] = binom.pmf(np.arange(count + 1), count, flagged.mean())
        sums = convolve(sums, of_step)
    return float(sums[depth[flagged].sum(dtype=int) :].sum())


def crowded(points: Vectors, flagged: Mask, rows: Ids, level: float) -> tuple[list[tuple[Ids, float]], float]:
    """The rows and the p-value of each neighbourhood that passes at `level`, strongest first. They overlap.

    Beside them is the log-likelihood ratio that a neighbourhood needs to become a group.

    Args:
        rows: Those that take part, in a random order.
    """
    own, sizes = flagged[rows], _SIZES[len(rows) >= 2 * _SIZES]
    if not len(sizes) or not own.any():
        return [], 0.0
    nearest = _neighbours(points[rows], int(sizes[-1]))
    shuffled = np.random.default_rng(0).permuted(np.tile(own, (SHUFFLES, 1)), axis=1)
    flags = np.column_stack([own, shuffled.T]).astype(np.uint8, order="C")

    counts, observed, most = np.zeros((len(nearest), SHUFFLES + 1), np.uint8), [], []
    for size, column in enumerate(nearest.T, 1):
        counts += flags[column]
        if size in sizes:
            observed.append(counts[:, 0].astype(int))
            most.append(counts[:, 1:].max(axis=0).astype(int))
    ratios = likelihood_ratio(np.column_stack(observed), sizes, own.mean())
    by_chance = np.sort(likelihood_ratio(np.column_stack(most), sizes, own.mean()).max(axis=1))
    best, best_sizes = ratios.max(axis=1), sizes[ratios.argmax(axis=1)]
    p_values = (SHUFFLES + 1 - np.searchsorted(by_chance, best)) / (SHUFFLES + 1)
    order = np.argsort(-best, kind="stable")
    passed = [(rows[nearest[i, : best_sizes[i]]], float(p_values[i])) for i in order if p_values[i] <= level]
    return passed, float(np.quantile(by_chance, 1 - FALSE_ALARMS * _NEIGHBOURHOODS_SHARE))


def _neighbours(points: Vectors, count: int) -> Ids:
    """For each centre, its `count` nearest points, nearest first."""
    import torch

    everyone, nearest = torch.from_numpy(points), []
    for starts in torch.split(everyone[:_CENTRES], _CENTRES_AT_ONCE):
        centres = everyone[(starts @ everyone.T).topk(_AVERAGED).indices].sum(dim=1)
        nearest.append((centres @ everyone.T).topk(count).indices)
    return torch.cat(nearest).numpy()
