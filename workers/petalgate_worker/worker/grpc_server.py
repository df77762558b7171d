"""The gRPC server of a worker, with the standard health and reflection services."""

import asyncio
import inspect
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from petalgate_common.config.values import join_address, split_address
from petalgate_common.errors import StartupError
from petalgate_common.rpc.channel_options import SERVER_OPTIONS
from petalgate_common.security.runtime_dir import RestorableFolder
from petalgate_common.security.tls import Tls
from petalgate_proto.v1 import localai_pb2, localai_pb2_grpc, worker_pb2, worker_pb2_grpc
from petalgate_worker.worker.model_manager import ModelManager
from petalgate_worker.worker.pooling_service import PoolingService
from petalgate_worker.worker.rpc.service import WorkerService

_log = logging.getLogger(__name__)

_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
_LOCALAI_SERVICE = localai_pb2.DESCRIPTOR.services_by_name["Backend"].full_name
_MAX_CALLS = 16384
_HEALTH_PERIOD_SECONDS = 0.25
_CALL_END_SECONDS = 2
# That of macOS; Linux allows four more.
_MAX_SOCKET_PATH_BYTES = 103
# A server whose socket was deleted ends with its last call. gRPC has no grace period without a limit.
_RETIRED_GRACE_SECONDS = 365 * 86400


class GrpcServer:
    """Owns the worker's socket, and passes calls to whichever model is loaded. It runs on the event loop."""

    def __init__(self, address: str, tls: Tls | None) -> None:
        """Binds at once, so that a busy port shows before the weights are loaded."""
        self._tls = tls
        self._calls = _OpenCalls()
        self._health = health.aio.HealthServicer()
        unix = address.startswith("unix:")
        try:
            if unix and _is_listening(address.removeprefix("unix:")):
                raise RuntimeError("gRPC would take the socket from its owner")
            self._server, port = self._bind(address)
        except RuntimeError as error:
            raise StartupError(
                f"cannot listen on {address}: it is in use or not ours; change --addr"
            ) from error
        self.address = address if unix else join_address(split_address(address)[0], port)
        self._path = Path(address.removeprefix("unix:")) if unix else None
        self._folder = RestorableFolder(self._path.parent) if self._path else None
        # Serves the socket that was made after the first was deleted. The first server keeps its connections.
        self._replacement: grpc.aio.Server | None = None
        self._retired: dict[grpc.aio.Server, asyncio.Task[None]] = {}
        self._restore_error = ""

    async def start(self, manager: ModelManager, localai: localai_pb2_grpc.BackendServicer | None) -> None:
        self._manager, self._localai = manager, localai
        await self._set_health(False)
        await self._serve(self._server)

    async def report_health(self, manager: ModelManager) -> None:
        """Also makes a Unix socket again if it is deleted."""
        serving = False
        while True:
            # No variable may hold the model across the sleep, or an unload would not free it.
            ready = (
                manager.model is not None and manager.model.service.state().phase == worker_pb2.PHASE_READY
            )
            if serving != ready:
                serving = ready
                await self._set_health(serving)
            await self._restore_socket()
            await asyncio.sleep(_HEALTH_PERIOD_SECONDS)

    async def stop(self) -> None:
        servers = filter(None, (self._server, self._replacement, *self._retired))
        await asyncio.gather(*(server.stop(grace=0.2) for server in servers))
        # gRPC has cancelled them, and logs an exception for each that is still ending when the loop closes.
        await self._calls.wait(_CALL_END_SECONDS)

    def _bind(self, address: str) -> tuple[grpc.aio.Server, int]:
        server = grpc.aio.server(
            interceptors=[self._calls], options=SERVER_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
        )
        if self._tls:
            return server, server.add_secure_port(address, self._tls.for_server())
        return server, server.add_insecure_port(address)

    async def _serve(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_WorkerServicer_to_server(cast(WorkerService, _Forwarder(self._manager)), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if self._localai:
            localai_pb2_grpc.add_BackendServicer_to_server(self._localai, server)
            names.append(_LOCALAI_SERVICE)
        reflection.enable_server_reflection(names, server)
        await server.start()

    async def _restore_socket(self) -> None:
        """A gRPC server that has started takes no new socket, so this starts another."""
        if not (self._path and self._folder) or os.path.lexists(self._path):
            return
        # A server that stops deletes the path that it was bound to, which by then is its successor's.
        draft = self._path.with_name(self._path.name + "~")
        if len(os.fsencode(draft)) > _MAX_SOCKET_PATH_BYTES:
            draft = self._path.with_name(
                secrets.token_hex(_MAX_SOCKET_PATH_BYTES)[: len(os.fsencode(self._path.name))]
            )
        try:
            self._folder.restore()
            if not os.access(self._path.parent, os.W_OK):
                raise PermissionError("its folder is not writable")
            server, _ = self._bind(f"unix:{draft}")
            await self._serve(server)
            if old := self._replacement:
                self._retired[old] = asyncio.create_task(old.stop(_RETIRED_GRACE_SECONDS))
                self._retired[old].add_done_callback(lambda _: self._retired.pop(old))
            self._replacement = server
            draft.replace(self._path)
        except (OSError, RuntimeError) as error:
            if str(error) != self._restore_error:
                _log.warning("%s was deleted, and cannot be made again yet: %s", self._path, error)
            self._restore_error = str(error)
        else:
            _log.warning("%s was deleted, and has been made again", self._path)

    async def _set_health(self, serving: bool) -> None:
        answer = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE):
            await self._health.set(name, answer.SERVING if serving else answer.NOT_SERVING)


class _OpenCalls(grpc.aio.ServerInterceptor):
    """Knows the task in which gRPC runs each call, of any service."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await continuation(details)

    async def wait(self, seconds: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)


class _Forwarder:
    """Stands for the service of whichever model is loaded, since gRPC takes its handlers only once."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        async def call(request: Any, context: Any) -> Any:
            return await getattr(await self._service(context), name)(request, context)

        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            service = await self._service(context)
            async for message in getattr(service, name)(request, context):
                if await self._service(context) is not service:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has loaded another model")
                yield message

        return stream if inspect.isasyncgenfunction(getattr(WorkerService, name)) else call

    async def _service(self, context: grpc.aio.ServicerContext[Any, Any]) -> WorkerService | PoolingService:
        if not self._manager.model:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has no model; give it --model")
        return self._manager.model.service


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            return probe.connect_ex(path) == 0
        except OSError:
            return False
