"""`audit`: is a datastore's explanation about the model's decision? The tests, agreement, and the controls."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch

from knn_pipeline.analysis.audit.edits import Edits, EditTest, read_edits
from knn_pipeline.analysis.audit.effects import EditedTexts, EffectResults, EffectTests
from knn_pipeline.analysis.audit.importance import HeatMap, Importance
from knn_pipeline.analysis.audit.labels import (
    DESCRIPTIONS,
    ControlKeys,
    LabelTests,
    PerturbedInputs,
    control_keys,
    sample_stored,
)
from knn_pipeline.analysis.audit.readers import ModelReader
from knn_pipeline.analysis.audit.replacing import AblatedTexts, Replacement, Replacer
from knn_pipeline.analysis.audit.robustness import Robustness
from knn_pipeline.analysis.audit.settings import AuditSettings, sample_rows
from knn_pipeline.analysis.audit.verdicts import CAVEAT, Bootstrap, Estimate
from knn_pipeline.analysis.audit.voting import Labelling, Voter
from knn_pipeline.analysis.stream import columns_of
from knn_pipeline.datastore.building.projections import fit_lda, fit_whitening
from knn_pipeline.datastore.building.reading import read_batches
from knn_pipeline.datastore.search.exact import ExactSearch, Neighbors
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Keys, Vectors, joined_vectors
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, DatastoreError, KnnPipelineError, ModelError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.transformer.model import as_transformers
from knn_pipeline.models.transformer.variants import before_fine_tuning, differentiable
from knn_pipeline.options import AuditOptions, Location, PipelineOptions, StoredModel, options_of, with_options
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Simulator
from knn_pipeline.scoring.vote import Floats, Ids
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
    robustness: Robustness | None
    importance: Importance | None
    effects: Replacement | None
    edits: EditTest | None


@dataclass(frozen=True, kw_only=True)
class Control(Measures):
    """Another way to explain the same predictions of the same model, on the same rows.

    Attributes:
        agreement_lead: The datastore's agreement less this control's, paired. Where the control searches a sample of
            the stored rows, so does the datastore in this figure.
    """

    description: str
    agreement_lead: Estimate | None


@dataclass(frozen=True, kw_only=True)
class LabelSetAudit(Measures):
    """The tests of one label set of the datastore.

    Attributes:
        own_rows: How many stored rows, summed over the inputs, were left out for having the input's text or group.
        commonest_answer: How often the stored rows' commonest answer is right: agreement without an explanation.
        skipped: A sentence for each test that this model does not allow.
        controls: "shuffled_labels", "random_weights", "tfidf", "base_model" if one was given, and "stored_sample"
            (the datastore itself) if the controls search only a sample of the stored rows.
    """

    rows: int
    own_rows: int
    representation: str
    projection: str
    k: int
    temperature: float
    options: AuditSettings
    commonest_answer: Estimate | None
    controls: dict[str, Control]
    heat_maps: tuple[HeatMap, ...]
    skipped: tuple[str, ...]
    caveat: str = CAVEAT


class AuditInputs:
    """The inputs, as every label set's audit shares them.

    Attributes:
        perturbed: None for a model whose embeddings cannot be reached; `skipped` says why.
        base: The model before fine-tuning, if it is to be a control.
        replacer: None where effects are not tested.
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
        self.encoder, self.identity, self.options = explainer.encoder, identity, AuditSettings.of(options, seed)
        self.bootstrap = Bootstrap(len(inputs), groups=identity.units, seed=seed)
        self.skipped, self.perturbed, self.base, self.replacer, self.edited = [], None, None, None, None
        if effects and self.encoder.head.kind == "generation":
            effects = False
            self.skipped.append(
                "Effects were not tested: that test needs a fixed set of outputs. Give the model candidate labels."
            )
        try:
            model = differentiable(as_transformers(self.encoder, "Perturbing the tokens"))
            wanted = sorted({one for label_set in label_sets for one in label_set.index.representations})
            self.perturbed = PerturbedInputs(ModelReader(model, wanted, batch_size), inputs, self.options)
        except ModelError as error:
            if not effects:
                raise
            self.skipped.append(
                f"The tests with noise and hidden tokens, and the controls with other keys, were not run. {error}"
            )
        else:  # The base model is loaded now, so that a wrong one shows before the long work.
            self.base = before_fine_tuning(model, name) if (name := options["base_model"]) else None

        asked = {"label_sets": [one.name for one in label_sets], "batch_size": batch_size}
        explaining = options_of(PipelineOptions, asked | {"evidence": "passages" if effects else "none"})
        ran = explainer.run(inputs, explaining)
        self.encoded = ran.encoded
        if effects:
            self.replacer = Replacer(AblatedTexts(explainer, ran, identity, batch_size), explainer.contents, seed)
        if effects and edits:
            texts = AblatedTexts(explainer, explainer.run(edits.inputs, explaining), edits.identity, batch_size)
            groups = edits.identity.units[edits.sources]
            self.edited = EditedTexts(edits, texts, Bootstrap(len(groups), groups=groups, seed=seed))


class LabelSetAuditor:
    """`sample` holds the stored rows that the controls search, and from which replacements are drawn."""

    def __init__(self, contents: DatastoreContents, label_set: LabelSet, sample: Ids, audited: AuditInputs) -> None:
        self._label_set, self._sample, self._contents, self._audited = label_set, sample, contents, audited
        self._answers = audited.encoder.head.predictions(audited.encoded).names
        self._answer_ids = contents.rows.answers.encode(self._answers)
        self._simulator = self._fit_simulator(label_set.labels)
        # What the controls are compared with: the datastore on the rows that they search.
        self._hits: Floats | None = None
        self._spread = 0.0
        self._effects: EffectTests | None = None

    def result(self) -> LabelSetAudit:
        label_set, audited = self._label_set, self._audited
        index, settings = label_set.index, label_set.settings
        logger.info("Auditing %s on %d rows", label_set.name, len(audited.identity))
        rows, perturbed = label_set.labels.labelled, audited.perturbed
        voter = self._voter(rows, index.points.select(rows), index.projection)
        found = voter.find(index.keys_of(audited.encoded.vectors))
        if alone := int((found.rows[:, 0] < 0).sum()):
            raise DataError(
                f"{alone} inputs have no neighbours in {label_set.name!r} outside their own group. Audit other rows, "
                "or choose a finer group_column (--group-column)."
            )
        tests = LabelTests(perturbed, perturbed.model, index.representations, voter) if perturbed else None
        self._hits, self._spread = self._agreement(voter, found), _spread(found)
        explanations = [label_set.labels.names[label] for label in voter.vote(found, "true").argmax(axis=1)]
        commonest = None if self._simulator is None else 1.0 * (self._answer_ids == self._simulator.commonest)
        effects = by_chance = EffectResults()
        if audited.replacer:
            logger.info("Replacing the first reasons of %s", label_set.name)
            self._effects = EffectTests(
                label_set, voter, self._sample, audited.replacer, audited.edited, audited.bootstrap
            )
            effects, by_chance = self._effects.own(), self._effects.shuffled()
        hits = self._shuffled_agreement(voter, found)
        return LabelSetAudit(
            rows=len(audited.identity),
            **self._measures(rows, self._hits, tests, "true", effects),
            own_rows=int(label_set.identity[rows].count_matches(audited.identity).sum()),
            representation=" + ".join(map(str, index.representations)),
            projection=settings.projection,
            k=settings.k,
            temperature=settings.temperature,
            options=audited.options,
            commonest_answer=self._share(commonest),
            controls={"shuffled_labels": self._control("shuffled_labels", rows, tests, by_chance, hits)},
            heat_maps=tests.heat_maps(list(zip(self._answers, explanations, strict=True))) if tests else (),
            skipped=tuple(audited.skipped),
        )

    def control(self, keyed: ControlKeys, inputs: PerturbedInputs) -> Control:
        """With the datastore's k, its kind of projection fitted afresh, and its temperature on the control's scale."""
        logger.info("Control %s for %s", keyed.name, self._label_set.name)
        by_counts, rows = keyed.name == "tfidf", self._sample
        representations = self._label_set.index.representations[: 1 if by_counts else None]
        keys = joined_vectors(keyed.keys, representations)[np.searchsorted(keyed.rows, rows)]
        projection = None if by_counts else self._fit_projection(keys, rows)
        voter = self._voter(rows, Keys([keys if projection is None else projection(keys)]), projection)
        found = voter.find(joined_vectors(keyed.reader.vectors(inputs.tokens), representations))
        spread = _spread(found)
        if keyed.name != "stored_sample" and spread and self._spread:
            voter = replace(voter, temperature=voter.temperature * spread / self._spread)
        tests, hits = LabelTests(inputs, keyed.reader, representations, voter), self._agreement(voter, found)

        def passage_keys(texts: AblatedTexts) -> Vectors:
            return joined_vectors(texts.passage_vectors(keyed.reader), representations)

        effects = self._effects.control(voter, rows, passage_keys) if self._effects else EffectResults()
        control = self._control(keyed.name, rows, tests, effects, hits)
        if keyed.name == "stored_sample":
            self._hits, self._spread = hits, spread
        return control

    def _fit_projection(self, keys: Vectors, rows: Ids) -> LinearMap | None:
        settings = self._label_set.settings
        if settings.fitted_to is not None:
            targets = self._contents.label_sets[settings.fitted_to].labels.ids[rows]
            return fit_lda(keys[targets[:, 0] >= 0], targets[targets[:, 0] >= 0])
        return fit_whitening(keys, len(settings.representations)) if settings.projection == "whiten" else None

    def _voter(self, rows: Ids, points: Keys, projection: LinearMap | None) -> Voter:
        label_set, audited = self._label_set, self._audited
        generator = np.random.default_rng([audited.options.seed, 3])
        return Voter(
            search=ExactSearch(points, label_set.identity[rows], audited.encoder.device),
            projection=projection,
            labels=label_set.labels.ids[rows],
            n_labels=len(label_set.labels.names),
            leave_out=audited.identity,
            k=label_set.settings.k,
            temperature=label_set.settings.temperature,
            shuffle=generator.permutation(len(rows)),
            shifts=generator.integers(len(rows), size=len(audited.identity)),
        )

    def _fit_simulator(self, labels: Labels) -> Simulator | None:
        """A regression has no answers to tell apart."""
        is_regression = self._audited.encoder.head.kind == "regression"
        return None if is_regression else self._contents.rows.answers.simulator(labels, labels.labelled)

    def _agreement(self, voter: Voter, found: Neighbors) -> Floats | None:
        """For each input, whether the model's answer can be told from its explanation."""
        probabilities = self._label_set.recalibrated(voter.vote(found, "true"))
        return None if self._simulator is None else 1.0 * (self._simulator.guess(probabilities) == self._answer_ids)

    def _shuffled_agreement(self, voter: Voter, found: Neighbors) -> Floats | None:
        """A simulator must be fitted to the labels that it reads, so here all inputs share one shuffle."""
        labels, voter = self._label_set.labels, replace(voter, shifts=np.zeros_like(voter.shifts))
        shuffled = labels.ids.copy()
        shuffled[labels.labelled] = voter.labels[voter.shuffle]
        if (simulator := self._fit_simulator(Labels(labels.names, shuffled))) is None:
            return None
        return np.asarray(simulator.guess(voter.vote(found, "shuffled")) == self._answer_ids, float)

    def _control(
        self, name: str, rows: Ids, tests: LabelTests | None, effects: EffectResults, hits: Floats | None
    ) -> Control:
        lead = None if hits is None or self._hits is None else self._audited.bootstrap.mean(self._hits - hits)
        measures = self._measures(rows, hits, tests, "shuffled" if name == "shuffled_labels" else "true", effects)
        return Control(description=DESCRIPTIONS[name], agreement_lead=lead, **measures)

    def _measures(
        self, rows: Ids, hits: Floats | None, tests: LabelTests | None, labelling: Labelling, effects: EffectResults
    ) -> dict[str, Any]:
        """The fields of `Measures`."""
        return effects._asdict() | {
            "stored_rows": len(rows),
            "agreement": self._share(hits),
            "robustness": tests and tests.robustness(labelling, self._audited.bootstrap),
            "importance": tests and tests.importance(labelling, self._audited.bootstrap),
        }

    def _share(self, hits: Floats | None) -> Estimate | None:
        return None if hits is None else self._audited.bootstrap.share(hits)


def _spread(found: Neighbors) -> float:
    """How much further the neighbours lie than the nearest: the scale on which a temperature acts."""
    with np.errstate(invalid="ignore"):
        gaps = found.distances - found.distances[:, :1]
    return float(gaps[np.isfinite(gaps)].mean()) if np.isfinite(gaps).any() else 0.0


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
        raise KnnPipelineError(
            "edits= (--edits) is a test of effects. Leave it out, or drop effects=False (--no-effects)."
        )
    explainer = Explainer.open(datastore, **options_of(StoredModel, options))
    contents = explainer.contents
    chosen = contents.choose(options["label_sets"])
    if single := [label_set.name for label_set in chosen if len(label_set.labels.names) < 2]:
        raise DatastoreError(
            f"The label set {single[0]!r} has one label, so its explanation cannot change. Add rows with another, or "
            "choose other label_sets (--label-set)."
        )
    columns, required = columns_of(options, contents.info.columns)
    (table,) = read_batches(data, columns, required=required, batch_rows=sys.maxsize)
    rows = sample_rows(len(table.inputs), settings.max_rows, settings.seed)
    by_people = None if edits is None else read_edits(edits, columns, required, chosen, settings)
    inputs = [table.inputs[row] for row in rows]
    audited = AuditInputs(explainer, chosen, inputs, table.identity[rows], by_people, options)
    samples = sample_stored(chosen, options["control_rows"], settings.seed)
    auditors = {one.name: LabelSetAuditor(contents, one, samples[one.name], audited) for one in chosen}
    results = {name: auditor.result() for name, auditor in auditors.items()}
    perturbed, standard, base = audited.perturbed, options["controls"], audited.base
    if perturbed and (standard or base):
        for keyed in control_keys(contents, chosen, perturbed, samples, standard=standard, base=base):
            for name, found in results.items():
                if keyed.name != "stored_sample" or len(samples[name]) < found.stored_rows:
                    found.controls[keyed.name] = auditors[name].control(keyed, perturbed)
    return results
