"""Results on stdout, for people and for programs."""

import io
import json
import os
import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from knn_pipeline.views.blocks import (
    Block,
    Blocks,
    Inline,
    Items,
    Mark,
    Meter,
    Note,
    Paragraph,
    Quote,
    Section,
    Shaded,
    Span,
    Steps,
    Table,
    View,
)
from knn_pipeline.views.text import CONTROLS, number, visible

_PIPED = not (sys.stdout and sys.stdout.isatty()) and "COLUMNS" not in os.environ
_ROWS, _QUOTED, _METER = 12, 240, 10
_STYLES = {
    **dict.fromkeys(("", "neither", "code"), ""),
    **{"muted": "dim", "good": "green", "bad": "red", "warn": "yellow", "bold": "bold", "tag": "cyan"},
    **{"for": "blue", "against": "dark_orange", "unread": "dim strike"},
}

# Markup is off for good, so that no f-string can let a user's "[red]" through. Style with `plain(text, "bold")`.
console = Console(markup=False, emoji=False, highlight=False, width=120 if _PIPED else None)


def write_any_text() -> None:
    """Make stdout and stderr take every character, whatever their encoding, if only by its escape."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def plain(text: object, style: str = "", *, keep_lines: bool = False) -> Text:
    """Text that prints as typed: no markup, no escape codes, no bidi controls, nothing that stdout cannot encode."""
    return Text(_encodable(visible(str(text), keep_lines=keep_lines)), style=style)


def print_view(view: View) -> None:
    """Print the gist of a view, but for its next steps."""
    print_blocks([Section(view.title, view.blocks)])


def print_blocks(blocks: Blocks) -> None:
    """Print the gist of these blocks, with one blank line where a section starts or a table ends."""
    is_due = False
    for i, part in enumerate(_parts(blocks)):
        if part is not None:
            if is_due:
                console.print()
            console.print(part)
        is_due = part is None and i > 0


def _parts(blocks: Blocks) -> Iterator[RenderableType | None]:
    """What to print, with None for a blank line."""
    for block in blocks:
        match block:
            case None | Block(page_only=True):
                pass
            case Paragraph(text=text, style=style):
                yield _line(text, "dim" if style else "")
            case Note(text=text, tone=tone):
                yield _line(text, "" if block.headline else _STYLES[tone])
            case Quote(text=text, about=about):
                quoted = _line(text)
                cut = quoted if len(quoted) <= _QUOTED else quoted[:_QUOTED] + plain("…")
                for line in filter(None, (cut, _line(about, "dim"))):
                    yield Padding.indent(line, 2)
            case Table():
                yield from _table(block)
            case Items(most=most):
                shown = block.unfolded or (most and min(most, _ROWS)) or len(block.blocks)
                yield from _parts(block.blocks[:shown])
                yield from _more(len(block.blocks) - shown)
            case Section(title=title):
                if title:
                    yield None
                    yield _line(title, "bold underline" if block.style == "part" else "bold")
                yield from _parts(block.blocks)


def steps_text(view: View) -> str:
    """A view's next steps, if any. Each command stands whole on a line of its own, to be copied."""
    steps = [step for block in view.blocks if isinstance(block, Steps) for step in block.steps]
    lines = [f"- {what}" + (f"\n    {command}" if command else "") for what, command in steps]
    return plain("\n".join(["", "Next:", *lines]), keep_lines=True).plain if steps else ""


def _table(table: Table) -> Iterator[RenderableType | None]:
    if not (rows := table.rows[: table.most and _ROWS]):
        return
    kept = [i for i, name in enumerate(table.columns) if name not in table.page_columns]
    drawn = RichTable(
        box=box.SIMPLE_HEAD, show_header=any(table.columns), show_edge=False, pad_edge=False, header_style="dim"
    )
    figures = table.figure_columns()
    for i in kept:
        drawn.add_column(plain(table.columns[i]), justify="right" if figures[i] else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(_line(row[i]) for i in kept))
    yield drawn
    if table.caption:
        yield plain(table.caption, "dim")
    yield from _more(len(table.rows) - len(rows))
    yield None


def _more(hidden: int) -> Iterator[Text]:
    if hidden > 0:
        yield plain(f"Add --json to see {hidden:,} more.", "dim")


def _line(text: Inline, style: str = "") -> Text:
    match text:
        case str():
            return plain(text, style)
        case Span(style="aside"):
            return _line([" (", text.text, ")"], "dim")
        case Span(style="below"):
            return Text("\n") + _line(text.text)
        case Span(style="passage-note"):
            return _line([" ", text.text], "dim")
        case Span():
            return _line(text.text, _STYLES[text.style])
        case Mark():
            return plain(text.text, _STYLES[text.side])
        case Shaded():
            return plain(text.text)
        case Meter():
            whole, eighths = divmod(round(min(max(text.value, 0.0), 1.0) * _METER * 8), 8)
            drawn = "#" * whole if console.options.ascii_only else "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
            return Text(drawn.ljust(_METER), style=_STYLES[text.tone] or "cyan")
        case Sequence():
            return Text.assemble(*map(_line, text), style=style)
    return plain(number(text), style)


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Print strict JSON (NaN becomes null), never wrapped or coloured. With `indent=None`, a line of JSON Lines."""
    finite = json.loads(json.dumps(value, default=_as_json), parse_constant=lambda _: None)
    text = json.dumps(finite, indent=indent, ensure_ascii=console.options.ascii_only, allow_nan=False)
    text = CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    # Many readers of JSON Lines split at these two as well.
    print(text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029"), flush=True)


def _encodable(text: str) -> str:
    """Done before the text is laid out, so that columns stay straight."""
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def _as_json(value: object) -> object:
    """A NumPy array or scalar as its values, and anything else as text: a kept column may hold dates."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
