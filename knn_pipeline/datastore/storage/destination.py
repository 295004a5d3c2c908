"""What a folder holds, and whether a datastore may be saved there. The command asks before it imports torch."""

import os
from pathlib import Path

from knn_pipeline.datastore.storage.manifest import CARD, CARD_MARK, FORMAT, MANIFEST, Manifest, parse_manifest
from knn_pipeline.errors import DatastoreError
from knn_pipeline.limits import MAX_MANIFEST_BYTES

SUBFOLDERS = ("data", "keys", "index", "state", "card")


def manifest_bytes(folder: Path) -> bytes | None:
    # Opening a named pipe would wait for ever, and `Path.is_file` raises on a name that is too long.
    if not os.path.isfile(folder / MANIFEST):  # noqa: PTH113
        return None
    with (folder / MANIFEST).open("rb") as file:
        return file.read(MAX_MANIFEST_BYTES + 1)


def read_manifest(folder: Path, where: str) -> tuple[Manifest, bytes]:
    """A datastore's manifest, with its bytes. `where` is the datastore's name in messages."""
    if (raw := manifest_bytes(folder)) is None:
        raise DatastoreError(
            f"Expected a datastore, but found no {MANIFEST} in {where}, so it is not one. "
            "Name the folder that `knn-explain build --out` wrote."
        )
    return parse_manifest(raw, where), raw


def holds_datastore(folder: Path) -> bool:
    return FORMAT.encode() in (manifest_bytes(folder) or b"")


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder where a save would replace a datastore unasked, or any file that is not a datastore's."""
    if folder.exists() and not folder.is_dir():
        raise DatastoreError(f"Expected a folder for the datastore, but {folder} is a file. Choose another path.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DatastoreError(f"Cannot save to {folder}: {nearest} is not a writable folder. Choose another path.")
    if holds_datastore(folder):
        if not overwrite:
            raise DatastoreError(
                f"{folder} already holds a datastore. Pass --overwrite (overwrite=True) to replace it, "
                "or choose another folder."
            )
    else:
        for name in (MANIFEST, CARD):
            path = folder / name
            if path.exists() and not (name == CARD and path.is_file() and CARD_MARK.encode() in path.read_bytes()):
                raise DatastoreError(
                    f"{path} is not a datastore's, and saving there would replace it. Choose a new or empty folder."
                )
    for name in SUBFOLDERS:
        if (folder / name).is_symlink():
            raise DatastoreError(f"{folder / name} is a link, and a save stays inside its folder. Choose another.")
