"""A table's rows as points of length 1 in the model's hidden space, where a dot product is their similarity."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from knn_pipeline.building.projections import fit_whitening
from knn_pipeline.encoder import Encoder
from knn_pipeline.progress import progress
from knn_pipeline.scoring.heads import Answer, Predictions
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.search.identity import scrambled, text_hashes
from knn_pipeline.search.index import LinearMap
from knn_pipeline.search.keys import Vectors, joined_vectors
from knn_pipeline.types import Pooling, Precision, Representation, TextInput

# A mean of a few rows finds the rest of its kind best with more whitening, and fewer dimensions, than a vote wants.
WHITENING_POWER, DIMENSIONS = 1 / 3, 128
_WINDOW = 1_024
_FITTING_WINDOWS = 4
_PROBE_ROWS = 64
_LANDMARKS = 1_500
_CLUSTERED_ROWS = 5_000


@dataclass(frozen=True, eq=False)
class Embedded:
    """`projection` takes the model's joined vectors to `points`."""

    points: Vectors
    predictions: Predictions
    projection: LinearMap
    truncated: int


def representations_of(encoder: Encoder) -> list[Representation]:
    """An early, a middle and a late layer: the first knows the words, and the last what the model made of them."""
    pooling: Pooling = "mean" if "mean" in encoder.poolings else encoder.default_pooling
    layers = {max(1, round(encoder.num_layers * sixths / 6)) for sixths in (1, 3, 5)}
    return [Representation(layer, min(encoder.sites), pooling) for layer in sorted(layers)]


def embed(
    encoder: Encoder,
    inputs: Sequence[TextInput],
    representations: Sequence[Representation],
    *,
    precision: Precision = "fast",
    batch_size: int | None = None,
    on_keys: Callable[[Ids, Vectors], None] | None = None,
) -> Embedded:
    """Run the model once over `inputs`. Only the sample that the whitening is fitted to is ever held unprojected.

    Args:
        on_keys: Is given each window's positions in `inputs`, and their joined vectors.
    """
    # In this order the first windows are a fair sample however the table is sorted, and copies are encoded once.
    order = np.argsort(scrambled(text_hashes(inputs)), kind="stable")
    precision = encoder.resolve_precision(precision, [inputs[i] for i in order[:_PROBE_ROWS]], representations)
    answers: list[Answer] = [()] * len(inputs)
    uncertainty, truncated = np.empty(len(inputs)), np.empty(len(inputs), bool)
    windows = np.split(order, range(_WINDOW, len(order), _WINDOW))

    with progress("Running the model", len(inputs)) as advance:

        def run(window: Ids) -> Vectors:
            texts = [inputs[i] for i in window]
            encoded = encoder.encode(texts, representations, precision=precision, batch_size=batch_size)
            predicted = encoder.head.predictions(encoded)
            uncertainty[window], truncated[window] = predicted.uncertainty, encoded.truncated
            for i, answer in zip(window, predicted.answers, strict=True):
                answers[i] = answer
            keys = joined_vectors(encoded.vectors, representations)
            if on_keys:
                on_keys(window, keys)
            advance(len(window))
            return keys

        sample = np.concatenate([run(window) for window in windows[:_FITTING_WINDOWS]])
        projection = fit_whitening(sample, len(representations), power=WHITENING_POWER)
        projection = replace(projection, matrix=np.ascontiguousarray(projection.matrix[:, :DIMENSIONS]))
        points = np.empty((len(inputs), projection.matrix.shape[1]), np.float32)
        points[order[: len(sample)]] = projection(sample)
        for window in windows[_FITTING_WINDOWS:]:
            points[window] = projection(run(window))
    return Embedded(points, Predictions(encoder.head, answers, uncertainty), projection, int(truncated.sum()))


def similarity_to_rest(dots: Vectors, squared_length: Vectors | float) -> Vectors:
    """A point's cosine with a sum of points less itself, from its dot product with the whole sum.

    In many dimensions every point lies near a small sum that it is part of, which says nothing about other points.
    """
    return np.asarray((dots - 1) / np.sqrt(np.maximum(squared_length - 2 * dots + 1, 1e-6)), np.float32)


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


def main_directions(points: Vectors) -> Vectors:
    """A survey's points in their first √n principal components. The others would scatter a small table's map."""
    kept = points[:, : max(8, round(len(points) ** 0.5))]
    return np.asarray(kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12), np.float32)


def map_of(points: Vectors, *, seed: int = 0) -> Floats:
    """(n, 2) places between 0 and 1, where similar rows lie together. Distances between far rows mean little.

    A sample is laid out by t-SNE, and every other row goes among the nearest rows of that sample.
    """
    from sklearn.manifold import TSNE
    from sklearn.neighbors import NearestNeighbors

    draw = np.random.default_rng(seed)
    landmarks = draw.permutation(len(points))[:_LANDMARKS]
    if min(len(points), points.shape[1]) < 2 or not np.ptp(points[landmarks], axis=0).any():
        return np.full((len(points), 2), 0.5)
    with progress("Drawing the map"):
        layout = TSNE(perplexity=min(25, len(landmarks) / 4), max_iter=500, angle=0.8, random_state=seed)
        places = np.empty((len(points), 2))
        places[landmarks] = layout.fit_transform(points[landmarks])
        if len(others := np.setdiff1d(np.arange(len(points)), landmarks)):
            nearest = NearestNeighbors(n_neighbors=5).fit(points[landmarks]).kneighbors(points[others])[1]
            # The median, since a mean of neighbours from two clusters would fall in the gap between them.
            places[others] = np.median(places[landmarks[nearest]], axis=1)
            places[others] += draw.normal(0, np.ptp(places) / 300, (len(others), 2))
    return np.asarray((places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-12))
