"""Exact search in torch, on the CPU or a CUDA device. It equals float64 brute force and needs no FAISS."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from knn_pipeline.datastore.search.identity import RowIdentity, pair_hashes, scrambled
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.matmul import linear
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, earlier_equals

QUERY_BLOCK = 512
_SPARE_CANDIDATES = 16
_GROUP = 8
_CHUNK_ROWS = 131_072
_SCORES_IN_CACHE = 2**22
_CPU_CACHE_BYTES = 2**30
_RERANK_VALUES = 2**19


class Neighbors(NamedTuple):
    """(n, k) rows and squared distances, nearest first, ties in row order. A missing one is row −1 at infinity."""

    rows: Ids
    distances: Floats

    def nearest(self, k: int) -> "Neighbors":
        return Neighbors(self.rows[:, :k], self.distances[:, :k])

    def among(self, rows: Ids) -> "Neighbors":
        """Translate positions in a selection of rows back to those rows."""
        return Neighbors(np.where(self.rows >= 0, rows[self.rows], -1), self.distances)

    @classmethod
    def joined(cls, parts: Iterable["Neighbors"], k: int) -> "Neighbors":
        parts = [cls(np.empty((0, k), np.int64), np.empty((0, k))), *parts]
        return cls(np.concatenate([part.rows for part in parts]), np.concatenate([part.distances for part in parts]))


def rerank(keys: Keys, queries: Vectors, candidates: Ids, k: int) -> Neighbors:
    """The k best of each query's candidate rows (−1 for none), by distances computed afresh in float64."""
    distances = np.empty(candidates.shape)
    step = max(1, _RERANK_VALUES // (candidates.shape[1] * keys.dimension))
    for start in range(0, len(queries), step):
        block = slice(start, start + step)
        gaps = keys.take(np.maximum(candidates[block], 0)).astype(np.float64)
        gaps -= queries[block, None, :]
        distances[block] = np.einsum("qcd,qcd->qc", gaps, gaps)
    distances[candidates < 0] = np.inf
    order = np.lexsort((candidates, distances), axis=1)[:, :k]
    return Neighbors(np.take_along_axis(candidates, order, 1), np.take_along_axis(distances, order, 1))


def fits_on(device: torch.device, keys: Keys) -> bool:
    """Whether `device` is a CUDA device with room for these keys in float64, and as much again to spare."""
    return device.type == "cuda" and 16 * len(keys) * keys.dimension < torch.cuda.mem_get_info(device)[0]


def _full_float32_products() -> bool:
    # `torch.get_float32_matmul_precision` raises once a library has used the newer switches, as the Trainer does.
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _smallest(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From (rows, queries) scores, the (queries, count) lowest and their rows, in no order.

    They lie in the `count` groups of rows with the lowest minima, and minima are far cheaper than ranking.
    """
    size = _GROUP if len(scores) > 256 * count else _GROUP // 2
    groups = len(scores) // size
    if len(scores) % size or groups < 2 * count or scores.shape[1] < 8:
        return scores.T.contiguous().topk(min(count, len(scores)), largest=False, sorted=False)
    grouped = scores.view(size, groups, -1)
    chosen = _smallest(grouped.amin(0), count)[1]
    left = grouped.permute(2, 0, 1).gather(2, chosen[:, None].expand(-1, size, -1)).flatten(1)
    top, places = left.topk(count, largest=False, sorted=False)
    return top, places // count * groups + chosen.gather(1, places % count)


def key_hashes(vectors: Vectors) -> Ids:
    """Equal for equal vectors."""
    return np.ascontiguousarray(vectors).view(np.int32) @ scrambled(np.arange(vectors.shape[1]))


class ExactSearch:
    """Matrix products over centred keys propose candidates, and float64 settles their order.

    Args:
        identity: Of the keys' rows. It is needed only to leave out a query's own rows.
    """

    def __init__(self, keys: Keys, identity: RowIdentity | None = None, device: torch.device | str = "cpu") -> None:
        self.keys, self._identity = keys, identity
        self._device = torch.device(device if fits_on(torch.device(device), keys) else "cpu")
        # Where float32 products may be rounded further (TF32, bfloat16), the error bound in `_settle` would not hold.
        plain = self._device.type == "cpu" and _full_float32_products()
        self._dtype = torch.float32 if plain else torch.float64
        self._centre = torch.from_numpy(keys.sample_mean()).to(self._device, self._dtype)
        self._thinned: dict[int, tuple[Ids, ExactSearch] | None] = {}

    @cached_property
    def _cached(self) -> list[tuple[torch.Tensor, RowIdentity | None]] | None:
        small = self._device.type == "cuda" or 4 * len(self.keys) * self.keys.dimension <= _CPU_CACHE_BYTES
        return list(self._chunks()) if small else None

    def _without_surplus_copies(self, k: int) -> "tuple[Ids, ExactSearch] | None":
        """A search, with its rows, that leaves out copies of a key beyond those that can be among k neighbours.

        Thousands of equal keys would tie for every place, and make `_settle` widen its search to all of them. Ties go
        to the earlier row. So k copies from each group are enough, and twice k in all, whichever group is left out.
        """
        if earlier_equals(np.concatenate([chunk[:, 0].copy() for chunk in self.keys.chunks()])).max() < k:
            return None
        copies = groups = np.concatenate([key_hashes(chunk) for chunk in self.keys.chunks()])
        if self._identity is not None:
            copies, groups = pair_hashes(copies, self._identity.plain_forms), self._identity.groups
        rows = np.flatnonzero(earlier_equals(pair_hashes(copies, groups)) < k)
        if len(rows := rows[earlier_equals(copies[rows]) < 2 * k]) == len(self.keys):
            return None
        return rows, ExactSearch(self.keys.select(rows), self._identity and self._identity[rows], self._device)

    def search(
        self, queries: Vectors, k: int, leave_out: RowIdentity | None = None, *, settle: bool = True
    ) -> Neighbors:
        """The nearest min(k, len(keys)) rows to each query.

        Args:
            leave_out: The queries' identities. Rows with a query's own text, its near-copies or its group are left out.
            settle: False keeps the products' distances and order, which are right only to rounding. That is far
                cheaper at a large k, and good enough to compare settings.
        """
        k = min(k, len(self.keys))
        if (most := 1 << max(k - 1, 31).bit_length()) not in self._thinned:
            self._thinned[most] = self._without_surplus_copies(most)
        if thinned := self._thinned[most]:
            return thinned[1].search(queries, k, leave_out, settle=settle).among(thinned[0])
        find = self._settle if settle else self._propose
        # Short keys take longer to write their scores than to multiply, so a block's scores should fit in the cache.
        size = min(max(_SCORES_IN_CACHE // len(self.keys), self.keys.dimension), QUERY_BLOCK)
        blocks = (slice(start, start + size) for start in range(0, len(queries), size))
        return Neighbors.joined((find(queries[b], k, leave_out and leave_out[b]) for b in blocks), k)

    def _centred(self, vectors: Vectors) -> torch.Tensor:
        return torch.tensor(vectors, device=self._device).to(self._dtype) - self._centre

    def _chunks(self) -> Iterator[tuple[torch.Tensor, RowIdentity | None]]:
        """Centred keys, each followed by its squared length, and their identities. Far rows fill whole groups."""
        for number, keys in enumerate(map(self._centred, self.keys.chunks(_CHUNK_ROWS))):
            chunk = torch.nn.functional.pad(keys, (0, 1, 0, -len(keys) % _GROUP**2))
            chunk[: len(keys), -1], chunk[len(keys) :, -1] = torch.linalg.vector_norm(keys, dim=1).square(), torch.inf
            yield chunk, self._identity and self._identity[number * _CHUNK_ROWS : (number + 1) * _CHUNK_ROWS]

    def _propose(self, queries: Vectors, count: int, leave_out: RowIdentity | None) -> Neighbors:
        centred = self._centred(queries)
        weights = torch.nn.functional.pad(-2 * centred, (0, 1), value=1.0)
        best, rows = centred[:, :0], torch.empty((len(queries), 0), dtype=torch.int64, device=self._device)
        with torch.autocast(self._device.type, enabled=False):
            for number, (chunk, identity) in enumerate(self._cached or self._chunks()):
                scores = linear(chunk, weights, None)
                if leave_out and identity:
                    scores.T[tuple(map(torch.from_numpy, identity.matches(leave_out)))] = torch.inf
                top, positions = _smallest(scores, count)
                best, kept = torch.cat([best, top], 1).topk(count, largest=False)
                rows = torch.cat([rows, positions + number * _CHUNK_ROWS], 1).gather(1, kept)
        distances = (best + centred.square().sum(dim=1, keepdim=True)).clamp(min=0).cpu().double().numpy()
        return Neighbors(np.where(np.isfinite(distances), rows.cpu().numpy(), -1), distances)

    def _settle(
        self, queries: Vectors, k: int, leave_out: RowIdentity | None, spare: int = _SPARE_CANDIDATES
    ) -> Neighbors:
        proposed = self._propose(queries, min(k + spare, len(self.keys)), leave_out)
        found = rerank(self.keys, queries, proposed.rows, k)
        if k + spare >= len(self.keys):
            return found
        # A row that beats the k-th hit has a centred norm of at most |q| + √d, which bounds its rounding error.
        # If even so it could not have scored behind the last candidate, no such row was missed.
        last_hit, last_candidate = found.distances[:, -1], proposed.distances[:, -1]
        reach = 2 * self._centred(queries).norm(dim=1).cpu().numpy() + np.sqrt(last_hit)
        error = (self.keys.dimension + 8) * torch.finfo(self._dtype).eps / 2 * reach**2
        unsure = np.flatnonzero(np.isfinite(last_candidate) & (last_candidate <= last_hit + error))
        if len(unsure):
            again = self._settle(queries[unsure], k, leave_out and leave_out[unsure], spare * 8)
            found.rows[unsure], found.distances[unsure] = again
        return found
