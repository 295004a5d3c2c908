"""A prediction in the words of `text-classification`, with its `top_k` and `function_to_apply`."""

from dataclasses import replace
from typing import Literal, TypedDict

import numpy as np

from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import Encoded
from knn_pipeline.scoring.heads import Head, HeadKind

Activation = Literal["softmax", "sigmoid", "none"]
_KINDS: dict[Activation, HeadKind] = {"softmax": "softmax", "sigmoid": "sigmoid", "none": "regression"}


class Score(TypedDict):
    label: str
    score: float


class Prediction(Score):
    scores: list[Score] | None


def predictions(
    encoded: Encoded, head: Head, *, top_k: int | None = None, function_to_apply: Activation | None = None
) -> list[Prediction]:
    """Each input's label and score and, with `top_k`, that many of its `scores`, highest first."""
    assert encoded.labels is not None and encoded.scores is not None
    labels, scores = encoded.labels, encoded.scores
    if encoded.logits is None and function_to_apply is not None:
        raise ModelError("A model that generates its answer has no logits for function_to_apply=. Leave it out.")
    if encoded.logits is None or (top_k is None and function_to_apply is None):
        return [
            {"label": label, "score": score, "scores": [{"label": label, "score": score}] if top_k else None}
            for label, score in zip(labels, scores, strict=True)
        ]
    table = replace(head, kind=_KINDS[function_to_apply] if function_to_apply else head.kind).scores(encoded.logits)
    order = np.argsort(-encoded.logits, axis=1, kind="stable")[:, : top_k or 1]
    ranked: list[list[Score]] = [
        [{"label": head.names[i], "score": float(row[i])} for i in best] for row, best in zip(table, order, strict=True)
    ]
    return [{**best[0], "scores": best if top_k else None} for best in ranked]
