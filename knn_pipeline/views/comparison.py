"""The view of two reports, or two models, compared."""

from collections.abc import Iterator, Sequence
from functools import partial

from knn_pipeline.analysis.comparison import Comparison, LabelSetComparison, PairedChange
from knn_pipeline.analysis.rates import Change
from knn_pipeline.analysis.report.results import Mistake
from knn_pipeline.analysis.results import Trend
from knn_pipeline.views.blocks import (
    Block,
    Chart,
    Inline,
    Items,
    Note,
    Quote,
    Section,
    Span,
    Step,
    Steps,
    Table,
    Tiles,
    Tone,
    View,
)
from knn_pipeline.views.charts import Bar, Colour, bar_chart
from knn_pipeline.views.parts import facts, text_of
from knn_pipeline.views.text import count, p_value, percent, quoted, share, shorten

_VERDICTS: dict[Trend | None, str] = {"lower": "Better", "higher": "Worse", None: "No clear change"}
_TONES: dict[Trend | None, Tone] = {"lower": "good", "higher": "bad", None: "muted"}
_ARROWS: dict[Trend | None, str] = {"lower": "▼ ", "higher": "▲ ", None: ""}
_MEASURES = {"decides": "Share decided", "share": "Share present", "error_rate": "Error rate"}
_MOST_BARS = 12


def comparison_view(comparison: Comparison) -> View:
    lead = [
        facts(
            {
                name: side.model or "a model in memory",
                "Inputs": side.data,
                "Rows": f"{side.rows:,}",
                "Datastore": side.datastore,
            }
        )
        for name, side in (("Before", comparison.before), ("After", comparison.after))
    ]
    heading = shorten(title(comparison), 160)
    return View(result=comparison, kind="knn-explain compare", title=heading, lead=lead, blocks=[*_blocks(comparison)])


def _blocks(comparison: Comparison) -> Iterator[Block]:
    if said := verdict(comparison):
        tone: Tone = "bad" if comparison.worse else "good" if comparison.trend else ""
        yield Note(f"{said} {_reasons_sentence(comparison) or ''}".strip(), tone, headline=True)
    yield Tiles([*_tiles(comparison)])
    for name, part in comparison.label_sets.items():
        sections = [_paired_table(name, part), _shares(comparison, name, part)]
        yield (
            Section(name, sections, style="part", link=name)
            if len(comparison.label_sets) > 1
            else Section("", sections)
        )
    if comparison.paired and (comparison.broke or comparison.mended):
        cards = [
            _changed_rows("Rows that broke", comparison.broke, comparison.paired.broke, "now predicted"),
            _changed_rows(
                "Rows that were mended", comparison.mended, comparison.paired.mended, "was predicted", page_only=True
            ),
        ]
        yield Section("The rows that changed", page_only=True)
        yield Items(cards, abreast=True)
    if comparison.next_command:
        yield Steps([Step(_next_step(comparison), comparison.next_command)])


def _tiles(comparison: Comparison) -> Iterator[tuple[Inline, str]]:
    if (paired := comparison.paired) and comparison.verdict_from == "paired":
        yield (
            f"{paired.errors_before:,} → {paired.errors_after:,}",
            f"errors. Their rate changed by {_points(paired)} points",
        )
        yield Span(paired.mended, "good"), "mended: wrong before, and right now"
        yield Span(paired.broke, "bad"), "broke: right before, and wrong now"
        return
    changes = {"error rate": comparison.error_rate}
    changes |= {f"not covered by “{name}”": part.low_support for name, part in comparison.label_sets.items()}
    yield from (
        (_before_and_after(one), f"{what}: {_points(one)} points") for what, one in changes.items() if one.difference
    )


def _paired_table(name: str, part: LabelSetComparison) -> Section | None:
    """The reasons with errors before or after: those beyond chance first, and then by the size of the change."""
    changed = [(r.label, r.paired) for r in part.reasons if r.paired and r.paired.errors_after + r.paired.mended]
    changed.sort(key=lambda one: (one[1].trend is None, -abs(one[1].broke - one[1].mended), one[0]))
    rows: list[list[Inline]] = [
        [
            shorten(label, 120),
            one.rows,
            f"{one.errors_before:,} → {one.errors_after:,}",
            one.mended,
            one.broke,
            Span(_direction(one), _TONES[one.trend]),
        ]
        for label, one in changed
    ]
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
    columns, rows = [shorten(name, 40)], []
    for heading in measures.values():
        columns += [heading, "Change, in points"]
    for reason in sorted(part.reasons, key=lambda one: -abs(_gap(getattr(one, main)))):
        row: list[Inline] = [shorten(reason.label, 120)]
        for change in (getattr(reason, measure) for measure in measures):
            row += [
                _before_and_after(change),
                Span(_ARROWS[change.trend] + _points(change), "" if change.trend else "muted"),
            ]
        rows.append(row)
    caption = (
        "These 95% intervals treat the two reports' rows as independent, and are not corrected for the number of "
        "reasons. A dash marks a reason that a report's datastore lacks, or that has no rows with a gold label."
    )
    blocks = [
        Note(_movement(part, main), headline=not has_gold),
        Items([_chart(part, measure) for measure in measures], abreast=True),
        Table(columns, rows, caption, most=1_000),
    ]
    return (
        Section("How common each reason is", blocks, folded=True, page_only=True) if is_paired else Section("", blocks)
    )


def _chart(part: LabelSetComparison, measure: str) -> Chart | None:
    """The largest differences, from the greatest rise to the greatest fall; those beyond chance are chosen first."""
    of_shares: dict[Trend | None, Colour] = {"higher": "accent", "lower": "violet", None: "muted"}
    bars = [
        Bar(
            label,
            gap.value,
            (gap.low, gap.high),
            of_shares[one.trend] if measure != "error_rate" else _TONES[one.trend] or "muted",
            _before_and_after(one),
        )
        for label, one in ((reason.label, getattr(reason, measure)) for reason in part.reasons)
        if (gap := one.difference)
    ]
    largest = sorted(bars, key=lambda bar: (bar.colour == "muted", -abs(bar.value or 0)))[:_MOST_BARS]
    draw = partial(
        bar_chart,
        sorted(largest, key=lambda bar: -(bar.value or 0)),
        title=f"Change in {_MEASURES[measure].lower()} by reason",
        axis_label="Change, in percentage points",
        value_format=lambda value: f"{100 * value:+.3g}" if abs(value) > 1e-9 else "0",
    )
    return Chart(_MEASURES[measure], draw, "Grey changes are not statistically significant.") if bars else None


def _changed_rows(
    heading: str, rows: Sequence[Mistake], total: int, when: str, *, page_only: bool = False
) -> Section | None:
    quotes = [
        Quote(
            text_of(row.text, row.text_pair),
            [
                f"Row {row.row:,} · gold ",
                Span(shorten(str(row.gold), 80)),
                f" · {when} ",
                Span(shorten(row.prediction, 80)),
            ],
        )
        for row in rows
    ]
    blocks = [Items(quotes, most=12, unfolded=5)]
    return Section([f"{heading}: ", Span(total, "muted")], blocks, style="card", page_only=page_only) if rows else None


def _before_and_after(change: Change) -> str:
    return f"{share(change.before)} → {share(change.after)}"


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
            f"to {percent(paired.errors_after / paired.rows, 1)}."
        )
    if rate.difference is None:
        return None
    shared = f" They share only {count(paired.rows, 'row')}." if paired else ""
    return (
        f"The error rate went from {percent(rate.before, 1)} to {percent(rate.after, 1)}, a change of {_points(rate)} "
        f"points. The two reports are compared as independent samples.{shared}"
    )


def reasons_that_went(comparison: Comparison, way: Trend) -> list[str]:
    """The reasons whose error rate went that way beyond chance, surest first."""
    changes = [(one.paired, one.label) for part in comparison.label_sets.values() for one in part.reasons]
    return [label for _, label in sorted((c.p_value, label) for c, label in changes if c and c.trend == way)]


def _reasons_sentence(comparison: Comparison) -> str | None:
    if comparison.paired is None or not comparison.label_sets:
        return None
    ways: tuple[Trend, Trend] = ("lower", "higher")
    said = [f"{_VERDICTS[way]} on {quoted(labels)}." for way in ways if (labels := reasons_that_went(comparison, way))]
    return " ".join(said) or "No single reason changed clearly enough to rule out chance."


def _direction(change: PairedChange) -> str:
    return f"{_VERDICTS[change.trend].lower()} ({p_value(change.p_value)})" if change.trend else "no clear change"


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


def _next_step(comparison: Comparison) -> str:
    """What `next_command` is for."""
    if not (comparison.next_command or "").startswith("knn-explain select"):
        return "Look for groups among the errors that are left."
    which = "that got worse" if comparison.worse_on else "on which the model still errs more often"
    return f"From a pool of other texts, pick rows like those {which}. Train on them, and compare again."
