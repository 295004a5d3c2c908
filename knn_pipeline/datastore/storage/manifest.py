"""`manifest.json`: its schema, and the checks on one that comes from outside or is to be replaced. It needs no torch.

Every later release must read what this one writes. A new field needs a default; any other change needs a new
`FORMAT_VERSION` and a migration in `parse_manifest` or `unpack`.
"""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from knn_pipeline.errors import DatastoreError
from knn_pipeline.limits import MAX_K, MAX_MANIFEST_BYTES, MAX_NEW_TOKENS
from knn_pipeline.types import (
    Criterion,
    IndexChoice,
    LongText,
    ModelIdentity,
    Pooling,
    Precision,
    Projection,
    Prompt,
    Representation,
    Site,
)

MANIFEST, CARD = "manifest.json", "README.md"
# The tag by which a save knows a README.md for a datastore's card, which it may replace.
CARD_MARK = "knn-pipeline-datastore"
FORMAT: Final = "knn_pipeline.datastore"
FORMAT_VERSION: Final = 3
SUBFOLDERS = ("data", "keys", "index", "state", "card")
# The only names that a manifest may list, so no path can leave the folder, and the only ones that a save deletes.
FILE_PATTERN = r"^(data|keys|index|state|card)/[a-z0-9_-]+-[0-9a-f]{16}\.(parquet|safetensors|faiss|svg)$"

FilePath = Annotated[str, Field(pattern=FILE_PATTERN, max_length=200)]
FilePaths = Annotated[tuple[FilePath, ...], Field(min_length=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
K = Annotated[int, Field(ge=1, le=MAX_K)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class RequestedSettings(Record):
    """The settings that the user gave for a label set. Those that are None are tuned."""

    layer: Annotated[int, Field(ge=1)] | None = None
    site: Site | None = None
    pooling: Pooling | None = None
    k: K | None = None
    temperature: Positive | None = None
    projection: Projection | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Those that tuning may choose. A given temperature is on the scale of plain keys, so it keeps them."""
        if self.projection is not None:
            return (self.projection,)
        return ("none", "whiten") if self.temperature is None else ("none",)

    @property
    def is_open(self) -> bool:
        """Whether the rows have any say in the settings. With a layer, the pooling defaults to the head's."""
        return None in (self.layer, self.site, self.k, self.temperature) or self.projections != ("none",)


class Settings(Record):
    """The settings in use.

    Attributes:
        power: The recalibration.
        null_weight: What a vote for the null label counts, beside one for a reason.
        fitted_to: The label set behind an LDA projection.
        joined: The representations whose vectors follow that of `layer`, `site` and `pooling` in a key.
    """

    layer: Annotated[int, Field(ge=1)]
    site: Site
    pooling: Pooling
    k: K
    temperature: Positive
    power: Annotated[float, Field(gt=0, le=16)] = 1.0
    null_weight: Positive = 1.0
    projection: Projection = "none"
    fitted_to: str | None = None
    joined: tuple[Representation, ...] = ()

    @property
    def representation(self) -> Representation:
        return Representation(self.layer, self.site, self.pooling)

    @property
    def representations(self) -> tuple[Representation, ...]:
        return (self.representation, *self.joined)


class Figures(Record):
    accuracy: float
    ece: float
    brier: float
    log_loss: float
    agreement: float | None


class ReliabilityBin(Record):
    lower: float
    upper: float
    count: Count
    confidence: float | None
    accuracy: float | None


class Quality(Figures):
    """Figures from rows that took no part in choosing the settings.

    `stale` is true only where an earlier release added rows and kept the old figures. Any change renews them.
    """

    method: Literal["held-out", "cross-validation", "leave-one-out"]
    stale: bool = False
    rows: Count
    intervals: dict[str, tuple[float, float] | None]
    baseline: Figures
    ece_if_calibrated: float
    reliability: tuple[ReliabilityBin, ...]

    @model_validator(mode="after")
    def _intervals_are_complete(self) -> Self:
        for name in Figures.model_fields:
            if getattr(self, name) is not None and self.intervals.get(name) is None:
                raise ValueError(f"the intervals lack {name}")
        return self


class Statements(Record):
    """What the threshold of a `PresenceModel` comes to on the held-out rows that it was fitted on.

    Attributes:
        stated: The share of the rows with a reason for which some reason is sure enough to state.
        right: The share of those rows whose surest reason is one of their own.
        blamed: The share of rows that get some reason stated when their own reasons are left out of the datastore.
        counts: The numbers of rows that those three are shares of.
    """

    rows: Count
    stated: Share
    right: Share | None
    blamed: Share | None
    counts: tuple[Count, Count, Count] | None = None


class PresenceModel(Record):
    """presence = sigmoid(weights · (logit of the vote, closeness, 1)), for a passage and a reason.

    Attributes:
        threshold: The least presence at which a reason is stated. None if held-out rows do not show that any is enough.
        beats_chance: None if there were too few rows to tell.
        brier: The Brier score of the vote on held-out rows.
    """

    weights: tuple[float, float, float]
    threshold: Annotated[float, Field(ge=0.5, le=1)] | None = None
    beats_chance: bool | None = None
    brier: float | None = None
    held_out: Statements | None = None


class PassageRecord(Record):
    """A label set's stored passages. `storage/passages.py` lists the tensors of their file.

    Without `representations`, their keys come from the datastore's `embedder`. Format 2 has no `presence`.
    """

    file: FilePath
    count: Annotated[int, Field(ge=1)]
    representations: Annotated[tuple[Representation, ...], Field(max_length=16)]
    tones: Count = 0
    k: K
    temperature: Positive
    presence: PresenceModel | None = None


class LabelSetRecord(Record):
    null_label: str | None
    labels: dict[str, Count]
    rare_labels: tuple[str, ...]
    conflicting_texts: Count
    model_labelled_rows: Count = 0
    requested: RequestedSettings
    settings: Settings
    quality: Quality | None
    index: Count
    calibration: FilePath | None
    calibration_rows: Count
    passages: PassageRecord | None = None


class IndexRecord(Record):
    representation: Representation
    joined: tuple[Representation, ...] = ()
    unit_length: bool = False
    kind: Literal["exact", "graph"]
    dimension: Annotated[int, Field(ge=1)]
    file: FilePath
    transform: FilePath
    projected_keys: FilePaths | None
    ef_search: Annotated[int, Field(ge=1, le=65_536)] | None
    recall: float | None


class FileRecord(Record):
    size: Count
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Columns(Record):
    """How the source table was read. `add` and `evaluate` read theirs the same way unless told otherwise."""

    text: str = "text"
    text_pair: str | None = None
    group: str | None = None
    fields: tuple[str, ...] = ()
    label_separator: str | None = None


class BuildConfig(Record):
    """What holds for the datastore as a whole.

    `sites` gives each site's modules, from `model.base_model`, for readers who lack this package. `classes` are the
    model's names for its outputs, by which the stored answers follow a model whose classes are renamed.
    `embedder` is the sentence encoder of the passages, if any, and `embedder_choice` is what the user asked for.
    `cut_at_commas` says how the stored passages were cut, and so how inputs are. `row_embedder` is the sentence
    encoder that keys the whole rows for a model without layers, such as a function.
    """

    model: ModelIdentity
    prompt: Prompt | None
    max_length: Annotated[int, Field(ge=1)] | None
    precision: Precision
    columns: Columns
    index_choice: IndexChoice
    select_by: Criterion
    seed: Count
    source: str | None
    license: str | None
    sites: dict[Site, str] = Field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    embedder: ModelIdentity | None = None
    embedder_choice: str | None = None
    cut_at_commas: bool = False
    long_text: LongText = "truncate"
    row_embedder: ModelIdentity | None = None

    @field_validator("prompt")
    @classmethod
    def _generation_ends(cls, prompt: Prompt | None) -> Prompt | None:
        if prompt is not None and prompt.max_new_tokens > MAX_NEW_TOKENS:
            raise ValueError(f"max_new_tokens may be {MAX_NEW_TOKENS:,} at the most")
        return prompt


class Manifest(BuildConfig):
    format: Literal["knn_pipeline.datastore"]
    format_version: int
    rows: Annotated[int, Field(ge=1)]
    next_id: Annotated[int, Field(ge=1, lt=2**62)]
    label_sets: Annotated[dict[str, LabelSetRecord], Field(min_length=1)]
    answers: tuple[str, ...]
    data: FilePaths
    row_state: FilePath
    keys: dict[str, FilePaths]
    indexes: tuple[IndexRecord, ...]
    files: dict[FilePath, FileRecord]

    def to_json(self) -> dict[str, Any]:
        return {"format": self.format, "format_version": self.format_version} | self.model_dump(mode="json")

    def to_bytes(self) -> bytes:
        return (json.dumps(self.to_json(), indent=1, ensure_ascii=False) + "\n").encode()


def damaged(where: str, problem: str) -> DatastoreError:
    return DatastoreError(f"The datastore {where} is damaged: {problem}. Get a fresh copy, or build it again.")


def parse_manifest(raw: bytes, where: str) -> Manifest:
    if len(raw) > MAX_MANIFEST_BYTES:
        raise damaged(where, f"{MANIFEST} is larger than the limit of {MAX_MANIFEST_BYTES // 2**20} MB")
    try:
        loose: Any = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise damaged(where, f"{MANIFEST} is not valid JSON") from error
    if not isinstance(loose, dict) or loose.get("format") != FORMAT:
        raise DatastoreError(f'{where} is not a datastore: its {MANIFEST} does not say "format": "{FORMAT}".')
    version = loose.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DatastoreError(
            f"The datastore {where} has format_version {version}, and this release of knn_pipeline reads up to "
            f"{FORMAT_VERSION}. Upgrade knn_pipeline to open it."
        )
    if type(version) is not int or version < 1:
        raise damaged(where, f"expected a format_version from 1 to {FORMAT_VERSION}, and found {version!r:.40}")
    if version == 1:  # No row could be removed, so a row's id was its position.
        loose["next_id"] = loose.get("rows")
    try:
        return Manifest.model_validate(loose)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(where, f"in {MANIFEST}, {'.'.join(map(str, first['loc']))!r:.200}: {first['msg']}") from error


def manifest_bytes(folder: Path) -> bytes | None:
    # Opening a named pipe would wait for ever, and `Path.is_file` raises on a name that is too long.
    if not os.path.isfile(folder / MANIFEST):  # noqa: PTH113
        return None
    with (folder / MANIFEST).open("rb") as file:
        return file.read(MAX_MANIFEST_BYTES + 1)


def read_manifest(folder: Path, where: str) -> tuple[Manifest, bytes]:
    """A datastore's manifest, with its bytes. `where` is the datastore's name in messages."""
    if (raw := manifest_bytes(folder)) is None:
        raise DatastoreError(
            f"Expected a datastore, but found no {MANIFEST} in {where}, so it is not one. "
            "Name the folder that `knn-explain build --out` wrote."
        )
    return parse_manifest(raw, where), raw


def holds_datastore(folder: Path) -> bool:
    return FORMAT.encode() in (manifest_bytes(folder) or b"")


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder where a save would replace a datastore unasked, or any file that is not a datastore's."""
    if folder.exists() and not folder.is_dir():
        raise DatastoreError(f"Expected a folder for the datastore, but {folder} is a file. Choose another path.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DatastoreError(f"Cannot save to {folder}: {nearest} is not a writable folder. Choose another path.")
    if holds_datastore(folder):
        if not overwrite:
            raise DatastoreError(
                f"{folder} already holds a datastore. Pass --overwrite (overwrite=True) to replace it, "
                "or choose another folder."
            )
    else:
        for name in (MANIFEST, CARD):
            path = folder / name
            if path.exists() and not (name == CARD and path.is_file() and CARD_MARK.encode() in path.read_bytes()):
                raise DatastoreError(
                    f"{path} is not a datastore's, and saving there would replace it. Choose a new or empty folder."
                )
    for name in SUBFOLDERS:
        if (folder / name).is_symlink():
            raise DatastoreError(f"{folder / name} is a link, and a save stays inside its folder. Choose another.")
