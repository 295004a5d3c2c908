"""The steps of a visitor's history as calls to a datastore."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from knn_pipeline.app.work.state import Edit, Label, Measure, Remove, Rename, Skip
from knn_pipeline.building.editing import Edits
from knn_pipeline.datastore import Datastore, apply_edits, attach_encoder
from knn_pipeline.encoder import Encoder
from knn_pipeline.types import TextInput


def copy_of(store: Datastore, encoder: Encoder) -> Datastore:
    """It costs nothing, since a change gives a datastore new contents and leaves the old ones alone."""
    return Datastore(store.contents, encoder=encoder)


def open_saved(folder: Path, encoder: Encoder) -> Datastore:
    store = Datastore.from_pretrained(folder)
    attach_encoder(store, encoder)
    return store


def apply(store: Datastore, edits: Iterable[Edit], encoder: Encoder) -> None:
    """What is done already is passed over, such as the removal of a row that someone else has removed.

    Only `Measure` tunes k and the temperature again, and clears the last trace of removed rows from the keys.
    """
    changes = (edit for edit in edits if not isinstance(edit, Skip))
    for label_set, run in groupby(changes, lambda edit: edit.label_set if isinstance(edit, Label) else None):
        steps = list(run)
        if label_set is not None:
            rows = {one: labels for step in steps if isinstance(step, Label) for one, labels in step.rows}
            _label(store, label_set, rows, encoder)
        for step in steps:
            if isinstance(step, Remove) and (ids := store.contents.rows.ids_with_text([step.row])[0]):
                apply_edits(store, Edits(remove=ids), measure=False)
            elif isinstance(step, Rename) and step.old in store.contents.choose(step.label_set)[0].labels.names:
                apply_edits(store, Edits(names={step.label_set: {step.old: step.new}}), measure=False)
            elif isinstance(step, Measure):
                apply_edits(store, Edits())


def as_rows(
    store: Datastore, label_set: str, rows: Iterable[tuple[TextInput, Sequence[str]]]
) -> list[dict[str, object]]:
    """Labelled texts under the datastore's own column names."""
    columns = store.contents.info.columns
    return [
        {columns.text: text, label_set: list(labels)} | ({columns.text_pair: pair} if columns.text_pair else {})
        for (text, pair), labels in rows
    ]


def _label(store: Datastore, label_set: str, rows: dict[TextInput, list[str]], encoder: Encoder) -> None:
    """A text that is stored gets the labels in all its copies, and any other is added."""
    stored = dict(zip(rows, store.contents.rows.ids_with_text(list(rows)), strict=True))
    if new := [(one, labels) for one, labels in rows.items() if not stored[one]]:
        store.add(as_rows(store, label_set, new), model=encoder)
    if changed := {row: rows[one] for one, ids in stored.items() for row in ids}:
        apply_edits(store, Edits(labels={label_set: changed}), measure=False)
