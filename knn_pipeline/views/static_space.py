"""The pages of a static Space: example explanations, and a report that names no folder of this machine."""

from collections.abc import Sequence
from pathlib import PureWindowsPath

from knn_pipeline.analysis.report.results import Report
from knn_pipeline.explaining.results import Result
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.views.blocks import Section, Span, View
from knn_pipeline.views.explanation import Input, explanation_blocks
from knn_pipeline.views.html import view_html
from knn_pipeline.views.report import report_view
from knn_pipeline.views.text import shorten


def static_pages(
    explained: Sequence[tuple[Input, Result]], report: Report, *, are_stored: bool, source: str | None
) -> dict[str, str]:
    """By path. `are_stored` says that the explained inputs are rows of the datastore, and `source` whose those are."""
    store = public_name(report.datastore)
    check = report.check and report.check.model_copy(update={"datastore": store})
    names = {"model": public_name(report.model), "datastore": store, "data": public_name(report.data)}
    shown = report.model_copy(update=names | {"check": check})
    lead = (
        f"Each text has the prediction of {shown.model or 'the model'} and the reasons behind it, which labelled "
        "examples vote on."
    )
    if are_stored:
        lead += " These texts are among the labelled examples, so they make easy cases."
    credit = f"Source of the labelled examples: {shorten(source, 500)}. " if source else ""
    index = View(
        result=explained,
        kind="Example explanations",
        title="Ask the model why",
        lead=[lead, [Span("The report", link="report.html"), f" sums up the reasons over {shown.rows:,} texts."]],
        blocks=[Section("", explanation_blocks(text, result, neighbors=3), style="card") for text, result in explained],
        footer=f"{credit}These explanations were computed beforehand, and this page runs no model.",
    )
    return {"index.html": view_html(index), "report.html": view_html(report_view(shown, commands=False))}


def public_name(name: str | None) -> str | None:
    """A Hub id, or a folder's name without this machine's path to it."""
    return name if name is None or is_hub_id(name) else PureWindowsPath(name).name  # It takes either kind of slash.
