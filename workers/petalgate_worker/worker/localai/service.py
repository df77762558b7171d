"""`backend.Backend`: each call becomes calls of the worker's own service."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from petalgate_proto.v1 import localai_pb2 as localai
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.localai_pb2_grpc import BackendServicer
from petalgate_worker.worker.localai.loader import LocalAiLoader
from petalgate_worker.worker.localai.options import generate_request, tokenize_input
from petalgate_worker.worker.model_manager import ModelManager
from petalgate_worker.worker.pooling_service import PoolingService
from petalgate_worker.worker.rpc.service import WorkerService, errors_to_status

_Context = grpc.aio.ServicerContext[Any, Any]
_Service = WorkerService | PoolingService
_State = localai.StatusResponse


class LocalAiService(BackendServicer):
    """Runs on the event loop, and holds no state. A load goes on even if its caller leaves."""

    def __init__(self, manager: ModelManager, loader: LocalAiLoader) -> None:
        self._manager = manager
        self._loader = loader

    async def Health(self, request: localai.HealthMessage, context: _Context) -> localai.Reply:
        # LocalAI asks before it loads, so this says only that the process is alive.
        return localai.Reply(message=b"OK")

    async def LoadModel(self, request: localai.ModelOptions, context: _Context) -> localai.Result:
        return await asyncio.shield(self._loader.load(request))

    async def Free(self, request: localai.HealthMessage, context: _Context) -> localai.Result:
        return await asyncio.shield(self._loader.free())

    async def Status(self, request: localai.HealthMessage, context: _Context) -> localai.StatusResponse:
        if self._loader.busy:
            return _State(state=_State.BUSY)
        if not self._manager.model:
            return _State(state=_State.ERROR if self._loader.failed else _State.UNINITIALIZED)
        if self._manager.model.service.state().missing_blocks:
            return _State(state=_State.ERROR)
        return _State(state=_State.BUSY if self._manager.busy else _State.READY)

    async def Predict(self, request: localai.PredictOptions, context: _Context) -> localai.Reply:
        replies: list[localai.Reply] = []

        async def keep(reply: localai.Reply) -> None:
            replies.append(reply)

        await self._generate(request, context, keep)
        replies[-1].message = b"".join(reply.message for reply in replies)
        return replies[-1]

    # It writes rather than yields: a generator that waits at a `yield` is not closed when its caller leaves.
    async def PredictStream(self, request: localai.PredictOptions, context: _Context) -> None:  # type: ignore[override]
        await self._generate(request, context, context.write)

    async def TokenizeString(
        self, request: localai.PredictOptions, context: _Context
    ) -> localai.TokenizationResponse:
        service = await self._service(request, context)
        (ids,) = (
            await service.Tokenize(pb.TokenizeRequest(inputs=[tokenize_input(request)]), context)
        ).results
        return localai.TokenizationResponse(length=len(ids.token_ids), tokens=ids.token_ids)

    async def Embedding(self, request: localai.PredictOptions, context: _Context) -> localai.EmbeddingResult:
        service = await self._service(request, context)
        if isinstance(service, PoolingService) and service.state().kind == pb.MODEL_KIND_RERANK:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(service.wrong_use()))
        if not request.Embeddings:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Embeddings must hold the text to embed")
        ids = await _tokenize(service, pb.TokenizeInput(text=request.Embeddings), context)
        (embedding,) = (await service.Embed(pb.EmbedRequest(inputs=[ids]), context)).embeddings
        return localai.EmbeddingResult(embeddings=embedding.values)

    async def _generate(
        self,
        request: localai.PredictOptions,
        context: _Context,
        send: Callable[[localai.Reply], Awaitable[None]],
    ) -> None:
        service = await self._service(request, context)
        if isinstance(service, PoolingService):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(service.wrong_use()))
        ids = await _tokenize(service, tokenize_input(request), context)
        tokens = 0
        async with (
            errors_to_status(context),
            service.open_generation(generate_request(request, ids, service.state().window)) as generation,
        ):
            async for (delta,) in generation:
                tokens += len(delta.token_ids)
                if delta.text or delta.finish:
                    text = delta.text.encode()
                    await send(localai.Reply(message=text, tokens=tokens, prompt_tokens=len(ids.token_ids)))

    async def _service(self, request: localai.PredictOptions, context: _Context) -> _Service:
        # LocalAI matches both the code and the text of these two errors.
        if not self._manager.model:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "model not loaded; call LoadModel first")
        if request.ModelIdentity and not self._loader.holds(request.ModelIdentity):
            await context.abort(
                grpc.StatusCode.NOT_FOUND, "model identity mismatch: this worker now holds another model"
            )
        return self._manager.model.service


async def _tokenize(service: _Service, text: pb.TokenizeInput, context: _Context) -> pb.TokenIds:
    # An embedding model cuts a long text to its own length.
    limit = None if isinstance(service, PoolingService) else service.state().window
    request = pb.TokenizeRequest(inputs=[text], max_tokens=limit)
    return (await service.Tokenize(request, context)).results[0]
