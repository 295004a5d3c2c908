import json
from collections import Counter

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError, evaluate, expected_calibration_error
from tests.reviews import FIXED, TOPICS, reviews, scores


def test_the_figures_follow_from_the_pipeline_results(reviews_folder, override):
    override(batch_rows=50)
    stored, rows = reviews(150), reviews(120, seed=4, noise=0.3)
    explain = knn_pipeline.load(reviews_folder)
    results = explain([row["text"] for row in rows])
    explanations = [result["explanations"]["reason"] for result in results]
    found = np.array([[scores(explanation).get(label, 0) for label in TOPICS] for explanation in explanations])
    truth = np.array([[row["reason"] == label for label in TOPICS] for row in rows])
    correct = truth[np.arange(120), found.argmax(axis=1)]

    answers = [result["label"] for result in explain([row["text"] for row in stored])]
    pairs, said = Counter(zip([row["reason"] for row in stored], answers, strict=True)), sorted(set(answers))
    table = np.array([[pairs[label, answer] + answers.count(answer) / 150 for answer in said] for label in TOPICS])
    guesses = np.array(said)[(found @ (table / table.sum(axis=1, keepdims=True))).argmax(axis=1)]
    labels = np.array([result["label"] for result in results])

    everything = evaluate(rows, datastore=reviews_folder)
    assert list(json.loads(json.dumps(everything, allow_nan=False))) == ["reason", "mood"]
    figures, sets = everything["reason"], [explanation["prediction_set"] for explanation in explanations]
    expected = {
        "rows": 120,
        "accuracy": correct.mean(),
        "ece": expected_calibration_error(found.max(axis=1), correct),
        "brier": np.square(found - truth).sum(axis=1).mean(),
        "agreement": np.mean(guesses == labels),
        "low_support": np.mean([explanation["support"] < 0.05 for explanation in explanations]),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert figures["baseline"]["agreement"] == np.mean(labels == max(said, key=answers.count))
    assert figures["prediction_sets"] == {
        "target": 0.9,
        "coverage": np.mean([row["reason"] in chosen for row, chosen in zip(rows, sets, strict=True)]),
        "mean_size": np.mean([len(chosen) for chosen in sets]),
    }
    assert figures["intervals"]["accuracy"][0] < figures["accuracy"] < figures["intervals"]["accuracy"][1]


def test_a_row_is_never_explained_by_its_own_text_or_group(bert_folder):
    rows = [row | {"reason": f"only {row['number']}", "user": row["number"]} for row in reviews(9)]
    store = Datastore.build(rows, model=bert_folder, label_columns="reason", group_column="user", **FIXED)
    same_text = [row | {"user": None} for row in rows]
    same_group, strangers = ([row | {"text": row["text"] + " the"} for row in some] for some in (rows, same_text))
    for some, own in [(same_text, 9), (same_group, 9), (strangers, 0)]:
        figures = evaluate(some, datastore=store, k=1)["reason"]
        assert figures["own_rows_left_out"] == own
        assert figures["accuracy"] == 0 if own else figures["accuracy"] > 0.7
        assert figures["prediction_sets"] is None


def test_rows_that_cannot_be_scored_as_usual_are_counted(reviews_folder, caplog):
    labels = [" Delivery", "unheard of", None, ["price", "delivery"]]
    rows = [{"sentence": "late parcel slow delivery", "reason": label} for label in labels]
    results = evaluate(rows, datastore=reviews_folder, text_column="sentence")
    figures = results["reason"]
    assert (figures["rows"], figures["unlabelled_rows"], figures["rows_with_unknown_labels"]) == (3, 1, 1)
    assert figures["accuracy"] == pytest.approx(2 / 3)
    assert list(results) == ["reason"]
    assert "no labels for ['mood']" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "good", "other": "x"}], {}, "knn-explain report"),
        ([{"text": "good", "reason": "price"}], {"label_sets": ["mood"]}, "'mood'"),
        ([{"sentence": "good", "reason": "price"}], {}, "sentence"),
    ],
)
def test_a_table_that_lacks_a_column_is_refused(reviews_folder, rows, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        evaluate(rows, datastore=reviews_folder, **options)
