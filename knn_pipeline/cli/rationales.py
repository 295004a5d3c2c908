"""The verbs under `rationales`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first, check_models
from knn_pipeline.cli.flags import Json, Overwrite, Page, Reader, with_flags
from knn_pipeline.options import (
    RationaleAuditOptions,
    RationaleEvaluateOptions,
    RationaleGenerateOptions,
    RationaleReproduceOptions,
    RationaleTrainOptions,
    TrainingOptions,
)
from knn_pipeline.views.results import deliver, save_view, view_of
from knn_pipeline.views.terminal import print_json, print_view

app = typer.Typer(
    no_args_is_help=True,
    help="Train, score and audit models that write free-text rationales. I is the input, R the rationale and O the "
    "label.",
)

DataArgument = Annotated[
    str, typer.Argument(help="esnli, cose or cose-v1.11 (from the Hub), a folder with one of them, or any table.")
]
Models = Annotated[
    list[str],
    typer.Option("--models", help="The folder that `train` wrote, or one model's folder or Hub id. Repeatable."),
]


@app.command()
@with_flags
def train(
    data: DataArgument,
    *,
    model: Annotated[str, typer.Option("--model", help="The sequence-to-sequence checkpoint to start from.")],
    out: Annotated[Path, typer.Option(help="The folder that gets one model folder for each role.")],
    validation: Annotated[
        str | None,
        typer.Option(help="A validation table for early stopping. By default some training rows are held out."),
    ] = None,
    training: TrainingOptions,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[RationaleTrainOptions],
) -> None:
    """Fine-tune the five models: I→O, I→R, I→OR, R→O and IR→O. The same command resumes an interrupted run.

    I is the input, R the rationale and O the label, so I→OR reads the input and writes the label and a rationale.
    """
    check_first({"model": model}, inputs={"DATA": data, "--validation": validation})
    from knn_pipeline.views.rationales import trained_view

    held_out = None if validation is None else read(validation)
    trained = knn_pipeline.rationales.train(
        read(data), model=model, out=out, validation=held_out, options=training, **options
    )
    deliver(trained_view(trained), as_json=as_json)


@app.command()
@with_flags
def generate(
    data: DataArgument,
    *,
    models: Models,
    out: Annotated[Path | None, typer.Option(help="Write a table: .csv, .tsv, .jsonl, .parquet or .xlsx.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[RationaleGenerateOptions],
) -> None:
    """Write a label and a rationale for each row."""
    check_first({"overwrite": overwrite}, inputs={"DATA": data}, outputs={"--out": out})
    check_models(*models)
    from knn_pipeline.tables.writer import write_table
    from knn_pipeline.views.rationales import answers_view

    answers = knn_pipeline.rationales.generate(read(data), models=models, **options)
    if out is not None:
        write_table([asdict(answer) for answer in answers], out, overwrite=overwrite)
        typer.echo(f"Wrote {len(answers):,} rows to {out}.", err=True)
    if as_json:
        for answer in answers:
            print_json(asdict(answer), indent=None)
    elif out is None:
        print_view(answers_view(answers))


@app.command()
@with_flags
def evaluate(
    data: DataArgument,
    *,
    models: Models,
    others: Annotated[
        list[str] | None,
        typer.Option("--rationales", metavar="[NAME=]FILE", help="Another system's rationales to score. Repeatable."),
    ] = None,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[RationaleEvaluateOptions],
) -> None:
    """Measure label accuracy, and how much the rationales help to find the label or simply give it away."""
    check_first({}, inputs={"DATA": data})
    check_models(*models)
    from knn_pipeline.views.rationales import evaluation_view

    named = [(one, one) if "=" not in one or Path(one).exists() else one.partition("=")[::2] for one in others or ()]
    if len(dict(named)) < len(named):
        raise typer.BadParameter("Each system needs a name of its own.", param_hint="--rationales")
    found = knn_pipeline.rationales.evaluate(read(data), models=models, others=dict(named), **options)
    deliver(evaluation_view(found), as_json=as_json)


@app.command()
@with_flags
def audit(
    data: DataArgument,
    *,
    models: Models,
    out: Page = None,
    retrain: Annotated[
        bool,
        typer.Option(
            "--retrain", help="Also retrain on rows with the important tokens hidden (remove and retrain, or ROAR)."
        ),
    ] = False,
    retrain_ratio: Annotated[
        list[float] | None,
        typer.Option(
            help="The shares of the tokens to hide when retraining. Each costs three training runs. Repeatable.",
            show_default="as --ratio",
        ),
    ] = None,
    train_data: Annotated[
        str | None, typer.Option(help="The rows to retrain on, unless DATA has all the splits.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(help="The checkpoint to retrain from, if it has moved or this is another machine.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[RationaleAuditOptions],
) -> None:
    """Test whether I→OR's rationales move with its labels: under noise, and with important tokens hidden."""
    check_first({"overwrite": overwrite}, inputs={"DATA": data, "--train-data": train_data}, page=out)
    check_models(*models, base_model)
    if not retrain and (retrain_ratio or train_data or base_model):
        raise typer.BadParameter("--retrain-ratio, --train-data and --base-model need it.", param_hint="--retrain")
    retraining = knn_pipeline.rationales.Retraining(
        data=read(train_data) if train_data else None, ratios=tuple(retrain_ratio or ()), base_model=base_model
    )
    found = knn_pipeline.rationales.audit(read(data), models=models, retrain=retrain and retraining, **options)
    deliver(view_of(found), as_json=as_json, out=out)


@app.command()
@with_flags
def reproduce(
    data: Annotated[str, typer.Argument(help="esnli, cose or cose-v1.11 (from the Hub), or a folder with one.")],
    *,
    out: Annotated[Path, typer.Option(help="The folder for the models, the JSON results and audit.html.")],
    config: Annotated[str | None, typer.Option(help="The version of CoS-E in a folder: v1.0 or v1.11.")] = None,
    retrain: Annotated[
        bool,
        typer.Option(help="Whether to retrain on rows with the important tokens hidden (remove and retrain, or ROAR)."),
    ] = True,
    as_json: Json = False,
    training: TrainingOptions,
    **options: Unpack[RationaleReproduceOptions],
) -> None:
    """Rerun Wiegreffe, Marasović and Smith (2021) on one data set, and show their figures beside ours."""
    check_first({"model": options["model"]}, inputs={"DATA": data})
    if not retrain:
        options["retrain_ratios"] = ()
    found = knn_pipeline.rationales.reproduce(
        knn_pipeline.TableSource(data, config=config),
        out=out,
        training=training,
        on_result=lambda result: save_view(view_of(result.audit), out / "audit.html"),
        **options,
    )
    deliver(view_of(found), as_json=as_json)
