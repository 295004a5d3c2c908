"""Charts as inline SVG. Labels stay text, and colours are CSS variables, so one chart serves light and dark pages.

They are about 450 px wide: legible on a phone, and two abreast on a desktop.
"""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import matplotlib.style
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator
from rich.cells import cell_len, set_cell_size

from knn_pipeline.views.text import visible

Colour = Literal["accent", "bad", "good", "warn", "violet", "muted"]
Formatter = Callable[[float], str]

# Drawn in these colours, which `_svg` then turns into the variables of page.css.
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
_WIDTH = 410
_LOCK = threading.Lock()  # matplotlib's settings are global, and a server draws from several threads


@dataclass(frozen=True)
class Bar:
    """One bar. `interval` is (low, high); `note` replaces the printed value; a value of None is drawn as a dash."""

    label: str
    value: float | None
    interval: Sequence[float] | None = None
    colour: Colour = "accent"
    note: str | None = None


@dataclass(frozen=True)
class Line:
    """One line, with a band from `low` to `high` if both are given. None leaves a gap."""

    label: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float | None] | None = None
    high: Sequence[float | None] | None = None
    dashed: bool = False


def as_percent(value: float) -> str:
    """The default format of values and ticks."""
    return f"{value * 100:.2g}%" if abs(value) < 0.1 else f"{value * 100:.0f}%"


def as_number(value: float) -> str:
    """For values that are not shares."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def bar_chart(
    bars: Sequence[Bar],
    *,
    title: str,
    axis_label: str = "",
    reference: tuple[str, float] | None = None,
    limits: tuple[float, float] | None = None,
    value_format: Formatter = as_percent,
) -> Markup:
    """Horizontal bars, first on top, each under its label. `title` is for screen readers; `reference` is a mark."""
    top, bottom = (24 if reference else 2), (46 if axis_label else 26)
    height = top + 36 * max(len(bars), 1) + bottom
    with _axes(_WIDTH, height, margins=(6, top, 10, bottom)) as axes:
        beside = axes.get_yaxis_transform()
        for y, bar in enumerate(bars):
            note = bar.note or ("–" if bar.value is None else value_format(bar.value))
            axes.text(0, y - 0.17, _label(bar.label, 52 - cell_len(note)), transform=beside)
            axes.text(1, y - 0.17, visible(note), transform=beside, ha="right", color=_COLOURS["muted"])
            axes.add_patch(Rectangle((0, y), 1, 0.28, transform=beside, color=_COLOURS["line"], alpha=0.5, lw=0))
            axes.barh(y, bar.value or 0, height=0.28, align="edge", color=_COLOURS[bar.colour], alpha=0.78)
            if bar.interval is not None:
                axes.plot(bar.interval, [y + 0.14] * 2, "|-", color=_COLOURS["ink"], lw=1.1, ms=6, clip_on=False)
        ends = [0.0, *(end for bar in bars for end in (bar.value or 0, *(bar.interval or ())))]
        ends += [reference[1]] if reference else []
        axes.set_xlim(limits or (min(ends) * 1.04, max(ends) * 1.04 or (0 if min(ends) else 1)))
        axes.set_ylim(max(len(bars), 1) - 0.5, -0.55)
        if reference:
            _reference(axes, f"{reference[0]} {value_format(reference[1])}", reference[1], len(bars))
        axes.set(yticks=[], xlabel=visible(axis_label))
        axes.spines["bottom"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: value_format(value)))
        return _svg(axes, title)


def line_chart(
    lines: Sequence[Line],
    *,
    title: str,
    x_label: str = "",
    y_label: str = "",
    y_limits: tuple[float, float] | None = None,
    log_x: bool = False,
    x_format: Formatter = as_number,
    value_format: Formatter = as_percent,
) -> Markup:
    """Lines with optional bands, told apart by colour and by marker. `log_x` allows an x of 0."""
    legend_height = 20 * math.ceil(len(lines) / 2) + 12
    with _axes(_WIDTH, 260 + legend_height, margins=(64, legend_height, 16, 46)) as axes:
        colours = cycle(("accent", "bad", "good", "warn", "violet", "muted"))
        handles = []
        for line, colour, marker in zip(lines, colours, cycle("os^Dv")):
            look: dict[str, Any] = {"color": _COLOURS[colour], "ls": "--" if line.dashed else "-", "marker": marker}
            handles += axes.plot(line.x, _gaps(line.y), lw=1.8, ms=4.5, **look)
            if line.low is not None and line.high is not None:
                axes.fill_between(line.x, _gaps(line.low), _gaps(line.high), color=_COLOURS[colour], alpha=0.16, lw=0)
        if log_x:
            smallest = min((x for line in lines for x in line.x if x > 0), default=1)
            axes.set_xscale("symlog", base=2, linthresh=smallest, linscale=0.5)
        axes.set(xlabel=visible(x_label), ylabel=visible(y_label), ylim=y_limits)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: x_format(value)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: value_format(value)))
        axes.grid(axis="y")
        names = [_label(line.label, 24) for line in lines]
        axes.legend(handles, names, loc="lower left", bbox_to_anchor=(-0.12, 1), ncols=2, columnspacing=1)
        return _svg(axes, title)


def reliability_diagram(bins: Sequence[Mapping[str, Any]], title: str = "Reliability diagram") -> Markup:
    """Accuracy against confidence, for the bins of `calibration_bins` that hold rows."""
    filled, total = [one for one in bins if one["count"]], sum(one["count"] for one in bins)
    confidences = [one["confidence"] for one in filled]
    lines = [
        Line("Accuracy", confidences, [one["accuracy"] for one in filled]),
        Line("Calibrated", [0, 1], [0, 1], dashed=True),
        Line("Share of rows", confidences, [one["count"] / total for one in filled]),
    ]
    return line_chart(lines, title=title, x_label="Confidence", x_format=as_percent)


def _reference(axes: Axes, name: str, value: float, count: int) -> None:
    # A mark across each bar, since one long line would strike through the labels.
    axes.vlines([value] * count, [y - 0.09 for y in range(count)], [y + 0.37 for y in range(count)], _COLOURS["warn"])
    low, high = axes.get_xlim()
    side = "right" if value > (low + high) / 2 else "left"
    text = f"{visible(name)} ▾" if side == "right" else f"▾ {visible(name)}"
    offset = (3.5 if side == "right" else -3.5, 7)
    axes.annotate(text, (value, -0.55), offset, textcoords="offset points", ha=side, color=_COLOURS["warn"])


def _label(text: str, cells: int) -> str:
    shown = visible(text)
    return shown if cell_len(shown) <= cells else set_cell_size(shown, cells - 1).rstrip() + "…"


def _gaps(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


@contextmanager
def _axes(width: float, height: float, *, margins: tuple[float, float, float, float]) -> Iterator[Axes]:
    """Axes in a figure of so many pixels, with margins (left, top, right, bottom), whatever the user's own style."""
    left, top, right, bottom = margins
    with _LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser sets the text
        figure = Figure(figsize=(width / 72, height / 72))
        yield figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (top + bottom) / height))


def _svg(axes: Axes, title: str) -> Markup:
    figure = axes.get_figure(root=True)
    assert figure is not None
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", transparent=True)
    body = buffer.getvalue().partition("</metadata>")[2]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # its `*` rule would reach the whole page
    # A label's "<" is escaped by now, so this meets tags only.
    body = re.sub(r"\s*(<[^>]+>)", lambda match: _themed(match[1]), body)
    width, height = (round(inches * 72) for inches in figure.get_size_inches())
    return Markup(
        f'<svg class="chart" viewBox="0 0 {width} {height}" role="img" aria-label="{escape(visible(title))}" '
        f'style="width:100%;max-width:{width * 1.17:.0f}px;overflow:visible">{body.strip()}'
    )


def _themed(tag: str) -> str:
    tag = re.sub(r'<g id="[^"]*"', "<g", re.sub(r"\s+", " ", tag))
    tag = re.sub(r'font-family: [^;"]*;? ?', "", re.sub(r"(\.\d\d)\d+", r"\1", tag))
    for name, colour in _COLOURS.items():
        tag = tag.replace(f": {colour}", f": var(--{name}, {'currentColor' if name == 'ink' else colour})")
    return tag
