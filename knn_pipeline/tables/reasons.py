"""The reasons that a user names on the command line or in a file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knn_pipeline.errors import DataError
from knn_pipeline.options import Location
from knn_pipeline.tables.reader import read_table


def read_reasons(file: Location | None, typed: Sequence[str]) -> dict[str, Any]:
    """From each name to its description or its examples. `typed`, like a text file's lines, is NAME[=DESCRIPTION]."""
    found, path = dict[str, Any](), None if file is None else Path(file).expanduser()
    if path is not None and path.suffix.lower() not in ("", ".txt", ".json"):
        table = read_table(path)
        names = table.texts("reason" if table.has("reason") and not table.has("name") else "name")
        columns = [table.texts(one) if table.has(one) else [None] * len(table) for one in ("description", "example")]
        for name, description, example in zip(names, *columns, strict=True):
            if name or description or example:
                found.setdefault(name or "", []).extend(filter(None, (description, example)))
        if not table.has("example"):
            found = {name: " ".join(texts) for name, texts in found.items()}
    elif path is not None:
        try:
            text = path.read_text(encoding="utf-8-sig")
            listed = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
        except (OSError, ValueError) as error:
            raise DataError(f"Expected reasons in {file}, as UTF-8 text, but could not read it: {error}") from None
        if isinstance(listed, dict):
            found = listed
        elif isinstance(listed, list) and all(isinstance(line, str) for line in listed):
            typed = [*filter(str.strip, listed), *typed]
        else:
            raise DataError(f"Expected {file} to hold a list of names, or an object from names to descriptions.")
    for name, _, description in (line.partition("=") for line in typed):
        earlier, new = found.get(name := name.strip()) or "", description.strip()
        found[name] = [*earlier, new] if isinstance(earlier, list) else f"{earlier} {new}".strip()
    return found
