"""`petalgate.v1.Worker`: messages in, engine calls out."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from petalgate_common.logs import adopt_request_id
from petalgate_common.process import supervised_pid
from petalgate_common.rpc.exchange import Send, serve_exchange
from petalgate_common.tracing.tracer import start_tracing
from petalgate_common.version import VERSION
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerServicer
from petalgate_worker import errors
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.route import Router, SwarmMember
from petalgate_worker.engine.structured.grammar import GrammarCompiler
from petalgate_worker.model.kernels.checks import KERNELS
from petalgate_worker.tokenization.tokenizer import Tokenizer
from petalgate_worker.worker.rpc.requests import parse_chat, parse_ids, parse_request
from petalgate_worker.worker.rpc.responses import encode_response
from petalgate_worker.worker.rpc.timing import TimingReporter

_log = logging.getLogger(__name__)

_Context = grpc.aio.ServicerContext[Any, Any]
_Write = Callable[[pb.GenerateResponse], Awaitable[None]]
_STATE_PERIOD_SECONDS = 0.25
_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.TooLongError: grpc.StatusCode.OUT_OF_RANGE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.ModelUnavailableError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StepFailedError: grpc.StatusCode.UNAVAILABLE,
    errors.DrainingError: grpc.StatusCode.UNAVAILABLE,
}
# The reason travels in a header, and gRPC drops calls whose headers are large.
_MAX_REASON_BYTES = 2000


async def answer_call(
    generate: Callable[[pb.GenerateRequest, Send], Awaitable[None]], request: pb.GenerateRequest, send: Send
) -> tuple[int, str]:
    """Runs one call of an Exchange, and returns its gRPC status code and the reason for it."""
    try:
        await generate(request, send)
    except Exception as error:
        if not isinstance(error, errors.EngineError):
            _log.exception("the request failed")
        elif type(error) is errors.EngineError:
            _log.warning("the request failed: %s", error)
        code, reason = error_status(error)
        return code.value[0], reason
    return 0, ""


@dataclass(frozen=True)
class ModelInfo:
    """What the worker reports of its loaded model."""

    name: str
    fingerprint: str
    num_blocks: int
    vocab_size: int
    # Small KV caches can lower the context length below this.
    max_context_length: int
    max_active: int
    defaults: pb.Sampling
    local: bool
    device: str = ""


class WorkerService(WorkerServicer):
    """Serves one loaded model, on the event loop. It owns the threads that tokenize, and the grammar compiler."""

    def __init__(self, info: ModelInfo, engine: Engine, tokenizer: Tokenizer, router: Router) -> None:
        self._info = info
        self._engine = engine
        self._tokenizer = tokenizer
        self._router = router
        self._grammars = GrammarCompiler(tokenizer)
        self._id = secrets.token_hex(6)
        defaults = info.defaults.SerializeToString(deterministic=True)
        self._prompt_fingerprint = hashlib.sha256(tokenizer.fingerprint.encode() + defaults).hexdigest()
        self._context_length = info.max_context_length
        self._tokenizer_threads = ThreadPoolExecutor(2, thread_name_prefix="text")
        start_tracing("worker")

    def state(self) -> pb.WorkerState:
        coverage = self._router.coverage()
        phase = pb.PHASE_INCOMPLETE if coverage.missing else pb.PHASE_READY
        if not coverage.missing:
            self._context_length = min(self._info.max_context_length, coverage.capacity_tokens)
        active, waiting = self._engine.load
        return pb.WorkerState(
            id=self._id,
            model=self._info.name,
            fingerprint=self._info.fingerprint,
            phase=pb.PHASE_DRAINING if self._engine.draining else phase,
            pid=supervised_pid(),
            window=self._context_length,
            vocab_size=self._info.vocab_size,
            max_active=self._info.max_active,
            active=active,
            waiting=waiting,
            num_blocks=self._info.num_blocks,
            missing_blocks=[pb.BlockRange(start=gap.start, end=gap.stop) for gap in coverage.missing],
            nodes=self._router.nodes(),
            defaults=self._info.defaults,
            call_format=self._tokenizer.call_format,
            chat_format=self._tokenizer.chat_format,
            markers=self._tokenizer.markers,
            counts=self._engine.counts,
            local=self._info.local,
            device=self._info.device,
            kernels=KERNELS.in_use,
            kernels_left_out=KERNELS.left_out,
            reports_queued=True,
            prompt_fingerprint=self._prompt_fingerprint,
            version=VERSION,
            swarm=self._router.swarm() if isinstance(self._router, SwarmMember) else None,
        )

    # It writes rather than yields: a generator that waits at a `yield` is not closed when its caller leaves.
    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        async with errors_to_status(context):
            await self._generate(request, context.write)

    async def Exchange(self, request_iterator: AsyncIterator[pb.Orders], context: _Context) -> None:  # type: ignore[override]
        answer = functools.partial(answer_call, self._generate)
        await serve_exchange(request_iterator, context.write, answer, lambda: self._engine.draining)

    async def _generate(self, request: pb.GenerateRequest, send: _Write) -> None:
        started = time.monotonic()
        async with self.open_generation(request) as generation:
            with contextlib.closing(TimingReporter(generation, started, request.trace_context)) as timing:
                if request.report_queued and await generation.must_wait():
                    await send(pb.GenerateResponse(queued=True))
                    await generation.admitted()
                await send(pb.GenerateResponse())
                if request.report_prefill:
                    await timing.report_prefill(send)
                async for deltas in generation:
                    encode = functools.partial(encode_response, generation, deltas, self._tokenizer)
                    # A long prompt's scores take seconds to encode.
                    heavy = any(delta.prompt_logprobs for delta in deltas)
                    await send(timing.add_to(await asyncio.to_thread(encode) if heavy else encode()))

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        prompts = [pb.Prompt(token_ids=item.token_ids, max_tokens=0) for item in request.inputs]
        response = pb.EmbedResponse(embeddings=[pb.Embedding() for _ in prompts])
        async with (
            errors_to_status(context),
            self.open_generation(pb.GenerateRequest(prompts=prompts, embed_prompt=True)) as generation,
        ):
            async for deltas in generation:
                for delta in deltas:
                    response.embeddings[delta.choice].values.extend(delta.embedding)
        return response

    @contextlib.asynccontextmanager
    async def open_generation(self, message: pb.GenerateRequest) -> AsyncIterator[Generation]:
        info, started = self._info, time.monotonic()
        adopt_request_id(message.request_id)
        if message.fingerprint not in ("", info.fingerprint):
            raise errors.ModelUnavailableError(f"this worker holds other weights under the name {info.name}")
        request = parse_request(message, info.defaults, info.vocab_size, self._context_length)
        grammar = await self._grammars.compile(message.constraint) if message.HasField("constraint") else None
        with self._engine.generate(request, grammar) as generation:
            try:
                yield generation
            finally:
                end = "finished" if generation.finished else "stopped"
                tokens = sum(sequence.generated for sequence in generation.sequences)
                _log.info("%s after %d tokens in %.2f s", end, tokens, time.monotonic() - started)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        async with errors_to_status(context):
            return await asyncio.wrap_future(self._tokenizer_threads.submit(self._tokenize, request))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: _Context) -> pb.DetokenizeResponse:
        def decode() -> str:
            return self._tokenizer.decode(parse_ids(request.token_ids, self._info.vocab_size))

        async with errors_to_status(context):
            text = await asyncio.wrap_future(self._tokenizer_threads.submit(decode))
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
                messages, variables = parse_chat(item.chat)
                ids = self._tokenizer.encode_chat(
                    messages,
                    limit,
                    variables,
                    tools_as_text=item.chat.tools_as_text,
                    continue_final_message=item.chat.continue_final_message,
                )
            elif item.HasField("fill_in"):
                ids = self._tokenizer.encode_fill_in(item.fill_in.prefix, item.fill_in.suffix, limit)
            else:
                ids = self._tokenizer.encode(item.text, limit, bare=request.bare)
            response.results.add(
                token_ids=ids,
                opens_reasoning=self._tokenizer.opens_reasoning(ids, item.chat.own_markers),
                stop_token_ids=self._tokenizer.fill_in_stop_ids if item.HasField("fill_in") else (),
            )
        return response


@contextlib.asynccontextmanager
async def errors_to_status(context: _Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.EngineError as error:
        await context.abort(*error_status(error))


def error_status(error: Exception) -> tuple[grpc.StatusCode, str]:
    reason = str(error).encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore")
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL), reason
