"""Runs many tokenized rows through a model in one precision, in the quickest batches that give its own results."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer import precision
from knn_pipeline.models.transformer.architectures import is_registered
from knn_pipeline.models.transformer.hooks import Embeddings, install_hooks
from knn_pipeline.models.transformer.layers import Layers
from knn_pipeline.models.transformer.model_copy import FAILURES, ModelCopy, has_known_code, model_errors
from knn_pipeline.models.transformer.packed import PackedPass, can_pack
from knn_pipeline.models.transformer.passes import Batching, ModelPass, generate, score_continuations, score_outputs
from knn_pipeline.models.transformer.tokens import IDS, TokenBatch, Tokens, collate
from knn_pipeline.types import Representation

logger = logging.getLogger(__name__)
# The work on a batch, which is also given the numbers of its rows.
_Step = Callable[[TokenBatch, list[int]], list[Tensor]]

# Enough to run products at full rate; on a CPU, few enough for the activations to stay in its caches.
_CPU_TOKENS = 1_024
_ACCELERATOR_TOKENS = 16_384
# Language models hold (rows, steps, vocabulary) logits.
_ANSWER_ROWS = 256
_GENERATION_ROWS = 32
_LEAST_TOLERANCE = 2e-3
_TOLERANCE_IN_EPSILONS = 8
_ROUNDING = threading.Lock()


def batch_tokens(device: torch.device) -> int:
    """The most tokens of a batch, with its padding."""
    return _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS


class Runner:
    """A copy of the model, with its products in `dtype` or, if that is None, in the model's own type.

    Args:
        answers: The tokens of a language model's candidate labels.
        probe: The rows on which the batching is chosen, at the first use.
    """

    dtype: torch.dtype | None = None

    def __init__(
        self, model: PreTrainedModel, layers: Layers, answers: Sequence[list[int]], probe: Sequence[Tokens]
    ) -> None:
        self._original, self._layers, self._answers, self._probe = model, layers, answers, probe
        self._copied = ModelCopy(model, partial(install_hooks, layers))
        self._model = self._copied.model
        self._fast: dict[tuple[torch.dtype, torch.device], Runner] = {}

    def run(
        self,
        rows: Sequence[Tokens],
        embeddings: Embeddings | None = None,
        *,
        wanted: Sequence[Representation],
        predict: bool,
        batch_size: int | None = None,
    ) -> list[Tensor]:
        """A `ModelPass`'s results for all the rows. They are on the CPU, or where the `embeddings` are."""
        most = batch_size or (None if self._layers.kind == "classifier" else _ANSWER_ROWS)
        return self._run(rows, most, lambda batch, _: self._pass(batch, wanted, predict=predict), embeddings)

    def generate(self, rows: Sequence[Tokens], max_new_tokens: int, batch_size: int | None) -> list[Tensor]:
        """What `generate` gives, for all the rows."""
        most = batch_size or _GENERATION_ROWS
        return self._run(rows, most, lambda batch, _: generate(self._copied, batch, max_new_tokens))

    def score_answers(self, rows: Sequence[Tokens], answers: list[list[int]], batch_size: int | None) -> list[float]:
        """The log-probability of each row's answer."""
        if self._layers.kind == "causal_lm" or not rows:
            with model_errors(self._model, "a prompt with its answer"):
                return score_continuations(self._copied, [row[IDS] for row in rows], answers)
        score = partial(score_outputs, self._copied, answers)
        return self._run(rows, batch_size or _GENERATION_ROWS, score)[0].tolist()

    def fast(self) -> "Runner":
        """A runner with 16-bit products, or this one if the device or the model's code does not allow them."""
        dtype = precision.fast_dtype(self._original)
        if dtype is None or not self._copied.is_private:
            return self
        with _ROUNDING:  # It holds a rounded copy of the matrices, so make only one.
            if (key := (dtype, self._model.device)) not in self._fast:
                self._fast = {key: self if precision.is_quantised(self._model) else self._rounded(dtype)}
            return self._fast[key]

    @cached_property
    def batching(self) -> Batching:
        """Of the batchings that suit the model's code, the first to give its own results on each row alone."""
        layers, site = self._layers, max(self._layers.taps)
        wanted = [Representation(layers.count, site, layers.pooling)]
        wanted += [Representation(layers.count - 1, site, "mean")] if layers.count > 1 else []
        tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_IN_EPSILONS * torch.finfo(self._model.dtype).eps)

        @cache
        def trial(batching: Batching, *numbers: int) -> list[Tensor]:
            batch = collate([self._probe[i] for i in numbers], self._model)
            with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
                return self._pass_for(batching, ())(batch, wanted, predict=True)

        for batching in self._suitable_batchings():
            numbers = (0, 2) if batching == "equal" else (1, 0)
            with model_errors(self._model, "a plain text"):
                expected = [torch.cat(tables) for tables in zip(*(trial("single", i) for i in numbers), strict=True)]
            try:
                if all(_is_close(*pair, tolerance) for pair in zip(trial(batching, *numbers), expected, strict=True)):
                    return batching
            except FAILURES as error:
                logger.debug("The %s batching fails on this model: %r", batching, error)
        return "single"

    def _suitable_batchings(self) -> list[Batching]:
        model, registered = self._model, is_registered(self._model.config)
        # Dynamic quantisation takes its scale from the whole batch, so that rows change each other's results.
        if precision.is_quantised(model):
            return []
        if not (self._layers.pads and self._copied.is_private and (has_known_code(model) or registered)):
            return ["equal"]
        return ["packed", "padded", "equal"] if can_pack(model) and not registered else ["padded", "equal"]

    @cached_property
    def _pass(self) -> ModelPass | PackedPass:
        return self._pass_for(self.batching, self._answers)

    def _pass_for(self, batching: Batching, answers: Sequence[list[int]]) -> ModelPass | PackedPass:
        if batching == "packed":
            return PackedPass(self._model, self.dtype)
        return ModelPass(self._copied, self._layers, answers, batching)

    def _rounded(self, dtype: torch.dtype) -> "Runner":
        runner, layers = Runner(self._original, self._layers, self._answers, self._probe), self._layers
        if not runner._copied.is_private:  # The user has hooked the model since, and its own weights must stay.
            return self
        runner.dtype, runner.batching = dtype, self.batching
        if self.batching != "packed":
            precision.lower_precision(runner._model, layers, dtype)
        if self.batching not in ("packed", "padded"):
            top = Representation(layers.count, max(layers.taps), "mean")
            try:
                runner.run(self._probe[:1], wanted=[top], predict=layers.kind == "classifier")
            except ModelError as error:
                logger.warning("This model cannot run in 16 bits, so 'exact' precision is used. %s", error.__cause__)
                return self
        return runner

    def _batches(self, rows: Sequence[Tokens], max_rows: int | None) -> Iterator[list[int]]:
        """The rows' numbers, shortest first, in batches within the budget of tokens. A longer row goes alone."""
        end, max_tokens = getattr(self._model.config, "eos_token_id", None), batch_tokens(self._model.device)
        # Without padding, BART's head also wants equally many end tokens in all rows of a batch.
        shapes, batch = [(len(row[IDS]), row[IDS].count(end)) for row in rows], list[int]()  # type: ignore[arg-type]
        for row in sorted(range(len(rows)), key=shapes.__getitem__):
            if batch and (
                (len(batch) + 1) * shapes[row][0] > max_tokens
                or len(batch) == (1 if self.batching == "single" else max_rows)
                or (self.batching == "equal" and shapes[row] != shapes[batch[0]])
            ):
                yield batch
                batch = []
            batch.append(row)
        yield from [batch] if batch else []

    def _run(
        self, rows: Sequence[Tokens], max_rows: int | None, step: _Step, embeddings: Embeddings | None = None
    ) -> list[Tensor]:
        """The tables that `step` gives for each batch, joined in the order of the rows."""
        tables, device = list[Tensor](), "cpu" if embeddings is None else embeddings.vectors.device
        casts, least = self.dtype is not None and self.batching != "packed", len(self._probe[0][IDS])
        for numbers in self._batches(rows, max_rows):
            batch = collate([rows[i] for i in numbers], self._model)
            with (
                model_errors(self._model, f"an input of {batch[IDS].shape[1]} tokens"),
                torch.autocast(batch[IDS].device.type, dtype=self.dtype, enabled=casts),
                nullcontext() if embeddings is None else embeddings.swapped_in(self._model, numbers, batch[IDS]),
            ):
                try:
                    parts = step(batch, numbers)
                except RuntimeError as error:
                    # A model that merges tokens, as CANINE and Funnel do, fails on very few unless they are padded.
                    if batch[IDS].shape[1] >= least or isinstance(error, torch.OutOfMemoryError):
                        raise
                    parts = step(collate([rows[i] for i in numbers], self._model, least), numbers)
            tables = tables or [part.new_empty(len(rows), *part.shape[1:], device=device) for part in parts]
            for table, part in zip(tables, parts, strict=True):
                table[numbers] = part.to(device)
        return tables


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    scale = expected.norm(dim=1).clamp(min=1)
    return actual.shape == expected.shape and bool(((actual - expected).norm(dim=1) <= tolerance * scale).all())
