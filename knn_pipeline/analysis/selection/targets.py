"""What the selected rows should cover, and how well each row of a pool does."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knn_pipeline.analysis.discovery.regions import Mask
from knn_pipeline.analysis.discovery.results import Discovery, Group
from knn_pipeline.analysis.discovery.space import embed, representations_of, similarity_to_rest
from knn_pipeline.encoder import Encoder
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.search.keys import Vectors
from knn_pipeline.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.tables.columns import listing
from knn_pipeline.text import fold
from knn_pipeline.types import Precision, TextInput, option_name
from knn_pipeline.voting.row_votes import vote

AND = " + "
UNCERTAIN = "(the model is unsure)"
# A row matches a group if it is as near to the group's centre as all but this share of the group's own examples.
_OUTLYING_EXAMPLES = 0.2
_CENTRE_ROWS = 1_000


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


def chosen_label_set(contents: DatastoreContents, name: str | None, reasons: Sequence[str]) -> LabelSet:
    """The one that is named, or the only one, or the only one that has the first reason."""
    choices = contents.choose(name)
    if len(choices) > 1 and reasons:
        known = [label for choice in choices for label in choice.labels.names]
        first = known[_place(_parts(reasons[0], known)[0], known, "reason")]
        choices = [choice for choice in choices if first in choice.labels.names]
    if len(choices) > 1:
        raise KnnPipelineError(
            f"The reasons could be those of any of the label sets {listing([choice.name for choice in choices])}. "
            f"Name one with {option_name('label_set')}."
        )
    return choices[0]


def chosen_reasons(label_set: LabelSet, reasons: Sequence[str]) -> list[list[int]]:
    """The labels of each reason, of which a combination has several. Without any reason, every label but the null."""
    known = label_set.labels.names
    if not reasons:
        return [[label] for label, name in enumerate(known) if name != label_set.null_label]
    labels = (tuple(dict.fromkeys(_place(name, known, "reason") for name in _parts(one, known))) for one in reasons)
    return [list(combination) for combination in dict.fromkeys(labels)]


def examples_of(groups: Sequence[Group]) -> list[list[TextInput]]:
    return [[TextInput(row.text, row.text_pair) for row in group.examples if row.flagged] for group in groups]


def group_targets(
    encoder: Encoder,
    pool: Sequence[TextInput],
    groups: Sequence[Group],
    then_uncertain: bool,
    precision: Precision,
    batch_size: int | None,
) -> tuple[Vectors, list[Target]]:
    """The pool's points, and its rows by closeness to each group's errors. The worse group gets more rows.

    Rows that are merely near a group teach the model little, so `then_uncertain` adds those that it is least sure of.
    """
    examples = examples_of(groups)
    inputs = [*pool, *(example for own in examples for example in own)]
    embedded = embed(encoder, inputs, representations_of(encoder), precision=precision, batch_size=batch_size)
    points, *centres = np.split(embedded.points, np.cumsum([len(pool), *map(len, examples[:-1])]))
    targets = []
    for group, own in zip(groups, centres, strict=True):
        total = own.sum(axis=0)
        closeness = points @ total / max(np.linalg.norm(total), 1e-6)
        least = np.quantile(similarity_to_rest(own @ total, float(total @ total)), _OUTLYING_EXAMPLES)
        weight = group.flagged_rows * group.rate.value
        targets.append(Target(group.name, weight, np.argsort(-closeness, kind="stable"), closeness >= least))
    if then_uncertain and np.ptp(doubt := embedded.predictions.uncertainty[: len(pool)]) > 0:
        targets.append(Target(UNCERTAIN, 0.0, np.argsort(-doubt, kind="stable"), np.ones(len(pool), bool)))
    return points, targets


def reason_targets(
    encoder: Encoder,
    pool: Sequence[TextInput],
    label_set: LabelSet,
    reasons: Sequence[Sequence[int]],
    precision: Precision,
    batch_size: int | None,
) -> tuple[Vectors, list[Target]]:
    """The pool's points, and its rows by each reason's share of their vote, then by closeness to its stored rows."""
    shares, matches = np.empty((len(pool), len(reasons))), np.empty((len(pool), len(reasons)), bool)

    def count_votes(rows: Ids, keys: Vectors) -> None:
        probabilities = vote(label_set, keys, device=encoder.device).probabilities
        for i, labels in enumerate(reasons):
            shares[rows, i] = share = probabilities[:, labels].min(axis=1)
            matches[rows, i] = (share > 0) & ((probabilities > share[:, None]).sum(axis=1) < len(labels))

    representations = label_set.index.representations
    embedded = embed(encoder, pool, representations, precision=precision, batch_size=batch_size, on_keys=count_votes)
    targets = []
    for i, labels in enumerate(reasons):
        held = np.isin(label_set.labels.ids, labels).sum(axis=1)
        stored = np.flatnonzero(held == held.max())
        keys = label_set.index.keys.take(stored[:: len(stored) // _CENTRE_ROWS + 1])
        closeness = embedded.points @ embedded.projection(keys).sum(axis=0)
        name = AND.join(label_set.labels.names[label] for label in labels)
        # A vote of a few neighbours is no finer than this, and beyond it closeness says more.
        ranking = np.lexsort((-closeness, -shares[:, i].round(1), ~matches[:, i]))
        targets.append(Target(name, 1.0, ranking, matches[:, i]))
    return embedded.points, targets


def _parts(reason: str, known: Sequence[str]) -> list[str]:
    return [reason] if fold(reason) in map(fold, known) else reason.split(AND)


def _place(name: str, known: Sequence[str], option: str) -> int:
    folded = [fold(one) for one in known]
    if fold(name) in folded:
        return known.index(name) if name in known else folded.index(fold(name))
    close = difflib.get_close_matches(name, known, n=1)
    by_number = f", or its number from 1 to {len(known)}" if option == "group" else ""
    raise KnnPipelineError(
        f"Expected {option_name(option)} to be one of {listing(known)}{by_number}, but got {name[:80]!r}."
        + (f" Did you mean {close[0]!r}?" if close else "")
    )
