"""Runs many tokenized rows through a model in one precision: sorted by length, batched by a budget of tokens."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.hooks import Embeddings, Vectors, last_position, swapping
from knn_pipeline.models.transformer.packed import PackedPass
from knn_pipeline.models.transformer.passes import (
    ModelPass,
    PassSettings,
    copy_for,
    generate,
    score_continuations,
    score_outputs,
)
from knn_pipeline.models.transformer.precision import is_quantised, lower_precision
from knn_pipeline.models.transformer.probing import Batching, model_errors, pass_for, quickest_batching
from knn_pipeline.models.transformer.tokens import TokenBatch, Tokens, collate, padding_id, plan_batches
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import Representation

logger = logging.getLogger(__name__)

# Enough to run products at full rate; on a CPU, few enough for the activations to stay in its caches.
_CPU_TOKENS = 1_024
_ACCELERATOR_TOKENS = 16_384
# Language models hold (rows, steps, vocabulary) logits.
_ANSWER_ROWS = 256
_GENERATION_ROWS = 32


def batch_tokens(device: torch.device) -> int:
    """The most tokens of a batch, with its padding."""
    return _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS


class Runner:
    """A copy of the model, with its products in `dtype` or, if that is None, in the model's own type.

    Args:
        probe: The rows on which the batching is chosen, at the first use.
        batching: How rows share a pass, if that is known already.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: PassSettings,
        probe: Sequence[Tokens],
        *,
        dtype: torch.dtype | None = None,
        batching: Batching | None = None,
    ) -> None:
        self.dtype = dtype
        self.copied = copy_for(model, settings)
        self._model, self._settings, self._probe, self._batching = self.copied.model, settings, probe, batching
        self._pad_id = padding_id(model)
        if dtype is not None and self.copied.is_private and batching != "packed":
            lower_precision(self._model, settings.layers, dtype)

    @property
    def batching(self) -> Batching:
        if self._batching is None:
            self._batching = quickest_batching(self.copied, self._settings, self._probe)
        return self._batching

    @cached_property
    def _pass(self) -> ModelPass | PackedPass:
        return pass_for(self.batching, self.copied, self._settings, self.dtype)

    def rounded(self, model: PreTrainedModel, dtype: torch.dtype) -> "Runner":
        """A runner of the same model with products in `dtype`, or this one if the model's code does not allow it."""
        if not self.copied.is_private or is_quantised(model):
            return self
        runner = Runner(model, self._settings, self._probe, dtype=dtype, batching=self.batching)
        if self.batching not in ("packed", "padded"):
            top = Representation(self._settings.layers.count, max(self._settings.layers.taps), "mean")
            try:
                runner.run(self._probe[:1], [top], predict=self._settings.kind == "classifier", batch_size=None)
            except ModelError as error:
                logger.warning("This model cannot run in 16 bits, so 'exact' precision is used. %s", error.__cause__)
                return self
        return runner

    def collate(self, rows: Sequence[Tokens]) -> TokenBatch:
        """The rows as one batch on the model's device."""
        return collate(rows, pad_id=self._pad_id, device=self._model.device)

    @torch.no_grad()
    def run(
        self,
        rows: Sequence[Tokens],
        representations: Sequence[Representation],
        *,
        predict: bool,
        batch_size: int | None,
    ) -> tuple[Tensor, Vectors]:
        """Logits (n, classes), with no columns unless `predict`, and vectors (n, hidden): float32, on the CPU."""
        is_classifier = self._settings.kind == "classifier"
        classes = (
            len((self._model.config.id2label or ()) if is_classifier else self._settings.answers) if predict else 0
        )
        logits = torch.empty(len(rows), classes, dtype=torch.float32, device="cpu")
        vectors = {wanted: logits.new_empty(len(rows), self._settings.layers.width) for wanted in representations}
        if not predict and not representations:
            return logits, vectors
        for numbers in self._batches(rows, batch_size or (None if is_classifier else _ANSWER_ROWS)):
            batch_logits, batch_vectors = self._run(self.collate([rows[i] for i in numbers]), representations, predict)
            places = torch.tensor(numbers, device="cpu")
            if predict and batch_logits is not None:
                if batch_logits.shape[1:] != (classes,):
                    raise ModelError(
                        f"The model gives logits of shape {tuple(batch_logits.shape[1:])} for a text, but its config "
                        f"names {classes} labels. Set config.id2label to one name for each output."
                    )
                logits[places] = batch_logits.cpu()
            for wanted, table in vectors.items():
                table[places] = batch_vectors[wanted].cpu()
        return logits, vectors

    def forward(
        self, batch: TokenBatch, representations: Sequence[Representation], embeddings: Embeddings, predict: bool
    ) -> tuple[Tensor, Vectors]:
        """Differentiable logits and vectors of a padded batch, whose tokens have these `embeddings`."""
        model_pass, ids, mask = self._pass, batch["input_ids"], batch["attention_mask"]
        if isinstance(model_pass, PackedPass):
            with swapping(self.copied, ids, embeddings):
                scores, found = model_pass(batch, representations, predict=predict)
            return torch.empty(len(ids), 0, device=ids.device) if scores is None else scores, found
        lengths = (last_position(mask) + 1).tolist()
        groups = self._groups([row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)])
        logits, vectors = [], []
        for group in groups:
            rows, length = ids.new_tensor(group), max(lengths[i] for i in group)
            part = {name: column[rows, :length] for name, column in batch.items()}
            output = model_pass(part, representations, predict=predict, embeddings=embeddings.part(rows, length))
            logits.append(torch.empty(len(rows), 0, device=ids.device) if output[0] is None else output[0])
            vectors.append(output[1])
        back = torch.tensor([i for group in groups for i in group]).argsort()
        return torch.cat(logits)[back], {r: torch.cat([part[r] for part in vectors])[back] for r in representations}

    @torch.no_grad()
    def generate(
        self, rows: Sequence[Tokens], *, max_new_tokens: int, batch_size: int | None
    ) -> list[tuple[list[int], float]]:
        """Each row's greedy continuation and its probability."""
        answers: dict[int, tuple[list[int], float]] = {}
        for numbers in self._batches(rows, batch_size or _GENERATION_ROWS):
            batch = self.collate([rows[i] for i in numbers])
            tokens, scores = generate(self.copied, batch, max_new_tokens=max_new_tokens, pad_id=self._pad_id)
            answers.update(zip(numbers, zip(tokens, scores, strict=True), strict=True))
        return [answers[i] for i in range(len(rows))]

    @torch.no_grad()
    def score_answers(self, rows: Sequence[Tokens], answers: Sequence[list[int]], *, batch_size: int | None) -> Floats:
        """The log-probability of each row's answer."""
        with model_errors(self._model, "a prompt with its answer"):
            if self._settings.kind == "causal_lm":
                return np.array(score_continuations(self.copied, [row.ids for row in rows], answers))
            scores = np.empty(len(rows))
            for numbers in self._batches(rows, batch_size or _GENERATION_ROWS):
                batch = self.collate([rows[i] for i in numbers])
                scores[numbers] = score_outputs(self.copied, batch, [answers[i] for i in numbers])
            return scores

    def _groups(self, rows: Sequence[list[int]]) -> list[list[int]]:
        """The numbers of the rows that may share a batch. BART's head wants equally many end tokens in all."""
        if self.batching in ("packed", "padded"):
            return [list(range(len(rows)))]
        end, groups = getattr(self._model.config, "eos_token_id", None), defaultdict[object, list[int]](list)
        for number, ids in enumerate(rows):
            shape = len(ids), sum(token == end for token in ids)
            groups[number if self.batching == "single" else shape].append(number)
        return list(groups.values())

    def _batches(self, rows: Sequence[Tokens], max_rows: int | None) -> list[list[int]]:
        max_tokens = batch_tokens(self._model.device)
        return [
            [group[i] for i in batch]
            for group in self._groups([row.ids for row in rows])
            for batch in plan_batches([len(rows[i].ids) for i in group], max_tokens=max_tokens, max_rows=max_rows)
        ]

    def _run(
        self, batch: TokenBatch, representations: Sequence[Representation], predict: bool
    ) -> tuple[Tensor | None, Vectors]:
        ids, casts = batch["input_ids"], self.dtype is not None and self.batching != "packed"
        errors = model_errors(self._model, f"an input of {ids.shape[1]} tokens")
        with errors, torch.autocast(ids.device.type, dtype=self.dtype, enabled=casts):
            try:
                return self._pass(batch, representations, predict=predict)
            except RuntimeError as error:
                # A model that merges tokens, as CANINE and Funnel do, fails on very few unless they are padded.
                missing = len(self._probe[0].ids) - ids.shape[1]
                if missing <= 0 or isinstance(error, torch.OutOfMemoryError):
                    raise
            fills = {"input_ids": self._pad_id, "special_tokens_mask": 1}
            padded = {name: pad(column, (0, missing), value=fills.get(name, 0)) for name, column in batch.items()}
            return self._pass(padded, representations, predict=predict)
