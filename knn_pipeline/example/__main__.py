"""Builds the example from its reviews, and replaces the copy that ships."""

from knn_pipeline.example import ENCODED, build_example
from knn_pipeline.example.compact import write_compact

write_compact(build_example().contents, ENCODED)
