"""What the model would say if a text lost or gained a reason: the text is edited, and the model is run on it."""

import difflib
from typing import Any

import numpy as np

from knn_pipeline.cutting import as_sentence, replaced
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.predictions import Targets
from knn_pipeline.explaining.results import WhatIf
from knn_pipeline.explaining.weighing import LEAST_VOTE, Weighing
from knn_pipeline.models.interface import Encoded
from knn_pipeline.options import PipelineOptions, Targeting, options_of
from knn_pipeline.scoring.heads import Head
from knn_pipeline.text import listing
from knn_pipeline.types import Precision, Span, TextInput, option_name

EDITS = 5
_TYPICAL_SHARE = 0.5


def what_if(
    explainer: Explainer,
    one: TextInput,
    *,
    remove: str | None = None,
    add: str | None = None,
    label_set: str | None = None,
    precision: Precision = "exact",
    **targeting: Any,
) -> WhatIf:
    """Drop the passages that hold `remove`, put stored passages of `add` in their place or at the end, and predict."""
    if remove is None and add is None:
        asked = ["Name a reason to take out with ", option_name("remove"), ", or one to put in with "]
        raise KnnPipelineError([*asked, option_name("add"), "."])
    contents, head = explainer.contents, explainer.encoder.head
    chosen = contents.choose_one(label_set, [name for name in (remove, add) if name is not None])
    removed, added = (None if name is None else reason_id(chosen, name) for name in (remove, add))
    ran = explainer.run(
        [one], options_of(PipelineOptions, {"label_sets": chosen.name, "precision": precision} | targeting)
    )
    encoded, weighing = ran.encoded, explainer.weighing(chosen, ran)
    assert weighing is not None
    seen, spans = weighing.ablation.cut.inputs[0], weighing.ablation.cut.spans[0]
    if not spans:
        raise KnnPipelineError("Expected a text to edit, and got an empty one.")
    gone = [] if removed is None else _holding(chosen, weighing, removed)
    changes = dict.fromkeys(gone, "")
    if added is None:
        edits = [replaced(seen, spans, changes)]
    else:
        # With nothing to replace, the new passage follows the last one, unless the model would not read that far.
        place = gone[0] if gone else 0 if encoded.truncated[0] else len(spans) - 1
        kept = "" if gone else spans[place].of(seen)
        edits = [
            replaced(seen, spans, changes | {place: f"{kept and as_sentence(kept, opened=False)} {new}".strip()})
            for new in _examples(contents, chosen, weighing, added, place)
        ]
    after = explainer.encoder.looking_for(targeting.get("target")).predict(edits, precision=precision)
    each = _scores(after, head)
    names = dict.fromkeys(name for row in each for name in row)
    fixed = options_of(Targeting, targeting | {"target": ran.targets.labels[0], "answer": None})
    targets = Targets.of(explainer.encoder, edits, after, fixed)
    return {
        "target": ran.targets.described(0),
        "before": _scores(encoded, head)[0],
        "after": {name: sum(row.get(name, 0.0) for row in each) / len(each) for name in names},
        "edits": [
            {"text": edit.text, "text_pair": edit.text_pair, "scores": row, "target": targets.described(i)}
            for i, (edit, row) in enumerate(zip(edits, each, strict=True))
        ],
    }


def _scores(encoded: Encoded, head: Head) -> list[dict[str, float]]:
    if encoded.logits is None:
        return [{answer: score} for answer, score in zip(encoded.labels or (), encoded.scores or (), strict=True)]
    return [dict(zip(head.names, row, strict=True)) for row in head.scores(encoded.logits).tolist()]


def reason_id(label_set: LabelSet, name: object) -> int:
    reasons = [label for label in label_set.labels.names if label != label_set.null_label]
    if isinstance(name, str) and name in reasons:
        return label_set.labels.names.index(name)
    nearest = difflib.get_close_matches(str(name), reasons, n=12, cutoff=0)
    kind = "the null label, which stands for having no reason" if name == label_set.null_label else "unknown"
    raise KnnPipelineError(
        f"Expected one of the reasons of {label_set.name!r}, such as {listing(nearest)}, but {name!r:.80} is {kind}."
    )


def _holding(label_set: LabelSet, weighing: Weighing, reason: int) -> list[int]:
    """The reason's passages, in the text's order."""
    votes, names = weighing.votes.probabilities, label_set.labels.names
    if votes[:, reason].max() < LEAST_VOTE:
        held = [names[c] for c in np.flatnonzero(votes.max(axis=0) >= LEAST_VOTE) if c != weighing.null]
        advice = (
            f"It seems to hold {listing(held)}: remove one of those" if held else "It seems to hold no reason: add one"
        )
        raise KnnPipelineError(
            f"The text does not hold the reason {names[reason]!r}, so none can be removed. {advice}."
        )
    return sorted(weighing.holding(0, reason))


def _examples(
    contents: DatastoreContents, label_set: LabelSet, weighing: Weighing, reason: int, place: int
) -> list[str]:
    """Of the stored passages that are typical of the reason, those nearest in topic to the passage at `place`."""
    labels, stored = label_set.labels, weighing.votes.stored
    shares = np.where(labels.ids[stored.rows] == reason, stored.shares, 0).sum(axis=1)
    shares[stored.encoded.spans[:, 0] != weighing.ablation.cut.spans[0][place].field] /= 2
    having = np.flatnonzero(shares >= 0.75 * shares.max())
    closeness = stored.closeness(stored.encoded.keys[having])[:, reason]
    typical = having[np.argsort(-closeness, kind="stable")[: max(EDITS, int(_TYPICAL_SHARE * len(having)))]]
    rows, spans = stored.rows[typical], stored.encoded.spans[typical]
    # Of the model's own layers the lowest knows the topic. Higher ones would favour the tone of the removed passage.
    topic = slice(next((whiten.matrix.shape[1] for whiten in stored.encoded.whitening.values()), None))
    search = ExactSearch(Keys([stored.encoded.keys[typical, topic]]))
    nearest = search.search(weighing.votes.keys[place : place + 1, topic], 2 * EDITS).rows[0]
    nearest = nearest[nearest >= 0]
    texts = (
        Span(*span).of(row) or row.text
        for span, row in zip(spans[nearest].tolist(), contents.rows.inputs(rows[nearest]), strict=True)
    )
    return list(dict.fromkeys(as_sentence(text.strip()) for text in texts))[:EDITS]
