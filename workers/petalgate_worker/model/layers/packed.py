"""Products and embeddings with weights that stay in their block format."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from petalgate_worker.model.block_formats import FLOAT_FORMATS, PackedWeight
from petalgate_worker.model.device import Placement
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

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Self:
        """All of them have a bias, or none."""
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return cls([weight for part in parts for weight in part.weights], bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernel(x) if self.kernel else _one_by_one(self.weights, self.bias, x)


def joined_kernel(owner: nn.Module, names: Sequence[str]) -> Matmul | None:
    """One kernel call for these submodules, if they are all packed."""
    parts = [owner.get_submodule(name) for name in names]
    return PackedLinear.join(parts).kernel if all(isinstance(part, PackedLinear) for part in parts) else None


def _one_by_one(weights: Sequence[PackedWeight], bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    result = torch.cat([fast(x) if (fast := matmul_for([w])) else plain_product(w, x) for w in weights], -1)
    return result if bias is None else result.add_(bias)


def plain_product(weight: PackedWeight, x: torch.Tensor) -> torch.Tensor:
    """Works on any device, and never holds more than a tile of the matrix in floats."""
    if weight.column_order is not None:
        x = x.index_select(-1, weight.column_order)
    if weight.format == FLOAT_FORMATS.get(x.dtype):
        result = _float_product(weight.data.view(x.dtype), x)
    else:
        tiles = weight.data.split(max(_TILE_WEIGHTS // weight.shape[1], 1))
        result = torch.cat([_float_product(weight.format.dequantize(tile), x) for tile in tiles], -1)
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
        return rows.dequantize().to(self.dtype).view(*token_ids.shape, -1)
