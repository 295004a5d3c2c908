"""A test of effects: do people's edits change the prediction most often when they took out the first reason?"""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.settings import AuditSettings, sample_rows
from knn_pipeline.analysis.audit.verdicts import (
    MIN_CHANGED_ROWS,
    MIN_UNITS,
    Bootstrap,
    Estimate,
    Samples,
    Verdict,
    estimate,
    judge,
)
from knn_pipeline.datastore.building.reading import read_batches
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.errors import DataError
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)

MARGIN = 0.05
EDITED_TEXT, EDITED_TEXT_PAIR = "edited_text", "edited_text_pair"


@dataclass(frozen=True, kw_only=True)
class Edits:
    """A table of edits.

    Attributes:
        inputs: The distinct texts before editing, and `identity` their identities.
        sources: For each edit, its position in `inputs`.
        reasons: By label set, the (edits, m) ids of the labels that each edit took out, padded with −1.
    """

    inputs: list[TextInput]
    identity: RowIdentity
    sources: Ids
    edited: list[TextInput]
    reasons: dict[str, Ids]

    @cached_property
    def words_changed(self) -> Floats:
        """For each edit, how many of the original's words it did not keep."""
        counts = []
        for source, edited in zip(self.sources, self.edited, strict=True):
            before, after = (" ".join(filter(None, one)).split() for one in (self.inputs[source], edited))
            counts.append(
                len(before) - sum(part.size for part in SequenceMatcher(None, before, after).get_matching_blocks())
            )
        return np.array(counts, float)


@dataclass(frozen=True, kw_only=True)
class EditTest:
    """The outcome of the test with people's edits.

    Attributes:
        verdict: None where this is itself the control.
        edits: The edits that count: their text has a first reason, and their own reason does not go against the
            prediction.
        first_reason_edits: Those that took out the first reason. With shuffled labels, the mean over the shuffles.
        first_reason: The share of those that changed the prediction.
        other_reasons: That share among the other edits.
        first_reason_words: How many words such an edit changed, on average.
        other_reasons_words: Likewise.
    """

    verdict: Verdict | None
    edits: int
    first_reason_edits: int
    first_reason: Estimate
    other_reasons: Estimate
    difference: Estimate
    first_reason_words: float
    other_reasons_words: float


def read_edits(
    data: Data, columns: Columns, required: Sequence[str], label_sets: Sequence[LabelSet], settings: AuditSettings
) -> Edits:
    """The edits of at most `settings.max_rows` texts. Label sets without a column in the table get no such test."""
    names = [label_set.name for label_set in label_sets]
    wanted = {"required": [*required, EDITED_TEXT], "optional": [EDITED_TEXT_PAIR, *names]}
    (batch,) = read_batches(data, columns, batch_rows=sys.maxsize, **wanted)
    table, before, identity = batch.table, batch.inputs, batch.identity
    texts = table.texts(EDITED_TEXT)
    pairs = table.texts(EDITED_TEXT_PAIR) if table.has(EDITED_TEXT_PAIR) else [None] * len(table)
    rows = zip(batch.positions, before, strict=True)
    after = [TextInput(texts[row] or one.text, pairs[row] or one.text_pair) for row, one in rows]
    typed = {name: batch.labels(name, columns.label_separator) for name in names}
    if not (named := [label_set for label_set in label_sets if any(typed[label_set.name])]):
        raise DataError(
            f"Expected edits= (--edits) to name the reason that each edit took out, in a column named after one of the "
            f"label sets {names}, but it names none."
        )
    differing = np.flatnonzero([one != edited for one, edited in zip(before, after, strict=True)])
    if not len(differing):
        raise DataError(
            f"Expected {EDITED_TEXT!r} in edits= (--edits) to differ from the text, but in every row it is blank or "
            "the same. Fill it in."
        )
    if idle := len(before) - len(differing):
        logger.warning("Edits left out because their %r is blank or the same as the text: %d.", EDITED_TEXT, idle)
    _, firsts, sources = np.unique(identity.texts[differing], return_index=True, return_inverse=True)
    chosen = sample_rows(len(firsts), settings.max_rows, settings.seed)
    is_kept = np.isin(sources, chosen)
    starts, kept = differing[firsts[chosen]], differing[is_kept]
    return Edits(
        inputs=[before[row] for row in starts],
        identity=identity[starts],
        sources=np.searchsorted(chosen, sources[is_kept]),
        edited=[after[row] for row in kept],
        reasons={label_set.name: _label_ids(label_set, typed[label_set.name])[kept] for label_set in named},
    )


def _label_ids(label_set: LabelSet, typed: Sequence[Sequence[str]]) -> Ids:
    rows = LabelMerger(label_set.name, label_set.labels.names)(typed)
    if unknown := sorted({label for row in rows for label in row}.difference(label_set.labels.names)):
        raise DataError(
            f"Expected the reasons in edits= (--edits) to be labels of {label_set.name!r}, such as "
            f"{list(label_set.labels.names[:5])}, but got {unknown[:5]}. Rename them, or leave those cells blank."
        )
    return label_set.labels.encode(rows)


@dataclass(frozen=True)
class EditsByReason:
    """For each edit, the share of labellings in which it took out the first reason, and in which it took another."""

    first: Floats
    other: Floats

    @classmethod
    def of(cls, first_reasons: Ids, sources: Ids, reasons: Ids, opposed: NDArray[np.bool_]) -> "EditsByReason":
        """`first_reasons` is (labellings, inputs), with −1 for none.

        `opposed` is (edits, labels). Taking out a reason that goes with another answer seldom changes the prediction.
        If such edits counted, any first reason on the prediction's side would pass.
        """
        named = first_reasons[:, sources]
        counts = (named >= 0) & ((reasons >= 0) & ~np.take_along_axis(opposed, reasons, axis=1)).any(axis=1)
        hit = (named[:, :, None] == reasons).any(axis=2)
        return cls((counts & hit).mean(axis=0), (counts & ~hit).mean(axis=0))

    def difference(self, changed: Floats, bootstrap: Bootstrap) -> Samples:
        return bootstrap.means_where(changed, self.first) - bootstrap.means_where(changed, self.other)


def measure_edits(
    changed: Floats, words: Floats, hits: EditsByReason, shuffled: EditsByReason, bootstrap: Bootstrap, *, judged: bool
) -> EditTest:
    """`changed` says for each edit whether the prediction changed, and `words` how large the edit was."""
    difference = hits.difference(changed, bootstrap)
    effects = {
        "edits that took out the first reason change the prediction more often than other edits": difference,
        "edits of the first reason stand out more than they do with shuffled labels": (
            difference - shuffled.difference(changed, bootstrap)
        ),
    }
    obstacle, units = None, [len(np.unique(bootstrap.groups[side > 0])) for side in (hits.first, hits.other)]
    if min(units) < MIN_UNITS:
        obstacle = (
            f"A verdict needs {MIN_UNITS} independent texts with an edit of the first reason, and as many with another "
            f"edit, but there are {units[0]} and {units[1]}."
        )
    elif (moved := int(changed[hits.first + hits.other > 0].sum())) < MIN_CHANGED_ROWS:
        obstacle = f"Only {moved} edits changed the prediction."
    verdict = judge(
        effects,
        margin=MARGIN,
        units=bootstrap.units,
        rule="Each figure is a difference between two shares of changed predictions. At least "
        f"{MIN_CHANGED_ROWS} edits must change the prediction.",
        obstacle=obstacle,
    )
    return EditTest(
        verdict=verdict if judged else None,
        edits=round((hits.first + hits.other).sum()),
        first_reason_edits=round(hits.first.sum()),
        first_reason=estimate(bootstrap.means_where(changed, hits.first)),
        other_reasons=estimate(bootstrap.means_where(changed, hits.other)),
        difference=estimate(difference),
        first_reason_words=float(bootstrap.means_where(words, hits.first)[0]),
        other_reasons_words=float(bootstrap.means_where(words, hits.other)[0]),
    )
