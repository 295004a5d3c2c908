"""Model-written sentences on what else people praise, complain of and report, so that no user has to give any.

The file ends with the `GENERAL_REMARKS`. The default encoder's vectors ship beside it, so that no first answer waits
for them. `make example` writes those anew.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np

from knn_pipeline.models.sentence_encoder import SentenceEncoder
from knn_pipeline.scoring.vote import Vectors
from knn_pipeline.types import ModelIdentity

_SENTENCES, _VECTORS = (Path(__file__).with_name(f"other_subjects.{suffix}") for suffix in ("txt", "npz"))


def stock_sentences() -> list[str]:
    return _SENTENCES.read_text(encoding="utf-8").splitlines()


@lru_cache(maxsize=1)
def stock_vectors(embedder: SentenceEncoder) -> Vectors:
    with np.load(_VECTORS) as shipped:
        identity = ModelIdentity(id=None, commit=None, fingerprint=shipped["fingerprint"].tobytes().decode())
        if embedder.pooling == "mean" and not embedder.difference(identity):
            return np.asarray(shipped["vectors"], np.float32)
    return embedder.sentences(stock_sentences())


def ship_stock_vectors(embedder: SentenceEncoder) -> None:
    fingerprint = np.array(embedder.identity.fingerprint.encode())
    np.savez(_VECTORS, fingerprint=fingerprint, vectors=embedder.sentences(stock_sentences()).astype(np.float16))
