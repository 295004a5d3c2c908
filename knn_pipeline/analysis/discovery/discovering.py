"""`discover`: from a model and a table to the groups of rows on which the model errs."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knn_pipeline.analysis.discovery.labelling import first_rows, sheet
from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.discovery.regions import Mask
from knn_pipeline.analysis.discovery.results import Discovery, Group, Mistake, Row, Setup
from knn_pipeline.analysis.discovery.source_tables import record_of
from knn_pipeline.analysis.discovery.space import similarity_to_rest
from knn_pipeline.analysis.discovery.surveying import Survey, read_all, survey
from knn_pipeline.analysis.discovery.testing import Confirmed, confirmed_regions
from knn_pipeline.analysis.report.rates import rate
from knn_pipeline.building.asking import prompt_of
from knn_pipeline.building.models import load_encoder, notify_of_missing_hypothesis
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.progress import progress
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.search.identity import scrambled
from knn_pipeline.storage.manifest import Columns
from knn_pipeline.tables import Data, TableWriter
from knn_pipeline.types import DeviceLike, ModelLike, Precision, TokenizerLike, check_choice, check_number, option_name

FEWEST_ROWS, FEWEST_ERRORS = 40, 10
UNCERTAIN_SHARE = 0.2
_FLAGGED_EXAMPLES, _OTHER_EXAMPLES, _CONFUSIONS = 50, 3, 5
_WORD_SAMPLE = 5_000
_GOLD = option_name("gold_column")


def discover(
    data: Data,
    *,
    model: ModelLike,
    gold_column: str | None = None,
    label_map: Mapping[Any, str | None] | None = None,
    tolerance: float | None = None,
    text_column: str = "text",
    text_pair_column: str | None = None,
    group_column: str | None = None,
    to_label: str | os.PathLike[str] | None = None,
    to_label_rows: int = 150,
    precision: Precision = "fast",
    batch_size: int | None = None,
    max_length: int | None = None,
    prompt: str | None = None,
    chat: bool = False,
    candidate_labels: Sequence[str] = (),
    max_new_tokens: int | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool = False,
    trust_pickle: bool = False,
    tokenizer: TokenizerLike = None,
    model_revision: str | None = None,
    device: DeviceLike = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Discovery:
    """Find the groups of similar rows on which a model errs. Without gold, those on which it is uncertain.

    Groups are found on some rows and tested on others, so errors that fall at random seldom give one.
    `save_report` writes the result as a page, and `select` finds more rows like a group's.

    Args:
        model: A Hub id, a folder, or a model object, which needs `tokenizer` too.
        gold_column: The right answers. A blank cell is unlabelled.
        label_map: From gold values to the model's names for them, such as `{"negative": "LABEL_0"}`.
        tolerance: How far a regression may be from gold and still be right.
        group_column: Rows that share its value, such as edits of one text, count as one in the test.
        to_label: A table to write the `to_label_rows` rows most worth labelling to, each with a suggested reason.
            `Datastore.build` takes it as it is. An existing file needs `overwrite`.
        prompt: For a language model, as in `Datastore.build`. So are the options from `chat` to `trust_pickle`.
        seed: Of the split into parts, and of the rows to label.

    Raises:
        DataError: There are too few rows or errors to test a group, or a gold label is none of the model's.
    """
    check_choice("precision", precision, Precision)
    check_number("to_label_rows", to_label_rows, whole=True, least=1)
    check_number("batch_size", batch_size, whole=True, least=1)
    check_number("seed", seed, whole=True, least=0)
    writer = None if to_label is None else TableWriter(to_label, overwrite=overwrite)
    columns = Columns(text=text_column, text_pair=text_pair_column, group=group_column)
    rows = read_all(data, columns, required=[text_column, text_pair_column, group_column, gold_column])
    _check_rows(len(np.unique(rows.identity.units)), rows.table.name)
    encoder = load_encoder(
        model,
        earlier=None,
        prompt=prompt_of(prompt, chat, candidate_labels, max_new_tokens, hypothesis_template, multi_label),
        trust_pickle=trust_pickle,
        max_length=max_length,
        tokenizer=tokenizer,
        revision=model_revision,
        device=device,
    )
    notify_of_missing_hypothesis(encoder, columns)
    if gold_column is None and encoder.head.kind == "regression":
        raise _no_uncertainty()
    seen = survey(
        encoder,
        rows,
        gold_column=gold_column,
        label_map=label_map,
        tolerance=tolerance,
        precision=precision,
        batch_size=batch_size,
    )
    found = find_groups(seen, seed=seed)
    setup = Setup(
        model=encoder.identity.id,
        revision=encoder.identity.commit,
        prompt=encoder.prompt,
        max_length=encoder.max_length,
        columns=columns,
        gold_column=gold_column,
        label_map={str(value): None if name is None else str(name) for value, name in (label_map or {}).items()},
    )
    if writer is None:
        return found.model_copy(update={"setup": setup})
    picked = first_rows(seen, found, to_label_rows, seed=seed)
    with writer:
        writer.write(sheet(seen, picked))
    return found.model_copy(update={"setup": setup, "to_label_rows": len(picked)})


def find_groups(seen: Survey, *, seed: int = 0) -> Discovery:
    """The groups of a table that the model has been run on."""
    has_gold = seen.gold_column is not None
    independent = _independent(seen, ~np.isnan(seen.errors) if has_gold else np.ones(len(seen), bool), seed)
    _check_rows(len(independent), seen.name, f" with a label in {seen.gold_column!r}" if has_gold else "")
    threshold = None if has_gold else _threshold(seen, independent)
    flagged = seen.errors == 1 if threshold is None else seen.uncertainty > threshold
    if has_gold:
        _check_errors(int(flagged[independent].sum()), len(independent), seen.name)

    gold = np.unique([str(name) for name in seen.gold], return_inverse=True)[1]
    with progress("Finding groups"):
        regions, tried = confirmed_regions(seen.points, flagged, independent, gold)
    regions.sort(key=lambda region: (-flagged[region.held_out].mean(), region.p_value))
    vocabulary = Vocabulary([seen.inputs[row] for row in independent[:_WORD_SAMPLE]] if regions else [])
    groups: list[Group] = []
    for region in regions:
        groups.append(_describe(seen, flagged, region, vocabulary, taken=[group.name for group in groups]))
    overall = rate(flagged[independent].sum(), len(independent))
    return Discovery(
        groups=groups,
        grouped_by="errors" if has_gold else "uncertainty",
        data=seen.name,
        rows=len(seen),
        independent_rows=len(independent),
        flagged_rows=int(flagged.sum()),
        error_rate=overall if has_gold else None,
        uncertain_rate=None if has_gold else overall,
        uncertain_above=threshold,
        tried=tried,
        text_hashes=record_of(seen.identity.forms),
    )


def _independent(seen: Survey, usable: Mask, seed: int) -> Ids:
    """One usable row of each set of near-copies or group, in a random order that ignores that of the table."""
    order = np.argsort(scrambled(seen.identity.texts, seed + 1), kind="stable")
    order = order[usable[order]]
    return order[np.sort(np.unique(seen.identity.units[order], return_index=True)[1])]


def _threshold(seen: Survey, independent: Ids) -> float:
    if np.isnan(seen.uncertainty).any():
        raise _no_uncertainty()
    return float(np.quantile(seen.uncertainty[independent], 1 - UNCERTAIN_SHARE))


def _describe(seen: Survey, flagged: Mask, region: Confirmed, vocabulary: Vocabulary, taken: Sequence[str]) -> Group:
    rows, has_gold = _by_typicality(seen, flagged, region.rows), seen.gold_column is not None
    hits, others = rows[flagged[rows]], rows[~flagged[rows]]
    distinct = hits[np.sort(np.unique(seen.identity.forms[hits], return_index=True)[1])]
    words = vocabulary.telling_words([seen.inputs[row] for row in distinct[:_WORD_SAMPLE]])
    confusions = Counter((seen.gold[row], seen.predictions[row]) for row in hits).most_common(_CONFUSIONS)
    held_out_rate = rate(flagged[region.held_out].sum(), len(region.held_out))
    return Group(
        name=name_of(words, seen.inputs[rows[0]].text, taken),
        words=words,
        rows=seen.positions[rows].tolist(),
        flagged_rows=len(hits),
        error_rate=held_out_rate if has_gold else None,
        uncertain_rate=None if has_gold else held_out_rate,
        tested_rows=len(region.held_out),
        p_value=region.p_value,
        confusions=[Mistake(gold=gold, prediction=prediction, rows=count) for (gold, prediction), count in confusions],
        examples=[
            Row(
                position=int(seen.positions[row]),
                text=seen.inputs[row].text,
                text_pair=seen.inputs[row].text_pair,
                prediction=seen.predictions[row],
                gold=seen.gold[row],
                flagged=bool(flagged[row]),
            )
            for row in (*distinct[:_FLAGGED_EXAMPLES], *others[:_OTHER_EXAMPLES])
        ],
    )


def _by_typicality(seen: Survey, flagged: Mask, rows: Ids) -> Ids:
    """The flagged rows and then the others, each by closeness to the mean of the flagged ones."""
    hits = rows[flagged[rows]]
    total = seen.points[hits[np.unique(seen.identity.forms[hits], return_index=True)[1]]].sum(axis=0)
    dots = (seen.points @ total)[rows]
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
        raise DataError(
            f"Expected at least {FEWEST_ERRORS} errors to group, but {counted}. Give a larger or harder table, or "
            f"leave out {_GOLD} to group the rows by the model's uncertainty."
        )
    if rows - errors < FEWEST_ERRORS:
        raise DataError(
            f"Expected at least {FEWEST_ERRORS} right answers to compare the errors with, but {counted}. Check that "
            f"{_GOLD} holds this model's task, and that {option_name('label_map')} does not swap its labels."
        )


def _no_uncertainty() -> KnnPipelineError:
    return KnnPipelineError(f"A regression has no uncertainty to group rows by. Give its right values in {_GOLD}.")
