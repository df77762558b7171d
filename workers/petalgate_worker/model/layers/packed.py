"""Products and embeddings with weights that stay in their block format."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from petalgate_worker.model.block_formats import FLOAT_FORMATS, PackedWeight
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.gpu.memory import GPU_TILE_BYTES
from petalgate_worker.model.kernels.gpu_matmul import GpuMatrix
from petalgate_worker.model.kernels.matmul import Matmul, matmul_for

# `plain_product` dequantises this many weights at a time.
_TILE_WEIGHTS = 2**20


class PackedLinear(nn.Module):
    """The product with several weights of one input, side by side, such as Q, K and V."""

    def __init__(self, weights: Sequence[PackedWeight], bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.weights, self.bias = list(weights), bias
        # None where no one kernel serves all the weights.
        self.kernel = matmul_for(weights, bias)
        self._on_gpu = [_GpuProduct(each) for each in weights if on_gpu(each.data.device)]

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Self:
        """All of them have a bias, or none."""
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        weights = [weight for part in parts for weight in part.weights]
        return cls(_merged(weights) if on_gpu(weights[0].data.device) else weights, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.kernel:
            return self.kernel(x)
        results = [product(x) for product in self._on_gpu] or [_cpu_product(each, x) for each in self.weights]
        result = torch.cat(results, -1) if results[1:] else results[0]
        return result if self.bias is None else result.add_(self.bias)


class _GpuProduct:
    def __init__(self, weight: PackedWeight) -> None:
        self._weight, self._kernel = weight, GpuMatrix.of([weight])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        kernel, for_cublas = self._kernel, self._weight.format == FLOAT_FORMATS.get(x.dtype)
        if for_cublas or not kernel or not kernel.passes(x.dtype):
            return plain_product(self._weight, x)
        if x.shape[:-1].numel() > kernel.max_tokens:
            return plain_product(self._weight, x, kernel)
        return kernel.multiply(x.reshape(-1, kernel.columns).contiguous()).view(*x.shape[:-1], -1)


def _merged(weights: Sequence[PackedWeight]) -> list[PackedWeight]:
    """Neighbours of one format become one matrix, and so one launch."""
    merged = []
    for _, group in itertools.groupby(
        weights, lambda each: each.format if each.column_order is None else each
    ):
        first, *others = parts = list(group)
        if others:
            order = None
            if any(each.row_order is not None for each in parts):
                counts = [len(each.data) for each in parts]
                plain = torch.arange(sum(counts), dtype=torch.int32, device=first.data.device).split(counts)
                pairs = zip(plain, parts, strict=True)
                order = torch.cat(
                    [own if each.row_order is None else own[each.row_order] for own, each in pairs]
                )
            first = PackedWeight(first.format, torch.cat([each.data for each in parts]), order)
        merged.append(first)
    return merged


def joined_kernel(owner: nn.Module, names: Sequence[str]) -> Matmul | None:
    """One kernel call for these submodules, if they are all packed."""
    parts = [owner.get_submodule(name) for name in names]
    return PackedLinear.join(parts).kernel if all(isinstance(part, PackedLinear) for part in parts) else None


def _cpu_product(weight: PackedWeight, x: torch.Tensor) -> torch.Tensor:
    return fast(x) if (fast := matmul_for([weight])) else plain_product(weight, x)


def plain_product(weight: PackedWeight, x: torch.Tensor, kernel: GpuMatrix | None = None) -> torch.Tensor:
    """Works on any device, and never holds more than a tile of the matrix in floats. `kernel` dequantises it."""
    if weight.column_order is not None:
        x = x.index_select(-1, weight.column_order)
    if weight.format == FLOAT_FORMATS.get(x.dtype):
        result = _float_product(weight.data.view(x.dtype), x)
    else:
        # On a GPU a weight takes 4 bytes at most with the kernel, and about 16 with torch.
        count = GPU_TILE_BYTES // (4 if kernel else 16) if on_gpu(x.device) else _TILE_WEIGHTS
        dequantize = (
            functools.partial(kernel.dequantize, dtype=x.dtype) if kernel else weight.format.dequantize
        )
        # A multiple of 16 rows leaves every tile aligned.
        tiles = weight.data.split(max(count // weight.shape[1] // 16 * 16, 16))
        result = torch.cat([_float_product(dequantize(tile), x) for tile in tiles], -1)
    return result if weight.row_order is None else result.index_select(-1, weight.row_order.argsort())


def _float_product(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    # torch's last bits depend on the batch, and a later layer may round them to another integer.
    fast = matmul_for([PackedWeight.from_floats(matrix)])
    return fast(x) if fast else nn.functional.linear(x, matrix.to(x.dtype))


class ReorderedLinear(nn.Module):
    """A product whose results a file keeps in another order, across matrices."""

    def __init__(self, product: PackedLinear, index: torch.Tensor) -> None:
        super().__init__()
        self.product, self.index = product, index

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.product.forward(x).index_select(-1, self.index)


class OpaqueMatrix:
    """Stands in for the `weight` of any module that uses it only in `F.linear` and `F.embedding`, as routers do.

    Without `packed` the matrix is not in this process, and both give zeros.
    """

    def __init__(self, shape: torch.Size, placement: Placement, packed: PackedWeight | None = None) -> None:
        self.shape, self.dtype, self.device = shape, placement.dtype, placement.device
        self.packed = packed
        self._zero = torch.zeros((), dtype=self.dtype, device=self.device)

    @functools.cached_property
    def _product(self) -> PackedLinear:
        return PackedLinear([self.packed] if self.packed else [])

    def to(self, *_: object, **__: object) -> Self:
        return self

    type = float = to

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        x, self, *rest = args
        if function is nn.functional.embedding:
            return self._embed(x)
        if function is not nn.functional.linear:
            return NotImplemented
        if not self.packed:
            return self._zero.expand(*x.shape[:-1], self.shape[0])
        bias = rest[0] if rest else (kwargs or {}).get("bias")
        return self._product.forward(x) if bias is None else self._product.forward(x).add_(bias)

    def _embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if not self.packed:
            return self._zero.new_zeros(*token_ids.shape, self.shape[1])
        rows = replace(self.packed, data=self.packed.data.index_select(0, token_ids.flatten()))
        kernel = self._lookup_kernel
        floats = kernel.dequantize(rows.data, self.dtype) if kernel else rows.dequantize().to(self.dtype)
        return floats.view(*token_ids.shape, -1)

    @functools.cached_property
    def _lookup_kernel(self) -> GpuMatrix | None:
        """The plain form of most GGUF types would take the rows to the host and back."""
        kernel = GpuMatrix.of([self.packed]) if self.packed and self.packed.column_order is None else None
        return kernel if kernel and kernel.passes(self.dtype) else None
