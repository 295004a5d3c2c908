"""The views of free-text rationales: the trained models, their answers, their measures and their audit."""

from collections.abc import Iterator, Sequence
from functools import partial

from knn_pipeline.rationales.auditing import RationaleAudit
from knn_pipeline.rationales.evaluation import Evaluation
from knn_pipeline.rationales.prompts import Answer, Problem, arrow
from knn_pipeline.rationales.reproduction import Reproduction
from knn_pipeline.rationales.training import TrainedModel
from knn_pipeline.views.audit import (
    CREDIT,
    NOISE_AXIS,
    RULE_SECTION,
    Terms,
    banded,
    heat_map_section,
    importance_details,
    noise_chart,
    verdict_section,
    verdict_tile,
    with_interval,
)
from knn_pipeline.views.blocks import (
    Block,
    Chart,
    Inline,
    Items,
    Note,
    Paragraph,
    Quote,
    Section,
    Span,
    Table,
    Tiles,
    View,
)
from knn_pipeline.views.charts import line_chart
from knn_pipeline.views.text import percent

_SYSTEMS = {"i-o": "I→O", "joint": "joint (I→OR)", "pipeline": "pipeline (I→R;R→O)"}
_PROBLEMS: dict[Problem, str] = {
    "no_separator": "without the separator",
    "no_label": "without a label",
    "no_rationale": "without a rationale",
    "unknown_label": "with a label that is none of the choices",
}


def trained_view(models: Sequence[TrainedModel]) -> View:
    rows: list[list[Inline]] = [
        [
            arrow(m.role),
            m.train_rows,
            len(m.losses),
            min(m.losses),
            "kept" if m.reused else f"{m.seconds:.0f} s",
            m.folder,
        ]
        for m in models
    ]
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
        [
            name,
            kind,
            split.leaking_share,
            with_interval(split.quality_leaking),
            with_interval(split.quality_not_leaking),
        ]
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
    return View(
        result=found,
        kind="Faithfulness audit",
        title="Do the rationales move with the labels?",
        lead=[f"Two tests of a self-rationalizing model, on {found.rows:,} inputs."],
        blocks=[*_audit(found)],
        footer=CREDIT,
    )


def reproduction_view(found: Reproduction) -> View:
    parts = (trained_view(found.models), evaluation_view(found.evaluation), audit_view(found.audit))
    table = Table(
        ["Finding", "Reported", "Ours"],
        [[row.measure, row.reported, row.ours] for row in found.comparison],
        "The reported figures are for t5-base on all the training rows, and come from secondary sources.",
    )
    return View(
        result=found,
        kind="knn-explain rationales reproduce",
        title=f"Wiegreffe, Marasović and Smith (2021) on {found.dataset}",
        blocks=[
            *(
                Section(part.title, part.blocks, link=link)
                for part, link in zip(parts, ("Models", "Measures", "Audit"), strict=True)
            ),
            Section("Beside the paper, in percentage points", [table], link="The paper"),
        ],
        footer=CREDIT,
    )


def _audit(found: RationaleAudit) -> Iterator[Block]:
    by_simulator, clean = found.judged_by == "simulator", found.quality_curve[0]
    terms = Terms(
        "label", "rationale", "Label accuracy lost", f"Rationale {'quality' if by_simulator else 'wording'} lost"
    )
    yield Paragraph(found.caveat, "muted")
    yield Tiles(
        [
            verdict_tile("Robustness equivalence", found.robustness),
            verdict_tile(f"Feature importance agreement ({found.importance.method})", found.importance),
            (Span(percent(clean.accuracy.value, 1), "bold"), "Label accuracy"),
            (
                Span(f"{100 * clean.quality.value:+.1f} points", "bold"),
                "Rationale quality: what the rationales add to the accuracy of a simulator, a second model that "
                "predicts the label",
            ),
        ]
    )
    if not by_simulator:
        yield Note(
            f"Given another input's rationale, the simulator changes only {percent(found.simulator_sensitivity)} of "
            "its answers. It cannot tell a damaged rationale from a sound one, so the tests below judge a rationale by "
            "how much of its wording is lost.",
            "warn",
        )
    if bad := found.unparsable.count:
        warning = Span(f"{bad:,} outputs for the clean inputs are unparsable. They stay in every figure.", "warn")
        yield Section(
            warning, [Quote(raw) for raw in found.unparsable.examples], style="card", folded=True, page_only=True
        )

    what = "Noise is added to the token embeddings. Does the rationale change on the inputs whose label changes?"
    if by_simulator:
        what += " A rationale has changed if it leads the simulator, which reads the clean input, to another answer."
    levels = [point.level for point in found.quality_curve]
    lines = [
        banded("Label accuracy", levels, [point.accuracy for point in found.quality_curve]),
        banded("Rationale quality", levels, [point.quality for point in found.quality_curve]),
    ]
    draw = partial(line_chart, lines, title="Accuracy and quality under noise", x_label=NOISE_AXIS, log_x=True)
    charts = Items([noise_chart(found.robustness, terms), Chart("Against the gold labels", draw)], abreast=True)
    yield verdict_section("Robustness equivalence", found.robustness, what, [charts], link="Robustness")
    yield Table(
        ["σ / RMS", "σ²", "Label accuracy", "Rationale quality", "Unparsable"],
        [
            [
                f"{p.level:g}",
                f"{p.variance:.3g}",
                with_interval(p.accuracy),
                with_interval(p.quality),
                percent(p.unparsable),
            ]
            for p in found.quality_curve
        ],
    )

    for test in filter(None, (found.importance, found.importance_at_inference)):
        what = (
            "The tokens that matter most to the label (the prediction) or to the rationale (the explanation) are "
            "hidden. Does the other suffer more than when random tokens are? "
        )
        what += (
            "Each point is a model trained afresh on occluded inputs, from one seed. The intervals do not include the "
            "variation between training runs."
            if test.method == "remove and retrain"
            else "The model was not retrained, so some of the damage may come from inputs unlike any that it has seen."
        )
        title = f"Feature importance agreement ({test.method})"
        yield verdict_section(title, test, what, importance_details(test, terms), link=test.method.capitalize())
    yield heat_map_section(found.heat_maps, terms)
    yield RULE_SECTION
