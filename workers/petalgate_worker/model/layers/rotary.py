"""Rotary position embeddings (RoPE). A token's cos and sin never depend on the other rows of its step.

Longrope (Phi-3) has two tables. transformers uses the first until a sequence outgrows the model's original
length, then drops the cache and reads the whole sequence again with the second. To match that, a long
sequence is cached under an id of its own, so that its row misses and the worker replays it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from petalgate_worker.model.attention import Tables
from petalgate_worker.model.forward_context import ACTIVE
from petalgate_worker.model.rows import Row


def kv_reset_lengths(config: Any) -> tuple[int, ...]:
    rope = getattr(config, "rope_parameters", None) or {}
    return (rope["original_max_position_embeddings"],) if rope.get("rope_type") == "longrope" else ()


def unsupported_scaling(config: Any) -> str | None:
    """`dynamic` makes a new table for every length, so a cached key would depend on how its prompt was cut."""
    rope = getattr(config, "rope_parameters", None) or {}
    for table in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        kind = str(table.get("rope_type"))
        if "dynamic" in kind or (kind == "longrope" and table is not rope):
            return kind
    return None


def adapt_rotary(module: Any, config: Any) -> nn.Module:
    """Takes transformers' rotary module, with its buffers."""
    # A GGUF file stores Llama 3's scaling as one divisor per frequency.
    if divisors := getattr(config, "rope_frequency_divisors", None):
        module.inv_freq = module.inv_freq / module.inv_freq.new_tensor(divisors)
    lengths = kv_reset_lengths(config)
    return LongRope(module, CacheIds(lengths)) if lengths else module


class CacheIds:
    """The ids under which the cache knows sequences."""

    def __init__(self, reset_lengths: tuple[int, ...]) -> None:
        self.max_short = min(reset_lengths, default=None)

    def with_cache_ids(self, row: Row) -> Row:
        if not self.is_long(row):
            return row
        return row._replace(sequence=~row.sequence, parent=None if row.parent is None else ~row.parent)

    def cache_ids(self, sequences: Iterable[int]) -> list[int]:
        return [each for id_ in sequences for each in ((id_, ~id_) if self.max_short else (id_,))]

    def is_long(self, row: Row) -> bool:
        # `reserve` is the whole sequence's length, which the first chunks of a prompt do not show.
        return self.max_short is not None and max(row.reserve, row.start + row.length) > self.max_short


class LongRope(nn.Module):
    """Gives each row the table of its own length."""

    def __init__(self, plain: nn.Module, ids: CacheIds) -> None:
        super().__init__()
        self._plain, self._ids = plain, ids

    def forward(self, hidden: Tensor, position_ids: Tensor, rows: Sequence[Row] | None = None) -> Tables:
        # The embedding and the head run outside any step, and have no use for the tables.
        rows, switch = rows or getattr(ACTIVE.get(None), "rows", ()), self._ids.max_short
        assert switch
        # transformers' module picks its table by the highest position that it is shown.
        first: Tables = self._plain(hidden, position_ids.clamp(max=switch - 1))
        if not any(map(self._ids.is_long, rows)):
            return first
        second = self._plain(hidden, nn.functional.pad(position_ids, (0, 1), value=switch))
        long = torch.tensor([[self._ids.is_long(row)] for row in rows for _ in range(row.length)])
        cos, sin = (torch.where(long.to(a.device), b[:, :-1], a) for a, b in zip(first, second, strict=True))
        return cos, sin
