"""What the library makes of an uploaded table, in the form in which it is saved and shown."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

from knn_pipeline.analysis.discovery import Survey, find_groups, map_of, next_rows, representations_of, survey
from knn_pipeline.analysis.discovery.space import main_directions
from knn_pipeline.analysis.discovery.surveying import read_all
from knn_pipeline.analysis.gold import gold_labels
from knn_pipeline.analysis.report import report
from knn_pipeline.app.messages import in_page_terms, notices
from knn_pipeline.app.site import public_name
from knn_pipeline.app.work.state import Columns, Record
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer, Options
from knn_pipeline.explaining.results import Explanation, Result
from knn_pipeline.explaining.wording import sentence_pieces
from knn_pipeline.progress import progress
from knn_pipeline.storage import manifest
from knn_pipeline.tables import Table
from knn_pipeline.types import TextInput
from knn_pipeline.views.html import view_html
from knn_pipeline.views.report import finding_details, headline, report_view, title

_STEP_ROWS = 32
_ROWS_TO_LABEL = 100


class Named(Record):
    """The reasons that an answer's sentence names: those for the prediction, strongest first, and those against."""

    favouring: list[str]
    opposing: list[str]
    unsure: bool

    @classmethod
    def of(cls, result: Result, explanation: Explanation) -> "Named":
        names = [piece.text for piece in sentence_pieces(result, explanation) if piece.is_reason]
        effects = [one for one in explanation["effects"] or () if one["label"] in names]
        against = {one["label"] for one in effects if one["effect"] < 0}
        return cls(
            favouring=[name for name in names if name not in against],
            opposing=[name for name in names if name in against],
            unsure=any(one["presence"] < 0.5 for one in effects),
        )

    @property
    def first(self) -> str | None:
        return self.favouring[0] if self.favouring else None


class Row(Record):
    """A row that has a text. `number` is where its author finds it, and `reasons` goes by label set."""

    number: int
    input: TextInput
    prediction: str
    gold: str | None
    wrong: bool | None
    reasons: dict[str, Named]
    x: float
    y: float


class Group(Record):
    """`rows` are places in `TableResults.rows`, most typical first. `rate` is of errors or, without gold, of doubt."""

    name: str
    rows: list[int]
    rate: float


class TableResults(Record):
    """
    Attributes:
        store_version: Of the datastore that gave the reasons.
        causes: By label set, the reasons that the report's findings name.
        base_rate: What the groups' rates are to be compared with.
        no_groups: Why no groups were sought, if none were.
        to_label: For each label set, places in `rows` with why each is worth a label, best first.
    """

    store_version: str
    rows: list[Row]
    title: str
    headline: str
    causes: dict[str, list[str]]
    report: str
    groups: list[Group]
    groups_by_errors: bool
    base_rate: float | None
    no_groups: str | None
    to_label: dict[str, list[tuple[int, str]]]
    notices: list[str]

    @cached_property
    def searchable(self) -> list[str]:
        return [" ".join(filter(None, row.input)).casefold() for row in self.rows]


def explain_upload(
    explainer: Explainer, table: Table, columns: Columns, *, seen: Collection[TextInput], store_version: str
) -> TableResults:
    """`explainer` should remember what it has encoded. The rows that a visitor has `seen` are not offered to label."""
    assert columns.text is not None
    texts: dict[str, Any] = {"text_column": columns.text, "text_pair_column": columns.pair, "precision": "exact"}
    truth: dict[str, Any] = {
        "gold_column": columns.gold,
        "label_map": columns.label_map,
        "tolerance": columns.tolerance,
    }
    with notices() as messages:
        # Gold that cannot be read is refused before the model runs.
        if gold := gold_labels(columns.gold, explainer.encoder.head, columns.label_map, tolerance=columns.tolerance):
            gold.read(table)
        inputs = read_all(table, manifest.Columns(text=columns.text, text_pair=columns.pair)).inputs
        reasons = _named_reasons(explainer, inputs)
        surveyed = survey(explainer.encoder, table, **texts, **truth)
        # The datastore's check of itself says nothing about this table.
        summary = report(table, datastore=explainer, check_rows=0, **texts, **truth)
        found, no_groups = None, None
        try:
            found = find_groups(surveyed)
        except DataError as error:
            no_groups = in_page_terms(str(error))
        places = map_of(main_directions(surveyed.points)).round(4).tolist()
    place_of = {position: place for place, position in enumerate(surveyed.positions.tolist())}
    rows = [
        Row(
            number=table.row_number(position),
            input=inputs[place],
            prediction=surveyed.predictions[place],
            gold=surveyed.gold[place],
            wrong=None if math.isnan(surveyed.errors[place]) else bool(surveyed.errors[place]),
            reasons=reasons[place],
            x=places[place][0],
            y=places[place][1],
        )
        for position, place in place_of.items()
    ]
    details = finding_details(summary.findings[0], technical=False) if summary.findings else []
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
            Group(name=group.name, rows=[place_of[position] for position in group.rows], rate=group.rate.value)
            for group in (found.groups if found else ())
        ],
        groups_by_errors=found is not None and found.grouped_by == "errors",
        base_rate=found.rate.value if found else None,
        no_groups=no_groups,
        to_label=_to_label(explainer, surveyed, seen, place_of),
        notices=messages,
    )


def _named_reasons(explainer: Explainer, inputs: list[TextInput]) -> list[dict[str, Named]]:
    """This is where the model runs. Each text is asked at once for the vectors that the map will want too."""
    label_sets, encoder = explainer.contents.choose(None), explainer.encoder
    vectors = {*representations_of(encoder), *(one for each in label_sets for one in each.index.representations)}
    reasons = []
    with progress("Running the model", len(inputs)) as advance:
        for start in range(0, len(inputs), _STEP_ROWS):
            some = inputs[start : start + _STEP_ROWS]
            encoder.encode(some, sorted(vectors))
            for result in explainer.explain(some, Options(max_neighbors=0)):
                reasons.append({name: Named.of(result, one) for name, one in result["explanations"].items()})
            advance(len(some))
    return reasons


def _to_label(
    explainer: Explainer, surveyed: Survey, seen: Collection[TextInput], place_of: dict[int, int]
) -> dict[str, list[tuple[int, str]]]:
    label_sets = explainer.contents.choose(None)
    encoded = explainer.encode(surveyed.inputs, label_sets)
    picked = {}
    for label_set in label_sets:
        stored = set(label_set.identity.texts[label_set.labels.labelled].tolist())
        rows = zip(place_of, surveyed.inputs, surveyed.identity.texts.tolist(), strict=True)
        leave_out = [position for position, one, text in rows if one in seen or text in stored]
        chosen = next_rows(surveyed, explainer.vote(label_set, encoded), _ROWS_TO_LABEL, leave_out=leave_out)
        picked[label_set.name] = [(place_of[one.position], one.why) for one in chosen]
    return picked
