import numpy as np
import pytest
from scipy.stats import spearmanr

from knn_pipeline.analysis.audit.importance import rank_correlation, top_overlap
from knn_pipeline.analysis.audit.robustness import Damage, halfway, measure_robustness, within_level_correlation
from knn_pipeline.analysis.audit.tokens import top_tokens
from knn_pipeline.analysis.audit.verdicts import Bootstrap, Estimate, check, decide
from knn_pipeline.scoring.bootstrap import interval


@pytest.mark.parametrize("groups", [None, np.arange(90) // 4])
def test_the_matrix_bootstrap_equals_the_plain_one(groups):
    values = np.random.default_rng(0).random(90)
    found = Bootstrap(90, groups=groups, seed=3).mean(values)
    plain = interval(lambda rows: values[rows].mean(), 90, groups=groups, seed=3)
    assert (found.value, found.low, found.high) == pytest.approx((values.mean(), *plain), abs=1e-6)


def test_comovement_is_the_correlation_once_each_level_is_centred():
    generator = np.random.default_rng(0)
    a = generator.random((3, 2, 50)) + np.arange(3)[:, None, None]
    b = a + generator.random(a.shape)
    centred = [(x - x.mean(axis=(1, 2), keepdims=True)).ravel() for x in (a, b)]
    assert within_level_correlation(a, b, Bootstrap(50))[0] == pytest.approx(np.corrcoef(*centred)[0, 1], abs=1e-4)
    assert not within_level_correlation(a, np.ones_like(a), Bootstrap(50)).any()


def changes(generator, rates, rows=400):
    return 1.0 * (generator.random((len(rates), 2, rows)) < np.array(rates)[:, None, None])


def judge(prediction, explanation, control, bootstrap):
    against = Damage(prediction, control)
    levels = range(1, len(prediction) + 1)
    return measure_robustness(
        Damage(prediction, explanation), against, levels=levels, rms=1, bootstrap=bootstrap
    ).verdict


def test_equal_curves_on_unrelated_rows_are_never_associated():
    generator, bootstrap, rates = np.random.default_rng(0), Bootstrap(400), [0.02, 0.2, 0.5, 0.7]
    outcomes = [judge(*(changes(generator, rates) for _ in range(3)), bootstrap).outcome for _ in range(40)]
    assert "associated" not in outcomes
    assert outcomes.count("not associated") > 30


def test_association_must_exceed_the_control():
    generator, bootstrap = np.random.default_rng(0), Bootstrap(400)
    prediction, unrelated = changes(generator, [0.2, 0.5]), changes(generator, [0.2, 0.5])
    assert judge(prediction, prediction, unrelated, bootstrap).outcome == "associated"
    assert judge(prediction, prediction, prediction, bootstrap).outcome == "not associated"


def test_noise_that_changes_no_prediction_decides_nothing():
    nothing = np.zeros((2, 1, 400))
    verdict = judge(nothing, nothing, nothing, Bootstrap(400))
    assert verdict.outcome == "inconclusive"
    assert {one.result for one in verdict.checks} == {"undecided"}


@pytest.mark.parametrize(
    ("effect", "can_fail", "units", "outcome"),
    [
        ((0.2, 0.05, 0.3), True, 30, "associated"),
        ((0.2, 0.05, 0.3), True, 29, "inconclusive"),
        ((0.2, 0.0, 0.3), True, 30, "inconclusive"),
        ((0.08, 0.02, 0.14), True, 30, "inconclusive"),
        ((0.05, 0.02, 0.09), True, 30, "not associated"),
        ((0.05, 0.02, 0.09), False, 30, "inconclusive"),
    ],
)
def test_the_rule(effect, can_fail, units, outcome):
    checks = [
        check("a", Estimate(0.5, 0.4, 0.6), margin=0.1),
        check("b", Estimate(*effect), margin=0.1, cannot_fail=None if can_fail else "it is blind"),
    ]
    assert decide(checks, units=units, rule="").outcome == outcome


@pytest.mark.parametrize(
    ("effect", "cannot_fail", "result", "words"),
    [
        ((0.06, 0.03, 0.09), None, "failed", "The data show that x, but by less than the margin of 0.1"),
        ((0.03, -0.03, 0.09), None, "failed", "If x at all, then by less than the margin"),
        ((-0.08, -0.158, -0.008), None, "failed", "The data rule out that x"),
        ((-0.08, -0.158, -0.008), "it is blind", "undecided", "decides nothing, because it is blind."),
        ((0.08, 0.02, 0.14), None, "undecided", "The data show that x, but not that the figure reaches"),
        ((0.2, -0.02, 0.4), None, "undecided", "neither show nor rule out that x"),
    ],
)
def test_the_reason_is_true_of_the_numbers(effect, cannot_fail, result, words):
    verdict = decide([check("x", Estimate(*effect), margin=0.1, cannot_fail=cannot_fail)], units=30, rule="")
    assert verdict.checks[0].result == result
    assert words in verdict.reason and f"from {effect[1]:.3f} to {effect[2]:.3f}" in verdict.reason
    assert "unless the test was not shown to work" in verdict.rule


def test_halfway():
    assert halfway([1, 2, 4], [0.0, 0.2, 0.8]) == pytest.approx(2 + 2 / 3)
    assert halfway([1, 2], [0.0, 0.0]) is None


def test_rank_correlation_matches_scipy_with_ties_and_padding():
    generator = np.random.default_rng(0)
    a, b = generator.integers(5, size=(2, 6, 14)).astype(float)
    content = generator.random((6, 14)) < 0.7
    plain = [spearmanr(x[kept], y[kept]).statistic for x, y, kept in zip(a, b, content, strict=True)]
    assert rank_correlation(a, b, content) == pytest.approx(plain)


def test_top_tokens_are_content_and_at_least_one():
    scores = np.array([[9.0, 1, 4, 3, 2, 9], [9, 1, 2, 9, 9, 9], [9, 9, 9, 9, 9, 9]])
    content = np.array([[0, 1, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0], [0] * 6], bool)
    assert [np.flatnonzero(row).tolist() for row in top_tokens(scores, content, 0.5)] == [[2, 3], [2], []]
    assert top_tokens(scores, content, 0.01).sum(axis=1).tolist() == [1, 1, 0]
    assert top_overlap(scores, -scores, content, 0.75)[0] == pytest.approx(2 / 3)
