"""The gateway's listening socket, and when the gateway accepts connections on it.

A supervisor owns the socket of its gateway, so connections wait in the backlog while none accepts them. The two
exchange lines of JSON on a second socket:

    supervisor  `KnownWorkers`, once: those of the gateway before this one
    gateway     `GatewayReport`, whenever it changes
    supervisor  an empty line, if it answers a report of `draining` by starting another gateway
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from pydantic import BaseModel

from petalgate.pool.errors import OverloadedError
from petalgate_common.async_tasks import race
from petalgate_common.config.values import family_of, join_address
from petalgate_common.errors import StartupError
from petalgate_common.process import Shutdown, supervisor_sockets

if TYPE_CHECKING:
    # The supervisor imports this module too, and needs neither.
    import uvicorn

    from petalgate.pool.pool import WorkerPool

_log = logging.getLogger(__name__)

BACKLOG = 4096
# A restarted gateway waits this long for the workers of the one before it.
_WORKERS_SECONDS = 10
# Once it can serve, it waits only this long for the rest of them.
_OTHER_WORKERS_SECONDS = 3
# A gateway that is being replaced still takes requests on its open connections for this long.
_HANDOVER_SECONDS = 1
_ANSWER_SECONDS = 2
_POLL_SECONDS = 0.05


class KnownWorkers(BaseModel):
    # Of those that have answered, whether --worker named them or they registered.
    addresses: frozenset[str] = frozenset()


class GatewayReport(BaseModel):
    workers: KnownWorkers
    draining: bool = False


def listen(host: str, port: int) -> socket.socket:
    """In a supervised gateway, this is the supervisor's socket."""
    if inherited := supervisor_sockets():
        return inherited[0]
    try:
        return socket.create_server((host, port), family=family_of(host), backlog=BACKLOG)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is in use; stop what holds it, or choose another with --port"
            ) from error
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {error}; change --host or --port"
        ) from error


async def serve_http(
    server: uvicorn.Server,
    listener: socket.socket,
    pool: WorkerPool,
    shutdown: Shutdown,
    drain: Callable[[], Awaitable[None]],
) -> None:
    """Serves until `drain`, which waits for the shutdown, has stopped the server."""
    if not (inherited := supervisor_sockets()):
        await race(server.serve([listener]), drain())
        return
    reader, writer = await asyncio.open_connection(sock=inherited[1])

    def report(message: GatewayReport) -> None:
        writer.write(message.model_dump_json().encode() + b"\n")

    async def report_workers() -> None:
        reported = None
        while True:
            if (known := KnownWorkers(addresses=_heard(pool))) != reported:
                report(GatewayReport(workers=known))
                reported = known
            await asyncio.sleep(_POLL_SECONDS)

    async def hand_over_and_drain() -> None:
        await race(shutdown.requested.wait(), report_workers())
        report(GatewayReport(workers=KnownWorkers(addresses=_heard(pool)), draining=True))
        with contextlib.suppress(OSError):
            if await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS):
                await leave_port(server)
        await drain()

    with contextlib.closing(writer):
        # A supervisor that is stopping says nothing.
        expected = KnownWorkers.model_validate_json(await reader.readline() or b"{}")
        await race(_wait_for_workers(pool, expected.addresses), shutdown.requested.wait())
        if not shutdown.requested.is_set():
            await race(server.serve([listener]), hand_over_and_drain())


def _heard(pool: WorkerPool) -> frozenset[str]:
    return frozenset(address for address, client in pool.registry.clients.items() if client.state)


async def _wait_for_workers(pool: WorkerPool, expected: frozenset[str]) -> None:
    deadline = time.monotonic() + _WORKERS_SECONDS
    while missing := expected - _heard(pool):
        if (now := time.monotonic()) > deadline:
            _log.warning("accepting connections with no answer from %s", ", ".join(sorted(missing)))
            return
        if any(client.phase == "ready" for client in pool.registry.clients.values()):
            deadline = min(deadline, now + _OTHER_WORKERS_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)
        # Those that --worker does not name had registered, and cannot again before we accept.
        for address in missing - pool.registry.clients.keys() if pool.registry.has_resolved else ():
            with contextlib.suppress(OverloadedError):
                pool.registry.register(address)


async def leave_port(server: uvicorn.Server) -> None:
    """Leaves new connections to the next gateway, and closes each open one after its response."""
    while not server.started:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    for accepting in server.servers:
        accepting.close()
    # uvicorn makes its default headers anew from the config's every second.
    for headers in (server.config.encoded_headers, server.server_state.default_headers):
        headers.append((b"connection", b"close"))
    # Closing at once would reset a connection whose request is on its way.
    for _ in range(round(_HANDOVER_SECONDS / _POLL_SECONDS)):
        await asyncio.sleep(_POLL_SECONDS)
        if not server.server_state.connections:
            break
    for connection in list(server.server_state.connections):
        connection.shutdown()
