"""Building, adding to and rebuilding a datastore."""

import json

import datasets
import numpy as np
import pandas
import pytest
import torch

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, TOPICS, assert_close, reviews, scores, texts
from tests.tiny_models import save_tiny, tiny_classifier


@pytest.fixture
def build(bert_folder):
    defaults = FIXED | {"model": bert_folder, "label_columns": "reason"}
    return lambda rows, **options: Datastore.build(rows, **defaults | options)


def explained(store, text, name="reason", **options):
    return knn_pipeline.load(store)(text, **options)["explanations"][name]


@pytest.mark.parametrize("index", ["exact", "graph"])
def test_three_rows_give_three_neighbours_with_a_third_each(build, index):
    rows = [{"text": text, "reason": label} for text, label in zip(texts(3), "abc", strict=True)]
    explanation = explained(build(rows, k=16, temperature=1e9, index=index), "good", max_neighbors=16)
    assert sorted(neighbor["id"] for neighbor in explanation["neighbors"]) == [0, 1, 2]
    assert scores(explanation) == pytest.approx(dict.fromkeys("abc", 1 / 3))
    assert "few_neighbors" in explanation["warnings"]


def test_identical_texts_are_encoded_once_tie_in_row_order_and_report_their_conflict(build, caplog, encoded_texts):
    store = build([{"text": "late parcel", "reason": "odd" if row == 2 else "usual"} for row in range(20)])
    assert encoded_texts == ["late parcel"]
    assert "conflicting labels, such as 'late parcel'" in caplog.text
    assert store.manifest["label_sets"]["reason"]["conflicting_texts"] == 1
    for result in knn_pipeline.load(store)(["late parcel", *texts(5)], max_neighbors=8):
        explanation = result["explanations"]["reason"]
        assert [neighbor["id"] for neighbor in explanation["neighbors"]] == list(range(8))
        assert scores(explanation) == pytest.approx({"usual": 7 / 8, "odd": 1 / 8})


def test_texts_and_labels_stay_as_typed(build, tmp_path):
    words = ["NA", "null", "None", "007", "1.0", 'a stray " mark', "DET,PRON"]
    table = tmp_path / "rows.tsv"
    table.write_text("text\treason\tnote\n" + "".join(f"{word}\t{word}\t{word}\n" for word in words))
    build(table, keep_columns="note", out=tmp_path / "store")
    store = Datastore.from_pretrained(tmp_path / "store")
    assert store.to_dataset().to_dict() == dict.fromkeys(["text", "reason", "note"], words)
    nearest = explained(store, "007")["neighbors"][0]
    assert (nearest["text"], nearest["label"], nearest["fields"]) == ("007", "007", {"note": "007"})
    assert store.manifest["source"] == "rows.tsv"


def test_every_form_of_table_gives_the_same_files(build, tmp_path, override):
    rows = reviews(9)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    forms = [pandas.DataFrame(rows), datasets.Dataset.from_list(rows), tmp_path / "rows.jsonl"]
    expected = build(rows, keep_columns="number").manifest["files"]
    override(read_rows=4)
    assert [build(form, keep_columns="number").manifest["files"] for form in forms] == [expected] * 3


def test_only_kept_columns_are_stored_whatever_their_values(build, tmp_path):
    rows = [row | {"secret": "hidden", "user": "u1", "extra": {}} for row in reviews(4)]
    store = build(rows, keep_columns=["number", "extra"], group_column="user")
    store.add([{"text": "more", "reason": "price", "number": "seven"}])
    store.save_pretrained(tmp_path)
    stored = Datastore.from_pretrained(tmp_path).to_dataset().to_dict()
    assert list(stored) == ["text", "reason", "number", "extra"]
    assert (stored["number"], stored["extra"]) == (["0", "1", "2", "3", "seven"], ["{}"] * 4 + [None])


def test_k_counts_only_the_rows_with_a_label_in_the_set(build, caplog):
    rows = [row | {"mood": row["mood"] if row["number"] % 4 == 0 else ""} for row in reviews(40)]
    rows += [{"text": "unlabelled", "reason": None, "mood": " "}, {"text": " ", "reason": "price"}]
    store = build(rows, label_columns=["reason", "mood"], layer={"reason": 1, "mood": 2})
    neighbors = explained(store, "good", "mood", max_neighbors=99)["neighbors"]
    assert [neighbor["id"] % 4 for neighbor in neighbors] == [0] * 8
    assert (len(store), len(store.manifest["indexes"])) == (40, 2)
    assert "1 row(s) without text" in caplog.text
    assert "no label at all" in caplog.text


@pytest.mark.parametrize(("both", "separator"), [(["a", "b"], None), ("a; b", ";")])
def test_a_row_with_several_labels_splits_its_vote(build, tmp_path, both, separator):
    store = build([{"text": "good", "reason": "a"}, {"text": "bad", "reason": "c"}], label_separator=separator)
    store.add([{"text": "late", "reason": both}])
    store.save_pretrained(tmp_path)
    explanation = explained(tmp_path, "late", temperature=1e9)
    assert scores(explanation) == pytest.approx({"a": 3 / 6, "c": 2 / 6, "b": 1 / 6})
    assert (explanation["neighbors"][0]["label"], explanation["neighbors"][0]["labels"]) == ("a", ["a", "b"])


@pytest.mark.parametrize(("null_label", "name"), [(None, "no reason"), ("fine", "fine")])
def test_background_rows_are_stored_under_the_null_label(build, tmp_path, null_label, name):
    failures = [row for row in reviews(60) if row["reason"] != "nothing"]
    (tmp_path / "ordinary.txt").write_text("\n".join(row["text"] for row in reviews(60)))
    store = build(failures, background=tmp_path / "ordinary.txt", null_label=null_label, keep_columns="number")
    found = store.label_sets["reason"]
    assert (len(store), found["null_label"], found["labels"][name]) == (60, name, 60 - len(failures))
    explanation = explained(store, "dog cat movie film", k=3)
    assert (scores(explanation), explanation["reasons"]) == ({name: 1}, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_columns": ()}, "--label-column"),
        ({"label_columns": "why"}, "'why'.*mood"),
        ({"text_column": "sentence"}, "'sentence'.*mood"),
        ({"keep_columns": "text"}, "Rename that column"),
        ({"k": 0}, r"k= \(--k\) to be a whole number from 1"),
        ({"k": {"mood": 3}}, r"label sets are \['reason'\]"),
        ({"temperature": float("nan")}, "--temperature"),
        ({"layer": 3}, "from 1 to 2"),
        ({"site": "attention"}, "ffn_input"),
        ({"select_by": "f1"}, "brier"),
        ({"null_label": "nothin"}, "'nothing'"),
        ({"prompt": "Say: {text}"}, "is a classifier"),
        ({"seed": -1}, "--seed"),
        ({"out": f"{__file__}/store"}, "not a writable folder"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_encoded(build, encoded_texts, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        build(reviews(12), **options)
    assert encoded_texts == []


def test_adding_encodes_only_the_new_rows(reviews_copy, encoded_texts):
    more = [{"text": f"support helpful answer {number}", "reason": "support"} for number in range(5)]
    with Datastore.edit(reviews_copy) as store:
        store.add(more)
    assert sorted(encoded_texts) == [row["text"] for row in more]
    store = Datastore.from_pretrained(reviews_copy)
    assert [store.label_sets[name]["quality"]["rows"] for name in ("reason", "mood")] == [155, 150]
    assert explained(store, "helpful support answer")["labels"][0]["label"] == "support"
    store.tune()
    quality = store.label_sets["reason"]["quality"]
    assert (quality["stale"], quality["rows"]) == (False, 155)


def test_adding_gives_what_building_at_once_does(build):
    rows = reviews(40)
    grown = build(rows[:25])
    explain = knn_pipeline.load(grown)
    grown.add([row | {"reason": row["reason"].upper()} for row in rows[25:]])
    at_once = knn_pipeline.load(build(rows))
    assert_close(explain(texts(8), evidence="none"), at_once(texts(8), evidence="none"))
    # Passages keep the whitening of the first build, so their votes differ a little.
    firsts = [[r["explanations"]["reason"]["effects"][0]["label"] for r in one(texts(8))] for one in (explain, at_once)]
    assert firsts[0] == firsts[1]


def test_a_failed_edit_changes_nothing(reviews_copy):
    before = (reviews_copy / "manifest.json").read_bytes()
    with pytest.raises(KnnPipelineError, match="has none"), Datastore.edit(reviews_copy) as store:
        store.add([{"text": "good", "reason": "price"}])
        store.add([{"text": "bad", "why": "price"}])
    assert (len(store), (reviews_copy / "manifest.json").read_bytes()) == (151, before)


def test_a_datastore_is_rebuilt_for_a_new_model(reviews_folder, tmp_path):
    retrained = save_tiny(tmp_path / "retrained", seed=1)
    rebuilt, old = Datastore.build(str(reviews_folder), model=retrained), Datastore.from_pretrained(reviews_folder)
    assert rebuilt.to_dataset().to_dict() == old.to_dataset().to_dict()
    assert rebuilt.label_sets["reason"]["settings"] == old.label_sets["reason"]["settings"]
    assert rebuilt.manifest["model"]["id"] == str(retrained)
    explanation = explained(rebuilt, reviews(1)[0]["text"])
    assert explanation["neighbors"][0]["distance"] < 1e-2  # The keys may be from 16-bit products.
    assert "nothing" not in scores(explained(rebuilt, " ".join(TOPICS["nothing"])), "reasons")


def test_a_model_that_was_trained_further_in_place_is_refused(build, tmp_path):
    model, tokenizer = tiny_classifier()
    store = build(reviews(8), model=model, tokenizer=tokenizer, out=tmp_path)
    assert knn_pipeline.load(store, device=-1, token=False).model is model
    with pytest.raises(KnnPipelineError, match="never saved"):
        knn_pipeline.load(tmp_path)
    with torch.no_grad():
        model.bert.encoder.layer[0].attention.self.value.weight.mul_(1.1)
    with pytest.raises(KnnPipelineError, match="weights differ"):
        store.add(reviews(3, seed=2))


def test_an_interrupted_build_resumes(build, override, monkeypatch, tmp_path, encoded_texts, before_encoding):
    override(checkpoint_rows={"cpu": 10})
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path))
    rows, stops = reviews(50), [KeyboardInterrupt]

    def stop_once_at_30(_texts):
        if stops and len(encoded_texts) >= 30:
            raise stops.pop()

    before_encoding(stop_once_at_30)
    with pytest.raises(KeyboardInterrupt):
        build(rows, device="cpu")
    build(rows, device="cpu", max_length=99)  # Another recipe takes nothing from the first.
    whole_rows = {row["text"] for row in rows}
    assert sum(text in whole_rows for text in encoded_texts) == 30 + 50
    resumed = build(rows, device="cpu")
    assert sum(text in whole_rows for text in encoded_texts) == 30 + 50 + 20
    assert list((tmp_path / "unfinished").iterdir()) == []
    assert resumed.manifest == build(rows, device="cpu").manifest


def test_the_stored_keys_are_the_hidden_states(build):
    model, tokenizer = tiny_classifier()
    rows = reviews(9)
    store = build(rows, model=model, tokenizer=tokenizer, site="ffn_output", pooling="first", layer=2)
    with torch.no_grad():
        states = [model(**tokenizer(row["text"], return_tensors="pt"), output_hidden_states=True) for row in rows]
    vectors = np.stack([state.hidden_states[2][0, 0].numpy() for state in states])
    found = {one["id"]: one["distance"] for one in explained(store, rows[0]["text"], k=9, max_neighbors=9)["neighbors"]}
    assert found == pytest.approx(dict(enumerate(np.square(vectors - vectors[0]).sum(axis=1))), abs=1e-3)
