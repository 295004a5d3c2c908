"""Single cells as JSON values, as text and as text that no spreadsheet runs, and lists of them as Arrow columns."""

import base64
import datetime
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeAlias

import pyarrow as pa

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.text import clean_text, encodable

Column: TypeAlias = "Sequence[object] | pa.Array | pa.ChunkedArray"
# Apostrophes that are there already get one more, so that removing one always restores the text.
_FORMULA = re.compile(r"'*[=+\-@\t\r＝＋－＠]")
_NUMBER = re.compile(r"'*[+-]([€$£]?[.,]?\d[\d.,' \xa0\u202f]*+([eE][+-]?\d+)?[%€$£]?)?")
# A table that this package writes for a person has one of these columns, also after a spreadsheet has saved it again.
_OWN_COLUMN = re.compile(r"knn\d*_.+|suggested_.+|row_key|selected_for|error_type")
_OF_GENERATED_RATIONALES = {"rationale", "raw", "problem"}


class Styled:
    """What a workbook's cell has besides its value, and keeps when it is written to another workbook."""

    number_format: str | None = None
    link: str | None = None


class SpeltNumber(float, Styled):
    """A number that remembers how it was written, so that the labels 1.10 and 1.1 stay apart."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class ErrorValue(str):
    """What a spreadsheet shows for a formula that failed, such as #NAME?."""


def json_ready(value: object, depth: int = 0) -> Any:
    """Plain values that strict JSON can hold: NaN becomes None, dates ISO 8601, bytes Base64."""
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, str):
        return encodable(str(value))
    if isinstance(value, SpeltNumber) and value.spelling.lstrip("-").isdigit():
        return int(value.spelling)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        if depth >= limits.MAX_JSON_DEPTH:
            raise DataError(f"A value is nested more than {limits.MAX_JSON_DEPTH} levels deep. Flatten it.")
        if isinstance(value, Mapping):
            return {encodable(str(key)): json_ready(item, depth + 1) for key, item in value.items()}
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [json_ready(item, depth + 1) for item in items]
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values, without importing pandas
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return json_ready(value.tolist(), depth) if hasattr(value, "tolist") else str(value)


def as_text(value: object) -> str | None:
    """A cell as its author typed it; nested values as JSON."""
    if isinstance(value, SpeltNumber):
        return value.spelling
    plain = json_ready(value)
    return plain if plain is None or isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def cell_text(cell: object) -> str | None:
    """A single value as a text for the model or as a label; None if it is blank."""
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise DataError("Expected text, but found bytes that are not UTF-8. Choose another column.") from None
    if not isinstance(cell, str):
        if isinstance(plain := json_ready(cell), list | dict):
            raise DataError(f"Expected a text or a number, but found a {type(plain).__name__}. Choose another column.")
        cell = as_text(cell)
    return clean_text(cell) if cell and not cell.isspace() and not isinstance(cell, ErrorValue) else None


def as_list(column: Column) -> Sequence[object]:
    return column if isinstance(column, Sequence) else list(column.to_pylist())


def to_arrow(values: Column) -> pa.Array:
    """The values in their common type, or as text where they have none."""
    if not isinstance(values, Sequence):
        return values
    plain = [json_ready(value) for value in values]
    kinds = set(map(type, plain)) - {type(None)}
    if len(kinds) == 1 or kinds == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(plain)
    return pa.array([as_text(value) for value in values], pa.string())


def common_schema(tables: Iterable[pa.Table]) -> pa.Schema:
    """The columns of all these tables, in types that Parquet has. A column whose types cannot be joined is text."""
    schema, kinds, long_numbers = dict[str, pa.DataType](), dict[str, list[pa.Schema]](), set()
    for name, column in (pair for table in tables for pair in zip(table.column_names, table.columns, strict=True)):
        schema.setdefault(name, column.type)
        if column.null_count < len(column):  # Blank cells have no say in the type.
            kinds.setdefault(name, []).append(pa.schema({name: column.type}))
            if pa.types.is_integer(column.type) and any(abs(number or 0) > 2**53 for number in column.to_pylist()):
                long_numbers.add(name)
    for name, found in kinds.items():
        schema[name] = pa.string()
        with suppress(pa.ArrowException):
            kind = pa.unify_schemas(found, promote_options="permissive")[0].type
            if "struct<>" not in str(kind) and not (name in long_numbers and pa.types.is_floating(kind)):
                schema[name] = kind
    return pa.schema(schema)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """One of the tables that `common_schema` was given, in that schema."""
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        column = table[name] if name in table.column_names else pa.nulls(len(table), kind)
        if column.type != kind:
            column = pa.array(list(map(as_text, as_list(column))) if kind == pa.string() else as_list(column), kind)
        columns.append(column)
    return pa.table(columns, schema=schema)


def looks_like_formula(text: str) -> bool:
    return _FORMULA.match(text) is not None and _NUMBER.fullmatch(text) is None


def escape_formula(text: str) -> str:
    return "'" + text if looks_like_formula(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and looks_like_formula(text) else text


def is_own_header(names: Iterable[str]) -> bool:
    """Whether this package wrote the table. In any other, a leading apostrophe is part of the text."""
    return any(map(_OWN_COLUMN.fullmatch, names := set(names))) or names >= _OF_GENERATED_RATIONALES
