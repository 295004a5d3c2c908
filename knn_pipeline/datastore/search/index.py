"""One searchable space: the keys of one or several representations, perhaps projected, with the index over them.

Its FAISS file is an HNSW graph for large stores, and otherwise a flat index for readers who lack this package.
FAISS is imported only for a graph, and on macOS only on request: there it brings a second OpenMP runtime beside
torch's, which is reported to abort the process. It reads and writes buffers, never paths.
"""

import importlib
import logging
import math
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from knn_pipeline.datastore.search.exact import QUERY_BLOCK, ExactSearch, Neighbors, fits_on, key_hashes, rerank
from knn_pipeline.datastore.search.identity import RowIdentity, pair_hashes
from knn_pipeline.datastore.search.keys import Keys, StoredKeys, joined_keys, joined_vectors
from knn_pipeline.errors import DatastoreError, KnnPipelineError
from knn_pipeline.files.blob import Blob, Bytes
from knn_pipeline.matmul import wide_product
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.types import IndexChoice, Representation

FLAT_TAG, GRAPH_TAG, _GRAPH_POINTS_TAG = b"IxF2", b"IHNs", b"IxSQ"
# Recall is measured with stored points as queries, which is a little easier than with new inputs. This target leaves
# room for new inputs to reach 0.99.
TARGET_RECALL = 0.997
_BREADTHS = (64, 96, 128, 192, 256, 384, 512)
_NARROWEST_UP_TO_ROWS = 100_000
_PROBES = 500
_HEADER = struct.Struct("<4siq")
# Two unused fields, "is trained", and the metric.
_REST_OF_HEADER, _L2 = struct.Struct("<qq?i"), 1
# The entry point, the top level, the breadths of building and of searching, and an unused field.
_GRAPH_SETTINGS = struct.Struct("<5i")
# The type of the values, two unused fields, the dimension, a point's bytes, the trained values, and all points' bytes.
_QUANTIZER, _FLOAT16, _BFLOAT16 = struct.Struct("<i8x4Q"), 4, 7
logger = logging.getLogger(__name__)

EXACT_UP_TO_ROWS = 20_000
_LOWEST_AUTO_RECALL = 0.98
_MOST_OWN_ROWS_FOR_GRAPH = 64


def load_faiss() -> Any:
    """The module, or None where it is missing or turned off."""
    if (os.environ.get("KNN_PIPELINE_NO_FAISS") or str(int(sys.platform == "darwin"))) == "0":
        with suppress(ImportError):
            return importlib.import_module("faiss")
    return None


def why_no_faiss() -> str:
    if os.environ.get("KNN_PIPELINE_NO_FAISS", "") not in ("", "0"):
        return "FAISS is turned off by KNN_PIPELINE_NO_FAISS: unset it."
    if sys.platform != "darwin":
        return "FAISS is not installed: install faiss-cpu."
    return (
        "On macOS, FAISS may abort beside torch. To use it anyway, install faiss-cpu and set KNN_PIPELINE_NO_FAISS=0."
    )


def flat_index(points: Keys, centre: Vectors) -> Blob:
    """The bytes of a `faiss.IndexFlatL2` over the centred points."""

    def parts() -> Iterator[Bytes]:
        yield _HEADER.pack(FLAT_TAG, points.dimension, len(points))
        yield _REST_OF_HEADER.pack(1 << 20, 1 << 20, True, _L2) + struct.pack("<Q", len(points) * points.dimension)
        yield from ((chunk - centre).tobytes() for chunk in points.chunks())

    return Blob.spilled(parts())


def index_header(blob: Blob) -> tuple[bytes, int, int]:
    """The type tag, dimension and row count with which every FAISS file starts."""
    tag, dimension, rows = _HEADER.unpack_from(blob.data)
    if _REST_OF_HEADER.unpack_from(blob.data, _HEADER.size)[-1] != _L2:
        raise ValueError("the index does not measure Euclidean distance")
    return tag, dimension, rows


def check_graph(blob: Blob) -> None:
    """Raise a `ValueError` unless a search of this graph stays inside it. FAISS follows links in C++, on trust."""
    _, dimension, rows = index_header(blob)
    offset, arrays = _HEADER.size + _REST_OF_HEADER.size, []
    for dtype in ("<f8", "<i4", "<i4", "<i8", "<i4"):  # Each array follows its length.
        arrays.append(np.frombuffer(blob.data, dtype, struct.unpack_from("<Q", blob.data, offset)[0], offset + 8))
        offset += 8 + arrays[-1].nbytes
    # A row lies on the lowest `levels[row]` levels. Its links on level l are links[starts[row] + slots[l : l + 2]].
    level_chances, slots, levels, starts, links = arrays
    entry, top_level, *_ = _GRAPH_SETTINGS.unpack_from(blob.data, offset)
    if len(slots) != len(level_chances) + 1 or slots[0] != 0 or (np.diff(slots) <= 0).any():
        raise ValueError("the graph's levels have no room for links")
    if len(levels) != rows or not 1 <= levels.min() <= levels.max() < len(slots):
        raise ValueError("the graph does not give each row a level")
    if not np.array_equal(starts, np.cumsum(np.insert(slots[levels], 0, 0), dtype=np.int64)) or starts[-1] != len(
        links
    ):
        raise ValueError("the graph's lists of links do not fit its rows")
    if links.min() < -1 or links.max() >= rows:
        raise ValueError(f"the graph has a link to a row that is not among its {rows:,}")
    for level in range(1, levels.max()):
        upper = links[starts[:-1][levels > level, None] + np.arange(slots[level], slots[level + 1])]
        if (levels[upper[upper >= 0]] <= level).any():
            raise ValueError("the graph has a link to a row that is not on that level")
    if not 0 <= entry < rows or not 0 <= top_level < levels[entry]:
        raise ValueError("the graph's entry point is not on its top level")
    # The points are an index of their own. Other kinds than this one can name files for FAISS to open.
    points, size = Blob(blob.data[offset + _GRAPH_SETTINGS.size :]), 2 * dimension * rows
    kind, *shape = _QUANTIZER.unpack_from(points.data, _HEADER.size + _REST_OF_HEADER.size)
    if (
        index_header(points) != (_GRAPH_POINTS_TAG, dimension, rows)
        or kind not in (_FLOAT16, _BFLOAT16)
        or shape != [dimension, 2 * dimension, 0, size]
        or len(points) != _HEADER.size + _REST_OF_HEADER.size + _QUANTIZER.size + size
    ):
        raise ValueError("the graph does not hold one 16-bit point for each row")


def candidates_for(k: int) -> int:
    """How many hits to ask of the graph, whose 16-bit distances may order near ties wrongly."""
    return k + max(4, k // 8)


class Graph:
    """An HNSW graph over centred points in 16 bits. It only proposes rows: distances come from the keys."""

    def __init__(self, blob: Blob, breadth: int, recall: float) -> None:
        self.blob, self.breadth, self.recall = blob, breadth, recall

    @classmethod
    def build(cls, points: Keys, centre: Vectors, k: int, previous: "Graph | None" = None) -> "Graph":
        """Index the points (those that `previous` lacks), and find the narrowest search that reaches the target.

        Recall@k is measured on a sample of the points, each asking for its neighbours other than itself.
        """
        faiss = load_faiss()
        if previous is None:
            largest = max(float(np.abs(chunk - centre).max()) for chunk in points.chunks())
            index = faiss.index_factory(points.dimension, "HNSW32,SQfp16" if largest < 3e4 else "HNSW32,SQbf16")
            index.hnsw.efConstruction = 64
        else:
            index = faiss.deserialize_index(np.frombuffer(previous.blob.data, np.uint8))
        for chunk in points.chunks(131_072, start=index.ntotal):
            index.add(chunk - centre)
        graph, count = cls(Blob.spilled([faiss.serialize_index(index).data]), 0, 0.0), k + 1
        queries = points.take(np.random.default_rng(0).choice(len(points), min(_PROBES, len(points)), replace=False))
        truth = ExactSearch(points).search(queries, count).distances
        # A large graph is never searched narrowly: where rows have near-duplicates, they flatter its measured recall.
        least = min(_BREADTHS[0] * math.cbrt(len(points) / _NARROWEST_UP_TO_ROWS), _BREADTHS[-1])
        for breadth in (breadth for breadth in _BREADTHS if breadth >= least):
            graph.breadth = breadth
            found = rerank(points, queries, graph.propose(queries - centre, candidates_for(count)), truth.shape[1])
            graph.recall = float((found.distances[:, 1:] <= truth[:, -1:]).mean())
            if graph.recall >= TARGET_RECALL:
                break
        return graph

    @cached_property
    def _index(self) -> Any:
        faiss, data = load_faiss(), np.frombuffer(self.blob.data, np.uint8)
        try:
            return faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
        except (RuntimeError, MemoryError) as error:
            raise DatastoreError(
                "The datastore's index file is not a readable FAISS graph. Get a fresh copy of the datastore, or set "
                "KNN_PIPELINE_NO_FAISS=1 to search its keys directly."
            ) from error

    def propose(self, centred: Vectors, count: int, allowed: Any = None, share: float = 1.0) -> Ids:
        """(n, count) rows, with −1 where it found too few. A FAISS selector may allow only some `share` of all."""
        options = load_faiss().SearchParametersHNSW(efSearch=math.ceil(max(self.breadth, count) / share), sel=allowed)
        return np.asarray(self._index.search(centred, count, params=options)[1])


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
