"""A datastore's check of itself: each stored row is explained by the others, less its near-copies and its group."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Unpack

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy import sparse

from knn_pipeline.analysis.report.examples import excerpt, nearest_voters, stored_rows
from knn_pipeline.analysis.report.results import Check, Confusion, Copies, LabelCheck, LabelSetCheck, Suspect
from knn_pipeline.datastore.building.editing import sheet_row
from knn_pipeline.datastore.building.reasons import worth_confirming
from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.store import Datastore, as_datastore
from knn_pipeline.models.transformer.loading import choose_device
from knn_pipeline.options import CheckOptions, Location, with_options
from knn_pipeline.progress import progress
from knn_pipeline.scoring.labels import RARE_BELOW, Labels
from knn_pipeline.scoring.vote import Floats, Ids, labels_of, neighbor_weights, recalibrate, renumbered, vote
from knn_pipeline.tables.writer import TableWriter

SUSPECT_ODDS = 30
CONFUSED_OVERLAP = 0.25
_LEAST_CROSSING = 0.1
_SHARE_FLOOR = 0.01
_BLOCK_ROWS = 2_048
_GUESSES_TO_CONFIRM = 50
# Comparing blocks of rows with all others can cost less than a walk through the graph for each. These costs are in
# multiplications: of ranking one row, and of one step of a walk.
_COST_OF_RANKING, _COST_OF_A_STEP = 64, 150_000


@with_options
def check_datastore(datastore: Datastore | Location, **options: Unpack[CheckOptions]) -> Check:
    """Find likely wrong labels, copies and near-copies, and labels that the model cannot tell apart.

    Each stored row is explained by the others, less its near-copies and its group. No model is loaded.
    """
    writer = None if options["sheet"] is None else TableWriter(options["sheet"], overwrite=options["overwrite"])
    store = as_datastore(datastore)
    contents, device = store.contents, choose_device("cpu" if options["device"] is None else options["device"])
    found = {
        one.name: _check(one, contents.rows, options["max_rows"], options["seed"], device)
        for one in contents.choose(options["label_sets"])
    }
    return Check(
        datastore=store.location,
        label_sets=found,
        sheet=None if writer is None else str(writer.path),
        sheet_rows=None if writer is None else _write_sheet(writer, contents, found),
    )


def _check(label_set: LabelSet, stored: Rows, max_rows: int | None, seed: int, device: torch.device) -> LabelSetCheck:
    label_set = replace(label_set, labels=label_set.labels.confirmed)  # Guesses are no evidence against anything.
    labels, rows, index = label_set.labels, label_set.labels.labelled, label_set.index
    if index.graph and len(rows) * (index.points.dimension + _COST_OF_RANKING) < index.graph.breadth * _COST_OF_A_STEP:
        label_set = replace(label_set, index=replace(index, graph=None))
    if max_rows is not None and len(rows) > max_rows:
        rows = np.sort(np.random.default_rng(seed).choice(rows, max_rows, replace=False))
    suspects, tops, width = list[Suspect](), list[Ids](), len(labels.names)
    votes_by_label = sparse.csr_array((width, width))
    with progress(f"Checking {label_set.name!r}", len(rows)) as advance:
        for block in (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS)):
            keys, own = label_set.index.keys.take(block), labels.ids[block]
            found = label_set.search(keys, label_set.settings.k, leave_out=label_set.identity[block], device=device)
            weights = neighbor_weights(found.distances, label_set.settings.temperature)
            votes = _votes(label_set, found)
            tops.append(np.where(np.diff(votes.indptr) > 0, votes.argmax(axis=1), -1))
            suspects += _suspects(block, votes, tops[-1], found, weights, stored, labels)
            # Labels that share a row are bound to share votes, which is no confusion.
            single = (own >= 0).sum(axis=1, keepdims=True) == 1
            votes_by_label += _by_label(own, (own >= 0) * single, width).T @ votes
            advance(len(block))
    top = np.concatenate([rows[:0], *tops])
    own, top = labels.ids[rows[top >= 0]], top[top >= 0]
    conflicts, near_copies = _copies(label_set, stored)
    return LabelSetCheck(
        rows=len(labels.labelled),
        checked=len(top),
        accuracy=(own == top[:, None]).any(axis=1).mean() if len(top) else None,
        baseline=(own == labels.frequencies.argmax()).any(axis=1).mean() if len(top) else None,
        suspects=sorted(suspects, key=lambda suspect: -suspect.odds),
        conflicts=conflicts,
        confusions=_confusions(votes_by_label, labels.names),
        near_copies=near_copies,
        labels=_per_label(own, top, labels),
    )


def _votes(label_set: LabelSet, found: Neighbors) -> sparse.csr_array:
    """The (n, labels) probabilities that these neighbours give, of which nearly all are 0 if there are many labels."""
    settings, count = label_set.settings, len(label_set.labels.names)
    columns, labels = renumbered(labels_of(found.rows, label_set.labels.ids), count)
    plain = vote(found.distances, columns, labels.shape[1], settings.temperature)
    return _by_label(labels, recalibrate(plain, settings.power, label_set.label_weights[labels]), count)


def _by_label(labels: Ids, values: Floats | NDArray[np.bool_], width: int) -> sparse.csr_array:
    """Each row's (n, m) `values`, summed under their padded label ids."""
    rows, slots = np.nonzero((labels >= 0) & (values > 0))
    return sparse.csr_array((values[rows, slots].astype(float), (rows, labels[rows, slots])), (len(labels), width))


def _suspects(
    rows: Ids, votes: sparse.csr_array, top: Ids, found: Neighbors, weights: Floats, stored: Rows, labels: Labels
) -> list[Suspect]:
    own = labels.ids[rows]
    own_share = votes.multiply(_by_label(own, own >= 0, votes.shape[1])).sum(axis=1)
    # A ratio, not a difference: a row that is merely hard still gets some votes, and a mislabelled one next to none.
    odds = votes.max(axis=1).toarray().ravel() / (own_share + _SHARE_FLOOR)
    # A rare label has too few other rows to win a vote, so losing one says nothing against it.
    could_win = ((own >= 0) & ~labels.rare[own]).any(axis=1)
    doubted = np.flatnonzero((odds >= SUSPECT_ODDS) & could_win).tolist()
    voters = [nearest_voters(found.rows[i], weights[i]) for i in doubted]
    subjects = stored_rows([(int(rows[i]), None) for i in doubted], stored, labels)
    neighbors = iter(stored_rows([voter for each in voters for voter in each], stored, labels))
    return [
        Suspect(row=row, suggested=labels.names[top[i]], odds=odds[i], neighbors=[next(neighbors) for _ in each])
        for i, row, each in zip(doubted, subjects, voters, strict=True)
    ]


def _copies(label_set: LabelSet, stored: Rows) -> tuple[list[Copies], list[Copies]]:
    """The sets of near-copies whose labels differ, and those whose labels agree. The largest come first."""
    labels, forms = label_set.labels, label_set.identity.plain_forms
    _, kinds, sizes = np.unique(forms[labels.labelled], return_inverse=True, return_counts=True)
    sets: dict[int, list[int]] = {}
    for row in labels.labelled[sizes[kinds] > 1].tolist():
        sets.setdefault(forms[row], []).append(row)
    largest = sorted(sets.values(), key=lambda rows: -len(rows))
    conflicts, agreed = list[Copies](), list[Copies]()
    for rows, (text, pair) in zip(largest, stored.inputs(np.array([r[0] for r in largest], np.int64)), strict=True):
        counts = dict(Counter(name for row in rows for name in labels.names_of(row)).most_common())
        copies = Copies(
            text=excerpt(text), text_pair=pair and excerpt(pair), ids=stored.ids[rows].tolist(), labels=counts
        )
        (agreed if min(counts.values()) == len(rows) else conflicts).append(copies)
    return conflicts, agreed


def _confusions(votes_by_label: sparse.csr_array, names: tuple[str, ...]) -> list[Confusion]:
    # Means, so that a large label cannot hide a small one that it swallows.
    sizes, cells = votes_by_label.sum(axis=1), votes_by_label.tocoo()
    kept = (sizes.round() >= RARE_BELOW)[[cells.row, cells.col]].all(axis=0)
    pairs = zip(cells.row[kept].tolist(), cells.col[kept].tolist(), strict=True)
    mean = Counter(dict(zip(pairs, (cells.data / sizes[cells.row])[kept].tolist(), strict=True)))
    crossing = {(min(a, b), max(a, b)) for (a, b), share in mean.items() if a != b and share >= _LEAST_CROSSING}
    confusions = [
        Confusion(
            first=names[a],
            second=names[b],
            overlap=(mean[a, b] + mean[b, a]) / (mean[a, a] + mean[a, b] + mean[b, a] + mean[b, b]),
            first_as_second=mean[a, b],
            second_as_first=mean[b, a],
        )
        for a, b in sorted(crossing)
    ]
    return sorted((pair for pair in confusions if pair.overlap >= CONFUSED_OVERLAP), key=lambda pair: -pair.overlap)


def _per_label(own: Ids, top: Ids, labels: Labels) -> list[LabelCheck]:
    right, width = (own == top[:, None]).any(axis=1, keepdims=True), len(labels.names)
    held = _by_label(own, own >= 0, width)
    checked, hits = held.sum(axis=0), held.T @ right[:, 0]
    taken = (held.T @ _by_label(top[:, None], ~right, width)).tocsr()
    commonest = taken.argmax(axis=1)
    return [
        LabelCheck(
            label=name,
            rows=labels.counts[label],
            accuracy=hits[label] / checked[label] if checked[label] else None,
            taken_for=labels.names[commonest[label]] if hits[label] < checked[label] else None,
        )
        for label, name in enumerate(labels.names)
    ]


def _write_sheet(writer: TableWriter, contents: DatastoreContents, found: Mapping[str, LabelSetCheck]) -> int:
    """A row comes once for each label set, under its first problem. With no problem, only the header is written."""
    lines: dict[tuple[str, int], Mapping[str, object]] = {}
    for name, part in found.items():
        for row_id, problem, suggested in _problems(part):
            if (name, row_id) not in lines:
                lines[name, row_id] = sheet_row(contents, name, row_id, problem=problem, suggested=suggested)
        for row_id in contents.rows.ids[worth_confirming(contents.label_sets[name], _GUESSES_TO_CONFIRM)[0]].tolist():
            problem = "a guess: type the right label, even if it is the same"
            lines[name, row_id] = sheet_row(contents, name, row_id, problem=problem, suggested=None)
    name = next(iter(found))
    header = sheet_row(contents, name, int(contents.rows.ids[0]), problem="", suggested=None)
    with writer:
        writer.write(list(lines.values()) or pa.Table.from_pylist([header]).slice(0, 0))
    return len(lines)


def _problems(part: LabelSetCheck) -> Iterator[tuple[int, str, str | None]]:
    votes = {suspect.row.id: suspect.suggested for suspect in part.suspects}
    for copies in part.conflicts:
        yield from ((id_, f"copies of row {copies.ids[0]} differ in label", votes.get(id_)) for id_ in copies.ids)
    yield from ((id_, "likely wrong label", suggested) for id_, suggested in votes.items())
    for copies in part.near_copies:
        yield from ((id_, f"near-copy of row {copies.ids[0]}", None) for id_ in copies.ids[1:])
