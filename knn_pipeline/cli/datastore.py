"""The verbs `build`, `add` and `tune`."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knn_pipeline.building.asking import prompt_of
from knn_pipeline.cli import settings as flags
from knn_pipeline.cli.checks import check_first, check_labels, check_tables, keep_apart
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

if TYPE_CHECKING:
    from knn_pipeline.datastore import Datastore
    from knn_pipeline.tables import TableSource

Folder = Annotated[Path, typer.Option("--datastore", metavar="DIR", help="The datastore's folder.")]


@reader_options
def build(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="A table of texts and their reasons, or a datastore to rebuild for this model."
        ),
    ],
    source: "Callable[[str], TableSource]",
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="The model to explain: a folder or Hub id.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")],
    label_column: Annotated[
        list[str] | None, typer.Option(help="A column of reasons, which becomes a label set. Repeatable.")
    ] = None,
    text_column: TextColumn = "text",
    text_pair_column: TextPairColumn = None,
    group_column: flags.GroupColumn = None,
    keep_column: Annotated[list[str] | None, typer.Option(help="Store this column too. Repeatable.")] = None,
    label_separator: flags.LabelSeparator = None,
    null_label: Annotated[
        list[str] | None,
        typer.Option(metavar="[SET=]VALUE", help="The label that means 'no reason', for rows with nothing to explain."),
    ] = None,
    background: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A table of ordinary, unlabelled rows to store under the null label. Use it if you labelled only "
            "failures.",
        ),
    ] = None,
    layer: flags.Layer = None,
    site: flags.Site = None,
    pooling: flags.Pooling = None,
    k: flags.K = None,
    temperature: flags.Temperature = None,
    projection: flags.Projection = None,
    select_by: flags.SelectBy = None,
    sweep: flags.SweepFile = None,
    index: flags.Index = None,
    precision: flags.PrecisionOption = "fast",
    max_length: MaxLength = None,
    prompt: PromptOption = None,
    chat: Chat = False,
    candidate_label: CandidateLabels = None,
    max_new_tokens: MaxNewTokens = None,
    hypothesis_template: HypothesisTemplate = None,
    multi_label: MultiLabel = False,
    model_revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hub.")] = None,
    origin: Annotated[str | None, typer.Option("--source", help="Where the rows come from, for the card.")] = None,
    license: Annotated[str | None, typer.Option(help="The rows' licence, such as cc-by-4.0, for the card.")] = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Turn a labelled table into a tuned datastore for a model."""
    from knn_pipeline.building.requests import no_label_column, per_set, suggested_columns
    from knn_pipeline.storage.destination import check_destination, holds_datastore

    first_process = os.environ.get("RANK", "0") == "0"
    options = flags.tuning_options(layer, site, pooling, k, temperature, projection)
    for name, value in options.items() if label_column else ():
        per_set(name, value, label_column or ())
    prompt_of(prompt, chat, candidate_label or (), max_new_tokens, hypothesis_template, multi_label)
    keep_apart({"DATA": [data], "--background": [background] if background else []}, {"--sweep": sweep})
    check_tables(background)
    if first_process:
        check_destination(out.expanduser(), overwrite=overwrite)
    if holds_datastore(Path(data).expanduser()):
        check_first(datastore=data, label_sets=label_column)
    first_rows = check_first(
        source(data),
        text_column=text_column,
        columns=[text_pair_column, group_column, *(label_column or ()), *(keep_column or ())],
        model=model,
        tables=[sweep] if first_process else (),
        overwrite=overwrite,
    )
    if first_rows is not None:
        if not label_column and not suggested_columns(first_rows):
            raise no_label_column(first_rows)
        check_labels(first_rows, label_column or (), label_separator)
    from knn_pipeline.datastore import Datastore

    with _sweep_writer(sweep if first_process else None, overwrite) as write_sweep:
        store = Datastore.build(
            source(data),
            model=model,
            label_columns=label_column or (),
            text_column=text_column,
            text_pair_column=text_pair_column,
            group_column=group_column,
            keep_columns=keep_column or (),
            label_separator=label_separator,
            null_label=flags.per_set("--null-label", null_label),
            background=background and source(background),
            **options,
            select_by=select_by or "brier",
            index=index or "auto",
            precision=precision,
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
            source=origin,
            license=license,
            out=out,
            overwrite=overwrite,
            distributed=True,
        )
        write_sweep(store)
    if first_process:
        then = (
            f"Next, see what is behind errors: knn-explain report DATA --datastore {shlex.quote(str(out))} --out FILE"
        )
        show_datastore(store, out, f"Saved {len(store):,} rows to {out}", json, then=then)


@reader_options
def add(
    data: flags.DataArgument,
    source: "Callable[[str], TableSource]",
    datastore: Folder,
    text_column: flags.StoredTextColumn = None,
    text_pair_column: TextPairColumn = None,
    group_column: flags.GroupColumn = None,
    label_separator: flags.LabelSeparator = None,
    model: ModelOption = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Add labelled rows to a datastore. Only the new rows are encoded."""
    check_first(
        source(data),
        text_column=text_column,
        columns=[text_pair_column, group_column],
        datastore=datastore,
        model=model,
    )
    from knn_pipeline.datastore import Datastore

    with Datastore.edit(datastore) as store:
        before = len(store)
        store.add(
            source(data),
            text_column=text_column,
            text_pair_column=text_pair_column,
            group_column=group_column,
            label_separator=label_separator,
            model=model,
            device=device,
        )
    show_datastore(
        store, datastore, f"Added {len(store) - before:,} rows to {datastore}, which now has {len(store):,}", json
    )


def tune(
    datastore: Folder,
    layer: flags.Layer = None,
    site: flags.Site = None,
    pooling: flags.Pooling = None,
    k: flags.K = None,
    temperature: flags.Temperature = None,
    projection: flags.Projection = None,
    select_by: flags.SelectBy = None,
    sweep: flags.SweepFile = None,
    index: flags.Index = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="The seed that picks the held-out rows. By default the same as in the build."),
    ] = None,
    model: ModelOption = None,
    device: Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Tune a datastore's settings and measure it again. Settings that you gave earlier stay, unless set to 'auto'."""
    options = flags.tuning_options(layer, site, pooling, k, temperature, projection)
    named = [name for value in options.values() if isinstance(value, dict) for name in value]
    check_first(datastore=datastore, label_sets=named, model=model, tables=[sweep], overwrite=overwrite)
    from knn_pipeline.datastore import Datastore

    with _sweep_writer(sweep, overwrite) as write_sweep:
        with Datastore.edit(datastore) as store:
            store.tune(**options, select_by=select_by, index=index, seed=seed, model=model, device=device)
        write_sweep(store)
    show_datastore(store, datastore, f"Tuned {datastore} on its {len(store):,} rows", json)


@contextmanager
def _sweep_writer(path: Path | None, overwrite: bool) -> Iterator[Callable[["Datastore"], None]]:
    """Opened before the long work, so that a bad path is refused at once."""
    from knn_pipeline.tables import TableWriter, read_table

    if path is None:
        yield lambda store: None
        return
    with TableWriter(path, overwrite=overwrite) as writer:
        yield lambda store: writer.write(read_table(store.sweep).arrow if len(store.sweep) else [])


def show_datastore(
    store: "Datastore",
    folder: Path,
    headline: str,
    json: bool,
    *,
    counts: Mapping[str, int] | None = None,
    then: str | None = None,
) -> None:
    from knn_pipeline.views.quality import print_datastore
    from knn_pipeline.views.terminal import console, plain, print_json

    if json:
        print_json({"datastore": str(folder), "rows": len(store), **(counts or {}), "label_sets": store.label_sets})
        return
    print_datastore(headline, store.label_sets)
    if then:
        console.print(plain(then), soft_wrap=True)
