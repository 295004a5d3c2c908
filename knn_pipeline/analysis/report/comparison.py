"""What changed between two reports: which rows were mended and broke, and which reasons grew and shrank."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from knn_pipeline.analysis.report.comparison_results import (
    Comparison,
    LabelSetComparison,
    PairedChange,
    ReasonChange,
    Side,
)
from knn_pipeline.analysis.report.pairing import Pairs
from knn_pipeline.analysis.report.rates import change
from knn_pipeline.analysis.report.results import LabelSetReport, Reason, Report, select_command
from knn_pipeline.analysis.report.saved import read_saved
from knn_pipeline.errors import DataError

logger = logging.getLogger(__name__)

# A report's page carries the figures that a comparison needs in this element.
_OPENING = '<script type="application/json" id="figures">'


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
    if shared and first.evidence != second.evidence:
        logger.warning(
            "One report counts reasons by their presence, and the other by the vote on the whole text, so their shares "
            "may differ for that alone. Make both with the same evidence= (--evidence); early releases had 'none'."
        )
    pairs, error_rate = _pairs(first, second), change(first.error_rate, second.error_rate)
    labels = {(name, one.label) for side in (first, second) for name in shared for one in side.label_sets[name].reasons}
    paired, by_reason = (pairs.overall(), pairs.by_reason(sorted(labels))) if pairs else (None, {})
    worse = sorted((key for key, one in by_reason.items() if one.trend == "higher"), key=lambda k: by_reason[k].p_value)
    label_sets = {
        name: _compare(first.label_sets[name], second.label_sets[name], name, by_reason, len(labels)) for name in shared
    }
    by_pairs = pairs is not None and pairs.share >= 0.5
    overall = paired.trend if paired and by_pairs else error_rate.trend
    if not by_pairs:
        rates = {(name, one.label): one.error_rate for name, part in label_sets.items() for one in part.reasons}
        worse += [key for key, rate in rates.items() if rate.trend == "higher" and key not in worse]
    reasons = [(name, [label]) for name, label in worse if label != second.label_sets[name].null_label]
    reasons = reasons or [(one.label_set, one.labels) for one in second.findings]
    next_command = select_command(second, reasons, again=True) if reasons else second.next_command
    return Comparison(
        before=_side(first),
        after=_side(second),
        error_rate=error_rate,
        label_sets=label_sets,
        paired=paired,
        verdict_from="paired" if by_pairs else "error_rate" if error_rate.difference else None,
        trend=overall,
        worse=(overall == "higher" or bool(worse)) if error_rate.difference else None,
        worse_on=[label for _, label in worse],
        broke=pairs.broke() if pairs else [],
        mended=pairs.mended() if pairs else [],
        next_command=next_command if error_rate.difference else None,
    )


def _pairs(first: Report, second: Report) -> Pairs | None:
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
    reasons = [
        _reason(label, paired.get((name, label)), tests, old.get(label), new.get(label))
        for label in sorted({*old, *new})
    ]
    reasons.sort(key=lambda reason: -reason.share.difference.value if reason.share.difference else 2)
    low_support = change(*(side.coverage.share if side.coverage else None for side in (before, after)))
    return LabelSetComparison(reasons=reasons, low_support=low_support)


def _reason(label: str, paired: PairedChange | None, tests: int, *sides: Reason | None) -> ReasonChange:
    return ReasonChange(
        label=label,
        share=change(*(side.share if side else None for side in sides), tests=tests),
        error_rate=change(*(side.error_rate if side else None for side in sides), tests=tests),
        paired=paired,
    )


def _side(report: Report) -> Side:
    return Side(data=report.data, datastore=report.datastore, model=report.model, rows=report.rows)


def _read(path: Path) -> Report:
    advice = "Give a page or a JSON file from `knn-explain report`. For two models, use --data (compare_models)."
    return read_saved(Report, path, opening=_OPENING, what="report", advice=advice)
