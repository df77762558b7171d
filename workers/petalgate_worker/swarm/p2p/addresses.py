"""Where a peer listens, and the address that it gives out."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import socket
import time
from collections.abc import AsyncIterator

from petalgate_common.config.settings import SwarmSettings
from petalgate_common.config.values import split_address
from petalgate_common.errors import StartupError

_log = logging.getLogger(__name__)

# A killed node's p2pd holds the port for a moment longer.
_RELEASE_SECONDS = 3


@contextlib.asynccontextmanager
async def reserve_port(settings: SwarmSettings, last_port: int | None) -> AsyncIterator[tuple[str, int]]:
    """Holds a port while p2pd starts, since two daemons would silently share one.

    `last_port` is None for a worker, and 0 for a node that has had none.
    """
    try:
        reserved = await _take_port(settings, last_port)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {settings.listen}: {reason}; change --listen") from error
    with reserved:
        # p2pd sets this option before it binds, and so gets the port. Our other processes do not.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield reserved.getsockname()[:2]


async def _take_port(settings: SwarmSettings, last_port: int | None) -> socket.socket:
    host, given = split_address(settings.listen, default_port=0)
    family, *_, (ip, *_) = min(await asyncio.to_thread(socket.getaddrinfo, host, 0, type=socket.SOCK_STREAM))

    async def take(port: int, wait_seconds: float = 0) -> socket.socket:
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                return socket.create_server((ip, port), family=family)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(0.1)

    if port := given or (settings.announce and split_address(settings.announce, default_port=0)[1]):
        return await take(port, _RELEASE_SECONDS)
    first, last = settings.port_range or (1, 65535)
    if last_port and first <= last_port <= last:
        with contextlib.suppress(OSError):
            return await take(last_port, _RELEASE_SECONDS)
        _log.warning("port %d, which this node had before, is taken; using another", last_port)
    if not settings.port_range:
        return await take(0)
    # Workers keep no port, so they start from the far end, away from those that nodes will want again.
    for port in range(first, last + 1)[:: -1 if last_port is None else 1]:
        try:
            return await take(port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise StartupError(f"no port of {first}-{last} is free on {ip}; widen --port-range")


def announced_multiaddr(announce: str, listening_port: int) -> str:
    host, port = split_address(announce, default_port=0)
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            raise StartupError(f"nobody can reach {host}; give --announce the address that others see")
    return multiaddr(host, port or listening_port)


def multiaddr(host: str, port: int) -> str:
    try:
        return f"/ip{ipaddress.ip_address(host).version}/{host}/tcp/{port}"
    except ValueError:
        return f"/dns/{host}/tcp/{port}"
