"""Runs each request to its end: tokenize, queue, stream, and move it whenever its worker is lost."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from petalgate.pool.dispatcher import MAX_CRASHES, Dispatcher, QueuedRequest
from petalgate.pool.driver import GenerationDriver
from petalgate.pool.errors import GatewayError, GenerationFailedError, TooLongError, UnavailableError
from petalgate.pool.event_log import EventLog
from petalgate.pool.generation import Generation
from petalgate.pool.load_history import LoadHistory
from petalgate.pool.metrics import GatewayMetrics
from petalgate.pool.model_kinds import CHAT, Kinds, choose_model, kind_of, kinds_for
from petalgate.pool.registry import WorkerRegistry
from petalgate.pool.request import ChatPrompt, FillInPrompt, GenerationRequest, Prompt, TextPair
from petalgate.pool.rpc_errors import WorkerLostError, translate_errors
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.async_tasks import race
from petalgate_common.cluster.model_messages import ModelKind
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.rpc.limits import context_length_error
from petalgate_common.security.tls import grpc_tls
from petalgate_proto.v1 import worker_pb2 as pb

_log = logging.getLogger(__name__)

_DEADLINE_CHECK_SECONDS = 0.25
# Workers learn of a lost or a new node at slightly different times.
_INCOMPLETE_GRACE_SECONDS = 1
_UNARY_TIMEOUT_SECONDS = 120
_MIN_LEASE_SECONDS = 10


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
        self.load_history = LoadHistory()
        self._recovery_seconds = settings.recovery_timeout
        self._generations: set[Generation] = set()
        self._mixed_models: set[str] = set()

    async def run(self) -> None:
        async def enforce_deadlines() -> None:
            while True:
                await asyncio.sleep(_DEADLINE_CHECK_SECONDS)
                self.dispatcher.dispatch(time.monotonic())
                self.event_log.update(self.registry, draining=self.draining)
                self.load_history.update(self.metrics, self.dispatcher.queued)

        await race(self.registry.run(), enforce_deadlines(), self._move_from_incomplete_workers())

    def context_length(self, model: str) -> int:
        workers = self.dispatcher.ready(model) or self.dispatcher.workers_of(model)
        return max((worker.context_length for worker in workers), default=0)

    def model_kinds(self) -> dict[str, ModelKind]:
        """Of every model that has a worker. One that is lost counts only where there is no other."""
        clients = sorted(self.registry.distinct(), key=lambda client: client.connected)
        return {client.state.model: kind_of(client.state) for client in clients if client.state}

    def model_state(self, model: str | None, kinds: Kinds = CHAT) -> pb.WorkerState:
        """The state of one of the model's workers, for what they all share. It must be of one of these kinds."""
        model = choose_model(model, kinds, self.model_kinds(), self.dispatcher.resolve)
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
        driver = GenerationDriver(generation, self.dispatcher, self.metrics, admitted_as)

        # A callback, since a task that is cancelled before its first step runs no `finally`.
        def release(task: asyncio.Task[None]) -> None:
            self._generations.remove(generation)
            error = None if task.cancelled() else task.exception()
            driver.close(failed=error is not None)
            generation.on_end()
            if isinstance(error, GatewayError):
                generation.fail(error)
            elif not generation.finished:
                if error:
                    _log.error("the request failed", exc_info=error)
                generation.fail(GenerationFailedError("the gateway failed; its log has the cause"))

        self._generations.add(generation)
        generation.task = asyncio.create_task(self._run(generation, driver))
        generation.task.add_done_callback(release)
        return driver.queued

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
            elif isinstance(prompt, TextPair):
                request.inputs.add(pair=pb.TextPair(**vars(prompt)))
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
        first = self.model_state(request.model, kinds_for(request))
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
        # Without a limit, an embedding or reranking model cuts a long text to its own length.
        cuts = request.embed_prompt and self.model_kinds().get(generation.model, "chat") != "chat"
        tokenized = await self.tokenize(
            generation.model,
            request.prompts,
            None if cuts else context_length,
            prompt_fingerprint=generation.prompt_fingerprint,
        )
        generation.opens_reasoning = tokenized[0].opens_reasoning
        generation.add_stop_tokens(tokenized[0].stop_token_ids)
        for result in tokenized:
            token_ids = tuple(result.token_ids)
            # Clients send a fixed limit whatever the context length, so only the prompt and one token must fit.
            if refusal := context_length_error(
                len(token_ids), 0 if request.max_tokens == 0 else None, context_length
            ):
                raise TooLongError(refusal)
            generation.add_prompt(token_ids, context_length, result.second_segment)

    async def _run(self, generation: Generation, driver: GenerationDriver) -> None:
        if not generation.prompts:
            await self._add_prompts(generation)
        await driver.run(self.registry, self.event_log)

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
