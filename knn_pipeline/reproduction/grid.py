"""BLiMP as the experiment splits it, the paper's whole grid of settings, and the rules that choose a point of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.corpora.acceptability import NULL_LABELS
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.errors import DataError
from knn_pipeline.progress import progress
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.paper import Setting
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Outcomes, Scored, Simulator, mean_of
from knn_pipeline.scoring.vote import labels_of, neighbor_weights, sum_by_label
from knn_pipeline.types import Representation, TextInput

MEASURES = ("accuracy", "ece", "brier")
# For each rule: the column that it minimises (None for the paper's own choice), and the rows that it is reported on.
RULES = {
    "paper_settings": (None, "held_out"),
    "paper_rule": ("held_out_ece", "held_out"),
    "ece_on_selection": ("selection_ece", "reporting"),
    "brier_on_selection": ("selection_brier", "reporting"),
}


def inputs_of(rows: pa.Table) -> list[TextInput]:
    return [TextInput(text) for text in rows["text"].to_pylist()]


def identity_of(rows: pa.Table) -> RowIdentity:
    return RowIdentity.of(inputs_of(rows), rows["pair"].to_pylist())


@dataclass(frozen=True, eq=False)
class Corpus:
    """95% of each paradigm's pairs are `stored`. Of those `held_out`, one half selects and the other is reported on."""

    stored: pa.Table
    held_out: pa.Table

    @classmethod
    def split(cls, sentences: pa.Table) -> "Corpus":
        """With BLiMP's 1,000 pairs a paradigm, pairs 0 to 24 select and pairs 25 to 49 are reported on."""
        ids = sentences["pair_id"].to_numpy() if sentences.num_rows else np.zeros(0, np.int64)
        parts = np.minimum(ids // max(1, (int(ids.max(initial=0)) + 1) // 40), 2)
        if len(np.unique(parts)) < 3:
            raise DataError("Expected three pairs or more of each BLiMP paradigm, numbered from 0. Check --blimp.")
        halves = pa.array(np.where(parts[parts < 2] == 0, "selection", "reporting"))
        return cls(sentences.filter(parts == 2), sentences.filter(parts < 2).append_column("half", halves))

    @cached_property
    def parts(self) -> dict[str, NDArray[np.bool_]]:
        """Which held-out rows each figure of the grid is taken over."""
        late = np.array(self.held_out["half"].to_pylist()) == "reporting"
        return {"held_out": np.ones_like(late), "selection": ~late, "reporting": late}

    @cached_property
    def labels(self) -> dict[str, Labels]:
        """Those of the stored rows."""
        found = {name: np.unique(self.stored[name].to_pylist(), return_inverse=True) for name in NULL_LABELS}
        return {name: Labels(tuple(names.tolist()), ids[:, None]) for name, (names, ids) in found.items()}


class Grid:
    """`vectors` holds the stored rows and then the held-out ones. One search serves every K, τ and label set."""

    def __init__(self, corpus: Corpus, vectors: KeyCache) -> None:
        self._corpus, self._vectors, rows = corpus, vectors, corpus.held_out.to_pylist()
        self._stored, self._held_out = identity_of(corpus.stored), identity_of(corpus.held_out)
        self._truth = {name: labels.encode([[row[name]] for row in rows]) for name, labels in corpus.labels.items()}

    def neighbors(self, representation: Representation, k: int) -> Neighbors:
        """Of each held-out row, less stored copies of its own sentence."""
        stored, queries = np.split(self._vectors.read(representation), [len(self._stored)])
        device = self._vectors.encoder.device
        search = ExactSearch(Keys([stored]), self._stored, device if device.type == "cuda" else "cpu")
        return search.search(queries, k, self._held_out, settle=False)

    def rows(self, representations: Sequence[Representation]) -> Iterator[dict[str, Any]]:
        """A row for each label set and setting, with the `MEASURES` on each of the corpus's `parts`."""
        with progress("Grid", len(representations), unit="representations") as advance:
            for place in representations:
                found = self.neighbors(place, max(paper.KS))
                voters = {name: labels_of(found.rows, labels.ids) for name, labels in self._corpus.labels.items()}
                for temperature, k in product(paper.TEMPERATURES, paper.KS):
                    weights = neighbor_weights(found.distances[:, :k], temperature)
                    for name, labels in self._corpus.labels.items():
                        votes = sum_by_label(weights, voters[name][:, :k], voters[name][:, :k] >= 0, len(labels.names))
                        columns = Outcomes.of(votes, self._truth[name]).columns()
                        yield {"label_set": name, **Setting(place.layer, place.site, k, temperature)._asdict()} | {
                            f"{part}_{measure}": mean_of(columns[measure][rows])
                            for (part, rows), measure in product(self._corpus.parts.items(), MEASURES)
                        }
                advance(1)

    def measure_rules(self, table: pd.DataFrame, seed: int) -> dict[str, Any]:
        """For each rule and label set: the settings, figures with intervals, and the votes on the case studies."""
        neighbors, texts = cache(self.neighbors), self._corpus.held_out["text"].to_pylist()
        stored_answers, answers = np.split(self._vectors.rows.answers.ids, [len(self._stored)])
        measured: dict[str, Any] = {rule: {} for rule in RULES}
        for (rule, (_, part)), (name, labels) in product(RULES.items(), self._corpus.labels.items()):
            setting, rows = _chosen(table, rule, name), self._corpus.parts[part]
            found = neighbors(Representation(setting.layer, setting.site, "first"), setting.k)
            votes = pd.DataFrame(labels.vote(*found, setting.temperature), columns=labels.names)
            scored = Scored.of(
                votes.to_numpy()[rows],
                self._truth[name][rows],
                frequencies=labels.frequencies,
                groups=self._held_out.groups[rows],
                simulator=Simulator.fit(labels.ids, stored_answers, len(labels.names)),
                answers=answers[rows],
            )
            tops = {text: votes.iloc[texts.index(text)].nlargest(4) for text in paper.CASE_STUDIES if text in texts}
            cases = {text: top[top > 0].to_dict() for text, top in tops.items()}
            measured[rule][name] = {"settings": setting._asdict(), "part": part, "cases": cases}
            measured[rule][name] |= scored.summary(seed=seed)
        return measured


def as_table(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """The grid's rows, indexed by their label set and setting."""
    return pd.DataFrame(rows).set_index(["label_set", *Setting._fields])


def _chosen(table: pd.DataFrame, rule: str, label_set: str) -> Setting:
    if (column := RULES[rule][0]) is None:
        return paper.SETTINGS[label_set]
    layer, site, k, temperature = table[column].xs(label_set).idxmin()
    return Setting(int(layer), site, int(k), float(temperature))


def _figures(table: pd.DataFrame, label_set: str, setting: Setting, part: str) -> dict[str, float]:
    return {measure: float(table.at[(label_set, *setting), f"{part}_{measure}"]) for measure in MEASURES}


def transfer(table: pd.DataFrame, rule: str) -> dict[str, Any]:
    """`[chosen for][used on]`: how one label set's settings serve another."""
    chosen = {name: _chosen(table, rule, name) for name in paper.SETTINGS}
    return {one: {other: _figures(table, other, chosen[one], RULES[rule][1]) for other in chosen} for one in chosen}


def ablation(table: pd.DataFrame, factor: str) -> dict[str, Any]:
    """For each label set, the figures on all held-out rows as one factor moves away from the paper's settings."""
    values = sorted(table.index.unique(factor).tolist())
    return {
        name: [{"value": one, **_figures(table, name, own._replace(**{factor: one}), "held_out")} for one in values]
        for name, own in paper.SETTINGS.items()
    }
