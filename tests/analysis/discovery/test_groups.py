"""The search for groups and the test against chance, on points whose kinds are known."""

import itertools
import math

import numpy as np
import pytest

from knn_pipeline.analysis.discovery import regions, significance
from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.discovery.space import map_of, similarity_to_rest, varied
from knn_pipeline.types import TextInput
from tests.analysis.discovery.planting import clusters


def groups_of(points, flagged):
    return significance.confirmed_regions(
        points, flagged, np.random.default_rng(0).permutation(len(points)), np.zeros(len(points), int)
    )[0]


def test_separate_faults_are_separate_groups_that_share_no_rows():
    points, kinds = clusters(20, 40)
    flagged = np.random.default_rng(1).random(len(kinds)) < np.where(kinds < 3, 0.8, 0.05)
    groups = groups_of(points, flagged)
    assert sorted(np.bincount(kinds[group.rows]).argmax() for group in groups) == [0, 1, 2]
    assert all(np.bincount(kinds[group.rows]).max() >= max(30, 0.7 * len(group.rows)) for group in groups)
    everyone = np.concatenate([group.rows for group in groups])
    assert len(set(everyone)) == len(everyone)
    assert all(set(group.held_out) <= set(group.rows) for group in groups)


def test_random_errors_seldom_give_a_group_though_many_are_proposed(monkeypatch):
    points, kinds = clusters(12, 20)
    monkeypatch.setattr(regions, "COST", 0.5)  # so that it is the test that turns them down, not the search
    runs = [
        significance.confirmed_regions(points, np.random.default_rng(seed).random(240) < 0.15, np.arange(240), kinds)
        for seed in range(30)
    ]
    assert sum(tried for _, tried in runs) > 100
    assert sum(bool(groups) for groups, _ in runs) <= 2


def test_a_small_group_that_no_part_proposes_passes_as_a_neighbourhood(monkeypatch):
    monkeypatch.setattr(significance, "propose", lambda *_: [])
    points, kinds = clusters(40, 10, spread=0.5)
    scattered = np.arange(400) % 7 == 0
    (group,) = groups_of(points, scattered | (kinds == 0))
    assert (kinds[group.rows] == 0).sum() >= 8 and group.p_value <= 0.05
    assert groups_of(points, scattered) == []


def test_the_best_neighbourhoods_p_value_equals_a_plain_count_of_shuffles(monkeypatch):
    monkeypatch.setattr(significance, "SHUFFLES", 19)
    points, _ = clusters(4, 10)
    flagged, nearest = np.arange(40) % 5 == 1, significance._neighbours(points, 18)

    def best(flags):
        return max(regions.likelihood_ratio(flags[own[:n]].sum(), n, 0.2) for own in nearest for n in (8, 12, 18))

    shuffles = np.random.default_rng(0).permuted(np.tile(flagged, (19, 1)), axis=1)
    plain = (1 + sum(best(flags) >= best(flagged) for flags in shuffles)) / 20
    assert significance.crowded(points, flagged, np.arange(40), 1)[0][0][1] == plain > 0.05


def test_gold_labels_that_are_wrong_at_random_make_no_group():
    points, _ = clusters(12, 25)
    flagged = np.random.default_rng(0).random(300) < 0.15  # the model always says 0, so gold 1 is the same as wrong
    assert significance.confirmed_regions(points, flagged, np.arange(300), flagged.astype(int))[0] == []


def test_half_a_table_that_is_worse_than_the_rest_is_a_group():
    points, kinds = clusters(2, 400)
    groups = groups_of(points, np.random.default_rng(0).random(800) < np.where(kinds == 0, 0.3, 0.05))
    assert (kinds[groups[0].rows] == 0).mean() > 0.95 and len(groups[0].rows) > 200


def test_no_row_judges_a_region_that_it_helped_to_find(monkeypatch):
    points, kinds = clusters(6, 30)
    parts, candidates = [], significance._candidates
    monkeypatch.setattr(significance, "_candidates", lambda *given: parts.append(given[3:]) or candidates(*given))
    assert len(groups_of(points, kinds == 0)) == 1
    assert [set(finders) & set(judges) for finders, judges in parts] == [set()] * 3
    assert sorted(np.concatenate([judges for _, judges in parts])) == list(range(180))


def test_the_graded_tail_equals_counting_every_outcome():
    depth, flagged = np.array([0, 0, 1, 3, 3, 8, 8, 5]), np.array([0, 1, 0, 1, 0, 1, 0, 0], bool)
    chance = sum(
        math.prod(3 / 8 if flag else 5 / 8 for flag in flags)
        for flags in itertools.product((0, 1), repeat=8)
        if depth @ flags >= 11
    )
    assert significance._tail(depth, flagged) == pytest.approx(chance)


def test_similarity_to_the_rest_equals_leaving_each_point_out():
    points, _ = clusters(1, 6)
    total = points.sum(axis=0)
    plain = [point @ (total - point) / np.linalg.norm(total - point) for point in points]
    assert similarity_to_rest(points @ total, total @ total) == pytest.approx(plain, abs=1e-5)


def test_a_varied_pick_takes_one_of_each_kind_and_copes_with_equal_points():
    points, kinds = clusters(8, 25, spread=0.3)
    assert sorted(kinds[varied(points, np.arange(200), 8)]) == list(range(8))
    assert len(set(varied(points[[0] * 20], np.arange(20), 5))) == 5


def test_the_map_keeps_kinds_together_also_off_its_sample(monkeypatch):
    monkeypatch.setattr("knn_pipeline.analysis.discovery.space._LANDMARKS", 60)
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
