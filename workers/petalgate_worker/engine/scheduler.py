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

from petalgate_worker.engine.pace import Pace
from petalgate_worker.engine.prefixes import Holder, PrefixIndex
from petalgate_worker.engine.route import Hop, Route, Router
from petalgate_worker.model.rows import Outcome, Row

# Losing this many routes without gaining a token means that the sequence itself may be the cause.
MAX_LOSSES = 5
_RETRY_SECONDS = 0.25
# A long prompt's chunk may make a step this many times longer for those that decode.
_PREFILL_SLOWDOWN = 3.5
_MIN_CHUNK_TOKENS = 32
_MAX_IDLE_LANES = 16
# A route that has a sequence's prefix is taken although it has one more sequence per this many tokens.
_PREFIX_TOKENS_PER_SEAT = 128


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    # The most tokens that it can come to hold.
    limit: int
    arrived: float
    # Set while the states of the prompt are wanted too: the first position that has not been read.
    unread: int | None = field(default=None, init=False)
    # Guessed tokens, which go out behind the last real one.
    draft: list[int] = field(default_factory=list, init=False)
    # How much of the prompt its first seat found cached.
    cached: int = field(default=0, init=False)
    # Hops on which it comes to NaN.
    shunned: set[Hop] = field(default_factory=set, init=False)
    _seated_before: bool = field(default=False, init=False)
    _losses: int = field(default=0, init=False)
    _stranded_at: float | None = field(default=None, init=False)


S = TypeVar("S", bound=Sequence)


@dataclass(eq=False)
class _Seat(Generic[S]):
    holder: Holder
    sequence: S
    lane: "_Lane[S]"
    first: bool
    parent: Holder | None = None
    sent: int = 0
    in_flight: int = 0
    awaiting: bool = False
    held: bool = True
    worth_keeping: bool = False


@dataclass(eq=False)
class _Lane(Generic[S]):
    """One route's batch."""

    route: Route
    # Oldest first.
    seats: list[_Seat[S]] = field(default_factory=list)
    pace: Pace = field(default_factory=Pace)
    in_flight: int = 0


@dataclass(frozen=True, eq=False)
class Step(Generic[S]):
    rows: list[Row]
    token_ids: list[int]
    _seats: list[_Seat[S]]

    @property
    def route(self) -> Route:
        return self._seats[0].lane.route

    @property
    def pace(self) -> Pace:
        return self._seats[0].lane.pace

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
    prefix_cache_tokens: int = 0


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
        self._prefixes = PrefixIndex(limits.prefix_cache_tokens)
        self._useless: list[Holder] = []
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
        sequence.draft = []
        sequence._losses = 0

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
            while lane.in_flight < depth and (step := self._pack(lane, depth)):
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
        for seat, row, outcome in zip(step._seats, step.rows, outcomes, strict=True):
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
                seat.sequence.cached *= not seat.first
                if self._prefixes.forget(seat.parent):
                    self._useless.append(seat.parent)
            else:
                # The cache is short of room, perhaps through another worker, so there is nothing to wait on.
                self._paused_until = now + _RETRY_SECONDS * random.uniform(1, 2)

    def fail(self, step: Step[S]) -> None:
        self._land(step)
        for seat in step._seats:
            seat.worth_keeping = False
            if seat.held:
                self._requeue(seat)
                seat.sequence._losses += 1
                if seat.sequence._losses >= MAX_LOSSES:
                    self._waiting.remove(seat.sequence)
                    self._give_up(seat.sequence, False)

    def _leave_if_bad(self, lane: _Lane[S]) -> None:
        if not _alive(lane.route):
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
                self._seat(
                    sequence, route if sequence._seated_before else self._prefer_cached(sequence, route, load)
                )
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

    def _prefer_cached(self, sequence: S, route: Route, load: dict[Route, int]) -> Route:
        holder, length = self._prefixes.match(sequence.tokens, len(sequence.tokens) - 1)
        if holder is None or not _alive(holder.route) or any(hop.draining for hop in holder.route):
            return route
        busier_by = load.get(holder.route, 0) - load.get(route, 0)
        return holder.route if busier_by < length // _PREFIX_TOKENS_PER_SEAT else route

    def _seat(self, sequence: S, route: Route) -> None:
        self._waiting.remove(sequence)
        lane = self._lanes.setdefault(route, _Lane(route))
        holder = Holder(next(self._ids), route, sequence.tokens)
        seat = self._seats[sequence] = _Seat(holder, sequence, lane, first=not sequence._seated_before)
        sequence._stranded_at, sequence._seated_before, sequence.draft = None, True, []
        bisect.insort(lane.seats, seat, key=lambda other: other.sequence.arrived)

    def _pack(self, lane: _Lane[S], depth: int) -> Step[S] | None:
        """Decoding rows first, so that a long prompt delays nobody by more than a chunk."""
        budget = min(self._limits.max_step_tokens, *(hop.max_step_tokens for hop in lane.route))
        # A seat that has sent its last token waits for that step to be completed.
        free = [seat for seat in lane.seats if not seat.awaiting]
        decoding = [seat for seat in free if len(seat.sequence.tokens) - seat.sent == 1]
        prefilling = [seat for seat in free if len(seat.sequence.tokens) - seat.sent > 1]
        # Equal shares keep every hop busy when several steps are in flight.
        share = -(-(len(lane.seats) - len(prefilling)) // depth)
        decoding = decoding[: min(share, budget)]
        step: Step[S] = Step([], [], [])
        for waiting, seat in enumerate(decoding, 1 - len(decoding)):
            self._add_row(step, seat, budget - len(step.token_ids) + waiting)
        chunk = budget
        if share:
            spare_seconds = (_PREFILL_SLOWDOWN - 1) * lane.pace.seconds(share)
            chunk = max(int(spare_seconds / lane.pace.token_seconds), _MIN_CHUNK_TOKENS)
        for seat in prefilling:
            long = len(seat.sequence.tokens) > budget
            room = min(budget, len(decoding) + chunk if long else budget) - len(step.token_ids)
            if room > 0 and (seat.sent or self._fork(seat, step)):
                self._add_row(step, seat, room)
        if not step.rows:
            return None
        lane.in_flight += 1
        return step

    def _fork(self, seat: _Seat[S], step: Step[S]) -> bool:
        """Starts the seat from the longest cached prefix. False if that is still being written in this step."""
        sequence = seat.sequence
        limit = len(sequence.tokens) - 1 if sequence.unread is None else sequence.unread
        parent, length = self._prefixes.match(sequence.tokens, limit, seat.lane.route)
        if parent and any(
            row.sequence == parent.id and (row.start < length or row.parent) for row in step.rows
        ):
            return False
        seat.parent, seat.sent = parent, length
        if seat.first:
            sequence.cached = length
        return True

    def _add_row(self, step: Step[S], seat: _Seat[S], room: int) -> None:
        sequence, start = seat.sequence, seat.sent
        chunk = (sequence.tokens[start : start + room] + sequence.draft)[:room]
        sequence.draft = chunk[len(sequence.tokens) - start :]
        parent = seat.parent.id if seat.parent and not seat.holder.length else None
        seat.sent += len(chunk)
        seat.in_flight += 1
        seat.awaiting = seat.sent >= len(sequence.tokens)
        unread = len(sequence.tokens) - 1 if sequence.unread is None else sequence.unread
        outputs = max(seat.sent - max(start, unread), 0)
        step.rows.append(
            Row(seat.holder.id, start, len(chunk), outputs, parent, len(sequence.tokens), sequence.arrived)
        )
        step.token_ids.extend(chunk)
        step._seats.append(seat)
        self._prefixes.grow(seat.holder, min(seat.sent, len(sequence.tokens)))

    def _land(self, step: Step[S]) -> None:
        step._seats[0].lane.in_flight -= 1
        for seat in step._seats:
            seat.in_flight -= 1

    def _requeue(self, seat: _Seat[S]) -> None:
        self._vacate(seat)
        self.add(seat.sequence)

    def _vacate(self, seat: _Seat[S], *, worth_keeping: bool = False) -> None:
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
