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
        if len(groups) == 1:
            return _attend_group(groups[0], query, cache, scores).reshape(1, tokens, -1)
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = _attend_group(group, query[group.tokens], cache, scores)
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

        mask = None
        if length > 1 or any(len(context) < slots.shape[1] for context in contexts):
            starts, firsts = np.array([(self._rows[i].start, self._firsts[i]) for i in indexes]).T[..., None]
            positions = starts + np.arange(length)
            ends = np.stack((self._first_seen(positions), positions)) - firsts
            earliest, last = self._tensor(ends[:, :, None, :, None])
            keys = torch.arange(slots.shape[1], device=self._placement.device)
            masked = (keys > last) | (keys < earliest)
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


def _attend_group(group: _Group, query: Tensor, cache: Tensor, scores: Scores) -> Tensor:
    (_, parts, kv_heads, _), dim = cache.shape, query.shape[-1]
    rows, length, scale = group.rows, group.length, scores.scale
    context = _decode(cache.index_select(0, group.slots), query.dtype)
    context = context.view(rows, -1, parts, kv_heads, dim).permute(2, 0, 3, 1, 4)
    key, value = context[0], context[-1]
    by_head = query.reshape(rows, length, kv_heads, -1, dim).permute(0, 2, 3, 1, 4)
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
    """For what SDPA lacks. `by_head` is [rows, kv_heads, heads for each, length, dim]."""
    _, kv_heads, sharing, length, _ = by_head.shape
    logits = (by_head.flatten(2, 3) @ key.mT).float().unflatten(2, (sharing, length)).mul_(scores.scale)
    if scores.softcap:
        logits.div_(scores.softcap).tanh_().mul_(scores.softcap)
    if mask is not None:
        logits += mask[:, :, None, :length]
    totals = logits.logsumexp(-1, keepdim=True)
    if scores.sinks is not None:
        totals = torch.logaddexp(totals, scores.sinks.float().view(kv_heads, sharing, 1, 1))
    weights: Tensor = logits.sub_(totals).exp_()
    return weights.to(value.dtype).flatten(2, 3) @ value
