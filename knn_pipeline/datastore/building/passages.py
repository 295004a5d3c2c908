"""Stored rows cut into passages and encoded, so that they can vote on an input's passages."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.cutting import alone, part_read, split
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.building.passage_labels import label_passages
from knn_pipeline.datastore.building.projections import fit_whitening
from knn_pipeline.datastore.building.requests import candidates
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import RequestedSettings
from knn_pipeline.datastore.storage.passages import LabelledPassages, Passages, passage_keys
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR, Rows
from knn_pipeline.datastore.voting.passage_votes import cuts_at_commas
from knn_pipeline.datastore.voting.presence import FEWEST_ROWS
from knn_pipeline.models.interface import Encoder
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.types import Representation, Span, TextInput

logger = logging.getLogger(__name__)

MOST_ROWS = 5_000
MOST_LABELS = 300
_ROWS_OF_EACH_LABEL = 10
_COMPONENTS = 128
_PLAIN_SHARE = 0.98


def passage_representations(request: RequestedSettings, encoder: Encoder) -> list[Representation]:
    """The first layer, which knows a passage's topic, the middle one, and the last two, which know its tone.

    A request that leaves nothing to tune gets its own representation alone, so that no row is encoded twice.
    """
    allowed = candidates(request, encoder)
    if not request.is_open:
        return allowed
    best = min(allowed, key=lambda one: (-one.layer, one.site != "ffn_input", one.pooling != "mean"))
    return [replace(best, layer=layer) for layer in sorted({1, best.layer // 2, best.layer - 1, best.layer} - {0})]


def with_passages(contents: DatastoreContents, cache: KeyCache) -> DatastoreContents:
    """The datastore with passages for each label set that gains by them."""
    encoding = _Encoding(contents, cache)
    label_sets = {}
    for name, label_set in contents.label_sets.items():
        labels, stored = label_set.labels, None
        if len(labels.labelled) >= FEWEST_ROWS and 2 <= len(labels.names) <= MOST_LABELS:
            wanted = passage_representations(label_set.requested, cache.encoder)
            rows = _sample(label_set, labels.labelled, MOST_ROWS, cache.has(wanted), contents.info.seed)
            if _worth_encoding(label_set, rows, encoding.spans(rows), len(wanted)):
                logger.info("Finding which passages hold the labels of %r", name)
                ids, spans, vectors = encoding.encode(rows, wanted)
                whitening = {one: _whitening(vectors[one]) for one in wanted}
                passages = Passages(whitening, ids, spans, passage_keys(whitening, vectors))
                stored = label_passages(passages, label_set, contents)
        label_sets[name] = replace(label_set, passages=stored)
    return replace(contents, label_sets=label_sets)


def stored_representations(label_sets: Iterable[LabelSet]) -> list[Representation]:
    """What the passages of new rows will need, besides the rows' own keys."""
    return sorted({name for one in label_sets if one.passages for name in one.passages.encoded.whitening})


def with_more_passages(contents: DatastoreContents, cache: KeyCache, new: Ids) -> DatastoreContents:
    """Encode the passages of the `new` rows, and infer all labels again. The label sets still hold the old ones."""
    encoding = _Encoding(contents, cache)
    label_sets = dict(contents.label_sets)
    for name, label_set in contents.label_sets.items():
        if label_set.passages is not None:
            old, labelled = label_set.passages.encoded, np.intersect1d(new, label_set.labels.labelled)
            room = max(0, 2 * MOST_ROWS - len(np.unique(old.ids)))
            rows = _sample(label_set, labelled, room, np.ones(len(contents.rows), bool), contents.info.seed)
            if len(rows):
                ids, spans, vectors = encoding.encode(rows, list(old.whitening))
                keys = np.concatenate([old.keys, passage_keys(old.whitening, vectors)])
                old = Passages(old.whitening, np.concatenate([old.ids, ids]), np.concatenate([old.spans, spans]), keys)
            label_sets[name] = replace(label_set, passages=_relabelled(old, label_set, contents))
    return replace(contents, label_sets=label_sets)


def with_passages_relabelled(contents: DatastoreContents, names: Collection[str]) -> DatastoreContents:
    """After an edit: drop the passages of rows that are gone, and infer the others' labels again, with no model.

    A label set loses its passages if some label is left with none.
    """
    label_sets = {
        name: replace(one, passages=one.passages and _relabelled(one.passages.encoded, one, contents))
        for name, one in contents.label_sets.items()
        if name in names
    }
    return replace(contents, label_sets={**contents.label_sets, **label_sets})


def _relabelled(passages: Passages, label_set: LabelSet, contents: DatastoreContents) -> LabelledPassages | None:
    labels, rows = label_set.labels, contents.rows.positions(passages.ids)
    kept = (rows >= 0) & (labels.ids[rows, 0] >= 0)
    known = np.unique(labels.ids[rows[kept]])
    if np.count_nonzero(known >= 0) < len(labels.names) or len(labels.names) > MOST_LABELS:
        return None
    return label_passages(passages.select(kept), label_set, contents)


def _sample(label_set: LabelSet, rows: Ids, count: int, preferred: NDArray[np.bool_], seed: int) -> Ids:
    """`count` of `rows` at random, those that are `preferred` first, and enough more to show every label."""
    rows = rows[np.lexsort((scrambled(label_set.identity.groups[rows], seed), ~preferred[rows]))]
    places, slots = np.nonzero(label_set.labels.ids[rows] >= 0)
    labels = label_set.labels.ids[rows][places, slots]
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.union1d(rows[:count], rows[places[order[ranks < _ROWS_OF_EACH_LABEL]]])


def _worth_encoding(label_set: LabelSet, rows: Ids, spans: Sequence[Sequence[Span]], layers: int) -> bool:
    """Rows of one passage and one label are passages already. Only a sample that is all of them can do better."""
    plain = np.array([len({span.field for span in own}) == len(own) for own in spans])
    plain &= (label_set.labels.ids[rows] >= 0).sum(axis=1) == 1
    return plain.mean() < _PLAIN_SHARE or (layers > 1 and len(rows) == len(label_set.labels.labelled))


def _whitening(vectors: Vectors) -> LinearMap:
    whole = fit_whitening(vectors)
    return replace(whole, matrix=np.ascontiguousarray(whole.matrix[:, :_COMPONENTS]))


class _Encoding:
    """Encodes each passage once, for all label sets. A row that is its own passage uses the row's key."""

    def __init__(self, contents: DatastoreContents, cache: KeyCache) -> None:
        self._rows, self._cache, self._at_commas = contents.rows, cache, cuts_at_commas(contents)
        self._split: dict[int, tuple[TextInput, list[Span]]] = {}

    def spans(self, rows: Ids) -> list[list[Span]]:
        todo = np.array([row for row in rows.tolist() if row not in self._split], np.int64)
        inputs = self._rows.inputs(todo)
        for row, one, read in zip(todo.tolist(), inputs, self._cache.encoder.characters_read(inputs), strict=True):
            seen = part_read(one, read)
            self._split[row] = seen, split(seen, at_commas=self._at_commas)
        return [self._split[row][1] for row in rows.tolist()]

    def encode(self, rows: Ids, wanted: Sequence[Representation]) -> tuple[Ids, Ids, Mapping[Representation, Vectors]]:
        """For each passage of these rows: its row's id, its span and its vectors."""
        spans = self.spans(rows)
        owners = np.repeat(rows, list(map(len, spans)))
        inputs = [alone(*self._split[row], i) for row in rows.tolist() for i in range(len(self._split[row][1]))]
        table = pa.table({TEXT: [one.text for one in inputs], TEXT_PAIR: [one.text_pair for one in inputs]})
        cache, everything = self._cache.for_rows(Rows.unanswered(table, RowIdentity.of(inputs))), np.arange(len(inputs))
        cache.encode(everything, wanted, predict=False)
        vectors = {one: cache.keys(one, everything).take(everything) for one in wanted}
        return self._rows.ids[owners], np.array([span for own in spans for span in own], np.int64), vectors
