"""Decides which tokens of which sequences go into each step. No I/O; the caller gives the time.

A sequence is its token ids. A seat is its cache on one route. Whatever goes wrong with a seat, the cure
is the same: give it up, wait for a new one, and prefill again.
"""

import bisect
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from petalgate_worker.engine.route import Hop, Route, Router
from petalgate_worker.model.rows import Outcome, Row

# Losing this many routes without gaining a token means that the sequence itself may be the cause.
MAX_LOSSES = 5
_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    # The most tokens that it can come to hold.
    limit: int
    arrived: float
    # Set while the states of the prompt are wanted too: the first position that has not been read.
    unread: int | None = field(default=None, init=False)
    # Hops on which it comes to NaN.
    shunned: set[Hop] = field(default_factory=set, init=False)
    _losses: int = field(default=0, init=False)
    _stranded_at: float | None = field(default=None, init=False)


S = TypeVar("S", bound=Sequence)


@dataclass(eq=False)
class _Seat(Generic[S]):
    id: int
    sequence: S
    lane: "_Lane[S]"
    sent: int = 0
    in_flight: int = 0
    held: bool = True


@dataclass(eq=False)
class _Lane(Generic[S]):
    """One route's batch."""

    route: Route
    # Oldest first.
    seats: list[_Seat[S]] = field(default_factory=list)
    in_flight: int = 0


@dataclass(frozen=True, eq=False)
class Step(Generic[S]):
    rows: list[Row]
    token_ids: list[int]
    _seats: list[_Seat[S]]

    @property
    def route(self) -> Route:
        return self._seats[0].lane.route

    def sequence(self, index: int) -> S | None:
        """The sequence of a row, unless it has left its seat, which voids the row's result."""
        seat = self._seats[index]
        return seat.sequence if seat.held else None


@dataclass(frozen=True)
class Limits:
    max_active: int
    max_step_tokens: int
    # None: one per hop.
    steps_in_flight: int | None
    recovery_seconds: float


class Scheduler(Generic[S]):
    def __init__(self, router: Router, limits: Limits, give_up: Callable[[S, bool], None]) -> None:
        """`give_up(sequence, stranded)` hears of a sequence that found no route in time, or fails on all."""
        self._router = router
        self._limits = limits
        self._give_up = give_up
        self._waiting: list[S] = []
        self._seats: dict[S, _Seat[S]] = {}
        self._lanes: dict[Route, _Lane[S]] = {}
        self._vacated: list[_Seat[S]] = []
        self._ids = itertools.count(1)
        self._paused_until = 0.0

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
        sequence._losses = 0

    def remove(self, sequence: S) -> None:
        if sequence in self._seats:
            self._vacate(self._seats[sequence])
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
            while lane.in_flight < depth and (step := self._pack(lane, depth)):
                steps.append(step)
            if not lane.seats and not lane.in_flight:
                del self._lanes[lane.route]
        return steps

    def complete(self, step: Step[S], outcomes: list[Outcome], now: float) -> None:
        self._land(step)
        for seat, outcome in zip(step._seats, outcomes, strict=True):
            if seat.held and outcome is not Outcome.DONE:
                self._requeue(seat)
                # The cache is short of room, perhaps through another worker, so there is nothing to wait on.
                self._paused_until = now + _RETRY_SECONDS * random.uniform(1, 2)

    def fail(self, step: Step[S]) -> None:
        self._land(step)
        for seat in step._seats:
            if seat.held:
                self._requeue(seat)
                seat.sequence._losses += 1
                if seat.sequence._losses >= MAX_LOSSES:
                    self._waiting.remove(seat.sequence)
                    self._give_up(seat.sequence, False)

    def _leave_if_bad(self, lane: _Lane[S]) -> None:
        if not all(hop.alive for hop in lane.route):
            leaving = list(lane.seats)
        elif any(hop.draining for hop in lane.route):
            # With nowhere better to go, a sequence uses the node's grace period to finish.
            leaving = [seat for seat in lane.seats if self._has_lasting_route(seat.sequence)]
        else:
            return
        for seat in leaving:
            self._requeue(seat)

    def _has_lasting_route(self, sequence: S) -> bool:
        route = self._router.choose(len(sequence.tokens), {}, sequence.shunned)
        return route is not None and not any(hop.draining for hop in route)

    def _seat_waiting(self, now: float) -> None:
        if now < self._paused_until:
            return
        # A route for a length is a route for any shorter one.
        unroutable = float("inf")
        for sequence in list(self._waiting):
            if len(self._seats) >= self._limits.max_active:
                break
            load = {route: len(lane.seats) for route, lane in self._lanes.items()}
            # Not its limit, which is often the whole window: if it outgrows a node, it is replayed on another.
            length = len(sequence.tokens)
            route = self._router.choose(length, load, sequence.shunned) if length < unroutable else None
            if route is not None:
                self._waiting.remove(sequence)
                sequence._stranded_at = None
                lane = self._lanes.setdefault(route, _Lane(route))
                seat = self._seats[sequence] = _Seat(next(self._ids), sequence, lane)
                bisect.insort(lane.seats, seat, key=lambda other: other.sequence.arrived)
                continue
            if sequence.shunned and self._router.choose(length, load):
                self._waiting.remove(sequence)
                self._give_up(sequence, False)
                continue
            unroutable = min(unroutable, length)
            if sequence._stranded_at is None:
                sequence._stranded_at = now
            elif now - sequence._stranded_at >= self._limits.recovery_seconds:
                self._waiting.remove(sequence)
                self._give_up(sequence, True)

    def _pack(self, lane: _Lane[S], depth: int) -> Step[S] | None:
        """Decoding rows first, so that a long prompt delays nobody by more than a chunk."""
        budget = min(self._limits.max_step_tokens, *(hop.max_step_tokens for hop in lane.route))
        decoding = [seat for seat in lane.seats if len(seat.sequence.tokens) - seat.sent == 1]
        prefilling = [seat for seat in lane.seats if len(seat.sequence.tokens) - seat.sent > 1]
        # Equal shares keep every hop busy when several steps are in flight.
        share = -(-(len(lane.seats) - len(prefilling)) // depth)
        step: Step[S] = Step([], [], [])
        for seat in decoding[:share] + prefilling:
            tokens, start = seat.sequence.tokens, seat.sent
            chunk = tokens[start : start + budget - len(step.token_ids)]
            if not chunk:
                break
            seat.sent += len(chunk)
            seat.in_flight += 1
            unread = len(tokens) - 1 if seat.sequence.unread is None else seat.sequence.unread
            outputs = max(seat.sent - max(start, unread), 0)
            step.rows.append(
                Row(seat.id, start, len(chunk), outputs, None, len(tokens), seat.sequence.arrived)
            )
            step.token_ids.extend(chunk)
            step._seats.append(seat)
        if not step.rows:
            return None
        lane.in_flight += 1
        return step

    def _land(self, step: Step[S]) -> None:
        step._seats[0].lane.in_flight -= 1
        for seat in step._seats:
            seat.in_flight -= 1

    def _requeue(self, seat: _Seat[S]) -> None:
        self._vacate(seat)
        self.add(seat.sequence)

    def _vacate(self, seat: _Seat[S]) -> None:
        seat.held = False
        seat.lane.seats.remove(seat)
        del self._seats[seat.sequence]
        self._vacated.append(seat)

    def _release(self) -> None:
        # A row still on its way would bring the sequence back to life on a later hop.
        landed: dict[_Lane[S], list[int]] = {}
        for seat in self._vacated:
            if not seat.in_flight:
                landed.setdefault(seat.lane, []).append(seat.id)
        self._vacated = [seat for seat in self._vacated if seat.in_flight]
        for lane, ids in landed.items():
            for hop in lane.route:
                hop.release(ids)
