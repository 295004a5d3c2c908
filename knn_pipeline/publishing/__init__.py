"""Spaces: the app over a datastore, and the metric."""

from knn_pipeline.publishing.metric import push_metric
from knn_pipeline.publishing.space import push_space

__all__ = ["push_metric", "push_space"]
