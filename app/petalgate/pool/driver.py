"""Takes one tokenized request through the queue and from worker to worker, until it ends."""

import asyncio
import contextlib
import copy
import logging
import time

from petalgate.pool.dispatcher import Dispatcher
from petalgate.pool.errors import GatewayError, GenerationFailedError
from petalgate.pool.event_log import EventLog
from petalgate.pool.generation import Generation
from petalgate.pool.metrics import GatewayMetrics, GenerationMetrics
from petalgate.pool.prefix_affinity import prefix_keys
from petalgate.pool.registry import WorkerRegistry
from petalgate.pool.rpc_errors import WorkerLostError, translate_errors
from petalgate.pool.timeline import GenerationTimeline
from petalgate.pool.worker_client import WorkerClient
from petalgate_proto.v1 import worker_pb2 as pb

_log = logging.getLogger(__name__)

# After this many tokens from one worker, the request no longer counts as a cause of crashes.
_CRASH_RESET_TOKENS = 16
# A request's load is estimated again after this many tokens.
_RECOUNT_TOKENS = 16


class _WithdrawnError(Exception):
    """The dispatcher has taken a request back from the worker on which it waited."""


class GenerationDriver:
    """Owns a generation's entry in the dispatcher and its call to a worker. `WorkerPool` runs and closes it."""

    def __init__(
        self, generation: Generation, dispatcher: Dispatcher, metrics: GatewayMetrics, admitted_as: str
    ) -> None:
        """Raises if the queue has no room for a request of the owner `admitted_as`."""
        self._generation = generation
        self._dispatcher = dispatcher
        self._gateway_metrics = metrics
        # A worker's address, or why there will be none.
        self._answers = asyncio.Queue[str | GatewayError](1)
        self._call: asyncio.Future[None] | None = None
        self._queued_at = 0.0
        self._started = False
        self.queued = dispatcher.open(generation.model, generation.request.choices, self._notify, admitted_as)
        self.queued.owner = generation.request.owner
        self.queued.prompt_fingerprint = generation.prompt_fingerprint
        self._metrics = GenerationMetrics(metrics, generation)
        if generation.stats.held:
            generation.stats.hold()
        else:
            metrics.history.open(generation.stats, generation.trace_context)
        self._timeline = GenerationTimeline(generation.stats, tokenizing=not generation.prompts)

    async def run(self, registry: WorkerRegistry, event_log: EventLog) -> None:
        generation, queued = self._generation, self.queued
        queued.prefixes = prefix_keys(generation.prompts[0], queued.owner)
        self._queued_at, resumed = time.monotonic(), queued.moved
        while not generation.finished:
            self._timeline.enter_queue()
            queued.outstanding_tokens = generation.prompt_tokens + generation.likely_reply_tokens()
            queued.context_length = generation.context_length_needed()
            if self._answers.empty():
                self._dispatcher.enqueue(queued, time.monotonic())
            if self._answers.empty():
                generation.mark_queued()
            if isinstance(address := await self._answers.get(), GatewayError):
                raise address
            # The address can leave the registry between the assignment and now.
            if not (client := registry.clients.get(address)) or not client.state:
                continue
            try:
                # One that has started before waits on the worker for as long as it takes.
                with contextlib.suppress(_WithdrawnError):
                    await self._stream(client, client.state, report_queued=not (self._started or resumed))
            except WorkerLostError as loss:
                _log.info("moving the request from worker %s: %s", address, loss)
                self._gateway_metrics.moves.labels(queued.model).inc()
                event_log.moved[address] += 1

    def close(self, *, failed: bool) -> None:
        self._dispatcher.close(self.queued, time.monotonic())
        self._metrics.stop(failed=failed)
        self._timeline.end_phase()
        self._generation.stats.release()

    def _notify(self, answer: str | GatewayError) -> None:
        self._answers.put_nowait(answer)
        if self._call and not self._call.done():
            self._call.set_exception(_WithdrawnError())

    async def _stream(self, client: WorkerClient, state: pb.WorkerState, *, report_queued: bool) -> None:
        generation, queued = self._generation, self.queued
        tokens = counted = 0
        admitted = False

        def on_response(response: pb.GenerateResponse) -> None:
            nonlocal tokens, counted, admitted
            if response.queued:
                self._on_queued()
                return
            if not admitted:
                admitted = True
                self._on_admitted(state.fingerprint)
            if response.HasField("timing"):
                # A copy, since a part of a message keeps all of it in memory.
                self._timeline.timing = copy.copy(response.timing)
            self._metrics.record_response(brought := generation.record(response))
            tokens += brought
            if tokens > counted:
                counted += _RECOUNT_TOKENS
                queued.outstanding_tokens = generation.likely_reply_tokens()
            if tokens >= _CRASH_RESET_TOKENS:
                queued.crash_count = 0
            if 0 < generation.unfinished_choices < queued.sequences:
                self._dispatcher.set_sequences(queued, generation.unfinished_choices, time.monotonic())

        message = generation.message(queued.fingerprint or "", state.window)
        message.report_queued, message.report_prefill = report_queued, True
        try:
            with self._timeline.attempt(client.address, message):
                self._call = client.generate(message, on_response)
                with translate_errors(client, self._call):
                    await self._call
        except WorkerLostError as loss:
            # A worker that produced tokens first may well have crashed for another reason, and one on which the
            # request only waited certainly has.
            if queued.moved:
                queued.crash_count += loss.crashed * (0.5 if tokens else 1)
            raise
        if not generation.finished:
            raise GenerationFailedError("the worker ended the reply before it was complete")

    def _on_queued(self) -> None:
        self._dispatcher.mark_queued(self.queued, time.monotonic())
        # A request that found the queue full has no worker now, and must not be acknowledged first.
        if self.queued.worker:
            self._generation.mark_queued()

    def _on_admitted(self, fingerprint: str) -> None:
        self._timeline.end_phase()
        self._generation.fingerprint = fingerprint
        self._dispatcher.mark_started(self.queued, fingerprint)
        if not self._started:
            self._generation.on_start()
            self._started = True
            waited = time.monotonic() - self._queued_at
            self._gateway_metrics.queue_wait.labels(self.queued.model).observe(waited)
