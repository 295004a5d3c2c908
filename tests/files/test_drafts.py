import errno
import os
import subprocess
import sys

import pytest

from knn_pipeline import KnnPipelineError
from knn_pipeline.files.drafts import check_writable, replacing, write_text

KILLED = """
import os, sys, pathlib
from knn_pipeline.files.drafts import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.mkdir()
    (draft / "half").write_text("written")
    os._exit(9)
"""


def test_the_next_writer_clears_what_a_killed_one_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "model"]).returncode == 9
    assert list(tmp_path.rglob("half"))
    write_text(tmp_path / "a.txt", "whole")
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_running_writer_keeps_its_draft(tmp_path):
    with replacing(tmp_path / "a.txt") as draft:
        draft.write_text("first")
        write_text(tmp_path / "b.txt", "second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "first", "b.txt": "second"}


def test_a_folder_is_replaced_whole_or_stays(tmp_path):
    def save(name, stop=False):
        with replacing(tmp_path / "model") as draft:
            draft.mkdir()
            (draft / name).touch()
            if stop:
                raise KeyboardInterrupt

    save("old")
    save("new")
    with pytest.raises(KeyboardInterrupt):
        save("stopped", stop=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "new"]


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    check_writable(tmp_path / "not" / "yet")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(KnnPipelineError, match="a file has the name of a folder"):
        check_writable(tmp_path / "file" / "below")

    def refuse(*_, **__):  # Permission bits do not stop the superuser.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(KnnPipelineError, match=r"read-only.*\(--out\)"):
        check_writable(tmp_path, "--out")
