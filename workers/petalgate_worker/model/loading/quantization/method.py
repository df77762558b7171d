"""What the linear methods of all formats share: rearranging codes into a block format, a tile at a time."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import torch

from petalgate_common.errors import StartupError
from petalgate_worker.model.block_formats import BlockFormat, PackedWeight, pack_nibbles
from petalgate_worker.model.loading.quantization.stored import StoredModule
from petalgate_worker.model.loading.source import LinearMethod, StoredPart, TensorSpec, WeightSource

_TILE_WEIGHTS = 2**20
# The kernels take weights in runs of this many.
_RUN = 32


class Codes(NamedTuple):
    """A stored matrix in the one form that `RepackedMatrix.load` takes."""

    # [rows, groups]: the bytes of each value open the blocks of its group.
    headers: torch.Tensor
    # Gives uint8 [rows, columns], one code to a byte. The slice starts at a multiple of 8.
    codes: Callable[[slice], torch.Tensor]
    # [columns]: the group of each column, if groups are not runs of neighbours.
    group_index: torch.Tensor | None = None


class RepackedMatrix(LinearMethod):
    """A subclass names the stored tensors, and says how to get the codes and each group's scale from them."""

    def __init__(
        self,
        module: StoredModule,
        block_format: Callable[[int], BlockFormat],
        group_size: int,
        required: Collection[str],
        optional: Collection[str] = (),
        *,
        activation_order: bool = False,
    ) -> None:
        """A `group_size` of -1 is a whole row."""
        self._module, self._required, self._optional = module, set(required), set(optional)
        self._rows, self._columns = module.rows, module.columns
        self._group_size = self._columns if group_size == -1 else min(group_size, self._columns)
        self._groups = -(-self._columns // self._group_size)
        self._activation_order = activation_order and self._groups > 1
        # Where a row's last group is short, every group becomes several blocks with the same scale.
        self._format = block_format(math.gcd(self._group_size, self._columns))
        self.stored_name = module.matrix_name
        order_bytes = self._columns * torch.int32.itemsize if self._activation_order else 0
        self.memory_bytes = self._rows * self._format.row_bytes(self._columns) + order_bytes
        if self._format.block_size % _RUN:
            raise module.refusal(
                f"has {self._columns} columns in groups of {self._group_size}; both must be multiples of {_RUN}"
            )
        if module.tensors.listed:
            self._check_names()

    @property
    def shards(self) -> set[str]:
        module = self._module
        return {
            module.tensors.shard_of(module.tensor_name(each)) for each in self._required | module.suffixes
        }

    def load(self) -> PackedWeight:
        for shard in self.shards:
            self._module.tensors.source.require(shard)
        self._check_names()
        headers, codes, group_index = self._open()
        order = self._column_order(group_index)
        starts = torch.arange(0, self._columns, self._format.block_size)
        data = torch.empty(self._rows, len(starts), self._format.block_bytes, dtype=torch.uint8)
        header_bytes = headers.itemsize
        nibbles = self._format.block_bytes - header_bytes < self._format.block_size
        step = max(_TILE_WEIGHTS // self._columns // 8, 1) * 8
        for first in range(0, self._rows, step):
            rows = slice(first, min(first + step, self._rows))
            blocks = data[rows]
            tile = headers[rows].index_select(1, starts // self._group_size)
            blocks[..., :header_bytes] = (
                tile.reshape(-1).view(torch.uint8).view(len(blocks), -1, header_bytes)
            )
            tile = codes(rows) if order is None else codes(rows).index_select(1, order)
            blocks[..., header_bytes:] = (pack_nibbles(tile) if nibbles else tile).unflatten(
                1, (len(starts), -1)
            )
        return PackedWeight(self._format, data.flatten(1), column_order=order)

    @abstractmethod
    def _open(self) -> Codes: ...

    def _check_names(self) -> None:
        self._module.require(self._required)
        if unknown := self._module.suffixes - self._required - self._optional:
            raise self._module.refusal(f"has a tensor {min(unknown)!r} that is no part of its format")

    def _column_order(self, group_index: torch.Tensor | None) -> torch.Tensor | None:
        """The order that makes each group a run of neighbours."""
        in_order = torch.arange(self._columns) // self._group_size
        groups, order = (in_order if group_index is None else group_index.long()).sort(stable=True)
        if not torch.equal(groups, in_order):
            raise self._module.refusal(
                f"has a g_idx that does not give each group {self._group_size} columns"
            )
        moved = self._activation_order or bool((order.diff() < 0).any())
        return order.int() if moved else None


class MatrixRows(LinearMethod):
    """Some rows of a stored matrix that transformers splits, such as Q of a fused QKV."""

    def __init__(self, whole: LinearMethod, matrix: TensorSpec, part: StoredPart) -> None:
        self._whole, self._rows = whole, part.rows
        self.stored_name = matrix.name
        self.memory_bytes = whole.memory_bytes * matrix.shape[0] // part.shape[0]

    @property
    def shards(self) -> set[str]:
        return self._whole.shards

    def load(self) -> PackedWeight:
        whole = self._whole.load()
        return replace(whole, data=whole.data[self._rows].clone())


class ExpectedMatrix(LinearMethod):
    """A matrix in a file that has not come yet. config.json gives its size, and the file will say how to read it."""

    def __init__(self, expected: LinearMethod, matrix: TensorSpec, source: WeightSource) -> None:
        self._matrix, self._source = matrix, source
        self.stored_name, self.memory_bytes = expected.stored_name, expected.memory_bytes

    @property
    def shards(self) -> set[str]:
        return set(self._source.shards)

    def load(self) -> PackedWeight:
        self._source.require(self._source.shards[0])
        method = self._source.linear_method(self._matrix)
        if method is None or isinstance(method, ExpectedMatrix):
            raise StartupError(f"{self._source.name} lacks the tensor {self._matrix.name}")
        return method.load()


def unpack_codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The 4-bit or 8-bit codes in integers, lowest bits first, as uint8 along the last dimension."""
    packed = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return packed if bits == 8 else torch.stack((packed & 15, packed >> 4), -1).flatten(1)


def integer_headers(scales: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
    """For `integer_groups`. A 16-bit scale is kept exactly, and a float32 one to 16 significant bits."""
    return (scales.float().view(torch.int32) + 128) & ~255 | zero_points.int()
