"""A datastore in a folder. Whatever stops a save, the folder holds the old datastore or the new one, whole."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import (
    CARD,
    FILE_PATTERN,
    MANIFEST,
    SUBFOLDERS,
    FileRecord,
    check_destination,
    damaged,
    manifest_bytes,
    read_manifest,
)
from knn_pipeline.datastore.storage.packing import card_files, pack, unpack
from knn_pipeline.errors import DatastoreError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import TEMPORARY_PREFIX, write_errors
from knn_pipeline.files.paths import cache_folder

logger = logging.getLogger(__name__)

_LOCK = ".knn-lock"

_LFS_POINTER = b"version https://git-lfs"
# Smaller files hash faster than a receipt can be looked up, and are checked every time.
_RECEIPT_FROM_BYTES = 2**22


def read_folder(
    folder: Path, *, where: str | None = None, links_within: Path | None = None
) -> tuple[DatastoreContents, bytes]:
    """Open a datastore. Returns it with the bytes of its manifest, which identify this version of it.

    Args:
        where: Its name in messages.
        links_within: The folder that symbolic links may not leave, if that is not the datastore's own.
    """
    where = where or str(folder)
    while True:
        manifest, raw = read_manifest(folder, where)
        boundary = (links_within or hub_cache_of(folder) or folder).resolve()
        try:
            files = {name: _open(folder, name, record, boundary, where) for name, record in manifest.files.items()}
        except (OSError, RuntimeError) as error:  # Python before 3.13 reports a loop of links as the second.
            if manifest_bytes(folder) != raw:
                continue  # A save replaced the datastore between the two reads.
            raise damaged(where, f"a file that the manifest lists is missing or unreadable ({error})") from error
        return unpack(manifest, files, where), raw


def hub_cache_of(folder: Path) -> Path | None:
    """Files in a snapshot of the Hub's cache are links to blobs elsewhere in that cache."""
    parents = folder.resolve().parents
    in_cache = len(parents) > 2 and parents[0].name == "snapshots" and re.match("(dataset|model)s--", parents[1].name)
    return parents[2] if in_cache else None


def _open(folder: Path, name: str, record: FileRecord, boundary: Path, where: str) -> Blob:
    path = (folder / name).resolve(strict=True)
    if not path.is_relative_to(boundary) or not path.is_file():
        raise damaged(where, f"{name} must be a plain file inside the datastore's folder, and is not")
    if problem := _problem_with(path, blob := Blob.mapped(path, record.sha256), record.size, record.sha256):
        raise damaged(where, f"{name} {problem}")
    return blob


def locked(folder: Path) -> AbstractContextManager[object]:
    """Be the folder's only writer for a `with` block. The lock is re-entrant, and is freed when a process dies."""
    lock = FileLock(folder.resolve() / _LOCK, is_singleton=True)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another process that is writing to %s", folder)
        return lock.acquire()


def write_folder(
    contents: DatastoreContents, folder: Path, *, overwrite: bool, replacing: bytes | None = None
) -> bytes:
    """Save a datastore, and return the bytes of its manifest.

    Args:
        replacing: The manifest that the caller last saw here. Another one means that a second writer came between.
    """
    with write_errors(folder, error=DatastoreError):
        check_destination(folder, overwrite=overwrite)
        manifest, files = pack(contents)
        card = card_files(contents, manifest, location=folder.resolve().name)
        readme, raw = card.pop(CARD), manifest.to_bytes()
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            check_destination(folder, overwrite=overwrite)
            if replacing is not None and manifest_bytes(folder) not in (None, replacing, raw):
                raise DatastoreError(
                    f"The datastore at {folder} was changed by another writer after it was opened here, and saving "
                    "would undo that change. Save to another folder, open it again, or pass overwrite=True."
                )
            _commit(folder, files | card, readme, raw)
    return raw


def _commit(folder: Path, files: dict[str, Blob], readme: Blob, manifest: bytes) -> None:
    earlier, next_card = manifest_bytes(folder) or b"", folder / f"{TEMPORARY_PREFIX}card"
    created = [next_card]
    try:
        for name, blob in files.items():
            path = folder / name
            if not path.exists():
                created.append(path)
            elif not path.is_symlink() and not _problem_with(path, Blob.mapped(path), len(blob), blob.sha256):
                continue
            blob.write(path)
            _mark_verified(path, blob.sha256)
        for name in SUBFOLDERS:
            _sync(folder / name)
        readme.write(next_card)  # All that needs room comes before the step that cannot be undone.
        Blob(manifest).write(folder / MANIFEST)
    except BaseException:
        if manifest_bytes(folder) != manifest:
            for path in created:
                path.unlink(missing_ok=True)
        raise
    # `load_dataset` reads the files that the card lists. The old ones are deleted only after the card is replaced, so
    # it finds a whole table wherever a save is stopped.
    next_card.replace(folder / CARD)
    _sync(folder)
    for path in _stale(folder, files, earlier):
        with suppress(OSError):  # Windows keeps a file that a reader has mapped; the next save removes it.
            path.unlink()


def _sync(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def has_leftovers(folder: Path) -> bool:
    """Whether a save was stopped here. What it had yet to delete may hold the text and keys of removed rows."""
    listed = read_manifest(folder, str(folder))[0].files
    return any(path.parent != folder / "card" for path in _stale(folder, listed, earlier=b""))


def _stale(folder: Path, keep: Collection[str], earlier: bytes) -> Iterator[Path]:
    """What the `earlier` manifest listed, and what a save that was stopped left behind."""
    for path in (path for name in ("", *SUBFOLDERS) for path in (folder / name).glob("*")):
        name = path.relative_to(folder).as_posix()
        unlisted = name not in keep and re.fullmatch(FILE_PATTERN, name) and path.is_file()
        with suppress(OSError):
            # A user's shard from the `datasets` library can match the pattern too, but its name is not its hash.
            ours = unlisted and (f'"{name}"'.encode() in earlier or path.stem.endswith(Blob.mapped(path).sha256[:16]))
            if ours or path.name.startswith(TEMPORARY_PREFIX):
                yield path


def _problem_with(path: Path, blob: Blob, size: int, sha256: str) -> str | None:
    """What is wrong with the file at `path`, whose bytes are `blob`, if anything. A large one is hashed only once."""
    if blob.data[: len(_LFS_POINTER)] == _LFS_POINTER:
        return "is a Git LFS pointer and not the file itself (run `git lfs pull`)"
    if len(blob) != size:
        return f"has {len(blob):,} bytes where the manifest says {size:,}"
    if not _receipt(path, sha256).exists():
        if hashlib.sha256(blob.data).hexdigest() != sha256:
            return "was changed after it was saved (its SHA-256 is not the manifest's)"
        _mark_verified(path, sha256)
    return None


def _mark_verified(path: Path, sha256: str) -> None:
    if path.stat().st_size >= _RECEIPT_FROM_BYTES:
        with suppress(OSError):  # With a read-only cache, the file is hashed at each load.
            receipt = _receipt(path, sha256)
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def _receipt(path: Path, sha256: str) -> Path:
    """An empty file whose existence says that `path` has been hashed. Any write to `path` changes its name.

    It lies in the user's cache, where a datastore's author cannot put one.
    """
    status = path.stat()
    key = (sha256, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_folder() / "verified" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
