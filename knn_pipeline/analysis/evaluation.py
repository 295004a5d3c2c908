"""How right and how calibrated a datastore's explanations are on labelled rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from knn_pipeline.analysis.effect_quality import EffectOutcomes, effect_figures
from knn_pipeline.building.reading import TableBatch, overridden, read_batches
from knn_pipeline.datastore import Datastore, Location
from knn_pipeline.encoder import Encoded
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import WINDOW, Explainer, Options
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.progress import progress
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.labels import probability_of
from knn_pipeline.scoring.quality import Scored
from knn_pipeline.storage.contents import LabelSet
from knn_pipeline.tables import Data, LabelMerger
from knn_pipeline.types import DeviceLike, ModelLike, Precision, TokenizerLike
from knn_pipeline.voting.row_votes import prediction_sets

logger = logging.getLogger(__name__)


def evaluate(
    data: Data,
    *,
    datastore: Datastore | Location,
    label_sets: Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    group_column: str | None = None,
    label_separator: str | None = None,
    k: int | None = None,
    temperature: float | None = None,
    coverage: float = 0.9,
    precision: Precision = "exact",
    evidence: Literal["passages", "none"] = "passages",
    model: "ModelLike | None" = None,
    tokenizer: TokenizerLike = None,
    device: DeviceLike = None,
    seed: int = 0,
) -> dict[str, dict[str, Any]]:
    """Score explanations against a table's own labels, for each label set whose column it has.

    Stored rows with an input's own text or group are left out of its neighbours, and counted. Columns default to
    those of the build.

    Returns:
        Per label set: `accuracy`, `ece`, `brier`, `log_loss` and `agreement`; their 95% `intervals`; the `baseline`
        that ignores the input; `ece_if_calibrated`; the `reliability` table; `prediction_sets`; the share with
        `low_support`; and counts of the `rows` scored and of those that were set apart. `effects` holds
        `first_reason_accuracy`, `against_prediction`, `presence_f1` and `presence_ece`, with their `intervals`. It is
        None with `evidence="none"`, which runs the model only once on each row.
    """
    options = Options(evidence=evidence, k=k, temperature=temperature, coverage=coverage, precision=precision)
    explainer = Explainer.open(datastore, model=model, tokenizer=tokenizer, device=device)
    chosen = explainer.contents.choose(label_sets)
    columns, required = overridden(
        explainer.contents.info.columns,
        text=text_column,
        text_pair=text_pair_column,
        group=group_column,
        label_separator=label_separator,
    )
    names = [label_set.name for label_set in chosen]
    required += names if label_sets is not None or len(names) == 1 else []
    tallies = [_Tally(explainer, label_set, options, columns.label_separator) for label_set in chosen]
    with progress("Evaluating") as advance:
        for batch in read_batches(data, columns, required=required, optional=names, batch_rows=WINDOW):
            present = [tally for tally in tallies if batch.table.has(tally.label_set.name)]
            if present and batch.inputs:
                sets, weighings = [tally.label_set for tally in present], {}
                encoded = explainer.encode(batch.inputs, sets, precision=precision)
                if evidence != "none":
                    weighings = explainer.weigh(batch.inputs, encoded, sets, own=batch.identity, precision=precision)
                for tally in present:
                    tally.count(batch, encoded, weighings.get(tally.label_set.name))
            advance(len(batch.table))
    results = {tally.label_set.name: tally.summary(seed) for tally in tallies if tally.scored}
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

    explainer: Explainer
    label_set: LabelSet
    options: Options
    separator: str | None
    scored: list[Scored] = field(default_factory=list)
    weighed: list[EffectOutcomes] = field(default_factory=list)
    sums: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        labels = self.label_set.labels
        self._merger = LabelMerger(self.label_set.name, labels.names)
        self._simulator = self.explainer.contents.rows.answers.simulator(labels, labels.labelled)
        self._stored = self.label_set.identity[labels.labelled]

    def count(self, batch: TableBatch, encoded: Encoded, weighing: Weighing | None) -> None:
        label_set, options, rows = self.label_set, self.options, self.explainer.contents.rows
        gold = label_set.labels.encode(self._merger(batch.labels(label_set.name, self.separator)))
        votes = self.explainer.vote(
            label_set, encoded, own=batch.identity, k=options.k, temperature=options.temperature
        )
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
        if (sets := prediction_sets(label_set, votes, options.coverage)) is not None:
            self._add(set_sizes=sets[used], covered=probability_of(sets[used].astype(float), gold[used]).any(axis=1))
        if weighing is not None:
            self.weighed.append(EffectOutcomes.of(weighing, gold, batch.identity.groups, used))
        self.scored.append(
            Scored.of(
                votes.probabilities[used],
                gold[used],
                frequencies=label_set.labels.frequencies,
                groups=batch.identity.groups[used],
                simulator=self._simulator,
                answers=rows.answers.encode(self.explainer.encoder.head.predictions(encoded).names)[used],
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
            sets = {"target": self.options.coverage, "coverage": means["covered"], "mean_size": means["set_sizes"]}
        effects = effect_figures(self.weighed, seed=seed) if self.weighed else None
        return figures | {"effects": effects, "prediction_sets": sets, "low_support": means.get("low_support")} | sums

    def _add(self, **counts: Any) -> None:
        for name, count in counts.items():
            self.sums[name] = self.sums.get(name, 0) + int(np.sum(count))
