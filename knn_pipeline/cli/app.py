"""The list of verbs, and what happens when one fails."""

import functools
import logging
import os
import sys
from collections.abc import Callable

import typer

from knn_pipeline.cli import datastore, explaining, fixing, publishing, rationales, research
from knn_pipeline.cli.flags import with_flags
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.views.terminal import write_any_text
from knn_pipeline.views.text import visible


def _launchable(verb: Callable[..., None]) -> Callable[..., None]:
    """Under `torchrun` or `accelerate launch`, the first process runs the verb and all share its forward passes."""

    @functools.wraps(verb)
    def launched(**options: object) -> None:
        if os.environ.get("WORLD_SIZE", "1") == "1":  # A lone process checks its arguments before it imports torch.
            return verb(**options)
        from knn_pipeline.models.processes import spread

        return spread(functools.partial(verb, **options))

    return launched


def _group(about: str, *verbs: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for verb in verbs:
        command = _launchable(with_flags(verb)) if verb in _SPREAD else with_flags(verb)
        group.command(verb.__name__.removeprefix("push_").replace("_", "-"))(command)
    return group


_SPREAD = (explaining.explain, fixing.discover, datastore.build, fixing.report)
app = _group(
    "Ask a Hugging Face model why it predicts what it does, in terms of reasons that you define.\n\n"
    "The model says how much each passage of a text counts, and a datastore says which reason the passage holds. "
    "A datastore starts from the names of your reasons, or from texts that you have labelled with them.\n\n"
    'To try the built-in example, run: knn-explain explain "It broke in a week."',
    *(explaining.explain, explaining.what_if, fixing.discover),
    *(datastore.build, datastore.add, datastore.tune, datastore.edit, explaining.evaluate),
    *(fixing.report, fixing.select, fixing.compare, fixing.check),
    *(research.reproduce, fixing.train, research.audit, publishing.serve, research.error_types),
)
_RATIONALES = _group(
    "Train, score and audit models that write free-text rationales. I is the input, R the rationale and O the label.",
    *(rationales.train, rationales.generate, rationales.evaluate, rationales.audit, rationales.reproduce),
)
_PUSH = _group(
    "Publish to the Hub. New repositories are private unless --public.",
    *(publishing.push_datastore, publishing.push_model, publishing.push_metric, publishing.push_space),
)
app.info.name = "knn-explain"
app.add_typer(_RATIONALES, name="rationales")
app.add_typer(_PUSH, name="push")


class _Notices(logging.Formatter):
    """Messages quote users' files, whose escape codes must not reach the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return visible(
            ("Note: " if record.levelno >= logging.WARNING else "") + super().format(record), keep_lines=True
        )


def main() -> None:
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
        print(f"Error: {visible(str(error), keep_lines=True)}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
