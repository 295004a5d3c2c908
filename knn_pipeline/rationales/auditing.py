"""Do the joint model's rationales move with its labels? Both tests, for free-text rationales."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.association import (
    HeatMap,
    Importance,
    Robustness,
    heat_maps,
    measure_importance,
    measure_robustness,
)
from knn_pipeline.analysis.audit.perturbing import AuditSettings, PaddedTokens, embedding_rms
from knn_pipeline.analysis.rates import Bootstrap
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.options import RationaleAuditOptions, with_options
from knn_pipeline.rationales.examples import copy_groups, read_examples, sample
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.rationales.occlusion import Retrainer, Retraining, rank_tokens
from knn_pipeline.rationales.prompts import Answer, Unparsable, unparsable
from knn_pipeline.rationales.seq2seq import Written
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)

MIN_SENSITIVITY = 0.05


@dataclass(frozen=True)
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


class _Generated(NamedTuple):
    """What I→OR wrote for every row. `labels` is (2, rows): its own, and the simulator's from its rationales."""

    answers: list[Answer]
    labels: NDArray[np.object_]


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
    settings, found = AuditSettings.of(options, seed := options["seed"]), ModelSet(models, options, options["cache"])
    joint, simulator, plain = found.load("i-or", "ir-o", "i-o")
    examples = sample(read_examples(data, found.task, "test", rationales=False), settings.max_rows, seed)
    retrainer = retrain and Retrainer(joint, Retraining() if retrain is True else retrain, data, found, settings)
    gold, bootstrap = np.array([example.label for example in examples], object), Bootstrap(copy_groups(examples), seed)
    sources = joint.sources(examples, mark_content=True)
    scores = rank_tokens(joint, sources, seed)

    def read(outputs: Written) -> _Generated:
        answers = joint.parse(outputs, examples, sources)
        simulated = simulator.labels(examples, [answer.rationale for answer in answers])
        return _Generated(answers, np.array([[answer.label for answer in answers], simulated], object))

    clean, order = read(joint.generate(sources)), np.random.default_rng(seed).permutation(len(examples))
    swapped = simulator.labels(examples, [clean.answers[i].rationale for i in order])
    sensitivity = float(np.mean(clean.labels[1] != swapped))

    def damage(by_labels: NDArray[np.generic], other: _Generated) -> Floats:
        """(2, rows): that of the label and that of the rationale, by its wording if the simulator ignores it."""
        rewording = [1 - _word_overlap(*pair) for pair in zip(clean.answers, other.answers, strict=True)]
        return np.array(by_labels if sensitivity >= MIN_SENSITIVITY else [by_labels[0], rewording], float)

    def importance(ratios: Sequence[float], write: Callable[[PaddedTokens, int, float], Written]) -> Importance:
        """The damage is the loss of label accuracy and of rationale quality."""
        lost = []
        for ranking, ratio in product(range(len(scores)), ratios):
            other = read(write(sources.occluded(joint.vocabulary, scores[ranking], ratio), ranking, ratio))
            lost.append(damage(1.0 * (clean.labels == gold) - (other.labels == gold), other))
        return measure_importance(np.reshape(lost, (len(scores), len(ratios), 2, -1)), None, ratios, bootstrap)

    logger.info("Adding noise to %d rows at %d levels", len(examples), len(settings.noise_levels))
    noisy = [[read(joint.generate(sources, noise)) for noise in draws] for draws in settings.noise_draws]
    changes = np.array([[damage(draw.labels != clean.labels, draw) for draw in draws] for draws in noisy])
    curve, rms, without_rationale = [], embedding_rms(joint.embeddings), gold == plain.labels(examples)
    for level, draws in zip((0.0, *settings.noise_levels), ([clean], *noisy), strict=True):
        accuracy, simulated = np.mean([draw.labels == gold for draw in draws], axis=0)
        bad = float(np.mean([answer.problem is not None for draw in draws for answer in draw.answers]))
        quality = bootstrap.mean(simulated - without_rationale)
        curve.append(QualityPoint(level, (level * rms) ** 2, bootstrap.share(accuracy), quality, bad))
    at_inference = importance(settings.ratios, lambda tokens, *_: joint.generate(tokens))
    retrained = retrainer and replace(importance(retrainer.ratios, retrainer.write), method="remove and retrain")
    shown = [(answer.label or "", answer.rationale or answer.raw) for answer in clean.answers]
    return RationaleAudit(
        rows=len(examples),
        options=settings,
        judged_by="simulator" if sensitivity >= MIN_SENSITIVITY else "wording",
        simulator_sensitivity=sensitivity,
        robustness=measure_robustness(changes, None, settings.noise_levels, bootstrap),
        quality_curve=tuple(curve),
        importance=retrained or at_inference,
        importance_at_inference=at_inference if retrained else None,
        heat_maps=heat_maps(scores[:2], sources, joint.vocabulary, shown),
        unparsable=unparsable(clean.answers),
    )


def _word_overlap(*answers: Answer) -> float:
    """The F1 score of two rationales as bags of words; 1 if both are empty."""
    a, b = (Counter((answer.rationale or "").casefold().split()) for answer in answers)
    return 2 * (a & b).total() / (a.total() + b.total()) if a or b else 1.0
