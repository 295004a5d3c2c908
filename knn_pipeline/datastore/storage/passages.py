"""The passages of stored rows, which vote on an input's passages, and the one file that holds them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from knn_pipeline.datastore.search.index import Index, LinearMap
from knn_pipeline.datastore.storage.manifest import PassageRecord, PresenceModel
from knn_pipeline.datastore.storage.prototypes import Prototypes
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.files.blob import Blob
from knn_pipeline.matmul import wide_product
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, unit
from knn_pipeline.types import Representation

# The weight of a key beside its probe scores, whose spread is 1. It makes neighbours read alike at no cost in accuracy.
KEY_WEIGHT = 0.6
# A sentence encoder knows a passage's topic. The model's own scores add its tone, with this weight.
_TONE_WEIGHT = 0.2
# The share of the passages' mean that is taken off their topics. The rest tells a datastore's subject from any other.
_CENTRING = 0.75
_PASSAGES_FOR_TONE = 50
# The spread of cosines is drawn towards this value, as if by so many more passages.
_USUAL_SPREAD, _MORE_PASSAGES = 0.15, 5
_OF_NAMES = ("names", "denials")


@dataclass(frozen=True, eq=False)
class Passages:
    """n passages as they were encoded. Nothing here depends on a row's label.

    Attributes:
        whitening: For each of the model's own representations, the map to its part of a key. There is none if the
            keys come from the sentence encoder.
        ids: (n,), the id of each passage's row.
        spans: (n, 3), each a `Span` of that row. An empty one stands for the whole row.
        keys: (n, d), from `layer_keys` or from `sentence_keys`.
        tones: How many of the keys' last columns are the model's scores.
        others: The sentence encoder's vectors of stock sentences on many other subjects.
        usual_tone: (tones,), the model's mean scores for some of those. Only prototypes need it.
        names: For each label, (2, d): its name's vector, and the way to that of its denial. Only prototypes need them.
    """

    whitening: Mapping[Representation, LinearMap]
    ids: Ids
    spans: Ids
    keys: Vectors
    tones: int = 0
    others: Vectors | None = None
    usual_tone: Vectors | None = None
    names: Mapping[str, Vectors] = field(default_factory=dict)

    def select(self, chosen: NDArray[np.bool_]) -> "Passages":
        return replace(self, ids=self.ids[chosen], spans=self.spans[chosen], keys=self.keys[chosen])

    def parts(self, keys: Vectors) -> tuple[Vectors, Vectors]:
        """The sentence encoder's vectors in these keys, and the model's scores from 0 to 1."""
        width = keys.shape[1] - self.tones
        return keys[:, :width], keys[:, width:] / np.float32(_TONE_WEIGHT)

    def topics(self, keys: Vectors) -> Floats:
        """Unit vectors for what these passages are about, less their tone and most of what all stored ones share."""
        mean, tone = self._shared
        centred = keys[:, : len(mean)] - _CENTRING * mean
        return unit(centred - np.outer((centred * tone).sum(axis=1), tone))

    @cached_property
    def _shared(self) -> tuple[Floats, Floats]:
        """The stored embeddings' mean, and the direction in which they change most with the model's scores."""
        embeddings, scores = np.split(self.keys.astype(np.float64), [self.keys.shape[1] - self.tones], axis=1)
        mean = embeddings.mean(axis=0)
        if not self.tones or len(embeddings) < _PASSAGES_FOR_TONE:
            return mean, np.zeros(len(mean))
        return mean, np.linalg.svd((embeddings - mean).T @ scores, full_matrices=False)[0][:, 0]


def layer_keys(whitening: Mapping[Representation, LinearMap], vectors: Embeddings) -> Vectors:
    parts = [whiten(vectors[representation]) for representation, whiten in whitening.items()]
    return np.asarray(np.concatenate(parts, axis=1) / np.sqrt(len(parts)), np.float32)


def sentence_keys(embeddings: Vectors, log_odds: NDArray[np.floating]) -> Vectors:
    """From a sentence encoder's unit vectors, and the explained model's (n, outputs) log-odds for the same passages."""
    tone = _TONE_WEIGHT * (1 + np.tanh(np.nan_to_num(log_odds) / 3)) / 2  # A refused passage counts as neutral.
    return np.concatenate([embeddings, tone], axis=1, dtype=np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledPassages:
    """Passages with the labels that were inferred for them.

    Attributes:
        rows: (n,), the position of each passage's row.
        labels: Those of all rows.
        shares: (n, most labels on a row): the passage's share in each of its row's labels. The rest is no reason.
        probe: (d, labels + 1), the directions that tell the labels apart. It has no columns with very many labels, or
            with so few rows that prototypes take its place.
        presence: None in a datastore of format 2, which is calibrated when it is first used.
        distances: Held-out passages' mean squared distances to their neighbours, for `support`.
    """

    encoded: Passages
    rows: Ids
    labels: Labels
    shares: Floats
    probe: Vectors
    k: int
    temperature: float
    presence: PresenceModel | None
    distances: Floats

    @cached_property
    def points(self) -> Vectors:
        """Those of the passages that are `voting`."""
        return self.project(self.encoded.keys[self.voting])

    def project(self, keys: Vectors) -> Vectors:
        """The vectors between which distances are taken."""
        scores = wide_product(keys, self.probe.astype(np.float64)) if self.probe.size else keys[:, :0]
        return np.concatenate([scores, KEY_WEIGHT * keys], axis=1, dtype=np.float32)

    @cached_property
    def prototypes(self) -> Prototypes | None:
        encoded = self.encoded
        if encoded.others is None or encoded.usual_tone is None:
            return None
        names, denials = self.name_vectors
        stock = names, denials, encoded.others, encoded.usual_tone
        return Prototypes.of(*encoded.parts(encoded.keys), *stock, self.rows, self.labels, self.shares)

    @property
    def name_vectors(self) -> Vectors:
        """(2, labels, d), with 0 for a name that the sentence encoder has not seen."""
        unseen = np.zeros((2, self.encoded.keys.shape[1] - self.encoded.tones), np.float32)
        return np.stack([self.encoded.names.get(name, unseen) for name in self.labels.names], axis=1)

    @property
    def by_prototypes(self) -> bool:
        """Whether prototypes name a passage's reason, so that its neighbours only show examples."""
        return not self.probe.size and self.encoded.usual_tone is not None

    @cached_property
    def voting(self) -> Ids:
        """The passages that can be neighbours. A guess from names may be shown as an example, but never votes."""
        return np.arange(len(self.rows)) if self.by_prototypes else np.flatnonzero(~self.labels.unlabelled[self.rows])

    def judge(self, keys: Vectors) -> tuple[Floats, Floats]:
        """The (n, labels) shares and closeness that the prototypes give."""
        assert self.prototypes is not None
        return self.prototypes.judge(*self.encoded.parts(keys))

    def closeness(self, keys: Vectors) -> Floats:
        """(n, labels): how like each reason's stored passages these are, in standard deviations from the usual.

        The vote only says which reason is nearest. This says whether it is near, and so tells an unknown cause.
        A passage that is more like a sentence on some other subject loses the difference once more.
        """
        if self.by_prototypes:
            return self.judge(keys)[1]
        centres, usual, spread = self._centres
        topics = self.encoded.topics(keys)
        cosines = wide_product(topics, centres.T)
        if len(self._other_subjects):
            rival = wide_product(topics, self._other_subjects.T).max(axis=1, keepdims=True)
            cosines -= np.maximum(rival - cosines, 0)
        return np.asarray((cosines - usual) / spread)

    @cached_property
    def _other_subjects(self) -> Floats:
        """The topics of the stock sentences, less those that are on the subject of one of the reasons."""
        if self.encoded.others is None:
            return np.empty(0)
        centres, usual, _ = self._centres
        topics = self.encoded.topics(self.encoded.others)
        return np.asarray(topics[wide_product(topics, centres.T).max(axis=1) < usual])

    @cached_property
    def leanings(self) -> Floats | None:
        """(outputs, labels): how much more than usual each reason's passages speak for each output, from −1 to 1."""
        if not self.encoded.tones:
            return None
        tones = self.encoded.keys[:, -self.encoded.tones :] / _TONE_WEIGHT
        sums = self._members @ (tones - tones.mean(axis=0))
        return np.asarray(sums.T / (self._members.sum(axis=1) + _MORE_PASSAGES))

    @cached_property
    def _members(self) -> csr_array:
        """(labels, n): each passage's share in each reason."""
        passages, slots = np.nonzero(self.shares > 0.01)
        cells = self.labels.ids[self.rows[passages], slots], passages
        return csr_array((self.shares[passages, slots], cells), (len(self.labels.names), len(self.rows)))

    @property
    def centres(self) -> Floats:
        return self._centres[0]

    @cached_property
    def _centres(self) -> tuple[Floats, float, float]:
        """Each reason's mean topic, and the mean and the spread of stored passages' cosines to their own reason's."""
        keys, cells = self.encoded.topics(self.encoded.keys), self._members.tocoo()
        sums, reasons, passages, shares = self._members @ keys, cells.row, cells.col, cells.data
        # Each passage is compared with the others of its reason alone, as a new one would be.
        others = sums[reasons] - shares[:, None] * keys[passages]
        cosines = (unit(others) * keys[passages]).sum(axis=1)
        weights = shares * (np.linalg.norm(others, axis=1) > 0.1) + 1e-9
        usual = float(weights @ cosines / max(weights.sum(), 1e-9))
        variance = weights @ np.square(cosines - usual) + _MORE_PASSAGES * _USUAL_SPREAD**2
        return unit(sums), usual, float(np.sqrt(variance / (weights.sum() + _MORE_PASSAGES)))


def pack_passages(passages: LabelledPassages, add_file: Callable[[Blob], str]) -> PassageRecord:
    encoded = passages.encoded
    arrays: dict[str, NDArray[Any]] = {
        "id": encoded.ids,
        "span": encoded.spans,
        "keys": encoded.keys,
        "shares": passages.shares,
        "probe": passages.probe,
        "distances": passages.distances,
    }
    arrays |= {name: found for name in ("others", "usual_tone") if (found := getattr(encoded, name)) is not None}
    arrays |= dict(zip(_OF_NAMES, passages.name_vectors, strict=True)) if encoded.names else {}
    for representation, whiten in encoded.whitening.items():
        arrays |= {f"{representation}.centre": whiten.centre, f"{representation}.matrix": whiten.matrix}
    return PassageRecord(
        file=add_file(Blob.of_arrays(arrays)),
        count=len(encoded.ids),
        representations=tuple(encoded.whitening),
        tones=encoded.tones,
        k=passages.k,
        temperature=passages.temperature,
        presence=passages.presence,
    )


def unpack_passages(
    record: PassageRecord, files: Mapping[str, Blob], rows: Rows, labels: Labels, index: Index
) -> LabelledPassages:
    """The file may be a stranger's. A `ValueError` says what in it does not fit the manifest or the rows."""
    arrays, array = files[record.file].arrays(), partial(files[record.file].array, whose="the passages'")
    count, hidden = record.count, index.parts[index.representation].dimension
    whitening = {
        name: LinearMap(
            array(f"{name}.centre", np.float32, hidden), array(f"{name}.matrix", np.float32, hidden, None), True
        )
        for name in record.representations
    }
    keys = array("keys", np.float32, count, sum(whiten.matrix.shape[1] for whiten in whitening.values()) or None)
    ids, spans = array("id", np.int64, count), array("span", np.int64, count, 3)
    positions, shares = rows.positions(ids), array("shares", np.float64, count, labels.ids.shape[1])
    if (positions < 0).any() or (labels.ids[positions, 0] < 0).any():
        raise ValueError("some passages belong to no labelled row")
    if (spans < 0).any() or (spans[:, 0] >= len(rows.text_columns)).any() or ((shares < 0) | (shares > 1)).any():
        raise ValueError("some passages' spans or shares are out of range")
    if record.tones >= keys.shape[1]:
        raise ValueError("the passages' keys hold nothing but scores")
    if shares[labels.ids[positions] < 0].any():
        raise ValueError("some passages have shares in labels that their rows lack")
    width = keys.shape[1] - record.tones
    others = array("others", np.float32, None, width) if {"others", "usual_tone"} & arrays.keys() else None
    has_prototypes = "usual_tone" in arrays or labels.defining is not None
    usual_tone = array("usual_tone", np.float32, record.tones) if has_prototypes else None
    shape = len(labels.names), width
    names = [array(one, np.float32, *shape) if one in arrays else np.zeros(shape, np.float32) for one in _OF_NAMES]
    named = {name: vectors for name, vectors in zip(labels.names, np.stack(names, 1), strict=True) if vectors.any()}
    return LabelledPassages(
        encoded=Passages(whitening, ids, spans, keys, record.tones, others, usual_tone, named),
        rows=positions,
        labels=labels,
        shares=shares,
        probe=array("probe", np.float32, keys.shape[1], len(labels.names) + 1 if arrays["probe"].size else 0),
        k=record.k,
        temperature=record.temperature,
        presence=record.presence,
        distances=array("distances", np.float64, None),
    )
