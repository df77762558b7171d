"""What each key may still do, and what it has used. No I/O; the caller gives the time."""

import math
from dataclasses import dataclass, field
from typing import Protocol

from petalgate.access.keys import Key, Usage
from petalgate.pool.errors import OverloadedError

_MINUTE = 60


class Consumer(Protocol):
    prompt_tokens: int

    @property
    def usage(self) -> tuple[int, int]:
        """Prompt and reply tokens so far."""


@dataclass
class _Debt:
    """What was spent lately. It drains at the limit's rate, so a minute's worth may come in one burst."""

    amount: float = 0
    at: float = 0

    def settle(self, per_minute: int, now: float) -> float:
        self.amount, self.at = max(self.amount - (now - self.at) * per_minute / _MINUTE, 0), now
        return self.amount


@dataclass
class _Account:
    requests: _Debt = field(default_factory=_Debt)
    tokens: _Debt = field(default_factory=_Debt)
    running: set[Consumer] = field(default_factory=set)
    # Those of them that have left the queue.
    started: set[Consumer] = field(default_factory=set)


class Quotas:
    def __init__(self) -> None:
        # By digest, since it was last taken away to be stored.
        self.unsaved: dict[str, Usage] = {}
        self._accounts: dict[str, _Account] = {}

    def count_request(self, key: Key, now: float) -> None:
        if limit := key.requests_per_minute:
            debt = self._account(key).requests
            _require_room(debt.settle(limit, now), limit, "requests")
            debt.amount += 1

    def admit(self, key: Key, now: float) -> None:
        account = self._account(key)
        if key.max_concurrent and len(account.running) >= key.max_concurrent:
            raise OverloadedError(f"this key may have {key.max_concurrent} requests running at once")
        self._require_tokens(key, now)

    def start(self, key: Key, consumer: Consumer, now: float) -> None:
        """Looks again as a request leaves the queue, since a whole burst is admitted before any of it has cost."""
        self._require_tokens(key, now)
        self._account(key).started.add(consumer)

    def open(self, key: Key, consumer: Consumer) -> None:
        self._account(key).running.add(consumer)

    def close(self, key: Key, consumer: Consumer, now: float) -> None:
        account = self._account(key)
        account.running.remove(consumer)
        account.started.discard(consumer)
        if key.tokens_per_minute:
            account.tokens.amount = account.tokens.settle(key.tokens_per_minute, now) + sum(consumer.usage)
        if any(consumer.usage):
            self.note(key.digest, Usage(1, *consumer.usage))

    def note(self, digest: str, usage: Usage) -> None:
        self.unsaved[digest] = Usage(*map(sum, zip(self.unsaved.get(digest, Usage()), usage, strict=True)))

    def _require_tokens(self, key: Key, now: float) -> None:
        """A reply's length is not known beforehand, so those that run may overshoot; later ones wait it out."""
        if limit := key.tokens_per_minute:
            account = self._account(key)
            running = sum(consumer.prompt_tokens + consumer.usage[1] for consumer in account.started)
            _require_room(account.tokens.settle(limit, now) + running, limit, "tokens")

    def _account(self, key: Key) -> _Account:
        return self._accounts.setdefault(key.digest, _Account())


def _require_room(spent: float, per_minute: int, unit: str) -> None:
    if (excess := spent + 1 - per_minute) > 0:
        seconds = math.ceil(excess * _MINUTE / per_minute)
        error = OverloadedError(f"this key may use {per_minute} {unit} per minute; try again in {seconds} s")
        error.retry_seconds = seconds
        raise error
