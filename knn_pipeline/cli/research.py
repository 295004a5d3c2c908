"""The verbs for research: `audit`, `reproduce` and `error-types`."""

from collections import Counter
from pathlib import Path
from typing import Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_there, first_rows
from knn_pipeline.cli.flags import Json, Output, Overwrite, Page, Store, Table
from knn_pipeline.files.drafts import check_writable
from knn_pipeline.options import AuditOptions, ReproduceOptions
from knn_pipeline.views.results import deliver, view_of
from knn_pipeline.views.terminal import print_json


def audit(
    data: Table,
    *,
    datastore: Store,
    out: Page | None = None,
    edits: Table | None = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[AuditOptions],
) -> None:
    """Test whether the explanations follow the model's decision, and do so better than control explanations.

    Args:
        data: A table of inputs. It needs no labels.
        edits: A table of edits made by people, with columns for the text, the edited_text and the reason that was taken
            out.
    """
    if edits is not None:
        first_rows(edits, ["edited_text"])
    audits = knn_pipeline.audit(data, datastore=datastore, edits=edits, **options)
    deliver(view_of(audits), as_json=as_json, out=out)


def reproduce(*, out: Path = Path("reproduction"), as_json: Json = False, **options: Unpack[ReproduceOptions]) -> None:
    """Rerun the experiment of Goto et al. (2024) on CoLA and BLiMP, and compare it with this package's tuning.

    Args:
        out: The folder for the results. Run again with it to resume.
    """
    check_there(options["cola"], options["blimp"])
    check_writable(out := out.expanduser(), "--out")
    deliver(view_of(knn_pipeline.reproduce(out, **options)), as_json=as_json, out=out / "report.html")


def error_types(
    data: Table,
    *,
    out: Output,
    wrong_column: str = "wrong",
    corrected_column: str = "corrected",
    out_column: str = "error_type",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Label English sentences with their grammatical error types, by ERRANT.

    Args:
        data: A table of wrong sentences and their corrections.
        wrong_column: The column of wrong sentences.
        corrected_column: The column of their corrections.
        out_column: The name of the new column.
    """
    from knn_pipeline.tables.writer import write_table

    table = knn_pipeline.label_error_types(
        data, wrong_column=wrong_column, corrected_column=corrected_column, out_column=out_column
    )
    write_table(table, out, overwrite=overwrite)
    counts = dict(Counter(filter(None, table.column(out_column).to_pylist())).most_common())
    if as_json:
        print_json({"out": str(out), "rows": len(table), "counts": counts}, indent=None)
        return
    for kind, count in counts.items():
        typer.echo(f"{count:>8,}  {kind}")
    typer.echo(f"Wrote {len(table):,} rows to {out}.")
