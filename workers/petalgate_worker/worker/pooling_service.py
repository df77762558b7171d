"""`petalgate.v1.Worker` for an embedding or reranking model. A rerank score is an embedding of one value."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np

from petalgate_common.logs import adopt_request_id
from petalgate_common.process import supervised_pid
from petalgate_common.rpc import limits
from petalgate_common.rpc.exchange import serve_exchange
from petalgate_common.version import VERSION
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerServicer
from petalgate_worker import errors
from petalgate_worker.pooling.engine import PoolingEngine, PoolingRequest
from petalgate_worker.pooling.spec import Kind
from petalgate_worker.pooling.tokenizer import PoolingTokenizer, Tokenized
from petalgate_worker.worker.rpc.requests import parse_ids
from petalgate_worker.worker.rpc.service import ModelInfo, answer_call, errors_to_status

_Context = grpc.aio.ServicerContext[Any, Any]
_Write = Callable[[pb.GenerateResponse], Awaitable[None]]
_STATE_PERIOD_SECONDS = 0.25
# A slow caller's results pile up, and a message has a largest size.
_RESULTS_PER_MESSAGE = 256
# Texts are tokenized in turns of so many, so that a large request does not hold up a small one.
_TEXTS_PER_TURN = 64
_KINDS = {"embedding": pb.MODEL_KIND_EMBEDDING, "rerank": pb.MODEL_KIND_RERANK}
_USES = {
    "embedding": "an embedding model, which only embeds texts",
    "rerank": "a reranker, which only scores pairs",
}


class PoolingService(WorkerServicer):
    """Serves one loaded model, on the event loop. It owns the threads that tokenize."""

    def __init__(
        self, info: ModelInfo, kind: Kind, engine: PoolingEngine, tokenizer: PoolingTokenizer
    ) -> None:
        self._info = info
        self._kind = kind
        self._engine = engine
        self._tokenizer = tokenizer
        self._id = secrets.token_hex(6)
        self._tokenizer_threads = ThreadPoolExecutor(2, thread_name_prefix="text")

    def state(self) -> pb.WorkerState:
        active, waiting = self._engine.load
        return pb.WorkerState(
            id=self._id,
            model=self._info.name,
            fingerprint=self._info.fingerprint,
            phase=pb.PHASE_DRAINING if self._engine.draining else pb.PHASE_READY,
            pid=supervised_pid(),
            window=self._info.max_context_length,
            vocab_size=self._info.vocab_size,
            max_active=self._info.max_active,
            active=active,
            waiting=waiting,
            num_blocks=self._info.num_blocks,
            counts=self._engine.counts,
            local=True,
            device=self._info.device,
            reports_queued=True,
            prompt_fingerprint=self._tokenizer.fingerprint,
            kind=_KINDS[self._kind],
            version=VERSION,
        )

    def wrong_use(self) -> errors.InvalidRequestError:
        return errors.InvalidRequestError(f"{self._info.name} is {_USES[self._kind]}")

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        async with errors_to_status(context):
            await self._generate(request, context.write)

    async def Exchange(self, request_iterator: AsyncIterator[pb.Orders], context: _Context) -> None:  # type: ignore[override]
        answer = functools.partial(answer_call, self._generate)
        await serve_exchange(request_iterator, context.write, answer, lambda: self._engine.draining)

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        prompts = [pb.Prompt(token_ids=i.token_ids, second_segment=i.second_segment) for i in request.inputs]
        response = pb.EmbedResponse(embeddings=[pb.Embedding() for _ in prompts])
        async with errors_to_status(context):
            with self._submit(pb.GenerateRequest(prompts=prompts, embed_prompt=True)) as running:
                async for results in running:
                    for result in results:
                        response.embeddings[result.choice].values.extend(result.vector.tolist())
        return response

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        response = pb.TokenizeResponse()

        def tokenize(start: int) -> None:
            for item in request.inputs[start : start + _TEXTS_PER_TURN]:
                try:
                    response.results.add(**self._tokenize(item, request)._asdict())
                except errors.InvalidRequestError as error:
                    raise errors.InvalidRequestError(f"input {len(response.results)}: {error}") from error

        async with errors_to_status(context):
            for start in range(0, len(request.inputs), _TEXTS_PER_TURN):
                await asyncio.wrap_future(self._tokenizer_threads.submit(tokenize, start))
        return response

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

    def _tokenize(self, item: pb.TokenizeInput, request: pb.TokenizeRequest) -> Tokenized:
        """With `max_tokens` or `bare`, a text is counted whole or refused. Else it is cut to the context length."""
        form = item.WhichOneof("input")
        if form == "pair" and self._kind == "rerank":
            return self._tokenizer.encode(item.pair.query, item.pair.document)
        if form not in ("text", None):
            raise self.wrong_use()
        if not request.HasField("max_tokens") and not request.bare:
            return self._tokenizer.encode(item.text)
        most = request.max_tokens if request.HasField("max_tokens") else self._info.max_context_length
        return self._tokenizer.encode_whole(item.text, most, bare=request.bare)

    async def _generate(self, message: pb.GenerateRequest, send: _Write) -> None:
        arrived = time.monotonic()
        with self._submit(message) as running:
            if message.report_queued and not running.job.admitted:
                await send(pb.GenerateResponse(queued=True))
                await running.admitted()
            admitted_seconds = time.monotonic() - arrived
            await send(pb.GenerateResponse())
            async for results in running:
                last = running.finished
                for start in range(0, len(results), _RESULTS_PER_MESSAGE):
                    response = pb.GenerateResponse()
                    for result in results[start : start + _RESULTS_PER_MESSAGE]:
                        delta = response.deltas.add(choice=result.choice, finish_reason=pb.FINISH_REASON_STOP)
                        delta.embedding.extend(result.vector.tolist())
                    if last and start + _RESULTS_PER_MESSAGE >= len(results):
                        response.usage.prompt_tokens = sum(len(p.token_ids) for p in message.prompts)
                        response.timing.seconds = time.monotonic() - arrived
                        response.timing.admitted_seconds = admitted_seconds
                        blocks = pb.BlockRange(end=self._info.num_blocks)
                        response.timing.prefill.add(
                            blocks=blocks, steps=running.batches, seconds=running.seconds
                        )
                    await send(response)

    def _submit(self, message: pb.GenerateRequest) -> contextlib.AbstractContextManager[PoolingRequest]:
        adopt_request_id(message.request_id)
        if message.fingerprint not in ("", self._info.fingerprint):
            raise errors.ModelUnavailableError(
                f"this worker holds other weights under the name {self._info.name}"
            )
        generates = message.n > 1 or message.score_prompt or any(p.max_tokens for p in message.prompts)
        if generates or not message.embed_prompt:
            raise self.wrong_use()
        if not 0 < len(message.prompts) <= limits.MAX_CHOICES:
            raise errors.InvalidRequestError(f"a request has 1 to {limits.MAX_CHOICES} prompts")
        if len(message.resume) not in (0, len(message.prompts)):
            raise errors.InvalidRequestError("resume needs one entry per choice")
        done = {choice for choice, progress in enumerate(message.resume) if progress.finished}
        texts = {i: self._parse_prompt(prompt) for i, prompt in enumerate(message.prompts) if i not in done}
        return self._engine.submit(message.cache_salt, texts)

    def _parse_prompt(self, prompt: pb.Prompt) -> Tokenized:
        length, most = len(prompt.token_ids), self._info.max_context_length
        if length > most:
            raise errors.TooLongError(
                f"prompt is too long: {length} tokens exceed the context length of {most}"
            )
        if not length:
            raise errors.InvalidRequestError("the prompt is empty")
        if prompt.second_segment >= length or (prompt.second_segment and self._kind != "rerank"):
            raise errors.InvalidRequestError("second_segment must lie within a reranker's prompt")
        ids = np.array(parse_ids(prompt.token_ids, self._info.vocab_size), np.int32)
        return Tokenized(ids.data, prompt.second_segment)
