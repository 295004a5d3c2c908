"""A prediction in the words of `text-classification`, with its `top_k` and `function_to_apply`, and the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from knn_pipeline.errors import ModelError
from knn_pipeline.explaining.results import LabelScore, Target
from knn_pipeline.models.interface import Encoded, Encoder
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.options import Activation, Targeting
from knn_pipeline.scoring.heads import Head, HeadKind
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.text import KnownLabels
from knn_pipeline.types import TextInput, option_name

_KINDS: dict[Activation, HeadKind] = {"softmax": "softmax", "sigmoid": "sigmoid", "none": "regression"}


class Prediction(LabelScore):
    scores: list[LabelScore] | None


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
    ranked: list[list[LabelScore]] = [
        [{"label": head.names[i], "score": float(row[i])} for i in best] for row, best in zip(table, order, strict=True)
    ]
    return [{**best[0], "scores": best if top_k else None} for best in ranked]


@dataclass(frozen=True)
class Targets:
    """For each of n inputs, the output that is explained: its place among the outputs, its name and its score.

    For a model that generates, the answer's text stands for its place.

    Attributes:
        are_values: Whether the scores are a regression's values. Those always count as predicted.
    """

    outputs: NDArray[Any]
    labels: list[str]
    scores: Floats
    predicted: NDArray[np.bool_]
    are_values: bool = False

    @classmethod
    def of(cls, encoder: Encoder, inputs: Sequence[TextInput], encoded: Encoded, options: Targeting) -> Self:
        if options["target"] is not None and options["answer"] is not None:
            raise ModelError(["Give either ", option_name("target"), " or ", option_name("answer"), ", and not both."])
        target = options["answer"] if options["target"] is None else options["target"]
        head, threshold = encoder.head, options["threshold"]
        if (logits := encoded.logits) is None:
            own, scores = encoded.labels or [], np.array(encoded.scores, np.float64)
            known = [one if target is None else KnownLabels([one]).find(target) for one in own]
            labels = [str(target) if one is None else one for one in known]
            answers, predicted = np.array(labels, object), np.array([one is not None for one in known], bool)
            if others := np.flatnonzero(~predicted).tolist():
                found = encoder.log_odds([inputs[i] for i in others], answers[others])
                scores[others] = np.exp(found) if isinstance(encoder.unwrapped, TransformersModel) else expit(found)
            return cls(answers, labels, scores, predicted)
        outputs = best = logits.argmax(axis=1)
        if target is not None:
            if (name := KnownLabels(head.names).find(str(target))) is None:
                raise ModelError(
                    ["Expected ", option_name("target"), f" to be one of {head.names!r:.600}, and got {target!r}."]
                )
            outputs = np.full(len(logits), head.names.index(name))
        scores = head.scores(logits)[np.arange(len(logits)), outputs].astype(np.float32).astype(np.float64)
        predicted = scores > threshold if head.kind == "sigmoid" else (outputs == best) | (head.kind == "regression")
        return cls(outputs, [head.names[i] for i in outputs], scores, predicted, head.kind == "regression")

    def described(self, i: int) -> Target:
        return {"label": self.labels[i], "score": float(self.scores[i]), "predicted": bool(self.predicted[i])}
