"""Labels, a temperature and calibrated presences for encoded passages, each judged on rows that were held out."""

from dataclasses import replace

import numpy as np

from knn_pipeline.datastore.building.tuning import distance_scale
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.passages import LabelledPassages, Passages, Presence
from knn_pipeline.datastore.voting.inference import infer_labels
from knn_pipeline.datastore.voting.passage_votes import null_of, tally
from knn_pipeline.datastore.voting.presence import FEWEST_ROWS, any_passage, fit_presence, held_by
from knn_pipeline.scoring.conformal import mean_distance
from knn_pipeline.scoring.vote import Floats, Ids, neighbor_weights

K = 32
_FOLDS = 4
_ENOUGH_HELD_OUT_ROWS = 1_000
_TEMPERATURES = (0.125, 0.25, 0.5, 1.0, 2.0)


def label_passages(passages: Passages, label_set: LabelSet, contents: DatastoreContents) -> LabelledPassages | None:
    """None if there are too few rows or groups to hold any out."""
    labels, rows = label_set.labels, contents.rows.positions(passages.ids)
    units = np.unique(scrambled(label_set.identity.units[rows], contents.info.seed), return_inverse=True)[1]
    if len(np.unique(rows)) < FEWEST_ROWS or units.max() < _FOLDS or len(labels.names) < 2:
        return None
    trials, held_out = list[tuple[LabelledPassages, Neighbors]](), np.empty(0, np.int64)
    for fold in range(_FOLDS):
        if len(np.unique(rows[held_out])) < _ENOUGH_HELD_OUT_ROWS:
            asked = units % _FOLDS == fold
            others = _inferred(passages.select(~asked), rows[~asked], label_set)
            search = ExactSearch(Keys([others.points]))
            trials.append((others, search.search(others.project(passages.keys[asked]), K, settle=False)))
            held_out = np.concatenate([held_out, np.flatnonzero(asked)])

    asked_rows, owners = np.unique(rows[held_out], return_inverse=True)
    held = held_by(labels.ids[asked_rows], len(labels.names))

    def votes(temperature: float) -> Floats:
        parts = [
            tally(label_set, one, found.rows, neighbor_weights(found.distances, temperature)) for one, found in trials
        ]
        return any_passage(np.concatenate(parts), owners, len(asked_rows), null_of(label_set))

    scale = distance_scale(trials[0][1].distances)
    temperature = min((scale * t for t in _TEMPERATURES), key=lambda t: float(np.square(votes(t) - held).sum()))
    return replace(
        _inferred(passages, rows, label_set),
        temperature=float(f"{temperature:.3g}"),
        presence=fit_presence(votes(temperature), held, label_set.identity.units[asked_rows]),
        distances=np.concatenate([mean_distance(found.distances) for _, found in trials]),
    )


def _inferred(passages: Passages, rows: Ids, label_set: LabelSet) -> LabelledPassages:
    """Not yet tuned or calibrated."""
    labels, count = label_set.labels, len(label_set.labels.names)
    probe, shares = infer_labels(passages.keys, rows, labels.ids[rows], count, null_of(label_set))
    return LabelledPassages(
        encoded=passages,
        rows=rows,
        shares=shares,
        probe=probe,
        k=K,
        temperature=1.0,
        presence=Presence(np.ones(count), np.zeros(count)),
        distances=np.empty(0),
    )
