"""`discover`: from a model and a table to the groups of rows on which the model errs."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Unpack

import numpy as np

from knn_pipeline.analysis.discovery.labelling import sheet
from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.discovery.regions import FALSE_ALARMS, Found, Mask, Search
from knn_pipeline.analysis.discovery.results import Discovery, Group, GroupKind, Mistake, Row, Setup
from knn_pipeline.analysis.discovery.sentences import WRITING, described
from knn_pipeline.analysis.discovery.slices import slices_of, with_slices
from knn_pipeline.analysis.discovery.space import EmbeddedTable, embed, with_sentences
from knn_pipeline.analysis.exclusion import record_of
from knn_pipeline.analysis.results import rate
from knn_pipeline.analysis.stream import answered, open_explainer, read_all
from knn_pipeline.datastore.building.fitting import embedder_name
from knn_pipeline.datastore.building.models import load_new_model
from knn_pipeline.datastore.building.sources import columns_of
from knn_pipeline.datastore.search.identity import scrambled
from knn_pipeline.datastore.store import Datastore, as_datastore
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.loading import as_encoder
from knn_pipeline.options import DiscoverOptions, Location, with_options
from knn_pipeline.progress import progress
from knn_pipeline.scoring.vote import Ids, Vectors
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.text import as_names
from knn_pipeline.types import ModelLike, option_name

FEWEST_ROWS, FEWEST_ERRORS = 40, 10
UNCERTAIN_SHARE = 0.2
_FLAGGED_EXAMPLES, _OTHER_EXAMPLES, _CONFUSIONS = 50, 3, 5
_WORD_SAMPLE = 5_000
_DETECTABLE_RATE, _CANDIDATES = 0.7, 3
_GOLD = option_name("gold_column")


@with_options
def discover(
    data: Data,
    *,
    model: "ModelLike | None" = None,
    datastore: Datastore | Location | None = None,
    **options: Unpack[DiscoverOptions],
) -> Discovery:
    """Find the groups of rows on which a model errs. Without gold, those on which it is uncertain.

    A group's rows are similar, or share a plain property, a prediction or a value in one of the `slice_columns`.
    Each is tested against chance, so errors that fall at random seldom give one.
    `save_report` writes the result as a page, and `select` finds more rows like a group's.

    Args:
        model: A Hub id, a folder, or a model object, which needs `tokenizer` too. By default the datastore's.
        datastore: Its reasons are tested as groups too.

    Raises:
        DataError: There are too few rows or errors to test a group, or a gold label is none of the model's.
    """
    gold_column, label_map, seed = options["gold_column"], options["label_map"], options["seed"]
    writer = None if options["to_label"] is None else TableWriter(options["to_label"], overwrite=options["overwrite"])
    store = None if datastore is None else as_datastore(datastore)
    columns, required = columns_of(options, None if store is None else store.contents.info.columns)
    sliced = as_names(options["slice_columns"])
    rows = read_all(data, columns, [*required, *sliced])
    if gold_column is not None and rows.table.resolve(gold_column) in map(rows.table.resolve, sliced):
        raise DataError(
            "The gold column cannot be a slice column, since wrong gold labels alone would make a group. Leave it out: "
            "the direction of an error is tested by the prediction."
        )
    _check_rows(len(np.unique(rows.identity.units)), rows.table.name)
    embedder = embedder_name(options["embedder"])
    if store is None and model is not None:
        explainer = Explainer(None, load_new_model(model, options, columns, embedder=embedder))
    else:
        explainer = open_explainer(store, {**options, "model": model})
        explainer = explainer.reading(options["long_text"], options["max_length"])
    encoder = explainer.encoder
    if gold_column is None and encoder.head.kind == "regression":
        raise _no_uncertainty()
    namer = None if (chat := options["namer"]) is None else as_encoder(chat, prompt=WRITING, device=options["device"])
    rows = answered(rows, encoder)
    _check_rows(len(rows.inputs), rows.table.name, " with an answer")
    table = embed(encoder if store is None and options["evidence"] == "none" else explainer, rows, options)
    cells = zip(*(rows.labels(column, None) for column in sliced), strict=True)
    values = [[f"{name} = {value}" for name, cell in zip(sliced, row, strict=True) for value in cell] for row in cells]
    found = find_groups(with_sentences(table, encoder, embedder), seed=seed, columns=values)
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
    with writer:
        writer.write(written := sheet(table, found, encoder, options))
    return found.model_copy(update={"setup": setup, "to_label_rows": len(written)})


def find_groups(table: EmbeddedTable, *, seed: int = 0, columns: Sequence[Sequence[str]] = ()) -> Discovery:
    """The groups of a table that the model has been run on. `columns` has each row's values, such as "shop = B"."""
    has_gold = table.gold_column is not None
    independent = _independent(table, ~np.isnan(table.errors) if has_gold else np.ones(len(table), bool), seed)
    _check_rows(len(independent), table.name, f" with a label in {table.gold_column!r}" if has_gold else "")
    threshold = None if has_gold else _threshold(table, independent)
    flagged = table.errors == 1 if threshold is None else table.uncertainty > threshold
    if has_gold:
        _check_errors(int(flagged[independent].sum()), len(independent), table.name)

    spaces: dict[GroupKind, Vectors] = {"similar": table.points}
    if table.passage_points is not None:
        spaces["passage"] = table.passage_points
    with progress("Finding groups"):
        search, slices = Search(spaces, flagged, independent), slices_of(table, columns, flagged, independent)
        regions = list(takewhile(lambda one: one.p_value <= FALSE_ALARMS, search.regions()))
        regions = with_slices(regions, slices, table.predictions, flagged, independent)
        near = [] if regions else _candidates([*islice(search.regions(), _CANDIDATES), *slices], flagged)
    vocabularies = {kind: Vocabulary([table.texts_of(kind)[i] for i in independent[:_WORD_SAMPLE]]) for kind in spaces}
    groups: list[Group] = []
    for region in regions or near:
        vocabulary = vocabularies.get(region.kind, vocabularies["similar"])
        groups.append(_describe(table, flagged, region, vocabulary, taken=[group.name for group in groups]))
    overall = rate(flagged[independent].sum(), len(independent))
    high = max(_DETECTABLE_RATE, round((1 + flagged[independent].mean()) / 2, 2))
    return Discovery(
        groups=sorted(groups, key=lambda group: -group.rate.low) if regions else [],
        candidates=[] if regions else groups,
        detectable_rows=None if regions else search.detectable_rows(high),
        detectable_rate=None if regions else high,
        grouped_by="errors" if has_gold else "uncertainty",
        data=table.name,
        rows=len(table),
        independent_rows=len(independent),
        flagged_rows=int(flagged.sum()),
        error_rate=overall if has_gold else None,
        uncertain_rate=None if has_gold else overall,
        uncertain_above=threshold,
        tried=search.tried + len(slices),
        text_hashes=record_of(table.identity.plain_forms),
    )


def _independent(table: EmbeddedTable, usable: Mask, seed: int) -> Ids:
    """One usable row of each set of near-copies or group, in a random order that ignores that of the table."""
    order = np.argsort(scrambled(table.identity.texts, seed + 1), kind="stable")
    order = order[usable[order]]
    return order[np.sort(np.unique(table.identity.units[order], return_index=True)[1])]


def _candidates(tried: Sequence[Found], flagged: Mask) -> list[Found]:
    """The few that came nearest to passing, each with errors of its own."""
    found, free = list[Found](), np.ones(len(flagged), bool)
    for one in sorted(tried, key=lambda one: one.p_value):
        if len(own := free[one.inside & flagged]) > 2 and own.mean() >= 0.8 and (one.p_value < 1 or not one.name):
            found.append(one)
            free &= ~one.inside
    return found[:_CANDIDATES]


def _threshold(table: EmbeddedTable, independent: Ids) -> float:
    if np.isnan(table.uncertainty).any():
        raise _no_uncertainty()
    return float(np.quantile(table.uncertainty[independent], 1 - UNCERTAIN_SHARE))


def _describe(
    table: EmbeddedTable, flagged: Mask, region: Found, vocabulary: Vocabulary, taken: Sequence[str]
) -> Group:
    rows, has_gold = _by_typicality(table, flagged, region), table.gold_column is not None
    hits, others = rows[flagged[rows]], rows[~flagged[rows]]
    distinct = hits[np.sort(np.unique(table.identity.plain_forms[hits], return_index=True)[1])]
    words = vocabulary.telling_words(texts := [table.texts_of(region.kind)[row] for row in distinct[:_WORD_SAMPLE]])
    confusions = Counter((table.gold[row], table.predictions[row]) for row in hits).most_common(_CONFUSIONS)
    own_rate = rate(flagged[region.counted].sum(), len(region.counted))
    return Group(
        name=region.name or name_of(words, texts, taken),
        kind=region.kind,
        rule=region.rule,
        words=words,
        rows=table.positions[rows].tolist(),
        flagged_rows=len(hits),
        error_rate=own_rate if has_gold else None,
        uncertain_rate=None if has_gold else own_rate,
        tested_rows=len(region.counted),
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
                passage=table.passages[row].text if region.kind == "passage" else None,
            )
            for row in (*distinct[:_FLAGGED_EXAMPLES], *others[:_OTHER_EXAMPLES])
        ],
    )


def _by_typicality(table: EmbeddedTable, flagged: Mask, region: Found) -> Ids:
    """The flagged rows and then the others, each by closeness to the mean of the flagged ones."""
    points = table.points if region.kind != "passage" or table.passage_points is None else table.passage_points
    rows, hits = np.flatnonzero(region.inside), np.flatnonzero(region.inside & flagged)
    total = points[hits[np.unique(table.identity.plain_forms[hits], return_index=True)[1]]].sum(axis=0)
    return rows[np.lexsort((-points[rows] @ total, ~flagged[rows]))]


def _check_rows(count: int, table: str, which: str = "") -> None:
    if count < FEWEST_ROWS:
        raise DataError(
            f"Expected at least {FEWEST_ROWS} different texts{which}, so that a group can be told from chance, but "
            f"{table} has {count}. Give a larger table: some hundreds of rows work best."
        )


def _check_errors(errors: int, rows: int, table: str) -> None:
    counted = f"the model is wrong on {errors:,} of the {rows:,} different texts of {table}"
    if errors < FEWEST_ERRORS:
        advice = f"Give a larger or harder table, or leave out {_GOLD} to group the rows by the model's uncertainty."
        raise DataError(f"Expected at least {FEWEST_ERRORS} errors to group, but {counted}.", advice)
    if rows - errors < FEWEST_ERRORS:
        cause = f"Expected at least {FEWEST_ERRORS} right answers to compare the errors with, but {counted}."
        advice = (
            f"Check that {_GOLD} holds this model's task, and that {option_name('label_map')} does not swap its labels."
        )
        raise DataError(cause, advice, "gold_column")


def _no_uncertainty() -> DataError:
    cause = "A regression has no uncertainty to group rows by, so groups need its true values."
    return DataError(cause, f"Give them in {_GOLD}.", "gold_column")
