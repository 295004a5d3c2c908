"""Where a table is, the options for reading it, and the bytes and lines of its file: plain, gzipped or piped in."""

import codecs
import functools
import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal, cast, get_args

import chardet

from knn_pipeline import limits
from knn_pipeline.errors import DataError

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "txt"]
Quoting = Literal["standard", "none"]

ONE_COLUMN = "none"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".txt": "txt",
}
_CHUNK_BYTES = 2**20
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook or one with a password. Save it as .xlsx or CSV, without a password",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"%PDF-": "a PDF, not a table. Export the rows as CSV",
    b"\x89PNG": "an image, not a table. Export the rows as CSV",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Name the folder that save_to_disk wrote",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
}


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


class InputFile:
    """A file that can be read from its start any number of times, as detecting its dialect requires."""

    def __init__(self, source: TableSource, layout: Layout) -> None:
        self.source = source
        self.layout = layout
        self.joins: set[int] = set()  # the lines at which a byte-order mark shows that another file began
        self.name = str(source)
        self.path = Path(source.source).expanduser()
        self.suffix_format = suffix_format(self.path) or suffix_format(Path(source.name or ""))
        self._gzipped = False
        if source.source == "-" or not self.path.is_file():
            if source.source != "-" and not self.path.is_fifo():
                raise DataError(f"{source} is not a file, a folder or a pipe.")
            with nullcontext(sys.stdin) if source.source == "-" else self.path.open("rb") as pipe:
                self._copy = _copy(pipe, source)
            self.path = Path(self._copy.name) / "input"
        with self.open() as stream:
            self._gzipped = stream.read(2) == b"\x1f\x8b"
        with self.open() as stream:
            self.start = stream.read(4096)
        for magic, problem in _UNSUPPORTED.items():
            if self.start.startswith(magic):
                raise DataError(f"{self.name} is {problem}.")
        check_size(source, self.path.stat().st_size)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        try:
            with gzip.open(self.path) if self._gzipped else self.path.open("rb") as stream:
                yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{self.name} is a damaged or incomplete gzip file ({error}). Copy it again.") from None
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from None

    def chunks(self) -> Iterator[bytes]:
        """The bytes in large pieces, which end with a line where they can."""
        with self.open() as stream:
            while chunk := stream.read(_CHUNK_BYTES) + stream.readline(_CHUNK_BYTES):
                packed = cast("IO[bytes]", stream.fileobj).tell() if isinstance(stream, gzip.GzipFile) else None
                check_size(self.source, stream.tell(), packed=packed)
                yield chunk

    @functools.cached_property
    def encoding(self) -> str:
        """The stated encoding, or else a form of Unicode. No code page is guessed, since any bytes are valid in one."""
        found = chardet.detect(self.start, include_encodings=_UNICODE, no_match_encoding="utf-8", compat_names=False)
        self.layout.encoding = self.source.encoding or found["encoding"] or "utf-8"
        return self.layout.encoding

    @functools.cached_property
    def characters(self) -> int:
        """Counting them shows that the whole file is valid in its encoding, so no error comes after hours of work."""
        decoder, line, count = codecs.getincrementaldecoder(self.encoding)(), 1, 0
        try:
            for chunk in self.chunks():
                text = decoder.decode(chunk)
                line, count = line + text.count("\n"), count + len(text)
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(self.encoding, "replace").count("\n")
            raise DataError(
                f"{self.name}, line {line}: the text is not valid {self.encoding}. Either that line is damaged, "
                "or the file has an older encoding, as Excel's plain CSV does (cp1252 in Western languages, "
                "cp932 in Japanese). Mend the line, or save the file as 'CSV UTF-8'.",
                "If you know its encoding, set encoding= (--encoding).",
                "encoding",
            ) from None
        return count

    def lines(self, *, any_length: bool = False) -> Iterator[str]:
        """Lines with their ends, less byte-order marks. A Markdown code fence round the file reads as blank lines.

        With `any_length`, a line past the limit comes in pieces.
        """
        if not self.characters:
            return
        fenced = False
        with self.open() as stream, io.TextIOWrapper(stream, self.encoding, newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > limits.MAX_LINE_CHARACTERS and not any_length:
                    raise DataError(
                        f"{self.name}, line {number}: a line may have {limits.MAX_LINE_CHARACTERS:,} characters, "
                        "but this one has more. Write one row a line."
                    )
                if line[0] == "\ufeff":
                    line = line.lstrip("\ufeff")
                    self.joins.add(number)
                if number == 1:
                    fenced = line[:20].rstrip().lower() in ("```", "```csv", "```tsv", "```json", "```jsonl", "```text")
                yield "\n" if fenced and (number == 1 or line.rstrip() == "```") else line

    def top(self, count: int) -> list[str]:
        """The first lines that are not blank, stripped."""
        return list(islice(filter(None, map(str.strip, self.lines(any_length=True))), count))


def suffix_format(path: Path) -> Format | None:
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def check_size(source: TableSource, size: int, *, packed: int | None = None) -> None:
    """A plain file is limited only on request. One that was unpacked from `packed` bytes always is."""
    limit = limits.MAX_DECOMPRESSED_BYTES if source.max_bytes is None and packed else source.max_bytes
    if limit is not None and size > limit:
        raise DataError(
            f"{source} is larger than the limit of {limit:,} bytes{' when unpacked' if packed else ''}. "
            "Split it into smaller files."
        )
    if packed and size > max(limits.MAX_UNCHECKED_BYTES, packed * limits.MAX_COMPRESSION_RATIO):
        raise DataError(
            f"{source} grows more than {limits.MAX_COMPRESSION_RATIO} times as it is unpacked, which tables of texts "
            "do not. If it is what you meant, save it as a plain CSV or JSON Lines file."
        )


@functools.lru_cache(maxsize=8)
def _copy(stream: IO[Any], source: TableSource) -> tempfile.TemporaryDirectory[str]:
    """A pipe gives its bytes once, so its copy is kept for a caller that reads standard input again."""
    folder, stream = tempfile.TemporaryDirectory(prefix="knn-pipeline-"), getattr(stream, "buffer", stream)
    with (Path(folder.name) / "input").open("wb") as copy:
        while chunk := stream.read(_CHUNK_BYTES):
            copy.write(chunk.encode() if isinstance(chunk, str) else chunk)
            check_size(source, copy.tell())
    return folder
