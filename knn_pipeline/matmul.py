"""Matrix products at the best rate that torch offers on the processor."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_FEWEST_WEIGHTS = 2**16  # under this, preparing a product takes oneDNN longer than it saves
_USUAL_ROWS = 1_024
_SHORT_ROW_TOKENS = 32


@cache
def _prefers_onednn() -> bool:
    """torch multiplies float32 with MKL. On AMD's processors oneDNN is faster with AVX-512, and slower without."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in name and wide and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` of a matrix."""
    suits = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS
    suits = suits and not (torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad))
    if suits and _prefers_onednn() and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(inputs, weight, bias)


def wide_product(rows: NDArray[np.floating], matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """`rows @ matrix` in float64. NumPy's own product leaves threads spinning, which slow the model's next pass."""
    left, right = (torch.from_numpy(np.require(one, np.float64, ["C", "W"])) for one in (rows, matrix))
    return (left @ right).numpy()


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A CPU multiplies faster by a matrix that lies in memory by columns."""
    weight = weight.detach().to(dtype)
    return weight.T.contiguous().T if weight.is_cpu and weight.ndim == 2 else weight


def _can_prepack() -> bool:
    """These operators are private: they serve `torch.compile`. Without them, products are about a tenth slower."""
    needed = ("_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise")
    found = torch.backends.mkldnn.enabled and all(hasattr(torch.ops.mkldnn, name) for name in needed)
    return bool(found and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class RoundedLinear:
    """A linear layer, and perhaps the GELU after it, on a 16-bit copy of its weights, for inference.

    On a CPU the copy is laid out once as oneDNN reads it, and the GELU is applied as the product is written.
    """

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, gelu: bool = False) -> None:
        self._arguments, self._gelu = (layer, dtype, gelu), gelu
        self._bias = None if layer.bias is None else rounded(layer.bias, dtype)
        if layer.weight.is_cpu and dtype == torch.bfloat16 and _can_prepack():
            self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), _USUAL_ROWS)
        else:
            self._weight = rounded(layer.weight, dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._weight.is_mkldnn:
            then: tuple[str, list[float], str] = ("gelu", [], "none") if self._gelu else ("none", [], "")
            output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, *then)
            return output
        output = nn.functional.linear(inputs, self._weight, self._bias)
        return nn.functional.gelu(output) if self._gelu else output

    def __reduce__(self) -> tuple[Any, ...]:
        """oneDNN's tensors can be neither copied nor pickled."""
        return type(self), self._arguments


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """`scaled_dot_product_attention` of (rows, heads, tokens, width), for inference.

    On a CPU, that takes twice as long as plain products for short rows in bfloat16.
    """
    if bias is not None or not query.is_cpu or query.dtype != torch.bfloat16 or key.shape[2] > _SHORT_ROW_TOKENS:
        return nn.functional.scaled_dot_product_attention(query, key, value, bias)
    q, k, v = (part.flatten(end_dim=1) for part in (query, key, value))
    scale, rough = q.shape[2] ** -0.5, torch.bmm(q, k.mT)
    # Large scores are too coarse in 16 bits. The second product takes each row's largest off before it rounds.
    scores = torch.baddbmm(rough.amax(2, keepdim=True), q, k.mT, beta=-scale, alpha=scale)
    return torch.bmm(scores.softmax(2), v).reshape(query.shape)
