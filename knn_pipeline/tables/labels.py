"""One spelling for each label."""

import logging
from collections.abc import Iterable, Sequence

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables.columns import listing
from knn_pipeline.tables.label_cells import likely_separator
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels, clean_name

logger = logging.getLogger(__name__)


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

    def canonical(self, label: str) -> str:
        """The spelling in use for `label`. An unseen label comes back trimmed, and is not remembered."""
        return self._lookup.find(label) or clean_name(label)

    def check_unsplit(self) -> None:
        """Refuse new labels that seem to be several each, where no separator was named."""
        if found := likely_separator(self._labels, self._known):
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

    def _merge(self, label: str) -> str:
        if label not in self._seen:
            spelling = self._seen[label] = self.canonical(label)
            self._lookup.add(spelling)
            self._labels[spelling] = None
            if spelling != label:
                self._merged.append(label)
            if len(self._labels) > limits.MAX_LABELS:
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
