"""Matrix products at the best rate that torch offers on the processor."""

from functools import cache

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS = 2**16  # under this, preparing a product takes oneDNN longer than it saves


@cache
def _prefers_onednn() -> bool:
    """torch multiplies float32 with MKL, which runs about a third slower than oneDNN on AMD's processors."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` of a matrix, for inference."""
    suits = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS
    if suits and _prefers_onednn() and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(inputs, weight, bias)
