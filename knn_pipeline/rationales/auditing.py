"""Do the joint model's rationales move with its labels? Both tests, for free-text rationales."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from knn_pipeline.analysis.audit.tokens import RANKINGS, PaddedTokens, Ranking, embedding_rms, noise_draws, occlude
from knn_pipeline.analysis.audit.verdicts import CAVEAT, Bootstrap, Estimate
from knn_pipeline.options import RationaleAuditOptions, with_options
from knn_pipeline.rationales.evaluation import is_right
from knn_pipeline.rationales.examples import Example, copy_groups, read_examples, sample
from knn_pipeline.rationales.generation import Unparsable, unparsable, with_rationales
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.rationales.occlusion import Retrainer, Retraining, rank_tokens
from knn_pipeline.rationales.prompts import Answer
from knn_pipeline.tables import Data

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
    auditor = _RationaleAuditor(found, sample(examples, settings.max_rows, settings.seed), settings)
    result = auditor.at_inference()
    if retrainer is None:
        return result
    retrained = auditor.importance(retrainer.outputs, retrainer.ratios, "remove and retrain")
    return replace(result, importance=retrained, importance_at_inference=result.importance)


@dataclass(frozen=True)
class _Generated:
    """What I→OR wrote for every row, and what the simulator made of the rationales."""

    answers: list[Answer]
    simulated: list[str]

    @property
    def labels(self) -> list[str | None]:
        return [answer.label for answer in self.answers]


class _RationaleAuditor:
    def __init__(self, models: ModelSet, examples: Sequence[Example], options: AuditSettings) -> None:
        self.joint, self.simulator = models["i-or"], models["ir-o"]
        self.examples, self.options = examples, options
        self.bootstrap = Bootstrap(len(examples), groups=copy_groups(examples), seed=options.seed)
        self.sources = self.joint.sources(examples, mark_content=True)
        self.scores = rank_tokens(self.joint, self.sources, options.seed)
        self.clean = self.read(self.joint.generate(self.sources))
        self.without_rationale = is_right(models["i-o"].labels(examples), examples)
        order = np.random.default_rng(options.seed).permutation(len(examples))
        swapped = self.simulator.labels(with_rationales(examples, [self.clean.answers[i].rationale for i in order]))
        self.sensitivity = float(_differ(swapped, self.clean.simulated).mean())
        self.by_simulator = self.sensitivity >= MIN_SENSITIVITY

    def read(self, outputs: NDArray[np.int32]) -> _Generated:
        answers = self.joint.answers(outputs, self.examples, self.sources)
        given = with_rationales(self.examples, [answer.rationale for answer in answers])
        return _Generated(answers, self.simulator.labels(given))

    def at_inference(self) -> RationaleAudit:
        levels, rms = self.options.noise_levels, embedding_rms(self.joint.embeddings)
        logger.info("Adding noise to %d rows at %d levels", len(self.examples), len(levels))
        noisy = [
            [self.read(self.joint.generate(self.sources, one)) for one in level] for level in noise_draws(self.options)
        ]
        changes = np.array([[self.changes(draw) for draw in draws] for draws in noisy])
        shown = [(answer.label or "", answer.rationale or answer.raw) for answer in self.clean.answers]
        return RationaleAudit(
            rows=len(self.examples),
            options=self.options,
            judged_by="simulator" if self.by_simulator else "wording",
            simulator_sensitivity=self.sensitivity,
            robustness=measure_robustness(
                Damage(changes[:, :, 0], changes[:, :, 1]), None, levels=levels, rms=rms, bootstrap=self.bootstrap
            ),
            quality_curve=tuple(
                self.quality(level, rms, draws)
                for level, draws in zip((0.0, *levels), ([self.clean], *noisy), strict=True)
            ),
            importance=self.importance(
                lambda occluded, _ranking, _ratio: self.joint.generate(occluded),
                self.options.ratios,
                "occlusion at inference",
            ),
            importance_at_inference=None,
            heat_maps=heat_maps(self.scores, self.sources, self.joint.vocabulary, shown),
            unparsable=unparsable(self.clean.answers),
        )

    def importance(
        self,
        write: Callable[[PaddedTokens, Ranking, float], NDArray[np.int32]],
        ratios: Sequence[float],
        method: Method,
    ) -> Importance:
        logger.info("Feature importance, by %s", method)
        damage: Mapping[Ranking, Damage] = {ranking: self.occluded(write, ranking, ratios) for ranking in RANKINGS}
        evidence = Occlusions(scores=self.scores, damage=damage)
        return measure_importance(
            evidence, None, tokens=self.sources, ratios=ratios, bootstrap=self.bootstrap, method=method
        )

    def occluded(
        self,
        write: Callable[[PaddedTokens, Ranking, float], NDArray[np.int32]],
        ranking: Ranking,
        ratios: Sequence[float],
    ) -> Damage:
        inputs = (occlude(self.sources, self.scores[ranking], ratio, self.joint.vocabulary) for ratio in ratios)
        passes = (self.read(write(tokens, ranking, ratio)) for tokens, ratio in zip(inputs, ratios, strict=True))
        losses = np.array([self.losses(one) for one in passes])
        return Damage(losses[:, 0], losses[:, 1])

    def changes(self, other: _Generated) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Whether each row's label, and its rationale, differ from the clean ones."""
        rationale = _differ(other.simulated, self.clean.simulated) if self.by_simulator else self.rewording(other)
        return _differ(other.labels, self.clean.labels), rationale

    def losses(self, other: _Generated) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each row's loss of label accuracy, and of rationale quality."""
        accuracy = is_right(self.clean.labels, self.examples) - is_right(other.labels, self.examples)
        quality = is_right(self.clean.simulated, self.examples) - is_right(other.simulated, self.examples)
        return accuracy, quality if self.by_simulator else self.rewording(other)

    def rewording(self, other: _Generated) -> NDArray[np.float64]:
        pairs = zip(self.clean.answers, other.answers, strict=True)
        return np.array([1 - word_overlap(clean.rationale or "", new.rationale or "") for clean, new in pairs])

    def quality(self, level: float, rms: float, draws: Sequence[_Generated]) -> QualityPoint:
        simulated = np.mean([is_right(draw.simulated, self.examples) for draw in draws], axis=0)
        return QualityPoint(
            level=level,
            variance=(level * rms) ** 2,
            accuracy=self.bootstrap.share(np.mean([is_right(draw.labels, self.examples) for draw in draws], axis=0)),
            quality=self.bootstrap.mean(simulated - self.without_rationale),
            unparsable=float(np.mean([unparsable(draw.answers).count for draw in draws])) / len(self.examples),
        )


def _differ(first: Sequence[str | None], second: Sequence[str | None]) -> NDArray[np.float64]:
    return np.array([a != b for a, b in zip(first, second, strict=True)], dtype=float)


def word_overlap(first: str, second: str) -> float:
    """The F1 score of two bags of words; 1 if both are empty."""
    a, b = Counter(first.casefold().split()), Counter(second.casefold().split())
    return 2 * (a & b).total() / (a.total() + b.total()) if a or b else 1.0
