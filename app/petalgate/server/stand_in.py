"""Answers on the gateway's port, from its supervisor, while no gateway can start."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Iterator

import uvicorn
from starlette.responses import JSONResponse

from petalgate.server.listener import BACKLOG
from petalgate_common.config.settings import GatewaySettings

_ERROR = {
    "message": "the database is away, so the gateway cannot start; its log has the cause",
    "type": "server_error",
    "param": None,
    "code": "database_unavailable",
}


class QuietServer(uvicorn.Server):
    """Leaves signals to its process, which lets streams drain first."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def refuse_requests(listener: socket.socket, settings: GatewaySettings, until: Awaitable[None]) -> None:
    """The listener stays open."""
    config = uvicorn.Config(
        JSONResponse({"error": _ERROR}, 503, {"Retry-After": "1", "Connection": "close"}),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_graceful_shutdown=1,
    )
    server = QuietServer(config)
    serving = asyncio.create_task(server.serve([listener.dup()]))
    try:
        await until
    finally:
        server.should_exit = True
        await serving
