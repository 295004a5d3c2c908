"""What `add` does to labels, calibration rows and working files."""

import errno
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from knn_pipeline import Datastore
from tests.helpers import calibration_rows, refusal, save_rows
from tests.reviews import FIXED, reviews, texts

MAPS = Path("/proc/self/maps")


@pytest.fixture
def build(bert_folder):
    return lambda rows, **options: Datastore.build(rows, model=bert_folder, label_columns="reason", **FIXED | options)


def test_the_calibration_rows_stay_within_their_cap_and_come_from_old_and_new(build, override):
    override(most_calibration_rows=80)
    rows = reviews(500)
    store = build(rows[:50])
    store.add(rows[50:])
    calibrating = calibration_rows(store)
    assert len(set(calibrating)) == store.manifest["label_sets"]["reason"]["calibration_rows"] == 80
    assert 2 <= (calibrating < 50).sum() <= 16


@pytest.mark.parametrize("stored", [["1", "2"], ["1.0", "2.0"]])
def test_whole_numbers_that_became_floats_join_their_labels(build, tmp_path, stored):
    save_rows([{"text": text, "reason": stored[i % 2]} for i, text in enumerate(texts(6))], tmp_path / "first.csv")
    pq.write_table(pa.table({"text": texts(3, seed=2), "reason": [1.0, 2.0, None]}), tmp_path / "more.parquet")
    store = build(tmp_path / "first.csv")
    store.add(tmp_path / "more.parquet")
    assert store.label_sets["reason"]["labels"] == dict.fromkeys(stored, 4)


@pytest.mark.parametrize("verb", [["add", "more.csv"], ["tune"], ["edit", "--remove", "3"]], ids=lambda verb: verb[0])
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_read_only_folder_is_refused_before_any_work(reviews_copy, monkeypatch, encoded_texts, verb, code):
    monkeypatch.chdir(reviews_copy.parent)
    save_rows(reviews(2, seed=5), "more.csv")
    real = os.open

    def refusing(path, flags, *arguments, **options):  # Permission bits do not stop the superuser.
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).resolve().is_relative_to(reviews_copy):
            raise OSError(code, os.strerror(code), path)
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing)
    assert re.search(r"store.*(read-only|permission)", refusal(*verb, "--datastore", "store"))
    assert encoded_texts == []


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's list of mapped files")
def test_no_working_file_is_mapped_when_it_is_deleted(build, tmp_path, monkeypatch, override):
    """Windows would refuse to delete it."""
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path))
    override(checkpoint_rows={"cpu": 8}, in_memory_up_to_bytes=100, can_delete_mapped_files=False)
    unlink, mapped = Path.unlink, []

    def checked(path, **options):
        if path.exists():
            mapped.append(str(path) in MAPS.read_text())
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", checked)
    rows = reviews(80)
    store = build(rows[:60], temperature=None, device="cpu")
    store.add(rows[60:])
    store.tune(layer=2)
    assert len(mapped) > 10
    assert not any(mapped)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
