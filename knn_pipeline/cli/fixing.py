"""The verbs that find a model's errors and mend them: `discover`, `report`, `check`, `select`, `train`, `compare`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Unpack, cast

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first, check_models, check_saved_results
from knn_pipeline.cli.flags import AnyModel, Json, Model, Overwrite, Page, Reader, Store, Table, model_of, with_flags
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import (
    CheckOptions,
    CompareOptions,
    DiscoverOptions,
    Gold,
    GroupColumn,
    LabelSets,
    ReportOptions,
    SelectOptions,
    StoredColumns,
    TrainOptions,
    keywords,
    prompt_of,
)
from knn_pipeline.views.quality import classifier_view
from knn_pipeline.views.results import deliver, view_of
from knn_pipeline.views.text import count


@with_flags
def discover(
    data: Table,
    *,
    model: AnyModel,
    namer_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --namer URL, the chat model's name on that server.")
    ] = None,
    out: Page = None,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[DiscoverOptions],
) -> None:
    """Find the groups of rows on which a model errs. It needs no reasons and no datastore."""
    to_label = Path(options["to_label"]) if options["to_label"] else None
    options["namer"] = model_of(cast(str | None, options["namer"]), namer_model)
    prompt_of(options)
    check_models(model)
    check_first(options, read(data), outputs={"--to-label": to_label}, page=out)
    from knn_pipeline.views.discovery import discovery_view

    found = knn_pipeline.discover(read(data), model=model, **options)
    notice = f"Wrote {found.to_label_rows:,} rows to label to {to_label}." if to_label else None
    deliver(discovery_view(found, saved=out, sheet=to_label), as_json=as_json, out=out, notice=notice)


@with_flags
def report(
    data: Table,
    *,
    datastore: Store,
    out: Page = None,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[ReportOptions],
) -> None:
    """Sum up a table: the reasons behind the model's predictions and, with --gold-column, its errors."""
    to_label = options["to_label"]
    check_first(options, read(data), datastore=datastore, outputs={"--to-label": to_label}, page=out)
    result = knn_pipeline.report(read(data), datastore=datastore, **options)
    notice = f"Wrote {result.to_label_rows:,} rows to label to {to_label}." if to_label else None
    deliver(view_of(result), as_json=as_json, out=out, notice=notice)


@with_flags
def check(*, datastore: Store, out: Page = None, as_json: Json = False, **options: Unpack[CheckOptions]) -> None:
    """Find a datastore's likely wrong labels, near-copies and confusable labels."""
    sheet = options["sheet"]
    check_first(options, datastore=datastore, outputs={"--sheet": sheet}, page=out)
    result = knn_pipeline.check_datastore(datastore, **options)
    notice = f"Wrote {count(result.sheet_rows or 0, 'row')} to {sheet}." if sheet else None
    deliver(view_of(result), as_json=as_json, out=out, notice=notice)


@with_flags
def select(
    pool: Annotated[str, typer.Argument(help="A table of texts to pick from, labelled or not.")],
    *,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The table to write the picked rows to.")],
    datastore: Annotated[
        str | None, typer.Option(metavar="STORE", help="The datastore whose reasons to pick rows by.")
    ] = None,
    discovery: Annotated[
        Path | None,
        typer.Option(
            metavar="PAGE", help="A file that `discover --out` wrote, to pick rows by its groups instead of by reasons."
        ),
    ] = None,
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
    as_json: Json = False,
    read: Reader,
    **options: Unpack[SelectOptions],
) -> None:
    """Pick rows to train on: varied ones that cover a reason or a discovered group."""
    if (datastore is None) == (discovery is None):
        raise KnnPipelineError("Say what the rows should cover: either --datastore's reasons, or --discovery's groups.")
    check_saved_results(discovery)
    data = None if discovery and not options["text_column"] else read(pool)
    reasons = [name for name in options["reason"] if "+" not in name]
    inputs = {"POOL": pool, "--exclude": exclude, "--discovery": discovery}
    check_first(options, data, datastore=datastore, labels=reasons, inputs=inputs, outputs={"--out": out})
    from knn_pipeline.views.discovery import selection_view

    excluded = [knn_pipeline.TableSource(table, split=exclude_split) for table in exclude or ()]
    selection = knn_pipeline.select(
        read(pool), datastore=datastore, discovery=discovery, exclude=excluded, out=out, **options
    )
    view = selection_view(selection, out=out, evaluation=exclude[-1] if exclude else None)
    deliver(view, as_json=as_json, notice=f"Wrote {out}.")


@with_flags
def train(
    data: Annotated[str, typer.Argument(help="A table of texts and their classes: a file, a folder or a Hub id.")],
    *,
    model: Model,
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    eval_data: Annotated[str | None, typer.Option(metavar="DATA", help="Rows to measure the model on.")] = None,
    eval_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to measure on, of --eval-data or else of DATA.")
    ] = None,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[TrainOptions],
) -> None:
    """Fine-tune a classifier on a table. The same command resumes an interrupted run."""
    if eval_split and eval_data is None and (data == "-" or os.path.isfile(os.path.expanduser(data))):  # noqa: PTH111, PTH113
        raise KnnPipelineError(
            f"--eval-split names a split of a dataset, but {data} is one table, so the model would be measured on its "
            "own training rows. Name a table of other rows with --eval-data."
        )
    check_models(model)
    check_first(options, read(data), inputs={"--eval-data": eval_data})
    held_out = replace(read(eval_data or data), split=eval_split) if eval_data or eval_split else None
    result = knn_pipeline.train_classifier(read(data), model=model, out=out, eval_data=held_out, **options)
    deliver(classifier_view(result), as_json=as_json)


@with_flags
def compare(
    before: Annotated[
        str, typer.Argument(help="The first report, as its HTML page or JSON file. With --data, the first model.")
    ],
    after: Annotated[
        str,
        typer.Argument(help="The second report, of another model or of later inputs. With --data, the second model."),
    ],
    *,
    out: Page = None,
    fail_if_worse: Annotated[
        bool,
        typer.Option(
            "--fail-if-worse",
            help="Exit with status 1 if the second is significantly worse, overall or for any reason.",
        ),
    ] = False,
    overall_only: Annotated[
        bool, typer.Option("--overall-only", help="With --fail-if-worse, test only the error rate over all rows.")
    ] = False,
    data: Annotated[str | None, typer.Option(metavar="TABLE", help="Run two models on this table.")] = None,
    datastore: Annotated[
        str | None,
        typer.Option(metavar="STORE", help="With --data, break the comparison down by this datastore's reasons."),
    ] = None,
    endpoint_models: Annotated[
        list[str] | None,
        typer.Option(
            "--endpoint-model", metavar="NAME", help="For two URLs, the chat model's name: once, or for each."
        ),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[CompareOptions],
) -> None:
    """Compare two reports, or two models on one table: which rows were mended and which broke, by reason."""
    if overall_only and not fail_if_worse:
        raise typer.BadParameter("It changes only the exit status. Add --fail-if-worse.", param_hint="--overall-only")
    if data is None:
        _check_reports(before, after, datastore, options)
        check_first({"overwrite": overwrite}, inputs={"BEFORE": before, "AFTER": after}, page=out)
        result = knn_pipeline.compare_reports(before, after)
    else:
        if fail_if_worse and options["gold_column"] is None:
            raise KnnPipelineError("--fail-if-worse compares errors. Name the true classes with --gold-column.")
        names: list[str | None] = [*endpoint_models] if endpoint_models else [None]
        first, second = model_of(before, names[0]), model_of(after, names[-1])
        check_models(first, second)
        check_first({**options, "overwrite": overwrite}, read(data), datastore=datastore, page=out)
        result = knn_pipeline.compare_models(first, second, data=read(data), datastore=datastore, **options)
    if fail_if_worse and result.worse is None:
        raise KnnPipelineError("--fail-if-worse compares errors, so both reports need gold labels (--gold-column).")
    deliver(view_of(result), as_json=as_json, out=out)
    if fail_if_worse and (result.trend == "higher" if overall_only else result.worse):
        raise typer.Exit(1)


def _check_reports(before: str, after: str, datastore: str | None, options: CompareOptions) -> None:
    """Refuse what looks like a comparison of two models that lacks --data."""
    of_tables = keywords(Gold) | keywords(LabelSets) | keywords(StoredColumns) | keywords(GroupColumn)
    given = [of_tables[name].flag for name, value in options.items() if name in of_tables and value is not None]
    if flag := "--datastore" if datastore is not None else next(iter(given), None):
        raise typer.BadParameter("It is for comparing two models. Name their table with --data.", param_hint=flag)
    if any(
        not name.lower().endswith((".html", ".htm", ".json")) and not Path(name).is_file() for name in (before, after)
    ):
        raise KnnPipelineError(
            "Expected two reports, as pages or JSON files. To compare two models, name a table with --data."
        )
    check_saved_results(before, after)
