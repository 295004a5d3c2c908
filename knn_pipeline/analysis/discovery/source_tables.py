"""The record of a table that groups came from, by which `select` keeps its rows out of training.

The record is a hash of each text, and a saved discovery holds it. A datastore may be published, so it must tell
nothing of texts that it does not store. Its rows only name their table, and the record waits in the cache.
"""

import base64
import hashlib
from pathlib import Path

import numpy as np

from knn_pipeline.files.drafts import write_text
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.scoring.vote import Ids

SOURCE_TABLE = "source_table"


def record_of(forms: Ids) -> str:
    """The distinct hashes as little-endian int64, in Base64."""
    return base64.b64encode(np.unique(forms).astype("<i8").tobytes()).decode()


def hashes_in(record: str | None) -> Ids | None:
    """None for a record that is missing or damaged."""
    try:
        return np.frombuffer(base64.b64decode(record, validate=True), "<i8") if record else None
    except ValueError:
        return None


def remember(name: str, record: str) -> str:
    """Put a record in the cache, and return what the sheet's column `SOURCE_TABLE` calls its table."""
    write_text(cache_folder() / "tables" / _fingerprint(record), record, "KNN_PIPELINE_CACHE")
    return f"{Path(name).name} #{_fingerprint(record)}"


def recall(source: str) -> tuple[str, Ids | None]:
    """The name of the table that `remember` called `source`, and its hashes if the cache still has them."""
    name, _, fingerprint = source.rpartition(" #")
    path = cache_folder() / "tables" / fingerprint
    record = path.read_text("latin-1") if fingerprint.isalnum() and len(fingerprint) == 16 and path.is_file() else ""
    return name, hashes_in(record) if _fingerprint(record) == fingerprint else None


def _fingerprint(record: str) -> str:
    return hashlib.sha256(record.encode()).hexdigest()[:16]
