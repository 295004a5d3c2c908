"""The one table reader and writer."""

from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data, Preview, iter_table, preview_table, read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.tables.writer import TableWriter, write_table

__all__ = [
    "Data",
    "LabelMerger",
    "Preview",
    "Table",
    "TableSource",
    "TableWriter",
    "iter_table",
    "preview_table",
    "read_table",
    "write_table",
]
