"""Made-up labelled rows whose reason shows in their words, and plain references to compare results with."""

import math
import random

import numpy as np
import pytest

TOPICS = {
    "delivery": ["late", "parcel", "delivery", "slow"],
    "price": ["price", "cheap", "value", "year"],
    "quality": ["broke", "broken", "quality", "box"],
    "nothing": ["dog", "cat", "movie", "film"],
}
FILLERS = ["the", "and", "that", "have", "for", "not", "with", "you", "this", "but", "from", "they", "will", "one"]
# With all of these given, a build has nothing to tune.
FIXED = {"layer": 1, "site": "ffn_input", "pooling": "mean", "k": 8, "temperature": 2.0, "precision": "exact"}


def reviews(count, *, seed=0, noise=0.0):
    """Distinct texts. `noise` is the share of rows whose reason is drawn anew, whatever their words."""
    draw, rows = random.Random(seed), {}
    while len(rows) < count:
        topic = draw.choice(list(TOPICS))
        words = draw.choices(TOPICS[topic], k=4) + draw.choices(FILLERS, k=draw.randint(1, 4))
        text = " ".join(draw.sample(words, len(words)))
        reason = draw.choice(list(TOPICS)) if draw.random() < noise else topic
        mood = "calm" if reason in ("price", "nothing") else "cross"
        rows.setdefault(text, {"text": text, "reason": reason, "mood": mood, "number": len(rows)})
    return list(rows.values())


def texts(count, *, seed=1):
    return [row["text"] for row in reviews(count, seed=seed)]


def brute_force(keys, queries, k, allowed=None):
    """Rows and squared distances in float64, ties in row order. `allowed` is a (queries, rows) mask."""
    distances = np.stack([np.square(keys.astype(np.float64) - query).sum(axis=1) for query in queries])
    if allowed is not None:
        distances = np.where(allowed, distances, np.inf)
    rows = np.argsort(distances, axis=1, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, rows, axis=1)
    return np.where(np.isfinite(distances), rows, -1), distances


def plain_vote(neighbors, temperature):
    """The paper's formula over (squared distance, labels) pairs, as a dict by label."""
    totals, nearest = {}, min(distance for distance, _ in neighbors)
    for distance, labels in neighbors:
        for label in labels:
            totals[label] = totals.get(label, 0.0) + math.exp((nearest - distance) / temperature) / len(labels)
    return {label: weight / sum(totals.values()) for label, weight in totals.items()}


def scores(explanation, key="labels"):
    return {entry["label"]: entry["score"] for entry in explanation[key]}


def assert_close(found, expected, tolerance=1e-4):
    """Nested results are equal, their floats to rounding."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other, tolerance)
    else:
        assert found == (pytest.approx(expected, rel=tolerance, abs=tolerance) if type(found) is float else expected)
