"""`report`: every input of a table is explained, and the explanations are summed."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.gold import gold_labels
from knn_pipeline.analysis.report import next_steps
from knn_pipeline.analysis.report.checking import check_datastore
from knn_pipeline.analysis.report.findings import search
from knn_pipeline.analysis.report.pairing import KeptMistakes, outcomes_of
from knn_pipeline.analysis.report.reading import Reader
from knn_pipeline.analysis.report.results import Outcomes, Report
from knn_pipeline.analysis.report.review import OutputCounts, ReviewLists
from knn_pipeline.analysis.report.tally import Sums, Tally
from knn_pipeline.datastore import Datastore, Location, location_of
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer, Options
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.tables import Data, TableWriter
from knn_pipeline.tables.cells import to_arrow
from knn_pipeline.types import DeviceLike, ModelLike, Precision, TokenizerLike, check_choice, check_number

logger = logging.getLogger(__name__)

Evidence = Literal["passages", "none"]


def report(
    data: Data,
    *,
    datastore: Datastore | Location | Explainer,
    gold_column: str | None = None,
    label_map: Mapping[Any, str | None] | None = None,
    tolerance: float | None = None,
    slice_columns: str | Sequence[str] = (),
    label_sets: Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    group_column: str | None = None,
    evidence: Evidence = "passages",
    review_rows: int = 50,
    to_label: str | os.PathLike[str] | None = None,
    to_label_rows: int = 50,
    check_rows: int = 5_000,
    precision: Precision = "fast",
    batch_size: int | None = None,
    model: "ModelLike | None" = None,
    tokenizer: TokenizerLike = None,
    device: DeviceLike = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Report:
    """The reasons behind a model's predictions on a table and, given gold labels, behind its errors.

    The table is read once, in bounded memory. An input's stored near-copies and its group do not vote on it.

    Args:
        gold_column: The true classes of the model's task. A blank cell is unlabelled.
        label_map: From gold values to the model's names for them, such as `{"negative": "LABEL_0"}`, or to None for a
            value that means unlabelled. Other values must be the model's own names, in any case.
        tolerance: How far a regression may be from gold and still be right. By default, half the standard deviation
            of all the gold values.
        slice_columns: Columns by whose values to break the figures down.
        text_column: By default that of the build, as are `text_pair_column` and `group_column`.
        evidence: "none" skips the passages, and counts by the vote on the whole text, at one pass of the model a row.
        review_rows: The length of `likely_errors` and of `suspect_gold`.
        to_label: A table to write up to `to_label_rows` varied low-support inputs to, with blank label columns.
            `Datastore.add` takes it back. An existing file needs `overwrite`.
        check_rows: How many stored rows of each label set `check_datastore` looks at. 0 leaves the check out.
        seed: Of that sample, of the tests' shuffles, and of the grouping of low-support inputs.
    """
    check_choice("evidence", evidence, Evidence)
    options = Options(evidence=evidence, label_sets=label_sets, precision=precision, batch_size=batch_size)
    check_number("to_label_rows", to_label_rows, whole=True, least=1)
    for name, value in (("review_rows", review_rows), ("check_rows", check_rows), ("seed", seed)):
        check_number(name, value, whole=True, least=0)
    writer = None if to_label is None else TableWriter(to_label, overwrite=overwrite)
    explainer = Explainer.open(datastore, model=model, tokenizer=tokenizer, device=device)
    gold = gold_labels(gold_column, explainer.encoder.head, label_map, tolerance=tolerance)
    slices = [slice_columns] if isinstance(slice_columns, str) else list(slice_columns)
    reader = Reader(explainer, options, gold, slices, text=text_column, text_pair=text_pair_column, group=group_column)

    contents, tallies = reader.contents, [Tally(label_set, seed=seed) for label_set in reader.label_sets]
    review, outputs = ReviewLists(explainer.encoder, review_rows), OutputCounts(explainer.encoder.head)
    sums, own_rows, mistakes = np.zeros(len(Sums._fields)), 0, KeptMistakes()
    for batch, explained in reader.read(data):
        sums += batch.measures.sum(axis=0)
        own_rows += int(np.count_nonzero(contents.rows.identity.count_matches(batch.identity)))
        review.add(batch, explained)
        outputs.add(batch)
        mistakes.add(batch)
        for tally, reasons in zip(tallies, explained, strict=True):
            tally.add(batch, reasons)
    total = Sums(*sums.tolist())
    if not total.rows:
        raise DataError(f"Expected rows with a text, but {reader.name} has none. Check text_column= (--text-column).")
    if gold and not total.gold_rows:
        logger.warning("The gold column %r is blank in every row, so there are no error rates.", gold_column)

    searches = {tally: search(tally.sample, tally.label_set, label_sets=len(tallies), seed=seed) for tally in tallies}
    findings = [tally.finding(cause, total) for tally in tallies for cause in searches[tally].causes]
    # Each label set's strongest first, then the second of each, and so on.
    ranks = [(rank, cause.p_value) for tally in tallies for rank, cause in enumerate(searches[tally].causes)]
    findings = [findings[i] for i in sorted(range(len(ranks)), key=ranks.__getitem__)]
    store, device, sample = explainer.store, explainer.encoder.device, tallies[0].sample
    return Report(
        data=reader.name,
        datastore=location_of(store),
        model=contents.info.model.id,
        rows=round(total.rows),
        rows_without_text=reader.table_rows - round(total.rows),
        truncated=reader.truncated,
        own_rows=own_rows,
        gold_rows=round(total.gold_rows),
        errors=round(total.errors) if total.gold_rows else None,
        error_rate=total.error_rate(sample.error_design_effect),
        uncertainty=total.uncertainty(sample.overall_design_effect),
        ranked_by=total.ranking,
        findings=findings,
        evidence="passages" if reader.weighs else "none",
        tolerance=gold.tolerance if gold else None,
        label_sets={tally.label_set.name: tally.summary(total, searches[tally]) for tally in tallies},
        outputs=outputs.summary(),
        likely_errors=review.likely_errors.items(),
        suspect_gold=review.suspect_gold.items(),
        risk_from=review.risk_from,
        check=(
            check_datastore(store, label_sets=label_sets, max_rows=check_rows, device=device, seed=seed)
            if check_rows
            else None
        ),
        to_label_rows=None if writer is None else _write_to_label(writer, tallies, contents, to_label_rows),
        outcomes=_outcomes(tallies, mistakes) if total.gold_rows else None,
        read_with=next_steps.column_flags(reader.columns) | next_steps.gold_flags(gold_column, label_map, tolerance),
    )


def _outcomes(tallies: Sequence[Tally], mistakes: KeptMistakes) -> Outcomes:
    held = {tally.label_set.name: tally.sample.with_gold.holders(tally.label_set.labels.names) for tally in tallies}
    return outcomes_of(tallies[0].sample.with_gold, held, mistakes)


def _write_to_label(writer: TableWriter, tallies: Sequence[Tally], contents: DatastoreContents, count: int) -> int:
    """The label sets take turns, each offering its largest clusters first."""
    if not all(tally.knows_support for tally in tallies):
        logger.warning(
            "The datastore is too small to tell which inputs are unlike its rows, so the rows to label are picked from "
            "the whole table."
        )
    stored = contents.info.columns
    turns = zip_longest(*(tally.uncovered.pick(count) for tally in tallies))
    distinct = {
        (row[stored.text], stored.text_pair and row[stored.text_pair]): row for turn in turns for row in turn if row
    }
    rows = list(distinct.values())[:count]
    first = [name for name in (stored.text, stored.text_pair, *contents.label_sets) if name]
    cells = {name: [row.get(name) for row in rows] for name in [*first, *(key for row in rows for key in row)]}
    cells |= {name: [None] * len(rows) for name in contents.label_sets}
    with writer:
        writer.write(pa.table({name: to_arrow(column) for name, column in cells.items()}))
    return len(rows)
