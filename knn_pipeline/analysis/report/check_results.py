"""What a datastore's check of itself holds."""

# ruff: noqa: RUF012 (pydantic copies the defaults)
from typing import TYPE_CHECKING, Literal

from pydantic import computed_field

from knn_pipeline.analysis.results import (
    Record,
    StoredRow,
    command,
    frames_by_label_set,
)

if TYPE_CHECKING:
    import pandas as pd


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
