"""A label set that starts from the names of its reasons: its first rows, and the guesses at its unlabelled ones."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
from scipy.spatial.distance import cdist

from knn_pipeline.cutting import alone, split
from knn_pipeline.datastore.building.sources import read_batches
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.datastore.storage.rows import TEXT, Rows, defining_column, label_cells, model_labelled_column
from knn_pipeline.datastore.voting.passage_votes import best_passage
from knn_pipeline.datastore.voting.row_votes import leave_one_out
from knn_pipeline.errors import Advised, DataError, KnnPipelineError, ModelError
from knn_pipeline.models.sentence_encoder import OTHER_LANGUAGES, SentenceEncoder
from knn_pipeline.scoring.labels import probability_of
from knn_pipeline.scoring.vote import Floats, Ids, earlier_equals, unit
from knn_pipeline.tables.reader import Data
from knn_pipeline.text import KnownLabels, clean_name, clean_text, listing
from knn_pipeline.types import BACKGROUND_LABEL, Reasons, TextInput

logger = logging.getLogger(__name__)

MOST_PASSAGES = 2_000
_LEAST_TO_GUESS = 0.5
# Two reasons are alike from this cosine between what the user wrote of them, unless the model's scores differ.
_ALIKE, _SAME_TONE = 0.7, 0.5
_MOST_UNREADABLE = 0.6


def rows_of_reasons(reasons: Reasons, data: Data | None, columns: Columns, label_set: str, seed: int) -> Rows:
    """A row for each name, description and example, and for each passage of `data`, whose label is still to guess."""
    if columns.text_pair or columns.fields or label_set == TEXT or not clean_name(label_set):
        raise KnnPipelineError(
            f"Names label single texts, under a label_set other than {TEXT!r}, and keep no columns. For pairs or "
            "kept columns, label some rows and build from those."
        )
    rows = list[tuple[str, str, bool, bool, str | None]]()  # text, label, model-labelled, defining, group
    for name, (descriptions, examples) in _checked(reasons).items():
        rows += [(text, name, True, True, None) for text in (name.replace("_", " ").strip() or name, *descriptions)]
        rows += [(text, name, False, False, None) for text in examples]
    if data is not None:
        given, passages = {row[0] for row in rows}, _passages(data, columns, seed)
        rows += [(text, BACKGROUND_LABEL, True, False, group) for text, group in passages if text not in given]
    if len(rows) < 2:
        raise KnnPipelineError(f"One name is too little to go by. Describe {rows[0][1]!r}, or add a second reason.")
    texts, labels, marks, defining, groups = zip(*rows, strict=True)
    table = {TEXT: texts, label_set: labels, model_labelled_column(label_set): marks}
    identity = RowIdentity.of([TextInput(text) for text in texts], groups)
    return Rows.unanswered(pa.table(table | {defining_column(label_set): defining}), identity)


def _checked(reasons: Reasons) -> dict[str, tuple[list[str], list[str]]]:
    """Each name with its descriptions and its examples. Spellings of one name are one reason."""
    expected = "Expected reasons= (--reason) to be a list of names, or a dict from names to descriptions or examples"
    if isinstance(reasons, str | bytes) or not isinstance(reasons, Iterable):
        raise KnnPipelineError(f"{expected}, and got {reasons!r:.80}.")
    found, known = dict[str, tuple[list[str], list[str]]](), KnownLabels()
    for name, said in reasons.items() if isinstance(reasons, Mapping) else ((name, None) for name in reasons):
        texts = list(said) if isinstance(said, Iterable) and not isinstance(said, str | Mapping) else [said or ""]
        if name is None or (isinstance(name, str) and not clean_name(name)):
            raise KnnPipelineError(f"Every reason needs a name, and got none for {said or ''!r:.80}. Give it one.")
        if not all(isinstance(text, str) for text in (name, *texts)):
            raise KnnPipelineError(f"{expected}, and got {name if said is None else {name: said}!r:.160}.")
        if KnownLabels([BACKGROUND_LABEL]).find(name):
            raise KnnPipelineError(f"{name!r} is what a passage gets if it holds none of your reasons. Leave it out.")
        known.add(name := known.find(name) or clean_name(name))
        own = found.setdefault(name, ([], []))[not isinstance(said, str)]
        own += [clean_text(text) for text in texts if text.strip()]
    if not found:
        raise KnnPipelineError(f'{expected}, such as ["late delivery", "good value"], and got none.')
    return found


def _passages(data: Data, columns: Columns, seed: int) -> list[tuple[str, str]]:
    """The distinct passages of a sample of the texts, each with its group, which is by default its whole text."""
    sample, count = list[tuple[int, TextInput, int]](), 0
    for batch in read_batches(data, columns, required=[name for name in (columns.text, columns.group) if name]):
        drawn = scrambled(batch.identity.texts, seed).tolist(), batch.inputs, batch.identity.groups.tolist()
        sample, count = sorted({*sample, *zip(*drawn, strict=True)})[:MOST_PASSAGES], count + len(batch.inputs)
    found = dict[str, str]()
    for _, one, group in sample:
        spans = split(one, at_commas=True)
        found |= {alone(one, spans, i).text: str(group) for i in range(len(spans))}
    if not found:
        raise DataError(f"Expected texts in the column {columns.text!r} of data, and found none.")
    if len(found) > MOST_PASSAGES or len(sample) == MOST_PASSAGES < count:
        logger.warning("A sample of %s passages of the %s texts is stored.", f"{MOST_PASSAGES:,}", f"{count:,}")
    return list(found.items())[:MOST_PASSAGES]


def check_embedder(embedder: SentenceEncoder | None, rows: Rows) -> None:
    """Names mean nothing in a classifier's own layers, or to an encoder of another language."""
    if embedder is None:
        advice = "Name one that can be loaded, with embedder= (--embedder), in place of the model's own layers."
        raise ModelError(Advised("Reasons that start from names need a sentence encoder.", advice, "embedder"))
    # Each row is judged by itself, since a few rare words among a few names say nothing of their language.
    inputs = [one for one in rows.inputs(rows.spread(200)) if re.search(r"[^\W\d_]{2}", one.text)]
    if sum(not embedder.can_read([one]) for one in inputs) > max(_MOST_UNREADABLE * len(inputs), 1):
        raise ModelError(
            Advised(f"{embedder.identity.id} cannot read these reasons or texts.", OTHER_LANGUAGES, "embedder")
        )


def guessed_anew(contents: DatastoreContents, name: str, stored: LabelledPassages) -> DatastoreContents:
    """The datastore with new labels on the rows that nobody has confirmed. Its passages are left as they were."""
    old, rows = contents.label_sets[name], contents.rows
    unlabelled, shares = _guesses(stored)
    null_label, cells = old.null_label or BACKGROUND_LABEL, [old.labels.names_of(row) for row in range(len(rows))]
    for row, own in zip(unlabelled.tolist(), shares, strict=True):
        cells[row] = [old.labels.names[own.argmax()] if own.sum() >= _LEAST_TO_GUESS else null_label]
    labels = (rows := rows.with_column(name, label_cells(cells))).labels(name)
    new = replace(old, labels=labels, null_label=null_label if null_label in labels.names else None)
    return replace(contents, rows=rows, label_sets={**contents.label_sets, name: new})


def _guesses(stored: LabelledPassages) -> tuple[Ids, Floats]:
    """The rows whose labels are to be guessed, and the (rows, labels) shares of their best passages."""
    asked = stored.labels.unlabelled[stored.rows]
    rows, owners = np.unique(stored.rows[asked], return_inverse=True)
    return rows, best_passage(stored.judge(stored.encoded.keys[asked])[0], owners, len(rows), null=None)


def worth_confirming(label_set: LabelSet, count: int) -> tuple[Ids, Floats]:
    """Some guessed rows and their scores. The reasons take turns, and each offers its most even chance first."""
    labels = label_set.labels
    if labels.guessed is not None and labels.defining is None:  # Suggestions that the other rows support least.
        rows = np.flatnonzero(labels.guessed)
        scores = probability_of(leave_one_out(label_set, rows).probabilities, labels.ids[rows]).sum(axis=1)
        return rows[order := np.argsort(scores, kind="stable")[:count]], scores[order]
    if labels.guessed is None or label_set.passages is None:
        return np.empty(0, np.int64), np.empty(0)
    rows, shares = _guesses(label_set.passages)
    best, some, reasons = shares.max(axis=1), shares.sum(axis=1), shares.argmax(axis=1)
    order = np.lexsort((doubt := np.abs(best - _LEAST_TO_GUESS), reasons))
    turns = earlier_equals(reasons[order])
    order = order[np.lexsort((doubt[order], turns))][:count]
    return rows[order], np.where(some >= _LEAST_TO_GUESS, best, 1 - some)[order]


def notify_of_names(label_set: LabelSet) -> None:
    """Tell the user of reasons that are too alike, and of those that no stored text holds."""
    stored, labels, names = label_set.passages, label_set.labels, label_set.labels.names
    assert stored is not None and stored.prototypes is not None and labels.defining is not None
    own = labels.ids[stored.rows, :1] == np.arange(len(names))
    written = own & (labels.defining | (labels.confirmed.ids[:, 0] >= 0))[stored.rows, None]
    topics, tones = unit(written.T @ stored.encoded.parts(stored.encoded.keys)[0]), stored.prototypes.tones
    alike = np.triu((topics @ topics.T >= _ALIKE) & (cdist(tones, tones, "sqeuclidean") < _SAME_TONE), 1)
    if pairs := [f"{names[a]!r} and {names[b]!r}" for a, b in np.argwhere(alike).tolist()]:
        logger.warning(
            "These reasons can hardly be told apart. Merge them, or give each examples: %s.",
            listing(pairs, most=5, quote=False),
        )
    unmatched = np.setdiff1d(labels.ids[labels.defining], labels.ids[~labels.defining])
    if len(unmatched := unmatched[unmatched >= 0]) and len(_guesses(stored)[0]):
        unseen = [names[reason] for reason in unmatched]
        logger.warning("No passage of the data matches these reasons. Reword or describe them: %s.", listing(unseen))
