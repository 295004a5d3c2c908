import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import fisher_exact

import knn_pipeline
from knn_pipeline.analysis.report.findings import ErrorTest, Sample, search
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.types import TextInput
from tests.analysis.report.reviews import FAULT, GOLD, WORDS, reviews
from tests.views.hostile import text_of

OTHER = {"good": "bad", "bad": "good"}


def quick(rows, store):
    return knn_pipeline.report(rows, datastore=store, gold_column="gold", check_rows=0, review_rows=0)


def tagged_at_random(seed):
    """The faulty model's errors with one of three tags each, and ordinary rows as a background."""
    draw, rows = random.Random(seed), reviews(180, seed=1)
    return [{**row, "reason": draw.choice("abc") if row["reason"] == FAULT else "fine"} for row in rows]


@pytest.fixture(scope="module")
def random_store(build):
    return build(tagged_at_random(0), null_label="fine")


def encoded_by(explainer, texts):
    return explainer.run(texts, options_of(PipelineOptions, {"evidence": "none"})).encoded


def sample_of(label_set, explainer, encoded, inputs, errors):
    votes = explainer.vote(label_set, encoded, leave_out=RowIdentity.of(inputs)).probabilities
    return Sample(RowIdentity.of(inputs), np.arange(len(inputs)), errors, sparse.csr_array(votes), votes.argmax(axis=1))


def test_a_planted_cause_is_the_only_finding(found):
    (finding,) = found.findings
    assert (finding.label_set, finding.labels) == ("reason", [FAULT])
    assert finding.error_rate.low > 0.8 > 0.05 > finding.other_error_rate.high
    assert (finding.commonest_error.gold, finding.commonest_error.prediction) == ("bad", "good")
    assert finding.effects[FAULT] > 0
    assert all(example.gold != example.prediction for example in finding.examples) and finding.examples
    assert f"--reason {FAULT} " in found.next_command


def test_a_planted_combination_is_found_and_neither_reason_alone_comes_first(store):
    """The gold class is the model's own answer, except where a tasty meal comes late."""
    draw, parts = random.Random(0), {reason: reviews(60, seed=5, reasons=[reason]) for reason in WORDS}
    pairs = [draw.sample(["late", "tasty", "cheap", "broken"], 2) for _ in range(240)]
    texts = [" ".join(draw.choice(parts[reason])["text"].capitalize() + "." for reason in pair) for pair in pairs]
    said = [result["label"] for result in knn_pipeline.load(store)(texts, evidence="none")]
    wrong = [draw.random() < (0.8 if set(pair) == {"late", "tasty"} else 0.05) for pair in pairs]
    result = quick(
        [{"text": t, "gold": OTHER[s] if w else s} for t, s, w in zip(texts, said, wrong, strict=True)], store
    )
    assert [sorted(finding.labels) for finding in result.findings] == [["late", "tasty"]]
    assert "rows with both “" in text_of(result)
    assert " + " in result.next_command


def test_errors_tagged_at_random_name_no_cause(random_store, inputs):
    result = quick(inputs, random_store)
    assert (result.errors, result.findings) == (30, [])
    assert "Nothing found. The errors differ from other rows, but" in text_of(result)
    assert result.label_sets["reason"].indistinct
    assert result.next_command.startswith("knn-explain discover")


def test_random_tags_give_a_finding_in_at_most_5_of_100_runs(random_store, inputs):
    explainer, texts = Explainer.open(random_store), [TextInput(row["text"]) for row in inputs]
    (stored,) = explainer.contents.choose(None)
    encoded, errors = encoded_by(explainer, texts), np.array([row["reason"] == FAULT for row in inputs], float)
    named = tested = 0
    for seed in range(100):
        ids = np.array([[stored.labels.names.index(row["reason"])] for row in tagged_at_random(seed)])
        label_set = replace(stored, labels=Labels(stored.labels.names, ids))
        result = search(sample_of(label_set, explainer, encoded, texts, errors), label_set, seed=seed)
        named, tested = named + bool(result.causes), tested + bool(result.causes or result.indistinct)
    assert named <= 5
    assert tested >= 90  # The tags do go with errors, so only the second test keeps them out.


def test_random_errors_give_a_finding_in_at_most_5_of_100_runs(store, inputs):
    explainer, texts = Explainer.open(store), [TextInput(row["text"]) for row in inputs]
    (label_set,) = explainer.contents.choose(None)
    sample = sample_of(label_set, explainer, encoded_by(explainer, texts), texts, np.zeros(len(texts)))
    draws = np.random.default_rng(0).random((100, len(texts))) < np.linspace(0.03, 0.4, 100)[:, None]
    assert sum(bool(search(replace(sample, errors=1.0 * wrong), label_set).causes) for wrong in draws) <= 5


def test_random_errors_stored_with_a_background_give_a_finding_in_at_most_5_of_100_runs(random_store):
    """The table is the datastore's own, and there is one reason, so only the test of the errors stands in the way."""
    explainer, texts = Explainer.open(random_store), [TextInput(row["text"]) for row in reviews(180, seed=1)]
    (stored,) = explainer.contents.choose(None)
    keys, named = encoded_by(explainer, texts), 0
    for errors in np.random.default_rng(0).random((100, len(texts))) < 0.25:
        label_set = replace(stored, labels=Labels(("fine", "hard"), errors[:, None].astype(int)))
        named += bool(search(sample_of(label_set, explainer, keys, texts, 1.0 * errors), label_set).causes)
    assert named <= 5


def test_without_gold_random_tags_decide_nothing(by_shop, inputs):
    result = knn_pipeline.report(inputs[:20], datastore=by_shop, check_rows=0)
    assert "No reason is named" in text_of(result)
    assert [reason.decides for reason in result.label_sets["shop"].reasons] == [None, None]


def test_copies_of_one_error_are_no_evidence(store, inputs):
    rows = [row for row in inputs if row["reason"] != FAULT]
    copies = [{"text": rows[0]["text"] + "!" * i, "gold": OTHER[GOLD[rows[0]["reason"]]]} for i in range(1, 21)]
    result = quick(rows + copies, store)
    assert (result.errors, result.findings) == (20, [])


def test_rows_that_tuned_the_datastore_are_not_tested(build):
    store = build(rows := reviews(180, seed=1), k="auto")
    result = quick(rows, store)
    assert result.label_sets["reason"].tested_rows == store.manifest["label_sets"]["reason"]["calibration_rows"] < 90
    assert [finding.labels for finding in result.findings] == [[FAULT]]


@pytest.mark.parametrize(("inside", "wrong_inside", "wrong_outside"), [(8, 4, 10), (30, 9, 12), (100, 40, 30)])
def test_the_score_test_is_close_to_fishers_exact_one(inside, wrong_inside, wrong_outside):
    rows = np.arange(200)
    errors = (rows < wrong_inside) | (rows >= 200 - wrong_outside)
    table = [[wrong_inside, inside - wrong_inside], [wrong_outside, 200 - inside - wrong_outside]]
    found = ErrorTest(1.0 * errors, rows).p_value(1.0 * (rows < inside), np.ones(200))
    assert 0.7 < found / fisher_exact(table, alternative="greater").pvalue < 4
