"""Tells the hops which sequences to free, and which to keep as evictable prefixes."""

from collections.abc import Iterable
from typing import Generic

from petalgate_worker.engine.hop_inputs import HopInputCache
from petalgate_worker.engine.route import PagedHop, is_alive
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry, PrefixCache
from petalgate_worker.engine.scheduling.state import KVAllocation, S


class PendingReleases(Generic[S]):
    """What the scheduler has given up and the hops still hold. It sends a route one message for all of it."""

    def __init__(self, prefix_cache: PrefixCache, hop_inputs: HopInputCache | None) -> None:
        self._prefix_cache = prefix_cache
        self._hop_inputs = hop_inputs
        self._freed: list[KVAllocation[S]] = []
        self._evicted: list[CacheEntry] = []

    def free(self, allocation: KVAllocation[S]) -> None:
        self._freed.append(allocation)

    def evict(self, entries: Iterable[CacheEntry]) -> None:
        self._evicted += entries

    def send(self) -> None:
        # A row that is still in flight would create its sequence again on a later hop.
        idle = [allocation for allocation in self._freed if not allocation.in_flight]
        self._freed = [allocation for allocation in self._freed if allocation.in_flight]
        evicted, self._evicted = self._evicted, []
        for allocation in idle:
            if allocation.reusable:
                evicted += self._prefix_cache.mark_evictable(allocation.entry)
            else:
                self._prefix_cache.remove(allocation.entry)
                evicted.append(allocation.entry)
        for route in self._prefix_cache.routes:
            if not is_alive(route):
                evicted += self._prefix_cache.remove_route(route)
        gone = set(evicted)
        # In the order in which the prefix cache has them, since it counts on the nodes evicting in that order.
        kept = [allocation.entry for allocation in idle if allocation.entry not in gone]
        for route in {entry.route for entry in (*evicted, *kept)}:
            ids = [[entry.id for entry in group if entry.route == route] for group in (evicted, kept)]
            for hop in route:
                hop.release(*ids)
            if self._hop_inputs:
                self._hop_inputs.release(*ids)
        while self._prefix_cache.shortened:
            entry = self._prefix_cache.shortened.pop()
            for hop in entry.route:
                if isinstance(hop, PagedHop):
                    hop.shorten({entry.id: entry.length})
