"""A visitor's table: reading it within the limits, and guessing what its columns mean."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from knn_pipeline import limits
from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.app.replies import notices
from knn_pipeline.app.work.state import ChosenColumns, ReadOptions
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.tables.reader import Preview, preview_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.text import fold

_TEXT_NAMES = ("text", "sentence", "review", "comment", "premise")
_PAIR_NAMES = ("text_pair", "hypothesis")
_REASON_NAMES = ("reason", "reasons", "why", "category", "topic")
_LINK = re.compile(r"(https?://|www\.)\S+")
_OF_A_MODEL, _OF_THE_TRUTH = re.compile("pred|model|output|guess"), re.compile("gold|tru[et]|actual|human|label")
_SAMPLE_ROWS = 200


def read(text_column: str, path: Path, name: str, reading: ReadOptions) -> tuple[Preview, list[str]]:
    """`text_column` is the datastore's, by which the row of column names can be told."""
    source = TableSource(
        path,
        name=name,
        max_bytes=limits.MAX_UPLOAD_BYTES,
        sheet=reading.sheet,
        header=False if reading.header_row == 0 else None,
        header_row=reading.header_row or None,
        delimiter=reading.delimiter,
        encoding=reading.encoding,
    )
    with notices() as messages:
        found = preview_table(source, rows=limits.MAX_APP_ROWS + 1, optional=[text_column])
    if found.table is None or 0 < len(found.table) <= limits.MAX_APP_ROWS:
        return found, messages
    problem = f"{name} has no rows under its column names."
    if len(found.table):
        problem = f"A table may have {limits.MAX_APP_ROWS:,} rows here, and {name} has more. Upload a part of it."
    return Preview(None, DataError(problem), found.layout), messages


def likely_columns(table: Table, served: Explainer) -> ChosenColumns:
    """Texts go by their column's name or else their length, and true answers by being the model's own classes.

    Where several columns hold those and no name tells which is the truth, the visitor has to choose.
    """
    sample, stored = table.slice(0, _SAMPLE_ROWS), served.contents.info.columns
    names = [name for name in table.column_names if not name.startswith("knn_")] or table.column_names
    prose = {
        name: [text for cell in sample.shown(name) if (text := _LINK.sub("", cell or "").strip())] for name in names
    }
    longest = max(names, key=lambda name: sum(map(len, prose[name])))
    filled = [name for name in names if 2 * len(prose[name]) >= len(prose[longest])]
    text = _named(filled, [stored.text, *_TEXT_NAMES]) or longest
    pair = _named(names, [stored.text_pair, *_PAIR_NAMES]) if stored.text_pair else None
    if stored.text_pair and pair is None:
        wordy = [name for name in filled if 2 * sum(" " in cell for cell in prose[name]) > len(prose[name])]
        text, pair = wordy if len(wordy) == 2 else (text, None)
    # A column of a model's answers would pass for the truth, and hide the errors.
    others = [name for name in names if name not in (text, pair) and not _OF_A_MODEL.search(fold(name))]
    golds = [name for name in others if _is_gold(sample, name, served)]
    # Any column of numbers would do for a regression or a single output, so there only its name can tell.
    is_telling = served.encoder.head.kind != "regression" and len(served.encoder.head.names) > 1
    golds = [name for name in golds if _OF_THE_TRUTH.search(fold(name))] or (golds if is_telling else [])
    golds = with_outputs(sample, served).column_names[len(sample.column_names) :] or golds
    return ChosenColumns(text=text, pair=pair, gold=golds[0] if len(golds) == 1 else None)


def with_outputs(table: Table, served: Explainer) -> Table:
    """Where each output of a multi-label model has a column of zeros and ones, a further column joins them."""
    head = served.encoder.head
    if head.kind == "sigmoid" and len(head.names) > 1 and not table.has(name := " + ".join(head.names)):
        with suppress(DataError):
            rows = zip(table.one_hot(name, head.names), *map(table.shown, head.names), strict=True)
            return table.with_columns({name: [labels if any(cells) else None for labels, *cells in rows]})
    return table


def likely_reasons(table: Table, served: Explainer) -> str | None:
    return _named(table.column_names, [*served.contents.label_sets, *_REASON_NAMES])


def _is_gold(table: Table, column: str, served: Explainer) -> bool:
    if (head := served.encoder.head).kind != "generation":
        with suppress(DataError):  # Any tolerance will do, since no row is judged.
            return any(GoldLabels(column, head, tolerance=0 if head.kind == "regression" else None).read(table))
    return False


def _named(names: Sequence[str], likely: Sequence[str]) -> str | None:
    return next((name for wanted in likely for name in names if fold(name) == fold(wanted)), None)
