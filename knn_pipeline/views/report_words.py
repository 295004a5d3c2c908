"""What a report says in sentences, the same on the page and in the terminal."""

from collections.abc import Sequence

from knn_pipeline.analysis.report.findings import FEWEST_ROWS
from knn_pipeline.analysis.report.results import (
    Check,
    Coverage,
    Estimate,
    Example,
    Finding,
    LabelSetCheck,
    LabelSetReport,
    Reason,
    Report,
)
from knn_pipeline.views.text import percent

MEASURES = {"error_rate": "Error rate", "uncertainty": "Uncertainty", "share": "Share"}
_FEW_ERRORS = 20
_NAMED = 4


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def share(value: float | None) -> str:
    """With a decimal where whole percentages would hide a difference."""
    return percent(value, 1 if value and value < 0.0995 else 0)


def with_interval(estimate: Estimate | None) -> str:
    return f"{share(estimate.value)} ({share(estimate.low)} to {share(estimate.high)})" if estimate else "–"


def quoted(labels: Sequence[str], joint: str = "and") -> str:
    return _listed([f"“{label}”" for label in labels], joint)


def _listed(names: Sequence[str], joint: str = "and") -> str:
    *first, last = [*names[:_NAMED], f"{len(names) - _NAMED} more"] if len(names) > _NAMED + 1 else names
    return f"{', '.join(first)} {joint} {last}" if first else last


def title(report: Report) -> str:
    if report.errors:
        return f"The model is wrong on {report.errors:,} of {count(report.gold_rows, 'row')}"
    return f"The reasons behind {count(report.rows, 'prediction')}"


def measure(report: Report, reason: Reason) -> Estimate | None:
    """What the reason is ranked by."""
    estimate: Estimate | None = getattr(reason, report.ranked_by)
    return estimate


def notes(report: Report) -> list[str]:
    """What a reader must know of the rows before trusting the figures."""
    tested = max((part.tested_rows for part in report.label_sets.values()), default=0)
    candidates = {
        "Without gold labels this report shows how common each reason is, but not the errors. "
        "Name a column of true classes with --gold-column to see the errors.": not report.gold_rows,
        f"A prediction counts as wrong when it is over {report.tolerance} from gold.": report.tolerance is not None,
        f"Only {report.gold_rows:,} of the {report.rows:,} rows have a gold label. Error rates come from those, "
        "and hold for the rest only if they were picked at random.": 0 < report.gold_rows < report.rows,
        f"The report leaves out {count(report.rows_without_text, 'row')} without text.": report.rows_without_text,
        f"{count(report.truncated, 'input')} had to be truncated to the model's maximum length.": report.truncated,
        f"For {count(report.own_rows, 'input')}, the datastore has the same text, or the same value in its group "
        "column. Such stored rows were not used to explain those inputs.": report.own_rows,
        f"Causes were sought on {tested:,} of the {count(report.gold_rows, 'row')} with a gold label. Rows that tuned "
        "the datastore are left out, and a very large table is sampled.": report.errors
        and tested < 0.9 * report.gold_rows,
    }
    return [note for note, applies in candidates.items() if applies]


def label_set_notes(part: LabelSetReport) -> list[str]:
    candidates = {
        "This label set has no null label, so every input is given one of its reasons. If only failures were "
        "labelled, ordinary inputs are given a cause of failure too: build the datastore again with "
        "--background FILE, a file of ordinary rows.": part.null_label is None,
        "On held-out stored rows, this label set's vote did no better than chance, so its figures say little.": (
            part.beats_chance is False
        ),
        f"No stored row was left to vote on {count(part.unexplained, 'input')}.": part.unexplained,
    }
    said = [note for note, applies in candidates.items() if applies]
    if part.indistinct:
        said.append(
            f"Not named as a cause: {quoted(part.indistinct)}. Stored rows with one such label are not clearly more "
            "like each other than like the rows of other reasons. Merge such labels, or give them more rows."
        )
    return said


def headline(report: Report, *, gold: str = "a gold label") -> str:
    """The one thing to take away. It names a cause only if that is among the findings. `gold` is the reader's term."""
    if report.findings:
        return finding(report, report.findings[0]) + _further(report.findings[1:])
    if report.errors == 0:
        return f"The model is right on every row that has {gold}."
    return f"Nothing found. {_why_nothing(report, gold)}" if report.errors else _commonest(report)


def subject(found: Finding) -> str:
    if found.counted_by == "effect":
        return f"rows decided by the reason {quoted(found.labels)}"
    return f"rows with {'both' if len(found.labels) > 1 else 'the reason'} {quoted(found.labels)}"


def _further(findings: Sequence[Finding]) -> str:
    names = [" with ".join(f"“{label}”" for label in one.labels) for one in findings]
    return f" Errors are also more common with {_listed(names)}." if names else ""


def finding(report: Report, found: Finding) -> str:
    return (
        f"Errors are more common in {subject(found)}: the model is wrong on {share(found.error_rate.value)} of them, "
        f"and on {share(found.other_error_rate.value)} of the others. These rows account for about "
        f"{found.errors:,.0f} of the {count(report.errors or 0, 'error')}."
    )


def finding_details(found: Finding, *, technical: bool = True) -> list[str]:
    """Unless `technical`, it is for a reader who knows neither gold labels nor log-odds."""
    details, kind = [], found.commonest_error
    if kind and kind.share > 0.5:
        truth = "the gold label" if technical else "the true answer"
        details.append(f"The usual error is to predict {kind.prediction} where {truth} is {kind.gold}.")
    for sign, verb in ((1, "pushes the model towards"), (-1, "pushes the model away from")):
        details += [
            f"“{label}” {verb} the wrong answer" + (f" (mean effect {effect:+.1f})." if technical else ".")
            for label, effect in found.effects.items()
            # Of one reason alone, that it is for the answer says little: a text's only passage always is.
            if sign * effect >= 0.05 and (sign < 0 or len(found.labels) > 1)
        ]
    if found.confused_with:
        alike = quoted(found.confused_with, "or")
        details.append(f"The cause could also be {alike}, whose stored examples look much the same to the model.")
    return details


def p_value(value: float) -> str:
    """Never rounded across 0.05."""
    if value < 0.001:
        return "p < 0.001"
    return "p < 0.05" if 0.0495 <= value < 0.05 else f"p = {value:.{3 if value < 0.1 else 2}f}"


def _why_nothing(report: Report, gold: str) -> str:
    parts = report.label_sets.values()
    rows, errors = max((part.tested_rows, part.tested_errors) for part in parts)
    if any(part.indistinct for part in parts):
        return (
            "The errors differ from other rows, but the reasons that go with them cannot be trusted: the stored "
            "examples of each are not clearly more like each other than like those of other reasons."
        )
    if not errors:
        return (
            "Every error is on a row that the datastore was tuned on. Finding a cause takes rows that it has not seen."
        )
    if not any(part.tested for part in parts):
        return f"Testing a reason takes {FEWEST_ROWS} rows with {gold}, and no reason has that many."
    verdict = "No reason, alone or in a pair, goes with errors clearly enough to rule out chance."
    if errors < _FEW_ERRORS:
        verdict += f" With {count(errors, 'error')} in {count(rows, 'row')} to test on, only a strong cause would show."
    return verdict


def _commonest(report: Report) -> str:
    if not (parts := [part for part in report.label_sets.values() if part.beats_chance is not False]):
        return "No reason is named, because in a test on its own examples the datastore did no better than chance."
    reasons = [one for part in parts for one in part.reasons if one.label != part.null_label]
    if deciding := [(one.decides.value, one.label) for one in reasons if one.decides and one.decides.value]:
        most, label = max(deciding)
        return f"The reason that decides most often is “{label}”, in {share(most)} of the rows."
    if not (top := max(reasons, key=lambda one: one.rows, default=None)) or not top.rows:
        return "No row holds any of the datastore's reasons."
    return f"The commonest reason is “{top.label}”, in {share(top.share.value)} of the rows."


def likely_errors(report: Report) -> str:
    if report.risk_from == "reasons":
        return (
            "Rows without a gold label, ranked by how far their reasons point to another class than the predicted one, "
            "and by the model's own doubt."
        )
    return (
        "Rows without a gold label, least confident first. The reasons are not used for this ranking, because none of "
        "them goes with a particular class."
    )


def suspect_gold(report: Report) -> str:
    if report.risk_from is None:
        return "The rows whose gold value lies furthest from the prediction. Read them: the gold value may be wrong."
    who = "the model and similar stored rows are" if report.risk_from == "reasons" else "the model is"
    return (
        f"These are the errors on which {who} surest of the prediction. Wrong gold labels are common here, "
        "but so are mistakes that the model has learnt well."
    )


def answer(one: Example) -> str:
    """What the model said, and how that differs from gold."""
    wrong = [
        f"{kind}: {', '.join(labels)}"
        for kind, labels in (("false", one.false_labels), ("missed", one.missed_labels))
        if labels
    ]
    gold = [f"gold {one.gold}"] if one.gold not in (None, one.prediction) else []
    return " · ".join([f"predicted {one.prediction}", *(wrong or gold)])


def next_step(report: Report) -> str:
    """What `next_command` is for."""
    if report.findings:
        return (
            "From a pool of other texts, pick rows with the reasons found above. Train on them, and compare the models."
        )
    if report.gold_rows:
        return "Look for groups of errors that these reasons do not describe."
    return "Pick some rows at random, label them with their true class, and run the report again."


def next_correction(check: Check) -> str:
    if check.sheet is None:
        return "Write these rows to a sheet, in which you can correct them."
    return f"In {check.sheet}, fill in new_label, or put an x under remove. Then apply it."


def check_summary(check: LabelSetCheck) -> str:
    return (
        f"Datastore check: {count(len(check.suspects), 'likely wrong label')}, "
        f"{count(len(check.conflicts), 'conflicting duplicate')}, {count(len(check.near_copies), 'repeated text')}, "
        f"{count(len(check.confusions), 'confusable pair')} of labels."
    )


def coverage(found: Coverage | None) -> str:
    if found is None:
        return (
            "The datastore has too few calibration rows to tell which inputs it does not cover. It needs at least 20."
        )
    verdict = (
        "so the datastore lacks some kinds of input"
        if found.trend == "higher"
        else "so these inputs are covered at least as well as usual"
        if found.trend == "lower"
        else "and this share does not clearly differ from that"
    )
    errors = (
        f" The error rate on the low-support inputs is {with_interval(found.error_rate)}." if found.error_rate else ""
    )
    return (
        f"Support is low for {count(found.rows, 'input')}, or {with_interval(found.share)}, which means that they are "
        f"unlike every stored row. On data like the datastore's own, {percent(found.expected)} is expected, "
        f"{verdict}.{errors}"
    )


def self_check(check: LabelSetCheck) -> str:
    if not check.checked:
        return "No stored row has a neighbour outside its own group and near-copies, so none could be checked."
    which = "each stored row" if check.checked == check.rows else f"{check.checked:,} of the {check.rows:,} stored rows"
    return (
        f"Explaining {which} by the others gives the stored label {share(check.accuracy)} of the time. "
        f"Always saying the commonest label would give it {share(check.baseline)} of the time."
    )
