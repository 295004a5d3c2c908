import numpy as np
import pytest
from scipy.stats import bootstrap

from knn_pipeline.analysis.audit.association import check, decide, measure_robustness
from knn_pipeline.analysis.results import Bootstrap


def test_the_bootstrap_agrees_with_scipys_and_leaves_out_nan():
    values = np.random.default_rng(0).random(200)
    found = Bootstrap(np.arange(220)).mean([*values, *[np.nan] * 20])
    plain = bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert (found.value, found.low, found.high) == pytest.approx((values.mean(), *plain), abs=0.005)


def test_a_group_is_resampled_whole_which_widens_the_interval():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(25), 16))
    for way in (Bootstrap.mean, Bootstrap.share):
        alone, together = (way(Bootstrap(one), groups % 2) for one in (np.arange(400), groups))
        assert (together.high - together.low) / (alone.high - alone.low) == pytest.approx(4, rel=0.25)


def test_the_correlation_is_taken_once_each_level_is_centred():
    generator = np.random.default_rng(0)
    a = generator.random((3, 2, 50)) + np.arange(3)[:, None, None]
    b = a + generator.random(a.shape)
    centred = [(x - x.mean(axis=(1, 2), keepdims=True)).ravel() for x in (a, b)]
    for other, expected in ((b, np.corrcoef(*centred)[0, 1]), (np.ones_like(a), 0)):
        found = measure_robustness(np.stack([a, other], axis=2), None, [1, 2, 3], Bootstrap(np.arange(50)))
        assert found.correlation.value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("effect", "cannot_fail", "inputs", "outcome", "words"),
    [
        ((0.2, 0.05, 0.3), "", 30, "associated", "The data show that b."),
        ((0.2, 0.05, 0.3), "", 29, "inconclusive", "there are 29"),
        ((0.2, 0.0, 0.3), "", 30, "inconclusive", "remains open whether b"),
        ((0.08, 0.02, 0.14), "", 30, "inconclusive", "0.080, with an interval from 0.020 to 0.140"),
        ((0.05, 0.02, 0.09), "", 30, "not associated", "If b at all, then by less than the margin of 0.1"),
        ((0.05, 0.02, 0.09), "It is blind.", 30, "inconclusive", "It is blind."),
    ],
)
def test_the_rule(effect, cannot_fail, inputs, outcome, words):
    first, second = (np.repeat(one, [1, 50, 50]) for one in ((0.5, 0.4, 0.6), effect))
    verdict = decide([check("a", first, 0.1), check("b", second, 0.1, cannot_fail)], Bootstrap(np.arange(inputs)))
    assert verdict.outcome == outcome and words in verdict.reason
