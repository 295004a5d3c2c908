"""JSON, JSON Lines, plain text, and Python's lists and dicts."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from knn_pipeline import limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables import exports
from knn_pipeline.tables.cells import SpeltNumber
from knn_pipeline.tables.grid import batches
from knn_pipeline.tables.source import InputFile
from knn_pipeline.tables.table import ColumnRequest, Table, check_sparseness
from knn_pipeline.text import encodable

logger = logging.getLogger(__name__)

_DECODER = json.JSONDecoder(parse_float=SpeltNumber, strict=False)

Numbered = Iterable[tuple[int, object]]


def text_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    skipped = file.source.header_row or int(bool(file.source.header))
    file.layout.header_row = skipped or None
    lines = ((number, line.rstrip()) for number, line in _filled_lines(file) if number > skipped)
    if looks_like_fasttext(file):
        logger.warning("Reading %s as fastText's lines, in the columns 'text' and 'label'.", file.name)
        records = ((number, exports.fasttext_record(line)) for number, line in lines)
        return record_tables(records, ["text", "label"], file.name, request)
    return record_tables(lines, ["text"], file.name, request)


def json_tables(file: InputFile, request: ColumnRequest) -> Iterator[Table]:
    """Either suffix is often given to the other layout, so the content decides between JSON and JSON Lines."""
    top = file.top(2)
    if not top:
        raise DataError(f"{file.name} is empty.")
    named_lines = file.layout.format == "jsonl"
    if (named_lines and top[0][0] != "[" and top[0] != "{") or (len(top) > 1 and _is_json_line(top[0])):

        def records() -> Numbered:
            return ((number, _decode(line, file.name, number)) for number, line in _filled_lines(file))

        # A first pass finds every key, and every broken line before any work is done.
        return record_tables(records(), record_keys(records(), file.name), file.name, request)
    if file.characters > limits.MAX_RECORD_CHARACTERS:
        raise DataError(
            f"{file.name}: a JSON document may have {limits.MAX_RECORD_CHARACTERS:,} characters, but this one "
            "has more. Save it as JSON Lines or Parquet, which are read in batches."
        )
    document = _decode("".join(file.lines(any_length=True)), file.name, 1)
    return python_tables(_rows_of_document(document, request), file.name, request)


def looks_like_json(file: InputFile) -> bool:
    top = file.top(1)
    if not top or top[0][0] not in "[{":
        return False
    return top[0] in ("[", "{") or top[0].startswith(('{"', '[{"')) or _is_json_line(top[0])


def looks_like_fasttext(file: InputFile) -> bool:
    return any(f"\t{exports.FASTTEXT_PREFIX}" in f"\t{line}" for line in file.top(1))


def python_tables(data: Iterable[object], name: str, request: ColumnRequest) -> Iterator[Table]:
    """A dict of lists, or a list of dicts or of strings."""
    if isinstance(data, Mapping):
        _check_columns(data, name)
        records = (dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True))
        return record_tables(enumerate(records, 1), list(data), name, request)
    rows = list(data)
    found = record_keys(enumerate(rows, 1), name)
    return record_tables(enumerate(rows, 1), found if rows else list(dict.fromkeys(request.required)), name, request)


def record_keys(records: Numbered, name: str) -> dict[object, bool]:
    """Every key, and whether it is a question of an annotation tool."""
    keys: dict[object, bool] = {}
    filled = 0
    for rows, (number, record) in enumerate(records, 1):
        if isinstance(record, Mapping):
            keys |= {key: False for key in exports.flattened(record) if key not in keys}
            keys |= dict.fromkeys(exports.questions(record), True)
            check_sparseness(name, rows, len(keys), filled := filled + len(record))
        elif isinstance(record, str) or record is None or record != record:
            keys.setdefault("text", False)
        else:
            raise DataError(
                f'{name}, row {number}: expected a text or a record such as {{"text": "..."}}, '
                f"but found a value of type {type(record).__name__}."
            )
    return keys


def record_tables(records: Numbered, keys: Iterable[object], name: str, request: ColumnRequest) -> Iterator[Table]:
    """`keys` are the columns, and may be what `record_keys` gave."""
    asked = [key for key in keys if keys[key]] if isinstance(keys, dict) else []
    for count, batch in enumerate(batches(records, request.batch_rows)):
        rows: list[Mapping[Any, object]] = [
            exports.flattened(record, asked) if isinstance(record, Mapping) else {"text": record} for _, record in batch
        ]
        if not count and rows and (form := exports.nested_form(rows[0])):
            how = "Each text and each question is a column, and only submitted answers count."
            logger.warning("Reading %s as an export of %s. %s", name, form, how)
        columns = {encodable(str(key)): [row.get(key) for row in rows] for key in keys}
        yield Table(columns, name, [number for number, _ in batch])


def _check_columns(columns: Mapping[object, Sized], name: str) -> None:
    for key, cells in columns.items():
        if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Sized):
            raise DataError(
                f"{name}: expected a list for each column, but {key!r} is of type {type(cells).__name__}. "
                "To give a single row, put it in a list."
            )
    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = ", ".join(f"{key!r} has {len(cells)}" for key, cells in columns.items())
        raise DataError(f"{name}: every column needs the same number of values, but {lengths}.")


def _filled_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())


def _is_json_line(text: str) -> bool:
    if len(text) >= limits.MAX_LINE_CHARACTERS:
        return False
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _decode(text: str, name: str, first_line: int) -> object:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: character {error.colno})."
            " JSON allows no comments and no comma after the last item.",
            "If this is another format, set format= (--format).",
            "format",
        ) from None
    except RecursionError:
        raise DataError(
            f"{name}, line {first_line}: a value is nested more than {limits.MAX_JSON_DEPTH} levels deep. Flatten it."
        ) from None
    except ValueError:
        raise DataError(f"{name}, line {first_line}: a number has too many digits. Put it in quote marks.") from None


def _rows_of_document(document: object, request: ColumnRequest) -> Iterable[object]:
    """Besides a list of rows: a dict of columns, rows under one key, a single row, and what pandas writes."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    names, rows = document.get("columns"), document.get("data")
    if (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(row, list) and len(row) == len(names) for row in rows)
    ):
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1 and not request.matches(list(document)):
        return tables[0]
    if all(isinstance(value, list) for value in values):
        return document
    if all(isinstance(value, dict) for value in values):
        if request.matches(list(values[0])) > request.matches(list(document)):
            return values
        index = dict.fromkeys(key for column in values for key in column)
        return {name: [column.get(key) for key in index] for name, column in document.items()}
    return [document]
