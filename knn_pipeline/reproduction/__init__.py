"""The paper's experiment, rerun beside this package's own way of tuning."""

from knn_pipeline.reproduction.experiment import reproduce

__all__ = ["reproduce"]
