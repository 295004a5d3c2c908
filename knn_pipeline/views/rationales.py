"""Free-text rationales in the terminal, and their audit as a page."""

from collections.abc import Sequence

from knn_pipeline.analysis.audit.verdicts import RULE
from knn_pipeline.rationales.auditing import RationaleAudit
from knn_pipeline.rationales.evaluation import Evaluation
from knn_pipeline.rationales.prompts import Answer, Problem, arrow
from knn_pipeline.rationales.reproduction import Reproduction
from knn_pipeline.rationales.training import TrainedModel
from knn_pipeline.views.audit_parts import NOISE_AXIS, Terms, banded, print_verdict, render_audit, with_interval
from knn_pipeline.views.charts import line_chart
from knn_pipeline.views.terminal import console, plain, print_table

_SYSTEMS = {"i-o": "I→O", "joint": "joint (I→OR)", "pipeline": "pipeline (I→R;R→O)"}
_PROBLEMS: dict[Problem, str] = {
    "no_separator": "without the separator",
    "no_label": "without a label",
    "no_rationale": "without a rationale",
    "unknown_label": "with a label that is none of the choices",
}


def audit_page(found: RationaleAudit) -> str:
    """One self-contained HTML page for the result of `rationales.audit`."""
    damage = "Rationale quality lost" if found.judged_by == "simulator" else "Rationale wording lost"
    levels = [point.level for point in found.quality_curve]
    lines = [
        banded("Label accuracy", levels, [point.accuracy for point in found.quality_curve]),
        banded("Rationale quality", levels, [point.quality for point in found.quality_curve]),
    ]
    chart = line_chart(lines, title="Accuracy and quality under noise", x_label=NOISE_AXIS, log_x=True)
    terms = Terms("label", "rationale", "Label accuracy lost", damage)
    return render_audit("rationales_audit.html", terms, found=found, quality_chart=chart, caveat=found.caveat)


def print_trained(models: Sequence[TrainedModel]) -> None:
    rows = [
        (
            arrow(m.role),
            m.train_rows,
            len(m.losses),
            min(m.losses),
            "kept" if m.reused else f"{m.seconds:.0f} s",
            m.folder,
        )
        for m in models
    ]
    print_table(["Model", "Rows", "Epochs", "Validation loss", "Time", "Folder"], rows)


def print_answers(answers: Sequence[Answer]) -> None:
    rows = [
        (a.id, a.label, plain(f"unparsable ({a.problem}): {a.raw}", "yellow") if a.problem else a.rationale)
        for a in answers
    ]
    print_table(["Row", "Label", "Rationale"], rows)


def print_evaluation(found: Evaluation) -> None:
    labels = [
        (
            _SYSTEMS.get(name, name),
            with_interval(accuracy),
            with_interval(found.joint_advantage.get(name)),
            found.unparsable[name].count if name in found.unparsable else None,
        )
        for name, accuracy in found.accuracy.items()
    ]
    title = f"Labels, on {found.rows:,} rows, with 95% intervals"
    print_table(["System", "Accuracy", "Joint minus this", "Unparsable"], labels, title=title)
    print_table(
        ["Written by", "Quality (IR→O minus I→O)", "Indicative (R→O's accuracy)"],
        [
            (_SYSTEMS.get(n, n), with_interval(s.quality), with_interval(s.indicative))
            for n, s in found.rationales.items()
        ],
        title="Rationales",
        caption=f"Sufficiency gap (IR→O minus R→O, on gold rationales): {with_interval(found.sufficiency_gap)}",
    )
    leaks = [
        (
            _SYSTEMS.get(name, name),
            kind,
            split.leaking_share,
            *map(with_interval, (split.quality_leaking, split.quality_not_leaking)),
        )
        for name, scores in found.rationales.items()
        for kind, split in (("names the label", scores.names_label), ("R→O gets the label", scores.reveals_label))
    ]
    print_table(["Written by", "Leak", "Share", "Quality with it", "Quality without"], leaks, title="Label leakage")
    for name, bad in found.unparsable.items():
        if bad.count:
            problems = ", ".join(f"{count} {_PROBLEMS[problem]}" for problem, count in bad.by_problem.items())
            console.print(plain(f"Unparsable, from {_SYSTEMS[name]}: {problems}. For example:", "yellow"))
            for raw in bad.examples:
                console.print(plain(f"  {raw!r}"))


def print_audit(found: RationaleAudit) -> None:
    rows = [
        (f"{p.level:g}", f"{p.variance:.3g}", with_interval(p.accuracy), with_interval(p.quality), p.unparsable)
        for p in found.quality_curve
    ]
    title = f"Under noise, on {found.rows:,} rows, with 95% intervals"
    print_table(["σ / RMS", "σ²", "Label accuracy", "Rationale quality", "Unparsable"], rows, title=title)
    if found.judged_by == "wording":
        console.print(
            plain("The simulator (IR→O) mostly ignores rationales, so they are judged by their wording.\n", "yellow")
        )
    print_verdict("Robustness equivalence", found.robustness.verdict)
    for test in filter(None, (found.importance, found.importance_at_inference)):
        print_verdict(f"Feature importance agreement ({test.method})", test.verdict)
    console.print(plain(f"{RULE} {found.caveat}", "dim"), end="\n\n")


def print_reproduction(found: Reproduction) -> None:
    print_trained(found.models)
    print_evaluation(found.evaluation)
    print_audit(found.audit)
    print_table(
        ["Finding", "Reported", "Ours"],
        [(row.measure, row.reported, row.ours) for row in found.comparison],
        title=f"Wiegreffe, Marasović and Smith (2021) on {found.dataset}, in percentage points",
        caption="The reported figures are for t5-base on all the training rows, and come from secondary sources.",
    )
