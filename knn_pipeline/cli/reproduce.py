"""`knn-explain reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from knn_pipeline.cli.checks import check_models, check_tables
from knn_pipeline.cli.options import Device, Json, Seed


def reproduce(
    *,
    out: Annotated[Path, typer.Option(help="The folder for the results. Run again with it to resume.")] = Path(
        "reproduction"
    ),
    model: Annotated[str | None, typer.Option(help="A CoLA classifier to explain, which skips training.")] = None,
    base_model: Annotated[str, typer.Option(help="The model to fine-tune.")] = "google-bert/bert-base-cased",
    cola: Annotated[Path | None, typer.Option(help="A folder with CoLA's TSV files, in place of the Hub.")] = None,
    blimp: Annotated[
        Path | None, typer.Option(help="A folder with BLiMP's files, or a table of its pairs, in place of the Hub.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Try the procedure on 4% of BLiMP.")] = False,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard an earlier run in that folder.")] = False,
    as_json: Json = False,
) -> None:
    """Rerun the experiment of Goto et al. (2024) on CoLA and BLiMP, and compare it with this package's tuning."""
    check_models(model, base_model)
    check_tables(*(path and path.expanduser().absolute() for path in (cola, blimp)))
    from knn_pipeline.files.drafts import check_writable

    check_writable(out.expanduser(), "--out")
    from knn_pipeline import reproduction
    from knn_pipeline.views.html import write_page
    from knn_pipeline.views.reproduction import print_reproduction, reproduction_page
    from knn_pipeline.views.terminal import print_json

    out = out.expanduser()
    results = reproduction.reproduce(
        out,
        model=model,
        base_model=base_model,
        cola=cola,
        blimp=blimp,
        quick=quick,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    write_page(reproduction_page(results), out / "report.html")
    if as_json:
        print_json(results)
    else:
        print_reproduction(results, out)
