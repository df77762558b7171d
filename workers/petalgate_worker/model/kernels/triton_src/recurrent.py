"""Causal convolutions and scans that update states in place, and can copy one after any token.

`rows` has (first token, length, slot, unused) for each row. `saved` has for each token the slot that takes the
state after it, or -1. A row's last token names the row's own slot.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["state_stride"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    state_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    TILE_T: tl.constexpr,
    TILE_W: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    """The grid is (rows, blocks of channels). Only a row's first TILE_T >= WIDTH tokens read its old state."""
    row = rows + 4 * tl.program_id(0)
    first, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    state = states + tl.load(row + 2).to(tl.int64) * state_stride
    channels = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    tap, channel = tl.arange(0, TILE_W)[None, :, None], channels[None, None, :]
    used = (tap < WIDTH) & (channel < CHANNELS)
    weights = tl.load(weight + channel * WIDTH + tap, used, 0.0).to(tl.float32)
    for start in range(0, length, TILE_T):
        tokens = start + tl.arange(0, TILE_T)
        source = tokens[:, None, None] + tap - (WIDTH - 1)
        inside = used & (tokens < length)[:, None, None]
        inputs = tl.load(x + (first + source) * CHANNELS + channel, inside & (source >= 0), 0.0).to(
            tl.float32
        )
        inputs += tl.load(state + (source + WIDTH - 1) * CHANNELS + channel, inside & (source < 0), 0.0)
        result = tl.sum(inputs * weights, 1)
        if bias is not None:
            result += tl.load(bias + channels, channels < CHANNELS, 0.0).to(tl.float32)[None, :]
        if SILU:
            result *= tl.sigmoid(result)
        target = out + (first + tokens)[:, None] * CHANNELS + channels[None, :]
        wanted = (tokens < length)[:, None] & (channels < CHANNELS)[None, :]
        tl.store(target, result.to(out.dtype.element_ty), wanted)
        slot = tl.load(saved + first + tokens, tokens < length, -1).to(tl.int64)[:, None, None]
        # Every thread must have read the old state.
        tl.debug_barrier()
        copy = states + slot * state_stride + (tap - 1) * CHANNELS + channel
        tl.store(copy, inputs, used & (slot >= 0) & (tap > 0))


@triton.jit(do_not_specialize=["state_stride"])
def scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    state_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAY_DIM: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_V: tl.constexpr,
) -> None:
    """See `Scan`. The grid is (rows, heads, blocks of a value), and a state stays in registers for all of a row."""
    row, head = rows + 4 * tl.program_id(0), tl.program_id(1)
    first, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    if length == 0:
        return
    k, v = tl.arange(0, TILE_K)[:, None], tl.program_id(2) * TILE_V + tl.arange(0, TILE_V)[None, :]
    cells, inside = states + (head * KEY_DIM + k) * VALUE_DIM + v, (k < KEY_DIM) & (v < VALUE_DIM)
    state = tl.load(cells + tl.load(row + 2).to(tl.int64) * state_stride, inside, 0.0)
    # Several threads may hold one value, and all must have read it.
    tl.debug_barrier()
    for index in range(length):
        token = first + index
        shared, own = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + k, token * HEADS + head
        query = tl.load(queries + shared, k < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(keys + shared, k < KEY_DIM, 0.0).to(tl.float32)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        value = tl.load(values + own * VALUE_DIM + v, v < VALUE_DIM, 0.0).to(tl.float32)
        state *= tl.load(decays + own * DECAY_DIM + k % DECAY_DIM).to(tl.float32)
        if betas is not None:
            value = (value - tl.sum(key * state, 0)[None, :]) * tl.load(betas + own).to(tl.float32)
        state += key * value
        tl.store(out + own * VALUE_DIM + v, tl.sum(query * state, 0)[None, :] * scale, v < VALUE_DIM)
        slot = tl.load(saved + token).to(tl.int64)
        if slot >= 0:
            tl.store(cells + slot * state_stride, state, inside)
