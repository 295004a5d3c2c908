from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knn_pipeline.scoring.ece import calibration_bins, expected_calibration_error, top_label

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


@pytest.mark.parametrize("one", [1.0, 1 + 1e-7])
def test_full_confidence_is_in_the_last_bin(one):
    assert expected_calibration_error([0.95, one], [True, False]) == pytest.approx(0.475, abs=1e-12)


def test_bins_are_closed_on_the_right():
    assert expected_calibration_error([0.3, 0.35], [1, 0]) == pytest.approx(0.525)
    on_the_edges = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
    assert [row["count"] for row in calibration_bins(on_the_edges, [1] * 10)] == [1] * 10


def test_the_extremes():
    assert expected_calibration_error([0.0], [True]) == 1.0
    assert expected_calibration_error(*top_label(np.eye(3), [0, 1, 2])) == 0.0


def test_the_table_marks_empty_bins():
    assert calibration_bins([0.75, 1.0], [1, 0], 2) == [
        {"lower": 0.0, "upper": 0.5, "count": 0, "confidence": None, "accuracy": None},
        {"lower": 0.5, "upper": 1.0, "count": 2, "confidence": 0.875, "accuracy": 0.5},
    ]


def test_equal_mass_bins_are_equally_full():
    bins = calibration_bins(np.linspace(0.9, 1, 12), [1] * 12, 4, binning="equal-mass")
    assert [row["count"] for row in bins] == [3, 3, 3, 3]


def test_a_tie_goes_to_the_lowest_label():
    confidences, correct = top_label([[0.5, 0.5], [0.5, 0.5], [0.2, 0.8]], [0, 1, 1])
    assert (confidences.tolist(), correct.tolist()) == ([0.5, 0.5, 0.8], [True, False, True])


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


@seeded
@given(items, st.integers(1, 25), binnings)
def test_the_table_adds_up_to_the_error_which_bounds_the_overall_gap(pairs, n_bins, binning):
    scores, hits = zip(*pairs, strict=True)
    error = expected_calibration_error(scores, hits, n_bins, binning=binning)
    filled = [row for row in calibration_bins(scores, hits, n_bins, binning=binning) if row["count"]]
    assert sum(row["count"] for row in filled) == len(pairs)
    gaps = sum(row["count"] * abs(row["accuracy"] - row["confidence"]) for row in filled)
    assert gaps / len(pairs) == pytest.approx(error, abs=1e-12)
    assert abs(np.mean(scores) - np.mean(hits)) - 1e-12 <= error <= 1
