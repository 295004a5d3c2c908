"""A lean forward pass for the BERT family on a CPU, on the model's own weights.

The tokens of a batch lie end to end in one (tokens, hidden) matrix, so no product is spent on padding, and attention
runs once per run of equally long rows. The last block computes only the first token, if nothing reads the others.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation

from knn_pipeline.matmul import RoundedLinear, attention, linear
from knn_pipeline.models.transformer.hooks import Vectors
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.types import Pooling, Representation, Site

_Step = Callable[[Tensor], Tensor]


class _Block(NamedTuple):
    query: _Step
    key: _Step
    value: _Step
    mix: _Step
    attention_norm: _Step
    up: _Step
    activation: _Step
    down: _Step
    output_norm: _Step


_BERT = attrgetter(
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "intermediate.intermediate_act_fn"),
    *("output.dense", "output.LayerNorm"),
)
_MPNET = attrgetter(
    *("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = attrgetter(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
)
# Each head takes the model and the first token's vector, (n, 1, hidden).
_HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "BertForSequenceClassification": lambda m, x: m.classifier(m.bert.pooler(x)),
    "DistilBertForSequenceClassification": lambda m, x: m.classifier(m.pre_classifier(x[:, 0]).relu()),
    **{
        f"{family}ForSequenceClassification": lambda m, x: m.classifier(x)
        for family in ("Roberta", "XLMRoberta", "Camembert", "Electra", "MPNet")
    },
}


def _step(module: _Step, dtype: torch.dtype | None) -> _Step:
    if type(module) is not nn.Linear:
        return module
    return (lambda x: linear(x, module.weight, module.bias)) if dtype is None else RoundedLinear(module, dtype)


def _block(modules: _Block, dtype: torch.dtype | None) -> _Block:
    if dtype is not None and type(modules.up) is nn.Linear and type(modules.activation) is GELUActivation:
        modules = modules._replace(up=RoundedLinear(modules.up, dtype, gelu=True), activation=nn.Identity())
    return _Block(*(_step(module, dtype) for module in modules))


def can_pack(model: PreTrainedModel) -> bool:
    """Whether the model is one whose code this file repeats: no subclass, remote code, adapter or device map.

    On an accelerator, many small calls of attention would cost more than the padding does.
    """
    stock = ("torch.nn.", "transformers.models.", "transformers.activations")
    return (
        type(model).__name__ in _HEADS
        and model.device.type == "cpu"
        and not any(getattr(model.config, name, False) for name in ("is_decoder", "is_causal"))
        and not getattr(model, "hf_device_map", None)
        and all(type(module).__module__.startswith(stock) for module in model.modules())
    )


class _Layout:
    """Where the rows of a batch lie in the (tokens, hidden) matrix. MPNet adds a `bias` to the scores of attention."""

    def __init__(self, lengths: Tensor, bias: Tensor | None) -> None:
        self.bias = bias  # (1, heads, longest, longest)
        self.runs = [(len(list(run)), length) for length, run in groupby(lengths.tolist())]  # (rows, length)
        self.first = lengths.cumsum(0) - lengths
        self.last = self.first + lengths - 1

    def split(self, hidden: Tensor, *, first_only: bool = False) -> list[Tensor]:
        """Views of shape (rows, length, hidden), one for each run."""
        shapes = [(rows, 1 if first_only else length) for rows, length in self.runs]
        parts = hidden.split([rows * length for rows, length in shapes])  # type: ignore[no-untyped-call]
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def pool(self, hidden: Tensor, pooling: Pooling) -> Tensor:
        if pooling != "mean":
            return hidden[self.first if pooling == "first" else self.last].float()
        return torch.cat([run.mean(1, dtype=torch.float32) for run in self.split(hidden)])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, heads: int, first_only: bool) -> Tensor:
        mixed = []
        for run in zip(self.split(query, first_only=first_only), self.split(key), self.split(value), strict=True):
            q, k, v = (torch.unflatten(part, 2, (heads, -1)).transpose(1, 2) for part in run)
            bias = None if self.bias is None else self.bias[..., : q.shape[2], : k.shape[2]].to(q.dtype)
            mixed.append(attention(q, k, v, bias).transpose(1, 2).reshape(-1, query.shape[1]))
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)


class PackedPass:
    """Gives what `ModelPass` gives. With a `dtype`, the blocks multiply in it, by their own copy of the weights."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype | None) -> None:
        self.model, self._dtype = model, dtype
        base: Any = model.base_model
        self._stack = base.transformer if hasattr(base, "transformer") else base.encoder
        self._parts = {"distilbert": _DISTILBERT, "mpnet": _MPNET}.get(model.config.model_type, _BERT)
        self._blocks = [_block(_Block(*self._parts(layer)), dtype) for layer in self._stack.layer]

    def __call__(self, batch: TokenBatch, representations: Sequence[Representation], *, predict: bool) -> list[Tensor]:
        mask = batch["attention_mask"]
        bias = self._stack.compute_position_bias(mask[:1]) if self._parts is _MPNET else None
        layout, hidden = _Layout(mask.sum(1), bias), self._embed(batch)[mask.bool()]
        top = len(self._blocks) if predict else max(r.layer for r in representations)
        vectors: Vectors = {}

        def keep(layer: int, site: Site, first_only: bool) -> None:
            for wanted in representations:
                if (wanted.layer, wanted.site) == (layer, site):
                    vectors[wanted] = hidden.float() if first_only else layout.pool(hidden, wanted.pooling)

        for layer, block in enumerate(self._blocks[:top], start=1):
            first_only = layer == top and all(r.pooling == "first" for r in representations if r.layer == top)
            hidden = self._attention(block, hidden, layout, first_only=first_only)
            keep(layer, "ffn_input", first_only)
            if not predict and all(wanted in vectors for wanted in representations):
                break
            hidden = block.output_norm(hidden + block.down(block.activation(block.up(self._round(hidden)))))
            keep(layer, "ffn_output", first_only)
        logits = torch.empty(len(mask), 0)
        if predict:
            logits = _HEADS[type(self.model).__name__](
                self.model, (hidden if first_only else hidden[layout.first])[:, None]
            )
        return [logits.float(), *(vectors[wanted] for wanted in representations)]

    def _embed(self, batch: TokenBatch) -> Tensor:
        base: Any = self.model.base_model
        names = ("input_ids", "token_type_ids") if self._parts is _BERT else ("input_ids",)
        embedded: Tensor = base.embeddings(**{name: batch[name] for name in names if name in batch})
        return base.embeddings_project(embedded) if hasattr(base, "embeddings_project") else embedded  # ELECTRA

    def _attention(self, block: _Block, hidden: Tensor, layout: _Layout, *, first_only: bool) -> Tensor:
        rounded = self._round(hidden)
        query = block.query(rounded[layout.first] if first_only else rounded)
        heads = self.model.config.num_attention_heads
        mixed = layout.attend(query, block.key(rounded), block.value(rounded), heads=heads, first_only=first_only)
        return block.attention_norm((hidden[layout.first] if first_only else hidden) + block.mix(mixed))

    def _round(self, hidden: Tensor) -> Tensor:
        return hidden if self._dtype is None else hidden.to(self._dtype)
