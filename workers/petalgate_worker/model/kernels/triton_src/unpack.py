"""Dequantises a tile of a matrix in registers. `block_formats.py` has the reference for each format.

A *run* is 16 consecutive columns, which share their scales in every format. Each function takes the blocks'
addresses as [rows, runs, 1], each run's index in its block as [1, runs, 1], and the lanes 0 to 15 as [1, 1, 16].
"""

import triton
import triton.language as tl

from petalgate_worker.model.kernels.triton_src.fields import (
    byte,
    centred,
    half,
    nibbles,
    signed_byte,
    single,
    uint16,
    word,
)
from petalgate_worker.model.kernels.triton_src.unpack_grids import grid_weights


@triton.jit
def load_tile(
    rows: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """[TILE_N, TILE_K] weights from column `first`. Past the end of a row they are copies of others, or zeros."""
    if BLOCK_SIZE == 1:
        kind: tl.constexpr = tl.float32 if FORMAT == "F32" else tl.float16 if FORMAT == "F16" else tl.bfloat16
        column = first + tl.arange(0, TILE_K)[None, :]
        weights = tl.load(rows.to(tl.pointer_type(kind))[:, None] + column, column < columns, 0.0)
    else:
        runs = tl.minimum(first // 16 + tl.arange(0, TILE_K // 16), columns // 16 - 1)[None, :, None]
        block = rows[:, None, None] + runs // (BLOCK_SIZE // 16) * BLOCK_BYTES
        run, lane = runs % (BLOCK_SIZE // 16), tl.arange(0, 16)[None, None, :]
        if FORMAT == "INT4" or (FORMAT == "INT8" or (FORMAT == "FP8" or FORMAT == "NF4")):
            by_run = _group_weights(block, run, lane, table, FORMAT)
        elif BLOCK_SIZE == 32:
            by_run = _small_block_weights(block, run, lane, table, FORMAT)
        elif FORMAT == "Q4_K" or FORMAT == "Q5_K":
            by_run = _q4_k_weights(block, run, lane, FORMAT == "Q5_K")
        elif FORMAT == "Q6_K":
            by_run = _q6_k_weights(block, run, lane)
        elif FORMAT == "Q2_K" or FORMAT == "Q3_K":
            by_run = _q2_k_weights(block, run, lane, FORMAT == "Q3_K")
        elif FORMAT == "IQ4_XS":
            by_run = _iq4_xs_weights(block, run, lane, table)
        else:
            by_run = grid_weights(block, run, lane, table, FORMAT)
        weights = tl.reshape(by_run, (TILE_N, TILE_K))
    return weights


@triton.jit
def _group_weights(
    block: tl.tensor, run: tl.tensor, lane: tl.tensor, table: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "FP8":
        # Cards before Ada cannot convert E4M3. Its bits, moved into a float16, are its value over 256.
        code = byte(block + 4 + run * 16 + lane)
        bits = ((code & 128) << 8 | (code & 127) << 7).to(tl.uint16)
        weights = bits.to(tl.float16, bitcast=True).to(tl.float32) * (single(block) * 256)
    elif FORMAT == "NF4":
        weights = tl.load(table + nibbles(block + 4, run, lane)) * single(block)
    else:
        header = single(block).to(tl.int32, bitcast=True)
        code = nibbles(block + 4, run, lane) if FORMAT == "INT4" else byte(block + 4 + run * 16 + lane)
        weights = centred(code, header & 255) * (header & -256).to(tl.float32, bitcast=True)
    return weights


@triton.jit
def _small_block_weights(
    block: tl.tensor, run: tl.tensor, lane: tl.tensor, table: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "Q8_0":
        weights = centred(byte(block + 2 + run * 16 + lane) ^ 128, 128) * half(block)
    elif FORMAT == "Q4_0":
        weights = centred(nibbles(block + 2, run, lane), 8) * half(block)
    elif FORMAT == "Q4_1":
        weights = centred(nibbles(block + 4, run, lane), 0) * half(block) + half(block + 2)
    elif FORMAT == "Q5_0":
        fifth = uint16(block + 2 + run * 2) >> lane & 1
        weights = centred(nibbles(block + 6, run, lane) | fifth << 4, 16) * half(block)
    elif FORMAT == "Q5_1":
        fifth = uint16(block + 4 + run * 2) >> lane & 1
        weights = centred(nibbles(block + 8, run, lane) | fifth << 4, 0) * half(block) + half(block + 2)
    elif FORMAT == "IQ4_NL":
        weights = centred(byte(table + nibbles(block + 2, run, lane)), 128) * half(block)
    else:
        tl.static_assert(FORMAT == "MXFP4")
        # E2M1's bits, moved into a float16, are its value over 2**14. The scale is a float32's exponent.
        code = nibbles(block + 1, run, lane)
        bits = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
        scale = (byte(block) << 23).to(tl.float32, bitcast=True)
        weights = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384 * scale
    return weights


@triton.jit
def _q4_k_weights(block: tl.tensor, run: tl.tensor, lane: tl.tensor, FIVE_BITS: tl.constexpr) -> tl.tensor:
    """Eight groups of 32, each with a scale and a minimum of 6 bits."""
    group, column = run // 2, run % 2 * 16 + lane
    packed = block + 4 + group % 4
    scales, minimums, late = byte(packed), byte(packed + 4), byte(packed + 8)
    scale = tl.where(group < 4, scales & 63, late & 15 | scales >> 6 << 4)
    minimum = tl.where(group < 4, minimums & 63, late >> 4 | minimums >> 6 << 4)
    code = byte(block + (48 if FIVE_BITS else 16) + group // 2 * 32 + column) >> group % 2 * 4 & 15
    if FIVE_BITS:
        code |= (byte(block + 16 + column) >> group & 1) << 4
    return centred(code, 0) * (half(block) * scale) - half(block + 2) * minimum


@triton.jit
def _q6_k_weights(block: tl.tensor, run: tl.tensor, lane: tl.tensor) -> tl.tensor:
    part, quarter, column = run // 8, run % 8 // 2, run % 2 * 16 + lane
    low = byte(block + part * 64 + quarter % 2 * 32 + column) >> quarter // 2 * 4 & 15
    high = byte(block + 128 + part * 32 + column) >> quarter * 2 & 3
    return centred(low | high << 4, 32) * (half(block + 208) * signed_byte(block + 192 + run))


@triton.jit
def _q2_k_weights(block: tl.tensor, run: tl.tensor, lane: tl.tensor, THREE_BITS: tl.constexpr) -> tl.tensor:
    column = run % 2 * 16 + lane
    code = byte(block + (32 if THREE_BITS else 16) + run // 8 * 32 + column) >> run % 8 // 2 * 2 & 3
    if THREE_BITS:
        code |= (byte(block + column) >> run // 2 & 1) << 2
        low = byte(block + 96 + run % 8) >> run // 8 * 4 & 15
        high = byte(block + 104 + run % 4) >> run // 4 * 2 & 3
        weights = centred(code, 4) * (half(block + 108) * ((low | high << 4) - 32))
    else:
        scales = byte(block + run)
        weights = centred(code, 0) * (half(block + 80) * (scales & 15)) - half(block + 82) * (scales >> 4)
    return weights


@triton.jit
def _iq4_xs_weights(block: tl.tensor, run: tl.tensor, lane: tl.tensor, table: tl.tensor) -> tl.tensor:
    group = run // 2
    scale = (word(block + 4) >> group * 4 & 15) | (uint16(block + 2) >> group * 2 & 3) << 4
    return centred(byte(table + nibbles(block + 8, run, lane)), 128) * (half(block) * (scale - 32))
