"""The routes for programs. They answer by the served datastore, with what the pipeline returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

import gradio as gr
from gradio.events import api

from knn_pipeline import limits
from knn_pipeline.app.replies import for_caller
from knn_pipeline.app.site import Website
from knn_pipeline.app.work.jobs import Jobs
from knn_pipeline.errors import DataError
from knn_pipeline.types import TextInput

MAX_BATCH_INPUTS = 256
MAX_BATCH_CHARACTERS = 10 * limits.MAX_APP_CHARACTERS


def add_routes(site: Website, jobs: Jobs) -> None:
    def explain(text: str, text_pair: str | None = None) -> dict[str, Any]:
        """The model's prediction for a text or a pair, with its reasons and nearest examples."""
        with _raised_to_caller(), jobs.giving_way():
            return dict(site.pipeline(site.checked(text, text_pair)))

    def explain_batch(texts: list[str], text_pairs: list[str | None] | None = None) -> list[dict[str, Any]]:
        """What /explain returns, for each of several texts or pairs."""
        with _raised_to_caller():
            return [dict(result) for result in site.pipeline(checked_batch(site, texts, text_pairs))]

    def what_if(
        text: str,
        remove: str | None = None,
        add: str | None = None,
        label_set: str | None = None,
        text_pair: str | None = None,
    ) -> dict[str, Any]:
        """The model's scores before and after a reason is removed from a text or added to it, with the edited texts."""
        with _raised_to_caller(), jobs.giving_way():
            one = site.checked(text, text_pair)
            return dict(site.pipeline.what_if(one, remove=remove or None, add=add or None, label_set=label_set or None))

    api(explain, api_name="explain", concurrency_id="quick", concurrency_limit=4)
    api(what_if, api_name="what_if", concurrency_id="quick", concurrency_limit=4)
    api(explain_batch, api_name="explain_batch", concurrency_limit=1)


def checked_batch(site: Website, texts: list[str], text_pairs: list[str | None] | None) -> list[TextInput]:
    if not isinstance(texts, list):
        raise DataError(f"Expected a list of texts, and got {texts!r:.100}. For one text, call /explain.")
    if len(texts) > MAX_BATCH_INPUTS:
        raise DataError(f"A batch may have {MAX_BATCH_INPUTS} texts, and this one has {len(texts):,}. Split it.")
    pairs = [None] * len(texts) if text_pairs is None else text_pairs
    if not isinstance(pairs, list) or len(pairs) != len(texts):
        raise DataError(f"Expected text_pairs to be a list as long as texts ({len(texts)}), and got {pairs!r:.100}.")
    inputs = []
    for position, (text, pair) in enumerate(zip(texts, pairs, strict=True)):
        try:
            inputs.append(site.checked(text, pair))
        except DataError as error:
            raise DataError(f"Input {position}: {error}") from None
    if (total := characters(inputs)) > MAX_BATCH_CHARACTERS:
        raise DataError(f"A batch may have {MAX_BATCH_CHARACTERS:,} characters, and this one has {total:,}. Split it.")
    return inputs


def characters(inputs: list[TextInput]) -> int:
    return sum(len(part or "") for one in inputs for part in one)


@contextmanager
def _raised_to_caller() -> Iterator[None]:
    """Gradio would otherwise say only "Error". It takes the message for HTML."""
    try:
        yield
    except BaseException as error:  # Gradio's queue never answers a call that ends in a Rust library's panic.
        raise gr.Error(escape(for_caller(error), quote=False), print_exception=False) from None
