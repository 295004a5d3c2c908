"""Keeping the user's model as it is: passes run on a copy of its modules, and a snapshot notices when it changes."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import is_

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from knn_pipeline.errors import KnnPipelineError, ModelError

# Code whose results our shortcuts are written for.
_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.", "bitsandbytes.", "sentence_transformers.", "knn_pipeline.")
# `torch.compile` and mixed-precision training wrap `forward`, but change only its speed and its rounding.
_SPEED_WRAPPERS = ("torch._dynamo.", "torch.amp.", "accelerate.utils.operations")
_BORROWING = threading.RLock()
FAILURES = (ValueError, TypeError, RuntimeError, LookupError, AttributeError, AssertionError)

Install = Callable[[PreTrainedModel], list[RemovableHandle]]
_OF_ADAPTERS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


class ModelCopy:
    """A private copy of the modules and the config, which shares the model's weights.

    The user's model can then be used, even trained, at the same time. But a copy would lose the effect of the user's
    own hooks, and a replaced `forward` would go on calling the original. Such a model is borrowed for each pass.

    Args:
        install: Registers hooks on the model that will run.
    """

    def __init__(self, model: PreTrainedModel, install: Install = lambda _: []) -> None:
        private = None if any(map(_is_customised, model.modules())) else _copy(model)
        self.is_private = private is not None
        self.model = model if private is None else private
        self._install = install
        if private is not None:
            _prepare(private, model, ExitStack())
            install(private)
            text = private.config.get_text_config()
            if getattr(text, "pad_token_id", 0) is None:  # without one, a decoder's head refuses any batch
                text.pad_token_id = -1

    @contextmanager
    def running(self) -> Iterator[PreTrainedModel]:
        if self.is_private:
            yield self.model
            return
        with _BORROWING, ExitStack() as undo, torch.compiler.set_stance("force_eager"):
            _prepare(self.model, self.model, undo)
            for handle in self._install(self.model):
                undo.callback(handle.remove)
            yield self.model


@contextmanager
def model_errors(subject: object, doing: str) -> Iterator[None]:
    """Say that a failure is that of the user's own model or tokenizer, with its cause."""
    try:
        yield
    except (KnnPipelineError, torch.OutOfMemoryError):
        raise
    except FAILURES as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise ModelError(
            f"This {type(subject).__name__} itself fails on {doing} ({type(error).__name__}: {cause}). Only a model "
            "that runs on text alone can be explained: check it, and its tokenizer, with a stock pipeline."
        ) from error


def has_known_code(model: nn.Module) -> bool:
    """Whether the model has no subclass, remote code or other module from elsewhere."""
    return all(type(module).__module__.startswith(_KNOWN_CODE) for module in model.modules())


def _copy(model: PreTrainedModel) -> PreTrainedModel | None:
    shared: dict[int, object] = {}
    for module in model.modules():
        kept = [module._parameters, module._buffers, *module._parameters.values()]
        kept += [vars(module).get("_hf_hook"), vars(module).get("processor"), vars(module).get("estimator")]
        shared |= {id(part): part for part in kept}
    with suppress(TypeError, RuntimeError):  # it holds a lock, a file or a tensor with a history
        return copy.deepcopy(model, shared)
    return None


def _prepare(model: PreTrainedModel, original: PreTrainedModel, undo: ExitStack) -> None:
    def change(owner: object, name: str, value: object) -> None:
        if (old := getattr(owner, name, value)) != value:
            undo.callback(setattr, owner, name, old)
            setattr(owner, name, value)

    change(model.config, "return_dict", True)
    for name in ("output_hidden_states", "output_attentions", "use_cache"):
        change(model.config, name, False)
    for module, source in zip(model.modules(), original.modules(), strict=True):
        change(module, "training", False)
        for name in ("chunk_size_feed_forward", "chunk_size"):  # chunks would call the hooks once each
            if name in vars(module) and "seq_len_dim" in vars(module):
                change(module, name, 0)
        if "forward" in vars(module) and _is_own_forward(source):
            undo.callback(setattr, module, "forward", vars(module).pop("forward"))


def _is_customised(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_dispatched = "_hf_hook" in vars(module) and isinstance(module.forward, partial)  # by a device map
    replaced = "forward" in vars(module) and not is_dispatched and not _is_own_forward(module)
    return replaced or not all(_home(hook).startswith("transformers.") for hook in hooks)


def _is_own_forward(module: nn.Module) -> bool:
    forward = module.forward
    while (function := getattr(forward, "__func__", forward)) is not type(module).forward:
        if not (_home(function).startswith(_SPEED_WRAPPERS) and hasattr(function, "__wrapped__")):
            return False
        forward = function.__wrapped__
    return getattr(forward, "__self__", module) is module


def _home(function: object) -> str:
    """The module that defines a callable. Its `__module__` may have been copied from one that it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


class Snapshot:
    """What a model is made of now. Comparing with it is cheap enough for every call, and reads no weight."""

    def __init__(self, model: PreTrainedModel) -> None:
        modules = list(model.modules())
        self._model, self._attributes = model, [vars(module) for module in modules]
        self._tables = [table for module in modules for table in (module._modules, module._parameters) if table]
        self._hooks = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
        self._adapters = [vars(module) for module in modules if type(module).__module__.startswith("peft.")]
        self._weights = [weight for weight in model.parameters() if not weight.is_inference()]
        self._parts, self._values = self._present_parts(), copy.deepcopy(self._present_values())

    def holds(self) -> bool:
        parts = self._present_parts()
        same_parts = len(parts) == len(self._parts) and all(map(is_, parts, self._parts))
        return same_parts and self._present_values() == self._values

    def _present_parts(self) -> list[object]:
        forwards = [attributes["forward"] for attributes in self._attributes if "forward" in attributes]
        return [
            *chain.from_iterable(table.values() for table in (*self._tables, *filter(None, self._hooks))),
            *forwards,
        ]

    def _present_values(self) -> tuple[object, ...]:
        adapters = [[attributes.get(name) for name in _OF_ADAPTERS] for attributes in self._adapters]
        versions = [weight._version for weight in self._weights]
        return self._model.dtype, self._model.device, vars(self._model.config), adapters, versions
