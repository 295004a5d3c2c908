"""Regions of the hidden space in which flagged rows (errors, or uncertain predictions) are unusually common.

A region is all that lies far enough along a direction. Ward's clustering of the flagged rows offers the directions,
and Kulldorff's (1997) scan statistic, a log-likelihood ratio, chooses each one's edge. What is found here is only a
guess until other rows have tested it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.scoring.vote import Floats, Ids

Mask = NDArray[np.bool_]

# What a region must add to the log-likelihood ratio to be proposed, or to be kept apart from another.
COST = 2.0
# The best-fitting edge ends on a flagged row and is too tight for new rows. It widens until this much is lost:
# more for a region that is yet to be tested, where a missed error costs power, than for a group that people will read.
SLACK, FINAL_SLACK = 3.0, 1.0
# A region is held against this many times the odds of the rest. Otherwise a wide and barely worse one, which tells a
# reader nothing, outweighs the sharp ones inside it.
_NOTABLE_ODDS = 2.0
# What different gold labels add to the squared distance of two flagged rows, which is 2 for unrelated ones.
_OTHER_GOLD = 1.0
# A direction leans this far away from the mean of so many of the nearest rows that are not flagged (Rocchio's rule).
_LEAN, _NEAREST_OTHERS = 0.3, 60
# A region is split into parts that each have this much evidence, if the cosine of their directions is below this.
_STRONG, _UNRELATED = 10.0, 0.35
_SCANNED_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class Region:
    """A point is in it if its dot product with `direction` reaches `least`. `inside` says so of the rows searched."""

    direction: Vectors
    least: float
    inside: Mask
    evidence: float


def propose(points: Vectors, flagged: Mask, gold: Ids) -> list[Region]:
    """The regions that best account for the flagged rows, strongest first.

    `gold` numbers the rows' gold labels. It only guides the search: a wrong gold label is itself an error, so a region
    that was defined by gold would pass the test on label noise alone.
    """
    from scipy.cluster.hierarchy import linkage
    from sklearn.metrics import euclidean_distances

    seeds = np.flatnonzero(flagged)
    if not 2 < len(seeds) < len(points):
        return []
    squared = euclidean_distances(points[seeds], squared=True) + _OTHER_GOLD * (gold[seeds, None] != gold[seeds])
    merges = linkage(np.sqrt(squared[np.triu_indices(len(seeds), 1)]), "ward")[:, :2].astype(int)
    clusters = np.eye(2 * len(seeds) - 1, len(seeds), dtype=bool)
    for node, (left, right) in enumerate(merges, len(seeds)):
        clusters[node] = clusters[left] | clusters[right]

    nodes = np.flatnonzero(clusters.sum(axis=1) > 2)
    regions = dict(zip(nodes.tolist(), _scan(points, flagged, clusters[nodes]), strict=True))

    # Up the tree, each cluster either stands as one region or leaves its rows to the regions of its two parts.
    chosen: list[list[Region]] = [[] for _ in seeds]
    for node, (left, right) in enumerate(merges, len(seeds)):
        choices = ([regions[node]] if node in regions else [], chosen[left] + chosen[right])
        chosen.append(max((_worthwhile(choice, flagged) for choice in choices), key=lambda choice: choice[0])[1])
    return _worthwhile([part for region in chosen[-1] for part in _taken_apart(points, flagged, region)], flagged)[1]


def around(points: Vectors, flagged: Mask, among: Mask, slack: float = SLACK) -> Region:
    """The best region about the mean of the flagged rows `among` these, of which there must be one."""
    (region,) = _scan(points, flagged, among[flagged][None], slack)
    return region


def notable_rate(flagged: Mask, rows: Ids | int) -> Floats:
    """About the rate that a region of so many rows has, if its odds are `_NOTABLE_ODDS` times those of the rest."""
    rate, odds = flagged.mean(), _NOTABLE_ODDS / (1 + (_NOTABLE_ODDS - 1) * rows / len(flagged))
    return np.asarray(odds * rate / (1 - rate + odds * rate))


def likelihood_ratio(hits: Ids | float, rows: Ids | float, base_rate: Floats | float) -> Floats:
    """How much likelier, in logarithms, `hits` of `rows` are at their own rate than at a lower `base_rate`."""
    from scipy.special import rel_entr

    rate = np.maximum(hits / np.maximum(rows, 1), base_rate)
    return np.asarray(rows * (rel_entr(rate, base_rate) + rel_entr(1 - rate, 1 - base_rate)))


def _scan(points: Vectors, flagged: Mask, clusters: Mask, slack: float = SLACK) -> Iterable[Region]:
    """The best region around each cluster, which is a mask over the flagged rows."""
    sizes, others = np.arange(1, len(points) // 2 + 1), min(_NEAREST_OTHERS, int((~flagged).sum()))
    notable = notable_rate(flagged, sizes)
    for some in np.split(clusters, range(_SCANNED_AT_ONCE, len(clusters), _SCANNED_AT_ONCE)):
        members = np.zeros((len(some), len(points)), bool)
        members[:, flagged] = some
        centres, closeness = _means(points, members)
        unflagged = np.where(flagged, -np.inf, closeness)
        away, likeness = _means(points, unflagged >= np.partition(unflagged, -others, axis=1)[:, -others, None])
        for direction, row in zip(centres - _LEAN * away, closeness - _LEAN * likeness, strict=True):
            nearest = np.argsort(-row)[: len(sizes) + 1]
            ratios = likelihood_ratio(np.cumsum(flagged[nearest[:-1]]), sizes, notable)
            best = float(ratios.max())
            last = np.flatnonzero(ratios >= best - min(slack, abs(best) / 4))[-1]
            least = float(row[nearest[last : last + 2]].mean())
            yield Region(direction, least, row >= least, best)


def _means(points: Vectors, members: Mask) -> tuple[Vectors, Vectors]:
    """The mean of each set of points, and every point's dot product with it. A member is left out of its own mean."""
    sums, counts = members.astype(np.float32) @ points, members.sum(axis=1, keepdims=True, dtype=np.float32)
    return sums / counts, (sums @ points.T - members) / np.maximum(counts - members, 1)


def _taken_apart(points: Vectors, flagged: Mask, region: Region) -> list[Region]:
    """One wide region can enclose faults that have nothing in common, and each of those deserves its own name."""
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.metrics.pairwise import cosine_similarity

    hits = np.flatnonzero(region.inside & flagged)
    if region.evidence < 2 * _STRONG or len(hits) < 6:
        return [region]
    sides = AgglomerativeClustering(2).fit_predict(points[hits])
    if np.bincount(sides).min() < 3:
        return [region]
    parts = []
    for side in (0, 1):
        own = flagged.copy()
        own[hits[sides != side]] = False
        parts.append((own, around(points, own, region.inside)))
    (_, first), (_, second) = parts
    related = cosine_similarity([first.direction], [second.direction]).item() > _UNRELATED
    if related or min(first.evidence, second.evidence) < _STRONG:
        return [region]
    return [piece for own, part in parts for piece in _taken_apart(points, own, part)]


def _worthwhile(regions: list[Region], flagged: Mask) -> tuple[float, list[Region]]:
    """The regions that pay their cost on the rows that stronger ones leave, and what they gain together."""
    free, total, kept = np.ones(len(flagged), bool), 0.0, []
    for region in sorted(regions, key=lambda region: -region.evidence):
        if region.evidence <= COST:
            break
        rows = region.inside & free
        hits, size = int(np.count_nonzero(rows & flagged)), int(np.count_nonzero(rows))
        if (gain := float(likelihood_ratio(hits, size, notable_rate(flagged, size))) - COST) > 0:
            total, free = total + gain, free & ~rows
            kept.append(region)
    return total, kept
