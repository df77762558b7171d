"""The cache of a span: its accounting and its tensors, kept in step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.gpu.transfer import to_device
from petalgate_worker.model.kv_cache.allocation import StateSlots, WindowPages
from petalgate_worker.model.kv_cache.arena import Arena
from petalgate_worker.model.kv_cache.manager import FRAGMENTATION, Admission, KVCacheManager
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout, KVCacheSpec, LayerCacheSpec
from petalgate_worker.model.kv_cache.store import PoolTensors
from petalgate_worker.model.rows import Row

# Until its use says otherwise, a GPU's memory is divided among the pools as sequences of this length need it.
_TYPICAL_TOKENS = 4096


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
        self._arena = Arena(self._pools, int(self._limit_bytes), device) if on_gpu(device) else None
        if self._arena:
            pages = _TYPICAL_TOKENS // PAGE_TOKENS
            typical = [pages, min(pages, 2 * layout.window // PAGE_TOKENS + 2) * bool(layout.window), 3]
            self._arena.divide(self._shares(typical))

    @property
    def version(self) -> int:
        """On a GPU, it changes whenever the tensors move."""
        return self._arena.version if self._arena else 0

    def admit(self, rows: Sequence[tuple[int, Row]], span: range) -> Admission:
        """See `KVCacheManager.admit`. The tensors are then ready for the step.

        If this raises, the caller must release the step's sequences. Any others that remain are sound.
        """
        admission = self.manager.admit(rows, span)
        try:
            self._prepare_tensors(rows, admission)
        except Exception:
            if admission.compacted:
                # Any sequence may now name units that were never moved there. They all miss, and are replayed.
                self.manager.clear()
            raise
        return admission

    def release(self, owner: int, sequences: Iterable[int] | None, evictable: Iterable[int]) -> None:
        self.manager.mark_evictable(owner, evictable)
        self.manager.release(owner, sequences)
        if not self._arena:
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

    def close(self) -> None:
        self._arena = None
        for pool in self._pools:
            pool.layers.clear()

    @property
    def _limit_bytes(self) -> float:
        return (1 + FRAGMENTATION * self._layout.needs_snapshots) * self.manager.capacity

    def _prepare_tensors(self, rows: Sequence[tuple[int, Row]], admission: Admission) -> None:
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
        if fresh := [slots.slot for index, slots in admission.states.items() if not rows[index][1].start]:
            slots = to_device(np.array(fresh), self._device)
            for states in self._pools[2].layers:
                states.index_fill_(0, slots, 0)

    def _shares(self, units: list[int]) -> list[int]:
        """All the memory, in these proportions."""
        wanted = sum(count * size for count, size in zip(units, self._layout.unit_bytes, strict=True))
        return [count * int(self._limit_bytes) // max(wanted, 1) for count in units]

    def _fit(self, needed: list[int]) -> None:
        """Each pool gets the units that it needs. Spare ones are bounded for all the pools together."""
        pools = list(zip(self._pools, needed, self._layout.unit_bytes, strict=True))
        held = sum(max(pool.units, units) * size for pool, units, size in pools)
        if held <= self._limit_bytes and all(pool.units >= units for pool, units, _ in pools):
            return
        shares = list(map(max, self._shares(needed), needed))
        if self._arena:
            self._arena.divide(shares)
            return
        for pool, share in zip(self._pools, shares, strict=True):
            pool.max_units = share
            if pool.units > share:
                pool.resize(share)
        for pool, units, _ in pools:
            pool.grow(units)
