"""Decides which sequences run, and on which route.

A sequence is its token ids, and a `KVAllocation` is its KV cache on one route. Any fault (a lost node, a full
cache, an evicted prefix) can be handled as preemption by recomputation: free the allocation, requeue, prefill again.
Where a route loses only some hops, and their inputs were kept, the sequence is replayed on their successors alone.
"""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Generic

from petalgate_worker.engine.hop_inputs import HopInputCache
from petalgate_worker.engine.route import Hop, Route, Router, is_alive, is_healthy, peer_id_of
from petalgate_worker.engine.scheduling.admission import FairShares, KVBudget, prefer_cached
from petalgate_worker.engine.scheduling.batcher import RouteBatcher
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry, PrefixCache
from petalgate_worker.engine.scheduling.releases import PendingReleases
from petalgate_worker.engine.scheduling.replay import (
    PartialKV,
    SpanReplay,
    can_replay,
    lost_hops,
    plan_replay,
)
from petalgate_worker.engine.scheduling.state import ForkMiss, KVAllocation, S, SchedulerConfig, Step
from petalgate_worker.model.rows import Outcome

__all__ = ["MAX_ROUTE_FAILURES", "Scheduler", "SchedulerConfig"]

# Losing this many routes without gaining a token means that the sequence itself may be the cause.
MAX_ROUTE_FAILURES = 5
_RETRY_SECONDS = 0.25
_MAX_IDLE_BATCHERS = 16
_MAX_LEFT_NODES = 64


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
        self._ids = itertools.count(1)
        self._shares = FairShares[S](config.max_active)
        # When the waiting sequences are next looked at. An arrival or an end makes that now.
        self._admit_at = 0.0
        self._room_was_freed = False
        self.hop_inputs = HopInputCache(config.replay_bytes) if config.replay_bytes else None
        self._releases = PendingReleases[S](self._prefix_cache, self.hop_inputs)
        self.reroutes = 0
        # By peer id, the latest last.
        self.reroutes_by_node: dict[str, int] = {}

    @property
    def active(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def waiting_of(self, salt: str) -> int:
        return sum(sequence.salt == salt for sequence in self._waiting)

    def add(self, sequence: S) -> None:
        bisect.insort(self._waiting, sequence, key=lambda other: other.arrived)
        self._admit_at = 0.0

    def remove(self, sequence: S) -> None:
        if sequence in self._running:
            self._free(self._running[sequence], reusable=True)
            self._admit_at, self._room_was_freed = 0.0, True
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
            self._discard_partial_kv(sequence)

    def schedule(self, now: float) -> list[Step[S]]:
        """The steps to start now. Each must later be passed to `complete` or `fail`."""
        for batcher in self._batchers.values():
            self._preempt_if_route_is_ending(batcher)
        if self._waiting and now >= self._admit_at:
            self._admit_waiting(now)
        self._releases.send()
        steps = []
        for route, batcher in list(self._batchers.items()):
            depth = self._config.steps_in_flight or len(route)
            while batcher.in_flight < depth and (step := batcher.pack(depth, self._config.max_step_tokens)):
                steps.append(step)
            # An idle batcher is kept for its cost model, as long as its route lasts.
            idle = not batcher.allocations and not batcher.in_flight
            if idle and (len(self._batchers) > _MAX_IDLE_BATCHERS or not is_alive(route)):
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
                # A step that samples can be complete after a later one that does not.
                end = min(row.start + row.length, len(allocation.entry.tokens) - 1)
                allocation.entry.confirmed = max(allocation.entry.confirmed, end)
                if row.parent is not None and allocation.parent:
                    self._prefix_cache.touch(allocation.parent)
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
                allocation.sequence.retry_at = now + _RETRY_SECONDS * random.uniform(1, 2)
                allocation.sequence.found_full = outcome is Outcome.FULL

    def fail(self, step: Step[S], lost: Hop | None = None, outcomes: Sequence[Outcome] = ()) -> None:
        """If a hop was `lost`, `outcomes` are those of the hops before it."""
        step.end()
        for index, allocation in enumerate(step.allocations):
            allocation.reusable = False
            if not allocation.held:
                continue
            sequence = allocation.sequence
            sequence.route_failures += not allocation.leaving
            intact = lost is not None and not lost.alive and outcomes[index] is Outcome.DONE
            if self.hop_inputs and intact and sequence.route_failures < MAX_ROUTE_FAILURES:
                allocation.leaving = True
                continue
            self._preempt(allocation)
            self._count_reroute(allocation, lost)
            if sequence.route_failures >= MAX_ROUTE_FAILURES:
                self._drop(sequence, unroutable=False)

    def _retry_fork(self, allocation: KVAllocation[S], parent: CacheEntry, nearest: int) -> None:
        """A node has no snapshot where the row was to fork its parent, or has evicted that."""
        sequence = allocation.sequence
        if allocation.first:
            sequence.cached_tokens = 0
        sequence.started = not allocation.first
        if self._config.needs_snapshots:
            misses = sequence.fork_miss.misses + 1 if sequence.fork_miss else 1
            sequence.fork_miss = ForkMiss(parent, allocation.shared, nearest, misses)
        else:
            self._releases.evict(self._prefix_cache.note_miss(parent, nearest))

    def _preempt_if_route_is_ending(self, batcher: RouteBatcher[S]) -> None:
        healthy = is_healthy(batcher.route)
        for allocation in list(batcher.allocations):
            sequence = allocation.sequence
            # With nowhere better to go, a sequence uses a draining node's grace period to finish.
            if healthy or (is_alive(batcher.route) and not self._has_healthy_route(sequence)):
                allocation.leaving = False
            elif not self.hop_inputs or allocation.replaying:
                self._preempt(allocation)
                self._count_reroute(allocation)
            elif allocation.in_flight:
                # Only when its rows have ended is it known what each hop holds.
                allocation.leaving = True
            else:
                self._stop_running(allocation)
                self._prefix_cache.remove(allocation.entry)
                sequence.partial_kv = PartialKV(allocation.entry, min(allocation.sent, len(sequence.tokens)))
                self.add(sequence)
                self._count_reroute(allocation)

    def _count_reroute(self, allocation: KVAllocation[S], lost: Hop | None = None) -> None:
        self.reroutes += 1
        allocation.sequence.reroutes += 1
        left = lost or next((hop for hop in allocation.batcher.route if not hop.alive or hop.draining), None)
        if left and (peer_id := peer_id_of(left)):
            by_node = self.reroutes_by_node
            by_node[peer_id] = by_node.pop(peer_id, 0) + 1
            if len(by_node) > _MAX_LEFT_NODES:
                del by_node[next(iter(by_node))]

    def _has_healthy_route(self, sequence: S) -> bool:
        route = self._router.choose(len(sequence.tokens), {}, sequence.excluded)
        return route is not None and not any(hop.draining for hop in route)

    def _admit_waiting(self, now: float) -> None:
        """Admits every sequence that has a place and KV room, whatever waits before it."""
        self._admit_at = now + _RETRY_SECONDS
        budget = KVBudget(self._running.values())
        # If there is no route for this length, or no KV room for this many new tokens, there is none for more.
        unroutable = refused = math.inf
        # Of each salt, only the first sequence that waits for KV room is given a priority, so salts take turns.
        blocked_salts: set[str] = set()
        placeless: set[Hashable] = set()
        for sequence in self._shares.in_order(self._waiting):
            # The wait for a route starts anew unless this pass finds none either.
            since, sequence.unroutable_since = sequence.unroutable_since, None
            if now < sequence.retry_at and not self._room_was_freed:
                refused = min(refused, budget.new_tokens(sequence, now)) if sequence.found_full else refused
                continue
            victim, no_place = None, self.active >= self._config.max_active
            if no_place and sequence.request_key not in placeless:
                victim = self._shares.victim_for(sequence, self._running.values())
            if no_place and not victim:
                placeless.add(sequence.request_key)
                continue
            # Not its limit, which is often the whole context length: if it outgrows a node, it moves.
            length, route = len(sequence.tokens), None
            load = {each: len(batcher.allocations) for each, batcher in self._batchers.items()}
            if replay := self._plan_replay(sequence, load):
                route = replay.route
            elif sequence.ranked or refused > length or refused > budget.new_tokens(sequence, now):
                if length >= unroutable or not (best := self._router.choose(length, load, sequence.excluded)):
                    sequence.unroutable_since = now if since is None else since
                    self._wait_for_route(sequence, load, now)
                    unroutable = unroutable if sequence.excluded else min(unroutable, length)
                    continue
                self._discard_partial_kv(sequence)
                cached = prefer_cached(sequence, best, load, self._prefix_cache, self._running.values())
                if not (
                    route := next((each for each in (cached, best) if budget.fits(sequence, each)), None)
                ):
                    refused = min(refused, budget.new_tokens(sequence, now))
            if route or sequence.salt not in blocked_salts:
                self._shares.give_priority(sequence)
            if not route:
                blocked_salts.add(sequence.salt)
            elif not victim or self._displace(victim):
                self._allocate(sequence, route, replay)
                budget.forget()
        self._room_was_freed = False
        for sequence in self._waiting:
            sequence.waited = True

    def _wait_for_route(self, sequence: S, load: dict[Route, int], now: float) -> None:
        self._admit_at = now
        if sequence.excluded and self._router.choose(len(sequence.tokens), load):
            self._drop(sequence, unroutable=False)
        elif now - (sequence.unroutable_since or 0) >= self._config.recovery_seconds:
            self._drop(sequence, unroutable=True)

    def _plan_replay(self, sequence: S, load: dict[Route, int]) -> SpanReplay | None:
        if not (kv := sequence.partial_kv) or not self.hop_inputs or not can_replay(kv, self.hop_inputs):
            self._discard_partial_kv(sequence)
            return None
        return plan_replay(kv, self._router, load, sequence.excluded)

    def _discard_partial_kv(self, sequence: S) -> None:
        if sequence.partial_kv:
            self._releases.evict([sequence.partial_kv.entry])
            sequence.partial_kv = None

    def _allocate(self, sequence: S, route: Route, replay: SpanReplay | None) -> None:
        self._waiting.remove(sequence)
        self._on_admitted(sequence)
        if route not in self._batchers:
            snapshots = self._config.needs_snapshots
            self._batchers[route] = RouteBatcher(route, self._prefix_cache, needs_snapshots=snapshots)
        batcher, kv = self._batchers[route], sequence.partial_kv
        entry = CacheEntry(kv.entry.id if kv else next(self._ids), route, sequence.tokens, sequence.salt)
        allocation = self._running[sequence] = KVAllocation(
            entry, sequence, batcher, first=not sequence.started
        )
        allocation.replay = replay
        if kv and self.hop_inputs:
            for hop in (lost := [kv.entry.route[index] for index in lost_hops(kv.entry.route)]):
                hop.release([entry.id])
            self.hop_inputs.release_blocks(entry.id, range(lost[0].span.start + 1, lost[-1].span.stop))
        sequence.partial_kv = None
        sequence.started, sequence.displaced, sequence.retry_at, sequence.draft = True, False, 0.0, []
        self._shares.count(sequence, 1)
        bisect.insort(batcher.allocations, allocation, key=lambda other: other.sequence.priority)

    def _drop(self, sequence: S, *, unroutable: bool) -> None:
        self.remove(sequence)
        self._give_up(sequence, unroutable)

    def _preempt(self, allocation: KVAllocation[S]) -> None:
        self._free(allocation, reusable=False)
        self._prefix_cache.remove(allocation.entry)
        self.add(allocation.sequence)

    def _displace(self, allocation: KVAllocation[S]) -> bool:
        """False if it must first finish a row, without whose token its recurrent state could not be continued."""
        if allocation.in_flight and self._config.needs_snapshots:
            allocation.leaving, self._admit_at = True, 0.0
            return False
        self._free(allocation, reusable=True)
        allocation.entry.tokens = list(allocation.entry.tokens)
        allocation.sequence.displaced = True
        self.add(allocation.sequence)
        return True

    def _free(self, allocation: KVAllocation[S], *, reusable: bool) -> None:
        self._stop_running(allocation)
        allocation.reusable = reusable and not allocation.replaying
        self._releases.free(allocation)

    def _stop_running(self, allocation: KVAllocation[S]) -> None:
        allocation.held, allocation.leader = False, None
        allocation.batcher.allocations.remove(allocation)
        del self._running[allocation.sequence]
        self._shares.count(allocation.sequence, -1)
