"""`knn-explain train`."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knn_pipeline.cli.checks import check_first, check_tables
from knn_pipeline.cli.options import Device, Json, Overwrite, Seed, TextColumn, TextPairColumn, reader_options
from knn_pipeline.errors import KnnPipelineError

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource


@reader_options
def train(
    data: Annotated[str, typer.Argument(help="A table of texts and their classes: a file, a folder or a Hub id.")],
    *,
    source: "Callable[[str], TableSource]",
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="The pretrained model's folder or Hub id.")],
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    text_column: TextColumn = "text",
    text_pair_column: TextPairColumn = None,
    label_column: Annotated[str, typer.Option(help="The column of classes.")] = "label",
    eval_data: Annotated[str | None, typer.Option(metavar="DATA", help="Rows to measure the model on.")] = None,
    eval_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to measure on, of --eval-data or else of DATA.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the rows.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in one training step.")] = 32,
    learning_rate: Annotated[float, typer.Option(help="AdamW's peak learning rate.")] = 3e-5,
    max_length: Annotated[
        int | None, typer.Option(help="Truncate inputs to this many tokens. By default the model's limit.")
    ] = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a classifier on a table. The same command resumes an interrupted run."""
    if eval_split and eval_data is None and (data == "-" or os.path.isfile(os.path.expanduser(data))):  # noqa: PTH111, PTH113
        raise KnnPipelineError(
            f"--eval-split names a split of a dataset, but {data} is one table, so the model would be measured on its "
            "own training rows. Name a table of other rows with --eval-data."
        )
    check_tables(eval_data)
    check_first(source(data), text_column=text_column, columns=[text_pair_column, label_column], model=model)

    from knn_pipeline.training import train_classifier
    from knn_pipeline.views.terminal import console, plain, print_json, print_table

    result = train_classifier(
        source(data),
        model=model,
        out=out,
        text_column=text_column,
        text_pair_column=text_pair_column,
        label_column=label_column,
        eval_data=replace(source(eval_data or data), split=eval_split) if eval_data or eval_split else None,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        max_length=max_length,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    if as_json:
        print_json(asdict(result))
        return
    if result.eval_rows:
        print_table(
            ["rows", "accuracy", "always the commonest", "Matthews correlation"],
            [[result.eval_rows, result.accuracy, result.majority_accuracy, result.matthews_correlation]],
        )
    advice = "" if result.eval_rows else " It was not evaluated. For that, pass --eval-data or --eval-split."
    summary = f"Saved a classifier of {len(result.labels)} classes, trained on {result.train_rows:,} rows, to {out}."
    console.print(plain(summary + advice), soft_wrap=True)
