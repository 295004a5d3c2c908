"""The verb `audit`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from knn_pipeline.cli import settings as flags
from knn_pipeline.cli.audit_options import MaxRows, NoiseLevels, Page, Ratios, check_page, check_strengths, given_lists
from knn_pipeline.cli.checks import check_first, check_models
from knn_pipeline.cli.options import (
    DatastoreOption,
    Device,
    Json,
    ModelOption,
    Overwrite,
    Seed,
    TextPairColumn,
    reader_options,
)

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource


@reader_options
def audit(
    data: Annotated[str, typer.Argument(help="A table of inputs. It needs no labels.")],
    *,
    source: "Callable[[str], TableSource]",
    datastore: DatastoreOption,
    out: Page = None,
    label_set: flags.LabelSets = None,
    base_model: Annotated[
        str | None, typer.Option(help="The checkpoint before fine-tuning, to use as one more control.")
    ] = None,
    controls: Annotated[bool, typer.Option(help="Whether to run the random-weights and TF-IDF controls.")] = True,
    effects: Annotated[
        bool,
        typer.Option(help="Whether to test if replacing the passages of the strongest reason changes the prediction."),
    ] = True,
    edits: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="A table of edits made by people, with columns for the text, the edited_text and the reason that was "
            "taken out.",
        ),
    ] = None,
    control_rows: Annotated[int, typer.Option(help="The controls search a sample of this many stored rows.")] = 5_000,
    max_rows: MaxRows = 1_000,
    noise_level: NoiseLevels = None,
    ratio: Ratios = None,
    text_column: flags.StoredTextColumn = None,
    text_pair_column: TextPairColumn = None,
    group_column: flags.GroupColumn = None,
    model: ModelOption = None,
    device: Device = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Rows encoded at once. By default it suits the device.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Test whether the explanations follow the model's decision, and do so better than control explanations."""
    check_page(out, overwrite)
    check_strengths(max_rows, noise_level, ratio)
    check_models(base_model)
    check_first(
        source(data),
        text_column=text_column,
        columns=[text_pair_column, group_column],
        datastore=datastore,
        label_sets=label_set,
        model=model,
    )
    if edits is not None:
        check_first(source(edits), text_column=text_column, columns=["edited_text"], datastore=datastore)

    from knn_pipeline.analysis.audit import knn
    from knn_pipeline.views.audit import audit_page, print_audit
    from knn_pipeline.views.html import write_page
    from knn_pipeline.views.terminal import print_json

    audits = knn.audit(
        source(data),
        datastore=datastore,
        label_sets=label_set or None,
        base_model=base_model,
        controls=controls,
        effects=effects,
        edits=None if edits is None else source(edits),
        control_rows=control_rows,
        max_rows=max_rows,
        **given_lists(noise_levels=noise_level, ratios=ratio),
        text_column=text_column,
        text_pair_column=text_pair_column,
        group_column=group_column,
        model=model,
        device=device,
        batch_size=batch_size,
        seed=seed,
    )
    print_json({name: asdict(found) for name, found in audits.items()}) if as_json else print_audit(audits)
    if out is not None:
        write_page(audit_page(audits), out)
