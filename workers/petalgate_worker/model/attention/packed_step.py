"""Attention over a packed step, registered with transformers so that its own layers call it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from petalgate_worker.model.device import Placement
from petalgate_worker.model.kernels.native import LANES, kernels_for
from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS
from petalgate_worker.model.rows import Row

ATTENTION_NAME = "petalgate"

# Rows up to this long are attended together; a longer one is worth a call of its own.
_SHORT_ROW_TOKENS = 16
# Bounds the copy of keys and values that one call makes.
_GROUP_SLOTS = 65536
_FREE_PADDING_SLOTS = 256

# Cosines and sines, each [1, tokens, head_dim]. All layers that leave the rotation to us have the same.
Tables = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class _Group:
    """Rows of one length that share a call."""

    rows: int
    length: int
    tokens: torch.Tensor | slice
    slots: torch.Tensor
    mask: torch.Tensor | None


class PackedStep:
    """Where each token of a step lies in its sequence and in the cache. Built once, used by every layer."""

    def __init__(
        self,
        rows: Sequence[Row],
        pages: Sequence[list[int]],
        cache: dict[int, torch.Tensor],
        placement: Placement,
    ) -> None:
        self._rows = rows
        self._cache = cache
        self._placement = placement
        self._pages = pages
        self._offsets = np.cumsum([0, *(row.length for row in rows)])
        self._positions = np.concatenate([row.start + np.arange(row.length) for row in rows])
        self.positions = self._tensor(self._positions)
        self._groups: dict[int | None, list[_Group]] = {}
        self._rotation: tuple[torch.Tensor, torch.Tensor] | None = None
        sample = next(iter(cache.values()))
        _, _, self._kv_heads, self._dim = sample.shape
        self._kernels = None if self._dim % LANES else kernels_for(sample)

    def attend(
        self,
        layer: int,
        projected: torch.Tensor,
        tables: Tables | None,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Takes each token's queries, keys and values, as a dense [1, tokens, size], and uses them up.

        The result is [1, tokens, heads * head_dim]. With `tables`, queries and keys are rotated first.
        """
        cache, kv_heads, dim = self._cache[layer], self._kv_heads, self._dim
        _, tokens, size = projected.shape
        heads = size // dim - 2 * kv_heads
        if self._kernels:
            result = projected.new_empty(1, tokens, heads * dim)
            cos, sin = (table.data_ptr() for table in self._dense(tables)) if tables else (None, None)
            plan, pages = self._plan
            self._kernels.attend(
                *(projected.data_ptr(), cos, sin, cache.data_ptr()),
                *(result.data_ptr(), plan.data_ptr(), pages.data_ptr()),
                *(tokens, heads, kv_heads, dim, window or 0, dim**-0.5 if scale is None else scale),
            )
            return result
        projected = projected.view(tokens, -1, dim)
        if tables:
            self._rotate(projected[:, : heads + kv_heads], tables)
        cache.index_copy_(0, self._written, projected[:, heads:].view(tokens, 2, kv_heads, dim))
        if window not in self._groups:
            self._groups[window] = [
                self._group(members, window, heads // kv_heads) for members in self._partition(window)
            ]
        groups, query = self._groups[window], projected[:, :heads]
        if len(groups) == 1:
            return _attend_group(groups[0], query, cache, scale).reshape(1, tokens, -1)
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = _attend_group(group, query[group.tokens], cache, scale)
        return result.view(1, tokens, -1)

    @cached_property
    def _plan(self) -> tuple[torch.Tensor, torch.Tensor]:
        """See `attend` in `kernels.c`."""
        lengths = np.diff(self._offsets)
        firsts = np.cumsum([0, *map(len, self._pages)])[:-1]
        places = np.arange(len(self._positions)) - self._offsets[:-1].repeat(lengths)
        columns = (self._positions, firsts.repeat(lengths), places, lengths.repeat(lengths))
        pages = np.fromiter(itertools.chain.from_iterable(self._pages), np.int64)
        return torch.from_numpy(np.stack(columns, 1, dtype=np.int64)), torch.from_numpy(pages)

    @cached_property
    def _slots(self) -> list[NDArray[np.int64]]:
        def slots(row: Row, pages: list[int]) -> NDArray[np.int64]:
            whole: NDArray[np.int64] = np.array(pages)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
            return whole.ravel()[: row.start + row.length]

        return list(map(slots, self._rows, self._pages))

    @cached_property
    def _written(self) -> torch.Tensor:
        return self._tensor(np.concatenate([self._slots[i][row.start :] for i, row in enumerate(self._rows)]))

    def _dense(self, tables: Tables) -> Tables:
        if self._rotation is None:
            cos, sin = (table.view(len(self._positions), self._dim).float().contiguous() for table in tables)
            self._rotation = cos, sin
        return self._rotation

    def _rotate(self, heads: torch.Tensor, tables: Tables) -> None:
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
            members: list[int] = []
            width = padding = 0
            for context, index in sorted(rows, reverse=True):
                padding += width - context
                wasteful = padding > _FREE_PADDING_SLOTS + width * len(members) // 4
                if members and (
                    length > _SHORT_ROW_TOKENS or wasteful or width * len(members) > _GROUP_SLOTS
                ):
                    yield sorted(members)
                    members = []
                if not members:
                    width, padding = context, 0
                members.append(index)
            yield sorted(members)

    def _group(self, members: list[int], window: int | None, sharing: int) -> _Group:
        length = self._rows[members[0]].length
        firsts = np.array([self._first_seen(index, window) for index in members])
        contexts = [self._slots[index][first:] for index, first in zip(members, firsts, strict=True)]
        slots = np.empty((len(members), max(map(len, contexts))), dtype=np.int64)
        for line, context in zip(slots, contexts, strict=True):
            # Padding repeats the row's own slot: a stranger's might hold a NaN, which no mask hides.
            line[:] = context[0]
            line[: len(context)] = context

        mask = None
        if length > 1 or any(len(context) < slots.shape[1] for context in contexts):
            starts = np.array([self._rows[index].start for index in members]) - firsts
            queries = self._tensor(starts[:, None, None, None] + np.arange(length)[:, None])
            keys = torch.arange(slots.shape[1], device=self._placement.device)
            hidden = (keys > queries) | (keys <= queries - window) if window else keys > queries
            mask = torch.zeros_like(hidden, dtype=self._placement.dtype).masked_fill_(hidden, -torch.inf)
            if 1 < length <= _SHORT_ROW_TOKENS:
                mask = mask.repeat(1, 1, sharing, 1)

        offsets = self._offsets[members]
        tokens: torch.Tensor | slice = slice(int(offsets[0]), int(offsets[-1]) + length)
        if members[-1] - members[0] >= len(members):
            tokens = self._tensor((offsets[:, None] + np.arange(length)).ravel())
        return _Group(len(members), length, tokens, self._tensor(slots.ravel()), mask)

    def _tensor(self, array: NDArray[np.integer[Any]]) -> torch.Tensor:
        return torch.from_numpy(array).to(self._placement.device, non_blocking=True)


def _attend_group(
    group: _Group, query: torch.Tensor, cache: torch.Tensor, scale: float | None
) -> torch.Tensor:
    _, _, kv_heads, dim = cache.shape
    rows, length = group.rows, group.length
    key, value = cache.index_select(0, group.slots).view(rows, -1, 2, kv_heads, dim).permute(2, 0, 3, 1, 4)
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


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_step: PackedStep,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    projected = torch.cat([part.transpose(1, 2) for part in (query, key, value)], 2).flatten(2).contiguous()
    return packed_step.attend(module.layer_idx, projected, None, scaling, sliding_window), None


AttentionInterface.register(ATTENTION_NAME, _attention)
