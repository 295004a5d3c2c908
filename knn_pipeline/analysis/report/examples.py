"""The few inputs and stored rows that a report shows in full: typical ones, and those unlike every stored row."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.discovery.naming import Vocabulary
from knn_pipeline.analysis.report.results import Example, MarkedPassage, UncoveredGroup
from knn_pipeline.analysis.results import StoredRow
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.explaining.describing import describe_passages
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import TextInput

T = TypeVar("T")
EXAMPLES = 3
NEIGHBORS = 3
_MAX_CHARACTERS = 1_000
_PASSAGE_NEIGHBORS = 5
Record = dict[str, object]
Voters = list[tuple[int, float]]
SAMPLE_ROWS = 2_000
_MOST_GROUPS = 6
_WORDS = 5


def excerpt(text: str, length: int = _MAX_CHARACTERS) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def nearest_voters(rows: Ids, weights: Floats) -> Voters:
    """The positions and weights of the first of one input's neighbours."""
    pairs = zip(rows[:NEIGHBORS].tolist(), weights[:NEIGHBORS].tolist(), strict=True)
    return [(row, weight) for row, weight in pairs if row >= 0]


def stored_rows(voters: Sequence[tuple[int, float | None]], stored: Rows, labels: Labels) -> list[StoredRow]:
    rows = np.array([row for row, _ in voters], np.int64)
    return [
        StoredRow(id=id_, text=excerpt(text), text_pair=pair and excerpt(pair), labels=labels.names_of(row), weight=w)
        for (row, w), id_, (text, pair) in zip(voters, stored.ids[rows].tolist(), stored.inputs(rows), strict=True)
    ]


def example(batch: Batch, reasons: Reasons, i: int, score: float) -> Example:
    """Input `i` of a batch, with its nearest stored rows and its passages."""
    (text, pair), said, gold = batch.inputs[i], batch.predictions.answers[i], batch.gold[i]
    several = batch.predictions.head.kind == "sigmoid" and len(batch.predictions.head.names) > 1
    said, gold = (said, gold) if several and gold is not None else ((), ())
    voters = nearest_voters(reasons.votes.neighbors.rows[i], reasons.votes.weights[i])
    return Example(
        row=batch.rows[i],
        text=excerpt(text),
        text_pair=pair and excerpt(pair),
        prediction=batch.predictions.names[i],
        gold=batch.gold_names[i],
        score=score,
        neighbors=stored_rows(voters, reasons.contents.rows, reasons.label_set.labels),
        passages=_passages(reasons, i),
        false_labels=[str(name) for name in said if name not in gold],
        missed_labels=[str(name) for name in gold if name not in said],
    )


def _passages(reasons: Reasons, i: int) -> list[MarkedPassage]:
    if reasons.weighing is None:
        return []
    (passages,) = describe_passages(reasons.contents, reasons.label_set, reasons.weighing, _PASSAGE_NEIGHBORS, [i])
    return [
        MarkedPassage(
            field=passage["field"],
            start=passage["start"],
            end=min(passage["end"], _MAX_CHARACTERS),
            effect=passage["effect"] if passage["read"] else None,
            label=passage["reason"],
            like=(like := passage_example(passage)) and excerpt(like, 200),
        )
        for passage in passages
        if passage["start"] < _MAX_CHARACTERS - 1
    ]


class Best(Generic[T]):
    """The `count` items of highest rank among those offered, with one for each key."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._heap: list[tuple[tuple[float, ...], int]] = []
        self._items: dict[int, T] = {}

    def offer(self, rows: Ids, keys: Ids, ranks: Sequence[Floats], make: Callable[[int], T]) -> None:
        """Offer these `rows` of a batch. Later `ranks` break the ties of earlier ones."""
        for i in rows[np.lexsort([-rank[rows] for rank in reversed(ranks)])].tolist():
            entry = tuple(float(rank[i]) for rank in ranks), int(keys[i])
            if entry[1] in self._items:
                continue
            if len(self._heap) == self._count:
                if not self._heap or entry[0] <= self._heap[0][0]:
                    break
                del self._items[heapq.heappop(self._heap)[1]]
            heapq.heappush(self._heap, entry)
            self._items[entry[1]] = make(i)

    def items(self) -> list[T]:
        return [self._items[key] for _, key in sorted(self._heap, reverse=True)]


class TypicalInputs:
    """Per label, the distinct texts most sure to hold it; among equals, those nearest to their neighbours."""

    def __init__(self) -> None:
        self._kept: dict[int, Best[Example]] = defaultdict(lambda: Best(EXAMPLES))

    def add(self, batch: Batch, reasons: Reasons, eligible: NDArray[np.bool_]) -> None:
        held = (reasons.presence > 0) & eligible[:, None]
        for label in np.flatnonzero(held.any(axis=0)).tolist():
            self._offer(label, np.flatnonzero(held[:, label]), batch, reasons)

    def examples(self, label: int) -> list[Example]:
        return self._kept[label].items()

    def _offer(self, label: int, rows: Ids, batch: Batch, reasons: Reasons) -> None:
        # Unanimous votes differ only by rounding errors, which must not decide their order.
        scores = reasons.presence[:, label].round(9)
        ranks = scores, -reasons.votes.distance
        self._kept[label].offer(
            rows, batch.identity.plain_forms, ranks, lambda i: example(batch, reasons, i, scores[i])
        )


@dataclass
class Entry:
    example: Example
    point: Vectors
    record: Record
    input: TextInput
    error: float
    copies: int = 1


class InputSample:
    """A uniform sample of distinct texts: those whose salted hashes are the largest, so input order does not matter."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._salt = int(np.random.default_rng(seed).integers(2**63))
        self._heap: list[int] = []
        self._entries: dict[int, Entry] = {}

    def offer(self, batch: Batch, reasons: Reasons, i: int, point: Vectors, record: Record, text: TextInput) -> None:
        """Input `i` of a batch, with its row in a sheet to label, and the `text` that `point` stands for."""
        key = int(batch.identity.plain_forms[i]) ^ self._salt
        if key in self._entries:
            self._entries[key].copies += 1
        elif len(self._heap) < SAMPLE_ROWS or key > self._heap[0]:
            shown = example(batch, reasons, i, float(reasons.presence[i].max()))
            self._entries[key] = Entry(shown, point.copy(), record, text, batch.errors[i])
            heapq.heappush(self._heap, key)
            if len(self._heap) > SAMPLE_ROWS:
                del self._entries[heapq.heappop(self._heap)]

    def entries(self) -> list[Entry]:
        return [self._entries[key] for key in sorted(self._entries)]


class UncoveredSample(InputSample):
    """Inputs that are unlike every stored row."""

    def add(self, batch: Batch, reasons: Reasons, rows: Ids, records: Sequence[Record]) -> None:
        """Offer these `rows` of a batch. `pick` returns their `records`."""
        for i, point in zip(rows.tolist(), reasons.label_set.index.project(reasons.keys[rows]), strict=True):
            self.offer(batch, reasons, i, point, records[i], TextInput(excerpt(batch.inputs[i].text)))

    def groups(self, total: float) -> list[UncoveredGroup]:
        """Groups of similar inputs, largest first, with sizes scaled up to `total` inputs."""
        clusters = self._clusters(min(_MOST_GROUPS, math.ceil(math.sqrt(len(self._entries) / 4))))
        sampled = sum(entry.copies for entry in self._entries.values())
        vocabulary = Vocabulary([entry.input for entry in self._entries.values()])
        return [
            UncoveredGroup(
                rows=round(total * sum(entry.copies for entry in members) / sampled),
                words=vocabulary.telling_words([entry.input for entry in members])[:_WORDS],
                examples=[entry.example for entry in members[:EXAMPLES]],
            )
            for members in clusters
        ]

    def pick(self, count: int) -> list[Record]:
        """The most central input of each of `count` clusters: varied, yet typical rather than outlying."""
        return [members[0].record for members in self._clusters(count)]

    def _clusters(self, count: int) -> list[list[Entry]]:
        """k-means clusters, largest first, each with its most central member first."""
        from sklearn.cluster import KMeans

        if not (entries := self.entries()):
            return []
        points = np.stack([entry.point for entry in entries]).astype(np.float64)
        fitted = KMeans(min(count, len(np.unique(points, axis=0))), n_init=1, random_state=self._seed).fit(points)
        clusters: dict[int, list[Entry]] = {}
        for i in np.argsort(np.linalg.norm(points - fitted.cluster_centers_[fitted.labels_], axis=1), kind="stable"):
            clusters.setdefault(fitted.labels_[i], []).append(entries[i])
        return sorted(clusters.values(), key=lambda members: -sum(entry.copies for entry in members))
