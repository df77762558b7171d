"""The cache of a span: its accounting and its tensors, kept in step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from petalgate_worker.model.kv_cache.allocation import StateSlots, WindowPages
from petalgate_worker.model.kv_cache.manager import FRAGMENTATION, Admission, KVCacheManager
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout, KVCacheSpec, LayerCacheSpec
from petalgate_worker.model.kv_cache.store import PoolTensors
from petalgate_worker.model.rows import Row


class HybridCache(NamedTuple):
    """What a step needs beside the pages of full attention. Sequences go by row, and mappings by layer."""

    specs: Mapping[int, KVCacheSpec]
    window_pages: Sequence[WindowPages]
    state_slots: Sequence[StateSlots]
    # Each is float32 [slots, state_size].
    states: Mapping[int, torch.Tensor]


class SpanCache:
    """Owns a `KVCacheManager` and the tensors of its three pools. A `ModelRunner` calls it, on the compute thread."""

    def __init__(
        self, layers: Mapping[int, LayerCacheSpec], layout: CacheLayout, capacity: int, device: torch.device
    ) -> None:
        self.manager = KVCacheManager(capacity, layout)
        self._layers, self._layout, self._device = layers, layout, device
        self._specs = {index: layer.kv for index, layer in layers.items() if layer.kv}
        # For each pool, its layers' tensors with no rows. The attention back end lays out a page.
        empty: list[dict[int, torch.Tensor]] = [{}, {}, {}]
        for index, layer in layers.items():
            if kv := layer.own_kv:
                empty[bool(kv.window)][index] = torch.empty(0, *kv.token_shape, device=device, dtype=kv.dtype)
            if layer.state_size:
                empty[2][index] = torch.empty(0, layer.state_size, device=device, dtype=torch.float32)
        self._indexes = [list(pool) for pool in empty]
        sizes = zip(empty, (PAGE_TOKENS, PAGE_TOKENS, 1), layout.unit_bytes, strict=True)
        self._pools = [
            PoolTensors([*pool.values()], rows, capacity // max(size, 1)) for pool, rows, size in sizes
        ]

    def admit(self, rows: Sequence[tuple[int, Row]], span: range) -> Admission:
        """See `KVCacheManager.admit`. The tensors are then ready for the step."""
        admission = self.manager.admit(rows, span)
        extents, growing = self.manager.extents, []
        for pool, extent, copies in zip(self._pools, extents, admission.copies_by_pool, strict=True):
            # A unit past the tensors' end is new, and holds nothing yet.
            pairs = [pair for pair in copies if pair[0] < pool.units]
            if extent > pool.units:
                growing.append((pool, pairs))
            else:
                pool.copy(pairs)
        self._fit(extents)
        for pool, pairs in growing:
            pool.copy(pairs)
        fresh = [slots.slot for index, slots in admission.states.items() if not rows[index][1].start]
        for states in self._pools[2].layers if fresh else ():
            states[fresh] = 0
        return admission

    def release(self, owner: int, sequences: Iterable[int] | None, evictable: Iterable[int]) -> None:
        self.manager.mark_evictable(owner, evictable)
        self.manager.release(owner, sequences)
        for pool, extent in zip(self._pools, self.manager.extents, strict=True):
            pool.shrink(extent)

    def for_step(self, admission: Admission) -> tuple[list[list[int]], dict[int, torch.Tensor], HybridCache]:
        """For the admitted rows, the arguments of `PackedStep`."""
        full, windowed, states = (
            dict(zip(indexes, pool.layers, strict=True))
            for indexes, pool in zip(self._indexes, self._pools, strict=True)
        )
        kv = full | windowed
        kv |= {i: kv[layer.kv_source] for i, layer in self._layers.items() if layer.kv_source is not None}
        window_pages = list(admission.window_pages.values())
        state_slots = list(admission.states.values())
        pages = list(admission.pages.values())
        return pages, kv, HybridCache(self._specs, window_pages, state_slots, states)

    def scratch(self) -> "SpanCache":
        """An empty cache of the same layers, for one short sequence."""
        return SpanCache(self._layers, self._layout, self._layout.bytes_for(PAGE_TOKENS), self._device)

    def close(self) -> None:
        for pool in self._pools:
            pool.layers.clear()

    def _fit(self, needed: list[int]) -> None:
        """Each pool gets the units that it needs. Spare ones are bounded for all the pools together."""
        sizes = self._layout.unit_bytes
        limit = (1 + FRAGMENTATION * self._layout.needs_snapshots) * self.manager.capacity
        share = limit / max(sum(units * size for units, size in zip(needed, sizes, strict=True)), 1)
        held = sum(
            max(pool.units, units) * size
            for pool, units, size in zip(self._pools, needed, sizes, strict=True)
        )
        if held <= limit and all(
            pool.units >= units for pool, units in zip(self._pools, needed, strict=True)
        ):
            return
        for pool, units in zip(self._pools, needed, strict=True):
            pool.max_units = max(int(units * share), units)
            if pool.units > pool.max_units:
                pool.resize(pool.max_units)
        for pool, units in zip(self._pools, needed, strict=True):
            pool.grow(units)
