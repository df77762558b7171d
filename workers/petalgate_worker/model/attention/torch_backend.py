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

from petalgate_worker.model.attention.backend import AttentionBackend, AttentionMetadata, Scores, Tables
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.gpu.memory import GPU_TILE_BYTES
from petalgate_worker.model.kv_cache.spec import INT8_SCALE_BYTES, PAGE_TOKENS, KVCacheSpec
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
    # The first and the last key that each query sees, as [2, rows, 1, length, 1]. None if all see all.
    visible: Tensor | None
    mask: Tensor | None


class TorchBackend(AttentionBackend):
    """Gathers the pages of similar rows into padded batches for SDPA. Built for one step, on the compute thread."""

    def __init__(self, metadata: AttentionMetadata, spec: KVCacheSpec, placement: Placement) -> None:
        self._metadata, self._rows, self._offsets = metadata, metadata.rows, metadata.offsets
        self._spec, self._dim, self._placement = spec, spec.head_dim, placement
        # The first position that each row sees.
        self._firsts = [int(self._first_seen(row.start)) for row in self._rows]
        self._groups: dict[int, list[_Group]] = {}
        self._rotation: tuple[Tensor, Tensor] | None = None

    def attend(self, cache: Tensor, projected: Tensor, tables: Tables | None, scores: Scores) -> Tensor:
        (parts, kv_heads, _), dim = self._spec.token_shape, self._dim
        _, tokens, size = projected.shape
        heads = size // dim - parts * kv_heads
        projected = projected.view(tokens, -1, dim)
        if tables:
            self._rotate(projected[:, : heads + kv_heads], tables)
        keys_and_values = projected[:, heads:].view(tokens, parts, kv_heads, dim)
        cache.index_copy_(0, self._written, _encode(keys_and_values, cache.dtype))
        if heads not in self._groups:
            self._groups[heads] = [self._group(indexes, heads // kv_heads) for indexes in self._partition()]
        groups, query = self._groups[heads], projected[:, :heads]
        attend_group = _attend_in_slices if on_gpu(cache.device) else _attend_group
        if len(groups) == 1:
            return attend_group(groups[0], query, cache, scores).reshape(1, tokens, -1)
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = attend_group(group, query[group.tokens], cache, scores)
        return result.view(1, tokens, -1)

    @cached_property
    def _slots(self) -> list[NDArray[np.int64]]:
        """Of all the tokens that each row sees."""

        def slots(row: Row, first: int, pages: list[int], first_page: int) -> NDArray[np.int64]:
            held: NDArray[np.int64] = np.array(pages)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
            return held.ravel()[first - first_page * PAGE_TOKENS :][: row.start + row.length - first]

        return list(map(slots, self._rows, self._firsts, self._metadata.pages, self._metadata.first_pages))

    @cached_property
    def _written(self) -> Tensor:
        return self._tensor(
            np.concatenate([self._slots[i][-row.length :] for i, row in enumerate(self._rows)])
        )

    def _rotate(self, heads: Tensor, tables: Tables) -> None:
        if self._rotation is None:
            cos, sin = (table.transpose(0, 1) for table in tables)
            first, second = sin.chunk(2, -1)
            self._rotation = cos, torch.cat((-first, second), -1)
        cos, signed_sin = self._rotation
        swapped = heads.roll(self._dim // 2, -1)
        heads.mul_(cos).addcmul_(swapped, signed_sin)

    def _first_seen(self, positions: Any) -> Any:
        if not (window := self._spec.window):
            return positions * 0
        return positions // window * window if self._spec.chunked else np.maximum(positions + 1 - window, 0)

    def _partition(self) -> Iterator[list[int]]:
        """Groups short rows of equal length whose contexts are close enough that padding costs little."""
        by_length = defaultdict(list)
        for index, slots in enumerate(self._slots):
            by_length[self._rows[index].length].append((len(slots), index))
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

    def _group(self, indexes: list[int], heads_per_kv: int) -> _Group:
        length = self._rows[indexes[0]].length
        contexts = [self._slots[index] for index in indexes]
        slots = np.empty((len(indexes), max(map(len, contexts))), dtype=np.int64)
        for padded, context in zip(slots, contexts, strict=True):
            # Padding repeats the row's own slot: another sequence's might hold a NaN, which no mask hides.
            padded[:] = context[0]
            padded[: len(context)] = context

        visible = mask = None
        if length > 1 or any(len(context) < slots.shape[1] for context in contexts):
            starts, firsts = np.array([(self._rows[i].start, self._firsts[i]) for i in indexes]).T[..., None]
            positions = starts + np.arange(length)
            ends = np.stack((self._first_seen(positions), positions)) - firsts
            visible = self._tensor(ends[:, :, None, :, None])
        if visible is not None and not on_gpu(self._placement.device):
            mask = _mask(visible, range(slots.shape[1]), self._placement.dtype)
            if 1 < length <= _SHORT_ROW_TOKENS:
                mask = mask.repeat(1, 1, heads_per_kv, 1)

        offsets = self._offsets[indexes]
        tokens: Tensor | slice = slice(int(offsets[0]), int(offsets[-1]) + length)
        if indexes[-1] - indexes[0] >= len(indexes):
            tokens = self._tensor((offsets[:, None] + np.arange(length)).ravel())
        return _Group(len(indexes), length, tokens, self._tensor(slots.ravel()), visible, mask)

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


def _mask(visible: Tensor, keys: range, dtype: torch.dtype) -> Tensor:
    index = torch.arange(keys.start, keys.stop, device=visible.device)
    masked = (index < visible[0]) | (index > visible[1])
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _by_head(group: _Group, query: Tensor, cache: Tensor) -> Tensor:
    """[rows, kv_heads, heads for each, length, dim]"""
    return query.reshape(group.rows, group.length, cache.shape[2], -1, query.shape[-1]).permute(0, 2, 3, 1, 4)


def _gather(slots: Tensor, by_head: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values, each [rows, kv_heads, keys, dim]."""
    context = _decode(cache.index_select(0, slots), by_head.dtype)
    context = context.view(len(by_head), -1, *context.shape[1:]).permute(2, 0, 3, 1, 4)
    return context[0], context[-1]


def _attend_group(group: _Group, query: Tensor, cache: Tensor, scores: Scores) -> Tensor:
    by_head, length, scale = _by_head(group, query, cache), group.length, scores.scale
    key, value = _gather(group.slots, by_head, cache)
    # No layout below repeats keys in memory, and those for SDPA suit torch's fused kernels on every device.
    if scores.softcap or scores.sinks is not None:
        result = _attend_eagerly(by_head, key, value, group.mask, scores)
    elif length <= _SHORT_ROW_TOKENS:
        # The heads that share a key head count as more queries of that head.
        result = scaled_dot_product_attention(by_head.flatten(2, 3), key, value, group.mask, scale=scale)
    else:
        key, value = (part.transpose(0, 1).expand(-1, by_head.shape[2], -1, -1) for part in (key, value))
        result = scaled_dot_product_attention(by_head[0], key, value, group.mask, scale=scale)
    return result.reshape(by_head.shape).permute(0, 3, 1, 2, 4).reshape(query.shape)


def _attend_eagerly(
    by_head: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: Scores
) -> Tensor:
    """For what SDPA lacks."""
    logits = _logits(by_head, key, mask, scores)
    weights: Tensor = logits.sub_(_with_sinks(logits.logsumexp(-1, keepdim=True), scores)).exp_()
    return weights.to(value.dtype).flatten(2, 3) @ value


def _attend_in_slices(group: _Group, query: Tensor, cache: Tensor, scores: Scores) -> Tensor:
    """An online softmax, so that a step's memory does not grow with its contexts."""
    by_head, slots = _by_head(group, query, cache).contiguous(), group.slots.view(group.rows, -1)
    key_bytes = 3 * torch.float32.itemsize * (group.rows * cache[0].numel() + query.shape[:2].numel())
    size, width = max(GPU_TILE_BYTES // key_bytes, PAGE_TOKENS), slots.shape[1]
    result = torch.zeros_like(by_head, dtype=torch.float32)
    # A finite start keeps a query that sees nothing of a slice from becoming NaN.
    totals = result[..., :1] - 1e30
    for keys in (range(start, min(start + size, width)) for start in range(0, width, size)):
        key, value = _gather(slots[:, keys.start : keys.stop].flatten(), by_head, cache)
        mask = None if group.visible is None else _mask(group.visible, keys, torch.float32)
        logits = _logits(by_head, key, mask, scores)
        before, totals = totals, torch.logaddexp(totals, logits.logsumexp(-1, keepdim=True))
        weights = logits.sub_(totals).exp_().to(value.dtype).flatten(2, 3)
        result.mul_((before - totals).exp_()).add_((weights @ value).view_as(result))
    result *= (totals - _with_sinks(totals, scores)).exp_()
    return result.to(query.dtype).permute(0, 3, 1, 2, 4).reshape(query.shape)


def _logits(by_head: Tensor, key: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    _, _, sharing, length, _ = by_head.shape
    # In 16 bits a score would be too coarse, and could overflow before it is scaled.
    queries, key = by_head.flatten(2, 3).float(), key.float()
    logits: Tensor = (queries @ key.mT).unflatten(2, (sharing, length)).mul_(scores.scale)
    if scores.softcap:
        logits.div_(scores.softcap).tanh_().mul_(scores.softcap)
    return logits if mask is None else logits.add_(mask[:, :, None, :length])


def _with_sinks(totals: Tensor, scores: Scores) -> Tensor:
    if scores.sinks is None:
        return totals
    return torch.logaddexp(totals, scores.sinks.float().view(*totals.shape[1:3], 1, 1))
