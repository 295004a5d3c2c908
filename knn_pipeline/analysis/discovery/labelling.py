"""The rows most worth a person's label: the first ones of a datastore, and the next ones for one that exists."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.discovery.results import REGIONS, Discovery, Group
from knn_pipeline.analysis.discovery.space import EmbeddedTable, deciding, varied
from knn_pipeline.analysis.exclusion import record_of, remember
from knn_pipeline.datastore.building.sources import SOURCE_TABLE
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats, Vectors
from knn_pipeline.types import BACKGROUND_LABEL, SUGGESTED_PREFIX

REASON = "reason"
# A group needs some rows to win a vote, and the rest of the table needs most of the sheet.
_ROWS_OF_A_GROUP, _SHARE_OF_GROUPS = 5, 1 / 3
_SHARE_OF_ERRORS, _SHORT_CHARACTERS = 2 / 3, 200
_SHORTLIST = 4
# Each prediction has a random direction of this length. One dimension apiece would be too many for generated text.
_MARK_LENGTH, _MARK_DIMENSIONS = 0.7, 32


def first_rows(table: EmbeddedTable, groups: Sequence[Group], count: int, *, seed: int = 0) -> dict[int, str | None]:
    """Typical and varied rows, errors first, each with the reason to suggest for it.

    Some rows of each of the `groups` go under its name, and those that stand for the rest are background. An error
    outside the groups has no suggestion. Without any group, errors get most of the sheet.
    """
    picked, rest = dict[int, str | None](), table.distinct
    if not groups:
        rows = varied(table.points, rest[table.errors[rest] == 1], math.ceil(count * _SHARE_OF_ERRORS), seed=seed)
        picked, rest = dict.fromkeys(rows.tolist()), np.setdiff1d(rest, rows)
    for group in groups:
        share = round(count * max(_SHARE_OF_GROUPS / len(groups), len(group.rows) / len(table)))
        quota = max(min(share, max(_ROWS_OF_A_GROUP, round(count * len(group.rows) / len(table)))), 1)
        # The flagged rows come first. The others make up the number in a small group.
        members = np.intersect1d(table.rows_at(group.rows[: max(group.flagged_rows, quota)]), table.distinct)
        rows = varied(table.points, members, min(quota, count - len(picked)), seed=seed)
        picked |= dict.fromkeys(rows.tolist(), group.name)
        rest = np.setdiff1d(rest, table.rows_at(group.rows))
    rows = varied(_with_predictions(table), rest, count - len(picked), seed=seed)
    for row in sorted(rows.tolist(), key=lambda row: table.errors[row] != 1):
        picked[row] = None if table.errors[row] == 1 else BACKGROUND_LABEL
    return picked


def _with_predictions(table: EmbeddedTable) -> Vectors:
    """The points, moved apart by their predictions, so that a varied pick has rows of every class."""
    names, classes = np.unique(np.array(table.predictions, object), return_inverse=True)
    marks = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(names), _MARK_DIMENSIONS))
    return np.hstack([table.points, marks[classes] * np.float32(_MARK_LENGTH / _MARK_DIMENSIONS**0.5)])


def next_rows(
    table: EmbeddedTable, doubt: Floats, strangeness: Floats, count: int, leave_out: list[int]
) -> list[tuple[int, str]]:
    """Varied rows that a datastore explains badly, each with why it is worth a label. Errors count for more.

    Args:
        doubt: For each row, 1 less the largest share of its vote.
        strangeness: 1 less its support, or 0 where the datastore cannot tell that.
        leave_out: The rows that are labelled or were skipped. Their near-copies go with them.
    """
    worth = doubt + strangeness / 2 + (table.errors == 1) / 2
    forms = table.identity.plain_forms
    rows = table.distinct[~np.isin(forms[table.distinct], forms[leave_out])]
    rows = varied(table.points, rows[np.argsort(-worth[rows], kind="stable")[: _SHORTLIST * count]], count)

    def why(row: int) -> str:
        if strangeness[row] > 1 - LOW_SUPPORT:
            return "unlike every stored example"
        if table.errors[row] == 1:
            return "the model is wrong here"
        return "several reasons could fit" if doubt[row] > 0.3 else "stands for many rows like it"

    return [(row, why(row)) for row in rows[np.argsort(-worth[rows], kind="stable")].tolist()]


def sheet(table: EmbeddedTable, found: Discovery, encoder: Encoder, options: Mapping[str, Any]) -> pa.Table:
    """The table that a person fills in, and that `Datastore.build` takes filled in or not.

    A group such as "over 60 words" is no reason that a text could hold. A long text is cut to its deciding passage,
    unless some group is about whole texts.
    """
    groups = [one for one in found.groups if one.kind in REGIONS]
    picked = first_rows(table, groups, options["to_label_rows"], seed=options["seed"])
    whole = shown = [table.inputs[row] for row in picked]
    if all(one.kind == "passage" for one in groups):
        long = [one for one in whole if max(len(text or "") for text in one) > _SHORT_CHARACTERS]
        results = Explainer(None, encoder).explain(
            long, options_of(PipelineOptions, {**options, "evidence": "passages"})
        )
        cut = {one: one._replace(**dict([deciding(one, result)])) for one, result in zip(long, results, strict=True)}
        shown = [cut.get(one, one) for one in whole]
    columns: dict[str, Sequence[str | None]] = {TEXT: [one.text for one in shown]}
    if any(pair is not None for _, pair in table.inputs):
        columns[TEXT_PAIR] = [one.text_pair for one in shown]
    columns |= {
        REASON: [None] * len(picked),
        SUGGESTED_PREFIX + REASON: list(picked.values()),
        "prediction": [table.predictions[row] for row in picked],
    }
    if table.gold_column is not None:
        columns["gold"] = [table.gold[row] for row in picked]
    if shown != whole:
        columns["whole_text"] = ["\n".join(filter(None, one)) for one in whole]
    columns[SOURCE_TABLE] = [remember(table.name, record_of(table.identity.plain_forms))] * len(picked)
    cells = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
    return cells.add_column(len(columns) - 1, "position", pa.array(table.positions[list(picked)]))
