"""`select`: from a pool, the varied rows that best cover a reason or a discovered group."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from knn_pipeline.analysis.discovery.results import Discovery
from knn_pipeline.analysis.discovery.source_tables import SOURCE_TABLE, hashes_in, recall
from knn_pipeline.analysis.discovery.space import varied
from knn_pipeline.analysis.discovery.surveying import read_all
from knn_pipeline.analysis.report.results import Record
from knn_pipeline.analysis.selection import targets as aims
from knn_pipeline.analysis.selection.wording import Wordings, repeats
from knn_pipeline.building.models import load_encoder
from knn_pipeline.building.reading import TableBatch, overridden
from knn_pipeline.datastore import Datastore, Location, as_datastore, contents_of, encoder_for, location_of
from knn_pipeline.encoder import Encoder
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.search.identity import form_hashes
from knn_pipeline.search.keys import Vectors
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.storage.manifest import Columns
from knn_pipeline.storage.rows import model_labelled_column
from knn_pipeline.tables import Data, Table, TableSource, TableWriter, read_table
from knn_pipeline.tables.source import suffix_format
from knn_pipeline.types import (
    DeviceLike,
    ModelLike,
    Precision,
    TextInput,
    TokenizerLike,
    check_choice,
    check_number,
    option_name,
)

logger = logging.getLogger(__name__)

SELECTED_FOR = "selected_for"
# The varied pick is made among so many of the best rows for each one wanted.
_SHORTLIST = 2
_CHECKED_AT_ONCE = 256


class Covered(Record):
    """The rows selected for one reason or group, as positions in the pool from 0.

    The first `matching` of them are of its kind. Where the pool has too few such rows, the nearest others follow.
    """

    name: str
    rows: list[int]
    matching: int
    example: str | None


class Selection(Record):
    """`rows` holds positions in the pool, from 0, in the order in which they are written.

    Attributes:
        evaluation_rows: The rows of the tables in `exclude`.
        kept_out: What else no row was picked from: the datastore, and the tables that the groups came from.
        near_copies: The pool's rows that were passed over for being rows of any of those, or their near-copies.
    """

    kind: Literal["selection"] = "selection"
    rows: list[int]
    targets: list[Covered]
    pool: str
    pool_rows: int
    evaluation_rows: int
    kept_out: list[str]
    near_copies: int
    model: str | None
    datastore: str | None


def select(
    pool: Data,
    *,
    datastore: Datastore | Location | None = None,
    reason: str | Sequence[str] = (),
    label_set: str | None = None,
    discovery: Discovery | Location | None = None,
    group: str | int | Sequence[str | int] = (),
    rows: int = 200,
    exclude: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    precision: Precision = "fast",
    batch_size: int | None = None,
    model: "ModelLike | None" = None,
    tokenizer: TokenizerLike = None,
    device: DeviceLike = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Selection:
    """Pick rows of a pool to train on: varied ones that have a datastore's reason, or are like a discovered group.

    No row of the datastore is picked, and none of the table that `discover` found the groups in.

    Args:
        pool: A table of texts. It needs no labels.
        reason: Labels of `datastore`, among which the rows are shared. "A + B" asks for rows that have both. By
            default, every label but the null label.
        discovery: In place of a datastore: what `discover` returned, or the page or JSON file that holds it.
        group: Its groups, by name or by number from 1. By default all, and the worse ones get more rows.
            What they cannot fill then goes to the rows that the model is least sure of.
        exclude: Further evaluation rows: a table, or a list of files. No selected row is a near-copy of one.
        out: A table to write the rows to, with all the pool's columns and `selected_for`.
        text_column: Of the pool and of `exclude`. By default that of the datastore or the discovery.
        model: Where the model is now, if it has moved or was never saved.
    """
    check_choice("precision", precision, Precision)
    check_number("rows", rows, whole=True, least=1)
    check_number("batch_size", batch_size, whole=True, least=1)
    check_number("seed", seed, whole=True, least=0)
    reasons, groups = _names(reason), _names(group)
    _check_route(datastore, discovery, by_reason=bool(reasons or label_set), by_group=bool(groups))
    writer = None if out is None else TableWriter(out, overwrite=overwrite)

    store = None if datastore is None else as_datastore(datastore)
    if store is not None:
        chosen = aims.chosen_label_set(contents_of(store), label_set, reasons)
        rank = partial(aims.reason_targets, label_set=chosen, reasons=aims.chosen_reasons(chosen, reasons))
        usual, load = contents_of(store).info.columns, partial(encoder_for, store)
        sources = _sources_of_datastore(contents_of(store))
    else:
        assert discovery is not None
        found = discovery if isinstance(discovery, Discovery) else Discovery.read(discovery)
        rank = partial(aims.group_targets, groups=aims.chosen_groups(found, groups), then_uncertain=not groups)
        usual, load = found.setup.columns if found.setup else Columns(), partial(_encoder_of, found)
        examples = [TextInput(row.text, row.text_pair) for one in found.groups for row in one.examples]
        sources = [_Source(found.data, examples, hashes_in(found.text_hashes))]

    columns, required = overridden(usual, text=text_column, text_pair=text_pair_column)
    candidates = read_all(pool, columns, required=required)
    named = [one for table in _tables(exclude) for one in _evaluation_inputs(table, columns, usual)]
    is_copy = np.isin(candidates.identity.forms, _excluded_hashes(candidates, sources, named))
    copies, free = [candidates.inputs[row] for row in np.flatnonzero(is_copy)], np.flatnonzero(~is_copy).tolist()
    if not free:
        raise _nothing_left(candidates.table, sources)
    inputs = [candidates.inputs[row] for row in free]
    encoder = load(model=model, tokenizer=tokenizer, device=device)
    points, targets = rank(encoder, inputs, precision=precision, batch_size=batch_size)
    evaluation = dict.fromkeys([*named, *copies, *(one for source in sources for one in source.known)])
    picker = _Picker(inputs, points, Wordings(list(evaluation)), seed)
    picks = picker.share(targets, rows)
    if not any(picks):
        raise _nothing_left(candidates.table, sources)
    covered = [
        Covered(
            name=target.name,
            rows=[candidates.positions[free[row]] for row in own],
            matching=int(target.matches[own].sum()),
            example=inputs[own[0]].text if own else None,
        )
        for target, own in zip(targets, picks, strict=True)
        if own or target.weight
    ]
    if (count := sum(map(len, picks))) < rows:
        logger.warning("The pool has only %s distinct usable row(s), of the %s wanted.", f"{count:,}", f"{rows:,}")
    if writer is not None:
        _write(writer, candidates.table, covered)
    return Selection(
        rows=[row for part in covered for row in part.rows],
        targets=covered,
        pool=candidates.table.name,
        pool_rows=len(candidates.inputs),
        evaluation_rows=len(named),
        kept_out=[source.name for source in sources if source.hashes is not None],
        near_copies=len(copies) + sum(picker.leaks.values()),
        model=encoder.identity.id,
        datastore=None if store is None else location_of(store),
    )


class _Picker:
    """Hands out a pool's rows, none of them a near-copy of an evaluation row or of one handed out before."""

    def __init__(self, inputs: Sequence[TextInput], points: Vectors, evaluation: Wordings, seed: int) -> None:
        self._inputs, self._points, self._evaluation, self._seed = inputs, points, evaluation, seed
        self._taken: list[int] = []
        self.leaks: dict[int, bool] = {}  # For each row that was looked at, whether it copies an evaluation row.

    def share(self, targets: Sequence[aims.Target], count: int) -> list[list[int]]:
        """Each target's rows. What one cannot fill with rows of its kind goes first to those that can."""
        picks: list[list[int]] = [[] for _ in targets]
        for matching in (True, False):
            hungry = list(range(len(targets)))
            while hungry and len(self._taken) < count:
                weights = [targets[i].weight for i in hungry]
                quotas = _apportion(weights if any(weights) else [1] * len(hungry), count - len(self._taken))
                for i, quota in zip(hungry.copy(), quotas, strict=True):
                    rows = self._take(targets[i], quota, matching=matching) if quota else []
                    picks[i] += rows
                    if len(rows) < quota:
                        hungry.remove(i)
        return picks

    def _take(self, target: aims.Target, count: int, *, matching: bool) -> list[int]:
        ranking = target.ranking[target.matches[target.ranking] == matching]
        shortlist = list(islice(self._usable(ranking.tolist()), count * (_SHORTLIST if matching else 1)))
        picked = set(varied(self._points, np.array(shortlist, np.int64), count, seed=self._seed).tolist())
        rows = [row for row in shortlist if row in picked]
        self._taken += rows
        return rows

    def _usable(self, ranking: list[int]) -> Iterator[int]:
        earlier = [Wordings([self._inputs[row] for row in self._taken])]
        for start in range(0, len(ranking), _CHECKED_AT_ONCE):
            rows = ranking[start : start + _CHECKED_AT_ONCE]
            if new := [row for row in rows if row not in self.leaks]:
                leaks = self._evaluation.copied_by([self._inputs[row] for row in new])
                self.leaks.update(zip(new, leaks.tolist(), strict=True))
            if not (rows := [row for row in rows if not self.leaks[row]]):
                continue
            inputs = [self._inputs[row] for row in rows]
            repeated = np.any([repeats(inputs), *(wordings.copied_by(inputs) for wordings in earlier)], axis=0)
            usable = [row for row, is_repeat in zip(rows, repeated, strict=True) if not is_repeat]
            yield from usable
            if usable:
                earlier.append(Wordings([self._inputs[row] for row in usable]))


class _Source(NamedTuple):
    """A table whose rows are never picked.

    Attributes:
        known: Those of its rows whose texts are at hand.
        hashes: Of all its rows, or None if they are not known.
        certain: False if the datastore only looks as if it came from the sheet of `discover`.
    """

    name: str
    known: list[TextInput]
    hashes: Ids | None
    certain: bool = True


def _sources_of_datastore(contents: DatastoreContents) -> list[_Source]:
    rows = contents.rows
    stored, columns = rows.inputs(np.arange(len(rows))), rows.table.column_names
    sources = [_Source("the datastore", stored, rows.identity.forms)]
    if SOURCE_TABLE in columns and SOURCE_TABLE not in (*contents.info.columns.fields, *contents.label_sets):
        cells = rows.table[SOURCE_TABLE].cast(pa.string()).to_pylist()
        for source in filter(None, dict.fromkeys(cells)):
            name, hashes = recall(source)
            sources.append(
                _Source(name, [one for one, cell in zip(stored, cells, strict=True) if cell == source], hashes)
            )
    elif any(model_labelled_column(name) in columns for name in contents.label_sets):
        # The sheet is from an earlier release, or its column `SOURCE_TABLE` was deleted.
        sources.append(_Source("the table that the datastore's rows came from", stored, None, certain=False))
    return sources


def _excluded_hashes(pool: TableBatch, sources: Sequence[_Source], named: Sequence[TextInput]) -> Ids:
    """A source whose rows are not known must be among the `named` ones, unless the pool shows no sign of it."""
    excluded = form_hashes(named)
    for source in sources:
        if source.hashes is None:
            known = form_hashes(source.known)
            overlaps = np.isin(known, pool.identity.forms).any() and not np.isin(known, excluded).any()
            if overlaps or (source.certain and not named):
                raise DataError(
                    f"{pool.table.name} {'holds' if overlaps else 'may hold'} rows of {source.name}, which must stay "
                    "out of training, and there is no record here of all that table's rows. "
                    f"Name that table, or the one that you measure on, with {option_name('exclude')}."
                )
    return np.concatenate([excluded, *(source.hashes for source in sources if source.hashes is not None)])


def _nothing_left(pool: Table, sources: Sequence[_Source]) -> DataError:
    tables = ", ".join(source.name for source in sources)
    return DataError(
        f"Every row of {pool.name} is a near-copy of a row that must stay out of training: one of {tables}, or of a "
        f"table in {option_name('exclude')}. Give a pool of other texts."
    )


def _apportion(weights: Sequence[float], count: int) -> list[int]:
    """Whole numbers in proportion to `weights` that sum to `count`."""
    return [int(size) for size in np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * count))]


def _check_route(datastore: object, discovery: object, *, by_reason: bool, by_group: bool) -> None:
    if (datastore is None) == (discovery is None) or (by_group if discovery is None else by_reason):
        raise KnnPipelineError(
            f"Say what the rows should cover, in one of two ways: {option_name('datastore')} with "
            f"{option_name('reason')}, or {option_name('discovery')} with {option_name('group')}."
        )


def _names(names: str | int | Sequence[str | int]) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int) else names)]


def _encoder_of(found: Discovery, *, model: "ModelLike | None", **options: Any) -> Encoder:
    setup = found.setup
    if model is None:
        model = setup.model if setup else None
        if setup is None or not model or (Path(model).is_absolute() and not Path(model).exists()):
            was = f"the model at {model}, which is gone" if model else "a model that was never saved"
            raise KnnPipelineError(f"The groups were found with {was}. Say where it is, with {option_name('model')}.")
        options |= {"revision": setup.revision, "max_length": setup.max_length}
    return load_encoder(model, earlier=None, prompt=setup.prompt if setup else None, **options)


def _tables(exclude: Data | None) -> Sequence[Data]:
    """A list is one table, unless it is a list of files. A misspelt file must not pass for a text to exclude."""

    def is_file(item: object) -> bool:
        return isinstance(item, TableSource | os.PathLike) or bool(isinstance(item, str) and suffix_format(Path(item)))

    if isinstance(exclude, list | tuple) and all(map(is_file, exclude)):
        return exclude
    return [] if exclude is None else [exclude]


def _evaluation_inputs(data: Data, columns: Columns, usual: Columns) -> list[TextInput]:
    """An evaluation table may name its columns as the pool does, or as the table did that the groups came from."""
    table = read_table(data, optional=[name for one in (columns, usual) for name in (one.text, one.text_pair) if name])
    return read_all(table, columns if table.has(columns.text) else usual).inputs


def _write(writer: TableWriter, pool: Table, covered: Sequence[Covered]) -> None:
    positions = [row for part in covered for row in part.rows]
    arrow = pool.arrow.select([name for name in pool.column_names if name != SELECTED_FOR]).take(positions)
    typed = {name: [cells[row] for row in positions] for name, cells in pool.cells().items() if isinstance(cells, list)}
    names = [part.name for part in covered for _ in part.rows]
    with writer:
        writer.write(Table(arrow, originals=typed), added={SELECTED_FOR: names})
