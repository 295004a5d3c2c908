"""Which reasons go with which of the model's answers, on the stored rows."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.rows import Answers
from knn_pipeline.models.interface import Predictor
from knn_pipeline.scoring.vote import Ids, normalised
from knn_pipeline.types import TextInput

_SIGNIFICANCE = 0.05
_MOST_SHARE = 1 / 3
_MOST_RATIO = 0.7
_UNSEEN_SHARE, _ROWS_TO_SEE = 0.02, 50
_MOST_ANSWERS, _MOST_NAMES = 2_000, 100
_NAMED_RATIO = 3
_TABLES: WeakKeyDictionary[LabelSet, NDArray[np.bool_]] = WeakKeyDictionary()


def opposed_reasons(
    label_set: LabelSet,
    contents: DatastoreContents,
    model: Predictor,
    predictions: Sequence[str],
    targets: Sequence[str],
) -> NDArray[np.bool_]:
    """(inputs, labels): whether each reason goes with another answer than the one that the input got.

    A multi-label head answers for each output on its own, so there only each input's target output counts.
    """
    answers, names = contents.rows.answers, label_set.labels.names
    if not 0 < len(answers.names) <= _MOST_ANSWERS:
        return np.zeros((len(predictions), len(names)), bool)
    is_reason = np.arange(len(names)) != label_set.null
    if model.head.kind == "sigmoid" and len(model.head.names) > 1:
        tables = {}
        for target in set(targets):
            held = np.array([target in name.split(" + ") for name in answers.names], np.int64)
            whether = Answers(("no", "yes"), np.where(answers.ids >= 0, held[answers.ids], -1))
            tables[target] = _table(label_set, whether, np.full(len(names), -1))[:, 1] & is_reason
        return np.array([tables[target] for target in targets], bool).reshape(len(targets), len(names))
    if label_set not in _TABLES:
        of_names = np.full(len(names), -1)
        if len(names) <= _MOST_NAMES and contents.info.columns.text_pair is None and model.head.kind == "softmax":
            said = model.predictions(model.predict([TextInput(name.replace("_", " ")) for name in names]))
            of_names = answers.encode(said.names)
        _TABLES[label_set] = _table(label_set, answers, of_names).T & is_reason
    return _TABLES[label_set][answers.encode(predictions)]


def _table(label_set: LabelSet, answers: Answers, of_names: Ids) -> NDArray[np.bool_]:
    """(labels, answers + 1), with the last column for an answer that no stored row got.

    A label goes with a class if its rows get some answer more often than the rest do, beyond chance. It then goes
    against the answers that its rows get seldom, and more seldom than the rest do. And every label goes against an
    answer that next to no stored row got.

    That misses a reason that the model misreads half of the time. So a label also goes against all answers but the
    one that its name gets (`of_names`), if its rows get that one far more often than rows of the other labels do.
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
    opposed = seldom & (linked & (shares <= _MOST_RATIO * overall) | unseen)
    reasons = np.arange(len(counts)) != label_set.null
    for reason in np.flatnonzero(reasons & (of_names >= 0) & (of_names < width - 1)):
        own, others = of_names[reason], counts[reasons & (of_names != of_names[reason])]
        usual = (others[:, own].sum() + 1) / (others.sum() + 2)
        by_chance = bdtrc(counts[reason, own] - 1, sizes[reason, 0], usual)
        if shares[reason, own] >= _NAMED_RATIO * usual and by_chance < _SIGNIFICANCE / len(counts) ** 2:
            opposed[reason] = np.arange(width) != own
    return np.asarray(opposed)
