"""Cards as Markdown with YAML on top. Users' text stays text in both, and what a person wrote in a card is kept."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import yaml
from huggingface_hub.repocard_data import CardData
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from knn_pipeline.errors import HubError
from knn_pipeline.files.paths import asset_folder

_BEGIN = "<!-- knn_pipeline writes this card from here to the end mark. Text outside the marks is kept. -->"
_END = "<!-- knn_pipeline: end mark -->"
_SECTION = re.compile(f"^{re.escape(_BEGIN)}\r?$.*?^{re.escape(_END)}\r?$", re.MULTILINE | re.DOTALL)
# Markup, formulas, mentions, emoji codes and bare links. An underscore inside a word means nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
# The plot's place and size in the reliability diagram.
_LEFT, _TOP, _SIDE = 56, 34, 260


def as_text(value: object, length: int = 200) -> str:
    """A value for the middle of a line or a table's cell, cut to `length`, in which nothing is read as markup."""
    text = " ".join(str(value).split())
    text = "".join(map(_visible, text if len(text) <= length else text[: length - 1] + "…"))
    # Character references, since the Hub reads some backslash escapes as the start of a formula.
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def _visible(character: str) -> str:
    hidden = unicodedata.category(character) in ("Cc", "Cs") or unicodedata.bidirectional(character) in _REORDERING
    return ascii(character)[1:-1] if hidden else character


def _as_python(value: object) -> str:
    """A literal on one line, so it cannot close the code block that it stands in."""
    literal = repr(value)
    return f'"{literal[1:-1]}"' if isinstance(value, str) and '"' not in value else literal


@functools.cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(asset_folder("hub_cards")), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "text": as_text,
        "python": _as_python,
        "count": "{:,}".format,
        "figure": lambda value: "–" if value is None else f"{value:.3f}",
    }
    return environment


def render(template: str, metadata: Mapping[str, object], /, *, marked: bool = True, **facts: object) -> str:
    """A whole card from a template of `hub_cards`, which holds the text alone. Metadata that is None is left out.

    Templates have the filters `text` (a user's words), `python` (a literal), `count` and `figure`.

    Args:
        marked: Whether the text stands between the marks inside which `merged` later replaces it.
    """
    body = _templates().get_template(template).render(**facts).strip()
    return join_card(metadata, between_marks(body) if marked else body)


def between_marks(text: str) -> str:
    return f"{_BEGIN}\n\n{text}\n\n{_END}"


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """A card's metadata and its text, as the Hub reads them."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK, RepoCard

    card = card.removeprefix("\ufeff")
    if not REGEX_YAML_BLOCK.search(card):  # RepoCard would log a warning
        return {}, card.strip("\r\n")
    try:
        parsed = RepoCard(card)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise HubError(
            "The existing README.md does not start with valid YAML keys. Mend the lines between its '---'."
        ) from error
    return parsed.data.to_dict(), parsed.text.strip("\r\n")  # type: ignore[no-untyped-call]


def join_card(metadata: Mapping[str, Any], body: str) -> str:
    return f"---\n{CardData(**metadata).to_yaml()}\n---\n\n{body}\n"


def merged(existing: str | None, fresh: str, *, replacing: tuple[str, ...] = ()) -> str:
    """The `existing` card with the marked section of `fresh` in place of its own, or else at its end.

    Its metadata stays, apart from the keys in `replacing`. Tags and datasets are joined.
    """
    if not existing:
        return fresh
    (old, text), (new, section) = split_card(existing), split_card(fresh)
    metadata = new | old | {key: new[key] for key in replacing if key in new}
    for key in (key for key in ("tags", "datasets") if key in new and old.get(key) and key not in replacing):
        theirs = old[key] if isinstance(old[key], list) else [old[key]]
        metadata[key] = theirs + [item for item in new[key] if item not in theirs]
    text, found = _SECTION.subn(lambda _: section, text, count=1)
    return join_card(metadata, text if found else f"{text}\n\n{section}".lstrip("\n"))


def reliability_diagram(quality: Mapping[str, Any], *, alone: bool = False) -> Markup:
    """Accuracy against confidence, as SVG. Each dot is a bin, and its area grows with the bin's rows.

    It holds only figures and fixed words. In a page it takes the page's colours, and `alone` it has a background.
    """

    def place(confidence: float, accuracy: float) -> tuple[float, float]:
        return round(_LEFT + _SIDE * confidence, 1), round(_TOP + _SIDE * (1 - accuracy), 1)

    filled = [one for one in quality["reliability"] if one["count"] and None not in one.values()]
    fullest = max((one["count"] for one in filled), default=1)
    bins = [(*place(one["confidence"], one["accuracy"]), 2 + 7 * (one["count"] / fullest) ** 0.5) for one in filled]
    (left, bottom), (right, top), accent = place(0, 0), place(1, 1), "var(--accent,#2563eb)"
    parts = ['<rect width="340" height="344" rx="8" fill="#fff"/>'] if alone else []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = place(tick, tick)
        parts += [
            f'<path d="M{left} {y}H{right}M{x} {top}V{bottom}" style="stroke:var(--line,#e5e7eb)"/>',
            f'<text x="{x}" y="{bottom + 18}">{tick:.0%}</text>',
            f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{tick:.0%}</text>',
        ]
    parts += [
        f'<path d="M{left} {bottom}L{right} {top}" stroke="#6b7280" stroke-dasharray="4 4"/>',
        f'<polyline points="{" ".join(f"{x},{y}" for x, y, _ in bins)}" style="fill:none;stroke:{accent}"/>',
        *(f'<circle cx="{x}" cy="{y}" r="{radius:.1f}" style="fill:{accent}"/>' for x, y, radius in bins),
        f'<text x="{(left + right) / 2}" y="18" font-weight="600">'
        f"ECE {quality['ece']:.3f} on {quality['rows']:,} rows</text>",
        f'<text x="{(left + right) / 2}" y="{bottom + 38}">Confidence in the top label</text>',
        f'<text transform="translate(14 {(top + bottom) / 2}) rotate(-90)">Top label right</text>',
    ]
    kind = 'xmlns="http://www.w3.org/2000/svg"' if alone else 'class="chart" role="img" aria-label="Reliability"'
    return Markup(
        f'<svg {kind} width="340" height="344" viewBox="0 0 340 344" font-size="11" font-family="sans-serif" '
        f'text-anchor="middle" style="max-width:100%;fill:var(--ink,#374151)">{"".join(parts)}</svg>'
    )
