"""The audit of one label set: its own figures, and then each control's."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from knn_pipeline.analysis.audit.controls import DESCRIPTIONS, Keyed
from knn_pipeline.analysis.audit.effects.reasons import Texts
from knn_pipeline.analysis.audit.effects.replacing import Replacer
from knn_pipeline.analysis.audit.effects.trials import EditedTexts, EffectFindings, EffectTrials
from knn_pipeline.analysis.audit.heat_maps import heat_maps
from knn_pipeline.analysis.audit.options import AuditOptions
from knn_pipeline.analysis.audit.results import Control, LabelSetAudit
from knn_pipeline.analysis.audit.statistics import Bootstrap, Estimate
from knn_pipeline.analysis.audit.trials import Findings, Passes, Trial
from knn_pipeline.analysis.audit.voting import Labelling, Voter
from knn_pipeline.building.projections import fit_lda, fit_whitening
from knn_pipeline.encoder import Encoded, Encoder
from knn_pipeline.errors import DataError
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Simulator
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.search.exact import ExactSearch, Neighbors
from knn_pipeline.search.identity import RowIdentity
from knn_pipeline.search.index import LinearMap
from knn_pipeline.search.keys import Keys, Vectors, joined_vectors
from knn_pipeline.storage.contents import DatastoreContents, LabelSet

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Audited:
    """The inputs, as every label set's audit shares them.

    Attributes:
        passes: Over their perturbed tokens. None for a model whose embeddings cannot be reached; `skipped` says why.
        replacer: None where effects are not tested.
    """

    encoder: Encoder
    encoded: Encoded
    own: RowIdentity
    bootstrap: Bootstrap
    options: AuditOptions
    passes: Passes | None
    replacer: Replacer | None
    edited: EditedTexts | None
    skipped: tuple[str, ...]


class Auditor:
    """`sample` holds the stored rows that the controls search, and from which replacements are drawn."""

    def __init__(self, contents: DatastoreContents, label_set: LabelSet, sample: Ids, audited: Audited) -> None:
        self.label_set, self.sample, self._contents, self._audited = label_set, sample, contents, audited
        self._answers = audited.encoder.head.predictions(audited.encoded).names
        self._answer_ids = contents.rows.answers.encode(self._answers)
        self._simulator = self._fit_simulator(label_set.labels)
        # What the controls are compared with: the datastore on the rows that they search.
        self._hits: Floats | None = None
        self._spread = 0.0
        self._effects: EffectTrials | None = None

    def result(self) -> LabelSetAudit:
        label_set, index, settings, audited = (
            self.label_set,
            self.label_set.index,
            self.label_set.settings,
            self._audited,
        )
        logger.info("Auditing %s on %d rows", label_set.name, len(audited.own))
        rows, passes = label_set.labels.labelled, audited.passes
        voter = self._voter(rows, index.points.select(rows), index.projection)
        found = voter.find(index.keys_of(audited.encoded.vectors))
        if alone := int((found.rows[:, 0] < 0).sum()):
            raise DataError(
                f"{alone} inputs have no neighbours in {label_set.name!r} outside their own group. Audit other rows, "
                "or choose a finer group_column (--group-column)."
            )
        findings = Trial(passes, index.representations, voter).run(audited.bootstrap) if passes else Findings()
        self._hits, self._spread = self._agreement(voter, found), _spread(found)
        explanations = [label_set.labels.names[label] for label in voter.vote(found, "true").argmax(axis=1)]
        shown = list(zip(self._answers, explanations, strict=True))
        commonest = None if self._simulator is None else 1.0 * (self._answer_ids == self._simulator.commonest)
        effects = by_chance = EffectFindings()
        if audited.replacer:
            logger.info("Replacing the first reasons of %s", label_set.name)
            self._effects = EffectTrials(
                label_set, voter, self.sample, audited.replacer, audited.edited, audited.bootstrap
            )
            effects, by_chance = self._effects.own(), self._effects.shuffled()
        hits = self._shuffled_agreement(voter, found)
        return LabelSetAudit(
            rows=len(audited.own),
            stored_rows=len(rows),
            own_rows=int(label_set.identity[rows].count_matches(audited.own).sum()),
            representation=" + ".join(map(str, index.representations)),
            projection=settings.projection,
            k=settings.k,
            temperature=settings.temperature,
            options=audited.options,
            agreement=self._share(self._hits),
            commonest_answer=self._share(commonest),
            robustness=findings.robustness.get("true"),
            importance=findings.importance.get("true"),
            effects=effects.effects,
            edits=effects.edits,
            controls={"shuffled_labels": self._control("shuffled_labels", rows, findings, by_chance, hits)},
            heat_maps=heat_maps(findings.scores, passes.tokens, audited.encoder.tokenizer, shown) if passes else (),
            skipped=audited.skipped,
        )

    def control(self, keyed: Keyed) -> Control:
        """With the datastore's k, its kind of projection fitted afresh, and its temperature on the control's scale."""
        logger.info("Control %s for %s", keyed.name, self.label_set.name)
        by_counts, rows = keyed.name == "tfidf", self.sample
        representations = self.label_set.index.representations[: 1 if by_counts else None]
        keys = joined_vectors(keyed.keys, representations)[np.searchsorted(keyed.rows, rows)]
        projection = None if by_counts else self._fit_projection(keys, rows)
        voter = self._voter(rows, Keys([keys if projection is None else projection(keys)]), projection)
        found = voter.find(joined_vectors(keyed.passes.clean.vectors, representations))
        spread = _spread(found)
        if keyed.name != "stored_sample" and spread and self._spread:
            voter = replace(voter, temperature=voter.temperature * spread / self._spread)
        findings = Trial(keyed.passes, representations, voter).run(self._audited.bootstrap)
        hits = self._agreement(voter, found)

        def passage_keys(texts: Texts) -> Vectors:
            return joined_vectors(texts.passage_vectors(keyed.passes.reader), representations)

        effects = self._effects.control(voter, rows, passage_keys) if self._effects else EffectFindings()
        control = self._control(keyed.name, rows, findings, effects, hits)
        if keyed.name == "stored_sample":
            self._hits, self._spread = hits, spread
        return control

    def _fit_projection(self, keys: Vectors, rows: Ids) -> LinearMap | None:
        settings = self.label_set.settings
        if settings.fitted_to is not None:
            targets = self._contents.label_sets[settings.fitted_to].labels.ids[rows]
            return fit_lda(keys[targets[:, 0] >= 0], targets[targets[:, 0] >= 0])
        return fit_whitening(keys, len(settings.representations)) if settings.projection == "whiten" else None

    def _voter(self, rows: Ids, points: Keys, projection: LinearMap | None) -> Voter:
        label_set, audited = self.label_set, self._audited
        generator = np.random.default_rng([audited.options.seed, 3])
        return Voter(
            search=ExactSearch(points, label_set.identity[rows], audited.encoder.device),
            projection=projection,
            labels=label_set.labels.ids[rows],
            n_labels=len(label_set.labels.names),
            own=audited.own,
            k=label_set.settings.k,
            temperature=label_set.settings.temperature,
            shuffle=generator.permutation(len(rows)),
            shifts=generator.integers(len(rows), size=len(audited.own)),
        )

    def _fit_simulator(self, labels: Labels) -> Simulator | None:
        """A regression has no answers to tell apart."""
        is_regression = self._audited.encoder.head.kind == "regression"
        return None if is_regression else self._contents.rows.answers.simulator(labels, labels.labelled)

    def _agreement(self, voter: Voter, found: Neighbors) -> Floats | None:
        """For each input, whether the model's answer can be told from its explanation."""
        probabilities = self.label_set.recalibrated(voter.vote(found, "true"))
        return None if self._simulator is None else 1.0 * (self._simulator.guess(probabilities) == self._answer_ids)

    def _shuffled_agreement(self, voter: Voter, found: Neighbors) -> Floats | None:
        """A simulator must be fitted to the labels that it reads, so here all inputs share one shuffle."""
        labels, voter = self.label_set.labels, replace(voter, shifts=np.zeros_like(voter.shifts))
        shuffled = labels.ids.copy()
        shuffled[labels.labelled] = voter.labels[voter.shuffle]
        if (simulator := self._fit_simulator(Labels(labels.names, shuffled))) is None:
            return None
        return np.asarray(simulator.guess(voter.vote(found, "shuffled")) == self._answer_ids, float)

    def _control(
        self, name: str, rows: Ids, findings: Findings, effects: EffectFindings, hits: Floats | None
    ) -> Control:
        bootstrap = self._audited.bootstrap
        labelling: Labelling = "shuffled" if name == "shuffled_labels" else "true"
        return Control(
            description=DESCRIPTIONS[name],
            stored_rows=len(rows),
            agreement=self._share(hits),
            agreement_lead=None if hits is None or self._hits is None else bootstrap.mean(self._hits - hits),
            robustness=findings.robustness.get(labelling),
            importance=findings.importance.get(labelling),
            effects=effects.effects,
            edits=effects.edits,
        )

    def _share(self, hits: Floats | None) -> Estimate | None:
        return None if hits is None else self._audited.bootstrap.share(hits)


def _spread(found: Neighbors) -> float:
    """How much further the neighbours lie than the nearest: the scale on which a temperature acts."""
    with np.errstate(invalid="ignore"):
        gaps = found.distances - found.distances[:, :1]
    return float(gaps[np.isfinite(gaps)].mean()) if np.isfinite(gaps).any() else 0.0
