"""A small datastore in a fifth of its size, to ship inside the package.

A folder holds the manifest, and one archive for all the files that it lists. Each float32 matrix is rounded to 8 bits a
value, column by column. The projected keys and the FAISS file are left out, and computed again from the rounded keys.
Only the example is stored in this way, so the form may change with any release.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from knn_pipeline.datastore.search.index import LinearMap, flat_index
from knn_pipeline.datastore.search.keys import StoredKeys, joined_keys
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import MANIFEST, IndexRecord, Manifest, parse_manifest
from knn_pipeline.datastore.storage.packing import pack, unpack
from knn_pipeline.files.blob import Blob
from knn_pipeline.scoring.vote import Vectors

ARCHIVE = "files.npz"
_LEVELS = 255


def write_compact(contents: DatastoreContents, folder: Path) -> None:
    manifest, files = pack(contents)
    index, entries = _only_index(manifest), {}
    for path in sorted(files.keys() - {index.file, *(index.projected_keys or ())}):
        if not path.endswith(".safetensors"):
            entries[f"{path}::bytes"] = np.asarray(files[path].data)
            continue
        for name, array in files[path].arrays().items():
            parts = _rounded(array) if array.dtype == np.float32 and array.ndim == 2 else {"whole": array}
            entries |= {f"{path}:{name}:{part}": values for part, values in parts.items()}
    folder.mkdir(exist_ok=True)
    (folder / MANIFEST).write_bytes(manifest.to_bytes())
    np.savez(folder / ARCHIVE, allow_pickle=False, **entries)


def read_compact(folder: Path) -> DatastoreContents:
    manifest = parse_manifest((folder / MANIFEST).read_bytes(), str(folder))
    files, tensors = {}, defaultdict[str, dict[str, NDArray[Any]]](dict)
    with np.load(folder / ARCHIVE) as archive:
        for entry in archive.files:
            path, name, part = entry.split(":")
            if part == "bytes":
                files[path] = Blob(archive[entry])
            elif part == "whole":
                tensors[path][name] = archive[entry]
            elif part == "levels":
                low, step = archive[f"{path}:{name}:scale"]
                tensors[path][name] = low + step * archive[entry]
    # `Blob.of_arrays` would put the larger ones in the cache, which need not be writable.
    files |= {path: Blob(safetensors.numpy.save(arrays)) for path, arrays in tensors.items()}

    index = _only_index(manifest)
    parts = [manifest.keys[str(name)] for name in (index.representation, *index.joined)]
    keys = joined_keys([StoredKeys([files[path] for path in paths]) for paths in parts])
    points = keys.mapped_by(LinearMap(**tensors[index.transform], unit_length=index.unit_length))
    files |= dict(zip(index.projected_keys or (), points.blobs, strict=True))
    files[index.file] = flat_index(points, np.zeros(points.dimension, np.float32))
    return unpack(manifest, files, str(folder))


def _only_index(manifest: Manifest) -> IndexRecord:
    (index,) = manifest.indexes
    assert index.kind == "exact", "a graph cannot be computed again quickly"
    assert index.projected_keys, "the compact form is for projected keys"
    return index


def _rounded(matrix: Vectors) -> dict[str, NDArray[Any]]:
    low, step = matrix.min(axis=0), np.ptp(matrix, axis=0) / _LEVELS
    levels = np.rint((matrix - low) / np.where(step > 0, step, 1))
    return {"levels": levels.astype(np.uint8), "scale": np.stack([low, step])}
