"""`knn-explain discover` and `select`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knn_pipeline.building.asking import prompt_of
from knn_pipeline.cli.checks import check_first, check_saved_results, check_tables, keep_apart
from knn_pipeline.cli.options import (
    CandidateLabels,
    Chat,
    Device,
    HypothesisTemplate,
    Json,
    MaxLength,
    MaxNewTokens,
    ModelOption,
    MultiLabel,
    Overwrite,
    PromptOption,
    Seed,
    TextColumn,
    TextPairColumn,
    reader_options,
)
from knn_pipeline.cli.report import GoldColumn, LabelMap, Out, Tolerance, parse_label_map
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.paths import check_target
from knn_pipeline.types import Precision

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource

PrecisionOption = Annotated[Precision, typer.Option(help="'fast' uses 16 bits where that keeps the neighbours.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="The most rows of a forward pass.")]


@reader_options
def discover(
    data: Annotated[str, typer.Argument(help="A table of texts: a file, a Hub id, or - for standard input.")],
    *,
    source: "Callable[[str], TableSource]",
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="The model's folder or Hub id.")],
    gold_column: GoldColumn = None,
    out: Out = None,
    to_label: Annotated[
        Path | None,
        typer.Option(
            metavar="SHEET",
            help="Write the rows most worth labelling to a table, which you can fill in and pass to `build`.",
        ),
    ] = None,
    to_label_rows: Annotated[int, typer.Option(min=1, help="The most rows that --to-label writes.")] = 150,
    label_map: LabelMap = None,
    tolerance: Tolerance = None,
    text_column: TextColumn = "text",
    text_pair_column: TextPairColumn = None,
    group_column: Annotated[
        str | None,
        typer.Option(help="A column that marks related rows, such as edits of one text. They count as one row."),
    ] = None,
    precision: PrecisionOption = "fast",
    batch_size: BatchSize = None,
    max_length: MaxLength = None,
    prompt: PromptOption = None,
    chat: Chat = False,
    candidate_label: CandidateLabels = None,
    max_new_tokens: MaxNewTokens = None,
    hypothesis_template: HypothesisTemplate = None,
    multi_label: MultiLabel = False,
    model_revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hub.")] = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Find the groups of rows on which a model errs. It needs no reasons and no datastore."""
    mapping = parse_label_map(label_map or [])
    keep_apart({"DATA": [data]}, {"--out": out, "--to-label": to_label})
    prompt_of(prompt, chat, candidate_label or (), max_new_tokens, hypothesis_template, multi_label)
    target = out and check_target(out, overwrite=overwrite)
    columns = [text_pair_column, group_column, gold_column]
    check_first(
        source(data), text_column=text_column, columns=columns, model=model, tables=[to_label], overwrite=overwrite
    )
    from knn_pipeline.analysis.discovery import discover as find
    from knn_pipeline.views.discovery import discovery_html, print_discovery, steps_text
    from knn_pipeline.views.discovery_words import after_discover
    from knn_pipeline.views.html import write_page
    from knn_pipeline.views.terminal import print_json

    found = find(
        source(data),
        model=model,
        gold_column=gold_column,
        label_map=mapping,
        tolerance=tolerance,
        text_column=text_column,
        text_pair_column=text_pair_column,
        group_column=group_column,
        to_label=to_label,
        to_label_rows=to_label_rows,
        precision=precision,
        batch_size=batch_size,
        max_length=max_length,
        prompt=prompt,
        chat=chat,
        candidate_labels=candidate_label or (),
        max_new_tokens=max_new_tokens,
        hypothesis_template=hypothesis_template,
        multi_label=multi_label,
        model_revision=model_revision,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    if target and target.suffix.lower() == ".json":
        write_page(found.model_dump_json(indent=1) + "\n", target)
    elif target:
        write_page(discovery_html(found, saved=out, sheet=to_label), target)
    if as_json:
        print_json(found.to_dict())
    else:
        print_discovery(found)
    if out:
        typer.echo(f"Wrote {out}.", err=True)
    if to_label:
        typer.echo(f"Wrote {found.to_label_rows:,} rows to label to {to_label}.", err=True)
    typer.echo(steps_text(after_discover(found, saved=out, sheet=to_label)), err=as_json)


@reader_options
def select(
    pool: Annotated[str, typer.Argument(help="A table of texts to pick from, labelled or not.")],
    *,
    source: "Callable[[str], TableSource]",
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The table to write the picked rows to.")],
    datastore: Annotated[
        str | None, typer.Option(metavar="STORE", help="The datastore whose reasons to pick rows by.")
    ] = None,
    reason: Annotated[
        list[str] | None,
        typer.Option(help="Pick rows with this reason, or with both of 'A + B'. Repeatable.", show_default="all"),
    ] = None,
    label_set: Annotated[
        str | None, typer.Option(help="The label set that the reasons belong to, if several sets have those names.")
    ] = None,
    discovery: Annotated[
        Path | None,
        typer.Option(
            metavar="PAGE", help="A file that `discover --out` wrote, to pick rows by its groups instead of by reasons."
        ),
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(help="A group's name or number. Repeatable.", show_default="all")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to pick.")] = 200,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE",
            help="Another table whose rows and their near-copies are never picked, beside the datastore's rows and "
            "the table that the groups came from. Repeatable.",
        ),
    ] = None,
    exclude_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split of --exclude, where that is a dataset.")
    ] = None,
    text_column: Annotated[
        str | None, typer.Option(help="The column of texts.", show_default="as in the datastore or discovery")
    ] = None,
    text_pair_column: TextPairColumn = None,
    precision: PrecisionOption = "fast",
    batch_size: BatchSize = None,
    model: ModelOption = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Pick rows to train on: varied ones that cover a reason or a discovered group."""
    keep_apart({"POOL": [pool], "--exclude": exclude or [], "--discovery": [str(discovery)]}, {"--out": out})
    if (datastore is None) == (discovery is None):
        raise KnnPipelineError("Say what the rows should cover: either --datastore's reasons, or --discovery's groups.")
    check_tables(pool, *(exclude or ()))
    check_saved_results(discovery)
    check_first(
        None if discovery and not text_column else source(pool),
        text_column=text_column,
        columns=[text_pair_column],
        datastore=datastore,
        label_sets=[label_set] if label_set else None,
        labels=[name for name in reason or () if "+" not in name],
        model=model,
        tables=[out],
        overwrite=overwrite,
    )
    from knn_pipeline.analysis.selection import select as pick
    from knn_pipeline.tables import TableSource
    from knn_pipeline.views.discovery import print_selection, steps_text
    from knn_pipeline.views.discovery_words import after_select
    from knn_pipeline.views.terminal import print_json

    selection = pick(
        source(pool),
        datastore=datastore,
        reason=reason or (),
        label_set=label_set,
        discovery=discovery,
        group=group or (),
        rows=rows,
        exclude=[TableSource(table, split=exclude_split) for table in exclude or ()],
        out=out,
        text_column=text_column,
        text_pair_column=text_pair_column,
        precision=precision,
        batch_size=batch_size,
        model=model,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    if as_json:
        print_json(selection.to_dict())
    else:
        print_selection(selection)
    typer.echo(f"Wrote {out}.", err=True)
    typer.echo(steps_text(after_select(selection, out=out, evaluation=exclude[-1] if exclude else None)), err=as_json)
