"""On a GPU, the memory of all the pools is allocated once. It can then neither run out nor fragment."""

import math
from collections.abc import Sequence

import torch

from petalgate_worker.model.kv_cache.store import PoolTensors

_ALIGNMENT = 256
# Bounds the copy that moving a layer makes.
_MOVE_BYTES = 2**24


class Arena:
    """Owns the bytes that the pools' tensors are views of. Its `SpanCache` calls it, on the compute thread."""

    def __init__(self, pools: Sequence[PoolTensors], size_bytes: int, device: torch.device) -> None:
        self._pools = pools
        layers = sum(len(pool.layers) for pool in pools)
        self._bytes = torch.empty(size_bytes + layers * _ALIGNMENT, dtype=torch.uint8, device=device)
        self._starts = [0] * layers
        # Counts the changes of the tensors' addresses, after which CUDA graphs are void.
        self.version = 0

    def divide(self, units: Sequence[int]) -> None:
        """Gives each pool that many units. The first of those that it has keep what they hold."""
        # The only allocation comes first, so that a failure changes nothing.
        buffer = self._bytes.new_empty(min(_MOVE_BYTES, len(self._bytes)))
        moves: list[tuple[int, int, int]] = []
        start, index = 0, 0
        for pool, count in zip(self._pools, units, strict=True):
            for number, layer in enumerate(pool.layers):
                shape = count * pool.unit_rows, *layer.shape[1:]
                size, source = math.prod(shape) * layer.itemsize, self._starts[index]
                kept = min(size, layer.nbytes) if source != start else 0
                moves += [
                    (source + at, start + at, min(_MOVE_BYTES, kept - at))
                    for at in range(0, kept, _MOVE_BYTES)
                ]
                pool.layers[number] = self._bytes[start : start + size].view(layer.dtype).view(shape)
                self._starts[index] = start
                start, index = start + -(-size // _ALIGNMENT) * _ALIGNMENT, index + 1
            pool.units = count
        # In this order no move overwrites bytes that have yet to be moved.
        down, up = (
            [move for move in moves if move[1] < move[0]],
            [move for move in moves if move[1] > move[0]],
        )
        for source, target, size in (*down, *reversed(up)):
            buffer[:size] = self._bytes[source : source + size]
            self._bytes[target : target + size] = buffer[:size]
        self.version += 1
