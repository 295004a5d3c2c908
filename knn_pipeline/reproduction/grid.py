"""The paper's whole grid, and the rules that choose a point of it.

There is one search for each representation, and every K, τ and label set is scored from its result.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.progress import progress
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.corpus import Corpus, identity_of
from knn_pipeline.reproduction.paper import KS, TEMPERATURES, Setting
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Scored, Simulator
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation

PARTS = ("held_out", "selection", "reporting")
_BINS = 10
# On a GPU the time goes into reading and uploading keys, which threads overlap. Each holds about 1 GB.
_GPU_THREADS = 3

GridTable = Mapping[str, Mapping[Setting, Mapping[str, Any]]]

# For each rule: the column that it minimises (None for the paper's own choice), and the rows that it is reported on.
RULES = {
    "paper_settings": (None, "held_out"),
    "paper_rule": ("held_out_ece", "held_out"),
    "ece_on_selection": ("selection_ece", "reporting"),
    "brier_on_selection": ("selection_brier", "reporting"),
}
_CASE_LABELS = 4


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
        rows, threads = [], _GPU_THREADS if self._device.type == "cuda" else 1
        with ThreadPool(threads) as pool, progress("Grid", len(representations), unit="representations") as advance:
            for part in pool.imap(self._rows_of, representations):
                rows += part
                advance(1)
        return rows

    def _rows_of(self, representation: Representation) -> list[dict[str, Any]]:
        corpus, found = self._corpus, self.neighbors(representation, max(KS))
        place = {"layer": representation.layer, "site": representation.site}
        return [
            {"label_set": name, **place, **row}
            for name, labels in corpus.labels.items()
            for row in score_grid(found, labels, corpus.references[name][:, 0], corpus.reporting, self._device)
        ]

    def measure_rules(self, table: GridTable, seed: int) -> dict[str, Any]:
        """For each rule and label set: the settings, figures with intervals, and the votes on the case studies."""
        corpus, neighbors, texts = self._corpus, cache(self.neighbors), self._corpus.held_out["text"].to_pylist()
        stored_answers, held_out_answers = np.split(self._cache.rows.answers.ids, [len(self._stored)])
        measured: dict[str, Any] = {rule: {} for rule in RULES}
        for rule, (_, part) in RULES.items():
            rows = corpus.reporting if part == "reporting" else np.ones_like(corpus.reporting)
            for name, setting in choose(table, rule).items():
                labels = corpus.labels[name]
                votes = labels.vote(*neighbors(setting.representation, setting.k), setting.temperature)
                scored = Scored.of(
                    votes[rows],
                    corpus.references[name][rows],
                    frequencies=labels.frequencies,
                    groups=self._held_out.groups[rows],
                    simulator=Simulator.fit(labels.ids, stored_answers, len(labels.names)),
                    answers=held_out_answers[rows],
                )
                cases = {one: _top(votes[texts.index(one)], labels.names) for one in paper.CASE_STUDIES if one in texts}
                measured[rule][name] = {"settings": setting._asdict(), "part": part, "cases": cases}
                measured[rule][name] |= scored.summary(seed=seed)
        return measured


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


def by_setting(rows: Sequence[Mapping[str, Any]]) -> GridTable:
    return {
        name: {Setting(*(row[field] for field in Setting._fields)): row for row in rows if row["label_set"] == name}
        for name in paper.SETTINGS
    }


def choose(table: GridTable, rule: str) -> dict[str, Setting]:
    column = RULES[rule][0]
    if column is None:
        return paper.SETTINGS
    return {name: min(rows, key=lambda setting: rows[setting][column]) for name, rows in table.items()}


def _top(votes: Floats, names: Sequence[str]) -> dict[str, float]:
    return {names[i]: float(votes[i]) for i in np.argsort(-votes, kind="stable")[:_CASE_LABELS] if votes[i] > 0}


def transfer(table: GridTable) -> dict[str, Any]:
    """`[rule][chosen for][used on]`: how one label set's settings serve another."""
    return {
        rule: {
            source: {target: _figures_on(rows[setting], RULES[rule][1]) for target, rows in table.items()}
            for source, setting in choose(table, rule).items()
        }
        for rule in ("paper_rule", "brier_on_selection")
    }


def ablations(table: GridTable) -> dict[str, Any]:
    """`[factor][label set]`: figures on all held-out rows as one factor moves away from the paper's settings."""
    return {
        factor: {
            name: [
                {"value": getattr(setting, factor), **_figures_on(rows[setting], "held_out")}
                for setting in sorted(rows)
                if setting._replace(**{factor: getattr(paper.SETTINGS[name], factor)}) == paper.SETTINGS[name]
            ]
            for name, rows in table.items()
        }
        for factor in Setting._fields
    }


def _figures_on(row: Mapping[str, Any], part: str) -> dict[str, float]:
    return {name: row[f"{part}_{name}"] for name in ("accuracy", "ece", "brier")}
