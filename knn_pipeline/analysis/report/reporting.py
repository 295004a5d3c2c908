"""`report`: every input of a table is explained, and the explanations are summed."""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.findings import search
from knn_pipeline.analysis.report.results import Report
from knn_pipeline.analysis.report.review import OutputCounts, ReviewLists
from knn_pipeline.analysis.report.sample import KeptMistakes, Sample, outcomes_of
from knn_pipeline.analysis.report.tally import Sums, Tally
from knn_pipeline.analysis.results import column_flags, gold_flags
from knn_pipeline.analysis.stream import Batch, TableStream, no_texts, open_explainer
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.options import Location, ReportOptions, options_of, with_options
from knn_pipeline.tables.cells import to_arrow
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter

logger = logging.getLogger(__name__)


@with_options
def report(data: Data, *, datastore: Datastore | Location | Explainer, **options: Unpack[ReportOptions]) -> Report:
    """The reasons behind a model's predictions on a table and, given gold labels, behind its errors.

    It takes one pass, in bounded memory. An input's stored near-copies and its group do not vote on it.
    """
    writer = None if options["to_label"] is None else TableWriter(options["to_label"], overwrite=options["overwrite"])
    explainer = open_explainer(datastore, options)
    stream = TableStream(data, explainer, options, required=_slice_columns(options))
    reporter = Reporter(stream, options)
    for batch in stream:
        reporter.add(batch)
    found, check, written = reporter.report(), None, None
    if rows := options["check_rows"]:
        device, names, seed = explainer.encoder.device, options["label_sets"], options["seed"]
        check = check_datastore(explainer.store, label_sets=names, max_rows=rows, device=device, seed=seed)
    if writer is not None:
        written = _write_to_label(writer, reporter.tallies, explainer.contents, options["to_label_rows"])
    return found.model_copy(update={"check": check, "to_label_rows": written})


class Reporter:
    """Sums a stream's batches into a report. For a model without a datastore, that has the errors alone."""

    def __init__(self, stream: TableStream, options: Mapping[str, Any]) -> None:
        self._stream, self._options = stream, options_of(ReportOptions, options)
        self.tallies = [Tally(label_set, seed=self._options["seed"]) for label_set in stream.label_sets]
        self._review = ReviewLists(stream.encoder, self._options["review_rows"] if self.tallies else 0)
        self._outputs, self._mistakes = OutputCounts(stream.head), KeptMistakes()
        self._sums, self._own_rows, self._truncated = np.zeros(len(Sums._fields)), 0, 0
        self._predicted = 0
        self._samples: list[Sample] = []

    def add(self, batch: Batch) -> None:
        self._sums += Sums.of_each(batch).sum(axis=0)
        self._truncated += int(batch.encoded.truncated.sum())
        self._review.add(batch)
        self._outputs.add(batch)
        self._mistakes.add(batch)
        if not self.tallies:
            self._samples = [Sample.joined([*self._samples, Sample.of(batch)])]
            return
        stored = batch.reasons[0].contents
        self._predicted += int(batch.targets.predicted.sum())
        self._own_rows += int(np.count_nonzero(stored.rows.identity.count_matches(batch.identity)))
        slices = {column: batch.labels(column, None) for column in _slice_columns(self._options)}
        records = _records(batch, stored.info.columns) if self._options["to_label"] else [{}] * len(batch.inputs)
        for tally, reasons in zip(self.tallies, batch.reasons, strict=True):
            tally.add(batch, reasons, slices, records)

    def report(self) -> Report:
        stream, options, tallies, total = self._stream, self._options, self.tallies, Sums(*self._sums.tolist())
        if not total.rows:
            raise no_texts(stream.name)
        if stream.gold and not total.gold_rows:
            if not tallies:
                column = stream.gold.column
                raise DataError(
                    f"Expected rows with a text and a gold label in {column!r}, but {stream.name} has none."
                )
            logger.warning("The gold column %r is blank in every row, so there are no error rates.", stream.gold.column)

        seed, sample = options["seed"], tallies[0].sample if tallies else self._samples[0]
        searches = {
            tally: search(tally.sample, tally.label_set, label_sets=len(tallies), seed=seed) for tally in tallies
        }
        # Each label set's strongest finding first, then the second of each, and so on.
        causes = [(rank, cause, tally) for tally in tallies for rank, cause in enumerate(searches[tally].causes)]
        causes.sort(key=lambda one: (one[0], one[1].p_value))
        held = {
            one.label_set.name: one.sample.with_gold.holders(one.label_set.labels.names, by_vote=not one.has_passages)
            for one in tallies
            if total.gold_rows
        }
        return Report(
            data=stream.name,
            datastore=stream.explainer.store.location if stream.explainer else None,
            model=stream.explainer.contents.info.model.id if stream.explainer else stream.encoder.identity.id,
            rows=round(total.rows),
            rows_without_text=stream.rows_without_text,
            truncated=self._truncated,
            own_rows=self._own_rows,
            gold_rows=round(total.gold_rows),
            errors=round(total.errors) if total.gold_rows else None,
            error_rate=total.error_rate(sample.error_design_effect),
            uncertainty=total.uncertainty(sample.overall_design_effect),
            ranked_by=total.ranking,
            findings=[tally.finding(cause, total) for _, cause, tally in causes],
            evidence="passages" if tallies and tallies[0].has_passages else "none",
            tolerance=stream.gold.tolerance if stream.gold else None,
            target=stream.target,
            threshold=options["threshold"] if stream.head.kind == "sigmoid" else None,
            predicted=self._predicted if tallies else None,
            label_sets={tally.label_set.name: tally.summary(total, searches[tally]) for tally in tallies},
            outputs=self._outputs.summary(),
            likely_errors=self._review.likely_errors.items(),
            suspect_gold=self._review.suspect_gold.items(),
            risk_from=self._review.risk_from,
            outcomes=outcomes_of(sample.with_gold, held, self._mistakes) if total.gold_rows else None,
            read_with=column_flags(stream.columns) | gold_flags(options),
        )


def _slice_columns(options: ReportOptions) -> Sequence[str]:
    return [names] if isinstance(names := options["slice_columns"], str) else names


def _records(batch: Batch, stored: Columns) -> list[dict[str, object]]:
    """Each input as a row to label, under the datastore's own column names, so that `add` needs no options."""
    table, group = batch.table, batch.stream.columns.group
    others = {name: table.values(name) for name in stored.fields if table.has(name)}
    if stored.group and group and table.has(group):
        others[stored.group] = table.texts(group)
    return [
        {
            stored.text: text,
            **({stored.text_pair: pair} if stored.text_pair else {}),
            **{name: cells[position] for name, cells in others.items()},
        }
        for position, (text, pair) in zip(batch.positions, batch.inputs, strict=True)
    ]


def _write_to_label(writer: TableWriter, tallies: Sequence[Tally], contents: DatastoreContents, count: int) -> int:
    """The label sets take turns. Up to two thirds of the rows are deciding passages of no known reason."""
    if not all(tally.knows_support for tally in tallies):
        logger.warning(
            "The datastore is too small to tell which inputs are unlike its rows, so the rows to label are picked from "
            "the whole table."
        )
    stored = contents.info.columns
    passages = [tally.unexplained.pick(math.ceil(2 / 3 * count / len(tallies))) for tally in tallies]
    distinct: dict[object, dict[str, object]] = {}
    for turn in chain(zip_longest(*passages), zip_longest(*(tally.uncovered.pick(count) for tally in tallies))):
        for row in filter(None, turn):
            key = row[stored.text], stored.text_pair and row[stored.text_pair]
            distinct.setdefault(key, row | {"selected_for": row.get("selected_for", "unlike the stored rows")})
    rows = list(distinct.values())[:count]
    first = [name for name in (stored.text, stored.text_pair, *contents.label_sets) if name]
    cells = {name: [row.get(name) for row in rows] for name in [*first, *(key for row in rows for key in row)]}
    cells |= {name: [None] * len(rows) for name in contents.label_sets}
    cells.setdefault("selected_for", [])
    with writer:
        writer.write(pa.table({name: to_arrow(column) for name, column in cells.items()}))
    return len(rows)
