from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knn_pipeline import expected_calibration_error

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
hundredths = st.lists(st.tuples(st.integers(0, 100), st.booleans()), min_size=1, max_size=40)
items = st.lists(st.tuples(st.floats(0, 1) | st.sampled_from([0.3, 0.5, 1.0]), st.booleans()), min_size=1, max_size=40)
binnings = st.sampled_from(["equal-width", "equal-mass"])


def ece_in_fractions(pairs, n_bins):
    total = Fraction(0)
    for i in range(n_bins):
        lower, upper = Fraction(i, n_bins) if i else -1, Fraction(i + 1, n_bins)
        if members := [(score, hit) for score, hit in pairs if lower < score <= upper]:
            accuracy = Fraction(sum(hit for _, hit in members), len(members))
            confidence = sum(score for score, _ in members) / len(members)
            total += Fraction(len(members), len(pairs)) * abs(accuracy - confidence)
    return total


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([np.nan], [1]), {}, "NaN"),
        (([2.5], [1]), {}, "logits"),
        (([], []), {}, "no rows"),
        (([0.5], [2]), {}, "right .* or wrong"),
        (([0.5, 0.5], [1]), {}, "1 for 2"),
        (([[0.5, 0.5]], [1]), {}, "shape"),
        ((["high"], [1]), {}, "numbers"),
        (([0.5], [1], 0), {}, "n_bins"),
        (([0.5], [1], 2.5), {}, "n_bins"),
        (([0.5], [1]), {"binning": "quantile"}, "equal-mass"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        expected_calibration_error(*arguments, **options)


@seeded
@given(hundredths, st.integers(1, 25))
def test_equals_the_definition_in_exact_arithmetic(pairs, n_bins):
    expected = ece_in_fractions([(Fraction(score, 100), hit) for score, hit in pairs], n_bins)
    found = expected_calibration_error([score / 100 for score, _ in pairs], [hit for _, hit in pairs], n_bins)
    assert found == pytest.approx(float(expected), abs=1e-12)


@seeded
@given(items, st.integers(1, 25), binnings)
def test_order_and_repetition_do_not_matter(pairs, n_bins, binning):
    once = expected_calibration_error(*zip(*pairs, strict=True), n_bins, binning=binning)
    twice = expected_calibration_error(*zip(*pairs[::-1] * 2, strict=True), n_bins, binning=binning)
    assert twice == pytest.approx(once, abs=1e-12)
