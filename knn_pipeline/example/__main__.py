"""Builds the example from its reviews, and replaces the copy that ships."""

from knn_pipeline.datastore import contents_of
from knn_pipeline.example import ENCODED, build_example
from knn_pipeline.example.compact import write_compact

write_compact(contents_of(build_example()), ENCODED)
