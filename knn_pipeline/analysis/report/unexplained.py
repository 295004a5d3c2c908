"""The deciding passages that hold no known reason, in groups. Each group may be the next reason to add.

The datastore says how alike a group must be: its passages lie as near to each other as those of a stored reason do.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

import numpy as np

from knn_pipeline.analysis.discovery.naming import Vocabulary, name_of
from knn_pipeline.analysis.rates import rate
from knn_pipeline.analysis.report.examples import EXAMPLES, Entry, InputSample, Record, excerpt
from knn_pipeline.analysis.report.results import UnexplainedGroup
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import TextInput

_FEWEST_PASSAGES, _LEAST_SHARE, _MOST_GROUPS, _SHOWN = 5, 0.01, 8, 5
# Where no reason has passages enough to tell, a group has this share of the spread of all stored passages.
_USUAL_SPREAD = 0.7


class UnexplainedSample(InputSample):
    """Inputs whose deciding passage is unlikely to hold any of the stored reasons."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._rows, self._background = 0, list[TextInput]()
        self._stored: LabelledPassages | None = None

    def add(self, batch: Batch, reasons: Reasons, records: Sequence[Record]) -> None:
        if (weighing := reasons.weighing) is None or weighing.beats_chance is False:
            return
        self._stored, cut, columns = weighing.votes.stored, weighing.ablation.cut, reasons.contents.info.columns
        self._background = self._background or [TextInput(excerpt(one.text)) for one in cut.alone[:2_000]]
        for i, place in enumerate(weighing.unexplained_passages.tolist()):
            if place >= 0 and weighing.votes.presence[place].max() < 0.5:
                self._rows += 1
                text, pair = cut.alone[place]
                record = records[i] | {columns.text: text} | ({columns.text_pair: pair} if columns.text_pair else {})
                passage = TextInput(cut.spans[i][place - cut.starts[i]].of(cut.inputs[i]))
                self.offer(batch, reasons, i, weighing.votes.keys[place], record, passage)

    @cached_property
    def groups(self) -> list[UnexplainedGroup]:
        """Once all rows have come. Sizes are scaled up from the sample."""
        entries, groups = self.entries(), list[UnexplainedGroup]()
        scale = self._rows / max(sum(entry.copies for entry in entries), 1)
        vocabulary = Vocabulary([entry.input for entry in entries] + self._background)
        for members in self._clusters:
            words = vocabulary.telling_words(texts := [entry.input for entry in members])
            errors = [entry.error for entry in members if not np.isnan(entry.error)]
            groups.append(
                UnexplainedGroup(
                    rows=round(scale * sum(entry.copies for entry in members)),
                    name=name_of([], texts, [group.name for group in groups]),
                    words=words,
                    passages=[excerpt(text, 200) for text, _ in dict.fromkeys(texts)][:_SHOWN],
                    error_rate=rate(sum(errors), len(errors)),
                    examples=[entry.example for entry in members[:EXAMPLES]],
                )
            )
        return groups

    def pick(self, count: int) -> list[Record]:
        """Passages to label. The groups take turns, each offering its most typical ones first."""
        offers = (
            [entry.record | {"selected_for": f"decided, and has no known reason: {group.name}"} for entry in members]
            for group, members in zip(self.groups, self._clusters, strict=True)
        )
        return [record for turn in zip_longest(*offers) for record in turn if record][:count]

    @cached_property
    def _clusters(self) -> list[list[Entry]]:
        """By average linkage, largest first, each with its most central member first."""
        from scipy.cluster.hierarchy import fcluster, linkage
        from sklearn.metrics import euclidean_distances

        entries = self.entries()
        if self._stored is None or len(entries) < _FEWEST_PASSAGES:
            return []
        known = _by_reason(self._stored)
        spreads = [_spread(keys) for keys in known if len(keys) > 2]
        limit = float(np.median(spreads)) if spreads else _USUAL_SPREAD * _spread(self._stored.encoded.keys)
        points = np.stack([entry.point for entry in entries]).astype(np.float64)
        squared = euclidean_distances(points, squared=True)
        numbers = fcluster(linkage(squared[np.triu_indices(len(points), 1)], "average"), limit, "distance")
        clusters = []
        for number in np.argsort(-np.bincount(numbers), kind="stable"):
            rows = np.flatnonzero(numbers == number)
            if len({entries[i].input for i in rows}) < max(_FEWEST_PASSAGES, _LEAST_SHARE * len(entries)):
                continue
            # Passages that would join a stored reason by the same rule are doubtful cases of it, and nothing new.
            if all(euclidean_distances(points[rows], keys, squared=True).mean() > limit for keys in known):
                clusters.append([entries[i] for i in rows[np.argsort(squared[np.ix_(rows, rows)].sum(axis=1))]])
        return clusters[:_MOST_GROUPS]


def _by_reason(stored: LabelledPassages) -> list[Floats]:
    """The keys of up to 200 stored passages of each reason."""
    passages, slots = np.nonzero(stored.shares >= 0.5)
    reasons = stored.labels.ids[stored.rows[passages], slots]
    return [stored.encoded.keys[passages[reasons == one][:200]].astype(np.float64) for one in np.unique(reasons)]


def _spread(keys: Floats | Vectors) -> float:
    """The mean squared distance between two of the keys."""
    return 2 * float(keys.var(axis=0, ddof=1, dtype=np.float64).sum()) if len(keys) > 1 else 0.0
