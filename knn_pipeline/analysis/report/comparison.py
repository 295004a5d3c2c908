"""Which reasons grew and shrank between two reports."""

import logging
import os
from pathlib import Path

from pydantic import ValidationError

from knn_pipeline.analysis.report.rates import change
from knn_pipeline.analysis.report.results import (
    Comparison,
    LabelSetComparison,
    LabelSetReport,
    Reason,
    ReasonChange,
    Report,
    Side,
)
from knn_pipeline.errors import DataError

logger = logging.getLogger(__name__)

# A report's page carries the figures that a comparison needs in this element.
_OPENING, _CLOSING = '<script type="application/json" id="figures">', "</script>"
_MAX_BYTES = 2**29


def compare_reports(before: Report | str | os.PathLike[str], after: Report | str | os.PathLike[str]) -> Comparison:
    """Compare two models on the same inputs, or one model on two sets of inputs.

    Args:
        before: A report, or the page or JSON file that it was saved as.
        after: The same. Label sets and reasons are matched by name.
    """
    first, second = (side if isinstance(side, Report) else _read(Path(side)) for side in (before, after))
    shared = [name for name in first.label_sets if name in second.label_sets]
    if not shared:
        raise DataError(
            f"Expected reports with a label set in common, but one has {list(first.label_sets)} and the other "
            f"{list(second.label_sets)}. Make both from datastores with the same label column."
        )
    if unshared := sorted(set(first.label_sets) ^ set(second.label_sets)):
        logger.warning("Only one of the reports has the label sets %s, so they are left out.", unshared)
    return Comparison(
        before=_side(first),
        after=_side(second),
        error_rate=change(first.error_rate, second.error_rate),
        label_sets={name: _compare(first.label_sets[name], second.label_sets[name]) for name in shared},
    )


def _compare(before: LabelSetReport, after: LabelSetReport) -> LabelSetComparison:
    old, new = ({reason.label: reason for reason in side.reasons} for side in (before, after))
    reasons = [_reason(label, old.get(label), new.get(label)) for label in sorted({*old, *new})]
    reasons.sort(key=lambda reason: -reason.share.difference.value if reason.share.difference else 2)
    low_support = change(*(side.coverage.share if side.coverage else None for side in (before, after)))
    return LabelSetComparison(reasons=reasons, low_support=low_support)


def _reason(label: str, *sides: Reason | None) -> ReasonChange:
    return ReasonChange(
        label=label,
        share=change(*(side.share if side else None for side in sides)),
        error_rate=change(*(side.error_rate if side else None for side in sides)),
    )


def _side(report: Report) -> Side:
    return Side(data=report.data, datastore=report.datastore, model=report.model, rows=report.rows)


def _read(path: Path) -> Report:
    advice = "Give a page or a JSON file from `knn-explain report`."
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(min(os.fstat(file.fileno()).st_size or _MAX_BYTES, _MAX_BYTES))
        # PowerShell's `>` writes UTF-16.
        text = raw.decode("utf-16" if raw.startswith(b"\xff\xfe") else "utf-8-sig")
        return Report.model_validate_json(text.partition(_OPENING)[2].partition(_CLOSING)[0] or text)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValidationError, UnicodeDecodeError) as error:
        raise DataError(f"{path} holds no report. {advice}") from error
