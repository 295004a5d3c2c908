"""The verb `evaluate`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from knn_pipeline.cli import settings as flags
from knn_pipeline.cli.checks import check_first
from knn_pipeline.cli.options import DatastoreOption, Device, Json, ModelOption, Seed, TextPairColumn, reader_options
from knn_pipeline.explaining.options import Options

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource


@reader_options
def evaluate(
    data: flags.DataArgument,
    source: "Callable[[str], TableSource]",
    datastore: DatastoreOption,
    label_set: flags.LabelSets = None,
    text_column: flags.StoredTextColumn = None,
    text_pair_column: TextPairColumn = None,
    group_column: flags.GroupColumn = None,
    label_separator: flags.LabelSeparator = None,
    k: flags.CallK = None,
    temperature: flags.CallTemperature = None,
    coverage: flags.Coverage = 0.9,
    precision: flags.PrecisionOption = "exact",
    evidence: Annotated[
        Literal["passages", "none"],
        typer.Option(
            help="'passages' also measures the reasons found in each passage. 'none' measures only the vote on the "
            "whole text."
        ),
    ] = "passages",
    model: ModelOption = None,
    device: Device = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Measure how right and how calibrated the explanations are on labelled rows."""
    Options(k=k, temperature=temperature, coverage=coverage)
    columns = [text_pair_column, group_column]
    check_first(
        source(data), text_column=text_column, columns=columns, datastore=datastore, label_sets=label_set, model=model
    )
    from knn_pipeline.analysis import evaluation
    from knn_pipeline.views.quality import print_evaluation
    from knn_pipeline.views.terminal import print_json

    results = evaluation.evaluate(
        source(data),
        datastore=datastore,
        label_sets=label_set or None,
        text_column=text_column,
        text_pair_column=text_pair_column,
        group_column=group_column,
        label_separator=label_separator,
        k=k,
        temperature=temperature,
        coverage=coverage,
        precision=precision,
        evidence=evidence,
        model=model,
        device=device,
        seed=seed,
    )
    (print_json if json else print_evaluation)(results)
