"""Each key's limits, counted across the gateways that share a PostgreSQL."""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from petalgate.auth.quota import Quotas, concurrency_error, rate_error
from petalgate.pool.generation import Generation
from petalgate.storage.database import Backend
from petalgate.storage.key_limits import LimitAnswer, LimitReport, report_limits
from petalgate.storage.keys import KeyRecord

_RENEW_SECONDS = 1
# A client may see its reply end on one gateway, and ask another, before the first has reported that end.
_RELEASE_WAIT_SECONDS = (0.02, 0.1, 0.4)

# Whether it was granted, and the answer that said so.
_Decision = asyncio.Future[tuple[bool, LimitAnswer]]


@dataclass
class _KeyState:
    key: KeyRecord
    # Those that wait for the next report.
    requests: list[_Decision] = field(default_factory=list)
    generations: list[_Decision] = field(default_factory=list)
    # Generations that were granted and are not open yet.
    reserved: int = 0
    # The open requests that the database counts for this gateway.
    leased: int = 0
    spent_tokens: int = 0
    reported_tokens: int = 0
    running_elsewhere: int = 0


class SharedQuotas(Quotas):
    """Asks the database before it lets in a request of a key with limits. Called on the event loop.

    One report is under way at a time, and the next carries all that came meanwhile, so a busy gateway needs far
    fewer round trips than it has requests. A key without limits needs none.
    """

    def __init__(self, database: Backend) -> None:
        super().__init__()
        self._database = database
        self._gateway_id = secrets.token_hex(8)
        self._states: dict[str, _KeyState] = {}
        # The digests that the next report covers.
        self._changed: set[str] = set()
        self._reporting: asyncio.Task[None] | None = None

    async def take_request(self, key: KeyRecord) -> None:
        if limit := key.requests_per_minute:
            granted, answer = await self._ask(self._touch(key).requests)
            if not granted:
                raise rate_error(answer.request_level, limit, "requests")

    @contextlib.asynccontextmanager
    async def reserve(self, key: KeyRecord) -> AsyncIterator[None]:
        if not _counts_generations(key := self._current(key)):
            yield
            return
        for wait_seconds in (*_RELEASE_WAIT_SECONDS, None):
            state = self._touch(key)
            decision = self._ask(state.generations)
            try:
                granted, answer = await decision
                if granted:
                    yield
                    return
            finally:
                # Also if the caller was cancelled just as the answer came.
                if decision.done() and not (decision.cancelled() or decision.exception()):
                    self._end_reservation(state, granted=decision.result()[0])
            if wait_seconds is None or not answer.open_elsewhere:
                raise concurrency_error(key)
            await asyncio.sleep(wait_seconds)

    def open(self, key: KeyRecord, generation: Generation) -> None:
        super().open(key := self._current(key), generation)
        # A generation that had no reservation counts too.
        if _counts_generations(key) and not ((state := self._states.get(key.digest)) and state.reserved):
            self._touch(key)

    def start(self, key: KeyRecord, generation: Generation, now: float) -> None:
        super().start(key := self._current(key), generation, now)
        # The next renewal is soon enough for a prompt that hardly counts.
        if key.tokens_per_minute and self._running_tokens(key) > key.tokens_per_minute / 100:
            self._touch(key)

    def close(self, key: KeyRecord, generation: Generation, now: float, *, count_usage: bool = True) -> None:
        super().close(key, generation, now, count_usage=count_usage)
        # A lease may be left from before the key's limits were removed.
        if _counts_generations(self._current(key)) or (
            (state := self._states.get(key.digest)) and state.leased
        ):
            self._touch(key)

    def spend_tokens(self, key: KeyRecord, tokens: int, now: float) -> None:
        super().spend_tokens(key, tokens, now)
        if self._current(key).tokens_per_minute:
            self._touch(key).spent_tokens += tokens

    async def run(self) -> None:
        """Renews the leases of open requests, and repeats what a failed report left unsaid."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            self._changed.update(digest for digest in self._states if self._open[digest])
            self._report_soon()

    async def flush(self) -> None:
        self._report_soon()
        if self._reporting:
            await asyncio.shield(self._reporting)

    def _tokens_in_use(self, key: KeyRecord, now: float) -> float:
        state = self._states.get(key.digest)
        return super()._tokens_in_use(key, now) + (state.running_elsewhere if state else 0)

    def _ask(self, waiting: list[_Decision]) -> _Decision:
        waiting.append(asyncio.get_running_loop().create_future())
        return waiting[-1]

    def _end_reservation(self, state: _KeyState, *, granted: bool) -> None:
        state.reserved -= granted
        # The database counts a place that was not taken after all.
        if len(self._open[state.key.digest]) + state.reserved < state.leased:
            self._touch(state.key)

    def _touch(self, key: KeyRecord) -> _KeyState:
        state = self._states.setdefault(key.digest, _KeyState(key))
        state.key = key
        self._changed.add(key.digest)
        self._report_soon()
        return state

    def _report_soon(self) -> None:
        if self._changed and (self._reporting is None or self._reporting.done()):
            self._reporting = asyncio.create_task(self._report_changes())

    async def _report_changes(self) -> None:
        while self._changed:
            states, self._changed = [self._states[digest] for digest in self._changed], set()
            reports = [self._report_of(state) for state in states]
            try:
                answers = await report_limits(self._database, self._gateway_id, reports)
            # Whatever it is, those who wait must hear of it.
            except Exception as error:
                self._changed.update(report.digest for report in reports)
                for state in (self._states[digest] for digest in self._changed):
                    for decision in (*state.requests, *state.generations):
                        if not decision.done():
                            decision.set_exception(copy.copy(error))
                    state.requests, state.generations = [], []
                return
            for state, report in zip(states, reports, strict=True):
                self._apply(state, report, answers[report.digest])

    def _report_of(self, state: _KeyState) -> LimitReport:
        key = self._current(state.key)
        return LimitReport(
            key.digest,
            key.requests_per_minute,
            key.tokens_per_minute,
            key.max_concurrent,
            new_requests=len(state.requests),
            new_generations=len(state.generations),
            open_requests=len(self._open[key.digest]) + state.reserved,
            running_tokens=self._running_tokens(key) if key.tokens_per_minute else 0,
            spent_tokens=state.spent_tokens,
            reported_tokens=state.reported_tokens,
        )

    def _apply(self, state: _KeyState, report: LimitReport, answer: LimitAnswer) -> None:
        state.reported_tokens, state.running_elsewhere = report.spent_tokens, answer.running_elsewhere
        state.leased = report.open_requests + answer.granted_generations
        bucket = self._tokens[report.digest]
        bucket.amount = answer.token_level + state.spent_tokens - report.spent_tokens
        bucket.updated_at = time.monotonic()
        _decide(state.requests, report.new_requests, answer.granted_requests, answer)
        reserved = _decide(state.generations, report.new_generations, answer.granted_generations, answer)
        state.reserved += reserved
        if reserved < answer.granted_generations:
            self._changed.add(report.digest)


def _counts_generations(key: KeyRecord) -> bool:
    return bool(key.max_concurrent or key.tokens_per_minute)


def _decide(waiting: list[_Decision], asked: int, granted: int, answer: LimitAnswer) -> int:
    """Answers the first `asked`, in order. Returns how many of them were let in."""
    present = [decision for decision in waiting[:asked] if not decision.cancelled()]
    del waiting[:asked]
    for index, decision in enumerate(present):
        decision.set_result((index < granted, answer))
    return min(granted, len(present))
