"""Rate limits and usage counts for each key."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass

from petalgate.pool.errors import OverloadedError
from petalgate.pool.generation import Generation
from petalgate.storage.daily_usage import utc_today
from petalgate.storage.keys import KeyRecord, KeyUsage

_MINUTE = 60


@dataclass
class _LeakyBucket:
    """What was spent lately. It drains at the limit's rate, so a minute's worth may come in one burst."""

    amount: float = 0
    updated_at: float = 0

    def level(self, per_minute: int, now: float) -> float:
        drained = (now - self.updated_at) * per_minute / _MINUTE
        self.amount, self.updated_at = max(self.amount - drained, 0), now
        return self.amount


class Quotas:
    """Enforces each key's limits on one gateway. Called on the event loop; it does no I/O.

    The async methods are where `SharedQuotas` asks its database.
    """

    def __init__(self) -> None:
        # The usage that `Authenticator.save_usage` has yet to store, by key digest, day and model.
        self.unsaved_daily: dict[tuple[str, str, str], KeyUsage] = {}
        # All of these are by key digest. This is that same usage.
        self.unsaved: dict[str, KeyUsage] = {}
        self._latest: dict[str, KeyRecord] = {}
        self._requests = defaultdict[str, _LeakyBucket](_LeakyBucket)
        self._tokens = defaultdict[str, _LeakyBucket](_LeakyBucket)
        self._open = defaultdict[str, set[Generation]](set)
        # The open generations that have left the queue.
        self._started = defaultdict[str, set[Generation]](set)

    def note_limits(self, key: KeyRecord) -> None:
        """Takes a key that was just read. Its limits then also hold for requests that began with an older record."""
        known, self._latest[key.digest] = self._latest.get(key.digest, key), key
        # What was spent under a higher limit could take hours to drain at a lower one.
        if known.requests_per_minute != key.requests_per_minute:
            self._requests.pop(key.digest, None)
        if known.tokens_per_minute != key.tokens_per_minute:
            self._tokens.pop(key.digest, None)

    async def take_request(self, key: KeyRecord) -> None:
        self.count_request(key, time.monotonic())

    @contextlib.asynccontextmanager
    async def reserve(self, key: KeyRecord) -> AsyncIterator[None]:
        """Holds a place for one generation, for a caller that will `admit` and `open` it inside."""
        yield

    async def run(self) -> None:
        """Runs for as long as the gateway does."""
        await asyncio.Event().wait()

    async def flush(self) -> None:
        """Tells other gateways what they have not heard yet. This one has none."""

    def count_request(self, key: KeyRecord, now: float) -> None:
        if limit := key.requests_per_minute:
            _require_room(self._requests[key.digest].level(limit, now), limit, "requests")
            self._requests[key.digest].amount += 1

    def admit(self, key: KeyRecord, now: float) -> None:
        key = self._current(key)
        if key.max_concurrent and len(self._open[key.digest]) >= key.max_concurrent:
            raise concurrency_error(key)
        self._require_tokens(key, now)

    def open(self, key: KeyRecord, generation: Generation) -> None:
        self._open[key.digest].add(generation)

    def start(self, key: KeyRecord, generation: Generation, now: float) -> None:
        """Checks again as a request leaves the queue, since a burst is admitted before it has used any token."""
        self._require_tokens(self._current(key), now)
        self._started[key.digest].add(generation)

    def close(self, key: KeyRecord, generation: Generation, now: float, *, count_usage: bool = True) -> None:
        self._open[key.digest].remove(generation)
        self._started[key.digest].discard(generation)
        self.spend_tokens(key, sum(generation.usage), now)
        if count_usage and any(generation.usage):
            usage = KeyUsage(1, *generation.usage)
            self.add_usage(key.digest, usage)
            # The first release took any object that has `usage`.
            if model := getattr(generation, "model", ""):
                group = (key.digest, utc_today(), model)
                self.unsaved_daily[group] = self.unsaved_daily.get(group, KeyUsage()).plus(usage)

    def spend_tokens(self, key: KeyRecord, tokens: int, now: float) -> None:
        if limit := self._current(key).tokens_per_minute:
            bucket = self._tokens[key.digest]
            bucket.amount = bucket.level(limit, now) + tokens

    def add_usage(self, digest: str, usage: KeyUsage) -> None:
        self.unsaved[digest] = self.unsaved.get(digest, KeyUsage()).plus(usage)

    def _current(self, key: KeyRecord) -> KeyRecord:
        return self._latest.get(key.digest, key)

    def _require_tokens(self, key: KeyRecord, now: float) -> None:
        """A reply's length is not known beforehand, so running ones may overshoot, and later ones wait longer."""
        if limit := key.tokens_per_minute:
            _require_room(self._tokens_in_use(key, now), limit, "tokens")

    def _tokens_in_use(self, key: KeyRecord, now: float) -> float:
        return self._tokens[key.digest].level(key.tokens_per_minute or 0, now) + self._running_tokens(key)

    def _running_tokens(self, key: KeyRecord) -> int:
        return sum(other.prompt_tokens + other.usage[1] for other in self._started[key.digest])


def concurrency_error(key: KeyRecord) -> OverloadedError:
    return OverloadedError(f"this key may have {key.max_concurrent} requests running at once")


def rate_error(spent: float, per_minute: int, unit: str) -> OverloadedError:
    seconds = math.ceil((spent + 1 - per_minute) * _MINUTE / per_minute)
    error = OverloadedError(f"this key may use {per_minute} {unit} per minute; try again in {seconds} s")
    error.retry_seconds = seconds
    return error


def _require_room(spent: float, per_minute: int, unit: str) -> None:
    if spent + 1 > per_minute:
        raise rate_error(spent, per_minute, unit)
