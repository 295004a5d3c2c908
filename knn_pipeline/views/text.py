"""Users' text, made safe to look at: nothing in it can move the cursor or reorder what stands around it."""

import re

# C0 and C1 controls other than tab and line breaks, bidirectional embeddings, overrides and isolates, and what
# cannot be encoded. Joiners and directional marks stay: emoji, Persian and Hebrew need them.
CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_BREAKS = re.compile("[\t\n\r\u2028\u2029]+")


def visible(text: str, *, keep_lines: bool = False) -> str:
    """The text with control characters spelt out (as `\\x1b`), on one line unless `keep_lines`."""
    lines = text.split("\n") if keep_lines else [text]
    joined = "\n".join(_BREAKS.sub(" ", line) for line in lines)
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), joined)


def shorten(text: str, length: int) -> str:
    """At most `length` characters, ending in an ellipsis where some were cut."""
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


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
