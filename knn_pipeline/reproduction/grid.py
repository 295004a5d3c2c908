"""The paper's whole grid: one search a representation, and every K, τ and label set scored from its result."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from knn_pipeline.building.key_cache import KeyCache
from knn_pipeline.progress import progress
from knn_pipeline.reproduction.corpus import Corpus, identity_of
from knn_pipeline.reproduction.paper import KS, TEMPERATURES
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.search.exact import ExactSearch, Neighbors
from knn_pipeline.search.keys import Keys
from knn_pipeline.types import Representation

PARTS = ("held_out", "selection", "reporting")
_BINS = 10
# On a GPU the time goes into reading and uploading keys, which threads overlap. Each holds about 1 GB.
_GPU_THREADS = 3


class Grid:
    """`cache` holds the stored rows and then the held-out ones."""

    def __init__(self, corpus: Corpus, cache: KeyCache) -> None:
        self._corpus, self._cache, device = corpus, cache, cache.encoder.device
        self._device = device if device.type == "cuda" else torch.device("cpu")  # MPS has no float64
        self._stored, self._held_out = identity_of(corpus.stored), identity_of(corpus.held_out)

    def neighbors(self, representation: Representation, k: int) -> Neighbors:
        """Of each held-out row, less stored copies of its own sentence."""
        vectors, stored = self._cache.read(representation), len(self._stored)
        search = ExactSearch(Keys([vectors[:stored]]), self._stored, self._device)
        return search.search(vectors[stored:], k, self._held_out, settle=False)

    def rows(self, representations: Sequence[Representation]) -> list[dict[str, Any]]:
        """A row for each label set and setting, with accuracy, ECE and Brier score on each of `PARTS`."""
        rows = []
        pool = ThreadPoolExecutor(_GPU_THREADS if self._device.type == "cuda" else 1)
        try:
            with progress("Grid", len(representations), unit="representations") as advance:
                for part in pool.map(self._rows_of, representations):
                    rows += part
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return rows

    def _rows_of(self, representation: Representation) -> list[dict[str, Any]]:
        corpus, found = self._corpus, self.neighbors(representation, max(KS))
        place = {"layer": representation.layer, "site": representation.site}
        return [
            {"label_set": name, **place, **row}
            for name, labels in corpus.labels.items()
            for row in score_grid(found, labels, corpus.references[name][:, 0], corpus.reporting, self._device)
        ]


def score_grid(
    found: Neighbors, labels: Labels, references: Ids, reporting: NDArray[np.bool_], device: torch.device
) -> list[dict[str, Any]]:
    """What `Labels.vote` and `Outcomes` give, for every K and τ.

    The grid has 4,032 points and K goes up to 1,024, so this is the one fast variant of the vote: it runs on the GPU,
    and each K adds to the sums of the one before.
    """
    distances, rows = torch.tensor(found.distances, device=device), torch.tensor(found.rows, device=device)
    gaps = distances - distances[:, :1].nan_to_num(posinf=0.0)
    voters = torch.tensor(labels.ids[:, 0], device=device)[rows.clamp(min=0)]  # a missing neighbour weighs nothing
    truth = torch.tensor(references, device=device)
    outcomes = []
    for temperature in TEMPERATURES:
        weights = torch.exp(-gaps / temperature)
        totals = weights.new_zeros(len(truth), len(labels.names) + 1)  # the last is for labels that are not stored
        for start, stop in zip((0, *KS), KS, strict=False):
            totals.scatter_add_(1, voters[:, start:stop], weights[:, start:stop])
            votes = totals / totals.sum(dim=1, keepdim=True).clamp(min=1e-300)
            brier = votes.square().sum(dim=1) + 1 - 2 * votes.gather(1, truth[:, None])[:, 0]
            outcomes.append(torch.stack([votes.amax(dim=1), (votes.argmax(dim=1) == truth).double(), brier]))
    stacked, late = torch.stack(outcomes), torch.tensor(reporting, device=device)
    figures: dict[str, list[float]] = {}
    for part, scored in zip(PARTS, (stacked, stacked[..., ~late], stacked[..., late]), strict=True):
        figures |= {f"{part}_{name}": values.tolist() for name, values in _figures(*scored.unbind(1)).items()}
    return [
        {"k": k, "temperature": temperature} | {name: values[i] for name, values in figures.items()}
        for i, (temperature, k) in enumerate(product(TEMPERATURES, KS))
    ]


def _figures(confidence: Tensor, correct: Tensor, brier: Tensor) -> dict[str, Tensor]:
    """From (settings, rows) to (settings,)."""
    edges = torch.tensor([i / _BINS for i in range(1, _BINS)], dtype=torch.float64, device=confidence.device)
    bins = torch.bucketize(confidence.contiguous(), edges)
    gaps = confidence.new_zeros(len(confidence), _BINS).scatter_add_(1, bins, correct - confidence)
    return {"accuracy": correct.mean(dim=1), "ece": gaps.abs().sum(dim=1) / bins.shape[1], "brier": brier.mean(dim=1)}
