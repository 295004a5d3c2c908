"""The passages of stored rows, which vote on an input's passages, and the one file that holds them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.datastore.search.index import Index, LinearMap
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.manifest import PassageRecord
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.files.blob import Blob
from knn_pipeline.matmul import wide_product
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation

# The weight of a key beside its probe scores, whose spread is 1. It makes neighbours read alike at no cost in accuracy.
KEY_WEIGHT = 0.6


@dataclass(frozen=True, eq=False)
class Presence:
    """presence(c) = sigmoid(slopes[c] · logit(vote for c) + intercepts[c]). Slopes of 0 mean the vote tells nothing."""

    slopes: Floats
    intercepts: Floats


@dataclass(frozen=True, eq=False)
class Passages:
    """n passages as they were encoded. Nothing here depends on a label.

    Attributes:
        whitening: For each representation, the map to its part of a key.
        ids: (n,), the id of each passage's row.
        spans: (n, 3), each a `Span` of that row.
        keys: (n, d), of length 1.
    """

    whitening: Mapping[Representation, LinearMap]
    ids: Ids
    spans: Ids
    keys: Vectors

    def select(self, chosen: NDArray[np.bool_]) -> "Passages":
        return Passages(self.whitening, self.ids[chosen], self.spans[chosen], self.keys[chosen])


def passage_keys(whitening: Mapping[Representation, LinearMap], vectors: Mapping[Representation, Vectors]) -> Vectors:
    parts = [whiten(vectors[representation]) for representation, whiten in whitening.items()]
    return np.asarray(np.concatenate(parts, axis=1) / np.sqrt(len(parts)), np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledPassages:
    """Passages with the labels that were inferred for them.

    Attributes:
        rows: (n,), the position of each passage's row.
        shares: (n, most labels on a row): the passage's share in each of its row's labels. The rest is no reason.
        probe: (d, labels + 1), the directions that tell the labels apart.
        distances: Held-out passages' mean squared distances to their neighbours, for `support`.
    """

    encoded: Passages
    rows: Ids
    shares: Floats
    probe: Vectors
    k: int
    temperature: float
    presence: Presence
    distances: Floats

    @cached_property
    def points(self) -> Vectors:
        return self.project(self.encoded.keys)

    def project(self, keys: Vectors) -> Vectors:
        """The vectors between which distances are taken."""
        scores = wide_product(keys, self.probe.astype(np.float64))
        return np.concatenate([scores, KEY_WEIGHT * keys], axis=1, dtype=np.float32)


def pack_passages(passages: LabelledPassages, add_file: Callable[[Blob], str]) -> PassageRecord:
    encoded = passages.encoded
    arrays: dict[str, NDArray[Any]] = {
        "id": encoded.ids,
        "span": encoded.spans,
        "keys": encoded.keys,
        "shares": passages.shares,
        "probe": passages.probe,
        "slopes": passages.presence.slopes,
        "intercepts": passages.presence.intercepts,
        "distances": passages.distances,
    }
    for representation, whiten in encoded.whitening.items():
        arrays |= {f"{representation}.centre": whiten.centre, f"{representation}.matrix": whiten.matrix}
    return PassageRecord(
        file=add_file(Blob.of_arrays(arrays)),
        count=len(encoded.ids),
        representations=tuple(encoded.whitening),
        k=passages.k,
        temperature=passages.temperature,
    )


def unpack_passages(
    record: PassageRecord, files: Mapping[str, Blob], rows: Rows, labels: Labels, index: Index
) -> LabelledPassages:
    """The file may be a stranger's. A `ValueError` says what in it does not fit the manifest or the rows."""
    arrays, count, n_labels = files[record.file].arrays(), record.count, len(labels.names)
    hidden = index.parts[index.representation].dimension

    def array(name: str, dtype: type, *shape: int | None) -> NDArray[Any]:
        found = arrays[name]
        fits = all(size in (None, length) for size, length in zip(shape, found.shape, strict=True))
        if found.dtype != dtype or not fits or not np.isfinite(found).all():
            raise ValueError(f"the passages' {name} have the wrong type, shape or values")
        return found

    whitening = {
        name: LinearMap(
            array(f"{name}.centre", np.float32, hidden), array(f"{name}.matrix", np.float32, hidden, None), True
        )
        for name in record.representations
    }
    width = sum(whiten.matrix.shape[1] for whiten in whitening.values())
    ids, spans = array("id", np.int64, count), array("span", np.int64, count, 3)
    positions, shares = rows.positions(ids), array("shares", np.float64, count, labels.ids.shape[1])
    if (positions < 0).any() or (labels.ids[positions, 0] < 0).any():
        raise ValueError("some passages belong to no labelled row")
    if (spans < 0).any() or (spans[:, 0] >= len(rows.text_columns)).any() or ((shares < 0) | (shares > 1)).any():
        raise ValueError("some passages' spans or shares are out of range")
    return LabelledPassages(
        encoded=Passages(whitening, ids, spans, array("keys", np.float32, count, width)),
        rows=positions,
        shares=shares,
        probe=array("probe", np.float32, width, n_labels + 1),
        k=record.k,
        temperature=record.temperature,
        presence=Presence(array("slopes", np.float64, n_labels), array("intercepts", np.float64, n_labels)),
        distances=array("distances", np.float64, None),
    )
