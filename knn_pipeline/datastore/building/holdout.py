"""Holding rows out: which rows fit the settings, calibrate and are reported on, and their neighbours among the rest.

Rows are split by unit: all rows that near-copies or a group link (`RowIdentity.units`). So no text is ever on two
sides. A unit's place in the shuffle follows from its own hash, so it keeps it when other rows are added or removed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch

from knn_pipeline.datastore.building.projections import (
    MOST_ROWS_FOR_LDA,
    MOST_ROWS_FOR_WHITENING,
    fit_lda,
    fit_whitening,
)
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Keys, joined_keys
from knn_pipeline.datastore.storage.manifest import Settings
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Ids, Vectors
from knn_pipeline.types import Projection, Representation

CROSS_VALIDATE_UP_TO_ROWS = 2_000
MOST_HELD_OUT_ROWS = 3_000
FOLDS = 5

_ROWS_FOR_A_ROUGH_WHITENING = 4_000


@dataclass(frozen=True, eq=False)
class Split:
    """Each part lists rows in a shuffled order that keeps a unit's rows next to each other.

    `method` says how the quality is measured. After an edit that is on the "calibration rows", and `report` is unused.
    """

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
    calibration, rest = _take_units(rows, units, held_out)
    if len(rows) <= CROSS_VALIDATE_UP_TO_ROWS:
        return Split("cross-validation", rest, calibration, rows)
    report, train = _take_units(rest, units, held_out)
    return Split("held-out", train, calibration, report)


def shuffled(rows: Ids, units: Ids, seed: int) -> Ids:
    """The rows in a seeded order that keeps each unit together.

    Held-out rows are taken from the front, in whole units. So a unit with over a quarter of the rows goes last, where
    it cannot keep the small ones from being held out.
    """
    _, members, sizes = np.unique(units[rows], return_inverse=True, return_counts=True)
    return rows[np.lexsort((scrambled(units[rows], seed), sizes[members] > len(rows) // 4))]


def folds(units: Ids, count: int = FOLDS) -> list[Ids]:
    """Cut rows whose units lie next to each other into at most `count` runs of positions, between units."""
    bounds = _bounds(units)
    cuts = np.unique([bounds[np.abs(bounds - goal).argmin()] for goal in np.linspace(0, len(units), count + 1)])
    return np.split(np.arange(len(units)), cuts[1:-1])


def _take_units(rows: Ids, units: Ids, wanted: int) -> tuple[Ids, Ids]:
    """Cut off whole units near to `wanted` rows, leaving two units and half of the rows at the least."""
    bounds = _bounds(units[rows])[1:-2]
    bounds = bounds[bounds <= len(rows) // 2]
    cut = int(bounds[np.abs(bounds - wanted).argmin()]) if wanted and len(bounds) else 0
    return rows[:cut], rows[cut:]


def _bounds(units: Ids) -> Ids:
    return np.concatenate([[0], np.flatnonzero(units[1:] != units[:-1]) + 1, [len(units)]])


class KeySpace(NamedTuple):
    """The part of the settings that decides which rows are near each other."""

    representations: tuple[Representation, ...]
    projection: Projection
    fitted_to: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "KeySpace":
        return cls(settings.representations, settings.projection, settings.fitted_to)

    def settings(self, k: int, temperature: float) -> Settings:
        return Settings(
            **vars(self.representations[0]),
            k=k,
            temperature=temperature,
            projection=self.projection,
            fitted_to=self.fitted_to,
            joined=self.representations[1:],
        )


@dataclass(frozen=True, eq=False)
class TuningRows:
    """The pool of stored `rows` on which one label set is tuned, in the order of a `Split`.

    The other attributes cover all stored rows.

    Attributes:
        label_sets: Every label set of the datastore, since a projection may be fitted to a finer one than `name`.
        keys: Gives the vectors of some stored rows.
    """

    name: str
    rows: Ids
    label_sets: Mapping[str, Labels]
    identity: RowIdentity
    keys: Callable[[Representation, Ids], Keys]
    device: torch.device
    null_label: str | None = None
    _whitened: Callable[[Representation, Ids], Vectors] | None = None

    @property
    def labels(self) -> Labels:
        return self.label_sets[self.name]

    @property
    def units(self) -> Ids:
        return self.identity.units[self.rows]

    def of(self, rows: Ids) -> "TuningRows":
        return replace(self, rows=rows)

    def sample(self, rows: Ids) -> "TuningRows":
        """The pool of these rows. It and the pools made from it share one whitening, for `rough_neighbors`."""
        ordered = np.sort(rows)

        @cache
        def whitened(name: Representation) -> Vectors:
            vectors = self._vectors([name], ordered)
            fitted = fit_whitening(vectors[:: math.ceil(len(vectors) / _ROWS_FOR_A_ROUGH_WHITENING)])
            return (vectors - fitted.centre) @ fitted.matrix

        return replace(self, rows=rows, _whitened=lambda name, some: whitened(name)[np.searchsorted(ordered, some)])

    def without_units_of(self, rows: Ids) -> "TuningRows":
        return self.of(self.rows[~np.isin(self.units, self.identity.units[rows])])

    def projection_targets(self) -> list[str]:
        """This label set, and the others that label all of its rows and are not much coarser."""
        finer = (
            name
            for name, labels in self.label_sets.items()
            if len(labels.names) > len(self.labels.names) // 2 and (labels.ids[self.rows, 0] >= 0).all()
        )
        return list(dict.fromkeys([self.name, *finer]))

    def _vectors(self, representations: Sequence[Representation], rows: Ids) -> Vectors:
        return np.concatenate([self.keys(name, rows).take(np.arange(len(rows))) for name in representations], axis=1)

    def projection(self, space: KeySpace) -> LinearMap | None:
        parts = space.representations
        if space.projection == "whiten":
            return fit_whitening(self._vectors(parts, self.rows[:MOST_ROWS_FOR_WHITENING]), len(parts))
        if space.fitted_to is None:
            return None
        rows = self.rows[:MOST_ROWS_FOR_LDA]
        return fit_lda(self._vectors(parts, rows), self.label_sets[space.fitted_to].ids[rows])

    def neighbors(self, queries: Ids, space: KeySpace, projection: LinearMap | None, k: int) -> Neighbors:
        """For each stored row in `queries`, its nearest rows of the pool outside its own group and near-copies."""
        keys = joined_keys([self.keys(name, self.rows) for name in space.representations])
        vectors = self._vectors(space.representations, queries)
        if projection is not None:
            keys, vectors = keys.mapped_by(projection), projection(vectors)
        return self._search(keys, vectors, queries, k)

    def _search(self, keys: Keys, vectors: Vectors, queries: Ids, k: int) -> Neighbors:
        search = ExactSearch(keys, self.identity[self.rows], self.device)
        return search.search(vectors, k, self.identity[queries], settle=False).among(self.rows)

    def held_out_neighbors(self, count: int, space: KeySpace, k: int) -> Neighbors:
        """The neighbours of the pool's first `count` rows. A row never helps to fit the projection that it meets."""
        queries = self.rows[:count]
        if space.projection == "none":
            return self.neighbors(queries, space, None, k)
        # A whitening fitted on half the rows is nearly that of all, so two folds do. LDA loses more, and gets five.
        folds_of_all = 2 if space.projection == "whiten" else FOLDS
        parts = []
        for fold in folds(self.units[:count], math.ceil(folds_of_all * len(queries) / len(self.rows))):
            others = self.without_units_of(queries[fold])
            parts.append(
                self.neighbors(queries[fold], space, (others if len(others.rows) else self).projection(space), k)
            )
        return Neighbors.joined(parts, min(k, len(self.rows)))

    def rough_neighbors(self, count: int, space: KeySpace, k: int) -> Neighbors:
        """`held_out_neighbors`, with one whitening of each representation for all folds and combinations."""
        if space.projection != "whiten" or self._whitened is None:
            return self.held_out_neighbors(count, space, k)
        points = np.concatenate([self._whitened(name, self.rows) for name in space.representations], axis=1)
        points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
        return self._search(Keys([points]), points[:count], self.rows[:count], k)
