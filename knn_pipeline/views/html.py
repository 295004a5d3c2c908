"""HTML from the templates beside this file. Every value is escaped unless it is `Markup`, as charts are."""

from collections.abc import Sized
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from knn_pipeline.files.drafts import write_text
from knn_pipeline.views.blocks import View
from knn_pipeline.views.text import number, percent, shorten, visible

MAX_PAGE_BYTES = 5_000_000
_PACKAGE = Path(__file__).parents[1]


def view_html(view: View) -> str:
    """One page that works offline. Its lists are cut as far as it takes to stay under 5 MB."""
    for scale in (1, 0.4, 0.15, 0.05, 0):
        page = render_page("view.html", view=view, shown=partial(_shown, scale)).lstrip()
        if len(page.encode()) < MAX_PAGE_BYTES:
            break
    return page


def _shown(scale: float, items: Sized, most: int | None) -> int:
    return len(items) if most is None else max(2, int(most * scale))


def render_page(template: str, **context: object) -> str:
    """Fill a template. Templates have the filters `percent(digits=0)`, `number(digits=3)` and `shorten(length)`."""
    return environment().get_template(template).render(**context)


def write_page(page: str, path: str | Path) -> None:
    """Write a page whole or not at all, making its folder if need be."""
    write_text(Path(path), page, "--out")


def _finalize(value: object) -> object:
    return visible(value, keep_lines=True) if isinstance(value, str) and not isinstance(value, Markup) else value


def _in_script(json: str) -> Markup:
    """JSON that cannot end the `script` element around it."""
    return Markup(json.replace("<", "\\u003c"))


@cache
def environment() -> Environment:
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
