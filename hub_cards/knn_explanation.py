"""Lets `pipeline(model=..., trust_remote_code=True)` find the task. All of its code is in the installed package."""

try:
    from knn_pipeline.pipeline import KnnExplanationPipeline
except ModuleNotFoundError as error:
    raise ImportError(
        "This pipeline needs the package knn_pipeline and its dependencies. Install it from its repository."
    ) from error

__all__ = ["KnnExplanationPipeline"]
