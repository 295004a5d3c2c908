"""Do the joint model's rationales move with its labels? Both tests, for free-text rationales."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.importance import (
    HeatMap,
    Importance,
    Method,
    Occlusions,
    heat_maps,
    measure_importance,
)
from knn_pipeline.analysis.audit.robustness import Damage, Robustness, measure_robustness
from knn_pipeline.analysis.audit.settings import AuditSettings
from knn_pipeline.analysis.audit.tokens import RANKINGS, Ranking, embedding_rms, noise_draws, occlude
from knn_pipeline.analysis.audit.verdicts import CAVEAT, Bootstrap, Estimate
from knn_pipeline.options import RationaleAuditOptions, with_options
from knn_pipeline.rationales.examples import Example, copy_groups, read_examples, sample
from knn_pipeline.rationales.generation import Unparsable, unparsable
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.rationales.occlusion import Retrainer, Retraining, rank_tokens
from knn_pipeline.rationales.prompts import Answer
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)

MIN_SENSITIVITY = 0.05


@dataclass(frozen=True, kw_only=True)
class QualityPoint:
    """The paper's two curves at one level of noise, and the share of outputs that are unparsable there."""

    level: float
    variance: float
    accuracy: Estimate
    quality: Estimate
    unparsable: float


@dataclass(frozen=True, kw_only=True)
class RationaleAudit:
    """Both tests of an I→OR model.

    Attributes:
        judged_by: How damage to a rationale is measured. "simulator": by IR→O's answer to it and the clean input.
            "wording": by its loss of word overlap, because the simulator hardly heeds rationales.
        simulator_sensitivity: How often the simulator's answer changes when it is given another row's rationale.
        quality_curve: Against gold labels, from no noise upwards.
        importance: By retraining if that was asked for, and otherwise by occlusion at inference. See its `method`.
        importance_at_inference: Beside a retrained `importance`, the cheaper test; otherwise None.
        unparsable: Of the clean inputs.
    """

    rows: int
    options: AuditSettings
    judged_by: Literal["simulator", "wording"]
    simulator_sensitivity: float
    robustness: Robustness
    quality_curve: tuple[QualityPoint, ...]
    importance: Importance
    importance_at_inference: Importance | None
    heat_maps: tuple[HeatMap, ...]
    unparsable: Unparsable
    caveat: str = CAVEAT


@with_options
@torch.inference_mode(False)
def audit(
    data: Data, *, models: ModelSources, retrain: Retraining | bool = False, **options: Unpack[RationaleAuditOptions]
) -> RationaleAudit:
    """Test robustness equivalence and feature importance agreement on rows with gold labels.

    Args:
        data: Rows that the models were not trained on. Of a public data set, the test rows are read.
        models: I→OR is audited; IR→O and I→O measure the quality of its rationales.
        retrain: Whether to run ROAR, or how. Without it, tokens are occluded at inference only. ROAR keeps its stages
            in `cache`, or else in the package's cache.
    """
    settings, found = AuditSettings.of(options, options["seed"]), ModelSet(models, options, options["cache"])
    found.require("i-or", "ir-o", "i-o")
    examples = read_examples(data, found.task, split="test", labels=True, rationales=False)
    request = Retraining() if retrain is True else retrain
    retrainer = Retrainer(request, data, found, settings) if request else None
    return _RationaleAuditor(found, sample(examples, settings.max_rows, settings.seed), settings).result(retrainer)


@dataclass(frozen=True)
class _Generated:
    """What I→OR wrote for every row, its labels, and what the simulator made of the rationales."""

    answers: list[Answer]
    labels: NDArray[np.object_]
    simulated: NDArray[np.object_]


class _RationaleAuditor:
    def __init__(self, models: ModelSet, examples: Sequence[Example], options: AuditSettings) -> None:
        self.joint, self.simulator = models["i-or"], models["ir-o"]
        self.examples, self.options = examples, options
        self.gold = np.array([example.label for example in examples], object)
        self.bootstrap = Bootstrap(len(examples), groups=copy_groups(examples), seed=options.seed)
        self.sources = self.joint.sources(examples, mark_content=True)
        self.scores = rank_tokens(self.joint, self.sources, options.seed)
        self.clean = self.read(self.joint.generate(self.sources))
        self.without_rationale = self.gold == models["i-o"].labels(examples)
        order = np.random.default_rng(options.seed).permutation(len(examples))
        swapped = self.simulator.labels(examples, [self.clean.answers[i].rationale for i in order])
        self.sensitivity = float(np.mean(self.clean.simulated != swapped))
        self.by_simulator = self.sensitivity >= MIN_SENSITIVITY

    def read(self, outputs: NDArray[np.int32]) -> _Generated:
        answers = self.joint.parse(outputs, self.examples, self.sources)
        simulated = self.simulator.labels(self.examples, [answer.rationale for answer in answers])
        return _Generated(answers, np.array([one.label for one in answers], object), np.array(simulated, object))

    def result(self, retrainer: Retrainer | None) -> RationaleAudit:
        levels, rms = self.options.noise_levels, embedding_rms(self.joint.embeddings)
        logger.info("Adding noise to %d rows at %d levels", len(self.examples), len(levels))
        noises = noise_draws(self.options)
        noisy = [[self.read(self.joint.generate(self.sources, noise)) for noise in draws] for draws in noises]
        damage = Damage(*np.moveaxis(np.array([[self.changes(draw) for draw in draws] for draws in noisy]), 2, 0))
        shown = [(answer.label or "", answer.rationale or answer.raw) for answer in self.clean.answers]
        at_inference = self.importance(None)
        return RationaleAudit(
            rows=len(self.examples),
            options=self.options,
            judged_by="simulator" if self.by_simulator else "wording",
            simulator_sensitivity=self.sensitivity,
            robustness=measure_robustness(damage, None, levels=levels, rms=rms, bootstrap=self.bootstrap),
            quality_curve=tuple(map(partial(self.quality, rms), (0.0, *levels), ([self.clean], *noisy))),
            importance=self.importance(retrainer) if retrainer else at_inference,
            importance_at_inference=at_inference if retrainer else None,
            heat_maps=heat_maps(self.scores, self.sources, self.joint.vocabulary, shown),
            unparsable=unparsable(self.clean.answers),
        )

    def importance(self, retrainer: Retrainer | None) -> Importance:
        """By retraining or, without a retrainer, by occlusion at inference."""
        ratios = (retrainer or self.options).ratios
        method: Method = "remove and retrain" if retrainer else "occlusion at inference"
        logger.info("Feature importance, by %s", method)

        def hiding(ranking: Ranking, ratio: float) -> _Generated:
            tokens = occlude(self.sources, self.scores[ranking], ratio, self.joint.vocabulary)
            return self.read(retrainer.outputs(tokens, ranking, ratio) if retrainer else self.joint.generate(tokens))

        damage = {r: Damage(*np.stack([self.losses(hiding(r, ratio)) for ratio in ratios], axis=1)) for r in RANKINGS}
        evidence = Occlusions(scores=self.scores, damage=damage)
        return measure_importance(
            evidence, None, tokens=self.sources, ratios=ratios, bootstrap=self.bootstrap, method=method
        )

    def changes(self, other: _Generated) -> Floats:
        """(2, rows): whether each row's label, and its rationale, differ from the clean ones."""
        rationale = other.simulated != self.clean.simulated if self.by_simulator else self.rewording(other)
        return np.array([other.labels != self.clean.labels, rationale], float)

    def losses(self, other: _Generated) -> Floats:
        """(2, rows): each row's loss of label accuracy, and of rationale quality."""
        accuracy, quality = self.right(self.clean) - self.right(other)
        return np.array([accuracy, quality if self.by_simulator else self.rewording(other)])

    def right(self, written: _Generated) -> Floats:
        """(2, rows): whether each row's label is right, and whether the simulator's is."""
        return np.array([written.labels == self.gold, written.simulated == self.gold], float)

    def rewording(self, other: _Generated) -> Floats:
        pairs = zip(self.clean.answers, other.answers, strict=True)
        return np.array([1 - word_overlap(clean.rationale or "", new.rationale or "") for clean, new in pairs])

    def quality(self, rms: float, level: float, draws: Sequence[_Generated]) -> QualityPoint:
        accuracy, simulated = np.mean([self.right(draw) for draw in draws], axis=0)
        return QualityPoint(
            level=level,
            variance=(level * rms) ** 2,
            accuracy=self.bootstrap.share(accuracy),
            quality=self.bootstrap.mean(simulated - self.without_rationale),
            unparsable=float(np.mean([unparsable(draw.answers).count for draw in draws])) / len(self.examples),
        )


def word_overlap(first: str, second: str) -> float:
    """The F1 score of two bags of words; 1 if both are empty."""
    a, b = Counter(first.casefold().split()), Counter(second.casefold().split())
    return 2 * (a & b).total() / (a.total() + b.total()) if a or b else 1.0
