"""One spelling for each label."""

import logging
import re
from collections.abc import Iterable, Sequence

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables.columns import listing
from knn_pipeline.tables.label_cells import likely_separator
from knn_pipeline.tables.table import Table
from knn_pipeline.tables.text import clean_name, fold

logger = logging.getLogger(__name__)


class LabelMerger:
    """Merges labels that `fold` finds equal into the `known` or the first-seen spelling.

    A whole number also joins a known label of the same value, since a column with a blank turns 1 into 1.0.
    """

    def __init__(self, column: str, known: Iterable[str] = ()) -> None:
        self.column = column
        self._seen = {label: label for label in known}
        self._known = set(self._seen)
        self._spellings = {fold(label): label for label in reversed(self._seen)}
        self._numbers = {_whole(key): label for key, label in self._spellings.items()}
        self._merged: list[str] = []

    def __call__(self, rows: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
        """Each row's labels in their merged spelling, without repeats."""
        return [tuple(dict.fromkeys(filter(None, map(self._merge, labels)))) for labels in rows]

    def canonical(self, label: str) -> str:
        """The spelling in use for `label`. An unseen label comes back trimmed, and is not remembered."""
        return self._seen.get(label) or self._find(label) or clean_name(label)

    def check_unsplit(self) -> None:
        """Refuse new labels that seem to be several each, where no separator was named."""
        if found := likely_separator(self._spellings.values(), self._known):
            separator, label = found
            raise DataError(
                f"In column {self.column!r}, {label!r:.80} seems to be several labels with {separator!r} between them. "
                f"Set label_separator={separator!r} (--label-separator {separator!r}), or 'none' if it is one label."
            )

    def notify(self) -> None:
        """Log one notice of the spellings merged since the last one, if there are any."""
        if self._merged:
            changes = listing([f"{label!r} → {self._seen[label]!r}" for label in self._merged], most=5, quote=False)
            logger.warning("Merged labels of %r that differ only in how they are typed: %s.", self.column, changes)
            self._merged.clear()

    def _find(self, label: str) -> str | None:
        key, spaced = fold(label), fold(label.replace("\u200b", " "))  # A zero-width space may stand for a space.
        return self._spellings.get(key) or self._spellings.get(spaced) or self._numbers.get(_whole(key))

    def _merge(self, label: str) -> str:
        if label not in self._seen:
            self._seen[label] = self._spellings.setdefault(fold(label), self.canonical(label))
            if self._seen[label] != label:
                self._merged.append(label)
            if len(self._spellings) > limits.MAX_LABELS:
                raise DataError(
                    f"A label set may have {limits.MAX_LABELS:,} labels, but column {self.column!r} has more. "
                    "If it holds ids or free text, name another with label_columns= (--label-column)."
                )
        return self._seen[label]


def check_row_sizes(table: Table, column: str, rows: Iterable[tuple[int, Sequence[str]]]) -> None:
    """Refuse a row with too many labels. `rows` holds positions in `table`, each with its labels."""
    for position, labels in rows:
        if len(labels) > limits.MAX_LABELS_PER_ROW:
            raise DataError(
                f"{table.name}, row {table.row_number(position)}: a row may have {limits.MAX_LABELS_PER_ROW} labels in "
                f"{column!r}, and this one has {len(labels):,}. Check the column and --label-separator."
            )


def _whole(key: str) -> str:
    return number[1] if (number := re.fullmatch(r"(-?\d+)\.0+", key)) else key
