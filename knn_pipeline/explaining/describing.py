"""From arrays to the plain dicts that users get."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.datastore.search.identity import text_hashes
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.passages import LabelledPassages
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR
from knn_pipeline.datastore.voting.row_votes import Votes, prediction_sets
from knn_pipeline.explaining.ablation import Ablation
from knn_pipeline.explaining.predictions import Targets
from knn_pipeline.explaining.results import FIELDS, Effect, Explanation, LabelScore, Neighbor, Part, Passage, Word
from knn_pipeline.explaining.results import Span as SpanDict
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.explaining.wording import summary
from knn_pipeline.options import PipelineOptions
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Span, TextInput

_LEAST_SHARE = 0.25
_LIKELY = 0.5


def describe(
    contents: DatastoreContents,
    label_set: LabelSet,
    votes: Votes,
    weighing: Weighing | None,
    inputs: Sequence[TextInput],
    targets: Targets,
    truncated: NDArray[np.bool_],
    against: NDArray[np.bool_],
    options: PipelineOptions,
) -> list[Explanation]:
    """One label set's explanation of each input."""
    labels, rows, count, texts = label_set.labels, votes.neighbors.rows, len(inputs), text_hashes(inputs)
    admitted, most = prediction_sets(label_set, votes, options["coverage"]), options["max_neighbors"]
    flags = {
        "low_support": np.zeros(count, bool) if votes.support is None else votes.support < LOW_SUPPORT,
        "exact_match": ((label_set.identity.texts[rows] == texts[:, None]) & (rows >= 0)).any(axis=1),
        "rare_label": labels.rare[votes.probabilities.argmax(axis=1)],
        "few_neighbors": (rows >= 0).sum(axis=1) < (options["k"] or label_set.settings.k),
        "against_prediction": against,
    }
    if weighing is not None and labels.defining is not None and weighing.votes.stored.by_prototypes:
        # The reasons come from their names, so it does not matter how few rows there are to vote.
        del flags["rare_label"], flags["few_neighbors"]
    passages = None if weighing is None else describe_passages(contents, label_set, weighing, most)
    if passages is not None and votes.support is not None:
        # Passages are compared mostly along the directions that tell labels apart, where foreign text looks ordinary.
        for i in np.flatnonzero(flags["low_support"]).tolist():
            for passage in passages[i]:
                if passage["support"] is not None:
                    passage["support"] = min(passage["support"], float(votes.support[i]))
    explanations = list[Explanation]()
    for i, neighbors in enumerate(_voters(contents, label_set, votes.neighbors, votes.weights, most)):
        order = np.argsort(-votes.probabilities[i], kind="stable")
        scores = _scores(labels.names, votes.probabilities[i], order)
        reasons = [entry for entry in scores if entry["label"] != label_set.null_label]
        total = sum(entry["score"] for entry in reasons) if len(reasons) < len(scores) else 1.0
        found: Explanation = {
            "summary": "",
            "because": None if weighing is None else [labels.names[c] for c in weighing.because[i]],
            "despite": None if weighing is None else [labels.names[c] for c in weighing.despite[i]],
            "unexplained": None if weighing is None else float(weighing.unexplained[i]),
            "labels": scores,
            "reasons": [{"label": entry["label"], "score": entry["score"] / total} for entry in reasons],
            "neighbors": neighbors,
            "support": None if votes.support is None else float(votes.support[i]),
            "prediction_set": None if admitted is None else [labels.names[c] for c in order[admitted[i, order]]],
            "warnings": [code for code, raised in flags.items() if raised[i]],
            "effects": None if weighing is None else describe_effects(label_set, weighing, i),
            "passages": None if passages is None else passages[i],
            "beats_chance": None if weighing is None else weighing.beats_chance,
        }
        found["summary"] = _summary(label_set, found, weighing, i, targets, bool(truncated[i]))
        explanations.append(found)
    return explanations


def _summary(
    label_set: LabelSet, found: Explanation, weighing: Weighing | None, i: int, targets: Targets, truncated: bool
) -> str:
    quote = guess = None
    if weighing is not None and (place := weighing.unexplained_passages[i]) >= 0:
        cut, presence = weighing.ablation.cut, weighing.passage_presence[place]
        quote = cut.spans[i][place - cut.starts[i]].of(cut.inputs[i])
        likely = np.flatnonzero((presence >= _LIKELY) & weighing.fitting(i) & (weighing.beats_chance is not False))
        guess = " or ".join(label_set.labels.names[c] for c in likely[np.argsort(-presence[likely])][:2]) or None
    part = "the end of the text" if weighing and weighing.ablation.cut.unread[i] else "all of the text"
    unread = part if truncated else None
    idle = [label_set.labels.names[c] for c in weighing.idle(i)] if weighing and not found["because"] else []
    said = targets.described(i)
    return summary(said, found, is_value=targets.are_values, unread=unread, quote=quote, guess=guess, idle=idle)


def describe_effects_of_passages(ablation: Ablation, i: int) -> list[Part]:
    """One input's passages in the text's order, with the ends that the model never read."""
    cut, effects = ablation.cut, ablation.effects[ablation.cut.places(i)].tolist()
    parts = [*zip(cut.spans[i], effects, strict=True), *((span, None) for span in cut.unread[i])]
    parts.sort(key=lambda part: part[0])
    return [{**_span(span), "effect": effect or 0.0, "read": effect is not None} for span, effect in parts]


def describe_word(span: Span, effect: float) -> Word:
    return {**_span(span), "effect": effect}


def describe_effects(label_set: LabelSet, weighing: Weighing, position: int) -> list[Effect]:
    """The listed reasons of one input, largest effect first."""
    effects, presence = weighing.effects[position], weighing.presence[position]
    listed = np.flatnonzero(weighing.listed[position])
    return [
        {"label": label_set.labels.names[c], "effect": float(effects[c]), "presence": float(presence[c])}
        for c in listed[np.argsort(-effects[listed], kind="stable")].tolist()
    ]


def describe_passages(
    contents: DatastoreContents, label_set: LabelSet, weighing: Weighing, most: int, inputs: Sequence[int] | None = None
) -> list[list[Passage]]:
    """The passages of each of these inputs, or of all, in the text's order and with `most` neighbours each."""
    cut, votes, names = weighing.ablation.cut, weighing.votes, label_set.labels.names
    inputs = range(len(cut.inputs)) if inputs is None else inputs
    places = np.array([place for i in inputs for place in range(cut.starts[i], cut.starts[i + 1])], np.int64)
    rows, distances = votes.neighbors.rows[places], votes.neighbors.distances[places]
    found = Neighbors(rows, distances), votes.weights[places], most, (votes.stored, votes.voters[places])
    voted = zip(places.tolist(), _voters(contents, label_set, *found), strict=True)

    def passage(part: Part) -> Passage:
        if not part["read"]:
            return {**part, "reason": None, "labels": [], "no_reason": 0.0, "support": None, "neighbors": []}
        place, neighbors = next(voted)
        shares, reason = votes.probabilities[place], weighing.passage_reasons[place]
        total = float(shares.sum())
        return {
            **part,
            "reason": names[reason] if reason >= 0 else None,
            "labels": _scores(names, shares / (total or 1), np.argsort(-shares, kind="stable")),
            "no_reason": max(1 - total, 0.0) if weighing.null is None else float(shares[weighing.null]),
            "support": None if votes.support is None else float(votes.support[place]),
            "neighbors": neighbors,
        }

    return [list(map(passage, describe_effects_of_passages(weighing.ablation, i))) for i in inputs]


def _voters(
    contents: DatastoreContents,
    label_set: LabelSet,
    neighbors: Neighbors,
    weights: Floats,
    most: int,
    through: tuple[LabelledPassages, Ids] | None = None,
) -> list[list[Neighbor]]:
    """Each input's nearest voters. `through` has the stored passages, and the (n, k) by which these rows voted."""
    rows, names, (stored, voters) = neighbors.rows, label_set.labels.names, through or (None, None)
    shown = rows >= 0
    if stored is not None and voters is not None and label_set.null_label is None:
        shown &= stored.shares[voters].sum(axis=2) >= _LEAST_SHARE  # The others voted for no label.
    shown &= shown.cumsum(axis=1) <= most
    rows, fields = rows[shown], contents.info.columns.fields

    def part(row: int, voter: int) -> tuple[list[str], SpanDict | None]:
        if stored is None or voter < 0:
            return label_set.labels.names_of(row), None
        shares = stored.shares[voter]
        slots = np.argsort(-shares, kind="stable")[: max(1, int((shares >= _LEAST_SHARE).sum()))]
        held = [names[c] for c in label_set.labels.ids[row, slots].tolist()]
        if label_set.null_label is not None and shares.sum() < 0.5:
            held = [label_set.null_label]
        span = Span(*stored.encoded.spans[voter].tolist())
        return held, _span(span) if span.end else None

    found = [list[Neighbor]() for _ in weights]
    for place, row, voter, row_id, distance, weight, record in zip(
        np.nonzero(shown)[0].tolist(),
        rows.tolist(),
        [-1] * len(rows) if voters is None else voters[shown].tolist(),
        contents.rows.ids[rows].tolist(),
        neighbors.distances[shown].tolist(),
        weights[shown].tolist(),
        contents.rows.take(rows, [*contents.rows.text_columns, *fields]),
        strict=True,
    ):
        held, passage = part(row, voter)
        found[place].append(
            {
                "id": row_id,
                "text": record[TEXT],
                "text_pair": record.get(TEXT_PAIR),
                "label": held[0],
                "labels": held,
                "distance": distance,
                "weight": weight,
                "fields": {name: record[name] for name in fields},
                "passage": passage,
            }
        )
    return found


def _scores(names: Sequence[str], shares: Floats, order: Ids) -> list[LabelScore]:
    voted = order[shares[order] > 0]
    return [
        {"label": names[c], "score": score} for c, score in zip(voted.tolist(), shares[voted].tolist(), strict=True)
    ]


def _span(span: Span) -> SpanDict:
    return {"field": FIELDS[span.field], "start": span.start, "end": span.end}
