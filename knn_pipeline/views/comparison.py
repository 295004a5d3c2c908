"""The view of two reports, or two models, compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from knn_pipeline.analysis.comparison import Comparison, LabelSetComparison, PairedChange
from knn_pipeline.analysis.report.results import Mistake
from knn_pipeline.analysis.results import Change, Trend
from knn_pipeline.views.blocks import Block, Inline, Items, Note, Quote, Section, Span, Steps, Table, Tone, View
from knn_pipeline.views.parts import facts, text_of
from knn_pipeline.views.text import count, nearby, p_value, percent, quoted, share, shorten

_VERDICTS: dict[Trend | None, str] = {"lower": "Better", "higher": "Worse", None: "No clear change"}
_TONES: dict[Trend | None, Tone] = {"lower": "good", "higher": "bad", None: "muted"}
_ARROWS: dict[Trend | None, str] = {"lower": "▼ ", "higher": "▲ ", None: ""}
_MEASURES = {"decides": "Share decided", "share": "Share present", "error_rate": "Error rate"}


def comparison_view(comparison: Comparison) -> View:
    lead = []
    for name, side in (("Before", comparison.before), ("After", comparison.after)):
        about = {"Inputs": side.data, "Rows": f"{side.rows:,}", "Datastore": side.datastore}
        lead.append(facts({name: nearby(side.model) or "a model in memory", **about}))
    heading = shorten(title(comparison), 160)
    return View(result=comparison, kind="knn-explain compare", title=heading, lead=lead, blocks=[*_blocks(comparison)])


def _blocks(comparison: Comparison) -> Iterator[Block]:
    if said := verdict(comparison):
        tone: Tone = "bad" if comparison.worse else "good" if comparison.trend else ""
        yield Note(f"{said} {_reasons_sentence(comparison)}".strip(), tone, headline=True)
    for name, part in comparison.label_sets.items():
        heading = name if len(comparison.label_sets) > 1 else ""
        sections = [_paired_table(name, part), _shares(comparison, name, part)]
        yield Section(heading, sections, style="part" if heading else "", link=heading)
    if paired := comparison.paired:
        broke = _changed_rows("Rows that broke", comparison.broke, paired.broke, "now predicted")
        mended = _changed_rows("Rows that were mended", comparison.mended, paired.mended, "was predicted")
        yield Items([broke, mended and replace(mended, page_only=True)], abreast=True)
    if command := comparison.next_command:
        which = "that got worse" if comparison.worse_on else "on which the model still errs more often"
        pick = f"From a pool of other texts, pick rows like those {which}. Train on them, and compare again."
        is_select = command.startswith("knn-explain select")
        yield Steps([(pick if is_select else "Look for groups among the errors that are left.", command)])


def _paired_table(name: str, part: LabelSetComparison) -> Section | None:
    """The reasons with errors before or after: those beyond chance first, and then by the size of the change."""
    changed = [(r.label, r.paired) for r in part.reasons if r.paired and r.paired.errors_after + r.paired.mended]
    changed.sort(key=lambda one: (one[1].trend is None, -abs(one[1].broke - one[1].mended), one[0]))
    rows: list[list[Inline]] = []
    for label, one in changed:
        way = _VERDICTS[one.trend].lower() + (f" ({p_value(one.p_value)})" if one.trend else "")
        errors = f"{one.errors_before:,} → {one.errors_after:,}"
        rows.append([shorten(label, 120), one.rows, errors, one.mended, one.broke, Span(way, _TONES[one.trend])])
    table = Table([shorten(name, 40), "Rows", "Errors", "Mended", "Broke", "Verdict"], rows, most=25)
    about = (
        "A row counts for a reason that was found in it before or after. The tests are corrected for the number of "
        "reasons."
    )
    return Section("Rows that were mended and rows that broke, by reason", [table], about) if rows else None


def _shares(comparison: Comparison, name: str, part: LabelSetComparison) -> Section:
    """Beside a paired comparison, which says more, these are folded away."""
    is_paired, has_gold = comparison.verdict_from == "paired", comparison.error_rate.difference is not None
    main = "decides" if any(one.decides and one.decides.difference for one in part.reasons) else "share"
    measures = {key: _MEASURES[key] for key in (main, "error_rate" if has_gold and not is_paired else "share")}
    columns = [shorten(name, 40), *(one for heading in measures.values() for one in (heading, "Change, in points"))]
    rows = [
        [shorten(reason.label, 120), *(cell for measure in measures for cell in _cells(getattr(reason, measure)))]
        for reason in sorted(part.reasons, key=lambda one: -abs(_gap(getattr(one, main))))
    ]
    caption = (
        "These 95% intervals treat the two reports' rows as independent, and are not corrected for the number of "
        "reasons. A dash marks a reason that a report's datastore lacks, or that has no rows with a gold label."
    )
    if (low := part.low_support).difference:
        caption += f" The share of rows with low support went from {share(low.before)} to {share(low.after)}."
    blocks = [Note(_movement(part, main), headline=not has_gold), Table(columns, rows, caption, most=1_000)]
    folded = Section("How common each reason is", blocks, folded=True, page_only=True)
    return folded if is_paired else Section("", blocks)


def _cells(change: Change) -> list[Inline]:
    points = Span(_ARROWS[change.trend] + _points(change), "" if change.trend else "muted")
    return [f"{share(change.before)} → {share(change.after)}", points]


def _changed_rows(heading: str, rows: Sequence[Mistake], total: int, when: str) -> Section | None:
    quotes = []
    for row in rows:
        gold, said = Span(shorten(str(row.gold), 80)), Span(shorten(row.prediction, 80))
        quotes.append(Quote(text_of(row.text, row.text_pair), [f"Row {row.row:,} · gold ", gold, f" · {when} ", said]))
    return Section(f"{heading}: {total:,}", [Items(quotes, most=12, unfolded=5)], style="card") if rows else None


def title(comparison: Comparison) -> str:
    if comparison.worse is None:
        return "Which reasons grew and shrank"
    overall, verdict = comparison.trend, _VERDICTS[comparison.trend]
    if overall != "higher" and comparison.worse_on:
        return f"{verdict} overall, but worse on {quoted(comparison.worse_on)}"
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
            f"to {percent(paired.errors_after / paired.rows, 1)}, a change of {_points(paired)} points."
        )
    if rate.difference is None:
        return None
    shared = f" They share only {count(paired.rows, 'row')}." if paired else ""
    return (
        f"The error rate went from {percent(rate.before, 1)} to {percent(rate.after, 1)}, a change of {_points(rate)} "
        f"points. The two reports are compared as independent samples.{shared}"
    )


def _reasons_sentence(comparison: Comparison) -> str:
    """The reasons whose error rate went either way beyond chance, surest first."""
    if comparison.paired is None or not comparison.label_sets:
        return ""
    reasons = [one for part in comparison.label_sets.values() for one in part.reasons]
    changed = sorted((x.p_value, one.label, x.trend) for one in reasons if (x := one.paired) and x.trend)
    ways = {_VERDICTS[way]: [label for _, label, trend in changed if trend == way] for way in _VERDICTS}
    if comparison.trend == "higher":
        ways[_VERDICTS["higher"]] = comparison.worse_on
    said = " ".join(f"{word} on {quoted(labels)}." for word, labels in ways.items() if labels)
    return said or "No single reason stands out beyond chance."


def _points(change: Change | PairedChange) -> str:
    """A difference in percentage points, with its interval."""
    if (gap := change.difference) is None:
        return "–"
    return f"{100 * gap.value:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})"


def _gap(change: Change) -> float:
    return (change.after or 0) - (change.before or 0)


def _movement(part: LabelSetComparison, measure: str) -> str:
    changes = ((reason.label, getattr(reason, measure)) for reason in part.reasons)
    moved = sorted((one for one in changes if one[1].trend), key=lambda one: -_gap(one[1]))
    rows = " of the rows decided" if measure == "decides" else ""
    ends = [(moved[0], "higher", "grew"), (moved[-1], "lower", "shrank")] if moved else []
    sentences = [
        f"“{label}” {verb} most, from {share(change.before)} to {share(change.after)}{rows}."
        for (label, change), way, verb in ends
        if change.trend == way
    ]
    return " ".join(sentences) or "No reason's share changed by more than chance would explain."
