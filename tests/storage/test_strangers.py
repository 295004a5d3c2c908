"""A datastore from someone else is data: a damaged or crafted one is refused, and nothing in it runs."""

import hashlib
import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, reviews
from tests.tiny_models import save_tiny

KINDS = ["data/*.parquet", "keys/*", "index/*.faiss", "index/*.safetensors", "state/rows-*", "state/calibration-*"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def one(folder, pattern):
    return min(folder.glob(pattern))


def rewrite(folder, path=None, value=None):
    """Set a field of the manifest, and make its sizes and hashes fit the files, as their author could."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in manifest["files"]:
        content = (folder / name).read_bytes()
        manifest["files"][name] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    if path:
        *parents, last = [int(part) if part.isdigit() else part for part in path.split(".")]
        record = manifest
        for part in parents:
            record = record[part]
        record[last] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))


def assert_refused(folder, message):
    with pytest.raises(KnnPipelineError, match=message):
        Datastore.from_pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_named(reviews_copy, kind):
    path = one(reviews_copy, kind)
    content = path.read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    for damaged, message in [
        (content[:-1], "bytes"),
        (b"", "0 bytes"),
        (flipped, "SHA-256"),
        (LFS_POINTER, "lfs pull"),
    ]:
        path.write_bytes(damaged)
        assert_refused(reviews_copy, f"{path.name}.*{message}")
    path.unlink()
    assert_refused(reviews_copy, f"missing.*{path.name}")


@pytest.mark.parametrize("kind", KINDS)
def test_nonsense_with_a_fitting_hash_is_refused(reviews_copy, kind):
    path = one(reviews_copy, kind)
    for content in (b"", b"\xff" * 64, path.read_bytes()[:20], (2).to_bytes(8, "little") + b"[]"):
        path.write_bytes(content)
        rewrite(reviews_copy)
        assert_refused(reviews_copy, "damaged")


@pytest.mark.parametrize(("rows", "message"), [(np.arange(149), "row count"), (np.arange(150)[::-1], "order")])
def test_a_table_with_rows_dropped_or_reordered_is_refused(reviews_copy, rows, message):
    path = one(reviews_copy, "data/*")
    pq.write_table(pq.read_table(path).take(rows), path)
    assert_refused(reviews_copy, "damaged")
    rewrite(reviews_copy)
    assert_refused(reviews_copy, message)


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("keys/*", "keys", lambda keys: keys[1:]),
        ("keys/*", "keys", lambda keys: keys[:, 1:].copy()),
        ("keys/*", "keys", lambda keys: keys.astype(np.float64)),
        ("keys/*", "keys", lambda keys: keys.ravel()),
        ("index/*.safetensors", "centre", lambda centre: centre * np.nan),
        ("state/rows-*", "answer", lambda answers: answers + 2),
        ("state/calibration-*", "rows", lambda rows: rows + 150),
        ("state/calibration-*", "rows", lambda rows: rows - 150),
    ],
)
def test_arrays_must_be_what_the_manifest_says(reviews_copy, kind, name, change):
    path = one(reviews_copy, kind)
    arrays = safetensors.numpy.load(path.read_bytes())
    path.write_bytes(safetensors.numpy.save(arrays | {name: change(arrays[name])}))
    rewrite(reviews_copy)
    assert_refused(reviews_copy, "damaged")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", "other", "is not a datastore"),
        ("format_version", 4, "Upgrade knn_pipeline"),
        ("format_version", "1", "format_version"),
        ("rows", 10**12, "row count"),
        ("data.0", "../outside-0123456789abcdef.parquet", "data.0"),
        ("data.0", "data/../../outside-0123456789abcdef.parquet", "data.0"),
        ("row_state", "/state/rows-0123456789abcdef.safetensors", "row_state"),
        ("row_state", "state/unlisted-0123456789abcdef.safetensors", "unlisted"),
        ("indexes.0.dimension", 31, "dimension"),
        ("indexes.0.kind", "graph", "type, dimension and count"),
        ("label_sets.reason.index", 5, "damaged"),
        ("label_sets.reason.labels.price", 1, "label counts"),
        ("label_sets.reason.null_label", "other", "null label"),
        ("label_sets.reason.calibration_rows", 3, "shape"),
        ("label_sets.reason.settings.k", 10**9, "4096"),
        ("label_sets.reason.settings.temperature", 0, "temperature"),
        ("label_sets.reason.settings.layer", 2, "representation"),
        ("label_sets.reason.settings.projection", "lda", "projection"),
        ("label_sets.reason.quality.intervals", {}, "intervals"),
        ("columns.fields", ["absent"], "missing columns"),
    ],
)
def test_a_manifest_that_misleads_is_refused(reviews_copy, path, value, message):
    rewrite(reviews_copy, path, value)
    assert_refused(reviews_copy, message)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe{", b"[" * 100_000])
def test_a_manifest_that_is_no_json_object_is_refused(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    assert_refused(tmp_path, "manifest.json")


def test_limits_on_sizes_hold(reviews_folder, override):
    override(most_unpacked_bytes=100)
    assert_refused(reviews_folder, "unpacks to")
    override(most_manifest_bytes=100)
    assert_refused(reviews_folder, "larger than the limit")


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_links_and_pipes_do_not_lead_out_of_the_folder(reviews_copy, tmp_path):
    path, store = one(reviews_copy, "keys/*"), Datastore.from_pretrained(reviews_copy)
    outside = shutil.move(path, tmp_path / "outside")
    for make in (lambda: path.symlink_to(outside), lambda: path.symlink_to(path), lambda: os.mkfifo(path)):
        make()
        assert_refused(reviews_copy, "damaged")
        path.unlink()
    shutil.move(outside, path)
    (reviews_copy / "keys").rename(tmp_path / "keys")
    (reviews_copy / "keys").symlink_to(tmp_path / "keys")
    assert_refused(reviews_copy, "inside the datastore's folder")
    with pytest.raises(KnnPipelineError, match="is a link"):
        store.save_pretrained(reviews_copy, overwrite=True)
    (reviews_copy / "manifest.json").unlink()
    os.mkfifo(reviews_copy / "manifest.json")
    assert_refused(reviews_copy, "found no manifest.json")


def test_a_file_that_passed_once_is_hashed_again_after_it_changes(reviews_copy, tmp_path, monkeypatch, override):
    override(remember_hashes_from_bytes=0)
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path / "cache"))
    files = Datastore.from_pretrained(reviews_copy).manifest["files"]
    assert len(list((tmp_path / "cache" / "verified").iterdir())) == len(files)
    path = one(reviews_copy, "keys/*")
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    assert_refused(reviews_copy, "SHA-256")


@pytest.fixture(scope="module")
def graph_folder(bert_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    Datastore.build(reviews(150), model=bert_folder, label_columns="reason", index="graph", out=folder, **FIXED)
    return folder


def graph_parts(content):
    """Writable views of the arrays in an HNSW file, by the names that FAISS gives them."""
    parts, offset = {}, 37
    for name, dtype in {"probas": "f8", "slots": "i4", "levels": "i4", "offsets": "i8", "neighbors": "i4"}.items():
        parts[name] = np.frombuffer(content, dtype, int.from_bytes(content[offset : offset + 8], "little"), offset + 8)
        offset += 8 + parts[name].nbytes
    return parts | {"entry": np.frombuffer(content, "i4", 2, offset)}


@pytest.mark.parametrize(
    ("part", "place", "value", "message"),
    [
        ("neighbors", 0, 150, "not among its 150"),
        ("neighbors", -1, -2, "not among its 150"),
        ("offsets", 1, 10**9, "do not fit its rows"),
        ("levels", 0, 99, "each row a level"),
        ("slots", 1, -64, "no room for links"),
        ("entry", 0, 150, "entry point"),
        ("entry", 1, 5, "entry point"),
    ],
)
def test_a_graph_that_leads_out_of_itself_is_refused(graph_folder, tmp_path, part, place, value, message):
    path = one(shutil.copytree(graph_folder, tmp_path / "store"), "index/*.faiss")
    content = bytearray(path.read_bytes())
    graph_parts(content)[part][place] = value
    path.write_bytes(content)
    rewrite(tmp_path / "store")
    assert_refused(tmp_path / "store", f"damaged.*{message}")


def test_a_graph_must_link_rows_of_one_level_and_hold_its_own_points(graph_folder, tmp_path):
    path = one(shutil.copytree(graph_folder, tmp_path / "store"), "index/*.faiss")
    content, downwards = path.read_bytes(), bytearray(path.read_bytes())
    parts = graph_parts(downwards)
    parts["neighbors"][parts["offsets"][parts["levels"].argmax()] + parts["slots"][1]] = parts["levels"].argmin()
    for damaged, message in [
        (downwards, "not on that level"),
        (content.replace(b"IxSQ", b"IwFl"), "one 16-bit point"),
        (content[:-40], "one 16-bit point"),
    ]:
        path.write_bytes(damaged)
        rewrite(tmp_path / "store")
        assert_refused(tmp_path / "store", message)


def test_a_manifest_cannot_turn_on_remote_code(reviews_copy, bert_folder, tmp_path):
    model, trace = shutil.copytree(bert_folder, tmp_path / "model"), tmp_path / "ran"
    (model / "custom.py").write_text(f"open({str(trace)!r}, 'w').close()\n")
    classes = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Model"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "custom", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    for path, value in [("model.id", str(model)), ("model.trust_remote_code", True), ("trust_remote_code", True)]:
        rewrite(reviews_copy, path, value)
    with pytest.raises(KnnPipelineError, match="Cannot load the model"):
        knn_pipeline.load(reviews_copy)
    assert not trace.exists()


def test_a_stored_prompt_is_text_and_not_a_format_string(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", lm=True)
    asking = {"prompt": "{text}", "chat": True, "candidate_labels": ["yes", "no"]}
    Datastore.build(reviews(4), model=model, label_columns="reason", out=tmp_path / "store", **FIXED | asking)
    plain = knn_pipeline.load(tmp_path / "store")
    tricks = " {text.__class__} {0} {text!r:>999999999} {{ 7 * 7 }} {% raw %} %s {"
    rewrite(tmp_path / "store", "prompt.template", "{text}" + tricks)
    tricked = knn_pipeline.load(tmp_path / "store")
    assert tricked("good", evidence="none") == plain("good" + tricks, evidence="none")
    rewrite(tmp_path / "store", "prompt.max_new_tokens", 10**9)
    assert_refused(tmp_path / "store", "max_new_tokens")
