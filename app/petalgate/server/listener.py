"""The gateway's listening socket."""

import errno
import socket

from petalgate_common.config.values import family_of, join_address
from petalgate_common.errors import StartupError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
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
