"""The list of verbs, and what happens when one fails."""

import logging
import os
import sys

import typer

from knn_pipeline.cli import datastore, push, rationales
from knn_pipeline.cli.audit import audit
from knn_pipeline.cli.discover import discover, select
from knn_pipeline.cli.edit import edit
from knn_pipeline.cli.error_types import error_types
from knn_pipeline.cli.evaluate import evaluate
from knn_pipeline.cli.explain import explain
from knn_pipeline.cli.launching import spreading
from knn_pipeline.cli.report import check, compare, report
from knn_pipeline.cli.reproduce import reproduce
from knn_pipeline.cli.serve import serve
from knn_pipeline.cli.train import train
from knn_pipeline.cli.what_if import what_if
from knn_pipeline.errors import KnnPipelineError

app = typer.Typer(name="knn-explain", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(spreading(explain))
app.command("what-if")(what_if)
app.command()(spreading(discover))
app.command()(datastore.build)
app.command()(datastore.add)
app.command()(datastore.tune)
app.command()(edit)
app.command()(evaluate)
app.command()(spreading(report))
app.command()(select)
app.command()(compare)
app.command()(check)
app.command()(reproduce)
app.command()(train)
app.command()(audit)
app.command()(serve)
app.command("error-types")(error_types)
app.add_typer(rationales.app, name="rationales")
app.add_typer(push.app, name="push")


@app.callback()
def _root() -> None:
    """Ask a Hugging Face model why it predicts what it does, in terms of reasons that you define.

    A datastore holds texts that you have labelled with reasons, together with the model's hidden vectors for them.

    Each column of reasons in it is a label set. The stored texts nearest to an input vote on its reason.

    To try the built-in example, run: knn-explain explain "It broke in a week."
    """


class _Notices(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _safe(("Note: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _safe(message: str) -> str:
    """Messages quote users' files, whose escape codes must not reach the terminal."""
    from knn_pipeline.views.text import visible

    return visible(message, keep_lines=True)


def main() -> None:
    from knn_pipeline.views.terminal import write_any_text

    write_any_text()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler, logger = logging.StreamHandler(), logging.getLogger("knn_pipeline")
    handler.setFormatter(_Notices())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app()
    except (KnnPipelineError, OSError) as error:
        print(f"Error: {_safe(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
