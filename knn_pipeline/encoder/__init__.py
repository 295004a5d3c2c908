"""Text to prediction and hidden vectors in one forward pass: architectures, batching and precision."""

from knn_pipeline.encoder.architectures import Architecture, register_architecture
from knn_pipeline.encoder.encoder import TransformersModel
from knn_pipeline.encoder.identity import same_model
from knn_pipeline.encoder.loading import load_model
from knn_pipeline.encoder.sentence_classifier import SentenceClassifier
from knn_pipeline.models.interface import Encoded

Encoder = TransformersModel

__all__ = [
    "Architecture",
    "Encoded",
    "Encoder",
    "SentenceClassifier",
    "TransformersModel",
    "load_model",
    "register_architecture",
    "same_model",
]
