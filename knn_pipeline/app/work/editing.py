"""The datastore that a visitor's history leads to. A label is written down at once, and taken in when it is needed.

When someone else saves to the served datastore first, the visitor's steps follow the saved renames. A correction of a
row that the other has changed is held back until the visitor chooses.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from knn_pipeline.app.site import Website
from knn_pipeline.app.work.state import Edit, Label, Measure, Remove, Rename, Skip, Start, State
from knn_pipeline.datastore.building.editing import Edits
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.store import Datastore, apply_edits, attach_encoder
from knn_pipeline.models.interface import Encoder
from knn_pipeline.types import TextInput

_KEPT = 4


class _Cached(NamedTuple):
    """The datastore after the first `steps` of a history.

    A history changes only at its end. So if the very object `last` is still at that place, all earlier steps are too.
    """

    served_version: str
    steps: int
    last: Edit
    store: Datastore


class DatastoreCache:
    """Keeps the last few in memory, so that a step or an undo starts from the nearest."""

    def __init__(self, site: Website, folder: Path) -> None:
        self._site, self._folder = site, folder
        self._made: deque[_Cached] = deque(maxlen=_KEPT)
        self._making = threading.Lock()

    def after(self, history: Sequence[Edit]) -> Datastore:
        """With every step taken. That refits the datastore, which takes seconds for some thousand rows."""
        version, encoder = self._site.version, self._site.served.encoder
        store, waiting = self._nearest(history)
        if all(isinstance(edit, Skip) for edit in waiting):
            return store
        with self._making:
            store, waiting = self._nearest(history)
            if waiting:
                store = applied(store, waiting, encoder)
                self._made.append(_Cached(version, len(history), history[-1], store))
            return store

    def at_hand(self, history: Sequence[Edit]) -> tuple[Datastore, list[Label]]:
        """The latest that needs no waiting for, if there is one, and the labels that it has not taken in."""
        store, waiting = self._nearest(history)
        if all(isinstance(edit, Label | Skip) for edit in waiting):
            return store, [edit for edit in waiting if isinstance(edit, Label)]
        return self.after(history), []

    def keep(self, history: Sequence[Edit], store: Datastore) -> None:
        self._made.append(_Cached(self._site.version, len(history), history[-1], store))

    def _nearest(self, history: Sequence[Edit]) -> tuple[Datastore, Sequence[Edit]]:
        """A datastore on the way, and the steps that are left to take."""
        store, waiting = self._latest(history)
        if State.model_construct(history=list(history)).is_built:
            return store, waiting
        return store, rebased(waiting, self._site.served.contents, self._site.renames)[0]

    def _latest(self, history: Sequence[Edit]) -> tuple[Datastore, Sequence[Edit]]:
        start = origin(history, self._site.version)
        fitting = [
            made
            for made in self._made.copy()
            if made.served_version == self._site.version
            and start <= made.steps <= len(history)
            and history[made.steps - 1] is made.last
        ]
        if fitting:
            latest = max(fitting, key=lambda made: made.steps)
            return latest.store, history[latest.steps :]
        if not start or (snapshot := history[start - 1].snapshot) is None:
            return self._site.served.store, history[start:]
        store = open_saved(self._folder / snapshot, self._site.served.encoder)
        self.keep(history[:start], store)
        return store, history[start:]


def origin(history: Sequence[Edit], served_version: str) -> int:
    """The number of steps up to the last one that saved its datastore or started afresh. Replaying begins there.

    A saved copy of the served datastore no longer counts once that has changed.
    """
    versions = served_version, None
    starts = (isinstance(edit, Start) or (edit.snapshot and edit.served_version in versions) for edit in history)
    return max((n + 1 for n, is_start in enumerate(starts) if is_start), default=0)


def open_saved(folder: Path, encoder: Encoder) -> Datastore:
    store = Datastore.from_pretrained(folder)
    attach_encoder(store, encoder)
    return store


def applied(store: Datastore, edits: Iterable[Edit], encoder: Encoder) -> Datastore:
    """A copy with these steps taken. It shares what they leave alone, since an edit never mutates the contents."""
    return apply(Datastore(store.contents, encoder=encoder), edits, encoder)


def apply(store: Datastore, edits: Iterable[Edit], encoder: Encoder) -> Datastore:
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
            elif isinstance(step, Rename) and step.old != step.new:
                if step.old in store.contents.label_sets[step.label_set].labels.names:
                    apply_edits(store, Edits(names={step.label_set: {step.old: step.new}}), measure=False)
            elif isinstance(step, Measure):
                apply_edits(store, Edits())
    return store


def _label(store: Datastore, label_set: str, rows: dict[TextInput, list[str]], encoder: Encoder) -> None:
    """A text that is stored gets the labels in all its copies, and any other is added."""
    stored = dict(zip(rows, store.contents.rows.ids_with_text(list(rows)), strict=True))
    text, pair = store.contents.info.columns.text, store.contents.info.columns.text_pair
    new = [one for one in rows if not stored[one]]
    if added := [{text: one.text, label_set: rows[one]} | ({pair: one.text_pair} if pair else {}) for one in new]:
        store.add(added, model=encoder)
    if changed := {row: rows[one] for one, ids in stored.items() for row in ids}:
        apply_edits(store, Edits(labels={label_set: changed}), measure=False)


class Clash(NamedTuple):
    """The labels that the visitor and the served datastore give a text. None stands for its removal."""

    label_set: str
    row: TextInput
    mine: list[str] | None
    theirs: list[str] | None


def stored_labels(contents: DatastoreContents, edit: Label | Remove) -> list[list[str] | None]:
    """Those of all the copies of each of a step's texts, or None for a text that is not stored."""
    rows, labels = contents.rows, contents.label_sets[edit.label_set].labels
    return [
        sorted({name for row in rows.positions(np.array(ids)) for name in labels.names_of(row)}) if ids else None
        for ids in rows.ids_with_text([one for one, _ in _rows(edit)])
    ]


def renamed(name: str, label_set: str, renames: Iterable[Rename]) -> str:
    for one in renames:
        name = one.new if (one.label_set, one.old) == (label_set, name) else name
    return name


def rebased(
    edits: Iterable[Edit], served: DatastoreContents, renames: Sequence[Rename]
) -> tuple[list[Edit], list[Clash]]:
    """The steps as they apply to the served datastore now, and the held-back ones that no later step has settled."""
    steps, clashes = list[Edit](), dict[tuple[str, TextInput], Clash]()
    for edit in (_following(edit, renames[edit.renames_seen :]) for edit in edits):
        if not isinstance(edit, Label | Remove) or edit.served is None:
            steps.append(edit)
            continue
        kept = []
        for (one, mine), before, now in zip(_rows(edit), edit.served, stored_labels(served, edit), strict=True):
            clashes.pop((edit.label_set, one), None)
            if now == before or (before is None and now == []) or now == (mine and sorted(mine)):
                kept.append((one, mine))
            else:
                clashes[edit.label_set, one] = Clash(edit.label_set, one, mine, now)
        if kept:
            steps.append(edit.model_copy(update={"rows": kept}) if isinstance(edit, Label) else edit)
    return steps, list(clashes.values())


def _rows(edit: Label | Remove) -> Sequence[tuple[TextInput, list[str] | None]]:
    return edit.rows if isinstance(edit, Label) else [(edit.row, None)]


def _following(edit: Edit, renames: Sequence[Rename]) -> Edit:
    if not renames or not isinstance(edit, Label | Remove | Rename):
        return edit

    def now(*names: str) -> list[str]:
        return list(dict.fromkeys(renamed(name, edit.label_set, renames) for name in names))

    if isinstance(edit, Rename):
        return edit.model_copy(update={"old": now(edit.old)[0], "new": now(edit.new)[0]})
    changes = {"rows": [(one, now(*names)) for one, names in edit.rows]} if isinstance(edit, Label) else {}
    served = edit.served and [names and sorted(now(*names)) for names in edit.served]
    return edit.model_copy(update={**changes, "served": served})
