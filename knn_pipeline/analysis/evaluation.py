"""`evaluate`: how right and how calibrated a datastore's explanations are on labelled rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.stream import Batch, Reasons, TableStream, open_explainer
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.datastore.voting.row_votes import prediction_sets
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.options import EvaluateOptions, Location, with_options
from knn_pipeline.scoring.bootstrap import interval, mean_interval
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.labels import held_by, probability_of
from knn_pipeline.scoring.quality import Scored
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)

_EDGES = np.arange(1, 10) / 10
_SHARES = ("stated", "stated_right", "blamed", "first_reason_accuracy")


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
        `low_support`; and counts of the `rows` scored and of those that were set apart. `effects` holds
        `stated`, `stated_right`, `blamed`, `first_reason_accuracy`, `against_prediction`, `presence_f1` and
        `presence_ece`, with their `intervals`. It is None with `evidence="none"`, which runs the model only once on
        each row.
    """
    explainer = open_explainer(datastore, options)
    names = [label_set.name for label_set in explainer.contents.choose(options["label_sets"])]
    required = names if options["label_sets"] is not None or len(names) == 1 else []
    stream = TableStream(data, explainer, options, required=required, optional=names)
    tallies = [_Tally(explainer.contents, label_set, options["coverage"]) for label_set in stream.label_sets]
    for batch in stream:
        for i, tally in enumerate(tallies):
            if batch.table.has(tally.label_set.name):
                tally.count(batch, batch.reasons[i], stream.columns.label_separator)
    results = {tally.label_set.name: tally.summary(options["seed"]) for tally in tallies if tally.scored}
    if not results:
        raise DataError(
            f"Expected rows with a label in one of the columns {names} and with neighbours outside their own group, "
            "but found none. To explain rows that have no labels, use `knn-explain report` or `explain --input`."
        )
    if missing := [name for name in names if name not in results]:
        logger.warning("The table has no labels for %s, so there are no figures for them.", missing)
    return results


@dataclass
class _Tally:
    """What one label set has seen of the table so far."""

    contents: DatastoreContents
    label_set: LabelSet
    coverage: float
    scored: list[Scored] = field(default_factory=list)
    weighed: list["EffectOutcomes"] = field(default_factory=list)
    sums: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        labels = self.label_set.labels
        self._merger = LabelMerger(self.label_set.name, labels.names)
        self._simulator = self.contents.rows.answers.simulator(labels, labels.labelled)
        self._stored = self.label_set.identity[labels.labelled]

    def count(self, batch: Batch, reasons: Reasons, separator: str | None) -> None:
        label_set, votes, weighing = self.label_set, reasons.votes, reasons.weighing
        gold = label_set.labels.encode(self._merger(batch.labels(label_set.name, separator)))
        labelled, reached = gold[:, 0] >= 0, np.isfinite(votes.distance)
        used = labelled & reached
        left_out = self._stored.count_matches(batch.identity)[labelled]
        self._add(
            unlabelled_rows=~labelled,
            rows_without_neighbors=labelled & ~reached,
            rows_with_unknown_labels=used & (gold == len(label_set.labels.names)).any(axis=1),
            rows_with_own_rows=left_out > 0,
            own_rows_left_out=left_out,
        )
        if not used.any():
            return
        if votes.support is not None:
            self._add(low_support=votes.support[used] < LOW_SUPPORT)
        if (sets := prediction_sets(label_set, votes, self.coverage)) is not None:
            self._add(set_sizes=sets[used], covered=probability_of(sets[used].astype(float), gold[used]).any(axis=1))
        if weighing is not None:
            self.weighed.append(EffectOutcomes.of(weighing, gold, batch.identity.groups, used))
        said = batch.stream.encoder.head.predictions(batch.encoded)
        self.scored.append(
            Scored.of(
                votes.probabilities[used],
                gold[used],
                frequencies=label_set.labels.frequencies,
                groups=batch.identity.groups[used],
                simulator=self._simulator,
                answers=self.contents.rows.answers.encode(said.names)[used],
            )
        )

    def summary(self, seed: int) -> dict[str, Any]:
        self._merger.notify()
        figures, sums = Scored.joined(self.scored).summary(seed=seed), dict(self.sums)
        means = {
            name: sums.pop(name) / figures["rows"] for name in ("low_support", "covered", "set_sizes") if name in sums
        }
        sets = None
        if "covered" in means:
            sets = {"target": self.coverage, "coverage": means["covered"], "mean_size": means["set_sizes"]}
        effects = effect_figures(self.weighed, seed=seed) if self.weighed else None
        return figures | {"effects": effects, "prediction_sets": sets, "low_support": means.get("low_support")} | sums

    def _add(self, **counts: Any) -> None:
        for name, count in counts.items():
            self.sums[name] = self.sums.get(name, 0) + int(np.sum(count))


class EffectFigures(TypedDict):
    """A share of no rows is None. Rows whose target is not predicted have no `because`, and are not in the first three.

    Attributes:
        stated: Of the rows with a reason that the datastore knows, the share whose `because` is not empty.
        stated_right: Of all rows whose `because` is not empty, the share in which it has only the row's own reasons.
        blamed: Of the rows with the null label or only unknown ones, the share whose `because` is not empty.
        first_reason_accuracy: Of the rows with a reason, the share that hold the first of `because` or, where that is
            empty, the candidate with the largest effect.
    """

    stated: float | None
    stated_right: float | None
    blamed: float | None
    first_reason_accuracy: float | None
    against_prediction: float
    presence_f1: float
    presence_ece: float
    intervals: dict[str, list[float]]


class EffectOutcomes(NamedTuple):
    """One entry for each row.

    Attributes:
        shares: (n, 4): 1 or 0 for each of `_SHARES`, or NaN where the row does not count for it.
        counts: (n, 2): twice its reasons with a presence over 0.5, and the number of all such and of its reasons.
        gaps: (n, 10): in each bin of presence, the presences less the reasons held, as a mean over the reasons.
    """

    shares: Floats
    against: Floats
    counts: Floats
    gaps: Floats
    groups: Ids

    @classmethod
    def of(cls, weighing: Weighing, gold: Ids, groups: Ids, used: NDArray[np.bool_]) -> "EffectOutcomes":
        """For the `used` rows, whose padded label ids are in `gold`."""
        reasons = np.arange(weighing.presence.shape[1]) != weighing.null
        held, presence = held_by(gold, len(reasons))[:, reasons], weighing.presence[:, reasons]
        said, gaps = presence > 0.5, np.zeros((len(gold), len(_EDGES) + 1))
        np.add.at(gaps, (np.arange(len(gold))[:, None], np.searchsorted(_EDGES, presence)), presence - held)
        has_reason = ((gold >= 0) & (gold != weighing.null)).any(axis=1)
        known, stated = held.any(axis=1), weighing.decided_by >= 0
        first = np.where(stated, weighing.decided_by, weighing.first)
        all_right = [set(because) <= set(own) for because, own in zip(weighing.because, gold.tolist(), strict=True)]
        shares = np.where(
            [known & weighing.predicted, stated, ~known & weighing.predicted, has_reason],
            np.array([stated, all_right, stated, (first >= 0) & (gold == first[:, None]).any(axis=1)]),
            np.nan,
        )
        counts = np.stack([2.0 * (said & held).sum(axis=1), said.sum(axis=1) + held.sum(axis=1)], axis=1)
        return cls(
            shares.T[used],
            weighing.against[used].astype(np.float64),
            counts[used],
            gaps[used] / max(reasons.sum(), 1),
            groups[used],
        )


def effect_figures(parts: Sequence[EffectOutcomes], *, seed: int) -> EffectFigures:
    """F1 is the micro average at a presence of 0.5, and ECE is over every pair of a row and a reason."""
    shares, against, counts, gaps, groups = map(np.concatenate, zip(*parts, strict=True))
    count, everything = len(groups), np.arange(len(groups))

    def f1(rows: Ids) -> float:
        found, total = counts[rows].sum(axis=0)
        return float(found / total) if total else 1.0

    def ece(rows: Ids) -> float:
        return float(np.abs(gaps[rows].mean(axis=0)).sum())

    # F1 is a ratio of sums. Where every row is right its bootstrap has no width, and the rows' own interval stands in.
    low, high = interval(f1, count, groups=groups, seed=seed)
    intervals = {
        "against_prediction": mean_interval(against, groups=groups, seed=seed),
        "presence_f1": (low, high) if low < high else mean_interval(np.full(count, low), groups=groups, seed=seed),
        "presence_ece": interval(ece, count, groups=groups, seed=seed),
    }
    means = {}
    for name, values in zip(_SHARES, shares.T, strict=True):
        if (judged := ~np.isnan(values)).any():
            means[name] = float(values[judged].mean())
            intervals[name] = mean_interval(values[judged], groups=groups[judged], seed=seed)
    return {
        "stated": means.get("stated"),
        "stated_right": means.get("stated_right"),
        "blamed": means.get("blamed"),
        "first_reason_accuracy": means.get("first_reason_accuracy"),
        "against_prediction": float(against.mean()),
        "presence_f1": f1(everything),
        "presence_ece": ece(everything),
        "intervals": {name: list(bounds) for name, bounds in intervals.items()},
    }
