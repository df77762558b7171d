"""The gateway's listening socket."""

import errno
import socket

from petalgate_proto.process import StartupError
from petalgate_proto.values import join_address

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is in use; stop what holds it, or choose another with --port"
            ) from error
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {error}; change --host or --port"
        ) from error
