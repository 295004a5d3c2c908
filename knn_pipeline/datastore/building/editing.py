"""Changing a datastore: adding rows, removing them, and changing their labels. Only added rows are encoded here.

Changes also come as a sheet of corrections, which `check` writes, a person fills in, and `edit` applies.
"""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from knn_pipeline.datastore.building.fitting import check_labels, notify, refit
from knn_pipeline.datastore.building.holdout import MOST_HELD_OUT_ROWS, shuffled
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.building.passages import (
    stored_representations,
    with_more_passages,
    with_names_changed,
    with_passages_relabelled,
)
from knn_pipeline.datastore.building.sources import columns_of, null_labels_of, read_rows
from knn_pipeline.datastore.building.tuning import remeasured
from knn_pipeline.datastore.search.identity import plain_form
from knn_pipeline.datastore.search.index import Index
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet, unknown_label
from knn_pipeline.datastore.storage.rows import SPANS, Rows, label_cells, model_labelled_column, spans_column
from knn_pipeline.datastore.voting.row_votes import calibrated
from knn_pipeline.errors import DataError, DatastoreError, KnnPipelineError
from knn_pipeline.options import AddOptions
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.tables.labels import NO_SEPARATOR, LabelMerger, mark
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels, clean_name
from knn_pipeline.types import IndexChoice

logger = logging.getLogger(__name__)

LabelCell: TypeAlias = str | int | Sequence[str] | None

_FIRST_CALIBRATION_SHARE = 0.2
_WORDS = {"remove": True, "✓": True, "✔": True, "×": True, "keep": False}
_COLUMNS = ("id", "label_set", "text", "label", "new_label", "remove", "row_key")


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Rows are relabelled first, then labels are renamed, and then rows are removed.

    Attributes:
        labels: By label set, the new labels of some ids.
        names: By label set, the new names of some labels.
        remove: Ids.
    """

    labels: Mapping[str, Mapping[int, LabelCell]] = field(default_factory=dict)
    names: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    remove: Collection[int] = ()


def edited(contents: DatastoreContents, edits: Edits, *, measure: bool = True) -> DatastoreContents:
    """The datastore after `edits`, calibrated and measured again. `contents` stays as it is.

    Passages in the model's own layers are whitened by a statistic of every row, which cannot be fitted again without
    the model. So once a row is removed the result lacks such passages, and the caller encodes them anew.

    Args:
        measure: Fit the settings and projection of the label sets that changed again, or of all if nothing did.
            Without it they stay, which is far quicker. They and the passages' whitening then still reflect removed
            rows, so such a datastore must not be handed on until an empty edit has fitted it.
    """
    rows, gone, changed = contents.rows, _positions(contents.rows, edits.remove), set()
    null_labels = {name: label_set.null_label for name, label_set in contents.label_sets.items()}
    for name, cells in edits.labels.items():
        rows, differs = _relabelled(rows, name, cells, contents.info.columns.label_separator)
        changed |= {name} if differs else set()
    renamed = dict(contents.label_sets)
    for name, names in edits.names.items():
        count = len(rows.labels(name).names)
        rows, changes = _renamed(rows, name, names)
        renamed[name] = with_names_changed(renamed[name], changes)
        null_labels[name] = (null := null_labels[name]) and changes.get(null, null)
        changed |= {name} if len(rows.labels(name).names) < count else set()
    indexes = {label_set.index: label_set.index for label_set in contents.label_sets.values()}
    if len(gone):
        rows, changed = rows.without(gone), set(contents.label_sets)
    _check(rows, contents)
    if len(gone):
        if copies := rows.ids[np.isin(rows.identity.plain_forms, contents.rows.identity.plain_forms[gone])].tolist():
            logger.warning(
                "Copies or near-copies of removed rows are still stored, with the ids %.300s.", str(copies)[1:-1]
            )
        left = contents.rows.positions(rows.ids)
        choice: IndexChoice = "exact" if measure else contents.info.index_choice  # A fit indexes the keys anew.
        keys = {name: stored.select(left).stored() for name, stored in contents.stored_keys.items()}
        for index, k in _indexes(contents).items():
            indexes[index] = Index.build({name: keys[name] for name in index.parts}, index.projection, choice, k)

    fit_all = measure and edits == Edits()
    # An empty edit comes after edits without `measure`, which may have left the traces of rows that they removed.
    removing = measure and bool(len(gone) or (fit_all and rows.next_id > len(rows)))
    label_sets, outdated, kept, seed = {}, [], [], contents.info.seed
    for name, old in renamed.items():
        label_set = _carried_over(old, rows, indexes[old.index], null_labels[name])
        differs = bool(changed & {name, old.settings.fitted_to} or (old.quality and old.quality.stale))
        if fit_all or (measure and differs):
            outdated.append(name)
        elif differs or name in edits.names or name in edits.labels:
            held_out = _calibration_rows(contents, label_set, rows)
            label_set = remeasured(label_set, held_out, rows, seed=seed) if differs else calibrated(label_set, held_out)
            kept.append(name)
        label_sets[name] = (
            replace(label_set, passages=None) if removing and stored_representations([old]) else label_set
        )
    result = with_passages_relabelled(replace(contents, rows=rows, label_sets=label_sets), kept)
    if outdated:
        result = refit(result, outdated, reuse_indexes=not removing)
        notify(result)
    return result


def _positions(rows: Rows, ids: Iterable[int]) -> Ids:
    ids = list(ids)
    for value in ids:
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise KnnPipelineError(f"Expected a row's id, which is a whole number, and got {value!r:.80}.")
    positions = rows.positions(np.array([max(-1, min(int(value), rows.next_id)) for value in ids], np.int64))
    if missing := [int(value) for value, position in zip(ids, positions, strict=True) if position < 0]:
        why = "was removed" if 0 <= missing[0] < rows.next_id else f"is not from 0 to {rows.next_id - 1}"
        raise DatastoreError(
            f"No row has the id {missing[0]}, which {why}. Use a neighbour's `id`, or one that `check` lists. "
            "Nothing was changed."
        )
    return positions


def _relabelled(rows: Rows, name: str, cells: Mapping[int, LabelCell], separator: str | None) -> tuple[Rows, bool]:
    """The rows, and whether any label differs. Giving a row the label that it has still confirms it.

    Where some rows are model-labelled, only the confirmed ones are measured, so that counts as a difference too.
    """
    positions, labels = _positions(rows, cells), rows.labels(name)
    merge = LabelMerger(name, labels.names)
    given = merge(Table({name: list(cells.values())}, name="the labels").labels(name, separator=separator))
    merge.notify()
    column, differs = [tuple(labels.names_of(row)) for row in range(len(rows))], labels.guessed is not None
    for position, new in zip(positions.tolist(), given, strict=True):
        differs, column[position] = differs or set(new) != set(column[position]), new
    marks = rows.model_labelled(name).copy()
    if marks.any():
        marks[positions] = False
        rows = rows.with_column(model_labelled_column(name), pa.array(marks))
    return rows.with_column(name, label_cells(column)), differs


def _renamed(rows: Rows, name: str, names: Mapping[str, str]) -> tuple[Rows, dict[str, str]]:
    """The rows, and the changes in the stored spellings. All names change at once, so two can be swapped."""
    labels = rows.labels(name)
    stored, changes = KnownLabels(labels.names), {}
    for old, new in names.items():
        if (spelling := stored.find(old)) is None:
            raise unknown_label(old, repr(name), labels.names)
        if not isinstance(new, str) or not clean_name(new):
            raise KnnPipelineError(f"Expected a new name for the label {old!r}, and got {new!r}.")
        changes[spelling] = new
    merge = LabelMerger(name, [label for label in labels.names if label not in changes])
    changes = {old: merge([[new]])[0][0] for old, new in changes.items()}
    merge.notify()
    if (spans := rows.spans(name)) is not None:
        cells = [
            [one | {"label": changes.get(one["label"], one["label"])} for one in own or ()] for own in spans.to_pylist()
        ]
        rows = rows.with_column(spans_column(name), pa.array(cells, SPANS))
    column = [tuple(dict.fromkeys(changes.get(one, one) for one in labels.names_of(row))) for row in range(len(rows))]
    return rows.with_column(name, label_cells(column)), changes


def _check(rows: Rows, contents: DatastoreContents) -> None:
    if not len(rows):
        raise DatastoreError("That would remove every row. To be rid of a datastore, delete its folder.")
    labelled = np.zeros(len(rows), bool)
    for name, label_set in contents.label_sets.items():
        labels = rows.labels(name)
        if len(labels.labelled) < 2:
            raise DatastoreError(f"That would leave fewer than two rows with a label in {name!r}. Nothing was changed.")
        check_labels(name, labels, label_set.requested)
        labelled[labels.labelled] = True
    had_label = np.any([label_set.labels.ids[:, 0] >= 0 for label_set in contents.label_sets.values()], axis=0)
    if len(bare := rows.ids[~labelled & had_label[contents.rows.positions(rows.ids)]]):
        raise DatastoreError(f"That would leave row {bare[0]} with no label at all. Give it one, or remove it.")


def _indexes(contents: DatastoreContents) -> dict[Index, int]:
    """Each index, with the most neighbours that one of its label sets asks for."""
    return {one.index: one.settings.k for one in sorted(contents.choose(None), key=lambda one: one.settings.k)}


def _carried_over(old: LabelSet, rows: Rows, index: Index, null_label: str | None) -> LabelSet:
    labels = rows.labels(old.name)
    if null_label is not None and null_label not in labels.names:
        logger.warning("No row of %r has the null label %r any more, so it has no null label.", old.name, null_label)
        null_label = None
    return replace(old, labels=labels, null_label=null_label, identity=rows.identity, index=index)


def _calibration_rows(before: DatastoreContents, label_set: LabelSet, rows: Rows) -> Ids:
    """The old ones that are left, and the same share of any new rows, so that they stay a fair sample."""
    old, labelled, units = before.label_sets[label_set.name], label_set.labels.labelled, rows.identity.units
    kept = rows.positions(before.rows.ids[[] if old.calibration is None else old.calibration.rows])
    kept, is_new = kept[np.isin(kept, labelled)], rows.ids[labelled] >= before.rows.next_id
    share, seed = len(kept) / len(old.labels.labelled) or _FIRST_CALIBRATION_SHARE, before.info.seed
    drawn = np.random.default_rng([seed, len(units)]).random(int(units.max()) + 1) < share
    # A new row in a known unit follows that unit, whose rows may have been used to fit the settings.
    drawn[units[labelled[~is_new]]] = False
    drawn[units[kept]] = True
    chosen = np.concatenate([kept, labelled[is_new & drawn[units[labelled]]]])
    return (
        chosen if len(chosen) <= MOST_HELD_OUT_ROWS else shuffled(chosen, units, seed + len(units))[:MOST_HELD_OUT_ROWS]
    )


def read_more(contents: DatastoreContents, data: Data, options: AddOptions) -> Rows:
    """The labelled rows of `data`, read by the datastore's columns unless `options` name others."""
    columns, required = columns_of(options, contents.info.columns)
    if columns.text_pair and not contents.info.columns.text_pair:
        raise DatastoreError("This datastore holds single texts. Leave out text_pair_column (--text-pair-column).")
    names, stored = list(contents.label_sets), contents.rows
    mergers = [LabelMerger(name, one.labels.names) for name, one in contents.label_sets.items()]
    required += names if len(names) == 1 else []
    more = read_rows(data, columns, mergers, null_labels_of(stored, names, contents), required)
    if count := int(np.isin(more.identity.plain_forms, stored.identity.plain_forms).sum()):
        logger.warning(
            "%d of the %d new rows are copies or near-copies of stored ones. Both are kept.", count, len(more)
        )
    return more


def extended(contents: DatastoreContents, cache: KeyCache) -> DatastoreContents:
    """`cache.rows` start with the rows of `contents`. Only the others are encoded."""
    new, old_sets, info = np.arange(len(contents.rows), len(cache.rows)), contents.label_sets.values(), contents.info
    cache.encode(new, sorted({*contents.stored_keys, *stored_representations(old_sets)}), predict=True)
    rows, keys = cache.rows, {name: old.extended(cache.keys(name, new)) for name, old in contents.stored_keys.items()}
    indexes = {index: index.extended(keys, info.index_choice, k) for index, k in _indexes(contents).items()}
    label_sets, null_labels = {}, null_labels_of(rows, list(contents.label_sets), contents)
    for old in old_sets:
        grown = _carried_over(old, rows, indexes[old.index], null_labels.get(old.name))
        if len(grown.labels.labelled) > len(old.labels.labelled):
            held_out = _calibration_rows(contents, grown, rows)
            grown = remeasured(grown, held_out, rows, seed=info.seed, device=cache.encoder.device)
        label_sets[old.name] = grown
    notify(contents := DatastoreContents(info, rows, label_sets))
    return with_more_passages(contents, cache, new)


def sheet_row(
    contents: DatastoreContents, label_set: str, row_id: int, *, problem: str, suggested: str | None
) -> dict[str, str | int | None]:
    """One line of the sheet, with `new_label` and `remove` left for a person."""
    position = contents.rows.positions(np.array([row_id]))
    labels = contents.label_sets[label_set].labels.names_of(position[0])
    separator = contents.info.columns.label_separator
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
            name = contents.choose_one(line["label_set"] or label_set).name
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
