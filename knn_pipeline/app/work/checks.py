"""A datastore's check of itself, kept for as long as the datastore is unchanged, and so shared by its visitors."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import numpy as np

from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.results import Copies, LabelSetCheck, Suspect
from knn_pipeline.datastore import Datastore
from knn_pipeline.storage.contents import LabelSet
from knn_pipeline.types import TextInput

CHECKED_ROWS = 3_000
_CHECKS: WeakKeyDictionary[LabelSet, LabelSetCheck] = WeakKeyDictionary()


def check_of(store: Datastore, name: str) -> LabelSetCheck:
    label_set = store.contents.label_sets[name]
    if label_set not in _CHECKS:
        _CHECKS[label_set] = check_datastore(store, label_sets=[name], max_rows=CHECKED_ROWS).label_sets[name]
    return _CHECKS[label_set]


def open_doubts(store: Datastore, name: str, settled: Collection[TextInput]) -> tuple[list[Suspect], list[Copies]]:
    """The check's suspects and conflicts, less those that a visitor has `settled`."""
    check, rows = check_of(store, name), store.contents.rows

    def is_open(row: int) -> bool:
        return rows.inputs(rows.positions(np.array([row])))[0] not in settled

    suspects = [one for one in check.suspects if is_open(one.row.id)]
    return suspects, [one for one in check.conflicts if is_open(one.ids[0])]
