"""Matrices that stay in their block format: the weight, its product and its use as an embedding."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from petalgate_worker.model.kernels.matmul import Matmul, Matrix, matmul_for
from petalgate_worker.model.layers.formats import FLOAT_FORMATS, BlockFormat

# The plain form dequantises this many weights at a time.
_TILE_WEIGHTS = 2**20


@dataclass(frozen=True, eq=False)
class PackedWeight:
    format: BlockFormat
    # uint8 [rows, row_bytes], contiguous. It may be a read-only mapping of a file.
    data: torch.Tensor
    # int32. Stored row i gives output row_order[i], as in GGUF's permuted Q and K.
    row_order: torch.Tensor | None = None
    # int32. Stored column j multiplies input column_order[j], as in GPTQ's activation order.
    column_order: torch.Tensor | None = None

    @classmethod
    def from_floats(cls, matrix: torch.Tensor) -> Self:
        return cls(FLOAT_FORMATS[matrix.dtype], matrix.contiguous().view(torch.uint8))

    @classmethod
    def from_buffer(cls, block_format: BlockFormat, buffer: memoryview, rows: int) -> Self:
        """Uses the buffer in place, and keeps it alive."""
        with warnings.catch_warnings(action="ignore"):
            # torch warns of a buffer that is read-only.
            return cls(block_format, torch.frombuffer(buffer, dtype=torch.uint8).view(rows, -1))

    @property
    def shape(self) -> tuple[int, int]:
        rows, row_bytes = self.data.shape
        return rows, row_bytes // self.format.block_bytes * self.format.block_size

    def to(self, device: torch.device) -> Self:
        rows, columns = (None if t is None else t.to(device) for t in (self.row_order, self.column_order))
        return replace(self, data=self.data.to(device), row_order=rows, column_order=columns)

    def dequantize(self) -> torch.Tensor:
        """The whole matrix in float32, as transformers would hold it."""
        matrix = self.format.dequantize(self.data)
        for dimension, order in enumerate((self.row_order, self.column_order)):
            if order is not None:
                matrix = matrix.index_select(dimension, order.argsort())
        return matrix


class PackedLinear(nn.Module):
    """The product with several weights of one input, side by side, such as Q, K and V."""

    def __init__(self, weights: Sequence[PackedWeight], bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.weights, self.bias = list(weights), bias
        # None where no one kernel serves all the weights.
        self.kernel = _fast_product(weights, bias)

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Self:
        """All of them have a bias, or none."""
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return cls([weight for part in parts for weight in part.weights], bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernel(x) if self.kernel else _one_by_one(self.weights, self.bias, x)


def _fast_product(weights: Sequence[PackedWeight], bias: torch.Tensor | None = None) -> Matmul | None:
    return matmul_for([Matrix(w.format, w.data, w.row_order, w.column_order) for w in weights], bias)


def _one_by_one(weights: Sequence[PackedWeight], bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    result = torch.cat(
        [fast(x) if (fast := _fast_product([w])) else plain_product(w, x) for w in weights], -1
    )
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
    fast = _fast_product([PackedWeight.from_floats(matrix)])
    return fast(x) if fast else nn.functional.linear(x, matrix.to(x.dtype))


class PackedEmbedding(nn.Module):
    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self._dtype = weight, dtype

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        rows = replace(self.weight, data=self.weight.data.index_select(0, token_ids))
        return rows.dequantize().to(self._dtype)
