"""The gist of a report, a comparison or a check, for the terminal."""

from collections.abc import Sequence

from knn_pipeline.analysis.report import Check, Comparison, Report
from knn_pipeline.analysis.report.comparison_results import LabelSetComparison
from knn_pipeline.analysis.report.results import Example, LabelSetReport
from knn_pipeline.views import comparison_words as comparing
from knn_pipeline.views import report_words as words
from knn_pipeline.views.terminal import bar, console, plain, print_table
from knn_pipeline.views.text import number, shorten

_ROWS, _ROWS_TO_READ = 12, 5
_STYLES = {"higher": "red", "lower": "green", None: "dim"}
_EFFECT_LEGEND = (
    "A reason decides the rows in which it has the largest effect. Effects are in log-odds of the prediction. "
    "A row counts as much as the reason is likely to be in it, so counts are estimates."
)


def print_report(report: Report) -> None:
    _say(words.title(report), "bold")
    for note in words.notes(report):
        _say(note, "yellow")
    console.print()
    _say(words.headline(report))
    if len(report.findings) == 1 and (details := words.finding_details(report.findings[0])):
        _say(" ".join(details))
    console.print()
    if len(report.findings) > 1:
        rows = [
            [
                words.subject(one),
                words.with_interval(one.error_rate),
                words.share(one.other_error_rate.value),
                number(one.rows, 0),
                number(one.errors, 0),
            ]
            for one in report.findings
        ]
        print_table(["Findings", "Error rate", "On other rows", "Rows", "Errors"], rows)
    if report.outputs:
        counts = [[one.label, one.gold_rows, one.false, one.missed] for one in report.outputs]
        print_table(["Output", "Gold rows", "False", "Missed"], counts[:_ROWS], caption=_more(len(counts) - _ROWS))
    for name, part in report.label_sets.items():
        _print_reasons(report, name, part)
        _say(words.coverage(part.coverage))
        if report.check:
            _say(words.check_summary(report.check.label_sets[name]))
        for note in words.label_set_notes(part):
            _say(note, "dim")
        console.print()
    _print_rows("Rows most likely to be wrong", words.likely_errors(report), report.likely_errors)
    _print_rows("Gold labels to check first", words.suspect_gold(report), report.suspect_gold)


def print_comparison(comparison: Comparison) -> None:
    _say(comparing.title(comparison), "bold")
    for sentence in filter(None, (comparing.verdict(comparison), comparing.by_reason(comparison))):
        _say(sentence)
    console.print()
    for name, part in comparison.label_sets.items():
        if changed := comparing.paired_reasons(part):
            rows = [
                [
                    label,
                    one.rows,
                    one.errors_before,
                    one.errors_after,
                    one.mended,
                    one.broke,
                    plain(comparing.direction(one), _STYLES[one.trend]),
                ]
                for label, one in changed[:_ROWS]
            ]
            columns = [name, "Rows", "Errors before", "After", "Mended", "Broke", ""]
            print_table(columns, rows, caption=_more(len(changed) - _ROWS))
        if comparison.verdict_from != "paired":
            _print_shares(name, part, with_errors=comparison.error_rate.difference is not None)
    if broke := [[one.row, shorten(one.text, 120), one.prediction, one.gold] for one in comparison.broke]:
        print_table(["Row", "Text", "Now predicted", "Gold"], broke[:_ROWS_TO_READ], title="Rows that broke")


def print_check(check: Check) -> None:
    for name, part in check.label_sets.items():
        _say(f"{name}: {words.self_check(part)}")
        console.print()
        suspects = [
            [s.row.id, shorten(s.row.text, 160), ", ".join(s.row.labels), s.suggested, round(s.odds)]
            for s in part.suspects
        ]
        conflicts, repeated = (
            [[shorten(c.text, 160), ", ".join(c.labels), len(c.ids), ", ".join(map(str, c.ids[:8]))] for c in copies]
            for copies in (part.conflicts, part.near_copies)
        )
        confusions = [[c.first, c.second, words.share(c.overlap)] for c in part.confusions]
        for title, columns, rows in (
            ("Likely wrong labels", ["Id", "Text", "Stored label", "Neighbours say", "Odds"], suspects),
            ("Duplicates with conflicting labels", ["Text", "Labels", "Rows", "Ids"], conflicts),
            ("Copies and near-copies with the same labels", ["Text", "Labels", "Rows", "Ids"], repeated),
            ("Labels that the model cannot tell apart", ["Label", "Label", "Overlap"], confusions),
        ):
            if rows:
                print_table(columns, rows[:_ROWS], title=title, caption=_more(len(rows) - _ROWS))
            else:
                _say(f"{title}: none")


def _print_reasons(report: Report, name: str, part: LabelSetReport) -> None:
    """By error rate where there are errors, and otherwise by how often each reason decides."""
    reasons = [one for one in part.reasons if one.rows]
    if not report.errors:
        reasons.sort(key=lambda one: (-one.decides.value if one.decides else 0, -one.rows))
    shown, weighed = reasons[:_ROWS], report.evidence == "passages"
    lengths = [one.error_rate if report.errors else one.decides if weighed else one.share for one in shown]
    longest = max((one.value for one in lengths if one), default=0) or 1
    table: dict[str, Sequence[object] | None] = {
        name: [one.label for one in shown],
        "": [bar(one.value / longest if one else 0, 10) for one in lengths],
        "Error rate": [words.with_interval(one.error_rate) for one in shown] if report.errors else None,
        "Errors": [number(one.errors, 0) for one in shown] if report.errors else None,
        "Decides": [words.share(one.decides.value if one.decides else None) for one in shown] if weighed else None,
        "Present in": [words.share(one.share.value) for one in shown],
        "Mean effect": ["–" if one.effect is None else f"{one.effect:+.1f}" for one in shown] if weighed else None,
        "Uncertainty": (
            [words.with_interval(one.uncertainty) for one in shown] if report.ranked_by == "uncertainty" else None
        ),
    }
    columns = {heading: cells for heading, cells in table.items() if cells is not None}
    caption = " ".join(filter(None, (_EFFECT_LEGEND if weighed else None, _more(len(reasons) - _ROWS))))
    print_table(list(columns), zip(*columns.values(), strict=True), caption=caption or None)


def _print_rows(title: str, how_chosen: str, examples: Sequence[Example]) -> None:
    def reasons(one: Example) -> str:
        labels = [passage.label for passage in one.passages] or [row.labels[0] for row in one.neighbors[:1]]
        return ", ".join(dict.fromkeys(filter(None, labels)))

    if rows := [[one.row, shorten(one.text, 140), words.answer(one), reasons(one)] for one in examples[:_ROWS_TO_READ]]:
        caption = " ".join(filter(None, (how_chosen, _more(len(examples) - len(rows)))))
        print_table(["Row", "Text", "Answer", "Reasons"], rows, title=title, caption=caption)


def _print_shares(name: str, part: LabelSetComparison, *, with_errors: bool) -> None:
    _say(f"{name}: {comparing.movement(part)}")
    shown = sorted(part.reasons, key=lambda r: -abs((r.share.after or 0) - (r.share.before or 0)))[:_ROWS]
    rows = [
        [
            reason.label,
            words.share(reason.share.before),
            words.share(reason.share.after),
            plain(comparing.points(reason.share), "bold" if reason.share.trend else "dim"),
            plain(comparing.points(reason.error_rate), _STYLES[reason.error_rate.trend]),
        ]
        for reason in part.reasons
        if reason in shown
    ]
    columns = ["Reason", "Before", "After", "Share, in points", "Error rate, in points"][: 5 if with_errors else 4]
    print_table(columns, [row[: len(columns)] for row in rows], caption=_more(len(part.reasons) - len(shown)))


def _more(hidden: int) -> str | None:
    return f"Add --json to see {hidden:,} more." if hidden > 0 else None


def _say(text: str, style: str = "") -> None:
    console.print(plain(text, style))
