"""Rotary tables. What a token gets never depends on the other rows of its step."""

from collections.abc import Iterable
from typing import Any

import torch

Tables = tuple[torch.Tensor, torch.Tensor]


class Rotary:
    def __init__(self, module: Any, config: Any) -> None:
        self._module = module
        rope = config.rope_parameters
        # Gemma 3 has a table for each type of layer.
        self._layer_types = [kind for kind in getattr(config, "layer_types", None) or () if kind in rope]

    def tables(
        self, hidden: torch.Tensor, positions: torch.Tensor, blocks: Iterable[int]
    ) -> dict[int, Tables]:
        if not self._layer_types:
            return dict.fromkeys(blocks, self._module(hidden, positions[None]))
        by_type = {kind: self._module(hidden, positions[None], kind) for kind in set(self._layer_types)}
        return {index: by_type[self._layer_types[index]] for index in blocks}
