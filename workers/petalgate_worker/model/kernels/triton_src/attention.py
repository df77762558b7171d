"""Paged attention that reads the pages in place. `attention/device_metadata.py` describes the arrays.

The cache is [slots, PARTS, KV_HEADS, DIM], as the torch back end has it. PARTS is 2, or 1 for a latent. In int8,
each head's values are followed by their float32 scale.
"""

import triton
import triton.language as tl

from petalgate_worker.model.kernels.triton_src.elementwise import tanh


@triton.jit(do_not_specialize=["count"])
def rotate_and_store(
    projected: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    """Takes the `count` heads of all tokens. Rotates queries in place, and writes keys and values to their slots."""
    ALL: tl.constexpr = HEADS + PARTS * KV_HEADS
    HALF: tl.constexpr = DIM // 2
    index = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS).to(tl.int64)[:, None]
    token, head, lane = index // ALL, index % ALL, tl.arange(0, TILE_HALF)[None, :]
    inside = (index < count) & (lane < HALF)
    at = projected + index * DIM + lane
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if cos is not None:
        # Values take a cosine of 1 and a sine of 0.
        turns, angle = inside & (head < HEADS + KV_HEADS), token * DIM + lane
        turned = first * tl.load(cos + angle, turns, 1.0) - second * tl.load(sin + angle, turns, 0.0)
        second = second * tl.load(cos + angle + HALF, turns, 1.0) + first * tl.load(
            sin + angle + HALF, turns, 0.0
        )
        first = turned
        # Several threads may hold one value, and all must have read it.
        tl.debug_barrier()
        tl.store(at, first.to(projected.dtype.element_ty), inside & (head < HEADS))
        tl.store(at + HALF, second.to(projected.dtype.element_ty), inside & (head < HEADS))
    slot = tl.load(slots + token, index < count, -1).to(tl.int64)
    kept = (slot >= 0) & (head >= HEADS)
    INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
    target = cache + (slot * PARTS * KV_HEADS + head - HEADS) * (DIM + 4 if INT8 else DIM)
    if INT8:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1), 1e-30)[:, None] / 127
        # A maximum passes over a NaN, which must reach the result.
        scale += tl.sum(first * 0 + second * 0, 1)[:, None]
        tl.store((target + DIM).to(tl.pointer_type(tl.float32)), scale, kept)
        first, second = tl.floor(first / scale + 0.5), tl.floor(second / scale + 0.5)
    tl.store(target + lane, first.to(cache.dtype.element_ty), kept & inside)
    tl.store(target + HALF + lane, second.to(cache.dtype.element_ty), kept & inside)


@triton.jit
def _cached(
    heads: tl.tensor, seen: tl.tensor, lanes: tl.tensor, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[keys, lanes] of the heads at these addresses. What is not `seen` is never read: it may be another's NaN."""
    values = tl.load(heads[:, None] + lanes[None, :], seen[:, None] & (lanes < DIM)[None, :], 0)
    if heads.dtype.element_ty == tl.int8:
        values = (
            values.to(tl.float32) * tl.load((heads + DIM).to(tl.pointer_type(tl.float32)), seen, 0.0)[:, None]
        )
    return values.to(DTYPE)


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, chunked: tl.tensor) -> tl.tensor:
    return tl.where(chunked == 1, position // window * window, tl.maximum(position + 1 - window, 0))


@triton.jit(do_not_specialize=["window", "chunked", "splits"])
def attend(
    projected: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    chunked: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    """The grid is (tiles, blocks of a tile's queries * KV_HEADS * slices of a value, splits of the context).

    A block of queries has the heads that share one KV head, token after token, so that each key is read once.
    With `totals`, a tile has one token, and `out` takes each split's result for `combine`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLICES: tl.constexpr = (DIM + TILE_D - 1) // TILE_D
    WIDTH: tl.constexpr = DIM + 4 if cache.dtype.element_ty == tl.int8 else DIM
    DTYPE: tl.constexpr = projected.dtype.element_ty
    tile, part, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_head, block = part // SLICES % KV_HEADS, part // SLICES // KV_HEADS * TILE_M
    length = tl.load(tile + 1)
    if block >= length * GROUP:
        return
    start, table = tl.load(tile + 2), pages + tl.load(tile + 3)
    query = block + tl.arange(0, TILE_M)
    wanted, query = query < length * GROUP, tl.minimum(query, length * GROUP - 1)
    token, head = tl.load(tile).to(tl.int64) + query // GROUP, kv_head * GROUP + query % GROUP
    position = start + query // GROUP
    earliest = _first_seen(position, window, chunked)
    lowest, end = tl.min(earliest, 0), tl.max(position, 0) + 1
    share = tl.cdiv(tl.cdiv(end - lowest, splits), TILE_N) * TILE_N
    begin = lowest + split * share
    end = tl.minimum(end, begin + share)

    lanes, own_lanes = tl.arange(0, TILE_D), part % SLICES * TILE_D + tl.arange(0, TILE_D)
    queries_at = projected + (token * (HEADS + PARTS * KV_HEADS) + head)[:, None] * DIM + lanes[None, :]
    if SLICES == 1:
        queries = tl.load(queries_at, lanes[None, :] < DIM, 0.0)
    # A finite start keeps a query that sees none of these keys from becoming NaN.
    peak, total = tl.full((TILE_M,), -1e30, tl.float32), tl.zeros((TILE_M,), tl.float32)
    result = tl.zeros((TILE_M, TILE_D), tl.float32)
    for first in range(begin, end, TILE_N):
        key = first + tl.arange(0, TILE_N)
        seen = key < end
        slot = tl.load(table + key // PAGE_TOKENS, seen, 0).to(tl.int64) * PAGE_TOKENS + key % PAGE_TOKENS
        keys_at = cache + (slot * PARTS * KV_HEADS + kv_head) * WIDTH
        if SLICES == 1:
            scores = tl.dot(
                queries, tl.trans(_cached(keys_at, seen, lanes, DIM, DTYPE)), input_precision="ieee"
            )
        else:
            scores = tl.zeros((TILE_M, TILE_N), tl.float32)
            for lane in range(0, DIM, TILE_D):
                some = tl.load(queries_at + lane, lane + lanes[None, :] < DIM, 0.0)
                keys = _cached(keys_at, seen, lane + lanes, DIM, DTYPE)
                scores = tl.dot(some, tl.trans(keys), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = softcap * tanh(scores / softcap)
        visible = seen[None, :] & (key[None, :] <= position[:, None]) & (key[None, :] >= earliest[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * kept + tl.sum(weights, 1)
        values = _cached(keys_at + (PARTS - 1) * KV_HEADS * WIDTH, seen, own_lanes, DIM, DTYPE)
        result = tl.dot(weights.to(DTYPE), values, result * kept[:, None], input_precision="ieee")

    if totals is None:
        place = token * HEADS + head
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    else:
        place = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + split
        total = tl.where(total == 0, 1.0, total)
        tl.store(totals + place, peak + tl.log(total), wanted)
    result /= total[:, None]
    inside = wanted[:, None] & (own_lanes < DIM)[None, :]
    tl.store(out + place[:, None] * DIM + own_lanes[None, :], result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def combine(
    partials: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    """Weighs the splits of each head by their log-sum-exp. The grid is (tiles, blocks of heads, slices of a value)."""
    tile = tiles + 4 * tl.program_id(0)
    if tl.load(tile + 1) == 0:
        return
    own = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    head, split = tl.minimum(own, HEADS - 1), tl.arange(0, MAX_SPLITS)[None, :]
    lanes = tl.program_id(2) * TILE_D + tl.arange(0, TILE_D)
    place = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + split
    logs = tl.load(totals + place, split < splits, -float("inf"))
    peak = tl.max(logs, 1)[:, None]
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 1)[:, None]
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    present = (split < splits)[:, :, None] & (lanes < DIM)[None, None, :]
    values = tl.load(partials + place[:, :, None] * DIM + lanes[None, None, :], present, 0.0)
    result = tl.sum(values * weights[:, :, None], 1) / total
    target = out + (tl.load(tile).to(tl.int64) * HEADS + head) * DIM + lanes[None, :]
    tl.store(target, result.to(out.dtype.element_ty), (own < HEADS) & (lanes < DIM)[None, :])
