"""The Quality tab: whether to trust the reasons, in words, and the datastore's check of itself behind that."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.results import Copies, LabelCheck, LabelSetCheck, Suspect
from knn_pipeline.app.replies import fragment
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.scoring.labels import RARE_BELOW
from knn_pipeline.types import TextInput

Trust = Literal["high", "fair", "low", "none", "unknown", "unmeasured"]

# A reason is stated only where that is mostly right, so trust goes by how often one is, and by unknown causes.
_OFTEN, _SOMETIMES, _SELDOM_BLAMED = 0.7, 0.4, 0.2
_WEAK_BY = 0.1
_NAMED = 3
CHECKED_ROWS = 3_000
# A check is kept for as long as its label set is unchanged, so all visitors share that of the served datastore.
_CHECKS: WeakKeyDictionary[LabelSet, LabelSetCheck] = WeakKeyDictionary()


@dataclass(frozen=True)
class Assessment:
    """`confused` holds pairs of reasons, and `weak` those that most need more rows."""

    trust: Trust
    confused: list[tuple[str, str]]
    weak: list[LabelCheck]


def draw(work: Workspace) -> str:
    store = work.explainer.store
    verdicts = {name: verdict(one, check_of(store, name)) for name, one in store.contents.label_sets.items()}
    unsettled = {name: open_doubts(store, name, work.state.settled(name)) for name in verdicts}
    return fragment("quality", "tab", work=work, store=store, verdicts=verdicts, unsettled=unsettled)


def verdict(label_set: LabelSet, check: LabelSetCheck) -> Assessment:
    """Where the reasons do no better than a guess, no reason is worse than another, and so none is named."""
    measured = label_set.quality
    if measured is None or check.accuracy is None or (interval := measured.intervals["accuracy"]) is None:
        return Assessment("unknown", [], [])
    if interval[0] <= measured.baseline.accuracy:
        return Assessment("none", [], [])
    behind = check.accuracy - _WEAK_BY
    reasons = sorted((one for one in check.labels if one.label != label_set.null_label), key=lambda x: x.accuracy or 0)
    weak = [one for one in reasons if one.rows < RARE_BELOW or (one.accuracy is not None and one.accuracy < behind)]
    weak = weak[:_NAMED]
    confused = [(pair.first, pair.second) for pair in check.confusions[:2]]
    confused = confused or [(one.label, one.taken_for) for one in weak if one.taken_for and one.rows >= RARE_BELOW][:1]
    if (statements := label_set.summary()["statements"]) is None:
        return Assessment("unmeasured", confused, weak)
    if statements["stated"] >= _OFTEN and (statements["blamed"] or 0) <= _SELDOM_BLAMED:
        return Assessment("high", confused, weak)
    return Assessment("fair" if statements["stated"] >= _SOMETIMES else "low", confused, weak)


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
