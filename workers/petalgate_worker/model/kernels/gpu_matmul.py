"""Products with packed matrices on a GPU, through triton_src/matmul.py."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petalgate_worker.model.block_formats import BlockFormat, PackedWeight, random_blocks
from petalgate_worker.model.gpu.cards import card_of, on_gpu
from petalgate_worker.model.kernels.checks import KERNELS, TOLERANCES, KernelName
from petalgate_worker.model.kernels.gpu_elementwise import power_of_two
from petalgate_worker.model.kernels.tuning import fastest

FORMATS = {
    *("F32", "F16", "BF16", "INT4", "INT8", "FP8", "NF4", "MXFP4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
}
# Up to this many choices of experts each get a tile, which spares sorting them.
_MAX_UNSORTED = 32
_CHECK_ROWS = 67


class Tiling(NamedTuple):
    tokens: int
    rows: int
    columns: int
    # The parts of the columns that are summed apart, to give a large card enough blocks of threads.
    splits: int = 1


# Those that are timed for one token, for up to 16, and for more.
_TILINGS = (
    (Tiling(1, 32, 256), Tiling(1, 8, 512), Tiling(16, 32, 128)),
    (Tiling(16, 32, 128), Tiling(16, 64, 64)),
    (Tiling(64, 64, 64),),
)
_SPLITS = 4, 1, 2, 8


class GpuMatrix:
    """A packed matrix, or one of each expert, as the kernels take it. The compute thread calls it."""

    def __init__(self, matrices: Sequence[PackedWeight]) -> None:
        """Several must be consecutive views of one tensor, as `stack` gives them."""
        first = self._first = matrices[0]
        self.experts, (self.rows, self.columns) = len(matrices), first.shape
        self.device, block = first.data.device, first.format
        # Before Ampere, Triton uses no tensor cores, and large tiles spill their registers.
        self._tilings = _TILINGS if card_of(self.device).capability >= (8, 0) else _TILINGS[:2]
        # With more tokens, it pays to dequantise once and leave the product to cuBLAS.
        self.max_tokens = 128 if self._tilings[2:] else 16
        self._table = None if block.table is None else _table_on(block, self.device)
        self._orders = _stacked([m.row_order for m in matrices]), _stacked([m.column_order for m in matrices])
        self._constants = block.name, block.block_size, block.block_bytes, first.data.shape[1]
        # All that decides which code is compiled, beside the type.
        self._variant = *self._constants, *(order is not None for order in self._orders), self.experts > 1

    @classmethod
    def of(cls, matrices: Sequence[PackedWeight]) -> "GpuMatrix | None":
        """None unless the kernels can read these."""
        first, size = matrices[0], matrices[0].data.nbytes
        kinds = {(m.format, m.shape, m.row_order is None, m.column_order is None) for m in matrices}
        stacked = all(m.data.data_ptr() == first.data.data_ptr() + i * size for i, m in enumerate(matrices))
        block = first.format
        fits = block.name in FORMATS and (block.block_size == 1 or not block.block_size % 32)
        return cls(matrices) if on_gpu(first.data.device) and fits and stacked and len(kinds) == 1 else None

    def passes(self, dtype: torch.dtype) -> bool:
        """Whether the kernels give the right result for such a matrix and inputs of this type."""
        name = KernelName("experts" if self.experts > 1 else "matmul", self._first.format.name)
        cases = functools.partial(random_cases, self._first, self.experts, dtype)
        variant = *self._variant, power_of_two(self.experts), dtype
        return KERNELS.passes(name, self.device, variant, cases, TOLERANCES[dtype])

    def multiply(self, x: Tensor, tiling: Tiling | None = None) -> Tensor:
        """From a dense [tokens, columns] to [tokens, rows]."""
        tiling = tiling or self._tuned(x)
        partials = x.new_empty(
            tiling.splits, len(x), self.rows, dtype=torch.float32 if tiling.splits > 1 else None
        )
        self._launch(x, partials, 0, tiling, -(-len(x) // tiling.tokens))
        return partials.sum(0).to(x.dtype) if tiling.splits > 1 else partials[0]

    def multiply_chosen(self, x: Tensor, routing: "Routing", out: Tensor, first: int) -> None:
        """Writes each choice's product to its row of `out`, from column `first`."""
        tiling, count = self._tilings[0 if routing.bounds is None else -1][0], len(out)
        tiles = count if routing.bounds is None else count // tiling.tokens + min(count, self.experts)
        self._launch(x, out[None], first, tiling, tiles, routing)

    def dequantize(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes some rows of the matrix's data. The result has the stored order."""
        from petalgate_worker.model.kernels.triton_src import matmul

        result, (tile_rows, tile_columns) = rows.new_empty(len(rows), self.columns, dtype=dtype), (16, 256)
        matmul.dequantize[-(-len(rows) // tile_rows), -(-self.columns // tile_columns)](
            rows, self._table, result, len(rows), self.columns, *self._constants, tile_rows, tile_columns
        )
        return result

    def _tuned(self, x: Tensor) -> Tiling:
        shapes = self._tilings[(len(x) > 1) + (len(x) > 16)]
        job = self._variant, self.rows, x.dtype, shapes
        return fastest(
            _candidates(shapes, self.rows, self.device), functools.partial(self.multiply, x), self.device, job
        )

    def _launch(
        self, x: Tensor, out: Tensor, first: int, tiling: Tiling, tiles: int, routing: Any = (None, None)
    ) -> None:
        from petalgate_worker.model.kernels.triton_src import matmul

        splits, count, width = out.shape
        matmul.matmul[-(-self.rows // tiling.rows), tiles, splits](
            *(x, self._first.data, self._table, *self._orders, *routing, out),
            *(count, count // len(x), self.experts, self.rows, self.columns, width, first, splits),
            *(*self._constants, power_of_two(self.experts), *tiling[:3]),
            num_warps=4 if self._tilings[2:] and tiling.rows * tiling.columns <= 4096 else 8,
            num_stages=2,
        )


class Routing(NamedTuple):
    """The experts that a router chose, as the kernel's arguments `routing` and `bounds`."""

    order: Tensor
    bounds: Tensor | None

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Routing":
        chosen = chosen.flatten().long().contiguous()
        if len(chosen) <= _MAX_UNSORTED:
            return cls(chosen, None)
        by_expert, order = chosen.sort()
        return cls(order, torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device)))


class GpuGroupedMatmul:
    """The products of all experts, with no wait for the device. See `GroupedMatmul.__call__`."""

    def __init__(self, stacks: Sequence[GpuMatrix], biases: Tensor | None) -> None:
        self._stacks, self._biases = stacks, biases

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        x, routing = x.reshape(-1, x.shape[-1]).contiguous(), Routing.of(chosen, self._stacks[0].experts)
        result, first = x.new_empty(chosen.numel(), sum(each.rows for each in self._stacks)), 0
        for matrices in self._stacks:
            matrices.multiply_chosen(x, routing, result, first)
            first += matrices.rows
        return result if self._biases is None else result.add_(self._biases.index_select(0, chosen.flatten()))


def random_cases(like: PackedWeight, experts: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Each kernel that would serve a matrix of this format, width and orders, beside the product in float32."""
    generator, device, columns = torch.Generator().manual_seed(0), like.data.device, like.shape[1]
    # A few blocks are enough, since no two rows have them in the same order.
    blocks = random_blocks(like.format, 61, generator, peaks=(2**-10, 16))
    used, per_row = min(experts, 3), columns // like.format.block_size
    data = blocks[torch.randint(len(blocks), (used, _CHECK_ROWS, per_row), generator=generator)].flatten(2)

    def shuffled(order: Tensor | None, size: int) -> Tensor | None:
        return None if order is None else torch.randperm(size, generator=generator).int()

    on_host = [
        PackedWeight(
            like.format, rows, shuffled(like.row_order, _CHECK_ROWS), shuffled(like.column_order, columns)
        )
        for rows in data
    ]
    plain, data = torch.stack([each.dequantize() for each in on_host]).to(device), data.to(device)
    kernel = GpuMatrix(
        [replace(each.to(device), data=rows) for each, rows in zip(on_host, data, strict=True)]
    )
    x = (torch.randn(70, columns, generator=generator) / columns**0.5).to(device, dtype)
    if experts > 1:
        # The kernel is compiled for the real number of experts. Only the first few are chosen.
        kernel.experts = experts
        for tokens, top_k in ((2, 2), (70, 2)):
            chosen = (torch.rand(tokens, top_k, generator=generator) ** 2 * used).long().to(device)
            products = (x[:tokens].float() @ plain.mT)[chosen, torch.arange(tokens, device=device)[:, None]]
            yield GpuGroupedMatmul([kernel], None)(x[:tokens], chosen), products.flatten(0, 1)
        return
    yield kernel.dequantize(data[0], dtype), like.format.dequantize(on_host[0].data).to(device)
    for tiling in sorted(set().union(*kernel._tilings)):
        for some, splits in ((x[: tiling.tokens + 1], 1), (x[:1], 2)):
            yield kernel.multiply(some, tiling._replace(splits=splits)), some.float() @ plain[0].T


@functools.cache
def _candidates(shapes: tuple[Tiling, ...], rows: int, device: torch.device) -> list[Tiling]:
    enough = 16 * card_of(device).multiprocessors
    tilings = (shape._replace(splits=splits) for shape in shapes for splits in _SPLITS)
    return [each for each in tilings if each.splits == 1 or each.splits * rows // each.rows <= enough]


@functools.cache
def _table_on(block: BlockFormat, device: torch.device) -> Tensor:
    assert block.table is not None
    return block.table.contiguous().to(device)


def _stacked(orders: Sequence[Tensor | None]) -> Tensor | None:
    return None if orders[0] is None else torch.stack([each.int() for each in orders if each is not None])
