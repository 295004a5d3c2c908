"""Ranking an I→OR model's input tokens by gradient, and retraining it with the highest ranked hidden."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.perturbing import RANKINGS, AuditSettings, PaddedTokens, Scores, attribute
from knn_pipeline.corpora.rationales import has_split, public_set
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.options import Location, RationaleReproduceOptions, TrainingOptions, options_of
from knn_pipeline.rationales.examples import read_examples
from knn_pipeline.rationales.models import ModelSet, base_model_note, load_config
from knn_pipeline.rationales.prompts import SEPARATOR
from knn_pipeline.rationales.seq2seq import RationaleModel, Written, digest
from knn_pipeline.rationales.training import FineTuning
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)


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
        sources = sources.occluded(self._joint.vocabulary, scores[ranking], ratio)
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
