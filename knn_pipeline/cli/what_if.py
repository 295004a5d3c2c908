"""The verb `what-if`."""

from typing import Annotated

import typer

from knn_pipeline.cli import settings as flags
from knn_pipeline.cli.checks import check_first, or_example
from knn_pipeline.cli.explain import DatastoreOrExample, TextPair, open_explainer, typed_input
from knn_pipeline.cli.options import Device, Json, ModelOption
from knn_pipeline.errors import KnnPipelineError


def what_if(
    text: Annotated[str, typer.Argument(help="The text to edit.")],
    remove: Annotated[
        str | None, typer.Option(metavar="REASON", help="Take out the passages with this reason.")
    ] = None,
    add: Annotated[
        str | None,
        typer.Option(metavar="REASON", help="Put in passages with this reason, taken from the stored examples."),
    ] = None,
    text_pair: TextPair = None,
    datastore: DatastoreOrExample = None,
    label_set: Annotated[
        str | None, typer.Option(help="The label set that the reasons belong to, if several sets have those names.")
    ] = None,
    precision: flags.PrecisionOption = "exact",
    model: ModelOption = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Edit a reason out of a text or into it, and see what the model says then."""
    if remove is None and add is None:
        raise KnnPipelineError("Name a reason to take out with --remove, or one to put in with --add.")
    check_first(
        datastore=or_example(datastore),
        labels=[remove, add],
        label_sets=None if label_set is None else [label_set],
        model=model,
    )
    explainer, one = open_explainer(datastore, model, device), typed_input(text, text_pair)
    from knn_pipeline.explaining import what_if as editing
    from knn_pipeline.views.terminal import print_json
    from knn_pipeline.views.what_if import print_what_if

    answer = editing.what_if(explainer, one, remove=remove, add=add, label_set=label_set, precision=precision)
    if json:
        print_json(answer)
    else:
        print_what_if(one, answer)
