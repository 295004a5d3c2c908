"""The Data tab: the one upload, how it is read, and what its columns mean."""

import re
import shutil
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.app.replies import Reply, fragment, in_page_terms, notices
from knn_pipeline.app.site import SAMPLE_TABLE
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.app.work import uploads
from knn_pipeline.app.work.editing import apply, copy_of
from knn_pipeline.app.work.results import TableResults, explain_upload
from knn_pipeline.app.work.state import ChosenColumns, Label, ReadOptions, Start, Upload
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.tables.labels import likely_separator
from knn_pipeline.tables.table import Table
from knn_pipeline.types import TextInput

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 6, 12
_MOST_VALUES_TO_MATCH = 30


def needed(visit: Visit, tab: str) -> str:
    """What Explore and Label show until there are results."""
    upload = visit.workspace.state.upload
    return fragment("data", "needed", upload=upload, tab=tab, sample=visit.site.is_example)


def draw(visit: Visit, names: str = "") -> str:
    workspace, served = visit.workspace, visit.site.served
    if (upload := workspace.state.refused or workspace.state.upload) is None:
        return fragment("data", "empty", sample=visit.site.is_example, site=visit.site, typed=names)
    read = workspace.read_upload(upload)
    found = read.preview
    forms, cells = "", {}
    if (table := found.table) is not None:
        top = table.slice(0, min(len(table), _PREVIEW_ROWS))
        cells = {name: top.shown(name) for name in table.column_names[:_PREVIEW_COLUMNS]}
        columns = upload.columns or uploads.likely_columns(table, served)
        reasons = uploads.likely_reasons(table, served)
        forms = fragment(
            "data",
            "forms",
            names=table.column_names,
            columns=columns,
            head=served.encoder.head,
            unmatched=_unmatched(visit, table, columns.gold),
            most=_MOST_VALUES_TO_MATCH,
            reasons=reasons,
            site=visit.site,
            typed=names,
        )
    return fragment(
        "data",
        "tab",
        upload=upload,
        kept=workspace.state.refused and workspace.state.upload,
        table=table,
        layout=found.layout,
        problem=found.problem and in_page_terms(found.problem),
        notices=read.notices,
        cells=cells,
        forms=forms,
        sample=visit.site.is_example and upload.name != SAMPLE_TABLE.name,
    )


@action(changes=True)
def upload(visit: Visit, path: str, name: Annotated[str, Field(max_length=300)]) -> Reply:
    # The reader goes by the suffixes, such as .csv.gz.
    suffixes = [one for one in PurePosixPath(name.lower()).suffixes[-2:] if re.fullmatch(r"\.[a-z0-9]{1,8}", one)]
    target = visit.workspace.new_path("upload", "".join(suffixes))
    visit.files.receive(path, target)
    _take(visit, Upload(file=target.name, name=name))
    return Reply(tab="data")


@action(changes=True)
def use_sample(visit: Visit) -> Reply:
    target = visit.workspace.new_path("upload", SAMPLE_TABLE.suffix)
    shutil.copyfile(SAMPLE_TABLE, target)
    _take(visit, Upload(file=target.name, name=SAMPLE_TABLE.name))
    return Reply(tab="data")


@action(changes=True)
def read_as(
    visit: Visit,
    sheet: str | None = None,
    header_row: Annotated[int, Field(ge=0)] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Reply:
    reading = ReadOptions(sheet=sheet, header_row=header_row, delimiter=delimiter, encoding=encoding)
    shown = visit.workspace.state.refused or visit.workspace.upload
    _take(visit, Upload(file=shown.file, name=shown.name, reading=reading))
    return Reply()


@action(changes=True)
def keep_table(visit: Visit) -> Reply:
    visit.workspace.change(refused=None)
    return Reply()


def _take(visit: Visit, upload: Upload) -> None:
    """A file that cannot be read is shown with its problem and its menus, but takes no table's place."""
    workspace = visit.workspace
    before = workspace.state.upload
    had_table = before is not None and (before.results or workspace.read_upload(before).preview.table is not None)
    if workspace.read_upload(upload).preview.table is None and had_table:
        workspace.change(refused=upload)
    elif before and (before.file, before.reading) == (upload.file, upload.reading):
        workspace.change(refused=None)
    else:
        workspace.change(upload=upload, refused=None)


@action(changes=True)
def choose_columns(
    visit: Visit,
    text: str | None,
    gold: str | None,
    pair: str | None = None,
    tolerance: Annotated[float, Field(ge=0)] | None = None,
    values: tuple[str, ...] = (),
    classes: tuple[str | None, ...] = (),
) -> Reply:
    """`classes` says what each of the gold column's `values` means, where the model has other names."""
    same_gold = gold is not None and gold == visit.workspace.columns.gold
    label_map = {value: name for value, name in zip(values, classes, strict=True) if name is not None and same_gold}
    columns = ChosenColumns(
        text=text, pair=pair, gold=gold, label_map=label_map, tolerance=tolerance if same_gold else None
    )
    if columns != visit.workspace.columns:
        visit.workspace.change(upload=visit.workspace.upload.model_copy(update={"columns": columns, "results": None}))
    return Reply()


@action(changes=True)
def explain_rows(visit: Visit, cause: str, then: str) -> Reply:
    """Go to the tab `then` afterwards."""
    workspace = visit.workspace
    table, columns = workspace.table(), workspace.columns
    uploads.check_texts(table, columns, pairs=visit.site.takes_pairs)
    version, seen = workspace.store_version, workspace.state.settled(workspace.label_set)

    def work() -> TableResults:
        return explain_upload(workspace.explainer, table, columns, seen=seen, store_version=version)

    def keep(results: TableResults) -> Reply:
        workspace.keep_results(results, columns)
        return Reply(tab=then or None)

    return visit.start(f"Explaining {table.name}", work, keep, cause=cause)


@action(changes=True)
def use_names(visit: Visit, names: Annotated[str, Field(max_length=limits.MAX_APP_CHARACTERS)]) -> Reply:
    """Start a datastore from a reason on each line, as NAME or as NAME = DESCRIPTION, and explain any table by it."""
    visit.check_allowed(building=True)
    workspace, served = visit.workspace, visit.site.served
    reasons = {name.strip(): said.strip() for name, _, said in (line.partition("=") for line in names.splitlines())}
    reasons.pop("", None)
    if not 2 <= len(reasons) <= limits.MAX_APP_LABELS:
        raise DataError(f"Type from 2 to {limits.MAX_APP_LABELS} reasons, each on a line of its own.")
    table, columns = (workspace.table(), workspace.columns) if workspace.state.upload else (None, ChosenColumns())
    if table is not None:
        uploads.check_texts(table, columns, pairs=False)
    embedder = served.contents.info.embedder

    def work() -> tuple[Datastore, TableResults | None, list[str]]:
        with notices() as messages:
            store = Datastore.from_reasons(
                reasons,
                model=served.encoder,
                data=table,
                text_column=columns.text or "text",
                embedder=embedder.id if embedder else None,
                precision="exact",
                source="Reasons named on the page",
            )
        if table is None:
            return store, None, messages
        explainer = Explainer(store, served.encoder)
        return store, explain_upload(explainer, table, columns, seen=(), store_version=""), messages

    def keep(made: tuple[Datastore, TableResults | None, list[str]]) -> Reply:
        store, results, messages = made
        workspace.edit(Start(kind="build"), store)
        if results is not None:
            workspace.keep_results(results.model_copy(update={"store_version": workspace.store_version}), columns)
        then = "Confirm or correct them under Label." if results else "Upload your texts, or type one under Explain."
        said = f"Every tab now explains by your reasons. A model guesses which texts hold them. {then}"
        return Reply(notice="\n".join([said, *messages]), tab="explore" if results else None, cause="names-form")

    return visit.start("Learning your reasons", work, keep, cause="names-form")


@action(changes=True)
def use_reasons(visit: Visit, column: str | None, separator: str | None, null_label: str, anew: bool) -> Reply:
    """Add the table's labelled rows to the datastore, or build one `anew` from them alone.

    Without a `separator`, one is detected.
    """
    visit.check_allowed(building=anew)
    workspace, encoder = visit.workspace, visit.site.served.encoder
    table, columns = workspace.table(), workspace.columns
    uploads.check_texts(table, columns, pairs=visit.site.takes_pairs)
    if column is None or column in (columns.text, columns.pair):
        raise DataError("Choose the column of reasons. It cannot be the column of texts.")
    detected = None if separator else likely_separator(label for row in table.labels(column) for label in row)
    separator = detected[0] if detected else separator
    rows = _labelled(table, columns, column, separator)
    current, edit = workspace.explainer.store, Label(label_set=workspace.label_set, rows=rows)

    def build() -> Datastore:
        return Datastore.build(
            table,
            model=encoder,
            label_columns=[column],
            text_column=str(columns.text),
            text_pair_column=columns.pair,
            label_separator=separator,
            null_label=null_label.strip() or None,
            precision="exact",  # "fast" would keep a second copy of the weights.
            source=table.name,
        )

    def add() -> Datastore:
        apply(store := copy_of(current, encoder), [edit], encoder)
        return store

    said = ", and every tab now explains by it. Download it under Label."
    if detected:
        said += f" Cells such as {detected[1]!r:.80} were split at {separator!r}."
    if anew:
        return visit.start_datastore(
            "Building your datastore", build, Start(kind="build"), said=said, cause="reasons-form"
        )
    return visit.start_datastore("Adding rows", add, edit, said=said, cause="reasons-form")


def _labelled(
    table: Table, columns: ChosenColumns, column: str, separator: str | None
) -> list[tuple[TextInput, list[str]]]:
    pairs = table.texts(columns.pair) if columns.pair else [None] * len(table)
    cells = zip(table.texts(str(columns.text)), pairs, table.labels(column, separator=separator), strict=True)
    rows = [(TextInput(text, pair), list(labels)) for text, pair, labels in cells if text and labels]
    if not rows:
        raise DataError(f"No row has both a text and a reason in the column {column!r}. Choose another column.")
    if (count := len({label for _, labels in rows for label in labels})) > limits.MAX_APP_LABELS:
        raise DataError(
            f"A datastore may have {limits.MAX_APP_LABELS} reasons here, and the column {column!r} has "
            f"{count:,} different values. Choose another column."
        )
    return rows


def _unmatched(visit: Visit, table: Table, gold: str | None) -> list[str]:
    head = visit.site.served.encoder.head
    if gold is not None and head.kind in ("softmax", "sigmoid"):
        with suppress(DataError):  # It is reported when the table is explained.
            return GoldLabels(gold, head).unmatched(table)
    return []
