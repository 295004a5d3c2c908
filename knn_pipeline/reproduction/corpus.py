"""BLiMP, split as the experiment needs it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.corpora.blimp import NULL_LABELS
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.errors import DataError
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.types import TextInput


@dataclass(frozen=True, eq=False)
class Corpus:
    """95% of each paradigm's pairs are `stored`. Of those `held_out`, one half selects and the other is reported on."""

    stored: pa.Table
    held_out: pa.Table

    @classmethod
    def split(cls, sentences: pa.Table) -> "Corpus":
        """With BLiMP's 1,000 pairs a paradigm, pairs 0 to 24 select and pairs 25 to 49 are reported on."""
        ids = sentences["pair_id"].to_numpy() if sentences.num_rows else np.zeros(0, np.int64)
        half = max(1, (int(ids.max(initial=0)) + 1) // 40)
        parts = np.minimum(ids // half, 2)
        if len(np.unique(parts)) < 3:
            raise DataError("Expected three pairs or more of each BLiMP paradigm, numbered from 0. Check --blimp.")
        halves = pa.array(np.where(parts[parts < 2] == 0, "selection", "reporting"))
        return cls(sentences.filter(parts == 2), sentences.filter(parts < 2).append_column("half", halves))

    @cached_property
    def reporting(self) -> NDArray[np.bool_]:
        """Which held-out rows are in the reporting half."""
        return np.array([half == "reporting" for half in self.held_out["half"].to_pylist()])

    @cached_property
    def labels(self) -> dict[str, Labels]:
        """Those of the stored rows."""
        found = {name: np.unique(self.stored[name].to_pylist(), return_inverse=True) for name in NULL_LABELS}
        return {name: Labels(tuple(names.tolist()), ids[:, None]) for name, (names, ids) in found.items()}

    @cached_property
    def references(self) -> dict[str, NDArray[np.int64]]:
        """The (held-out rows, 1) ids of the right labels. A label that no stored row has gets an id past the last."""
        return {
            name: labels.encode([[label] for label in self.held_out[name].to_pylist()])
            for name, labels in self.labels.items()
        }


def inputs_of(rows: pa.Table) -> list[TextInput]:
    return [TextInput(text) for text in rows["text"].to_pylist()]


def identity_of(rows: pa.Table) -> RowIdentity:
    return RowIdentity.of(inputs_of(rows), rows["pair"].to_pylist())
