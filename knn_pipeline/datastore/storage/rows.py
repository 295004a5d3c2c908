"""The stored rows: their table, their identities, and the model's answers to a sample of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from knn_pipeline.datastore.search.identity import RowIdentity, text_hashes
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Simulator
from knn_pipeline.scoring.vote import Ids, ranges
from knn_pipeline.types import TextInput

TEXT, TEXT_PAIR = "text", "text_pair"
SPANS = pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "label": pa.string()}))


def model_labelled_column(label_set: str) -> str:
    """The column that is true where a row's label is a suggestion that nobody has confirmed."""
    return f"{label_set}_model_labelled"


def defining_column(label_set: str) -> str:
    """In a label set that started from names, the column that is true where a row is a name or a description."""
    return f"{label_set}_definition"


def spans_column(label_set: str) -> str:
    """The column of `SPANS` that says where in its text a row holds each label."""
    return f"{label_set}_spans"


def label_cells(rows: Sequence[Sequence[str]]) -> pa.Array:
    """A label set's column: strings, or lists of them if some row has several labels."""
    if any(len(row) > 1 for row in rows):
        return pa.array([row or None for row in rows], pa.list_(pa.string()))
    return pa.array([row[0] if row else None for row in rows], pa.string())


@dataclass(frozen=True, eq=False)
class Answers:
    """What the model said of each row: a position in `names`, or −1 where it was not asked."""

    names: tuple[str, ...]
    ids: Ids

    def encode(self, answers: Sequence[str]) -> Ids:
        """Ids for new answers. One that no stored row got has the id `len(names)`."""
        position = {name: answer for answer, name in enumerate(self.names)}
        return np.array([position.get(answer, len(self.names)) for answer in answers], np.int64)

    def updated(self, rows: Ids, answers: Sequence[str]) -> "Answers":
        grown = Answers(tuple(dict.fromkeys([*self.names, *answers])), self.ids.copy())
        grown.ids[rows] = grown.encode(answers)
        return grown

    def select(self, rows: Ids) -> "Answers":
        """These rows' answers. Names that no such row has go, since a generated answer may repeat its row's text."""
        ids = self.ids[rows]
        used = np.unique(ids[ids >= 0])
        return Answers(tuple(self.names[i] for i in used), np.where(ids >= 0, np.searchsorted(used, ids), -1))

    def simulator(self, labels: Labels, rows: Ids) -> Simulator | None:
        """Fitted on those of the labelled `rows` whose answer is known."""
        rows = rows[self.ids[rows] >= 0]
        return Simulator.fit(labels.ids[rows], self.ids[rows], len(labels.names)) if len(rows) else None


@dataclass(frozen=True, eq=False)
class Rows:
    """The package passes rows around as positions. Users see `ids`, which stay as they are when other rows go.

    Attributes:
        table: `text`, perhaps `text_pair`, a column per label set, the kept columns, and columns about the labels.
        ids: Each row's id, in rising order.
        next_id: The id of the next row to be added. That of a removed row is never given again.
    """

    table: pa.Table
    identity: RowIdentity
    answers: Answers
    ids: Ids
    next_id: int

    @classmethod
    def unanswered(cls, table: pa.Table, identity: RowIdentity) -> "Rows":
        count = len(identity)
        return cls(table, identity, Answers((), np.full(count, -1)), np.arange(count), count)

    def unasked(self) -> "Rows":
        """The same rows, for another model."""
        return replace(self, answers=Answers((), np.full(len(self), -1)))

    def without(self, rows: Ids) -> "Rows":
        keep = np.ones(len(self), bool)
        keep[rows] = False
        kept = np.flatnonzero(keep)
        return Rows(
            self.table.filter(keep), self.identity[kept], self.answers.select(kept), self.ids[kept], self.next_id
        )

    def table_with_ids(self) -> pa.Table:
        """`table`, after a column "row_id" if any row was ever removed. Underscores keep it from a kept column."""
        name = "row_id"
        while name in self.table.column_names:
            name = f"_{name}"
        return self.table if self.next_id == len(self) else self.table.add_column(0, name, pa.array(self.ids))

    def positions(self, ids: Ids) -> Ids:
        """The rows that have these ids, with −1 for an id that none has."""
        places = np.minimum(np.searchsorted(self.ids, ids), len(self) - 1)
        return np.where(self.ids[places] == ids, places, -1)

    def ids_with_text(self, inputs: Sequence[TextInput]) -> list[list[int]]:
        """For each input, the ids of the rows that have its very text."""
        return [self.ids[self.identity.texts == text].tolist() for text in text_hashes(inputs)]

    def model_labelled(self, label_set: str) -> NDArray[np.bool_]:
        """Which rows' labels in this set are suggestions that nobody has confirmed."""
        return self._marks(model_labelled_column(label_set))

    def with_column(self, name: str, cells: pa.Array) -> "Rows":
        return replace(self, table=self.table.set_column(self.table.column_names.index(name), name, cells))

    def _marks(self, name: str) -> NDArray[np.bool_]:
        if name not in self.table.column_names or not pa.types.is_boolean(self.table[name].type):
            return np.zeros(len(self), bool)
        return np.asarray(self.table[name].fill_null(False).to_numpy(), bool)

    def __len__(self) -> int:
        return len(self.identity)

    @cached_property
    def _batches(self) -> tuple[list[pa.RecordBatch], Ids]:
        batches = self.table.to_batches()
        return batches, np.cumsum([0, *map(len, batches)])

    def take(self, rows: Ids, columns: Sequence[str]) -> list[dict[str, Any]]:
        """These rows as dicts. Each batch is asked apart, as `Table.take` would first copy them all into one."""
        batches, starts = self._batches
        batch_of = np.searchsorted(starts, rows, side="right") - 1
        records: list[dict[str, Any]] = [{}] * len(rows)
        for batch in np.unique(batch_of):
            positions = np.flatnonzero(batch_of == batch)
            taken = batches[batch].select(columns).take(_to_arrow(rows[positions] - starts[batch])).to_pylist()
            for position, record in zip(positions.tolist(), taken, strict=True):
                records[position] = record
        return records

    @cached_property
    def text_columns(self) -> list[str]:
        return [name for name in (TEXT, TEXT_PAIR) if name in self.table.column_names]

    def spread(self, count: int) -> Ids:
        """At most `count` rows, evenly spaced."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(np.int64))

    def inputs(self, rows: Ids) -> list[TextInput]:
        return [TextInput(**record) for record in self.take(rows, self.text_columns)]

    def labels(self, column: str) -> Labels:
        """A column of strings, or of lists of strings, with its names in sorted order."""
        cells = self.table[column]
        values, sizes = cells.drop_null(), _from_arrow(cells.is_valid())
        if pa.types.is_list(cells.type):
            sizes[sizes > 0] = _from_arrow(pc.list_value_length(values))
            values = pc.list_flatten(values)
        names = pc.unique(values).sort()
        ids = np.full((len(self), max(1, int(sizes.max()))), -1)
        positions = _from_arrow(pc.index_in(values, value_set=names))
        ids[np.repeat(np.arange(len(self)), sizes), ranges(np.zeros_like(sizes), sizes)] = positions
        labels = Labels(tuple(names.to_pylist()), ids)
        if (spans := self.spans(column)) is not None:
            start, end, label = pc.list_flatten(spans).flatten()
            parts = pc.list_parent_indices(spans), start, end, pc.index_in(label, value_set=names)
            labels = replace(labels, spans=np.stack([_from_arrow(part.fill_null(-1)) for part in parts], axis=1))
        if not (guessed := self.model_labelled(column)).any():
            return labels
        from_names = defining_column(column) in self.table.column_names
        defining = guessed & self._marks(defining_column(column)) if from_names else None
        return replace(labels, guessed=guessed, defining=defining)

    def spans(self, label_set: str) -> pa.ChunkedArray | None:
        name = spans_column(label_set)
        return self.table[name] if name in self.table.column_names and self.table[name].type == SPANS else None


# pyarrow's own conversions import pandas, which would add a third of a second to the first answer.
def _to_arrow(numbers: Ids) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers.astype(np.int64))])


def _from_arrow(numbers: pa.ChunkedArray) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *map(np.from_dlpack, numbers.cast(pa.int64()).chunks)])
