"""Line charts as inline SVG. Labels stay text, and colours are CSS variables, so one chart serves light and dark pages.

They are about 450 px wide: legible on a phone, and two abreast on a desktop.
"""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib.style
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from knn_pipeline.views.blocks import Chart
from knn_pipeline.views.text import shorten, visible

Formatter = Callable[[float], str]

# Drawn in these colours, which `_themed` then turns into the variables of page.css.
_COLOURS = {
    "ink": "#1c2330",
    "muted": "#616b7c",
    "line": "#dfe3ea",
    "accent": "#3566d6",
    "bad": "#cf4436",
    "good": "#16836a",
    "warn": "#b06f00",
    "violet": "#8a54c9",
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "knn_pipeline",
    "text.parse_math": False,
    "font.size": 12.5,
    "text.color": _COLOURS["ink"],
    "axes.edgecolor": _COLOURS["line"],
    "axes.labelcolor": _COLOURS["muted"],
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": _COLOURS["line"],
    "legend.frameon": False,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("major.size", 0), ("major.pad", 6))},
    **{f"{axis}tick.labelcolor": _COLOURS["muted"] for axis in "xy"},
}
_WIDTH, _PLOT_HEIGHT = 410, 214
_LOCK = threading.Lock()  # matplotlib's settings are global, and a server draws from several threads


@dataclass(frozen=True)
class Line:
    """One line, and perhaps a `band` between a lower and an upper curve."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    dashed: bool = False


def as_percent(value: float) -> str:
    return f"{value * 100:.2g}%" if abs(value) < 0.1 else f"{value * 100:.0f}%"


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    log_x: bool = False,
    x_format: Formatter = "{:.3g}".format,
    y_format: Formatter = as_percent,
) -> Chart:
    """Lines that are told apart by colour and by marker, whatever the user's own style. `log_x` allows an x of 0."""
    height = _PLOT_HEIGHT + 46 + 20 * math.ceil(len(lines) / 2) + 12  # The x axis lies below, and the legend above.

    def draw() -> Markup:
        with _LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # The browser has fonts.
            figure, buffer, handles = Figure(figsize=(_WIDTH / 72, height / 72)), io.StringIO(), []
            axes = figure.add_axes((56 / _WIDTH, 46 / height, 1 - 72 / _WIDTH, _PLOT_HEIGHT / height))
            for line, colour, marker in zip(lines, cycle(("accent", "bad", "good", "warn", "violet")), cycle("os^Dv")):
                look: dict[str, Any] = {"color": _COLOURS[colour], "ls": "--" if line.dashed else "-", "marker": marker}
                handles += axes.plot(line.x, line.y, lw=1.8, ms=4.5, **look)
                if line.band:
                    axes.fill_between(line.x, *line.band, color=_COLOURS[colour], alpha=0.16, lw=0)
            if log_x:
                smallest = min((x for line in lines for x in line.x if x > 0), default=1)
                axes.set_xscale("symlog", base=2, linthresh=smallest, linscale=0.5)
            axes.set_xlabel(visible(x_label))
            axes.xaxis.set_major_formatter(lambda value, _: x_format(value))
            axes.yaxis.set_major_formatter(lambda value, _: y_format(value))
            axes.grid(axis="y")
            names = [shorten(visible(line.label), 24) for line in lines]
            axes.legend(handles, names, loc="lower left", bbox_to_anchor=(-0.12, 1), ncols=2, columnspacing=1)
            figure.savefig(buffer, format="svg", transparent=True)
        # The style element goes, because its `*` rule would reach the whole page.
        body = re.sub(r"(?s)<style.*?</style>", "", buffer.getvalue().partition("</metadata>")[2])
        body = re.sub(r"\s*(<[^>]+>)", lambda tag: _themed(tag[1]), body)  # A "<" in a label is escaped by now.
        return Markup(
            f'<svg class="chart" viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(visible(title))}" '
            f'style="width:100%;max-width:{_WIDTH * 1.17:.0f}px;overflow:visible">{body.strip()}'
        )

    return Chart(title, draw)


def _themed(tag: str) -> str:
    tag = re.sub(r'<g id="[^"]*"', "<g", re.sub(r"\s+", " ", tag))
    tag = re.sub(r'font-family: [^;"]*;? ?', "", re.sub(r"(\.\d\d)\d+", r"\1", tag))
    for name, colour in _COLOURS.items():
        tag = tag.replace(f": {colour}", f": var(--{name}, {'currentColor' if name == 'ink' else colour})")
    return tag
