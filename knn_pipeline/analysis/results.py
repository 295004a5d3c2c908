"""What all results share: frozen records, their DataFrames, their saved files and the command to run next."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.dataclasses import dataclass

from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

Trend = Literal["higher", "lower"]
R = TypeVar("R", bound="Record")
CLOSING = "</script>"
_MAX_BYTES = 2**29


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_dict(self) -> dict[str, Any]:
        """All figures as plain values: what `--json` prints."""
        return self.model_dump(mode="json")


@dataclass(frozen=True, config=ConfigDict(allow_inf_nan=False))
class Estimate:
    """A value with its 95% interval."""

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


def frames_by_label_set(label_sets: Mapping[str, Record], names: Iterable[str]) -> dict[str, "pd.DataFrame"]:
    """For each of these lists of records, one DataFrame over all label sets."""
    return {
        table: frame(
            {"label_set": name, **record.model_dump(exclude={"typical", "typical_errors"})}
            for name, part in label_sets.items()
            for record in getattr(part, table)
        )
        for table in names
    }


def frame(rows: Iterable[Mapping[str, object]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([_flat(row) for row in rows])


def _flat(row: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """`{"share": {"value": 1, "low": 0}}` as `{"share": 1, "share_low": 0}`. Figures by label stay in one cell."""
    flat = {}
    for key, value in row.items():
        name = prefix if prefix and key == "value" else f"{prefix}_{key}" if prefix else key
        flat.update(
            _flat(value, name) if isinstance(value, dict) and key not in ("labels", "effects") else {name: value}
        )
    return flat


def read_saved(kind: type[R], path: str | os.PathLike[str], *, opening: str, what: str, advice: str) -> R:
    """A page carries its figures between `opening` and `CLOSING`. `what` and `advice` are for the messages."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(min(os.fstat(file.fileno()).st_size or _MAX_BYTES, _MAX_BYTES))
        text = raw.decode(json.detect_encoding(raw))  # PowerShell's `>` writes UTF-16.
        return kind.model_validate_json(text.partition(opening)[2].partition(CLOSING)[0] or text)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValidationError, UnicodeDecodeError) as error:
        raise DataError(f"{path} holds no {what}. {advice}") from error


def command(verb: str, *arguments: str, **flags: str | Sequence[str] | None) -> str:
    """Flags that are None are left out, and a list repeats its flag."""
    words = ["knn-explain", verb, *arguments]
    for name, given in flags.items():
        for value in [given] if isinstance(given, str) else given or ():
            words += [f"--{name.replace('_', '-')}", value]
    return shlex.join(words)


def table_name(name: str) -> str:
    """A table's name if it is a file's, and otherwise a blank to fill in."""
    return "DATA" if name.startswith("the ") or name == "standard input" or not Path(name).suffix else name


def column_flags(columns: Columns) -> dict[str, str | list[str]]:
    """What another command needs to read a table alike."""
    flags = {"text_column": None if columns.text == "text" else columns.text, "text_pair_column": columns.text_pair}
    return {name: value for name, value in flags.items() if value}


def gold_flags(gold: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """What another command needs to count the same rows as errors."""
    pairs = [f"{value}={'' if name is None else name}" for value, name in (gold["label_map"] or {}).items()]
    tolerance = None if gold["tolerance"] is None else str(gold["tolerance"])
    flags = {"gold_column": gold["gold_column"], "label_map": pairs, "tolerance": tolerance, "target": gold["target"]}
    flags["threshold"] = None if gold["threshold"] == 0.5 else str(gold["threshold"])
    return {name: value for name, value in flags.items() if value}
