"""What a report holds, and a datastore's check of itself, which is part of one.

An input counts towards each reason by the probability that it holds that reason, so a reason's `rows` and `errors`
are not whole numbers. Fields with a default are missing from reports that an earlier release saved.
"""

# ruff: noqa: RUF012 (pydantic copies the defaults)
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

from pydantic import computed_field

from knn_pipeline.analysis.discovery.regions import likelihood_ratio
from knn_pipeline.analysis.discovery.results import Discovery, Group
from knn_pipeline.analysis.results import Estimate, Record, Trend, command, frame, frames_by_label_set, table_name
from knn_pipeline.explaining.results import Field

if TYPE_CHECKING:
    import pandas as pd

Ranking = Literal["error_rate", "uncertainty", "share"]
_CLEARLY_BETTER = 5.0  # in log-likelihood


class StoredRow(Record):
    """A row of the datastore. `weight` is its share of a vote, where it took part in one."""

    id: int
    text: str
    text_pair: str | None
    labels: list[str]
    weight: float | None = None


class MarkedPassage(Record):
    """`example[field][start:end]`, its effect on the prediction, its reason, and the nearest stored text with it.

    A part that the model never read has no effect.
    """

    field: Field
    start: int
    end: int
    effect: float | None
    label: str | None
    like: str | None


class Mistake(Record):
    """An input and the model's answer. `row` is where it stands in its table."""

    row: int
    text: str
    text_pair: str | None
    prediction: str
    gold: str | None


class Example(Mistake):
    """An input with its explanation. `score` is the figure that it is listed for, such as a reason's presence.

    `false_labels` and `missed_labels` are those of a multi-label head.
    """

    score: float
    neighbors: list[StoredRow]
    passages: list[MarkedPassage] = []
    false_labels: list[str] = []
    missed_labels: list[str] = []


class Reason(Record):
    """One label over all inputs.

    Attributes:
        trend: Set where the interval of what it is ranked by excludes the base rate. Only `findings` are tested.
        decides: The share of all inputs whose `because` starts with it.
        decided_errors: The number of errors among those.
        effect: Its mean effect on the prediction, where it is present.
    """

    label: str
    rows: float
    share: Estimate
    gold_rows: float
    errors: float | None
    error_rate: Estimate | None
    uncertainty: Estimate | None
    trend: Trend | None
    low_support: float | None
    decides: Estimate | None = None
    decided_errors: float | None = None
    effect: float | None = None
    typical: list[Example] = []
    typical_errors: list[Example] = []


class ErrorKind(Record):
    """`gold` taken for `prediction`, and the `share` of some errors that are of this kind."""

    gold: str
    prediction: str
    share: float


class Finding(Record):
    """A reason, or two together, on whose rows the model errs more often than chance would explain.

    Attributes:
        counted_by: Whether its rows are those that hold the labels, or those that the label decides.
        other_error_rate: That of all other rows.
        p_value: From the tested rows, allowing for the number of reasons and combinations that were tried.
        effects: Each label's mean effect on these errors. Above zero is for the wrong prediction.
        confused_with: Reasons whose stored rows cannot be told from these labels' rows.
    """

    label_set: str
    labels: list[str]
    counted_by: Literal["presence", "effect"]
    rows: float
    errors: float
    error_rate: Estimate
    other_error_rate: Estimate
    p_value: float
    effects: dict[str, float]
    commonest_error: ErrorKind | None
    confused_with: list[str]
    examples: list[Example] = []


class Breakdown(Record):
    """Some of the inputs, with the largest of their mean presences (`reasons`), and their `effects` where present.

    They have the same prediction, the same prediction and gold label, or the same `value` in a slice `column`.
    """

    prediction: str | None = None
    gold: str | None = None
    column: str | None = None
    value: str | None = None
    rows: int
    errors: int | None
    error_rate: Estimate | None
    uncertainty: Estimate | None
    reasons: dict[str, Estimate]
    effects: dict[str, float] = {}


class OutputErrors(Record):
    """One output of a sigmoid head: on how many rows it is gold, given though it is not, and missed though it is."""

    label: str
    gold_rows: int
    false: int
    missed: int


class UncoveredGroup(Record):
    """Low-support inputs that lie near each other. `rows` is estimated from a sample where there are many."""

    rows: int
    words: list[str]
    examples: list[Example]


class UnexplainedGroup(UncoveredGroup):
    """Inputs that were decided by like `passages`, none of which holds a known reason: perhaps a reason to add."""

    name: str
    passages: list[str]
    error_rate: Estimate | None


class Coverage(Record):
    """The inputs with low support. `trend` compares their share with the `expected` one."""

    rows: int
    share: Estimate
    expected: float
    trend: Trend | None
    error_rate: Estimate | None
    groups: list[UncoveredGroup] = []


class LabelSetReport(Record):
    """`reasons` are ranked by the lower end of their interval. `unexplained` inputs had no neighbour but their own.

    Attributes:
        beats_chance: Whether the datastore's held-out votes told its labels apart. If not, no reason decides.
        stated: The share of all inputs whose `because` is not empty. None without passages.
        unexplained_groups: The largest first. Empty where the deciding passages of no known reason are not alike.
        tested_rows: The rows on which findings were sought: they have a gold label, and tuned nothing.
        tested_errors: The errors among them.
        tested: How many reasons and combinations had rows enough to be tested.
        indistinct: Reasons that go with errors, but whose stored rows cannot be told from the other reasons' rows.
    """

    null_label: str | None
    unexplained: int
    reasons: list[Reason]
    predictions: list[Breakdown] = []
    cells: list[Breakdown] = []
    slices: list[Breakdown] = []
    coverage: Coverage | None
    beats_chance: bool | None = None
    stated: Estimate | None = None
    unexplained_groups: list[UnexplainedGroup] = []
    tested_rows: int = 0
    tested_errors: int = 0
    tested: int = 0
    indistinct: list[str] = []


class Suspect(Record):
    """A stored row whose neighbours vote for `suggested`. `odds` is its share over the row's own plus 0.01."""

    row: StoredRow
    suggested: str
    odds: float
    neighbors: list[StoredRow]


class Copies(Record):
    """Rows whose texts differ at most in spaces, case, punctuation and accents. `labels` counts the rows with each."""

    text: str
    text_pair: str | None
    ids: list[int]
    labels: dict[str, int]


class Confusion(Record):
    """Of the votes that two labels' rows give to either, `overlap` goes to the wrong one: 0.5 is a coin toss."""

    first: str
    second: str
    overlap: float
    first_as_second: float
    second_as_first: float


class LabelCheck(Record):
    """How often one label's rows get a label of their own from the others, and what they get most often otherwise."""

    label: str
    rows: int
    accuracy: float | None
    taken_for: str | None


class LabelSetCheck(Record):
    """Leave-one-out findings on `checked` of the `rows` that have a label. `baseline` always says the commonest.

    Copies whose labels differ are `conflicts`, and those whose labels agree are `near_copies`.
    """

    rows: int
    checked: int
    accuracy: float | None
    baseline: float | None
    suspects: list[Suspect]
    conflicts: list[Copies]
    confusions: list[Confusion]
    near_copies: list[Copies] = []
    labels: list[LabelCheck] = []


class Check(Record):
    """A datastore's check of itself, per label set. `sheet` is where `sheet_rows` rows were written for `edit`."""

    kind: Literal["check"] = "check"
    datastore: str | None
    label_sets: dict[str, LabelSetCheck]
    sheet: str | None = None
    sheet_rows: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_command(self) -> str | None:
        """What corrects the doubtful rows, if there are any."""
        if not any(part.suspects or part.conflicts or part.near_copies for part in self.label_sets.values()):
            return None
        if self.sheet is None:
            return command("check", datastore=self.datastore or "STORE", sheet="corrections.xlsx")
        return command("edit", datastore=self.datastore or "STORE", **{"from": self.sheet})

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrames `suspects`, `conflicts`, `confusions`, `near_copies` and `labels`."""
        return frames_by_label_set(self.label_sets, ("suspects", "conflicts", "confusions", "near_copies", "labels"))


class Outcomes(Record):
    """Which rows with a gold label were wrong, for a paired comparison. Arrays are little-endian, in Base64.

    Attributes:
        texts: Each row's hash, as int64.
        rows: Where it stands in its table, as uint32.
        units: A uint32 that near-copies and rows of one group share.
        wrong: One bit a row.
        reasons: Per label set and label, the uint32 positions of the rows that hold it.
        mistakes: A sample of the wrong rows.
    """

    texts: str
    rows: str
    units: str
    wrong: str
    reasons: dict[str, dict[str, str]]
    mistakes: list[Mistake]


class Report(Record):
    """The reasons behind a model's predictions on a table and, where it has gold labels, behind its errors.

    Attributes:
        findings: What the headline names as causes, strongest first. Empty when the data support none.
        leading_group: A discovered group that accounts for the errors better, and so leads. See `with_groups`.
        likely_errors: The rows without a gold label that are most likely wrong, with their risk as `score`.
        suspect_gold: The errors whose gold label is most likely wrong, with 1 less that risk as `score`.
        risk_from: What the risk is made of. None for a regression, whose suspects are those furthest from gold.
        tolerance: How far a regression may be from gold and still be right.
        target: The output that was named to be explained. Of a sigmoid head, only that one is judged.
        threshold: The score above which an output of a sigmoid head is predicted. None for other heads.
        predicted: The rows on which the explained output is predicted. Only those have a reason that decides.
        read_with: The columns and the label map, as flags for `next_command`.
    """

    kind: Literal["report"] = "report"
    data: str
    datastore: str | None
    model: str | None
    rows: int
    rows_without_text: int
    truncated: int
    own_rows: int
    gold_rows: int
    errors: int | None
    error_rate: Estimate | None
    uncertainty: Estimate | None
    ranked_by: Ranking
    findings: list[Finding] = []
    leading_group: Group | None = None
    evidence: Literal["passages", "none"] = "none"
    tolerance: float | None = None
    target: str | None = None
    threshold: float | None = None
    predicted: int | None = None
    label_sets: dict[str, LabelSetReport]
    outputs: list[OutputErrors] = []
    likely_errors: list[Example] = []
    suspect_gold: list[Example] = []
    risk_from: Literal["reasons", "uncertainty"] | None = None
    check: Check | None = None
    to_label_rows: int | None = None
    outcomes: Outcomes | None = None
    read_with: dict[str, str | list[str]] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_command(self) -> str | None:
        """Rows to train on for the findings; else a search with no reasons; and without gold, a report with it."""
        data = table_name(self.data)
        if self.findings and not self.leading_group:
            return select_command(self, [(one.label_set, one.labels) for one in self.findings])
        if not self.gold_rows:
            flags = {"datastore": self.datastore or "STORE", **self.read_with, "gold_column": "GOLD"}
            return command("report", data, **flags)
        flags = {"model": self.model or "MODEL", **self.read_with, "out": "groups.html"}
        return command("discover", data, **flags) if self.errors else None

    def with_groups(self, found: Discovery | None) -> "Report":
        """The report, led by a group of the same table if that accounts for the errors better than any finding."""
        groups = [one for one in found.groups if one.kind != "reason" and one.error_rate] if found else []
        if not groups or self.error_rate is None:
            return self
        base = self.error_rate.value
        fits = [likelihood_ratio(one.rate.value * one.tested_rows, one.tested_rows, base) for one in groups]
        if any(likelihood_ratio(one.errors, one.rows, base) + _CLEARLY_BETTER > max(fits) for one in self.findings):
            return self
        return self.model_copy(update={"leading_group": groups[fits.index(max(fits))]})

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """A DataFrame for each list, over all label sets.

        They are `findings`, `reasons`, `predictions`, `cells`, `slices`, `outputs`, `examples`, `likely_errors`,
        `suspect_gold`, `uncovered` and `unexplained_groups`, and the check's.
        """
        rows: dict[str, list[dict[str, object]]] = {
            name: [record.to_dict() for record in getattr(self, name)]
            for name in ("findings", "outputs", "likely_errors", "suspect_gold")
        }
        rows |= {name: [] for name in ("predictions", "cells", "slices", "examples", "uncovered")}
        for name, part in self.label_sets.items():
            for table in ("predictions", "cells", "slices"):
                rows[table] += [row for group in getattr(part, table) for row in _breakdown_rows(name, group)]
            rows["examples"] += [
                {"label_set": name, "label": reason.label, "kind": kind, **example.to_dict()}
                for reason in part.reasons
                for kind in ("typical", "typical_errors")
                for example in getattr(reason, kind)
            ]
            rows["uncovered"] += [
                {"label_set": name, **group.to_dict()} for group in (part.coverage.groups if part.coverage else [])
            ]
        own = frames_by_label_set(self.label_sets, ("reasons", "unexplained_groups"))
        own |= {name: frame(table) for name, table in rows.items()}
        return own | (self.check.tables() if self.check else {})

    def __repr__(self) -> str:
        return f"Report(rows={self.rows}, errors={self.errors}, label_sets={list(self.label_sets)})"

    __str__ = __repr__


def _breakdown_rows(label_set: str, group: Breakdown) -> list[dict[str, object]]:
    common = group.model_dump(exclude={"reasons", "effects"}, exclude_defaults=True)
    return [
        {"label_set": label_set, **common, "label": label, "share": asdict(share), "effect": group.effects.get(label)}
        for label, share in group.reasons.items()
    ]


def select_command(report: Report, reasons: list[tuple[str, list[str]]], *, again: bool = False) -> str:
    """The command that picks rows to train on for those of `reasons` that are in the first one's label set.

    Args:
        reasons: Each is a label set with one label or a pair.
        again: An earlier round's rows are in the training table by now, and its file is still there.
    """
    label_set = reasons[0][0]
    return command(
        "select",
        "POOL",
        datastore=report.datastore or "STORE",
        label_set=label_set if len(report.label_sets) > 1 else None,
        reason=[" + ".join(labels) for name, labels in reasons if name == label_set],
        exclude=[table_name(report.data), *(["TRAINING_TABLE"] if again else [])],
        rows="200",
        out="NEW_FILE.csv" if again else "selected.csv",
    )
