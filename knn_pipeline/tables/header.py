"""Telling the row of column names from the titles above it and the data below it, much as a person would."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from knn_pipeline.tables.columns import Request
from knn_pipeline.tables.source import TableSource
from knn_pipeline.text import fold

HEAD_ROWS = 200
_TITLE_ROWS = 30
_USUAL_NAMES = {"text", "sentence", "label", "labels", "id", "review", "comment", "reason", "category", "premise"}
_NUMBER_OR_DATE = re.compile(r"[-+(€$£]?\d[\d\s.,:/%TZ)+-]{0,40}[€$£]?")
# What counts for a row being the header. The same weight counts against it where a cell is like those below.
_KNOWN_NAME, _TYPE, _LENGTH, _PLACE = 3.0, 2.0, 1.0, 0.5


class Row(NamedTuple):
    number: int
    cells: Sequence[object]
    starts_file: bool = False  # whether a byte-order mark shows that another file was joined on here


def extent(cells: Sequence[object]) -> int:
    """The number of cells up to the last one that is not blank."""
    count = len(cells)
    while count and (cells[count - 1] is None or not str(cells[count - 1]).strip()):
        count -= 1
    return count


def kind(cell: object) -> Literal["blank", "number", "sentence", "name"]:
    text = "" if cell is None else str(cell)[:200].strip()
    if not text:
        return "blank"
    if not isinstance(cell, str) or _NUMBER_OR_DATE.fullmatch(text):
        return "number"
    words = len(text.split())
    return "sentence" if words >= 5 or text[-1] in "。！" or (words > 1 and text[-1] in ".!") else "name"


def find_header(head: Sequence[Row], source: TableSource, request: Request) -> int | None:
    """The index of the header among a file's first non-blank rows, or None if it has none."""
    if source.header is False or not head:
        return None
    if source.header_row is not None:
        return next((i for i, row in enumerate(head) if row.number == source.header_row), None)
    top = head[:_TITLE_ROWS]
    usual_extent = Counter(extent(row.cells) for row in reversed(head)).most_common(1)[0][0]
    matches = [request.matches(row.cells) for row in top]
    if best := max(matches):
        # A title can be the very name of a column, but is narrower than the table.
        named = [i for i, count in enumerate(matches) if count == best]
        return next((i for i in named if extent(top[i].cells) >= min(usual_extent, 2)), named[0])
    first = next((i for i, row in enumerate(top) if extent(row.cells) >= usual_extent), 0)
    return _likeliest(head, first, _USUAL_NAMES | request.hints, certain=bool(source.header), wary=request.by_number)


def _likeliest(head: Sequence[Row], first: int, known: set[str], *, certain: bool, wary: bool) -> int | None:
    """The header of a table whose first full row is `first`. A `wary` caller expects none unless it is plain to see."""
    scores = {first: _evidence(head, first, known)}
    rivals = list(_later_headers(head, first, known))
    if first and scores[first] < 0:  # The last columns may have no names.
        rivals.append(first - 1)
    for i in rivals:
        if all(kind(cell) in ("name", "blank") for cell in head[i].cells) or _known_names(head, i, known):
            scores[i] = score if (score := _evidence(head, i, known)) >= _LENGTH else -float("inf")
    # A plain header after an empty row starts the table, whatever the details of an export above it are called.
    start = next((i for i in rivals if _follows_gap(head, i) and scores.get(i, 0) >= _KNOWN_NAME), 0)
    scores = {i: score for i, score in scores.items() if i >= start}
    best = max(scores, key=scores.__getitem__)
    return best if certain or _known_names(head, best, known) or scores[best] >= (_KNOWN_NAME if wary else 0) else None


def _later_headers(head: Sequence[Row], first: int, known: set[str]) -> Iterator[int]:
    """Rows that could start the table, if what stands above them is a title or the details of an export."""
    widest, sentences = 0, 0
    for i in range(first + 1, min(len(head) - 1, _TITLE_ROWS)):
        widest = max(widest, extent(head[i - 1].cells))
        sentences += any(kind(cell) == "sentence" for cell in head[i - 1].cells)
        set_apart = _follows_gap(head, i) or extent(head[i].cells) > widest
        if set_apart + bool(_known_names(head, i, known)) + (sentences < 2) >= 2:
            yield i


def _follows_gap(head: Sequence[Row], i: int) -> bool:
    return 0 < i < len(head) and head[i].number > head[i - 1].number + 1


def _below(head: Sequence[Row], i: int, column: int) -> list[object]:
    rows = (row.cells for row in head[i + 1 :] if row.cells != head[i].cells)  # Joined files repeat their header.
    return [cells[column] for cells in rows if column < len(cells) and cells[column] not in (None, "")]


def _known_names(head: Sequence[Row], i: int, known: set[str]) -> int:
    named = ((j, cell) for j, cell in enumerate(head[i].cells) if kind(cell) != "blank" and fold(str(cell)) in known)
    return sum(cell not in _below(head, i, j) for j, cell in named)


def _evidence(head: Sequence[Row], i: int, known: set[str]) -> float:
    """Above zero where row `i` differs from the rows below as a header does, and below zero where it is like them."""
    score = _KNOWN_NAME * _known_names(head, i, known)
    score += -_PLACE if _follows_gap(head, i + 1) else _PLACE * _follows_gap(head, i)
    score += _PLACE * (extent(head[i].cells) == max(extent(row.cells) for row in head[i:]))
    for column, cell in enumerate(head[i].cells[:_TITLE_ROWS]):
        if kind(cell) == "blank" or not (below := _below(head, i, column)):
            continue
        usual = Counter(map(kind, below)).most_common(1)[0][0]
        if cell in below or usual == "number":
            score += -_TYPE if cell in below or kind(cell) == "number" else _TYPE
        elif usual == "name" and len(set(below)) <= len(below) / 2:
            score += _LENGTH
        elif usual == "sentence" or kind(cell) != "name":
            score += _LENGTH if _names_sentences(cell, below, alone=len(head[i].cells) == 1) else -_LENGTH
    return score


def _names_sentences(cell: object, below: Sequence[object], *, alone: bool) -> bool:
    """Whether a cell is a short name, or a survey's question above its answers.

    A column that stands `alone` has no others to show that this is a header, so three words count as a short text.
    """
    questions = [str(one).rstrip().endswith(("?", "？")) for one in (cell, *below)]
    if questions[0]:
        return sum(questions[1:]) < len(below) / 10
    return kind(cell) == "name" and not (alone and len(str(cell).split()) > 2)


def table_starts(head: Sequence[Row]) -> list[Row]:
    """The rows at which a table could begin: the first, and those after an empty or a narrower row."""
    return [
        row
        for i, row in enumerate(head[:_TITLE_ROWS])
        if not i or _follows_gap(head, i) or extent(row.cells) > extent(head[i - 1].cells)
    ]


def is_usual_name(cell: object, request: Request) -> bool:
    return fold(str(cell)) in _USUAL_NAMES | request.hints
