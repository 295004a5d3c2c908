"""The one table reader and writer, and loaders of public data sets."""

from knn_pipeline.data.hub_errors import hub_errors
from knn_pipeline.data.labels import LabelMerger
from knn_pipeline.data.reader import Data, iter_table, read_table
from knn_pipeline.data.source import TableSource
from knn_pipeline.data.table import Table
from knn_pipeline.data.text import clean_text
from knn_pipeline.data.writer import TableWriter, write_table

__all__ = [
    "Data",
    "LabelMerger",
    "Table",
    "TableSource",
    "TableWriter",
    "clean_text",
    "hub_errors",
    "iter_table",
    "read_table",
    "write_table",
]
