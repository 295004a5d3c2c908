"""A test of effects: do people's edits change the prediction most often when they took out the first reason?"""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.perturbing import AuditSettings, sample_rows
from knn_pipeline.analysis.audit.verdicts import MIN_INDEPENDENT, Verdict, check, decide, too_few_changed
from knn_pipeline.analysis.rates import Bootstrap
from knn_pipeline.analysis.results import Estimate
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
            kept = SequenceMatcher(None, before, after).get_matching_blocks()
            counts.append(len(before) - sum(part.size for part in kept))
        return np.array(counts, float)

    def sides(self, label_set: str, first_reasons: Sequence[Ids], opposed: NDArray[np.bool_]) -> Floats:
        """(2, edits): the share of the labellings in which an edit took out the first reason, and another reason.

        Args:
            first_reasons: For each labelling, each input's first reason, or −1.
            opposed: (inputs, labels), the reasons that go with another answer. Taking one out seldom changes the
                prediction, so if such edits counted, any first reason on the prediction's side would pass.
        """
        named, reasons = np.array(first_reasons)[:, self.sources], self.reasons[label_set]
        counts = (named >= 0) & ((reasons >= 0) & ~opposed[self.sources[:, None], reasons]).any(axis=1)
        hit = (named[:, :, None] == reasons).any(axis=2)
        return np.asarray(np.mean([counts & hit, counts & ~hit], axis=1))


@dataclass(frozen=True, kw_only=True)
class EditTest:
    """The outcome of the test with people's edits.

    Attributes:
        verdict: None for the control with shuffled labels, against which the others are judged.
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


def measure_edits(changed: Floats, words: Floats, sides: Floats, shuffled: Floats, bootstrap: Bootstrap) -> EditTest:
    """`changed` says for each edit whether the prediction changed, and `words` how large the edit was."""
    difference, by_chance = (np.subtract(*bootstrap.means(changed, one)) for one in (sides, shuffled))
    claim = "edits that took out the first reason change the prediction more often than other edits"
    beyond = "edits of the first reason stand out more than they do with shuffled labels"
    checks = [check(claim, difference, MARGIN), check(beyond, difference - by_chance, MARGIN)]
    obstacle = too_few_changed(int(changed[sides.any(axis=0)].sum()), "The edits")
    if min(texts := [bootstrap.independent(side) for side in sides]) < MIN_INDEPENDENT:
        obstacle = (
            f"A verdict needs {MIN_INDEPENDENT} independent texts with an edit of the first reason, and as many with "
            f"another edit, but there are {texts[0]} and {texts[1]}."
        )
    return EditTest(
        verdict=decide(checks, bootstrap, obstacle),
        edits=round(sides.sum()),
        first_reason_edits=round(sides[0].sum()),
        first_reason=bootstrap.mean(changed, sides[0]),
        other_reasons=bootstrap.mean(changed, sides[1]),
        difference=checks[0].effect,
        first_reason_words=bootstrap.mean(words, sides[0]).value,
        other_reasons_words=bootstrap.mean(words, sides[1]).value,
    )
