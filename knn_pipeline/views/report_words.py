"""What a report says in sentences, the same on the page and in the terminal."""

from knn_pipeline.analysis.report.results import (
    Change,
    Coverage,
    Estimate,
    LabelSetCheck,
    LabelSetComparison,
    LabelSetReport,
    Reason,
    Report,
)
from knn_pipeline.views.text import percent

MEASURES = {"error_rate": "Error rate", "uncertainty": "Uncertainty", "share": "Share"}


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def share(value: float | None) -> str:
    """With a decimal where whole percentages would hide a difference."""
    return percent(value, 1 if value and value < 0.0995 else 0)


def with_interval(estimate: Estimate | None) -> str:
    return f"{share(estimate.value)} ({share(estimate.low)} to {share(estimate.high)})" if estimate else "–"


def points(change: Change) -> str:
    """A difference in percentage points, with its interval."""
    if (gap := change.difference) is None:
        return "–"
    return f"{100 * gap.value:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})"


def title(report: Report) -> str:
    if report.errors:
        return f"Why the model is wrong on {report.errors:,} of {count(report.gold_rows, 'row')}"
    return f"What stands behind {count(report.rows, 'prediction')}"


def measure(report: Report, reason: Reason) -> Estimate | None:
    """What the reason is ranked by."""
    estimate: Estimate | None = getattr(reason, report.ranked_by)
    return estimate


def notes(report: Report) -> list[str]:
    """What a reader must know of the rows before trusting the figures."""
    ranking = "the model's uncertainty" if report.ranked_by == "uncertainty" else "their share"
    candidates = {
        f"Without gold labels this report shows prevalence, not errors, and ranks reasons by {ranking}. "
        "Name a column of true classes with --gold-column to see the errors.": not report.gold_rows,
        f"Only {report.gold_rows:,} of the {report.rows:,} rows have a gold label. Error rates come from those, "
        "and hold for the rest only if they were picked at random.": 0 < report.gold_rows < report.rows,
        f"Left out for having no text: {count(report.rows_without_text, 'row')}.": report.rows_without_text,
        f"Cut to the length that the model takes: {count(report.truncated, 'input')}.": report.truncated,
        f"The datastore holds the text or the group of {count(report.own_rows, 'input')}. "
        "Those stored rows did not vote on them.": report.own_rows,
    }
    return [note for note, applies in candidates.items() if applies]


def label_set_notes(part: LabelSetReport) -> list[str]:
    candidates = {
        "This label set has no null label, so every input is given one of its reasons. If only failures were "
        "labelled, ordinary inputs are given a cause of failure too: build the datastore again with "
        "--background FILE, a file of ordinary rows.": part.null_label is None,
        f"No stored row was left to vote on {count(part.unexplained, 'input')}.": part.unexplained,
    }
    return [note for note, applies in candidates.items() if applies]


def finding(report: Report, part: LabelSetReport) -> str:
    """The one thing to take away."""
    top = part.reasons[0]
    if report.errors == 0:
        return "The model is right on every row that has a gold label."
    if report.ranked_by == "share":
        return f"The commonest reason is “{top.label}”, with {share(top.share.value)} of the vote."
    base, estimate = getattr(report, report.ranked_by), measure(report, top)
    if top.trend != "higher" or estimate is None:
        what = MEASURES[report.ranked_by].lower()
        return f"No reason stands out: none has an {what} clearly above the {share(base.value)} of all rows."
    if report.errors and top.errors is not None:
        return (
            f"Errors gather at “{top.label}”: the model is wrong on {share(estimate.value)} of its rows, against "
            f"{share(base.value)} of all rows. "
            f"About {top.errors:,.0f} of the {count(report.errors, 'error')} go with it."
        )
    return (
        f"The model is least sure at “{top.label}”: its uncertainty there is {share(estimate.value)}, "
        f"against {share(base.value)} on all rows."
    )


def coverage(found: Coverage | None) -> str:
    if found is None:
        return "The datastore has too few calibration rows to tell which inputs it does not cover. That takes 20."
    verdict = (
        "so the datastore lacks some kinds of input"
        if found.trend == "higher"
        else "so this is not clearly more than usual"
    )
    errors = f" Their error rate is {with_interval(found.error_rate)}." if found.error_rate else ""
    return (
        f"Low support: {count(found.rows, 'input')}, or {with_interval(found.share)}. Of inputs like the stored rows, "
        f"{percent(found.expected)} are expected to be that far from their neighbours, {verdict}.{errors}"
    )


def self_check(check: LabelSetCheck) -> str:
    if not check.checked:
        return "No stored row has a neighbour outside its own group and duplicates, so none could be checked."
    which = "each stored row" if check.checked == check.rows else f"{check.checked:,} of the {check.rows:,} stored rows"
    return (
        f"Explaining {which} by the others gives the stored label {share(check.accuracy)} of the time. "
        f"Always saying the commonest label would give it {share(check.baseline)} of the time."
    )


def movement(part: LabelSetComparison) -> str:
    moved = [reason for reason in part.reasons if reason.share.trend]
    ends = [(moved[0], "higher", "grew"), (moved[-1], "lower", "shrank")] if moved else []
    sentences = [
        f"“{reason.label}” {verb} most, from {share(reason.share.before)} to {share(reason.share.after)}."
        for reason, direction, verb in ends
        if reason.share.trend == direction
    ]
    return " ".join(sentences) or "No reason's share changed by more than chance would explain."
