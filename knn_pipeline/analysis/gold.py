"""A table's gold column, read in the terms of a model's head."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from knn_pipeline.errors import Advised, DataError, KnnPipelineError
from knn_pipeline.scoring.heads import Answer, Head, default_tolerance
from knn_pipeline.tables.cells import cell_text
from knn_pipeline.tables.labels import items_of
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels, listing
from knn_pipeline.types import check_number

logger = logging.getLogger(__name__)

_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")


class GoldLabels:
    """Reads a gold column, batch by batch, and judges predictions by it. A blank cell is unlabelled.

    Where several people answered, the majority is the gold, and a tie is unlabelled.

    A softmax takes its classes' names. A multi-label head takes a list of them, which may be empty, or a list of 0
    and 1 by position. A single output takes 1 or 0, a regression numbers, and a model that generates any text.

    Args:
        label_map: From gold values to the model's names for them, or to None for a value that means unlabelled.
        tolerance: How far a regression may be from gold and still be right. By default, half the standard deviation of
            the gold values that it is first given, which a notice then gives.
    """

    def __init__(
        self, column: str, head: Head, label_map: Mapping[Any, Any] | None = None, *, tolerance: float | None = None
    ) -> None:
        if tolerance is not None and head.kind != "regression":
            raise KnnPipelineError(
                "tolerance= (--tolerance) is for a regression model, and this is not one. Leave it out."
            )
        check_number("tolerance", tolerance, least=0)
        self.column, self.head, self.tolerance = column, head, tolerance
        self._spellings = _spellings(head)
        self._spelt = KnownLabels(self._spellings)
        self._mapped = {str(value): self._target(value, name) for value, name in (label_map or {}).items()}
        self._mapped_values = KnownLabels(self._mapped)

    def read(self, table: Table) -> list[Answer | None]:
        """Each row's gold answer in the model's spelling, or None where it has none."""
        if self.needs_tolerance:
            self.choose_tolerance([table])
        return list(self._answers(table))

    @property
    def needs_tolerance(self) -> bool:
        return self.head.kind == "regression" and self.tolerance is None

    def choose_tolerance(self, tables: Iterable[Table]) -> None:
        """Take the default tolerance from a whole table, where `read` would see only its first batch."""
        values = [row for table in tables for row in self._answers(table) if row is not None]
        if not values:
            return
        if not (tolerance := default_tolerance(values)):
            raise DataError(
                f"The gold values of {self.column!r} are all alike, so they give no scale for errors.",
                "Say how far a prediction may be from gold and still be right, with tolerance= (--tolerance).",
                "tolerance",
            )
        self.tolerance = tolerance
        logger.warning(
            Advised(
                f"A prediction counts as wrong when it is over {tolerance} from the true value, which is half the "
                f"standard deviation of the {len(values):,} true values.",
                "Choose another distance with tolerance= (--tolerance).",
                "tolerance",
            )
        )

    def _answers(self, table: Table) -> Iterator[Answer | None]:
        for i, (cell, values) in enumerate(zip(table.values(self.column), self._values(table), strict=True)):
            try:
                yield self._answer(cell, values)
            except DataError as error:
                raise DataError(Advised.of(error, f"{table.name}, row {table.row_number(i)}: ")) from None

    def unmatched(self, table: Table) -> list[str]:
        """The distinct gold values that `read` would refuse for matching no class, in the order of their rows."""
        values = dict.fromkeys(value for row in self._values(table) for value in row or ())
        return [value for value in values if self._mapped_values.find(value) is None and self._classes(value) is None]

    def _values(self, table: Table) -> Sequence[tuple[str, ...] | None]:
        if self.head.kind == "regression":
            return [None] * len(table)
        several = self.head.kind == "sigmoid" and len(self.head.names) > 1
        return table.answers(self.column, classes=self.head.names or None, several=several)

    def _answer(self, cell: object, values: tuple[str, ...] | None) -> Answer | None:
        head = self.head
        if head.kind == "regression":
            items = items_of(cell)
            return self._numbers(items or [cell]) if items or (items is None and cell_text(cell)) else None
        if not values:
            return values if head.kind == "sigmoid" else None
        found = [answer for value in values if (answer := self._match(value)) is not None]
        names = dict.fromkeys(name for answer in found for name in answer)
        if head.kind == "sigmoid" and found:
            return tuple(name for name in head.names if name in names)
        return tuple(names) or None

    def _match(self, value: str) -> tuple[str, ...] | None:
        if (key := self._mapped_values.find(value)) is not None:
            return self._mapped[key]
        if (found := self._classes(value)) is not None:
            return found
        value, single = value[:60], self.head.kind == "sigmoid" and len(self.head.names) == 1
        expected = "1 or 0, as a single output needs" if single else f"the model's labels ({listing(self.head.names)})"
        target = "1" if single else "LABEL"
        raise DataError(
            f"the gold label {value!r} is none of {expected}.",
            f"Match each value with label_map={{{value!r}: {target!r}}} (--label-map {f'{value}={target}'!r}), "
            "or with nothing after the '=' if it means unlabelled.",
            "label_map",
        )

    def _classes(self, value: str) -> tuple[str, ...] | None:
        """A multi-label head's value may be several of its labels, with any usual separator."""
        if (found := self._known(value)) is not None or self.head.kind != "sigmoid":
            return found
        parts = [self._known(part.strip("[] ")) for part in re.split(r"[;,|+#]", value)]
        return None if None in parts else tuple(name for part in parts for name in part or ())

    def _known(self, value: str) -> tuple[str, ...] | None:
        if self.head.kind in ("generation", "regression") or value in self.head.names:
            return (value,)
        return None if (key := self._spelt.find(value)) is None else self._spellings[key]

    def _target(self, value: Any, name: Any) -> tuple[str, ...] | None:
        if name is None or name == "":
            return None
        if (found := self._known(str(name))) is None:
            raise DataError(
                f"label_map= (--label-map) goes from a gold value to one of the model's labels "
                f"({listing(self.head.names)}), but {value!r} goes to {name!r}."
            )
        return found

    def _numbers(self, cell: list[Any]) -> Answer | None:
        mapped = [(item,) if (key := self._mapped_values.find(item)) is None else self._mapped[key] for item in cell]
        if not mapped or None in mapped:
            return None
        try:
            numbers = tuple(float(item[0]) for item in mapped if item)
        except (TypeError, ValueError):
            numbers = ()
        if (count := len(self.head.names)) != len(numbers) or not all(map(math.isfinite, numbers)):
            wanted = "a number" if count == 1 else f"a list of {count} numbers"
            raise DataError(
                f"expected {wanted} as gold, since the model is a regression, but got {str(cell)[1:-1][:60]}.",
                "Choose another gold_column= (--gold-column), or give values their numbers in label_map= "
                "(--label-map).",
                "gold_column",
            )
        return numbers


def gold_labels(
    column: str | None, head: Head, label_map: Mapping[Any, Any] | None = None, *, tolerance: float | None = None
) -> GoldLabels | None:
    """None without a column, in which case the options for gold are refused."""
    if column is not None:
        return GoldLabels(column, head, label_map, tolerance=tolerance)
    if label_map or tolerance is not None:
        option = "label_map= (--label-map)" if label_map else "tolerance= (--tolerance)"
        raise KnnPipelineError(f"{option} applies to gold labels. Add gold_column= (--gold-column).")
    return None


def _spellings(head: Head) -> dict[str, tuple[str, ...]]:
    spellings: dict[str, tuple[str, ...]] = {name: (name,) for name in head.names}
    if head.kind == "sigmoid" and len(head.names) == 1:
        return spellings | dict.fromkeys(_YES, head.names) | dict.fromkeys((*_NO, head.name(())), ())
    # Only LABEL_0 and its like may be written as numbers. A table may number named classes otherwise than the model.
    return {str(i): (name,) for i, name in enumerate(head.names) if name == f"LABEL_{i}"} | spellings
