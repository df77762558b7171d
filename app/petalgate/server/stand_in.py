"""Answers on the gateway's port, from its supervisor, while no gateway can start."""

import asyncio
import socket
from collections.abc import Awaitable

from starlette.responses import JSONResponse

from petalgate.server.http_server import HttpServer
from petalgate.server.listener import leave_port
from petalgate_common.config.settings import GatewaySettings

_ERROR = {
    "message": "the database is away, so the gateway cannot start; its log has the cause",
    "type": "server_error",
    "param": None,
    "code": "database_unavailable",
}


async def refuse_requests(listener: socket.socket, settings: GatewaySettings, until: Awaitable[None]) -> None:
    """The listener stays open."""
    refusal = JSONResponse({"error": _ERROR}, 503, {"Retry-After": "1", "Connection": "close"})
    server = HttpServer(refusal, settings, interface="asgi3", timeout_graceful_shutdown=1)
    serving = asyncio.create_task(server.serve([listener.dup()]))
    try:
        await until
        await leave_port(server)
    finally:
        server.should_exit = True
        await serving
