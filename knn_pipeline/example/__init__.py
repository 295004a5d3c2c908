"""The built-in example: a sentiment model, explained by twelve reasons that customers give.

The reviews in `reviews.tsv` are model-written and model-labelled. `encoded/` holds their datastore in the compact form
of `compact.py`, so that a first answer does not wait for a build. `make example` writes it anew.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from knn_pipeline.registration import EXAMPLE_COMMIT, EXAMPLE_MODEL

if TYPE_CHECKING:
    from knn_pipeline.datastore.store import Datastore
    from knn_pipeline.models.interface import Encoder

REVIEWS = Path(__file__).with_name("reviews.tsv")
ENCODED = Path(__file__).with_name("encoded")
# Naming the site and the pooling saves three quarters of the search for a representation.
SETTINGS: dict[str, Any] = {"site": "ffn_input", "pooling": "mean"}


def example_datastore() -> "Datastore":
    """The example's datastore, as it ships. It is held in memory, so changing it changes no file."""
    from knn_pipeline.datastore.store import Datastore
    from knn_pipeline.example.compact import read_compact

    return Datastore(read_compact(ENCODED))


def example_for(encoder: "Encoder") -> "Datastore | None":
    """The example's datastore, if this is its model."""
    from knn_pipeline.datastore.storage.manifest import MANIFEST, parse_manifest

    info = parse_manifest((ENCODED / MANIFEST).read_bytes(), str(ENCODED))
    return example_datastore() if encoder.head.names == info.classes and not encoder.difference(info.model) else None


def build_example() -> "Datastore":
    """The example's datastore, built from its reviews."""
    from knn_pipeline.datastore.store import Datastore
    from knn_pipeline.models.sentence_encoder import DEFAULT_EMBEDDER

    return Datastore.build(
        REVIEWS,
        model=EXAMPLE_MODEL,
        model_revision=EXAMPLE_COMMIT,
        label_columns=["reason"],
        label_separator=";",
        null_label="no reason",
        embedder=DEFAULT_EMBEDDER,
        precision="exact",
        device="cpu",
        source="Model-written and model-labelled customer reviews that ship with knn_pipeline",
        license="apache-2.0",
        **SETTINGS,
    )
