"""Linear modules for float weights, chosen for the few rows of a decoding step."""

import functools
import math
from collections.abc import Callable

import torch
from torch import nn

from petalgate_worker.model.gpu.cards import on_cpu

_TYPICAL_ROWS = 16
# Bounds the copies that the check of a large matrix makes.
_CHECKED_ROWS = 1024
_FBGEMM_BLOCK_COLUMNS = 512


def fastest_linear(linear: nn.Linear) -> nn.Module:
    weight = linear.weight
    if not on_cpu(weight.device) or weight.dtype != torch.float32:
        return linear
    # The operators are private to torch, and some builds (macOS) have neither FBGEMM nor oneDNN.
    if has_fbgemm() and _fits_16_bits(weight.data):
        return _Fp16WeightLinear(linear)
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return _OneDnnLinear(linear)
    return linear


def fp16_bytes(shape: torch.Size) -> int:
    """The memory of a matrix that `fastest_linear` holds in 16 bits."""
    padded_columns = -(-shape[-1] // _FBGEMM_BLOCK_COLUMNS) * _FBGEMM_BLOCK_COLUMNS
    return shape[:-1].numel() * padded_columns * torch.float16.itemsize


def has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def fbgemm_product(name: str) -> Callable[..., torch.Tensor]:
    """Skips torch's Python wrapper, whose check of the packed weights takes longer than a small product."""
    operator = getattr(torch.ops.quantized, name).default
    return functools.partial(torch._C._dispatch_call_boxed, operator._handle)


def _fits_16_bits(weight: torch.Tensor) -> bool:
    """Whether float16 is as close to these weights as float32's own rounding, as for any 16-bit checkpoint."""
    error = sum(float(part.half().float().sub_(part).norm()) ** 2 for part in weight.split(_CHECKED_ROWS))
    return math.sqrt(error) <= 2**-24 * float(weight.norm())


class _Fp16WeightLinear(nn.Module):
    """Float32 arithmetic on weights held in 16 bits. A small step's time is the time to read the weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.data
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.data, bias)
        self._product = fbgemm_product("linear_dynamic_fp16")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._product(x, self._packed)


class _OneDnnLinear(nn.Module):
    """oneDNN on weights that are laid out for it once; `F.linear` lays them out at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.data
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._product(x, self._weight, self._bias, "none", [], "")
        return result
