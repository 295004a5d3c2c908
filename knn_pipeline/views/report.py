"""Reports, comparisons and datastore checks as files."""

import json
from typing import Any

from markupsafe import Markup

from knn_pipeline.analysis.report import Check, Comparison, Report
from knn_pipeline.analysis.report.results import Example
from knn_pipeline.explaining.results import Passage
from knn_pipeline.types import TextInput
from knn_pipeline.views import comparison_words, report_charts, report_words
from knn_pipeline.views.effects import Segment, segments
from knn_pipeline.views.html import render_page
from knn_pipeline.views.saving import save_report as save_report

MAX_PAGE_BYTES = 5_000_000
# How many reasons of a label set open to examples, and how many rows a list has: less each time the page is too large.
_DETAIL = ((200, 25), (60, 25), (20, 10), (5, 5), (0, 2))


def report_html(result: Report | Comparison | Check, *, commands: bool = True) -> str:
    """One page that works offline. Its lists are cut as far as it takes to stay under 5 MB.

    Args:
        commands: Whether to say what to run next, which is of no use to a website's visitors.
    """
    figures = _figures(result) if isinstance(result, Report) else None
    for opened, listed in _DETAIL:
        page = render_page(
            f"{result.kind}.html",
            result=result,
            charts=report_charts,
            words=report_words,
            comparing=comparison_words,
            marked=_marked,
            command=result.next_command if commands else None,
            commands=commands,
            opened=opened,
            listed=listed,
            figures=figures,
        )
        if len(page.encode()) < MAX_PAGE_BYTES:
            break
    return page


def _marked(example: Example) -> list[list[Segment]]:
    passages: list[Passage] = [
        {
            "field": one.field,
            "start": one.start,
            "end": one.end,
            "effect": one.effect or 0.0,
            "read": one.effect is not None,
            "labels": [] if one.label is None else [{"label": one.label, "score": 1.0}],
            "no_reason": 0.0,
            "support": None,
            "neighbors": [],
        }
        for one in example.passages
    ]
    return segments(TextInput(example.text, example.text_pair), passages)


def _figures(report: Report) -> Markup:
    """What `compare_reports` reads back from a page."""
    lists = dict.fromkeys(("predictions", "cells", "slices"), True)
    detail = {**lists, "coverage": {"groups"}, "reasons": {"__all__": {"typical", "typical_errors"}}}
    whole = dict.fromkeys(("check", "likely_errors", "suspect_gold", "next_command"), True)
    left_out: Any = {**whole, "label_sets": {"__all__": detail}, "findings": {"__all__": {"examples"}}}
    figures = report.model_dump(mode="json", exclude=left_out)
    # Seven decimals are plenty, and keep thousands of labels from filling the page.
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 7))
    return Markup(json.dumps(rounded, separators=(",", ":")).replace("<", "\\u003c"))
