"""The options that `audit` and `rationales audit` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

MaxRows = Annotated[int, typer.Option("--max-rows", help="Audit a sample of this many rows of a longer table.")]
NoiseLevels = Annotated[
    list[float] | None,
    typer.Option(
        "--noise-level",
        help="The standard deviation of the noise added to the token embeddings, as a multiple of their root mean "
        "square. Repeatable.",
        show_default="0.25, 0.5, 0.75, 1, 1.5, 2, 4",
    ),
]
Ratios = Annotated[
    list[float] | None,
    typer.Option("--ratio", help="The share of the tokens to hide. Repeatable.", show_default="0.1, 0.2, 0.3"),
]
Page = Annotated[Path | None, typer.Option("--out", metavar="FILE.html", help="Also write an HTML page.")]


def given_lists(**options: list[float] | None) -> dict[str, Any]:
    """The repeatable options that were given. The rest keep the library's defaults."""
    return {name: values for name, values in options.items() if values}


def check_strengths(max_rows: int, noise_levels: list[float] | None, ratios: list[float] | None) -> None:
    from knn_pipeline.analysis.audit.options import NOISE_LEVELS, RATIOS, AuditOptions

    levels = tuple(noise_levels or NOISE_LEVELS)
    AuditOptions(max_rows=max_rows, noise_levels=levels, ratios=tuple(ratios or RATIOS), seed=0)


def check_page(out: Path | None, overwrite: bool) -> None:
    """Refuse a bad `--out` before the work, not after it."""
    from knn_pipeline.errors import KnnPipelineError

    if out is None:
        return
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise KnnPipelineError(f"--out must name an .html file, but got {out}. For JSON, use --json.")
    if out.exists() and not overwrite:
        raise KnnPipelineError(f"{out} exists. Choose another --out, or add --overwrite.")
    if not next(parent for parent in out.absolute().parents if parent.exists()).is_dir():
        raise KnnPipelineError(f"Cannot write {out}: a part of its path is a file. Choose another --out.")
