"""The gist of a report, a comparison or a check, for the terminal."""

from knn_pipeline.analysis.report.results import Check, Comparison, LabelSetCheck, LabelSetReport, Report
from knn_pipeline.views import report_words as words
from knn_pipeline.views.terminal import bar, console, plain, print_table
from knn_pipeline.views.text import number, shorten

_ROWS = 12
_STYLES = {"higher": "red", "lower": "green", None: "dim"}


def print_report(report: Report) -> None:
    _say(words.title(report), "bold")
    for note in words.notes(report):
        _say(note, "yellow")
    for name, part in report.label_sets.items():
        console.print()
        _say(f"{name}: {words.finding(report, part)}")
        console.print()
        _print_reasons(report, part)
        _say(words.coverage(part.coverage))
        if report.check:
            _say(_findings(report.check.label_sets[name]))
        for note in words.label_set_notes(part):
            _say(note, "dim")


def print_comparison(comparison: Comparison) -> None:
    if comparison.error_rate.difference:
        rate = comparison.error_rate
        _say(f"Error rate: {words.share(rate.before)} → {words.share(rate.after)}, {words.points(rate)} points")
    for name, part in comparison.label_sets.items():
        _say(f"{name}: {words.movement(part)}")
        shown = sorted(part.reasons, key=lambda r: -abs((r.share.after or 0) - (r.share.before or 0)))[:_ROWS]
        rows = [
            [
                reason.label,
                words.share(reason.share.before),
                words.share(reason.share.after),
                plain(words.points(reason.share), "bold" if reason.share.trend else "dim"),
                plain(words.points(reason.error_rate), _STYLES[reason.error_rate.trend]),
            ]
            for reason in part.reasons
            if reason in shown
        ]
        columns = ["Reason", "Before", "After", "Share, in points", "Error rate, in points"]
        width = 5 if comparison.error_rate.difference else 4
        print_table(columns[:width], [row[:width] for row in rows], caption=_more(len(part.reasons) - len(shown)))


def print_check(check: Check) -> None:
    for name, part in check.label_sets.items():
        _say(f"{name}: {words.self_check(part)}")
        console.print()
        suspects = [
            [s.row.id, shorten(s.row.text, 160), ", ".join(s.row.labels), s.suggested, round(s.odds)]
            for s in part.suspects
        ]
        conflicts = [
            [shorten(c.text, 160), ", ".join(c.labels), ", ".join(map(str, c.ids[:8]))] for c in part.conflicts
        ]
        confusions = [[c.first, c.second, words.share(c.overlap)] for c in part.confusions]
        for title, columns, rows in (
            ("Likely wrong labels", ["Id", "Text", "Stored", "Voted", "Odds"], suspects),
            ("Duplicates with conflicting labels", ["Text", "Labels", "Ids"], conflicts),
            ("Labels that the model cannot tell apart", ["Label", "Label", "Overlap"], confusions),
        ):
            if rows:
                print_table(columns, rows[:_ROWS], title=title, caption=_more(len(rows) - _ROWS))
            else:
                _say(f"{title}: none")


def _print_reasons(report: Report, part: LabelSetReport) -> None:
    ranked = [(reason, estimate) for reason in part.reasons if (estimate := words.measure(report, reason))]
    longest = max((estimate.value for _, estimate in ranked[:_ROWS]), default=0) or 1
    rows = [
        [
            reason.label,
            bar(estimate.value / longest, 12, _STYLES[reason.trend]),
            words.with_interval(estimate),
            number(reason.rows, 0),
            number(reason.errors, 0),
        ]
        for reason, estimate in ranked[:_ROWS]
    ]
    columns = ["Reason", "", words.MEASURES[report.ranked_by], "Rows", "Errors"][: 5 if report.gold_rows else 4]
    print_table(columns, [row[: len(columns)] for row in rows], caption=_more(len(ranked) - _ROWS))


def _findings(check: LabelSetCheck) -> str:
    return (
        f"Datastore check: {words.count(len(check.suspects), 'likely wrong label')}, "
        f"{words.count(len(check.conflicts), 'conflicting duplicate')}, "
        f"{words.count(len(check.confusions), 'confusable pair')} of labels."
    )


def _more(hidden: int) -> str | None:
    return f"{hidden:,} more with --json" if hidden > 0 else None


def _say(text: str, style: str = "") -> None:
    console.print(plain(text, style))
