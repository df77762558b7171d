"""Tells a call's gateway, and its trace, where its time has gone."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping

from petalgate_common.tracing.tracer import open_span
from petalgate_common.tracing.worker_spans import add_worker_spans
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.timing import HopTotals

_REPORT_SECONDS = 1


class TimingReporter:
    """Owns the span of one `Generate` call, which `close` ends."""

    def __init__(self, generation: Generation, started: float, trace_context: Mapping[str, str]) -> None:
        self._generation = generation
        self._started = started
        self._span = open_span("generate", started, dict(trace_context)) if trace_context else None
        self._due = 0.0

    async def report_prefill(self, send: Callable[[pb.GenerateResponse], Awaitable[None]]) -> None:
        """Returns once there is a delta to read. A client that gives up before then is the one most asked about."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await self._generation.readable()
                    return
            await send(pb.GenerateResponse(timing=self._timing(time.monotonic())))

    def add_to(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        # Only the last response has a usage.
        if (now := time.monotonic()) >= self._due or response.HasField("usage"):
            self._due = now + _REPORT_SECONDS
            response.timing.CopyFrom(self._timing(now))
        return response

    def close(self) -> None:
        if self._span:
            timing = self._timing(now := time.monotonic())
            add_worker_spans(self._span, self._started, timing)
            finished = self._generation.finished
            self._span.end(now, {"petalgate.node_moves": timing.reroutes, "petalgate.finished": finished})

    def _timing(self, now: float) -> pb.Timing:
        times = self._generation.timing
        return pb.Timing(
            seconds=now - self._started,
            admitted_seconds=times.admitted_at and times.admitted_at - self._started,
            first_token_seconds=times.first_token_at and times.first_token_at - self._started,
            prefill=_hop_times(times.prefill),
            decode=_hop_times(times.decode),
            reroutes=max(sequence.reroutes for sequence in self._generation.sequences),
            traced=self._span is not None,
        )


def _hop_times(totals: HopTotals) -> list[pb.HopTime]:
    return [
        pb.HopTime(
            peer_id=peer_id,
            blocks=pb.BlockRange(start=blocks.start, end=blocks.stop),
            steps=total.steps,
            seconds=total.seconds,
        )
        for (peer_id, blocks), total in totals.items()
        if total.steps
    ]
