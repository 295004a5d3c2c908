"""Pieces of a line that the views of reports, checks, comparisons and discovered groups share."""

from collections.abc import Mapping, Sequence

from knn_pipeline.analysis.report.results import StoredRow
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.views.blocks import Inline, Span
from knn_pipeline.views.text import percent, share, shorten


def interval(estimate: Estimate) -> str:
    return f"{share(estimate.low)} to {share(estimate.high)}"


def with_interval(estimate: Estimate) -> str:
    return f"{share(estimate.value)} ({interval(estimate)})"


def figure(estimate: Estimate | None) -> Inline:
    """A share in a table's cell."""
    return [share(estimate.value), Span(interval(estimate), "aside")] if estimate else None


def facts(named: Mapping[str, str | None]) -> Inline:
    """A line under a page's title, such as the names of the inputs and the model."""
    return [[f"{name} ", Span(shorten(value, 200), "bold"), " "] for name, value in named.items() if value]


def text_of(text: str, pair: str | None) -> Inline:
    return [Span(shorten(text, 320)), [Span(" ‖ ", "muted"), Span(shorten(pair, 320))] if pair else ""]


def tags(labels: Sequence[str], most: int = 6) -> Inline:
    return [[" " if i else "", Span(shorten(label, 80), "tag")] for i, label in enumerate(labels[:most])]


def similar_rows(rows: Sequence[StoredRow]) -> list[tuple[str, Inline]]:
    """Stored rows for a `Quote`, each after its share of the vote."""
    return [(percent(row.weight), [text_of(row.text, row.text_pair), " ", tags(row.labels)]) for row in rows]
