"""The Data tab: the one upload, how it is read, and what its columns mean."""

import re
import shutil
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.app.replies import Reply, fragment, in_page_terms
from knn_pipeline.app.site import SAMPLE_TABLE
from knn_pipeline.app.tabs import NOT_ALLOWED, action
from knn_pipeline.app.work import uploads
from knn_pipeline.app.work.editing import applied
from knn_pipeline.app.work.jobs import Job
from knn_pipeline.app.work.results import explain_upload
from knn_pipeline.app.work.state import ChosenColumns, Label, ReadOptions, Start, Upload
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.tables.labels import likely_separator
from knn_pipeline.tables.table import Table
from knn_pipeline.types import TextInput

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 6, 12


def draw(work: Workspace, names: str = "") -> str:
    if (upload := work.state.refused or work.state.upload) is None:
        return fragment("data", "empty", site=work.site, typed=names)
    (found, notices), forms, cells = work.read(upload), "", {}
    if (table := found.table) is not None:
        top = table.slice(0, _PREVIEW_ROWS)
        cells = {name: top.shown(name) for name in table.column_names[:_PREVIEW_COLUMNS]}
        reasons = uploads.likely_reasons(table, work.site.served)
        answers = uploads.with_outputs(table, work.site.served)
        unmatched = _unmatched(work, answers, work.columns.gold)
        forms = fragment("data", "forms", work=work, answers=answers, unmatched=unmatched, reasons=reasons, typed=names)
    notes = [(in_page_terms(found.problem), "bad")] if found.problem else []
    notes += [(message, "plain") for message in notices]
    return fragment("data", "tab", work=work, upload=upload, found=found, notes=notes, cells=cells, forms=forms)


@action("lock")
def upload(work: Workspace, path: str, name: Annotated[str, Field(max_length=300)]) -> Reply:
    # The reader goes by the suffixes, such as .csv.gz.
    suffixes = [one for one in PurePosixPath(name.lower()).suffixes[-2:] if re.fullmatch(r"\.[a-z0-9]{1,8}", one)]
    target = work.new_path("upload", "".join(suffixes))
    work.site.receive(path, target)
    _take(work, Upload(file=target.name, name=name))
    return Reply(tab="data")


@action("lock")
def use_sample(work: Workspace) -> Reply:
    target = work.new_path("upload", SAMPLE_TABLE.suffix)
    shutil.copyfile(SAMPLE_TABLE, target)
    _take(work, Upload(file=target.name, name=SAMPLE_TABLE.name))
    return Reply(tab="data")


@action("lock")
def read_as(work: Workspace, **reading: Any) -> Reply:
    shown = work.state.refused or work.upload
    _take(work, Upload(file=shown.file, name=shown.name, reading=ReadOptions(**reading)))
    return Reply()


@action("lock")
def keep_table(work: Workspace) -> Reply:
    work.change(refused=None)
    return Reply()


def _take(work: Workspace, upload: Upload) -> None:
    """A file that cannot be read is shown with its problem and its menus, but takes no table's place."""
    before = work.state.upload
    had_table = before is not None and (before.results or work.read(before)[0].table is not None)
    if work.read(upload)[0].table is None and had_table:
        work.change(refused=upload)
    elif before and (before.file, before.reading) == (upload.file, upload.reading):
        work.change(refused=None)
    else:
        work.change(upload=upload, refused=None)


@action("lock")
def choose_columns(
    work: Workspace, values: tuple[str, ...] = (), classes: tuple[str | None, ...] = (), **chosen: Any
) -> Reply:
    """`classes` says what each of the gold column's `values` means, where the model has other names."""
    label_map = {value: name for value, name in zip(values, classes, strict=True) if name is not None}
    columns = ChosenColumns(**chosen, label_map=label_map)
    if columns.gold is None or columns.gold != work.columns.gold:
        columns = columns.model_copy(update={"label_map": {}, "tolerance": None})
    if columns != work.columns:
        work.change(upload=work.upload.model_copy(update={"columns": columns, "results": None}))
    return Reply()


@action("lock")
def explain_rows(work: Workspace, cause: str, then: str) -> Reply:
    """Go to the tab `then` afterwards."""
    table, columns = _texts(work)
    version, seen = work.store_version, work.state.settled(work.label_set)

    def run(job: Job) -> Reply:
        results = explain_upload(work.explainer, table, columns, seen=seen, store_version=version)
        job.commit()
        work.keep_results(results, columns)
        return Reply(tab=then or None)

    return work.start(f"Explaining {table.name}", run, cause=cause)


@action("lock")
def use_names(work: Workspace, names: Annotated[str, Field(max_length=limits.MAX_APP_CHARACTERS)]) -> Reply:
    """Start a datastore from a reason on each line, as NAME or as NAME = DESCRIPTION, and explain any table by it."""
    if not work.site.allow_names:
        raise KnnPipelineError(NOT_ALLOWED)
    reasons = {name.strip(): said.strip() for name, _, said in (line.partition("=") for line in names.splitlines())}
    reasons.pop("", None)
    if not 2 <= len(reasons) <= limits.MAX_APP_LABELS:
        raise DataError(f"Type from 2 to {limits.MAX_APP_LABELS} reasons, each on a line of its own.")
    table, columns = _texts(work) if work.state.upload else (None, ChosenColumns())
    encoder, embedder = work.site.served.encoder, work.site.served.contents.info.embedder

    def run(job: Job) -> Reply:
        store = Datastore.from_reasons(
            reasons,
            model=encoder,
            data=table,
            text_column=columns.text or "text",
            embedder=embedder.id if embedder else None,
            precision="exact",
            source="Reasons named on the page",
        )
        results = explain_upload(Explainer(store, encoder), table, columns) if table else None
        job.commit()
        work.edit(Start(kind="build"), store)
        if results is not None:
            work.keep_results(results.model_copy(update={"store_version": work.store_version}), columns)
        then = "Confirm or correct them under Label." if results else "Upload your texts, or type one under Explain."
        said = f"Every tab now explains by your reasons. A model guesses which texts hold them. {then}"
        return Reply(notice=said, tab="explore" if results else None)

    return work.start("Learning your reasons", run, cause="names-form")


@action("lock", "leave")
def use_reasons(work: Workspace, column: str | None, separator: str | None, null_label: str, anew: bool) -> Reply:
    """Add the table's labelled rows to the datastore, or build one `anew` from them alone.

    Without a `separator`, one is detected.
    """
    if anew and not work.site.allow_build:
        raise KnnPipelineError(NOT_ALLOWED)
    (table, columns), encoder = _texts(work), work.site.served.encoder
    if column is None or column in (columns.text, columns.pair):
        raise DataError("Choose the column of reasons. It cannot be the column of texts.")
    detected = None if separator else likely_separator(label for row in table.labels(column) for label in row)
    separator = detected[0] if detected else separator
    edit = Label(label_set=work.label_set, rows=_labelled(table, columns, column, separator))

    def run(job: Job) -> Reply:
        if anew:
            store = Datastore.build(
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
        else:
            store = applied(work.explainer.store, [edit], encoder)
        job.commit()
        work.edit(Start(kind="build") if anew else edit, store)
        said = f"Your datastore has {len(store):,} rows, and every tab now explains by it. Download it under Label."
        return Reply(
            notice=said + (f" Cells such as {detected[1]!r:.80} were split at {separator!r}." if detected else "")
        )

    return work.start("Building your datastore" if anew else "Adding rows", run, cause="reasons-form")


def _texts(work: Workspace) -> tuple[Table, ChosenColumns]:
    """Refuse a table without its texts, or with more text than the model can read while others wait."""
    table, columns = work.table(), work.columns
    if columns.text is None:
        raise DataError("Choose the column of texts.")
    if work.site.takes_pairs and columns.pair is None:
        raise DataError("This model reads pairs of texts. Choose the column of second texts.")
    total = sum(len(text or "") for column in (columns.text, columns.pair) if column for text in table.texts(column))
    if total > limits.MAX_APP_TABLE_CHARACTERS:
        raise DataError(
            f"A table's texts may have {limits.MAX_APP_TABLE_CHARACTERS:,} characters in all here, and those of "
            f"{table.name} have {total:,}. Upload a part of it."
        )
    return table, columns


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


def _unmatched(work: Workspace, table: Table, gold: str | None) -> list[str]:
    head = work.site.served.encoder.head
    if gold is not None and head.kind in ("softmax", "sigmoid"):
        with suppress(DataError):  # It is reported when the table is explained.
            return GoldLabels(gold, head).unmatched(table)
    return []
