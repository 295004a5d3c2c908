"""`compare`: which rows were mended and which broke between two reports or models, and which reasons changed."""

# ruff: noqa: RUF012 (pydantic copies the defaults)
import base64
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, ndtri

from knn_pipeline.analysis.report.reporting import Reporter
from knn_pipeline.analysis.report.results import LabelSetReport, Mistake, Outcomes, Report, select_command
from knn_pipeline.analysis.results import (
    Change,
    Estimate,
    Record,
    Trend,
    Z,
    change,
    design_effect,
    frame,
    frames_by_label_set,
    read_saved,
)
from knn_pipeline.analysis.stream import TableStream, can_be_read_only_once
from knn_pipeline.datastore.building.models import difference_from, load_encoder
from knn_pipeline.datastore.search.identity import pair_hashes
from knn_pipeline.datastore.store import Datastore, as_datastore, reencoded
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.paired import Paired
from knn_pipeline.options import CompareOptions, Loading, Location, options_of, with_options
from knn_pipeline.scoring.vote import Ids, earlier_equals
from knn_pipeline.tables.reader import Data

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

# A report's page carries the figures that a comparison needs in this element.
_OPENING = '<script type="application/json" id="figures">'
LEVEL = 0.05
# With fewer changed rows than this, McNemar's test cannot reach `LEVEL`, so such a reason does not count as a test.
FEWEST_CHANGES = 6


class PairedChange(Record):
    """The errors on `rows` that have a gold label in both reports: `mended` went, and `broke` came.

    `p_value` is that of McNemar's exact test, which for a reason allows for the number of reasons. `trend` is the
    way that the error rate went, where that value is under 0.05.
    """

    rows: int
    errors_before: int
    errors_after: int
    mended: int
    broke: int
    difference: Estimate
    p_value: float
    trend: Trend | None


class ReasonChange(Record):
    """`share` is that of the rows that hold the reason, and `decides` of those whose `because` starts with it.

    `decides` is None unless both reports have `because`.
    """

    label: str
    share: Change
    error_rate: Change
    decides: Change | None = None
    paired: PairedChange | None = None


class LabelSetComparison(Record):
    """`reasons` run from the share that grew most to the one that shrank most, then those of one report only."""

    reasons: list[ReasonChange]
    low_support: Change


class Side(Record):
    data: str
    datastore: str | None
    model: str | None
    rows: int


class Comparison(Record):
    """What changed from one report to another.

    Attributes:
        paired: None unless both reports have gold labels for the same rows.
        verdict_from: `paired` where most rows of the smaller report are shared, and otherwise the two `error_rate`s.
        trend: The way that the error rate went by that test, if beyond chance.
        worse: Whether the error rate rose beyond chance, over all rows or for any reason. None without gold labels.
        worse_on: The reasons for which it did. If it rose over all rows, only those for which it rose more.
        broke: Rows that only the second model gets wrong, as far as its report kept their texts.
        mended: The same for the first model.
    """

    kind: Literal["comparison"] = "comparison"
    before: Side
    after: Side
    error_rate: Change
    label_sets: dict[str, LabelSetComparison]
    paired: PairedChange | None = None
    verdict_from: Literal["paired", "error_rate"] | None = None
    trend: Trend | None = None
    worse: bool | None = None
    worse_on: list[str] = []
    broke: list[Mistake] = []
    mended: list[Mistake] = []
    next_command: str | None = None

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrames `reasons`, `broke` and `mended`."""
        rows = {name: frame(row.to_dict() for row in getattr(self, name)) for name in ("broke", "mended")}
        return frames_by_label_set(self.label_sets, ("reasons",)) | rows


def compare_reports(before: Report | str | os.PathLike[str], after: Report | str | os.PathLike[str]) -> Comparison:
    """Compare two models on the same inputs, or one model on two sets of inputs.

    Rows that have a gold label in both reports are compared in pairs.

    Args:
        before: A report, or the page or JSON file that it was saved as.
        after: The same. Label sets and reasons are matched by name.
    """
    first, second = (side if isinstance(side, Report) else _read(Path(side)) for side in (before, after))
    shared = [name for name in first.label_sets if name in second.label_sets]
    if not shared and (first.label_sets or second.label_sets):
        raise DataError(
            f"Expected reports with a label set in common, but one has {list(first.label_sets)} and the other "
            f"{list(second.label_sets)}. Make both from datastores with the same label column."
        )
    if unshared := sorted(set(first.label_sets) ^ set(second.label_sets)):
        logger.warning("Only one of the reports has the label sets %s, so they are left out.", unshared)
    if None not in (first.tolerance, second.tolerance) and first.tolerance != second.tolerance:
        raise DataError(
            f"Expected reports with the same tolerance for errors, but got {first.tolerance} and {second.tolerance}. "
            "Make both with the same tolerance= (--tolerance)."
        )
    if first.target != second.target:
        raise DataError(
            f"Expected reports on the same output, but their targets are {first.target!r} and {second.target!r}. "
            "Make both with the same target= (--target)."
        )
    if shared and first.evidence != second.evidence:
        logger.warning(
            "One report counts reasons by their presence, and the other by the vote on the whole text, so their shares "
            "may differ for that alone. Make both with the same evidence= (--evidence); early releases had 'none'."
        )
    pairs, error_rate = _pairs(first, second), change(first.error_rate, second.error_rate)
    labels = {(name, one.label) for side in (first, second) for name in shared for one in side.label_sets[name].reasons}
    paired, by_reason = (pairs.change(), pairs.by_reason(sorted(labels))) if pairs else (None, {})
    worse = sorted((key for key, one in by_reason.items() if one.trend == "higher"), key=lambda k: by_reason[k].p_value)
    label_sets = {
        name: _compare(first.label_sets[name], second.label_sets[name], name, by_reason, len(labels)) for name in shared
    }
    by_pairs = pairs is not None and pairs.share >= 0.5
    overall = paired.trend if paired and by_pairs else error_rate.trend
    rates = {(name, one.label): one.error_rate for name, part in label_sets.items() for one in part.reasons}
    if not by_pairs:
        worse += [key for key, rate in rates.items() if rate.trend == "higher" and key not in worse]
    if overall == "higher":  # Any set of rows would then be worse, so a reason has to stand out.
        whole = paired if paired and by_pairs else error_rate
        own = {key: by_reason.get(key) if by_pairs else rates[key] for key in worse}
        worse = [key for key, one in own.items() if one and _stands_out(one.difference, whole.difference, len(labels))]
    reasons = [(name, [label]) for name, label in worse if label != second.label_sets[name].null_label]
    reasons = reasons or [(one.label_set, one.labels) for one in second.findings]
    next_command = select_command(second, reasons, again=True) if reasons else second.next_command
    return Comparison(
        before=Side(**dict(first)),
        after=Side(**dict(second)),
        error_rate=error_rate,
        label_sets=label_sets,
        paired=paired,
        verdict_from="paired" if by_pairs else "error_rate" if error_rate.difference else None,
        trend=overall,
        worse=(overall == "higher" or bool(worse)) if error_rate.difference else None,
        worse_on=[label for _, label in worse],
        broke=pairs.wrong_only_in(1) if pairs else [],
        mended=pairs.wrong_only_in(0) if pairs else [],
        next_command=next_command if error_rate.difference else None,
    )


def _stands_out(part: Estimate | None, whole: Estimate | None, tests: int) -> bool:
    """Whether a reason's error rate rose more than that of all rows, beyond chance."""
    if part is None or whole is None:
        return False
    return bool(part.value - whole.value > (part.high - part.low) / (2 * Z) * -ndtri(LEVEL / tests))


def _pairs(first: Report, second: Report) -> "Pairs | None":
    if first.outcomes and second.outcomes:
        pairs = Pairs(first.outcomes, second.outcomes)
        return pairs if pairs.rows else None
    if first.gold_rows and second.gold_rows:
        logger.warning(
            "A report from an earlier release does not say which rows were wrong, so the two are compared as "
            "independent samples. Make it again for a paired comparison."
        )
    return None


def _compare(
    before: LabelSetReport, after: LabelSetReport, name: str, paired: Mapping[tuple[str, str], PairedChange], tests: int
) -> LabelSetComparison:
    old, new = ({reason.label: reason for reason in side.reasons} for side in (before, after))
    reasons = []
    for label in sorted({*old, *new}):
        sides = old.get(label), new.get(label)
        share, error_rate, decides = (
            change(*(getattr(side, measure) if side else None for side in sides), tests=tests)
            for measure in ("share", "error_rate", "decides")
        )
        stated, own = decides if before.stated and after.stated else None, paired.get((name, label))
        reasons.append(ReasonChange(label=label, share=share, error_rate=error_rate, decides=stated, paired=own))
    reasons.sort(key=lambda reason: -reason.share.difference.value if reason.share.difference else 2)
    low_support = change(*(side.coverage.share if side.coverage else None for side in (before, after)))
    return LabelSetComparison(reasons=reasons, low_support=low_support)


def _read(path: Path) -> Report:
    advice = "Give a page or a JSON file from `knn-explain report`. For two models, use --data (compare_models)."
    return read_saved(Report, path, opening=_OPENING, what="report", advice=advice)


@with_options
def compare_models(
    before: Any,
    after: Any,
    *,
    data: Data,
    datastore: Datastore | Location | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Report on `data` with each model, and compare the reports row by row.

    The datastore's rows are encoded anew, in memory, for a model that is not its own. The datastore is not changed.

    Args:
        before: A Hub id, a folder, or a model object, which needs `tokenizer` too.
        after: The same.
        data: A table that can be read twice.
        datastore: Without one the models are compared by their errors alone, which needs `gold_column`.
    """
    rows: Data = list(data) if isinstance(data, Iterator) else data
    if can_be_read_only_once(rows):
        raise DataError("Each model reads the table, and a pipe can be read only once. Save it to a file first.")
    if datastore is None and (options["gold_column"] is None or options["label_sets"]):
        raise KnnPipelineError(
            "Without a datastore, two models are compared by their errors alone. Name the true classes with "
            "gold_column= (--gold-column) and no label set, or add datastore= (--datastore) to compare by reason."
        )
    store = None if datastore is None else as_datastore(datastore)
    info = None if store is None else store.contents.info
    # Both models are loaded and given gold now, so that a mistake with the second does not wait for the first's work.
    encoders = [load_encoder(model, earlier=info, **options_of(Loading, options)) for model in (before, after)]
    for encoder in encoders:
        if gold := (stream := TableStream(rows, encoder, options)).gold:
            stream.check_gold()
            options["tolerance"] = gold.tolerance

    def judged(encoder: Encoder) -> Report:
        stream = TableStream(rows, encoder if store is None else _explainer(store, encoder), options)
        reporter = Reporter(stream, {**options, "review_rows": 0})
        for batch in stream:
            reporter.add(batch)
        where = {"model": encoder.identity.id, "datastore": None if store is None else store.location}
        return reporter.report().model_copy(update=where)

    return compare_reports(*map(judged, encoders))


def _explainer(store: Datastore, encoder: Encoder) -> Explainer:
    if difference_from(store.contents, encoder) is None:
        # `open` makes the datastore keep the model as its own. For a model without weights, that is only a guess.
        is_paired = isinstance(encoder.unwrapped, Paired)
        return Explainer(store, encoder) if is_paired else Explainer.open(store, model=encoder)
    logger.info("Encoding the datastore's rows for %s", encoder.identity.id or "the other model")
    return Explainer(reencoded(store, model=encoder), encoder)


class Pairs:
    """The rows that two reports share, matched by their text and, where a text comes several times, by their order.

    Attributes:
        rows: How many are shared.
        share: Their share of the smaller report's rows.
    """

    def __init__(self, *sides: Outcomes) -> None:
        keys = [pair_hashes(texts, earlier_equals(texts)) for texts in (_unpacked(side.texts, "<i8") for side in sides)]
        _, *places = np.intersect1d(keys[0], keys[1], return_indices=True)
        self.rows, self.share = len(places[0]), len(places[0]) / max(1, min(map(len, keys)))
        self._sides, self._wrong, self._units, self._numbers = list(zip(sides, places, strict=True)), [], [], []
        for (side, shared), count in zip(self._sides, map(len, keys), strict=True):
            bits = _unpacked(side.wrong, "u1", math.ceil(count / 8)).astype(np.uint8)
            self._wrong.append(np.unpackbits(bits).astype(bool)[shared])
            self._units.append(np.unique(_unpacked(side.units, "<u4", count)[shared], return_inverse=True)[1])
            self._numbers.append(_unpacked(side.rows, "<u4", count)[shared])

    def by_reason(self, labels: Sequence[tuple[str, str]]) -> dict[tuple[str, str], PairedChange]:
        """For pairs of a label set and a label. A row counts for a reason that either report finds in it."""
        rows = {}
        for name, label in labels:
            holders = ((shared, side.reasons.get(name, {}).get(label, "")) for side, shared in self._sides)
            rows[name, label] = np.any([np.isin(shared, _unpacked(own, "<u4")) for shared, own in holders], axis=0)
        tests = sum(int(np.not_equal(*self._wrong)[own].sum()) >= FEWEST_CHANGES for own in rows.values())
        return {key: self.change(own, max(tests, 1)) for key, own in rows.items() if own.any()}

    def wrong_only_in(self, side: int) -> list[Mistake]:
        """The kept mistakes of the first (0) or the second (1) report that the other does not make."""
        rows = set(self._numbers[side][self._wrong[side] & ~self._wrong[1 - side]].tolist())
        return sorted((one for one in self._sides[side][0].mistakes if one.row in rows), key=lambda one: one.row)

    def change(self, rows: NDArray[np.bool_] | slice = slice(None), tests: int = 1) -> PairedChange:
        was, now = (wrong[rows] for wrong in self._wrong)
        steps = now.astype(np.float64) - was
        mended, broke = int((steps < 0).sum()), int((steps > 0).sum())
        # Near-copies change together, so the counts are scaled down to what independent rows would tell.
        factor = max(design_effect(steps, units[rows]) for units in self._units)
        fewer, more = sorted((mended / factor, broke / factor))
        p_value = min(1.0, 2 * tests * float(betainc(more, fewer + 1, 0.5))) if more else 1.0
        return PairedChange(
            rows=len(steps),
            errors_before=int(was.sum()),
            errors_after=int(now.sum()),
            mended=mended,
            broke=broke,
            difference=_difference(broke / factor, mended / factor, len(steps) / factor),
            p_value=p_value,
            trend=None if p_value >= LEVEL else "higher" if broke > mended else "lower",
        )


def _difference(up: float, down: float, rows: float) -> Estimate:
    """The difference of two paired rates, with the interval of Bonett and Price (2012)."""
    value, rising, falling = (up - down) / rows, (up + 1) / (rows + 2), (down + 1) / (rows + 2)
    half = Z * math.sqrt((rising + falling - (rising - falling) ** 2) / (rows + 2))
    low, high = max(rising - falling - half, -1), min(rising - falling + half, 1)
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def _unpacked(text: str, dtype: str, count: int | None = None) -> Ids:
    damaged = "A report's `outcomes` are damaged, so its rows cannot be paired. Make that report again."
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except ValueError as error:
        raise DataError(damaged) from error
    if count not in (None, len(values)):
        raise DataError(damaged)
    return values.astype(np.int64)
