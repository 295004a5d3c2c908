"""The few inputs and stored rows that a report shows in full, and how they are chosen in bounded memory.

Among them are those worth a second look: likely errors where there is no gold label, and gold labels that are likely
wrong. Where reasons go with classes, as emotions go with sentiments, the stored rows are a second opinion on the class.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from scipy.special import expit, logit

from knn_pipeline.analysis.report.results import Example, MarkedPassage, Mistake, StoredRow
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.building.projections import fit_whitening
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.explaining.describing import describe_passages
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.models.interface import Predictor
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, label_shares, normalised
from knn_pipeline.text import KnownLabels
from knn_pipeline.types import TextInput

T = TypeVar("T")
EXAMPLES = 3
NEIGHBORS = 3
_MAX_CHARACTERS = 1_000
_PASSAGE_NEIGHBORS = 5
UNCERTAINTY_WEIGHT = 0.1
_FEWEST_ROWS = 30
_PROBE_ROWS = 5_000
_LEAST_KAPPA = 0.3
_LEAST_SHARE = 0.2
_FLOOR = 0.01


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


class ReviewLists:
    """The likeliest errors among rows without gold, and the likeliest wrong gold labels among the errors."""

    def __init__(self, encoder: Predictor, count: int) -> None:
        self.likely_errors, self.suspect_gold = Best[Example](count), Best[Example](count)
        self._encoder, self._count = encoder, count
        self._opinions: dict[str, SecondOpinion | None] = {}

    @property
    def risk_from(self) -> Literal["reasons", "uncertainty"] | None:
        if self._encoder.head.kind == "regression" or not self._count:
            return None
        return "reasons" if any(self._opinions.values()) else "uncertainty"

    def add(self, batch: Batch) -> None:
        if not self._count:
            return
        explained = batch.reasons
        forms, wrong, unlabelled = batch.identity.plain_forms, np.flatnonzero(batch.wrong), np.isnan(batch.errors)
        if self._encoder.head.kind == "regression":
            far = np.abs(batch.misses)
            self.suspect_gold.offer(wrong, forms, [far], partial(example, batch, explained[0], far))
            return
        heard = [(opinion, reasons) for reasons in explained if (opinion := self._opinion(reasons))]
        risks = risk(batch.predictions.uncertainty, [opinion.against(batch, reasons) for opinion, reasons in heard])
        shown = heard[0][1] if heard else explained[0]
        self.likely_errors.offer(np.flatnonzero(unlabelled), forms, [risks], partial(example, batch, shown, risks))
        # A gold label is doubted only where the prediction is more likely right than wrong.
        doubted = wrong[risks[wrong] < 0.5]
        self.suspect_gold.offer(doubted, forms, [-risks], partial(example, batch, shown, 1 - risks))

    def _opinion(self, reasons: Reasons) -> "SecondOpinion | None":
        if (name := reasons.label_set.name) not in self._opinions:
            self._opinions[name] = SecondOpinion.fit(reasons.label_set, reasons.contents.rows, self._encoder)
        return self._opinions[name]


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """The class that an input's reasons go with, by the mean of the vote and of a ridge regression on the keys.

    Attributes:
        classes: The position of each of the model's answers in `table`.
        table: (labels, classes), the class that each label goes with.
    """

    label_set: LabelSet
    classes: dict[str, int]
    table: Floats
    whitening: LinearMap
    ridge: Any

    @classmethod
    def fit(cls, label_set: LabelSet, stored: Rows, encoder: Predictor) -> "SecondOpinion | None":
        """None where the reasons go with no class, as topics do not, or the head does not choose one class."""
        from sklearn.linear_model import Ridge

        head, labels = encoder.head, label_set.labels
        if head.kind == "softmax":
            classes = {name: i for i, name in enumerate(head.names)}
        elif head.kind == "sigmoid" and len(head.names) == 1:
            classes = {head.name(()): 0, head.names[0]: 1}
        else:
            return None
        rows = np.random.default_rng(0).permutation(labels.labelled)[:_PROBE_ROWS]
        if len(rows) < _FEWEST_ROWS or (table := _classes_of_labels(label_set, rows, stored, encoder, classes)) is None:
            return None
        keys = label_set.index.keys.take(rows)
        whitening = fit_whitening(keys, parts=len(label_set.index.representations))
        targets = np.einsum("nm,nmc->nc", label_shares(labels.ids[rows]), table[labels.ids[rows]])
        return cls(label_set, classes, table, whitening, Ridge().fit(whitening(keys).astype(np.float64), targets))

    def against(self, batch: Batch, reasons: Reasons) -> Floats:
        """(n,): the share that goes to other classes than the predicted one."""
        cells = np.arange(len(batch.rows)), np.array([self.classes[name] for name in batch.predictions.names])
        voted = (reasons.votes.probabilities @ self.table)[cells]
        fitted = self.ridge.predict(self.whitening(reasons.keys))[cells]
        # The ridge regression was fitted to the stored rows, so their copies are judged by the vote alone.
        stored = self.label_set.identity.count_matches(batch.identity) > 0
        share = np.where(stored, voted, (voted + fitted) / 2)
        # If no reason goes with the predicted class, the vote is always against it, so the model's doubt is used.
        known = (self.table.max(axis=0) >= _LEAST_SHARE)[cells[1]] & reasons.votes.probabilities.any(axis=1)
        return np.where(known, 1 - share, batch.predictions.uncertainty)


def risk(uncertainty: Floats, against: list[Floats]) -> Floats:
    """From 0 to 1. It ranks rows, and is not calibrated."""
    if not against:
        return uncertainty
    own = logit(np.clip(uncertainty, 1e-12, 1 - 1e-12))
    others = logit(np.clip(np.mean(against, axis=0), _FLOOR, 1 - _FLOOR))
    return np.asarray(expit((others + UNCERTAINTY_WEIGHT * own) / (1 + UNCERTAINTY_WEIGHT)))


def _classes_of_labels(
    label_set: LabelSet, rows: Ids, stored: Rows, encoder: Predictor, classes: dict[str, int]
) -> Floats | None:
    """(labels, classes): the class of the same name, or else the one that the model gives the label's name.

    The model's answers on a label's rows cannot settle it: where it errs on most of them, they would teach its error.
    They only say whether the names can be trusted, and stand in for a name that cannot.
    """
    labels = label_set.labels
    spellings = KnownLabels(classes)
    is_reason = np.arange(len(labels.names)) != label_set.null
    namesakes = np.array([-1 if (found := spellings.find(name)) is None else classes[found] for name in labels.names])
    certain = np.eye(len(classes))
    if (namesakes >= 0).all():
        return np.asarray(certain[namesakes])

    said = encoder.predictions(encoder.predict([TextInput(name.replace("_", " ")) for name in labels.names]))
    named = np.where(namesakes >= 0, namesakes, [classes[name] for name in said.names])
    answers = np.array([*(classes.get(name, -1) for name in stored.answers.names), -1])[stored.answers.ids[rows]]
    rows, answers = rows[answers >= 0], answers[answers >= 0]
    counts = np.zeros((len(labels.names), len(classes)))
    np.add.at(counts, (labels.ids[rows], answers[:, None]), label_shares(labels.ids[rows]))
    shares = normalised(counts + normalised(counts.sum(axis=0)))

    trusted = namesakes >= 0
    if _kappa(counts[is_reason], certain[named[is_reason]]) >= _LEAST_KAPPA:
        seen = counts[np.arange(len(named)), named]
        trusted |= is_reason & ((seen + 1) / (counts.sum(axis=1) + 2) >= _LEAST_SHARE)
    elif not trusted.any() and _kappa(counts, certain[shares.argmax(axis=1)], fitted=True) < _LEAST_KAPPA:
        return None
    return np.where(trusted[:, None], certain[named], shares)


def _kappa(counts: Floats, guesses: Floats, *, fitted: bool = False) -> float:
    """Cohen's kappa of the (labels, classes) one-hot `guesses` with the answers in `counts`.

    Guesses that were `fitted` to those counts are right on one row of each label for nothing, so that row is left out.
    """
    if fitted:
        counts = np.maximum(counts - guesses, 0)
    if not (total := counts.sum()):
        return 0.0
    chance = counts.sum(axis=1) @ guesses @ counts.sum(axis=0) / total**2
    return float(((counts * guesses).sum() / total - chance) / (1 - chance)) if chance < 1 - 1e-9 else 0.0
