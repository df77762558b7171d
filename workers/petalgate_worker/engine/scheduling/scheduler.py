"""Decides which sequences run, and on which route.

A sequence is its token ids, and a `KVAllocation` is its KV cache on one route. Every fault (a lost node, a full
cache, an evicted prefix) is handled as preemption by recomputation: free the allocation, requeue, prefill again.
"""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

from petalgate_worker.engine.route import Route, Router
from petalgate_worker.engine.scheduling.batcher import ForkMiss, KVAllocation, RouteBatcher, S, Step
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry, PrefixCache
from petalgate_worker.model.rows import Outcome

# Losing this many routes without gaining a token means that the sequence itself may be the cause.
MAX_ROUTE_FAILURES = 5
_RETRY_SECONDS = 0.25
_MAX_IDLE_BATCHERS = 16
# A cached prefix of this many tokens makes up for one more sequence on its route.
_PREFIX_TOKENS_PER_SEQUENCE = 128


@dataclass(frozen=True)
class SchedulerConfig:
    max_active: int
    max_step_tokens: int
    # For each route. None: one per hop.
    steps_in_flight: int | None
    recovery_seconds: float
    prefix_cache_tokens: int = 0
    # See `Architecture.kv_reset_lengths`.
    kv_reset_lengths: tuple[int, ...] = ()
    # See `CacheLayout.needs_snapshots`.
    needs_snapshots: bool = field(default=False, kw_only=True)


class Scheduler(Generic[S]):
    """Owns the waiting queue, a batcher for each route, and the prefix cache.

    The engine calls it on the event loop and gives it the time. It never waits: `Hop.release` only queues.
    """

    def __init__(
        self,
        router: Router,
        config: SchedulerConfig,
        give_up: Callable[[S, bool], None],
        on_admitted: Callable[[S], None] = lambda _: None,
    ) -> None:
        """`give_up(sequence, unroutable)` is told of a sequence that found no route in time, or fails on all."""
        self._router = router
        self._config = config
        self._give_up = give_up
        self._on_admitted = on_admitted
        self._waiting: list[S] = []
        self._running: dict[S, KVAllocation[S]] = {}
        self._batchers: dict[Route, RouteBatcher[S]] = {}
        self._prefix_cache = PrefixCache(config.prefix_cache_tokens, config.kv_reset_lengths)
        # The hops have not yet been told of these.
        self._freed: list[KVAllocation[S]] = []
        self._evicted: list[CacheEntry] = []
        self._ids = itertools.count(1)
        self._paused_until = 0.0
        self.reroutes = 0

    @property
    def active(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: S) -> None:
        bisect.insort(self._waiting, sequence, key=lambda other: other.arrived)

    def remove(self, sequence: S) -> None:
        if sequence in self._running:
            self._free(self._running[sequence], reusable=True)
            self._paused_until = 0.0
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def schedule(self, now: float) -> list[Step[S]]:
        """The steps to start now. Each must later be passed to `complete` or `fail`."""
        for batcher in self._batchers.values():
            self._preempt_if_route_is_ending(batcher)
        self._release_on_hops()
        self._admit_waiting(now)
        steps = []
        for route, batcher in list(self._batchers.items()):
            depth = self._config.steps_in_flight or len(route)
            while batcher.in_flight < depth and (step := batcher.pack(depth, self._config.max_step_tokens)):
                steps.append(step)
            # An idle batcher is kept for its cost model, as long as its route lasts.
            idle = not batcher.allocations and not batcher.in_flight
            if idle and (len(self._batchers) > _MAX_IDLE_BATCHERS or not _alive(route)):
                del self._batchers[route]
        return steps

    def complete(self, step: Step[S], outcomes: list[Outcome], now: float) -> None:
        """Call it after the step's tokens have been appended to their sequences."""
        step.end()
        for index, (allocation, row, outcome) in enumerate(
            zip(step.allocations, step.rows, outcomes, strict=True)
        ):
            if outcome is Outcome.DONE:
                allocation.entry.pending = allocation.rewound = False
                if allocation.held:
                    allocation.sequence.fork_miss = None
                # Rewinds over the rejected draft tokens.
                if allocation.awaiting and not allocation.in_flight:
                    allocation.rewound = allocation.sent >= len(allocation.sequence.tokens)
                    allocation.sent = min(allocation.sent, len(allocation.sequence.tokens) - 1)
                    allocation.awaiting = False
                continue
            allocation.reusable = False
            if not allocation.held:
                continue
            self._preempt(allocation)
            if outcome is Outcome.MISS and row.parent is not None and allocation.parent:
                self._retry_fork(allocation, allocation.parent, step.nearest.get(index, 0))
            else:
                if outcome is Outcome.MISS and allocation.rewound and self._config.needs_snapshots:
                    allocation.sequence.speculates = False
                # A node is short of KV memory, perhaps through another worker, so no event says when to retry.
                self._paused_until = now + _RETRY_SECONDS * random.uniform(1, 2)

    def fail(self, step: Step[S]) -> None:
        step.end()
        for allocation in step.allocations:
            allocation.reusable = False
            if allocation.held:
                self._preempt(allocation)
                self.reroutes += 1
                allocation.sequence.route_failures += 1
                if allocation.sequence.route_failures >= MAX_ROUTE_FAILURES:
                    self._drop(allocation.sequence, unroutable=False)

    def _retry_fork(self, allocation: KVAllocation[S], parent: CacheEntry, nearest: int) -> None:
        """A node has no snapshot where the row was to fork its parent, or has evicted that."""
        sequence = allocation.sequence
        if allocation.first:
            sequence.cached_tokens = 0
        if self._config.needs_snapshots:
            misses = sequence.fork_miss.misses + 1 if sequence.fork_miss else 1
            sequence.fork_miss = ForkMiss(parent, allocation.shared, nearest, misses)
            sequence.started = not allocation.first
        elif self._prefix_cache.remove(parent):
            self._evicted.append(parent)

    def _preempt_if_route_is_ending(self, batcher: RouteBatcher[S]) -> None:
        if _healthy(batcher.route):
            return
        for allocation in list(batcher.allocations):
            # With nowhere better to go, a sequence uses a draining node's grace period to finish.
            if not _alive(batcher.route) or self._has_healthy_route(allocation.sequence):
                self._preempt(allocation)
                self.reroutes += 1

    def _has_healthy_route(self, sequence: S) -> bool:
        route = self._router.choose(len(sequence.tokens), {}, sequence.excluded)
        return route is not None and not any(hop.draining for hop in route)

    def _admit_waiting(self, now: float) -> None:
        if now < self._paused_until or self.active >= self._config.max_active:
            return
        # If no route has room for this length, none has room for a greater one.
        unroutable = float("inf")
        for sequence in self._in_fair_order():
            if self.active >= self._config.max_active:
                break
            load = {route: len(batcher.allocations) for route, batcher in self._batchers.items()}
            # Not its limit, which is often the whole context length: if it outgrows a node, it moves.
            length = len(sequence.tokens)
            if length < unroutable and (route := self._router.choose(length, load, sequence.excluded)):
                self._allocate(sequence, self._prefer_cached(sequence, route, load))
            elif sequence.excluded and self._router.choose(length, load):
                self._drop(sequence, unroutable=False)
            else:
                unroutable = min(unroutable, length)
                if sequence.unroutable_since is None:
                    sequence.unroutable_since = now
                elif now - sequence.unroutable_since >= self._config.recovery_seconds:
                    self._drop(sequence, unroutable=True)

    def _in_fair_order(self) -> list[S]:
        """Preempted sequences first, then the salt (one per API key) with the fewest running, then by arrival."""
        ahead = Counter(sequence.salt for sequence in self._running)

        def rank(sequence: S) -> int:
            ahead[sequence.salt] += 1
            return 0 if sequence.started else ahead[sequence.salt]

        one_salt = all(sequence.salt == self._waiting[0].salt for sequence in self._waiting)
        return list(self._waiting) if one_salt else sorted(self._waiting, key=rank)

    def _prefer_cached(self, sequence: S, route: Route, load: dict[Route, int]) -> Route:
        """The route with the sequence's prefix instead of `route`, if the prefix is worth its load."""
        if sequence.started:
            return route
        tokens = sequence.tokens
        entry, length = self._prefix_cache.match(tokens, len(tokens) - 1, salt=sequence.salt)
        if entry is None or not _healthy(entry.route):
            return route
        busier_by = load.get(entry.route, 0) - load.get(route, 0)
        return entry.route if busier_by < length // _PREFIX_TOKENS_PER_SEQUENCE else route

    def _allocate(self, sequence: S, route: Route) -> None:
        self._waiting.remove(sequence)
        self._on_admitted(sequence)
        batcher = self._batchers.setdefault(route, RouteBatcher(route, self._prefix_cache))
        entry = CacheEntry(next(self._ids), route, sequence.tokens, sequence.salt)
        self._running[sequence] = KVAllocation(entry, sequence, batcher, first=not sequence.started)
        sequence.unroutable_since, sequence.started, sequence.draft = None, True, []
        bisect.insort(batcher.allocations, self._running[sequence], key=lambda other: other.sequence.arrived)

    def _drop(self, sequence: S, *, unroutable: bool) -> None:
        self._waiting.remove(sequence)
        self._give_up(sequence, unroutable)

    def _preempt(self, allocation: KVAllocation[S]) -> None:
        self._free(allocation, reusable=False)
        self._prefix_cache.remove(allocation.entry)
        self.add(allocation.sequence)

    def _free(self, allocation: KVAllocation[S], *, reusable: bool) -> None:
        allocation.held, allocation.reusable = False, reusable
        allocation.batcher.allocations.remove(allocation)
        del self._running[allocation.sequence]
        self._freed.append(allocation)

    def _release_on_hops(self) -> None:
        """Tells the hops which sequences to free, and which to keep as evictable prefixes."""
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
        kept = {allocation.entry for allocation in idle}.difference(evicted)
        for route in {entry.route for entry in (*evicted, *kept)}:
            ids = [[entry.id for entry in group if entry.route == route] for group in (evicted, kept)]
            for hop in route:
                hop.release(*ids)


def _alive(route: Route) -> bool:
    return all(hop.alive for hop in route)


def _healthy(route: Route) -> bool:
    return all(hop.alive and not hop.draining for hop in route)
