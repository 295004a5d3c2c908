"""The verbs for research: `audit`, `reproduce` and `error-types`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first
from knn_pipeline.cli.flags import Json, Overwrite, Page, Reader, Store, with_flags
from knn_pipeline.files.drafts import check_writable
from knn_pipeline.options import AuditOptions, ReproduceOptions
from knn_pipeline.views.results import deliver, view_of
from knn_pipeline.views.terminal import print_json


@with_flags
def audit(
    data: Annotated[str, typer.Argument(help="A table of inputs. It needs no labels.")],
    *,
    datastore: Store,
    out: Page = None,
    edits: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="A table of edits made by people, with columns for the text, the edited_text and the reason that was "
            "taken out.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    read: Reader,
    **options: Unpack[AuditOptions],
) -> None:
    """Test whether the explanations follow the model's decision, and do so better than control explanations."""
    check_first(
        {**options, "overwrite": overwrite}, read(data), datastore=datastore, inputs={"--edits": edits}, page=out
    )
    edited = None if edits is None else read(edits)
    check_first({"text_column": options["text_column"], "edited_column": "edited_text"}, edited, datastore=datastore)
    audits = knn_pipeline.audit(read(data), datastore=datastore, edits=edited, **options)
    deliver(view_of(audits), as_json=as_json, out=out)


@with_flags
def reproduce(
    *,
    out: Annotated[Path, typer.Option(help="The folder for the results. Run again with it to resume.")] = Path(
        "reproduction"
    ),
    as_json: Json = False,
    **options: Unpack[ReproduceOptions],
) -> None:
    """Rerun the experiment of Goto et al. (2024) on CoLA and BLiMP, and compare it with this package's tuning."""
    out = out.expanduser()
    corpora = {"--cola": options["cola"], "--blimp": options["blimp"]}
    check_first(options, inputs={flag: Path(path).expanduser().absolute() for flag, path in corpora.items() if path})
    check_writable(out, "--out")
    deliver(view_of(knn_pipeline.reproduce(out, **options)), as_json=as_json, out=out / "report.html")


@with_flags
def error_types(
    data: Annotated[str, typer.Argument(help="A table of wrong sentences and their corrections.")],
    *,
    out: Annotated[Path, typer.Option(help="The table to write: .csv, .tsv, .jsonl, .parquet or .xlsx.")],
    wrong_column: Annotated[str, typer.Option(help="The column of wrong sentences.")] = "wrong",
    corrected_column: Annotated[str, typer.Option(help="The column of their corrections.")] = "corrected",
    out_column: Annotated[str, typer.Option(help="The name of the new column.")] = "error_type",
    overwrite: Overwrite = False,
    as_json: Json = False,
    read: Reader,
) -> None:
    """Label English sentences with their grammatical error types, by ERRANT."""
    from knn_pipeline.tables.writer import TableWriter

    with TableWriter(out, overwrite=overwrite) as writer:
        table = knn_pipeline.label_error_types(
            read(data), wrong_column=wrong_column, corrected_column=corrected_column, out_column=out_column
        )
        writer.write(table)
    counts = dict(Counter(filter(None, table.column(out_column).to_pylist())).most_common())
    if as_json:
        print_json({"out": str(out), "rows": len(table), "counts": counts}, indent=None)
        return
    for kind, count in counts.items():
        typer.echo(f"{count:>8,}  {kind}")
    typer.echo(f"Wrote {len(table):,} rows to {out}.")
