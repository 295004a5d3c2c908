"""HTML from the templates beside this file. Every value is escaped unless it is `Markup`, as charts are."""

from collections.abc import Sized
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from knn_pipeline.views.blocks import Blocks, View
from knn_pipeline.views.text import number, percent, shorten, visible

MAX_PAGE_BYTES = 5_000_000
_PACKAGE = Path(__file__).parents[1]


def view_html(view: View) -> str:
    """One page that works offline. Its lists are cut as far as it takes to stay under 5 MB."""
    for scale in (1, 0.4, 0.15, 0.05, 0):
        page = environment().get_template("view.html").render(view=view, shown=partial(_shown, scale)).lstrip()
        if len(page.encode()) < MAX_PAGE_BYTES:
            break
    return page


def blocks_html(blocks: Blocks) -> str:
    """A fragment for a notebook. It brings the pages' style, which applies to nothing around it."""
    return environment().get_template("view.html").render(view=None, fragment=blocks, shown=partial(_shown, 1))


def _shown(scale: float, items: Sized, most: int | None) -> int:
    return len(items) if most is None else max(2, int(most * scale))


def _finalize(value: object) -> object:
    return visible(value, keep_lines=True) if isinstance(value, str) and not isinstance(value, Markup) else value


def _in_script(json: str) -> Markup:
    """JSON that cannot end the `script` element around it."""
    return Markup(json.replace("<", "\\u003c"))


@cache
def environment() -> Environment:
    """For the pages' templates and the app's."""
    environment = Environment(
        loader=FileSystemLoader([_PACKAGE / "views" / "templates", _PACKAGE / "app" / "templates"]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, number=number, shorten=shorten, in_script=_in_script)
    return environment
