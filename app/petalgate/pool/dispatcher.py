"""The choice of a worker for each request, and the bounds of each model's queue."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from petalgate.pool import errors
from petalgate.pool.errors import GatewayError, OverloadedError, UnavailableError
from petalgate.pool.prefix_affinity import PrefixAffinity, prefix_keys

__all__ = ["MAX_CRASHES", "Dispatcher", "QueuedRequest", "WorkerView", "prefix_keys"]

# A request fails once this many workers in a row have crashed on it. After one fewer, `_eligible` isolates it.
MAX_CRASHES = 3
# A cached token saves more than a queued one costs, since decoding is batched.
_CACHED_TOKEN_WEIGHT = 2
# A wait for a place counts as this much load.
_FULL_WORKER_TOKENS = 8192
# After this long, a worker's state is sure to be newer than its word that a request must wait.
_STATE_DELAY_SECONDS = 1


@dataclass(frozen=True)
class WorkerView:
    """What the dispatcher knows of a worker."""

    address: str
    model: str
    fingerprint: str
    max_active: int
    context_length: int
    # Why it takes no request; empty if it is ready.
    problem: str = ""
    reachable: bool = True
    # False for a worker that predates this. It accepts everything, so the gateway holds requests back for it.
    reports_queued: bool = False
    prompt_fingerprint: str = ""
    # By its own count, which includes the requests of other gateways: whether all its places are taken, or none.
    full: bool = False
    idle: bool = False

    def reads(self, prompt_fingerprint: str) -> bool:
        """Whether it makes the same tokens of a prompt as a worker with that fingerprint, as far as is known."""
        return not prompt_fingerprint or self.prompt_fingerprint in ("", prompt_fingerprint)


@dataclass(eq=False)
class QueuedRequest:
    """A request from arrival to end: tokenizing, waiting, assigned, and waiting again if its worker is lost."""

    model: str
    sequences: int
    # Called for each `enqueue`, with the assigned worker's address or with why there will be none. After
    # `mark_queued` it may be called again, to withdraw the request from that worker.
    notify: Callable[[str | GatewayError], None]
    owner: str = ""
    context_length: int = 0
    # An estimate of the tokens still to be computed, which is its load on a worker.
    outstanding_tokens: int = 0
    prefixes: Sequence[int] = ()
    # Set by the first worker; the later ones must hold the same weights.
    fingerprint: str | None = None
    crash_count: float = 0
    worker: str | None = None
    _deadline: float = 0.0
    # Of the worker that tokenized it.
    prompt_fingerprint: str = field(default="", kw_only=True)
    _cached_tokens: int = field(default=0, init=False)
    # The workers that have had no room for it, and when.
    _queued_by: dict[str, float] = field(default_factory=dict, init=False)

    @property
    def moved(self) -> bool:
        """For a waiting request: whether it has had a worker before."""
        return self.fingerprint is not None


@dataclass
class _ModelQueue:
    requests: set[QueuedRequest] = field(default_factory=set)
    # Those that no worker can be sent, and those that wait for room on a worker, oldest first.
    waiting: list[QueuedRequest] = field(default_factory=list)
    on_workers: dict[QueuedRequest, None] = field(default_factory=dict)
    # By owner, the number of its latest assignment.
    last_assigned: dict[str, int] = field(default_factory=dict)

    def in_fair_order(self) -> list[QueuedRequest]:
        """Moved requests first. Then the owner with the fewest sequences, and of equals the one served longest ago."""
        if len({request.owner for request in self.waiting}) < 2:
            return self.waiting
        ahead = Counter[str]()
        for request in self.requests:
            ahead[request.owner] += request.sequences if request.worker else 0

        def rank(request: QueuedRequest) -> tuple[int, int]:
            before = ahead[request.owner]
            ahead[request.owner] += request.sequences
            return (0, 0) if request.moved else (before + 1, self.last_assigned.get(request.owner, 0))

        return sorted(self.waiting, key=rank)


class Dispatcher:
    """Sends each request to a worker, and bounds the number and the wait of those that find no room.

    Only a worker knows its KV memory and the requests of other gateways, so it alone admits. `WorkerPool` calls
    this on the gateway's event loop, keeps `workers` current and gives the time; it does no I/O.
    """

    def __init__(self, max_queued: int, queue_seconds: float, recovery_seconds: float) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._max_queued = max_queued
        self._queue_seconds = queue_seconds
        self._recovery_seconds = recovery_seconds
        self._queues: dict[str, _ModelQueue] = {}
        self._assigned: dict[str, set[QueuedRequest]] = {}
        self._sequences: Counter[str] = Counter()
        self._assignment_numbers = itertools.count(1)
        self._affinity = PrefixAffinity()

    @property
    def queued(self) -> int:
        return sum(len(queue.waiting) + len(queue.on_workers) for queue in self._queues.values())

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
            raise errors.UnknownModelError(f"{asked}; the models are: {', '.join(known)}", "model")
        return model

    def has_requests(self, model: str) -> bool:
        return model in self._queues and bool(self._queues[model].requests)

    def workers_of(self, model: str) -> list[WorkerView]:
        return [worker for worker in self.workers.values() if worker.model == model]

    def ready(self, model: str) -> list[WorkerView]:
        return [worker for worker in self.workers_of(model) if not worker.problem]

    def why_unavailable(self, model: str) -> str:
        problems = {w.problem for w in self.workers_of(model) if w.reachable and w.problem}
        return f"{model} cannot be served: {'; '.join(sorted(problems)) or 'no worker for it is in reach'}"

    def open(
        self, model: str, sequences: int, notify: Callable[[str | GatewayError], None], owner: str = ""
    ) -> QueuedRequest:
        """Takes a request before it is tokenized, unless the queue is full. The caller must `close` it."""
        if not (ready := self.ready(model)):
            raise UnavailableError(self.why_unavailable(model))
        queue = self._queues.setdefault(model, _ModelQueue())
        assigned = sum(len(self._assigned.get(w.address, ())) for w in self.workers_of(model))
        free = sum(max(worker.max_active - self._sequences[worker.address], 0) for worker in ready)
        if len(queue.requests) - assigned + len(queue.on_workers) >= free + self._max_queued:
            # An owner with fewer waiting requests than another gets in, and `enqueue` evicts one of the other's.
            counts = Counter(r.owner for r in queue.requests if not r.worker or r in queue.on_workers)
            if counts[owner] + 1 >= max(counts.values(), default=0):
                raise self._queue_full(model)
        request = QueuedRequest(model, sequences, notify, owner)
        queue.requests.add(request)
        return request

    def enqueue(self, request: QueuedRequest, now: float) -> None:
        """Puts a new request at the back of the queue, and one whose worker was lost at the front."""
        queue = self._queues[request.model]
        self._unassign(request)
        if request.crash_count >= MAX_CRASHES:
            reason = f"gave up on the request: {MAX_CRASHES} or more workers in a row failed on it"
            request.notify(errors.GenerationFailedError(reason))
            return
        moved = request.moved
        if moved or not request._queued_by:
            request._deadline = now + (self._recovery_seconds if moved else self._queue_seconds)
        position = sum(other.moved for other in queue.waiting) if moved else len(queue.waiting)
        queue.waiting.insert(position, request)
        self.dispatch(now)
        if not moved and request.worker is None:
            self._bound_queue(request)

    def mark_queued(self, request: QueuedRequest, now: float) -> None:
        """Its worker has no room for it yet. Until `mark_started` it counts as waiting."""
        request._queued_by[request.worker or ""] = now
        request.fingerprint = None
        self._queues[request.model].on_workers[request] = None
        self._review(request, self.ready(request.model), now)
        if request in self._queues[request.model].on_workers:
            self._bound_queue(request)

    def mark_started(self, request: QueuedRequest, fingerprint: str) -> None:
        self._queues[request.model].on_workers.pop(request, None)
        request.fingerprint = fingerprint

    def set_sequences(self, request: QueuedRequest, sequences: int, now: float) -> None:
        """Frees the places of the choices that have ended."""
        if request.worker:
            self._sequences[request.worker] += sequences - request.sequences
        request.sequences = sequences
        self.dispatch(now)

    def close(self, request: QueuedRequest, now: float) -> None:
        queue = self._queues[request.model]
        queue.requests.remove(request)
        self._unassign(request)
        if request in queue.waiting:
            queue.waiting.remove(request)
        if not queue.requests:
            del self._queues[request.model]
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Assigns the requests that fit on a worker, and fails those whose wait has timed out."""
        for model, queue in self._queues.items():
            ready = self.ready(model)
            for request in list(queue.on_workers):
                self._review(request, ready, now)
            # Where a request is held back for room, later ones must not take that, or a large one would starve.
            blocked = False
            owners = len({request.owner for request in queue.requests}) if queue.waiting else 0
            waiting, queue.waiting = queue.in_fair_order(), []
            for request in waiting:
                eligible = self._eligible(request, ready, now)
                with_room = [
                    w for w in eligible if w.reports_queued or (not blocked and self._has_room(w, request))
                ]
                with_room = with_room or [w for w in eligible if self._is_below_share(w, request, owners)]
                if with_room:
                    self._assign(request, self._least_loaded(request, with_room))
                elif now >= request._deadline:
                    request.notify(self._timed_out(request, ready))
                else:
                    queue.waiting.append(request)
                    blocked |= bool(eligible)

    def _review(self, request: QueuedRequest, ready: list[WorkerView], now: float) -> None:
        """Ends the wait of a request on a full worker, or tries a worker that seems to have room."""
        if now >= request._deadline:
            self._unassign(request)
            request.notify(self._timed_out(request, ready))
            return
        staying = [worker for worker in ready if worker.address == request.worker]
        for worker in ready:
            # A move gives up its turn at KV room, so it goes back only to a worker that is clearly better.
            better = worker not in staying and (
                worker.idle or (not worker.full and all(w.full for w in staying))
            )
            if better and now - request._queued_by.get(worker.address, now) >= _STATE_DELAY_SECONDS:
                del request._queued_by[worker.address]
        free = [w for w in ready if w.address not in request._queued_by and self._has_room(w, request)]
        free = self._eligible(request, free, now)
        if free and (best := self._least_loaded(request, free + staying)) in free:
            self._unassign(request)
            self._assign(request, best)

    def _bound_queue(self, latest: QueuedRequest) -> None:
        """Refuses the newest request of the owner with the most, if `latest` is one too many."""
        queue = self._queues[latest.model]
        new = [request for request in (*queue.waiting, *queue.on_workers) if not request.moved]
        if len(new) > self._max_queued:
            counts = Counter(request.owner for request in new)
            evicted = max(new, key=lambda each: (counts[each.owner], each is latest, each._deadline))
            if evicted in queue.waiting:
                queue.waiting.remove(evicted)
            self._unassign(evicted)
            evicted.notify(self._queue_full(latest.model))

    def _eligible(self, request: QueuedRequest, ready: list[WorkerView], now: float) -> list[WorkerView]:
        if request.crash_count >= MAX_CRASHES - 1:
            # Requests that may be what crashes workers run one at a time. So that one does not crash the last
            # ready worker, it waits up to half its timeout for a second worker to return.
            may_wait = request._deadline - now > self._recovery_seconds / 2
            needed = min(len(self.workers_of(request.model)), 2) if may_wait else 1
            running = (other for other in self._queues[request.model].requests if other.worker)
            if len(ready) < needed or any(other.crash_count >= MAX_CRASHES - 1 for other in running):
                return []
        long_enough = (worker for worker in ready if worker.context_length >= request.context_length)
        same_weights = (worker for worker in long_enough if request.fingerprint in (None, worker.fingerprint))
        return [worker for worker in same_weights if worker.reads(request.prompt_fingerprint)]

    def _has_room(self, worker: WorkerView, request: QueuedRequest) -> bool:
        # A moved request was admitted before. It waits at the worker, where it outranks later arrivals.
        taken = self._sequences[worker.address]
        return request.moved or not taken or taken + request.sequences <= worker.max_active

    def _is_below_share(self, worker: WorkerView, request: QueuedRequest, owners: int) -> bool:
        """An owner below its fair share of a full worker is assigned anyway, and gets the next free place there."""
        if owners < 2:
            return False
        assigned = self._assigned.get(worker.address, ())
        return sum(r.sequences for r in assigned if r.owner == request.owner) < worker.max_active // owners

    def _least_loaded(self, request: QueuedRequest, workers: list[WorkerView]) -> WorkerView:
        def cost(worker: WorkerView) -> int:
            others = [other for other in self._assigned.get(worker.address, ()) if other is not request]
            full = (
                worker.address in request._queued_by or sum(r.sequences for r in others) >= worker.max_active
            )
            load = sum(other.outstanding_tokens for other in others) + full * _FULL_WORKER_TOKENS
            return load - _CACHED_TOKEN_WEIGHT * self._cached_tokens(request, worker)

        return min(workers, key=cost) if len(workers) > 1 else workers[0]

    def _cached_tokens(self, request: QueuedRequest, worker: WorkerView) -> int:
        """The length of the longest prefix that the worker was the last to be sent, before this request."""
        if worker.address == request.worker:
            return request._cached_tokens
        return self._affinity.cached_tokens(request.prefixes, worker.address)

    def _assign(self, request: QueuedRequest, worker: WorkerView) -> None:
        request._cached_tokens = self._cached_tokens(request, worker)
        request.outstanding_tokens = max(request.outstanding_tokens - request._cached_tokens, 0)
        request.worker, request.fingerprint = worker.address, worker.fingerprint
        self._assigned.setdefault(worker.address, set()).add(request)
        self._sequences[worker.address] += request.sequences
        self._queues[request.model].last_assigned[request.owner] = next(self._assignment_numbers)
        self._affinity.add(request.prefixes, worker.address)
        request.notify(worker.address)

    def _unassign(self, request: QueuedRequest) -> None:
        address, request.worker = request.worker, None
        self._queues[request.model].on_workers.pop(request, None)
        if address is not None:
            self._assigned[address].remove(request)
            self._sequences[address] -= request.sequences
            if not self._assigned[address]:
                del self._assigned[address], self._sequences[address]

    def _queue_full(self, model: str) -> OverloadedError:
        return OverloadedError(f"the workers of {model} are busy and its queue of {self._max_queued} is full")

    def _timed_out(self, request: QueuedRequest, ready: list[WorkerView]) -> GatewayError:
        if not ready:
            return UnavailableError(self.why_unavailable(request.model))
        if not request.moved:
            return OverloadedError(f"no worker of {request.model} had room within {self._queue_seconds:g} s")
        seconds = self._recovery_seconds
        return UnavailableError(f"the request lost its worker, and none could take it within {seconds:g} s")
