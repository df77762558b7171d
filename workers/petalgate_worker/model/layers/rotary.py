"""Rotary position embeddings (RoPE). A token's cos and sin never depend on the other rows of its step.

Longrope (Phi-3) has two tables. transformers uses the first until a sequence outgrows the model's original
length, then drops the cache and reads the whole sequence again with the second. To match that, a long
sequence is cached under an id of its own, so that its row misses and the worker replays it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from petalgate_worker.model.attention import Tables
from petalgate_worker.model.rows import Row


def kv_reset_lengths(config: Any) -> tuple[int, ...]:
    rope = getattr(config, "rope_parameters", None) or {}
    return (rope["original_max_position_embeddings"],) if rope.get("rope_type") == "longrope" else ()


class Rotary:
    """Owns transformers' rotary module. A `ModelRunner` asks it for each step's tables, on the compute thread."""

    def __init__(self, module: Any, config: Any) -> None:
        self._module = module
        # A GGUF file stores Llama 3's scaling as one divisor per frequency.
        if divisors := getattr(config, "rope_frequency_divisors", None):
            module.inv_freq = module.inv_freq / module.inv_freq.new_tensor(divisors)
        self._max_short = min(kv_reset_lengths(config), default=None)
        # Gemma 3 has a table for each type of layer.
        kinds = getattr(config, "layer_types", None) or ()
        self._layer_types = [kind for kind in kinds if kind in config.rope_parameters]

    def with_cache_ids(self, row: Row) -> Row:
        """The row with the ids that the KV cache knows it and its parent by."""
        if not self._is_long(row):
            return row
        return row._replace(sequence=~row.sequence, parent=None if row.parent is None else ~row.parent)

    def cache_ids(self, sequences: Iterable[int]) -> list[int]:
        return [each for id_ in sequences for each in ((id_, ~id_) if self._max_short else (id_,))]

    def tables(
        self, hidden: torch.Tensor, positions: torch.Tensor, rows: Sequence[Row], blocks: range
    ) -> dict[int, Tables]:
        if self._layer_types:
            by_type = {kind: self._module(hidden, positions[None], kind) for kind in set(self._layer_types)}
            return {index: by_type[self._layer_types[index]] for index in blocks}
        if not self._max_short or not any(map(self._is_long, rows)):
            return dict.fromkeys(blocks, self._module(hidden, positions[None]))
        # The module picks its table by the highest position that it is shown.
        first = self._module(hidden, positions.clamp(max=self._max_short - 1)[None])
        second = self._module(hidden, torch.cat((positions, positions.new_tensor([self._max_short])))[None])
        long = torch.tensor([[self._is_long(row)] for row in rows for _ in range(row.length)])
        cos, sin = (torch.where(long.to(a.device), b[:, :-1], a) for a, b in zip(first, second, strict=True))
        return dict.fromkeys(blocks, (cos, sin))

    def _is_long(self, row: Row) -> bool:
        # `reserve` is the whole sequence's length, which the first chunks of a prompt do not show.
        return self._max_short is not None and max(row.reserve, row.start + row.length) > self._max_short
