"""What is measured: a classifier, its datastore and sentences that the datastore does not hold."""

from argparse import Namespace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.corpora.acceptability import load_blimp
from knn_pipeline.datastore.search.keys import joined_vectors
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.pipeline import explainer_of, load
from knn_pipeline.types import Precision, Representation, TextInput


class Workload:
    """Each piece is loaded when a part first asks for it."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        store = Datastore.from_pretrained(options.datastore)
        self.contents = store.contents
        self.label_set = self.contents.choose(options.label_set)[0]
        self.representation = self.label_set.index.representation
        self.explain = load(
            store, model=options.model, device=options.device, dtype="float32", label_sets=[self.label_set.name]
        )
        self.encoder = explainer_of(self.explain).encoder

    @cached_property
    def held_out(self) -> pa.Table:
        """BLiMP's first pairs of each paradigm, in a fixed random order."""
        table = load_blimp(self.options.blimp, max_pair_id=self.options.held_out_pairs)
        return table.take(np.random.default_rng(0).permutation(len(table)))

    def sentences(self, count: int) -> list[str]:
        return list(self.held_out["text"][:count].to_pylist())

    def stored_rows(self, count: int) -> list[dict[str, Any]]:
        """Labelled rows of the datastore, in a fixed random order."""
        rows = np.random.default_rng(0).permutation(self.label_set.labels.labelled)[:count]
        return self.contents.rows.take(rows, ["text", self.label_set.name])

    @cached_property
    def keys(self) -> NDArray[np.float32]:
        keys = self.label_set.index.keys
        return keys.take(np.arange(len(keys)))

    @cached_property
    def queries(self) -> NDArray[np.float32]:
        inputs = [TextInput(text) for text in self.held_out["text"].to_pylist()[-self.options.queries :]]
        wanted = self.label_set.index.representations
        return joined_vectors(self.encoder.encode(inputs, wanted, predict=False).vectors, wanted)

    def fast_becomes(self, representations: list[Representation]) -> Precision:
        """What `precision="fast"` comes to, on the probe that the pipeline uses."""
        rows = self.contents.rows
        return self.encoder.resolve_precision("fast", rows.inputs(rows.spread(64)), representations)

    def to_json(self) -> dict[str, Any]:
        index = self.label_set.index
        return {
            "model": type(self.encoder.model).__name__,
            "layers": self.encoder.num_layers,
            "hidden_size": self.encoder.hidden_size,
            "stored_rows": len(self.contents.rows),
            "label_set": self.label_set.name,
            "representation": str(self.representation),
            "k": self.label_set.settings.k,
            "projected": index.projection is not None,
            "index": "graph" if index.graph else "exact",
        }
