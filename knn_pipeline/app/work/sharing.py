"""What becomes of a visitor's corrections when someone else saves to the served datastore first.

They follow the saved renames. A correction of a row that the other has changed is held back until the visitor chooses.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from knn_pipeline.app.work.state import Edit, Label, Remove, Rename
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.types import TextInput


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
