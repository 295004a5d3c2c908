"""What a report, a check and a comparison hold.

An input counts towards each reason by that reason's share of its explanation, so a reason's `rows` and `errors` are
sums of shares, not whole numbers. Intervals are 95%.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    import pandas as pd

Trend = Literal["higher", "lower"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_dict(self) -> dict[str, Any]:
        """All figures as plain values: what `--json` prints."""
        return self.model_dump(mode="json")


class Estimate(Record):
    value: float
    low: float
    high: float


class StoredRow(Record):
    """A row of the datastore. `weight` is its share of a vote, where it took part in one."""

    id: int
    text: str
    text_pair: str | None
    labels: list[str]
    weight: float | None = None


class Example(Record):
    """An input. `row` is where it stands in its table, and `score` is the share of the reason that it is shown for."""

    row: int
    text: str
    text_pair: str | None
    prediction: str
    gold: str | None
    score: float
    neighbors: list[StoredRow]


class Reason(Record):
    """One label over all inputs. `trend` is set where the interval of what it is ranked by excludes the base rate."""

    label: str
    rows: float
    share: Estimate
    gold_rows: float
    errors: float | None
    error_rate: Estimate | None
    uncertainty: Estimate | None
    trend: Trend | None
    low_support: float | None
    typical: list[Example] = []
    typical_errors: list[Example] = []


class Breakdown(Record):
    """Some of the inputs, and their mean explanation's largest shares.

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


class UncoveredGroup(Record):
    """Low-support inputs that lie near each other. `rows` is estimated from a sample where there are many."""

    rows: int
    words: list[str]
    examples: list[Example]


class Coverage(Record):
    """The inputs with low support. `trend` compares their share with the `expected` one."""

    rows: int
    share: Estimate
    expected: float
    trend: Trend | None
    error_rate: Estimate | None
    groups: list[UncoveredGroup] = []


class Suspect(Record):
    """A stored row whose neighbours vote for `suggested`. `odds` is its share over the row's own plus 0.01."""

    row: StoredRow
    suggested: str
    odds: float
    neighbors: list[StoredRow]


class Conflict(Record):
    """A text that is stored more than once with different labels. `labels` counts the rows that have each."""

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


class LabelSetCheck(Record):
    """Leave-one-out findings on `checked` of the `rows` that have a label. `baseline` always says the commonest."""

    rows: int
    checked: int
    accuracy: float | None
    baseline: float | None
    suspects: list[Suspect]
    conflicts: list[Conflict]
    confusions: list[Confusion]


class Check(Record):
    """A datastore's check of itself, per label set."""

    kind: Literal["check"] = "check"
    datastore: str | None
    label_sets: dict[str, LabelSetCheck]

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrames `suspects`, `conflicts` and `confusions`."""
        return _tables(self.label_sets, ("suspects", "conflicts", "confusions"))


class LabelSetReport(Record):
    """`reasons` are ranked by the lower end of their interval. `unexplained` inputs had no neighbour but their own."""

    null_label: str | None
    unexplained: int
    reasons: list[Reason]
    predictions: list[Breakdown] = []
    cells: list[Breakdown] = []
    slices: list[Breakdown] = []
    coverage: Coverage | None


class Report(Record):
    """The reasons behind a model's predictions on a table and, where it has gold labels, behind its errors."""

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
    ranked_by: Literal["error_rate", "uncertainty", "share"]
    label_sets: dict[str, LabelSetReport]
    check: Check | None = None
    to_label_rows: int | None = None

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrames `reasons`, `predictions`, `cells`, `slices`, `examples` and `uncovered`, and the check's."""
        rows: dict[str, list[dict[str, Any]]] = {
            name: [] for name in ("predictions", "cells", "slices", "examples", "uncovered")
        }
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
        own = _tables(self.label_sets, ("reasons",)) | {name: _frame(table) for name, table in rows.items()}
        return own | (self.check.tables() if self.check else {})

    def __repr__(self) -> str:
        return f"Report(rows={self.rows}, errors={self.errors}, label_sets={list(self.label_sets)})"


class Change(Record):
    """A rate in two reports. `trend` is set where the interval of the `difference` excludes 0."""

    before: float | None
    after: float | None
    difference: Estimate | None
    trend: Trend | None


class ReasonChange(Record):
    label: str
    share: Change
    error_rate: Change


class LabelSetComparison(Record):
    """`reasons` run from the share that grew most to the one that shrank most, then those of one report only."""

    reasons: list[ReasonChange]
    low_support: Change


class Side(Record):
    data: str
    datastore: str | None
    model: str | None
    rows: int


class Comparison(Record):
    """What changed from one report to another."""

    kind: Literal["comparison"] = "comparison"
    before: Side
    after: Side
    error_rate: Change
    label_sets: dict[str, LabelSetComparison]

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrame `reasons`."""
        return _tables(self.label_sets, ("reasons",))


def _breakdown_rows(label_set: str, group: Breakdown) -> list[dict[str, Any]]:
    common = group.model_dump(exclude={"reasons"}, exclude_defaults=True)
    return [
        {"label_set": label_set, **common, "label": label, "share": share.to_dict()}
        for label, share in group.reasons.items()
    ]


def _tables(label_sets: Mapping[str, Record], names: Iterable[str]) -> dict[str, "pd.DataFrame"]:
    return {
        table: _frame(
            {"label_set": name, **record.model_dump(exclude={"typical", "typical_errors"})}
            for name, part in label_sets.items()
            for record in getattr(part, table)
        )
        for table in names
    }


def _frame(rows: Iterable[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([_flat(row) for row in rows])


def _flat(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"share": {"value": 1, "low": 0}}` as `{"share": 1, "share_low": 0}`. Counts by label stay in one cell."""
    flat = {}
    for key, value in row.items():
        name = prefix if prefix and key == "value" else f"{prefix}_{key}" if prefix else key
        flat.update(_flat(value, name) if isinstance(value, dict) and key != "labels" else {name: value})
    return flat
