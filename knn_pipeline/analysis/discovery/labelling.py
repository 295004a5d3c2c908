"""The rows most worth a person's label: the first ones of a datastore, and the next ones for one that exists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.discovery.results import Discovery
from knn_pipeline.analysis.discovery.source_tables import SOURCE_TABLE, record_of, remember
from knn_pipeline.analysis.discovery.space import varied
from knn_pipeline.analysis.discovery.surveying import Survey
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.search.keys import Vectors
from knn_pipeline.storage.rows import TEXT, TEXT_PAIR
from knn_pipeline.types import BACKGROUND_LABEL, SUGGESTED_PREFIX
from knn_pipeline.voting.row_votes import Votes

REASON = "reason"
# A group needs some rows to win a vote, and the rest of the table needs most of the sheet.
_ROWS_OF_A_GROUP, _SHARE_OF_GROUPS = 5, 1 / 3
_SHORTLIST = 4
# Each prediction has a random direction of this length. One dimension apiece would be too many for generated text.
_MARK_LENGTH, _MARK_DIMENSIONS = 0.7, 32


@dataclass(frozen=True)
class ToLabel:
    """A row by its position in the table, with a label to confirm where there is one to suggest."""

    position: int
    suggestion: str | None
    why: str


def first_rows(seen: Survey, found: Discovery | None, count: int, *, seed: int = 0) -> list[ToLabel]:
    """Typical and varied rows: some of each group under its name, and then those that stand for the rest.

    An ordinary row is suggested as background. An error outside the groups has no suggestion.
    """
    groups, ungrouped = found.groups if found else [], seen.distinct
    picked: list[ToLabel] = []
    for group in groups:
        share = round(count * max(_SHARE_OF_GROUPS / len(groups), len(group.rows) / len(seen)))
        quota = max(min(share, max(_ROWS_OF_A_GROUP, round(count * len(group.rows) / len(seen)))), 1)
        # The flagged rows come first. The others make up the number in a small group.
        members = np.intersect1d(seen.rows_at(group.rows[: max(group.flagged_rows, quota)]), seen.distinct)
        rows = varied(seen.points, members, min(quota, count - len(picked)), seed=seed)
        picked += [ToLabel(int(seen.positions[row]), group.name, "typical of its group") for row in rows]
        ungrouped = np.setdiff1d(ungrouped, seen.rows_at(group.rows))
    for row in varied(_with_predictions(seen), ungrouped, count - len(picked), seed=seed):
        wrong = seen.errors[row] == 1
        why = "the model is wrong here" if wrong else "stands for many rows like it"
        picked.append(ToLabel(int(seen.positions[row]), None if wrong else BACKGROUND_LABEL, why))
    return picked


def _with_predictions(seen: Survey) -> Vectors:
    """The points, moved apart by their predictions, so that a varied pick has rows of every class."""
    names, classes = np.unique(np.array(seen.predictions, object), return_inverse=True)
    marks = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(names), _MARK_DIMENSIONS))
    return np.hstack([seen.points, marks[classes] * np.float32(_MARK_LENGTH / _MARK_DIMENSIONS**0.5)])


def next_rows(seen: Survey, votes: Votes, count: int, *, leave_out: Sequence[int] = (), seed: int = 0) -> list[ToLabel]:
    """Varied rows that a datastore explains badly, given its `votes` on all the rows. Errors count for more.

    Args:
        leave_out: Positions in the table that are labelled or were skipped. Their near-copies go with them.
    """
    doubt = 1 - votes.probabilities.max(axis=1)
    strangeness = np.zeros(len(seen)) if votes.support is None else 1 - votes.support
    worth = doubt + strangeness / 2 + (seen.errors == 1) / 2
    forms = seen.identity.forms
    rows = seen.distinct[~np.isin(forms[seen.distinct], forms[seen.rows_at(leave_out)])]
    rows = varied(seen.points, rows[np.argsort(-worth[rows], kind="stable")[: _SHORTLIST * count]], count, seed=seed)

    def why(row: int) -> str:
        if strangeness[row] > 1 - LOW_SUPPORT:
            return "unlike every stored example"
        if seen.errors[row] == 1:
            return "the model is wrong here"
        return "several reasons could fit" if doubt[row] > 0.3 else "stands for many rows like it"

    return [ToLabel(int(seen.positions[row]), None, why(row)) for row in rows[np.argsort(-worth[rows], kind="stable")]]


def sheet(seen: Survey, picked: Sequence[ToLabel]) -> pa.Table:
    """The table that a person fills in, and that `Datastore.build` takes filled in or not."""
    rows = np.searchsorted(seen.positions, [entry.position for entry in picked])
    columns: dict[str, Sequence[str | None]] = {TEXT: [seen.inputs[row].text for row in rows]}
    if any(pair is not None for _, pair in seen.inputs):
        columns[TEXT_PAIR] = [seen.inputs[row].text_pair for row in rows]
    columns |= {
        REASON: [None] * len(rows),
        SUGGESTED_PREFIX + REASON: [entry.suggestion for entry in picked],
        "prediction": [seen.predictions[row] for row in rows],
    }
    if seen.gold_column is not None:
        columns["gold"] = [seen.gold[row] for row in rows]
    cells = {name: pa.array(values, pa.string()) for name, values in columns.items()}
    source = remember(seen.name, record_of(seen.identity.forms))
    return pa.table(cells | {"position": pa.array(seen.positions[rows]), SOURCE_TABLE: pa.array([source] * len(rows))})
