"""The verbs under `rationales`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.flags import Json, Model, Output, Overwrite, Page, Table
from knn_pipeline.options import (
    Option,
    RationaleAuditOptions,
    RationaleEvaluateOptions,
    RationaleGenerateOptions,
    RationaleReproduceOptions,
    RationaleTrainOptions,
    TrainingOptions,
)
from knn_pipeline.views.results import deliver, view_of
from knn_pipeline.views.terminal import print_json, print_view

if TYPE_CHECKING:
    from knn_pipeline.tables.source import TableSource

Data = Annotated[
    "TableSource",
    Option("esnli, cose or cose-v1.11 (from the Hub), a folder with one of them, or any table.", metavar="TABLE"),
]
Trained = Annotated[str, Option("The folder that `train` wrote, or one model's folder or Hub id.", metavar="MODEL")]


def train(
    data: Data,
    *,
    model: Model,
    out: Path,
    validation: Table | None = None,
    training: TrainingOptions,
    as_json: Json = False,
    **options: Unpack[RationaleTrainOptions],
) -> None:
    """Fine-tune the five models: I→O, I→R, I→OR, R→O and IR→O. The same command resumes an interrupted run.

    I is the input, R the rationale and O the label, so I→OR reads the input and writes the label and a rationale.

    Args:
        model: The sequence-to-sequence checkpoint to start from.
        out: The folder that gets one model folder for each role.
        validation: A validation table for early stopping. By default some training rows are held out.
    """
    from knn_pipeline.views.rationales import trained_view

    made = knn_pipeline.rationales.train(data, model=model, out=out, validation=validation, options=training, **options)
    deliver(trained_view(made), as_json=as_json)


def generate(
    data: Data,
    *,
    models: Sequence[Trained],
    out: Output | None = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[RationaleGenerateOptions],
) -> None:
    """Write a label and a rationale for each row."""
    from knn_pipeline.tables.writer import write_table
    from knn_pipeline.views.rationales import answers_view

    answers = knn_pipeline.rationales.generate(data, models=models, **options)
    if out is not None:
        write_table([asdict(answer) for answer in answers], out, overwrite=overwrite)
        typer.echo(f"Wrote {len(answers):,} rows to {out}.", err=True)
    if as_json:
        for answer in answers:
            print_json(asdict(answer), indent=None)
    elif out is None:
        print_view(answers_view(answers))


def evaluate(
    data: Data,
    *,
    models: Sequence[Trained],
    rationales: Sequence[str] = (),
    as_json: Json = False,
    **options: Unpack[RationaleEvaluateOptions],
) -> None:
    """Measure label accuracy, and how much the rationales help to find the label or simply give it away.

    Args:
        rationales: Another system's rationales to score, as FILE or NAME=FILE.
    """
    from knn_pipeline.views.rationales import evaluation_view

    named = [(one, one) if "=" not in one or Path(one).exists() else one.partition("=")[::2] for one in rationales]
    if len(dict(named)) < len(named):
        raise typer.BadParameter("Each system needs a name of its own.", param_hint="--rationales")
    found = knn_pipeline.rationales.evaluate(data, models=models, others=dict(named), **options)
    deliver(evaluation_view(found), as_json=as_json)


def audit(
    data: Data,
    *,
    models: Sequence[Trained],
    out: Page | None = None,
    retrain: bool = False,
    retrain_ratio: Sequence[float] = (),
    train_data: Table | None = None,
    base_model: Model | None = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[RationaleAuditOptions],
) -> None:
    """Test whether I→OR's rationales move with its labels: under noise, and with important tokens hidden.

    Args:
        retrain: Also retrain on rows with the important tokens hidden (remove and retrain, or ROAR).
        retrain_ratio: The shares of the tokens to hide when retraining. Each costs three training runs. By default as
            --ratio.
        train_data: The rows to retrain on, unless DATA has all the splits.
        base_model: The checkpoint to retrain from, if it has moved or this is another machine.
    """
    if not retrain and (retrain_ratio or train_data or base_model):
        raise typer.BadParameter("--retrain-ratio, --train-data and --base-model need it.", param_hint="--retrain")
    retraining = knn_pipeline.rationales.Retraining(data=train_data, ratios=tuple(retrain_ratio), base_model=base_model)
    found = knn_pipeline.rationales.audit(data, models=models, retrain=retrain and retraining, **options)
    deliver(view_of(found), as_json=as_json, out=out)


def reproduce(
    data: str,
    *,
    out: Path,
    config: str | None = None,
    retrain: bool = True,
    as_json: Json = False,
    training: TrainingOptions,
    **options: Unpack[RationaleReproduceOptions],
) -> None:
    """Rerun Wiegreffe, Marasović and Smith (2021) on one data set, and show their figures beside ours.

    Args:
        data: esnli, cose or cose-v1.11 (from the Hub), or a folder with one.
        out: The folder for the models, the JSON results and audit.html.
        config: The version of CoS-E in a folder: v1.0 or v1.11.
        retrain: Whether to retrain on rows with the important tokens hidden (remove and retrain, or ROAR).
    """
    from knn_pipeline.tables.reader import check_exists

    check_exists(source := knn_pipeline.TableSource(data, config=config))
    if not retrain:
        options["retrain_ratios"] = ()
    found = knn_pipeline.rationales.reproduce(source, out=out, training=training, **options)
    deliver(view_of(found), as_json=as_json, out=out / "audit.html")
