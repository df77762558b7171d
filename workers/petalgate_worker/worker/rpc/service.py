"""`petalgate.v1.Worker`: messages in, engine calls out."""

import asyncio
import contextlib
import functools
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from petalgate_proto.exchange import Send, serve_exchange
from petalgate_proto.logs import adopt_request_id
from petalgate_proto.process import supervised_pid
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerServicer
from petalgate_worker.engine import errors
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.grammar import Grammars
from petalgate_worker.engine.route import Router
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.rpc.requests import parse_ids, parse_request
from petalgate_worker.rpc.responses import encode_response

_log = logging.getLogger(__name__)

_Context = grpc.aio.ServicerContext[Any, Any]
_STATE_PERIOD_SECONDS = 0.25
_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.TooLongError: grpc.StatusCode.OUT_OF_RANGE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnservedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StepFailedError: grpc.StatusCode.UNAVAILABLE,
    errors.DrainingError: grpc.StatusCode.UNAVAILABLE,
}
# The reason travels in a header, and gRPC drops calls whose headers are large.
_MAX_REASON_BYTES = 2000


@dataclass(frozen=True)
class ModelCard:
    name: str
    fingerprint: str
    num_blocks: int
    vocab_size: int
    # Before the KV caches have their say.
    max_window: int
    max_active: int
    defaults: pb.Sampling
    local: bool


class WorkerService(WorkerServicer):
    def __init__(self, card: ModelCard, engine: Engine, tokenizer: Tokenizer, router: Router) -> None:
        self._card = card
        self._engine = engine
        self._tokenizer = tokenizer
        self._router = router
        self._grammars = Grammars(tokenizer)
        self._id = secrets.token_hex(6)
        self._window = card.max_window
        self._text_threads = ThreadPoolExecutor(2, thread_name_prefix="text")

    def state(self) -> pb.WorkerState:
        coverage = self._router.coverage()
        phase = pb.PHASE_INCOMPLETE if coverage.missing else pb.PHASE_READY
        if not coverage.missing:
            self._window = min(self._card.max_window, coverage.capacity_tokens)
        active, waiting = self._engine.load
        return pb.WorkerState(
            id=self._id,
            model=self._card.name,
            fingerprint=self._card.fingerprint,
            phase=pb.PHASE_DRAINING if self._engine.draining else phase,
            pid=supervised_pid(),
            window=self._window,
            vocab_size=self._card.vocab_size,
            max_active=self._card.max_active,
            active=active,
            waiting=waiting,
            num_blocks=self._card.num_blocks,
            missing_blocks=[pb.BlockRange(start=gap.start, end=gap.stop) for gap in coverage.missing],
            nodes=self._router.nodes(),
            defaults=self._card.defaults,
            call_format=self._tokenizer.call_format,
            markers=self._tokenizer.markers,
            counts=self._engine.counts,
            local=self._card.local,
        )

    # It writes rather than yields: a generator that waits at a `yield` is not closed when its caller leaves.
    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        async with errors_to_status(context):
            await self._generate(request, context.write)

    async def Exchange(self, request_iterator: AsyncIterator[pb.Orders], context: _Context) -> None:  # type: ignore[override]
        async def answer(request: pb.GenerateRequest, send: Send) -> tuple[int, str]:
            try:
                await self._generate(request, send)
            except Exception as error:
                if not isinstance(error, errors.EngineError):
                    _log.exception("the request failed")
                code, reason = _status(error)
                return code.value[0], reason
            return 0, ""

        await serve_exchange(request_iterator, context.write, answer)

    async def _generate(
        self, request: pb.GenerateRequest, send: Callable[[pb.GenerateResponse], Awaitable[None]]
    ) -> None:
        async with self.generating(request) as generation:
            await send(pb.GenerateResponse())
            async for deltas in generation:
                encode = functools.partial(encode_response, generation, deltas, self._tokenizer)
                # A long prompt's scores take seconds to encode.
                heavy = any(delta.prompt_logprobs for delta in deltas)
                await send(await asyncio.to_thread(encode) if heavy else encode())

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        prompts = [pb.Prompt(token_ids=item.token_ids, max_tokens=0) for item in request.inputs]
        response = pb.EmbedResponse(embeddings=[pb.Embedding() for _ in prompts])
        async with (
            errors_to_status(context),
            self.generating(pb.GenerateRequest(prompts=prompts, embed_prompt=True)) as generation,
        ):
            async for deltas in generation:
                for delta in deltas:
                    response.embeddings[delta.choice].values.extend(delta.embedding)
        return response

    @contextlib.asynccontextmanager
    async def generating(self, message: pb.GenerateRequest) -> AsyncIterator[Generation]:
        card, started = self._card, time.monotonic()
        adopt_request_id(message.request_id)
        if message.fingerprint not in ("", card.fingerprint):
            raise errors.UnservedError(f"this worker holds other weights under the name {card.name}")
        request = parse_request(message, card.defaults, card.vocab_size, self._window)
        grammar = await self._grammars.compile(message.constraint) if message.HasField("constraint") else None
        with self._engine.generate(request, grammar) as generation:
            try:
                yield generation
            finally:
                _log.info(
                    "%s after %d tokens in %.2f s",
                    "finished" if generation.finished else "stopped",
                    sum(choice.generated for choice in generation.choices),
                    time.monotonic() - started,
                )

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        async with errors_to_status(context):
            return await asyncio.get_running_loop().run_in_executor(
                self._text_threads, self._tokenize, request
            )

    async def Detokenize(self, request: pb.DetokenizeRequest, context: _Context) -> pb.DetokenizeResponse:
        def decode() -> str:
            return self._tokenizer.decode(parse_ids(request.token_ids, self._card.vocab_size))

        async with errors_to_status(context):
            text = await asyncio.get_running_loop().run_in_executor(self._text_threads, decode)
            return pb.DetokenizeResponse(text=text)

    async def WatchState(
        self, request: pb.WatchStateRequest, context: _Context
    ) -> AsyncIterator[pb.WorkerState]:
        while True:
            yield self.state()
            await asyncio.sleep(_STATE_PERIOD_SECONDS)

    def _tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        limit = request.max_tokens if request.HasField("max_tokens") else None
        response = pb.TokenizeResponse()
        for item in request.inputs:
            if item.HasField("chat"):
                messages, variables = _parse_chat(item.chat)
                ids = self._tokenizer.encode_chat(messages, limit, variables)
            else:
                ids = self._tokenizer.encode(item.text, limit, bare=request.bare)
            response.results.add(token_ids=ids, opens_reasoning=self._tokenizer.opens_reasoning(ids))
        return response


def _parse_chat(chat: pb.Chat) -> tuple[list[Any], dict[str, Any]]:
    try:
        messages, variables = json.loads(chat.messages_json), json.loads(chat.variables_json or "{}")
    except (ValueError, RecursionError) as error:
        raise errors.InvalidRequestError(f"the chat is not JSON: {error}") from error
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in [*messages, variables]):
        raise errors.InvalidRequestError(
            "messages_json must be a list of objects, and variables_json an object"
        )
    return messages, variables


@contextlib.asynccontextmanager
async def errors_to_status(context: _Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.EngineError as error:
        await context.abort(*_status(error))


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    reason = str(error).encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore")
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL), reason
