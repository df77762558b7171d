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
    async def acquire(self, owner: str) -> AsyncIterator[None]:
        if self._waiting[owner] >= _MAX_WAITING:
            raise OverloadedError(f"{_MAX_WAITING} calls of this key already wait for the tokenizer")
        self._waiting[owner] += 1
        try:
            async with self._locks[owner]:
                yield
        finally:
            self._waiting[owner] -= 1
