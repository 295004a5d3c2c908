"""Regions of similar rows in which flagged rows (errors, or uncertain predictions) are more common than by chance.

Two permutation tests find them. The first is Kulldorff's (1997) scan over neighbourhoods that are drawn from the texts
alone: the best one must beat the best one of the shuffled flags. The second finds what is too wide or too diffuse for
that: Goeman's (2004) global test of a regression of the flags on the points, which needs only the flagged rows' mean.

What passes is then given its extent. Each edge that could be drawn is weighted by how well it accounts for the flags,
which gives every row a chance of being a member.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import bdtrc, rel_entr, softmax

from knn_pipeline.analysis.discovery.results import GroupKind, Rule
from knn_pipeline.scoring.vote import Floats, Ids, Vectors

Mask = NDArray[np.bool_]

# The chance that rows flagged at random give any group at all is at most this. The three tests share it.
FALSE_ALARMS = 0.05
_NEIGHBOURHOODS_SHARE, _REGRESSION_SHARE, SLICES_SHARE = 0.4, 0.4, 0.2
SHUFFLES = 399
# A larger table is searched on a sample with so many flagged rows and others, so that the cost stays linear.
_MOST_FLAGGED, _MOST_OTHERS = 2_500, 7_500
# A neighbourhood is the rows from which a short random walk on the graph of nearest rows most often reaches one row.
_STARTS, _NEAREST, _STEPS, _STAYING = 1_500, 12, 5, 0.2
_SIZES = np.array([8, 12, 18, 27, 40, 60, 90, 135, 200])
_RIDGE, _LARGEST_SHARE = 8.0, 0.6
# A neighbourhood goes before the regression if it adds this much log-likelihood to what the other rows predict for it.
_STANDS_OUT = 14.0
# A region is held against this many times the odds of the rest. Otherwise a wide and barely worse one, which tells a
# reader nothing, outweighs the sharp ones inside it. It is dropped unless it exceeds them with a p-value of `_DOUBT`.
_NOTABLE_ODDS, _DOUBT = 2.0, 0.2
# Likelihoods are tempered, since no edge on offer is just the true one. A row is a member from a chance of `_MEMBER`.
_TEMPERATURE, _MEMBER = 2.0, 0.4
_AT_ONCE = 250


@dataclass(frozen=True, eq=False)
class Found:
    """Some rows of a table. Those that are `counted` for the rate are independent, and not in it by their own flag.

    All but regions have a `name`. `rule` is None where other texts cannot be held to it, as with a column's value.
    """

    kind: GroupKind
    inside: Mask
    counted: Ids
    p_value: float = 1.0
    name: str | None = None
    rule: Rule | None = None
    is_compound: bool = False


class _Test(NamedTuple):
    """The outcome in one space. `seed` is the best neighbourhood, and is None for the regression."""

    p_value: float
    kind: GroupKind
    seed: Ids | None = None
    added: float = 0.0


class Search:
    """The regions of one table.

    Args:
        spaces: The rows as points, for each kind of region.
        independent: The rows that take part, in a random order. The others go with the nearest of these.
    """

    def __init__(self, spaces: Mapping[GroupKind, Vectors], flagged: Mask, independent: Ids) -> None:
        flags = flagged[independent]
        kept = np.where(flags, np.cumsum(flags) <= _MOST_FLAGGED, np.cumsum(~flags) <= _MOST_OTHERS)
        self._flagged, self._independent = flagged, independent
        self._sample = np.random.default_rng(0).permutation(independent[kept])
        self._spaces = {kind: _Space(kind, points, flagged, self._sample) for kind, points in spaces.items()}
        self.tried = len(spaces) * min(len(self._sample), _STARTS)

    def regions(self) -> Iterator[Found]:
        """Those that pass, and after them the best other neighbourhoods. They share no rows."""
        free, regressed = np.ones(len(self._flagged), bool), list(self._spaces.values())
        level = FALSE_ALARMS / len(self._spaces)
        while 0 < self._flagged[self._sample][left := free[self._sample]].sum() < left.sum():
            tests = [space.best_neighbourhood(left) for space in self._spaces.values()]
            test = min(tests, key=lambda one: (one.p_value, -one.added))
            if regressed and (test.p_value > level or test.added < _STANDS_OUT):
                if (wide := min(space.regression(left) for space in regressed)).p_value <= level:
                    test = wide
                else:
                    regressed = []
            inside = counted = seed = np.isin(
                np.arange(len(free)), [] if test.seed is None else self._sample[test.seed]
            )
            if test.p_value <= level:
                inside, counted = (rows & free for rows in self._spaces[test.kind].extent(left, test.seed))
            rows = self._independent[counted[self._independent]]
            notable = notable_rate(self._flagged[self._independent], len(rows))
            if test.p_value > level or bdtrc(self._flagged[rows].sum() - 1, len(rows), notable) <= _DOUBT:
                yield Found(test.kind, inside, rows, min(test.p_value * len(self._spaces), 1))
                free &= ~inside
            elif test.seed is None:
                regressed = []
            free &= ~seed

    def detectable_rows(self, rate: float) -> int | None:
        """About the fewest similar rows that pass at this rate, or None if the table is too small for any."""
        level = FALSE_ALARMS * _NEIGHBOURHOODS_SHARE / len(self._spaces)
        needed = np.quantile(self._spaces["similar"].by_chance, 1 - level)
        size = max(np.ceil(needed / likelihood_ratio(rate, 1, self._flagged[self._independent].mean())), _SIZES[0])
        return int(size) if 2 * size <= len(self._sample) else None


class _Space:
    """The sample's points. Masks and positions here are over the sample, in which earlier groups leave rows `free`."""

    def __init__(self, kind: GroupKind, points: Vectors, flagged: Mask, sample: Ids) -> None:
        self._kind, self._flags, self._sample, self._points = kind, flagged[sample], sample, (own := points[sample])
        self._similarities, self._nearest = _nearest(points, own)
        self._graph, self._sizes = _graph(self._nearest[sample, 1:]), _SIZES[len(sample) >= 2 * _SIZES]
        self._neighbourhoods = _walks(self._graph, int(self._sizes[-1]))
        self._solved = np.linalg.solve(own.T @ own + _RIDGE * np.eye(own.shape[1], dtype=np.float32), own.T)
        self._leverage = np.einsum("ij,ji->i", own, self._solved)

        shuffled, most = _shuffled(self._flags).astype(np.uint8, order="C"), []
        counts = np.zeros((len(self._neighbourhoods), SHUFFLES), np.uint8)
        for size, column in enumerate(self._neighbourhoods.T, 1):
            counts += shuffled[column]
            if size in self._sizes:
                most.append(counts.max(axis=0))
        self.by_chance = likelihood_ratio(np.column_stack(most), self._sizes, self._flags.mean()).max(axis=1)

    def best_neighbourhood(self, free: Mask) -> _Test:
        hits, rows = (own[self._neighbourhoods].cumsum(1)[:, self._sizes - 1] for own in (self._flags & free, free))
        ratios = likelihood_ratio(hits, rows, rate := self._flags[free].mean())
        best, size = np.unravel_index(np.where(rows > 0, ratios, -1).argmax(), ratios.shape)
        seed, others = self._neighbourhoods[best, : self._sizes[size]], free.copy()
        seed, others[seed] = seed[free[seed]], False
        expected = rate + self._predicted(self._flags.astype(float), others)[seed].mean()
        added = likelihood_ratio(hits[best, size], len(seed), np.clip(expected, rate, 0.999))
        return _Test(_p_value(ratios.max(), self.by_chance) / _NEIGHBOURHOODS_SHARE, self._kind, seed, float(added))

    def regression(self, free: Mask) -> _Test:
        flags = self._flags[free]
        values = (np.column_stack([flags, _shuffled(flags)]) - flags.mean()).astype(np.float32)
        fits = ((self._points[free].T @ values) ** 2).sum(axis=0)
        return _Test(_p_value(fits[0], fits[1:]) / _REGRESSION_SHARE, self._kind)

    def extent(self, free: Mask, seed: Ids | None) -> tuple[Mask, Mask]:
        """Over all the table's rows: the region around `seed` or along the regression, and those of it that count."""
        if seed is None:
            chances = self._along(self._with_flags(self._along(self._flags.astype(float), free), free, 1), free)
        else:
            chances = self._average(self._neighbourhoods[np.isin(self._neighbourhoods[:, :3], seed).any(axis=1)], free)
        # Each row's own flag had a part in its chance, which is taken out again.
        by_others = self._with_flags(chances, free, -1 / _TEMPERATURE)
        if seed is not None:
            by_others = (by_others + self._graph @ self._with_flags(chances, free, 1)) / 2
        counted = np.average(by_others[self._nearest], 1, 1 / (1.001 - self._similarities)) >= _MEMBER
        counted[self._sample] = by_others >= _MEMBER
        members = self._with_flags(by_others, free, 1) >= _MEMBER
        return counted | (members[self._nearest[:, 0]] & (self._similarities[:, 0] > 0.99)), counted

    def _along(self, values: Floats, free: Mask) -> Floats:
        """`_average` of the rows in the order of a regression on these values."""
        ranking = np.argsort(-self._predicted(values, free))
        return self._average(ranking[free[ranking]][None, : int(_LARGEST_SHARE * free.sum())], free)

    def _average(self, rankings: Ids, free: Mask) -> Floats:
        """Each row's chance of lying before the edge, over all cuts of these rankings."""
        hits, rows = (self._flags & free)[rankings].cumsum(axis=1), free[rankings].cumsum(axis=1)
        ratios = likelihood_ratio(hits, rows, notable_rate(self._flags[free], rows))
        weights = softmax(ratios / _TEMPERATURE - np.log(np.arange(rankings.shape[1]) + 1))
        before = weights[:, ::-1].cumsum(axis=1)[:, ::-1]
        return np.where(free, np.bincount(rankings.ravel(), before.ravel(), len(free)), 0.0)

    def _with_flags(self, chances: Floats, free: Mask, power: float) -> Floats:
        """Bayes' rule: the rows' chances of being members, once each one's own flag has counted to this power."""
        chances = chances.clip(0.002, 0.98) * free
        inside, outside = ((own @ self._flags + 1) / (own.sum() + 2) for own in (chances, free - chances))
        odds = chances / (1 - chances) * np.where(self._flags, inside / outside, (1 - inside) / (1 - outside)) ** power
        return np.asarray(odds / (1 + odds))

    def _predicted(self, values: Floats, known: Mask) -> Floats:
        """How far above the mean a ridge regression puts each row, from the values of the other `known` rows."""
        values = ((values - values[known].mean()) * known).astype(np.float32)
        fitted = self._points @ (self._solved @ values)
        return np.asarray((fitted - self._leverage * values) / (1 - self._leverage))


def notable_rate(flagged: Mask, rows: Ids | int) -> Floats:
    """About the rate that a region of so many rows has, if its odds are `_NOTABLE_ODDS` times those of the rest."""
    rate, odds = flagged.mean(), _NOTABLE_ODDS / (1 + (_NOTABLE_ODDS - 1) * rows / len(flagged))
    return np.asarray(odds * rate / (1 - rate + odds * rate))


def likelihood_ratio(hits: Ids | float, rows: Ids | float, base_rate: Floats | float) -> Floats:
    """How much likelier, in logarithms, `hits` of `rows` are at their own rate than at a lower `base_rate`."""
    rate = np.maximum(hits / np.maximum(rows, 1), base_rate)
    return np.asarray(rows * (rel_entr(rate, base_rate) + rel_entr(1 - rate, 1 - base_rate)))


def _shuffled(flags: Mask) -> Mask:
    return np.random.default_rng(0).permuted(np.tile(flags, (SHUFFLES, 1)), axis=1).T


def _p_value(observed: float, by_chance: Floats) -> float:
    return float((1 + (by_chance >= observed).sum()) / (1 + len(by_chance)))


def _nearest(points: Vectors, among: Vectors) -> tuple[Vectors, Ids]:
    """For each point, the similarities and the positions of the nearest `among` these, nearest first."""
    stored = torch.from_numpy(among).T
    found = [(some @ stored).topk(_NEAREST + 1) for some in torch.split(torch.from_numpy(points), _AT_ONCE)]
    return torch.cat([one.values for one in found]).numpy(), torch.cat([one.indices for one in found]).numpy()


def _graph(nearest: Ids) -> csr_array:
    """The chances of a step from each row to each other. Nearer neighbours weigh more, and links go both ways."""
    rows, ranks = np.indices(nearest.shape).reshape(2, -1)
    links = csr_array((1 / (ranks + 3), (rows, nearest.ravel())), (len(nearest),) * 2, np.float32)
    links = links + links.T
    return csr_array(links / links.sum(axis=1)[:, None])


def _walks(graph: csr_array, size: int) -> Ids:
    """For each start, the `size` rows from which a walk is likeliest to end there, likeliest first."""
    count, found = graph.shape[0], []
    for first in range(0, min(count, _STARTS), _AT_ONCE):
        chances = np.eye(count, min(_AT_ONCE, count - first), -first, np.float32)
        for _ in range(_STEPS):
            chances = _STAYING * chances + (1 - _STAYING) * (graph @ chances)
        found.append(torch.from_numpy(chances).T.topk(size).indices)
    return torch.cat(found).numpy()
