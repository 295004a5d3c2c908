"""One forward pass through the model's own code, for each kind of model: a batch in, logits and vectors out."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import setting
from knn_pipeline.models.transformer.architectures import start_token
from knn_pipeline.models.transformer.hooks import READ_AT, Capture, at, pick
from knn_pipeline.models.transformer.layers import Layers, hidden_states_of
from knn_pipeline.models.transformer.model_copy import ModelCopy
from knn_pipeline.models.transformer.tokens import TokenBatch, model_inputs, padding_id
from knn_pipeline.types import Representation

# From quickest to plainest: our own pass, padded batches, batches of equally long rows, and one row at a time.
Batching = Literal["packed", "padded", "equal", "single"]


class ModelPass:
    """Runs a copy of the model. The logits of a language model are the log-probabilities of its `answers`.

    Work that nothing reads is skipped as far as the `batching` allows. With "single", `forward` runs just as it is.
    """

    def __init__(self, copied: ModelCopy, layers: Layers, answers: Sequence[list[int]], batching: Batching) -> None:
        self._copied, self._model, self._layers, self._answers = copied, copied.model, layers, answers
        self._shortcuts, self._padded = batching != "single", batching == "padded"
        self._options = {"output_hidden_states": True} if layers.taps.get("ffn_output") == () else {}
        # Candidates that differ only in their last token share a pass.
        stems = {tuple(answer[:-1]) for answer in answers} or {()}
        self._stems = sorted(s for s in stems if not any(o != s and o[: len(s)] == s for o in stems))

    def __call__(self, batch: TokenBatch, representations: Sequence[Representation], *, predict: bool) -> list[Tensor]:
        """The logits (n, classes), which have no columns unless `predict`, and each representation's (n, hidden)."""
        layers, mask, last = self._layers, batch["attention_mask"], self._last_position(batch)
        capture = Capture(
            representations,
            layers,
            mask=torch.ones_like(mask[:, :1]) if layers.kind == "seq2seq_lm" else mask,
            last=last,
            head=layers.pooling if predict else None,
            trim=self._padded and layers.position_wise and not (predict and self._stems[0]),
        )
        logits = torch.empty(len(mask), 0, device=mask.device)
        with self._copied.running(), capture.listening():  # Without `predict`, the capture ends this block early.
            logits = (self._classify if layers.kind == "classifier" else self._answer)(batch, last, capture).float()
        return [logits, *(capture.vectors[wanted] for wanted in representations)]

    def _last_position(self, batch: TokenBatch) -> Tensor:
        """The last token; for a classifier, the one that its head takes for the last."""
        ids, real, config = batch["input_ids"], batch["attention_mask"].bool(), self._model.config
        if self._layers.kind == "seq2seq_lm":
            return ids.new_zeros(len(ids))
        if self._layers.kind == "classifier" and self._layers.pooling == "last":
            if config.is_encoder_decoder:
                ends = real & torch.isin(ids, ids.new_tensor(getattr(config, "eos_token_id", None) or -1))
                real = torch.where(ends.any(1, keepdim=True), ends, real)
            elif (pad_id := getattr(config.get_text_config(), "pad_token_id", None)) is not None:
                real = real & (ids != pad_id)
        return (real.long() * torch.arange(real.shape[1], device=real.device)).argmax(1)

    def _logits(self, capture: Capture, **inputs: object) -> Tensor:
        output = self._model(**inputs, **self._options)
        for states in hidden_states_of(output) if self._options else ():
            capture.see("ffn_output", states)
        logits: Tensor = output["logits"] if isinstance(output, dict) else output[0]
        return logits

    def _classify(self, batch: TokenBatch, last: Tensor, capture: Capture) -> Tensor:
        model, head = self._model, self._layers.head
        inputs = model_inputs(batch, takes_mask=self._layers.takes_mask)
        if head is None or not self._padded:
            logits = self._logits(capture, **inputs)
        else:
            if model.config.is_encoder_decoder:  # the decoder reads the input too, a step behind
                start = model.config.decoder_start_token_id
                inputs["decoder_input_ids"] = nn.functional.pad(batch["input_ids"][:, :-1], (1, 0), value=start)
                inputs.pop("token_type_ids", None)
            logits = model.get_submodule(head)(pick(model.base_model(**inputs, use_cache=False)[0], last))
        if logits.shape[1:] != (classes := len(model.config.id2label or ()),):
            raise ModelError(
                f"The model gives logits of shape {tuple(logits.shape[1:])} for a text, but its config names "
                f"{classes} labels. Set config.id2label to one name for each output."
            )
        return logits

    def _answer(self, batch: TokenBatch, last: Tensor, capture: Capture) -> Tensor:
        """Σ log p(token | prompt, earlier tokens) for each candidate; with none, log p of every next token."""
        ids, mask = batch["input_ids"], batch["attention_mask"]
        source: dict[str, object] = {"input_ids": ids}
        if self._layers.kind == "seq2seq_lm" and self._shortcuts:
            source = {"encoder_outputs": self._model.get_encoder()(input_ids=ids, attention_mask=mask)}
        scores: dict[int, Tensor] = {}
        for stem in self._stems:  # The capture counts its layers on, so it keeps the vectors of the first pass.
            if self._layers.kind == "causal_lm":
                logits = self._continue(ids, mask, last, stem, capture)
            else:
                start = mask.new_tensor([start_token(self._model), *stem]).repeat(len(mask), 1)
                logits = self._logits(capture, **source, attention_mask=mask, decoder_input_ids=start, use_cache=False)
            steps = logits.float().log_softmax(-1)
            for index, answer in enumerate(self._answers):
                if index not in scores and tuple(answer[:-1]) == stem[: len(answer) - 1]:
                    scores[index] = steps[:, list(range(len(answer))), answer].sum(1)
        return torch.stack([scores[index] for index in sorted(scores)], dim=1) if scores else steps[:, 0]

    def _continue(self, ids: Tensor, mask: Tensor, last: Tensor, stem: tuple[int, ...], capture: Capture) -> Tensor:
        """A causal model's logits (n, 1 + len(stem), vocabulary) at the prompt's end and at each token of `stem`."""
        positions = last[:, None] + torch.arange(len(stem) + 1, device=last.device)
        if stem:
            places = (torch.arange(len(mask), device=last.device)[:, None], positions[:, 1:])
            mask = nn.functional.pad(mask, (0, len(stem))).index_put(places, mask.new_ones(()))
            ids = nn.functional.pad(ids, (0, len(stem))).index_put(places, ids.new_tensor(stem))
        with setting(READ_AT, positions if self._shortcuts else None):
            logits = self._logits(capture, input_ids=ids, attention_mask=mask, use_cache=False)
        return logits if self._shortcuts else at(logits, positions)


def generate(copied: ModelCopy, batch: TokenBatch, max_new_tokens: int) -> list[Tensor]:
    """Each row's greedy continuation (n, max_new_tokens), with -1 after its end token, and its probability (n,)."""
    model: Any = copied.model  # `generate` comes from a mixin
    ids, mask = batch["input_ids"], batch["attention_mask"]
    if not model.config.is_encoder_decoder:  # generation appends on the right, so here the padding goes on the left
        order = mask.argsort(dim=1, stable=True)
        ids, mask = ids.gather(1, order), mask.gather(1, order)
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    config = type(model.generation_config).from_dict(model.generation_config.to_dict())
    config.update(**plain, temperature=None, top_p=None, top_k=None, min_length=0, max_length=None, use_cache=True)
    config.update(max_new_tokens=max_new_tokens, pad_token_id=padding_id(model))
    config.update(return_dict_in_generate=True, output_logits=True)
    with copied.running():
        output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
    new = output.sequences[:, -len(output.logits) :]
    steps = torch.stack([pick(x.float().log_softmax(-1), new[:, i]) for i, x in enumerate(output.logits)], dim=1)
    is_end = torch.isin(new, new.new_tensor(-1 if config.eos_token_id is None else config.eos_token_id)).long()
    counted = is_end.cumsum(1) == is_end  # no end token came before
    tokens = nn.functional.pad(new.masked_fill(~counted, -1), (0, max_new_tokens - new.shape[1]), value=-1)
    return [tokens, steps.masked_fill(~counted, 0).sum(1).exp()]


def score_continuations(copied: ModelCopy, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> list[float]:
    """A causal model's log-probability of each answer after its prompt.

    The prompts run in sorted order, and each takes the keys and values of its common beginning from the one before.
    """
    model, scores, cache, cached = copied.model, [0.0] * len(prompts), None, list[int]()
    for number in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt, answer = prompts[number], answers[number]
        row = prompt + answer[:-1]
        shared = len(commonprefix([prompt[:-1], cached]))  # noqa: RUF071
        if cache is not None:
            cache.crop(shared - len(cached))
        ids = torch.tensor([row[shared:]], device=model.device)
        last = torch.arange(ids.shape[1] - len(answer), ids.shape[1], device=ids.device)
        with copied.running(), setting(READ_AT, last[None]):
            output = model(input_ids=ids, attention_mask=ids.new_ones(1, len(row)), cache=cache, use_cache=True)
        steps = output.logits[0, -len(answer) :].float().log_softmax(-1)
        scores[number] = steps[list(range(len(answer))), answer].sum().item()
        cache, cached = getattr(output, "cache", None), row
        # A sliding window or a recurrent state cannot be taken back to an earlier token.
        if type(cache) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in cache.layers):
            cache, cached = None, []
    return scores


def score_outputs(copied: ModelCopy, answers: Sequence[list[int]], batch: TokenBatch, rows: list[int]) -> list[Tensor]:
    """A sequence-to-sequence model's log-probability of the answers of these rows, which are the batch."""
    ids, model = batch["input_ids"], copied.model
    labels = nn.utils.rnn.pad_sequence([ids.new_tensor(answers[i]) for i in rows], batch_first=True, padding_value=-1)
    start = nn.functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=start_token(model))
    with copied.running():
        output = model(input_ids=ids, attention_mask=batch["attention_mask"], decoder_input_ids=start, use_cache=False)
    losses = nn.functional.cross_entropy(output.logits.float().mT, labels, ignore_index=-1, reduction="none")
    return [-losses.sum(1)]
