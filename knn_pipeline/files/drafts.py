"""Writing under a hidden name and then renaming, so that a file or folder appears whole or not at all.

A draft has a lock file beside it. The system frees the lock when its process dies, which is how the next writer
in that folder tells what a killed run left from what a running one is still writing.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from knn_pipeline.errors import KnnPipelineError

TEMPORARY_PREFIX = ".knn-partial-"
_LOCK_SUFFIX = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an unused path with the suffix of `path`. The file or folder made there then takes the place of `path`.

    Missing parent folders are made. If the block fails, `path` stays as it was. A link at `path` is replaced, not
    followed. Failures are `OSError`s, which `write_errors` turns into messages.
    """
    with draft_in(path.parent, path.suffix) as draft:
        yield draft
        if draft.is_dir() and path.is_dir():
            _swap_folders(draft, path)
            return
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def draft_in(folder: Path, suffix: str = "") -> Iterator[Path]:
    """Yield an unused hidden path in `folder`. What is there goes when the block ends or, after a kill, next time."""
    folder.mkdir(parents=True, exist_ok=True)
    for lock in folder.glob(f"{TEMPORARY_PREFIX}*{_LOCK_SUFFIX}"):  # Delete the drafts whose writers are dead.
        with suppress(OSError), _holding(lock.with_suffix(""), timeout=0):  # A timeout is an OSError too.
            pass
    draft = folder / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}{suffix}"
    with _holding(draft, timeout=-1):
        yield draft


@contextmanager
def write_errors(
    path: Path, option: str | None = None, *, error: type[KnnPipelineError] = KnnPipelineError
) -> Iterator[None]:
    """Turn an `OSError` into an `error` that says why `path` cannot be written. `option` is the flag that chose it."""
    try:
        yield
    except OSError as failure:
        other = f"choose another path{f' ({option})' if option else ''}."
        if failure.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            why = f"it or its folder is read-only, or another program holds it ({failure.strerror}). Change that, or"
        elif failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            why = f"{failure.strerror}. Free some space, or"
        elif failure.errno in (errno.EEXIST, errno.ENOTDIR):
            why = "a file has the name of a folder on that path. Rename it, or"
        else:
            why = f"{failure.strerror or failure}. Mend that, or"
        raise error(f"Cannot write {path}: {why} {other}") from failure


def write_text(path: Path, text: str, option: str | None = None) -> None:
    """Write UTF-8 whole or not at all, with the messages of `write_errors`."""
    with write_errors(path, option), replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def check_writable(
    folder: Path, option: str | None = None, *, error: type[KnnPipelineError] = KnnPipelineError
) -> None:
    """Refuse a folder that cannot be written in, or made, before any work is done for it. Nothing is left behind."""
    with write_errors(folder, option, error=error):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with draft_in(nearest):
            pass


@contextmanager
def _holding(draft: Path, timeout: float) -> Iterator[None]:
    """Hold a draft's lock, and delete both afterwards."""
    path = draft.with_name(draft.name + _LOCK_SUFFIX)
    lock = FileLock(path, thread_local=False)
    lock.acquire(timeout=timeout)
    try:
        yield
    finally:
        with suppress(OSError):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            if not draft.exists():  # Windows keeps a file that is open. The lock file marks it for the next writer.
                path.unlink()


def _swap_folders(draft: Path, path: Path) -> None:
    """A rename cannot replace a folder that holds files, so the old one steps aside first."""
    with draft_in(path.parent) as old:
        try:
            path.rename(old)
            draft.rename(path)
        finally:
            if not path.exists():
                old.rename(path)
