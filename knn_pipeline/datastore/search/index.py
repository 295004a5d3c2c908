"""One searchable space: the keys of one or several representations, perhaps projected, with the index over them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from knn_pipeline.datastore.search.exact import QUERY_BLOCK, ExactSearch, Neighbors, fits_on, key_hashes, rerank
from knn_pipeline.datastore.search.graph import Graph, candidates_for, load_faiss, why_no_faiss
from knn_pipeline.datastore.search.identity import RowIdentity, pair_hashes
from knn_pipeline.datastore.search.keys import Keys, StoredKeys, Vectors, joined_keys, joined_vectors
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.matmul import wide_product
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import IndexChoice, Representation

logger = logging.getLogger(__name__)

EXACT_UP_TO_ROWS = 20_000
_LOWEST_AUTO_RECALL = 0.98
_MOST_OWN_ROWS_FOR_GRAPH = 64


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A projection: `(vector − centre) @ matrix`, which with `unit_length` is then scaled to length 1."""

    centre: Vectors
    matrix: Vectors
    unit_length: bool = False

    @cached_property
    def _wide(self) -> Floats:
        return self.matrix.astype(np.float64, order="C")

    def __call__(self, vectors: Vectors) -> Vectors:
        points = self.unscaled(vectors)
        return np.asarray(points / _lengths(points) if self.unit_length else points, np.float32)

    def unscaled(self, vectors: Vectors) -> Floats:
        """Float64 products make the result independent of how many vectors come at once."""
        return wide_product(vectors - self.centre, self._wide)

    def pull_back(self, vectors: Vectors, gradient: Vectors | Floats) -> Vectors:
        """From a gradient with respect to `self(vectors)`, the gradient with respect to the (n, d) `vectors`."""
        if self.unit_length:
            lengths = _lengths(points := self.unscaled(vectors))
            gradient = (gradient - points * (points * gradient).sum(axis=1, keepdims=True) / lengths**2) / lengths
        return np.asarray(gradient @ self._wide.T, np.float32)


def _lengths(points: Floats) -> Floats:
    lengths = np.linalg.norm(points, axis=-1, keepdims=True)
    return np.where(lengths > 0, lengths, 1.0)


@dataclass(frozen=True, eq=False)
class Index:
    """`points` are the vectors between which distances are taken: the keys themselves, or their projection.

    A key is the vectors of `parts`, side by side. The FAISS file holds the points less `centre`. A projection is
    centred already, so there `centre` is zero.
    """

    parts: Mapping[Representation, StoredKeys]
    projection: LinearMap | None
    points: StoredKeys
    centre: Vectors
    graph: Graph | None

    @classmethod
    def build(
        cls, parts: Mapping[Representation, StoredKeys], projection: LinearMap | None, choice: IndexChoice, k: int
    ) -> "Index":
        keys = joined_keys(list(parts.values()))
        points = keys.stored() if projection is None else keys.mapped_by(projection)
        centre = points.sample_mean() if projection is None else np.zeros(points.dimension, np.float32)
        return cls(parts, projection, points, centre, None)._with_graph(choice, k)

    @property
    def representations(self) -> tuple[Representation, ...]:
        """What the encoder must give."""
        return tuple(self.parts)

    @property
    def representation(self) -> Representation:
        """The first of `representations`."""
        return self.representations[0]

    @cached_property
    def keys(self) -> Keys:
        return joined_keys(list(self.parts.values()))

    def holds(self, parts: Mapping[Representation, StoredKeys], projection: LinearMap | None) -> bool:
        """Whether this is the index of those very keys, under an equal projection."""
        mine, theirs = (
            [np.array(one.unit_length), one.centre, one.matrix] if one else [np.empty(0)]
            for one in (self.projection, projection)
        )
        return list(self.parts.items()) == list(parts.items()) and all(map(np.array_equal, mine, theirs))

    def keys_of(self, vectors: Mapping[Representation, Vectors]) -> Vectors:
        """From `Encoded.vectors`, the inputs' keys: what `project`, a search and a vote take."""
        return joined_vectors(vectors, self.representations)

    def extended(self, stored: Mapping[Representation, StoredKeys], choice: IndexChoice, k: int) -> "Index":
        """The index over more rows. `stored` holds its representations' keys, which start with the present ones."""
        grown = replace(self, parts={name: stored[name] for name in self.parts})
        if self.projection is None:
            points = grown.keys.stored()
        else:
            new = grown.keys.select(np.arange(len(self.keys), len(grown.keys)))
            points = self.points.extended(new.mapped_by(self.projection))
        return replace(grown, points=points)._with_graph(choice, k)

    def project(self, vectors: Vectors) -> Vectors:
        return vectors if self.projection is None else self.projection(vectors)

    def unscaled(self, vectors: Vectors, distances: Floats) -> Floats:
        """The (n,) squared distances as they would be if the inputs were not scaled to length 1, as the points are.

        Scaling hides how far an input lies from all stored rows, whose lengths are about 1 to begin with.
        """
        if self.projection is None or not self.projection.unit_length:
            return distances
        lengths = _lengths(self.projection.unscaled(vectors))[:, 0]
        return (lengths - 1) ** 2 + lengths * distances

    def _with_graph(self, choice: IndexChoice, k: int) -> "Index":
        graph = None
        if choice == "graph" or (choice == "auto" and len(self.points) > EXACT_UP_TO_ROWS):
            check_index_choice(choice)
            if load_faiss() is None:
                logger.warning("This datastore gets the exact index, which is slower. %s", why_no_faiss())
            else:
                logger.info("Indexing %s rows", f"{len(self.points):,}")
                graph = Graph.build(self.points, self.centre, k, self.graph)
        if graph is not None and graph.recall < _LOWEST_AUTO_RECALL:
            outcome = "The exact index is used instead." if choice == "auto" else "--index exact finds them all."
            logger.warning("A graph index finds only %.1f%% of these keys' neighbours. %s", 100 * graph.recall, outcome)
            graph = None if choice == "auto" else graph
        return replace(self, graph=graph)


def check_index_choice(choice: IndexChoice) -> None:
    if choice == "graph" and load_faiss() is None:
        raise KnnPipelineError(f'A graph index needs FAISS. {why_no_faiss()} Or pass index="exact" (--index exact).')


class Searcher:
    """Searches some of an index's rows, through its graph where that pays and exactly otherwise."""

    def __init__(self, index: Index, rows: Ids, identity: RowIdentity, device: torch.device) -> None:
        self._index, self._rows, self._identity, self._device = index, rows, identity, device
        self._whole = len(rows) == len(index.points)
        self._points: Keys = index.points if self._whole else index.points.select(rows)
        sparse = not self._whole and len(rows) <= max(EXACT_UP_TO_ROWS, len(index.points) // 10)
        usable = (
            index.graph is not None and not sparse and not fits_on(device, self._points) and (faiss := load_faiss())
        )
        self._graph = index.graph if usable else None
        self._filter = faiss.IDSelectorBatch(rows) if usable and not self._whole else None

    @cached_property
    def _exact(self) -> ExactSearch:
        return ExactSearch(self._points, self._identity if self._whole else self._identity[self._rows], self._device)

    def search(self, vectors: Vectors, k: int, leave_out: RowIdentity | None = None) -> Neighbors:
        """The nearest min(k, rows) stored rows to the keys of inputs (`Index.keys_of`)."""
        queries, k = self._index.project(vectors), min(int(k), len(self._rows))
        if (graph := self._graph) is None:
            return self._exactly(queries, k, leave_out)
        blocks = (slice(start, start + QUERY_BLOCK) for start in range(0, len(queries), QUERY_BLOCK))
        return Neighbors.joined((self._walk(graph, queries[b], k, leave_out and leave_out[b]) for b in blocks), k)

    def _walk(self, graph: Graph, queries: Vectors, k: int, leave_out: RowIdentity | None) -> Neighbors:
        found = Neighbors(np.full((len(queries), k), -1), np.full((len(queries), k), np.inf))
        own_rows = np.zeros(len(queries), np.int64) if leave_out is None else self._identity.count_matches(leave_out)
        walked = np.flatnonzero(own_rows <= _MOST_OWN_ROWS_FOR_GRAPH)
        if len(walked):
            count = candidates_for(k) + int(own_rows[walked].max())
            candidates = graph.propose(
                queries[walked] - self._index.centre, count, self._filter, len(self._rows) / len(self._identity)
            )
            if leave_out is not None:
                theirs, own = self._identity[candidates], leave_out[walked[:, None]]
                candidates[(theirs.plain_forms == own.plain_forms) | (theirs.groups == own.groups)] = -1
            found.rows[walked], found.distances[walked] = rerank(self._index.points, queries[walked], candidates, k)
        short = np.flatnonzero(found.rows[:, -1] < 0)
        if len(short):
            found.rows[short], found.distances[short] = self._exactly(queries[short], k, leave_out and leave_out[short])
        return found

    def _exactly(self, queries: Vectors, k: int, leave_out: RowIdentity | None) -> Neighbors:
        """Queries with an equal key, plain form and group have the same neighbours, and are searched for once."""
        whose = pair_hashes(leave_out.plain_forms, leave_out.groups) if leave_out else np.zeros(len(queries), np.int64)
        _, distinct, copies = np.unique(pair_hashes(whose, key_hashes(queries)), True, True)
        rows, distances = self._exact.search(queries[distinct], k, leave_out and leave_out[distinct]).among(self._rows)
        return Neighbors(rows[copies], distances[copies])
