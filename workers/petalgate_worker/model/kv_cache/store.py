"""The tensors behind one pool of the cache. On a CPU they grow and shrink with the units in use."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch

from petalgate_worker.model.gpu.transfer import to_device

_MIN_ROWS = 256


class PoolTensors:
    """Owns one tensor for each layer that uses the pool. Its `SpanCache` calls it, on the compute thread.

    A *unit* is `unit_rows` rows of every tensor: a page of tokens, or one sequence's state.
    """

    def __init__(self, empty_layers: Sequence[torch.Tensor], unit_rows: int, max_units: int) -> None:
        self.layers = list(empty_layers)
        self.units = 0
        # Growing stops here, unless more units are in use.
        self.max_units = max_units
        self.unit_rows = unit_rows
        self._min_units = _MIN_ROWS // unit_rows if unit_rows > 1 else 2

    def grow(self, pages: int) -> None:
        if pages > self.units:
            self.resize(self._with_spare(pages))

    def shrink(self, pages: int) -> None:
        if self.units > 4 * max(pages, self._min_units):
            self.resize(self._with_spare(pages))

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Takes (from, to) pairs, and reads all sources before it writes a target."""
        if not pairs or not self.layers:
            return
        sources, targets = to_device(np.array(pairs), self.layers[0].device).unbind(1)
        for layer in self.layers:
            units = layer.view(len(layer) // self.unit_rows, -1)
            units.index_copy_(0, targets, units.index_select(0, sources))

    def resize(self, units: int) -> None:
        """If memory runs out on the way, every layer still has at least `self.units`, with what they held."""
        self.units = min(units, self.units)
        kept = self.units * self.unit_rows
        # Layer by layer, so that only one layer exists twice.
        for index, old in enumerate(self.layers):
            self.layers[index] = _empty_like(old, units * self.unit_rows)
            self.layers[index][:kept] = old[:kept]
        self.units = units

    def _with_spare(self, units: int) -> int:
        return max(min(max(units * 3 // 2, self._min_units), self.max_units), units)


def _empty_like(layer: torch.Tensor, rows: int) -> torch.Tensor:
    shape = (rows, *layer.shape[1:])
    if layer.device.type != "cpu" or not rows:
        return layer.new_empty(shape)
    # malloc would keep the memory of every outgrown layer; a mapping goes back to the system.
    memory = mmap.mmap(-1, math.prod(shape) * layer.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=layer.dtype).view(shape)
