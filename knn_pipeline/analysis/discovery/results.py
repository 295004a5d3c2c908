"""What `discover` returns, and how a saved copy is read back."""

# ruff: noqa: RUF012 (pydantic copies the defaults)
import os
from typing import Annotated, Literal, Self

from pydantic import Field

from knn_pipeline.analysis.results import Estimate, Record, read_saved
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.types import LongText, Prompt

GroupKind = Literal["similar", "passage", "property", "prediction", "column", "reason"]
# The rows of these kinds are similar in their whole texts, or in the passages that decided.
REGIONS = ("similar", "passage")

# A page carries its figures in this element.
OPENING = '<script type="application/json" id="discovery">'


class Row(Record):
    """A row of the table. It is `flagged` if the model is wrong on it or, without gold, uncertain.

    In a group of similar deciding passages, `passage` is the row's.
    """

    position: int
    text: str
    text_pair: str | None
    prediction: str
    gold: str | None
    flagged: bool
    passage: str | None = None


class Mistake(Record):
    """How many of a group's flagged rows have this prediction and, where there is one, this gold label."""

    gold: str | None
    prediction: str
    rows: int

    @property
    def described(self) -> str:
        return f"predicted {self.prediction}" if self.gold is None else f"{self.gold} mistaken for {self.prediction}"


class Rule(Record):
    """The rows whose `measure` is `above` the `limit`, or else is not, and that have the `prediction`. None is any."""

    measure: str | None = None
    limit: float = 0
    above: bool = True
    prediction: str | None = None


class Description(Record):
    """A chat model's sentence, with the shares of the group's other rows and of outside rows that it says it fits."""

    sentence: str
    fits: float
    fits_others: float
    holds: bool


class Group(Record):
    """Rows that are similar, or that a plain rule picks out, on which the model errs (or is uncertain) beyond chance.

    Attributes:
        kind: What its rows share. A `rule` gives those of a property or a prediction.
        rows: Positions in the table, from 0, most typical first: the flagged rows and then the others, each by
            closeness to the group's centre.
        flagged_rows: How many of `rows` are errors or, without gold, uncertain.
        error_rate: With its 95% interval, on the `tested_rows`: one of each set of near-copies, without the rows at
            the edge that are in the group only because they are flagged.
        uncertain_rate: The same for the share of uncertain rows, where there is no gold.
        p_value: Of the test against chance, after allowing for the number of groups that were tried.
        examples: The most typical flagged rows, and a few others.
    """

    name: str
    words: list[str]
    rows: list[int]
    flagged_rows: int
    error_rate: Estimate | None
    uncertain_rate: Estimate | None
    tested_rows: int
    p_value: float
    confusions: list[Mistake]
    examples: list[Row]
    kind: GroupKind = "similar"
    rule: Rule | None = None
    description: Description | None = None

    @property
    def mistake(self) -> str:
        """The commonest one, in words."""
        return self.confusions[0].described

    @property
    def rate(self) -> Estimate:
        """Whichever of the two rates applies."""
        rate = self.error_rate or self.uncertain_rate
        assert rate is not None
        return rate


class Setup(Record):
    """How the model was run and the table read, so that `select` can do the same."""

    model: str | None
    revision: str | None
    prompt: Prompt | None
    max_length: int
    long_text: LongText = "truncate"
    embedder: str | None = None
    columns: Columns
    gold_column: str | None
    label_map: dict[str, str | None]


class Discovery(Record):
    """The groups that passed the test against chance, worst first. There may be none.

    Attributes:
        rows: The rows that have a text.
        independent_rows: Those that took part in finding and testing: one of each set of near-copies, with gold if
            there is a gold column. `error_rate` and `uncertain_rate` are over these.
        flagged_rows: The errors or, without gold, the rows whose uncertainty is above `uncertain_above`.
        tried: How many neighbourhoods and rules were tested.
        candidates: Where no group passed, those that came nearest. They are unproven, and their rates are too high.
        detectable_rows: Where no group passed, about how many similar rows it takes to pass at `detectable_rate`. None
            if the table is too small for any.
        to_label_rows: How many rows the sheet got, if one was written.
        text_hashes: Of all the table's texts, so that `select` picks none of them. Earlier releases saved none.
    """

    kind: Literal["discovery"] = "discovery"
    groups: list[Group]
    grouped_by: Literal["errors", "uncertainty"]
    data: str
    rows: int
    independent_rows: int
    flagged_rows: int
    error_rate: Estimate | None
    uncertain_rate: Estimate | None
    uncertain_above: float | None
    tried: int
    candidates: list[Group] = []
    detectable_rows: int | None = None
    detectable_rate: float | None = None
    setup: Setup | None = None
    to_label_rows: int | None = None
    text_hashes: Annotated[str | None, Field(repr=False)] = None

    @property
    def rate(self) -> Estimate:
        """Whichever of the two rates applies."""
        rate = self.error_rate or self.uncertain_rate
        assert rate is not None
        return rate

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """From a page or a JSON file."""
        advice = "Give the page or the JSON file that `knn-explain discover --out` wrote."
        return read_saved(cls, path, opening=OPENING, what="discovered groups", advice=advice)
