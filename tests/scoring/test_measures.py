import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, log_loss

from knn_pipeline.scoring.conformal import Calibration, nonconformity, true_label_scores
from knn_pipeline.scoring.quality import Outcomes, Scored, Simulator


def calibrated_draws(count, seed, labels=5):
    """Distributions, and a label drawn from each."""
    random = np.random.default_rng(seed)
    probabilities = random.dirichlet(np.full(labels, 0.6), count)
    return probabilities, random.multinomial(1, probabilities).argmax(axis=1)[:, None]


def test_the_figures_are_those_of_scikit_learn():
    probabilities, labels = calibrated_draws(300, 0)
    figures = Outcomes.of(probabilities, labels).figures()
    assert figures["brier"] == pytest.approx(brier_score_loss(labels[:, 0], probabilities, scale_by_half=False))
    assert figures["log_loss"] == pytest.approx(log_loss(labels[:, 0], probabilities))
    assert figures["accuracy"] == np.mean(probabilities.argmax(axis=1) == labels[:, 0])


def test_several_labels_share_the_truth_and_an_unknown_one_is_a_miss():
    outcomes = Outcomes.of(np.array([[0.5, 0.5], [0.2, 0.8], [1.0, 0.0]]), np.array([[0, 1], [0, 1], [2, -1]]))
    assert outcomes.correct.tolist() == [True, True, False]
    assert outcomes.brier == pytest.approx([0, 0.18, 2])


def test_a_summary_has_intervals_the_baseline_and_what_chance_gives():
    probabilities, labels = calibrated_draws(400, 1)
    frequencies, rows = np.bincount(labels[:, 0]) / 400, np.arange(400)
    summary = Scored.of(
        probabilities, labels, frequencies=frequencies, groups=rows, simulator=None, answers=rows
    ).summary()
    low, high = summary["intervals"]["accuracy"]
    assert high - low == pytest.approx(
        2 * 1.96 * np.sqrt(summary["accuracy"] * (1 - summary["accuracy"]) / 400), rel=0.15
    )
    assert (summary["baseline"]["accuracy"], summary["baseline"]["ece"]) == pytest.approx((frequencies.max(), 0))
    assert summary["ece"] == pytest.approx(summary["ece_if_calibrated"], abs=0.03)
    assert summary["agreement"] is summary["intervals"]["agreement"] is None


def test_the_simulator_guesses_the_answer_that_goes_with_a_label():
    simulator = Simulator.fit(np.array([[0], [0], [0], [1], [1]]), np.array([1, 1, 1, 0, 0]), 3)
    assert simulator.guess(np.array([[0.8, 0.2, 0], [0.2, 0.8, 0], [0, 0, 1]])).tolist() == [1, 0, 1]
    assert simulator.commonest == 1


@pytest.mark.parametrize("coverage", [0.7, 0.9, 0.99])
def test_sets_reach_their_coverage_even_when_the_truth_got_no_vote(coverage):
    probabilities, labels = calibrated_draws(40_000, 2)
    probabilities[probabilities < 0.15] = 0
    scores = nonconformity(probabilities, np.array([5.0, 4, 3, 2, 1]))
    own, covered = true_label_scores(scores, labels), []
    for part in np.split(np.arange(40_000), 100):
        calibration = Calibration(part[:199], own[part[:199]], np.zeros(199))
        sets = calibration.admits(scores[part[199:]], coverage)
        assert sets[np.arange(201), probabilities[part[199:]].argmax(axis=1)].all()
        covered.append(np.take_along_axis(sets, labels[part[199:]], 1).mean())
    assert coverage - 0.01 <= np.mean(covered) <= coverage + 0.025


def test_with_too_few_calibration_rows_a_set_holds_every_label():
    calibration, scores = Calibration(np.arange(9), np.full(9, -1.0), np.zeros(9)), np.array([[-1.0, -0.1, 3.0]])
    assert calibration.admits(scores, 0.9).tolist() == [[True, False, False]]
    assert calibration.admits(scores, 0.91).all()


def test_support_counts_the_rows_that_lie_at_least_as_far():
    calibration = Calibration(np.arange(4), np.zeros(4), np.array([3.0, 1.0, 2.0, 2.0]))
    assert calibration.support(np.array([0.5, 2.0, 2.5, np.inf])) == pytest.approx([1, 0.8, 0.4, 0.2])
