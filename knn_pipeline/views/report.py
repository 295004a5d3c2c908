"""The view of a report: its blocks first, then its sentences."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from knn_pipeline.analysis.report.findings import FEWEST_ROWS
from knn_pipeline.analysis.report.results import Breakdown, Coverage, Example, Finding, LabelSetReport, Reason, Report
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.views.blocks import (
    Block,
    Blocks,
    Embedded,
    Inline,
    Items,
    Mark,
    Meter,
    Note,
    Paragraph,
    Quote,
    Section,
    Shaded,
    Span,
    Steps,
    Table,
    Tiles,
    Tone,
    View,
)
from knn_pipeline.views.check import check_blocks, check_summary
from knn_pipeline.views.explanation import side_of
from knn_pipeline.views.parts import facts, figure, interval, similar_rows, tags, text_of, with_interval
from knn_pipeline.views.text import count, listed, nearby, number, p_value, percent, quoted, share, shorten

MEASURES = {"error_rate": "Error rate", "uncertainty": "Uncertainty", "share": "Share"}
_FEW_ERRORS = 20
_MOST_CLASSES = 12


def report_view(report: Report, *, commands: bool = True) -> View:
    """`commands` says whether to tell what to run next, which is of no use to a website's visitors."""
    blocks = [*_overview(report, commands)]
    for i, name in enumerate(report.label_sets):
        sections = [*_label_set(report, name, with_matrix=i == 0, commands=commands)]
        blocks += [Section(name, sections, style="part", link=name)] if len(report.label_sets) > 1 else sections
    return View(
        result=report,
        kind="knn-explain report",
        title=title(report),
        lead=[facts({"Inputs": report.data, "Model": nearby(report.model), "Datastore": report.datastore})],
        blocks=[*blocks, _how_to_read(report, commands), Embedded("figures", partial(_figures, report))],
    )


def _overview(report: Report, commands: bool) -> Iterator[Block]:
    details = finding_details(report.findings[0]) if report.findings and not report.leading_group else []
    tone: Tone = "bad" if report.findings or report.leading_group else ""
    yield Note(" ".join([headline(report), *details]), tone, headline=True)
    yield Tiles([*_tiles(report)])
    yield from (Note(note, "warn") for note in _notes(report))
    if report.evidence == "passages":
        marks: Inline = [
            ["In the examples below, passages are marked ", Mark("for", "for"), " and ", Mark("against", "against")],
            f" {_explained(report)}, each with its reason and its effect, which is how far the log-odds (or a "
            "regression's value) would fall without the passage.",
        ]
        yield Paragraph(marks, "small", page_only=True)
    if group := report.leading_group:
        errors = [row for row in group.examples if row.flagged][:5]
        quotes = [Quote(text_of(row.text, row.text_pair), f"predicted {row.prediction}") for row in errors]
        yield Section(["The group ", Span(group.name, "bold")], quotes, style="card")
    if report.findings:
        about = (
            "Each is significantly associated with errors, after correcting for the number of reasons and pairs "
            "tested. Open one for examples."
        )
        yield Section(count(len(report.findings), "finding"), [_findings(report)], about, link="Findings")
    if commands and report.next_command:
        yield Steps([(_next_step(report), report.next_command)])
    for heading, link, about, examples in (
        ("Rows most likely to be wrong", "Likely errors", _about_likely_errors(report), report.likely_errors),
        ("Gold labels to check first", "Gold labels", _about_suspect_gold(report), report.suspect_gold),
    ):
        if examples:
            rows = Section("", [Items([_quote(one) for one in examples], most=50, unfolded=5)], style="card")
            yield Section(heading, [Paragraph(about, "muted"), rows], link=link)
    if report.outputs:
        counts: list[list[Inline]] = [[shorten(o.label, 80), o.gold_rows, o.false, o.missed] for o in report.outputs]
        about = "“False” counts false positives, and “Missed” counts false negatives. Either makes a row wrong."
        yield Section("Errors by output", [Table(["Output", "Gold rows", "False", "Missed"], counts, most=50)], about)


def _explained(report: Report) -> str:
    """What the effects are for."""
    if report.target is not None:
        return f"the output “{shorten(report.target, 80)}”"
    return "the model's answer" if report.threshold is None else "the output with the highest score"


def _tiles(report: Report) -> Iterator[tuple[Inline, str]]:
    yield report.rows, "rows explained"
    if report.error_rate:
        yield share(report.error_rate.value), f"error rate ({interval(report.error_rate)})"
    elif report.uncertainty:
        yield share(report.uncertainty.value), "mean uncertainty"
    if len(report.label_sets) != 1:
        return
    [(name, part)] = report.label_sets.items()
    if coverage := part.coverage:
        low = Span(share(coverage.share.value), "bad" if coverage.trend == "higher" else "")
        yield low, f"of rows are unlike any stored row; {percent(coverage.expected)} is usual"
    if report.check and (check := report.check.label_sets[name]).checked:
        yield share(check.accuracy), "of stored rows get the right reason when the other rows explain them"


def _findings(report: Report) -> Table:
    rows: list[list[Inline]] = []
    details: list[Blocks] = []
    for one in report.findings:
        label_set = Span(f" {shorten(one.label_set, 40)}", "muted") if len(report.label_sets) > 1 else ""
        sizes = share(one.other_error_rate.value), round(one.rows), round(one.errors)
        rows.append([[Span(shorten(_subject(one), 240)), label_set], figure(one.error_rate), *sizes])
        about = Paragraph(" ".join([*finding_details(one), f"After the correction, {p_value(one.p_value)}."]))
        details.append([about, *map(_quote, one.examples)])
    return Table(["Findings", "Error rate", "On other rows", "Rows", "Errors"], rows, most=25, details=details)


def _label_set(report: Report, name: str, *, with_matrix: bool, commands: bool) -> Iterator[Block]:
    part = report.label_sets[name]
    about = (
        "Open one for its most typical rows, and the stored texts that they are like. “Low support” is the share of "
        "its rows that are unlike every stored row."
    )
    yield Section("The reasons", [*_reasons(report, name)], about, link="Reasons")
    if part.unexplained_groups:
        about = "These passages decided their rows, hold none of the reasons, and are as alike as those of one reason."
        yield Section("What no known reason explains", [*_unexplained(part, commands)], about, link="Unexplained")
    matrix = _confusion_matrix(part.cells) if with_matrix and part.cells else None
    cells = sorted(part.cells, key=lambda cell: not cell.errors)  # The kinds of error come first.
    slices = {str(column): list(groups) for column, groups in groupby(part.slices, lambda one: one.column)}
    for heading, link, first, tables in (
        ("Behind each prediction", "Predictions", None, {"Prediction": part.predictions}),
        ("Behind each cell of the confusion matrix", "Confusion matrix", matrix, {"Gold → prediction": cells}),
        ("Slices", "Slices", None, slices),
    ):
        if any(tables.values()):
            blocks: Blocks = [first, *(_breakdowns(report, column, groups) for column, groups in tables.items())]
            about = "The share of the rows that hold each reason and, in brackets, its mean effect where they do."
            yield Section(heading, blocks, about, link=link, page_only=True)
    yield Section("Not covered by this datastore", [*_coverage(part.coverage, commands)], link="Not covered")
    if report.check:
        check = report.check.label_sets[name]
        blocks = [Paragraph(check_summary(check)), Section("", check_blocks(check), page_only=True)]
        yield Section("Checking the datastore's labels", blocks, link="Datastore check")


def _reasons(report: Report, name: str) -> Iterator[Block]:
    part, by_passages = report.label_sets[name], report.evidence == "passages"
    reasons = [one for one in part.reasons if one.rows]
    if not report.errors:
        reasons.sort(key=lambda one: (-one.decides.value if one.decides else 0, -one.rows))
    nothing = Span(" (nothing to explain)", "muted")
    columns: dict[str, Sequence[Inline]] = {
        "label": [[Span(shorten(one.label, 120)), nothing if one.label == part.null_label else ""] for one in reasons],
        "Present in": [[share(one.share.value), Span(count(one.rows, "row"), "aside")] for one in reasons],
    }
    if by_passages:
        columns["Decides"] = [share(one.decides.value if one.decides else None) for one in reasons]
        columns["Mean effect"] = [None if one.effect is None else f"{one.effect:+.1f}" for one in reasons]
    columns["Low support"] = [percent(one.low_support) for one in reasons]
    if report.gold_rows:
        columns["Errors"] = [number(one.errors, 0 if (one.errors or 0) >= 9.95 else 1) for one in reasons]
    found = {one.labels[0] for one in report.findings if (one.label_set, one.labels[1:]) == (name, [])}
    drawn = [one.error_rate if report.errors else one.decides if part.stated else one.share for one in reasons]
    longest = max((bar.high for bar in drawn if bar), default=1)
    columns[""] = [_meter(bar, longest, one.label in found) for one, bar in zip(reasons, drawn, strict=True)]
    columns[MEASURES[report.ranked_by]] = [figure(getattr(one, report.ranked_by)) for one in reasons]
    legend = part.stated and (
        "A reason decides the rows whose explanation states it first, and for "
        f"{share(1 - part.stated.value)} none is stated. Effects are in log-odds of {_explained(report)}."
    )
    yield Table(
        [shorten(name, 40), *list(columns)[1:]],
        list(zip(*columns.values(), strict=True)),
        legend or "",
        most=200,
        details=[_typical_rows(one) for one in reasons],
        page_columns=["Low support", ""],
    )
    bars = "error rate" if report.errors else "share decided" if part.stated else "share present"
    unvoted = f" {count(idle, 'label')} got no vote." if (idle := len(part.reasons) - len(reasons)) else ""
    red = ", and red marks a finding" if found else ""
    yield Paragraph(f"The bars show the {bars}{red}.{unvoted}", "small", page_only=True)
    yield from (Note(note, "warn") for note in _label_set_notes(part, by_passages))


def _meter(bar: Estimate | None, longest: float, is_finding: bool) -> Inline:
    tone: Tone = "bad" if is_finding else ""
    return Meter(bar.value / longest, (bar.low / longest, bar.high / longest), tone) if bar else ""


def _typical_rows(reason: Reason) -> Blocks:
    lists = {
        "Most typical rows": [one for one in reason.typical if one not in reason.typical_errors],
        "Most typical errors": reason.typical_errors,
    }
    sections = [
        Section(heading, [_quote(one, reason.label) for one in rows]) for heading, rows in lists.items() if rows
    ]
    return [Items(sections, abreast=True)]


def _breakdowns(report: Report, column: str, groups: Sequence[Breakdown]) -> Table:
    """The main reasons of each prediction, of each cell of the confusion matrix, or of each slice."""
    rows: list[list[Inline]] = []
    for group in groups:
        names = [Span(shorten(name, 80)) for name in (group.gold, group.prediction, group.value) if name is not None]
        reasons: list[Inline] = []
        for label, held in [one for one in group.reasons.items() if one[1].value >= 0.005][:4]:
            effect = f" ({group.effects[label]:+.1f})" if abs(group.effects.get(label, 0)) >= 0.05 else ""
            reasons.append([tags([label]), f"\u00a0{percent(held.value)}{effect}\u2003"])
        measure = figure(group.error_rate if report.gold_rows and group.gold is None else group.uncertainty)
        rows.append([[names[0], *([" → ", name] for name in names[1:])], group.rows, measure, reasons])
    by_errors = report.gold_rows and all(group.gold is None for group in groups)
    return Table([column, "Rows", "Error rate" if by_errors else "Uncertainty", "Main reasons"], rows, most=30)


def _unexplained(part: LabelSetReport, commands: bool) -> Iterator[Block]:
    for group in part.unexplained_groups:
        wrong = f", wrong on {with_interval(group.error_rate)}" if group.error_rate else ""
        rows = Items([_quote(one) for one in group.examples], page_only=True)
        passages = Paragraph([[Span(f"“{text}”"), " "] for text in group.passages[:3]])
        heading: Inline = [Span(group.name), Span(f" · {count(group.rows, 'row')}{wrong}", "muted")]
        yield Section(heading, [passages, rows], style="card")
    if commands:
        yield Paragraph([Span("--to-label FILE", "code"), " writes these passages, for you to name and add."], "small")


def _coverage(found: Coverage | None, commands: bool) -> Iterator[Block]:
    sentence = _coverage_sentence(found)
    yield Note(sentence, "bad") if found and found.trend == "higher" else Paragraph(sentence)
    if not (found and found.groups):
        return
    cards = [
        Section(
            [count(group.rows, "row"), " ", Span(", ".join(group.words), "muted")],
            [_quote(one) for one in group.examples],
            style="card",
        )
        for group in found.groups
    ]
    yield Items(cards, abreast=True, page_only=True)
    if commands:
        advice = " writes a varied sample of these inputs. Fill in their labels, and give the file to "
        yield Paragraph(
            [Span("--to-label FILE", "code"), advice, Span("knn-explain add", "code"), "."], "small", page_only=True
        )


def _quote(one: Example, label: str | None = None) -> Quote:
    """With a `label`, also the stored text that its passage with that label is like, or else its nearest rows."""
    pair: Inline = [Span(" ‖ ", "muted"), _marked(one, "text_pair")] if one.text_pair else ""
    text: Inline = [_marked(one, "text"), pair]
    about: Inline = [f"Row {one.row:,} · ", Span(shorten(_answer(one), 240))]
    if label is None:
        nearest: Inline = [] if one.passages else [[" · like ", tags(row.labels[:1])] for row in one.neighbors[:1]]
        return Quote(text, [about, nearest])
    like = next((passage.like for passage in one.passages if passage.like and passage.label == label), None)
    stored: Inline = [Span(like), " ", tags([label])]
    similar = [("like", stored)] if like else similar_rows(one.neighbors)
    return Quote(text, [about, f" · {share(one.score)} present"], similar)


def _marked(one: Example, field: str) -> Span:
    """One field's text, in which each passage is marked and followed by its reason and its effect."""
    text, end = getattr(one, field), 0
    largest = max((abs(passage.effect or 0) for passage in one.passages), default=0.0)
    parts: list[Inline] = []
    for passage in (passage for passage in one.passages if passage.field == field):
        side = side_of(passage.effect, largest)
        parts += [text[end : passage.start], Mark(shorten(text[passage.start : passage.end], 400), side)]
        if side != "neither":
            reason: Inline = [Span(passage.label), ", "] if passage.label else ""
            note: Inline = "not read" if passage.effect is None else [reason, f"{passage.effect:+.1f}"]
            parts.append(Span(["(", note, ")"], "passage-note"))
        end = passage.end
    return Span([*parts, text[end:]])


def _how_to_read(report: Report, commands: bool) -> Section:
    voting = (
        "Each row here is cut into passages, and the stored texts nearest to a passage vote on its reason."
        if report.evidence == "passages"
        else "The stored texts nearest to a row in the model's hidden space vote on its reason."
    )
    paragraphs: list[Inline] = [
        f"A datastore holds texts that were each labelled with a reason. {voting}",
        "A row counts towards a reason by the probability that it holds it, so counts are estimates. "
        "Whiskers and ranges are 95% intervals, in which near-copies count as one row. They are not corrected for "
        "multiple comparisons; only the findings are. Uncertainty is the chance, by the model's own scores, that its "
        "answer is wrong. Low support means that a row is unlike every stored one.",
        [
            "A finding shows that a reason goes with errors. To learn whether training on such rows removes the "
            "errors, ",
            ["run ", Span("knn-explain compare", "code"), " on"] if commands else "compare",
            " the old and the retrained model.",
        ],
    ]
    blocks = [Paragraph(text, "small") for text in paragraphs]
    return Section("How to read this", blocks, link="How to read this", page_only=True)


def _figures(report: Report) -> str:
    """What `compare_reports` reads back from a page."""
    lists = dict.fromkeys(("predictions", "cells", "slices", "unexplained_groups"), True)
    detail = {**lists, "coverage": {"groups"}, "reasons": {"__all__": {"typical", "typical_errors"}}}
    whole = dict.fromkeys(("check", "likely_errors", "suspect_gold", "leading_group", "next_command"), True)
    left_out: Any = {**whole, "label_sets": {"__all__": detail}, "findings": {"__all__": {"examples"}}}
    figures = report.model_dump(mode="json", exclude=left_out)
    # Seven decimals are plenty, and keep thousands of labels from filling the page.
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 7))
    return json.dumps(rounded, separators=(",", ":"))


def title(report: Report) -> str:
    if report.errors:
        return f"The model is wrong on {report.errors:,} of {count(report.gold_rows, 'row')}"
    return f"The reasons behind {count(report.rows, 'prediction')}"


def headline(report: Report, *, gold: str = "a gold label") -> str:
    """The one thing to take away. It names a cause only if that is among the findings. `gold` is the reader's term."""
    if (group := report.leading_group) and report.error_rate:
        return (
            f"Errors are more common in a group that the reasons do not describe, “{group.name}”: the model is wrong "
            f"on {share(group.rate.value)} of its {count(len(group.rows), 'row')}, and on "
            f"{share(report.error_rate.value)} of all. The usual error is {group.mistake}."
        )
    if report.findings:
        return _findings_sentences(report)
    if report.errors == 0:
        return f"The model is right on every row that has {gold}."
    return f"Nothing found. {_why_nothing(report, gold)}{_next_reason(report)}" if report.errors else _commonest(report)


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


def _notes(report: Report) -> list[str]:
    """What a reader must know of the rows before trusting the figures."""
    tested = max((part.tested_rows for part in report.label_sets.values()), default=0)
    output = _explained(report).removeprefix("the ")
    candidates = {
        f"An output counts as predicted above a score of {report.threshold}.": report.threshold not in (None, 0.5),
        f"The {output} is predicted for {count(report.predicted or 0, 'row')}, and only there does a reason "
        "decide.": report.predicted not in (None, report.rows),
        f"Only the {output} counts for the errors.": report.target and report.threshold and report.gold_rows,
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


def _label_set_notes(part: LabelSetReport, by_passages: bool) -> list[str]:
    candidates = {
        "This label set has no null label, so every input is given one of its reasons. If only failures were "
        "labelled, ordinary inputs are given a cause of failure too: build the datastore again with "
        "--background FILE, a file of ordinary rows.": part.null_label is None and not by_passages,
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


def _subject(found: Finding) -> str:
    if found.counted_by == "effect":
        return f"rows decided by the reason {quoted(found.labels)}"
    return f"rows with {'both' if len(found.labels) > 1 else 'the reason'} {quoted(found.labels)}"


def _findings_sentences(report: Report) -> str:
    found, *others = report.findings
    names = [" with ".join(f"“{label}”" for label in one.labels) for one in others]
    further = f" Errors are also more common with {listed(names)}." if names else ""
    return (
        f"Errors are more common in {_subject(found)}: the model is wrong on {share(found.error_rate.value)} of them, "
        f"and on {share(found.other_error_rate.value)} of the others. These rows account for about "
        f"{found.errors:,.0f} of the {count(report.errors or 0, 'error')}.{further}"
    )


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
        return f"The reason that decides most often is “{label}”, in {share(most)} of the rows.{_next_reason(report)}"
    if any(part.stated for part in parts):
        return f"None of the datastore's reasons decides any row.{_next_reason(report)}"
    if not (top := max(reasons, key=lambda one: one.rows, default=None)) or not top.rows:
        return "No row holds any of the datastore's reasons."
    return f"The commonest reason is “{top.label}”, in {share(top.share.value)} of the rows."


def _next_reason(report: Report) -> str:
    """The largest group of no known reason or, where there are errors, the largest that has clearly more of them."""
    groups = [group for part in report.label_sets.values() for group in part.unexplained_groups]
    if overall := report.error_rate:
        groups = [group for group in groups if group.error_rate and group.error_rate.low > overall.high]
    if not (top := max(groups, key=lambda group: group.rows, default=None)):
        return ""
    wrong = f", and {share(top.error_rate.value)} of them are wrong" if top.error_rate else ""
    return f" Similar passages of no known reason decide {count(top.rows, 'row')}{wrong}. One is “{top.passages[0]}”"


def _about_likely_errors(report: Report) -> str:
    if report.risk_from == "reasons":
        return (
            "Rows without a gold label, ranked by how far their reasons point to another class than the predicted one, "
            "and by the model's own doubt."
        )
    return (
        "Rows without a gold label, least confident first. The reasons are not used for this ranking, because none of "
        "them goes with a particular class."
    )


def _about_suspect_gold(report: Report) -> str:
    if report.risk_from is None:
        return "The rows whose gold value lies furthest from the prediction. Read them: the gold value may be wrong."
    who = "the model and similar stored rows are" if report.risk_from == "reasons" else "the model is"
    return (
        f"These are the errors on which {who} surest of the prediction. Wrong gold labels are common here, "
        "but so are mistakes that the model has learnt well."
    )


def _answer(one: Example) -> str:
    """What the model said, and how that differs from gold."""
    wrong = [
        f"{kind}: {', '.join(labels)}"
        for kind, labels in (("false", one.false_labels), ("missed", one.missed_labels))
        if labels
    ]
    gold = [f"gold {one.gold}"] if one.gold not in (None, one.prediction) else []
    return " · ".join([f"predicted {one.prediction}", *(wrong or gold)])


def _next_step(report: Report) -> str:
    """What `next_command` is for."""
    if report.findings and not report.leading_group:
        return (
            "From a pool of other texts, pick rows with the reasons found above. Train on them, and compare the models."
        )
    if report.gold_rows:
        return "Look for groups of errors that these reasons do not describe."
    return "Pick some rows at random, label them with their true class, and run the report again."


def _coverage_sentence(found: Coverage | None) -> str:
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


def _confusion_matrix(cells: Sequence[Breakdown]) -> Table:
    """Counts, for the classes that occur most."""
    sizes: Counter[str] = Counter()
    for cell in cells:
        sizes.update({str(cell.gold): cell.rows, str(cell.prediction): cell.rows})
    classes = sorted(name for name, _ in sizes.most_common(_MOST_CLASSES))
    most = max(cell.rows for cell in cells)
    counts = {(cell.gold, cell.prediction): Shaded(f"{cell.rows:,}", cell.rows / most) for cell in cells}
    heads, names = classes, classes
    if sum(map(len, classes)) > 60:  # Long names would push most of the columns out of sight.
        heads, names = [str(i) for i, _ in enumerate(classes, 1)], [f"{i}. {one}" for i, one in enumerate(classes, 1)]
    rows: list[list[Inline]] = [
        [name, *(counts.get((gold, said), "0") for said in classes)] for name, gold in zip(names, classes, strict=True)
    ]
    return Table(["Gold", *heads], rows, "Each row is a gold class, and each column a predicted one.")
