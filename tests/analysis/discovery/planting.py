"""Tables with errors where a test wants them."""

import random

import numpy as np

from knn_pipeline.types import TextInput
from tests.reviews import reviews


def planted(encoder, count, *, wrong, rest=0.06):
    """Reviews whose `gold` differs from the model's answer at the rate that `wrong` gives their topic."""
    rows, draw = reviews(count), random.Random(0)
    said = encoder.encode([TextInput(row["text"]) for row in rows], []).labels
    other = dict(zip(encoder.head.names, reversed(encoder.head.names), strict=True))
    flips = [draw.random() < wrong.get(row["reason"], rest) for row in rows]
    return [
        row | {"gold": other[label] if flip else label, "wrong": flip}
        for row, label, flip in zip(rows, said, flips, strict=True)
    ]


def clusters(count, size, *, seed=0, spread=0.7):
    """Points of length 1 around `count` directions, and the direction of each."""
    draw = np.random.default_rng(seed)
    kinds = np.repeat(np.arange(count), size)
    points = draw.normal(size=(count, 48))[kinds] + spread * draw.normal(size=(len(kinds), 48))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), kinds
