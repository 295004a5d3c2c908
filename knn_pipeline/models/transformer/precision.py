"""`precision="fast"`: matrix products in 16 bits, with residual sums, norms and the head in float32."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from knn_pipeline.matmul import rounded
from knn_pipeline.models.transformer.layers import Layers

PROBE_ROWS = 128
_PROBE_NEIGHBORS = 8
_LEAST_OVERLAP = 0.95
_LARGEST_SHIFT = 0.02  # of a vector, as a share of the squared distance to its nearest neighbour
_MOST_WEIGHTS_TO_WIDEN = 2_000_000_000
_TIE_IN_EPSILONS = 24  # 0.19 between logits in bfloat16, 0.023 in float16


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_float16(device: torch.device) -> bool:
    """Whether the device multiplies in float16 natively, as few CPUs do."""
    supported = getattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", None) if device.type == "cpu" else lambda: True
    return supported is not None and bool(supported())


def is_emulated(model: PreTrainedModel) -> bool:
    """Whether the model is in 16 bits on a CPU that lacks them, and small enough to hold in float32 instead."""
    native = {torch.bfloat16: has_bfloat16, torch.float16: has_float16}.get(model.dtype)
    slow = model.device.type == "cpu" and native is not None and not native(model.device)
    return slow and model.num_parameters() <= _MOST_WEIGHTS_TO_WIDEN


def is_quantised(model: nn.Module) -> bool:
    """Whether the model has layers from torch's own quantisation."""
    return any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in model.modules())


def fast_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """The type in which this model's products are faster on its device, if there is one."""
    if model.dtype != torch.float32 or getattr(model, "hf_device_map", None):
        return None
    # float16 is eight times as precise, but the activations of T5 and of large decoders overflow it.
    if model.device.type == "cuda" and not (model.can_generate() or model.config.is_encoder_decoder):
        return torch.float16
    return torch.bfloat16 if has_bfloat16(model.device) else None


def lower_precision(copied: PreTrainedModel, layers: Layers, dtype: torch.dtype) -> None:
    """Ready a model's copy for autocast: round its matrices once rather than at each call, and exempt its head."""
    head = set(copied.modules()) - set(copied.base_model.modules())
    blocks = [copied.get_submodule(name) for name in layers.blocks]
    if copied.config.is_encoder_decoder:
        blocks.append(copied.get_encoder())
    for module in {module for block in blocks for module in block.modules()}:
        if type(module) in (nn.Linear, Conv1D):
            module._parameters = {  # a new dict: the old one is the user's model's
                name: None if weight is None else nn.Parameter(rounded(weight, dtype), requires_grad=False)
                for name, weight in module._parameters.items()
            }
    for module in head:
        if type(module) is nn.Linear:
            module.forward = partial(_in_float32, module.forward)  # type: ignore[method-assign]


def _in_float32(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return forward(hidden.float())


def near_ties(logits: Tensor, dtype: torch.dtype, *, sigmoid: bool) -> Tensor:
    """The rows (n,) whose prediction rounding to `dtype` may have changed.

    Those are rows whose two best classes are close and, for a `sigmoid` head, rows with any score close to 0.5.
    """
    margins = [logits.topk(2).values.diff() if logits.shape[1] > 1 else logits[:, :0], *([logits] if sigmoid else [])]
    return (torch.cat(margins, dim=1).abs() < _TIE_IN_EPSILONS * torch.finfo(dtype).eps).any(dim=1)


def neighbors_hold(exact: NDArray[np.float32], fast: NDArray[np.float32]) -> bool:
    """Whether rounding leaves a probe's vectors (n, hidden) among the same neighbours, and moves them little.

    The second test is there because a datastore is far denser than a probe.
    """
    exact, rows = np.unique(exact, axis=0, return_index=True)
    if len(rows) < 2:
        return True
    before, after = torch.from_numpy(exact).double(), torch.from_numpy(fast[rows]).double()
    k = min(_PROBE_NEIGHBORS, len(rows) - 1)
    old, new = (torch.cdist(x, x).fill_diagonal_(torch.inf).topk(k, largest=False) for x in (before, after))
    overlap = (old.indices[:, :, None] == new.indices[:, None, :]).any(2).double().mean()
    shift = ((after - before).norm(dim=1) / old.values[:, 0]).square().median()
    return bool(overlap >= _LEAST_OVERLAP and shift <= _LARGEST_SHIFT)
