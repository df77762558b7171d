"""Products with packed matrices on a CPU, through csrc/matmul.c."""

import ctypes
import functools
import logging
from collections.abc import Sequence

import torch

from petalgate_worker.model.block_formats import BlockFormat, PackedWeight
from petalgate_worker.model.kernels.loader import load, load_checked, runnable

_log = logging.getLogger(__name__)

# The kernel reads 16 bytes of a row at a time, and rounds activations in groups of 32.
_READ_BYTES = 16
_RUN = 32
# Two tiles and a part of one, in each direction, for the widest vectors.
_CHECK_ROWS, _CHECK_COLUMNS, _CHECK_TOKENS = 35, 544, 5


class _CMatrix(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("format", "data", "table", "row_order", "column_order")),
        *((name, ctypes.c_int64) for name in ("rows", "row_bytes", "block_size", "block_bytes")),
    ]


class Matmul:
    """x @ some matrices side by side, plus a bias. It keeps their tensors alive, and any thread may call it."""

    def __init__(
        self, library: ctypes.CDLL, matrices: Sequence[PackedWeight], bias: torch.Tensor | None = None
    ) -> None:
        self.rows, self.columns = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
        self._bias = None if bias is None else bias.float().contiguous()
        # Keeps alive the tensors whose addresses the structures hold.
        self._tensors: list[torch.Tensor | None] = []
        self._structures = (_CMatrix * len(matrices))(*(self._describe(library, each) for each in matrices))
        structures, bias_address = ctypes.addressof(self._structures), _address(self._bias)
        self._call = functools.partial(library.matmul, structures, len(matrices), bias_address, self.columns)

    def _describe(self, library: ctypes.CDLL, matrix: PackedWeight) -> _CMatrix:
        block, orders = matrix.format, (matrix.row_order, matrix.column_order)
        tensors = [matrix.data.contiguous(), block.table]
        tensors += [None if order is None else order.int().contiguous() for order in orders]
        self._tensors += tensors
        sizes = *matrix.data.shape, block.block_size, block.block_bytes
        return _CMatrix(library.find_format(block.name.encode()), *map(_address, tensors), *sizes)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        *leading, columns = x.shape
        if columns != self.columns:
            raise ValueError(f"a matrix of {self.columns} columns cannot multiply {columns} values")
        dense = x.float().contiguous()
        result = dense.new_empty(*leading, self.rows)
        self.run(dense.data_ptr(), result.data_ptr(), dense.numel() // columns)
        return result if x.dtype == torch.float32 else result.to(x.dtype)

    def run(self, x: int, out: int, tokens: int, *, add: bool = False) -> None:
        """Takes the addresses of dense float32 arrays. With `add`, the result is added to what `out` holds."""
        if not self._call(x, out, tokens, add):
            raise MemoryError("no memory for the activations of a matrix product")


def matmul_for(matrices: Sequence[PackedWeight], bias: torch.Tensor | None = None) -> Matmul | None:
    """None unless one library serves all these matrices."""
    if not all(matrix.data.is_cpu and _fits(matrix) for matrix in matrices):
        return None
    library, *others = {_library_for(matrix.format) for matrix in matrices}
    return Matmul(library, matrices, bias) if library and not others else None


def _fits(matrix: PackedWeight) -> bool:
    size = matrix.format.block_size
    return not (matrix.data.shape[1] % _READ_BYTES if size == 1 else size % _RUN)


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@functools.cache
def _library_for(block_format: BlockFormat) -> ctypes.CDLL | None:
    some = next(filter(None, map(load, runnable("matmul"))), None)
    if some and not some.find_format(block_format.name.encode()):
        _log.warning(
            "%s has no CPU kernel: its weights are dequantised at each step, which is slow", block_format.name
        )
        return None
    return load_checked("matmul", block_format.name, functools.partial(random_case, block_format), 1e-4)


def random_case(block_format: BlockFormat, library: ctypes.CDLL) -> tuple[torch.Tensor, torch.Tensor]:
    """A product by the kernel and by the reference, each row of the matrix on its own scale."""
    generator = torch.Generator().manual_seed(0)
    blocks = -(-_CHECK_COLUMNS // block_format.block_size)
    data = random_blocks(block_format, _CHECK_ROWS * blocks, generator).view(_CHECK_ROWS, -1)
    weights = block_format.dequantize(data)
    # Rounding to 8 bits leaves these as they are.
    x = torch.randint(-127, 128, (_CHECK_TOKENS, weights.shape[1]), generator=generator).float()
    x[:, ::_RUN] = 127
    scales = weights.abs().amax(1)
    rows = torch.randperm(_CHECK_ROWS, generator=generator)
    columns = torch.arange(weights.shape[1]).roll(_RUN)
    plain = x @ weights.T
    # The same matrix again with both orders, and a bias, added to earlier results.
    ordered = PackedWeight(block_format, data, rows, columns)
    scales = torch.cat((scales, scales[rows.argsort()]))
    plain = torch.cat((plain, (x[:, columns] @ weights.T)[:, rows.argsort()]), 1) + 300 * scales
    fast = (100 * scales).repeat(_CHECK_TOKENS, 1)
    product = Matmul(library, [PackedWeight(block_format, data), ordered], 200 * scales)
    product.run(x.data_ptr(), fast.data_ptr(), _CHECK_TOKENS, add=True)
    return fast / scales, plain / scales


def random_blocks(block_format: BlockFormat, count: int, generator: torch.Generator) -> torch.Tensor:
    """Random bytes, less the blocks whose scales are not finite or are extreme."""
    found = torch.empty(0, block_format.block_bytes, dtype=torch.uint8)
    while len(found) < count:
        blocks = torch.randint(
            256, (2 * count, block_format.block_bytes), generator=generator, dtype=torch.uint8
        )
        # E4M3's two NaNs would spoil nearly every long block.
        blocks.masked_fill_((blocks | 128) == 255, 0)
        peaks = block_format.dequantize(blocks).abs().amax(1)
        found = torch.cat((found, blocks[(peaks > 1e-12) & (peaks < 1e12)]))
    return found[:count]
