"""Matrix products on int8 and nf4 weights. Activations have a scale per token, so no row affects another."""

import functools
import math
import sys
import warnings
from typing import Any

import torch
from torch import nn

from petalgate_common.errors import StartupError
from petalgate_worker.model.block_formats import (
    NF4_LEVELS,
    PackedWeight,
    integer_groups,
    nf4_groups,
    pack_nibbles,
)
from petalgate_worker.model.gpu.cards import on_cpu
from petalgate_worker.model.kernels.elementwise import VECTOR_WIDTH, elementwise_kernels
from petalgate_worker.model.layers.dense import fbgemm_product, has_fbgemm
from petalgate_worker.model.layers.packed import PackedLinear

_MAX_ROTATION = 64
_NF4_BLOCK = 64
# Packing makes copies of about 9 bytes for each of this many weights.
_PACKED_AT_ONCE = 2**23
# Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit activations would overflow.
_ACTIVATION_LEVELS = 63


def int8_linear(linear: nn.Linear) -> nn.Module:
    return _W8A8Linear(linear) if computes_in_integers(linear) else _Int8WeightOnlyLinear(linear)


def computes_in_integers(linear: nn.Linear) -> bool:
    return on_cpu(linear.weight.device) and has_fbgemm() and not linear.weight.shape[1] % VECTOR_WIDTH


def packed_linear(quantize: str, linear: nn.Linear) -> nn.Module:
    """For a GPU, whose kernels multiply by block formats in place."""
    return PackedLinear(
        [pack_matrix(quantize, linear.weight.data)], None if linear.bias is None else linear.bias.data
    )


def pack_matrix(quantize: str, matrix: torch.Tensor) -> PackedWeight:
    """int8 has a scale for each row. It also takes a matrix whose rows are no whole number of nf4's blocks."""
    rows, columns = matrix.shape
    nf4 = quantize == "nf4" and not columns % 32
    block_format = nf4_groups(math.gcd(columns, _NF4_BLOCK)) if nf4 else integer_groups(8, columns)
    data = matrix.new_empty(rows, block_format.row_bytes(columns), dtype=torch.uint8)
    count = max(_PACKED_AT_ONCE // columns, 1)
    for source, target in zip(matrix.split(count), data.split(count), strict=True):
        target.copy_(_pack_groups(source.reshape(-1, block_format.block_size), nf4=nf4).view_as(target))
    return PackedWeight(block_format, data)


def _pack_groups(groups: torch.Tensor, *, nf4: bool) -> torch.Tensor:
    scales = groups.abs().amax(1, keepdim=True).float().clamp_(min=1e-12)
    if nf4:
        levels = scales.new_tensor(NF4_LEVELS)
        codes = pack_nibbles(
            torch.bucketize(groups / scales, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte()
        )
    else:
        # The scale's lowest byte is the zero point.
        bits = (scales / 127).view(torch.int32) & ~255
        codes = (groups / bits.view(torch.float32)).round_().add_(128).byte()
        scales = bits | 128
    return torch.cat((scales.view(torch.uint8), codes), 1)


def _round_rows(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = weight.abs().amax(dim=1).float().clamp_(min=1e-12) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


@functools.cache
def _hadamard(size: int) -> torch.Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(size // 2))


class _W8A8Linear(nn.Module):
    """Weights and activations in int8, on x86.

    A few activations are far larger than the rest and would take all the levels. Rotating both sides by a
    Hadamard matrix spreads them out and leaves the product as it was.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.data.float()
        self._rotation = _hadamard(math.gcd(weight.shape[1], _MAX_ROTATION))
        rounded, scales = _round_rows(self._rotate(weight))
        with warnings.catch_warnings(action="ignore"):
            zeros = torch.zeros(len(weight), dtype=torch.int64)
            quantized = torch._make_per_channel_quantized_tensor(rounded, scales.double(), zeros, 0)
        self._packed = torch.ops.quantized.linear_prepack(quantized, None)
        self._bias = None if linear.bias is None else linear.bias.data
        self._kernels = elementwise_kernels(weight)
        self._product = fbgemm_product("linear_with_input_q_dq_qweight_dq_output_fp32")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spread, peaks = self._spread(x.float().contiguous())
        result = self._product(spread, 1 / _ACTIVATION_LEVELS, _ACTIVATION_LEVELS + 1, self._packed)
        result.mul_(peaks)
        return (result if self._bias is None else result.add_(self._bias)).to(x.dtype)

    def _spread(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token rotated and scaled to a peak of 1, and what the peaks were."""
        if not self._kernels:
            rotated = self._rotate(x)
            peaks = rotated.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-12)
            return rotated.div_(peaks), peaks
        *leading, size = x.shape
        spread, peaks = torch.empty_like(x), x.new_empty(*leading, 1)
        pointers = x.data_ptr(), spread.data_ptr(), peaks.data_ptr()
        self._kernels.spread(*pointers, math.prod(leading), size, self._rotation.shape[0])
        return spread, peaks

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        return torch.mm(x.reshape(-1, len(self._rotation)), self._rotation).view(x.shape)


class _Int8WeightOnlyLinear(nn.Module):
    """Saves the memory and none of the time, on any device."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight, scales = _round_rows(linear.weight.data)
        self._scales = scales.to(linear.weight.dtype)[:, None]
        self._bias = None if linear.bias is None else linear.bias.data

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self._weight * self._scales, self._bias)


class Nf4Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._kernels = nf4_kernels()
        self._columns = linear.weight.shape[1]
        # With AVX-512, bitsandbytes reads the wrong scales unless each row is a whole number of blocks.
        padded = nn.functional.pad(linear.weight.data, (0, -self._columns % _NF4_BLOCK))
        quantize = self._kernels.quantize_4bit
        self._weight, self._state = quantize(padded, blocksize=_NF4_BLOCK, quant_type="nf4")
        self._bias = None if linear.bias is None else linear.bias.data

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self._kernels.dequantize_4bit(self._weight, self._state)[:, : self._columns]
        return nn.functional.linear(x, weight, self._bias)


@functools.cache
def nf4_kernels() -> Any:
    # On some processors, importing bitsandbytes would download and run a kernel through this package.
    hub_kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise StartupError('--quantize nf4 needs bitsandbytes: run pip install ".[worker,nf4]"') from error
    finally:
        del sys.modules["kernels"]
        if hub_kernels:
            sys.modules["kernels"] = hub_kernels
    return bitsandbytes.functional
