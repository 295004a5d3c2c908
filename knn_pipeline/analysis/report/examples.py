"""The few inputs and stored rows that a report shows in full, and how they are chosen in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from knn_pipeline.analysis.report.results import Example, MarkedPassage, Mistake
from knn_pipeline.analysis.results import StoredRow
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.explaining.describing import describe_passages
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids

T = TypeVar("T")
EXAMPLES = 3
NEIGHBORS = 3
_MAX_CHARACTERS = 1_000
_PASSAGE_NEIGHBORS = 5


def excerpt(text: str, length: int = _MAX_CHARACTERS) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def nearest_voters(rows: Ids, weights: Floats) -> list[tuple[int, float]]:
    """The positions and weights of the first of one input's neighbours."""
    pairs = zip(rows[:NEIGHBORS].tolist(), weights[:NEIGHBORS].tolist(), strict=True)
    return [(row, weight) for row, weight in pairs if row >= 0]


def stored_rows(voters: Sequence[tuple[int, float | None]], stored: Rows, labels: Labels) -> list[StoredRow]:
    rows = np.array([row for row, _ in voters], np.int64)
    return [
        StoredRow(id=id_, text=excerpt(text), text_pair=pair and excerpt(pair), labels=labels.names_of(row), weight=w)
        for (row, w), id_, (text, pair) in zip(voters, stored.ids[rows].tolist(), stored.inputs(rows), strict=True)
    ]


def mistake(batch: Batch, length: int, i: int) -> Mistake:
    """Input `i` of a batch, cut to `length` characters, with the model's answer."""
    (text, pair), said, gold = batch.inputs[i], batch.predictions.names[i], batch.gold_names[i]
    pair = pair and excerpt(pair, length)
    return Mistake(row=batch.rows[i], text=excerpt(text, length), text_pair=pair, prediction=said, gold=gold)


def example(batch: Batch, reasons: Reasons, scores: Floats, i: int) -> Example:
    """Input `i` of a batch, with its one of the `scores`, its nearest stored rows and its passages."""
    said, gold = batch.predictions.answers[i], batch.gold[i]
    several = batch.predictions.head.kind == "sigmoid" and len(batch.predictions.head.names) > 1
    said, gold = (said, gold) if several and gold is not None else ((), ())
    voters = nearest_voters(reasons.votes.neighbors.rows[i], reasons.votes.weights[i])
    return Example(
        **dict(mistake(batch, _MAX_CHARACTERS, i)),
        score=scores[i],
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
    """The `count` items of highest rank among those offered, with one for each key.

    Attributes:
        copies: How often the key of each kept item was offered.
    """

    def __init__(self, count: int) -> None:
        self._count, self.copies = count, Counter[int]()
        self._heap: list[tuple[tuple[float, ...], int]] = []
        self._items: dict[int, T] = {}

    def offer(self, rows: Ids, keys: Ids, ranks: Sequence[Floats], make: Callable[[int], T]) -> None:
        """Offer these `rows` of a batch. Later `ranks` break the ties of earlier ones."""
        for i in rows[np.lexsort([-rank[rows] for rank in reversed(ranks)])].tolist():
            entry = tuple(float(rank[i]) for rank in ranks), int(keys[i])
            if entry[1] not in self._items:
                if len(self._heap) == self._count:
                    if not self._heap or entry[0] <= self._heap[0][0]:
                        break
                    worst = heapq.heappop(self._heap)[1]
                    del self._items[worst], self.copies[worst]
                heapq.heappush(self._heap, entry)
                self._items[entry[1]] = make(i)
            self.copies[entry[1]] += 1

    def items(self) -> list[T]:
        return [self._items[key] for _, key in sorted(self._heap, reverse=True)]
