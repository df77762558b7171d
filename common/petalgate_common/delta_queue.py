"""The queue between a running request and its reader, in the worker and again in the gateway."""

import abc
import asyncio
from collections.abc import AsyncIterator
from typing import Generic, Protocol, Self, TypeVar


class _Delta(Protocol):
    choice: int

    def merge(self, later: Self) -> None: ...


_D = TypeVar("_D", bound=_Delta)


class DeltaQueue(abc.ABC, Generic[_D]):
    """Merges each choice's unread deltas, so a slow reader holds up no writer and costs only its reply's memory.

    The writer and one reader, which iterates over it, share an event loop.
    """

    def __init__(self) -> None:
        self._pending: dict[int, _D] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    @abc.abstractmethod
    def finished(self) -> bool: ...

    def publish(self, delta: _D) -> None:
        if (unread := self._pending.setdefault(delta.choice, delta)) is not delta:
            unread.merge(delta)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """The reader gets the error after the deltas that came before it."""
        self._error = self._error or error
        self._changed.set()

    async def readable(self) -> bool:
        """Waits for a delta, and takes none, so it may be cancelled. False once all have been read."""
        while not self._pending and not self.finished:
            await self._wait_for_change()
        return bool(self._pending)

    async def __aiter__(self) -> AsyncIterator[list[_D]]:
        while await self.readable():
            yield self._take()

    def _take(self) -> list[_D]:
        deltas, self._pending = list(self._pending.values()), {}
        return deltas

    async def _wait_for_change(self) -> None:
        if self._error:
            raise self._error
        await self._changed.wait()
        self._changed.clear()
