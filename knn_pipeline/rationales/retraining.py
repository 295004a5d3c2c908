"""Remove and retrain (ROAR; Hooker and others, 2019), for the I→OR model.

A model can fail on occluded inputs just because it has never seen their like. One that was trained on them cannot.
"""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.occlusion import Ranking, occlude
from knn_pipeline.analysis.audit.options import AuditOptions, checked_ratios
from knn_pipeline.analysis.audit.tokens import PaddedTokens
from knn_pipeline.errors import DataError
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.rationales.attribution import rank_tokens
from knn_pipeline.rationales.cache import cached, digest
from knn_pipeline.rationales.fitting import Pairs, TrainingOptions, fit
from knn_pipeline.rationales.models import ModelSet, load_config
from knn_pipeline.rationales.reading import read_examples, whole_public_set
from knn_pipeline.rationales.training import training_rows, untrained
from knn_pipeline.tables import Data

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Retraining:
    """What ROAR needs. It trains three models for each ratio, with the options that I→OR was trained with.

    Attributes:
        data: The training rows. By default the train split of the public data set that is audited.
        ratios: By default those of the audit.
        base_model: The checkpoint to start from. By default the one that I→OR's config names.
    """

    data: Data | None = None
    ratios: Sequence[float] | None = None
    base_model: str | Path | None = None


class Retrainer:
    """Checks its data and checkpoint when made, so that a mistake shows before the long work."""

    def __init__(self, request: Retraining, data: Data, models: ModelSet, audit: AuditOptions) -> None:
        if request.data is None and not whole_public_set(data):
            raise DataError("Retraining needs the training rows. Give them as Retraining(data=...) (--train-data).")
        self.ratios = checked_ratios(request.ratios or audit.ratios, "ratios (--retrain-ratio)")
        record, source = models.records["i-or"], data if request.data is None else request.data
        self._joint, self._seed = models["i-or"], audit.seed
        self._base = str(request.base_model or record["base_model"])
        load_config(self._base)
        self._options = TrainingOptions(**record["options"])
        self._folder = models.cache or cache_folder() / "rationales"
        examples = read_examples(source, models.task, split="train", labels=True, rationales=True)
        self._learn, self._stop = training_rows(source, examples, None, models.task, self._options)
        self._prepared: tuple[Pairs, dict[Ranking, NDArray[np.float32]]] | None = None

    def outputs(self, occluded: PaddedTokens, ranking: Ranking, ratio: float) -> NDArray[np.int32]:
        """What a model writes for these occluded inputs, once trained on rows that were occluded in the same way."""
        pairs, scores = self._prepare()
        pairs = replace(pairs, sources=occlude(pairs.sources, scores[ranking], ratio, self._joint.tokenizer))
        ids = (tokens.columns["input_ids"] for tokens in (pairs.sources, pairs.targets, occluded))
        key = digest(self._base, self._options, *ids)
        work = self._folder / f"retraining-{key}"

        def compute() -> NDArray[np.int32]:
            logger.info("Retraining without %.0f%% of the tokens (%s ranking)", 100 * ratio, ranking)
            fresh = untrained(self._base, "i-or", self._joint.task, self._options, self._joint.device)
            model = replace(self._joint, network=fresh.network, cache=None)
            fit(model, pairs, self._options, work)
            return model.generate(occluded)

        outputs = cached(self._folder, "retrained", key, compute)
        shutil.rmtree(work, ignore_errors=True)
        return outputs

    def _prepare(self) -> tuple[Pairs, dict[Ranking, NDArray[np.float32]]]:
        if self._prepared is None:
            rows = [*self._learn, *self._stop]
            logger.info("Attributing %d training rows", len(rows))
            pairs = Pairs(self._joint.sources(rows, mark_content=True), self._joint.targets(rows), len(self._learn))
            self._prepared = pairs, rank_tokens(self._joint, pairs.sources, self._seed + 1)
        return self._prepared
