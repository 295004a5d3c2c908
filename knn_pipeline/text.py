"""Texts stay as typed. Names, such as labels and columns, are compared in a normal form."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from knn_pipeline import limits
from knn_pipeline.errors import DataError

_SURROGATE = re.compile("[\ud800-\udfff]")
# Soft hyphens, zero-width spaces and marks of direction. Joiners stay between letters that may need them.
_INVISIBLE = re.compile(
    "[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
    "|(?<![^\x00-\x7f])[\u200c\u200d]|[\u200c\u200d](?![^\x00-\x7f])"
)
_TYPOGRAPHY = str.maketrans("‘’ʼ“”„‐‑–—", "'''\"\"\"----")


def clean_text(text: str) -> str:
    """Replace each surrogate by U+FFFD. All else stays as typed, so offsets into the result hold for `text` too.

    Raises:
        DataError: The text is longer than `limits.MAX_TEXT_CHARACTERS`.
    """
    if len(text) > limits.MAX_TEXT_CHARACTERS:
        raise DataError(
            f"A text may have {limits.MAX_TEXT_CHARACTERS:,} characters, but this one has {len(text):,}. "
            "Shorten it or split it."
        )
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def encodable(text: str) -> str:
    """Replace halves of emoji, which cut JSON strings leave behind and which no tokenizer or UTF-8 file takes."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean_name(text: str) -> str:
    """A label with composed accents (NFC), single plain spaces, and nothing invisible."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", clean_text(text))).split())


def fold(text: str) -> str:
    """A name without what does not count: case, spacing, invisible characters, the form of accents and quotes."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).translate(_TYPOGRAPHY)
    return " ".join(text.split()).lower()


class KnownLabels:
    """Finds the known name that a typed or gold label means. Every such match in the package goes through this."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._exact: set[str] = set()
        self._folded: dict[str, str] = {}
        self._numbers: dict[str, str] = {}
        for name in names:
            self.add(name)
            self._numbers.setdefault(_whole_number(fold(name)), name)

    def add(self, name: str) -> None:
        """Learn a new label. Among labels that are typed side by side, `1` and `1.0` stay apart."""
        self._exact.add(name)
        self._folded.setdefault(fold(name), name)

    def find(self, label: object) -> str | None:
        """The name that is spelt the same, or else the first that `fold` finds equal. None if there is none.

        `1.0` also finds `1`, and the reverse, since one blank makes a DataFrame hold whole numbers as floats.
        """
        if (label := str(label)) in self._exact:
            return label
        key, spaced = fold(label), fold(label.replace("\u200b", " "))  # A zero-width space may stand for a space.
        return self._folded.get(key) or self._folded.get(spaced) or self._numbers.get(_whole_number(key))


def _whole_number(key: str) -> str:
    return number[1] if (number := re.fullmatch(r"(-?\d+)\.0+", key)) else key


def listing(items: Sequence[str], *, most: int = 30, quote: bool = True) -> str:
    """Items for a message, cut short. Quoting also makes control characters harmless."""
    shown = [repr(item if len(item) <= 60 else item[:57] + "...") if quote else item for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def as_names(given: str | int | Iterable[str | int]) -> tuple[str, ...]:
    """An option that takes one name or several, each once."""
    return tuple(dict.fromkeys(map(str, [given] if isinstance(given, str | int) else given)))
