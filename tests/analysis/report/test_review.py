"""Rows that are likely wrong, gold labels that are, and each kind of head."""

import numpy as np
import pytest

import knn_pipeline
from tests.analysis.constant import constant
from tests.analysis.report.reviews import FAULT, GOLD, reviews
from tests.helpers import command, save_rows
from tests.views.hostile import text_of


def quick(rows, store, **options):
    return knn_pipeline.report(rows, datastore=store, check_rows=0, **options)


def test_the_risk_uses_labels_only_if_they_go_with_a_class(store, by_shop, inputs):
    assert [quick(inputs[:6], one).risk_from for one in (store, by_shop)] == ["reasons", "uncertainty"]


def test_a_models_confident_errors_are_listed_without_gold(build, inputs):
    store = build(reviews(120, seed=1), label_columns="gold")
    result = quick([row["text"] for row in inputs], store, review_rows=30)
    assert result.risk_from == "reasons"
    assert sum(inputs[one.row - 1]["reason"] == FAULT for one in result.likely_errors) >= 27
    assert [one.score for one in result.likely_errors] == sorted((e.score for e in result.likely_errors), reverse=True)

    rows = [dict(row) for row in inputs]
    for i in (0, 4, 13):
        rows[i]["gold"] = "good" if GOLD[rows[i]["reason"]] == "bad" else "bad"
    result = quick(rows, store, gold_column="gold")
    assert (result.errors, result.likely_errors) == (33, [])
    assert {one.row - 1 for one in result.suspect_gold[:3]} == {0, 4, 13}


def test_a_multi_label_head_has_false_and_missed_labels(inputs, tmp_path):
    names = {"id2label": dict(enumerate(["food", "service", "noise"])), "problem_type": "multi_label_classification"}
    gold = [["food", "noise"], [], ["service", "food"], None]
    rows = [{"text": row["text"], "gold": labels} for row, labels in zip(inputs, gold, strict=False)]
    store = constant([3.9, 2.9, -3.9], folder=tmp_path, **names)
    result = quick(rows, store, gold_column="gold")
    assert (result.gold_rows, result.errors) == (3, 2)
    counts = {one.label: (one.gold_rows, one.false, one.missed) for one in result.outputs}
    assert counts == {"service": (1, 2, 0), "food": (2, 1, 0), "noise": (1, 0, 1)}
    assert "false: service · missed: noise" in text_of(result)
    table = save_rows(rows, tmp_path / "rows.jsonl")
    assert "Missed" in command("report", table, "--datastore", tmp_path / "store", "--gold-column", "gold").out
    sure = quick([row["text"] for row in rows], constant([-9.0, -9.0, -9.0], **names))
    assert sure.uncertainty.value < 0.001


def test_a_single_output_is_judged_at_one_half(inputs):
    rows = [{"text": row["text"], "gold": gold} for row, gold in zip(inputs, [0, 0, 1], strict=False)]
    store = constant([-8.0], id2label={0: "toxic"}, problem_type="multi_label_classification")
    result = quick(rows, store, gold_column="gold")
    assert (result.errors, result.uncertainty.value) == (1, pytest.approx(1 / (1 + np.exp(8))))


def test_a_regression_is_wrong_beyond_a_tolerance(inputs):
    store = constant([3.0], num_labels=1, problem_type="regression")
    rows = [{"text": row["text"], "stars": stars} for row, stars in zip(inputs, [3.2, 5, 2, 2.6], strict=False)]
    assert (quick(rows, store).ranked_by, quick(rows, store).uncertainty) == ("share", None)
    result = quick(rows, store, gold_column="stars", tolerance=0.5)
    assert [(one.row, one.score) for one in result.suspect_gold] == [(2, 2.0), (3, 1.0)]
    sides = {group.prediction: group.rows for group in result.label_sets["reason"].predictions}
    assert sides == {"near enough": 2, "too low": 1, "too high": 1}
    assert "over 0.5 from gold" in text_of(result)
    with pytest.raises(knn_pipeline.KnnPipelineError, match="same tolerance"):
        knn_pipeline.compare_reports(result, quick(rows, store, gold_column="stars", tolerance=1))


def test_the_default_tolerance_comes_from_all_rows_in_any_order():
    store = constant([3.0], num_labels=1, problem_type="regression")
    stars = [2.9, 3.1] * 520 + [0.0, 6.0] * 100
    rows = [{"text": "good", "stars": value} for value in stars]
    for table in (rows, rows[::-1], iter(rows)):
        result = quick(table, store, gold_column="stars", evidence="none")
        assert (result.tolerance, result.errors) == (round(np.std(stars) / 2, 1), 200)
