"""`report`: every input of a table is explained, and the explanations are summed in memory that does not grow."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Unpack

import numpy as np

from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.examples import EXAMPLES, Best, ReviewLists, example, mistake
from knn_pipeline.analysis.report.findings import Cause, Sample, Search, search
from knn_pipeline.analysis.report.gaps import Gaps, sheet_to_label
from knn_pipeline.analysis.report.results import (
    Breakdown,
    Coverage,
    ErrorKind,
    Example,
    Finding,
    LabelSetReport,
    Mistake,
    OutputErrors,
    Ranking,
    Reason,
    Report,
)
from knn_pipeline.analysis.results import Estimate, change, rate, share, trend
from knn_pipeline.analysis.stream import Batch, Reasons, TableStream, no_texts, open_explainer
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.options import Location, ReportOptions, options_of, with_options
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.text import as_names

logger = logging.getLogger(__name__)
OTHER, BLANK = "(all others)", "(blank)"
MAX_GROUPS = 2_000
KEPT_ERRORS = 500
_REASONS_PER_GROUP = 20
_FEWEST_FOR_EFFECT = 0.5  # A sum of effects over less presence than this would give a wild mean.


@with_options
def report(data: Data, *, datastore: Datastore | Location | Explainer, **options: Unpack[ReportOptions]) -> Report:
    """The reasons behind a model's predictions on a table and, given gold labels, behind its errors.

    It takes one pass, in bounded memory. An input's stored near-copies and its group do not vote on it.
    """
    writer = None if options["to_label"] is None else TableWriter(options["to_label"], overwrite=options["overwrite"])
    explainer = open_explainer(datastore, options)
    stream = TableStream(data, explainer, options, required=as_names(options["slice_columns"]))
    reporter = Reporter(stream, options)
    for batch in stream:
        reporter.add(batch)
    found, check, written = reporter.report(), None, None
    if rows := options["check_rows"]:
        device, names, seed = explainer.encoder.device, options["label_sets"], options["seed"]
        check = check_datastore(explainer.store, label_sets=names, max_rows=rows, device=device, seed=seed)
    if writer is not None:
        if not all(tally.knows_support for tally in reporter.tallies):
            logger.warning(
                "The datastore is too small to tell which inputs are unlike its rows, so the rows to label are picked "
                "from the whole table."
            )
        sheet = sheet_to_label([tally.gaps for tally in reporter.tallies], explainer.contents, options["to_label_rows"])
        with writer:
            writer.write(sheet)
        written = len(sheet)
    return found.model_copy(update={"check": check, "to_label_rows": written})


class Reporter:
    """Sums a stream's batches into a report. For a model without a datastore, that has the errors alone."""

    def __init__(self, stream: TableStream, options: Mapping[str, Any]) -> None:
        self._stream, self._options = stream, options_of(ReportOptions, options)
        gaps = partial(Gaps, self._options["seed"], for_labelling=self._options["to_label"] is not None)
        sliced = as_names(self._options["slice_columns"])
        self.tallies = [Tally(label_set, gaps(), sliced) for label_set in stream.label_sets]
        self._review = ReviewLists(stream.encoder, self._options["review_rows"] if self.tallies else 0)
        self._sums, self._own_rows, self._truncated, self._predicted = np.zeros(len(Sums._fields)), 0, 0, 0
        # Of a sigmoid head: how often each output is gold, is given though it is not, and is missed.
        self._gold, self._false, self._missed = (Counter[object]() for _ in range(3))
        self._mistakes = Best[Mistake](KEPT_ERRORS)  # A comparison quotes these rows.
        self._sample: Sample | None = None

    def add(self, batch: Batch) -> None:
        self._sums += Sums.of_each(batch).sum(axis=0)
        self._truncated += int(batch.encoded.truncated.sum())
        self._sample, texts = Sample.extended(self._sample, batch), batch.identity.texts
        self._review.add(batch)
        self._mistakes.offer(np.flatnonzero(batch.wrong), texts, [scrambled(texts) / 1], partial(mistake, batch, 300))
        for said, gold in zip(batch.predictions.answers, batch.gold, strict=True):
            if self._stream.head.kind == "sigmoid" and gold is not None:
                self._gold.update(gold)
                self._false.update({*said} - {*gold})
                self._missed.update({*gold} - {*said})
        if self.tallies:
            self._predicted += int(batch.targets.predicted.sum())
            self._own_rows += int((batch.reasons[0].contents.rows.identity.count_matches(batch.identity) > 0).sum())
        for tally, reasons in zip(self.tallies, batch.reasons, strict=True):
            tally.add(batch, reasons)

    def report(self) -> Report:
        stream, options, tallies, total = self._stream, self._options, self.tallies, Sums(*self._sums.tolist())
        if (sample := self._sample) is None:
            raise no_texts(stream.name)
        if (gold := stream.gold) and not total.gold_rows:
            if not tallies:
                raise DataError(f"Expected rows with a gold label in {gold.column!r}, but {stream.name} has none.")
            logger.warning("The gold column %r is blank in every row, so there are no error rates.", gold.column)
        outputs = [
            OutputErrors(label=name, gold_rows=self._gold[name], false=self._false[name], missed=self._missed[name])
            for name in (stream.head.names if stream.head.kind == "sigmoid" and total.gold_rows else ())
        ]
        seed = options["seed"]
        searches = {one: search(one.sample, one.label_set, label_sets=len(tallies), seed=seed) for one in tallies}
        # Each label set's strongest finding first, then the second of each, and so on.
        causes = [(rank, cause, tally) for tally in tallies for rank, cause in enumerate(searches[tally].causes)]
        causes.sort(key=lambda one: (one[0], one[1].p_value))
        held = {
            one.label_set.name: one.sample.with_gold.holders(one.label_set.labels.names, by_vote=not one.has_passages)
            for one in tallies
            if total.gold_rows
        }
        return Report(
            data=stream.name,
            datastore=stream.explainer.store.location if stream.explainer else None,
            model=stream.explainer.contents.info.model.id if stream.explainer else stream.encoder.identity.id,
            rows=round(total.rows),
            rows_without_text=stream.rows_without_text,
            truncated=self._truncated,
            own_rows=self._own_rows,
            gold_rows=round(total.gold_rows),
            errors=round(total.errors) if total.gold_rows else None,
            error_rate=total.error_rate(sample.error_design_effect),
            uncertainty=total.uncertainty(sample.overall_design_effect),
            ranked_by=total.ranking,
            findings=[tally.finding(cause, total) for _, cause, tally in causes],
            evidence="passages" if tallies and tallies[0].has_passages else "none",
            tolerance=stream.gold.tolerance if stream.gold else None,
            target=stream.target,
            threshold=options["threshold"] if stream.head.kind == "sigmoid" else None,
            predicted=self._predicted if tallies else None,
            label_sets={tally.label_set.name: tally.summary(total, searches[tally]) for tally in tallies},
            outputs=sorted(outputs, key=lambda one: -one.false - one.missed),
            likely_errors=self._review.likely_errors.items(),
            suspect_gold=self._review.suspect_gold.items(),
            risk_from=self._review.risk_from,
            outcomes=sample.with_gold.outcomes(held, self._mistakes.items()) if total.gold_rows else None,
            read_with=_read_with(stream.columns, options),
        )


def _read_with(columns: Columns, options: ReportOptions) -> dict[str, str | list[str]]:
    """The flags that another command needs to read the table alike, and to count the same rows as errors."""
    flags: dict[str, str | list[str] | None] = {
        "text_column": None if columns.text == "text" else columns.text,
        "text_pair_column": columns.text_pair,
        "gold_column": options["gold_column"],
        "label_map": [f"{gold}={'' if name is None else name}" for gold, name in (options["label_map"] or {}).items()],
        "tolerance": None if options["tolerance"] is None else str(options["tolerance"]),
        "target": options["target"],
        "threshold": None if options["threshold"] == 0.5 else str(options["threshold"]),
    }
    return {name: value for name, value in flags.items() if value}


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
