"""The views of free-text rationales: the trained models, their answers, their measures and their audit."""

from collections.abc import Iterator, Sequence

from knn_pipeline.rationales.auditing import RationaleAudit
from knn_pipeline.rationales.evaluation import Evaluation
from knn_pipeline.rationales.examples import Answer, Problem, arrow
from knn_pipeline.rationales.reproduction import Reproduction
from knn_pipeline.rationales.training import TrainedModel
from knn_pipeline.views import audit
from knn_pipeline.views.audit import with_interval
from knn_pipeline.views.blocks import Block, Inline, Note, Paragraph, Quote, Section, Span, Table, View
from knn_pipeline.views.charts import Line, line_chart
from knn_pipeline.views.text import percent

_SYSTEMS = {"i-o": "I→O", "joint": "joint (I→OR)", "pipeline": "pipeline (I→R;R→O)"}
_PROBLEMS: dict[Problem, str] = {
    "no_separator": "without the separator",
    "no_label": "without a label",
    "no_rationale": "without a rationale",
    "unknown_label": "with a label that is none of the choices",
}


def trained_view(models: Sequence[TrainedModel]) -> View:
    rows: list[list[Inline]] = []
    for one in models:
        took = "kept" if one.reused else f"{one.seconds:.0f} s"
        rows.append([arrow(one.role), one.train_rows, len(one.losses), min(one.losses), took, one.folder])
    table = Table(["Model", "Rows", "Epochs", "Validation loss", "Time", "Folder"], rows)
    return View(result=models, title="The models", blocks=[table])


def answers_view(answers: Sequence[Answer]) -> View:
    rows = [
        [a.id, a.label, Span(f"unparsable ({a.problem}): {a.raw}", "warn") if a.problem else a.rationale]
        for a in answers
    ]
    return View(result=answers, title="", blocks=[Table(["Row", "Label", "Rationale"], rows)])


def evaluation_view(found: Evaluation) -> View:
    labels: list[list[Inline]] = [
        [
            _SYSTEMS.get(name, name),
            with_interval(accuracy),
            with_interval(found.joint_advantage.get(name)),
            found.unparsable[name].count if name in found.unparsable else None,
        ]
        for name, accuracy in found.accuracy.items()
    ]
    scores = {_SYSTEMS.get(name, name): one for name, one in found.rationales.items()}
    quality = Table(
        ["Written by", "Quality (IR→O minus I→O)", "Indicative (R→O's accuracy)"],
        [[name, with_interval(one.quality), with_interval(one.indicative)] for name, one in scores.items()],
        f"Sufficiency gap (IR→O minus R→O, on gold rationales): {with_interval(found.sufficiency_gap)}",
    )
    leaks: list[list[Inline]] = [
        [name, kind, split.leaking_share, *map(with_interval, (split.quality_leaking, split.quality_not_leaking))]
        for name, one in scores.items()
        for kind, split in (("names the label", one.names_label), ("R→O gets the label", one.reveals_label))
    ]
    blocks: list[Block] = [
        Section("Labels", [Table(["System", "Accuracy", "Joint minus this", "Unparsable"], labels)]),
        Section("Rationales", [quality]),
        Section("Label leakage", [Table(["Written by", "Leak", "Share", "Quality with it", "Quality without"], leaks)]),
    ]
    for name, bad in found.unparsable.items():
        if bad.count:
            problems = ", ".join(f"{rows} {_PROBLEMS[problem]}" for problem, rows in bad.by_problem.items())
            blocks.append(Note(f"Unparsable, from {_SYSTEMS[name]}: {problems}. For example:", "warn"))
            blocks += [Quote(repr(raw)) for raw in bad.examples]
    return View(result=found, title=f"Measured on {found.rows:,} rows, with 95% intervals", blocks=blocks)


def audit_view(found: RationaleAudit) -> View:
    return audit.audit_page(found, "Do the rationales move with the labels?", [*_audit(found)])


def reproduction_view(found: Reproduction) -> View:
    parts = [trained_view(found.models), evaluation_view(found.evaluation)]
    table = Table(
        ["Finding", "Reported", "Ours"],
        [[row.measure, row.reported, row.ours] for row in found.comparison],
        "The reported figures are for t5-base on all the training rows, and come from secondary sources.",
    )
    blocks = [*(Section(part.title, part.blocks) for part in parts), Section("The audit", [*_audit(found.audit)])]
    title = f"Wiegreffe, Marasović and Smith (2021) on {found.dataset}"
    return audit.audit_page(found, title, [*blocks, Section("Beside the paper, in percentage points", [table])])


def _audit(found: RationaleAudit) -> Iterator[Block]:
    names, by_simulator, curve = ("label", "rationale"), found.judged_by == "simulator", found.quality_curve
    yield Paragraph(
        f"On {found.rows:,} clean inputs, label accuracy is {percent(curve[0].accuracy.value, 1)}. Rationale quality, "
        "which is what the rationales add to the accuracy of a simulator that predicts the label, is "
        f"{100 * curve[0].quality.value:+.1f} points. In the tests, the prediction is the label and the explanation is "
        "the rationale."
    )
    if by_simulator:
        yield Paragraph("A rationale has changed if it leads the simulator to another answer for the clean input.")
    else:
        yield Note(
            f"Given another input's rationale, the simulator changes only {percent(found.simulator_sensitivity)} of "
            "its answers. It cannot tell a damaged rationale from a sound one, so the tests below judge a rationale by "
            "how much of its wording is lost.",
            "warn",
        )
    if bad := found.unparsable.count:
        yield Note(f"{bad:,} outputs for the clean inputs are unparsable. They stay in every figure.", "warn")
    lines = [audit.banded(f"{a} {b}", curve, "level", b) for a, b in (("label", "accuracy"), ("rationale", "quality"))]
    lines.append(Line("Unparsable", lines[0].x, [point.unparsable for point in curve], dashed=True))
    against_gold = line_chart("Against the gold labels", lines, audit.NOISE_AXIS, log_x=True)
    yield audit.robustness_section(found.robustness, names, against_gold)
    for test in filter(None, (found.importance, found.importance_at_inference)):
        note = (
            "Each point is a model trained afresh on occluded inputs, from one seed. The intervals do not include the "
            "variation between training runs."
            if test.method == "remove and retrain"
            else "The model was not retrained, so some of the damage may come from inputs unlike any that it has seen."
        )
        title = f"Feature importance agreement ({test.method})"
        yield audit.importance_section(title, test, names, "Damage to the {}", note)
    yield audit.heat_map_section(found.heat_maps, names)
