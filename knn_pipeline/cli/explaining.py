"""The verbs `explain`, `what-if` and `evaluate`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_names
from knn_pipeline.cli.flags import Json, Naming, Store, Table
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.example import ENCODED, example_datastore
from knn_pipeline.options import (
    Asking,
    EvaluateOptions,
    ExplainOptions,
    NewModel,
    Option,
    Overwrite,
    PipelineOptions,
    StoredColumns,
    StoredModel,
    WhatIfOptions,
    WhatIfTableOptions,
    options_of,
)
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.text import clean_text
from knn_pipeline.types import TextInput
from knn_pipeline.views.quality import print_evaluation
from knn_pipeline.views.results import deliver, view_of
from knn_pipeline.views.terminal import console, plain, print_blocks, print_json

if TYPE_CHECKING:
    from knn_pipeline.datastore.store import Datastore
    from knn_pipeline.explaining.explainer import Explainer

TextPair = Annotated[str | None, Option("The second text, for a model that takes pairs.")]


class ExplainFlags(ExplainOptions, StoredColumns, StoredModel, Asking, Overwrite):
    pass


def explain(
    texts: Sequence[str] = (),
    *,
    text_pair: TextPair = None,
    input_: Table | None = None,
    output: Path | None = None,
    datastore: Store | None = None,
    as_json: Json = False,
    named: Naming,
    embedder: str | None = None,
    **options: Unpack[ExplainFlags],
) -> None:
    """Say why the model predicts what it does, for texts or for each row of a table.

    Args:
        texts: Texts to explain.
        input_: Explain each row of a table.
        output: Write the results beside the input's columns. With --overwrite, it may be --input itself.
        datastore: A folder or Hub id. By default the built-in example.
        embedder: The sentence encoder that reads the names of --reason.
    """
    from knn_pipeline.tables.writer import TableWriter

    data, reasons = input_, named()
    if bool(texts) == (data is not None):
        raise KnnPipelineError('Give either texts, as in `knn-explain explain "It broke in a week."`, or --input FILE.')
    if text_pair is not None and len(texts) != 1:
        raise KnnPipelineError("--text-pair goes with one text. For many pairs, use --input and --text-pair-column.")
    if output is not None and data is None:
        raise KnnPipelineError("--output goes with --input FILE. For texts, use --json and redirect the output.")
    if (datastore if reasons is not None else embedder) is not None:
        raise KnnPipelineError("Give either --datastore, or --reason with an --embedder if it needs one.")
    if output is not None:
        TableWriter(output, overwrite=options["overwrite"])  # It refuses at once what it could not write later.
    if reasons is None:
        check_names(datastore or (None if options["model"] else ENCODED), options["label_sets"] or ())
        explainer = _open_explainer(datastore, options)
    else:
        loading = options_of(NewModel, options)
        model = options["model"] or EXAMPLE_MODEL
        store = knn_pipeline.Datastore.from_reasons(reasons, model=model, embedder=embedder, **loading)
        explainer = _open_explainer(store, options_of(StoredModel, {}))
    from knn_pipeline.analysis.explain_table import explain_rows
    from knn_pipeline.explaining.results import Result

    explaining, columns = options_of(ExplainOptions, options), options_of(StoredColumns, options)
    if data is not None and output is not None:
        overwrite = options["overwrite"]
        knn_pipeline.explain_table(data, output, datastore=explainer, overwrite=overwrite, **columns, **explaining)
        typer.echo(f"Wrote {output}", err=True)
        return
    explained: Iterable[tuple[TextInput, Result] | None]
    if data is None:
        inputs = [_typed_input(text, text_pair) for text in texts]
        explainer = explainer.reading(options["long_text"], options["max_length"])
        explained = zip(inputs, explainer.explain(inputs, options_of(PipelineOptions, options)), strict=True)
    else:
        explained = explain_rows(data, explainer, options)
    for row in explained:
        if as_json:
            print_json(dict.fromkeys(Result.__annotations__) if row is None else row[1], indent=None)
        elif row is None:
            console.print(plain("(a row without text)\n", "dim", keep_lines=True))
        else:
            knn_pipeline.show(row[1], row[0], neighbors=options["max_neighbors"])


def what_if(
    text: str | None = None,
    *,
    text_pair: TextPair = None,
    input_: Table | None = None,
    fail_if_it_matters: bool = False,
    datastore: Store | None = None,
    as_json: Json = False,
    **options: Unpack[WhatIfTableOptions],
) -> None:
    """Edit a reason out of a text or into it, or every row of a table, and see what the model says then.

    Args:
        text: The text to edit.
        input_: Edit each row of a table.
        fail_if_it_matters: With --input, exit with status 1 if the model depends on the reason.
        datastore: A folder or Hub id. By default the built-in example.
    """
    data, reasons = input_, [options["remove"], options["add"]]
    if (text is None) == (data is None) or (data is not None and text_pair is not None):
        raise KnnPipelineError("Give either a text to edit, with its --text-pair if it has one, or --input FILE.")
    if data is None and (fail_if_it_matters or options["output"] or options["max_rows"]):
        raise KnnPipelineError("--fail-if-it-matters, --output and --max-rows go with --input FILE.")
    if reasons == [None, None]:
        raise KnnPipelineError("Name a reason to take out with --remove, or one to put in with --add.")
    check_names(datastore or (None if options["model"] else ENCODED), [options["label_set"]], reasons)
    explainer, one = _open_explainer(datastore, options), _typed_input(text or "", text_pair)
    if data is not None:
        result = knn_pipeline.what_if_table(data, datastore=explainer, **options)
        notice = options["output"] and f"Wrote {result.rows:,} edited rows to {options['output']}."
        deliver(view_of(result), as_json=as_json, notice=notice or None)
        raise typer.Exit(int(fail_if_it_matters and result.matters))
    from knn_pipeline.explaining import what_if as editing
    from knn_pipeline.views.explanation import what_if_blocks

    answer = editing.what_if(explainer, one, **options_of(WhatIfOptions, options))
    if as_json:
        print_json(answer)
    else:
        print_blocks(what_if_blocks(one, answer))


def evaluate(data: Table, *, datastore: Store, as_json: Json = False, **options: Unpack[EvaluateOptions]) -> None:
    """Measure how right and how calibrated the explanations are on labelled rows."""
    results = knn_pipeline.evaluate(data, datastore=datastore, **options)
    (print_json if as_json else print_evaluation)(results)


def _open_explainer(datastore: "Datastore | str | None", options: StoredModel) -> "Explainer":
    """The explainer of a datastore, or of a model alone, or without either that of the built-in example."""
    from knn_pipeline.analysis.stream import open_explainer

    return open_explainer(example_datastore() if datastore is None and options["model"] is None else datastore, options)


def _typed_input(text: str, text_pair: str | None) -> TextInput:
    return TextInput(clean_text(text), clean_text(text_pair) if text_pair and not text_pair.isspace() else None)
