import numpy as np
import pytest
from scipy.special import expit, logit

from knn_pipeline import expected_calibration_error
from knn_pipeline.datastore.voting.inference import infer_labels
from knn_pipeline.datastore.voting.presence import any_passage, calibrate, fit_presence


def test_a_reason_holds_if_any_passage_has_it_and_the_null_label_if_all_do():
    votes = np.array([[0.5, 0.0, 0.5], [0.5, 0.3, 0.2], [0.0, 0.0, 1.0]])
    expected = [[0.75, 0.3, 0.1], [0, 0, 1]]
    assert any_passage(votes, np.array([0, 0, 1]), 2, null=2) == pytest.approx(np.array(expected), abs=1e-9)


def test_each_reason_is_calibrated_on_its_own():
    random = np.random.default_rng(0)
    votes = random.beta(0.4, 0.8, (8_000, 2))
    held = random.random(votes.shape) < expit(logit(votes) * [0.5, 1.5] + [-1, 1])
    presence = calibrate(fit_presence(votes[:4_000], held[:4_000], np.arange(4_000)), votes[4_000:])
    for label in range(2):
        assert expected_calibration_error(votes[4_000:, label], held[4_000:, label]) > 0.05
        assert expected_calibration_error(presence[:, label], held[4_000:, label]) < 0.025


def test_votes_that_tell_nothing_give_the_frequencies():
    random = np.random.default_rng(0)
    fits = [
        (held := random.random((200, 3)) < 0.3, fit_presence(random.random((200, 3)), held, np.arange(200)))
        for _ in range(40)
    ]
    quiet = [(held, fit) for held, fit in fits if not fit.slopes.any()]
    assert len(quiet) >= 38
    held, fit = quiet[0]
    assert calibrate(fit, np.ones((1, 3)))[0] == pytest.approx(held.mean(axis=0), abs=0.01)


def test_passages_get_the_labels_that_only_their_rows_were_given():
    random = np.random.default_rng(0)
    reasons = np.array([random.permutation(4)[:2] for _ in range(150)])
    kinds = np.array([random.permutation([*pair, 4]) for pair in reasons]).ravel()  # 4 is filler
    keys = (np.eye(5, 12)[kinds] + 0.1 * random.normal(size=(len(kinds), 12))).astype(np.float32)
    rows = np.repeat(np.arange(150), 3)
    _, shares = infer_labels(keys, rows, reasons[rows], 4, None)
    assert np.abs(shares - (reasons[rows] == kinds[:, None])).mean() < 0.02
