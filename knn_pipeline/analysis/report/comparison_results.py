"""What a comparison of two reports holds."""

# ruff: noqa: RUF012 (pydantic copies the defaults)
from typing import TYPE_CHECKING, Literal

from knn_pipeline.analysis.report.records import Estimate, Record, Trend, frame, frames_by_label_set
from knn_pipeline.analysis.report.results import Mistake

if TYPE_CHECKING:
    import pandas as pd


class Change(Record):
    """A rate in two reports, as unrelated samples.

    `trend` is set where the `difference` is beyond chance, which for a reason allows for the number of reasons.
    """

    before: float | None
    after: float | None
    difference: Estimate | None
    trend: Trend | None


class PairedChange(Record):
    """The errors on `rows` that have a gold label in both reports: `mended` went, and `broke` came.

    `p_value` is that of McNemar's exact test, which for a reason allows for the number of reasons. `trend` is the
    way that the error rate went, where that value is under 0.05.
    """

    rows: int
    errors_before: int
    errors_after: int
    mended: int
    broke: int
    difference: Estimate
    p_value: float
    trend: Trend | None


class ReasonChange(Record):
    label: str
    share: Change
    error_rate: Change
    paired: PairedChange | None = None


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
    """What changed from one report to another.

    Attributes:
        paired: None unless both reports have gold labels for the same rows.
        verdict_from: `paired` where most rows of the smaller report are shared, and otherwise the two `error_rate`s.
        trend: The way that the error rate went by that test, if beyond chance.
        worse: Whether the error rate rose beyond chance, over all rows or for any reason. None without gold labels.
        worse_on: The reasons for which it did.
        broke: Rows that only the second model gets wrong, as far as its report kept their texts.
        mended: The same for the first model.
    """

    kind: Literal["comparison"] = "comparison"
    before: Side
    after: Side
    error_rate: Change
    label_sets: dict[str, LabelSetComparison]
    paired: PairedChange | None = None
    verdict_from: Literal["paired", "error_rate"] | None = None
    trend: Trend | None = None
    worse: bool | None = None
    worse_on: list[str] = []
    broke: list[Mistake] = []
    mended: list[Mistake] = []
    next_command: str | None = None

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The DataFrames `reasons`, `broke` and `mended`."""
        rows = {name: frame(row.to_dict() for row in getattr(self, name)) for name in ("broke", "mended")}
        return frames_by_label_set(self.label_sets, ("reasons",)) | rows
