import itertools

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import normalize

from knn_pipeline.datastore.building import projections
from knn_pipeline.datastore.building.holdout import folds, split_rows
from knn_pipeline.datastore.building.projections import fit_lda
from knn_pipeline.datastore.building.tuning import HeldOutVote, fit_power
from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Outcomes
from knn_pipeline.scoring.vote import recalibrate
from knn_pipeline.types import TextInput


def linked_rows(count):
    """Rows whose texts repeat across groups, some with no group at all."""
    random = np.random.default_rng(0)
    texts = [f"text {number}" for number in random.integers(4 * count, size=count)]
    groups = [f"group {number}" if number % 5 else None for number in random.integers(count, size=count)]
    return texts, groups, RowIdentity.of([TextInput(text) for text in texts], groups).units


def assert_apart(parts, *columns):
    for column, (one, other) in itertools.product(columns, itertools.combinations(parts, 2)):
        assert {column[row] for row in one} & {column[row] for row in other} <= {None}


@pytest.mark.parametrize(("count", "method"), [(300, "cross-validation"), (6000, "held-out")])
def test_no_text_and_no_group_is_on_two_sides(count, method):
    texts, groups, units = linked_rows(count)
    labelled = np.flatnonzero(np.arange(count) % 7)
    split = split_rows(labelled, units, seed=3, anything_to_fit=True)
    sides = [split.train, split.calibration, *([split.report] if method == "held-out" else [])]
    assert split.method == method
    assert sorted(np.concatenate(sides)) == sorted(labelled)
    assert min(map(len, sides)) >= 0.09 * len(labelled)
    assert_apart(sides, texts, groups)
    parts = [split.report[fold] for fold in folds(units[split.report])]
    assert len(parts) == 5
    assert_apart(parts, texts, groups)


@pytest.mark.parametrize("seed", range(12))
def test_one_huge_group_does_not_prevent_holding_out_the_others(seed):
    units = np.concatenate([np.zeros(3000, np.int64), 1 + np.arange(1200) // 100])
    split = split_rows(np.arange(4200), units, seed=seed, anything_to_fit=True)
    assert (len(split.calibration), len(split.report)) == (400, 400)


def classes(count, width):
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(count) % 4)
    noise = random.normal(size=(count, width)) @ random.normal(size=(width, width))
    return (100 + 3 * random.normal(size=(4, width))[labels] + noise).astype(np.float32), labels


def test_lda_gives_the_distances_of_scikit_learn():
    vectors, labels = classes(4000, 6)
    vectors += np.random.default_rng(1).normal(size=vectors.shape).astype(np.float32)
    theirs = LinearDiscriminantAnalysis(solver="eigen").fit(vectors.astype(np.float64), labels).transform(vectors[:50])
    ours = fit_lda(vectors, labels[:, None])(vectors[:50])
    assert ours.shape == (50, 3)
    np.testing.assert_allclose(pdist(ours), pdist(theirs), rtol=0.02, atol=0.02)  # Ours shrinks a little.


@pytest.mark.parametrize("count", [40, 400], ids=["fewer rows than dimensions", "more rows"])
def test_lda_shrinks_as_ledoit_and_wolf_do(count):
    vectors, labels = classes(count, 64)
    means = np.stack([vectors[labels == label].mean(axis=0, dtype=np.float64) for label in range(4)])
    within = LedoitWolf(assume_centered=True).fit(vectors - means[labels]).covariance_
    matrix = fit_lda(vectors, labels[:, None]).matrix
    assert subspace_angles(matrix, np.linalg.solve(within, (means[1:] - means[0]).T)).max() < 1e-3
    np.testing.assert_allclose(matrix.T @ within @ matrix, np.eye(3), atol=1e-3)


@pytest.mark.parametrize("vectors", [np.ones((4, 5), np.float32), np.eye(4, 5, dtype=np.float32)])
def test_lda_is_finite_without_any_spread_within_labels(vectors):
    assert np.isfinite(fit_lda(vectors, np.arange(4)[:, None])(vectors)).all()


@pytest.mark.parametrize("power", [0.6, 1.0, 1.8])
def test_the_fitted_power_undoes_a_known_distortion(power):
    random = np.random.default_rng(0)
    truth = random.dirichlet(np.ones(4), 20_000)
    labels = random.multinomial(1, truth).argmax(axis=1)[:, None]
    assert fit_power(recalibrate(truth, 1 / power), labels) == pytest.approx(power, rel=0.06)


@pytest.mark.parametrize("count", [30, 300], ids=["fewer rows than dimensions", "more"])
def test_half_whitening_gives_the_distances_of_the_plain_recipe(monkeypatch, count):
    monkeypatch.setattr(projections, "COMPONENTS", 12)
    vectors = (np.random.default_rng(0).normal(size=(count + 9, 40)) * np.geomspace(30, 1, 40) + 7).astype(np.float32)
    pca = PCA(12, svd_solver="full").fit(vectors[:count])
    expected = normalize(pca.transform(vectors[count:]) / pca.explained_variance_**0.25)
    np.testing.assert_allclose(
        pdist(projections.fit_whitening(vectors[:count])(vectors[count:])), pdist(expected), 1e-3
    )


def test_a_joined_layer_counts_the_same_at_any_scale():
    vectors = np.random.default_rng(0).normal(size=(100, 16)).astype(np.float32)
    louder = vectors * np.repeat(np.float32([1, 1000]), 8)
    np.testing.assert_allclose(*(pdist(projections.fit_whitening(one, 2)(one)) for one in (vectors, louder)), 1e-3)


def test_whitening_is_finite_without_any_spread():
    assert np.isfinite(projections.fit_whitening(same := np.ones((5, 8), np.float32), 2)(same)).all()


def test_among_thousands_of_labels_a_trial_is_as_narrow_as_its_neighbours_and_scores_the_same():
    random = np.random.default_rng(0)
    ids = np.array([[row // 3, random.integers(2_000, 5_000) if row % 2 else -1] for row in range(6_000)])
    labels, rows = Labels(tuple(map(str, range(5_000))), ids), np.arange(200)
    found = Neighbors(np.abs(rows[:, None] + random.integers(-6, 6, (200, 8))), np.sort(random.random((200, 8))))
    found.rows[0, 4:], found.distances[0, 4:] = -1, np.inf
    held_out = HeldOutVote.of(found, labels, rows, null_label="7")
    assert held_out.vote(8, 0.3).shape[1] <= 16
    plain = Outcomes.of(labels.vote(*found, 0.3), labels.ids[rows]).figures()
    assert Outcomes.of(held_out.vote(8, 0.3), held_out.true_labels).figures() == pytest.approx(plain, nan_ok=True)
    weighted = Outcomes.of(
        recalibrate(labels.vote(*found, 0.3), 1, labels.weights("7", 0.2)), labels.ids[rows]
    ).figures()
    assert Outcomes.of(held_out.vote(8, 0.3, 0.2), held_out.true_labels).figures() == pytest.approx(
        weighted, nan_ok=True
    )
    assert weighted["brier"] != pytest.approx(plain["brier"])
