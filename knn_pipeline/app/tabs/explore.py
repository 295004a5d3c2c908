"""The Explore tab: the table's rows with their filters, the map, the groups, and the downloads."""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.analysis.explain_table import explain_table
from knn_pipeline.analysis.what_if_table import what_if_table
from knn_pipeline.app.replies import Reply, fragment
from knn_pipeline.app.tabs import data, explain
from knn_pipeline.app.tabs.compare import changed_words
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.app.work.results import NamedReasons, TableResults, write_spreadsheet
from knn_pipeline.app.work.state import Record
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.types import TextInput
from knn_pipeline.views.html import write_page
from knn_pipeline.views.what_if_table import headline, what_if_table_view

PAGE_ROWS = 15
COLOURS = 12
_ROWS_TO_EDIT = 500

Format = Literal["xlsx", "csv", "jsonl", "parquet"]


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


def draw(visit: Visit, **typed: Any) -> str:
    workspace = visit.workspace
    if (results := workspace.results) is None:
        return data.needed(visit, "explore")
    name, has_gold = _label_set(visit, results), any(row.wrong is not None for row in results.rows)
    reasons, predictions = _counts(results, name), Counter(row.prediction for row in results.rows)
    asked = Filter(**typed)
    asked = Filter(
        words=asked.words,
        reason=next((one.reason for one in reasons if one.reason == asked.reason), None),
        prediction=asked.prediction if asked.prediction in predictions else None,
        wrong=asked.wrong if has_gold else None,
        group=asked.group if asked.group in range(len(results.groups)) else None,
    )
    return fragment(
        "explore",
        "tab",
        results=results,
        name=name,
        asked=asked,
        reasons=reasons,
        predictions=predictions.most_common(limits.MAX_APP_LABELS),
        colours=_colours(results, name),
        has_gold=has_gold,
        gold=workspace.columns.gold,
        stale=results.store_version != workspace.store_version,
        label_sets=workspace.label_sets,
        known=workspace.reasons(name) if name == workspace.label_set else [],
        null_label=workspace.at_hand.contents.label_sets[workspace.label_set].null_label,
        suffix=PurePosixPath(workspace.upload.file).suffix[1:],
        listed=_rows(results, name, asked, 0),
    )


def matching(results: TableResults, label_set: str, asked: Filter) -> list[int]:
    """Places in the results. A group's rows come most typical first, and any others in the table's order."""
    words, rows = asked.words.casefold().split(), results.rows
    return [
        place
        for place in (range(len(rows)) if asked.group is None else results.groups[asked.group].rows)
        if (asked.reason is None or asked.reason in _filed_under(rows[place].reasons[label_set]))
        and asked.prediction in (None, rows[place].prediction)
        and asked.wrong in (None, rows[place].wrong)
        and all(word in results.searchable[place] for word in words)
    ]


@action()
def filter_rows(visit: Visit, page: Annotated[int, Field(ge=0)] = 0, **fields: Any) -> Reply:
    results = _results(visit)
    return Reply(regions={"rows": _rows(results, _label_set(visit, results), Filter(**fields), page)})


@action()
def open_row(visit: Visit, row: Annotated[int, Field(ge=0)]) -> Reply:
    found = _results(visit).rows[row]
    page = explain.draw(visit, text=found.input.text, pair=found.input.text_pair or "", row=found)
    return Reply(regions={"tab-explain": page}, tab="explain")


@action(changes=True)
def choose_label_set(visit: Visit, name: str) -> Reply:
    visit.workspace.change(label_set=name)
    return Reply()


@action()
def show_report(visit: Visit) -> Reply:
    # In a frame without an address of its own, a bare "#section" would load the app inside the frame.
    page = _results(visit).report.replace('<a href="#', '<a href="about:srcdoc#')
    return Reply(regions={"report": fragment("explore", "report", page=page)})


@action()
def download_report(visit: Visit, **_: object) -> Reply:
    return Reply(download=visit.files.send("report.html", lambda path: write_page(_results(visit).report, path)))


@action(changes=True)
def download_table(visit: Visit, suffix: Format, detailed: bool = False) -> Reply:
    """`detailed` asks for every column that `explain_table` writes."""
    workspace = visit.workspace
    table, columns = workspace.table(), workspace.columns
    _results(visit)
    stem = "".join(c if c.isalnum() or c in " -_" else "_" for c in PurePosixPath(table.name).stem[:60])

    def write(path: Path) -> None:
        explainer = workspace.explainer
        if detailed:
            explain_table(table, path, datastore=explainer, text_column=columns.text, text_pair_column=columns.pair)
        else:
            write_spreadsheet(table, path, explainer, columns)

    return visit.start_download("Writing your table", f"{stem}-explained.{suffix}", write, cause="download-form")


@action(changes=True)
def what_if_rows(visit: Visit, remove: str | None, add: str | None) -> Reply:
    if remove is None and add is None:
        raise KnnPipelineError("Choose a reason to take out, or one to put in.")
    workspace = visit.workspace
    table, columns = workspace.table(), workspace.columns

    def work() -> Reply:
        found = what_if_table(
            table,
            datastore=workspace.explainer,
            remove=remove,
            add=add,
            label_set=workspace.label_set,
            text_column=columns.text,
            text_pair_column=columns.pair,
            max_rows=_ROWS_TO_EDIT,
        )
        edits = [(one, changed_words(TextInput(one.text), TextInput(one.edited))) for one in found.examples[:3]]
        page = fragment("explore", "what_if", title=what_if_table_view(found).title, said=headline(found), edits=edits)
        return Reply(regions={"what-if-rows": page})

    return visit.start("Editing your rows", work, lambda reply: reply, cause="what-if-table")


def _rows(results: TableResults, label_set: str, asked: Filter, page: int) -> str:
    places = matching(results, label_set, asked)
    shown = bytearray(b"0" * len(results.rows))
    for place in places:
        shown[place] = ord("1")
    judged = [wrong for place in places if (wrong := results.rows[place].wrong) is not None]
    return fragment(
        "explore",
        "rows",
        rows=[(place, results.rows[place]) for place in places[page * PAGE_ROWS :][:PAGE_ROWS]],
        name=label_set,
        colours=_colours(results, label_set),
        matching=len(places),
        total=len(results.rows),
        judged=len(judged) if asked.wrong is None else 0,
        wrong=sum(judged),
        page=page,
        pages=-(-len(places) // PAGE_ROWS),
        shown=shown.decode(),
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


def _label_set(visit: Visit, results: TableResults) -> str:
    """The chosen one, unless the results come from a datastore that lacked it."""
    name = visit.workspace.label_set
    return name if name in results.to_label else next(iter(results.to_label))


def _results(visit: Visit) -> TableResults:
    visit.check_current()
    if (results := visit.workspace.results) is None:
        raise KnnPipelineError("The table is not explained yet. Do that under Data.")
    return results
