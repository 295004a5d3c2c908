"""Keeping a spreadsheet from running a text of a CSV file as a formula, in a way that the reader undoes."""

import re
from collections.abc import Iterable

# Apostrophes that are there already get one more, so that removing one always restores the text.
_FORMULA = re.compile(r"'*[=+\-@\t\r＝＋－＠]")
_NUMBER = re.compile(r"'*[+-]([€$£]?[.,]?\d[\d.,' \xa0\u202f]*+([eE][+-]?\d+)?[%€$£]?)?")
# A table that this package writes for a person has one of these columns, also after a spreadsheet has saved it again.
_OWN_COLUMN = re.compile(r"knn\d*_.+|suggested_.+|row_key|selected_for|error_type")


def looks_like_formula(text: str) -> bool:
    return _FORMULA.match(text) is not None and _NUMBER.fullmatch(text) is None


def escape_formula(text: str) -> str:
    return "'" + text if looks_like_formula(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and looks_like_formula(text) else text


def is_own_header(names: Iterable[str]) -> bool:
    """Whether this package wrote the table. In any other, a leading apostrophe is part of the text."""
    return any(map(_OWN_COLUMN.fullmatch, names))
