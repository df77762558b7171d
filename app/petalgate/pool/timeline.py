"""Times a generation's way through the gateway: tokenizing, the queue, and each attempt on a worker."""

import contextlib
import time
from collections.abc import Iterator

from petalgate.pool.request_stats import RequestStats
from petalgate.pool.rpc_errors import WorkerLostError
from petalgate_common.tracing.worker_spans import add_worker_spans
from petalgate_proto.v1 import worker_pb2 as pb

# Later attempts and waits are counted, but get no spans.
_MAX_SPANS = 64


class GenerationTimeline:
    """`GenerationDriver` calls it at each turn of the way. It adds to the request's stats and trace."""

    def __init__(self, stats: RequestStats, *, tokenizing: bool) -> None:
        # The latest that the current attempt's worker has reported.
        self.timing: pb.Timing | None = None
        self._stats = stats
        self._phase = "tokenize" if tokenizing else ""
        self._phase_started = time.monotonic()
        self._spans = 0

    def enter_queue(self) -> None:
        """The wait lasts until a worker admits the request, so it covers the wait on a full worker too."""
        if self._phase != "queue":
            self.end_phase()
            self._phase, self._phase_started = "queue", time.monotonic()

    def end_phase(self) -> None:
        stats, now = self._stats, time.monotonic()
        if self._phase == "queue":
            stats.queue_seconds = (stats.queue_seconds or 0) + now - self._phase_started
        if self._phase and stats.span and self._take_span():
            stats.span.child(self._phase, self._phase_started).end(now)
        self._phase = ""

    @contextlib.contextmanager
    def attempt(self, address: str, message: pb.GenerateRequest) -> Iterator[None]:
        """Around one call to a worker. It gives `message` the context of the call's span."""
        stats, started, error = self._stats, time.monotonic(), None
        span = stats.span and self._take_span() and stats.span.child("attempt", started, remote_call=True)
        message.trace_context.clear()
        if span:
            message.trace_context.update(span.trace_context())
        try:
            yield
        except WorkerLostError:
            stats.worker_moves += 1
            error = "the worker was lost"
            raise
        finally:
            timing, self.timing = self.timing, None
            if timing:
                stats.add_timing(timing)
            if span:
                if timing and not timing.traced:
                    add_worker_spans(span, started, timing)
                span.end(time.monotonic(), {"petalgate.worker": address}, error)

    def _take_span(self) -> bool:
        self._spans += 1
        return self._spans <= _MAX_SPANS
