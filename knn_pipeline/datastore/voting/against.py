"""Which reasons go with which of the model's answers, on the stored rows."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.rows import Answers
from knn_pipeline.scoring.vote import normalised

_SIGNIFICANCE = 0.05
_MOST_SHARE = 1 / 3
_MOST_RATIO = 0.7
_UNSEEN_SHARE, _ROWS_TO_SEE = 0.02, 50
_MOST_ANSWERS = 2_000
_TABLES: WeakKeyDictionary[LabelSet, NDArray[np.bool_]] = WeakKeyDictionary()


def opposed_reasons(label_set: LabelSet, answers: Answers, predictions: Sequence[str]) -> NDArray[np.bool_]:
    """(inputs, labels): whether each reason goes with another answer than the one that the input got."""
    if not 0 < len(answers.names) <= _MOST_ANSWERS:
        return np.zeros((len(predictions), len(label_set.labels.names)), bool)
    if label_set not in _TABLES:
        is_reason = [name != label_set.null_label for name in label_set.labels.names]
        _TABLES[label_set] = _table(label_set, answers).T & is_reason
    return _TABLES[label_set][answers.encode(predictions)]


def _table(label_set: LabelSet, answers: Answers) -> NDArray[np.bool_]:
    """(labels, answers + 1), with the last column for an answer that no stored row got.

    A label goes with a class if its rows get some answer more often than the rest do, beyond chance. It then goes
    against the answers that its rows get seldom, and more seldom than the rest do. And every label goes against an
    answer that next to no stored row got.
    """
    labels, width = label_set.labels, len(answers.names) + 1
    rows = labels.labelled[answers.ids[labels.labelled] >= 0]
    rows = rows[np.unique(label_set.identity.plain_forms[rows], return_index=True)[1]]
    cells, slots = np.nonzero(labels.ids[rows] >= 0)
    counts = np.zeros((len(labels.names), width), np.int64)
    np.add.at(counts, (labels.ids[rows][cells, slots], answers.ids[rows][cells]), 1)
    sizes, totals = counts.sum(axis=1, keepdims=True), np.bincount(answers.ids[rows], minlength=width)
    shares, overall = normalised(counts.astype(np.float64)), normalised(totals.astype(np.float64))
    chance = np.ones(counts.shape)
    label, answer = np.nonzero(shares > overall)
    chance[label, answer] = bdtrc(counts[label, answer] - 1, sizes[label, 0], overall[answer])
    linked = chance.min(axis=1, keepdims=True) < _SIGNIFICANCE / (
        len(counts) * max(1, int(np.count_nonzero(totals)) - 1)
    )
    seldom = (shares <= _MOST_SHARE) & (shares < shares.max(axis=1, keepdims=True) / 2)
    unseen = (overall < _UNSEEN_SHARE) & (overall.max() > 1 - _UNSEEN_SHARE) & (len(rows) >= _ROWS_TO_SEE)
    return np.asarray(seldom & (linked & (shares <= _MOST_RATIO * overall) | unseen))
