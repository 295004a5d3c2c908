"""`state.json`: all that a visitor has chosen and corrected. Later releases must read it, so new fields need defaults.

Corrections name stored rows by their text, not by id. So they still apply after someone else has changed the served
datastore, and applying a label twice does no harm. `editing.py` says what becomes of those that the change touches.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from knn_pipeline.types import TextInput

# A file or folder in the visitor's own folder.
Name = Annotated[str, Field(pattern=r"^[a-z]+-[0-9a-f]{16}(\.[a-z0-9.]*)?$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ReadOptions(Record):
    """The options for reading a file. What is None is detected, and a `header_row` of 0 means that there is none."""

    sheet: str | None = None
    header_row: Annotated[int, Field(ge=0)] | None = None
    delimiter: str | None = None
    encoding: str | None = None


class ChosenColumns(Record):
    """What a table's columns mean. `label_map` takes gold values to the model's classes, or to "" for unlabelled.

    `target` is the output to explain, where the model has several that are independent, and `threshold` is the score
    from which such an output counts as predicted.
    """

    text: str | None = None
    pair: str | None = None
    gold: str | None = None
    label_map: dict[str, str] = {}
    tolerance: float | None = None
    target: str | None = None
    threshold: float | None = None

    @property
    def output(self) -> dict[str, Any]:
        return {"target": self.target, "threshold": self.threshold}

    @property
    def options(self) -> dict[str, Any]:
        """The columns of texts and the output, as the library's verbs take them."""
        return {"text_column": self.text, "text_pair_column": self.pair, **self.output}


class Upload(Record):
    """`columns` is None until the visitor has chosen any, and `results` until the table is explained."""

    file: Name
    name: str
    reading: ReadOptions = ReadOptions()
    columns: ChosenColumns | None = None
    results: Name | None = None


class Step(Record):
    """One step of the history.

    Attributes:
        snapshot: The datastore as this step left it, where that is slow to make again.
        served_version: Of the served datastore when the step was taken.
        renames_seen: How many renames had been saved to the served datastore by then.
        served: The labels that each of the step's texts had in it, or None for a text that was not stored.
    """

    snapshot: Name | None = None
    served_version: str | None = None
    renames_seen: int = 0
    served: list[list[str] | None] | None = None


class Label(Step):
    """These texts have these reasons."""

    kind: Literal["label"] = "label"
    label_set: str
    rows: list[tuple[TextInput, list[str]]]


class Skip(Step):
    kind: Literal["skip"] = "skip"
    row: TextInput


class Remove(Step):
    kind: Literal["remove"] = "remove"
    row: TextInput
    label_set: str = ""


class Rename(Step):
    """A merge, if `new` exists. `merged` says that it did when the step was made."""

    kind: Literal["rename"] = "rename"
    label_set: str
    old: str
    new: str
    merged: bool = False


class Measure(Step):
    """The datastore is tuned again. A download and a save end with this, and a release's history may hold it."""

    kind: Literal["measure"] = "measure"


class Start(Step):
    """The datastore starts afresh: it is built anew, the served one again, or the served one with all steps saved."""

    kind: Literal["build", "reset", "save"]


Edit = Annotated[Label | Skip | Remove | Rename | Measure | Start, Field(discriminator="kind")]


class State(Record):
    """`revision` changes with everything, and `store_revision` with the datastore.

    Attributes:
        refused: A file that cannot be read as it is set. It takes the place of `upload` only once it can.
        keys: By label set, the reasons in the order in which they got their keys.
    """

    format: Literal[1] = 1
    revision: str = ""
    store_revision: str = ""
    upload: Upload | None = None
    refused: Upload | None = None
    keys: dict[str, list[str]] = {}
    label_set: str | None = None
    history: list[Edit] = []

    @property
    def edits(self) -> list[Edit]:
        """The steps since the datastore last started afresh."""
        starts = [position + 1 for position, edit in enumerate(self.history) if isinstance(edit, Start)]
        return self.history[max(starts, default=0) :]

    @property
    def is_built(self) -> bool:
        """Whether the datastore stems from the visitor's own build, and not from the served one."""
        return next((edit.kind for edit in reversed(self.history) if isinstance(edit, Start)), None) == "build"

    @property
    def corrections(self) -> int:
        return sum(
            len(edit.rows) if isinstance(edit, Label) else isinstance(edit, Remove | Rename) for edit in self.edits
        )

    def has_merged(self, label_set: str) -> bool:
        """Whether the visitor has merged reasons of this set since the datastore last started afresh."""
        return any(isinstance(edit, Rename) and edit.merged and edit.label_set == label_set for edit in self.edits)

    def settled(self, label_set: str) -> set[TextInput]:
        """The texts that the visitor has labelled in this set or skipped, be that saved to the served one or not."""
        texts: set[TextInput] = set()
        for edit in self.history:
            if isinstance(edit, Start) and edit.kind != "save":
                texts = set()
            elif isinstance(edit, Skip | Remove):
                texts.add(edit.row)
            elif isinstance(edit, Label) and edit.label_set == label_set:
                texts.update(one for one, _ in edit.rows)
        return texts

    @property
    def is_own(self) -> bool:
        return self.is_built or any(not isinstance(edit, Skip) for edit in self.edits)
