"""One pass over a table: each batch's inputs, the model's answers, their gold labels and their reasons."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.analysis.report.predicted_rows import PredictedRows
from knn_pipeline.building.reading import TableBatch, overridden, read_batches
from knn_pipeline.encoder import Encoded
from knn_pipeline.explaining.explainer import WINDOW, Explainer, Options
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.progress import progress
from knn_pipeline.scoring.heads import Answer
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.search.keys import Vectors
from knn_pipeline.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.storage.manifest import Columns
from knn_pipeline.tables import Data, Table, TableSource, iter_table, read_table
from knn_pipeline.voting.row_votes import Votes

_LEAST_TO_DECIDE = 0.2


@dataclass(frozen=True, eq=False)
class Reasons:
    """One label set's explanations of a batch. Without a `weighing`, the vote on the whole text stands for presence."""

    contents: DatastoreContents
    label_set: LabelSet
    keys: Vectors
    votes: Votes
    weighing: Weighing | None

    @cached_property
    def presence(self) -> Floats:
        """(n, labels): that of the null label, and of the reasons that the pipeline would list."""
        if (weighing := self.weighing) is None:
            return self.votes.probabilities
        counted = weighing.listed | (np.arange(weighing.presence.shape[1]) == weighing.null)
        return np.where(counted & self.votes.probabilities.any(axis=1, keepdims=True), weighing.presence, 0)

    @cached_property
    def effects(self) -> Floats:
        if self.weighing is None:
            return np.zeros(self.presence.shape)
        return np.where(self.weighing.listed, self.weighing.effects, 0)

    @cached_property
    def decided_by(self) -> Ids:
        """Each input's first reason if that speaks for the prediction and may well be there, and otherwise −1."""
        if self.weighing is None or not self.weighing.beats_chance:
            return np.full(len(self.keys), -1)
        cells = np.arange(len(self.keys)), self.weighing.first
        return np.where((self.effects[cells] > 0) & (self.presence[cells] >= _LEAST_TO_DECIDE), cells[1], -1)


def is_stream(data: Data) -> bool:
    """Whether the rows can be read only once."""
    source = data.source if isinstance(data, TableSource) else data
    if isinstance(source, str | os.PathLike):
        return source == "-" or (os.path.exists(source) and Path(source).is_fifo())  # noqa: PTH110 (Path's may raise)
    return isinstance(data, Iterator)


def settle_tolerance(gold: GoldLabels | None, data: Data, columns: Columns, required: Sequence[str]) -> Data:
    """Give a regression its default tolerance, from the whole gold column, and return the table to read from now on.

    That takes a reading of its own, so a table that can be read only once is kept in memory.
    """
    if gold is None or gold.head.kind != "regression" or gold.tolerance is not None:
        return data
    optional = [name for name in (columns.text, columns.text_pair, columns.group) if name]
    if is_stream(data):
        data = read_table(data, columns=required, optional=optional)
    name, cells, numbers = "", list[object](), list[int]()
    for table in iter_table(data, columns=required, optional=optional):
        name = table.name
        cells += table.values(gold.column)
        numbers += map(table.row_number, range(len(table)))
    gold.read(Table.from_cells({gold.column: cells}, name=name, row_numbers=numbers))
    return data


class Reader:
    """Reads a table as the datastore's own was read, unless other columns are named.

    Attributes:
        columns: Those that are read.
        name: What messages call the table, once it has been read.
        table_rows: The rows read so far, with a text or without.
        truncated: The inputs so far that were cut to the model's length.
    """

    def __init__(
        self,
        explainer: Explainer,
        options: Options,
        gold: GoldLabels | None,
        slice_columns: Sequence[str] = (),
        **columns: str | None,
    ) -> None:
        self.contents = explainer.contents
        self.label_sets = self.contents.choose(options.label_sets)
        self.weighs = options.evidence != "none" and explainer.encoder.head.kind != "generation"
        self.name, self.table_rows, self.truncated = "the table", 0, 0
        self._explainer, self._options, self._gold, self._slices = explainer, options, gold, slice_columns
        self.columns, required = overridden(self.contents.info.columns, **columns)
        self._required = [*required, *([gold.column] if gold else []), *slice_columns]

    def read(self, data: Data) -> Iterator[tuple[PredictedRows, list[Reasons]]]:
        """Stored rows that are an input's near-copies, or of its group, do not vote on it."""
        data = settle_tolerance(self._gold, data, self.columns, self._required)
        with progress("Explaining") as advance:
            for rows in read_batches(data, self.columns, required=self._required, batch_rows=WINDOW):
                self.name, self.table_rows = rows.table.name, self.table_rows + len(rows.table)
                # First, so that a label that does not match is refused before its rows are encoded.
                gold = self._gold.read(rows.table) if self._gold else [None] * len(rows.table)
                if rows.inputs:
                    yield self._explain(rows, [gold[position] for position in rows.positions])
                advance(len(rows.table))

    def _explain(self, rows: TableBatch, gold: Sequence[Answer | None]) -> tuple[PredictedRows, list[Reasons]]:
        explainer, chosen, own = self._explainer, self.label_sets, rows.identity
        precision, size = self._options.precision, self._options.batch_size
        encoded = explainer.encode(rows.inputs, chosen, precision=precision, batch_size=size)
        self.truncated += int(encoded.truncated.sum())
        weighings = {}
        if self.weighs:
            weighings = explainer.weigh(rows.inputs, encoded, chosen, own=own, precision=precision, batch_size=size)
        return self._predicted(rows, gold, encoded), [
            Reasons(
                self.contents,
                one,
                one.index.keys_of(encoded.vectors),
                explainer.vote(one, encoded, own=own),
                weighings.get(one.name),
            )
            for one in chosen
        ]

    def _predicted(self, rows: TableBatch, gold: Sequence[Answer | None], encoded: Encoded) -> PredictedRows:
        head = self._explainer.encoder.head
        # The gold labels may be another model's, of which only the reasons are asked here.
        judged = gold if self._gold and self._gold.head == head else [None] * len(gold)
        predictions = head.predictions(encoded)
        errors = predictions.errors(judged, self._gold.tolerance if self._gold else None)
        slices = {column: rows.labels(column, None) for column in self._slices}
        return replace(PredictedRows.of(rows, predictions, gold, errors), slices=slices, records=self._records(rows))

    def _records(self, rows: TableBatch) -> list[dict[str, object]]:
        """Under the datastore's own column names, so that `add` needs no options."""
        stored, table, group = self.contents.info.columns, rows.table, self.columns.group
        others = {name: table.values(name) for name in stored.fields if table.has(name)}
        if stored.group and group and table.has(group):
            others[stored.group] = table.texts(group)
        return [
            {
                stored.text: text,
                **({stored.text_pair: pair} if stored.text_pair else {}),
                **{name: cells[position] for name, cells in others.items()},
            }
            for position, (text, pair) in zip(rows.positions, rows.inputs, strict=True)
        ]
