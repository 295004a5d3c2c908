"""The rows that `select` never picks: a datastore's own, those of the table that groups came from, and their copies.

The record of a table is a hash of each text, and a saved discovery holds it. A datastore may be published, so it must
tell nothing of texts that it does not store. Its rows only name their table, and the record is kept in the cache.

Near-copies are meant in a wider sense here than elsewhere, since a row with a typo would leak a test row as well.
"""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.datastore.building.sources import SOURCE_TABLE, TableBatch
from knn_pipeline.datastore.search.identity import form_hashes, plain_form
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.rows import model_labelled_column
from knn_pipeline.errors import DataError
from knn_pipeline.files.drafts import write_text
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.types import TextInput, option_name

# Two texts are near-copies if their sets of three-character pieces have this cosine, or their plain forms are equal.
SAME_WORDING = 0.9
_READ_CHARACTERS = 5_000
_COMPARED_AT_ONCE = 2_048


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


class Source(NamedTuple):
    """A table whose rows are never picked.

    Attributes:
        known: Those of its rows whose texts are at hand.
        hashes: Of all its rows, or None if they are not known.
        certain: False if the datastore only looks as if it came from the sheet of `discover`.
    """

    name: str
    known: list[TextInput]
    hashes: Ids | None
    certain: bool = True


def sources_of_datastore(contents: DatastoreContents) -> list[Source]:
    rows = contents.rows
    stored, columns = rows.inputs(np.arange(len(rows))), rows.table.column_names
    sources = [Source("the datastore", stored, rows.identity.plain_forms)]
    if SOURCE_TABLE in columns and SOURCE_TABLE not in (*contents.info.columns.fields, *contents.label_sets):
        cells = rows.table[SOURCE_TABLE].cast(pa.string()).to_pylist()
        for source in filter(None, dict.fromkeys(cells)):
            name, hashes = recall(source)
            sources.append(
                Source(name, [one for one, cell in zip(stored, cells, strict=True) if cell == source], hashes)
            )
    elif any(model_labelled_column(name) in columns for name in contents.label_sets):
        # The sheet is from an earlier release, or its column `SOURCE_TABLE` was deleted.
        sources.append(Source("the table that the datastore's rows came from", stored, None, certain=False))
    return sources


def excluded_hashes(pool: TableBatch, sources: Sequence[Source], named: Sequence[TextInput]) -> Ids:
    """A source whose rows are not known must be among the `named` ones, unless the pool shows no sign of it."""
    excluded = form_hashes(named)
    for source in sources:
        if source.hashes is None:
            known = form_hashes(source.known)
            overlaps = np.isin(known, pool.identity.plain_forms).any() and not np.isin(known, excluded).any()
            if overlaps or (source.certain and not named):
                raise DataError(
                    f"{pool.table.name} {'holds' if overlaps else 'may hold'} rows of {source.name}, which must stay "
                    "out of training, and there is no record here of all that table's rows. "
                    f"Name that table, or the one that you measure on, with {option_name('exclude')}."
                )
    return np.concatenate([excluded, *(source.hashes for source in sources if source.hashes is not None)])


class TextSet:
    """Some texts, to compare others with."""

    def __init__(self, inputs: Sequence[TextInput]) -> None:
        self._forms = form_hashes(inputs)
        starts = range(0, len(inputs), _COMPARED_AT_ONCE)
        self._pieces = [_pieces(inputs[start : start + _COMPARED_AT_ONCE]).T.tocsr() for start in starts]

    def copied_by(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        """Which of `inputs` are near-copies of one of these texts."""
        copies, pieces = np.isin(form_hashes(inputs), self._forms), _pieces(inputs)
        for own in self._pieces:
            copies |= (pieces @ own).toarray().max(axis=1) >= SAME_WORDING
        return copies


def repeats(inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
    """Which of `inputs` are near-copies of an earlier one."""
    pieces, forms = _pieces(inputs), form_hashes(inputs)
    alike = ((pieces @ pieces.T).toarray() >= SAME_WORDING) | (forms[:, None] == forms)
    return np.asarray(np.tril(alike, -1).any(axis=1))


def _pieces(inputs: Sequence[TextInput]) -> Any:
    """A sparse matrix with one row of length 1 for each text."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    counter = HashingVectorizer(analyzer="char", ngram_range=(3, 3), binary=True, n_features=2**18, dtype=np.float32)
    # The two texts of a pair count alike. Otherwise a long premise would make all its hypotheses copies of each other.
    texts, pairs = ([plain_form((one[i] or "")[:_READ_CHARACTERS]) for one in inputs] for i in (0, 1))
    return normalize(counter.transform(texts) + counter.transform(pairs))
