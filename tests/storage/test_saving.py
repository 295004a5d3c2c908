import json
import subprocess
import sys

import datasets
import faiss
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, assert_close, reviews, texts
from tests.tiny_models import tiny_classifier

WORDS = st.text(min_size=1, max_size=12).filter(str.strip)
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.lists(st.integers(0, 9), max_size=2)
ROWS = st.fixed_dictionaries({"text": WORDS, "reason": WORDS | st.lists(WORDS, min_size=1, max_size=3), "note": VALUES})
UNUSUAL = FIXED | {"layer": 2, "k": 3, "temperature": 0.7, "label_columns": "reason"}


@pytest.fixture(scope="module")
def model():
    return dict(zip(("model", "tokenizer"), tiny_classifier(), strict=True))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(ROWS, min_size=2, max_size=7), index=st.sampled_from(["exact", "graph"]))
def test_any_rows_come_back_from_disk_as_they_went(model, tmp_path_factory, rows, index):
    folder = tmp_path_factory.mktemp("round-trip") / "説明 データ"
    built = Datastore.build(rows, keep_columns="note", index=index, out=folder, **model | UNUSUAL)
    loaded = Datastore.from_pretrained(folder)
    assert loaded.to_dataset().to_dict() == built.to_dataset().to_dict()
    assert loaded.label_sets == built.label_sets
    inputs = [row["text"] for row in rows]
    results = knn_pipeline.load(loaded, **model)(inputs)
    assert json.loads(json.dumps(results, allow_nan=False)) == knn_pipeline.load(built)(inputs)


@pytest.mark.slow
def test_a_new_process_gives_identical_output(bert_folder, tmp_path):
    store = Datastore.build(reviews(40), model=bert_folder, out=tmp_path / "説明 データ", **UNUSUAL)
    script = (
        "import json, sys, knn_pipeline; from transformers import pipeline; "
        "explain = pipeline('knn-explanation', model=sys.argv[1], datastore=sys.argv[2]); "
        "print(json.dumps([explain(sys.argv[3:]), 'faiss' in sys.modules]))"
    )
    command = [sys.executable, "-c", script, bert_folder, tmp_path / "説明 データ", *texts(4)]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == [knn_pipeline.load(store)(texts(4)), False]


def test_other_libraries_read_a_sharded_datastore(model, tmp_path, override):
    override(shard_rows=2, in_memory_up_to_bytes=100)
    rows, folder = reviews(23), tmp_path / "store"
    store = Datastore.build(rows[:20], **model | FIXED, label_columns="reason")
    store.add(rows[20:])
    store.save_pretrained(folder)
    table = datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path / "cache")
    assert table["text"][:] == [row["text"] for row in rows]

    manifest = json.loads((folder / "manifest.json").read_text())
    (shards,), (index,) = manifest["keys"].values(), manifest["indexes"]
    vectors = np.concatenate([safetensors.numpy.load_file(folder / name)["keys"] for name in shards])
    centre = safetensors.numpy.load_file(folder / index["transform"])["centre"]
    found = faiss.read_index(str(folder / index["file"])).search(vectors[21:22] - centre, 5)[1][0]
    explanation = knn_pipeline.load(folder, **model)(rows[21]["text"])["explanations"]["reason"]
    assert (len(shards), found.tolist()) == (12, [neighbor["id"] for neighbor in explanation["neighbors"]])


def test_without_faiss_a_datastore_gives_the_same_explanations(model, tmp_path, monkeypatch):
    Datastore.build(reviews(60), index="graph", out=tmp_path, **model | UNUSUAL)
    expected = knn_pipeline.load(tmp_path, **model)(texts(10))
    monkeypatch.setenv("KNN_PIPELINE_NO_FAISS", "1")
    monkeypatch.setattr(faiss, "read_index", None)
    assert_close(knn_pipeline.load(tmp_path, **model)(texts(10)), expected, 1e-12)


def test_a_build_replaces_a_datastore_only_when_told_and_spares_other_files(model, reviews_copy, encoded_texts):
    others = ["notes.txt", "data/mine.parquet", "data/train-00000-of-00001-2a1df75c6bce91ab.parquet"]
    for name in others:
        (reviews_copy / name).write_text("mine")
    with pytest.raises(KnnPipelineError, match="--overwrite"):
        Datastore.build(reviews(4), out=reviews_copy, **model | UNUSUAL)
    assert encoded_texts == []
    store = Datastore.build(reviews(4), out=reviews_copy, overwrite=True, **model | UNUSUAL)
    present = {path.relative_to(reviews_copy).as_posix() for path in reviews_copy.rglob("[!.]*") if path.is_file()}
    assert present == {*others, *store.manifest["files"], "README.md", "manifest.json"}


@pytest.mark.parametrize("name", ["README.md", "manifest.json"])
def test_not_even_overwrite_replaces_a_file_of_the_user(reviews_folder, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(KnnPipelineError, match="is not a datastore's"):
        Datastore.from_pretrained(reviews_folder).save_pretrained(tmp_path, overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_cache_that_cannot_be_written_is_named(model, tmp_path, monkeypatch, override):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path / "file"))
    override(in_memory_up_to_bytes=100)
    with pytest.raises(KnnPipelineError, match=r"Cannot write .*KNN_PIPELINE_CACHE"):
        Datastore.build(reviews(4), **model | UNUSUAL)
