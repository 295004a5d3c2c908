"""Whatever stops a writer, the folder holds the old datastore or the new one. The writers are forked processes."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import datasets
import pytest
import torch

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, reviews, texts

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
STOPPED, REFUSED = 3, 4


def start(work):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            work()
        except KeyboardInterrupt:
            os._exit(STOPPED)
        except KnnPipelineError as error:
            os._exit(REFUSED if "Free some space" in str(error) else 1)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def finish(process):
    process.join(120)
    process.kill()
    return process.exitcode


def with_fault(work, fault, folder, step):
    """Run `work`, and call `fault` just before its `step`-th change to a file under `folder`."""
    steps = itertools.count()

    def watch(event, arguments):
        changes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_CREAT)
        if changes and str(arguments[0]).startswith(str(folder)) and next(steps) == step:
            fault()

    return finish(start(lambda: (sys.addaudithook(watch), work())))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - {".knn-lock"}


@pytest.fixture(scope="module")
def build(bert_folder):
    options = FIXED | {"model": bert_folder, "label_columns": "reason", "device": "cpu"}
    return lambda rows, **more: Datastore.build(rows, **options | more)


@pytest.fixture(scope="module")
def old(build):
    return build(reviews(6))


@pytest.fixture(scope="module")
def new(build):
    return build(reviews(9))


def add_rows(folder, rows):
    with Datastore.edit(folder) as store:
        store.add(rows, device="cpu")


@pytest.mark.parametrize(
    ("verb", "stride", "fault"),
    [
        ("save", 4, kill),
        ("save", 4, interrupt),
        pytest.param("save", 1, kill, marks=pytest.mark.slow),
        pytest.param("save", 1, interrupt, marks=pytest.mark.slow),
        pytest.param("add", 4, kill, marks=pytest.mark.slow),
        pytest.param("build", 4, interrupt, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_writer_leaves_the_old_datastore_or_the_new(build, old, new, tmp_path, verb, stride, fault):
    folder, seen, status = tmp_path / "store", set(), -signal.SIGKILL if fault is kill else STOPPED
    work = {
        "save": lambda: new.save_pretrained(folder, overwrite=True),
        "add": lambda: add_rows(folder, reviews(9)[6:]),
        "build": lambda: build(reviews(9), out=folder, overwrite=True),
    }[verb]
    whole = {len(store): store.to_dataset().to_dict() for store in (old, new)}
    expected_files = {"README.md", "manifest.json", *old.manifest["files"]}
    for step in itertools.count(0, stride):
        old.save_pretrained(folder, overwrite=True)
        assert files_in(folder) == expected_files  # A save clears away what the stopped one left.
        outcome = with_fault(work, fault, folder, step)
        found = Datastore.from_pretrained(folder)
        assert found.to_dataset().to_dict() == whole[len(found)]
        if outcome == 0:
            break
        assert outcome == status
        seen.add(len(found))
    assert (seen, len(found)) == ({6, 9}, 9)


@pytest.mark.parametrize("step", [2, 9, 17, 20])
def test_a_first_save_that_was_killed_can_be_repeated(new, tmp_path, step):
    assert with_fault(lambda: new.save_pretrained(tmp_path), kill, tmp_path, step) == -signal.SIGKILL
    new.save_pretrained(tmp_path, overwrite=(tmp_path / "manifest.json").exists())
    assert files_in(tmp_path) == {"README.md", "manifest.json", *new.manifest["files"]}


@pytest.mark.parametrize("room", [0, 500, 1200, 4000])
def test_a_full_disk_leaves_the_old_datastore_and_no_litter(old, new, tmp_path, room):
    def save():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # Writes now fail part of the way through a file.
        new.save_pretrained(tmp_path, overwrite=True)

    old.save_pretrained(tmp_path, overwrite=True)
    before = {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)}
    assert finish(start(save)) == REFUSED
    assert {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)} == before


def test_a_save_that_reports_a_full_disk_has_changed_nothing(old, new, tmp_path, monkeypatch):
    old.save_pretrained(tmp_path, overwrite=True)
    sync = os.fsync
    for room in itertools.count():
        files = itertools.count()

        def sync_until_full(descriptor, files=files, room=room):
            if next(files) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", sync_until_full)
        try:
            new.save_pretrained(tmp_path, overwrite=True)
            break
        except KnnPipelineError as error:
            assert "No space left" in str(error)
            assert len(Datastore.from_pretrained(tmp_path)) == 6
    assert (room > 5, len(Datastore.from_pretrained(tmp_path))) == (True, 9)
    assert len(datasets.load_dataset(str(tmp_path), split="train", cache_dir=tmp_path / "cache")) == 9


def test_writers_at_once_lose_no_row(old, tmp_path):
    old.save_pretrained(tmp_path, overwrite=True)
    rows = [{"text": f"writer {number}", "reason": "price"} for number in range(3)]
    writers = [start(lambda row=row: add_rows(tmp_path, [row])) for row in rows]
    while any(writer.is_alive() for writer in writers):
        assert 6 <= len(Datastore.from_pretrained(tmp_path)) <= 9
        writers[-1].join(0.02)
    assert [finish(writer) for writer in writers] == [0, 0, 0]
    assert sorted(Datastore.from_pretrained(tmp_path).to_dataset()["text"][6:]) == [row["text"] for row in rows]


def test_a_save_that_would_undo_another_writer_is_refused(old, tmp_path):
    old.save_pretrained(tmp_path, overwrite=True)
    slower = Datastore.from_pretrained(tmp_path)
    add_rows(tmp_path, reviews(2, seed=3))
    with pytest.raises(KnnPipelineError, match="another writer"):
        slower.save_pretrained(tmp_path)
    assert len(Datastore.from_pretrained(tmp_path)) == 8


@pytest.mark.parametrize("index", ["exact", "graph"])
def test_a_reader_goes_on_after_its_files_are_replaced(build, old, tmp_path, index):
    folder = tmp_path / "store"
    expected = knn_pipeline.load(build(reviews(9), index=index, out=folder))(texts(3))
    reader = knn_pipeline.load(folder, device="cpu")
    assert finish(start(lambda: old.save_pretrained(folder, overwrite=True))) == 0
    assert len(Datastore.from_pretrained(folder)) == 6
    shutil.rmtree(folder)
    assert reader(texts(3)) == expected


def test_a_killed_build_resumes(build, tmp_path, monkeypatch, override, encoded_texts, before_encoding):
    override(checkpoint_rows={"cpu": 3})
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path / "cache"))

    def build_until_killed():
        before_encoding(lambda _texts: len(encoded_texts) >= 6 and kill())
        build(reviews(9), out=tmp_path / "store")

    assert finish(start(build_until_killed)) == -signal.SIGKILL
    assert not (tmp_path / "store").exists()
    resumed = build(reviews(9), out=tmp_path / "store")
    assert len(encoded_texts) == 3
    assert resumed.manifest == build(reviews(9)).manifest
