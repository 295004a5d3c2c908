"""What a datastore lacks: inputs that are unlike every stored row, and deciding passages that hold no known reason.

Both are sampled and clustered, for the report to show and for a person to label.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.report.examples import EXAMPLES, Best, example, excerpt
from knn_pipeline.analysis.report.results import Example, UncoveredGroup, UnexplainedGroup
from knn_pipeline.analysis.results import rate
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.tables.cells import to_arrow
from knn_pipeline.types import TextInput

SAMPLE_ROWS = 2_000
_MOST_UNCOVERED, _MOST_UNEXPLAINED, _SHOWN = 6, 8, 5
_FEWEST_PASSAGES, _LEAST_SHARE = 5, 0.01
# Where no reason has passages enough to tell, a group has this share of the spread of all stored passages.
_USUAL_SPREAD = 0.7


class _Entry(NamedTuple):
    """A sampled input. `point` is the vector of `text`, and `cells` are its row in a sheet to label."""

    key: int
    example: Example
    point: Vectors
    text: TextInput
    cells: dict[str, object]
    error: float


class Gaps:
    """One label set's two samples. Each holds the distinct texts with the largest hashes, so order does not matter."""

    def __init__(self, seed: int, *, for_labelling: bool) -> None:
        self._seed, self._salt = seed % 2**32, np.random.default_rng(seed).integers(2**63)
        self._uncovered, self._unexplained = Best[_Entry](SAMPLE_ROWS), Best[_Entry](SAMPLE_ROWS)
        self._for_labelling, self._unexplained_rows, self._background = for_labelling, 0, list[TextInput]()
        self._stored: LabelledPassages | None = None

    def add(self, batch: Batch, reasons: Reasons, low_support: Ids) -> None:
        """`low_support` holds the inputs of the batch that are unlike every stored row."""
        keys, columns, table = batch.identity.plain_forms ^ self._salt, reasons.contents.info.columns, batch.table
        surest, points = reasons.presence.max(axis=1), reasons.label_set.index.project(reasons.keys)
        # A sheet has the datastore's own column names, so that `add` needs no options.
        kept = {name: table.values(name) for name in columns.fields if table.has(name)}
        if columns.group and (group := batch.stream.columns.group) and table.has(group):
            kept[columns.group] = table.texts(group)

        def entry(i: int, point: Vectors, shown: str, to_label: TextInput) -> _Entry:
            cells = {name: text for name, text in zip((columns.text, columns.text_pair), to_label, strict=True) if name}
            row = cells | {name: one[batch.positions[i]] for name, one in kept.items()} if self._for_labelling else {}
            quoted = example(batch, reasons, surest, i)
            return _Entry(int(keys[i]), quoted, point.copy(), TextInput(shown), row, batch.errors[i])

        self._uncovered.offer(
            low_support, keys, [keys / 1], lambda i: entry(i, points[i], excerpt(batch.inputs[i].text), batch.inputs[i])
        )
        if (weighing := reasons.weighing) is None or weighing.beats_chance is False:
            return
        self._stored, cut, places = weighing.votes.stored, weighing.ablation.cut, weighing.unexplained_passages
        self._background = self._background or [TextInput(excerpt(one.text)) for one in cut.alone[:SAMPLE_ROWS]]
        rows = np.flatnonzero(places >= 0)
        rows = rows[weighing.votes.presence[places[rows]].max(axis=1) < 0.5]
        self._unexplained_rows += len(rows)

        def passage(i: int) -> _Entry:
            text = cut.spans[i][places[i] - cut.starts[i]].of(cut.inputs[i])
            return entry(i, weighing.votes.keys[places[i]], text, cut.alone[places[i]])

        self._unexplained.offer(rows, keys, [keys / 1], passage)

    def uncovered_groups(self, total: float) -> list[UncoveredGroup]:
        """Groups of similar inputs, largest first, with sizes scaled up to `total` inputs."""
        entries = self._uncovered.items()
        vocabulary = Vocabulary([entry.text for entry in entries])
        return [
            UncoveredGroup(
                rows=round(total * _share(self._uncovered, members)),
                words=vocabulary.telling_words([entry.text for entry in members])[:_SHOWN],
                examples=[entry.example for entry in members[:EXAMPLES]],
            )
            for members in self._k_means(min(_MOST_UNCOVERED, math.ceil(math.sqrt(len(entries) / 4))))
        ]

    @cached_property
    def unexplained_groups(self) -> list[UnexplainedGroup]:
        """Once all rows have come. Sizes are scaled up from the sample."""
        groups = list[UnexplainedGroup]()
        vocabulary = Vocabulary([entry.text for entry in self._unexplained.items()] + self._background)
        for members in self._passage_clusters:
            texts, errors = [one.text for one in members], [one.error for one in members if not np.isnan(one.error)]
            group = UnexplainedGroup(
                rows=round(self._unexplained_rows * _share(self._unexplained, members)),
                name=name_of([], texts, [group.name for group in groups]),
                words=vocabulary.telling_words(texts),
                passages=[excerpt(text, 200) for text, _ in dict.fromkeys(texts)][:_SHOWN],
                error_rate=rate(sum(errors), len(errors)),
                examples=[entry.example for entry in members[:EXAMPLES]],
            )
            groups.append(group)
        return groups

    def inputs_to_label(self, count: int) -> list[dict[str, object]]:
        """The most central input of each of `count` clusters: varied, yet typical rather than outlying."""
        return [members[0].cells | {"selected_for": "unlike the stored rows"} for members in self._k_means(count)]

    def passages_to_label(self, count: int) -> list[dict[str, object]]:
        """The groups take turns, each offering its most typical passages first."""
        offers = (
            [entry.cells | {"selected_for": f"decided, and has no known reason: {group.name}"} for entry in members]
            for group, members in zip(self.unexplained_groups, self._passage_clusters, strict=True)
        )
        return [row for turn in zip_longest(*offers) for row in turn if row][:count]

    def _k_means(self, count: int) -> list[list[_Entry]]:
        """Clusters of the uncovered inputs, largest first, each with its most central member first."""
        from sklearn.cluster import KMeans

        if not (entries := self._uncovered.items()[::-1]):
            return []
        points = np.stack([entry.point for entry in entries]).astype(np.float64)
        fitted = KMeans(min(count, len(np.unique(points, axis=0))), n_init=1, random_state=self._seed).fit(points)
        clusters: dict[int, list[_Entry]] = {}
        for i in np.argsort(np.linalg.norm(points - fitted.cluster_centers_[fitted.labels_], axis=1), kind="stable"):
            clusters.setdefault(fitted.labels_[i], []).append(entries[i])
        return sorted(clusters.values(), key=lambda members: -_share(self._uncovered, members))

    @cached_property
    def _passage_clusters(self) -> list[list[_Entry]]:
        """By average linkage, ordered as those of `_k_means`. Each is as tight as a stored reason's passages are."""
        from scipy.cluster.hierarchy import fcluster, linkage
        from sklearn.metrics import euclidean_distances

        if (stored := self._stored) is None or len(entries := self._unexplained.items()[::-1]) < _FEWEST_PASSAGES:
            return []
        passages, slots = np.nonzero(stored.shares >= 0.5)
        reasons, keys = stored.labels.ids[stored.rows[passages], slots], stored.encoded.keys
        known = [keys[passages[reasons == one][:200]].astype(np.float64) for one in np.unique(reasons)]
        spreads = [_spread(one) for one in known if len(one) > 2]
        limit = float(np.median(spreads)) if spreads else _USUAL_SPREAD * _spread(keys)
        points = np.stack([entry.point for entry in entries]).astype(np.float64)
        squared, clusters = euclidean_distances(points, squared=True), []
        numbers = fcluster(linkage(squared[np.triu_indices(len(points), 1)], "average"), limit, "distance")
        for number in np.argsort(-np.bincount(numbers), kind="stable"):
            rows = np.flatnonzero(numbers == number)
            if len({entries[i].text for i in rows}) < max(_FEWEST_PASSAGES, _LEAST_SHARE * len(entries)):
                continue
            # Passages that lie as near to a stored reason are doubtful cases of it, and nothing new.
            if all(euclidean_distances(points[rows], one, squared=True).mean() > limit for one in known):
                clusters.append([entries[i] for i in rows[np.argsort(squared[np.ix_(rows, rows)].sum(axis=1))]])
        return clusters[:_MOST_UNEXPLAINED]


def sheet_to_label(gaps: Sequence[Gaps], contents: DatastoreContents, count: int) -> pa.Table:
    """The label sets take turns. Up to two thirds of the rows are deciding passages of no known reason."""
    stored, distinct = contents.info.columns, dict[object, dict[str, object]]()
    passages = zip_longest(*(one.passages_to_label(math.ceil(2 / 3 * count / len(gaps))) for one in gaps))
    for row in filter(None, chain(*passages, *zip_longest(*(one.inputs_to_label(count) for one in gaps)))):
        distinct.setdefault((row[stored.text], stored.text_pair and row[stored.text_pair]), row)
    rows = [row | dict.fromkeys(contents.label_sets) for row in list(distinct.values())[:count]]
    names = [stored.text, stored.text_pair, *contents.label_sets, *chain(*rows), "selected_for"]
    return pa.table({name: to_arrow([row.get(name) for row in rows]) for name in dict.fromkeys(names) if name})


def _share(sample: Best[_Entry], members: Sequence[_Entry]) -> float:
    """The members' share of the sampled rows, in which a text counts as often as it came."""
    return sum(sample.copies[entry.key] for entry in members) / sample.copies.total()


def _spread(keys: Floats | Vectors) -> float:
    """The mean squared distance between two of the keys."""
    return 2 * float(keys.var(axis=0, ddof=1, dtype=np.float64).sum()) if len(keys) > 1 else 0.0
