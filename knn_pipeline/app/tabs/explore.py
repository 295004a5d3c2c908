"""The Explore tab: the table's rows with their filters, the map, the groups, and the downloads."""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.analysis.explain_table import explain_table
from knn_pipeline.analysis.what_if_table import what_if_table
from knn_pipeline.app.replies import Reply, fragment
from knn_pipeline.app.tabs import action, explain
from knn_pipeline.app.work.jobs import Job
from knn_pipeline.app.work.results import NamedReasons, TableResults, write_spreadsheet
from knn_pipeline.app.work.state import Record
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.drafts import write_text
from knn_pipeline.types import TextInput
from knn_pipeline.views.what_if_table import headline, what_if_table_view

COLOURS = 12
_ROWS_TO_EDIT = 500


class Filter(Record):
    """What is None lets every row through. `reason` is "" for rows without one, and `group` a place among groups."""

    words: str = ""
    reason: str | None = None
    prediction: str | None = None
    wrong: bool | None = None
    group: int | None = None


class ReasonCount(NamedTuple):
    """The rows whose answer names a reason, or with "" those that have none for their prediction."""

    reason: str
    rows: int
    wrong: int


def draw(work: Workspace, **typed: Any) -> str:
    """Of the filters that were `typed`, those are dropped that these results do not offer."""
    if (results := work.results) is None:
        return fragment("data", "needed", work=work, tab="explore")
    name = _label_set(work)
    reasons, predictions = _counts(results, name), Counter(row.prediction for row in results.rows)
    offered: dict[str, list[Any]] = {
        "reason": [one.reason for one in reasons],
        "prediction": [prediction for prediction, _ in predictions.most_common(limits.MAX_APP_LABELS)],
        "wrong": [True, False] if any(row.wrong is not None for row in results.rows) else [],
        "group": list(range(len(results.groups))),
    }
    asked = Filter(**{key: value for key, value in typed.items() if key == "words" or value in offered[key]})
    shown = {"asked": asked, "offered": offered, "reasons": reasons, "colours": _colours(results, name)}
    return fragment("explore", "tab", work=work, name=name, listed=_rows(work, asked, 0), **shown)


def matching(results: TableResults, label_set: str, asked: Filter) -> list[int]:
    """Places in the results. A group's rows come most typical first, and any others in the table's order."""
    words, rows = asked.words.casefold().split(), results.rows
    return [
        place
        for place in (range(len(rows)) if asked.group is None else results.groups[asked.group].rows)
        if (asked.reason is None or asked.reason in _filed_under(rows[place].reasons[label_set]))
        and asked.prediction in (None, rows[place].prediction)
        and asked.wrong in (None, rows[place].wrong)
        and all(word in " ".join(filter(None, rows[place].input)).casefold() for word in words)
    ]


@action("current")
def filter_rows(work: Workspace, page: Annotated[int, Field(ge=0)] = 0, **fields: Any) -> Reply:
    return Reply(regions={"rows": _rows(work, Filter(**fields), page)})


@action("current")
def open_row(work: Workspace, row: Annotated[int, Field(ge=0)]) -> Reply:
    found = work.explained().rows[row]
    page = explain.draw(work, found.input.text, found.input.text_pair or "", found, **work.columns.output)
    return Reply(regions={"tab-explain": page}, tab="explain")


@action("lock")
def choose_label_set(work: Workspace, name: str) -> Reply:
    work.change(label_set=name)
    return Reply()


@action("current")
def show_report(work: Workspace) -> Reply:
    # In a frame without an address of its own, a bare "#section" would load the app inside the frame.
    page = work.explained().report.replace('<a href="#', '<a href="about:srcdoc#')
    return Reply(regions={"report": fragment("explore", "report", page=page)})


@action("current")
def download_report(work: Workspace, **_: object) -> Reply:
    return Reply(download=work.site.send("report.html", lambda path: write_text(path, work.explained().report)))


@action("lock", "current")
def download_table(
    work: Workspace, suffix: Literal["xlsx", "csv", "jsonl", "parquet"], detailed: bool = False
) -> Reply:
    """`detailed` asks for every column that `explain_table` writes."""
    table, columns = work.table(), work.columns.options
    stem = "".join(c if c.isalnum() or c in " -_" else "_" for c in PurePosixPath(table.name).stem[:60])

    def write(path: Path) -> None:
        (explain_table if detailed else write_spreadsheet)(table, path, datastore=work.explainer, **columns)

    name = f"{stem}-explained.{suffix}"
    return work.start(
        "Writing your table", lambda _: Reply(download=work.site.send(name, write)), cause="download-form"
    )


@action("lock")
def what_if_rows(work: Workspace, remove: str | None, add: str | None) -> Reply:
    if remove is None and add is None:
        raise KnnPipelineError("Choose a reason to take out, or one to put in.")
    table = work.table()
    options: dict[str, Any] = work.columns.options | {"label_set": work.label_set, "max_rows": _ROWS_TO_EDIT}

    def run(job: Job) -> Reply:
        found = what_if_table(table, datastore=work.explainer, remove=remove, add=add, **options)
        edits = [(one, explain.changed_words(TextInput(one.text), TextInput(one.edited))) for one in found.examples[:3]]
        page = fragment("explore", "what_if", title=what_if_table_view(found).title, said=headline(found), edits=edits)
        return Reply(regions={"what-if-rows": page})

    return work.start("Editing your rows", run, cause="what-if-table")


def _rows(work: Workspace, asked: Filter, page: int) -> str:
    results, name = work.explained(), _label_set(work)
    places, colours = matching(results, name, asked), _colours(results, name)
    judged = [wrong for place in places if (wrong := results.rows[place].wrong) is not None and asked.wrong is None]
    return fragment(
        "explore", "rows", rows=results.rows, places=places, name=name, colours=colours, judged=judged, page=page
    )


def _filed_under(named: NamedReasons) -> list[str]:
    return [*(named.favouring or [""]), *named.opposing]


def _counts(results: TableResults, label_set: str) -> list[ReasonCount]:
    """The commonest first, and the rows without a reason last."""
    rows = Counter(reason for row in results.rows for reason in _filed_under(row.reasons[label_set]))
    wrong = Counter(reason for row in results.rows if row.wrong for reason in _filed_under(row.reasons[label_set]))
    return [
        ReasonCount(reason, rows[reason], wrong[reason]) for reason in sorted(rows, key=lambda r: (not r, -rows[r]))
    ]


def _colours(results: TableResults, label_set: str) -> dict[str | None, int]:
    """The commonest first reasons each have one, and the others share grey."""
    counts = Counter(filter(None, (row.reasons[label_set].first for row in results.rows)))
    return {reason: colour for colour, (reason, _) in enumerate(counts.most_common(COLOURS))}


def _label_set(work: Workspace) -> str:
    """The chosen one, unless the results come from a datastore that lacked it."""
    names = work.explained().to_label
    return work.label_set if work.label_set in names else next(iter(names))
