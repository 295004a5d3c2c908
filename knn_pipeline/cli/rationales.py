"""`knn-explain rationales ...`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from knn_pipeline.cli.audit_options import MaxRows, NoiseLevels, Page, Ratios, check_page, check_strengths, given_lists
from knn_pipeline.cli.checks import check_first, check_models, check_tables, keep_apart
from knn_pipeline.cli.options import Device, Json, Overwrite, Seed, reader_options

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource

app = typer.Typer(
    no_args_is_help=True,
    help="Train, score and audit models that write free-text rationales. I is the input, R the rationale and O the "
    "label.",
)


def _training(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training")


DataArgument = Annotated[
    str, typer.Argument(help="esnli, cose or cose-v1.11 (from the Hub), a folder with one of them, or any table.")
]
Models = Annotated[
    list[str],
    typer.Option("--models", help="The folder that `train` wrote, or one model's folder or Hub id. Repeatable."),
]
Checkpoint = Annotated[str, typer.Option("--model", help="The sequence-to-sequence checkpoint to start from.")]
InferenceBatch = Annotated[int | None, typer.Option(help="Rows generated at once.", show_default="64; 1024 on CUDA")]
Cache = Annotated[Path | None, typer.Option(help="A folder that keeps each stage, so that a rerun resumes.")]
RetrainRatios = Annotated[
    list[float] | None,
    typer.Option(
        "--retrain-ratio",
        help="The share of the tokens to hide when retraining. Each one given costs three training runs.",
        show_default="as --ratio",
    ),
]
Epochs = Annotated[int, _training("The most passes over the rows. The best is kept.")]
Patience = Annotated[int, _training("Stop after this many passes without a lower validation loss.")]
TrainBatch = Annotated[int, _training("Rows of one training step.")]
LearningRate = Annotated[float, _training("AdamW's peak learning rate.")]
MaxTrainRows = Annotated[int | None, _training("Train on a sample of this many rows.")]
MaxValidationRows = Annotated[int, _training("The most validation rows to use for early stopping.")]
MaxLength = Annotated[int, _training("Cut inputs to this many tokens.")]
MaxTargetLength = Annotated[int, _training("Cut outputs to this many tokens.")]


@app.command()
@reader_options
def train(
    data: DataArgument,
    *,
    source: "Callable[[str], TableSource]",
    model: Checkpoint,
    out: Annotated[Path, typer.Option(help="The folder that gets one model folder for each role.")],
    validation: Annotated[
        str | None,
        typer.Option(help="A validation table for early stopping. By default some training rows are held out."),
    ] = None,
    input_column: Annotated[
        list[str] | None, typer.Option(help="A column of input texts. Repeatable.", show_default="input")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(help="The column of labels, written as text.", show_default="label")
    ] = None,
    rationale_column: Annotated[
        str | None, typer.Option(help="The column of rationales.", show_default="rationale")
    ] = None,
    choices_column: Annotated[
        str | None,
        typer.Option(help="The column of answer choices, as a list or as a|b|c.", show_default="choices, if any"),
    ] = None,
    role: Annotated[
        list[str] | None,
        typer.Option(help="Which model to train: i-o, i-r, i-or, r-o or ir-o. Repeatable.", show_default="all"),
    ] = None,
    epochs: Epochs = 5,
    patience: Patience = 2,
    batch_size: TrainBatch = 32,
    learning_rate: LearningRate = 4e-4,
    max_train_rows: MaxTrainRows = None,
    max_validation_rows: MaxValidationRows = 500,
    max_length: MaxLength = 512,
    max_target_length: MaxTargetLength = 128,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fine-tune the five models: I→O, I→R, I→OR, R→O and IR→O. The same command resumes an interrupted run.

    I is the input, R the rationale and O the label, so I→OR reads the input and writes the label and a rationale.
    """
    check_tables(data, validation)
    check_models(model)

    from knn_pipeline import rationales
    from knn_pipeline.rationales.prompts import ROLES, Role
    from knn_pipeline.views.rationales import print_trained
    from knn_pipeline.views.terminal import print_json

    options = rationales.TrainingOptions(
        epochs=epochs,
        patience=patience,
        batch_size=batch_size,
        learning_rate=learning_rate,
        max_train_rows=max_train_rows,
        max_validation_rows=max_validation_rows,
        max_length=max_length,
        max_target_length=max_target_length,
        seed=seed,
    )
    trained = rationales.train(
        source(data),
        model=model,
        out=out,
        validation=None if validation is None else source(validation),
        input_columns=input_column or (),
        label_column=label_column,
        rationale_column=rationale_column,
        choices_column=choices_column,
        roles=cast("list[Role]", role or list(ROLES)),
        options=options,
        device=device,
        overwrite=overwrite,
    )
    print_json([asdict(one) for one in trained]) if as_json else print_trained(trained)


@app.command()
@reader_options
def generate(
    data: DataArgument,
    *,
    source: "Callable[[str], TableSource]",
    models: Models,
    system: Annotated[
        Literal["joint", "pipeline"],
        typer.Option(
            help="'joint' has one model write both (I→OR). 'pipeline' writes the rationale (I→R) and then the label "
            "from it (R→O)."
        ),
    ] = "joint",
    out: Annotated[Path | None, typer.Option(help="Write a table: .csv, .tsv, .jsonl, .parquet or .xlsx.")] = None,
    batch_size: InferenceBatch = None,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a label and a rationale for each row."""
    keep_apart({"DATA": [data]}, {"--out": out})
    check_tables(data)
    check_models(*models)
    check_first(tables=[out], overwrite=overwrite)

    from knn_pipeline import rationales
    from knn_pipeline.tables import TableWriter
    from knn_pipeline.views.rationales import print_answers
    from knn_pipeline.views.terminal import print_json

    writer = None if out is None else TableWriter(out, overwrite=overwrite)
    answers = rationales.generate(source(data), models=models, system=system, batch_size=batch_size, device=device)
    if writer is not None:
        with writer:
            writer.write([asdict(answer) for answer in answers])
        typer.echo(f"Wrote {len(answers):,} rows to {out}.", err=True)
    if as_json:
        for answer in answers:
            print_json(asdict(answer), indent=None)
    elif writer is None:
        print_answers(answers)


@app.command()
@reader_options
def evaluate(
    data: DataArgument,
    *,
    source: "Callable[[str], TableSource]",
    models: Models,
    others: Annotated[
        list[str] | None,
        typer.Option("--rationales", metavar="[NAME=]FILE", help="Another system's rationales to score. Repeatable."),
    ] = None,
    max_rows: Annotated[int | None, typer.Option(help="Score a sample of this many rows.")] = None,
    seed: Seed = 0,
    batch_size: InferenceBatch = None,
    device: Device = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Measure label accuracy, and how much the rationales help to find the label or simply give it away."""
    check_tables(data)
    check_models(*models)

    from knn_pipeline import rationales
    from knn_pipeline.views.rationales import print_evaluation
    from knn_pipeline.views.terminal import print_json

    named = [(one, one) if "=" not in one or Path(one).exists() else one.partition("=")[::2] for one in others or ()]
    if len(dict(named)) < len(named):
        raise typer.BadParameter("Each system needs a name of its own.", param_hint="--rationales")
    found = rationales.evaluate(
        source(data),
        models=models,
        others=dict(named),
        max_rows=max_rows,
        seed=seed,
        batch_size=batch_size,
        device=device,
        cache=cache,
    )
    print_json(asdict(found)) if as_json else print_evaluation(found)


@app.command()
@reader_options
def audit(
    data: DataArgument,
    *,
    source: "Callable[[str], TableSource]",
    models: Models,
    out: Page = None,
    max_rows: MaxRows = 1000,
    noise_level: NoiseLevels = None,
    ratio: Ratios = None,
    retrain: Annotated[
        bool,
        typer.Option(
            "--retrain", help="Also retrain on rows with the important tokens hidden (remove and retrain, or ROAR)."
        ),
    ] = False,
    retrain_ratio: RetrainRatios = None,
    train_data: Annotated[
        str | None, typer.Option(help="The rows to retrain on, unless DATA has all the splits.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(help="The checkpoint to retrain from, if it has moved since training.")
    ] = None,
    seed: Seed = 0,
    batch_size: InferenceBatch = None,
    device: Device = None,
    cache: Cache = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Test whether I→OR's rationales move with its labels: under noise, and with important tokens hidden."""
    check_tables(data, train_data)
    check_models(*models, base_model)
    check_page(out, overwrite)
    check_strengths(max_rows, noise_level, ratio)
    if not retrain and (retrain_ratio or train_data or base_model):
        raise typer.BadParameter("--retrain-ratio, --train-data and --base-model need it.", param_hint="--retrain")

    from knn_pipeline import rationales
    from knn_pipeline.views.html import write_page
    from knn_pipeline.views.rationales import audit_page, print_audit
    from knn_pipeline.views.terminal import print_json

    retraining = rationales.Retraining(
        data=source(train_data) if train_data else None, ratios=tuple(retrain_ratio or ()), base_model=base_model
    )
    found = rationales.audit(
        source(data),
        models=models,
        max_rows=max_rows,
        **given_lists(noise_levels=noise_level, ratios=ratio),
        seed=seed,
        retrain=retraining if retrain else False,
        batch_size=batch_size,
        device=device,
        cache=cache,
    )
    print_json(asdict(found)) if as_json else print_audit(found)
    if out is not None:
        write_page(audit_page(found), out)


@app.command()
def reproduce(
    data: Annotated[str, typer.Argument(help="esnli, cose or cose-v1.11 (from the Hub), or a folder with one.")],
    *,
    out: Annotated[Path, typer.Option(help="The folder for the models, the JSON results and audit.html.")],
    model: Checkpoint = "google-t5/t5-base",
    config: Annotated[str | None, typer.Option(help="The version of CoS-E in a folder: v1.0 or v1.11.")] = None,
    epochs: Epochs = 5,
    patience: Patience = 2,
    batch_size: TrainBatch = 32,
    learning_rate: LearningRate = 4e-4,
    max_train_rows: MaxTrainRows = None,
    max_validation_rows: MaxValidationRows = 500,
    max_length: MaxLength = 512,
    max_target_length: MaxTargetLength = 128,
    max_test_rows: Annotated[int | None, typer.Option(help="Evaluate a sample of this many rows.")] = None,
    max_rows: MaxRows = 1000,
    noise_level: NoiseLevels = None,
    ratio: Ratios = None,
    retrain: Annotated[
        bool,
        typer.Option(help="Whether to retrain on rows with the important tokens hidden (remove and retrain, or ROAR)."),
    ] = True,
    retrain_ratio: RetrainRatios = None,
    inference_batch_size: InferenceBatch = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Rerun Wiegreffe, Marasović and Smith (2021) on one data set, and show their figures beside ours."""
    check_tables(data)
    check_models(model)
    check_strengths(max_rows, noise_level, ratio)

    from knn_pipeline import rationales
    from knn_pipeline.tables import TableSource
    from knn_pipeline.views.html import write_page
    from knn_pipeline.views.rationales import audit_page, print_reproduction
    from knn_pipeline.views.terminal import print_json

    training = rationales.TrainingOptions(
        epochs=epochs,
        patience=patience,
        batch_size=batch_size,
        learning_rate=learning_rate,
        max_train_rows=max_train_rows,
        max_validation_rows=max_validation_rows,
        max_length=max_length,
        max_target_length=max_target_length,
        seed=seed,
    )
    found = rationales.reproduce(
        TableSource(data, config=config),
        out=out,
        model=model,
        training=training,
        max_rows=max_rows,
        **given_lists(noise_levels=noise_level, ratios=ratio),
        retrain_ratios=(retrain_ratio or None) if retrain else (),
        max_test_rows=max_test_rows,
        batch_size=inference_batch_size,
        device=device,
        overwrite=overwrite,
        on_result=lambda result: write_page(audit_page(result.audit), out / "audit.html"),
    )
    print_json(asdict(found)) if as_json else print_reproduction(found)
