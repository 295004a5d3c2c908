"""Discovered groups and selected rows, on a page and in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from knn_pipeline.analysis.discovery.results import OPENING, Discovery
from knn_pipeline.analysis.report.saved import CLOSING
from knn_pipeline.analysis.selection import Selection
from knn_pipeline.views import discovery_words as words
from knn_pipeline.views.html import render_page
from knn_pipeline.views.report_words import share, with_interval
from knn_pipeline.views.terminal import console, plain, print_table
from knn_pipeline.views.text import shorten

_PRINTED_GROUPS, _DRAWN_GROUPS = 10, 100


def discovery_html(found: Discovery, *, saved: Path | None = None, sheet: Path | None = None) -> str:
    """One page that works offline, and that `select` reads back. `saved` and `sheet` go into its next steps."""
    return render_page(
        "discovery.html",
        found=found,
        groups=found.groups[:_DRAWN_GROUPS],
        words=words,
        share=share,
        steps=words.after_discover(found, saved=saved or Path("THIS_PAGE"), sheet=sheet),
        figures=Markup(OPENING + found.model_dump_json().replace("<", "\\u003c") + CLOSING),
    )


def print_discovery(found: Discovery) -> None:
    if note := words.no_gold(found):
        console.print(plain(note, "yellow"))
    console.print(plain(words.headline(found), "bold"))
    console.print()
    if not found.groups:
        return
    rows = [
        [number, group.name, len(group.rows), with_interval(group.rate), shorten(group.examples[0].text, 90)]
        for number, group in enumerate(found.groups[:_PRINTED_GROUPS], 1)
    ]
    rate = "Error rate" if found.grouped_by == "errors" else "Uncertain"
    more = len(found.groups) - len(rows)
    caption = "The rates are cross-validated, and come with their 95% intervals."
    caption += f" {more:,} more groups are on the page (--out)." if more else ""
    print_table(["", "Group", "Rows", rate, "Typical row"], rows, caption=caption)


def print_selection(selection: Selection) -> None:
    console.print(plain(words.selected(selection), "bold"))
    console.print()
    rows = [[t.name, len(t.rows), t.matching, t.example and shorten(t.example, 90)] for t in selection.targets]
    print_table(["Group or reason", "Selected", "Matching", "Best match"], rows)
    for note in words.selection_notes(selection):
        console.print(plain(note, "yellow"))


def steps_text(steps: Sequence[words.Step]) -> str:
    """Each command stands whole on a line of its own, to be copied."""
    lines = [f"- {what}" + (f"\n    {command}" if command else "") for what, command in steps]
    return plain("\n".join(["Next:", *lines]), keep_lines=True).plain
