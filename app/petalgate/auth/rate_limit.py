"""Lets each key count tokens or compile schemas for one call at a time, since that bypasses the dispatcher's queue."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from petalgate.pool.errors import OverloadedError

_MAX_WAITING = 256


class TokenizerLimiter:
    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._waiting: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def acquire(self, owner: str, wait_seconds: float | None = None) -> AsyncIterator[None]:
        if self._waiting[owner] >= _MAX_WAITING:
            raise OverloadedError(f"{_MAX_WAITING} calls of this key already wait for the tokenizer")
        self._waiting[owner] += 1
        try:
            try:
                await asyncio.wait_for(self._locks[owner].acquire(), wait_seconds)
            except TimeoutError:
                message = f"this key's earlier calls took over {wait_seconds:g} s (--queue-timeout)"
                raise OverloadedError(message) from None
            try:
                yield
            finally:
                self._locks[owner].release()
        finally:
            self._waiting[owner] -= 1
