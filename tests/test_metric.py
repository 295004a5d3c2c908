from pathlib import Path

import evaluate
import numpy as np
import pytest

from knn_pipeline.datastore.hub.space_files import ece_metric_path, metric_files
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.scoring.ece import expected_calibration_error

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
        ([[1, 0], [0, 1]], [0, 1], 0.0),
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


@pytest.mark.parametrize("name", ["someone/ece.v2", "someone/app", "someone/ece_core", "a/b/c", "../ece", ""])
def test_names_that_evaluate_cannot_load_are_refused(name):
    with pytest.raises(KnnPipelineError, match="Space id"):
        metric_files(name)
