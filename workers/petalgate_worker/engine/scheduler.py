"""Decides which sequences run, and on which route. No I/O; the caller gives the time.

A sequence is its token ids. A seat is its cache on one route. Whatever goes wrong with a seat, the cure
is the same: give it up, wait for a new one, and prefill again.
"""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from petalgate_worker.engine.lane import Lane, S, Seat, Step
from petalgate_worker.engine.prefixes import Holder, PrefixIndex
from petalgate_worker.engine.route import Route, Router
from petalgate_worker.model.rows import Outcome

# Losing this many routes without gaining a token means that the sequence itself may be the cause.
MAX_LOSSES = 5
_RETRY_SECONDS = 0.25
_MAX_IDLE_LANES = 16
# A route that has a sequence's prefix is taken although it has one more sequence per this many tokens.
_PREFIX_TOKENS_PER_SEAT = 128


@dataclass(frozen=True)
class Limits:
    max_active: int
    max_step_tokens: int
    # None: one per hop.
    steps_in_flight: int | None
    recovery_seconds: float
    prefix_cache_tokens: int = 0
    # A longer sequence has another rotary table, and so another cache; see model/rotary.py.
    table_switch: int | None = None


class Scheduler(Generic[S]):
    def __init__(self, router: Router, limits: Limits, give_up: Callable[[S, bool], None]) -> None:
        """`give_up(sequence, stranded)` hears of a sequence that found no route in time, or fails on all."""
        self._router = router
        self._limits = limits
        self._give_up = give_up
        self._waiting: list[S] = []
        self._seats: dict[S, Seat[S]] = {}
        self._lanes: dict[Route, Lane[S]] = {}
        self._vacated: list[Seat[S]] = []
        self._prefixes = PrefixIndex(limits.prefix_cache_tokens, limits.table_switch)
        self._useless: list[Holder] = []
        self._ids = itertools.count(1)
        self._paused_until = 0.0
        self.reroutes = 0

    @property
    def active(self) -> int:
        return len(self._seats)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: S) -> None:
        bisect.insort(self._waiting, sequence, key=lambda other: other.arrived)

    def extend(self, sequence: S, token: int) -> None:
        sequence.tokens.append(token)
        sequence.draft = []
        sequence.losses = 0

    def remove(self, sequence: S) -> None:
        if sequence in self._seats:
            self._vacate(self._seats[sequence], worth_keeping=True)
            self._paused_until = 0.0
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def plan(self, now: float) -> list[Step[S]]:
        """The steps to start now. Each must later be passed to `complete` or `fail`."""
        for lane in list(self._lanes.values()):
            self._leave_if_bad(lane)
        self._release()
        self._seat_waiting(now)
        steps = []
        for lane in list(self._lanes.values()):
            depth = self._limits.steps_in_flight or len(lane.route)
            while lane.in_flight < depth and (step := lane.pack(depth, self._limits.max_step_tokens)):
                steps.append(step)
            # An idle lane is kept for its pace, as long as its route lasts.
            if (
                not lane.seats
                and not lane.in_flight
                and (len(self._lanes) > _MAX_IDLE_LANES or not _alive(lane.route))
            ):
                del self._lanes[lane.route]
        return steps

    def complete(self, step: Step[S], outcomes: list[Outcome], now: float) -> None:
        self._land(step)
        for seat, row, outcome in zip(step.seats, step.rows, outcomes, strict=True):
            if outcome is Outcome.DONE:
                # Takes back the guesses that were wrong.
                if seat.awaiting and not seat.in_flight:
                    seat.sent, seat.awaiting = min(seat.sent, len(seat.sequence.tokens) - 1), False
                continue
            seat.worth_keeping = False
            if not seat.held:
                continue
            self._requeue(seat)
            if outcome is Outcome.MISS and row.parent is not None and seat.parent:
                if seat.first:
                    seat.sequence.cached = 0
                if self._prefixes.forget(seat.parent):
                    self._useless.append(seat.parent)
            else:
                # The cache is short of room, perhaps through another worker, so there is nothing to wait on.
                self._paused_until = now + _RETRY_SECONDS * random.uniform(1, 2)

    def fail(self, step: Step[S]) -> None:
        self._land(step)
        for seat in step.seats:
            seat.worth_keeping = False
            if seat.held:
                self._requeue(seat)
                self.reroutes += 1
                seat.sequence.losses += 1
                if seat.sequence.losses >= MAX_LOSSES:
                    self._waiting.remove(seat.sequence)
                    self._give_up(seat.sequence, False)

    def _leave_if_bad(self, lane: Lane[S]) -> None:
        if not _alive(lane.route):
            leaving = list(lane.seats)
        elif any(hop.draining for hop in lane.route):
            # With nowhere better to go, a sequence uses the node's grace period to finish.
            leaving = [seat for seat in lane.seats if self._has_lasting_route(seat.sequence)]
        else:
            return
        self.reroutes += len(leaving)
        for seat in leaving:
            self._requeue(seat)

    def _has_lasting_route(self, sequence: S) -> bool:
        route = self._router.choose(len(sequence.tokens), {}, sequence.shunned)
        return route is not None and not any(hop.draining for hop in route)

    def _seat_waiting(self, now: float) -> None:
        if now < self._paused_until or len(self._seats) >= self._limits.max_active:
            return
        # A route for a length is a route for any shorter one.
        unroutable = float("inf")
        for sequence in self._in_fair_order():
            if len(self._seats) >= self._limits.max_active:
                break
            load = {route: len(lane.seats) for route, lane in self._lanes.items()}
            # Not its limit, which is often the whole window: if it outgrows a node, it is replayed on another.
            length = len(sequence.tokens)
            route = self._router.choose(length, load, sequence.shunned) if length < unroutable else None
            if route is not None:
                self._seat(
                    sequence, route if sequence.seated_before else self._prefer_cached(sequence, route, load)
                )
                continue
            if sequence.shunned and self._router.choose(length, load):
                self._waiting.remove(sequence)
                self._give_up(sequence, False)
                continue
            unroutable = min(unroutable, length)
            if sequence.stranded_at is None:
                sequence.stranded_at = now
            elif now - sequence.stranded_at >= self._limits.recovery_seconds:
                self._waiting.remove(sequence)
                self._give_up(sequence, True)

    def _in_fair_order(self) -> list[S]:
        """Those that lost a seat first; then by arrival, but the salt, and so the key, with the fewest seats leads."""
        ahead = Counter(sequence.salt for sequence in self._seats)

        def rank(sequence: S) -> int:
            ahead[sequence.salt] += 1
            return 0 if sequence.seated_before else ahead[sequence.salt]

        alone = all(sequence.salt == self._waiting[0].salt for sequence in self._waiting)
        return list(self._waiting) if alone else sorted(self._waiting, key=rank)

    def _prefer_cached(self, sequence: S, route: Route, load: dict[Route, int]) -> Route:
        holder, length = self._prefixes.match(sequence.tokens, len(sequence.tokens) - 1, salt=sequence.salt)
        if holder is None or not _alive(holder.route) or any(hop.draining for hop in holder.route):
            return route
        busier_by = load.get(holder.route, 0) - load.get(route, 0)
        return holder.route if busier_by < length // _PREFIX_TOKENS_PER_SEAT else route

    def _seat(self, sequence: S, route: Route) -> None:
        self._waiting.remove(sequence)
        lane = self._lanes.setdefault(route, Lane(route, self._prefixes))
        holder = Holder(next(self._ids), route, sequence.tokens, sequence.salt)
        seat = self._seats[sequence] = Seat(holder, sequence, lane, first=not sequence.seated_before)
        sequence.stranded_at, sequence.seated_before, sequence.draft = None, True, []
        bisect.insort(lane.seats, seat, key=lambda other: other.sequence.arrived)

    def _land(self, step: Step[S]) -> None:
        step.seats[0].lane.in_flight -= 1
        for seat in step.seats:
            seat.in_flight -= 1

    def _requeue(self, seat: Seat[S]) -> None:
        self._vacate(seat)
        self.add(seat.sequence)

    def _vacate(self, seat: Seat[S], *, worth_keeping: bool = False) -> None:
        seat.held, seat.worth_keeping = False, worth_keeping
        seat.lane.seats.remove(seat)
        del self._seats[seat.sequence]
        self._vacated.append(seat)
        if not worth_keeping:
            self._prefixes.forget(seat.holder)

    def _release(self) -> None:
        # A row still on its way would bring the sequence back to life on a later hop.
        landed = [seat for seat in self._vacated if not seat.in_flight]
        self._vacated = [seat for seat in self._vacated if seat.in_flight]
        useless, self._useless = self._useless, []
        for seat in landed:
            if seat.worth_keeping and seat.holder.length:
                useless += self._prefixes.park(seat.holder)
            else:
                self._prefixes.forget(seat.holder)
                useless.append(seat.holder)
        parked = {seat.holder for seat in landed}.difference(useless)
        for route in {holder.route for holder in (*useless, *parked)}:
            for hop in route:
                hop.release(
                    *([holder.id for holder in group if holder.route == route] for group in (useless, parked))
                )


def _alive(route: Route) -> bool:
    return all(hop.alive for hop in route)
