"""Runs the tests of labels, for the datastore and for the controls that key its rows in another way."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.importance import Importance, Occlusions, measure_importance
from knn_pipeline.analysis.audit.readers import TFIDF_TERMS, ModelOutputs, ModelReader, TfidfReader, changed
from knn_pipeline.analysis.audit.robustness import DRAWS, Damage, Robustness, measure_robustness
from knn_pipeline.analysis.audit.settings import AuditSettings
from knn_pipeline.analysis.audit.tokens import Noise, PaddedTokens, Ranking, occlude, random_scores
from knn_pipeline.analysis.audit.verdicts import Bootstrap
from knn_pipeline.analysis.audit.voting import Labelling, Voter
from knn_pipeline.datastore.search.keys import Vectors, joined_vectors
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.variants import Vocabulary, with_random_weights
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.types import Representation

logger = logging.getLogger(__name__)

_LABELLINGS: tuple[Labelling, ...] = ("true", "shuffled")


DESCRIPTIONS = {
    "shuffled_labels": "Shuffled labels: the same neighbours, with the stored rows' labels dealt out at random.",
    "stored_sample": "Stored sample: this datastore, cut down to the rows that the other controls search.",
    "random_weights": "Random weights: keys from the same architecture, untrained.",
    "base_model": "Base model: keys from the checkpoint before fine-tuning.",
    "tfidf": f"TF-IDF: keys from the counts of the {TFIDF_TERMS:,} commonest tokens, with no model.",
}


class PerturbedInputs:
    """The inputs as one reader sees them: clean, with noise, and with tokens hidden. All label sets share these passes.

    Args:
        predictor: The passes of the audited model, if this reader is a control.
    """

    def __init__(
        self,
        reader: ModelReader | TfidfReader,
        tokens: PaddedTokens,
        options: AuditSettings,
        predictor: "PerturbedInputs | None" = None,
    ) -> None:
        self.reader, self.tokens, self.options = reader, tokens, options
        self.predictor: PerturbedInputs = predictor or self
        assert isinstance(self.predictor.reader, ModelReader)
        self.model: ModelReader = self.predictor.reader
        self.vocabulary = Vocabulary.of(self.model.encoder)

    @cached_property
    def scores(self) -> dict[Ranking, NDArray[np.float32]]:
        if self.predictor is not self:
            return self.predictor.scores
        scores = self.model.prediction_scores(self.tokens)
        return {"prediction": scores, "random": random_scores(self.tokens, self.options.seed)}

    @cached_property
    def clean(self) -> ModelOutputs:
        return self._read(self.tokens)

    @cached_property
    def noisy(self) -> list[ModelOutputs]:
        """`DRAWS` passes at each level. Every model gets the same draws, scaled to its own embeddings."""
        reader = self.reader
        assert isinstance(reader, ModelReader)
        noises = [
            Noise(level * reader.rms, (self.options.seed, i, draw))
            for i, level in enumerate(self.options.noise_levels)
            for draw in range(DRAWS)
        ]
        if self.predictor is self:
            return [reader.read(self.tokens, noise) for noise in noises]
        pairs = zip(self.predictor.noisy, noises, strict=True)
        return [ModelOutputs(audited.outputs, reader.vectors(self.tokens, noise)) for audited, noise in pairs]

    @cached_property
    def occluded(self) -> dict[Ranking, list[ModelOutputs]]:
        return {ranking: self.without(scores) for ranking, scores in self.scores.items()}

    def without(self, scores: NDArray[np.float32]) -> list[ModelOutputs]:
        """The outputs with the top tokens hidden, at each ratio."""
        return [self._read(occlude(self.tokens, scores, ratio, self.vocabulary)) for ratio in self.options.ratios]

    def _read(self, tokens: PaddedTokens) -> ModelOutputs:
        """This reader's vectors, with the audited model's outputs."""
        if self.predictor is self:
            return self.model.read(tokens)
        return ModelOutputs(self.model.outputs(tokens), self.reader.vectors(tokens))


@dataclass(frozen=True, kw_only=True)
class LabelResults:
    """Both tests by labelling. Those with true labels are judged against those with shuffled ones."""

    robustness: dict[Labelling, Robustness] = field(default_factory=dict)
    importance: dict[Labelling, Importance] = field(default_factory=dict)
    scores: dict[Ranking, NDArray[np.float32]] = field(default_factory=dict)


class LabelTests:
    """The tests with noise and with hidden tokens, for one voter on one reader's vectors."""

    def __init__(self, passes: PerturbedInputs, representations: Sequence[Representation], voter: Voter) -> None:
        self._passes, self._representations, self.voter = passes, representations, voter
        self.found = voter.find(self._keys(passes.clean))
        self.top = {labelling: voter.vote(self.found, labelling).argmax(axis=1) for labelling in _LABELLINGS}

    def run(self, bootstrap: Bootstrap) -> LabelResults:
        passes, evidence = self._passes, self._evidence()

        def importance(labelling: Labelling) -> Importance:
            return measure_importance(
                evidence[labelling],
                evidence["shuffled"],
                tokens=passes.tokens,
                ratios=passes.options.ratios,
                bootstrap=bootstrap,
                judged=labelling == "true",
            )

        return LabelResults(
            robustness=self._robustness(bootstrap),
            importance={labelling: importance(labelling) for labelling in _LABELLINGS},
            scores=dict(evidence["true"].scores),
        )

    def _keys(self, reading: ModelOutputs) -> Vectors:
        return joined_vectors(reading.vectors, self._representations)

    def _robustness(self, bootstrap: Bootstrap) -> dict[Labelling, Robustness]:
        if not isinstance(self._passes.reader, ModelReader):
            return {}
        levels = self._passes.options.noise_levels
        shape = (len(levels), DRAWS, -1)
        by_level = {
            labelling: Damage(damage.prediction.reshape(shape), damage.explanation.reshape(shape))
            for labelling, damage in self._damage(self._passes.noisy).items()
        }
        return {
            labelling: measure_robustness(
                damage,
                by_level["shuffled"],
                levels=levels,
                rms=self._passes.reader.rms,
                bootstrap=bootstrap,
                judged=labelling == "true",
            )
            for labelling, damage in by_level.items()
        }

    def _evidence(self) -> dict[Labelling, Occlusions]:
        passes, vectors = self._passes, self._keys(self._passes.clean)
        gradients = [self.voter.gradient(vectors, self.found, labelling) for labelling in _LABELLINGS]
        attributions = passes.reader.vector_scores(passes.tokens, self._representations, gradients)
        common = {ranking: self._damage(readings) for ranking, readings in passes.occluded.items()}
        return {
            labelling: Occlusions(
                scores={**passes.scores, "explanation": scores},
                damage={
                    "prediction": common["prediction"][labelling],
                    "explanation": self._damage(passes.without(scores))[labelling],
                    "random": common["random"][labelling],
                },
            )
            for labelling, scores in zip(_LABELLINGS, attributions, strict=True)
        }

    def _damage(self, readings: list[ModelOutputs]) -> dict[Labelling, Damage]:
        """Whether the prediction and the top label differ from the clean ones, (passes, inputs)."""
        head, clean = self._passes.model.encoder.head, self._passes.predictor.clean.outputs
        predictions = np.array([changed(head, clean, reading.outputs) for reading in readings])
        found = [self.voter.find(self._keys(reading)) for reading in readings]
        return {
            labelling: Damage(
                predictions, np.array([self.voter.vote(f, labelling).argmax(axis=1) != top for f in found], float)
            )
            for labelling, top in self.top.items()
        }


@dataclass(frozen=True)
class ControlKeys:
    """A control's passes over the inputs, and its keys for the sampled stored `rows`, which are in rising order."""

    name: str
    passes: PerturbedInputs
    rows: Ids
    keys: Mapping[Representation, Vectors]


def sample_stored(label_sets: Sequence[LabelSet], size: int, seed: int) -> dict[str, Ids]:
    """For each label set, `size` of its stored rows: the same ones, as far as they have its labels."""
    order = np.random.default_rng([seed, 5]).permutation(len(label_sets[0].labels.ids))
    return {s.name: np.sort(order[s.labels.ids[order, 0] >= 0][:size]) for s in label_sets}


def control_keys(
    contents: DatastoreContents,
    label_sets: Sequence[LabelSet],
    passes: PerturbedInputs,
    samples: Mapping[str, Ids],
    *,
    standard: bool,
    base: TransformersModel | None,
) -> Iterator[ControlKeys]:
    """The controls that search the rows of `samples`, one at a time to bound memory.

    The datastore's own keys for those rows come first, since the other controls are compared with them.
    """
    model, rows = passes.model, np.unique(np.concatenate(list(samples.values())))
    stored = contents.rows.inputs(rows)

    def encoded(name: str, encoder: TransformersModel) -> ControlKeys:
        logger.info("Encoding %d stored rows for the control %s", len(rows), name)
        reader = ModelReader(encoder, model.representations, model.batch_size, predicts=False)
        return ControlKeys(
            name, PerturbedInputs(reader, passes.tokens, passes.options, passes), rows, reader.encode(stored)
        )

    if any(len(samples[s.name]) < len(s.labels.labelled) for s in label_sets):
        keys = {name: part.take(rows) for s in label_sets for name, part in s.index.parts.items()}
        yield ControlKeys("stored_sample", passes, rows, keys)
    if base is not None:
        yield encoded("base_model", base)
    if standard:
        yield encoded("random_weights", with_random_weights(model.encoder, passes.options.seed))
        reader = TfidfReader(model.encoder, stored, model.representations)
        tfidf = PerturbedInputs(reader, passes.tokens, passes.options, passes)
        yield ControlKeys("tfidf", tfidf, rows, dict.fromkeys(model.representations, reader.keys))
