"""Runs each request to its end: tokenize, queue, stream, and move it whenever its worker is lost."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from petalgate.pool.calls import WorkerLostError, calling
from petalgate.pool.dispatcher import MAX_STRIKES, Dispatcher, Ticket, prefix_keys
from petalgate.pool.errors import GatewayError, GenerationFailedError, TooLongError, UnavailableError
from petalgate.pool.generation import Generation
from petalgate.pool.journal import Journal
from petalgate.pool.member import Member
from petalgate.pool.meters import Meters, Stopwatch
from petalgate.pool.request import Chat, Prompt, Request
from petalgate.pool.roster import Roster
from petalgate_proto.limits import window_refusal
from petalgate_proto.settings import GatewaySettings
from petalgate_proto.tasks import race
from petalgate_proto.tls import grpc_tls
from petalgate_proto.v1 import worker_pb2 as pb

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# A worker that gave a request any token may have died of something else, and after this many it did.
_ACQUITTING_TOKENS = 16
_RECOUNT_TOKENS = 16
_DEADLINE_CHECK_SECONDS = 0.25
# Workers learn of a lost or a new node at slightly different times.
_STRANDED_SECONDS = 1
_UNARY_TIMEOUT_SECONDS = 120
_MIN_LEASE_SECONDS = 10


class Pool:
    def __init__(self, settings: GatewaySettings) -> None:
        self.draining = False
        self.dispatcher = Dispatcher(settings.max_queued, settings.queue_timeout, settings.recovery_timeout)
        self.roster = Roster(
            settings.worker,
            max(settings.recovery_timeout, _MIN_LEASE_SECONDS),
            self._refresh,
            grpc_tls(settings),
        )
        self.meters = Meters()
        self.journal = Journal()
        self._recovery_seconds = settings.recovery_timeout
        self._generations: set[Generation] = set()

    async def run(self) -> None:
        async def enforce_deadlines() -> None:
            while True:
                await asyncio.sleep(_DEADLINE_CHECK_SECONDS)
                self.dispatcher.dispatch(time.monotonic())
                self.journal.look(self.roster)

        await race(self.roster.run(), enforce_deadlines(), self._rescue_stranded())

    def window(self, model: str) -> int:
        workers = self.dispatcher.ready(model) or [
            w for w in self.dispatcher.workers.values() if w.model == model
        ]
        return max((worker.window for worker in workers), default=0)

    def describe(self, model: str | None) -> pb.WorkerState:
        """The state of one of the model's workers, for what they all share."""
        model = self.dispatcher.resolve(model)
        ready = self.dispatcher.ready(model)
        if not ready or not (state := self.roster.members[ready[0].address].state):
            raise UnavailableError(self.dispatcher.why_unavailable(model))
        return state

    def require_ready(self) -> None:
        """Raises unless some model can be served now."""
        self._refuse_if_draining()
        models = self.dispatcher.models()
        if not any(self.dispatcher.ready(model) for model in models):
            raise UnavailableError(
                "; ".join(map(self.dispatcher.why_unavailable, models)) or "no worker is connected"
            )

    def generate(self, request: Request) -> Generation:
        """Admits the request or raises at once. The caller must close what it gets."""
        self._refuse_if_draining()
        state = self.describe(request.model)
        generation = Generation(request, state.model, state.defaults)
        seats: asyncio.Queue[str | GatewayError] = asyncio.Queue(1)
        ticket = self.dispatcher.open(generation.model, request.choices, seats.put_nowait, request.owner)
        stopwatch = Stopwatch(self.meters, generation)

        # A callback, since a task that is cancelled before its first step runs no `finally`.
        def release(task: asyncio.Task[None]) -> None:
            self._generations.remove(generation)
            self.dispatcher.close(ticket, time.monotonic())
            error = None if task.cancelled() else task.exception()
            stopwatch.stop(failed=error is not None)
            generation.on_end()
            if isinstance(error, GatewayError):
                generation.fail(error)
            elif not generation.finished:
                if error:
                    _log.error("the request failed", exc_info=error)
                generation.fail(GenerationFailedError("the gateway failed; its log has the cause"))

        self._generations.add(generation)
        generation.task = asyncio.create_task(self._run(generation, ticket, seats, stopwatch))
        generation.task.add_done_callback(release)
        return generation

    def abandon(self) -> None:
        for generation in self._generations:
            generation.fail(UnavailableError("the gateway shut down before the reply was complete"))
            generation.close()

    async def tokenize(
        self, model: str, prompts: tuple[Prompt, ...], limit: int | None, *, bare: bool = False
    ) -> list[pb.TokenIds]:
        request = pb.TokenizeRequest(max_tokens=limit, bare=bare)
        for prompt in prompts:
            if isinstance(prompt, Chat):
                request.inputs.add(chat=pb.Chat(**vars(prompt)))
            elif isinstance(prompt, str):
                request.inputs.add(text=prompt)
        response = pb.TokenizeResponse()
        if request.inputs:
            response = await self._ask(
                model, lambda m: m.stub.Tokenize(request, timeout=_UNARY_TIMEOUT_SECONDS)
            )
        results = iter(response.results)
        return [
            pb.TokenIds(token_ids=prompt) if isinstance(prompt, tuple) else next(results)
            for prompt in prompts
        ]

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        return (
            await self._ask(model, lambda m: m.stub.Detokenize(request, timeout=_UNARY_TIMEOUT_SECONDS))
        ).text

    async def _run(
        self,
        generation: Generation,
        ticket: Ticket,
        seats: asyncio.Queue[str | GatewayError],
        stopwatch: Stopwatch,
    ) -> None:
        request, window = generation.request, self.window(ticket.model)
        tokenized = await self.tokenize(ticket.model, request.prompts, window)
        prompts = [tuple(result.token_ids) for result in tokenized]
        generation.opens_reasoning = tokenized[0].opens_reasoning
        for token_ids in prompts:
            if refusal := window_refusal(len(token_ids), request.max_tokens, window):
                raise TooLongError(refusal)
            generation.add_prompt(token_ids)
        ticket.prefixes = prefix_keys(prompts[0], request.owner)

        while not generation.finished:
            ticket.outstanding_tokens = generation.prompt_tokens + generation.likely_reply_tokens()
            ticket.window = generation.window_needed()
            first = ticket.fingerprint is None
            self.dispatcher.enqueue(ticket, queued_at := time.monotonic())
            if seats.empty():
                generation.note_queued()
            if isinstance(seat := await seats.get(), GatewayError):
                raise seat
            if first:
                generation.on_start()
            self.meters.queue_wait.labels(ticket.model).observe(time.monotonic() - queued_at)
            # The address can leave the roster between the choice and this turn of the loop.
            if member := self.roster.members.get(seat):
                await self._stream(member, generation, ticket, stopwatch)

    async def _stream(
        self, member: Member, generation: Generation, ticket: Ticket, stopwatch: Stopwatch
    ) -> None:
        """Returns when the generation is finished, or must move."""
        tokens = counted = 0

        def hear(response: pb.GenerateResponse) -> None:
            nonlocal tokens, counted
            stopwatch.heard(brought := generation.record(response))
            tokens += brought
            if tokens > counted:
                counted += _RECOUNT_TOKENS
                ticket.outstanding_tokens = generation.likely_reply_tokens()
            if tokens >= _ACQUITTING_TOKENS:
                ticket.strikes = 0

        call = member.generate(generation.message(ticket.fingerprint or ""), hear)
        try:
            with calling(member, call):
                await call
        except WorkerLostError as loss:
            ticket.strikes += loss.crashed * (0.5 if tokens else 1)
            _log.info("moving the request from worker %s: %s", member.address, loss)
            self.meters.moves.labels(ticket.model).inc()
            self.journal.moved[member.address] += 1
            return
        if not generation.finished:
            raise GenerationFailedError("the worker ended the reply before it was complete")

    async def _ask(self, model: str, start: Callable[[Member], Awaitable[_T]]) -> _T:
        """A short call that any worker of the model can answer, tried again if that worker is lost."""
        deadline = time.monotonic() + self._recovery_seconds
        strikes = 0
        while strikes < MAX_STRIKES - 1:
            if ready := self.dispatcher.ready(model):
                member = self.roster.members[random.choice(ready).address]
                try:
                    with calling(member, call := start(member)):
                        return await call
                except WorkerLostError as loss:
                    strikes += loss.crashed
            elif time.monotonic() < deadline:
                await asyncio.sleep(_DEADLINE_CHECK_SECONDS)
            else:
                raise UnavailableError(self.dispatcher.why_unavailable(model))
        raise GenerationFailedError(f"gave up on the request: {strikes} workers in a row died on it")

    async def _rescue_stranded(self) -> None:
        """Moves streams from a worker that cannot reach the nodes that another one can."""
        before: set[Member] = set()
        while True:
            await asyncio.sleep(_STRANDED_SECONDS)
            ready = {(w.model, w.fingerprint) for w in self.dispatcher.workers.values() if not w.problem}
            members = self.roster.members.values()
            now = {
                m
                for m in members
                if m.state and m.phase == "incomplete" and (m.state.model, m.state.fingerprint) in ready
            }
            for member in now & before:
                member.cancel_calls()
            before = now

    def _refuse_if_draining(self) -> None:
        if self.draining:
            raise UnavailableError("the gateway is shutting down")

    def _refresh(self) -> None:
        views = (member.view() for member in self.roster.distinct())
        self.dispatcher.workers = {view.address: view for view in views if view}
        for model in self.dispatcher.models():
            self.meters.introduce(model)
        self.dispatcher.dispatch(time.monotonic())
