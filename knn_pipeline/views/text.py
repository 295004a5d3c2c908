"""Users' text and figures as people read them. Nothing in a text can move the cursor or reorder its neighbours."""

import re
from collections.abc import Sequence
from pathlib import Path

# C0 and C1 controls other than tab and line breaks, bidirectional embeddings, overrides and isolates, and what
# cannot be encoded. Joiners and directional marks stay: emoji, Persian and Hebrew need them.
CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_BREAKS = re.compile("[\t\n\r\u2028\u2029]+")
_NAMED = 4


def visible(text: str, *, keep_lines: bool = False) -> str:
    """The text with control characters spelt out (as `\\x1b`), on one line unless `keep_lines`."""
    lines = text.split("\n") if keep_lines else [text]
    joined = "\n".join(_BREAKS.sub(" ", line) for line in lines)
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), joined)


def shorten(text: str, length: int) -> str:
    """At most `length` characters, ending in an ellipsis where some were cut."""
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


def nearby(name: str | None) -> str | None:
    """A path below the working directory, as a person would type it."""
    return str(Path(name).relative_to(Path.cwd())) if name and Path.cwd() in Path(name).parents else name


def percent(share: float | None, digits: int = 0) -> str:
    """0.123 as "12%", and None as a dash. What is neither 0 nor 1 is never rounded to "0%" or "100%"."""
    if share is None:
        return "–"
    step = 10.0 ** -(digits + 2)
    if 1e-9 < share <= step / 2:
        return f"<{step:.{digits}%}"
    if 1 - step / 2 <= share < 1 - 1e-9:
        return f">{1 - step:.{digits}%}"
    return f"{share:.{digits}%}"


def number(value: float | None, digits: int = 3) -> str:
    """Integers with thousands separators, other numbers to `digits` decimals, and None as a dash."""
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.{digits}f}"


def count(amount: float, noun: str) -> str:
    return f"{amount:,.0f} {noun}{'' if round(amount) == 1 else 's'}"


def share(value: float | None) -> str:
    """A percentage, with a decimal where whole ones would hide a difference."""
    return percent(value, 1 if value and value < 0.0995 else 0)


def p_value(value: float) -> str:
    """Never rounded across 0.05."""
    if value < 0.001:
        return "p < 0.001"
    return "p < 0.05" if 0.0495 <= value < 0.05 else f"p = {value:.{3 if value < 0.1 else 2}f}"


def quoted(labels: Sequence[str], joint: str = "and") -> str:
    return listed([f"“{label}”" for label in labels], joint)


def listed(names: Sequence[str], joint: str = "and") -> str:
    """The first few names, and a count of the rest."""
    *first, last = [*names[:_NAMED], f"{len(names) - _NAMED} more"] if len(names) > _NAMED + 1 else names
    return f"{', '.join(first)} {joint} {last}" if first else last
