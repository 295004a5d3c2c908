from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import knn_pipeline
from knn_pipeline import KnnPipelineError
from tests.analysis.report.reviews import WORDS, reviews
from tests.helpers import saved_columns
from tests.views.hostile import page_of

KNOWN = [reason for reason in WORDS if reason != "fun"]


@pytest.fixture(scope="module")
def lacking(build):
    return build(reviews(300, seed=1, reasons=KNOWN))


@pytest.fixture(scope="module")
def two_outputs(build, faulty_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sigmoid")
    kind = "multi_label_classification"
    model = AutoModelForSequenceClassification.from_pretrained(faulty_model, problem_type=kind)
    model.classifier.weight.data /= model.classifier.weight.data.norm() * 10  # so that no score is saturated
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(faulty_model).save_pretrained(folder)
    return build(reviews(180, seed=1), model=str(folder))


def quick(rows, store, **options):
    return knn_pipeline.report(rows, datastore=store, check_rows=0, precision="exact", **options)


def test_every_verb_gives_the_pipelines_answer(lacking, inputs, tmp_path):
    answers = [one["explanations"]["reason"] for one in knn_pipeline.load(lacking)([row["text"] for row in inputs])]
    first = [next(iter(one["because"]), None) for one in answers]
    assert 0 < first.count(None) < len(first) / 2

    table = pq.read_table(knn_pipeline.explain_table(inputs, tmp_path / "out.parquet", datastore=lacking).path)
    assert table["knn_reason_reason"].to_pylist() == first
    for key in ("because", "despite", "unexplained"):
        assert table[f"knn_reason_{key}"].to_pylist() == [one[key] for one in answers]

    report, shares = quick(inputs, lacking), {label: Counter(first)[label] / len(first) for label in KNOWN}
    assert {one.label: one.decides.value for one in report.label_sets["reason"].reasons} == pytest.approx(shares)
    changed = knn_pipeline.compare_reports(quick(inputs[::6], lacking), report)
    assert {one.label: one.decides.after for one in changed.label_sets["reason"].reasons} == pytest.approx(shares)
    assert "Share decided" in page_of(changed)

    stated, known = np.array([bool(one) for one in first]), np.array([row["reason"] in KNOWN for row in inputs])
    right = np.array([one["because"] == [row["reason"]] for one, row in zip(answers, inputs, strict=True)])
    expected = {"stated": stated[known].mean(), "stated_right": right[stated].mean(), "blamed": stated[~known].mean()}
    figures = knn_pipeline.evaluate(inputs, datastore=lacking)["reason"]["effects"]
    for name, value in expected.items():
        assert figures["intervals"][name][0] <= figures[name] == pytest.approx(value)


def test_a_missing_reason_is_one_group_and_is_offered_for_labelling(lacking, inputs, tmp_path):
    report = quick(inputs, lacking, to_label=tmp_path / "todo.csv", to_label_rows=9)
    (group,) = report.label_sets["reason"].unexplained_groups
    missing = {row["text"] for row in inputs if row["reason"] == "fun"}
    assert len(missing) / 2 < group.rows <= len(missing) and set(group.passages) <= missing
    assert f"One is “{group.passages[0]}”" in page_of(report) and group.passages[1] in page_of(report)
    todo = saved_columns(tmp_path / "todo.csv")
    assert set(todo["text"][:6]) <= missing and "no known reason" in todo["selected_for"][0]


def test_there_is_no_group_where_no_reason_is_missing_or_labels_are_random(found, by_shop, inputs):
    assert found.label_sets["reason"].unexplained_groups == []
    assert quick(inputs, by_shop).label_sets["shop"].unexplained_groups == []


def test_a_target_and_a_threshold_decide_what_is_predicted_and_wrong(two_outputs, inputs, tmp_path):
    results = knn_pipeline.load(two_outputs)([row["text"] for row in inputs], target="bad", evidence="none")
    scores = np.array([one["target"]["score"] for one in results])
    options = {"target": "BAD", "threshold": float(np.mean(np.sort(scores)[149:151]))}
    flagged, gold = scores > options["threshold"], np.array([row["gold"] == "bad" for row in inputs])

    report = quick(inputs, two_outputs, gold_column="gold", **options)
    assert (report.target, report.predicted, report.errors) == ("bad", 30, (flagged != gold).sum())
    assert {one.prediction: one.rows for one in report.label_sets["reason"].predictions} == {"bad": 30, "not bad": 150}
    assert "The output “bad” is predicted for 30 rows" in page_of(report)
    with pytest.raises(KnnPipelineError, match="same output"):
        knn_pipeline.compare_reports(report, quick(inputs[:6], two_outputs))
    with pytest.raises(KnnPipelineError, match="'bad', 'good'"):
        quick(inputs, two_outputs, target="ugly")

    done = knn_pipeline.explain_table(inputs, tmp_path / "out.parquet", datastore=two_outputs, **options)
    table = pq.read_table(done.path).to_pandas()
    assert table.knn_target_predicted.tolist() == flagged.tolist()
    assert table.knn_reason_reason[~flagged].isna().all() and table.knn_reason_reason[flagged].notna().any()
