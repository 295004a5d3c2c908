"""A matrix of vectors that may be far larger than memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from knn_pipeline.files.blob import Blob
from knn_pipeline.scoring.vote import Ids, Vectors
from knn_pipeline.types import Representation

SHARD_ROWS = 65_536
CHUNK_ROWS = 16_384


class Keys:
    """Float32 rows in shards, optionally seen through `order`: row i is row `order[i]` of the joined shards."""

    def __init__(self, shards: Sequence[Vectors], order: Ids | None = None) -> None:
        self.shards = list(shards)
        self.dimension = int(self.shards[0].shape[1])
        self._order = order
        self._starts = np.cumsum([0, *map(len, self.shards)])

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._order is None else len(self._order)

    def select(self, rows: Ids) -> "Keys":
        """A view of these rows, which copies nothing."""
        return Keys(self.shards, rows if self._order is None else self._order[rows])

    def take(self, rows: Ids) -> Vectors:
        """A copy of these rows, shaped `(*rows.shape, dimension)`."""
        rows = rows if self._order is None else self._order[rows]
        if len(self.shards) == 1:
            return self.shards[0][rows]
        taken = np.empty((*rows.shape, self.dimension), np.float32)
        shard_of = np.searchsorted(self._starts, rows, side="right") - 1
        for shard in np.unique(shard_of):
            here = shard_of == shard
            taken[here] = self.shards[shard][rows[here] - self._starts[shard]]
        return taken

    def chunks(self, size: int = CHUNK_ROWS, start: int = 0) -> Iterator[Vectors]:
        for first in range(start, len(self), size):
            yield self.take(np.arange(first, min(first + size, len(self))))

    def sample_mean(self) -> Vectors:
        """The mean of evenly spaced rows: near enough to the true mean to serve as a centre."""
        rows = np.arange(0, len(self), max(1, len(self) // CHUNK_ROWS))
        return np.asarray(self.take(rows).mean(axis=0, dtype=np.float64), np.float32)

    def mapped_by(self, function: Callable[[Vectors], Vectors]) -> "StoredKeys":
        shards = (np.arange(start, min(start + SHARD_ROWS, len(self))) for start in range(0, len(self), SHARD_ROWS))
        mapped = (np.concatenate([function(chunk) for chunk in self.select(rows).chunks(4_096)]) for rows in shards)
        return StoredKeys([Blob.of_arrays({"keys": shard}) for shard in mapped])

    def stored(self) -> "StoredKeys":
        return StoredKeys([Blob.of_arrays({"keys": chunk}) for chunk in self.chunks(SHARD_ROWS)])


class JoinedKeys(Keys):
    """The same rows of several `Keys`, side by side. Nothing is copied until rows are taken."""

    def __init__(self, parts: Sequence[Keys]) -> None:
        self._parts = list(parts)
        self.dimension = sum(part.dimension for part in self._parts)

    def __len__(self) -> int:
        return len(self._parts[0])

    def select(self, rows: Ids) -> "Keys":
        return JoinedKeys([part.select(rows) for part in self._parts])

    def take(self, rows: Ids) -> Vectors:
        return np.concatenate([part.take(rows) for part in self._parts], axis=-1)


def joined_keys(parts: Sequence[Keys]) -> Keys:
    return parts[0] if len(parts) == 1 else JoinedKeys(parts)


def joined_vectors(vectors: Mapping[Representation, Vectors], representations: Sequence[Representation]) -> Vectors:
    """These representations' (n, hidden) vectors, side by side."""
    parts = [vectors[representation] for representation in representations]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class StoredKeys(Keys):
    """Keys as a datastore holds them: in row order, one safetensors file a shard."""

    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.blobs = list(blobs)
        super().__init__([blob.arrays()["keys"] for blob in self.blobs])

    def stored(self) -> "StoredKeys":
        return self

    def extended(self, more: Keys) -> "StoredKeys":
        """These rows and then `more`. Only the last shard is written again."""
        tail = Keys([self.shards[-1], *more.stored().shards])
        return StoredKeys(self.blobs[:-1] + tail.stored().blobs)
