"""Norms and gates on a GPU, by triton_src/elementwise.py. Without these kernels, torch does the same in more calls."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.kernels.checks import KERNELS, TOLERANCES, KernelName

_TILE = 1024
# A row must fit in the registers of one block of threads.
_MAX_NORM_SIZE = 32768


def power_of_two(size: int) -> int:
    """The lowest that is not below `size`. Triton's tiles have no other sizes."""
    return 1 << (size - 1).bit_length()


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    from petalgate_worker.model.kernels.triton_src import elementwise

    x, size = x.contiguous(), len(weight)
    result, rows, tile = torch.empty_like(x), x.numel() // size, power_of_two(size)
    tile_rows = max(_TILE // tile, 1)
    elementwise.rms_norm[(-(-rows // tile_rows),)](
        x, weight, result, rows, epsilon, size, tile_rows, tile, num_warps=8 if tile > 2 * _TILE else 4
    )
    return result


def gate(x: Tensor, *, gelu: bool) -> Tensor:
    """From [gate, up] side by side to activation(gate) * up."""
    from petalgate_worker.model.kernels.triton_src import elementwise

    result = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    count = result.numel()
    elementwise.gate[(-(-count // _TILE),)](x.contiguous(), result, count, result.shape[-1], gelu, _TILE)
    return result


def can_normalize(x: Tensor, weight: Tensor) -> bool:
    if not on_gpu(x.device) or len(weight) > _MAX_NORM_SIZE:
        return False
    variant = x.dtype, weight.dtype, len(weight)
    cases = functools.partial(norm_cases, x.device, *variant)
    return KERNELS.passes(KernelName("norm"), x.device, variant, cases, TOLERANCES[x.dtype])


def can_gate(x: Tensor, *, gelu: bool) -> bool:
    if not on_gpu(x.device):
        return False
    variant = x.dtype, x.shape[-1], gelu
    cases = functools.partial(gate_cases, x.device, *variant)
    return KERNELS.passes(KernelName("gate"), x.device, variant, cases, TOLERANCES[x.dtype])


def norm_cases(
    device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    values = torch.randn(6, size, generator=torch.Generator().manual_seed(0))
    x, weight = (3 * values[:5]).to(device, dtype), values[5].to(device, weight_dtype)
    yield rms_norm(x, weight, 0.5), functional.rms_norm(x.float(), [size], weight.float(), 0.5)


def gate_cases(
    device: torch.device, dtype: torch.dtype, size: int, gelu: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    x = (2 * torch.randn(3, size, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    gates, up = x.float().chunk(2, -1)
    yield (
        gate(x, gelu=gelu),
        (functional.gelu(gates, approximate="tanh") if gelu else functional.silu(gates)) * up,
    )
