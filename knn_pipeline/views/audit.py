"""The view of a datastore's audit, and the blocks that it shares with the audit of rationales."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple

from knn_pipeline.analysis.audit.association import HeatMap, Importance, OcclusionPoint, Robustness
from knn_pipeline.analysis.audit.auditing import LabelSetAudit, Measures
from knn_pipeline.analysis.audit.effects import EditTest, Replacement
from knn_pipeline.analysis.audit.perturbing import RANKINGS, TFIDF_TERMS
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.views.blocks import (
    Block,
    Blocks,
    Chart,
    Inline,
    Items,
    Note,
    Paragraph,
    Quote,
    Section,
    Shaded,
    Span,
    Table,
    Tone,
    View,
)
from knn_pipeline.views.charts import Line, line_chart
from knn_pipeline.views.text import number, percent, shorten

Test = Replacement | EditTest | Robustness | Importance

NOISE_AXIS = "Noise σ, as a multiple of the embeddings' root mean square"
_RULE = (
    "A check passes if its 95% interval lies above zero and its figure reaches the margin, the least that is taken to "
    "matter. It fails if the whole interval lies under the margin, unless the test was not shown to work on these "
    "inputs. Otherwise it is undecided. The verdict is 'associated' if every check passes, 'not associated' if any "
    "fails, and otherwise 'inconclusive'. Under noise, the figures are correlations within a level, or differences of "
    "them. All others are differences between two shares of the inputs."
)
_CAVEAT = (
    "Passing these tests is necessary for a faithful explanation, and not sufficient: they show that explanation and "
    "prediction move together, not that the explanation is the cause of the prediction."
)
_CREDIT = (
    "Robustness equivalence and feature importance agreement are the tests of Wiegreffe, Marasović and Smith (EMNLP "
    "2021); the controls, the intervals and the rules of the verdicts are not theirs. Intervals are 95% bootstrap "
    "intervals over the inputs."
)
# For each test: its title, and the field and the heading of its main figure in the table of controls.
_TESTS = {
    "effects": ("Replacing the first reason", "beyond_rewording", "Replacing"),
    "edits": ("Edits by people", "difference", "Edits"),
    "robustness": ("Robustness equivalence", "correlation", "Noise"),
    "importance": ("Feature importance agreement", "cross_effect", "Hidden tokens"),
}
_CONTROLS = {
    "shuffled_labels": ("Shuffled labels", "the same neighbours, with the stored rows' labels dealt out at random"),
    "stored_sample": ("Stored sample", "this datastore, cut down to the rows that the other controls search"),
    "random_weights": ("Random weights", "keys from the same architecture, untrained"),
    "base_model": ("Base model", "keys from the checkpoint before fine-tuning"),
    "tfidf": ("TF-IDF", f"keys from the counts of the {TFIDF_TERMS:,} commonest tokens, with no model"),
}
_TONES: dict[str, Tone] = {"associated": "good", "passed": "good", "not associated": "bad", "failed": "bad"}


def audit_view(audits: Mapping[str, LabelSetAudit]) -> View:
    sections = [Section(name, [*_label_set(found)], link=name) for name, found in audits.items()]
    return audit_page(audits, "Is the explanation about the model?", sections)


def audit_page(result: object, title: str, blocks: Blocks) -> View:
    """The blocks, between the caveat and the rule that hold for every audit."""
    rule = Section("How a verdict is reached", [Paragraph(_RULE, "small")])
    blocks = [Paragraph(_CAVEAT, "muted"), *blocks, rule]
    return View(result=result, kind="Faithfulness audit", title=title, blocks=blocks, footer=_CREDIT)


def _label_set(found: LabelSetAudit) -> Iterator[Block]:
    own = f" {found.own_rows:,} had an input's own text or group, and were left out." if found.own_rows else ""
    yield Paragraph(f"{found.rows:,} inputs were explained by {found.stored_rows:,} stored rows.{own}", "muted")
    yield from (Note(reason, "warn") for reason in found.skipped)
    yield _controls(found)
    if test := found.effects:
        what = "The passages of each input's first reason, which has the largest effect, are replaced by stored text."
        if test.rows:
            what += (
                f" On {test.rows:,} inputs, that changed {test.taken_out.value:.0%} of the predictions when the stored "
                f"row did not have the reason, and {test.reworded.value:.0%} when it did."
            )
        yield verdict_section(_TESTS["effects"][0], test, what)
    if edits := found.edits:
        what = (
            f"Of {edits.edits:,} edits that took out a reason for the prediction, {edits.first_reason_edits:,} "
            f"took out the first reason. Of those, {edits.first_reason.value:.0%} changed the prediction, and of the "
            f"others {edits.other_reasons.value:.0%}. On average they altered {edits.first_reason_words:.1f} words, "
            f"and the others {edits.other_reasons_words:.1f}."
        )
        yield verdict_section(_TESTS["edits"][0], edits, what)
    if found.robustness and found.importance:
        names = "prediction", "top label"
        yield robustness_section(found.robustness, names, shuffled=found.controls["shuffled_labels"].robustness)
        yield importance_section(_TESTS["importance"][0], found.importance, names, "Changes of the {}")
        yield heat_map_section(found.heat_maps, names)


def _controls(found: LabelSetAudit) -> Table:
    """Each test's main figure and verdict, for the datastore and for each control."""
    tests = {name: entry for name, entry in _TESTS.items() if getattr(found, name)}

    def row(title: str, side: Measures) -> list[Inline]:
        cells: list[Inline] = [title, with_interval(side.agreement, 2)]
        for test, field in ((getattr(side, name), field) for name, (_, field, _) in tests.items()):
            outcome = Span(_outcome(test.verdict.outcome), "below") if test and test.verdict else ""
            cells.append([with_interval(test and getattr(test, field), 2), outcome])
        return cells

    commonest = f", against {percent(one.value)} by the commonest answer" if (one := found.commonest_answer) else ""
    legend = (
        "Prediction and explanation share an encoder, so they move together a little even when the labels mean "
        "nothing. A result counts only as far as it beats the controls, which explain the same predictions "
        f"in other ways. {' '.join('{}: {}.'.format(*_CONTROLS[name]) for name in found.controls)} Agreement is how "
        f"often the model's answer can be guessed from the labels alone{commonest}. The other figures are those of "
        "each test's first check. For replacing it is the second, and for hidden tokens the mean of the first two."
    )
    rows = [row("This datastore", found), *(row(_CONTROLS[name][0], one) for name, one in found.controls.items())]
    return Table(["Explained by", "Agreement", *(heading for *_, heading in tests.values())], rows, legend)


def _outcome(word: str) -> Span:
    return Span(word, _TONES.get(word, "warn"))


def with_interval(figure: Estimate | None, digits: int = 3) -> str:
    return "{} [{}, {}]".format(*(number(one, digits) for one in astuple(figure))) if figure else "–"


def verdict_section(title: str, test: Test, what: str, charts: Blocks = ()) -> Section:
    """A test's verdict and its checks. `what` says what the test does."""
    verdict = test.verdict
    assert verdict is not None
    checks: list[list[Inline]] = [
        [one.claim.capitalize(), with_interval(one.effect), f"{one.margin:g}", _outcome(one.result)]
        for one in verdict.checks
    ]
    why = None if verdict.outcome == "associated" else Note(verdict.reason, _TONES.get(verdict.outcome, "warn"))
    table = Table(["Check", "Figure [95% interval]", "Margin", "Result"], checks)
    blocks = [Paragraph(what), why, table, Items(charts, abreast=True)]
    return Section([f"{title}: ", _outcome(verdict.outcome)], blocks)


def banded(label: str, points: Sequence[object], x: str, y: str, *, dashed: bool = False) -> Line:
    """A curve with its interval. `x` and `y` name fields of the points."""
    values, lows, highs = zip(*(astuple(getattr(point, y)) for point in points), strict=True)
    return Line(label.capitalize(), [getattr(point, x) for point in points], values, (lows, highs), dashed)


def robustness_section(
    test: Robustness, names: tuple[str, str], *more: Chart, shuffled: Robustness | None = None
) -> Section:
    """`names` are what the audit calls the prediction and the explanation."""
    lines = [banded(name, test.curve, "level", f"{side}_changed") for name, side in zip(names, RANKINGS, strict=False)]
    if shuffled:
        lines.append(banded("shuffled labels", shuffled.curve, "level", "explanation_changed", dashed=True))
    chart = line_chart("What changes under noise", lines, NOISE_AXIS, log_x=True)
    what = "Noise is added to the token embeddings. Does the {1} change on the inputs whose {0} does?".format(*names)
    return verdict_section(_TESTS["robustness"][0], test, what, [chart, *more])


def importance_section(title: str, test: Importance, names: tuple[str, str], damage: str, note: str = "") -> Section:
    """`damage` is the title of the chart of an output, whose name it takes in braces."""
    tokens, charts = [*(f"{name}'s tokens" for name in names), "random tokens"], []
    for name, side in zip(names, RANKINGS, strict=False):
        lines = []
        for label, ranking in zip(tokens, RANKINGS, strict=True):
            start = OcclusionPoint(0.0, ranking, Estimate(0, 0, 0), Estimate(0, 0, 0))  # Nothing hidden, nothing lost.
            points = [start, *(point for point in test.curve if point.ranking == ranking)]
            lines.append(banded(label, points, "ratio", f"{side}_damage", dashed=ranking == "random"))
        charts.append(line_chart(damage.format(name), lines, "Tokens hidden", x_format="{:.0%}".format))
    what = (
        "The tokens that matter most to the {} are hidden, and then those that matter most to the {}. Does the other "
        "one suffer more than when random tokens are hidden? {}"
    )
    return verdict_section(title, test, what.format(*names, note).strip(), charts)


def heat_map_section(maps: Sequence[HeatMap], names: tuple[str, str]) -> Section:
    def line(name: str, answer: str, tokens: Sequence[str], scores: Sequence[float], tone: Tone) -> Inline:
        shaded: Inline = [[Shaded(token, score, tone), " "] for token, score in zip(tokens, scores, strict=True)]
        heading = [Span(f"{name.capitalize()} ", "muted"), Span(shorten(answer, 300), "bold")]
        return Span([*heading, Span(shaded, "below")], "below")

    quotes = []
    for one in maps:
        first = line(names[0], one.prediction, one.tokens, one.prediction_scores, "")
        quotes.append(Quote([first, line(names[1], one.explanation, one.tokens, one.explanation_scores, "bad")]))
    about = "The darker a token, the larger the gradient at its embedding. The inputs are evenly spaced."
    return Section("Token heat maps", [Section("", [Items(quotes)], style="card")], about, page_only=True)
