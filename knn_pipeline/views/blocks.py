"""The blocks in which a result's view is described once, for `terminal` and `html` to render.

A page shows every block. The terminal shows the gist: no charts, no tiles, no block that is `page_only`, and only the
start of a long list. Every string is plain text to both, so a view never escapes anything.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from markupsafe import Markup

from knn_pipeline.views.text import number

Tone = Literal["", "muted", "good", "bad", "warn"]

_FIGURE = re.compile(r"(\W*\d.{0,30}|–)?")


@dataclass(frozen=True)
class Span:
    """A part of a line. On a page it is isolated, so that right-to-left text in it cannot reorder its neighbours.

    Attributes:
        style: "tag" is for a label, and "passage-note" for what is said of a passage. An "aside" qualifies the figure
            before it, as an interval does, and "below" is a second line.
        link: An address, or "#" and the `anchor` of a section.
    """

    text: "Inline"
    style: Literal[Tone, "bold", "code", "tag", "aside", "below", "passage-note"] = ""
    link: str = ""


@dataclass(frozen=True)
class Mark:
    """A passage, marked as for or against the prediction."""

    text: str
    side: Literal["for", "against", "neither", "unread"]


@dataclass(frozen=True)
class Shaded:
    """A token, shaded by a score from 0 to 1."""

    text: str
    score: float
    tone: Tone = ""


@dataclass(frozen=True)
class Meter:
    """A bar in a table's cell, from 0 to 1."""

    value: float
    interval: tuple[float, float] | None = None
    tone: Tone = ""


Inline: TypeAlias = "str | float | Span | Mark | Shaded | Meter | Sequence[Inline] | None"
"""One line's content. A number is formatted, and None is a dash."""


@dataclass(frozen=True, kw_only=True)
class Block:
    page_only: bool = False


Blocks: TypeAlias = Sequence[Block | None]
"""None is skipped, so that a view can say `block if condition else None`."""


@dataclass(frozen=True)
class Paragraph(Block):
    text: Inline
    style: Literal["", "muted", "small"] = ""


@dataclass(frozen=True)
class Note(Block):
    """A paragraph that stands out. The `headline` is the one thing to take away."""

    text: Inline
    tone: Tone = ""
    headline: bool = False


@dataclass(frozen=True)
class Tiles(Block):
    """A few large figures, each with what it measures."""

    tiles: Sequence[tuple[Inline, str]]


@dataclass(frozen=True)
class Table(Block):
    """Rows of cells. Columns of figures are aligned to the right.

    Attributes:
        most: The most rows on a page. With it, the table may be cut further to suit the terminal or a page's size.
        details: For each row, the blocks that it opens to on a page.
        page_columns: The columns for which the terminal has no room.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Inline]]
    caption: str = ""
    most: int | None = None
    details: Sequence[Blocks] = ()
    page_columns: Sequence[str] = ()

    def figure_columns(self) -> list[bool]:
        columns = zip(*self.rows, strict=True)
        return [i > 0 and all(_FIGURE.fullmatch(_first_line(one)) for one in cells) for i, cells in enumerate(columns)]


@dataclass(frozen=True)
class Quote(Block):
    """A user's text, what is known of it, and the stored texts that it is like, each after a figure or a word."""

    text: Inline
    about: Inline = ""
    similar: Sequence[tuple[str, Inline]] = ()


@dataclass(frozen=True)
class Chart(Block):
    """`draw` is called only for a page, since drawing is slow."""

    title: Inline
    draw: Callable[[], Markup]


@dataclass(frozen=True)
class Items(Block):
    """Blocks of one kind, of which a page shows at `most` so many.

    Attributes:
        unfolded: A page folds away those after so many, and the terminal leaves them out.
        abreast: Whether a wide page sets them side by side.
    """

    blocks: Blocks
    most: int | None = None
    unfolded: int | None = None
    abreast: bool = False


@dataclass(frozen=True)
class Section(Block):
    """Blocks under a title, which may be empty.

    Attributes:
        about: How to read the section. Only a page has room for it.
        style: A "part" holds all the sections on one label set.
        folded: True or False for a section that the reader can fold, and None for one that is always open.
        link: Its name in the page's navigation, for a section at the top level.
    """

    title: Inline
    blocks: Blocks = ()
    about: Inline = ""
    style: Literal["", "card", "part"] = ""
    folded: bool | None = None
    link: str = ""
    anchor: str = ""


@dataclass(frozen=True)
class Steps(Block):
    """What to do next, each with its command or None. Words in capitals in a command are for the reader to fill in.

    It stands at a view's top level, and the terminal says it last.
    """

    steps: Sequence[tuple[str, str | None]]


@dataclass(frozen=True)
class Embedded(Block):
    """JSON that a page carries in the element `name`, so that the result can be read back from the page."""

    name: str
    dump: Callable[[], str]


@dataclass(frozen=True, kw_only=True)
class View:
    """All that is shown of one result.

    Attributes:
        result: What is printed or saved as JSON in the view's place.
        kind: The line above a page's title.
        lead: The lines under a page's title.
    """

    result: object
    title: str
    blocks: Blocks
    kind: str = "knn-explain"
    lead: Sequence[Inline] = ()
    footer: str = ""


def _first_line(text: Inline) -> str:
    """The bare text, without what a page sets below it."""
    if isinstance(text, str):
        return text
    if isinstance(text, Sequence):
        return "".join(map(_first_line, text))
    if isinstance(text, Meter):
        return "█"
    if isinstance(text, Span | Mark | Shaded):
        return "" if isinstance(text, Span) and text.style in ("aside", "below") else _first_line(text.text)
    return number(text)
