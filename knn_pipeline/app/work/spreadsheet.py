"""The downloaded table for a reader with a spreadsheet: a few added columns, each of words or of one number."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import pyarrow as pa

from knn_pipeline.analysis.explain_table import explain_rows
from knn_pipeline.app.work.results import Named
from knn_pipeline.app.work.state import Columns
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import Result
from knn_pipeline.explaining.wording import sentence
from knn_pipeline.tables import Table, TableWriter
from knn_pipeline.views.explanation import TRUNCATED, WARNINGS


def write_spreadsheet(table: Table, path: Path, explainer: Explainer, columns: Columns) -> None:
    """The reasons are those that Explore lists. Rows without text keep their place, and get blank cells."""
    options = {"max_neighbors": 0, "text_column": columns.text, "text_pair_column": columns.pair}
    explained = explain_rows(table, explainer, options)
    rows = [_cells(one[1]) if one else {} for one in explained]
    names = list(dict.fromkeys(name for row in rows for name in row))
    prefix = _free_prefix(names, table.column_names)
    added = {
        prefix + name: pa.array([row.get(name) for row in rows], pa.float64() if name == "score" else pa.string())
        for name in names
    }
    with TableWriter(path) as writer:
        writer.write(table, added=added)


def _cells(result: Result) -> dict[str, str | float | None]:
    cells: dict[str, str | float | None] = {"prediction": result["label"]}
    for label_set, found in result["explanations"].items():
        named = Named.of(result, found)
        notes = [TRUNCATED] if result["truncated"] else []
        notes += [WARNINGS.get(code, code) for code in found["warnings"]]
        cells |= {
            f"{label_set}_deciding": named.first,
            f"{label_set}_against": "; ".join(named.opposing) or None,
            f"{label_set}_why": sentence(result, found),
            f"{label_set}_notes": " ".join(notes) or None,
        }
    return cells | {"score": result["score"]}


def _free_prefix(names: Sequence[str], taken: Sequence[str]) -> str:
    """A table that was downloaded here may be uploaded again."""
    prefixes = (f"knn{number if number > 1 else ''}_" for number in count(1))
    return next(prefix for prefix in prefixes if not any(prefix + name in taken for name in names))
