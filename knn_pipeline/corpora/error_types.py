"""Error types of (wrong, corrected) sentence pairs, by ERRANT (Bryant, Felice and Briscoe, ACL 2017)."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.progress import progress
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.writer import write_table

logger = logging.getLogger(__name__)

CORRECT = "CORRECT"
_BLOCK_PAIRS = 1_000


def label_error_types(
    data: Data, *, wrong_column: str = "wrong", corrected_column: str = "corrected", out_column: str = "error_type"
) -> pa.Table:
    """Add a column that says what kind of error each English sentence has, given its correction.

    Types carry no R:, M: or U: prefix. Several are sorted and joined into one label, such as `DET,PRON`.
    A pair without an edit is `CORRECT`, and one that lacks a sentence is left blank.
    """
    table = read_table(data, columns=[wrong_column, corrected_column])
    if table.has(out_column):
        raise DataError(f"{table.name} has a column {out_column!r}. Name a new one with out_column= (--out-column).")
    pairs = list(zip(table.texts(wrong_column), table.texts(corrected_column), strict=True))
    complete = list(dict.fromkeys((wrong, corrected) for wrong, corrected in pairs if wrong and corrected))
    found: dict[tuple[str | None, str | None], str] = dict(zip(complete, error_types(complete), strict=True))
    types = [found.get(pair) for pair in pairs]
    if None in types:
        logger.warning("%s: rows left blank because they lack a sentence: %d.", table.name, types.count(None))
    return table.arrow.append_column(out_column, pa.array(types, pa.string()))


def error_types(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """One label for each (wrong, corrected) pair. Blocks of pairs are cached, so an interrupted run resumes."""
    types: list[str] = []
    annotator = None
    with progress("ERRANT", len(pairs), unit="pairs") as advance:
        for start in range(0, len(pairs), _BLOCK_PAIRS):
            block = pairs[start : start + _BLOCK_PAIRS]
            path = cache_folder() / "errant" / f"{hashlib.sha256(json.dumps(block).encode()).hexdigest()[:32]}.jsonl"
            if not path.is_file():
                annotator = annotator or _load_annotator()
                write_table([{"type": kind} for kind in _annotate(annotator, block)], path, overwrite=True)
            types += read_table(path).values("type")
            advance(len(block))
    return types


def _annotate(annotator: Any, pairs: Sequence[tuple[str, str]]) -> list[str]:
    documents = annotator.nlp.pipe((" ".join(text.split()) for pair in pairs for text in pair), batch_size=256)
    labels = []
    for wrong, corrected in zip(documents, documents, strict=True):
        types = {edit.type.split(":", 1)[-1] for edit in annotator.annotate(wrong, corrected)}
        labels.append(",".join(sorted(types)) or CORRECT)
    return labels


def _load_annotator() -> Any:
    try:
        import errant
        import spacy
    except ImportError as error:
        raise KnnPipelineError(
            f"Error types need ERRANT and spaCy ({error}). Install them with: pip install errant spacy"
        ) from error
    try:
        english = spacy.load("en_core_web_sm", disable=["ner"])
    except OSError as error:
        raise KnnPipelineError(
            "Error types need spaCy's English model. Get it with `python -m spacy download en_core_web_sm`, "
            "or from conda-forge as spacy-model-en_core_web_sm."
        ) from error
    return errant.load("en", english)
