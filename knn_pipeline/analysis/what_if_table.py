"""`what_if_table`: how far a model depends on a reason, by editing it into or out of every row of a table.

Any edit changes some predictions. So each row also gets a control edit of like size that has nothing of the reason.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Unpack

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import betainc

from knn_pipeline.analysis.report.examples import excerpt
from knn_pipeline.analysis.results import Estimate, Record, design_effect, share
from knn_pipeline.analysis.stream import Batch, TableStream, open_explainer, read_all
from knn_pipeline.cutting import as_sentence, replaced
from knn_pipeline.datastore.building.passages import voters_of
from knn_pipeline.datastore.building.sources import TableBatch, columns_of
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.what_if import reason_id
from knn_pipeline.options import Location, WhatIfTableOptions, with_options
from knn_pipeline.scoring.heads import default_tolerance
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.types import Span, TextInput

LEVEL = 0.05
LEAST_EXCESS = 0.01
# Rows that get the same passage count as one in the test, so with fewer no reason could ever matter.
FEWEST = 6
_MOST_PASSAGES, _TRIALS, _EXAMPLES = 200, 12, 10


class ChangedRow(Record):
    """A row whose prediction changed from `before` to `after`. `row` is where it stands in its table."""

    row: int
    text: str
    edited: str
    before: str
    after: str


class TableWhatIf(Record):
    """What an edit of every row does to the predictions.

    Attributes:
        rows: Those that were edited. With `remove`, `skipped` rows lack the reason or have no other passage.
        changed: The share of the edited rows whose prediction changed, and `control` that for the control edits.
        control_reason: The reason whose passages the control adds, where the datastore has too few of no reason.
        matters: Whether `changed` exceeds `control` by a point or more, with a one-sided `p_value` of at most 0.05.
        score_changes: The mean change of each output's score.
    """

    kind: Literal["what-if"] = "what-if"
    data: str
    add: str | None
    remove: str | None
    rows: int
    skipped: int
    changed: Estimate
    control: Estimate
    control_reason: str | None
    p_value: float
    matters: bool
    score_changes: dict[str, float]
    examples: list[ChangedRow]


class _Passage(NamedTuple):
    field: int
    text: str


@with_options
def what_if_table(
    data: Data, *, datastore: Datastore | Location | Explainer, **options: Unpack[WhatIfTableOptions]
) -> TableWhatIf:
    """Add a reason to every row, or remove it, or do both, and count the predictions that change beside a control.

    Raises:
        DataError: The datastore has too few passages to add, or the table too few rows to edit, for a test.
    """
    add, remove = options["add"], options["remove"]
    if add is None and remove is None:
        raise KnnPipelineError("Name a reason to take out or to put in.", "Pass remove= (--remove) or add= (--add).")
    writer = None if options["output"] is None else TableWriter(options["output"], overwrite=options["overwrite"])
    explainer = open_explainer(datastore, options)
    contents = explainer.contents
    label_set = contents.choose_one(options["label_set"], [name for name in (remove, add) if name is not None])
    removed, added = (None if name is None else reason_id(label_set, name) for name in (remove, add))
    table = read_all(data, *columns_of(options, contents.info.columns))
    most = min(options["max_rows"] or len(table.inputs), len(table.inputs))
    settings = {**options, "label_sets": [label_set.name], "evidence": "none" if remove is None else "passages"}
    stream = TableStream(table, explainer, settings)
    additions, control_reason = list[tuple[_Passage, _Passage]](), None
    if added is not None:
        additions, control_reason = _additions(stream, label_set, added, table.inputs, options["seed"])

    edited, examples = dict[int, TextInput](), list[ChangedRow]()
    outcomes, shifts, tolerance = list[tuple[bool, bool]](), np.zeros(len(stream.encoder.head.names)), None
    for batch in stream.shuffled(most):
        if not (edits := list(_edits(batch, removed, additions, first=len(edited)))):
            continue
        rows, *texts = zip(*edits, strict=True)
        real, control = (stream.encoder.predict(one, precision=options["precision"]) for one in texts)
        after, before = stream.predictions(real), [batch.predictions.answers[i] for i in rows]
        if tolerance is None and stream.head.kind == "regression":
            tolerance = default_tolerance(batch.predictions.answers)
        changed = after.errors(before, tolerance) == 1
        outcomes += zip(changed, stream.predictions(control).errors(before, tolerance) == 1, strict=True)
        edited |= {int(batch.places[i]): one for i, one in zip(rows, texts[0], strict=True)}
        if real.logits is not None and batch.encoded.logits is not None:
            scores = stream.encoder.head.scores
            shifts += (scores(real.logits) - scores(batch.encoded.logits[list(rows)])).sum(axis=0)
        examples += [
            ChangedRow(
                row=batch.rows[rows[j]],
                text=_shown(batch.inputs[rows[j]]),
                edited=_shown(texts[0][j]),
                before=batch.predictions.names[rows[j]],
                after=after.names[j],
            )
            for j in np.flatnonzero(changed)[: _EXAMPLES - len(examples)].tolist()
        ]
    if len(edited) < FEWEST:
        which = "" if remove is None else f" in which {remove!r} is stated beside some other passage"
        advice = "Give a larger table" + ("" if remove is None else ", or put the reason in with add= (--add) alone")
        raise DataError(f"Expected {FEWEST} or more rows{which}, but {stream.name} has {len(edited)}.", f"{advice}.")

    # Near-copies change together, and so do rows that get the same passage.
    units = [table.identity.units[list(edited)]]
    for passages in zip(*additions, strict=True):
        units.append(np.resize([passages.index(one) for one in passages], len(edited)))
    flips, controls = np.array(outcomes, np.float64).T
    p_value = _p_value(flips - controls, units)
    if writer is not None:
        edit = ", ".join(f"{how} {reason}" for how, reason in (("remove", remove), ("add", add)) if reason is not None)
        _write(writer, table, edited, stream.columns, edit)
    return TableWhatIf(
        data=stream.name,
        add=add,
        remove=remove,
        rows=len(edited),
        skipped=most - len(edited),
        changed=_share(flips, units),
        control=_share(controls, units),
        control_reason=control_reason,
        p_value=p_value,
        matters=p_value <= LEVEL and flips.mean() - controls.mean() >= LEAST_EXCESS,
        score_changes=dict(zip(stream.encoder.head.names, (shifts / len(edited)).tolist(), strict=True)),
        examples=examples,
    )


def _edits(
    batch: Batch, removed: int | None, additions: Sequence[tuple[_Passage, _Passage]], first: int
) -> Iterator[tuple[int, TextInput, TextInput]]:
    """Each input that can be edited, with its edit and its control. `first` counts the edits of earlier batches."""
    weighing, number = None if removed is None else batch.reasons[0].weighing, first
    for i, one in enumerate(batch.inputs):
        new = list(additions[number % len(additions)]) if additions else []
        if weighing is None:
            # A passage takes turns at the start and at the end, unless the model would not read that far.
            in_front = bool(batch.encoded.truncated[i] or (number + number // _MOST_PASSAGES) % 2)
            real, control = (_joined(one, passage, in_front) for passage in new)
        else:
            cut = weighing.ablation.cut
            reasons, spans = weighing.passage_reasons[cut.places(i)], cut.spans[i]
            gone, others = np.flatnonzero(reasons == removed).tolist(), np.flatnonzero(reasons != removed).tolist()
            if not (gone and others):
                continue
            sizes = np.array([span.end - span.start for span in spans])
            others.sort(key=lambda j: (reasons[j] >= 0, abs(sizes[j] - sizes[gone].mean())))
            # The unread end of a long text counts as a passage here, so that it is kept.
            spans = [*spans, *cut.unread[i]]
            real, control = (
                replaced(one, spans, dict.fromkeys(places, "") | {places[0]: new[side].text if new else ""})
                for side, places in enumerate((gone, others[: len(gone)]))
            )
        number += 1
        yield i, real, control


def _joined(one: TextInput, passage: _Passage, in_front: bool) -> TextInput:
    field = passage.field if one[passage.field] else 0
    text = (one[field] or "").strip()
    parts = (passage.text, text) if in_front else (as_sentence(text, opened=False), passage.text)
    return one._replace(**{one._fields[field]: " ".join(parts)})


def _additions(
    stream: TableStream, label_set: LabelSet, reason: int, inputs: Sequence[TextInput], seed: int
) -> tuple[list[tuple[_Passage, _Passage]], str | None]:
    """Stored passages of the reason, each with a control passage of about its length, and the controls' reason.

    The control has passages of no reason or, failing that, of the other reason that moves the model least.
    """
    assert stream.explainer is not None
    names, by_reason = label_set.labels.names, _stored_passages(stream.explainer.contents, label_set, seed)
    own, control = by_reason.pop(reason, []), -1
    usable = {label: passages for label, passages in by_reason.items() if len(passages) >= FEWEST}
    if len(own) < FEWEST or not usable:
        raise DataError(
            f"Expected {FEWEST} or more stored passages of {names[reason]!r} to add, and as many of no reason or of "
            f"another for the control, but there are {len(own)} and {max(map(len, by_reason.values()), default=0)}.",
            "Add rows to the datastore with `knn-explain add`.",
        )
    if control not in usable:
        tried = [inputs[i] for i in np.random.default_rng(seed).integers(len(inputs), size=_TRIALS)]

        def scores(texts: Sequence[TextInput]) -> Floats:
            found = stream.encoder.predict(texts)
            return np.array(found.scores) if found.logits is None else stream.encoder.head.scores(found.logits)

        def moved(label: int) -> float:
            edits = [_joined(one, usable[label][i % len(usable[label])], True) for i, one in enumerate(tried)]
            return float(np.abs(scores(edits) - before).sum())

        before = scores(tried)
        control = min(usable, key=moved)
    pool = usable[control] * -(-len(own) // len(usable[control]))
    sizes = [np.log([len(one.text) for one in side]) for side in (own, pool)]
    nearest = linear_sum_assignment(np.subtract.outer(*sizes) ** 2)[1]
    return [(one, pool[j]) for one, j in zip(own, nearest, strict=True)], None if control < 0 else names[control]


def _stored_passages(contents: DatastoreContents, label_set: LabelSet, seed: int) -> dict[int, list[_Passage]]:
    """A sample of the distinct passages that clearly hold each reason, and under −1 of those that hold none."""
    stored, found = voters_of(contents, label_set), {}
    likeliest = stored.labels.ids[stored.rows, stored.shares.argmax(axis=1)]
    is_clear = (stored.shares.max(axis=1) >= 0.5) | (is_empty := stored.shares.sum(axis=1) <= 0.1)
    reasons = np.where(is_empty | (likeliest == label_set.null), -1, likeliest)
    for reason in np.unique(reasons[is_clear]).tolist():
        places = np.random.default_rng(seed).permutation(np.flatnonzero(is_clear & (reasons == reason)))
        places = places[:_MOST_PASSAGES]
        rows = zip(stored.encoded.spans[places].tolist(), contents.rows.inputs(stored.rows[places]), strict=True)
        passages = (_Passage(span[0], as_sentence((Span(*span).of(row) or row.text).strip())) for span, row in rows)
        found[reason] = list(dict.fromkeys(passages))
    return found


def _p_value(steps: Floats, units: Sequence[Ids]) -> float:
    """McNemar's exact test, one-sided, with the counts scaled down to what independent rows would tell."""
    factor = max(design_effect(steps, one) for one in units)
    more, fewer = (steps > 0).sum() / factor, (steps < 0).sum() / factor
    return float(betainc(more, fewer + 1, 0.5)) if more else 1.0


def _share(changed: Floats, units: Sequence[Ids]) -> Estimate:
    return share(changed.sum(), len(changed), max(design_effect(changed - changed.mean(), one) for one in units))


def _shown(one: TextInput) -> str:
    return " ‖ ".join(excerpt(text) for text in one if text)


def _write(writer: TableWriter, table: TableBatch, edited: dict[int, TextInput], columns: Columns, edit: str) -> None:
    """The edited rows in the table's order. Their other cells, the gold label among them, stay as they were."""
    places = sorted(edited)
    cells = {name: table.table.values(name) for name in table.table.column_names}
    rows = {name: [column[table.positions[place]] for place in places] for name, column in cells.items()}
    for field, (name, usual) in enumerate(zip((columns.text, columns.text_pair), TextInput._fields, strict=True)):
        if name:
            rows[table.table.resolve(name if table.table.has(name) else usual)] = [edited[at][field] for at in places]
    rows["knn_edit"] = [edit] * len(places)
    with writer:
        writer.write([dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)])
