"""The acceptability classifier that is explained."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.metrics import matthews_corrcoef

from knn_pipeline.corpora.cola import LABELS
from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import Encoder
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.corpus import Corpus, inputs_of


def check_classifier(encoder: Encoder) -> None:
    layers = max(setting.layer for setting in paper.SETTINGS.values())
    if encoder.is_language_model or len(encoder.head.names) != 2 or encoder.num_layers < layers:
        raise ModelError(
            f"Expected a classifier with two classes and {layers} layers or more, but this model has the classes "
            f"{list(encoder.head.names)} and {encoder.num_layers} layers. "
            "Leave out model= (--model) to train one on CoLA."
        )


def assess(encoder: Encoder, cola_dev: pa.Table, corpus: Corpus) -> dict[str, Any]:
    truth = np.array(cola_dev["label"].to_pylist()) == LABELS[1]
    judged_rightly = _accepts(encoder, corpus.held_out) == corpus.held_out["acceptable"].to_numpy()
    return {
        "matthews_correlation": float(matthews_corrcoef(truth, _accepts(encoder, cola_dev))),
        "cola_dev_rows": cola_dev.num_rows,
        "blimp_accuracy": float(judged_rightly.mean()),
    }


def _accepts(encoder: Encoder, rows: pa.Table) -> NDArray[np.bool_]:
    """Where the classes are not named as CoLA's are, class 1 means acceptable, as in GLUE."""
    classes = [name.lower() for name in encoder.head.names]
    logits = encoder.predict(inputs_of(rows)).logits
    assert logits is not None
    return np.asarray(logits.argmax(axis=1) == (classes.index(LABELS[1]) if LABELS[1] in classes else 1))
