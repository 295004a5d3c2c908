"""Two models on one table."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from knn_pipeline.analysis.gold import GoldLabels, gold_labels
from knn_pipeline.analysis.report import next_steps
from knn_pipeline.analysis.report.comparison import compare_reports
from knn_pipeline.analysis.report.comparison_results import Comparison
from knn_pipeline.analysis.report.pairing import KeptMistakes, outcomes_of
from knn_pipeline.analysis.report.predicted_rows import PredictedRows
from knn_pipeline.analysis.report.reading import is_stream, settle_tolerance
from knn_pipeline.analysis.report.reporting import Evidence, report
from knn_pipeline.analysis.report.results import Report
from knn_pipeline.analysis.report.sample import Sample
from knn_pipeline.analysis.report.tally import Sums
from knn_pipeline.building.models import load_encoder
from knn_pipeline.building.reading import read_batches
from knn_pipeline.datastore import Datastore, Location, as_datastore, contents_of, location_of, reencoded
from knn_pipeline.encoder import Encoder, same_model
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import WINDOW, Explainer
from knn_pipeline.progress import progress
from knn_pipeline.storage.manifest import Columns
from knn_pipeline.tables import Data, iter_table
from knn_pipeline.types import DeviceLike, Precision, TokenizerLike

logger = logging.getLogger(__name__)


def compare_models(
    before: Any,
    after: Any,
    *,
    data: Data,
    datastore: Datastore | Location | None = None,
    gold_column: str | None = None,
    label_map: Mapping[Any, str | None] | None = None,
    tolerance: float | None = None,
    label_sets: Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    group_column: str | None = None,
    evidence: Evidence = "passages",
    precision: Precision = "fast",
    batch_size: int | None = None,
    tokenizer: TokenizerLike = None,
    device: DeviceLike = None,
    seed: int = 0,
) -> Comparison:
    """Report on `data` with each model, and compare the reports row by row.

    The datastore's rows are encoded anew, in memory, for a model that is not its own. The datastore is not changed.

    Args:
        before: A Hub id, a folder, or a model object, which needs `tokenizer` too.
        after: The same.
        data: A table that can be read twice. The other options are those of `report`.
        datastore: Without one the models are compared by their errors alone, which needs `gold_column`.
    """
    rows: Data = list(data) if isinstance(data, Iterator) else data
    if is_stream(rows):
        raise DataError("Each model reads the table, and a pipe can be read only once. Save it to a file first.")
    if datastore is None and (gold_column is None or label_sets):
        raise KnnPipelineError(
            "Without a datastore, two models are compared by their errors alone. Name the true classes with "
            "gold_column= (--gold-column) and no label set, or add datastore= (--datastore) to compare by reason."
        )
    store = None if datastore is None else as_datastore(datastore)
    info = None if store is None else contents_of(store).info
    # Both now, so that a mistake in the second does not wait for the first one's work.
    encoders = [load_encoder(model, earlier=info, tokenizer=tokenizer, device=device) for model in (before, after)]
    for encoder in encoders:
        if gold := gold_labels(gold_column, encoder.head, label_map, tolerance=tolerance):
            settle_tolerance(gold, rows, Columns(), [gold.column])
            for table in islice(iter_table(rows, columns=[gold.column], batch_rows=WINDOW), 1):
                gold.read(table)
            tolerance = gold.tolerance

    def judged(encoder: Encoder) -> Report:
        if store is None:
            assert gold_column is not None
            columns = Columns(text=text_column or "text", text_pair=text_pair_column, group=group_column)
            gold = GoldLabels(gold_column, encoder.head, label_map, tolerance=tolerance)
            flags = next_steps.column_flags(columns) | next_steps.gold_flags(gold_column, label_map, tolerance)
            return _errors_alone(rows, encoder, columns, gold, batch_size).model_copy(update={"read_with": flags})
        found = report(
            rows,
            datastore=_explainer(store, encoder),
            gold_column=gold_column,
            label_map=label_map,
            tolerance=tolerance,
            label_sets=label_sets,
            text_column=text_column,
            text_pair_column=text_pair_column,
            group_column=group_column,
            evidence=evidence,
            review_rows=0,
            check_rows=0,
            precision=precision,
            batch_size=batch_size,
            seed=seed,
        )
        return found.model_copy(update={"model": encoder.identity.id, "datastore": location_of(store)})

    return compare_reports(*map(judged, encoders))


def _explainer(store: Datastore, encoder: Encoder) -> Explainer:
    if same_model(contents_of(store).info.model, encoder.identity):
        return Explainer.open(store, model=encoder)
    logger.info("Encoding the datastore's rows for %s", encoder.identity.id or "the other model")
    return Explainer(reencoded(store, model=encoder), encoder)


def _errors_alone(data: Data, encoder: Encoder, columns: Columns, gold: GoldLabels, batch_size: int | None) -> Report:
    """A report with no label set."""
    required = [name for name in (columns.text, columns.text_pair, columns.group, gold.column) if name]
    name, table_rows, truncated = "the table", 0, 0
    sums, samples, mistakes = np.zeros(len(Sums._fields)), list[Sample](), KeptMistakes()
    with progress("Predicting") as advance:
        for rows in read_batches(data, columns, required=required, batch_rows=WINDOW):
            name, table_rows, answers = rows.table.name, table_rows + len(rows.table), gold.read(rows.table)
            if rows.inputs:
                encoded = encoder.encode(rows.inputs, [], batch_size=batch_size)
                said, answers = encoder.head.predictions(encoded), [answers[i] for i in rows.positions]
                batch = PredictedRows.of(rows, said, answers, gold.errors(said, answers))
                sums, truncated = sums + batch.measures.sum(axis=0), truncated + int(encoded.truncated.sum())
                samples = [Sample.joined([*samples, Sample.of(batch)])]
                mistakes.add(batch)
            advance(len(rows.table))
    if not (total := Sums(*sums.tolist())).gold_rows:
        raise DataError(f"Expected rows with a text and a gold label in {gold.column!r}, but {name} has none.")
    return Report(
        data=name,
        datastore=None,
        model=encoder.identity.id,
        rows=round(total.rows),
        rows_without_text=table_rows - round(total.rows),
        truncated=truncated,
        own_rows=0,
        gold_rows=round(total.gold_rows),
        errors=round(total.errors),
        error_rate=total.error_rate(samples[0].error_design_effect),
        uncertainty=total.uncertainty(samples[0].overall_design_effect),
        ranked_by=total.ranking,
        tolerance=gold.tolerance,
        label_sets={},
        outcomes=outcomes_of(samples[0].with_gold, {}, mistakes),
    )
