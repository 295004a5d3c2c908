"""Every datastore that a release wrote still opens, whole, and explains as it did."""

import json

import pytest

from knn_pipeline import Datastore, load
from tests.reviews import assert_close
from tests.storage.released import FIXTURES, INPUTS, formula_model

FORMAT_VERSION = len(list(FIXTURES.glob("format-*")))
VERSIONS = range(1, FORMAT_VERSION + 1)
WITH_PAIRS = [FIXTURES / f"format-{version}" / kind for version in VERSIONS for kind in ("exact", "graph")]
# An older datastore gets today's answer. Its vote on the whole text stays as it was.
RECOMPUTED = {"effects", "passages", "beats_chance", "warnings"}


def name(folder):
    return f"{folder.parent.name}/{folder.name}"


def assert_includes(found, expected):
    """A later release may add keys, and change none."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_includes(found[key], value)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_includes(one, other)
    else:
        assert_close(found, expected, 1e-3)


def test_the_format_that_is_written_now_has_its_fixtures(reviews_folder):
    assert Datastore.from_pretrained(reviews_folder).manifest["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize(
    "folder", [*WITH_PAIRS, *(FIXTURES / f"format-{v}" / "joined" for v in VERSIONS[1:])], ids=name
)
def test_it_opens_whole_and_explains_as_it_did(folder, tmp_path):
    expected = json.loads(folder.with_suffix(".json").read_text(encoding="utf-8"))
    changing = {"summary"} | (RECOMPUTED if folder.parent.name != f"format-{FORMAT_VERSION}" else set())
    for explanation in (one for result in expected["results"] for one in result["explanations"].values()):
        for key in explanation.keys() & changing:
            del explanation[key]
    Datastore.from_pretrained(folder).save_pretrained(tmp_path)
    for place in (folder, tmp_path):
        store = Datastore.from_pretrained(place)
        assert store.to_dataset().to_list() == expected["rows"]
        assert_includes(store.label_sets, expected["label_sets"])
        assert_includes(load(store, **formula_model())(INPUTS), expected["results"])
        for result in load(store, **formula_model())(INPUTS):
            assert all(one["because"] is not None and one["summary"] for one in result["explanations"].values())


@pytest.mark.parametrize("folder", WITH_PAIRS, ids=name)
def test_it_takes_new_rows_and_is_tuned_again(folder):
    store = Datastore.from_pretrained(folder)
    store.add([{"text": "nobody can answer", "second": "", "reason": "support"}], **formula_model())
    assert not store.label_sets["reason"]["quality"]["stale"]  # These were saved with stale figures.
    store.tune()
    nearest = load(store)("nobody can answer")["explanations"]["reason"]["neighbors"][0]
    assert (nearest["id"], nearest["label"]) == (64, "support")


def test_rows_of_several_sentences_saved_by_commit_34616fe_give_the_labels_that_they_gave():
    folder = FIXTURES / "format-1" / "sentences"
    expected = json.loads(folder.with_suffix(".json").read_text(encoding="utf-8"))
    store = Datastore.from_pretrained(folder)
    assert store.to_dataset().to_list() == expected["rows"]
    assert_includes(store.label_sets, expected["label_sets"])
    assert_includes(load(store, **formula_model())(expected["inputs"]), expected["results"])
