"""The list of verbs, and what happens when one fails."""

import logging
import sys

import typer

from knn_pipeline.cli import rationales
from knn_pipeline.cli.error_types import error_types
from knn_pipeline.errors import KnnPipelineError

app = typer.Typer(name="knn-explain", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("error-types")(error_types)
app.add_typer(rationales.app, name="rationales")


@app.callback()
def _root() -> None:
    """Ask a Hugging Face model why."""


def main() -> None:
    logging.getLogger("knn_pipeline").addHandler(logging.StreamHandler())
    try:
        app()
    except KnnPipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
