"""What a caller may hand the pipeline: a text, a pair, a row of a table, or many of those."""

import math
from collections.abc import Iterable, Mapping, Sized
from typing import Any, cast

from torch.utils.data import Dataset, IterableDataset

from knn_pipeline.errors import DataError
from knn_pipeline.text import clean_text
from knn_pipeline.types import TextInput

One = str | Mapping[str, Any] | TextInput


def is_one(inputs: object) -> bool:
    """Whether this is a single input, or else something that is no collection either."""
    return isinstance(inputs, str | bytes | Mapping | TextInput) or not (
        isinstance(inputs, Iterable | Dataset) or hasattr(inputs, "to_pylist")
    )


def many(inputs: Any) -> Iterable[object]:
    """The rows of a collection. Iterating over a data frame would give its columns."""
    if isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        return [inputs[position] for position in range(len(cast(Sized, inputs)))]
    if hasattr(inputs, "iterrows"):
        return list(inputs.to_dict("records"))
    for method in ("to_dicts", "to_pylist"):  # polars, Arrow
        if hasattr(inputs, method):
            return list(getattr(inputs, method)())
    return cast(Iterable[object], inputs)


def text_input(one: object, text_column: str, pair_column: str | None) -> TextInput:
    """An input with its texts as typed. A row may have the columns that the datastore was built from."""
    text, pair = _of_row(one, text_column, pair_column) if isinstance(one, Mapping) else (one, None)
    if isinstance(one, TextInput):
        text, pair = one
    pair = None if isinstance(pair, float) and math.isnan(pair) else pair  # how pandas gives an empty cell
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise DataError(f'Expected a text, or {{"text": ..., "text_pair": ...}} with texts, and got {one!r:.100}.')
    return TextInput(clean_text(text), clean_text(pair) if pair else None)


def _of_row(row: Mapping[str, object], text_column: str, pair_column: str | None) -> tuple[object, object]:
    if "text" in row and ("text_pair" in row or pair_column is None):
        return row["text"], row.get("text_pair")
    if pair_column is not None and pair_column in row:
        return row.get(text_column, row.get("text")), row[pair_column]
    if pair_column is not None and "text_pair" not in row and len(row) > 1:
        raise DataError(
            f"This datastore holds pairs of texts. Expected the columns {text_column!r} and {pair_column!r}, or "
            f"'text' and 'text_pair', and got {list(row)!r:.200}."
        )
    return row.get("text", row.get(text_column)), row.get("text_pair")
