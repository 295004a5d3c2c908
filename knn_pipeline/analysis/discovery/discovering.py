"""`discover`: from a model and a table to the groups of rows on which the model errs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np

from knn_pipeline.analysis.discovery.labelling import first_rows, sheet
from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.discovery.regions import Mask
from knn_pipeline.analysis.discovery.results import Discovery, Group, Mistake, Row, Setup
from knn_pipeline.analysis.discovery.sentences import WRITING, described
from knn_pipeline.analysis.discovery.significance import (
    Confirmed,
    confirmed_regions,
    narrowed,
    near_misses,
    with_slices,
)
from knn_pipeline.analysis.discovery.slices import slices_of
from knn_pipeline.analysis.discovery.space import EmbeddedTable, embed, similarity_to_rest, with_sentences
from knn_pipeline.analysis.exclusion import record_of
from knn_pipeline.analysis.rates import rate
from knn_pipeline.analysis.stream import columns_of, read_all
from knn_pipeline.datastore.building.fitting import embedder_name
from knn_pipeline.datastore.building.models import load_new_model
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.errors import Advised, DataError, KnnPipelineError
from knn_pipeline.models.loading import as_encoder
from knn_pipeline.options import DiscoverOptions, with_options
from knn_pipeline.progress import progress
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.types import ModelLike, option_name

FEWEST_ROWS, FEWEST_ERRORS = 40, 10
UNCERTAIN_SHARE = 0.2
_FLAGGED_EXAMPLES, _OTHER_EXAMPLES, _CONFUSIONS = 50, 3, 5
_WORD_SAMPLE = 5_000
_DETECTABLE_RATE = 0.7
_GOLD = option_name("gold_column")


@with_options
def discover(data: Data, *, model: ModelLike, **options: Unpack[DiscoverOptions]) -> Discovery:
    """Find the groups of rows on which a model errs. Without gold, those on which it is uncertain.

    A group's rows are similar, or share a plain property, a prediction or a value in one of the `slice_columns`.
    Groups are found on some rows and tested on others, so errors that fall at random seldom give one.
    `save_report` writes the result as a page, and `select` finds more rows like a group's.

    Args:
        model: A Hub id, a folder, or a model object, which needs `tokenizer` too.

    Raises:
        DataError: There are too few rows or errors to test a group, or a gold label is none of the model's.
    """
    gold_column, label_map, seed = options["gold_column"], options["label_map"], options["seed"]
    writer = None if options["to_label"] is None else TableWriter(options["to_label"], overwrite=options["overwrite"])
    columns, required = columns_of(options)
    sliced = [names] if isinstance(names := options["slice_columns"], str) else names
    rows = read_all(data, columns, [*required, *sliced])
    if gold_column is not None and rows.table.resolve(gold_column) in map(rows.table.resolve, sliced):
        raise DataError(
            "The gold column cannot be a slice column, since wrong gold labels alone would make a group. Leave it out: "
            "the direction of an error is tested by the prediction."
        )
    _check_rows(len(np.unique(rows.identity.units)), rows.table.name)
    embedder = embedder_name(options["embedder"])
    encoder = load_new_model(model, options, columns, embedder=embedder)
    if gold_column is None and encoder.head.kind == "regression":
        raise _no_uncertainty()
    namer = None if (chat := options["namer"]) is None else as_encoder(chat, prompt=WRITING, device=options["device"])
    table = embed(encoder, rows, options)
    slices = {column: rows.labels(column, None) for column in sliced}
    found = find_groups(with_sentences(table, encoder, embedder), seed=seed, slices=slices)
    found = described(found, table, namer, seed) if namer else found
    setup = Setup(
        model=encoder.identity.id,
        revision=encoder.identity.commit,
        prompt=encoder.prompt,
        max_length=encoder.max_length,
        long_text=encoder.long_text,
        embedder=embedder,
        columns=columns,
        gold_column=gold_column,
        label_map={str(value): None if name is None else str(name) for value, name in (label_map or {}).items()},
    )
    if writer is None:
        return found.model_copy(update={"setup": setup})
    picked = first_rows(table, found, options["to_label_rows"], seed=seed)
    with writer:
        writer.write(sheet(table, picked))
    return found.model_copy(update={"setup": setup, "to_label_rows": len(picked)})


def find_groups(
    table: EmbeddedTable,
    *,
    seed: int = 0,
    slices: Mapping[str, Sequence[Sequence[str]]] | None = None,
) -> Discovery:
    """The groups of a table that the model has been run on.

    Args:
        slices: For some columns, each row's values.
    """
    has_gold = table.gold_column is not None
    independent = _independent(table, ~np.isnan(table.errors) if has_gold else np.ones(len(table), bool), seed)
    _check_rows(len(independent), table.name, f" with a label in {table.gold_column!r}" if has_gold else "")
    threshold = None if has_gold else _threshold(table, independent)
    flagged = table.errors == 1 if threshold is None else table.uncertainty > threshold
    if has_gold:
        _check_errors(int(flagged[independent].sum()), len(independent), table.name)

    gold = np.unique([str(name) for name in table.gold], return_inverse=True)[1]
    with progress("Finding groups"):
        regions, tried = confirmed_regions(table.points, flagged, independent, gold)
        regions = [narrowed(region, table.predictions, flagged, independent) for region in regions]
        plain = slices_of(table, slices or {})
        regions = with_slices(regions, plain, flagged, independent)
        high = max(_DETECTABLE_RATE, round((1 + flagged[independent].mean()) / 2, 2))
        near, detectable = ([], None) if regions else near_misses(table.points, plain, flagged, independent, high)
    regions.sort(key=lambda region: (-flagged[region.held_out].mean(), region.p_value))
    vocabulary = Vocabulary([table.inputs[row] for row in independent[:_WORD_SAMPLE]])
    groups: list[Group] = []
    for region in regions or near:
        groups.append(_describe(table, flagged, region, vocabulary, taken=[group.name for group in groups]))
    overall = rate(flagged[independent].sum(), len(independent))
    return Discovery(
        groups=groups if regions else [],
        candidates=[] if regions else groups,
        detectable_rows=detectable,
        detectable_rate=None if regions else high,
        grouped_by="errors" if has_gold else "uncertainty",
        data=table.name,
        rows=len(table),
        independent_rows=len(independent),
        flagged_rows=int(flagged.sum()),
        error_rate=overall if has_gold else None,
        uncertain_rate=None if has_gold else overall,
        uncertain_above=threshold,
        tried=tried,
        text_hashes=record_of(table.identity.plain_forms),
    )


def _independent(table: EmbeddedTable, usable: Mask, seed: int) -> Ids:
    """One usable row of each set of near-copies or group, in a random order that ignores that of the table."""
    order = np.argsort(scrambled(table.identity.texts, seed + 1), kind="stable")
    order = order[usable[order]]
    return order[np.sort(np.unique(table.identity.units[order], return_index=True)[1])]


def _threshold(table: EmbeddedTable, independent: Ids) -> float:
    if np.isnan(table.uncertainty).any():
        raise _no_uncertainty()
    return float(np.quantile(table.uncertainty[independent], 1 - UNCERTAIN_SHARE))


def _describe(
    table: EmbeddedTable, flagged: Mask, region: Confirmed, vocabulary: Vocabulary, taken: Sequence[str]
) -> Group:
    rows, has_gold = _by_typicality(table, flagged, region.rows), table.gold_column is not None
    hits, others = rows[flagged[rows]], rows[~flagged[rows]]
    distinct = hits[np.sort(np.unique(table.identity.plain_forms[hits], return_index=True)[1])]
    words = vocabulary.telling_words(texts := [table.inputs[row] for row in distinct[:_WORD_SAMPLE]])
    confusions = Counter((table.gold[row], table.predictions[row]) for row in hits).most_common(_CONFUSIONS)
    held_out_rate = rate(flagged[region.held_out].sum(), len(region.held_out))
    return Group(
        name=region.slice.name if region.slice else name_of(words, texts, taken),
        kind=region.slice.kind if region.slice else "similar",
        rule=region.slice.rule if region.slice else None,
        words=words,
        rows=table.positions[rows].tolist(),
        flagged_rows=len(hits),
        error_rate=held_out_rate if has_gold else None,
        uncertain_rate=None if has_gold else held_out_rate,
        tested_rows=len(region.held_out),
        p_value=region.p_value,
        confusions=[Mistake(gold=gold, prediction=prediction, rows=count) for (gold, prediction), count in confusions],
        examples=[
            Row(
                position=int(table.positions[row]),
                text=table.inputs[row].text,
                text_pair=table.inputs[row].text_pair,
                prediction=table.predictions[row],
                gold=table.gold[row],
                flagged=bool(flagged[row]),
            )
            for row in (*distinct[:_FLAGGED_EXAMPLES], *others[:_OTHER_EXAMPLES])
        ],
    )


def _by_typicality(table: EmbeddedTable, flagged: Mask, rows: Ids) -> Ids:
    """The flagged rows and then the others, each by closeness to the mean of the flagged ones."""
    hits = rows[flagged[rows]]
    total = table.points[hits[np.unique(table.identity.plain_forms[hits], return_index=True)[1]]].sum(axis=0)
    dots = (table.points @ total)[rows]
    closeness = np.where(flagged[rows], similarity_to_rest(dots, float(total @ total)), dots)
    return rows[np.lexsort((-closeness, ~flagged[rows]))]


def _check_rows(count: int, table: str, which: str = "") -> None:
    if count < FEWEST_ROWS:
        raise DataError(
            f"Expected at least {FEWEST_ROWS} different texts{which}, so that groups can be found on some and tested "
            f"on others, but {table} has {count}. Give a larger table: some hundreds of rows work best."
        )


def _check_errors(errors: int, rows: int, table: str) -> None:
    counted = f"the model is wrong on {errors:,} of the {rows:,} different texts of {table}"
    if errors < FEWEST_ERRORS:
        advice = f"Give a larger or harder table, or leave out {_GOLD} to group the rows by the model's uncertainty."
        raise DataError(Advised(f"Expected at least {FEWEST_ERRORS} errors to group, but {counted}.", advice))
    if rows - errors < FEWEST_ERRORS:
        cause = f"Expected at least {FEWEST_ERRORS} right answers to compare the errors with, but {counted}."
        advice = (
            f"Check that {_GOLD} holds this model's task, and that {option_name('label_map')} does not swap its labels."
        )
        raise DataError(Advised(cause, advice, "gold_column"))


def _no_uncertainty() -> KnnPipelineError:
    return KnnPipelineError(f"A regression has no uncertainty to group rows by. Give its right values in {_GOLD}.")
