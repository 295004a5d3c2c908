"""Whatever a user gives as `model=`, as an `Encoder`. Each kind of model has one case here."""

from typing import Any

from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.types import ModelLike


def as_encoder(model: ModelLike, **options: Any) -> Encoder:
    """`options` are those of `TransformersModel.load`."""
    if isinstance(model, Encoder):
        return model
    return TransformersModel.load(model, **options)
