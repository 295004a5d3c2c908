"""The sheet of corrections, which `check` writes, a person fills in, and `edit` applies."""

import hashlib
import json
import logging
import re

import numpy as np

from knn_pipeline.datastore.building.editing import Edits, LabelCell, one_label_set
from knn_pipeline.datastore.search.identity import plain_form
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.errors import DataError
from knn_pipeline.tables.labels import NO_SEPARATOR, mark
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels

logger = logging.getLogger(__name__)

_WORDS = {"remove": True, "✓": True, "✔": True, "×": True, "keep": False}
_COLUMNS = ("id", "label_set", "text", "label", "new_label", "remove", "row_key")


def sheet_row(
    contents: DatastoreContents, label_set: str, row_id: int, *, problem: str, suggested: str | None
) -> dict[str, str | int | None]:
    """One line of the sheet, with `new_label` and `remove` left for a person."""
    position = contents.rows.positions(np.array([row_id]))
    labels, separator = (
        contents.label_sets[label_set].labels.names_of(position[0]),
        contents.info.columns.label_separator,
    )
    is_list = len(labels) > 1 and separator in (None, NO_SEPARATOR)
    return {
        "id": row_id,
        "label_set": label_set,
        **contents.rows.take(position, contents.rows.text_columns)[0],
        "label": json.dumps(labels, ensure_ascii=False) if is_list else (separator or "").join(labels),
        "problem": problem,
        "suggested": suggested,
        "new_label": None,
        "remove": None,
        "row_key": _row_key(contents, int(position[0])),
    }


def _row_key(contents: DatastoreContents, position: int) -> str:
    """Ties a line to a row's text and the datastore's model. The letter keeps a spreadsheet from seeing a number."""
    tie = f"{contents.info.model.fingerprint} {contents.rows.identity.texts[position]}"
    return "k" + hashlib.sha256(tie.encode()).hexdigest()[:10]


def read_sheet(data: Data, contents: DatastoreContents, label_set: str | None = None) -> Edits:
    """The corrections in a sheet. Every line must belong to this datastore, whether it was filled in or not."""
    table = read_table(data, optional=_COLUMNS)
    if not table.has("id") or not (table.has("new_label") or table.has("remove")):
        raise DataError(
            f"Expected {table.name} to have the columns 'id' and 'new_label' or 'remove', and found "
            f"{table.column_names!r:.300}. `knn-explain check --sheet FILE` writes such a sheet."
        )
    _check_other_columns(table)
    cells = {name: table.texts(name) if table.has(name) else [None] * len(table) for name in _COLUMNS}
    separator = contents.info.columns.label_separator
    shown, new = (_labels(table, name, separator) for name in ("label", "new_label"))
    labels: dict[str, dict[int, LabelCell]] = {}
    known = {name: KnownLabels(one.labels.names) for name, one in contents.label_sets.items()}
    remove, gone, overwritten = set(), 0, []
    for i in range(len(table)):
        line = {name: (column[i] or "").strip() for name, column in cells.items()}
        where = f"{table.name}, row {table.row_number(i)}"
        if not line["id"] and not new[i] and not line["remove"]:
            continue
        row_id, position = _find(line, contents, where)
        if position < 0:
            gone += 1
        elif (marked := _WORDS.get(line["remove"].lower(), mark(line["remove"]))) is None:
            raise DataError(f"{where}: expected 'x' or a blank in 'remove', and got {line['remove']!r:.80}.")
        elif marked:
            remove.add(row_id)
        elif new[i]:
            if line["label_set"] not in ("", *known):
                raise DataError(f"{where}: expected a label set from {list(known)}, and got {line['label_set']!r:.80}.")
            name = one_label_set(contents, line["label_set"] or label_set)
            if labels.setdefault(name, {}).setdefault(row_id, new[i]) != new[i]:
                raise DataError(f"{where}: an earlier line gives the id {row_id} another new label. Keep one of them.")
        elif shown[i] and (name := line["label_set"]) in known:
            stored = contents.label_sets[name].labels.names_of(position)
            if set(map(known[name].find, shown[i])) != set(stored):
                overwritten.append(table.row_number(i))
    if gone and gone == sum(map(bool, cells["id"])):
        raise DataError(f"No id of {table.name} is in this datastore. It was applied already, or belongs to another.")
    if gone:
        logger.warning("Skipped %d line(s) of %s whose rows were removed earlier.", gone, table.name)
    if overwritten:
        logger.warning(
            "In %s, 'label' is not the stored one on the row(s) %.200s. Only 'new_label' changes a label.",
            *(table.name, overwritten),
        )
    return Edits(labels=labels, remove=sorted(remove))


def _check_other_columns(table: Table) -> None:
    """Corrections in a column that was renamed or added would be passed over without a word."""
    expected = {table.resolve(name) for name in (*_COLUMNS, "text_pair", "problem", "suggested") if table.has(name)}
    others = [name for name in table.column_names if name not in expected and any(table.shown(name))]
    missing = [name for name in ("new_label", "remove") if not table.has(name)]
    if others and missing:
        raise DataError(
            f"{table.name} has no column {missing[0]!r}, and has {others!r:.200}, which a sheet does not. Nothing was "
            f"edited. Name the column {missing[0]!r} again, or add an empty one of that name."
        )
    if others:
        logger.warning("In %s, only 'new_label' and 'remove' change anything, and not %.200s.", table.name, others)


def _labels(table: Table, column: str, separator: str | None) -> list[tuple[str, ...]]:
    return table.labels(column, separator=separator) if table.has(column) else [()] * len(table)


def _find(line: dict[str, str], contents: DatastoreContents, where: str) -> tuple[int, int]:
    """A line's id, and its row's position, which is −1 for a row that has been removed."""
    if not (number := re.fullmatch(r"([0-9]{1,18})(\.0+)?", line["id"])):
        raise DataError(f"{where}: expected a stored row's id, which is a whole number, and got {line['id']!r:.80}.")
    row_id, rows = int(number[1]), contents.rows
    position = int(rows.positions(np.array([row_id]))[0])
    if position < 0:
        belongs = row_id < rows.next_id
    elif line["row_key"]:
        belongs = line["row_key"] == _row_key(contents, position)
    else:
        belongs = not line["text"] or plain_form(line["text"]) == plain_form(rows.inputs(np.array([position]))[0].text)
    if not belongs:
        raise DataError(
            f"{where} is not about this datastore's row {row_id}: the sheet is from another datastore, or its ids were "
            "changed. Nothing was edited. `knn-explain check --sheet FILE` writes a sheet for this one."
        )
    return row_id, position
