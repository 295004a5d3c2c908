"""What the library makes of an uploaded table, as it is saved, shown and downloaded."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import Field

from knn_pipeline.analysis.discovery.discovering import find_groups
from knn_pipeline.analysis.discovery.labelling import next_rows
from knn_pipeline.analysis.discovery.space import EmbeddedTable, Embedding, map_of, representations_of, with_sentences
from knn_pipeline.analysis.explain_table import explain_rows, free_names
from knn_pipeline.analysis.report.reporting import Reporter
from knn_pipeline.analysis.report.results import UnexplainedGroup
from knn_pipeline.analysis.stream import TableStream, answered, read_all
from knn_pipeline.app.replies import explain_failure, notices
from knn_pipeline.app.work.state import ChosenColumns, Record
from knn_pipeline.app.work.uploads import with_outputs
from knn_pipeline.datastore.building.sources import columns_of
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import Result
from knn_pipeline.tables.table import Table
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.types import TextInput
from knn_pipeline.views import discovery
from knn_pipeline.views.explanation import TRUNCATED, WARNINGS
from knn_pipeline.views.html import view_html
from knn_pipeline.views.report import finding_details, headline, report_view, title
from knn_pipeline.views.static_space import public_name

_STEP_ROWS = 32
_ROWS_TO_LABEL = 100


class NamedReasons(Record):
    """An explanation's `because` and `despite`. Only results that an earlier release saved can be `unsure`."""

    favouring: list[str]
    opposing: list[str]
    unsure: bool = False

    @property
    def first(self) -> str | None:
        return self.favouring[0] if self.favouring else None


class ExplainedRow(Record):
    """A row that has a text. `number` is where its author finds it, and `reasons` goes by label set."""

    number: int
    input: TextInput
    prediction: str
    gold: str | None
    wrong: bool | None
    reasons: dict[str, NamedReasons]
    x: float
    y: float


class RowGroup(Record):
    """`rows` are places in `TableResults.rows`, most typical first. `rate` is of errors or, without gold, of doubt."""

    name: str
    rows: list[int]
    rate: float
    mistake: str | None = None


class TableResults(Record):
    """
    Attributes:
        store_version: Of the datastore that gave the reasons.
        causes: By label set, the reasons that the report's findings name.
        base_rate: What the groups' rates are to be compared with.
        no_groups: Why there are no groups, if there are none.
        to_label: For each label set, places in `rows` with why each is worth a label, best first.
    """

    store_version: str
    rows: list[ExplainedRow]
    title: str
    headline: str
    causes: dict[str, list[str]]
    report: str
    groups: list[RowGroup]
    groups_by_errors: bool
    base_rate: float | None
    no_groups: str | None
    to_label: dict[str, list[tuple[int, str]]]
    notices: list[str]
    unexplained: dict[str, list[UnexplainedGroup]] = Field(default_factory=dict)


def explain_upload(
    explainer: Explainer,
    table: Table,
    columns: ChosenColumns,
    *,
    seen: Collection[TextInput] = (),
    store_version: str = "",
) -> TableResults:
    """The model goes over the table once. The rows that a visitor has `seen` are not offered to label."""
    gold = {"gold_column": columns.gold, "label_map": columns.label_map, "tolerance": columns.tolerance}
    options = columns.options | gold | {"precision": "exact", "max_neighbors": 0}
    with notices() as messages:
        vectors = representations_of(explainer.encoder)
        whole = read_all(with_outputs(table, explainer), *columns_of(options, explainer.contents.info.columns))
        whole = answered(whole, explainer.encoder)
        stream = TableStream(whole, explainer, options, vectors=vectors, batch_rows=_STEP_ROWS)
        reporter, embedding, results = Reporter(stream, options), Embedding(whole, vectors), list[Result]()
        for batch in stream:
            reporter.add(batch)
            embedding.add(batch)
            results += batch.results
        embedding.notify_of_cut_rows(explainer.encoder)
        summary, embedded = reporter.report(), embedding.table(columns.gold)
        found, no_groups = None, None
        try:
            found = find_groups(with_sentences(embedded, explainer.encoder))
            no_groups = None if found.groups else discovery.headline(found)
        except KnnPipelineError as error:
            no_groups = explain_failure(error)
        places = map_of(embedded.points).round(4).tolist()
    place_of = {position: place for place, position in enumerate(whole.positions)}
    rows = [
        ExplainedRow(
            number=table.row_number(position),
            input=whole.inputs[place],
            prediction=embedded.predictions[place],
            gold=embedded.gold[place],
            wrong=None if math.isnan(embedded.errors[place]) else bool(embedded.errors[place]),
            reasons={
                name: NamedReasons(favouring=one["because"] or [], opposing=one["despite"] or [])
                for name, one in results[place]["explanations"].items()
            },
            x=places[place][0],
            y=places[place][1],
        )
        for position, place in place_of.items()
    ]
    summary = summary.with_groups(found)
    leading = [] if summary.leading_group else summary.findings[:1]
    details = [line for one in leading for line in finding_details(one, technical=False)]
    # A visitor must not learn the server's paths.
    unlocated = {"datastore": None, "model": public_name(summary.model)}
    return TableResults(
        store_version=store_version,
        rows=rows,
        title=title(summary),
        headline=" ".join([headline(summary, gold="a true answer"), *details]),
        causes={
            name: list(dict.fromkeys(x for one in summary.findings if one.label_set == name for x in one.labels))
            for name in summary.label_sets
        },
        report=view_html(report_view(summary.model_copy(update=unlocated), commands=False)),
        groups=[
            RowGroup(
                name=group.name,
                rows=[place_of[position] for position in group.rows],
                rate=group.rate.value,
                mistake=group.mistake if group.confusions else None,
            )
            for group in (found.groups if found else ())
        ],
        groups_by_errors=found is not None and found.grouped_by == "errors",
        base_rate=found.rate.value if found else None,
        no_groups=no_groups,
        to_label={one.name: _to_label(one, embedded, results, seen) for one in stream.label_sets},
        notices=messages,
        unexplained={name: one.unexplained_groups for name, one in summary.label_sets.items()},
    )


def _to_label(
    label_set: LabelSet, table: EmbeddedTable, results: list[Result], seen: Collection[TextInput]
) -> list[tuple[int, str]]:
    stored = set(label_set.identity.texts[label_set.labels.confirmed.labelled].tolist())
    rows = enumerate(zip(table.inputs, table.identity.texts.tolist(), strict=True))
    leave_out = [place for place, (one, text) in rows if one in seen or text in stored]
    votes = [result["explanations"][label_set.name] for result in results]
    doubt = np.array([1 - one["labels"][0]["score"] for one in votes])
    strangeness = np.array([0 if one["support"] is None else 1 - one["support"] for one in votes])
    return next_rows(table, doubt, strangeness, _ROWS_TO_LABEL, leave_out)


def write_spreadsheet(table: Table, path: Path, *, datastore: Explainer, **columns: str | None) -> None:
    """The reasons are those that Explore lists. Rows without text keep their place, and get blank cells."""
    rows = [_cells(one[1]) if one else {} for one in explain_rows(table, datastore, {"max_neighbors": 0, **columns})]
    names = list(dict.fromkeys(name for row in rows for name in row))
    added = {
        header: pa.array([row.get(name) for row in rows], pa.float64() if name == "score" else pa.string())
        for name, header in zip(names, free_names(names, table.column_names), strict=True)
    }
    with TableWriter(path) as writer:
        writer.write(table, added=added)


def _cells(result: Result) -> dict[str, str | float | None]:
    target = result["target"]
    cells: dict[str, str | float | None] = {"prediction": ("" if target["predicted"] else "not ") + target["label"]}
    for label_set, found in result["explanations"].items():
        notes = [TRUNCATED] if result["truncated"] else []
        notes += [WARNINGS.get(code, code) for code in found["warnings"]]
        cells |= {
            f"{label_set}_deciding": next(iter(found["because"] or ()), None),
            f"{label_set}_against": "; ".join(found["despite"] or ()) or None,
            f"{label_set}_why": found["summary"],
            f"{label_set}_notes": " ".join(notes) or None,
        }
    return cells | {"score": target["score"]}
