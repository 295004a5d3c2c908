"""Immutable bytes, in memory or mapped from a file. Every file of a datastore is one."""

import hashlib
import json
import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import NDArray

from knn_pipeline.errors import DatastoreError
from knn_pipeline.files.drafts import replacing, write_errors
from knn_pipeline.files.paths import cache_folder

_DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "U8": "u1"}
_KEEP_IN_MEMORY_BYTES = 2**22
_CAN_DELETE_MAPPED = os.name != "nt"

Bytes = bytes | memoryview


class Blob:
    def __init__(self, data: Any, sha256: str | None = None) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        self._sha256 = sha256

    def __len__(self) -> int:
        return len(self.data)

    @property
    def sha256(self) -> str:
        if self._sha256 is None:
            self._sha256 = hashlib.sha256(self.data).hexdigest()
        return self._sha256

    @classmethod
    def mapped(cls, path: Path, sha256: str | None = None) -> "Blob":
        """Map a file. The bytes stay readable after the file is deleted or replaced, and hold no descriptor."""
        with pa.memory_map(str(path)) as file:
            return cls(file.read_buffer(), sha256)

    @classmethod
    def spilled(cls, parts: Iterable[Bytes]) -> "Blob":
        """Join `parts`. A large result goes to a nameless file in the cache, so that it does not weigh on memory."""
        parts, head, size = iter(parts), [], 0
        for part in parts:
            head.append(part)
            if (size := size + len(part)) > _KEEP_IN_MEMORY_BYTES:
                break
        else:
            return cls(b"".join(head))
        folder = cache_folder() / "scratch"
        with write_errors(folder, "KNN_PIPELINE_CACHE", error=DatastoreError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                file.writelines(chain(head, parts))
                file.flush()
                if _CAN_DELETE_MAPPED:
                    return cls.mapped(Path(file.name))
                # This map keeps a handle, and Windows itself deletes a temporary file when its last handle closes.
                return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Blob":
        return cls.spilled([safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})])

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Read-only views of the tensors of a safetensors file. The library's own loaders would copy them."""
        body = 8 + int.from_bytes(self.data[:8], "little")
        header = json.loads(bytes(self.data[8:body]))
        header.pop("__metadata__", None)
        return {
            name: np.frombuffer(
                self.data, _DTYPES[entry["dtype"]], math.prod(entry["shape"]), body + entry["data_offsets"][0]
            ).reshape(entry["shape"])
            for name, entry in header.items()
        }

    def array(self, name: str, dtype: type, *shape: int | None, whose: str = "the") -> NDArray[Any]:
        """One of a stranger's `arrays`, which must be finite and have this type and shape. None allows any length."""
        found = self.arrays()[name]
        fits = all(size in (None, length) for size, length in zip(shape, found.shape, strict=True))
        if found.dtype != dtype or not fits or not np.isfinite(found).all():
            raise ValueError(f"{whose} tensor {name!r} has the wrong type, shape or values")
        return found

    def write(self, path: Path) -> None:
        """Put the bytes at `path`, whole or not at all, without touching a file that someone has mapped."""
        with replacing(path) as draft:
            draft.write_bytes(self.data)
