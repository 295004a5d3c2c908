"""A model joined to its datastore. `Explainer.explain` runs the model, and then lets the stored rows vote."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.cutting import part_read, split
from knn_pipeline.datastore.building.fitting import PROBE_ROWS
from knn_pipeline.datastore.building.passages import voters_of
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.passages import layer_keys, sentence_keys
from knn_pipeline.datastore.store import Datastore, as_datastore, embedder_for, encoder_for
from knn_pipeline.datastore.voting.against import opposed_reasons
from knn_pipeline.datastore.voting.passage_votes import vote_on_passages
from knn_pipeline.datastore.voting.row_votes import Votes, vote
from knn_pipeline.errors import DatastoreError
from knn_pipeline.explaining.ablation import SHORT, Ablation, CutInputs, ablate, foreseen, screen, word_effects
from knn_pipeline.explaining.describing import describe, describe_effects_of_passages, describe_word
from knn_pipeline.explaining.predictions import Targets, predictions
from knn_pipeline.explaining.results import Result
from knn_pipeline.explaining.weighing import Weighing
from knn_pipeline.models.interface import Embeddings, Encoded, Encoder, allowing_refusals
from knn_pipeline.models.sentence_encoder import OTHER_LANGUAGES
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.windows import reading
from knn_pipeline.options import Location, PipelineOptions, StoredModel
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.types import LongText, Precision, Representation, Span, TextInput

logger = logging.getLogger(__name__)

WINDOW = 1_024
_USUAL_PASSES = 1_000
_PASSAGES_FOR_LANGUAGE, _LETTERS_FOR_LANGUAGE = 20, 25
_NOISE_DEVIATIONS = 3 * 2**0.5  # An effect is the difference of two answers.


class ModelCalls:
    """The model, as one batch of inputs asks it about their passages. What `remember` has run is not run again."""

    def __init__(self, encoder: Encoder, targets: Targets, precision: Precision, batch_size: int | None) -> None:
        self._encoder, self._targets = encoder, targets
        self._options: dict[str, Any] = {"precision": precision, "batch_size": batch_size}
        self._known: dict[TextInput, tuple[Encoded, int]] = {}

    def remember(self, inputs: Sequence[TextInput], encoded: Encoded) -> None:
        self._known |= {one: (encoded, place) for place, one in enumerate(inputs) if any(one)}

    def log_odds(
        self, inputs: Sequence[TextInput], owners: Ids, keep: Sequence[Representation] | None = None
    ) -> Floats:
        """Each input's, for the target of its owner. With `keep`, its logits and those vectors are remembered."""
        generates, targets = self._encoder.head.kind == "generation", self._targets.outputs[owners]
        found, known = np.empty(len(inputs)), np.zeros(len(inputs), bool)
        with allowing_refusals(), np.errstate(invalid="ignore"):
            if keep is not None and (new := [one for one in dict.fromkeys(inputs) if one not in self._known]):
                self.remember(new, self._encoder.encode(new, keep, predict=not generates, **self._options))
            if not generates:
                known[:] = [one in self._known for one in inputs]
                found[known] = self._encoder.head.log_odds(self.logits(list(compress(inputs, known))), targets[known])
            if new := list(compress(inputs, ~known)):
                found[~known] = self._encoder.log_odds(new, targets[~known], **self._options)
        if refused := np.isnan(found).sum():
            logger.warning(
                "The model gave no answer for %d parts of texts. Effects that needed them are too small.", refused
            )
        return found

    def logits(self, inputs: Sequence[TextInput]) -> Vectors:
        rows = [part.logits[place] for part, place in map(self._known.__getitem__, inputs) if part.logits is not None]
        return np.array(rows, np.float32).reshape(len(inputs), len(self._encoder.head.names))

    def vectors(self, inputs: Sequence[TextInput], wanted: Representation) -> Vectors:
        rows = [part.vectors[wanted][place] for part, place in map(self._known.__getitem__, inputs)]
        return np.array(rows, np.float32).reshape(len(inputs), self._encoder.hidden_size)


@dataclass(frozen=True, eq=False)
class ModelPass:
    """What the model made of some inputs, before any stored row votes.

    Attributes:
        ablation: None without effects.
        passage_keys: By label set, the key of each passage of the ablation.
    """

    contents: DatastoreContents | None
    label_sets: Sequence[LabelSet]
    inputs: Sequence[TextInput]
    encoded: Encoded
    targets: Targets
    calls: ModelCalls
    ablation: Ablation | None
    passage_keys: Mapping[str, Vectors]


class Explainer:
    """Safe to share between threads. It follows its datastore as that grows or is tuned.

    Without a datastore it says how much each passage counts, and names no reason.
    """

    def __init__(self, store: Datastore | None, encoder: Encoder) -> None:
        self.datastore, self.encoder = store, encoder
        self._fast_becomes: dict[tuple[Representation, ...], Precision] = {}
        self._told_of_language = False

    @staticmethod
    def open(datastore: "Explainer | Datastore | Location", **options: Unpack[StoredModel]) -> "Explainer":
        """With the datastore's own model, or with `model` if that is the same one."""
        if isinstance(datastore, Explainer):
            return datastore
        store = as_datastore(datastore)
        return Explainer(store, encoder_for(store, **options))

    @property
    def store(self) -> Datastore:
        if self.datastore is None:
            raise DatastoreError("This needs reasons, and the model has none. Give a datastore (--datastore).")
        return self.datastore

    @property
    def contents(self) -> DatastoreContents:
        return self.store.contents

    def choose(self, names: Sequence[str] | None) -> list[LabelSet]:
        """These label sets, or all that there are."""
        return [] if self.datastore is None and not names else self.contents.choose(names)

    def reading(self, long_text: LongText | None, max_length: int | None) -> "Explainer":
        """The same, with a model that reads long texts in this way and this many tokens at once."""
        encoder, stored = self.encoder, self.encoder.max_length
        if long_text in (None, encoder.long_text) and max_length in (None, stored):
            return self
        encoder = reading(encoder, long_text, max_length)
        if self.datastore is not None and encoder.long_text == "truncate" and encoder.max_length != stored:
            logger.warning("Inputs are cut at %d tokens, but the stored rows were cut at %d.", max_length, stored)
        return Explainer(self.datastore, encoder)

    def explain(self, inputs: Sequence[TextInput], options: PipelineOptions) -> list[Result]:
        """The pipeline's result for each input. Pass about `WINDOW` inputs at a time."""
        return self.results(self.run(inputs, options), options) if inputs else []

    def run(
        self, inputs: Sequence[TextInput], options: PipelineOptions, *, also: Sequence[Representation] = ()
    ) -> ModelPass:
        """Run the model on the inputs and on their passages.

        Args:
            also: More places at which to keep the inputs' vectors.
        """
        contents = None if self.datastore is None else self.contents
        encoder = self.encoder.looking_for(options["target"])
        label_sets = self.choose(options["label_sets"])
        weighs = options["evidence"] != "none"
        stored = {one.name: voters_of(contents, one) for one in label_sets if weighs and contents}
        spaces = {name: one.encoded for name, one in stored.items()}
        of_passages = sorted({name for space in spaces.values() for name in space.whitening})
        precision, batch_size = self._precision(options["precision"], label_sets), options["batch_size"]

        wanted = sorted({*_representations(label_sets), *of_passages, *also})
        at_commas, ahead = contents is not None and contents.info.cut_at_commas, list[TextInput]()
        is_local_classifier = isinstance(encoder, TransformersModel) and encoder.head.names
        if weighs and len(inputs) == 1 and is_local_classifier and options["max_passes"] is None:
            ahead = foreseen(inputs[0], split(inputs[0], at_commas=at_commas))  # One batch is quicker than three.
        everything = encoder.encode([*inputs, *ahead], wanted, precision=precision, batch_size=batch_size)
        encoded = everything.take([0]) if ahead else everything
        targets = Targets.of(encoder, inputs, encoded, options)
        calls = ModelCalls(encoder, targets, precision, batch_size)
        if not weighs:
            return ModelPass(contents, label_sets, inputs, encoded, targets, calls, None, {})

        cut = _cut(encoder, inputs, encoded, at_commas, (options["max_passes"] or _USUAL_PASSES) - 1)
        calls.remember([*cut.inputs, *ahead], everything)
        cut, scores = screen(cut, partial(calls.log_odds, keep=of_passages))

        vectors: Embeddings = {name: calls.vectors(cut.alone, name) for name in of_passages}
        keys = {name: layer_keys(space.whitening, vectors) for name, space in spaces.items() if space.whitening}
        if by_sentence := spaces.keys() - keys.keys():
            keys |= dict.fromkeys(by_sentence, self._sentence_keys(cut, calls, precision))
        known, of_long = np.zeros(len(scores)), np.diff(cut.starts)[cut.owners] > SHORT
        for one in label_sets if of_long.any() else ():
            votes = vote_on_passages(one, stored[one.name], keys[one.name][of_long])
            known[of_long] = np.maximum(known[of_long], votes.presence.max(axis=1))
        ablation = ablate(cut, scores, known, calls.log_odds)
        is_noise = np.abs(ablation.effects) < _NOISE_DEVIATIONS * encoder.noise
        ablation = replace(ablation, effects=np.where(is_noise, 0.0, ablation.effects))
        return ModelPass(contents, label_sets, inputs, encoded, targets, calls, ablation, keys)

    def vote(self, label_set: LabelSet, encoded: Encoded, **options: Any) -> Votes:
        """The vote of whole stored rows on the whole inputs. The options are those of `row_votes.vote`."""
        return vote(label_set, label_set.index.keys_of(encoded.vectors), device=self.encoder.device, **options)

    def weighing(self, label_set: LabelSet, ran: ModelPass, *, leave_out: RowIdentity | None = None) -> Weighing | None:
        """One label set's effects, presences and answers, if the pass measured effects.

        Args:
            leave_out: The inputs' identities, to leave out stored rows that are their near-copies or of their group.
        """
        if ran.ablation is None or ran.contents is None:
            return None
        stored, keys = voters_of(ran.contents, label_set), ran.passage_keys[label_set.name]
        of_passages = None if leave_out is None else leave_out[ran.ablation.cut.owners]
        votes = vote_on_passages(label_set, stored, keys, leave_out=of_passages)
        return Weighing(ran.ablation, votes, label_set.null, self._opposed(label_set, ran), ran.targets)

    def results(self, ran: ModelPass, options: PipelineOptions) -> list[Result]:
        """The pipeline's result for each input of a pass."""
        encoded, ablation, head = ran.encoded, ran.ablation, self.encoder.head
        explanations = {}
        for one in ran.label_sets:
            assert ran.contents is not None
            votes = self.vote(one, encoded, k=options["k"], temperature=options["temperature"])
            weighing = self.weighing(one, ran)
            if weighing is None:
                top = votes.probabilities.argmax(axis=1)
                against = self._opposed(one, ran)[np.arange(len(top)), top] & ran.targets.predicted
            else:
                against = weighing.against
            explanations[one.name] = describe(
                ran.contents, one, votes, weighing, ran.inputs, ran.targets, encoded.truncated, against, options
            )
        words = None
        if ablation and options["evidence"] == "words":
            words = word_effects(ablation, ran.calls.log_odds, within_calls=options["max_passes"] is not None)
        said = predictions(encoded, head, top_k=options["top_k"], function_to_apply=options["function_to_apply"])
        return [
            {
                **said[i],
                "truncated": bool(encoded.truncated[i]),
                "target": ran.targets.described(i),
                "passages": None if ablation is None else describe_effects_of_passages(ablation, i),
                "words": None if words is None else [describe_word(*word) for word in words[i]],
                "explanations": {name: per_input[i] for name, per_input in explanations.items()},
            }
            for i in range(len(ran.inputs))
        ]

    def _sentence_keys(self, cut: CutInputs, calls: ModelCalls, precision: Precision) -> Vectors:
        embedder = embedder_for(self.store, self.encoder)
        assert embedder is not None
        fields = (span.field for spans in cut.spans for span in spans)
        texts = [one[field] or "" for one, field in zip(cut.alone, fields, strict=True)]
        sample = TextInput(" ".join(texts[:_PASSAGES_FOR_LANGUAGE]))
        if not self._told_of_language and len(sample.text) > _LETTERS_FOR_LANGUAGE and not embedder.can_read([sample]):
            self._told_of_language = True
            logger.warning(
                "%s cannot read these texts, and so finds no reason. %s", embedder.identity.id, OTHER_LANGUAGES
            )
        return sentence_keys(
            embedder.sentences(texts, precision), self.encoder.head.all_log_odds(calls.logits(cut.alone))
        )

    def _opposed(self, label_set: LabelSet, ran: ModelPass) -> NDArray[np.bool_]:
        assert ran.contents is not None
        said = self.encoder.predictions(ran.encoded).names
        return opposed_reasons(label_set, ran.contents, self.encoder, said, ran.targets.labels)

    def _precision(self, asked: Precision, label_sets: Sequence[LabelSet]) -> Precision:
        """`"fast"` is kept only if it keeps the neighbours of some stored rows."""
        if asked == "exact" or not label_sets:
            return asked
        if (representations := _representations(label_sets)) not in self._fast_becomes:
            rows = self.contents.rows
            probe = rows.inputs(rows.spread(PROBE_ROWS))
            self._fast_becomes[representations] = self.encoder.resolve_precision("fast", probe, representations)
        return self._fast_becomes[representations]


def _representations(label_sets: Iterable[LabelSet]) -> tuple[Representation, ...]:
    return tuple(sorted({name for label_set in label_sets for name in label_set.index.representations}))


def _cut(encoder: Encoder, inputs: Sequence[TextInput], encoded: Encoded, at_commas: bool, calls: int) -> CutInputs:
    seen, unread = list(inputs), [list[Span]() for _ in inputs]
    if long := np.flatnonzero(encoded.truncated).tolist():
        for i, read in zip(long, encoder.characters_read([inputs[i] for i in long]).tolist(), strict=True):
            seen[i] = part_read(inputs[i], read)
            ends = (Span(field, read[field], len(text)) for field, text in enumerate(inputs[i]) if text)
            unread[i] = [span for span in ends if span.of(inputs[i]).strip()]
    spans = [split(one, at_commas=at_commas) for one in seen]
    if encoder.head.kind == "generation" and encoder.is_language_model:
        # Of a context and a question, only the context is weighed. That is the text with more passages.
        fields = [int(2 * sum(span.field for span in own) > len(own)) for own in spans]
        spans = [[span for span in own if span.field == field] for own, field in zip(spans, fields, strict=True)]
    return CutInputs(seen, spans, unread, [calls] * len(inputs))
