"""The FAISS files: an HNSW graph for large stores, and a flat index for readers who lack this package.

FAISS is imported only for a graph, and on macOS only on request: there it brings a second OpenMP runtime beside
torch's, which is reported to abort the process. It reads and writes buffers, never paths.
"""

import importlib
import math
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from knn_pipeline.datastore.search.exact import ExactSearch, rerank
from knn_pipeline.datastore.search.keys import Keys, Vectors
from knn_pipeline.errors import DatastoreError
from knn_pipeline.files.blob import Blob, Bytes
from knn_pipeline.scoring.vote import Ids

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
