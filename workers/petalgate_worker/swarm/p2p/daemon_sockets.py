"""The two Unix sockets between this process and its p2pd, kept usable when their files are deleted.

Each side connects anew for every stream, and p2pd cannot be told to listen again. On Linux, a descriptor of a
socket's file is a name for it in /proc that only this user can follow, and that no cleaner can remove.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from hivemind.p2p import P2P
from hivemind.utils.multiaddr import Multiaddr


@contextlib.asynccontextmanager
async def pin_sockets(daemon: P2P) -> AsyncIterator[bool]:
    """Yields true if the files are needed no more. Enter it before any stream handler is added."""
    control = daemon._client.control
    with contextlib.ExitStack() as stack:
        if not (name := _pin(control.daemon_connector.control_maddr["unix"], stack)):
            yield False
            return
        control.daemon_connector.control_maddr = Multiaddr(f"/unix{name}")
        path = control.listen_maddr["unix"]
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        control.listen_maddr = Multiaddr(f"/unix{_hold(path, stack)}")
        server = await asyncio.start_unix_server(control._handler, sock=listener)
        stack.callback(server.close)
        # hivemind listens by itself only where it finds no such task, and cancels it at its shutdown.
        daemon._listen_task = asyncio.create_task(asyncio.Event().wait())
        yield True


def _pin(path: str, stack: contextlib.ExitStack) -> str | None:
    """The lasting name of a listening socket, if this system has such names."""
    if not hasattr(os, "O_PATH"):
        return None
    try:
        # Root owns this folder of a process that has gained capabilities, and p2pd could not follow the name.
        if Path("/proc/self/fd").stat().st_uid != os.geteuid():
            return None
        name = _hold(path, stack)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(name)
    except OSError:
        return None
    return name


def _hold(path: str, stack: contextlib.ExitStack) -> str:
    descriptor = os.open(path, os.O_PATH)
    stack.callback(os.close, descriptor)
    # Not /proc/self, since p2pd follows the name too.
    return f"{Path('/proc/self').resolve()}/fd/{descriptor}"
