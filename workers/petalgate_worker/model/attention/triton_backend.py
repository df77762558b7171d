"""Attention on a GPU, by triton_src/attention.py, which reads the pages in place."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Scores, Tables
from petalgate_worker.model.attention.device_metadata import (
    PREFILL_TILE_TOKENS,
    DeviceMetadata,
    describe_step,
)
from petalgate_worker.model.attention.torch_backend import TorchBackend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import Card, card_of, no_emulation
from petalgate_worker.model.gpu.transfer import upload
from petalgate_worker.model.kernels.checks import KERNELS, TOLERANCES, KernelName
from petalgate_worker.model.kernels.gpu_elementwise import power_of_two
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, KVCacheSpec
from petalgate_worker.model.rows import Row

_MAX_SPLITS = 32
_NO_WINDOW = 2**31 - 1


class AttentionCall(NamedTuple):
    """All about a layer's call that decides which code is compiled."""

    # Without its window, which is an ordinary argument.
    spec: KVCacheSpec
    heads: int
    dtype: torch.dtype
    # The types of the rotary tables and of the sinks, if it has them.
    rotation: torch.dtype | None = None
    sinks: torch.dtype | None = None
    softcap: bool = False

    @classmethod
    def of(
        cls, spec: KVCacheSpec, projected: Tensor, tables: Tables | None, scores: Scores
    ) -> "AttentionCall":
        heads = projected.shape[2] // spec.head_dim - spec.token_shape[0] * spec.kv_heads
        types = tables[0].dtype if tables else None, None if scores.sinks is None else scores.sinks.dtype
        return cls(
            replace(spec, window=None, chunked=False), heads, projected.dtype, *types, bool(scores.softcap)
        )

    def passes(self, device: torch.device) -> bool:
        # A rotated key may round the other way in a narrow cache.
        tolerance = max(TOLERANCES[self.dtype], TOLERANCES.get(self.spec.dtype, 3e-2))
        cases = functools.partial(random_cases, self, device)
        return KERNELS.passes(KernelName("attention"), device, self, cases, tolerance)


class TritonBackend(AttentionBackend):
    """It reads only arrays on the device, so a CUDA graph of it serves any step with the same padding."""

    def __init__(
        self, metadata: DeviceMetadata[Tensor], spec: KVCacheSpec, max_splits: int = _MAX_SPLITS
    ) -> None:
        self._spec, self._pages, self._max_splits = spec, metadata.pages, max_splits
        self._slots, self._decode, self._prefill = (
            (metadata.window_slots, metadata.window_decode_tiles, metadata.window_prefill_tiles)
            if spec.window
            else (metadata.slots, metadata.decode_tiles, metadata.prefill_tiles)
        )

    def attend(self, cache: Tensor, projected: Tensor, tables: Tables | None, scores: Scores) -> Tensor:
        from petalgate_worker.model.kernels.triton_src import attention as kernels

        spec, (_, tokens, size), card = self._spec, projected.shape, card_of(cache.device)
        (parts, kv_heads, _), dim = spec.token_shape, spec.head_dim
        heads, count, half = size // dim - parts * kv_heads, tokens * size // dim, power_of_two(dim // 2)
        shape, tile_heads = (heads, kv_heads, parts, dim), max(1024 // half, 1)
        cos, sin = (table.contiguous() for table in tables) if tables else (None, None)
        kernels.rotate_and_store[(-(-count // tile_heads),)](
            projected, cos, sin, cache, self._slots, count, *shape, tile_heads, half
        )
        # Zeros, since nothing is written for padding.
        result = projected.new_zeros(1, tokens, heads * dim)
        options = (
            float(scores.scale),
            float(scores.softcap or 0) or None,
            spec.window or _NO_WINDOW,
            int(spec.chunked),
        )

        def programs(tiling: _Tiling, tile_tokens: int) -> int:
            return -(-tile_tokens * heads // kv_heads // tiling.queries) * kv_heads * -(-dim // tiling.lanes)

        if len(self._prefill):
            tiling = _tiling(card, dim, projected.dtype, decoding=False)
            kernels.attend[len(self._prefill), programs(tiling, PREFILL_TILE_TOKENS), 1](
                *(projected, cache, self._prefill, self._pages, scores.sinks, result, None, *options, 1),
                *(*shape, PAGE_TOKENS, *tiling[:3]),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        if tiles := len(self._decode):
            tiling = _tiling(card, dim, projected.dtype, decoding=True)
            splits = min(-(-4 * card.multiprocessors // (tiles * programs(tiling, 1))), self._max_splits)
            partials = projected.new_empty(tiles, heads, splits, dim, dtype=torch.float32)
            totals = partials.new_empty(tiles, heads, splits)
            kernels.attend[tiles, programs(tiling, 1), splits](
                *(projected, cache, self._decode, self._pages, None, partials, totals, *options, splits),
                *(*shape, PAGE_TOKENS, *tiling[:3]),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
            tile_heads = max(128 // tiling.lanes, 1)
            kernels.combine[tiles, -(-heads // tile_heads), -(-dim // tiling.lanes)](
                *(partials, totals, self._decode, scores.sinks, result, splits),
                *(heads, dim, tile_heads, _MAX_SPLITS, tiling.lanes),
            )
        return result


class _Tiling(NamedTuple):
    queries: int
    keys: int
    # Of a head's values. A wider head goes in slices.
    lanes: int
    warps: int
    stages: int


def _tiling(card: Card, dim: int, dtype: torch.dtype, *, decoding: bool) -> _Tiling:
    """Each fits the card's shared memory, as `make test-kernels` shows."""
    lanes = max(power_of_two(dim), 16)
    # Triton uses tensor cores from Ampere on, and not for exact float32. Without them, tiles must be small.
    if card.capability < (8, 0) or dtype == torch.float32:
        return _Tiling(16 if decoding else 32, 32, min(lanes, 128), 4, 1)
    lanes = lanes if lanes <= 256 else 128
    keys = 64 if dim <= 128 else 32
    if decoding:
        return _Tiling(16, keys, lanes, 4, 2)
    roomy = card.shared_memory_bytes >= 160 * 1024 and dim <= 128
    return _Tiling(128, keys, lanes, 8, 3) if roomy else _Tiling(64, keys, lanes, 4 if lanes <= 128 else 8, 2)


def random_cases(call: AttentionCall, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Two sequences in scattered pages, through a prefill and then a mixed step. The twin computes in float32."""
    generator, dim = torch.Generator().manual_seed(0), call.spec.head_dim
    randn = functools.partial(torch.randn, generator=generator)
    sinks = None if call.sinks is None else randn(call.heads).to(device, call.sinks)
    scores, pages = (
        Scores(dim**-0.5, 2.0 if call.softcap else None, sinks),
        [[4, 1, 5, 0, 3, 9, 7, 11, 8, 10], [2, 6]],
    )
    steps = [Row(0, 0, 150, 1), Row(1, 0, 1, 1)], [Row(0, 150, 2, 1), Row(1, 1, 17, 1)]
    # With one split, a decoding token goes through several tiles of keys, as it does in a long context.
    kinds = (replace(call.spec, window=140), 1), (replace(call.spec, window=80, chunked=True), _MAX_SPLITS)
    for spec, splits in kinds:
        caches = [
            torch.zeros(12 * PAGE_TOKENS, *spec.token_shape, dtype=spec.dtype, device=device) for _ in "ab"
        ]
        for rows in steps:
            tokens, tables = sum(row.length for row in rows), None
            projected = randn(1, tokens, (call.heads + spec.token_shape[0] * spec.kv_heads) * dim)
            projected = projected.to(device, call.dtype)
            if call.rotation:
                angles = randn(1, tokens, dim // 2).repeat(1, 1, 2)
                tables = angles.cos().to(device, call.rotation), angles.sin().to(device, call.rotation)
            with no_emulation():
                twin = TorchBackend(AttentionMetadata(rows, pages), spec, Placement(device, torch.float32))
                plain = twin.attend(caches[1], projected.float().clone(), tables, scores)
            metadata = DeviceMetadata[Tensor]._make(upload(describe_step(rows, pages), device))
            fast = TritonBackend(metadata, spec, splits).attend(caches[0], projected, tables, scores)
            # Each token on its own scale, since a mean over many values is small.
            peaks = plain.abs().amax(2, keepdim=True)
            yield fast / peaks, plain / peaks
