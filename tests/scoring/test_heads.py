from types import SimpleNamespace

import numpy as np
import pytest

from knn_pipeline.models.interface import Predictor
from knn_pipeline.scoring.heads import Head

ASPECTS = Head("sigmoid", ("food", "service", "noise"))


def logits(*rows):
    return np.log(np.array(rows) / (1 - np.array(rows)))


def test_a_softmax_may_give_any_of_the_gold_classes():
    found = Head("softmax", ("a", "b", "c")).from_logits(np.log([[0.2, 0.7, 0.1]] * 4))
    assert (found.names[0], found.uncertainty[0]) == ("b", pytest.approx(0.3))
    np.testing.assert_equal(found.errors([("b",), ("a", "b"), ("a",), None]), [0, 0, 1, np.nan])


def test_a_multi_label_head_is_wrong_with_a_false_label_or_a_missed_one():
    found = ASPECTS.from_logits(logits(*[[0.98, 0.95, 0.02]] * 4, [0.1, 0.2, 0.3]))
    assert (found.names[0], found.names[-1]) == ("food + service", "(no label)")
    assert found.errors([("food", "noise"), ("food",), (), ("service", "food"), ()]).tolist() == [1, 1, 1, 0, 0]
    assert found.uncertainty[0] == pytest.approx(1 - 0.98 * 0.95 * 0.98)


@pytest.mark.parametrize("head", [ASPECTS, Head("sigmoid", ("toxic",))])
def test_a_sigmoid_head_that_rules_everything_out_is_sure(head):
    assert head.from_logits(logits([0.0001] * len(head.names))).uncertainty[0] < 0.001


def test_a_single_output_says_yes_or_no():
    head = Head("sigmoid", ("toxic",))
    found = head.from_logits(logits([0.9], [0.1]))
    assert found.names == ["toxic", "not toxic"]
    assert found.agrees(head.from_logits(logits([0.6], [0.6]))).tolist() == [True, False]


def test_a_regression_is_judged_by_distance():
    head = Head("regression", ("stars",))
    found = head.from_logits(np.array([[1.0], [3.0], [5.0]]))
    assert found.errors([(1.5,), (3.6,), (5.0,)], 0.5).tolist() == [0, 1, 0]
    assert found.agrees(head.from_logits(np.array([[1.5], [4.5], [5.0]]))).tolist() == [True, False, True]
    assert np.isnan(found.uncertainty).all()


def test_generated_text_is_judged_in_any_case():
    model, answers = (
        SimpleNamespace(head=Head("generation", ())),
        SimpleNamespace(labels=["Yes", "no"], scores=[0.9, 0.6]),
    )
    found = Predictor.predictions(model, answers)
    assert found.errors([("yes ",), ("yes", "maybe")]).tolist() == [0, 1]
    assert found.uncertainty == pytest.approx([0.1, 0.4])


def test_the_surest_rows_still_differ():
    first, second = Head("softmax", ("a", "b")).from_logits(np.array([[50.0, 0], [60.0, 0]])).uncertainty
    assert first > second > 0
