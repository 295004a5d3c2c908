"""A datastore joined to its model. `Explainer.explain` runs the model, and then lets the stored rows vote."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.cutting import part_read, split
from knn_pipeline.datastore.building.fitting import PROBE_ROWS
from knn_pipeline.datastore.search.identity import RowIdentity, text_hashes
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.store import Datastore, as_datastore, encoder_for
from knn_pipeline.datastore.voting import passage_votes as passage_vote
from knn_pipeline.datastore.voting.against import opposed_reasons
from knn_pipeline.datastore.voting.row_votes import Votes, vote
from knn_pipeline.explaining.ablation import Ablation, CutInputs, Run, ablate, word_effects
from knn_pipeline.explaining.describing import describe
from knn_pipeline.explaining.describing import describe_neighbors as describe_neighbors
from knn_pipeline.explaining.predictions import predictions
from knn_pipeline.explaining.results import FIELDS, Explanation, Word
from knn_pipeline.explaining.results import Result as Result
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.models.interface import Encoded, Encoder
from knn_pipeline.options import Location, PipelineOptions
from knn_pipeline.types import (
    DeviceLike,
    ModelLike,
    Precision,
    Representation,
    Span,
    TextInput,
    TokenizerLike,
    check_choice,
)

WINDOW = 1_024


@dataclass(frozen=True, eq=False)
class ModelPass:
    """What the model made of some inputs, before any stored row votes. There is no `ablation` without effects."""

    contents: DatastoreContents
    label_sets: Sequence[LabelSet]
    inputs: Sequence[TextInput]
    encoded: Encoded
    ablation: Ablation | None


class Explainer:
    """Safe to share between threads. It follows its datastore as that grows or is tuned."""

    def __init__(self, store: Datastore, encoder: Encoder) -> None:
        self.store, self.encoder = store, encoder
        self._fast_becomes: dict[tuple[Representation, ...], Precision] = {}

    @staticmethod
    def open(
        datastore: "Explainer | Datastore | Location",
        *,
        model: "ModelLike | None" = None,
        tokenizer: TokenizerLike = None,
        device: DeviceLike = None,
    ) -> "Explainer":
        """With the datastore's own model, or with `model` if that is the same one."""
        if isinstance(datastore, Explainer):
            return datastore
        store = as_datastore(datastore)
        return Explainer(store, encoder_for(store, model=model, tokenizer=tokenizer, device=device))

    @property
    def contents(self) -> DatastoreContents:
        return self.store.contents

    def explain(
        self, inputs: Sequence[TextInput], options: PipelineOptions, *, leave_out: RowIdentity | None = None
    ) -> list[Result]:
        """The pipeline's result for each input. Pass about `WINDOW` inputs at a time.

        Args:
            leave_out: The inputs' identities, to leave out stored rows that are their near-copies or of their group.
        """
        self.contents.choose(options["label_sets"])
        return self.results(self.run(inputs, options), options, leave_out=leave_out) if inputs else []

    def run(
        self, inputs: Sequence[TextInput], options: PipelineOptions, *, also: Sequence[Representation] = ()
    ) -> ModelPass:
        """Run the model on the inputs and on their passages. It `also` gives the inputs' vectors at these places."""
        contents = self.contents
        label_sets = contents.choose(options["label_sets"])
        run = self._runner(label_sets, options["precision"], options["batch_size"])
        weighs = options["evidence"] != "none" and self.encoder.head.kind != "generation"
        encoded = run(inputs, sorted({*_representations(label_sets, passages=weighs), *also}))
        ablation = self._ablate(contents, inputs, encoded, label_sets, run) if weighs else None
        return ModelPass(contents, label_sets, inputs, encoded, ablation)

    def weighing(self, label_set: LabelSet, ran: ModelPass, *, leave_out: RowIdentity | None = None) -> Weighing | None:
        """One label set's effects and presences, if the pass measured effects."""
        return (
            None if ran.ablation is None else self._weigh(ran.contents, label_set, ran.ablation, ran.encoded, leave_out)
        )

    def results(
        self, ran: ModelPass, options: PipelineOptions, *, leave_out: RowIdentity | None = None
    ) -> list[Result]:
        """The pipeline's result for each input of a pass."""
        contents, label_sets, inputs = ran.contents, ran.label_sets, ran.inputs
        encoded, ablation = ran.encoded, ran.ablation
        head, run = self.encoder.head, self._runner(label_sets, options["precision"], options["batch_size"])
        explanations: dict[str, list[Explanation]] = {}
        for label_set in label_sets:
            votes = self.vote(
                label_set, encoded, leave_out=leave_out, k=options["k"], temperature=options["temperature"]
            )
            weighing = self.weighing(label_set, ran, leave_out=leave_out)
            if weighing is None:
                top = votes.probabilities.argmax(axis=1)
                against = self._opposed(contents, label_set, encoded)[np.arange(len(top)), top]
            else:
                against = weighing.against
            explanations[label_set.name] = describe(
                contents, label_set, votes, weighing, against=against, texts=text_hashes(inputs), options=options
            )
        words = word_effects(ablation, encoded, head, run) if ablation and options["evidence"] == "words" else None

        said = predictions(encoded, head, top_k=options["top_k"], function_to_apply=options["function_to_apply"])
        return [
            {
                **said[i],
                "truncated": bool(encoded.truncated[i]),
                "words": None if words is None else [_word(*word) for word in words[i]],
                "explanations": {name: per_input[i] for name, per_input in explanations.items()},
            }
            for i in range(len(inputs))
        ]

    def encode(
        self,
        inputs: Sequence[TextInput],
        label_sets: Sequence[LabelSet],
        *,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> Encoded:
        """One forward pass gives the predictions, and every vector that `vote` and `weigh` need."""
        return self._runner(label_sets, precision, batch_size)(inputs, _representations(label_sets, passages=True))

    def vote(
        self,
        label_set: LabelSet,
        encoded: Encoded,
        *,
        leave_out: RowIdentity | None = None,
        k: int | None = None,
        temperature: float | None = None,
    ) -> Votes:
        """The vote of whole stored rows on the whole inputs."""
        keys = label_set.index.keys_of(encoded.vectors)
        return vote(label_set, keys, leave_out=leave_out, k=k, temperature=temperature, device=self.encoder.device)

    def weigh(
        self,
        inputs: Sequence[TextInput],
        encoded: Encoded,
        label_sets: Sequence[LabelSet],
        *,
        leave_out: RowIdentity | None = None,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> dict[str, Weighing]:
        """Each label set's effects and presences, for inputs that `encode` has encoded for these label sets."""
        contents = self.contents
        ablation = self._ablate(contents, inputs, encoded, label_sets, self._runner(label_sets, precision, batch_size))
        return {one.name: self._weigh(contents, one, ablation, encoded, leave_out) for one in label_sets}

    def _ablate(
        self,
        contents: DatastoreContents,
        inputs: Sequence[TextInput],
        encoded: Encoded,
        label_sets: Sequence[LabelSet],
        run: Run,
    ) -> Ablation:
        seen, unread = list(inputs), [list[Span]() for _ in inputs]
        long = np.flatnonzero(encoded.truncated).tolist()
        for i, read in zip(
            long, self.encoder.characters_read([inputs[i] for i in long]).tolist() if long else (), strict=True
        ):
            seen[i] = part_read(inputs[i], read)
            ends = (Span(field, read[field], len(text)) for field, text in enumerate(inputs[i]) if text)
            unread[i] = [span for span in ends if span.of(inputs[i]).strip()]
        at_commas = passage_vote.cuts_at_commas(contents)
        cut = CutInputs(seen, [split(one, at_commas=at_commas) for one in seen], unread)
        wanted = sorted({name for one in label_sets for name in passage_vote.representations_of(one)})
        return ablate(cut, encoded, self.encoder.head, wanted, run)

    def _weigh(
        self,
        contents: DatastoreContents,
        label_set: LabelSet,
        ablation: Ablation,
        encoded: Encoded,
        leave_out: RowIdentity | None,
    ) -> Weighing:
        owners, count = ablation.cut.owners, len(ablation.cut.inputs)
        votes = passage_vote.vote_on_passages(
            label_set,
            ablation.vectors,
            leave_out=None if leave_out is None else leave_out[owners],
            device=self.encoder.device,
        )
        whole = self.vote(label_set, encoded, leave_out=leave_out) if passage_vote.needs_whole_vote(label_set) else None
        return Weighing(
            ablation=ablation,
            votes=votes,
            presence=passage_vote.presence_of(label_set, votes, owners, whole, count),
            null=passage_vote.null_of(label_set),
            opposed=self._opposed(contents, label_set, encoded),
            beats_chance=bool(passage_vote.presence_model(label_set).slopes.any()),
        )

    def _opposed(self, contents: DatastoreContents, label_set: LabelSet, encoded: Encoded) -> NDArray[np.bool_]:
        return opposed_reasons(label_set, contents.rows.answers, self.encoder.head.predictions(encoded).names)

    def _runner(self, label_sets: Sequence[LabelSet], precision: Precision, batch_size: int | None) -> Run:
        """Runs the model. `"fast"` is kept only if it keeps the neighbours of some stored rows."""
        if check_choice("precision", precision, Precision) == "fast":
            representations = _representations(label_sets, passages=False)
            if representations not in self._fast_becomes:
                rows = self.contents.rows
                probe = rows.inputs(rows.spread(PROBE_ROWS))
                self._fast_becomes[representations] = self.encoder.resolve_precision("fast", probe, representations)
            precision = self._fast_becomes[representations]
        return lambda inputs, wanted: self.encoder.encode(inputs, wanted, precision=precision, batch_size=batch_size)


def _representations(label_sets: Iterable[LabelSet], *, passages: bool) -> tuple[Representation, ...]:
    wanted = set[Representation]()
    for label_set in label_sets:
        wanted.update(label_set.index.representations, passage_vote.representations_of(label_set) if passages else ())
    return tuple(sorted(wanted))


def _word(span: Span, effect: float) -> Word:
    return {"field": FIELDS[span.field], "start": span.start, "end": span.end, "effect": effect}
