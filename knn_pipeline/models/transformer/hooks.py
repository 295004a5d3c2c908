"""The hooks of a forward pass. They read pooled hidden vectors, swap word embeddings, and trim a language model's head.

Gradients and noise need the swap. `inputs_embeds` would not do: given those, many models skip a scale, number
positions in another way or take padding for the last token.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import setting
from knn_pipeline.models.transformer.layers import Layers, hidden_state, rows_first
from knn_pipeline.types import Pooling, Representation, Site

Vectors = dict[Representation, Tensor]
_Arguments = tuple[tuple[object, ...], dict[str, object]]

# One value per thread, so that threads can share the hooks without a lock.
_CAPTURE: ContextVar["Capture | None"] = ContextVar("capture", default=None)
_SWAP: ContextVar[Callable[[Tensor, Tensor], Tensor | None] | None] = ContextVar("swap", default=None)
# The positions (n, m) at which the running pass needs a language model's logits.
READ_AT: ContextVar[Tensor | None] = ContextVar("read_at", default=None)


class _Enough(Exception):
    """Leaves the forward pass once every vector has been read."""


class Capture:
    """The vectors wanted from one forward pass over one batch.

    Args:
        representations: What to read.
        mask: (n, tokens), 1 for the tokens that count. The pass may have more tokens, to the right.
        last: (n,), the position that `"last"` pooling reads.
        head: The pooling that the prediction reads, or None to leave the pass as early as possible.
        trim: Whether the last feed-forward network may skip the tokens that nothing reads.
    """

    def __init__(
        self,
        representations: Sequence[Representation],
        layers: Layers,
        *,
        mask: Tensor,
        last: Tensor,
        head: Pooling | None,
        trim: bool,
    ) -> None:
        self.vectors: Vectors = {}
        self._wanted, self._layers = set(representations), layers
        self._mask, self._last = mask, last
        self._stops_early = head is None
        self._calls = Counter[Site]()  # ALBERT runs one block many times, so the layer is the number of the call
        read = {(r.layer, r.pooling) for r in representations} | ({(layers.count, head)} if head else set())
        top = max(read)[0]
        poolings = {pooling for layer, pooling in read if layer == top}
        self._trimmed = (top, min(poolings)) if trim and poolings in ({"first"}, {"last"}) else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Run the forward pass inside this block."""
        with setting(_CAPTURE, self), suppress(_Enough):
            yield
        if missing := self._wanted - self.vectors.keys():
            raise ModelError(
                f"The model's forward pass never came to {min(missing)}. If its blocks are compiled or are not where "
                "they were expected, load it without compiling, or name them with knn_pipeline.register_architecture."
            )

    def see(self, site: Site, states: object) -> Tensor | None:
        """Keep what is wanted of a layer's states. Return (n, 1, hidden) if the network needs no more than that."""
        self._calls[site] += 1
        layer, hidden = self._calls[site], hidden_state(states)
        assert hidden is not None
        hidden = rows_first(hidden, self._layers.axes, len(self._mask))
        for wanted in self._wanted:
            if (wanted.layer, wanted.site) == (layer, site):
                self.vectors[wanted] = self._pool(hidden, wanted.pooling)
        if self._stops_early and len(self.vectors) == len(self._wanted):
            raise _Enough
        if site == "ffn_input" and self._trimmed and self._trimmed[0] == layer:
            # The residual sum broadcasts the result over all tokens: right where it is read, wrong elsewhere.
            return self._pool(hidden, self._trimmed[1]).to(hidden.dtype)[:, None]
        return None

    def _pool(self, hidden: Tensor, pooling: Pooling) -> Tensor:
        if pooling == "first":
            return hidden[:, 0].to(torch.float32, copy=True)
        if hidden.shape[1] < self._mask.shape[1] or not self._layers.per_token:  # merged tokens, or latent vectors
            return hidden.mean(1, dtype=torch.float32) if pooling == "mean" else hidden[:, -1].float().clone()
        if pooling == "mean":
            mask = self._mask.to(hidden.device)
            own = hidden[:, : mask.shape[1]].masked_fill(mask[..., None] == 0, 0)
            return own.sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)
        return pick(hidden, self._last).float()


def pick(hidden: Tensor, positions: Tensor) -> Tensor:
    """From (n, tokens, hidden), the vector at each row's position."""
    return hidden[torch.arange(len(hidden), device=hidden.device), positions.to(hidden.device)]


def at(states: Tensor, positions: Tensor) -> Tensor:
    """From (n, tokens, hidden), the vectors at each row's positions (n, m)."""
    return states.take_along_dim(positions[..., None].to(states.device), dim=1)


class Embeddings(NamedTuple):
    """Vectors (n, tokens, width) that stand for the first tokens of n rows, as many as `lengths` says."""

    vectors: Tensor
    lengths: Sequence[int]

    @contextmanager
    def swapped_in(self, model: PreTrainedModel, rows: list[int], ids: Tensor) -> Iterator[None]:
        """Inside this block, a pass over `ids`, which is the batch of these rows, gets the vectors."""
        lengths, done = [self.lengths[row] for row in rows], []
        given = torch.arange(max(lengths), device=ids.device) < ids.new_tensor(lengths)[:, None]

        def swap(seen: Tensor, output: Tensor) -> Tensor | None:
            """`output` with the vectors, if `seen` begins with the ids or, in a decoder, follows them a step behind."""
            for start in (0, 1) if len(seen) == len(ids) and seen.shape[1] >= ids.shape[1] else ():
                width = min(given.shape[1], seen.shape[1] - start)
                if (seen[:, start : start + width] == ids[:, :width])[given[:, :width]].all():
                    done.append(True)
                    vectors, own = self.vectors[rows, :width].to(output.dtype), output[:, start : start + width]
                    middle = torch.where(given[:, :width, None], vectors, own)
                    return torch.cat([output[:, :start], middle, output[:, start + width :]], dim=1)
            return None

        with setting(_SWAP, swap):
            yield
        if not done:
            raise no_embeddings(model)


def word_embeddings(model: PreTrainedModel) -> nn.Module | None:
    """The module that looks tokens up. A model that hashes characters, for one, has none."""
    with suppress(NotImplementedError):
        module = model.get_input_embeddings()
        return module if isinstance(getattr(module, "weight", None), Tensor) else None
    return None


def no_embeddings(model: nn.Module) -> ModelError:
    return ModelError(f"This {type(model).__name__} has no table of word embeddings to take gradients or add noise at.")


def install_hooks(layers: Layers, model: PreTrainedModel) -> list[RemovableHandle]:
    """Register every hook. Each does nothing unless its context variable is set."""
    inputs, outputs = (set(map(model.get_submodule, layers.taps.get(site, ()))) for site in ("ffn_input", "ffn_output"))
    table = word_embeddings(model)
    tied = [one for one in model.modules() if type(one) is type(table) and one.weight is table.weight]
    head = model.get_output_embeddings() if layers.kind == "causal_lm" else None  # type: ignore[no-untyped-call]
    return [
        *(module.register_forward_pre_hook(_before_ffn, with_kwargs=True) for module in inputs),
        *(module.register_forward_hook(_after_block) for module in outputs),
        *(module.register_forward_hook(_after_lookup) for module in tied),
        *([] if head is None else [head.register_forward_pre_hook(_before_head)]),
    ]


def _before_ffn(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> _Arguments | None:
    capture = _CAPTURE.get()
    trimmed = capture.see("ffn_input", args or kwargs) if capture else None
    return None if trimmed is None or not args else ((trimmed, *args[1:]), kwargs)


def _after_block(_: nn.Module, __: object, output: object) -> None:
    if capture := _CAPTURE.get():
        capture.see("ffn_output", output)


def _after_lookup(_: nn.Module, args: tuple[Tensor, ...], output: object) -> Tensor | None:
    swap = _SWAP.get()
    if swap is None or not args or args[0].ndim != 2 or not isinstance(output, Tensor):
        return None
    if (swapped := swap(args[0], output)) is not None:
        return swapped
    swapped = swap(args[0].T, output.transpose(0, 1))  # XLNet has its tokens on the first axis
    return None if swapped is None else swapped.transpose(0, 1).contiguous()


def _before_head(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
    """Spare the language-model head, often the largest matrix of all, the tokens of the prompt."""
    return None if (positions := READ_AT.get()) is None else (at(args[0], positions),)
