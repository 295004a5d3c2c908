"""The view of a datastore's audit, and the blocks that it shares with the audit of rationales."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from knn_pipeline.analysis.audit.auditing import Control, LabelSetAudit, Measures
from knn_pipeline.analysis.audit.edits import EditTest
from knn_pipeline.analysis.audit.importance import HeatMap, Importance
from knn_pipeline.analysis.audit.replacing import Replacement
from knn_pipeline.analysis.audit.robustness import Robustness
from knn_pipeline.analysis.audit.verdicts import CAVEAT, RULE, Estimate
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
    Tiles,
    Tone,
    View,
)
from knn_pipeline.views.charts import Line, line_chart
from knn_pipeline.views.text import number, percent, shorten

Test = Replacement | EditTest | Robustness | Importance

NOISE_AXIS = "Noise σ, as a multiple of the embeddings' RMS"
CREDIT = (
    "Robustness equivalence and feature importance agreement are the tests of Wiegreffe, Marasović and Smith (EMNLP "
    "2021); the controls, the intervals and the rules of the verdicts are not theirs. Intervals are 95% bootstrap "
    "intervals over the inputs."
)
_TITLES = {
    "effects": "Replacing the first reason",
    "edits": "Edits by people",
    "robustness": "Robustness equivalence",
    "importance": "Feature importance agreement",
}
_TONES: dict[str, Tone] = {"associated": "good", "passed": "good", "not associated": "bad", "failed": "bad"}


@dataclass(frozen=True)
class Terms:
    """What an audit calls its two outputs, and the damage to each."""

    prediction: str
    explanation: str
    prediction_damage: str
    explanation_damage: str


RULE_SECTION = Section("How a verdict is reached", [Paragraph(RULE, "small")])
_TERMS = Terms("prediction", "explanation", "Predictions that change", "Top labels that change")


def audit_view(audits: Mapping[str, LabelSetAudit]) -> View:
    sections = [Section(name, [*_label_set(found)], link=name) for name, found in audits.items()]
    return View(
        result=audits,
        kind="Faithfulness audit",
        title="Is the explanation about the model?",
        lead=["These tests ask of each label set whether its explanations move with the model's predictions."],
        blocks=[Paragraph(CAVEAT, "muted"), *sections, RULE_SECTION],
        footer=CREDIT,
    )


def _label_set(found: LabelSetAudit) -> Iterator[Block]:
    projection = "" if found.projection == "none" else f" (projection: {found.projection})"
    setting = (
        f"{found.rows:,} inputs were explained by {found.stored_rows:,} stored rows. The vectors compared are "
        f"{found.representation}{projection}, k is {found.k} and the temperature is {found.temperature:.3g}."
    )
    if found.own_rows:
        setting += f" {found.own_rows:,} of the stored rows had an input's own text or group, and were left out."
    yield Paragraph(setting, "muted")
    yield from (Note(reason, "warn") for reason in found.skipped)
    tiles = [verdict_tile(title, test) for field, title in _TITLES.items() if (test := getattr(found, field))]
    if found.agreement and found.commonest_answer:
        what = (
            "of the model's answers can be guessed from the reasons alone, against "
            f"{percent(found.commonest_answer.value)} by always guessing the commonest"
        )
        tiles.append((Span(percent(found.agreement.value), "bold"), what))
    yield Tiles(tiles)

    if found.effects:
        about = (
            "This is a test of effects. The first reason is the one with the largest effect. Effects are measured by "
            "deleting passages, so deleting them again would prove nothing."
        )
        yield verdict_section(_TITLES["effects"], found.effects, _about(found.effects), about=about)
        if found.edits:
            yield verdict_section(
                _TITLES["edits"], found.edits, _about(found.edits), about="This is a test of effects."
            )
        about = (
            "Each control names a first reason in another way, and gets the same tests. Even a meaningless label tends "
            "to sit on the passage that counts most, so every control does well under “Right passages?”. A verdict of "
            "“associated” needs the right name too."
        )
        yield Section("Controls of the effects", [_of_effects(found)], about)
    if found.robustness and found.importance:
        about = "This is a test of labels."
        what = "Noise is added to the token embeddings. Does the top label change on the inputs whose prediction does?"
        chart = noise_chart(found.robustness, _TERMS, found.controls["shuffled_labels"].robustness)
        details: Blocks = [Items([chart], abreast=True)]
        yield verdict_section(_TITLES["robustness"], found.robustness, what, details, about=about)
        what = (
            "The tokens that matter most to the prediction are hidden, and then those that matter most to the top "
            "label. Does the other one change more often than when random tokens are hidden?"
        )
        details = importance_details(found.importance, _TERMS)
        yield verdict_section(_TITLES["importance"], found.importance, what, details, about=about)
    about = (
        "Prediction and explanation share an encoder, so they move together a little even when the labels mean "
        "nothing. Each control explains the same predictions in another way. A result counts for this datastore only "
        "as far as it beats the controls."
    )
    yield Section("Controls of the labels", [_of_labels(found), *map(_described, found.controls.values())], about)
    if found.heat_maps:
        yield heat_map_section(found.heat_maps, _TERMS)


def _described(control: Control) -> Paragraph:
    lead = f" The datastore's agreement minus this control's is {with_interval(control.agreement_lead)}."
    return Paragraph(control.description + (lead if control.agreement_lead else ""), "small", page_only=True)


def _about(test: Replacement | EditTest) -> str:
    """What a test of effects does, and what came of it."""
    if isinstance(test, EditTest):
        return (
            f"Of {test.edits:,} edits that took out a reason for the prediction, {test.first_reason_edits:,} "
            f"took out the first reason. Of those, {test.first_reason.value:.0%} changed the prediction, and of the "
            f"others {test.other_reasons.value:.0%}. On average they altered {test.first_reason_words:.1f} words, and "
            f"the others {test.other_reasons_words:.1f}."
        )
    about = "The passages of each input's first reason are replaced by a passage from a stored row."
    if test.rows:
        about += (
            f" On {test.rows:,} inputs, that changed {test.taken_out.value:.0%} of the predictions when the stored row "
            f"did not have the reason, and {test.reworded.value:.0%} when it did."
        )
    if test.rows_with_other_text:
        about += (
            f" On the {test.rows_with_other_text:,} inputs with enough other text, replacing the reason's passages "
            f"changed {test.other_text.value + test.beyond_other_text.value:.0%}, and replacing as much other text "
            f"changed {test.other_text.value:.0%}."
        )
    return about


def _of_effects(found: LabelSetAudit) -> Table:
    columns = ["Explained by", "Right passages?", "Right name?", "Edits by people"]
    rows: list[list[Inline]] = [
        [
            name,
            with_interval(side.effects.beyond_other_text),
            _judged(side.effects, side.effects.beyond_rewording),
            _judged(side.edits, side.edits.difference if side.edits else None),
        ]
        for name, side in _sides(found).items()
        if side.effects
    ]
    width = None if found.edits else -1
    legend = [
        "Each figure is a difference between two shares of changed predictions.",
        "Right passages: replacing the first reason's passages, minus replacing as much other text.",
        "Right name: replacing them by text without that reason, minus replacing them by text with it.",
        "Edits by people: the edits that took out the first reason, minus the others.",
    ]
    return Table(columns[:width], [row[:width] for row in rows], " ".join(legend[:width]))


def _of_labels(found: LabelSetAudit) -> Table:
    columns = ["Explained by", "Stored rows", "Agreement", "Correlation under noise", "Shared tokens"]
    rows: list[list[Inline]] = [
        [
            name,
            f"{side.stored_rows:,}",
            with_interval(side.agreement),
            _judged(side.robustness, side.robustness.correlation if side.robustness else None),
            _judged(side.importance, side.importance.cross_effect if side.importance else None),
        ]
        for name, side in _sides(found).items()
    ]
    legend = (
        "Shared tokens: how much more often the prediction or the top label changes when the other's most important "
        "tokens are hidden than when random ones are."
    )
    if found.commonest_answer:
        legend = (
            "Agreement: how often the model's answer can be guessed from the labels alone. Always guessing the "
            "commonest "
            f"answer gives {with_interval(found.commonest_answer)}. {legend}"
        )
    return Table(columns, rows, legend)


def _sides(found: LabelSetAudit) -> dict[str, Measures]:
    names = {name.replace("_", " ").replace("tfidf", "TF-IDF"): control for name, control in found.controls.items()}
    return {"this datastore": found, **names}


def _judged(test: Test | None, figure: Estimate | None) -> Inline:
    """A test's main figure, with its verdict on a second line."""
    return [with_interval(figure), Span(_outcome(test.verdict.outcome), "below") if test and test.verdict else ""]


def _outcome(word: str) -> Span:
    return Span(word, _TONES.get(word, "warn"))


def with_interval(figure: Estimate | None) -> str:
    return "–" if figure is None else f"{figure.value:.3f} [{figure.low:.3f}, {figure.high:.3f}]"


def verdict_tile(title: str, test: Test) -> tuple[Inline, str]:
    assert test.verdict is not None
    outcome = test.verdict.outcome
    return Span(Span(outcome.capitalize(), "bold"), _outcome(outcome).style), title


def verdict_section(
    title: str, test: Test, what: str, details: Blocks = (), *, about: str = "", link: str = ""
) -> Section:
    """A test's verdict and its checks. `what` says what the test does, and `details` follow on a page."""
    verdict = test.verdict
    assert verdict is not None
    passed = verdict.outcome == "associated"
    checks: list[list[Inline]] = [
        [one.claim.capitalize(), with_interval(one.effect), f"{one.margin:g}", _outcome(one.result)]
        for one in verdict.checks
    ]
    blocks = [
        Paragraph(what),
        Note(
            "Every check passed." if passed else verdict.reason, _TONES.get(verdict.outcome, "warn"), page_only=passed
        ),
        Table(["Check", "Figure [95% interval]", "Margin", "Result"], checks),
        Section("", [Paragraph(verdict.rule.removeprefix(RULE), "small"), *details], page_only=True),
    ]
    return Section([f"{title}: ", _outcome(verdict.outcome)], blocks, about, link=link)


def banded(label: str, x: Sequence[float], figures: Sequence[Estimate], *, dashed: bool = False) -> Line:
    values, lows, highs = zip(*((figure.value, figure.low, figure.high) for figure in figures), strict=True)
    return Line(label, x, values, lows, highs, dashed)


def noise_chart(test: Robustness, terms: Terms, shuffled: Robustness | None = None) -> Chart:
    levels, title = [point.level for point in test.curve], "What changes under noise"
    lines = [
        banded(terms.prediction.capitalize(), levels, [point.prediction_changed for point in test.curve]),
        banded(terms.explanation.capitalize(), levels, [point.explanation_changed for point in test.curve]),
    ]
    if shuffled:
        lines.append(banded("Shuffled labels", levels, [p.explanation_changed for p in shuffled.curve], dashed=True))
    caption = (
        f"The {terms.prediction}'s curve reaches half its height at σ = {number(test.prediction_halfway, 2)}, and the "
        f"{terms.explanation}'s at {number(test.explanation_halfway, 2)}. The embeddings' root mean square (RMS) is "
        f"{test.embedding_rms:.3g}."
    )
    draw = partial(line_chart, lines, title=title, x_label=NOISE_AXIS, y_label="Changed", y_limits=(0, 1), log_x=True)
    return Chart(title, draw, caption)


def importance_details(test: Importance, terms: Terms) -> Blocks:
    """A chart of the damage to each output, and how the two rankings of the tokens compare."""
    names = {"prediction": f"{terms.prediction}'s tokens", "explanation": f"{terms.explanation}'s tokens"}
    charts = []
    for side, title in (("prediction", terms.prediction_damage), ("explanation", terms.explanation_damage)):
        lines = [  # Every line starts where nothing is hidden and nothing is lost.
            banded(
                names.get(ranking, "random tokens").capitalize(),
                [0.0, *(point.ratio for point in test.curve if point.ranking == ranking)],
                [Estimate(0, 0, 0), *(getattr(p, f"{side}_damage") for p in test.curve if p.ranking == ranking)],
                dashed=ranking == "random",
            )
            for ranking in ("prediction", "explanation", "random")
        ]
        charts.append(
            Chart(title, partial(line_chart, lines, title=title, x_label="Tokens hidden", x_format="{:.0%}".format))
        )
    harm = "Harm to the {} from hiding its most important tokens, minus that from random ones".format
    figures = {
        harm(terms.prediction): test.prediction_validity,
        harm(terms.explanation): test.explanation_validity,
        "Rank correlation of the two rankings": test.rank_correlation,
        "Share of the most important tokens that both have": test.top_overlap,
        "That share for a random ranking": test.chance_overlap,
    }
    rows = [[name, with_interval(figure)] for name, figure in figures.items()]
    return [
        Items(charts, abreast=True),
        Table(["The two rankings of the tokens, by gradient", "Value [95% interval]"], rows),
    ]


def heat_map_section(maps: Sequence[HeatMap], terms: Terms) -> Section:
    def line(name: str, answer: str, tokens: Sequence[str], scores: Sequence[float], tone: Tone) -> Inline:
        shaded: Inline = [[Shaded(token, score, tone), " "] for token, score in zip(tokens, scores, strict=True)]
        return Span(
            [Span(f"{name.capitalize()} ", "muted"), Span(shorten(answer, 300), "bold"), Span(shaded, "below")], "below"
        )

    quotes = [
        Quote(
            [
                line(terms.prediction, one.prediction, one.tokens, one.prediction_scores, ""),
                line(terms.explanation, one.explanation, one.tokens, one.explanation_scores, "bad"),
            ]
        )
        for one in maps
    ]
    about = (
        "The darker a token, the larger the gradient at its embedding. The inputs are evenly spaced among those "
        "audited."
    )
    return Section(
        "Token heat maps", [Section("", [Items(quotes)], style="card")], about, link="Heat maps", page_only=True
    )
