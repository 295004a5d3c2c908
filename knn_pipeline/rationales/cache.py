"""Finished stages on disk, named by all that they depend on, so that a rerun skips them."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.errors import KnnPipelineError


def digest(*parts: object) -> str:
    """A hash of tensors, arrays and values with a stable `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        array = part.detach().cpu().numpy() if isinstance(part, torch.Tensor) else part
        if isinstance(array, np.ndarray):
            hasher.update(repr(array.shape).encode() + array.tobytes())
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:24]


def writable_folder(path: str | Path, option: str) -> Path:
    """Make the folder and try it, before any work is done for it."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise KnnPipelineError(f"Cannot write in {path}: {error.strerror}. Choose another {option}.") from error
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(folder: Path | None, stage: str, key: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The stored result of this stage, or else `compute()`, stored. With no folder nothing is kept."""
    if folder is None:
        return compute()
    path = folder / f"{stage}-{key}.npy"
    try:
        result: NDArray[Any] = np.load(path)
    except (OSError, ValueError, EOFError):  # missing or damaged: either way it can be computed again
        result = compute()
        with replacing(path) as partial:
            np.save(partial, result)
    return result
