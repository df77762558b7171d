"""Products with packed matrices on a CPU, through csrc/matmul.c."""

import ctypes
import functools
import logging
from collections.abc import Sequence

import torch

from petalgate_worker.model.block_formats import BlockFormat, PackedWeight, random_blocks
from petalgate_worker.model.gpu.cards import on_cpu
from petalgate_worker.model.kernels.loader import address_of, load, load_checked, runnable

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


class _Matrices:
    """Describes matrices and a bias to the kernels, and keeps their tensors alive."""

    def __init__(
        self, library: ctypes.CDLL, matrices: Sequence[PackedWeight], bias: torch.Tensor | None
    ) -> None:
        self._tensors = [None if bias is None else bias.float().contiguous()]
        self._structures = (_CMatrix * len(matrices))(*(self._describe(library, each) for each in matrices))
        self.address, self.bias_address = ctypes.addressof(self._structures), address_of(self._tensors[0])

    def _describe(self, library: ctypes.CDLL, matrix: PackedWeight) -> _CMatrix:
        block, orders = matrix.format, (matrix.row_order, matrix.column_order)
        tensors = [matrix.data.contiguous(), block.table]
        tensors += [None if order is None else order.int().contiguous() for order in orders]
        self._tensors += tensors
        sizes = *matrix.data.shape, block.block_size, block.block_bytes
        return _CMatrix(library.find_format(block.name.encode()), *map(address_of, tensors), *sizes)


class Matmul:
    """x @ some matrices side by side, plus a bias. Any thread may call it."""

    def __init__(
        self, library: ctypes.CDLL, matrices: Sequence[PackedWeight], bias: torch.Tensor | None = None
    ) -> None:
        self.rows, self.columns = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
        self._matrices = held = _Matrices(library, matrices, bias)
        self._call = functools.partial(
            library.matmul, held.address, len(matrices), held.bias_address, self.columns
        )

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


class GroupedMatmul:
    """A `Matmul` for each expert, all in one call, which sorts the inputs by expert. Any thread may call it."""

    def __init__(
        self,
        library: ctypes.CDLL,
        experts: Sequence[Sequence[PackedWeight]],
        biases: torch.Tensor | None = None,
    ) -> None:
        """`biases` is [experts, rows]."""
        self.rows, self.columns = sum(matrix.shape[0] for matrix in experts[0]), experts[0][0].shape[1]
        self._matrices = held = _Matrices(library, [matrix for each in experts for matrix in each], biases)
        sizes = len(experts[0]), len(experts)
        self._call = functools.partial(
            library.grouped_matmul, held.address, *sizes, held.bias_address, self.columns
        )

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Gives a row for each entry of `chosen`. Equally many consecutive entries take each row of `x`."""
        dense, chosen = x.float().contiguous(), chosen.long().contiguous()
        inputs, rows = chosen.numel(), dense.numel() // self.columns
        if x.shape[-1] != self.columns or not inputs or inputs % rows:
            raise ValueError(
                f"{inputs} experts of {self.columns} columns cannot multiply {list(x.shape)} values"
            )
        result = dense.new_empty(inputs, self.rows)
        self.run(dense.data_ptr(), chosen.data_ptr(), result.data_ptr(), inputs, inputs // rows)
        return result if x.dtype == torch.float32 else result.to(x.dtype)

    def run(self, x: int, chosen: int, out: int, inputs: int, repeats: int) -> None:
        """Takes the addresses of dense arrays: float32, int64 and float32."""
        if (status := self._call(x, chosen, out, inputs, repeats)) < 0:
            raise IndexError("a router chose an expert that does not exist")
        if not status:
            raise MemoryError("no memory for the activations of a matrix product")


def matmul_for(matrices: Sequence[PackedWeight], bias: torch.Tensor | None = None) -> Matmul | None:
    """None unless one library serves all these matrices."""
    library = _shared_library(matrices)
    return Matmul(library, matrices, bias) if library else None


def grouped_matmul_for(
    experts: Sequence[Sequence[PackedWeight]], biases: torch.Tensor | None = None
) -> GroupedMatmul | None:
    """None unless all the experts have the same formats, and one library serves those."""
    alike = len({tuple((matrix.format, matrix.shape) for matrix in each) for each in experts}) == 1
    library = _shared_library(experts[0]) if alike else None
    return GroupedMatmul(library, experts, biases) if library else None


def _shared_library(matrices: Sequence[PackedWeight]) -> ctypes.CDLL | None:
    if not all(on_cpu(matrix.data.device) and _fits(matrix) for matrix in matrices):
        return None
    library, *others = {_library_for(matrix.format) for matrix in matrices}
    return None if others else library


def _fits(matrix: PackedWeight) -> bool:
    size = matrix.format.block_size
    return not (matrix.data.shape[1] % _READ_BYTES if size == 1 else size % _RUN)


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
    # As two experts. The second has the rows in reverse.
    chosen = torch.arange(_CHECK_TOKENS) % 2
    grouped = GroupedMatmul(library, [[PackedWeight(block_format, each)] for each in (data, data.flip(0))])(
        x, chosen
    )
    grouped[1::2] = grouped[1::2].flip(1)
    fast, plain = torch.cat((fast, grouped), 1), torch.cat((plain, x @ weights.T), 1)
    scales = torch.cat((scales, scales[:_CHECK_ROWS]))
    return fast / scales, plain / scales
