"""What is measured of one request, from its arrival until the last work on it has ended."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from petalgate_proto.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from petalgate_common.tracing.sdk import Span

_MAX_HOPS = 256


@dataclass(eq=False)
class RequestStats:
    """Whoever works on the request holds it: the HTTP handler, the pool's task, and a stored response's run.

    The last `release` calls `on_end`, so a request that outlives its connection is still logged only once.
    All of it is on the event loop, and its times are monotonic.
    """

    id: str = ""
    method: str = "POST"
    route: str = ""
    status: int = 200
    key: str | None = None
    model: str | None = None
    # `code` or `code: detail`. It must hold none of the client's text.
    reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    queue_seconds: float | None = None
    first_token_at: float | None = None
    tokens_per_second: float | None = None
    worker_moves: int = 0
    node_moves: int = 0
    # Steps and seconds, by the node's peer id and the hop's first and end block.
    hops: dict[tuple[str, int, int], tuple[int, float]] = field(default_factory=dict)
    span: "Span | None" = None
    started: float = field(default_factory=time.monotonic)
    on_end: Callable[["RequestStats"], None] | None = None
    _holders: int = 0

    @property
    def held(self) -> bool:
        return bool(self._holders)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders and self.on_end:
            on_end, self.on_end = self.on_end, None
            on_end(self)

    def fail(self, reason: str) -> None:
        """The first reason stays, since the later ones follow from it."""
        self.reason = self.reason or reason

    def add_timing(self, timing: pb.Timing) -> None:
        """Takes the last that one worker reported."""
        self.node_moves += timing.reroutes
        for hop in (*timing.prefill, *timing.decode):
            key = hop.peer_id, hop.blocks.start, hop.blocks.end
            if key in self.hops or len(self.hops) < _MAX_HOPS:
                steps, seconds = self.hops.get(key, (0, 0.0))
                self.hops[key] = steps + hop.steps, seconds + hop.seconds


# Of the HTTP request that this task works for.
REQUEST_STATS: ContextVar[RequestStats | None] = ContextVar("request_stats", default=None)


def current_stats() -> RequestStats:
    """New ones outside a request, and in a task that has outlived the request that started it."""
    stats = REQUEST_STATS.get()
    return stats if stats and stats.held else RequestStats()
