"""A table's rows as points of length 1 in the model's hidden space, where a dot product is their similarity."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.discovery.results import GroupKind
from knn_pipeline.analysis.stream import Batch, TableStream, shuffle
from knn_pipeline.datastore.building.models import EMBEDDER_VARIABLE, OWN_LAYERS
from knn_pipeline.datastore.building.projections import fit_whitening
from knn_pipeline.datastore.building.sources import TableBatch
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import joined_vectors
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import Result
from knn_pipeline.models.interface import Encoder, Predictor
from knn_pipeline.models.paired import Paired
from knn_pipeline.models.sentence_encoder import SentenceEncoder, load_embedder
from knn_pipeline.progress import progress
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.tables.grid import batches
from knn_pipeline.types import Pooling, Representation, TextInput

logger = logging.getLogger(__name__)

# Groups are found by their mean, which works best with stronger whitening and fewer dimensions than a datastore uses.
WHITENING_POWER, DIMENSIONS = 1 / 3, 128
# A sentence encoder's vectors keep subjects apart best when they are hardly whitened, and outweigh the model's.
_SENTENCE_POWER, _SENTENCE_WEIGHT = 0.15, 1.4
_FITTING_ROWS, _PRESENT = 4_096, 0.4
_SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_LARGE_MODEL = 3 * 6 * 384**2  # layers times their width squared: three times that embedder's
_LANDMARKS = 1_500
_CLUSTERED_ROWS = 5_000


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddedTable:
    """The n rows of a table that have a text, with what the model made of them.

    Attributes:
        name: What messages call the table.
        positions: Where each row stands in the table, from 0.
        projection: Takes the model's joined vectors to `points`.
        errors: 1 where the model is wrong, 0 where it is right, and NaN where there is no gold.
        uncertainty: The chance, by the model's own scores, that it is wrong. NaN for a regression.
        reasons: For each row, the names of what a datastore finds in it. Without a datastore there are none.
        passages: Each row's deciding passage, if effects were measured. `with_sentences` gives their `passage_points`.
    """

    name: str
    gold_column: str | None
    positions: Ids
    inputs: Sequence[TextInput]
    identity: RowIdentity
    points: Vectors
    projection: LinearMap
    predictions: Sequence[str]
    gold: Sequence[str | None]
    errors: Floats
    uncertainty: Floats
    truncated: NDArray[np.bool_]
    reasons: Sequence[Sequence[str]] = ()
    passages: Sequence[TextInput] = ()
    passage_points: Vectors | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def texts_of(self, kind: GroupKind) -> Sequence[TextInput]:
        """What the rows of such a group have in common."""
        return self.passages if kind == "passage" else self.inputs

    def rows_at(self, positions: Sequence[int] | Ids) -> Ids:
        """The rows here that stand at these positions of the table."""
        return np.flatnonzero(np.isin(self.positions, positions))

    @cached_property
    def distinct(self) -> Ids:
        """The first of each set of near-copies."""
        return np.sort(np.unique(self.identity.plain_forms, return_index=True)[1])


class Embedding:
    """Collects a stream's batches as points. The stream must give the vectors of `representations`.

    The whitening is fitted to the first rows of `shuffle`. Batches are kept at their full width until those rows have
    all come, so a stream in that order needs little memory.
    """

    def __init__(self, rows: TableBatch, representations: Sequence[Representation]) -> None:
        self._rows, self._representations, count = rows, representations, len(rows.inputs)
        self._sample, self._seen = shuffle(rows)[:_FITTING_ROWS], np.zeros(count, bool)
        self._waiting: list[tuple[Ids, Vectors]] = []
        self._projection: LinearMap | None = None
        self._points = np.empty((count, 0), np.float32)
        self._gathered: dict[str, dict[int, Any]] = defaultdict(dict)

    def add(self, batch: Batch) -> Vectors:
        """Returns the batch's joined vectors."""
        found: dict[str, Iterable[Any]] = {
            "predictions": batch.predictions.names,
            "gold": batch.gold_names,
            "errors": batch.errors,
            "uncertainty": batch.predictions.uncertainty,
            "truncated": batch.encoded.truncated,
            "reasons": _reasons(batch),
        }
        if batch.stream.explainer and batch.stream.options["evidence"] != "none":
            found["passages"] = (TextInput(deciding(*row)[1]) for row in zip(batch.inputs, batch.results, strict=True))
        for name, values in found.items():
            self._gathered[name].update(zip(batch.places.tolist(), values, strict=True))
        self._seen[batch.places], keys = True, joined_vectors(batch.encoded.vectors, self._representations)
        self._waiting.append((batch.places, keys))
        if self._projection is None and self._seen[self._sample].all():
            self._fit()
        while self._projection is not None and self._waiting:
            places, vectors = self._waiting.pop()
            self._points[places] = self._projection(vectors)
        return keys

    def table(self, gold_column: str | None = None) -> EmbeddedTable:
        """Once all rows have come."""
        assert self._projection is not None
        found: dict[str, Any] = {name: [own[i] for i in range(len(own))] for name, own in self._gathered.items()}
        found |= {name: np.array(found[name]) for name in ("errors", "uncertainty", "truncated")}
        return EmbeddedTable(
            name=self._rows.table.name,
            gold_column=gold_column,
            positions=np.array(self._rows.positions, np.int64),
            inputs=self._rows.inputs,
            identity=self._rows.identity,
            points=self._points,
            projection=self._projection,
            **found,
        )

    def notify_of_cut_rows(self, model: Predictor) -> None:
        if cut := sum(self._gathered["truncated"].values()):
            message = "%s row(s) are longer than the %s tokens that the model reads, and were cut."
            logger.warning(message, f"{cut:,}", f"{model.max_length:,}")

    def _fit(self) -> None:
        places, keys = (np.concatenate(part) for part in zip(*self._waiting, strict=True))
        index = np.empty(len(self._seen), np.int64)
        index[places] = np.arange(len(places))
        whitening = fit_whitening(keys[index[self._sample]], len(self._representations), power=WHITENING_POWER)
        self._projection = replace(whitening, matrix=np.ascontiguousarray(whitening.matrix[:, :DIMENSIONS]))
        self._points = np.empty((len(self._seen), self._projection.matrix.shape[1]), np.float32)


def _reasons(batch: Batch) -> list[list[str]]:
    """For each input, the names of the reasons that it holds and of the one that decided."""
    found = [list[str]() for _ in batch.inputs]
    for one in batch.reasons:
        names, presence = one.label_set.labels.names, one.presence
        for row, label in zip(*np.nonzero(presence >= _PRESENT), strict=True):
            found[row].append(f"{one.label_set.name} = {names[label]}")
        for row in np.flatnonzero(one.decided_by >= 0):
            found[row].append(f"decided by {names[one.decided_by[row]]}")
    return found


def deciding(one: TextInput, result: Result) -> tuple[str, str]:
    """The field and the text of the passage that counted most for the explained output."""
    part = max(result["passages"] or (), key=lambda part: (part["read"], part["effect"]), default=None)
    return (part["field"], getattr(one, part["field"])[part["start"] : part["end"]]) if part else ("text", one.text)


def embed(model: Encoder | Explainer, rows: TableBatch, options: Mapping[str, Any]) -> EmbeddedTable:
    """Run a model once over what `read_all` made of a table. Gold labels are checked before the model runs.

    Args:
        options: Those of `TableStream`.
    """
    encoder = model.encoder if isinstance(model, Explainer) else model
    representations = representations_of(encoder)
    embedding = Embedding(rows, representations)
    for batch in TableStream(rows, model, options, vectors=representations).shuffled():
        embedding.add(batch)
    embedding.notify_of_cut_rows(encoder)
    return embedding.table(options.get("gold_column"))


def with_sentences(table: EmbeddedTable, encoder: Encoder, embedder: str | None = None) -> EmbeddedTable:
    """The table as groups are found in it: with points for its passages too, and with the `embedder`'s vectors."""
    sentences, layers = _sentence_encoder(encoder, embedder, table.inputs), representations_of(encoder)
    cut = [row for row, passage in enumerate(table.passages) if passage != table.inputs[row]]
    passages = [table.passages[row] for row in cut]
    with progress("Embedding the texts"):
        parts = filter(None, batches(passages, _FITTING_ROWS))
        keys = (joined_vectors(encoder.embed(some, layers, precision="fast"), layers) for some in parts)
        points = np.concatenate([table.points, *map(table.projection, keys)])
        if sentences is not None:
            texts = ["\n".join(filter(None, one)) for one in (*table.inputs, *passages)]
            vectors = np.concatenate([sentences.sentences(some, "fast") for some in batches(texts, _FITTING_ROWS)])
            sample = np.argsort(scrambled(table.identity.texts), kind="stable")[:_FITTING_ROWS]
            vectors = _SENTENCE_WEIGHT * fit_whitening(vectors[sample], power=_SENTENCE_POWER)(vectors)
            points = np.hstack([points, vectors]) / np.float32(np.hypot(1, _SENTENCE_WEIGHT))
    of_passages = np.arange(len(table))
    of_passages[cut] = len(table) + np.arange(len(cut))
    return replace(table, points=points[: len(table)], passage_points=points[of_passages] if cut else None)


def _sentence_encoder(encoder: Encoder, name: str | None, inputs: Sequence[TextInput]) -> SentenceEncoder | None:
    """By default a small one, if it can read the texts and costs little beside the model."""
    model, name = encoder.unwrapped, name or os.environ.get(EMBEDDER_VARIABLE)
    if isinstance(model, Paired) or name == OWN_LAYERS:
        return None
    if not name and model.num_layers * model.hidden_size**2 < _LARGE_MODEL:
        return None
    sentences = load_embedder(name or _SMALL_EMBEDDER, encoder.device)
    if not (name or sentences.can_read(inputs[:: len(inputs) // 200 + 1])):
        return None
    logger.info(
        "Comparing the rows by %s too. To keep to the model's layers, pass embedder='model'.", sentences.identity.id
    )
    return sentences


def representations_of(encoder: Encoder) -> list[Representation]:
    """An early, a middle and a late layer: the first knows the words, and the last what the model made of them."""
    pooling: Pooling = "mean" if "mean" in encoder.poolings else encoder.default_pooling
    layers = {max(1, round(encoder.num_layers * sixths / 6)) for sixths in (1, 3, 5)}
    return [Representation(layer, min(encoder.sites), pooling) for layer in sorted(layers)]


def varied(points: Vectors, rows: Ids, count: int, *, seed: int = 0) -> Ids:
    """`count` of `rows`, each the most central of a k-means cluster, and so unlike each other yet none an outlier.

    Those of the largest clusters come first.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    if len(rows) <= count or count <= 0:
        return rows[: max(count, 0)]
    draw = np.random.default_rng(seed)
    if len(rows) > (most := max(_CLUSTERED_ROWS, 2 * count)):
        rows = np.sort(draw.choice(rows, most, replace=False))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer distinct points than clusters
        fitted = KMeans(count, n_init=1, max_iter=20, random_state=int(draw.integers(2**31))).fit(points[rows])
    clusters = fitted.labels_
    closeness = np.einsum("ij,ij->i", points[rows], fitted.cluster_centers_[clusters])
    order = np.lexsort((-closeness, clusters, -np.bincount(clusters)[clusters]))
    central = np.diff(clusters[order], prepend=-1) != 0
    return np.asarray(rows[np.concatenate([order[central], order[~central]])[:count]])


def map_of(points: Vectors) -> Floats:
    """(n, 2) places between 0 and 1, where similar rows lie together. Distances between far rows mean little.

    A sample is laid out by t-SNE, and every other row goes among the nearest rows of that sample.
    """
    from sklearn.manifold import TSNE
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    # Beyond the first √n principal components, the points would scatter a small table's map.
    draw, points = np.random.default_rng(0), normalize(points[:, : max(8, round(len(points) ** 0.5))])
    landmarks = draw.permutation(len(points))[:_LANDMARKS]
    if min(len(points), points.shape[1]) < 2 or not np.ptp(points[landmarks], axis=0).any():
        return np.full((len(points), 2), 0.5)
    with progress("Drawing the map"):
        layout = TSNE(perplexity=min(25, len(landmarks) / 4), max_iter=500, angle=0.8, random_state=0)
        places = np.empty((len(points), 2))
        places[landmarks] = layout.fit_transform(points[landmarks])
        if len(others := np.setdiff1d(np.arange(len(points)), landmarks)):
            nearest = NearestNeighbors(n_neighbors=5).fit(points[landmarks]).kneighbors(points[others])[1]
            # The median, since a mean of neighbours from two clusters would fall in the gap between them.
            places[others] = np.median(places[landmarks[nearest]], axis=1)
            places[others] += draw.normal(0, np.ptp(places) / 300, (len(others), 2))
    return np.asarray((places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-12))
