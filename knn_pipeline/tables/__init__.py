"""The one table reader and writer."""

from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data, Preview, iter_table, preview_table, read_table
from knn_pipeline.tables.source import Layout, TableSource
from knn_pipeline.tables.table import Table
from knn_pipeline.tables.writer import TableWriter, write_table
from knn_pipeline.text import clean_text

__all__ = [
    "Data",
    "LabelMerger",
    "Layout",
    "Preview",
    "Table",
    "TableSource",
    "TableWriter",
    "clean_text",
    "iter_table",
    "preview_table",
    "read_table",
    "write_table",
]
