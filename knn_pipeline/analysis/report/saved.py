"""Reads a result back from the JSON file or the page that it was saved as."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from knn_pipeline.analysis.report.records import Record
from knn_pipeline.errors import DataError

R = TypeVar("R", bound=Record)
CLOSING = "</script>"
_MAX_BYTES = 2**29


def read_saved(kind: type[R], path: str | os.PathLike[str], *, opening: str, what: str, advice: str) -> R:
    """A page carries its figures between `opening` and `CLOSING`. `what` and `advice` are for the messages."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(min(os.fstat(file.fileno()).st_size or _MAX_BYTES, _MAX_BYTES))
        text = raw.decode(json.detect_encoding(raw))  # PowerShell's `>` writes UTF-16.
        return kind.model_validate_json(text.partition(opening)[2].partition(CLOSING)[0] or text)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValidationError, UnicodeDecodeError) as error:
        raise DataError(f"{path} holds no {what}. {advice}") from error
