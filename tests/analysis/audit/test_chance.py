"""Worlds in which prediction and explanation are not tied, though something else makes them look so."""

import numpy as np
import pytest

from knn_pipeline.analysis.audit.association import measure_importance, measure_robustness
from knn_pipeline.analysis.audit.effects import measure_edits, measure_replacement
from knn_pipeline.analysis.results import Bootstrap

RATES = np.array([0.1, 0.4, 0.8])[:, None, None]
TRIALS = 100
MOST_BY_CHANCE = 0.05 * TRIALS


def happens(generator, chance, rows):
    return generator.random((len(RATES), 2, rows)) < chance


def fixed_answers(generator, rows):
    """Each output breaks on its own, to answer 0. Rows whose clean answer is 0 therefore never change."""
    prediction = generator.integers(2, size=rows)
    reason = np.where(generator.random(rows) < 0.8, prediction, 1 - prediction)
    return [happens(generator, RATES, rows) * clean for clean in (prediction, reason, generator.permutation(reason))]


def fragile_rows(generator, rows):
    fragility = generator.random(rows) ** 2
    return [happens(generator, RATES * one, rows) for one in (fragility, fragility, fragility.mean())]


def shared_encoder(generator, rows):
    """A strong draw breaks everything, and does so with shuffled labels too."""
    strong, fragile = happens(generator, RATES / 2, rows), generator.random(rows) < 0.3
    return [(strong & happens(generator, 0.7, rows)) | fragile for _ in range(3)]


def robustness(prediction, explanation, shuffled, bootstrap):
    damage, control = (1.0 * np.stack([prediction, one], axis=2) for one in (explanation, shuffled))
    return measure_robustness(damage, control, [1, 2, 3], bootstrap)


def test_outputs_that_break_apart_to_fixed_answers_are_not_associated():
    found = robustness(*fixed_answers(np.random.default_rng(0), 1000), Bootstrap(np.arange(1000)))
    assert found.correlation.low > 0.2 and found.verdict.outcome == "not associated"


def test_equal_curves_on_unrelated_rows_are_never_associated():
    generator, bootstrap = np.random.default_rng(0), Bootstrap(np.arange(400))
    found = [robustness(*(happens(generator, RATES, 400) for _ in range(3)), bootstrap) for _ in range(40)]
    outcomes = [one.verdict.outcome for one in found]
    assert "associated" not in outcomes and outcomes.count("not associated") > 30


def test_association_must_exceed_the_control():
    generator, bootstrap = np.random.default_rng(0), Bootstrap(np.arange(400))
    prediction, unrelated = happens(generator, RATES, 400), happens(generator, RATES, 400)
    assert robustness(prediction, prediction, unrelated, bootstrap).verdict.outcome == "associated"
    assert robustness(prediction, prediction, prediction, bootstrap).verdict.outcome == "not associated"


@pytest.mark.parametrize("rows", [30, 150])
@pytest.mark.parametrize("world", [fixed_answers, fragile_rows, shared_encoder])
def test_robustness_is_associated_by_chance_no_more_often_than_it_says(world, rows):
    generator, bootstrap = np.random.default_rng(rows), Bootstrap(np.arange(rows))
    outcomes = [robustness(*world(generator, rows), bootstrap).verdict.outcome for _ in range(TRIALS)]
    assert outcomes.count("associated") <= MOST_BY_CHANCE


@pytest.mark.parametrize("rows", [30, 150])
def test_importance_is_associated_by_chance_no_more_often_than_it_says(rows):
    """The hardest case: both cross effects are large, and just as large with shuffled labels."""
    generator, bootstrap = np.random.default_rng(rows), Bootstrap(np.arange(rows))

    def damage():
        return 1.0 * (generator.random((3, 1, 2, rows)) < np.array([0.6, 0.6, 0.1])[:, None, None, None])

    verdicts = [measure_importance(damage(), damage(), [0.2], bootstrap).verdict for _ in range(TRIALS)]
    assert sum(verdict.checks[0].result == "passed" for verdict in verdicts) > 0.9 * TRIALS
    assert sum(verdict.outcome == "associated" for verdict in verdicts) <= MOST_BY_CHANCE


@pytest.mark.parametrize("rows", [30, 150])
def test_replacing_is_associated_by_chance_no_more_often_than_it_says(rows):
    """The first reason sits on the passage that counts, but its name makes no difference to a replacement."""
    generator, bootstrap = np.random.default_rng(rows), Bootstrap(np.arange(rows))

    def changes():
        return generator.binomial(2, np.array([[0.6], [0.6], [0.6], [0.1]]), (4, rows)) / 2

    verdicts = [measure_replacement(changes(), changes(), bootstrap).verdict for _ in range(TRIALS)]
    assert sum(verdict.checks[0].result == "passed" for verdict in verdicts) > 0.9 * TRIALS
    assert sum(verdict.outcome == "associated" for verdict in verdicts) <= MOST_BY_CHANCE


def test_edits_are_associated_by_chance_no_more_often_than_it_says():
    """Each of 80 texts has two edits, of which some change the prediction. The first reason is a guess."""
    generator, sources = np.random.default_rng(0), np.repeat(np.arange(80), 2)
    bootstrap = Bootstrap(sources)

    def verdict():
        changed = 1.0 * (generator.random(160) < generator.random(80)[sources])
        guesses = (generator.integers(2, size=(n, 80))[:, sources] == np.arange(160) % 2 for n in (1, 20))
        sides, shuffled = (np.mean([first, ~first], axis=1) for first in guesses)
        return measure_edits(changed, np.ones(160), sides, shuffled, bootstrap).verdict

    verdicts = [verdict() for _ in range(TRIALS)]
    assert not any("needs" in one.reason for one in verdicts)
    assert sum(one.outcome == "associated" for one in verdicts) <= MOST_BY_CHANCE
