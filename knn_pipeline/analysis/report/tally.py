"""What a report remembers of one label set's explanations, in memory that does not grow with the table."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from knn_pipeline.analysis.rates import change, rate, trend
from knn_pipeline.analysis.report.examples import EXAMPLES, Best, TypicalInputs, UncoveredSample, example
from knn_pipeline.analysis.report.findings import Cause, Search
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
from knn_pipeline.analysis.report.unexplained import UnexplainedSample
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats

Key = TypeVar("Key", bound=Hashable)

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


class SumsByKey(Generic[Key]):
    """Per key, its inputs' `Sums` followed by their summed presences and effects. Keys past the limit share `other`."""

    def __init__(self, other: Key) -> None:
        self._other = other
        self._totals: dict[Key, Floats] = {}

    def add(self, keys: Iterable[Iterable[Key]], values: Floats) -> None:
        """Add each row of `values` to each of its keys."""
        members: dict[Key, list[int]] = defaultdict(list)
        for row, own in enumerate(keys):
            for key in dict.fromkeys(self._admit(key, values.shape[1]) for key in own):
                members[key].append(row)
        for key, rows in members.items():
            self._totals[key] += values[rows].sum(axis=0)

    def largest_first(self) -> list[tuple[Key, Floats]]:
        return sorted(self._totals.items(), key=lambda item: (-item[1][0], str(item[0])))

    def _admit(self, key: Key, width: int) -> Key:
        if key not in self._totals:
            key = key if len(self._totals) < MAX_GROUPS else self._other
            self._totals.setdefault(key, np.zeros(width))
        return key


class _KeptError(NamedTuple):
    example: Example
    effects: dict[int, float]


class Tally:
    """Running sums by reason, class and slice, a sample of rows, and the best examples so far."""

    sample: Sample

    def __init__(self, label_set: LabelSet, *, seed: int) -> None:
        self.label_set = label_set
        self.uncovered, self.unexplained = UncoveredSample(seed), UnexplainedSample(seed)
        self.errors = Best[_KeptError](KEPT_ERRORS)
        # With 19 calibration rows or fewer no support is under 0.05, and "0% not covered" would mislead.
        self._calibration_rows = len(label_set.calibration.rows) if label_set.calibration else 0
        self.knows_support = 1 / (self._calibration_rows + 1) < LOW_SUPPORT
        self._names, self._explained, self._has_classes = label_set.labels.names, 0, True
        self.has_passages = False
        self.beats_chance: bool | None = None  # None without passages, or with too few rows to tell.
        self._by_reason, self._by_deciding = np.zeros((2, len(self._names), _WIDTH))
        self._low_by_reason, self._effects = np.zeros((2, len(self._names)))
        self._low = np.zeros(_WIDTH)
        self._predictions, self._cells = SumsByKey(OTHER), SumsByKey((OTHER, OTHER))
        self._slices: dict[str, SumsByKey[str]] = defaultdict(lambda: SumsByKey(OTHER))
        self._typical, self._typical_errors = TypicalInputs(), TypicalInputs()

    def add(
        self,
        batch: Batch,
        reasons: Reasons,
        slices: Mapping[str, Sequence[tuple[str, ...]]],
        records: Sequence[dict[str, object]],
    ) -> None:
        """For each input, `slices` has its values by slice column, and `records` its row in a sheet to label."""
        measures = Sums.of_each(batch)
        presence, support, decided = reasons.presence, reasons.votes.support, reasons.decided_by >= 0
        new = Sample.of(batch, reasons)
        self.sample = Sample.joined([self.sample, new] if hasattr(self, "sample") else [new])
        self._explained += int(reasons.votes.probabilities.any(axis=1).sum())
        self.has_passages = reasons.weighing is not None
        self.beats_chance = None if reasons.weighing is None else reasons.weighing.beats_chance
        self._by_reason += presence.T @ measures
        self._effects += reasons.effects.sum(axis=0)
        np.add.at(self._by_deciding, reasons.decided_by[decided], measures[decided])

        values = np.hstack([measures, presence, reasons.effects])
        self._predictions.add(([] if said is None else [said] for said in _classes(batch)), values)
        self._has_classes = batch.predictions.head.kind != "regression"
        if self._has_classes:
            cells = zip(batch.gold_names, batch.predictions.names, strict=True)
            self._cells.add(([] if gold is None else [(gold, said)] for gold, said in cells), values)
        for column, cells_of_column in slices.items():
            self._slices[column].add((cell or (BLANK,) for cell in cells_of_column), values)

        everyone, forms = np.ones(len(values), bool), batch.identity.plain_forms
        self._typical.add(batch, reasons, everyone)
        self._typical_errors.add(batch, reasons, batch.wrong)
        self.errors.offer(
            np.flatnonzero(batch.wrong), forms, [scrambled(forms) / 1], lambda i: _kept(batch, reasons, i)
        )
        # Where support cannot be told, any input may be worth labelling.
        low = support < LOW_SUPPORT if support is not None and self.knows_support else everyone
        self._low += measures[low].sum(axis=0)
        self._low_by_reason += presence[low].sum(axis=0)
        self.uncovered.add(batch, reasons, np.flatnonzero(low), records)
        self.unexplained.add(batch, reasons, records)

    def summary(self, total: Sums, search: Search) -> LabelSetReport:
        reasons = [self._reason(label, total) for label in range(len(self._names))]
        stated = _share(self._by_deciding[:, 0].sum(), total.rows, self.sample.overall_design_effect)
        return LabelSetReport(
            null_label=self.label_set.null_label,
            unexplained=round(total.rows - self._explained),
            reasons=sorted(reasons, key=lambda reason: _rank(reason, total.ranking)),
            predictions=[self._breakdown(sums, prediction=key) for key, sums in self._predictions.largest_first()],
            cells=[self._breakdown(sums, gold=key[0], prediction=key[1]) for key, sums in self._cells.largest_first()],
            slices=[
                self._breakdown(sums, column=column, value=key)
                for column, groups in self._slices.items()
                for key, sums in groups.largest_first()
            ],
            coverage=self._coverage(total),
            beats_chance=self.beats_chance,
            stated=stated if self.has_passages else None,
            unexplained_groups=self.unexplained.groups,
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
        kept = sorted(self.errors.items(), key=lambda one: -by_row.get(one.example.row, 0))
        shares = np.array([by_row.get(one.example.row, 0) for one in kept])
        effects = np.array([[one.effects.get(label, 0) for label in labels] for one in kept])
        means = (shares @ effects / shares.sum()).tolist() if self._has_effects and shares.any() else None
        examples = [
            one.example.model_copy(update={"score": share})
            for one, share in zip(kept[:EXAMPLES], shares.tolist(), strict=False)
            if share >= shares[0] / 2 > 0
        ]
        names = [self._names[label] for label in labels]
        return Finding(
            label_set=self.label_set.name,
            labels=names,
            counted_by=cause.hypothesis.counted_by,
            rows=rows,
            errors=errors,
            error_rate=_share(errors, rows, sample.design_effect(weights, of_errors=True)),
            other_error_rate=_share(
                total.errors - errors, total.gold_rows - rows, sample.design_effect(1 - weights, of_errors=True)
            ),
            p_value=cause.p_value,
            effects={} if means is None else dict(zip(names, means, strict=True)),
            commonest_error=_commonest([one.example for one in kept], shares) if self._has_classes else None,
            confused_with=[self._names[label] for label in cause.confused_with],
            examples=examples
            if len(examples) == EXAMPLES or len(labels) > 1
            else self._typical_errors.examples(*labels),
        )

    @property
    def _has_effects(self) -> bool:
        return self.has_passages and self.beats_chance is not False

    def _reason(self, label: int, total: Sums) -> Reason:
        sums, deciding, sample = Sums(*self._by_reason[label]), Sums(*self._by_deciding[label]), self.sample
        weights = sample.presence_of(label) if sample.has_units else None
        error_rate = sums.error_rate(sample.design_effect(weights, of_errors=True))
        uncertainty = sums.uncertainty(sample.design_effect(weights))
        has_effect = self._has_effects and self._names[label] != self.label_set.null_label
        return Reason(
            label=self._names[label],
            rows=sums.rows,
            share=_share(sums.rows, total.rows, sample.overall_design_effect),
            gold_rows=sums.gold_rows,
            errors=sums.errors if total.gold_rows else None,
            error_rate=error_rate,
            uncertainty=uncertainty,
            trend=(
                trend(error_rate, total.errors / total.gold_rows)
                if total.gold_rows
                else trend(uncertainty, total.doubt / max(total.rated_rows, 1))
            ),
            low_support=self._low_by_reason[label] / sums.rows if self.knows_support and sums.rows > 0 else None,
            decides=_share(deciding.rows, total.rows, sample.overall_design_effect) if has_effect else None,
            decided_errors=deciding.errors if has_effect and total.gold_rows else None,
            effect=self._effects[label] / sums.rows if has_effect and sums.rows >= _FEWEST_FOR_EFFECT else None,
            typical=self._typical.examples(label),
            typical_errors=self._typical_errors.examples(label),
        )

    def _breakdown(self, totals: Floats, **key: str) -> Breakdown:
        sums, (presence, effects) = Sums(*totals[:_WIDTH]), np.split(totals[_WIDTH:], 2)
        factor = self.sample.overall_design_effect
        largest = [label for label in np.argsort(-presence, kind="stable")[:_REASONS_PER_GROUP] if presence[label] > 0]
        return Breakdown(
            **key,
            rows=round(sums.rows),
            errors=round(sums.errors) if sums.gold_rows else None,
            error_rate=sums.error_rate(self.sample.error_design_effect),
            uncertainty=sums.uncertainty(factor),
            reasons={self._names[label]: _share(presence[label], sums.rows, factor) for label in largest},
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
        share = _share(low.rows, total.rows, self.sample.overall_design_effect)
        # The threshold was itself estimated from the calibration rows, so it has an error of its own.
        gap = change(rate(LOW_SUPPORT * self._calibration_rows, self._calibration_rows), share)
        return Coverage(
            rows=round(low.rows),
            share=share,
            expected=LOW_SUPPORT,
            trend=gap.trend,
            error_rate=low.error_rate(self.sample.error_design_effect),
            groups=self.uncovered.groups(low.rows),
        )


def _classes(batch: Batch) -> Sequence[str | None]:
    """What predictions are grouped by: their names or, for a regression, on which side of gold they lie."""
    if batch.predictions.head.kind != "regression":
        return batch.predictions.names
    sides = np.where(batch.wrong, np.where(batch.misses > 0, "too high", "too low"), "near enough").tolist()
    return [None if gold is None else side for gold, side in zip(batch.gold, sides, strict=True)]


def _kept(batch: Batch, reasons: Reasons, i: int) -> _KeptError:
    """Effects are for the wrong answer, and so against an output that was not predicted."""
    own = reasons.effects[i] * (1 if reasons.weighing is None or reasons.weighing.predicted[i] else -1)
    effects = {label: float(own[label]) for label in np.flatnonzero(own).tolist()}
    return _KeptError(example(batch, reasons, i, 1.0), effects)


def _commonest(errors: Sequence[Example], weights: Floats) -> ErrorKind | None:
    kinds: dict[tuple[str, str], float] = defaultdict(float)
    for one, weight in zip(errors, weights.tolist(), strict=True):
        kinds[str(one.gold), one.prediction] += weight
    if not weights.any():
        return None
    gold, prediction = max(kinds, key=kinds.__getitem__)
    return ErrorKind(gold=gold, prediction=prediction, share=min(kinds[gold, prediction] / weights.sum(), 1))


def _share(part: float, rows: float, design_effect: float) -> Estimate:
    share = rate(part, rows, design_effect)
    assert share is not None
    return share


def _rank(reason: Reason, by: Ranking) -> tuple[float, float]:
    # By the interval's lower end, so that one error in two rows does not outrank 400 in 1,000.
    estimate = getattr(reason, by)
    return (-round(estimate.low, 12), -reason.rows) if estimate else (1.0, -reason.rows)
