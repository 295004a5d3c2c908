"""The rows most worth a person's label: the first ones of a datastore, and the next ones for one that exists."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.discovery.results import Discovery
from knn_pipeline.analysis.discovery.space import EmbeddedTable, varied
from knn_pipeline.analysis.exclusion import record_of, remember
from knn_pipeline.datastore.building.sources import SOURCE_TABLE
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import BACKGROUND_LABEL, SUGGESTED_PREFIX

REASON = "reason"
# A group needs some rows to win a vote, and the rest of the table needs most of the sheet.
_ROWS_OF_A_GROUP, _SHARE_OF_GROUPS = 5, 1 / 3
_SHARE_OF_ERRORS, _SHORT_CHARACTERS = 2 / 3, 200
_SHORTLIST = 4
# Each prediction has a random direction of this length. One dimension apiece would be too many for generated text.
_MARK_LENGTH, _MARK_DIMENSIONS = 0.7, 32


@dataclass(frozen=True)
class ToLabel:
    """A row by its position in the table, with a label to confirm where there is one to suggest."""

    position: int
    suggestion: str | None
    why: str


def first_rows(table: EmbeddedTable, found: Discovery | None, count: int, *, seed: int = 0) -> list[ToLabel]:
    """Typical and varied rows: some of each group under its name, and then those that stand for the rest.

    An ordinary row is suggested as background. An error outside the groups has no suggestion, and neither has a group
    such as "over 60 words", which no passage can hold. Without other groups, short errors come first.
    """
    groups, ungrouped = [one for one in found.groups if one.kind == "similar"] if found else [], table.distinct
    picked: list[ToLabel] = []
    if found and not groups and (is_error := table.errors[ungrouped] == 1).any():
        quota = math.ceil(count * _SHARE_OF_ERRORS)
        rows = varied(table.points, _short(table, ungrouped[is_error], quota), quota, seed=seed)
        picked += [ToLabel(int(table.positions[row]), None, "the model is wrong here") for row in rows]
        ungrouped = _short(table, np.setdiff1d(ungrouped, rows), count - len(rows))
    for group in groups:
        share = round(count * max(_SHARE_OF_GROUPS / len(groups), len(group.rows) / len(table)))
        quota = max(min(share, max(_ROWS_OF_A_GROUP, round(count * len(group.rows) / len(table)))), 1)
        # The flagged rows come first. The others make up the number in a small group.
        members = np.intersect1d(table.rows_at(group.rows[: max(group.flagged_rows, quota)]), table.distinct)
        rows = varied(table.points, members, min(quota, count - len(picked)), seed=seed)
        picked += [ToLabel(int(table.positions[row]), group.name, "typical of its group") for row in rows]
        ungrouped = np.setdiff1d(ungrouped, table.rows_at(group.rows))
    for row in varied(_with_predictions(table), ungrouped, count - len(picked), seed=seed):
        wrong = table.errors[row] == 1
        why = "the model is wrong here" if wrong else "stands for many rows like it"
        picked.append(ToLabel(int(table.positions[row]), None if wrong else BACKGROUND_LABEL, why))
    return picked


def _short(table: EmbeddedTable, rows: Ids, count: int) -> Ids:
    """Those of `rows` that are quickly read or, if they are under `count`, the shortest `count`."""
    sizes = np.array([sum(len(text or "") for text in table.inputs[row]) for row in rows])
    return np.sort(rows[np.argsort(sizes, kind="stable")[: max(count, int((sizes <= _SHORT_CHARACTERS).sum()))]])


def _with_predictions(table: EmbeddedTable) -> Vectors:
    """The points, moved apart by their predictions, so that a varied pick has rows of every class."""
    names, classes = np.unique(np.array(table.predictions, object), return_inverse=True)
    marks = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(names), _MARK_DIMENSIONS))
    return np.hstack([table.points, marks[classes] * np.float32(_MARK_LENGTH / _MARK_DIMENSIONS**0.5)])


def next_rows(
    table: EmbeddedTable,
    doubt: Floats,
    strangeness: Floats,
    count: int,
    *,
    leave_out: Sequence[int] = (),
    seed: int = 0,
) -> list[ToLabel]:
    """Varied rows that a datastore explains badly. Errors count for more.

    Args:
        doubt: For each row, 1 less the largest share of its vote.
        strangeness: 1 less its support, or 0 where the datastore cannot tell that.
        leave_out: Positions in the table that are labelled or were skipped. Their near-copies go with them.
    """
    worth = doubt + strangeness / 2 + (table.errors == 1) / 2
    forms = table.identity.plain_forms
    rows = table.distinct[~np.isin(forms[table.distinct], forms[table.rows_at(leave_out)])]
    rows = varied(table.points, rows[np.argsort(-worth[rows], kind="stable")[: _SHORTLIST * count]], count, seed=seed)

    def why(row: int) -> str:
        if strangeness[row] > 1 - LOW_SUPPORT:
            return "unlike every stored example"
        if table.errors[row] == 1:
            return "the model is wrong here"
        return "several reasons could fit" if doubt[row] > 0.3 else "stands for many rows like it"

    return [ToLabel(int(table.positions[row]), None, why(row)) for row in rows[np.argsort(-worth[rows], kind="stable")]]


def sheet(table: EmbeddedTable, picked: Sequence[ToLabel]) -> pa.Table:
    """The table that a person fills in, and that `Datastore.build` takes filled in or not."""
    rows = np.searchsorted(table.positions, [entry.position for entry in picked])
    columns: dict[str, Sequence[str | None]] = {TEXT: [table.inputs[row].text for row in rows]}
    if any(pair is not None for _, pair in table.inputs):
        columns[TEXT_PAIR] = [table.inputs[row].text_pair for row in rows]
    columns |= {
        REASON: [None] * len(rows),
        SUGGESTED_PREFIX + REASON: [entry.suggestion for entry in picked],
        "prediction": [table.predictions[row] for row in rows],
    }
    if table.gold_column is not None:
        columns["gold"] = [table.gold[row] for row in rows]
    cells = {name: pa.array(values, pa.string()) for name, values in columns.items()}
    source = remember(table.name, record_of(table.identity.plain_forms))
    return pa.table(cells | {"position": pa.array(table.positions[rows]), SOURCE_TABLE: pa.array([source] * len(rows))})
