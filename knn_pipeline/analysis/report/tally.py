"""What a report remembers of one label set's explanations, in memory that does not grow with the table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from knn_pipeline.analysis.report.examples import EXAMPLES, Best, example
from knn_pipeline.analysis.report.findings import Cause, Search
from knn_pipeline.analysis.report.gaps import Gaps
from knn_pipeline.analysis.report.results import (
    Breakdown,
    Coverage,
    ErrorKind,
    Example,
    Finding,
    LabelSetReport,
    Ranking,
    Reason,
)
from knn_pipeline.analysis.report.sample import Sample
from knn_pipeline.analysis.results import Estimate, change, rate, share, trend
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats

OTHER, BLANK = "(all others)", "(blank)"
MAX_GROUPS = 2_000
KEPT_ERRORS = 500
_REASONS_PER_GROUP = 20
_FEWEST_FOR_EFFECT = 0.5  # A sum of effects over less presence than this would give a wild mean.


class Sums(NamedTuple):
    """Sums over some inputs. `rated_rows` have a probability, and `doubt` is the sum of 1 less that probability."""

    rows: float
    gold_rows: float
    errors: float
    rated_rows: float
    doubt: float

    @staticmethod
    def of_each(batch: Batch) -> Floats:
        """(n, 5): what each input adds to the fields."""
        doubt = batch.predictions.uncertainty
        columns = np.ones(len(doubt)), ~np.isnan(batch.errors), batch.wrong, ~np.isnan(doubt), np.nan_to_num(doubt)
        return np.column_stack(columns).astype(np.float64)

    def error_rate(self, design_effect: float) -> Estimate | None:
        return rate(self.errors, self.gold_rows, design_effect)

    def uncertainty(self, design_effect: float) -> Estimate | None:
        return rate(self.doubt, self.rated_rows, design_effect)

    @property
    def ranking(self) -> Ranking:
        return "error_rate" if self.gold_rows else "uncertainty" if self.rated_rows else "share"


_WIDTH = len(Sums._fields)


class _Breakdowns:
    """For each group of inputs, their `Sums` followed by their summed presences and effects.

    Args:
        names: The fields of `Breakdown` whose values tell the groups apart. Groups past the limit are summed as one.
        fixed: Its fields that all groups share.
    """

    def __init__(self, *names: str, **fixed: str) -> None:
        self._names, self._fixed, self._totals = names, fixed, dict[tuple[str, ...], Floats]()

    def add(self, members: Iterable[tuple[int, tuple[str, ...]]], values: Floats) -> None:
        """`members` pairs rows of `values` with the groups that they are in."""
        rows = defaultdict[tuple[str, ...], set[int]](set)
        for row, key in members:
            key = key if key in self._totals or len(self._totals) < MAX_GROUPS else (OTHER,) * len(key)
            self._totals.setdefault(key, np.zeros(values.shape[1]))
            rows[key].add(row)
        for key, own in rows.items():
            self._totals[key] += values[sorted(own)].sum(axis=0)

    def largest_first(self) -> list[tuple[dict[str, str], Floats]]:
        ordered = sorted(self._totals.items(), key=lambda item: (-item[1][0], item[0]))
        return [(self._fixed | dict(zip(self._names, key, strict=True)), totals) for key, totals in ordered]


class Tally:
    """Running sums by reason, class and slice, a sample of rows, and the best examples so far."""

    sample: Sample

    def __init__(self, label_set: LabelSet, gaps: Gaps, slice_columns: Sequence[str]) -> None:
        self.label_set, self.gaps, self._names = label_set, gaps, label_set.labels.names
        # With 19 calibration rows or fewer no support is under 0.05, and "0% not covered" would mislead.
        self._calibration_rows = len(label_set.calibration.rows) if label_set.calibration else 0
        self.knows_support = 1 / (self._calibration_rows + 1) < LOW_SUPPORT
        self._explained, self._has_classes, self.has_passages = 0, True, False
        self._beats_chance: bool | None = None  # None without passages, or with too few rows to tell.
        self._by_reason, self._by_deciding = np.zeros((2, len(self._names), _WIDTH))
        self._low_by_reason, self._effects = np.zeros((2, len(self._names)))
        self._low = np.zeros(_WIDTH)
        self._predictions, self._cells = _Breakdowns("prediction"), _Breakdowns("gold", "prediction")
        self._slices = {column: _Breakdowns("value", column=column) for column in slice_columns}
        # The inputs most sure to hold a label, by that label and by whether only errors count.
        self._typical = defaultdict[tuple[int, bool], Best[Example]](lambda: Best(EXAMPLES))
        # A sample of the errors, each with its labels' effects.
        self._errors = Best[tuple[Example, dict[int, float]]](KEPT_ERRORS)

    def add(self, batch: Batch, reasons: Reasons) -> None:
        measures, said, forms = Sums.of_each(batch), batch.predictions.names, batch.identity.plain_forms
        presence, support, decided = reasons.presence, reasons.votes.support, reasons.decided_by >= 0
        self.sample = Sample.extended(getattr(self, "sample", None), batch, reasons)
        self._explained += int(reasons.votes.probabilities.any(axis=1).sum())
        self.has_passages, self._has_classes = reasons.weighing is not None, batch.stream.head.kind != "regression"
        self._beats_chance = reasons.weighing.beats_chance if reasons.weighing else None
        self._by_reason += presence.T @ measures
        self._effects += reasons.effects.sum(axis=0)
        np.add.at(self._by_deciding, reasons.decided_by[decided], measures[decided])

        values, gold = np.hstack([measures, presence, reasons.effects]), batch.gold_names
        if self._has_classes:
            self._predictions.add(enumerate(zip(said)), values)
            self._cells.add(((i, (name, said[i])) for i, name in enumerate(gold) if name is not None), values)
        else:  # A regression's predictions are grouped by the side of gold on which they lie.
            sides = np.where(batch.wrong, np.where(batch.misses > 0, "too high", "too low"), "near enough").tolist()
            self._predictions.add(((i, (side,)) for i, side in enumerate(sides) if gold[i] is not None), values)
        for column, groups in self._slices.items():
            cells = enumerate(batch.labels(column, None))
            groups.add(((i, (value,)) for i, cell in cells for value in cell or (BLANK,)), values)

        for label, only_errors in product(np.flatnonzero(presence.any(axis=0)).tolist(), (False, True)):
            # Unanimous votes differ only by rounding errors, so the distance to the neighbours decides their order.
            ranks = [presence[:, label].round(9), -reasons.votes.distance]
            rows = np.flatnonzero((presence[:, label] > 0) & (batch.wrong | (not only_errors)))
            self._typical[label, only_errors].offer(rows, forms, ranks, partial(example, batch, reasons, ranks[0]))
        self._errors.offer(np.flatnonzero(batch.wrong), forms, [scrambled(forms) / 1], partial(_error, batch, reasons))
        # Where support cannot be told, any input may be worth labelling.
        low = support < LOW_SUPPORT if support is not None and self.knows_support else np.ones(len(values), bool)
        self._low += measures[low].sum(axis=0)
        self._low_by_reason += presence[low].sum(axis=0)
        self.gaps.add(batch, reasons, np.flatnonzero(low))

    def summary(self, total: Sums, search: Search) -> LabelSetReport:
        reasons = [self._reason(label, total) for label in range(len(self._names))]
        stated = share(self._by_deciding[:, 0].sum(), total.rows, self.sample.overall_design_effect)
        return LabelSetReport(
            null_label=self.label_set.null_label,
            unexplained=round(total.rows - self._explained),
            reasons=sorted(reasons, key=lambda reason: _rank(reason, total.ranking)),
            predictions=self._breakdowns(self._predictions),
            cells=self._breakdowns(self._cells),
            slices=self._breakdowns(*self._slices.values()),
            coverage=self._coverage(total),
            beats_chance=self._beats_chance,
            stated=stated if self.has_passages else None,
            unexplained_groups=self.gaps.unexplained_groups,
            tested_rows=search.rows,
            tested_errors=search.errors,
            tested=search.tested,
            indistinct=[self._names[label] for label in search.indistinct],
        )

    def finding(self, cause: Cause, total: Sums) -> Finding:
        """Its figures come from all rows with a gold label, like those of the reasons."""
        sample, labels = self.sample.with_gold, cause.hypothesis.labels
        weights, scale = cause.hypothesis.weights(sample), total.gold_rows / len(sample.rows)
        rows, errors = scale * float(weights.sum()), scale * float(weights @ sample.errors)
        if len(labels) == 1 and cause.hypothesis.counted_by == "presence":
            sums = Sums(*self._by_reason[labels[0]])
            rows, errors = sums.gold_rows, sums.errors
        by_row = dict(zip(sample.rows.tolist(), weights.tolist(), strict=True))
        kept = sorted(self._errors.items(), key=lambda one: -by_row.get(one[0].row, 0))
        shares = np.array([by_row.get(one.row, 0) for one, _ in kept])
        effects = np.array([[own.get(label, 0) for label in labels] for _, own in kept])
        means = (shares @ effects / shares.sum()).tolist() if self._has_effects and shares.any() else None
        examples = [
            one.model_copy(update={"score": weight})
            for (one, _), weight in zip(kept[:EXAMPLES], shares.tolist(), strict=False)
            if weight >= shares[0] / 2 > 0
        ]
        if len(examples) < EXAMPLES and len(labels) == 1:  # The sample of errors holds too few with this reason.
            examples = self._typical[labels[0], True].items()
        names = [self._names[label] for label in labels]
        return Finding(
            label_set=self.label_set.name,
            labels=names,
            counted_by=cause.hypothesis.counted_by,
            rows=rows,
            errors=errors,
            error_rate=share(errors, rows, sample.design_effect(weights, of_errors=True)),
            other_error_rate=share(
                total.errors - errors, total.gold_rows - rows, sample.design_effect(1 - weights, of_errors=True)
            ),
            p_value=cause.p_value,
            effects={} if means is None else dict(zip(names, means, strict=True)),
            commonest_error=_commonest([one for one, _ in kept], shares) if self._has_classes else None,
            confused_with=[self._names[label] for label in cause.confused_with],
            examples=examples,
        )

    @property
    def _has_effects(self) -> bool:
        return self.has_passages and self._beats_chance is not False

    def _reason(self, label: int, total: Sums) -> Reason:
        sums, deciding, sample = Sums(*self._by_reason[label]), Sums(*self._by_deciding[label]), self.sample
        weights = sample.presence_of(label) if sample.has_units else None
        error_rate = sums.error_rate(sample.design_effect(weights, of_errors=True))
        uncertainty = sums.uncertainty(sample.design_effect(weights))
        ranked = error_rate if total.gold_rows else uncertainty
        base = total.errors / total.gold_rows if total.gold_rows else total.doubt / max(total.rated_rows, 1)
        has_effect = self._has_effects and self._names[label] != self.label_set.null_label
        return Reason(
            label=self._names[label],
            rows=sums.rows,
            share=share(sums.rows, total.rows, sample.overall_design_effect),
            gold_rows=sums.gold_rows,
            errors=sums.errors if total.gold_rows else None,
            error_rate=error_rate,
            uncertainty=uncertainty,
            trend=trend(ranked.low - base, ranked.high - base) if ranked else None,
            low_support=self._low_by_reason[label] / sums.rows if self.knows_support and sums.rows > 0 else None,
            decides=share(deciding.rows, total.rows, sample.overall_design_effect) if has_effect else None,
            decided_errors=deciding.errors if has_effect and total.gold_rows else None,
            effect=self._effects[label] / sums.rows if has_effect and sums.rows >= _FEWEST_FOR_EFFECT else None,
            typical=self._typical[label, False].items(),
            typical_errors=self._typical[label, True].items(),
        )

    def _breakdowns(self, *kinds: _Breakdowns) -> list[Breakdown]:
        return [self._breakdown(*group) for kind in kinds for group in kind.largest_first()]

    def _breakdown(self, key: dict[str, str], totals: Floats) -> Breakdown:
        sums, (presence, effects) = Sums(*totals[:_WIDTH]), np.split(totals[_WIDTH:], 2)
        factor = self.sample.overall_design_effect
        largest = [label for label in np.argsort(-presence, kind="stable")[:_REASONS_PER_GROUP] if presence[label] > 0]
        return Breakdown(
            **key,
            rows=round(sums.rows),
            errors=round(sums.errors) if sums.gold_rows else None,
            error_rate=sums.error_rate(self.sample.error_design_effect),
            uncertainty=sums.uncertainty(factor),
            reasons={self._names[label]: share(presence[label], sums.rows, factor) for label in largest},
            effects={
                self._names[label]: effects[label] / presence[label]
                for label in largest
                if effects[label] and presence[label] >= _FEWEST_FOR_EFFECT
            },
        )

    def _coverage(self, total: Sums) -> Coverage | None:
        if not self.knows_support:
            return None
        low = Sums(*self._low)
        found = share(low.rows, total.rows, self.sample.overall_design_effect)
        # The threshold for low support comes from the calibration rows, so the expected 5% has an interval too.
        gap = change(rate(LOW_SUPPORT * self._calibration_rows, self._calibration_rows), found)
        return Coverage(
            rows=round(low.rows),
            share=found,
            expected=LOW_SUPPORT,
            trend=gap.trend,
            error_rate=low.error_rate(self.sample.error_design_effect),
            groups=self.gaps.uncovered_groups(low.rows),
        )


def _error(batch: Batch, reasons: Reasons, i: int) -> tuple[Example, dict[int, float]]:
    """Effects are for the wrong answer, and so against an output that was not predicted."""
    own = reasons.effects[i] * (1 if reasons.weighing is None or reasons.weighing.predicted[i] else -1)
    return example(batch, reasons, batch.errors, i), {label: own[label] for label in np.flatnonzero(own).tolist()}


def _commonest(errors: Sequence[Example], weights: Floats) -> ErrorKind | None:
    kinds: dict[tuple[str, str], float] = defaultdict(float)
    for one, weight in zip(errors, weights.tolist(), strict=True):
        kinds[str(one.gold), one.prediction] += weight
    if not weights.any():
        return None
    gold, prediction = max(kinds, key=kinds.__getitem__)
    return ErrorKind(gold=gold, prediction=prediction, share=min(kinds[gold, prediction] / weights.sum(), 1))


def _rank(reason: Reason, by: Ranking) -> tuple[float, float]:
    # Reasons rank by their interval's lower end, so that one error in two rows does not outrank 400 in 1,000.
    estimate = getattr(reason, by)
    return (-round(estimate.low, 12), -reason.rows) if estimate else (1.0, -reason.rows)
