"""`evaluate`: how right and how calibrated a datastore's explanations are on labelled rows."""

import logging
from collections import Counter, defaultdict
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.stream import Batch, Reasons, TableStream, open_explainer
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.datastore.voting.row_votes import prediction_sets
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.options import EvaluateOptions, Location, with_options
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.labels import held_by, probability_of
from knn_pipeline.scoring.quality import Scored, calibration_gaps, mean_interval, mean_of
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)

_EFFECTS = ("stated", "stated_right", "blamed", "first_reason_accuracy", "against_prediction", "presence_ece")


@with_options
def evaluate(
    data: Data, *, datastore: Datastore | Location, **options: Unpack[EvaluateOptions]
) -> dict[str, dict[str, Any]]:
    """Score explanations against a table's own labels, for each label set whose column it has.

    Stored rows with an input's own text or group are left out of its neighbours, and counted. Columns default to
    those of the build.

    Returns:
        Per label set: `accuracy`, `ece`, `brier`, `log_loss` and `agreement`; their 95% `intervals`; the `baseline`
        that ignores the input; `ece_if_calibrated`; the `reliability` table; `prediction_sets`; the share with
        `low_support`; and counts of the `rows` scored and of those that were set apart. `effects` is None with
        `evidence="none"`, which runs the model only once on each row. Otherwise it holds these, with their `intervals`:

        - `stated`: of the rows with a reason that the datastore knows, the share whose `because` is not empty.
        - `stated_right`: of all rows whose `because` is not empty, the share in which it has only their own reasons.
        - `blamed`: of the rows with the null label or only unknown ones, the share whose `because` is not empty.
        - `first_reason_accuracy`: of the rows with a reason, the share that hold `because[0]`, or else `effects[0]`.
        - `against_prediction`, `presence_f1` (the micro average at a presence of 0.5) and `presence_ece`.

        A share of no rows is None. Rows whose target is not predicted have no `because`, so the first three omit them.
    """
    explainer = open_explainer(datastore, options)
    names = [label_set.name for label_set in explainer.contents.choose(options["label_sets"])]
    required = names if options["label_sets"] is not None or len(names) == 1 else []
    stream = TableStream(data, explainer, options, required=required, optional=names)
    tallies = [_Tally(explainer.contents, label_set, options["coverage"]) for label_set in stream.label_sets]
    for batch in stream:
        for i, tally in enumerate(tallies):
            if batch.table.has(tally.label_set.name):
                tally.add(batch, batch.reasons[i])
    results = {tally.label_set.name: tally.summary(options["seed"]) for tally in tallies if tally.scored}
    if not results:
        raise DataError(
            f"Expected rows with a label in one of the columns {names} and with neighbours outside their own group, "
            "but found none. To explain rows that have no labels, use `knn-explain report` or `explain --input`."
        )
    if missing := [name for name in names if name not in results]:
        logger.warning("The table has no labels for %s, so there are no figures for them.", missing)
    return results


class _Tally:
    """What one label set has seen of the table so far: counts, and for each figure one value a scored row."""

    def __init__(self, contents: DatastoreContents, label_set: LabelSet, coverage: float) -> None:
        self.label_set, self.scored, self._coverage = label_set, list[Scored](), coverage
        self._answers, labels = contents.rows.answers, label_set.labels
        self._merger, self._stored = LabelMerger(label_set.name, labels.names), label_set.identity[labels.labelled]
        self._simulator = self._answers.simulator(labels, labels.labelled)
        self._counts, self._values = Counter[str](), defaultdict[str, list[NDArray[Any]]](list)

    def add(self, batch: Batch, reasons: Reasons) -> None:
        label_set, votes = self.label_set, reasons.votes
        gold = label_set.labels.encode(self._merger(batch.labels(label_set.name, batch.stream.columns.label_separator)))
        labelled, reached = gold[:, 0] >= 0, np.isfinite(votes.distance)
        used, left_out = labelled & reached, self._stored.count_matches(batch.identity)[labelled]
        counts = {
            "unlabelled_rows": ~labelled,
            "rows_without_neighbors": labelled & ~reached,
            "rows_with_unknown_labels": used & (gold == len(label_set.labels.names)).any(axis=1),
            "rows_with_own_rows": left_out > 0,
            "own_rows_left_out": left_out,
        }
        self._counts.update({name: int(np.sum(count)) for name, count in counts.items()})
        if not used.any():
            return
        values = {} if reasons.weighing is None else _effect_outcomes(reasons.weighing, gold)
        if votes.support is not None:
            values["low_support"] = votes.support < LOW_SUPPORT
        if (sets := prediction_sets(label_set, votes, self._coverage)) is not None:
            values |= {"coverage": probability_of(sets / 1, gold).max(axis=1), "mean_size": sets.sum(axis=1)}
        for name, column in values.items():
            self._values[name].append(column[used])
        self.scored.append(
            Scored.of(
                votes.probabilities[used],
                gold[used],
                frequencies=label_set.labels.frequencies,
                groups=batch.identity.groups[used],
                simulator=self._simulator,
                answers=self._answers.encode(batch.stream.encoder.predictions(batch.encoded).names)[used],
            )
        )

    def summary(self, seed: int) -> dict[str, Any]:
        self._merger.notify()
        scored, values = Scored.joined(self.scored), {name: np.concatenate(one) for name, one in self._values.items()}
        means, effects, sets = {name: mean_of(column) for name, column in values.items()}, None, None
        if "coverage" in means:
            sets = {"target": self._coverage, "coverage": means["coverage"], "mean_size": means["mean_size"]}
        if "stated" in means:
            hits, counts = values["f1_hits"], values["f1_counts"]
            intervals = {name: mean_interval(values[name], scored.groups, seed) for name in _EFFECTS}
            intervals["presence_f1"] = mean_interval(hits, scored.groups, seed, counts=counts)
            effects = {name: means[name] for name in _EFFECTS} | {
                "presence_f1": float(hits.sum() / counts.sum()) if counts.any() else 1.0,
                "intervals": {name: ends for name, ends in intervals.items() if ends},
            }
        others = {"effects": effects, "prediction_sets": sets, "low_support": means.get("low_support")}
        return scored.summary(seed=seed) | others | self._counts


def _effect_outcomes(weighing: Weighing, gold: Ids) -> dict[str, NDArray[Any]]:
    """What each row adds to each figure of the effects, or NaN where it does not count. `gold` has padded label ids."""
    reasons = np.arange(weighing.presence.shape[1]) != weighing.null
    held, presence = held_by(gold, len(reasons))[:, reasons], weighing.presence[:, reasons]
    known, stated, present = held.any(axis=1), weighing.decided_by >= 0, presence > 0.5
    has_reason = ((gold >= 0) & (gold != weighing.null)).any(axis=1)
    first = np.where(stated, weighing.decided_by, weighing.first)
    all_right = [set(because) <= set(own) for because, own in zip(weighing.because, gold.tolist(), strict=True)]
    return {
        "stated": np.where(known & weighing.predicted, stated, np.nan),
        "stated_right": np.where(stated, all_right, np.nan),
        "blamed": np.where(~known & weighing.predicted, stated, np.nan),
        "first_reason_accuracy": np.where(has_reason, (first >= 0) & (gold == first[:, None]).any(axis=1), np.nan),
        "against_prediction": weighing.against,
        "presence_ece": calibration_gaps(presence, held) / max(reasons.sum(), 1),
        "f1_hits": 2.0 * (present & held).sum(axis=1),
        "f1_counts": present.sum(axis=1) + held.sum(axis=1),
    }
