"""The search for groups and the test against chance, on points whose kinds are known."""

from itertools import takewhile

import numpy as np
import pytest

from knn_pipeline.analysis.discovery import regions
from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.discovery.space import map_of, varied
from knn_pipeline.types import TextInput
from tests.analysis.discovery.planting import clusters


def groups_of(points, flagged):
    search = regions.Search({"similar": points}, flagged, np.random.default_rng(0).permutation(len(points)))
    return list(takewhile(lambda one: one.p_value <= 0.05, search.regions()))


@pytest.mark.parametrize("most_others", [10_000, 300])
def test_separate_faults_are_separate_groups_with_their_right_answers_also_off_the_sample(override, most_others):
    override(discovery_other_rows=most_others)
    points, kinds = clusters(20, 40)
    flagged = np.random.default_rng(1).random(len(kinds)) < np.where(kinds < 3, 0.7, 0.05)
    groups = groups_of(points, flagged)
    assert sorted(np.bincount(kinds[group.inside]).argmax() for group in groups) == [0, 1, 2]
    assert all(np.bincount(kinds[group.inside]).max() >= max(36, 0.9 * group.inside.sum()) for group in groups)
    assert sum(group.inside for group in groups).max() == 1
    assert all(group.inside[group.counted].all() for group in groups)


def test_random_errors_seldom_give_a_group():
    points, _ = clusters(12, 20)
    assert sum(bool(groups_of(points, np.random.default_rng(seed).random(240) < 0.15)) for seed in range(40)) <= 2


def test_a_small_group_passes():
    points, kinds = clusters(40, 10, spread=0.5)
    scattered = np.arange(400) % 7 == 0
    (group,) = groups_of(points, scattered | (kinds == 0))
    assert (kinds[group.inside] == 0).sum() >= 8
    assert groups_of(points, scattered) == []


def test_the_best_neighbourhoods_by_chance_and_the_regression_equal_plain_ones(monkeypatch):
    monkeypatch.setattr(regions, "SHUFFLES", 19)
    points, flagged = clusters(4, 10)[0], np.arange(40) % 5 == 1
    space = regions._Space("similar", points, flagged, np.arange(40))
    plain = [
        max(
            regions.likelihood_ratio(flags[own[:n]].sum(), n, 0.2) for own in space._neighbourhoods for n in (8, 12, 18)
        )
        for flags in regions._shuffled(flagged).T
    ]
    assert space.by_chance == pytest.approx(np.array(plain))
    others = points[1:]
    weights = np.linalg.solve(others.T @ others + regions._RIDGE * np.eye(48), others.T @ (flagged[1:] - 0.2))
    assert space._predicted(flagged * 1.0, np.ones(40, bool))[0] == pytest.approx(points[0] @ weights, abs=1e-5)


def test_a_wide_group_that_is_no_cluster_is_one_group_and_its_rate_is_not_flattered():
    points, _ = clusters(1, 1_200, spread=100)
    chances = np.where(planted := points[:, 0] > 0.07, 0.5, 0.05)
    (group,) = groups_of(points, flagged := np.random.default_rng(0).random(1_200) < chances)
    assert 2 * (group.inside & planted).sum() / (group.inside.sum() + planted.sum()) > 0.7
    assert flagged[group.counted].mean() == pytest.approx(chances[group.counted].mean(), abs=0.06)


def test_a_varied_pick_takes_one_of_each_kind_and_copes_with_equal_points():
    points, kinds = clusters(8, 25, spread=0.3)
    assert sorted(kinds[varied(points, np.arange(200), 8)]) == list(range(8))
    assert len(set(varied(points[[0] * 20], np.arange(20), 5))) == 5


def test_the_map_keeps_kinds_together_also_off_its_sample(override):
    override(discovery_map_rows=60)
    points, kinds = clusters(4, 30, spread=0.3)
    places = map_of(points)
    centres = np.array([places[kinds == kind].mean(axis=0) for kind in range(4)])
    assert (np.linalg.norm(places[:, None] - centres, axis=2).argmin(axis=1) == kinds).all()
    assert (places.min(), places.max()) == (0, 1)
    assert map_of(points[:1]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("group", "rest", "words"),
    [
        (["My PIN is blocked", "my pins are blocked!", "Is my pin blocked?"], "My card is late", ["blocked", "pin"]),
        (["It is not good", "It is not bad", "It is not cheap"], "It is fine", ["not"]),
        (["配送很慢", "😀配送不好"], "价格很好", ["配送"]),
        (["डिलीवरी देर से", "डिलीवरी खराब"], "कीमत अच्छी", ["डिलीवरी"]),
    ],
)
def test_telling_words(group, rest, words):
    inputs = [TextInput(text) for text in group]
    assert Vocabulary([*inputs, *[TextInput(rest)] * 30]).telling_words(inputs) == words


@pytest.mark.parametrize(
    ("group", "rest", "name"),
    [
        (["The exchange rate is off", "Why this exchange rate?", "my exchange rate"], "It is late", "exchange rate"),
        (
            ["注文をキャンセルできません", "😀キャンセルできません。", "予約はキャンセルできません"],
            "届きません",
            "キャンセルできません",
        ),
        (["?!\n?!"], "It is late", "?! ?!"),
    ],
)
def test_a_name_is_a_phrase_of_whole_words_and_is_not_given_twice(group, rest, name):
    inputs = [TextInput(text) for text in group]
    words = Vocabulary([*inputs, *[TextInput(rest)] * 30]).telling_words(inputs)
    assert name_of(words, inputs, []) == name != name_of(words, inputs, [name])
