"""The one pass over a table, which every verb consumes: batches of rows, with what the model and a datastore say."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from knn_pipeline.analysis.gold import gold_labels
from knn_pipeline.datastore.building.models import check_asking, load_new_model
from knn_pipeline.datastore.building.sources import TableBatch, columns_of, read_batches
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.datastore.voting.row_votes import Votes
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.example import example_for
from knn_pipeline.explaining.explainer import WINDOW, Explainer, ModelPass
from knn_pipeline.explaining.predictions import Targets
from knn_pipeline.explaining.results import Result
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.models.interface import Encoded, Encoder
from knn_pipeline.models.windows import reading
from knn_pipeline.options import Asking, Location, NewModel, PipelineOptions, StoredModel, options_of
from knn_pipeline.progress import progress
from knn_pipeline.scoring.heads import Answer, Head, Predictions
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.tables.reader import Data, iter_table, read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.text import KnownLabels
from knn_pipeline.types import Precision, Representation, TextInput

_PROBE_ROWS = 64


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
        """Each input's first reason of `because`, or −1."""
        return np.full(len(self.keys), -1) if self.weighing is None else self.weighing.decided_by


@dataclass(frozen=True, eq=False)
class Batch(TableBatch):
    """Some inputs of a table. Everything here has one entry for each input, and is worked out when first asked for.

    Attributes:
        places: Where the inputs stand among all the table's inputs, from 0.
        gold: None where it is not known.
    """

    places: Ids
    gold: Sequence[Answer | None]
    stream: "TableStream"

    @cached_property
    def rows(self) -> list[int]:
        """The numbers by which a person finds the inputs in the table."""
        return [self.table.row_number(position) for position in self.positions]

    @cached_property
    def encoded(self) -> Encoded:
        """The model's outputs, with the vectors that the stream was asked for."""
        return self._model_pass.encoded if self.stream.explainer else self.stream.encode(self.inputs)

    @cached_property
    def predictions(self) -> Predictions:
        return self.stream.predictions(self.encoded)

    @property
    def targets(self) -> Targets:
        """The output that is explained for each input."""
        return self._model_pass.targets

    @cached_property
    def errors(self) -> Floats:
        """1 where the model is wrong, 0 where it is right, and NaN without gold."""
        return self.predictions.errors(self.gold, self.stream.gold.tolerance if self.stream.gold else None)

    @cached_property
    def wrong(self) -> NDArray[np.bool_]:
        return np.asarray(self.errors == 1)

    @cached_property
    def results(self) -> list[Result]:
        """What the pipeline gives for each input."""
        assert self.stream.explainer is not None
        return self.stream.explainer.results(self._model_pass, self.stream.options) if self.inputs else []

    @cached_property
    def reasons(self) -> list[Reasons]:
        """By label set, to be counted. Unlike in `results`, an input's stored near-copies and group do not vote."""
        if (explainer := self.stream.explainer) is None:
            return []
        run, options = self._model_pass, self.stream.options
        return [
            Reasons(
                explainer.contents if run.contents is None else run.contents,
                one,
                one.index.keys_of(run.encoded.vectors),
                explainer.vote(
                    one, run.encoded, leave_out=self.identity, k=options["k"], temperature=options["temperature"]
                ),
                explainer.weighing(one, run, leave_out=self.identity),
            )
            for one in run.label_sets
        ]

    def results_by_row(self) -> list[tuple[TextInput, Result] | None]:
        """For each row of `table`, its input and result, or None if it has no text."""
        explained = dict(zip(self.positions, zip(self.inputs, self.results, strict=True), strict=True))
        return [explained.get(position) for position in range(len(self.table))]

    @cached_property
    def gold_names(self) -> list[str | None]:
        """Where several classes count as right and the model gave one of them, that one."""
        head, said = self.predictions.head, self.predictions.names
        return [
            None if gold is None else head.name(gold) if wrong or head.kind == "regression" else name
            for gold, wrong, name in zip(self.gold, self.wrong, said, strict=True)
        ]

    @cached_property
    def misses(self) -> Floats:
        """For a regression, each prediction less its gold value, at the output where they differ most."""
        pairs = zip(self.predictions.answers, self.gold, strict=True)
        return np.array([max(np.subtract(said, gold), key=abs) if gold else np.nan for said, gold in pairs])

    @cached_property
    def _model_pass(self) -> ModelPass:
        assert self.stream.explainer is not None
        return self.stream.explainer.run(self.inputs, self.stream.options, also=self.stream.vectors)


class TableStream:
    """A table as `Batch`es. Only the batch at hand is in memory, and the model runs over it once.

    Args:
        data: A table, or what `read_all` made of one.
        model: An explainer, whose datastore says how to read the table. A model alone gives no reasons or results.
        options: A verb's options. Those for columns, for gold labels and for explaining apply here.
        required: Further columns that the table must have. `optional` ones are read if it has them.
        vectors: Representations for `Batch.encoded` to hold, besides those that the datastore needs.
        batch_rows: The most rows of a batch.

    Attributes:
        target: The output that the options name, as the model spells it.
        head: The model's head, as far as it is judged. Of a sigmoid head with a `target`, that is the one output.
        name: What messages call the table, once reading has begun.
        rows_without_text: How many of the rows so far had none.
    """

    def __init__(
        self,
        data: Data | TableBatch,
        model: Explainer | Encoder,
        options: Mapping[str, Any],
        *,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        vectors: Sequence[Representation] = (),
        batch_rows: int | None = None,
    ) -> None:
        self.options = options_of(PipelineOptions, options)
        lengths = self.options["long_text"], self.options["max_length"]
        self.explainer = model.reading(*lengths) if isinstance(model, Explainer) else None
        encoder = self.explainer.encoder if self.explainer else reading(cast(Encoder, model), *lengths)
        self.encoder = encoder.looking_for(self.options["target"])
        self.label_sets = self.explainer.choose(self.options["label_sets"]) if self.explainer else []
        store = self.explainer.datastore if self.explainer else None
        column, head = options.get("gold_column"), self.encoder.head
        self.target = asked = self.options["target"]
        if asked is not None and head.names:  # Without fixed outputs, any text is a target.
            self.target = KnownLabels(head.names).find(str(asked))
        if asked is not None and self.target is None:
            raise ModelError(f"Expected target= (--target) to be one of {head.names!r:.600}, and got {asked!r}.")
        self.head = Head("sigmoid", (self.target,)) if self.target and head.kind == "sigmoid" else head
        self.gold = gold_labels(column, head, options.get("label_map"), tolerance=options.get("tolerance"))
        self.columns, named = columns_of(options, None if store is None else store.contents.info.columns)
        self.name, self.rows_without_text, self.vectors = "the table", 0, vectors
        self._data, self._required, self._optional = data, [*named, *required], optional
        self._batch_rows = batch_rows or WINDOW
        self._activity = "Explaining" if self.explainer else "Running the model"
        self._precision: Precision | None = None

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch in self.every_row() if batch.inputs)

    def every_row(self) -> Iterator[Batch]:
        """Also the batches in which no row has a text, for a consumer that writes the table out again."""
        if isinstance(self._data, TableBatch):
            yield from self._in_order(self._data, np.arange(len(self._data.inputs)))
            return
        self.check_gold(first_batch=False)
        done, self.rows_without_text = 0, 0
        wanted: dict[str, Any] = {"required": self._required, "optional": self._optional}
        if not can_be_read_only_once(self._data):  # Only a model that is paid by the call looks at these texts.
            self._expect(one for rows in read_batches(self._data, self.columns) for one in rows.inputs)
        with progress(self._activity) as advance:
            for rows in read_batches(self._data, self.columns, **wanted, batch_rows=self._batch_rows):
                self.name, rows = rows.table.name, answered(rows, self.encoder)
                self.rows_without_text += len(rows.table) - len(rows.inputs)
                places, done = done + np.arange(len(rows.inputs)), done + len(rows.inputs)
                yield Batch(rows.table, rows.positions, rows.inputs, rows.identity, places, self._gold_of(rows), self)
                advance(len(rows.table))

    def shuffled(self, most: int | None = None) -> Iterator[Batch]:
        """The rows of `read_all` in the order of `shuffle`, or the first `most` of them."""
        assert isinstance(self._data, TableBatch)
        return self._in_order(self._data, shuffle(self._data)[:most])

    def check_gold(self, *, first_batch: bool = True) -> None:
        """Read gold ahead of the model: all of it for a regression's default tolerance, or else the `first_batch`."""
        if self.gold is None or isinstance(self._data, TableBatch):
            return
        wanted: dict[str, Any] = {"columns": self._required, "optional": [self.columns.text]}
        if self.gold.needs_tolerance:
            if can_be_read_only_once(self._data):
                self._data = read_table(self._data, **wanted)
            self.gold.choose_tolerance(iter_table(self._data, **wanted))
        elif first_batch:
            self.gold.read(next(iter_table(self._data, **wanted, batch_rows=self._batch_rows)))

    def encode(self, inputs: Sequence[TextInput]) -> Encoded:
        """Run a model that has no datastore. The first inputs decide whether "fast" keeps its vectors' neighbours."""
        if not self.vectors:
            return self.encoder.predict(inputs, batch_size=self.options["batch_size"])
        if self._precision is None:
            self._precision = self.encoder.resolve_precision(
                self.options["precision"], inputs[:_PROBE_ROWS], self.vectors
            )
        return self.encoder.encode(
            inputs, self.vectors, precision=self._precision, batch_size=self.options["batch_size"]
        )

    def predictions(self, encoded: Encoded) -> Predictions:
        """The answers that are judged: for a sigmoid head those above `threshold`, and only the `target` if given."""
        if self.head.kind != "sigmoid" or encoded.logits is None:
            return self.encoder.predictions(encoded)
        outputs = [self.encoder.head.names.index(name) for name in self.head.names]
        return self.head.from_logits(encoded.logits[:, outputs] - logit(self.options["threshold"]))

    def _expect(self, inputs: Iterable[TextInput]) -> None:
        self.encoder.expect(inputs, passages=self.explainer is not None and self.options["evidence"] != "none")

    def _in_order(self, whole: TableBatch, order: Ids) -> Iterator[Batch]:
        self.name, self.rows_without_text = whole.table.name, len(whole.table) - len(whole.inputs)
        gold = self._gold_of(whole)
        self._expect(whole.inputs[place] for place in order)
        with progress(self._activity, len(order)) as advance:
            for places in np.split(order, range(self._batch_rows, len(order), self._batch_rows)):
                kept = places[~self.encoder.refuses([whole.inputs[i] for i in places])]
                rows, answers = _taken(whole, kept), [gold[i] for i in kept]
                self.rows_without_text += len(places) - len(kept)
                if len(kept):
                    yield Batch(whole.table, rows.positions, rows.inputs, rows.identity, kept, answers, self)
                advance(len(places))

    def _gold_of(self, rows: TableBatch) -> list[Answer | None]:
        answers = self.gold.read(rows.table) if self.gold else [None] * len(rows.table)
        if self.head != self.encoder.head:
            answers = [answer and tuple(name for name in self.head.names if name in answer) for answer in answers]
        return [answers[position] for position in rows.positions]


def open_explainer(datastore: Datastore | Location | Explainer | None, options: Mapping[str, Any]) -> Explainer:
    """A datastore with its model, as a verb's `options` say where that is. Without one, their `model` alone."""
    if datastore is None:
        if options["model"] is None:
            raise KnnPipelineError("Expected datastore= (--datastore) or model= (--model), and got neither.")
        encoder = load_new_model(options["model"], options_of(NewModel, options), columns_of(options)[0])
        if (datastore := example_for(encoder)) is None:
            return Explainer(None, encoder)
        options = {**options, "model": encoder}
    explainer = Explainer.open(datastore, **options_of(StoredModel, options))
    check_asking({name: value for name, value in options_of(Asking, options).items() if value}, explainer.encoder)
    return explainer


def read_all(data: Data, columns: Columns, required: Sequence[str] = ()) -> TableBatch:
    """A whole table, for a verb that needs all its texts at once. It must have some row with a text."""
    (rows,) = read_batches(data, columns, required=required, batch_rows=sys.maxsize)
    if not rows.inputs:
        raise no_texts(rows.table.name)
    return rows


def answered(rows: TableBatch, model: Encoder) -> TableBatch:
    """Without the inputs that the model, if it is an endpoint, refuses to answer. They count as rows without text."""
    return _taken(rows, np.flatnonzero(~model.refuses(rows.inputs)))


def _taken(rows: TableBatch, kept: Ids) -> TableBatch:
    return TableBatch(
        rows.table, [rows.positions[i] for i in kept], [rows.inputs[i] for i in kept], rows.identity[kept]
    )


def no_texts(table: str) -> DataError:
    advice = "Check text_column= (--text-column)."
    return DataError(f"Expected rows with a text, but {table} has none.", advice, "text_column")


def shuffle(rows: TableBatch) -> Ids:
    """An order whose first rows are a fair sample however the table is sorted, and that puts equal texts together."""
    return np.argsort(scrambled(rows.identity.texts), kind="stable")


def can_be_read_only_once(data: Data) -> bool:
    source = data.source if isinstance(data, TableSource) else data
    if isinstance(source, str | os.PathLike):
        # `Path.exists` would raise on a name that is too long.
        return source == "-" or (os.path.exists(source) and Path(source).is_fifo())  # noqa: PTH110
    return isinstance(data, Iterator)
