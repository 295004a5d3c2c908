"""The verbs that find a model's errors and mend them: `discover`, `report`, `check`, `select`, `train`, `compare`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_models, check_names, check_there
from knn_pipeline.cli.flags import AnyModel, Json, Model, Output, Overwrite, Page, Store, Table, model_of
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import (
    CheckOptions,
    CompareOptions,
    DiscoverOptions,
    Gold,
    GroupColumn,
    LabelSets,
    Option,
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

# What a verb reads, and so must not write to.
Input = Annotated[str, Option("", metavar="INPUT")]


def discover(
    data: Table,
    *,
    model: AnyModel | None = None,
    datastore: Store | None = None,
    out: Page | None = None,
    as_json: Json = False,
    **options: Unpack[DiscoverOptions],
) -> None:
    """Find the groups of rows on which a model errs. With --datastore, its reasons are tested as groups too."""
    to_label = Path(options["to_label"]) if options["to_label"] else None
    prompt_of(options)
    from knn_pipeline.views.discovery import discovery_view

    found = knn_pipeline.discover(data, model=model, datastore=datastore, **options)
    notice = f"Wrote {found.to_label_rows:,} rows to label to {to_label}." if to_label else None
    deliver(discovery_view(found, saved=out, sheet=to_label), as_json=as_json, out=out, notice=notice)


def report(
    data: Table, *, datastore: Store, out: Page | None = None, as_json: Json = False, **options: Unpack[ReportOptions]
) -> None:
    """Sum up a table: the reasons behind the model's predictions and, with --gold-column, its errors."""
    result, to_label = knn_pipeline.report(data, datastore=datastore, **options), options["to_label"]
    notice = f"Wrote {result.to_label_rows:,} rows to label to {to_label}." if to_label else None
    deliver(view_of(result), as_json=as_json, out=out, notice=notice)


def check(*, datastore: Store, out: Page | None = None, as_json: Json = False, **options: Unpack[CheckOptions]) -> None:
    """Find a datastore's likely wrong labels, near-copies and confusable labels."""
    result, sheet = knn_pipeline.check_datastore(datastore, **options), options["sheet"]
    notice = f"Wrote {count(result.sheet_rows or 0, 'row')} to {sheet}." if sheet else None
    deliver(view_of(result), as_json=as_json, out=out, notice=notice)


def select(
    pool: Table,
    *,
    out: Output,
    datastore: Store | None = None,
    discovery: Input | None = None,
    exclude: Sequence[Input] = (),
    exclude_split: str | None = None,
    as_json: Json = False,
    **options: Unpack[SelectOptions],
) -> None:
    """Pick rows to train on: varied ones that cover a reason or a discovered group.

    Args:
        pool: A table of texts to pick from, labelled or not.
        datastore: The datastore whose reasons to pick rows by.
        discovery: A file that `discover --out` wrote, to pick rows by its groups instead of by reasons.
        exclude: Another table whose rows and their near-copies are never picked, beside the datastore's rows and the
            table that the groups came from.
        exclude_split: The split of --exclude, where that is a dataset.
    """
    from knn_pipeline.tables.reader import check_exists

    if (datastore is None) == (discovery is None):
        raise KnnPipelineError("Say what the rows should cover: either --datastore's reasons, or --discovery's groups.")
    check_there(discovery)
    check_names(datastore, labels=[name for name in options["reason"] if "+" not in name])
    excluded = [knn_pipeline.TableSource(table, split=exclude_split) for table in exclude]
    for table in excluded:
        check_exists(table)
    from knn_pipeline.views.discovery import selection_view

    picked = knn_pipeline.select(pool, datastore=datastore, discovery=discovery, exclude=excluded, out=out, **options)
    view = selection_view(picked, out=out, evaluation=exclude[-1] if exclude else None)
    deliver(view, as_json=as_json, notice=f"Wrote {out}.")


def train(
    data: Table,
    *,
    model: Model,
    out: Path,
    eval_data: Table | None = None,
    eval_split: str | None = None,
    as_json: Json = False,
    **options: Unpack[TrainOptions],
) -> None:
    """Fine-tune a classifier on a table. The same command resumes an interrupted run.

    Args:
        data: A table of texts and their classes: a file, a folder or a Hub id.
        out: The model folder to write.
        eval_data: Rows to measure the model on.
        eval_split: The split to measure on, of --eval-data or else of DATA.
    """
    is_one_table = data.source == "-" or os.path.isfile(os.path.expanduser(data.source))  # noqa: PTH111, PTH113
    if eval_split and eval_data is None and is_one_table:
        raise KnnPipelineError(
            f"--eval-split names a split of a dataset, but {data} is one table, so the model would be measured on its "
            "own training rows. Name a table of other rows with --eval-data."
        )
    held_out = replace(eval_data or data, split=eval_split) if eval_data or eval_split else None
    result = knn_pipeline.train_classifier(data, model=model_of(model, None), out=out, eval_data=held_out, **options)
    deliver(classifier_view(result), as_json=as_json)


def compare(
    before: Input,
    after: Input,
    *,
    out: Page | None = None,
    fail_if_worse: bool = False,
    overall_only: bool = False,
    data: Table | None = None,
    datastore: Store | None = None,
    endpoint_model: Sequence[str] = (),
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[CompareOptions],
) -> None:
    """Compare two reports, or two models on one table: which rows were mended and which broke, by reason.

    Args:
        before: The first report, as its HTML page or JSON file. With --data, the first model.
        after: The second report, of another model or of later inputs. With --data, the second model.
        fail_if_worse: Exit with status 1 if the second is significantly worse, overall or for any reason.
        overall_only: With --fail-if-worse, test only the error rate over all rows.
        data: Run two models on this table.
        datastore: With --data, break the comparison down by this datastore's reasons.
        endpoint_model: For two URLs, the chat model's name: once, or for each.
    """
    if overall_only and not fail_if_worse:
        raise typer.BadParameter("It changes only the exit status. Add --fail-if-worse.", param_hint="--overall-only")
    if data is None:
        _check_reports(before, after, datastore, options)
        result = knn_pipeline.compare_reports(before, after)
    else:
        if fail_if_worse and options["gold_column"] is None:
            raise KnnPipelineError("--fail-if-worse compares errors. Name the true classes with --gold-column.")
        names: Sequence[str | None] = endpoint_model or [None]
        first, second = model_of(before, names[0]), model_of(after, names[-1])
        check_models(first, second)
        result = knn_pipeline.compare_models(first, second, data=data, datastore=datastore, **options)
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
    check_there(before, after)
