"""Admission control, the queue of each model, and the choice of worker."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from petalgate.pool import errors
from petalgate.pool.errors import GatewayError, OverloadedError, UnavailableError

# A request fails once this many workers in a row have crashed on it. After one fewer, `_eligible` isolates it.
MAX_CRASHES = 3
_PREFIX_CHUNK_TOKENS = 32
_MAX_PREFIX_CHUNKS = 256
_MAX_PREFIXES = 2**16
# A cached token saves more than a queued one costs, since decoding is batched.
_CACHED_TOKEN_WEIGHT = 2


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


@dataclass(eq=False)
class QueuedRequest:
    """A request from arrival to end: tokenizing, waiting, assigned, and waiting again if its worker is lost."""

    model: str
    sequences: int
    # Called once for each `enqueue`, with the assigned worker's address or with why there will be none.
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

    @property
    def moved(self) -> bool:
        """For a waiting request: whether it has had a worker before."""
        return self.fingerprint is not None


@dataclass
class _ModelQueue:
    requests: set[QueuedRequest] = field(default_factory=set)
    waiting: list[QueuedRequest] = field(default_factory=list)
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


def prefix_keys(token_ids: Sequence[int], owner: str = "") -> list[int]:
    """A key for each of the prompt's prefixes of whole chunks, shortest first."""
    keys = [hash(owner)]
    for end in range(_PREFIX_CHUNK_TOKENS, len(token_ids) + 1, _PREFIX_CHUNK_TOKENS)[:_MAX_PREFIX_CHUNKS]:
        keys.append(hash((keys[-1], *token_ids[end - _PREFIX_CHUNK_TOKENS : end])))
    return keys[1:]


class Dispatcher:
    """Admits requests, queues them fairly among owners, and assigns each to a worker with room.

    It owns the queues and the count of each worker's sequences. `WorkerPool` calls it on the gateway's event
    loop, keeps `workers` current and gives the time; it does no I/O.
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
        self._prefix_workers: OrderedDict[int, str] = OrderedDict()

    @property
    def queued(self) -> int:
        return sum(len(queue.waiting) for queue in self._queues.values())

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
        """Admits a request before its prompt is tokenized, or raises. The caller must `close` it."""
        if not (ready := self.ready(model)):
            raise UnavailableError(self.why_unavailable(model))
        queue = self._queues.setdefault(model, _ModelQueue())
        assigned = sum(len(self._assigned.get(w.address, ())) for w in self.workers_of(model))
        free = sum(max(worker.max_active - self._sequences[worker.address], 0) for worker in ready)
        if len(queue.requests) - assigned >= free + self._max_queued:
            # An owner with fewer waiting requests than another gets in, and `enqueue` evicts one of the other's.
            counts = Counter(request.owner for request in queue.requests if not request.worker)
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
        request._deadline = now + (self._recovery_seconds if moved else self._queue_seconds)
        position = sum(other.moved for other in queue.waiting) if moved else len(queue.waiting)
        queue.waiting.insert(position, request)
        self.dispatch(now)
        new = [other for other in queue.waiting if not other.moved]
        if not moved and request.worker is None and len(new) > self._max_queued:
            # The newest request of the owner with the most is evicted.
            counts = Counter(other.owner for other in new)
            evicted = max(new, key=lambda other: (counts[other.owner], other is request, other._deadline))
            queue.waiting.remove(evicted)
            evicted.notify(self._queue_full(request.model))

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
            # Once a request waits for room, later ones must not take it, or a large request would starve.
            blocked = False
            owners = len({request.owner for request in queue.requests}) if queue.waiting else 0
            waiting, queue.waiting = queue.in_fair_order(), []
            for request in waiting:
                eligible = [] if blocked and owners == 1 else self._eligible(request, ready, now)
                with_room = [w for w in eligible if not blocked and self._has_room(w, request)]
                with_room = with_room or [w for w in eligible if self._is_below_share(w, request, owners)]
                if with_room:
                    self._assign(request, self._least_loaded(request, with_room))
                elif now >= request._deadline:
                    request.notify(self._timed_out(request, ready))
                else:
                    queue.waiting.append(request)
                    blocked |= bool(eligible)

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
        return [worker for worker in long_enough if request.fingerprint in (None, worker.fingerprint)]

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
        cached = {self._prefix_workers.get(key): chunks for chunks, key in enumerate(request.prefixes, 1)}

        def cost(worker: WorkerView) -> int:
            outstanding = sum(other.outstanding_tokens for other in self._assigned.get(worker.address, ()))
            return outstanding - _CACHED_TOKEN_WEIGHT * _PREFIX_CHUNK_TOKENS * cached.get(worker.address, 0)

        return min(workers, key=cost) if len(workers) > 1 else workers[0]

    def _assign(self, request: QueuedRequest, worker: WorkerView) -> None:
        request.worker, request.fingerprint = worker.address, worker.fingerprint
        self._assigned.setdefault(worker.address, set()).add(request)
        self._sequences[worker.address] += request.sequences
        self._queues[request.model].last_assigned[request.owner] = next(self._assignment_numbers)
        for key in request.prefixes:
            self._prefix_workers[key] = worker.address
            self._prefix_workers.move_to_end(key)
        while len(self._prefix_workers) > _MAX_PREFIXES:
            self._prefix_workers.popitem(last=False)
        request.notify(worker.address)

    def _unassign(self, request: QueuedRequest) -> None:
        address, request.worker = request.worker, None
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
