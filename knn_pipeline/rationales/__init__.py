"""Free-text rationales: the five models, the measures and the two tests of Wiegreffe, Marasović and Smith (2021)."""

from knn_pipeline.options import TrainingOptions
from knn_pipeline.rationales.auditing import Retraining, audit
from knn_pipeline.rationales.evaluation import evaluate
from knn_pipeline.rationales.pipeline import generate
from knn_pipeline.rationales.reproduction import reproduce
from knn_pipeline.rationales.training import train

__all__ = ["Retraining", "TrainingOptions", "audit", "evaluate", "generate", "reproduce", "train"]
