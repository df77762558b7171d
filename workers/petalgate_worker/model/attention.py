"""Attention over a packed step, registered with transformers so that its own layers call it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from petalgate_worker.model.device import Placement
from petalgate_worker.model.pages import PAGE_TOKENS
from petalgate_worker.model.rows import Row

ATTENTION_NAME = "petalgate"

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
        self._offsets = np.cumsum([0, *(row.length for row in rows)])
        in_page = np.arange(PAGE_TOKENS)
        self._slots = [
            (np.array(held)[:, None] * PAGE_TOKENS + in_page).ravel()[: row.start + row.length]
            for row, held in zip(rows, pages, strict=True)
        ]
        self.positions = self._tensor(np.concatenate([row.start + np.arange(row.length) for row in rows]))
        self._written = self._tensor(
            np.concatenate([slots[row.start :] for row, slots in zip(rows, self._slots, strict=True)])
        )
        self._groups: dict[int | None, list[_Group]] = {}
        self._rotation: tuple[torch.Tensor, torch.Tensor] | None = None

    def rotation(self, tables: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The rotary tables as [tokens, 1, head_dim], with the sign that a swap of halves needs."""
        if self._rotation is None:
            cos, sin = (table.transpose(0, 1) for table in tables)
            first, second = sin.chunk(2, -1)
            self._rotation = cos, torch.cat((-first, second), -1)
        return self._rotation

    def attend(
        self, layer: int, query: torch.Tensor, new: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """`query` and the result are [tokens, heads, head_dim]; `new` is [tokens, 2, kv_heads, head_dim]."""
        cache = self._cache[layer]
        cache.index_copy_(0, self._written, new)
        if window not in self._groups:
            sharing = query.shape[1] // new.shape[2]
            self._groups[window] = [
                self._group(members, window, sharing) for members in self._partition(window)
            ]
        groups = self._groups[window]
        if len(groups) == 1:
            return _attend_group(groups[0], query, cache, scale)
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = _attend_group(group, query[group.tokens], cache, scale)
        return result

    def _first_seen(self, index: int, window: int | None) -> int:
        return max(self._rows[index].start + 1 - window, 0) if window else 0

    def _partition(self, window: int | None) -> Iterator[list[int]]:
        """Groups short rows of equal length whose contexts are close enough that padding costs little."""
        by_length = defaultdict(list)
        for index, row in enumerate(self._rows):
            by_length[row.length].append((len(self._slots[index]) - self._first_seen(index, window), index))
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
    new = torch.cat((key, value)).permute(2, 0, 1, 3)
    return packed_step.attend(module.layer_idx, query[0].transpose(0, 1), new, scaling, sliding_window), None


AttentionInterface.register(ATTENTION_NAME, _attention)
