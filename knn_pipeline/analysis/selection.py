"""`select`: from a pool, the varied rows that best cover a reason or a discovered group."""

import difflib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from knn_pipeline.analysis.discovery.regions import Mask
from knn_pipeline.analysis.discovery.results import Discovery, Group
from knn_pipeline.analysis.discovery.slices import follows, measures_of
from knn_pipeline.analysis.discovery.space import Embedding, embed, varied
from knn_pipeline.analysis.exclusion import Source, TextSet, excluded_hashes, hashes_in, repeats, sources_of_datastore
from knn_pipeline.analysis.results import Record
from knn_pipeline.analysis.stream import TableStream, read_all
from knn_pipeline.datastore.building.models import load_encoder
from knn_pipeline.datastore.building.sources import TableBatch, columns_of
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore, as_datastore, encoder_for
from knn_pipeline.datastore.voting.row_votes import vote
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import Encoding, Location, SelectOptions, StoredModel, options_of, with_options
from knn_pipeline.scoring.vote import Ids, Vectors
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.source import TableSource, suffix_format
from knn_pipeline.tables.table import Table
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.text import KnownLabels, as_names, listing
from knn_pipeline.types import ModelLike, TextInput, option_name

logger = logging.getLogger(__name__)

AND = " + "
UNCERTAIN = "(the model is unsure)"
# A row matches a group if it is as near to the group's centre as all but this share of the group's own examples.
_OUTLYING_EXAMPLES = 0.2
_CENTRE_ROWS = 1_000
SELECTED_FOR = "selected_for"
# The varied pick is made among so many of the best rows for each one wanted.
_SHORTLIST = 2
_CHECKED_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Target:
    """`ranking` holds the pool's rows, best first, and `matches` says which are really of this kind.

    `weight` is its share of the rows to select, beside the others'. At 0 it gets only what they cannot fill.
    """

    name: str
    weight: float
    ranking: Ids
    matches: Mask


def chosen_groups(found: Discovery, names: Sequence[str]) -> list[Group]:
    """By name or by number from 1. Without any, all."""
    if not found.groups:
        raise KnnPipelineError(
            f"Expected groups to select rows for, but `discover` found none in {found.data}. Run it on a larger table, "
            f"or select by a reason, with {option_name('datastore')} and {option_name('reason')}."
        )
    known = [group.name for group in found.groups]
    numbers = {str(number): number - 1 for number in range(1, len(known) + 1)}
    places = [numbers[name] if name in numbers else _place(name, known, "group") for name in names]
    return [found.groups[place] for place in dict.fromkeys(places)] or found.groups


def chosen_reasons(
    contents: DatastoreContents, name: str | None, reasons: Sequence[str]
) -> tuple[LabelSet, list[list[int]]]:
    """The label set, and the labels of each reason or combination. Without any reason, every label but the null."""
    known = list(dict.fromkeys(label for one in contents.choose(name) for label in one.labels.names))
    parts = ([one] if KnownLabels(known).find(one) is not None else one.split(AND) for one in reasons)
    named = dict.fromkeys(tuple(dict.fromkeys(known[_place(part, known, "reason")] for part in own)) for own in parts)
    chosen = contents.choose_one(name, [label for own in named for label in own])
    labels = named or [(label,) for label in chosen.labels.names if label != chosen.null_label]
    return chosen, [[chosen.labels.names.index(label) for label in own] for own in labels]


def group_targets(
    encoder: Encoder, pool: Sequence[TextInput], groups: Sequence[Group], then_uncertain: bool, options: Encoding
) -> tuple[Vectors, list[Target]]:
    """The pool's points, and its rows by closeness to each group's errors. The worse group gets more rows.

    Where a rule picks out a group, the rows that follow it come first.
    Rows that are merely near a group teach the model little, so `then_uncertain` adds those that it is least sure of.
    """
    examples = [[TextInput(row.text, row.text_pair) for row in one.examples if row.flagged] for one in groups]
    inputs = [*pool, *(example for own in examples for example in own)]
    embedded = embed(encoder, _as_rows(inputs), options)
    points, *centres = np.split(embedded.points, np.cumsum([len(pool), *map(len, examples[:-1])]))
    targets = []
    for group, own in zip(groups, centres, strict=True):
        total = own.sum(axis=0)
        closeness = points @ total / max(np.linalg.norm(total), 1e-6)
        # Each example is held against the others, since in many dimensions a point is near any small sum that it is in.
        others = total - own
        least = np.quantile((own * others).sum(1) / np.linalg.norm(others, axis=1).clip(1e-6), _OUTLYING_EXAMPLES)
        weight = group.flagged_rows * group.rate.value
        matches = closeness >= least
        if group.rule is not None:
            matches = follows(group.rule, measures_of(embedded), embedded.predictions)[: len(pool)]
        targets.append(Target(group.name, weight, np.lexsort((-closeness, ~matches)), matches))
    if then_uncertain and np.ptp(doubt := embedded.uncertainty[: len(pool)]) > 0:
        targets.append(Target(UNCERTAIN, 0.0, np.argsort(-doubt, kind="stable"), np.ones(len(pool), bool)))
    return points, targets


def reason_targets(
    encoder: Encoder,
    pool: Sequence[TextInput],
    label_set: LabelSet,
    reasons: Sequence[Sequence[int]],
    options: Encoding,
) -> tuple[Vectors, list[Target]]:
    """The pool's points, and its rows by each reason's share of their vote, then by closeness to its stored rows."""
    shares, matches = np.empty((len(pool), len(reasons))), np.empty((len(pool), len(reasons)), bool)
    rows, representations = _as_rows(pool), label_set.index.representations
    embedding = Embedding(rows, representations)
    for batch in TableStream(rows, encoder, options, vectors=representations).shuffled():
        keys = embedding.add(batch)
        probabilities = vote(label_set, keys, device=encoder.device).probabilities
        for i, labels in enumerate(reasons):
            shares[batch.places, i] = share = probabilities[:, labels].min(axis=1)
            matches[batch.places, i] = (share > 0) & ((probabilities > share[:, None]).sum(axis=1) < len(labels))
    embedding.notify_of_cut_rows(encoder)

    embedded, targets = embedding.table(), []
    for i, labels in enumerate(reasons):
        held = np.isin(label_set.labels.ids, labels).sum(axis=1)
        stored = np.flatnonzero(held == held.max())
        keys = label_set.index.keys.take(stored[:: len(stored) // _CENTRE_ROWS + 1])
        closeness = embedded.points @ embedded.projection(keys).sum(axis=0)
        name = AND.join(label_set.labels.names[label] for label in labels)
        # A few neighbours' vote is good to one decimal only, so closeness orders the rows whose shares round alike.
        ranking = np.lexsort((-closeness, -shares[:, i].round(1), ~matches[:, i]))
        targets.append(Target(name, 1.0, ranking, matches[:, i]))
    return embedded.points, targets


def _as_rows(inputs: Sequence[TextInput]) -> TableBatch:
    table = {"text": [one.text for one in inputs], "text_pair": [one.text_pair for one in inputs]}
    return read_all(table, Columns(text_pair="text_pair"))


def _place(name: str, known: Sequence[str], option: str) -> int:
    if (found := KnownLabels(known).find(name)) is not None:
        return known.index(found)
    close = difflib.get_close_matches(name, known, n=1)
    by_number = f", or its number from 1 to {len(known)}" if option == "group" else ""
    raise KnnPipelineError(
        f"Expected {option_name(option)} to be one of {listing(known)}{by_number}, but got {name[:80]!r}."
        + (f" Did you mean {close[0]!r}?" if close else "")
    )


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


@with_options
def select(
    pool: Data,
    *,
    datastore: Datastore | Location | None = None,
    discovery: Discovery | Location | None = None,
    exclude: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[SelectOptions],
) -> Selection:
    """Pick rows of a pool to train on: varied ones that have a datastore's reason, or are like a discovered group.

    No row of the datastore is picked, and none of the table that `discover` found the groups in.

    Args:
        pool: A table of texts. It needs no labels.
        discovery: In place of a datastore: what `discover` returned, or the page or JSON file that holds it.
        exclude: Further evaluation rows: a table, or a list of files. No selected row is a near-copy of one.
        out: A table to write the rows to, with all the pool's columns and `selected_for`.
    """
    reasons, groups = as_names(options["reason"]), as_names(options["group"])
    rows, label_set = options["rows"], options["label_set"]
    if (datastore is None) == (discovery is None) or (groups if discovery is None else reasons or label_set):
        raise KnnPipelineError(
            f"Say what the rows should cover, in one of two ways: {option_name('datastore')} with "
            f"{option_name('reason')}, or {option_name('discovery')} with {option_name('group')}."
        )
    writer = None if out is None else TableWriter(out, overwrite=options["overwrite"])

    store = None if datastore is None else as_datastore(datastore)
    if store is not None:
        chosen, labels = chosen_reasons(store.contents, label_set, reasons)
        rank = partial(reason_targets, label_set=chosen, reasons=labels)
        usual, load = store.contents.info.columns, partial(encoder_for, store)
        sources = sources_of_datastore(store.contents)
    else:
        assert discovery is not None
        found = discovery if isinstance(discovery, Discovery) else Discovery.read(discovery)
        rank = partial(group_targets, groups=chosen_groups(found, groups), then_uncertain=not groups)
        usual, load = found.setup.columns if found.setup else Columns(), partial(_encoder_of, found)
        examples = [TextInput(row.text, row.text_pair) for one in found.groups for row in one.examples]
        sources = [Source(found.data, examples, hashes_in(found.text_hashes))]

    columns, required = columns_of(options, usual)
    candidates = read_all(pool, columns, required)
    named = [one for table in _tables(exclude) for one in _evaluation_inputs(table, columns, usual)]
    is_copy = np.isin(candidates.identity.plain_forms, excluded_hashes(candidates, sources, named))
    copies, free = [candidates.inputs[row] for row in np.flatnonzero(is_copy)], np.flatnonzero(~is_copy).tolist()
    if not free:
        raise _nothing_left(candidates.table, sources)
    encoder = load(**options_of(StoredModel, options))
    free = list(compress(free, ~encoder.refuses([candidates.inputs[row] for row in free])))
    if not (inputs := [candidates.inputs[row] for row in free]):
        raise ModelError(f"The model gave no answer for any row of {candidates.table.name}. Check it on one of them.")
    points, targets = rank(encoder, inputs, options=options_of(Encoding, options))
    evaluation = dict.fromkeys([*named, *copies, *(one for source in sources for one in source.known)])
    picker = _Picker(inputs, points, TextSet(list(evaluation)), options["seed"])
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
        near_copies=len(copies) + len(picker.leaks),
        model=encoder.identity.id,
        datastore=None if store is None else store.location,
    )


class _Picker:
    """Hands out a pool's rows, none of them a near-copy of an evaluation row or of one handed out before."""

    def __init__(self, inputs: Sequence[TextInput], points: Vectors, evaluation: TextSet, seed: int) -> None:
        self._inputs, self._points, self._evaluation, self._seed = inputs, points, evaluation, seed
        self._taken: list[int] = []
        self.leaks: set[int] = set()  # Of the rows that were looked at, those that copy an evaluation row.

    def share(self, targets: Sequence[Target], count: int) -> list[list[int]]:
        """Each target's rows. What one cannot fill with rows of its kind goes first to those that can."""
        picks: list[list[int]] = [[] for _ in targets]
        for matching in (True, False):
            unfilled = list(range(len(targets)))
            while unfilled and len(self._taken) < count:
                weights = [targets[i].weight for i in unfilled]
                quotas = _apportion(weights if any(weights) else [1] * len(unfilled), count - len(self._taken))
                for i, quota in zip(unfilled.copy(), quotas, strict=True):
                    rows = self._take(targets[i], quota, matching=matching) if quota else []
                    picks[i] += rows
                    if len(rows) < quota:
                        unfilled.remove(i)
        return picks

    def _take(self, target: Target, count: int, *, matching: bool) -> list[int]:
        ranking = target.ranking[target.matches[target.ranking] == matching]
        shortlist = list(islice(self._usable(ranking), count * (_SHORTLIST if matching else 1)))
        picked = set(varied(self._points, np.array(shortlist, np.int64), count, seed=self._seed).tolist())
        rows = [row for row in shortlist if row in picked]
        self._taken += rows
        return rows

    def _usable(self, ranking: Ids) -> Iterator[int]:
        earlier = [TextSet([self._inputs[row] for row in self._taken])]
        for start in range(0, len(ranking), _CHECKED_AT_ONCE):
            rows = ranking[start : start + _CHECKED_AT_ONCE]
            leaks = self._evaluation.copied_by(inputs := [self._inputs[row] for row in rows])
            self.leaks.update(rows[leaks].tolist())
            usable = rows[~np.any([leaks, repeats(inputs), *(texts.copied_by(inputs) for texts in earlier)], axis=0)]
            yield from usable.tolist()
            earlier.append(TextSet([self._inputs[row] for row in usable]))


def _nothing_left(pool: Table, sources: Sequence[Source]) -> DataError:
    tables = ", ".join(source.name for source in sources)
    return DataError(
        f"Every row of {pool.name} is a near-copy of a row that must stay out of training: one of {tables}, or of a "
        f"table in {option_name('exclude')}. Give a pool of other texts."
    )


def _apportion(weights: Sequence[float], count: int) -> list[int]:
    """Whole numbers in proportion to `weights` that sum to `count`."""
    return [int(size) for size in np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * count))]


def _encoder_of(found: Discovery, *, model: "ModelLike | None", **options: Any) -> Encoder:
    setup = found.setup
    if model is None:
        model = setup.model if setup else None
        if setup is None or not model or (Path(model).is_absolute() and not Path(model).exists()):
            was = f"the model at {model}, which is gone" if model else "a model that was never saved"
            raise KnnPipelineError(f"The groups were found with {was}. Say where it is, with {option_name('model')}.")
        options |= {"revision": setup.revision, "max_length": setup.max_length}
    if setup is not None:
        options |= {"prompt": setup.prompt, "long_text": setup.long_text, "embedder": setup.embedder}
        options |= {} if setup.long_text == "truncate" else {"max_length": setup.max_length}
    return load_encoder(model, earlier=None, **options)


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
    table = pool.take([row for part in covered for row in part.rows])
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name != SELECTED_FOR})
    names = [part.name for part in covered for _ in part.rows]
    with writer:
        writer.write(table, added={SELECTED_FOR: names})
