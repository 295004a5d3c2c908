"""An open datastore. It never changes: adding or tuning makes a new one, so readers need no lock."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import Index, Searcher
from knn_pipeline.datastore.search.keys import StoredKeys
from knn_pipeline.datastore.storage.manifest import BuildConfig, Quality, RequestedSettings, Settings
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.errors import DatastoreError, KnnPipelineError
from knn_pipeline.scoring.conformal import Calibration
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, Vectors, recalibrate
from knn_pipeline.text import KnownLabels, listing
from knn_pipeline.types import Representation, option_name

CPU = torch.device("cpu")

# The model of a datastore that was saved inside that model's folder, wherever the two are moved.
FOLDER_ABOVE = ".."


@dataclass(frozen=True, eq=False)
class LabelSet:
    name: str
    labels: Labels
    null_label: str | None
    identity: RowIdentity
    index: Index
    requested: RequestedSettings
    settings: Settings
    quality: Quality | None
    calibration: Calibration | None = None
    passages: LabelledPassages | None = None
    _searchers: dict[torch.device, Searcher] = field(default_factory=dict, init=False, repr=False)

    def search(
        self, vectors: Vectors, k: int, *, leave_out: RowIdentity | None = None, device: torch.device = CPU
    ) -> Neighbors:
        """The nearest rows that have a label in this set, less the near-copies and group of each of `leave_out`."""
        if device not in self._searchers:
            self._searchers[device] = Searcher(self.index, self.labels.labelled, self.identity, device)
        return self._searchers[device].search(vectors, k, leave_out)

    @cached_property
    def null(self) -> int | None:
        """The null label's id."""
        return None if self.null_label is None else self.labels.names.index(self.null_label)

    @cached_property
    def label_weights(self) -> Floats:
        return self.labels.weights(self.null_label, self.settings.null_weight)

    def recalibrated(self, plain: Floats) -> Floats:
        """The (n, labels) probabilities of a plain vote at the tuned k and temperature."""
        return recalibrate(plain, self.settings.power, self.label_weights)

    def summary(self) -> dict[str, Any]:
        presence = self.passages and self.passages.presence
        return {
            "labels": self.labels.counts_by_name,
            "null_label": self.null_label,
            "model_labelled": len(self.labels.labelled) - len(self.labels.confirmed.labelled),
            "settings": self.settings.model_dump(mode="json"),
            "statements": held_out.model_dump(mode="json") if presence and (held_out := presence.held_out) else None,
            "quality": None if self.quality is None else self.quality.model_dump(mode="json"),
        }

    @cached_property
    def conflicts(self) -> Ids:
        """The first row of each text that has a copy or near-copy with other labels."""
        rows = self.labels.confirmed.labelled
        rows = rows[np.argsort(self.identity.plain_forms[rows], kind="stable")]
        texts, labels = self.identity.plain_forms[rows], np.sort(self.labels.ids[rows], axis=1)
        differs = (texts[1:] == texts[:-1]) & (labels[1:] != labels[:-1]).any(axis=1)
        return np.sort(rows[np.searchsorted(texts, np.unique(texts[1:][differs]))])


@dataclass(frozen=True, eq=False)
class DatastoreContents:
    info: BuildConfig
    rows: Rows
    label_sets: Mapping[str, LabelSet]

    @property
    def stored_keys(self) -> dict[Representation, StoredKeys]:
        """All rows' vectors at each representation that a label set uses."""
        return {name: keys for label_set in self.label_sets.values() for name, keys in label_set.index.parts.items()}

    def choose(self, names: Sequence[str] | str | None) -> list[LabelSet]:
        """The label sets of these names, or all of them."""
        names = list(self.label_sets) if names is None else [names] if isinstance(names, str) else names
        unknown = [name for name in names if name not in self.label_sets]
        if unknown or not names:
            raise KnnPipelineError(
                f"Expected label sets from {listing(list(self.label_sets))}, and got {unknown}.",
                "Name one of those in label_sets= (--label-set), or leave it out to get them all.",
            )
        return [self.label_sets[name] for name in dict.fromkeys(names)]

    def choose_one(self, name: str | None, holding: Iterable[object] = ()) -> LabelSet:
        """The label set that is named, or the only one, or the only one that has all the labels in `holding`."""
        if name is not None and name not in self.label_sets:
            expected = f" to be one of {listing(list(self.label_sets))}, and got {name!r}."
            raise KnnPipelineError(["Expected ", option_name("label_set"), expected])
        sets = self.choose(name)
        for label in holding if len(sets) > 1 else ():
            if not (having := [one for one in self.choose(None) if KnownLabels(one.labels.names).find(label)]):
                raise unknown_label(label, "This datastore", [known for one in sets for known in one.labels.names])
            sets = [one for one in sets if one in having]
        if len(sets) != 1:
            cause = f"This datastore has the label sets {listing(list(self.label_sets))}."
            raise KnnPipelineError([cause, " Name one with ", option_name("label_set"), "."])
        return sets[0]


def unknown_label(label: object, where: str, known: Sequence[str]) -> DatastoreError:
    nearest = difflib.get_close_matches(str(label), known, n=5, cutoff=0)
    return DatastoreError(f"{where} has no label {str(label)!r:.80}. The nearest are {listing(nearest)}.")


def with_model(contents: DatastoreContents, name: str | None, commit: str | None = None) -> DatastoreContents:
    """The same datastore, naming another place for the same model."""
    model = replace(contents.info.model, id=name, commit=commit)
    return replace(contents, info=contents.info.model_copy(update={"model": model}))


def found_inside(contents: DatastoreContents, name: str | None, commit: str | None = None) -> DatastoreContents:
    """Say where the folder above is, for a datastore that names it as its model."""
    return with_model(contents, name, commit) if contents.info.model.id == FOLDER_ABOVE else contents
