"""The hooks of a forward pass: one reads pooled hidden vectors, and one swaps the word embeddings for given ones.

Gradients and noise need the swap. `inputs_embeds` would not do: given those, many models skip a scale, number
positions in another way or take padding for the last token.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.layers import Layers, hidden_state, rows_first
from knn_pipeline.models.transformer.model_copy import ModelCopy
from knn_pipeline.types import Pooling, Representation, Site

Vectors = dict[Representation, Tensor]
_Arguments = tuple[tuple[object, ...], dict[str, object]]

# One value per thread, so that threads can share the hooks without a lock.
_ACTIVE: ContextVar["Capture | None"] = ContextVar("capture", default=None)
_SWAP: ContextVar["_Swap | None"] = ContextVar("embeddings", default=None)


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
        token = _ACTIVE.set(self)
        try:
            with suppress(_Enough):
                yield
        finally:
            _ACTIVE.reset(token)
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
            return masked_mean(hidden[:, : self._mask.shape[1]], self._mask.to(hidden.device))
        return pick(hidden, self._last).float()


def masked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """The mean of (n, tokens, hidden) over the tokens where `mask` (n, tokens) is set, summed in float32."""
    return hidden.masked_fill(mask[..., None] == 0, 0).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)


def pick(hidden: Tensor, positions: Tensor) -> Tensor:
    """From (n, tokens, hidden), the vector at each row's position."""
    return hidden[torch.arange(len(hidden), device=hidden.device), positions.to(hidden.device)]


def last_position(mask: Tensor) -> Tensor:
    """The last position in each row at which `mask` (n, tokens) is set, or 0."""
    return (mask.long() * torch.arange(mask.shape[1], device=mask.device)).argmax(1)


def install_taps(model: nn.Module, layers: Layers) -> list[RemovableHandle]:
    """Register the hooks through which a `Capture` listens."""
    inputs, outputs = (
        dict.fromkeys(map(model.get_submodule, layers.taps.get(site, ()))) for site in ("ffn_input", "ffn_output")
    )
    return [
        *(module.register_forward_pre_hook(_before_ffn, with_kwargs=True) for module in inputs),
        *(module.register_forward_hook(_after_block) for module in outputs),
    ]


def _before_ffn(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> _Arguments | None:
    capture = _ACTIVE.get()
    trimmed = capture.see("ffn_input", args or kwargs) if capture else None
    return None if trimmed is None or not args else ((trimmed, *args[1:]), kwargs)


def _after_block(_: nn.Module, __: object, output: object) -> None:
    if capture := _ACTIVE.get():
        capture.see("ffn_output", output)


@dataclass(frozen=True)
class Embeddings:
    """Vectors (n, tokens, width) that stand for a batch's tokens where `given` (n, tokens) is set."""

    vectors: Tensor
    given: Tensor

    def part(self, rows: Tensor, length: int) -> "Embeddings":
        return Embeddings(self.vectors[rows, :length], self.given[rows, :length])


@dataclass
class _Swap:
    ids: Tensor
    embeddings: Embeddings
    done: bool = False

    def into(self, ids: Tensor, output: Tensor) -> Tensor | None:
        """`output` with our vectors, if `ids` begin with our tokens or, in a decoder, follow them a step behind."""
        if len(ids) != len(self.ids) or ids.shape[1] < self.ids.shape[1]:
            return None
        for start in (0, 1):
            width = min(self.embeddings.given.shape[1], ids.shape[1] - start)
            given, stop = self.embeddings.given[:, :width], start + width
            if bool((ids[:, start:stop] == self.ids[:, :width])[given].all()):
                self.done = True
                vectors = self.embeddings.vectors[:, :width].to(output.dtype)
                middle = torch.where(given[..., None], vectors, output[:, start:stop])
                return torch.cat([output[:, :start], middle, output[:, stop:]], dim=1)
        return None


def word_embeddings(model: PreTrainedModel) -> nn.Module | None:
    """The module that looks tokens up. A model that hashes characters, for one, has none."""
    with suppress(NotImplementedError):
        module = model.get_input_embeddings()
        return module if isinstance(getattr(module, "weight", None), Tensor) else None
    return None


def no_embeddings(model: nn.Module) -> ModelError:
    return ModelError(f"This {type(model).__name__} has no table of word embeddings to take gradients or add noise at.")


def install_swap(model: PreTrainedModel) -> list[RemovableHandle]:
    """Register the hook behind `swapping`, on the word embeddings and on every module that is tied to them."""
    if (table := word_embeddings(model)) is None:
        return []
    tied = (module for module in model.modules() if type(module) is type(table) and module.weight is table.weight)
    return [module.register_forward_hook(_after_lookup) for module in tied]


@contextmanager
def swapping(copied: ModelCopy, ids: Tensor, embeddings: Embeddings | None) -> Iterator[None]:
    """Inside this block, a pass over `ids` gets `embeddings`. The user's hooks have seen those, and rest."""
    if embeddings is None:
        yield
        return
    table, swap = copied.model.get_input_embeddings(), _Swap(ids, embeddings)
    with ExitStack() as undo:
        undo.callback(_SWAP.reset, _SWAP.set(swap))
        if not copied.is_private:
            undo.callback(setattr, table, "_forward_hooks", table._forward_hooks)
            table._forward_hooks = {key: hook for key, hook in table._forward_hooks.items() if hook is _after_lookup}
        yield
    if not swap.done:
        raise no_embeddings(copied.model)


def _after_lookup(_: nn.Module, args: tuple[Tensor, ...], output: object) -> Tensor | None:
    swap = _SWAP.get()
    if swap is None or not args or args[0].ndim != 2 or not isinstance(output, Tensor):
        return None
    if (swapped := swap.into(args[0], output)) is not None:
        return swapped
    swapped = swap.into(args[0].T, output.transpose(0, 1))  # XLNet has its tokens on the first axis
    return None if swapped is None else swapped.transpose(0, 1).contiguous()
