"""The stored answers of the model, under the names that its classes have at present."""

import logging
from dataclasses import replace
from statistics import mode

import numpy as np

from knn_pipeline.encoder import Encoder
from knn_pipeline.scoring.heads import Head
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.storage.rows import Answers, Rows

logger = logging.getLogger(__name__)

# So few are quickly asked about even if their names are all still in use, which finds two that were swapped.
_FEW_CLASSES = 5
_ROWS_TO_ASK = 3


def with_present_answers(contents: DatastoreContents, encoder: Encoder) -> DatastoreContents:
    """Renaming a class in a model's config changes no weight, so the model is still the datastore's own."""
    head, before, rows = encoder.head, contents.info.classes, contents.rows
    if not rows.answers.names or head.kind not in ("softmax", "sigmoid") or before == head.names:
        return contents
    if before is not None and len(before) == len(head.names):
        names = _renamed(rows.answers.names, Head(head.kind, before), head)
    elif head.kind == "sigmoid":  # Format 1 kept the top label alone, which is not such a head's answer.
        names = None
    elif len(rows.answers.names) <= _FEW_CLASSES or not set(rows.answers.names) <= set(head.names):
        names = _asked(rows, encoder)
    else:
        names = list(rows.answers.names)
    answers = rows.unasked().answers
    if names is None:
        logger.warning(
            "The stored predictions do not match the model's outputs. Run `knn-explain tune` to measure agreement "
            "again."
        )
    else:
        known = np.flatnonzero(rows.answers.ids >= 0)
        distinct = Answers(tuple(dict.fromkeys(names)), answers.ids)
        distinct.ids[known] = distinct.encode(names)[rows.answers.ids[known]]
        answers = distinct
    info = contents.info.model_copy(update={"classes": head.names})
    return replace(contents, info=info, rows=replace(rows, answers=answers))


def _renamed(answers: tuple[str, ...], old: Head, new: Head) -> list[str] | None:
    present = dict(zip(old.names, new.names, strict=True))
    whole = present | {old.name(()): new.name(())}
    try:
        return [whole.get(answer) or new.name(tuple(present[c] for c in answer.split(" + "))) for answer in answers]
    except KeyError:
        return None


def _asked(rows: Rows, encoder: Encoder) -> list[str]:
    """Format 1 does not say which class had which name, so the model is asked about a few rows of each."""
    names = []
    for answer, stored in enumerate(rows.answers.names):
        inputs = rows.inputs(np.flatnonzero(rows.answers.ids == answer)[:_ROWS_TO_ASK])
        names.append(mode(encoder.head.predictions(encoder.encode(inputs, [])).names) if inputs else stored)
    return names
