"""`knn-explain report`, `compare` and `check`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from knn_pipeline.cli.checks import check_first, check_saved_results, keep_apart
from knn_pipeline.cli.options import DatastoreOption, Device, Json, ModelOption, Overwrite, Seed, reader_options
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.paths import check_target
from knn_pipeline.types import Precision

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource

Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="FILE.html", help="The HTML page to write. Name a .json file to get the figures instead."
    ),
]
LabelSets = Annotated[
    list[str] | None,
    typer.Option("--label-set", help="Use only this label set (a column of reasons). Repeatable.", show_default="all"),
]
GoldColumn = Annotated[str | None, typer.Option(help="The column of true classes. Cells may be blank.")]
LabelMap = Annotated[
    list[str] | None,
    typer.Option(metavar="GOLD=LABEL", help="The model's name for a gold value, as in bad=LABEL_0. Repeatable."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        min=0,
        help="For a regression, how far a prediction may be from the true value and still count as right.",
        show_default="half the gold values' standard deviation",
    ),
]
Evidence = Annotated[
    Literal["passages", "none"],
    typer.Option(
        help="'passages' measures how much each passage moves the prediction. 'none' only finds the examples nearest "
        "to the whole text, which is faster."
    ),
]
PrecisionOption = Annotated[
    Precision, typer.Option(help="'fast' runs the model in 16 bits where that leaves the nearest neighbours the same.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="The most rows in one forward pass.")]


def _column(text: str) -> Any:
    return typer.Option(help=text, show_default="as in the build")


@reader_options
def report(
    data: Annotated[str, typer.Argument(help="A table of inputs: a file, a Hub id, or - for standard input.")],
    *,
    source: "Callable[[str], TableSource]",
    datastore: DatastoreOption,
    out: Out = None,
    gold_column: GoldColumn = None,
    label_map: LabelMap = None,
    tolerance: Tolerance = None,
    slice_column: Annotated[
        list[str] | None, typer.Option(help="A column to break figures down by. Repeatable.")
    ] = None,
    to_label: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write a varied sample of the inputs that are unlike the stored rows, for you to label and `add`.",
        ),
    ] = None,
    to_label_rows: Annotated[int, typer.Option(min=1, help="The most rows that --to-label writes.")] = 50,
    review_rows: Annotated[int, typer.Option(min=0, help="How many likely errors and wrong gold labels to list.")] = 50,
    check_rows: Annotated[
        int, typer.Option(min=0, help="How many stored rows to check for wrong labels. 0 skips the check.")
    ] = 5_000,
    label_sets: LabelSets = None,
    text_column: Annotated[str | None, _column("The column of texts.")] = None,
    text_pair_column: Annotated[str | None, _column("The column of second texts.")] = None,
    group_column: Annotated[
        str | None, _column("A column that marks related rows. Stored rows of an input's own group do not vote on it.")
    ] = None,
    evidence: Evidence = "passages",
    precision: PrecisionOption = "fast",
    batch_size: BatchSize = None,
    model: ModelOption = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Sum up a table: the reasons behind the model's predictions and, with --gold-column, its errors."""
    mapping = parse_label_map(label_map or [])
    keep_apart({"DATA": [data]}, {"--out": out, "--to-label": to_label})
    _check_out(out, overwrite)
    check_first(
        source(data),
        text_column=text_column,
        columns=[text_pair_column, group_column, gold_column, *(slice_column or ())],
        datastore=datastore,
        label_sets=label_sets,
        model=model,
        tables=[to_label],
        overwrite=overwrite,
    )
    from knn_pipeline.analysis.report import report as make_report
    from knn_pipeline.views.report_terminal import print_report
    from knn_pipeline.views.report_words import next_step

    result = make_report(
        source(data),
        datastore=datastore,
        gold_column=gold_column,
        label_map=mapping,
        tolerance=tolerance,
        evidence=evidence,
        review_rows=review_rows,
        slice_columns=slice_column or (),
        label_sets=label_sets,
        text_column=text_column,
        text_pair_column=text_pair_column,
        group_column=group_column,
        to_label=to_label,
        to_label_rows=to_label_rows,
        check_rows=check_rows,
        precision=precision,
        batch_size=batch_size,
        model=model,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    _deliver(result, print_report, out, overwrite=overwrite, as_json=as_json)
    if to_label:
        typer.echo(f"Wrote {result.to_label_rows:,} rows to label to {to_label}.", err=True)
    _say_next(next_step(result), result.next_command, as_json=as_json)


@reader_options
def compare(
    before: Annotated[
        str, typer.Argument(help="The first report, as its HTML page or JSON file. With --data, the first model.")
    ],
    after: Annotated[
        str,
        typer.Argument(help="The second report, of another model or of later inputs. With --data, the second model."),
    ],
    *,
    source: "Callable[[str], TableSource]",
    out: Out = None,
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
    gold_column: GoldColumn = None,
    label_map: LabelMap = None,
    tolerance: Tolerance = None,
    label_sets: LabelSets = None,
    text_column: Annotated[str | None, _column("The column of texts.")] = None,
    text_pair_column: Annotated[str | None, _column("The column of second texts.")] = None,
    group_column: Annotated[
        str | None, _column("A column that marks related rows, which the tests then do not count as independent.")
    ] = None,
    evidence: Evidence = "passages",
    precision: PrecisionOption = "fast",
    batch_size: BatchSize = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compare two reports, or two models on one table: which rows were mended and which broke, by reason."""
    options: dict[str, Any] = {
        "datastore": datastore,
        "gold_column": gold_column,
        "label_map": parse_label_map(label_map or []) or None,
        "tolerance": tolerance,
        "label_sets": label_sets,
        "text_column": text_column,
        "text_pair_column": text_pair_column,
        "group_column": group_column,
    }
    keep_apart({"BEFORE": [before], "AFTER": [after], "--data": [data] if data else []}, {"--out": out})
    _check_out(out, overwrite)
    if overall_only and not fail_if_worse:
        raise typer.BadParameter("It changes only the exit status. Add --fail-if-worse.", param_hint="--overall-only")
    if data is None and (given := [name for name, value in options.items() if value is not None]):
        flag = "--" + given[0].removesuffix("s").replace("_", "-")
        raise typer.BadParameter("It is for comparing two models. Name their table with --data.", param_hint=flag)
    if data is None:
        if any(
            not name.lower().endswith((".html", ".htm", ".json")) and not Path(name).is_file()
            for name in (before, after)
        ):
            raise KnnPipelineError(
                "Expected two reports, as pages or JSON files. To compare two models, name a table with --data."
            )
        check_saved_results(before, after)
    else:
        if fail_if_worse and gold_column is None:
            raise KnnPipelineError("--fail-if-worse compares errors. Name the true classes with --gold-column.")
        check_first(model=before)
        columns = [text_pair_column, group_column, gold_column]
        check_first(
            source(data),
            text_column=text_column,
            columns=columns,
            datastore=datastore,
            label_sets=label_sets,
            model=after,
        )
    from knn_pipeline.analysis.report import compare_models, compare_reports
    from knn_pipeline.views.comparison_words import next_step
    from knn_pipeline.views.report_terminal import print_comparison

    if data is None:
        result = compare_reports(before, after)
    else:
        options |= {"evidence": evidence, "precision": precision, "batch_size": batch_size}
        result = compare_models(before, after, data=source(data), device=device, seed=seed, **options)
    if fail_if_worse and result.worse is None:
        raise KnnPipelineError("--fail-if-worse compares errors, so both reports need gold labels (--gold-column).")
    _deliver(result, print_comparison, out, overwrite=overwrite, as_json=as_json)
    _say_next(next_step(result), result.next_command, as_json=as_json)
    if fail_if_worse and (result.trend == "higher" if overall_only else result.worse):
        raise typer.Exit(1)


def check(
    *,
    datastore: DatastoreOption,
    out: Out = None,
    sheet: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the doubtful rows to a table, which you can correct and pass to `edit --from`."
        ),
    ] = None,
    label_sets: LabelSets = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, help="Check a sample of this size.", show_default="all")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Where to search: cpu, cuda or mps.", show_default="cpu")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Find a datastore's likely wrong labels, near-copies and confusable labels."""
    keep_apart({}, {"--out": out, "--sheet": sheet})
    _check_out(out, overwrite)
    check_first(datastore=datastore, label_sets=label_sets, tables=[sheet], overwrite=overwrite)
    from knn_pipeline.analysis.report import check_datastore
    from knn_pipeline.views.report_terminal import print_check
    from knn_pipeline.views.report_words import count, next_correction

    result = check_datastore(
        datastore, label_sets=label_sets, max_rows=max_rows, sheet=sheet, device=device, seed=seed, overwrite=overwrite
    )
    _deliver(result, print_check, out, overwrite=overwrite, as_json=as_json)
    if sheet:
        typer.echo(f"Wrote {count(result.sheet_rows or 0, 'row')} to {sheet}.", err=True)
    _say_next(next_correction(result), result.next_command, as_json=as_json)


def parse_label_map(pairs: list[str]) -> dict[str, str | None]:
    mapping: dict[str, str | None] = {}
    for pair in pairs:
        value, _, label = pair.rpartition("=")
        if not value or mapping.setdefault(value, label or None) != (label or None):
            message = f"Expected GOLD=LABEL, such as negative=LABEL_0, once for each gold value, but got {pair!r}."
            raise typer.BadParameter(message, param_hint="--label-map")
    return mapping


def _check_out(out: Path | None, overwrite: bool) -> None:
    if out:
        check_target(out, overwrite=overwrite)


def _deliver(result: Any, show: Callable[[Any], None], out: Path | None, *, overwrite: bool, as_json: bool) -> None:
    from knn_pipeline.views.report import save_report
    from knn_pipeline.views.terminal import print_json

    if out:
        save_report(result, out, overwrite=overwrite)
    if as_json:
        print_json(result.to_dict())
    else:
        show(result)
    if out:
        typer.echo(f"Wrote {out}.", err=True)


def _say_next(what: str, command: str | None, *, as_json: bool) -> None:
    from knn_pipeline.views.discovery import steps_text
    from knn_pipeline.views.discovery_words import Step

    if command:
        typer.echo(steps_text([Step(what, command)]), err=as_json)
