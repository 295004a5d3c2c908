"""Exact search in torch, on the CPU or a CUDA device. It equals float64 brute force and needs no FAISS."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from knn_pipeline.datastore.search.identity import RowIdentity, pair_hashes
from knn_pipeline.datastore.search.keys import CHUNK_ROWS, Keys, Vectors
from knn_pipeline.matmul import linear
from knn_pipeline.scoring.vote import Floats, Ids

QUERY_BLOCK = 512
_SPARE_CANDIDATES = 16
_GROUP = 4
_CPU_CACHE_BYTES = 2**30
_RERANK_VALUES = 2**19
_MOST_OWN_ROWS_TO_LIST = 512

_HASHED_COLUMNS = 4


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
    """Each row's `count` lowest scores and their columns, in no order.

    They lie in the `count` groups of columns with the lowest minima, and minima are far cheaper than ranking.
    """
    groups = scores.shape[1] // _GROUP
    if scores.shape[1] % _GROUP or groups < 2 * count or len(scores) < 8:
        return scores.topk(min(count, scores.shape[1]), largest=False, sorted=False)
    grouped = torch.unflatten(scores, 1, (_GROUP, groups))
    chosen = grouped.amin(1).topk(count, largest=False, sorted=False).indices
    left = grouped.gather(2, chosen[:, None].expand(-1, _GROUP, -1)).flatten(1)
    top, places = left.topk(count, largest=False, sorted=False)
    return top, places // count * groups + chosen.gather(1, places % count)


class _Exclusion:
    """The stored rows that each query must not find: listed where they are few, and else compared chunk by chunk."""

    def __init__(self, stored: RowIdentity, leave_out: RowIdentity) -> None:
        crowded = stored.count_matches(leave_out) > _MOST_OWN_ROWS_TO_LIST
        few, self._crowded = np.flatnonzero(~crowded), np.flatnonzero(crowded)
        positions, self._rows = stored.matches(leave_out[few])
        self._queries, self._stored, self._leave_out = few[positions], stored, leave_out[self._crowded]

    def apply(self, scores: torch.Tensor, start: int) -> None:
        """`scores` are those of all queries for the stored rows from `start` on."""
        end = start + scores.shape[1]
        here = (self._rows >= start) & (self._rows < end)
        scores[torch.from_numpy(self._queries[here]), torch.from_numpy(self._rows[here] - start)] = torch.inf
        if len(self._crowded):
            chunk, leave_out = self._stored[start:end], self._leave_out
            mask = torch.from_numpy(
                (leave_out.plain_forms[:, None] == chunk.plain_forms) | (leave_out.groups[:, None] == chunk.groups)
            )
            crowded = torch.from_numpy(self._crowded)
            scores[crowded] = scores[crowded].masked_fill(mask.to(scores.device), torch.inf)


@dataclass(frozen=True, eq=False)
class EqualKeys:
    """Rows with equal keys, of which only the first few can be anyone's neighbours.

    `first` is, for each row, the earliest row with an equal key and the same plain form. That may be itself.
    """

    first: Ids
    groups: Ids | None

    @classmethod
    def among(cls, keys: Keys, identity: RowIdentity | None) -> "EqualKeys":
        hashes = np.concatenate([_rough_hashes(chunk) for chunk in keys.chunks()])
        if identity is not None:
            hashes = pair_hashes(hashes, identity.plain_forms)
        _, firsts, members = np.unique(hashes, return_index=True, return_inverse=True)
        first = firsts[members]
        later = np.flatnonzero(first != np.arange(len(first)))
        for rows in np.array_split(later, 1 + len(later) // CHUNK_ROWS):
            differs = rows[(keys.take(rows) != keys.take(first[rows])).any(axis=1)]
            first[differs] = differs
        return cls(first, None if identity is None else identity.groups)

    def voters(self, k: int) -> Ids:
        """The rows that can be among the k nearest to some query, whichever form and group it leaves out.

        Ties go to the earlier row. So k copies from each group are enough, and twice k from all groups together.
        """
        if np.bincount(self.first).max() <= k:
            return np.arange(len(self.first))
        classes = self.first if self.groups is None else pair_hashes(self.first, self.groups)
        rows = np.flatnonzero(_earlier_equals(classes) < k)
        return rows[_earlier_equals(self.first[rows]) < 2 * k]


def _rough_hashes(vectors: Vectors) -> Ids:
    hashes = np.zeros(len(vectors), np.int64)
    for column in vectors[:, :_HASHED_COLUMNS].T:
        hashes = pair_hashes(hashes, column.astype(np.float64).view(np.int64))
    return hashes


def _earlier_equals(values: Ids) -> Ids:
    """For each value, how many times it occurred before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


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
    def _cached(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        small = self._device.type == "cuda" or 4 * len(self.keys) * self.keys.dimension <= _CPU_CACHE_BYTES
        return list(self._chunks()) if small else None

    @cached_property
    def _equal_keys(self) -> EqualKeys:
        return EqualKeys.among(self.keys, self._identity)

    def _without_surplus_copies(self, k: int) -> "tuple[Ids, ExactSearch] | None":
        """A search, with its rows, that leaves out copies of a key beyond those that can be among k neighbours.

        Thousands of equal keys would tie for every place, and make `_settle` widen its search to all of them.
        """
        most = 1 << max(k - 1, 31).bit_length()
        if most not in self._thinned:
            rows, search = self._equal_keys.voters(most), None
            if len(rows) < len(self.keys):
                identity = None if self._identity is None else self._identity[rows]
                search = ExactSearch(self.keys.select(rows), identity, self._device)
            self._thinned[most] = None if search is None else (rows, search)
        return self._thinned[most]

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
        if thinned := self._without_surplus_copies(k):
            return thinned[1].search(queries, k, leave_out, settle=settle).among(thinned[0])
        find = self._settle if settle else self._propose
        blocks = (slice(start, start + QUERY_BLOCK) for start in range(0, len(queries), QUERY_BLOCK))
        return Neighbors.joined((find(queries[b], k, None if leave_out is None else leave_out[b]) for b in blocks), k)

    def _centred(self, vectors: Vectors) -> torch.Tensor:
        return torch.tensor(vectors, device=self._device).to(self._dtype) - self._centre

    def _chunks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for chunk in map(self._centred, self.keys.chunks(131_072 if self._device.type == "cuda" else 32_768)):
            yield chunk, torch.linalg.vector_norm(chunk, dim=1).square()

    def _propose(self, queries: Vectors, count: int, leave_out: RowIdentity | None) -> Neighbors:
        centred, start, total = self._centred(queries), 0, len(self.keys)
        exclusion = None if leave_out is None or self._identity is None else _Exclusion(self._identity, leave_out)
        best, rows = centred[:, :0], torch.empty((len(queries), 0), dtype=torch.int64, device=self._device)
        with torch.autocast(self._device.type, enabled=False):
            for chunk, norms in self._cached or self._chunks():
                scores = linear(-2 * centred, chunk, norms)
                if exclusion is not None:
                    exclusion.apply(scores, start)
                top, positions = _smallest(scores, count)
                start, offset = start + len(chunk), start
                best, kept = torch.cat([best, top], 1).topk(min(count, start), largest=False, sorted=start == total)
                rows = torch.cat([rows, positions + offset], 1).gather(1, kept)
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
            again = self._settle(queries[unsure], k, None if leave_out is None else leave_out[unsure], spare * 8)
            found.rows[unsure], found.distances[unsure] = again
        return found
