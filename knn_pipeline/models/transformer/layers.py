"""Where a model's hidden vectors are read: known from the table of architectures, or found by watching it run."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from threading import get_ident
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.architectures import (
    Architecture,
    Kind,
    architecture_of,
    kind_of_model,
    start_token,
)
from knn_pipeline.models.transformer.model_copy import ModelCopy, model_errors
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier
from knn_pipeline.models.transformer.tokens import TokenBatch, Tokens, collate, model_inputs
from knn_pipeline.types import Pooling, Site

Axes = Literal["rows_first", "tokens_first", "tokens_last"]
# What libraries call a feed-forward network or its first layer, as an attribute and as a class.
_FFN_NAME = re.compile(r"mlp|ffn?|fc1|c_fc|feed_forward|intermediate|block_sparse_moe")
_FFN_CLASS = re.compile(r"(MLP|FFN|FeedForward|LayerFF|Intermediate|MoE|MoeBlock)$", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True, kw_only=True)
class Layers:
    """A model's layers, from its row in the table of architectures or from watching it run.

    Attributes:
        blocks: The names of the blocks, if they were found.
        taps: For each site that the model has, the names of the modules whose first input or whose output it is. The
            layer is the number of the call. No names means that the site is read from `hidden_states`.
        paths: The same from `model.base_model`, with `*` for numbers, where one such path says it all.
        pooling: What the head reads.
        axes: The order of the axes of the hidden states.
        per_token: Whether positions are the input's tokens, and any beyond them the model's own padding.
        pads: Whether rows of different lengths may share a batch.
        takes_mask: Whether the tokenizer gives an attention mask, which a model otherwise gets only with padding.
        head, position_wise: As in `Architecture`.
    """

    count: int
    width: int
    blocks: tuple[str, ...] = ()
    taps: Mapping[Site, tuple[str, ...]]
    paths: Mapping[Site, str]
    pooling: Pooling
    axes: Axes = "rows_first"
    per_token: bool = True
    pads: bool = False
    kind: Kind = "classifier"
    takes_mask: bool = True
    head: str | None = None
    position_wise: bool = False


@torch.no_grad()
def find_layers(model: PreTrainedModel, row: Tokens, *, takes_mask: bool) -> Layers:
    """A model's layers, from the table if it is there, and otherwise from a pass over `row`."""
    kind, inputs = kind_of_model(model), model_inputs(collate([row], model), takes_mask=takes_mask)
    if kind != "classifier":
        inputs = {name: column for name, column in inputs.items() if name in ("input_ids", "attention_mask")}
    if kind == "seq2seq_lm":
        inputs["decoder_input_ids"] = inputs["input_ids"].new_tensor([[start_token(model)] * 2])
    if architecture := architecture_of(model.config):
        layers = _of_architecture(model, architecture)
    else:
        with ModelCopy(model).running() as copied, model_errors(model, "a plain text"):
            layers = _traced(copied, inputs)
    if isinstance(model, SentenceClassifier):  # sentence-transformers pads its own batches.
        layers = replace(layers, pooling=model.pooling, pads=True)
    return replace(layers, kind=kind, takes_mask=takes_mask, pooling=layers.pooling if kind == "classifier" else "last")


def _of_architecture(model: PreTrainedModel, row: Architecture) -> Layers:
    config, names = model.config, {module: name for name, module in model.named_modules()}
    blocks: list[nn.Module] = [model.base_model]
    inside: dict[Site, str] = {"ffn_input": row.ffn, "ffn_output": row.output}
    try:
        for name in row.blocks.split("."):
            blocks = [m for b in blocks for m in (b.children() if name == "*" else [b.get_submodule(name)])]
        taps = {site: tuple(names[block.get_submodule(path)] for block in blocks) for site, path in inside.items()}
    except AttributeError as error:
        raise ModelError(
            f"The paths of {row} do not fit this {type(model).__name__}: {error}. Compare them with "
            "print(model.base_model), and call register_architecture again."
        ) from error
    return Layers(
        count=row.depth(config) if row.depth else len(blocks),
        width=config.get_text_config().hidden_size,
        blocks=tuple(names[block] for block in blocks),
        taps=taps,
        paths={site: f"{row.blocks}.{path}".rstrip(".") for site, path in inside.items()},
        pooling=row.pooling(config) if callable(row.pooling) else row.pooling,
        pads=True,
        head=row.head,
        position_wise=row.position_wise,
    )


def rows_first(hidden: Tensor, axes: Axes, rows: int) -> Tensor:
    """Hidden states as (rows, tokens, width). Some models lay all tokens end to end for the feed-forward network."""
    if hidden.ndim == 2:
        return torch.unflatten(hidden, 0, (rows, -1))
    return hidden if axes == "rows_first" else hidden.transpose(0, 1) if axes == "tokens_first" else hidden.mT


def hidden_state(values: object) -> Tensor | None:
    """The hidden states among a module's arguments or outputs: those of that name, or else the first tensor."""
    if isinstance(values, Tensor):
        return values
    if isinstance(named := getattr(values, "hidden_states", None), Tensor):
        return named
    parts = values.values() if isinstance(values, Mapping) else values if isinstance(values, tuple | list) else ()
    return next((found for found in map(hidden_state, parts) if found is not None), None)


@dataclass
class _Call:
    """One call of a module, with the calls that it made. The tensors are copies, since models compute in place."""

    name: str
    module: nn.Module
    input: Tensor | None = None
    output: Tensor | None = None
    calls: list["_Call"] = field(default_factory=list)

    def walk(self) -> list["_Call"]:
        return [self, *(call for inner in self.calls for call in inner.walk())]


def _traced(model: PreTrainedModel, inputs: TokenBatch) -> Layers:
    root, tokens = _record(model, inputs), inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    calls = root.walk()
    base = next((call for call in calls if call.module is model.base_model), root)
    decoder = model.get_decoder() if model.config.is_encoder_decoder else None  # type: ignore[no-untyped-call]
    blocks = _blocks(next((call for call in calls if call.module is decoder), base))
    width = getattr(model.config.get_text_config(), "hidden_size", None)
    pooling = "last" if decoder is not None else _pooling(root, base)
    if not blocks:
        return _from_hidden_states(model, model(**inputs, output_hidden_states=True), pooling)

    assert blocks[0].output is not None
    axes = _axes(blocks[0].output, tokens, width)
    found: dict[Site, list[tuple[str, Tensor | None]]] = {
        "ffn_input": [(call.name, call.input) if (call := _ffn(block)) else ("", None) for block in blocks],
        "ffn_output": [(block.name, block.output) for block in blocks],
    }
    widths = {
        site: {None if state is None else rows_first(state, axes, 1).shape[-1] for _, state in states}
        for site, states in found.items()
    }
    # Bottlenecks and widened residual streams make the two sites differ in width, and a datastore has one width.
    if not isinstance(width, int) or {width} not in widths.values():
        width = rows_first(blocks[0].output, axes, 1).shape[-1]
    taps = {site: tuple(name for name, _ in states) for site, states in found.items() if widths[site] == {width}}
    if not taps:
        raise ModelError(f"The layers of this {type(model).__name__} differ in width, but a datastore needs one width.")
    patterns = {site: {_NUMBER.sub("*", name) for name in names} for site, names in taps.items()}
    prefix = f"{base.name}." if base.name else ""
    return Layers(
        count=len(blocks),
        width=width,
        blocks=tuple(block.name for block in blocks),
        taps=taps,
        paths={site: paths.pop().removeprefix(prefix) for site, paths in patterns.items() if len(paths) == 1},
        pooling=pooling,
        axes=axes,
        per_token=any(call.output is not None and tokens in call.output.shape[:-1] for call in (blocks[0], base)),
    )


def _record(model: PreTrainedModel, inputs: TokenBatch) -> _Call:
    stack, thread = [_Call("", model)], get_ident()

    def kept(values: object) -> Tensor | None:
        return None if (state := hidden_state(values)) is None else state.clone()

    def enter(name: str, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if get_ident() == thread:
            stack[-1].calls.append(call := _Call(name, module, kept((args, kwargs))))
            stack.append(call)

    def leave(_: nn.Module, __: object, output: object) -> None:
        if get_ident() == thread:
            stack.pop().output = kept(output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        model(**inputs)
    return stack[0].calls[0]


def _blocks(scope: _Call) -> list[_Call]:
    """The longest series of numbered modules that each hold a matrix and a norm, and lie in no other such module."""
    series = defaultdict[str, list[_Call]](list)

    def search(call: _Call) -> None:
        for inner in call.calls:
            parts = list(inner.module.modules())
            is_block = any(map(_has_matrix, parts)) and any("Norm" in type(part).__name__ for part in parts)
            is_numbered = inner.name.rpartition(".")[2].isdigit() and not isinstance(call.module, nn.Sequential)
            if is_numbered and is_block and inner.output is not None and inner.output.ndim == 3:
                series[_NUMBER.sub("*", inner.name)].append(inner)
            else:
                search(inner)

    search(scope)
    return max(series.values(), key=len, default=[])


def _ffn(block: _Call) -> _Call | None:
    """The outermost module that is given what the first linear layer of the block's feed-forward network is given."""
    for call in block.calls:
        kind = type(call.module).__name__
        if _FFN_NAME.fullmatch(call.name.rpartition(".")[2]) or _FFN_CLASS.search(kind):
            inside = call.walk()
            first = next((part for part in inside if _has_matrix(part.module) and part.input is not None), None)
            if first is not None:
                return next(part for part in inside if part is first or _is_same(part.input, first.input))
        elif not kind.endswith("Norm") and (found := _ffn(call)):  # a gated norm has a small network of its own
            return found
    return None


def _has_matrix(module: nn.Module) -> bool:
    return hasattr(module, "in_features") or any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.numel() != other.numel():
        return False
    return torch.allclose(one.flatten().float().cpu(), other.flatten().float().cpu(), atol=1e-6)


def _axes(output: Tensor, tokens: int, width: object) -> Axes:
    if output.shape[:2] == (tokens, 1):
        return "tokens_first"
    return "tokens_last" if output.shape[1:] == (width, tokens) and width != tokens else "rows_first"


def _pooling(root: _Call, base: _Call) -> Pooling:
    """What the head reads. This only orders the poolings that tuning compares, so a miss costs little."""
    if base.output is None or base.output.ndim != 3:
        return "first"
    calls, states = root.walk(), base.output[0]
    last_of_base = base.walk()[-1]
    for call in calls[next(i for i, call in enumerate(calls) if call is last_of_base) + 1 :]:
        per_token = call.output[0, 1:] if call.output is not None and call.output.ndim == 3 else ()
        if _is_same(call.input, states[-1]) or any(_is_same(logits, root.output) for logits in per_token):
            return "last"
        if _is_same(call.input, states.mean(0)):
            return "mean"
    return "first"


def _from_hidden_states(model: PreTrainedModel, output: object, pooling: Pooling) -> Layers:
    states = hidden_states_of(output)
    if not states or any(state.ndim != 3 or state.shape[2] != states[0].shape[2] for state in states):
        raise ModelError(
            f"Found no blocks in this {type(model).__name__}, and it returns no hidden_states of one width. Say where "
            f'its blocks are: knn_pipeline.register_architecture("{model.config.model_type}", '
            'knn_pipeline.Architecture(blocks="encoder.layer.*", ffn="intermediate")), with the paths that '
            "print(model.base_model) shows."
        )
    return Layers(count=len(states), width=states[0].shape[2], taps={"ffn_output": ()}, paths={}, pooling=pooling)


def hidden_states_of(output: object) -> Sequence[Tensor]:
    """Each layer's output, without the embeddings that come first."""
    states = getattr(output, "decoder_hidden_states", None) or getattr(output, "hidden_states", None) or ()
    return list(states)[1:]
