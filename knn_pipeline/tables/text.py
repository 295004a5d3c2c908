"""Moved to `knn_pipeline.text`."""

from knn_pipeline.text import clean_name, clean_text, fold

__all__ = ["clean_name", "clean_text", "fold"]
