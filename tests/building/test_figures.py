"""A datastore's figures say no more than its rows know."""

import json
import random

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore, evaluate
from tests.helpers import calibration_rows
from tests.reviews import FIXED, assert_close, reviews, texts
from tests.tiny_models import tiny_classifier

ONE_PLACE = {"layer": 1, "site": "ffn_input", "pooling": "mean"}
NEAR_COPIES = [lambda text: text + " ", str.capitalize, lambda text: text + "!", lambda text: text.replace(" ", "  ")]
pytestmark = pytest.mark.usefixtures("without_passages")


@pytest.fixture(scope="module")
def build():
    model, tokenizer = tiny_classifier()
    return lambda rows, **options: Datastore.build(
        rows, model=model, tokenizer=tokenizer, label_columns="reason", **options
    )


def at_random(count, seed, labels="abcd"):
    draw = random.Random(seed)
    return [{"text": text, "reason": draw.choice(labels)} for text in texts(count, seed=seed)]


def near_copies(rows):
    return [row | {"text": NEAR_COPIES[i % len(NEAR_COPIES)](row["text"])} for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("method", "options"), [("cross-validation", ONE_PLACE), ("held-out", ONE_PLACE), ("leave-one-out", FIXED)]
)
def test_near_copies_do_not_make_random_labels_look_right(build, override, method, options):
    override(cross_validate_up_to_rows=299 if method == "held-out" else 2_000)
    rows, fresh = at_random(150, 0), at_random(400, 1)
    store = build(rows + near_copies(rows), **options)
    quality = store.label_sets["reason"]["quality"]
    low, high = quality["intervals"]["accuracy"]
    assert (quality["method"], low < 0.25 < high < 0.6) == (method, True)
    assert set(np.bincount(calibration_rows(store) % 150)) - {0} == {2}

    results = knn_pipeline.load(store)([row["text"] for row in fresh], evidence="none", max_neighbors=0)
    sets = [result["explanations"]["reason"]["prediction_set"] for result in results]
    assert np.mean([row["reason"] in labels for row, labels in zip(fresh, sets, strict=True)]) > 0.82
    assert evaluate(near_copies(rows), datastore=store)["reason"]["accuracy"] < 0.4


def test_figures_on_random_labels_stay_at_chance(build, override):
    """Tuning picks the luckiest of hundreds of settings, and none of that luck may reach the figures."""
    override(cross_validate_up_to_rows=100)
    choices = [{}, {"projection": "lda"}, {"projection": "whiten", "select_by": "accuracy"}]
    cases = [(60, ONE_PLACE | options) for options in choices] + [(300, options) for options in choices * 2]
    found = [
        build(at_random(count, seed, "ab"), seed=seed, **options).label_sets["reason"]["quality"]
        for seed, (count, options) in enumerate(cases)
    ]
    rows = [quality["rows"] for quality in found]
    accuracy = np.average([quality["accuracy"] for quality in found], weights=rows)
    assert accuracy == pytest.approx(0.5, abs=2.5 * 0.5 / np.sqrt(sum(rows)))
    assert sum(quality["intervals"]["accuracy"][0] > 0.5 for quality in found) <= 1


def test_twelve_rows_that_are_all_right_leave_room_for_doubt(build):
    rows = [
        {"text": f"{words} {words} {filler}", "reason": words}
        for words in ("late parcel", "cheap price")
        for filler in ("the", "and", "that", "have", "for", "not")
    ]
    store = build(rows, **FIXED | {"k": 3})
    for figures in (store.label_sets["reason"]["quality"], evaluate(rows, datastore=store)["reason"]):
        # Clopper and Pearson's bound for 12 of 12.
        assert (figures["accuracy"], *figures["intervals"]["accuracy"]) == pytest.approx((1, 0.735, 1), abs=0.03)


def test_rows_of_one_group_count_as_one(build):
    store = build([row | {"user": row["number"]} for row in reviews(60)], group_column="user", **FIXED)
    figures = evaluate([row | {"user": "ann"} for row in reviews(40, seed=1)], datastore=store)["reason"]
    assert np.ptp(figures["intervals"]["accuracy"]) > 0.8


@pytest.mark.parametrize("knows_classes", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize("names", [("negative", "positive"), ("LABEL_1", "LABEL_0")], ids=["renamed", "swapped"])
def test_renaming_the_models_classes_changes_no_figure(tmp_path, names, knows_classes):
    model, tokenizer = tiny_classifier()
    model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    own, held_out = {"model": model, "tokenizer": tokenizer}, reviews(60, seed=1)
    Datastore.build(reviews(60), label_columns="reason", out=tmp_path, **own | FIXED)
    before = evaluate(held_out, datastore=tmp_path, **own)["reason"]
    assert before["agreement"] >= 0.5
    if not knows_classes:
        manifest = json.loads((tmp_path / "manifest.json").read_text(encoding="utf-8"))
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"classes": None}), encoding="utf-8")

    model.config.id2label = dict(enumerate(names))
    assert_close(evaluate(held_out, datastore=tmp_path, **own)["reason"], before)
