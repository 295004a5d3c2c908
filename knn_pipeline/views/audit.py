"""The audit of a datastore, in the terminal and as a page."""

from collections.abc import Mapping
from typing import NamedTuple

from knn_pipeline.analysis.audit.effects.edited import EditTest
from knn_pipeline.analysis.audit.effects.replacing import Replacement
from knn_pipeline.analysis.audit.importance import Importance
from knn_pipeline.analysis.audit.results import Control, LabelSetAudit
from knn_pipeline.analysis.audit.robustness import Robustness
from knn_pipeline.analysis.audit.statistics import Estimate
from knn_pipeline.analysis.audit.verdicts import CAVEAT, RULE
from knn_pipeline.views.audit_parts import Terms, print_verdict, render_audit, with_interval
from knn_pipeline.views.terminal import console, plain, print_table

_TERMS = Terms("prediction", "explanation", "Predictions that change", "Top labels that change")
_TITLES = {
    "effects": "Replacing the first reason",
    "edits": "Edits by people",
    "robustness": "Robustness equivalence",
    "importance": "Feature importance agreement",
}

Test = Replacement | EditTest | Robustness | Importance


class Comparison(NamedTuple):
    """A table with a row for the datastore and one for each control. The legend says what its columns hold."""

    columns: list[str]
    rows: list[list[str]]
    legend: str


def audit_page(audits: Mapping[str, LabelSetAudit]) -> str:
    """One self-contained HTML page for the result of `knn_pipeline.audit`."""
    parts = {"about": _about, "of_effects": _of_effects, "of_labels": _of_labels}
    return render_audit("audit.html", _TERMS, audits=audits, titles=_TITLES, caveat=CAVEAT, **parts)


def print_audit(audits: Mapping[str, LabelSetAudit]) -> None:
    for name, found in audits.items():
        console.print(plain(name, "bold underline"))
        facts = f"{found.rows:,} inputs and {found.stored_rows:,} stored rows; {found.representation}, k = {found.k}."
        if found.own_rows:
            facts += f" {found.own_rows:,} of the stored rows had an input's own text or group, and were left out."
        console.print(plain(facts, "dim"), end="\n\n")
        for reason in found.skipped:
            console.print(plain(reason, "yellow"), end="\n\n")
        for field, title in _TITLES.items():
            if test := getattr(found, field):
                print_verdict(title, test.verdict, _about(test))
        if found.effects:
            _print(_of_effects(found), "Controls of the effects")
        _print(_of_labels(found), "Controls of the labels")
    console.print(plain(f"{RULE} {CAVEAT}", "dim"))


def _print(table: Comparison, title: str) -> None:
    rows = [[plain(cell, keep_lines=True) for cell in row] for row in table.rows]
    print_table(table.columns, rows, title=title, caption=table.legend)


def _about(test: Test) -> str:
    """What a test does and, for those of effects, what came of it."""
    if isinstance(test, Robustness):
        return "Noise is added to the token embeddings. Does the top label change on the inputs whose prediction does?"
    if isinstance(test, Importance):
        return (
            "The tokens that matter most to the prediction are hidden, and then those that matter most to the top "
            "label. Does the other one change more often than when random tokens are hidden?"
        )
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


def _of_effects(found: LabelSetAudit) -> Comparison:
    columns = ["Explained by", "Right passages?", "Right name?", "Edits by people"]
    rows = [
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
    return Comparison(columns[:width], [row[:width] for row in rows], " ".join(legend[:width]))


def _of_labels(found: LabelSetAudit) -> Comparison:
    columns = ["Explained by", "Stored rows", "Agreement", "Correlation under noise", "Shared tokens"]
    rows = [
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
    return Comparison(columns, rows, legend)


def _sides(found: LabelSetAudit) -> dict[str, LabelSetAudit | Control]:
    names = {name.replace("_", " ").replace("tfidf", "TF-IDF"): control for name, control in found.controls.items()}
    return {"this datastore": found, **names}


def _judged(test: Test | None, figure: Estimate | None) -> str:
    """A test's main figure, with its verdict on a second line."""
    return with_interval(figure) + (f"\n{test.verdict.outcome}" if test and test.verdict else "")
