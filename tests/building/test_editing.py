"""Removing rows, relabelling them and renaming labels, in Python and through the verb."""

import json
import os
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from transformers import PreTrainedModel

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from knn_pipeline.datastore.building.editing import Edits
from knn_pipeline.datastore.store import apply_edits
from tests.helpers import command, indexed_points, refusal, save_rows, stored_tensors
from tests.reviews import FIXED, assert_close, reviews, texts

ROWS = reviews(150)


@pytest.fixture
def store(reviews_folder):
    return Datastore.from_pretrained(reviews_folder)


def run(*arguments):
    return command("edit", *arguments).out


def write_sheet(path, store, lines):
    stored = store.to_dataset()
    blank = {"label_set": "reason", "new_label": None, "remove": None}
    rows = [{"id": i, "text": stored[i]["text"], "label": stored[i]["reason"]} | blank | cells for i, cells in lines]
    return save_rows(rows, path)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".knn-lock"}


def test_editing_gives_what_building_from_the_corrected_table_does(store, bert_folder):
    store.relabel({3: "Price", 4: ["odd", "quality"]}, label_set="reason")
    store.rename_labels({"delivery": "quality", "nothing": "fine"})
    store.remove(np.arange(140, 150))
    rows = [row | {"reason": {3: "price", 4: ["odd", "quality"]}.get(i, row["reason"])} for i, row in enumerate(ROWS)]
    rows = [
        row | {"reason": {"delivery": "quality", "nothing": "fine"}.get(str(row["reason"]), row["reason"])}
        for row in rows
    ]
    options = {"label_columns": ["reason", "mood"], "keep_columns": "number", "null_label": {"reason": "fine"}}
    fresh = Datastore.build(rows[:140], model=bert_folder, **options, **FIXED)
    assert_close(store.label_sets, fresh.label_sets)
    assert_close(*(knn_pipeline.load(one)(texts(5), evidence="none") for one in (store, fresh)))


def test_ids_stay_and_are_never_given_again(reviews_copy):
    with Datastore.edit(reviews_copy) as store:
        store.remove([0, 149])
    with Datastore.edit(reviews_copy) as store:
        store.add([{"text": "helpful support", "reason": "support"}])
        store.relabel({7: "odd"}, label_set="reason")
    rows = Datastore.from_pretrained(reviews_copy).to_dataset()
    assert rows["row_id"][:] == [*range(1, 149), 150]
    assert (rows[6]["number"], rows[6]["reason"]) == (7, "odd")
    with pytest.raises(KnnPipelineError, match="id 149, which was removed"):
        store.remove(149)


@pytest.mark.parametrize(("projection", "index"), [("none", "graph"), ("whiten", "exact"), ("lda", "exact")])
def test_a_removed_row_is_gone_from_every_file(bert_folder, tmp_path, projection, index):
    secret = {"text": "my password is hunter2", "reason": "leak"}
    options = FIXED | {"model": bert_folder, "label_columns": "reason", "projection": projection, "index": index}
    folder, never = tmp_path / "store", tmp_path / "never"
    (stored,) = Datastore.build([secret, *reviews(40)], out=folder, **options).manifest["indexes"]
    Datastore.build(reviews(40), out=never, **options)
    traces = [b"hunter2", b"leak", stored_tensors(folder, "state/rows-*")["text_hash"][0].tobytes()]
    traces += [stored_tensors(folder, f"keys/{path.name}")["keys"][0].tobytes() for path in folder.glob("keys/layer*")]
    assert len(traces) == 4 + bool(stored["projected_keys"])
    assert all(any(trace in data for data in files(folder).values()) for trace in traces)

    run("--datastore", folder, "--remove", 0)
    assert not any(trace in data for trace in traces for data in files(folder).values())
    assert "hunter2" not in str(pq.read_table(folder / "data").to_pylist())
    # Nor does the projection remember it.
    np.testing.assert_allclose(*(np.abs(indexed_points(one)) for one in (folder, never)), atol=1e-2)


def sentences(count):
    return [row | {"text": f"{row['text']}. The {row['reason']} was good."} for row in reviews(count)]


def passage_tensors(folder):
    return stored_tensors(folder, "keys/passages-*")


@pytest.mark.parametrize("quick", [False, True])
def test_the_passages_keep_no_trace_of_a_removed_row(bert_folder, tmp_path, quick):
    rows, options = sentences(40), FIXED | {"model": bert_folder, "label_columns": "reason"}
    Datastore.build([*rows, {"text": "my password. It is hunter2", "reason": "price"}], out=tmp_path / "a", **options)
    Datastore.build(rows, out=tmp_path / "never", **options)
    never = passage_tensors(tmp_path / "never")
    centre = next(name for name in never if name.endswith(".centre"))
    assert np.abs(passage_tensors(tmp_path / "a")[centre] - never[centre]).max() > 1e-3
    with Datastore.edit(tmp_path / "a") as store:
        if quick:  # as the web app does it
            apply_edits(store, Edits(remove=[40]), measure=False)
            apply_edits(store, Edits())
        else:
            store.remove(40)
    left = passage_tensors(tmp_path / "a")
    np.testing.assert_array_equal(left["id"], never["id"])
    np.testing.assert_allclose(left[centre], never[centre], atol=1e-5)
    np.testing.assert_allclose(*(one["keys"] @ one["keys"].T for one in (left, never)), atol=1e-2)


def test_a_row_can_be_removed_when_the_model_is_gone(bert_folder, tmp_path):
    model = shutil.copytree(bert_folder, tmp_path / "model")
    Datastore.build(sentences(40), model=model, label_columns="reason", out=tmp_path / "store", **FIXED)
    shutil.rmtree(model)
    assert "until you run `knn-explain tune`" in command("edit", "--datastore", tmp_path / "store", "--remove", 5).err
    assert list(tmp_path.glob("store/keys/passages-*")) == []
    assert len(Datastore.from_pretrained(tmp_path / "store")) == 39


def test_figures_after_a_change_are_of_the_present_rows_and_of_none_that_chose_the_settings(bert_folder):
    rows = reviews(300)
    store = Datastore.build(rows[:150], model=bert_folder, label_columns="reason", site="ffn_input", pooling="mean")
    assert store.label_sets["reason"]["quality"]["accuracy"] > 0.9
    random_labels = [row | {"reason": ROWS[i - 1]["reason"]} for i, row in enumerate(rows[150:])]
    for change, most in [
        (lambda: store.add(random_labels), 0.8),
        (lambda: store.relabel({i: ROWS[i - 1]["reason"] for i in range(150)}), 0.45),
    ]:
        change()
        record = store.manifest["label_sets"]["reason"]
        quality = record["quality"]
        assert (quality["stale"], quality["method"], quality["rows"]) == (False, "held-out", record["calibration_rows"])
        assert quality["accuracy"] < most


def test_a_plain_rename_keeps_the_figures_and_can_swap_names(store, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    before = store.label_sets
    store.rename_labels({"PRICE": "delivery", "delivery": "Price"}, label_set="reason")
    after, counts = store.label_sets, before["reason"]["labels"]
    assert (after["reason"]["labels"]["Price"], after["reason"]["labels"]["delivery"]) == (
        counts["delivery"],
        counts["price"],
    )
    assert (after["reason"]["quality"], after["mood"]) == (before["reason"]["quality"], before["mood"])


def test_a_quick_edit_renews_the_figures_and_leaves_the_old_contents(store):
    old = store.contents
    apply_edits(store, Edits(labels={"mood": {1: None}}, remove=[0]), measure=False)
    assert [one["quality"]["rows"] for one in store.label_sets.values()] == [149, 148]
    assert (len(old.rows), len(old.label_sets["mood"].labels.labelled)) == (150, 150)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda store: store.remove([1, 150]), "id 150, which is not from 0 to 149"),
        (lambda store: store.remove(-1), "id -1"),
        (lambda store: store.remove("12"), "whole number"),
        (lambda store: store.remove(range(150)), "every row"),
        (lambda store: store.remove(range(149)), "fewer than two"),
        (lambda store: store.relabel({1: "price"}), "--label-set"),
        (lambda store: store.relabel({1: "price"}, label_set="why"), "one of 'reason', 'mood', and got 'why'"),
        (lambda store: store.relabel([1]), "label_set|a dict"),
        (lambda store: store.rename_labels({"prize": "cost"}, label_set="reason"), "nearest are 'price'"),
        (lambda store: store.rename_labels({"prize": "cost"}), "no label 'prize'"),
        (lambda store: store.rename_labels({"price": " "}), "a new name"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(store, change, message):
    before = store.manifest
    with pytest.raises(KnnPipelineError, match=message):
        change(store)
    assert store.manifest == before


def test_a_row_cannot_lose_its_last_label(store):
    store.relabel({1: None}, label_set="reason")
    before = store.manifest
    with pytest.raises(KnnPipelineError, match="row 1 with no label"):
        store.relabel({1: " "}, label_set="mood")
    assert store.manifest == before


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_the_verb_applies_a_sheet_with_its_flags(store, reviews_copy, tmp_path, suffix):
    lines = [(5, {"new_label": "007"}), (6, {"remove": "X"}), (7, {})]
    sheet = write_sheet(tmp_path / f"sheet.{suffix}", store, lines)
    printed = run("--datastore", reviews_copy, "--from", sheet, "--remove", 9, "--rename", "calm=a=b")
    assert "Removed 2 rows, relabelled 1 row, renamed 1 label." in printed
    assert "knn-explain check" in printed.splitlines()[-1]
    rows = {row["row_id"]: row for row in Datastore.from_pretrained(reviews_copy).to_dataset()}
    assert (rows[5]["reason"], rows[7]["reason"], {6, 9} & set(rows)) == ("007", ROWS[7]["reason"], set())
    again = json.loads(run("--datastore", reviews_copy, "--from", sheet, "--rename", "a=b=calm", "--json"))
    assert (again["removed"], again["rows"], set(again["label_sets"]["mood"]["labels"])) == (0, 148, {"calm", "cross"})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([(5, {"remove": "x"}), (6, {"id": 7})], "row 3 is not about .* another datastore"),
        ([(6, {"row_key": "k0123456789", "remove": "x"})], "another datastore"),
        ([(6, {"id": 700, "remove": "x"})], "another datastore"),
        ([(5, {"new_label": "a"}), (5, {"new_label": "b"})], "another new label"),
        ([(5, {"remove": "maybe"})], "'x' or a blank"),
        ([(5, {"id": None, "new_label": "a"})], "whole number"),
        ([(5, {"label": "typed over"})], "asks for no change"),
    ],
)
def test_a_bad_sheet_is_refused_and_changes_nothing(store, reviews_copy, tmp_path, lines, message):
    before, sheet = files(reviews_copy), write_sheet(tmp_path / "sheet.csv", store, lines)
    assert re.search(message, refusal("edit", "--datastore", reviews_copy, "--from", sheet))
    assert files(reviews_copy) == before


def test_an_edit_that_is_stopped_at_the_manifest_loses_nothing(reviews_copy, monkeypatch):
    before, rename = files(reviews_copy), os.replace

    def stop(source, target):
        if str(target).endswith("manifest.json"):
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "replace", stop)
    with pytest.raises(KeyboardInterrupt), Datastore.edit(reviews_copy) as store:
        store.remove(3)
    assert files(reviews_copy) == before


def test_running_an_edit_again_deletes_what_a_stop_after_the_manifest_left(reviews_copy):
    (old_table,) = (reviews_copy / "data").iterdir()
    words, content = ["--datastore", reviews_copy, "--remove", 3, "--rename", "price=cost"], old_table.read_bytes()
    run(*words)
    old_table.write_bytes(content)
    assert "This edit was made earlier" in run(*words)
    assert not old_table.exists()


def test_a_sheet_is_read_with_its_headings_typed_as_words(reviews_copy, tmp_path):
    (tmp_path / "sheet.csv").write_text("ID,Label set,New label,Remove\n5,reason,odd,\n6,,,keep\n")
    run("--datastore", reviews_copy, "--from", tmp_path / "sheet.csv")
    assert Datastore.from_pretrained(reviews_copy).to_dataset()["reason"][5:7] == ["odd", ROWS[6]["reason"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,reason\nlate,price\n", r"columns 'id' and .*check --sheet"),
        ("id,new_label,delete\n0,price,\n1,,x\n", r"no column 'remove', and has \['delete'\]"),
    ],
)
def test_a_sheet_without_the_right_columns_is_refused(reviews_copy, tmp_path, content, message):
    (tmp_path / "sheet.csv").write_text(content)
    assert re.search(message, refusal("edit", "--datastore", reviews_copy, "--from", tmp_path / "sheet.csv"))


def test_suggestions_are_marked_until_someone_confirms_them(bert_folder, tmp_path):
    sheet = [
        {
            "text": row["text"],
            "reason": "typed" if i < 3 else None,
            "suggested_reason": None if i == 3 else row["reason"].replace("nothing", "no reason"),
        }
        for i, row in enumerate(reviews(20))
    ]
    store = Datastore.build(sheet, model=bert_folder, **FIXED)
    assert (len(store), store.label_sets["reason"]["null_label"]) == (19, "no reason")
    store.add([{"text": "good", "reason": "typed"}])
    store.relabel({3: store.to_dataset()[3]["reason"], 4: "typed"})
    store.rename_labels({"price": "cost"})
    store = Datastore.build(store, model=bert_folder, out=tmp_path)
    assert store.to_dataset()["reason_model_labelled"][:] == [False] * 5 + [True] * 14 + [False]
    assert Datastore.from_pretrained(tmp_path).manifest["label_sets"]["reason"]["model_labelled_rows"] == 14


def suggestions(count, confirmed=0, **options):
    """A sheet in which a person has filled in the first rows."""
    return [
        {"text": row["text"], "reason": row["reason"] if i < confirmed else None, "suggested_reason": row["reason"]}
        for i, row in enumerate(reviews(count, **options))
    ]


@pytest.mark.parametrize("settings", [FIXED, FIXED | {"k": None, "temperature": None}], ids=["given", "tuned"])
def test_suggestions_measure_nothing(bert_folder, tmp_path, settings):
    sheet = suggestions(160)
    sheet[7]["suggested_reason"] = "price" if sheet[7]["suggested_reason"] != "price" else "quality"
    store = Datastore.build(sheet, model=bert_folder, out=tmp_path, **settings)
    found = store.label_sets["reason"]
    assert (found["model_labelled"], found["quality"], found["statements"]) == (160, None, None)
    assert found["settings"]["power"] == 1
    assert "too few confirmed rows" in (tmp_path / "README.md").read_text(encoding="utf-8")
    whys = [result["explanations"]["reason"] for result in knn_pipeline.load(store)(texts(30))]
    assert {(why["prediction_set"], why["support"], why["beats_chance"]) for why in whys} == {(None, None, None)}
    assert store.manifest["label_sets"]["reason"]["passages"]["presence"]["threshold"] == 0.8
    assert 7 in [row["id"] for row in store.to_confirm(5)]

    store.relabel({i: row["reason"] for i, row in enumerate(reviews(30))})
    store.tune()
    found = store.label_sets["reason"]
    assert (found["model_labelled"], found["quality"]["rows"], found["statements"]["rows"]) == (130, 30, 30)


@pytest.mark.parametrize("confirmed", [0, 20])
def test_random_suggestions_state_no_reason(bert_folder, confirmed):
    store = Datastore.build(suggestions(160, confirmed, noise=1), model=bert_folder, **FIXED)
    assert not any(result["explanations"]["reason"]["because"] for result in knn_pipeline.load(store)(texts(30)))
    assert store.manifest["label_sets"]["reason"]["passages"]["presence"]["threshold"] is None
