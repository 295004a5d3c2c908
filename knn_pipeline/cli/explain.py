"""The verb `explain`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knn_pipeline.cli import settings as flags
from knn_pipeline.cli.checks import check_first, or_example
from knn_pipeline.cli.options import Device, Json, ModelOption, Overwrite, TextPairColumn, reader_options
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.options import Evidence, Options
from knn_pipeline.types import TextInput

if TYPE_CHECKING:
    from knn_pipeline.explaining.explainer import Explainer
    from knn_pipeline.tables import TableSource

TextPair = Annotated[str | None, typer.Option(help="The second text, for a model that takes pairs.")]
DatastoreOrExample = Annotated[
    str | None, typer.Option(metavar="STORE", help="A folder or Hub id. By default the built-in example.")
]


@reader_options
def explain(
    source: "Callable[[str], TableSource]",
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="Texts to explain.")] = None,
    text_pair: TextPair = None,
    table: Annotated[str | None, typer.Option("--input", metavar="FILE", help="Explain each row of a table.")] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the results beside the input's columns.")
    ] = None,
    datastore: DatastoreOrExample = None,
    evidence: Annotated[
        Evidence,
        typer.Option(
            help="What to measure the effect of: each passage, or each word as well. 'none' measures no effects, and "
            "runs the model only once."
        ),
    ] = "passages",
    text_column: flags.StoredTextColumn = None,
    text_pair_column: TextPairColumn = None,
    label_set: flags.LabelSets = None,
    k: flags.CallK = None,
    temperature: flags.CallTemperature = None,
    max_neighbors: Annotated[int, typer.Option(help="How many of the nearest examples to list.")] = 5,
    coverage: flags.Coverage = 0.9,
    precision: flags.PrecisionOption = "exact",
    model: ModelOption = None,
    device: Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Say why the model predicts what it does, for texts or for each row of a table."""
    if bool(texts) == (table is not None):
        raise KnnPipelineError('Give either texts, as in `knn-explain explain "It broke in a week."`, or --input FILE.')
    if text_pair is not None and len(texts or ()) != 1:
        raise KnnPipelineError("--text-pair goes with one text. For many pairs, use --input and --text-pair-column.")
    if output is not None and table is None:
        raise KnnPipelineError("--output goes with --input FILE. For texts, use --json and redirect the output.")
    options: dict[str, Any] = {
        "evidence": evidence,
        "label_sets": label_set or None,
        "k": k,
        "temperature": temperature,
        "max_neighbors": max_neighbors,
        "coverage": coverage,
        "precision": precision,
    }
    chosen = Options(**options)
    check_first(
        None if table is None else source(table),
        text_column=text_column,
        columns=[text_pair_column],
        datastore=or_example(datastore),
        label_sets=label_set,
        model=model,
        tables=[output],
        overwrite=overwrite,
    )
    explainer = open_explainer(datastore, model, device)
    from knn_pipeline.analysis.explain_table import explain_rows, explain_table
    from knn_pipeline.explaining.results import Result
    from knn_pipeline.views.explanation import print_explanation
    from knn_pipeline.views.terminal import console, plain, print_json

    columns: dict[str, Any] = {"text_column": text_column, "text_pair_column": text_pair_column}
    if table is not None and output is not None:
        explain_table(source(table), output, datastore=explainer, overwrite=overwrite, **columns, **options)
        typer.echo(f"Wrote {output}", err=True)
        return
    explained: Iterable[tuple[TextInput, Result] | None]
    if table is None:
        inputs = [typed_input(text, text_pair) for text in texts or ()]
        explained = zip(inputs, explainer.explain(inputs, chosen), strict=True)
    else:
        explained = explain_rows(source(table), explainer, chosen, **columns)
    for row in explained:
        if json:
            print_json(dict.fromkeys(Result.__annotations__) if row is None else row[1], indent=None)
        elif row is None:
            console.print(plain("(a row without text)\n", "dim", keep_lines=True))
        else:
            print_explanation(*row, neighbors=max_neighbors)


def open_explainer(datastore: str | None, model: str | None, device: str | None) -> "Explainer":
    """For a datastore, or for the built-in example."""
    if datastore is None and model is not None:
        raise KnnPipelineError(
            f"--model needs a --datastore. Build one: knn-explain build DATA --model {model} --label-column C --out DIR"
        )
    from knn_pipeline.example import example_datastore
    from knn_pipeline.explaining.explainer import Explainer

    return Explainer.open(example_datastore() if datastore is None else datastore, model=model, device=device)


def typed_input(text: str, text_pair: str | None) -> TextInput:
    from knn_pipeline.tables import clean_text

    return TextInput(clean_text(text), clean_text(text_pair) if text_pair and not text_pair.isspace() else None)
