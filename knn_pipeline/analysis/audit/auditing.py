"""`audit`: is a datastore's explanation about the model's decision? The tests, agreement, and the controls."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from knn_pipeline.analysis.audit.association import (
    HeatMap,
    Importance,
    Robustness,
    heat_maps,
    measure_importance,
    measure_robustness,
)
from knn_pipeline.analysis.audit.effects import Edits, EditTest, EffectTests, ExplainedTexts, Replacement, read_edits
from knn_pipeline.analysis.audit.perturbing import (
    AuditSettings,
    ModelReader,
    Noise,
    PaddedTokens,
    Reader,
    Scores,
    TfidfReader,
    changed,
    sample_rows,
)
from knn_pipeline.analysis.audit.voting import Voter
from knn_pipeline.analysis.results import Bootstrap, Estimate
from knn_pipeline.analysis.stream import read_all
from knn_pipeline.datastore.building.projections import fit_lda, fit_whitening
from knn_pipeline.datastore.building.sources import columns_of
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Keys, joined_vectors
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, DatastoreError, KnnPipelineError, ModelError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.models.transformer.model import as_transformers
from knn_pipeline.models.transformer.variants import before_fine_tuning, differentiable, with_random_weights
from knn_pipeline.options import AuditOptions, Location, PipelineOptions, StoredModel, options_of, with_options
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.tables.reader import Data
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Measures:
    """One way to explain the predictions: `robustness` and `importance` test its `labels`, the last two its `effects`.

    Attributes:
        stored_rows: How many of the stored rows it searches.
        agreement: How often the model's answer can be told from the explanation. None if no answers are stored.
        robustness: None for TF-IDF, which has no embeddings to add noise to. None, as is `importance`, for a model
            that has no gradient at its token embeddings.
        effects: None where it was turned off, or the model generates freely.
        edits: None unless a table of edits names this label set.
    """

    stored_rows: int
    agreement: Estimate | None
    robustness: Robustness | None = None
    importance: Importance | None = None
    effects: Replacement | None = None
    edits: EditTest | None = None


@dataclass(frozen=True, kw_only=True)
class LabelSetAudit(Measures):
    """The tests of one label set of the datastore.

    Attributes:
        own_rows: How many stored rows, summed over the inputs, were left out for having the input's text or group.
        commonest_answer: How often the stored rows' commonest answer is right: agreement without an explanation.
        controls: Other ways to explain the same predictions: "shuffled_labels", "random_weights", "tfidf", "base_model"
            if one was given, and "stored_sample" (the datastore itself) if they search only some of the stored rows.
        skipped: A sentence for each test that this model does not allow.
    """

    rows: int
    own_rows: int
    options: AuditSettings
    commonest_answer: Estimate | None
    controls: dict[str, Measures]
    heat_maps: tuple[HeatMap, ...]
    skipped: tuple[str, ...]


@with_options
@torch.inference_mode(False)
def audit(
    data: Data, *, datastore: Datastore | Location, edits: Data | None = None, **options: Unpack[AuditOptions]
) -> dict[str, LabelSetAudit]:
    """Test whether each label set's explanations move with the model's predictions. `data` needs no labels.

    Stored rows with an input's own text or group are left out of its neighbours, and counted.

    Args:
        edits: Edits that people made, as one more test of effects. Each row has a text, its `edited_text`, and in
            the label set's column the reason that the edit took out.
    """
    settings = AuditSettings.of(options, options["seed"])
    if edits is not None and not options["effects"]:
        raise KnnPipelineError("edits= (--edits) is a test of effects. Drop it, or drop effects=False (--no-effects).")
    explainer = Explainer.open(datastore, **options_of(StoredModel, options))
    chosen = explainer.contents.choose(options["label_sets"])
    if single := [label_set.name for label_set in chosen if len(label_set.labels.names) < 2]:
        raise DatastoreError(
            f"The label set {single[0]!r} has one label, so its explanation cannot change. Add rows with another, or "
            "choose other label_sets (--label-set)."
        )
    columns, required = columns_of(options, explainer.contents.info.columns)
    table = read_all(data, columns, required)
    rows = sample_rows(len(table.inputs), settings.max_rows, settings.seed)
    by_people = None if edits is None else read_edits(edits, columns, required, chosen, settings)
    shared = _Inputs(explainer, chosen, [table.inputs[row] for row in rows], table.identity[rows], by_people, options)
    auditors = [_Auditor(label_set, shared) for label_set in chosen]
    results = {auditor.label_set.name: auditor.result() for auditor in auditors}
    sampled = np.unique(np.concatenate([auditor.sample for auditor in auditors]))
    for name, reader, keys in shared.controls(sampled):
        for auditor, found in zip(auditors, results.values(), strict=True):
            if name != "stored_sample" or len(auditor.sample) < found.stored_rows:
                own = {part: vectors[np.searchsorted(sampled, auditor.sample)] for part, vectors in keys.items()}
                found.controls[name] = auditor.control(name, reader, own)
    return results


class _Inputs:
    """The inputs and the model's passes over them, which the audits of all label sets share.

    Attributes:
        model: None for a model whose embeddings cannot be reached; `skipped` says why.
        texts: None where effects are not tested.
    """

    def __init__(
        self,
        explainer: Explainer,
        label_sets: Sequence[LabelSet],
        inputs: Sequence[TextInput],
        identity: RowIdentity,
        edits: Edits | None,
        options: AuditOptions,
    ) -> None:
        seed, batch_size, effects = options["seed"], options["batch_size"], options["effects"]
        encoder = explainer.encoder
        self.explainer, self.label_sets, self.identity, self.options = explainer, label_sets, identity, options
        self.settings, self.bootstrap = AuditSettings.of(options, seed), Bootstrap(identity.units, seed)
        self.skipped, self.model, self.texts, self.edited = [], None, None, None
        if effects and encoder.head.kind == "generation":
            effects = False
            self.skipped.append("Effects were not tested: that needs fixed outputs. Give the model candidate labels.")
        try:
            wanted = sorted({one for label_set in label_sets for one in label_set.index.representations})
            model = ModelReader(differentiable(as_transformers(encoder, "Perturbing the tokens")), wanted, batch_size)
            self.tokens = PaddedTokens.of(model.encoder, inputs)
            self.scores = model.prediction_scores(self.tokens), self.tokens.random_scores(seed)
        except ModelError as error:
            if not effects:
                raise
            self.skipped.append(f"The tests of labels, and the controls with other keys, were not run. {error}")
        else:  # The base model is loaded now, so that a wrong one shows before the long work.
            self.model, name = model, options["base_model"]
            self._base = {"base_model": before_fine_tuning(model.encoder, name)} if name else {}
        asked = {"label_sets": [one.name for one in label_sets], "batch_size": batch_size}
        explaining = options_of(PipelineOptions, asked | {"evidence": "passages" if effects else "none"})
        ran = explainer.run(inputs, explaining)
        self.vectors, self.answers = ran.encoded.vectors, encoder.predictions(ran.encoded).names
        if effects:
            self.texts = ExplainedTexts(explainer, ran, identity, batch_size, seed)
        if effects and edits:
            ran = explainer.run(edits.inputs, explaining)
            self.edited = edits, ExplainedTexts(explainer, ran, edits.identity, batch_size, seed)

    def controls(self, rows: Ids) -> Iterator[tuple[str, Reader, Embeddings]]:
        """Each control's name, its reader and its keys for these stored rows, one at a time to bound memory.

        The datastore's own keys come first, since the others' temperatures are scaled to its distances on those rows.
        """
        if (model := self.model) is None or not (self._base or self.options["controls"]):
            return
        own = {name: part.take(rows) for one in self.label_sets for name, part in one.index.parts.items()}
        yield "stored_sample", model, own
        stored, encoders = self.explainer.contents.rows.inputs(rows), dict(self._base)
        if self.options["controls"]:
            encoders["random_weights"] = with_random_weights(model.encoder, self.settings.seed)
        for name, encoder in encoders.items():
            logger.info("Encoding %d stored rows for the control %s", len(rows), name)
            reader = ModelReader(encoder, model.representations, model.batch_size, predicts=False)
            yield name, reader, reader.encode(stored)
        if self.options["controls"]:
            yield "tfidf", (counts := TfidfReader(model.encoder, stored, model.representations)), counts.encode(stored)


class _Auditor:
    """One label set's tests. `sample` holds the stored rows that the controls search and that give replacements."""

    def __init__(self, label_set: LabelSet, inputs: _Inputs) -> None:
        self.label_set, self._inputs, self._contents = label_set, inputs, inputs.explainer.contents
        self._answers = self._contents.rows.answers.encode(inputs.answers)
        # One order for all label sets, so that their samples overlap and the controls encode few rows.
        order = np.random.default_rng([inputs.settings.seed, 5]).permutation(len(label_set.labels.ids))
        self.sample = np.sort(order[label_set.labels.ids[order, 0] >= 0][: inputs.options["control_rows"]])
        self._effects: EffectTests | None = None
        self._spread = 0.0

    def result(self) -> LabelSetAudit:
        label_set, inputs, index = self.label_set, self._inputs, self.label_set.index
        logger.info("Auditing %s on %d rows", label_set.name, len(inputs.identity))
        rows, labels = label_set.labels.labelled, label_set.labels
        voter = self._voter(rows, index.points.select(rows), index.projection)
        found = voter.find(index.keys_of(inputs.vectors))
        if alone := int((found.rows[:, 0] < 0).sum()):
            raise DataError(
                f"{alone} inputs have no neighbours in {label_set.name!r} outside their own group. Audit other rows, "
                "or choose a finer group_column (--group-column)."
            )
        self._spread, votes, maps = _spread(found), voter.vote(found), tuple[HeatMap, ...]()
        own: dict[str, Any] = {}
        chance: dict[str, Any] = {}
        if inputs.model:
            own, chance, scores = self._test_labels(inputs.model, voter)
            outputs = list(zip(inputs.answers, [labels.names[top] for top in votes.argmax(axis=1)], strict=True))
            maps = heat_maps((inputs.scores[0], scores), inputs.tokens, inputs.model.encoder.tokenizer, outputs)
        if inputs.texts:
            edited = inputs.edited if inputs.edited and label_set.name in inputs.edited[0].reasons else None
            self._effects = EffectTests(label_set.name, inputs.texts, edited, voter, self.sample)
            own["effects"], own["edits"] = self._effects.run(voter)
            chance["effects"], chance["edits"] = self._effects.chance
        chance = {name: test and replace(test, verdict=None) for name, test in chance.items()}
        # Agreement is fitted to the labels that it reads, so for that figure all inputs share one shuffle.
        shuffled = Labels(labels.names, labels.ids.copy())
        shuffled.ids[rows] = labels.ids[voter.shuffled(inputs.settings.seed).shuffle]
        by_chance = self._agreement(shuffled, shuffled.vote(*found, voter.temperature))
        return LabelSetAudit(
            stored_rows=len(rows),
            agreement=self._agreement(labels, label_set.recalibrated(votes)),
            **own,
            rows=len(inputs.identity),
            own_rows=int(label_set.identity[rows].count_matches(inputs.identity).sum()),
            options=inputs.settings,
            commonest_answer=self._agreement(labels, None),
            controls={"shuffled_labels": Measures(stored_rows=len(rows), agreement=by_chance, **chance)},
            heat_maps=maps,
            skipped=tuple(inputs.skipped),
        )

    def control(self, name: str, reader: Reader, stored: Embeddings) -> Measures:
        """With the datastore's k, its kind of projection fitted afresh, and its temperature on the control's scale."""
        logger.info("Control %s for %s", name, self.label_set.name)
        keys = self._keys(reader, stored)
        projection = None if isinstance(reader, TfidfReader) else self._fit_projection(keys)
        voter = self._voter(self.sample, Keys([keys if projection is None else projection(keys)]), projection)
        found = voter.find(self._keys(reader, reader.vectors(self._inputs.tokens)))
        if name == "stored_sample":
            self._spread = _spread(found)
        elif self._spread and (spread := _spread(found)):
            voter = replace(voter, temperature=voter.temperature * spread / self._spread)
        tests = self._test_labels(reader, voter)[0]
        if self._effects:
            tests["effects"], tests["edits"] = self._effects.run(voter, lambda x: self._keys(reader, reader.encode(x)))
        agreement = self._agreement(voter.labels, self.label_set.recalibrated(voter.vote(found)))
        return Measures(stored_rows=len(self.sample), agreement=agreement, **tests)

    def _test_labels(self, reader: Reader, voter: Voter) -> tuple[dict[str, Any], dict[str, Any], Scores]:
        """`robustness` and `importance` with true labels, the same with shuffled ones, and the top label's ranking."""
        inputs, model, settings = self._inputs, self._inputs.model, self._inputs.settings
        assert model is not None
        voters, keys = (voter, voter.shuffled(settings.seed)), self._keys(reader, reader.vectors(inputs.tokens))
        clean, hide = voter.find(keys), partial(inputs.tokens.occluded, model.encoder.tokenizer)

        def changes(tokens: PaddedTokens, noise: Noise | None = None) -> list[Floats]:
            """For each input, whether its prediction changed, and its top label under true and shuffled labels."""
            found = voter.find(self._keys(reader, reader.vectors(tokens, noise)))
            tops = [1.0 * (one.vote(found).argmax(axis=1) != one.vote(clean).argmax(axis=1)) for one in voters]
            return [changed(model.encoder.head, model.outputs(inputs.tokens), model.outputs(tokens, noise)), *tops]

        gradients = [one.gradient(keys, clean) for one in voters]
        scores = reader.vector_scores(inputs.tokens, self.label_set.index.representations, gradients)
        # The rankings are the prediction's, the top label's under true and under shuffled labels, and a random one.
        rankings = inputs.scores[0], *scores, inputs.scores[1]
        hidden = np.array([[changes(hide(one, ratio)) for ratio in settings.ratios] for one in rankings])
        damage = [hidden[[0, labelling, 3]][:, :, [0, labelling]] for labelling in (1, 2)]
        tests: list[dict[str, Any]] = [
            {"importance": measure_importance(one, damage[1], settings.ratios, inputs.bootstrap)} for one in damage
        ]
        if isinstance(reader, ModelReader):
            noisy = np.array([[changes(inputs.tokens, noise) for noise in draws] for draws in settings.noise_draws])
            damage = [noisy[:, :, [0, labelling]] for labelling in (1, 2)]
            for test, one in zip(tests, damage, strict=True):
                test["robustness"] = measure_robustness(one, damage[1], settings.noise_levels, inputs.bootstrap)
        return tests[0], tests[1], scores[0]

    def _keys(self, reader: Reader, vectors: Embeddings) -> Vectors:
        """TF-IDF gives the same vector for each of a key's parts, so one of them is enough."""
        parts = self.label_set.index.representations
        return joined_vectors(vectors, parts[:1] if isinstance(reader, TfidfReader) else parts)

    def _fit_projection(self, keys: Vectors) -> LinearMap | None:
        settings = self.label_set.settings
        if settings.fitted_to is not None:
            targets = self._contents.label_sets[settings.fitted_to].labels.ids[self.sample]
            return fit_lda(keys[targets[:, 0] >= 0], targets[targets[:, 0] >= 0])
        return fit_whitening(keys, len(settings.representations)) if settings.projection == "whiten" else None

    def _voter(self, rows: Ids, points: Keys, projection: LinearMap | None) -> Voter:
        return Voter(
            labels=self.label_set.labels,
            rows=rows,
            search=ExactSearch(points, self.label_set.identity[rows], self._inputs.explainer.encoder.device),
            projection=projection,
            leave_out=self._inputs.identity,
            k=self.label_set.settings.k,
            temperature=self.label_set.settings.temperature,
        )

    def _agreement(self, labels: Labels, votes: Floats | None) -> Estimate | None:
        """How often the model's answer can be guessed from these votes, or from none. A regression has no answers."""
        simulator = self._contents.rows.answers.simulator(labels, labels.labelled)
        if simulator is None or self._inputs.explainer.encoder.head.kind == "regression":
            return None
        guesses = simulator.commonest if votes is None else simulator.guess(votes)
        return self._inputs.bootstrap.share(guesses == self._answers)


def _spread(found: Neighbors) -> float:
    """How much further the neighbours lie than the nearest: the scale on which a temperature acts."""
    with np.errstate(invalid="ignore"):
        gaps = found.distances - found.distances[:, :1]
    return float(gaps[np.isfinite(gaps)].mean()) if np.isfinite(gaps).any() else 0.0
