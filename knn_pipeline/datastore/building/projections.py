"""Fitting the projections of keys: half-whitening, which needs no labels, and LDA, which does."""

import numpy as np
import torch

from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.scoring.vote import Ids, Vectors, label_shares

COMPONENTS = 256
MOST_ROWS_FOR_WHITENING = 10_000

MOST_ROWS_FOR_LDA = 100_000
_LEAST_SHRINKAGE = 1e-3


def fit_whitening(vectors: Vectors, parts: int = 1, *, power: float = 0.25) -> LinearMap:
    """The map from (n, d) vectors to half-whitened ones of length 1, in at most `COMPONENTS` dimensions.

    A few directions hold most of a layer's variance, and so decide every plain distance. Dividing each principal
    component by the fourth root of its variance lets the others count too, without raising noise to their level.

    Args:
        parts: How many representations lie side by side in each vector. Each is half-whitened to the same total
            variance, and then the whole once more, since neighbouring layers share many directions.
        power: Each component is divided by its variance to this power. 0.5 would whiten fully.
    """
    centre = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    blocks = torch.from_numpy(vectors - centre).chunk(parts, dim=1)
    with torch.autocast("cpu", enabled=False):
        matrices = [_half_whitening(block, power) for block in blocks]
        if parts > 1:
            joined = torch.cat([block @ matrix for block, matrix in zip(blocks, matrices, strict=True)], dim=1)
            shares = torch.split(_half_whitening(joined, power), [matrix.shape[1] for matrix in matrices])
            matrices = [matrix @ share for matrix, share in zip(matrices, shares, strict=True)]
    return LinearMap(centre, torch.cat(matrices).numpy(), unit_length=True)


def _half_whitening(centred: torch.Tensor, power: float) -> torch.Tensor:
    """The (d, components) matrix that gives these (n, d) vectors a total variance of 1."""
    n, d = centred.shape
    scale = float(centred.abs().max())
    if scale == 0:
        return torch.zeros(d, 1)
    centred = centred / scale
    variances, directions = torch.linalg.eigh((centred @ centred.T if n < d else centred.T @ centred) / n)
    kept = (variances > 1e-6 * variances[-1]).nonzero()[:, 0].flip(0)[:COMPONENTS]
    variances, directions = variances[kept], directions[:, kept]
    if n < d:
        directions = centred.T @ directions / (n * variances).sqrt()
    return torch.as_tensor(directions / (scale * variances**power * (variances ** (1 - 2 * power)).sum().sqrt()))


def fit_lda(vectors: Vectors, labels: Ids) -> LinearMap:
    """The map to at most (labels − 1) dimensions in which every label's rows have unit spread.

    This is linear discriminant analysis, with the shrinkage of Ledoit and Wolf (2004). Tuning fits hundreds of these,
    mostly on fewer rows than dimensions. scikit-learn's solver takes a full eigendecomposition each time; this one
    solves for the class means alone, in the smaller of the two spaces.

    Args:
        vectors: (n, d).
        labels: (n, m) label ids padded with −1, at least one on each row.
    """
    centre = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    residuals = torch.from_numpy(vectors - centre)
    rows, slots = np.nonzero(labels >= 0)
    classes = np.unique(labels[rows, slots], return_inverse=True)[1]
    membership = torch.zeros(len(vectors), int(classes.max()) + 1)
    membership[rows, classes] = torch.from_numpy(label_shares(labels)[rows, slots]).float()
    sizes = membership.sum(dim=0)[:, None]
    means = membership.T @ residuals / sizes
    residuals.addmm_(membership, means, alpha=-1)

    between = (means * (sizes / len(vectors)).sqrt()).double()
    directions = _solve_within(residuals, between.T, floor=1e-6 * float(between.square().mean()) + 1e-12)
    strengths, rotation = torch.linalg.eigh(between @ directions)
    kept = (strengths > 1e-6 * strengths[-1]).nonzero()[:, 0].flip(0)[: max(1, len(means) - 1)]
    if not len(kept):  # One label, or identical vectors: no direction tells anything apart.
        return LinearMap(centre, np.zeros((len(centre), 1), np.float32))
    return LinearMap(centre, (directions @ rotation[:, kept] / strengths[kept].sqrt()).float().numpy())


def _solve_within(residuals: torch.Tensor, targets: torch.Tensor, floor: float) -> torch.Tensor:
    """S⁻¹ · targets, where S is the shrunk covariance of the (n, d) residuals."""
    n, d = residuals.shape
    gram = (residuals @ residuals.T if n < d else residuals.T @ residuals).double() / n
    variance, squares = float(gram.trace()) / d, float(gram.square().sum())
    noise = (float(torch.linalg.vector_norm(residuals, dim=1).double().pow(4).mean()) - squares) / n
    shrinkage = min(max(noise / max(squares - d * variance**2, 1e-30), _LEAST_SHRINKAGE), 1.0)
    ridge = shrinkage * variance + floor
    shrunk = (1 - shrinkage) * gram + ridge * torch.eye(len(gram), dtype=gram.dtype)
    if n >= d:
        return torch.as_tensor(torch.linalg.solve(shrunk, targets))
    wide = residuals.double()  # The Woodbury identity.
    inner = torch.as_tensor(torch.linalg.solve(shrunk, wide @ targets))
    return (targets - (1 - shrinkage) / n * wide.T @ inner) / ridge
