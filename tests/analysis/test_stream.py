from collections import Counter

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline.analysis.stream import TableStream, read_all
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Predictor
from tests.reviews import reviews


def errors_by_deciding_reason(data, datastore, **options):
    counts = Counter()
    for batch in TableStream(data, Explainer.open(datastore), options):
        for reasons in batch.reasons:
            decided = reasons.decided_by[batch.wrong]
            counts.update(reasons.label_set.labels.names[label] for label in decided[decided >= 0])
    return counts


@pytest.fixture(scope="module")
def rows(reviews_folder):
    """Rows whose gold label is the other class in every second one."""
    rows, explain = reviews(40, seed=7), knn_pipeline.load(reviews_folder)
    names, said = list(explain.model.config.label2id), explain([row["text"] for row in rows])
    return [
        row | {"gold": names[names.index(one["label"]) - i % 2]}
        for i, (row, one) in enumerate(zip(rows, said, strict=True))
    ]


def test_a_new_consumer_counts_the_reasons_that_the_report_does(reviews_folder, rows):
    options = {"gold_column": "gold", "label_sets": ["reason"], "precision": "exact"}
    counts = errors_by_deciding_reason(rows, reviews_folder, **options)
    reasons = knn_pipeline.report(rows, datastore=reviews_folder, check_rows=0, **options).label_sets["reason"].reasons
    assert counts and counts == pytest.approx(
        {one.label: one.decided_errors for one in reasons if one.decided_errors}, rel=0.2
    )


def test_batches_hold_the_pipelines_results_in_any_order(reviews_folder, rows):
    table, explainer = [{"text": None, "gold": None}, *rows], Explainer.open(reviews_folder)
    plain = knn_pipeline.load(reviews_folder)([row["text"] for row in rows])
    in_order = TableStream(table, explainer, {"gold_column": "gold"}, batch_rows=7)
    shuffled = TableStream(read_all(table, Columns()), explainer, {"gold_column": "gold"}, batch_rows=7).shuffled()
    for batches in (list(in_order), list(shuffled)):
        assert sorted(place for batch in batches for place in batch.places) == list(range(40))
        for batch in batches:
            assert batch.rows == (batch.places + 2).tolist() and batch.errors.tolist() == (batch.places % 2).tolist()
            assert [one["score"] for one in batch.results] == pytest.approx(
                [plain[i]["score"] for i in batch.places], abs=1e-4
            )
    assert in_order.rows_without_text == 1


def test_rows_that_the_model_refuses_are_left_out_and_counted_in_any_order(reviews_folder, rows, monkeypatch):
    explainer, refused = Explainer.open(reviews_folder), {row["text"] for row in rows[:9]}
    monkeypatch.setattr(Predictor, "refuses", lambda _, inputs: np.array([one.text in refused for one in inputs], bool))
    expected = [number for number, row in enumerate(rows, 1) if row["text"] not in refused]
    for table in (rows, read_all(rows, Columns())):
        stream = TableStream(table, explainer, {}, batch_rows=7)
        assert (
            sorted(row for batch in (stream if table is rows else stream.shuffled()) for row in batch.rows) == expected
        )
        assert stream.rows_without_text == 40 - len(expected) >= 9
