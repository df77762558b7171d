"""Runs each request to its end: tokenize, queue, stream, and move it whenever its worker is lost."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message

from petalgate.pool.dispatcher import MAX_CRASHES, Dispatcher, QueuedRequest, prefix_keys
from petalgate.pool.errors import GatewayError, GenerationFailedError, TooLongError, UnavailableError
from petalgate.pool.event_log import EventLog
from petalgate.pool.generation import Generation
from petalgate.pool.metrics import GatewayMetrics, GenerationMetrics
from petalgate.pool.registry import WorkerRegistry
from petalgate.pool.request import ChatPrompt, FillInPrompt, GenerationRequest, Prompt
from petalgate.pool.rpc_errors import WorkerLostError, translate_errors
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.async_tasks import race
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.rpc.limits import context_length_error
from petalgate_common.security.tls import grpc_tls
from petalgate_proto.v1 import worker_pb2 as pb

_log = logging.getLogger(__name__)

# After this many tokens from one worker, the request no longer counts as a cause of crashes.
_CRASH_RESET_TOKENS = 16
# A request's load is estimated again after this many tokens.
_RECOUNT_TOKENS = 16
_DEADLINE_CHECK_SECONDS = 0.25
# Workers learn of a lost or a new node at slightly different times.
_INCOMPLETE_GRACE_SECONDS = 1
_UNARY_TIMEOUT_SECONDS = 120
_MIN_LEASE_SECONDS = 10


class _WithdrawnError(Exception):
    """The dispatcher has taken a request back from the worker on which it waited."""


class _Answers(asyncio.Queue[str | GatewayError]):
    """The dispatcher's answers to one request: a worker's address, or why there will be none."""

    call: asyncio.Future[None] | None = None

    def notify(self, answer: str | GatewayError) -> None:
        self.put_nowait(answer)
        if self.call and not self.call.done():
            self.call.set_exception(_WithdrawnError())


class WorkerPool:
    """The routes' one way to the workers. All of it runs on the gateway's event loop.

    It owns the registry of workers, the dispatcher, the metrics, and a task for each generation.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self.draining = False
        self.dispatcher = Dispatcher(settings.max_queued, settings.queue_timeout, settings.recovery_timeout)
        lease_seconds, tls = max(settings.recovery_timeout, _MIN_LEASE_SECONDS), grpc_tls(settings)
        self.registry = WorkerRegistry(settings.worker, lease_seconds, self._update_workers, tls)
        self.metrics = GatewayMetrics()
        self.event_log = EventLog()
        self._recovery_seconds = settings.recovery_timeout
        self._generations: set[Generation] = set()
        self._mixed_models: set[str] = set()

    async def run(self) -> None:
        async def enforce_deadlines() -> None:
            while True:
                await asyncio.sleep(_DEADLINE_CHECK_SECONDS)
                self.dispatcher.dispatch(time.monotonic())
                self.event_log.update(self.registry)

        await race(self.registry.run(), enforce_deadlines(), self._move_from_incomplete_workers())

    def context_length(self, model: str) -> int:
        workers = self.dispatcher.ready(model) or self.dispatcher.workers_of(model)
        return max((worker.context_length for worker in workers), default=0)

    def model_state(self, model: str | None) -> pb.WorkerState:
        """The state of one of the model's workers, for what they all share."""
        model = self.dispatcher.resolve(model)
        states = [self.registry.clients[worker.address].state for worker in self.dispatcher.ready(model)]
        if not (known := [state for state in states if state]):
            raise UnavailableError(self.dispatcher.why_unavailable(model))
        # Any worker may get the request, and a newer one takes what an older one does.
        return min(known, key=lambda state: state.HasField("chat_format"))

    def require_ready(self) -> None:
        """Raises unless some model can be served now."""
        self._refuse_if_draining()
        models = self.dispatcher.models()
        if not any(self.dispatcher.ready(model) for model in models):
            reasons = "; ".join(map(self.dispatcher.why_unavailable, models))
            raise UnavailableError(reasons or "no worker is connected")

    def generate(self, request: GenerationRequest) -> Generation:
        """Raises at once if the queue is full. The caller must close what it gets."""
        self._refuse_if_draining()
        state = self._choose_variant(request)
        generation = Generation(request, state.model, state.defaults)
        generation.prompt_fingerprint = state.prompt_fingerprint
        self._start(generation, request.owner)
        return generation

    def resume(self, generation: Generation) -> None:
        """Takes a restored generation as if it had lost its worker. Raises at once if no worker can have it."""
        self._refuse_if_draining()
        needed, weights = generation.context_length_needed(), generation.fingerprint
        able = [w for w in self.dispatcher.ready(generation.model) if w.reads(generation.prompt_fingerprint)]
        if not (able := [w for w in able if weights in ("", w.fingerprint) and w.context_length >= needed]):
            raise UnavailableError("no ready worker has its weights, tokenizer and context length")
        # It was admitted once, so its owner's other requests do not count against it.
        self._start(generation, generation.request.id).fingerprint = random.choice(able).fingerprint

    def _start(self, generation: Generation, admitted_as: str) -> QueuedRequest:
        request, answers = generation.request, _Answers(1)
        queued = self.dispatcher.open(generation.model, request.choices, answers.notify, admitted_as)
        queued.owner, queued.prompt_fingerprint = request.owner, generation.prompt_fingerprint
        metrics = GenerationMetrics(self.metrics, generation)

        # A callback, since a task that is cancelled before its first step runs no `finally`.
        def release(task: asyncio.Task[None]) -> None:
            self._generations.remove(generation)
            self.dispatcher.close(queued, time.monotonic())
            error = None if task.cancelled() else task.exception()
            metrics.stop(failed=error is not None)
            generation.on_end()
            if isinstance(error, GatewayError):
                generation.fail(error)
            elif not generation.finished:
                if error:
                    _log.error("the request failed", exc_info=error)
                generation.fail(GenerationFailedError("the gateway failed; its log has the cause"))

        self._generations.add(generation)
        generation.task = asyncio.create_task(self._run(generation, queued, answers, metrics))
        generation.task.add_done_callback(release)
        return queued

    def abort_all(self) -> None:
        for generation in self._generations:
            generation.fail(UnavailableError("the gateway shut down before the reply was complete"))
            generation.close()

    async def tokenize(
        self,
        model: str,
        prompts: tuple[Prompt, ...],
        limit: int | None,
        *,
        bare: bool = False,
        prompt_fingerprint: str = "",
    ) -> list[pb.TokenIds]:
        request = pb.TokenizeRequest(max_tokens=limit, bare=bare)
        for prompt in prompts:
            if isinstance(prompt, ChatPrompt):
                request.inputs.add(chat=pb.Chat(**vars(prompt)))
            elif isinstance(prompt, FillInPrompt):
                request.inputs.add(fill_in=pb.FillIn(**vars(prompt)))
            elif isinstance(prompt, str):
                request.inputs.add(text=prompt)
        response = pb.TokenizeResponse()
        if request.inputs:
            response = await self._call_any_worker(model, "Tokenize", request, prompt_fingerprint)
        results = iter(response.results)
        return [pb.TokenIds(token_ids=p) if isinstance(p, tuple) else next(results) for p in prompts]

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        response: pb.DetokenizeResponse = await self._call_any_worker(model, "Detokenize", request)
        return response.text

    def _choose_variant(self, request: GenerationRequest) -> pb.WorkerState:
        """Workers of one model can differ in their template or tokenizer. A request keeps to one kind."""
        first = self.model_state(request.model)
        states = [
            s for w in self.dispatcher.ready(first.model) if (s := self.registry.clients[w.address].state)
        ]
        if first.HasField("chat_format") and isinstance(request.prompts[0], ChatPrompt):
            # Its route has chosen a grammar and a parser by the first one's formats.
            states = [state for state in states if state.chat_format == first.chat_format]
        if len({state.prompt_fingerprint for state in states}) < 2:
            return first
        return random.choice(states)

    async def _add_prompts(self, generation: Generation) -> None:
        request, context_length = generation.request, self.context_length(generation.model)
        tokenized = await self.tokenize(
            generation.model,
            request.prompts,
            context_length,
            prompt_fingerprint=generation.prompt_fingerprint,
        )
        generation.opens_reasoning = tokenized[0].opens_reasoning
        generation.add_stop_tokens(tokenized[0].stop_token_ids)
        for token_ids in (tuple(result.token_ids) for result in tokenized):
            # Clients send a fixed limit whatever the context length, so only the prompt and one token must fit.
            if refusal := context_length_error(
                len(token_ids), 0 if request.max_tokens == 0 else None, context_length
            ):
                raise TooLongError(refusal)
            generation.add_prompt(token_ids, context_length)

    async def _run(
        self, generation: Generation, queued: QueuedRequest, answers: _Answers, metrics: GenerationMetrics
    ) -> None:
        if not generation.prompts:
            await self._add_prompts(generation)
        queued.prefixes = prefix_keys(generation.prompts[0], queued.owner)
        queued_at, started, resumed = time.monotonic(), False, queued.moved

        def on_admitted() -> None:
            nonlocal started
            if not started:
                generation.on_start()
                started = True
                self.metrics.queue_wait.labels(queued.model).observe(time.monotonic() - queued_at)

        while not generation.finished:
            queued.outstanding_tokens = generation.prompt_tokens + generation.likely_reply_tokens()
            queued.context_length = generation.context_length_needed()
            if answers.empty():
                self.dispatcher.enqueue(queued, time.monotonic())
            if answers.empty():
                generation.mark_queued()
            if isinstance(address := await answers.get(), GatewayError):
                raise address
            with contextlib.suppress(_WithdrawnError):
                await self._stream(
                    address, generation, queued, answers, metrics, on_admitted, started=started or resumed
                )

    async def _stream(
        self,
        address: str,
        generation: Generation,
        queued: QueuedRequest,
        answers: _Answers,
        metrics: GenerationMetrics,
        on_admitted: Callable[[], None],
        *,
        started: bool,
    ) -> None:
        """Returns when the generation is finished, or must move."""
        # The address can leave the registry between the assignment and now.
        if not (client := self.registry.clients.get(address)) or not (state := client.state):
            return
        tokens = counted = 0
        admitted = False

        def on_response(response: pb.GenerateResponse) -> None:
            nonlocal tokens, counted, admitted
            if response.queued:
                generation.mark_queued()
                self.dispatcher.mark_queued(queued, time.monotonic())
                return
            if not admitted:
                admitted, generation.fingerprint = True, state.fingerprint
                self.dispatcher.mark_started(queued, state.fingerprint)
                on_admitted()
            metrics.record_response(brought := generation.record(response))
            tokens += brought
            if tokens > counted:
                counted += _RECOUNT_TOKENS
                queued.outstanding_tokens = generation.likely_reply_tokens()
            if tokens >= _CRASH_RESET_TOKENS:
                queued.crash_count = 0
            if 0 < generation.unfinished_choices < queued.sequences:
                self.dispatcher.set_sequences(queued, generation.unfinished_choices, time.monotonic())

        message = generation.message(queued.fingerprint or "", state.window)
        # One that has started before waits on the worker for as long as it takes.
        message.report_queued = not started and not any(progress.token_ids for progress in message.resume)
        answers.call = call = client.generate(message, on_response)
        try:
            with translate_errors(client, call):
                await call
        except WorkerLostError as loss:
            # A worker that produced tokens first may well have crashed for another reason, and one on which the
            # request only waited certainly has.
            if queued.moved:
                queued.crash_count += loss.crashed * (0.5 if tokens else 1)
            _log.info("moving the request from worker %s: %s", client.address, loss)
            self.metrics.moves.labels(queued.model).inc()
            self.event_log.moved[client.address] += 1
            return
        if not generation.finished:
            raise GenerationFailedError("the worker ended the reply before it was complete")

    async def _call_any_worker(
        self, model: str, method: str, request: Message, prompt_fingerprint: str = ""
    ) -> Any:
        """A unary RPC that any worker of the model can answer, retried if that worker is lost."""
        deadline = time.monotonic() + self._recovery_seconds
        crash_count = 0
        while crash_count < MAX_CRASHES - 1:
            if ready := [w for w in self.dispatcher.ready(model) if w.reads(prompt_fingerprint)]:
                client = self.registry.clients[random.choice(ready).address]
                call = getattr(client.stub, method)(request, timeout=_UNARY_TIMEOUT_SECONDS)
                try:
                    with translate_errors(client, call):
                        return await call
                except WorkerLostError as loss:
                    crash_count += loss.crashed
            elif time.monotonic() < deadline:
                await asyncio.sleep(_DEADLINE_CHECK_SECONDS)
            else:
                raise UnavailableError(self.dispatcher.why_unavailable(model))
        raise GenerationFailedError(f"gave up on the request: {crash_count} workers in a row died on it")

    async def _move_from_incomplete_workers(self) -> None:
        """Moves streams from a worker that cannot reach the nodes that another one can."""
        before: set[WorkerClient] = set()
        while True:
            await asyncio.sleep(_INCOMPLETE_GRACE_SECONDS)
            served = {(w.model, w.fingerprint) for w in self.dispatcher.workers.values() if not w.problem}
            incomplete = [c for c in self.registry.clients.values() if c.phase == "incomplete"]
            now = {c for c in incomplete if c.state and (c.state.model, c.state.fingerprint) in served}
            for client in now & before:
                client.cancel_calls()
            before = now

    def _refuse_if_draining(self) -> None:
        if self.draining:
            raise UnavailableError("the gateway is shutting down")

    def _update_workers(self) -> None:
        views = (client.view() for client in self.registry.distinct())
        self.dispatcher.workers = {view.address: view for view in views if view}
        mixed = set()
        for model in self.dispatcher.models():
            self.metrics.add_model(model)
            if len({worker.prompt_fingerprint for worker in self.dispatcher.workers_of(model)} - {""}) > 1:
                mixed.add(model)
        for model in mixed - self._mixed_models:
            _log.warning(
                "the workers of %s differ in template, tokenizer or defaults; a request keeps to one kind",
                model,
            )
        self._mixed_models = mixed
        self.dispatcher.dispatch(time.monotonic())
