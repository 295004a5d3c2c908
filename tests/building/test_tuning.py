"""Tuning as `build` and `tune` do it."""

import random

import numpy as np
import pytest
from sklearn.preprocessing import normalize

import knn_pipeline
from knn_pipeline import Datastore
from knn_pipeline.datastore.building import holdout
from knn_pipeline.datastore.building.tuning import HeldOutVote
from tests import internals
from tests.reviews import FIXED, TOPICS, plain_vote, reviews, scores, texts

ONE_PLACE = {"layer": 1, "site": "ffn_input", "pooling": "mean"}
pytestmark = pytest.mark.usefixtures("without_passages")


@pytest.fixture
def build(bert_folder):
    return lambda rows, **options: Datastore.build(rows, model=bert_folder, **{"label_columns": "reason"} | options)


@pytest.fixture
def large_from_200_rows(override):
    override(cross_validate_up_to_rows=200)


def relabelled(rows, positions):
    following = dict(zip(TOPICS, [*TOPICS][1:] + [*TOPICS][:1], strict=True))
    return [row | {"reason": following[row["reason"]]} if i in positions else row for i, row in enumerate(rows)]


@pytest.mark.parametrize(("count", "projection"), [(300, "none"), (300, "lda"), (150, "lda")])
def test_calibration_and_reported_rows_have_no_say_in_the_settings(build, large_from_200_rows, count, projection):
    rows = [row | {"pair": row["number"] // 2} for row in reviews(count, noise=0.2)]
    options = {"group_column": "pair", "projection": projection} | (ONE_PLACE | {"k": 8} if count == 150 else {})
    honest = build(rows, **options)
    label_set = honest.contents.label_sets["reason"]
    split = holdout.split_rows(np.arange(count), label_set.identity.unit_hashes, seed=0, anything_to_fit=True)
    assert label_set.calibration.rows.tolist() == split.calibration.tolist()

    spoilt = build(relabelled(rows, set(range(count)) - set(split.train)), **options)
    assert spoilt.sweep.equals(honest.sweep)
    assert spoilt.label_sets["reason"]["settings"] == honest.label_sets["reason"]["settings"]
    assert spoilt.manifest["indexes"] == honest.manifest["indexes"]  # File names carry the projection's hash.
    accuracy = [store.label_sets["reason"]["quality"]["accuracy"] for store in (honest, spoilt)]
    assert accuracy[1] < accuracy[0] - 0.1


@pytest.mark.parametrize("count", [60, 150], ids=["cross-validation", "held-out"])
def test_labels_that_mean_nothing_measure_as_chance_despite_twins_and_lda(build, large_from_200_rows, count):
    draw = random.Random(0)
    rows = [row | {"reason": draw.choice("abcd"), "pair": row["number"]} for row in reviews(count)]
    twins = [row | ({"text": row["text"] + " the"} if row["number"] % 2 else {"pair": None}) for row in rows]
    store = build(rows + twins, group_column="pair", projection="lda", **ONE_PLACE)
    assert store.label_sets["reason"]["quality"]["accuracy"] < 0.42
    assert store.sweep["accuracy"].max() < 0.5


def test_thirty_rows_are_cross_validated_with_wide_intervals(build):
    store = build(reviews(30, noise=0.2))
    found = store.label_sets["reason"]
    assert (found["quality"]["method"], found["quality"]["rows"]) == ("cross-validation", 30)
    assert np.ptp(found["quality"]["intervals"]["accuracy"]) > 0.2
    assert found["settings"]["power"] == 1
    explanation = knn_pipeline.load(store)("late parcel")["explanations"]["reason"]
    assert set(explanation["prediction_set"]) == set(TOPICS)  # Six calibration rows cannot promise 90%.
    assert "few_neighbors" not in explanation["warnings"]


def test_rare_labels_among_many_skewed_ones_are_kept_and_flagged(build, caplog):
    rows = reviews(400)
    for position, label in enumerate(n for n in range(21) for _ in range(1 + n // 3)):
        rows[position] = {"text": f"{label} {label} {label} {position}", "reason": f"odd {label}"}
    store = build(rows, **ONE_PLACE)
    record = store.manifest["label_sets"]["reason"]
    assert (len(record["labels"]), sum(record["labels"].values())) == (25, 400)
    assert set(record["rare_labels"]) == {f"odd {label}" for label in range(12)}
    assert "12 of 25 labels have fewer than 5 rows" in caplog.text
    assert record["quality"]["accuracy"] > 2 * record["quality"]["baseline"]["accuracy"]
    explanation = knn_pipeline.load(store)(rows[0]["text"], k=1)["explanations"]["reason"]
    assert (explanation["labels"][0]["label"], "rare_label" in explanation["warnings"]) == ("odd 0", True)


@pytest.mark.parametrize("projection", ["none", "lda"])
@pytest.mark.parametrize("rows", [reviews(2, seed=1), [row | {"group": "one"} for row in reviews(40)]], ids=len)
def test_what_cannot_be_estimated_is_none(build, caplog, rows, projection):
    store = build(rows, projection=projection, group_column="group" if "group" in rows[0] else None)
    assert store.label_sets["reason"]["quality"] is None
    assert "too few rows or groups" in caplog.text
    explanation = knn_pipeline.load(store)("late parcel")["explanations"]["reason"]
    assert explanation["support"] is explanation["prediction_set"] is None
    assert sum(entry["score"] for entry in explanation["labels"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("criterion", "column", "sign"),
    [("brier", "brier", 1), ("accuracy", "accuracy", -1), ("log-loss", "log_loss", 1), ("ece", "ece", 1)],
)
def test_the_settings_are_the_best_of_the_sweep(build, large_from_200_rows, criterion, column, sign):
    store = build(reviews(210, noise=0.3), select_by=criterion, **ONE_PLACE)
    settings, last = store.label_sets["reason"]["settings"], store.sweep.query("stage == 'recalibrate'")
    chosen = last.query("k == @settings['k'] and temperature == @settings['temperature']").iloc[0]
    assert (chosen["power"], sign * chosen[column]) == pytest.approx(
        (settings["power"], min(sign * last[column])), abs=1e-6
    )


@pytest.mark.parametrize(("surplus", "weight"), [(1, 1), (2, 0.5), (1 / 2, 2)])
def test_the_null_weight_undoes_a_surplus_of_null_neighbours(build, large_from_200_rows, monkeypatch, surplus, weight):
    def held_out(_found, labels, _rows, null_label):
        draw, count = np.random.default_rng(0), len(labels.names)
        is_null = np.array(labels.names) == null_label
        truth = draw.dirichlet(np.ones(count), 2_000)
        own, voters = (
            (draw.random((2_000, k, 1)) > normalize(odds, "l1").cumsum(axis=1)[:, None]).sum(axis=2, keepdims=True)
            for odds, k in ((truth, 1), (truth * np.where(is_null, surplus, 1), 64))
        )
        return HeldOutVote(np.zeros((2_000, 64)), voters, own[:, 0], np.tile(is_null, (2_000, 1)))

    monkeypatch.setattr(HeldOutVote, "of", held_out)
    store = build(reviews(210), null_label="nothing", k=64, projection="none", **ONE_PLACE)
    assert store.label_sets["reason"]["settings"]["null_weight"] == pytest.approx(weight, rel=0.3)

    explain, (text,) = knn_pipeline.load(store), texts(1)
    found = explain(text, evidence="none", max_neighbors=64)["explanations"]["reason"]
    settings = store.label_sets["reason"]["settings"]
    plain = plain_vote([(one["distance"], one["labels"]) for one in found["neighbors"]], settings["temperature"])
    expected = {
        name: (p * (settings["null_weight"] if name == "nothing" else 1)) ** settings["power"]
        for name, p in plain.items()
    }
    assert scores(found) == pytest.approx({name: p / sum(expected.values()) for name, p in expected.items()}, abs=1e-4)


def test_given_settings_stay_until_they_are_handed_back(build, large_from_200_rows, encoded_texts):
    store = build(reviews(210, noise=0.2), label_columns=["reason", "mood"], **FIXED | {"k": {"reason": 3, "mood": 5}})
    encoded_texts.clear()
    store.tune(k={"mood": "auto"})
    reason, mood = (store.label_sets[name]["settings"] for name in ("reason", "mood"))
    assert (reason["k"], mood["temperature"], mood["power"], mood["k"] in (4, 8, 16, 32, 64)) == (3, 2, 1, True)
    assert len(store.manifest["indexes"]) == len(store.manifest["keys"]) == 1
    assert len(encoded_texts) < 210  # The stored keys serve; only missing predictions are made.


def test_a_large_table_compares_representations_on_a_sample(build, large_from_200_rows, override):
    calls, encode = [], internals.current("encode")

    def spy(self, inputs, representations, **options):
        calls.append((len(inputs), len(representations), options["precision"]))
        return encode(self, inputs, representations, **options | {"precision": "exact"})

    override(tuning_sample_rows=(100, 100), encode=spy)
    # As on a device whose 16-bit products fail only at some representation that loses.
    override(resolve_precision=lambda _, asked, probe, places: "exact" if len(places) > 5 else asked)
    store = build(reviews(500))
    assert calls[0] == (100, 8, "exact")
    assert len(calls) > 1 and all(places <= 5 and precision == "fast" for _, places, precision in calls[1:])
    assert sum(call[0] for call in calls) == 500
    assert store.label_sets["reason"]["settings"]["pooling"] == "mean"


def test_sets_cover_and_support_is_uniform_on_new_rows_before_and_after_adding(build):
    rows = reviews(3000, noise=0.4)
    store = build(rows[:1000], **FIXED)
    explain = knn_pipeline.load(store, coverage=0.9, max_neighbors=0, evidence="none")
    for more in (rows[1000:2000], None):
        explanations = [result["explanations"]["reason"] for result in explain([row["text"] for row in rows[2000:]])]
        covered = [row["reason"] in one["prediction_set"] for row, one in zip(rows[2000:], explanations, strict=True)]
        assert 0.87 < np.mean(covered) < 0.95
        support = [one["support"] for one in explanations]
        assert np.quantile(support, [0.05, 0.25, 0.5, 0.75]) == pytest.approx([0.05, 0.25, 0.5, 0.75], abs=0.05)
        assert all(("low_support" in one["warnings"]) == (one["support"] < 0.05) for one in explanations)
        if more:
            store.add(more)
    assert store.manifest["label_sets"]["reason"]["calibration_rows"] == 2000
    assert explain("zq xj 77 ;;; qq")["explanations"]["reason"]["warnings"] == ["low_support"]
    assert explain(texts(1), k=3)[0]["explanations"]["reason"]["prediction_set"] is None


def test_whitening_and_joined_keys_are_choices_that_a_given_temperature_rules_out(build, large_from_200_rows):
    rows = reviews(210, noise=0.2)
    sweep = build(rows).sweep
    assert set(sweep.query("stage == 'refine'")["projection"]) == {"none", "whiten"}
    assert sweep.query("stage == 'join'")["joined"].notna().any()
    for plain in ({"projection": "none"}, {"temperature": 2.0}):
        sweep = build(rows, k=8, **plain).sweep
        assert (set(sweep["projection"]), sweep["joined"].notna().any()) == ({"none"}, False)
