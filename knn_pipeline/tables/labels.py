"""The labels in a cell, however the program that saved it writes several, and one spelling for each label."""

import ast
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables import exports
from knn_pipeline.tables.cells import ErrorValue, SpeltNumber, as_text, cell_text, json_ready
from knn_pipeline.text import KnownLabels, clean_name, clean_text, fold, listing

logger = logging.getLogger(__name__)

ERROR_VALUE = re.compile(
    r"\s*#(N/A|NV|(NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC|FIELD|BLOCKED|ERROR|WERT|BEZUG|VALEUR)!|NAME\?|NOM\?)\s*"
)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_NUMBER = r"-?\d++\.?\d*+(?:[eE][-+]?\d++)?"
_CONSTANTS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None, "nan": None}
# A piece of a list or dict as JSON, Python and NumPy print them. NumPy writes no commas, and `array([1], dtype=int8)`.
_TOKEN = re.compile(
    rf"[\s,]*+(?:dtype=[^()]{{1,20}}(?=\)))?({_QUOTED}|{_NUMBER}|{'|'.join(_CONSTANTS)}|array\(|list\(|[][(){{}}:])"
)
_CLOSING = {"[": "]", "{": "}", "(": ")", "array(": ")", "list(": ")"}
NO_SEPARATOR = "none"
_MARKS = {
    **dict.fromkeys(("1", "1.", "1.0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.", "0.0", "false", "no", "n", ""), False),
}


def parsed(cell: object) -> Any:
    """A cell as lists and dicts, also where a CSV file holds them as text. `[urgent]` only looks so, and is a text."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list | Mapping | float | bytes) else json_ready(cell)
    if cell.lstrip()[:1] in ("[", "(", "{"):
        with suppress(ValueError, TypeError, SyntaxError, StopIteration):
            tokens = iter(_tokens(clean_text(cell).strip()))
            value = _value(next(tokens), tokens)
            if next(tokens, None) is None:
                return value
    return cell


def items_of(cell: object) -> list[object] | None:
    """What a cell lists. None for a single value."""
    cell = parsed(cell)
    if isinstance(cell, Mapping):
        return _named_in(cell)
    if not isinstance(cell, list):
        return None
    return [one for item in cell for one in _nested_items(item)]


def _nested_items(item: object) -> list[object]:
    if isinstance(item, str) or (items := items_of(item)) is None:
        return [item]
    if isinstance(item, list | tuple) and [isinstance(one, str) for one in item] == [False, False, True]:
        return items[-1:]  # A span, as doccano and spaCy write it: start, end and label.
    return items


def spans_in(cell: object, text: str) -> list[tuple[int, int, str]]:
    """The start, end and label of each span of `text` that a cell marks, as doccano, Label Studio and others do.

    A span that lies outside the text, or quotes what the text lacks there, gets the start and end −1.
    """
    cell = parsed(cell)
    if isinstance(cell, list) and [isinstance(one, str) for one in cell] == [False, False, True]:
        cell = dict(zip(("start", "end", "label"), cell, strict=True))
    if isinstance(cell, list):
        return [span for item in cell for span in spans_in(item, text)]
    if not isinstance(cell, Mapping) or cell.get("was_cancelled") or cell.get("status") in exports.WITHDRAWN:
        return []
    ends = [cell.get(key, cell.get(f"{key}_offset")) for key in ("start", "end")]
    if None in ends:
        return spans_in(cell.get("result") or cell.get("value"), text)
    start, end = (int(float(one)) if re.fullmatch(r"\d{1,9}(\.0)?", one := str(as_text(end))) else -1 for end in ends)
    if isinstance(quote := cell.get("text"), str) and text[start:end] != quote:
        start = text.rfind(quote, 0, end)  # A browser counts an emoji as two characters.
        end = start + len(quote)
    start, end = (start, end) if 0 <= start < end <= len(text) else (-1, -1)
    labels = exports.choices(cell) or [cell.get("label", cell.get("type"))]
    return [(start, end, label) for label in labels_of([one for one in labels if isinstance(one, str | int)], None)]


def labels_of(items: Sequence[object], separator: str | None) -> tuple[str, ...]:
    labels = [text for item in items if (text := str(item) if isinstance(item, ErrorValue) else cell_text(item))]
    if separator and separator != NO_SEPARATOR:
        labels = [part for label in labels for part in _split(label, separator)]
    return tuple(dict.fromkeys(labels))


def _split(label: str, separator: str) -> list[str]:
    """A list may be typed with its brackets, as in `[late, broken]`."""
    if ERROR_VALUE.fullmatch(label):
        return [label]
    inner = bracketed[1] if (bracketed := re.fullmatch(r"\s*\[([^][]*)\]\s*", label)) else label
    return [part.strip() for part in inner.split(separator) if part.strip()]


def likely_separator(labels: Iterable[str], known: Collection[str] = ()) -> tuple[str, str] | None:
    """A mark that seems to stand between several labels in a cell, and a cell that shows it, other than a `known` one.

    The sign is that the cell's parts also occur in other cells. A mark that single names often hold needs more: every
    part must recur or, for a comma without a space, the same parts must come in another order.
    """
    spellings = {fold(label): label for label in labels}
    for mark in (";", "|", "#", ", ", ","):
        cells = {label: frozenset(_split(key, mark)) for key, label in spellings.items()}
        parts, sets = Counter(part for cell in cells.values() for part in cell), Counter(cells.values())
        for label, cell in cells.items():
            recurring = (any if mark in ";|" else all)(parts[part] > 1 for part in cell)
            if len(cell) > 1 and label not in known and (sets[cell] > 1 if mark == "," else recurring):
                return mark.strip(), label
    return None


def mark(cell: object) -> bool | None:
    """Whether a cell says yes or no. None if it says something else."""
    return _MARKS.get((as_text(cell) or "").strip().lower())


def are_one_hot(lists: Sequence[list[object] | None], classes: Sequence[str] | None) -> bool:
    """Whether these are zeros and ones, with a position for each label. `[0, 1]` alone can also be two class ids."""
    filled = [items for items in lists if items]
    cells = (item for items in filled for item in items)
    if min(map(len, filled), default=0) < 2 or any(
        isinstance(cell, str | None) or mark(cell) is None for cell in cells
    ):
        return False
    return len(filled) > 1 or len(filled[0]) > 2 or filled[0][0] == filled[0][1] or len(classes or ()) == 2


def marked(names: Sequence[str], cells: Sequence[object]) -> list[str]:
    """The names whose cells say yes."""
    marks = [mark(cell) for cell in cells]
    if len(marks) != len(names) or None in marks:
        found = (as_text(list(cells)) or "")[:80]
        raise DataError(f"Expected a 0 or a 1 for each of {len(names):,} labels, but found {found}.")
    return [name for name, yes in zip(names, marks, strict=True) if yes]


def _named_in(cell: Mapping[object, object]) -> list[object]:
    if (chosen := exports.choices(cell)) is not None:
        return chosen
    if exports.are_responses([cell]):
        return items_of(exports.submitted([cell])) or []
    if isinstance(label := cell.get("label", cell.get("type")), str) and ("start" in cell or "start_offset" in cell):
        return [label]
    if all(mark(value) is not None for value in cell.values()):  # spaCy's `cats`
        return [name for name, value in cell.items() if mark(value)]
    raise DataError(
        "Expected a label, a list of labels or a dict with a 0 or a 1 for each label, but found "
        f"{(as_text(cell) or '')[:80]}. Choose another column."
    )


def _tokens(text: str) -> list[str]:
    tokens, position = [], 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(text)
        tokens.append(token[1])
        position = token.end()
    return tokens


def _value(token: str, rest: Iterator[str], depth: int = 0) -> object:
    """The value that starts with `token`. A `ValueError` means that the text is none."""
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    if token[0] in "'\"":
        with suppress(ValueError):
            return json.loads(token)
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return ast.literal_eval(token)
    if token not in _CLOSING or depth >= limits.MAX_JSON_DEPTH:
        return SpeltNumber(token)
    items: list[Any] = []
    while (inner := next(rest)) != _CLOSING[token]:
        items.append(... if inner == ":" else _value(inner, rest, depth + 1))
    if token == "{" and set(map(type, items[1::3])) == {type(...)}:
        return dict(zip(items[::3], items[2::3], strict=True))
    if ... in items or (token in "({" and not any(isinstance(item, str) for item in items)):  # `(1)` is a name.
        raise ValueError(token)
    return items[0] if len(token) > 1 and len(items) == 1 else items


class LabelMerger:
    """Merges labels that differ only in how they are typed into the `known` or the first-seen spelling."""

    def __init__(self, column: str, known: Iterable[str] = ()) -> None:
        self.column = column
        self._seen = {label: label for label in known}
        self._known, self._labels = set(self._seen), dict.fromkeys(self._seen)
        self._lookup = KnownLabels(self._seen)
        self._merged: list[str] = []

    def __call__(self, rows: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
        """Each row's labels in their merged spelling, without repeats."""
        return [tuple(dict.fromkeys(filter(None, map(self._merge, labels)))) for labels in rows]

    def check_unsplit(self) -> None:
        """Refuse new labels that seem to be several each, where no separator was named."""
        if found := likely_separator(self._labels, self._known):
            separator, label = found
            raise DataError(
                f"In column {self.column!r}, {label!r:.80} seems to be several labels with {separator!r} between them.",
                f"Set label_separator={separator!r} (--label-separator {separator!r}), or 'none' if it is one label.",
                "label_separator",
            )

    def notify(self) -> None:
        """Log one notice of the spellings merged since the last one, if there are any."""
        if self._merged:
            changes = listing([f"{label!r} → {self._seen[label]!r}" for label in self._merged], most=5, quote=False)
            logger.warning("Merged labels of %r that differ only in how they are typed: %s.", self.column, changes)
            self._merged.clear()

    def _merge(self, label: str) -> str:
        if label not in self._seen:
            spelling = self._seen[label] = self._lookup.find(label) or clean_name(label)
            self._lookup.add(spelling)
            self._labels[spelling] = None
            if spelling != label:
                self._merged.append(label)
            if len(self._labels) > limits.MAX_LABELS:
                raise DataError(
                    f"A label set may have {limits.MAX_LABELS:,} labels, but column {self.column!r} has more.",
                    "If it holds ids or free text, name another with label_columns= (--label-column).",
                )
        return self._seen[label]
