"""Admission and the choice of worker. No I/O; the caller gives the time.

A request holds one ticket from its arrival to its end. The ticket is new while the prompt is tokenized,
then waits in its model's queue, then is seated on a worker; if that worker is lost it waits again.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from petalgate.pool.errors import (
    GatewayError,
    GenerationFailedError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)

# A request that has lost this many workers in a row is given up; one less, and it is a suspect.
MAX_STRIKES = 3
_PREFIX_BLOCK_TOKENS = 32
_MAX_PREFIX_BLOCKS = 256
_MAX_PREFIXES = 2**16
# A cached token saves more than a queued one costs, since decoding is batched.
_PREFIX_WORTH = 2


@dataclass(frozen=True)
class WorkerView:
    address: str
    model: str
    fingerprint: str
    max_active: int
    window: int
    # Why it takes no request; empty if it is ready.
    problem: str = ""
    reachable: bool = True


@dataclass(eq=False)
class Ticket:
    model: str
    sequences: int
    # Hears of the worker's address, or of why there will be none.
    notify: Callable[[str | GatewayError], None]
    owner: str = ""
    # The longest of its sequences, and all the tokens that are still to be computed.
    window: int = 0
    outstanding_tokens: int = 0
    prefixes: Sequence[int] = ()
    # Set by the first worker; the later ones must hold the same weights.
    fingerprint: str | None = None
    strikes: float = 0
    worker: str | None = None
    _deadline: float = 0.0


@dataclass
class _Line:
    """One model's tickets."""

    tickets: set[Ticket] = field(default_factory=set)
    waiting: list[Ticket] = field(default_factory=list)
    # When each owner last got a seat, as a count of seatings.
    turns: dict[str, int] = field(default_factory=dict)

    def in_fair_order(self) -> list[Ticket]:
        """Moved tickets first. Then the owner with the fewest seats, and of equals the one passed over longest."""
        if len({ticket.owner for ticket in self.waiting}) < 2:
            return self.waiting
        ahead = Counter[str]()
        for ticket in self.tickets:
            ahead[ticket.owner] += ticket.sequences if ticket.worker else 0

        def rank(ticket: Ticket) -> tuple[int, int]:
            before = ahead[ticket.owner]
            ahead[ticket.owner] += ticket.sequences
            return (0, 0) if ticket.fingerprint is not None else (before + 1, self.turns.get(ticket.owner, 0))

        return sorted(self.waiting, key=rank)


def prefix_keys(token_ids: Sequence[int], owner: str = "") -> list[int]:
    """A key for each of the prompt's prefixes of whole blocks, shortest first."""
    keys = [hash(owner)]
    for end in range(_PREFIX_BLOCK_TOKENS, len(token_ids) + 1, _PREFIX_BLOCK_TOKENS)[:_MAX_PREFIX_BLOCKS]:
        keys.append(hash((keys[-1], *token_ids[end - _PREFIX_BLOCK_TOKENS : end])))
    return keys[1:]


class Dispatcher:
    def __init__(self, max_queued: int, queue_seconds: float, recovery_seconds: float) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._max_queued = max_queued
        self._queue_seconds = queue_seconds
        self._recovery_seconds = recovery_seconds
        self._lines: dict[str, _Line] = {}
        self._seated: dict[str, set[Ticket]] = {}
        self._sequences: Counter[str] = Counter()
        self._seatings = itertools.count(1)
        self._served_prefix: OrderedDict[int, str] = OrderedDict()

    @property
    def queued(self) -> int:
        return sum(len(line.waiting) for line in self._lines.values())

    def models(self) -> list[str]:
        return sorted({worker.model for worker in self.workers.values()})

    def resolve(self, model: str | None) -> str:
        known = self.models()
        if not known:
            raise UnavailableError("no worker is connected")
        if model is None and len(known) == 1:
            return known[0]
        if model not in known:
            asked = "name a model" if model is None else f"there is no model {model[:200]!r}"
            raise UnknownModelError(f"{asked}; the models are: {', '.join(known)}", "model")
        return model

    def ready(self, model: str) -> list[WorkerView]:
        return [worker for worker in self.workers.values() if worker.model == model and not worker.problem]

    def why_unavailable(self, model: str) -> str:
        problems = {
            w.problem for w in self.workers.values() if w.model == model and w.reachable and w.problem
        }
        return f"{model} cannot be served: {'; '.join(sorted(problems)) or 'no worker for it is in reach'}"

    def open(
        self, model: str, sequences: int, notify: Callable[[str | GatewayError], None], owner: str = ""
    ) -> Ticket:
        ready = self.ready(model)
        if not ready:
            raise UnavailableError(self.why_unavailable(model))
        line = self._lines.setdefault(model, _Line())
        seated = sum(len(self._seated.get(w.address, ())) for w in self.workers.values() if w.model == model)
        free = sum(max(worker.max_active - self._sequences[worker.address], 0) for worker in ready)
        if len(line.tickets) - seated >= free + self._max_queued:
            # An owner who has less of the queue than another will take a place from that one.
            places = Counter(ticket.owner for ticket in line.tickets if not ticket.worker)
            if places[owner] + 1 >= max(places.values(), default=0):
                raise self._queue_full(model)
        ticket = Ticket(model, sequences, notify, owner)
        line.tickets.add(ticket)
        return ticket

    def enqueue(self, ticket: Ticket, now: float) -> None:
        """Puts a new ticket at the back of the queue, and one whose worker was lost at the front."""
        line = self._lines[ticket.model]
        self._unseat(ticket)
        if ticket.strikes >= MAX_STRIKES:
            ticket.notify(
                GenerationFailedError(
                    f"gave up on the request: {MAX_STRIKES} or more workers in a row failed on it"
                )
            )
            return
        moved = ticket.fingerprint is not None
        ticket._deadline = now + (self._recovery_seconds if moved else self._queue_seconds)
        line.waiting.insert(
            sum(t.fingerprint is not None for t in line.waiting) if moved else len(line.waiting), ticket
        )
        self.dispatch(now)
        new = [other for other in line.waiting if other.fingerprint is None]
        if not moved and ticket.worker is None and len(new) > self._max_queued:
            places = Counter(other.owner for other in new)
            last = max(new, key=lambda other: (places[other.owner], other is ticket, other._deadline))
            line.waiting.remove(last)
            last.notify(self._queue_full(ticket.model))

    def close(self, ticket: Ticket, now: float) -> None:
        line = self._lines[ticket.model]
        line.tickets.remove(ticket)
        self._unseat(ticket)
        if ticket in line.waiting:
            line.waiting.remove(ticket)
        if not line.tickets:
            del self._lines[ticket.model]
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Seats what can be seated, and ends the waits that have run out."""
        for model, line in self._lines.items():
            ready = self.ready(model)
            # Once a ticket waits for room, later ones must not take it, or a large request would starve.
            blocked = False
            owners = len({ticket.owner for ticket in line.tickets}) if line.waiting else 0
            waiting, line.waiting = line.in_fair_order(), []
            for ticket in waiting:
                fitting = [] if blocked and owners == 1 else self._fitting(ticket, ready, now)
                roomy = [worker for worker in fitting if not blocked and self._has_room(worker, ticket)]
                roomy = roomy or [worker for worker in fitting if self._is_owed_room(worker, ticket, owners)]
                if roomy:
                    self._seat(ticket, self._best(ticket, roomy))
                elif now >= ticket._deadline:
                    ticket.notify(self._timed_out(ticket, ready))
                else:
                    line.waiting.append(ticket)
                    blocked |= bool(fitting)

    def _fitting(self, ticket: Ticket, ready: list[WorkerView], now: float) -> list[WorkerView]:
        if ticket.strikes >= MAX_STRIKES - 1:
            # A suspect goes alone, and gives the pool half its time to have a second worker again.
            patient = ticket._deadline - now > self._recovery_seconds / 2
            known = sum(worker.model == ticket.model for worker in self.workers.values()) if patient else 1
            others = (other for other in self._lines[ticket.model].tickets if other.worker)
            if len(ready) < min(known, 2) or any(other.strikes >= MAX_STRIKES - 1 for other in others):
                return []
        return [w for w in ready if w.window >= ticket.window and ticket.fingerprint in (None, w.fingerprint)]

    def _has_room(self, worker: WorkerView, ticket: Ticket) -> bool:
        # A moved stream was admitted once. It waits at the worker, where it outranks later arrivals.
        taken = self._sequences[worker.address]
        return ticket.fingerprint is not None or not taken or taken + ticket.sequences <= worker.max_active

    def _is_owed_room(self, worker: WorkerView, ticket: Ticket, owners: int) -> bool:
        """An owner below its share of a full worker waits there, and gets the next sequence's place."""
        seated = self._seated.get(worker.address, ()) if owners > 1 else None
        return seated is not None and (
            sum(other.sequences for other in seated if other.owner == ticket.owner)
            < worker.max_active // owners
        )

    def _best(self, ticket: Ticket, workers: list[WorkerView]) -> WorkerView:
        cached = {self._served_prefix.get(key): blocks for blocks, key in enumerate(ticket.prefixes, 1)}

        def cost(worker: WorkerView) -> int:
            outstanding = sum(other.outstanding_tokens for other in self._seated.get(worker.address, ()))
            return outstanding - _PREFIX_WORTH * _PREFIX_BLOCK_TOKENS * cached.get(worker.address, 0)

        return min(workers, key=cost) if len(workers) > 1 else workers[0]

    def _seat(self, ticket: Ticket, worker: WorkerView) -> None:
        ticket.worker, ticket.fingerprint = worker.address, worker.fingerprint
        self._seated.setdefault(worker.address, set()).add(ticket)
        self._sequences[worker.address] += ticket.sequences
        self._lines[ticket.model].turns[ticket.owner] = next(self._seatings)
        for key in ticket.prefixes:
            self._served_prefix[key] = worker.address
            self._served_prefix.move_to_end(key)
        while len(self._served_prefix) > _MAX_PREFIXES:
            self._served_prefix.popitem(last=False)
        ticket.notify(worker.address)

    def _unseat(self, ticket: Ticket) -> None:
        address, ticket.worker = ticket.worker, None
        if address is not None:
            self._seated[address].remove(ticket)
            self._sequences[address] -= ticket.sequences
            if not self._seated[address]:
                del self._seated[address], self._sequences[address]

    def _queue_full(self, model: str) -> OverloadedError:
        return OverloadedError(f"the workers of {model} are busy and its queue of {self._max_queued} is full")

    def _timed_out(self, ticket: Ticket, ready: list[WorkerView]) -> GatewayError:
        if not ready:
            return UnavailableError(self.why_unavailable(ticket.model))
        if ticket.fingerprint is None:
            return OverloadedError(f"no worker of {ticket.model} had room within {self._queue_seconds:g} s")
        return UnavailableError(
            f"the request lost its worker, and none could take it within {self._recovery_seconds:g} s"
        )
