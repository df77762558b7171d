"""Products with a packed matrix, or with each expert's. Weights are dequantised in registers, a tile at a time."""

import triton
import triton.language as tl

from petalgate_worker.model.kernels.triton_src.unpack import load_tile


@triton.jit(do_not_specialize=["count", "repeats", "rows", "experts", "out_stride", "out_first", "splits"])
def matmul(
    x: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    row_order: tl.tensor,
    column_order: tl.tensor,
    routing: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    repeats: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    out_first: tl.tensor,
    splits: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    MAX_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`out` is [splits, count, out_stride]: a sum over each part of the columns. The grid is (N, M, splits).

    Result i takes row i // repeats of `x`. With `routing` alone, that names each result's expert. With `bounds`
    too, it lists the results by expert, and `bounds` says where each expert's begin.
    """
    tile, lanes = tl.program_id(1), tl.arange(0, TILE_M)
    if routing is None:
        expert = tl.zeros((), tl.int64)
        results = tile * TILE_M + lanes
        wanted = results < count
    elif bounds is None:
        expert = tl.load(routing + tile)
        results, wanted = tile + lanes, lanes == 0
    else:
        each = tl.arange(0, MAX_EXPERTS)
        sizes = tl.load(bounds + each + 1, each < experts, 0) - tl.load(bounds + each, each < experts, 0)
        tiles = (sizes + TILE_M - 1) // TILE_M
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int64), 0)
        if expert >= experts:
            return
        listed = tl.load(bounds + expert) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * TILE_M + lanes
        wanted = listed < tl.load(bounds + expert + 1)
        results = tl.load(routing + listed, wanted, 0)

    own = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    stored = expert * rows + tl.minimum(own, rows - 1)
    inputs = x + (results // repeats).to(tl.int64)[:, None] * columns
    steps = tl.cdiv(tl.cdiv(columns, TILE_K), splits)
    start = tl.program_id(2) * steps
    # A dot takes 16 tokens at least. One token is multiplied weight by weight, and summed at the end.
    total = tl.zeros((TILE_N, TILE_K) if TILE_M == 1 else (TILE_M, TILE_N), tl.float32)
    for step in range(start, tl.minimum(start + steps, tl.cdiv(columns, TILE_K))):
        column = step * TILE_K + tl.arange(0, TILE_K)
        inside = column < columns
        if column_order is not None:
            column = tl.load(column_order + expert * columns + column, inside, 0)
        values = tl.load(inputs + column[None, :], wanted[:, None] & inside[None, :], 0.0)
        weights = load_tile(
            data + stored * ROW_BYTES,
            step * TILE_K,
            columns,
            table,
            FORMAT,
            BLOCK_SIZE,
            BLOCK_BYTES,
            TILE_N,
            TILE_K,
        )
        if TILE_M == 1:
            total += weights.to(tl.float32) * values.to(tl.float32)
        else:
            total = tl.dot(values, tl.trans(weights.to(values.dtype)), total, input_precision="ieee")
    if TILE_M == 1:
        total = tl.sum(total, 1)[None, :]
    target = own if row_order is None else tl.load(row_order + stored)
    place = (
        (tl.program_id(2) * count + results).to(tl.int64)[:, None] * out_stride + out_first + target[None, :]
    )
    tl.store(out + place, total.to(out.dtype.element_ty), wanted[:, None] & (own < rows)[None, :])


@triton.jit(do_not_specialize=["rows"])
def dequantize(
    data: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`out` is [rows, columns], in the stored order."""
    own, first = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N).to(tl.int64), tl.program_id(1) * TILE_K
    stored = data + tl.minimum(own, rows - 1) * ROW_BYTES
    weights = load_tile(stored, first, columns, table, FORMAT, BLOCK_SIZE, BLOCK_BYTES, TILE_N, TILE_K)
    column = first + tl.arange(0, TILE_K)[None, :]
    inside = (own < rows)[:, None] & (column < columns)
    tl.store(out + own[:, None] * columns + column, weights.to(out.dtype.element_ty), inside)
