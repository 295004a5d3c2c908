"""One forward pass through the model's own code, for each kind of model: a batch in, logits and vectors out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from knn_pipeline.models.transformer.architectures import Kind
from knn_pipeline.models.transformer.hooks import (
    Capture,
    Embeddings,
    Vectors,
    install_swap,
    install_taps,
    last_position,
    pick,
    swapping,
)
from knn_pipeline.models.transformer.layers import Layers, hidden_states_of
from knn_pipeline.models.transformer.model_copy import ModelCopy
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.types import Pooling, Representation

# The positions (n, m) at which the running pass needs a language model's logits.
_READ_AT: ContextVar[Tensor | None] = ContextVar("read_at", default=None)


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    """What a pass needs to know of a model.

    Attributes:
        answers: The tokens of a language model's candidate labels.
        takes_mask: Whether the tokenizer gives an attention mask, which a model otherwise gets only with padding.
    """

    layers: Layers
    kind: Kind
    pooling: Pooling
    answers: Sequence[list[int]]
    takes_mask: bool = True


def copy_for(model: PreTrainedModel, settings: PassSettings) -> ModelCopy:
    """A copy of the model with every hook that a `ModelPass` needs."""
    return ModelCopy(model, partial(_install, settings))


def _install(settings: PassSettings, model: PreTrainedModel) -> list[RemovableHandle]:
    handles = [*install_taps(model, settings.layers), *install_swap(model)]
    if settings.kind == "causal_lm" and (head := model.get_output_embeddings()) is not None:  # type: ignore[no-untyped-call]
        handles.append(head.register_forward_pre_hook(_only_where_read))
    return handles


def model_inputs(batch: TokenBatch, *, takes_mask: bool) -> TokenBatch:
    """What `text-classification` would hand the model."""
    unused = {"special_tokens_mask"} | (
        {"attention_mask"} if not takes_mask and batch["attention_mask"].all() else set()
    )
    return {name: column for name, column in batch.items() if name not in unused}


class ModelPass:
    """Runs a copy of the model. The logits of a language model are the log-probabilities of its candidate labels.

    Args:
        shortcuts: Whether to skip work that nothing reads. Without, the model's `forward` runs just as it is.
    """

    def __init__(self, copied: ModelCopy, settings: PassSettings, *, shortcuts: bool) -> None:
        self.copied, self.settings, self._shortcuts = copied, settings, shortcuts
        self._model = copied.model
        self._options = {"output_hidden_states": True} if settings.layers.taps.get("ffn_output") == () else {}
        # Candidates that differ only in their last token share a pass.
        stems = {tuple(answer[:-1]) for answer in settings.answers} or {()}
        self._stems = sorted(s for s in stems if not any(o != s and o[: len(s)] == s for o in stems))

    def __call__(
        self,
        batch: TokenBatch,
        representations: Sequence[Representation],
        *,
        predict: bool,
        embeddings: Embeddings | None = None,
    ) -> tuple[Tensor | None, Vectors]:
        """Logits (n, classes), or None unless `predict`, and vectors (n, hidden). `embeddings` replace the ids' own."""
        settings, mask = self.settings, batch["attention_mask"]
        last = self._last_position(batch)
        capture = Capture(
            representations,
            settings.layers,
            mask=torch.ones_like(mask[:, :1]) if settings.kind == "seq2seq_lm" else mask,
            last=last,
            head=settings.pooling if predict else None,
            trim=self._shortcuts and settings.layers.position_wise and not (predict and self._stems[0]),
        )
        with self.copied.running():
            if settings.kind != "classifier":
                return self._answer(batch, embeddings, last, capture, predict=predict), capture.vectors
            logits = None
            with capture.listening(), swapping(self.copied, batch["input_ids"], embeddings):
                logits = self._classify(batch, last, capture).float()
            return logits, capture.vectors

    def _last_position(self, batch: TokenBatch) -> Tensor:
        """The last token; for a classifier, the one that its head takes for the last."""
        ids, real, config = batch["input_ids"], batch["attention_mask"].bool(), self._model.config
        if self.settings.kind == "seq2seq_lm":
            return ids.new_zeros(len(ids))
        if self.settings.kind == "classifier" and self.settings.pooling == "last":
            if config.is_encoder_decoder:
                ends = real & torch.isin(ids, ids.new_tensor(getattr(config, "eos_token_id", None) or -1))
                real = torch.where(ends.any(1, keepdim=True), ends, real)
            elif (pad_id := getattr(config.get_text_config(), "pad_token_id", None)) is not None:
                real = real & (ids != pad_id)
        return last_position(real)

    def _logits(self, capture: Capture | None, **inputs: object) -> Tensor:
        output = self._model(**inputs, **self._options)
        if capture and self._options:
            for states in hidden_states_of(output):
                capture.see("ffn_output", states)
        logits: Tensor = output["logits"] if isinstance(output, dict) else output[0]
        return logits

    def _classify(self, batch: TokenBatch, last: Tensor, capture: Capture) -> Tensor:
        model, head = self._model, self.settings.layers.head
        inputs = model_inputs(batch, takes_mask=self.settings.takes_mask)
        if head is None or not self._shortcuts:
            return self._logits(capture, **inputs)
        if model.config.is_encoder_decoder:  # the decoder reads the input too, a step behind
            start = model.config.decoder_start_token_id
            inputs["decoder_input_ids"] = nn.functional.pad(batch["input_ids"][:, :-1], (1, 0), value=start)
            inputs.pop("token_type_ids", None)
        logits: Tensor = model.get_submodule(head)(pick(model.base_model(**inputs, use_cache=False)[0], last))
        return logits

    def _answer(
        self, batch: TokenBatch, embeddings: Embeddings | None, last: Tensor, capture: Capture, *, predict: bool
    ) -> Tensor | None:
        """Σ log p(token | prompt, earlier tokens) for each candidate; with none, log p of every next token."""
        ids, mask, encoded = batch["input_ids"], batch["attention_mask"], None
        if self.settings.kind == "seq2seq_lm" and self._shortcuts:
            with swapping(self.copied, ids, embeddings):
                encoded = self._model.get_encoder()(input_ids=ids, attention_mask=mask)

        def follow(stem: tuple[int, ...], capture: Capture | None = None) -> Tensor:
            with swapping(self.copied, ids, embeddings if encoded is None else None):
                if self.settings.kind == "causal_lm":
                    return self._continue(ids, mask, last, stem, capture).float().log_softmax(-1)
                source = {"input_ids": ids} if encoded is None else {"encoder_outputs": encoded}
                start = mask.new_tensor([start_token(self._model), *stem]).repeat(len(mask), 1)
                logits = self._logits(capture, **source, attention_mask=mask, decoder_input_ids=start, use_cache=False)
                return logits.float().log_softmax(-1)

        with capture.listening():
            steps = follow(self._stems[0] if predict else (), capture)
        if not predict:
            return None
        if not self.settings.answers:
            return steps[:, 0]
        scores: dict[int, Tensor] = {}
        for number, stem in enumerate(self._stems):
            steps = follow(stem) if number else steps
            for index, answer in enumerate(self.settings.answers):
                if index not in scores and tuple(answer[:-1]) == stem[: len(answer) - 1]:
                    scores[index] = steps[:, list(range(len(answer))), answer].sum(1)
        return torch.stack([scores[index] for index in sorted(scores)], dim=1)

    def _continue(
        self, ids: Tensor, mask: Tensor, last: Tensor, stem: tuple[int, ...], capture: Capture | None
    ) -> Tensor:
        """A causal model's logits (n, 1 + len(stem), vocabulary) at the prompt's end and at each token of `stem`."""
        positions = last[:, None] + torch.arange(len(stem) + 1, device=last.device)
        if stem:
            places = (torch.arange(len(mask), device=last.device)[:, None], positions[:, 1:])
            mask = nn.functional.pad(mask, (0, len(stem))).index_put(places, mask.new_ones(()))
            ids = nn.functional.pad(ids, (0, len(stem))).index_put(places, ids.new_tensor(stem))
        with _reading_at(positions if self._shortcuts else None):
            logits = self._logits(capture, input_ids=ids, attention_mask=mask, use_cache=False)
        return logits if self._shortcuts else _at(logits, positions)


def start_token(model: PreTrainedModel) -> int:
    """The token with which a sequence-to-sequence model's decoder begins."""
    configs = (model.config, model.generation_config)
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in tokens if token is not None), 0)


@contextmanager
def _reading_at(positions: Tensor | None) -> Iterator[None]:
    token = _READ_AT.set(positions)
    try:
        yield
    finally:
        _READ_AT.reset(token)


def _only_where_read(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
    """Spare the language-model head, often the largest matrix of all, the tokens of the prompt."""
    return None if (positions := _READ_AT.get()) is None else (_at(args[0], positions),)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.take_along_dim(positions[..., None].to(states.device), dim=1)


def generate(
    copied: ModelCopy, batch: TokenBatch, *, max_new_tokens: int, pad_id: int
) -> tuple[list[list[int]], list[float]]:
    """Each row's greedy continuation up to its end token, and the probability of that continuation."""
    model: Any = copied.model  # `generate` comes from a mixin
    ids, mask = batch["input_ids"], batch["attention_mask"]
    if not model.config.is_encoder_decoder:  # generation appends on the right, so here the padding goes on the left
        order = mask.argsort(dim=1, stable=True)
        ids, mask = ids.gather(1, order), mask.gather(1, order)
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    config = type(model.generation_config).from_dict(model.generation_config.to_dict())
    config.update(**plain, temperature=None, top_p=None, top_k=None, min_length=0, max_length=None, use_cache=True)
    config.update(max_new_tokens=max_new_tokens, pad_token_id=pad_id, return_dict_in_generate=True, output_logits=True)
    with copied.running():
        output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
    new = output.sequences[:, -len(output.logits) :]
    steps = torch.stack([pick(x.float().log_softmax(-1), new[:, i]) for i, x in enumerate(output.logits)], dim=1)
    is_end = torch.isin(new, new.new_tensor(-1 if config.eos_token_id is None else config.eos_token_id)).long()
    counted = is_end.cumsum(1) == is_end  # no end token came before
    tokens = [row[:length] for row, length in zip(new.tolist(), counted.sum(1).tolist(), strict=True)]
    return tokens, steps.masked_fill(~counted, 0).sum(1).exp().tolist()


def score_continuations(copied: ModelCopy, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> list[float]:
    """A causal model's log-probability of each answer after its prompt.

    The prompts run in sorted order, and each takes the keys and values of its common beginning from the one before.
    """
    model, pairs = (
        copied.model,
        [(tuple(prompt), tuple(answer)) for prompt, answer in zip(prompts, answers, strict=True)],
    )
    found, cache, cached = {}, None, tuple[int, ...]()
    for prompt, answer in sorted(set(pairs)):
        row = prompt + answer[:-1]
        shared = len(commonprefix([prompt[:-1], cached]))  # noqa: RUF071
        if cache is not None:
            cache.crop(shared - len(cached))
        ids = torch.tensor([row[shared:]], device=model.device)
        last = torch.arange(ids.shape[1] - len(answer), ids.shape[1], device=ids.device)
        with copied.running(), _reading_at(last[None]):
            output = model(input_ids=ids, attention_mask=ids.new_ones(1, len(row)), cache=cache, use_cache=True)
        steps = output.logits[0, -len(answer) :].float().log_softmax(-1)
        found[prompt, answer] = steps[list(range(len(answer))), list(answer)].sum().item()
        cache, cached = getattr(output, "cache", None), row
        # A sliding window or a recurrent state cannot be taken back to an earlier token.
        if type(cache) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in cache.layers):
            cache, cached = None, ()
    return [found[pair] for pair in pairs]


def score_outputs(copied: ModelCopy, batch: TokenBatch, answers: Sequence[list[int]]) -> list[float]:
    """A sequence-to-sequence model's log-probability of each row's answer."""
    ids, model = batch["input_ids"], copied.model
    labels = nn.utils.rnn.pad_sequence([ids.new_tensor(one) for one in answers], batch_first=True, padding_value=-1)
    start = nn.functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=start_token(model))
    with copied.running():
        output = model(input_ids=ids, attention_mask=batch["attention_mask"], decoder_input_ids=start, use_cache=False)
    losses = nn.functional.cross_entropy(output.logits.float().mT, labels, ignore_index=-1, reduction="none")
    return (-losses.sum(1)).tolist()
