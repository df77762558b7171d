"""Attention in torch, on any device. It is the reference against which the kernels are checked."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Tables
from petalgate_worker.model.device import Placement
from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS
from petalgate_worker.model.kv_cache.spec import INT8_SCALE_BYTES, KVCacheSpec
from petalgate_worker.model.rows import Row

# Rows up to this long are attended together; a longer one is worth a call of its own.
_SHORT_ROW_TOKENS = 16
# Bounds the copy of keys and values that one call makes.
_GROUP_SLOTS = 65536
_FREE_PADDING_SLOTS = 256


@dataclass(frozen=True)
class _Group:
    """Rows of one length that share a call."""

    rows: int
    length: int
    tokens: Tensor | slice
    slots: Tensor
    mask: Tensor | None


class TorchBackend(AttentionBackend):
    """Gathers the pages of similar rows into padded batches for SDPA. Built for one step, on the compute thread."""

    def __init__(self, metadata: AttentionMetadata, spec: KVCacheSpec, placement: Placement) -> None:
        self._rows, self._pages, self._offsets = metadata.rows, metadata.pages, metadata.offsets
        self._kv_heads, self._dim = spec.kv_heads, spec.head_dim
        self._placement = placement
        self._groups: dict[int | None, list[_Group]] = {}
        self._rotation: tuple[Tensor, Tensor] | None = None

    def attend(
        self, cache: Tensor, projected: Tensor, tables: Tables | None, scale: float | None, window: int | None
    ) -> Tensor:
        kv_heads, dim = self._kv_heads, self._dim
        _, tokens, size = projected.shape
        heads = size // dim - 2 * kv_heads
        projected = projected.view(tokens, -1, dim)
        if tables:
            self._rotate(projected[:, : heads + kv_heads], tables)
        keys_and_values = projected[:, heads:].view(tokens, 2, kv_heads, dim)
        cache.index_copy_(0, self._written, _encode(keys_and_values, cache.dtype))
        if window not in self._groups:
            parts = self._partition(window)
            self._groups[window] = [self._group(indexes, window, heads // kv_heads) for indexes in parts]
        groups, query = self._groups[window], projected[:, :heads]
        if len(groups) == 1:
            return _attend_group(groups[0], query, cache, scale).reshape(1, tokens, -1)
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = _attend_group(group, query[group.tokens], cache, scale)
        return result.view(1, tokens, -1)

    @cached_property
    def _slots(self) -> list[NDArray[np.int64]]:
        def slots(row: Row, pages: list[int]) -> NDArray[np.int64]:
            whole: NDArray[np.int64] = np.array(pages)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
            return whole.ravel()[: row.start + row.length]

        return list(map(slots, self._rows, self._pages))

    @cached_property
    def _written(self) -> Tensor:
        return self._tensor(np.concatenate([self._slots[i][row.start :] for i, row in enumerate(self._rows)]))

    def _rotate(self, heads: Tensor, tables: Tables) -> None:
        if self._rotation is None:
            cos, sin = (table.transpose(0, 1) for table in tables)
            first, second = sin.chunk(2, -1)
            self._rotation = cos, torch.cat((-first, second), -1)
        cos, signed_sin = self._rotation
        swapped = heads.roll(self._dim // 2, -1)
        heads.mul_(cos).addcmul_(swapped, signed_sin)

    def _first_seen(self, index: int, window: int | None) -> int:
        return max(self._rows[index].start + 1 - window, 0) if window else 0

    def _partition(self, window: int | None) -> Iterator[list[int]]:
        """Groups short rows of equal length whose contexts are close enough that padding costs little."""
        by_length = defaultdict(list)
        for index, slots in enumerate(self._slots):
            by_length[self._rows[index].length].append((len(slots) - self._first_seen(index, window), index))
        for length, rows in by_length.items():
            indexes: list[int] = []
            width = padding = 0
            for context, index in sorted(rows, reverse=True):
                padding += width - context
                wasteful = padding > _FREE_PADDING_SLOTS + width * len(indexes) // 4
                full = length > _SHORT_ROW_TOKENS or width * len(indexes) > _GROUP_SLOTS
                if indexes and (wasteful or full):
                    yield sorted(indexes)
                    indexes = []
                if not indexes:
                    width, padding = context, 0
                indexes.append(index)
            yield sorted(indexes)

    def _group(self, indexes: list[int], window: int | None, heads_per_kv: int) -> _Group:
        length = self._rows[indexes[0]].length
        firsts = np.array([self._first_seen(index, window) for index in indexes])
        contexts = [self._slots[index][first:] for index, first in zip(indexes, firsts, strict=True)]
        slots = np.empty((len(indexes), max(map(len, contexts))), dtype=np.int64)
        for padded, context in zip(slots, contexts, strict=True):
            # Padding repeats the row's own slot: another sequence's might hold a NaN, which no mask hides.
            padded[:] = context[0]
            padded[: len(context)] = context

        mask = None
        if length > 1 or any(len(context) < slots.shape[1] for context in contexts):
            starts = np.array([self._rows[index].start for index in indexes]) - firsts
            queries = self._tensor(starts[:, None, None, None] + np.arange(length)[:, None])
            keys = torch.arange(slots.shape[1], device=self._placement.device)
            masked = (keys > queries) | (keys <= queries - window) if window else keys > queries
            mask = torch.zeros_like(masked, dtype=self._placement.dtype).masked_fill_(masked, -torch.inf)
            if 1 < length <= _SHORT_ROW_TOKENS:
                mask = mask.repeat(1, 1, heads_per_kv, 1)

        offsets = self._offsets[indexes]
        tokens: Tensor | slice = slice(int(offsets[0]), int(offsets[-1]) + length)
        if indexes[-1] - indexes[0] >= len(indexes):
            tokens = self._tensor((offsets[:, None] + np.arange(length)).ravel())
        return _Group(len(indexes), length, tokens, self._tensor(slots.ravel()), mask)

    def _tensor(self, array: NDArray[np.integer[Any]]) -> Tensor:
        return torch.from_numpy(array).to(self._placement.device, non_blocking=True)


def _encode(states: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return states.to(dtype)
    scales = states.abs().amax(-1, keepdim=True).float().clamp_(min=1e-30) / 127
    return torch.cat(((states / scales).round_().to(dtype), scales.view(dtype)), -1)


def _decode(cached: Tensor, dtype: torch.dtype) -> Tensor:
    if cached.dtype == torch.int8:
        codes, scales = cached[..., :-INT8_SCALE_BYTES], cached[..., -INT8_SCALE_BYTES:]
        cached = codes * scales.contiguous().view(torch.float32)
    return cached.to(dtype)


def _attend_group(group: _Group, query: Tensor, cache: Tensor, scale: float | None) -> Tensor:
    kv_heads, dim = cache.shape[2], query.shape[-1]
    rows, length = group.rows, group.length
    context = _decode(cache.index_select(0, group.slots), query.dtype)
    key, value = context.view(rows, -1, 2, kv_heads, dim).permute(2, 0, 3, 1, 4)
    # Neither layout below repeats keys in memory, and both suit torch's fused kernels on every device.
    if length == 1:
        folded = query.reshape(rows, kv_heads, -1, dim)
        return scaled_dot_product_attention(folded, key, value, group.mask, scale=scale).reshape(query.shape)
    by_head = query.reshape(rows, length, kv_heads, -1, dim).permute(0, 2, 3, 1, 4)
    if length <= _SHORT_ROW_TOKENS:
        # The heads that share a key head count as more queries of that head.
        result = scaled_dot_product_attention(by_head.flatten(2, 3), key, value, group.mask, scale=scale)
    else:
        key, value = (part.transpose(0, 1).expand(-1, by_head.shape[2], -1, -1) for part in (key, value))
        result = scaled_dot_product_attention(by_head[0], key, value, group.mask, scale=scale)
    return result.reshape(by_head.shape).permute(0, 3, 1, 2, 4).reshape(query.shape)
