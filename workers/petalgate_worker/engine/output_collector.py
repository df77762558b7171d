"""What a sequence sees of its request."""

from petalgate_common.delta_queue import DeltaQueue
from petalgate_worker.engine.request import Delta, Request
from petalgate_worker.engine.timing import RequestTiming


class RequestOutputCollector(DeltaQueue[Delta]):
    """Sequences publish their deltas here, and the request's gRPC handler reads them."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
        self.timing = RequestTiming()
        # None until the scheduler has seen the request; then whether none of its sequences has been admitted.
        self._queued: bool | None = None

    def set_queued(self, queued: bool) -> None:
        self._queued = queued
        self._changed.set()

    async def must_wait(self) -> bool:
        """Whether the scheduler found no room for the request when it first saw it."""
        while self._queued is None and not self.finished:
            await self._wait_for_change()
        return bool(self._queued)

    async def admitted(self) -> None:
        while self._queued is not False and not self.finished:
            await self._wait_for_change()
