"""Where a table is, and how to read it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from knn_pipeline.errors import DataError

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "txt"]
Quoting = Literal["standard", "none"]

ONE_COLUMN = "none"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class TableSource:
    """A table with options for reading it. Nothing is opened until it is read, and what is left out is detected.

    Attributes:
        source: A file, a folder, a Hub dataset id, or "-" for standard input.
        format: The file's format, where its suffix does not tell.
        delimiter: One character, or "tab", "comma", "semicolon", "pipe" or "space". "none" reads a single column.
        encoding: The name of a Python codec.
        header: Whether the file has a row of column names. Without one, columns are named "1", "2", ...
        header_row: The row that holds the column names, counted from 1 as a spreadsheet shows it.
        quoting: "standard" if quote marks enclose cells, "none" if they are ordinary characters.
        sheet: A workbook's sheet, by name or by number from 1.
        config: A Hub dataset's configuration.
        split: A dataset's split; by default "train", or the only one.
        revision: A Hub branch, tag or commit.
        token: A Hub token; by default that of `hf auth login`.
        max_bytes: The largest size to accept, after decompression.
        name: What messages call the table.
        one_hot: Columns of labels to make from zeros and ones, each with its labels. These name the positions in
            that column's lists or, if there is no such column, a column each.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    format: Format | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    header_row: int | None = None
    quoting: Quoting | None = None
    sheet: str | int | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    max_bytes: int | None = None
    name: str | None = None
    one_hot: Mapping[str, Sequence[str]] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for option, choices in (("format", get_args(Format)), ("quoting", get_args(Quoting))):
            if (value := getattr(self, option)) not in (None, *choices):
                raise DataError(f"{option}= (--{option}) must be one of {', '.join(choices)}, not {value!r}.")
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if (len(delimiter) != 1 and delimiter != ONE_COLUMN) or delimiter in '"\r\n':
                raise DataError(
                    f"delimiter= (--delimiter) must be one character, 'tab' or 'none', not {self.delimiter!r}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise DataError(
                    f"encoding= (--encoding) must be a name such as utf-8, cp1252 or cp932, not {self.encoding!r}."
                ) from None
        if self.header_row is not None and self.header_row < 1:
            raise DataError(f"header_row= (--header-row) counts from 1, but is {self.header_row}.")
        if self.header_row is not None and self.header is False:
            raise DataError("header_row= (--header-row) and header=False (--no-header) contradict each other.")
        for column, labels in (self.one_hot or {}).items():
            if not column or isinstance(labels, str) or not labels or not all(labels):
                raise DataError(
                    "one_hot= (--one-hot) needs a column's name and its labels, as in one_hot={'reason': ['late', "
                    f"'broken']}} (--one-hot reason=late,broken), but got {column!r} and {labels!r}."
                )

    def __str__(self) -> str:
        return self.name or ("standard input" if self.source == "-" else os.fspath(self.source))


@dataclass
class Layout:
    """How a file was read, as far as reading got. Each choice can be given to `TableSource` under the same name.

    What does not apply is None, and so is `header_row` where no row holds the column names.
    """

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    sheets: tuple[str, ...] = ()
