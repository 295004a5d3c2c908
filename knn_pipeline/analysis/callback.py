"""The error rate by reason, logged at each of a `Trainer`'s evaluations."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
from scipy import sparse
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.analysis.stream import TableStream, read_all
from knn_pipeline.datastore.building.models import load_encoder
from knn_pipeline.datastore.building.sources import TableBatch, columns_of
from knn_pipeline.datastore.store import Datastore, as_datastore
from knn_pipeline.errors import DataError, DatastoreError, KnnPipelineError, ModelError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import Location
from knn_pipeline.scoring.heads import Head
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.table import Table
from knn_pipeline.types import ModelLike, TokenizerLike

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)

_FEWEST_ROWS = 5  # A reason that fewer rows hold is not logged.


@dataclass(frozen=True, eq=False)
class _EvaluationRows:
    """What was read from `source`. `presence` has a row for each input, and a column for each of the `metrics`."""

    source: object
    rows: TableBatch
    gold: dict[str, Any]
    metrics: list[str]
    presence: sparse.csc_array


class ErrorsByReasonCallback(TrainerCallback):
    """Logs `eval_error_rate` and `eval_error_rate/<label set>/<reason>` to whatever the trainer reports to.

    The rows, their labels and the prefix `eval` are those of the trainer's evaluation. The rows' reasons are found
    once, with the datastore's own model. So each curve follows the same rows through training, and an evaluation costs
    one more pass over them. If `metric_for_best_model` names one of the rates, the lowest counts as the best.

    Args:
        trainer: The trainer that the callback is added to.
        data: Rows with a text and a gold label, to stand in for an `eval_dataset` that did not keep its texts.
        gold_column: By default `label` or `labels`. As for the trainer, a number is the position of a class.
        model: The datastore's own model, if it has moved or was never saved. It need not be the one in training.
        tokenizer: That of the model in training. By default the trainer's `processing_class`.
    """

    def __init__(
        self,
        trainer: "Trainer",
        *,
        datastore: Datastore | Location,
        data: Data | None = None,
        gold_column: str | None = None,
        label_map: Mapping[Any, str | None] | None = None,
        tolerance: float | None = None,
        label_sets: Sequence[str] | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        model: "ModelLike | None" = None,
        tokenizer: TokenizerLike = None,
    ) -> None:
        self._trainer, self._store, self._data = trainer, as_datastore(datastore), data
        self._tokenizer = cast(TokenizerLike, trainer.processing_class) if tokenizer is None else tokenizer
        if data is None and trainer.eval_dataset is None:
            raise KnnPipelineError("Expected the trainer to have an eval_dataset. Give the rows to judge as data=.")
        if self._tokenizer is None:
            raise KnnPipelineError("The trainer has no processing_class. Give the model's tokenizer as tokenizer=.")
        is_object = model is not None and not isinstance(model, str | os.PathLike)
        self._open = partial(Explainer.open, self._store, model=model, tokenizer=self._tokenizer if is_object else None)
        self._info = self._store.contents.info
        self._gold_column, self._label_map, self._tolerance = gold_column, label_map or {}, tolerance
        columns = {"text_column": text_column, "text_pair_column": text_pair_column}
        self._options = {**columns, "label_sets": label_sets, "precision": "fast"}

        own: Any = trainer.eval_dataset
        tables = [data] if data is not None else own.values() if isinstance(own, dict) else [own]
        explainer = self._open()
        self._known = [self._read(table, explainer) for table in tables]

        # A callback sees an evaluation's rows only after the trainer has dropped their texts, so note them before.
        self._asked_for: Any = None
        self._get_eval_dataloader = trainer.get_eval_dataloader
        trainer.get_eval_dataloader = self._before_evaluation  # type: ignore[method-assign]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The trainer takes every metric but a loss for one that should rise."""
        own = self._trainer.eval_dataset
        rates = ["error_rate", *(f"{name}_error_rate" for name in (own if isinstance(own, dict) else ()))]
        metric = (args.metric_for_best_model or "").removeprefix("eval_")
        if any(metric == rate or metric.startswith(f"{rate}/") for rate in rates):
            args.greater_is_better = False

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        metrics = kwargs.get("metrics", {})
        prefix = next((key.removesuffix("_runtime") for key in reversed(metrics) if key.endswith("_runtime")), "eval")
        if self._data is not None and isinstance(self._asked_for, str):
            # The trainer puts the name of each of its datasets in the prefix, but these rates are those of `data`.
            prefix = prefix.removesuffix(f"_{self._asked_for}")
        try:
            rows = self._evaluated_rows()
        except DataError as error:
            logger.warning("This evaluation has no %s_error_rate. %s", prefix, error)
            return
        errors = np.nan_to_num(
            np.concatenate([batch.errors for batch in TableStream(rows.rows, self._encoder(), rows.gold)])
        )
        rates = (errors @ rows.presence / rows.presence.sum(axis=0)).tolist()
        logs = {f"{prefix}_{name}": rate for name, rate in zip(rows.metrics, rates, strict=True)}
        # The rates also join the metrics, so that `evaluate` returns them and `metric_for_best_model` can name one.
        metrics.update(logs)
        self._trainer.log(logs)

    def _before_evaluation(self, eval_dataset: Any = None) -> Any:
        self._asked_for = eval_dataset
        # This callback goes first, so that others, such as early stopping, find its metrics.
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
        return self._get_eval_dataloader(eval_dataset)

    def _evaluated_rows(self) -> _EvaluationRows:
        own: Any = self._trainer.eval_dataset
        asked = self._asked_for
        source = own if asked is None else own[asked] if isinstance(asked, str) else asked
        if self._data is not None and (source is own or isinstance(asked, str)):
            source = self._data
        if not any(rows.source is source for rows in self._known):
            try:
                explainer = self._open()
            except (DatastoreError, ModelError) as error:  # Training may have changed the datastore's own model.
                logger.warning("These rows get no error rates by reason. %s", error)
                explainer = None
            self._known.append(self._read(source, explainer))
        return next(rows for rows in self._known if rows.source is source)

    def _read(self, source: Any, explainer: Explainer | None) -> _EvaluationRows:
        columns, required = columns_of(self._options, self._info.columns)
        table = read_table(source, columns=required, optional=[columns.text, self._gold_column or "label"])
        column = self._gold_column or ("labels" if table.has("labels") and not table.has("label") else "label")
        rows, head = read_all(table, columns), self._encoder().head
        mapping = _positions(source, table, column, head) | dict(self._label_map)
        answers = (gold := GoldLabels(column, head, mapping, tolerance=self._tolerance)).read(table)
        if not (has_gold := np.array([[answers[position] is not None] for position in rows.positions], float)).any():
            raise DataError(f"Expected rows with a text and a gold label in {column!r}, but found none.")
        metrics, presence = ["error_rate"], sparse.csc_array(has_gold)
        if explainer is not None:
            stream = TableStream(rows, explainer, self._options)
            parts = [sparse.hstack([sparse.csr_array(one.presence) for one in batch.reasons]) for batch in stream]
            by_reason = sparse.csc_array(sparse.vstack(parts).multiply(has_gold))
            names = [f"error_rate/{one.name}/{label}" for one in stream.label_sets for label in one.labels.names]
            logged = np.flatnonzero(by_reason.sum(axis=0) >= _FEWEST_ROWS)
            metrics += [names[i] for i in logged]
            presence = sparse.hstack([presence, by_reason[:, logged]], format="csc")
        judged_by = {"gold_column": column, "label_map": mapping, "tolerance": gold.tolerance}
        return _EvaluationRows(source, rows, judged_by, metrics, presence)

    def _encoder(self) -> Encoder:
        """Made anew each time, since the weights have changed and the trainer may have replaced the model."""
        return load_encoder(cast(ModelLike, self._trainer.model), earlier=self._info, tokenizer=self._tokenizer)


def _positions(source: object, table: Table, column: str, head: Head) -> dict[Any, str | None]:
    """The label map by which gold is read as the trainer reads it: a number or a `ClassLabel` is a class's position."""
    feature = (getattr(source, "features", None) or {}).get(table.resolve(column))
    names = getattr(getattr(feature, "feature", feature), "names", None)
    if head.kind not in ("softmax", "sigmoid") or len(head.names) < 2:
        return {name: str(i) for i, name in enumerate(names or ())} if head.kind != "generation" else {}
    if names:
        return dict(zip(names, head.names, strict=False))
    kind = table.column(column).type
    kind = getattr(kind, "value_type", kind)
    # In a text file, "1" is a class's name if any class has a number for its name.
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and any(map(str.isdigit, head.names)):
        return {}
    return {-100: None, **dict(enumerate(head.names))}
