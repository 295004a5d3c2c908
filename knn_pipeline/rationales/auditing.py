"""Do the joint model's rationales move with its labels? Both tests, with tokens hidden at inference or in training."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from knn_pipeline.analysis.audit.perturbing import (
    RANKINGS,
    AuditSettings,
    PaddedTokens,
    Scores,
    attribute,
    embedding_rms,
)
from knn_pipeline.analysis.results import Bootstrap, Estimate
from knn_pipeline.corpora.rationales import has_split, public_set
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.options import (
    Location,
    RationaleAuditOptions,
    RationaleReproduceOptions,
    TrainingOptions,
    options_of,
    with_options,
)
from knn_pipeline.rationales.examples import (
    SEPARATOR,
    Answer,
    Unparsable,
    copy_groups,
    read_examples,
    sample,
    unparsable,
)
from knn_pipeline.rationales.models import (
    ModelSet,
    ModelSources,
    RationaleModel,
    Written,
    base_model_note,
    digest,
    load_config,
)
from knn_pipeline.rationales.training import FineTuning
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)
MIN_SENSITIVITY = 0.05


def rank_tokens(joint: RationaleModel, sources: PaddedTokens, seed: int) -> list[Scores]:
    """The tokens' scores in the order of `RANKINGS`: for the label, for the rationale, and at random."""
    spans = output_spans(joint, outputs := joint.generate(sources))

    def decoded_logits(rows: NDArray[np.int64], batch: TokenBatch) -> list[torch.Tensor]:
        """The sums of the decoded tokens' logits over the label and over the rationale, by teacher forcing."""
        width = 1 + int(np.flatnonzero(spans[:, rows].any(axis=(0, 1))).max(initial=0))
        written = torch.from_numpy(outputs[rows, : width + 1]).long().to(joint.device)
        logits = joint.network.eval()(**batch, decoder_input_ids=written[:, :-1], use_cache=False).logits
        chosen = logits.gather(-1, written[:, 1:, None])[..., 0]
        return list((chosen * torch.from_numpy(spans[:, rows, :width]).to(joint.device)).sum(dim=-1))

    # A backward pass keeps every layer's activations and every position's logits, so its batches are smaller.
    compute = partial(attribute, joint.embeddings, sources, decoded_logits, max(1, joint.rows_per_batch // 4))
    return [*joint.cached(compute, "attribution", sources.columns["input_ids"], outputs), sources.random_scores(seed)]


def output_spans(joint: RationaleModel, outputs: Written) -> NDArray[np.bool_]:
    """(2, rows, steps): which generated tokens are the label, and which the rationale.

    The separator and special tokens are neither. Without a separator, the first token is taken for the label.
    """
    before, both = joint.tokenizer(text_target=["a", f"a {SEPARATOR}"], add_special_tokens=False)["input_ids"]
    separator, written = both[len(before) :], outputs[:, 1:]
    ordinary = ~np.isin(written, joint.tokenizer.all_special_ids)
    padded = np.pad(written, ((0, 0), (0, len(separator))), constant_values=-1)
    matches = (np.lib.stride_tricks.sliding_window_view(padded, len(separator), axis=1) == separator).all(axis=-1)
    found = matches.any(axis=1, keepdims=True)
    label_end = np.where(found, matches.argmax(axis=1, keepdims=True), ordinary.argmax(axis=1, keepdims=True) + 1)
    steps = np.arange(written.shape[1])
    return np.stack([ordinary & (steps < label_end), ordinary & (steps >= label_end + found * len(separator))])


@dataclass(frozen=True, kw_only=True)
class Retraining:
    """What ROAR needs. It trains three models for each ratio, with the options that I→OR was trained with.

    Attributes:
        data: The training rows. By default the train split of the public data set that is audited.
        ratios: By default those of the audit.
        base_model: The checkpoint to start from. By default the one that I→OR was trained from.
    """

    data: Data | None = None
    ratios: Sequence[float] | None = None
    base_model: Location | None = None


class Retrainer:
    """Remove and retrain (ROAR; Hooker and others, 2019), for the I→OR model.

    A model can fail on occluded inputs just because it has never seen their like. One that was trained on them cannot.
    The data and the checkpoint are checked at once, so that a mistake shows before the long work.
    """

    def __init__(
        self, joint: RationaleModel, request: Retraining, data: Data, models: ModelSet, audit: AuditSettings
    ) -> None:
        if request.data is None and not ((dataset := public_set(data)) and has_split(data, dataset, "train")):
            raise DataError("Retraining needs the training rows. Give them as Retraining(data=...) (--train-data).")
        checked = options_of(RationaleReproduceOptions, {"retrain_ratios": request.ratios})["retrain_ratios"]
        self.ratios, self._seed, record = sorted(set(checked or audit.ratios)), audit.seed, models.records["i-or"]
        self._joint, self._folder = joint, models.cache or cache_folder() / "rationales"
        if not (base := request.base_model or record["base_model"]) and not base_model_note(record).is_file():
            raise ModelError(
                "Retraining needs the checkpoint that I→OR was trained from. That was a local folder, whose path the "
                "model does not record. Give it as Retraining(base_model=...) (--base-model)."
            )
        load_config(base := str(base or base_model_note(record).read_text(encoding="utf-8")))
        source, options = data if request.data is None else request.data, TrainingOptions(**record["options"])
        self._tuning = FineTuning.of(base, source, read_examples(source, models.task, "train"), models.task, options)

    def write(self, occluded: PaddedTokens, ranking: int, ratio: float) -> Written:
        """What a model writes for these occluded inputs, once trained on rows that were occluded in the same way."""
        (sources, targets, scores), tuning = self._ranked, self._tuning
        sources = sources.occluded(self._joint.tokenizer, scores[ranking], ratio)
        key = digest(tuning.base, tuning.options, *(one.columns["input_ids"] for one in (sources, targets, occluded)))
        work = self._folder / f"retraining-{key}"

        def compute() -> Written:
            logger.info("Retraining without %.0f%% of the tokens (%s ranking)", 100 * ratio, RANKINGS[ranking])
            model = replace(self._joint, network=tuning.untrained("i-or", self._joint.device).network, cache=None)
            tuning.fit(model, sources, targets, work)
            return model.generate(occluded)

        outputs = replace(self._joint, cache=self._folder).cached(compute, key)
        shutil.rmtree(work, ignore_errors=True)
        return outputs

    @cached_property
    def _ranked(self) -> tuple[PaddedTokens, PaddedTokens, list[Scores]]:
        """The training rows' sources and targets, and the rankings of the sources' tokens."""
        logger.info("Attributing %d training rows", len(rows := self._tuning.rows))
        sources = self._joint.sources(rows, mark_content=True)
        return sources, self._joint.targets(rows), rank_tokens(self._joint, sources, self._seed + 1)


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
            other = read(write(sources.occluded(joint.tokenizer, scores[ranking], ratio), ranking, ratio))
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
        heat_maps=heat_maps(scores[:2], sources, joint.tokenizer, shown),
        unparsable=unparsable(clean.answers),
    )


def _word_overlap(*answers: Answer) -> float:
    """The F1 score of two rationales as bags of words; 1 if both are empty."""
    a, b = (Counter((answer.rationale or "").casefold().split()) for answer in answers)
    return 2 * (a & b).total() / (a.total() + b.total()) if a or b else 1.0
