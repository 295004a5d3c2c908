"""Runs the tests of labels, for the datastore and for the controls that key its rows in another way."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knn_pipeline.analysis.audit.importance import HeatMap, Importance, Occlusions, heat_maps, measure_importance
from knn_pipeline.analysis.audit.readers import TFIDF_TERMS, ModelReader, Reader, TfidfReader, changed
from knn_pipeline.analysis.audit.robustness import Damage, Robustness, measure_robustness
from knn_pipeline.analysis.audit.settings import AuditSettings
from knn_pipeline.analysis.audit.tokens import (
    NO_NOISE,
    RANKINGS,
    Noise,
    PaddedTokens,
    Ranking,
    noise_draws,
    occlude,
    random_scores,
    tokenize,
)
from knn_pipeline.analysis.audit.verdicts import Bootstrap
from knn_pipeline.analysis.audit.voting import Labelling, Voter
from knn_pipeline.datastore.search.keys import joined_vectors
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.variants import Vocabulary, with_random_weights
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation, TextInput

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
    """The audited model with its tokenized inputs, which all label sets and controls perturb in the same ways.

    A model that has no gradient at its token embeddings raises a `ModelError`.
    """

    def __init__(self, model: ModelReader, inputs: Sequence[TextInput], options: AuditSettings) -> None:
        self.model, self.options = model, options
        self.tokens, self.vocabulary = tokenize(model.encoder, inputs), Vocabulary.of(model.encoder)
        model.prediction_scores(self.tokens.select(np.arange(1)))

    @cached_property
    def scores(self) -> dict[Ranking, NDArray[np.float32]]:
        """The two rankings of the tokens that do not depend on an explanation."""
        scores = self.model.prediction_scores(self.tokens)
        return {"prediction": scores, "random": random_scores(self.tokens, self.options.seed)}

    def changed(self, tokens: PaddedTokens, noise: Noise) -> Floats:
        """(inputs,): 1 where the prediction for these tokens is no longer the clean one."""
        return changed(self.model.encoder.head, self.model.outputs(self.tokens), self.model.outputs(tokens, noise))


class LabelTests:
    """The tests with noise and with hidden tokens, for one voter on one reader's vectors.

    Those with true labels are judged against those with shuffled ones, which get no verdict themselves.
    """

    def __init__(
        self, inputs: PerturbedInputs, reader: Reader, representations: Sequence[Representation], voter: Voter
    ) -> None:
        self._inputs, self._reader, self._representations, self._voter = inputs, reader, representations, voter
        keys = joined_vectors(reader.vectors(inputs.tokens), representations)
        found = voter.find(keys)
        self._top = {labelling: voter.vote(found, labelling).argmax(axis=1) for labelling in _LABELLINGS}
        gradients = [voter.gradient(keys, found, labelling) for labelling in _LABELLINGS]
        shared = {ranking: self._occluded(scores) for ranking, scores in inputs.scores.items()}
        self._evidence: dict[Labelling, Occlusions] = {}
        attributions = reader.vector_scores(inputs.tokens, representations, gradients)
        for labelling, scores in zip(_LABELLINGS, attributions, strict=True):
            damage = shared | {"explanation": self._occluded(scores)}
            self._evidence[labelling] = Occlusions(
                scores=inputs.scores | {"explanation": scores}, damage={r: damage[r][labelling] for r in RANKINGS}
            )

    def robustness(self, labelling: Labelling, bootstrap: Bootstrap) -> Robustness | None:
        if not isinstance(self._reader, ModelReader):
            return None
        damage, levels, rms = self._noisy, self._inputs.options.noise_levels, self._reader.rms
        found = measure_robustness(damage[labelling], damage["shuffled"], levels=levels, rms=rms, bootstrap=bootstrap)
        return found if labelling == "true" else replace(found, verdict=None, control_correlation=None)

    def importance(self, labelling: Labelling, bootstrap: Bootstrap) -> Importance:
        evidence, shuffled = self._evidence[labelling], self._evidence["shuffled"]
        tokens, ratios = self._inputs.tokens, self._inputs.options.ratios
        found = measure_importance(evidence, shuffled, tokens=tokens, ratios=ratios, bootstrap=bootstrap)
        return found if labelling == "true" else replace(found, verdict=None)

    def heat_maps(self, outputs: Sequence[tuple[str, str]]) -> tuple[HeatMap, ...]:
        return heat_maps(self._evidence["true"].scores, self._inputs.tokens, self._inputs.vocabulary, outputs)

    @cached_property
    def _noisy(self) -> dict[Labelling, Damage]:
        draws = noise_draws(self._inputs.options)
        return _by_labelling([[self._changes(self._inputs.tokens, noise) for noise in level] for level in draws])

    def _occluded(self, scores: NDArray[np.float32]) -> dict[Labelling, Damage]:
        inputs = self._inputs
        hidden = (occlude(inputs.tokens, scores, ratio, inputs.vocabulary) for ratio in inputs.options.ratios)
        return _by_labelling([self._changes(tokens) for tokens in hidden])

    def _changes(self, tokens: PaddedTokens, noise: Noise = NO_NOISE) -> list[Floats]:
        """For each input, whether its prediction changed, and whether its top label did under each labelling."""
        # Vectors go first, since the audited model's pass for them yields its outputs too.
        found = self._voter.find(joined_vectors(self._reader.vectors(tokens, noise), self._representations))
        tops = [1.0 * (self._voter.vote(found, one).argmax(axis=1) != self._top[one]) for one in _LABELLINGS]
        return [self._inputs.changed(tokens, noise), *tops]


def _by_labelling(changes: ArrayLike) -> dict[Labelling, Damage]:
    """From what `LabelTests._changes` gave for many passes."""
    prediction, true, shuffled = np.moveaxis(np.asarray(changes), -2, 0)
    return {"true": Damage(prediction, true), "shuffled": Damage(prediction, shuffled)}


class ControlKeys(NamedTuple):
    """A control's reader, and its keys for the sampled stored `rows`, which are in rising order."""

    name: str
    reader: Reader
    rows: Ids
    keys: Embeddings


def sample_stored(label_sets: Sequence[LabelSet], size: int, seed: int) -> dict[str, Ids]:
    """For each label set, `size` of its stored rows: the same ones, as far as they have its labels."""
    order = np.random.default_rng([seed, 5]).permutation(len(label_sets[0].labels.ids))
    return {s.name: np.sort(order[s.labels.ids[order, 0] >= 0][:size]) for s in label_sets}


def control_keys(
    contents: DatastoreContents,
    label_sets: Sequence[LabelSet],
    inputs: PerturbedInputs,
    samples: Mapping[str, Ids],
    *,
    standard: bool,
    base: TransformersModel | None,
) -> Iterator[ControlKeys]:
    """The controls that search the rows of `samples`, one at a time to bound memory.

    The datastore's own keys for those rows come first, since the other controls are compared with them.
    """
    model, rows = inputs.model, np.unique(np.concatenate(list(samples.values())))
    stored = contents.rows.inputs(rows)

    def encoded(name: str, encoder: TransformersModel) -> ControlKeys:
        logger.info("Encoding %d stored rows for the control %s", len(rows), name)
        reader = ModelReader(encoder, model.representations, model.batch_size, predicts=False)
        return ControlKeys(name, reader, rows, reader.encode(stored))

    if any(len(samples[s.name]) < len(s.labels.labelled) for s in label_sets):
        keys = {name: part.take(rows) for s in label_sets for name, part in s.index.parts.items()}
        yield ControlKeys("stored_sample", model, rows, keys)
    if base is not None:
        yield encoded("base_model", base)
    if standard:
        yield encoded("random_weights", with_random_weights(model.encoder, inputs.options.seed))
        reader = TfidfReader(model.encoder, stored, model.representations)
        yield ControlKeys("tfidf", reader, rows, dict.fromkeys(model.representations, reader.keys))
