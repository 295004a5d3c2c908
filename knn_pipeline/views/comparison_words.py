"""What a comparison says in sentences, the same on the page and in the terminal."""

from knn_pipeline.analysis.report.comparison_results import Change, Comparison, LabelSetComparison, PairedChange
from knn_pipeline.analysis.report.records import Trend
from knn_pipeline.views.report_words import count, p_value, quoted, share
from knn_pipeline.views.text import percent

_VERDICTS: dict[Trend | None, str] = {"lower": "Better", "higher": "Worse", None: "No clear change"}


def title(comparison: Comparison) -> str:
    if comparison.worse is None:
        return "Which reasons grew and shrank"
    overall, verdict = comparison.trend, _VERDICTS[comparison.trend]
    if overall != "higher" and (worse := reasons_that_went(comparison, "higher")):
        return f"{verdict} overall, but worse on {quoted(worse)}"
    if overall and (paired := comparison.paired) and comparison.verdict_from == "paired":
        return f"{verdict}: from {paired.errors_before:,} to {count(paired.errors_after, 'error')}"
    return verdict


def verdict(comparison: Comparison) -> str | None:
    """None without gold labels in both reports."""
    paired, rate = comparison.paired, comparison.error_rate
    if paired and comparison.verdict_from == "paired":
        if not paired.mended + paired.broke:
            return f"Of the {count(paired.rows, 'row')} compared, none was mended and none broke."
        chance = "more than chance would explain" if paired.trend else "which chance could explain"
        return (
            f"Of the {count(paired.rows, 'row')} compared, {paired.mended:,} "
            f"{'was' if paired.mended == 1 else 'were'} mended and {paired.broke:,} broke, {chance} "
            f"({p_value(paired.p_value)}). The error rate went from {percent(paired.errors_before / paired.rows, 1)} "
            f"to {percent(paired.errors_after / paired.rows, 1)}."
        )
    if rate.difference is None:
        return None
    shared = f" They share only {count(paired.rows, 'row')}." if paired else ""
    return (
        f"The error rate went from {percent(rate.before, 1)} to {percent(rate.after, 1)}, a change of {points(rate)} "
        f"points. The two reports are compared as independent samples.{shared}"
    )


def reasons_that_went(comparison: Comparison, way: Trend) -> list[str]:
    """The reasons whose error rate went that way beyond chance, surest first."""
    changes = [(one.paired, one.label) for part in comparison.label_sets.values() for one in part.reasons]
    return [label for _, label in sorted((c.p_value, label) for c, label in changes if c and c.trend == way)]


def by_reason(comparison: Comparison) -> str | None:
    if comparison.paired is None or not comparison.label_sets:
        return None
    ways: tuple[Trend, Trend] = ("lower", "higher")
    said = [f"{_VERDICTS[way]} on {quoted(labels)}." for way in ways if (labels := reasons_that_went(comparison, way))]
    return " ".join(said) or "No single reason changed clearly enough to rule out chance."


def paired_reasons(part: LabelSetComparison) -> list[tuple[str, PairedChange]]:
    """The reasons with errors before or after: those beyond chance first, and then by the size of the change."""
    changed = [
        (one.label, one.paired) for one in part.reasons if one.paired and one.paired.errors_after + one.paired.mended
    ]
    return sorted(changed, key=lambda one: (one[1].trend is None, -abs(one[1].broke - one[1].mended), one[0]))


def direction(change: PairedChange) -> str:
    return f"{_VERDICTS[change.trend].lower()} ({p_value(change.p_value)})" if change.trend else "no clear change"


def points(change: Change | PairedChange) -> str:
    """A difference in percentage points, with its interval."""
    if (gap := change.difference) is None:
        return "–"
    return f"{100 * gap.value:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})"


def movement(part: LabelSetComparison) -> str:
    moved = [reason for reason in part.reasons if reason.share.trend]
    ends = [(moved[0], "higher", "grew"), (moved[-1], "lower", "shrank")] if moved else []
    sentences = [
        f"“{reason.label}” {verb} most, from {share(reason.share.before)} to {share(reason.share.after)}."
        for reason, way, verb in ends
        if reason.share.trend == way
    ]
    return " ".join(sentences) or "No reason's share changed by more than chance would explain."


def next_step(comparison: Comparison) -> str:
    """What `next_command` is for."""
    if not (comparison.next_command or "").startswith("knn-explain select"):
        return "Look for groups among the errors that are left."
    which = "that got worse" if reasons_that_went(comparison, "higher") else "on which the model still errs more often"
    return f"From a pool of other texts, pick rows like those {which}. Train on them, and compare again."
