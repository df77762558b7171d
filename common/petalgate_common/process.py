"""How a role's process (gateway, worker, node, ...) runs: its logging, its tie to a supervisor, and its exit.

A supervised process has one end of a control socket as its standard input. It sends its `StartupError` there, and
kills its process group when the other end closes.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from petalgate_common.errors import StartupError, TemporaryError
from petalgate_common.logs import start_logging
from petalgate_common.tracing.tracer import stop_tracing

# Settings travel as JSON in the environment, so no value shows on a command line.
SETTINGS_VARIABLE = "_PETALGATE_SETTINGS"
# Set by a supervisor: "remote" on a machine other than the gateway's, and otherwise "1".
SUPERVISED_VARIABLE = "_PETALGATE_SUPERVISED"
# How many sockets the supervisor has sent on the control socket, as its only message.
SOCKETS_VARIABLE = "_PETALGATE_SOCKETS"
ERROR_PREFIX = "error: "
# It fits the smallest socket buffer, that of macOS, so the sender never blocks.
_MAX_ERROR_BYTES = 8000


def supervised_pid() -> int | None:
    """This process's id, if a supervisor on the gateway's machine runs it. Only there does the id mean anything."""
    return os.getpid() if os.environ.get(SUPERVISED_VARIABLE, "remote") != "remote" else None


@functools.cache
def supervisor_sockets() -> tuple[socket.socket, ...]:
    """The sockets that the supervisor gave this process, if any."""
    if not (count := int(os.environ.pop(SOCKETS_VARIABLE, 0))):
        return ()
    with socket.socket(fileno=os.dup(0)) as control:
        descriptors = socket.recv_fds(control, 1, count)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return tuple(socket.socket(fileno=descriptor) for descriptor in descriptors)


def run_role(main: Callable[[], None], log_level: str, log_format: str = "text") -> NoReturn:
    start_logging(log_level, log_format)
    if SUPERVISED_VARIABLE in os.environ:
        # Before the thread below, whose read would drop them.
        supervisor_sockets()
        threading.Thread(target=_die_with_supervisor, daemon=True).start()
    code = 1
    try:
        main()
        code = 0
    except StartupError as error:
        _report_error(" ".join(str(error).split()))
        if isinstance(error, TemporaryError) and SUPERVISED_VARIABLE in os.environ:
            code = os.EX_TEMPFAIL
    except KeyboardInterrupt:
        code = 130
    except Exception:
        logging.getLogger(__name__).exception("crashed")
    stop_tracing()
    sys.stdout.flush()
    sys.stderr.flush()
    # A plain exit would wait for a thread that is still inside a step or a download.
    os._exit(code)


def _report_error(message: str) -> None:
    if SUPERVISED_VARIABLE in os.environ:
        with contextlib.suppress(OSError):
            os.write(0, message.encode(errors="replace")[:_MAX_ERROR_BYTES])
            return
    print(ERROR_PREFIX + message, file=sys.stderr)


def receive_error(control: socket.socket) -> StartupError | None:
    """The error that ended a supervised process, if it sent one. Call it once the process has exited."""
    with contextlib.suppress(OSError):
        if message := control.recv(_MAX_ERROR_BYTES, socket.MSG_DONTWAIT):
            return StartupError(message.decode(errors="replace"))
    return None


class Shutdown:
    """The first SIGINT or SIGTERM sets `requested`; a second one sets `forced`, which ends the grace period."""

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self.forced = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)

    def _signalled(self) -> None:
        (self.forced if self.requested.is_set() else self.requested).set()

    async def drain(self, busy: Callable[[], bool], grace_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + grace_seconds
        while busy() and clock() < deadline and not self.forced.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def _die_with_supervisor() -> None:
    # The socket closes however the supervisor ends, SIGKILL included, and on every system.
    with contextlib.suppress(ConnectionResetError):
        while os.read(0, 1):
            pass
    os.killpg(os.getpid(), signal.SIGKILL)
