"""`report`: every input of a table is explained, and the explanations are summed."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.examples import Best, ReviewLists, mistake
from knn_pipeline.analysis.report.findings import search
from knn_pipeline.analysis.report.gaps import Gaps, sheet_to_label
from knn_pipeline.analysis.report.results import Mistake, OutputErrors, Report
from knn_pipeline.analysis.report.sample import Sample
from knn_pipeline.analysis.report.tally import KEPT_ERRORS, Sums, Tally
from knn_pipeline.analysis.results import column_flags, gold_flags
from knn_pipeline.analysis.stream import Batch, TableStream, no_texts, open_explainer
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.options import Location, ReportOptions, options_of, with_options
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
        if not all(tally.knows_support for tally in reporter.tallies):
            logger.warning(
                "The datastore is too small to tell which inputs are unlike its rows, so the rows to label are picked "
                "from the whole table."
            )
        sheet = sheet_to_label([tally.gaps for tally in reporter.tallies], explainer.contents, options["to_label_rows"])
        with writer:
            writer.write(sheet)
        written = len(sheet)
    return found.model_copy(update={"check": check, "to_label_rows": written})


class Reporter:
    """Sums a stream's batches into a report. For a model without a datastore, that has the errors alone."""

    def __init__(self, stream: TableStream, options: Mapping[str, Any]) -> None:
        self._stream, self._options = stream, options_of(ReportOptions, options)
        gaps = partial(Gaps, self._options["seed"], for_labelling=self._options["to_label"] is not None)
        self.tallies = [Tally(label_set, gaps(), _slice_columns(self._options)) for label_set in stream.label_sets]
        self._review = ReviewLists(stream.encoder, self._options["review_rows"] if self.tallies else 0)
        self._sums, self._own_rows, self._truncated, self._predicted = np.zeros(len(Sums._fields)), 0, 0, 0
        # Of a sigmoid head: how often each output is gold, is given though it is not, and is missed.
        self._gold, self._false, self._missed = (Counter[object]() for _ in range(3))
        self._mistakes = Best[Mistake](KEPT_ERRORS)  # A comparison quotes these rows.
        self._sample: Sample | None = None

    def add(self, batch: Batch) -> None:
        self._sums += Sums.of_each(batch).sum(axis=0)
        self._truncated += int(batch.encoded.truncated.sum())
        self._sample, texts = Sample.extended(self._sample, batch), batch.identity.texts
        self._review.add(batch)
        self._mistakes.offer(np.flatnonzero(batch.wrong), texts, [scrambled(texts) / 1], partial(mistake, batch, 300))
        for said, gold in zip(batch.predictions.answers, batch.gold, strict=True):
            if self._stream.head.kind == "sigmoid" and gold is not None:
                self._gold.update(gold)
                self._false.update({*said} - {*gold})
                self._missed.update({*gold} - {*said})
        if self.tallies:
            self._predicted += int(batch.targets.predicted.sum())
            self._own_rows += int((batch.reasons[0].contents.rows.identity.count_matches(batch.identity) > 0).sum())
        for tally, reasons in zip(self.tallies, batch.reasons, strict=True):
            tally.add(batch, reasons)

    def report(self) -> Report:
        stream, options, tallies, total = self._stream, self._options, self.tallies, Sums(*self._sums.tolist())
        if (sample := self._sample) is None:
            raise no_texts(stream.name)
        if (gold := stream.gold) and not total.gold_rows:
            if not tallies:
                raise DataError(f"Expected rows with a gold label in {gold.column!r}, but {stream.name} has none.")
            logger.warning("The gold column %r is blank in every row, so there are no error rates.", gold.column)
        outputs = [
            OutputErrors(label=name, gold_rows=self._gold[name], false=self._false[name], missed=self._missed[name])
            for name in (stream.head.names if stream.head.kind == "sigmoid" and total.gold_rows else ())
        ]
        seed = options["seed"]
        searches = {one: search(one.sample, one.label_set, label_sets=len(tallies), seed=seed) for one in tallies}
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
            outputs=sorted(outputs, key=lambda one: -one.false - one.missed),
            likely_errors=self._review.likely_errors.items(),
            suspect_gold=self._review.suspect_gold.items(),
            risk_from=self._review.risk_from,
            outcomes=sample.with_gold.outcomes(held, self._mistakes.items()) if total.gold_rows else None,
            read_with=column_flags(stream.columns) | gold_flags(options),
        )


def _slice_columns(options: ReportOptions) -> Sequence[str]:
    return [names] if isinstance(names := options["slice_columns"], str) else names
