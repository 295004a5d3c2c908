"""The audit of a datastore, in the terminal and as a page."""

from collections.abc import Mapping

from knn_pipeline.analysis.audit.importance import Importance
from knn_pipeline.analysis.audit.results import Control, LabelSetAudit
from knn_pipeline.analysis.audit.robustness import Robustness
from knn_pipeline.analysis.audit.verdicts import CAVEAT, RULE
from knn_pipeline.views.audit_parts import Terms, print_verdict, render_audit, with_interval
from knn_pipeline.views.terminal import console, plain, print_table

_TERMS = Terms("prediction", "explanation", "Predictions that change", "Top labels that change")
_COLUMNS = ("Explained by", "Stored rows", "Agreement", "Correlation under noise", "Cross-occlusion effect")


def audit_page(audits: Mapping[str, LabelSetAudit]) -> str:
    """One self-contained HTML page for the result of `knn_pipeline.audit`."""
    return render_audit("audit.html", _TERMS, audits=audits, columns=_COLUMNS, comparison=_comparison, caveat=CAVEAT)


def print_audit(audits: Mapping[str, LabelSetAudit]) -> None:
    for name, found in audits.items():
        console.print(plain(name, "bold underline"))
        facts = f"{found.rows:,} inputs; {found.representation}, k = {found.k}; {found.own_rows:,} own rows left out"
        console.print(plain(facts, "dim"), end="\n\n")
        print_verdict("Robustness equivalence", found.robustness.verdict)
        print_verdict("Feature importance agreement", found.importance.verdict)
        caption = f"Agreement of the commonest answer alone: {with_interval(found.commonest_answer)}."
        print_table(_COLUMNS, [row[: len(_COLUMNS)] for row in _comparison(found)], title="Controls", caption=caption)
    console.print(plain(f"{RULE} {CAVEAT}", "dim"))


def _comparison(found: LabelSetAudit) -> list[tuple[str, ...]]:
    """For the datastore and each control: the cells of `_COLUMNS`, and then the two verdicts."""
    sides: dict[str, LabelSetAudit | Control] = {"this datastore": found, **found.controls}
    return [
        (
            name.replace("_", " ").replace("tfidf", "TF-IDF"),
            f"{side.stored_rows:,}",
            with_interval(side.agreement),
            with_interval(side.robustness.correlation if side.robustness else None),
            with_interval(side.importance.cross_effect),
            _outcome(side.robustness),
            _outcome(side.importance),
        )
        for name, side in sides.items()
    ]


def _outcome(test: Robustness | Importance | None) -> str:
    return test.verdict.outcome if test and test.verdict else "–"
