from pathlib import Path

import evaluate
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knn_pipeline import ece_metric_path, expected_calibration_error
from tests.scoring.test_ece import binnings, items, seeded

ROWS, IDS = [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]], [0, 1, 1]


@pytest.fixture(scope="module")
def metric():
    return evaluate.load(ece_metric_path(), keep_in_memory=True)


@pytest.mark.parametrize(
    ("predictions", "references", "expected"),
    [
        (ROWS, IDS, 0.3),
        ([0.95, 1 + 1e-7], [True, False], 0.475),
        ([0.3, 0.35], [1, 0], 0.525),
        ([0.1, 0.15], [1, 0], 0.525),
        ([0.6, 0.65], [1, 0], 0.525),
        ([0.7, 0.75], [1, 0], 0.525),
        ([0.0], [1], 1.0),
        ([0.95, 1.0], [True, False], 0.475),
        (np.eye(3), [0, 1, 2], 0.0),
    ],
)
def test_known_values(metric, predictions, references, expected):
    assert metric.compute(predictions=predictions, references=references) == {"ece": pytest.approx(expected, abs=1e-12)}


@pytest.mark.parametrize(
    ("predictions", "references", "cause"),
    [
        ([[np.nan, 1.0]], [0], "NaN"),
        ([[None, 1.0]], [0], "None"),
        ([[2.0, -1.0]], [0], "logits"),
        ([[0.7, 0.9]], [0], "sum to 1.*logits"),
        ([[0.5, 0.5], [1.0]], [0, 0], "ragged"),
        ([[0.5, 0.5]], [1.7], "whole label ids from 0 to 1, but got 1.7"),
        ([[0.5, 0.5]], [2], "from 0 to 1, but got 2"),
        ([[0.5, 0.5]], [-100], "but got -100"),
        ([0.5], [1.7], "but got 1.7"),
        ([], [], "no rows"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_metric_usable(metric, predictions, references, cause):
    with pytest.raises(ValueError, match=cause):
        metric.compute(predictions=predictions, references=references)
    assert metric.compute(predictions=ROWS, references=IDS)["ece"] == pytest.approx(0.3)


def bins(metric, predictions, references, **options):
    return metric.compute(predictions=predictions, references=references, return_bins=True, **options)["bins"]


def test_bins_are_closed_on_the_right(metric):
    on_the_edges = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
    assert [row["count"] for row in bins(metric, on_the_edges, [1] * 10)] == [1] * 10


def test_the_table_marks_empty_bins(metric):
    assert bins(metric, [0.75, 1.0], [1, 0], n_bins=2) == [
        {"lower": 0.0, "upper": 0.5, "count": 0, "confidence": None, "accuracy": None},
        {"lower": 0.5, "upper": 1.0, "count": 2, "confidence": 0.875, "accuracy": 0.5},
    ]


def test_a_tie_goes_to_the_lowest_label(metric):
    for label, accuracy in ((0, 1), (1, 0)):
        (only,) = bins(metric, [[0.5, 0.5]], [label], n_bins=1)
        assert (only["confidence"], only["accuracy"]) == (0.5, accuracy)


@seeded
@given(items, st.integers(1, 25), binnings)
def test_the_table_adds_up_to_the_error_which_bounds_the_overall_gap(metric, pairs, n_bins, binning):
    scores, hits = map(list, zip(*pairs, strict=True))
    error = expected_calibration_error(scores, hits, n_bins, binning=binning)
    filled = [row for row in bins(metric, scores, hits, n_bins=n_bins, binning=binning) if row["count"]]
    assert sum(row["count"] for row in filled) == len(pairs)
    gaps = sum(row["count"] * abs(row["accuracy"] - row["confidence"]) for row in filled)
    assert gaps / len(pairs) == pytest.approx(error, abs=1e-12)
    assert abs(np.mean(scores) - np.mean(hits)) - 1e-12 <= error <= 1


def test_items_batches_and_tensors_accumulate(metric):
    import torch

    rows = torch.tensor(ROWS, dtype=torch.float64, requires_grad=True)
    metric.add(prediction=ROWS[0], reference=0)
    metric.add(prediction=rows[1], reference=torch.tensor(1))
    metric.add_batch(predictions=rows[2:], references=np.array([1]))
    assert metric.compute()["ece"] == pytest.approx(0.3)


def test_options_hold_whether_given_to_load_or_to_compute(metric):
    scores, hits = np.linspace(0.5, 1, 30), np.arange(30) % 5 > 0
    expected = expected_calibration_error(scores, hits, 3, binning="equal-mass")
    options = {"n_bins": 3, "binning": "equal-mass", "return_bins": True}
    result = metric.compute(predictions=scores, references=hits, **options)
    assert result["ece"] == expected != expected_calibration_error(scores, hits)
    assert [row["count"] for row in result["bins"]] == [10, 10, 10]
    assert evaluate.load(ece_metric_path(), **options).compute(predictions=scores, references=hits) == result


def test_the_path_survives_a_damaged_or_unwritable_cache(tmp_path, monkeypatch):
    script = Path(ece_metric_path())
    whole = script.read_bytes()
    script.write_bytes(whole[:50])
    assert Path(ece_metric_path()).read_bytes() == whole
    (tmp_path / "file").touch()
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path / "file" / "cache"))
    assert Path(ece_metric_path()).read_bytes() == whole
