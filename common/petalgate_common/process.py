"""How a role's process starts: its settings, its log, its tie to `petalgate up` and its exit."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from petalgate_proto.logs import start_logging

# Settings travel as JSON in the environment, so no value shows on a command line.
SETTINGS_VARIABLE = "_PETALGATE_SETTINGS"
# Set by `up`, which holds the other end of the process's standard input.
SUPERVISED_VARIABLE = "_PETALGATE_SUPERVISED"
ERROR_PREFIX = "error: "


class StartupError(Exception):
    """A fault that the user can mend. The message is one line that says how."""


def supervised_pid() -> int | None:
    """None also on a machine that has joined: on the gateway's, the id would be some other process's."""
    return os.getpid() if os.environ.get(SUPERVISED_VARIABLE, "remote") != "remote" else None


def run_role(main: Callable[[], None], log_level: str, log_format: str = "text") -> NoReturn:
    start_logging(log_level, log_format)
    if SUPERVISED_VARIABLE in os.environ:
        threading.Thread(target=_die_with_supervisor, daemon=True).start()
    code = 1
    try:
        main()
        code = 0
    except StartupError as error:
        print(ERROR_PREFIX + " ".join(str(error).split()), file=sys.stderr)
    except KeyboardInterrupt:
        code = 130
    except Exception:
        logging.getLogger(__name__).exception("crashed")
    sys.stdout.flush()
    sys.stderr.flush()
    # A plain exit would wait for a thread that is still inside a step or a download.
    os._exit(code)


class Shutdown:
    """The first SIGINT or SIGTERM sets `asked`; a second one sets `forced`, which ends the grace period."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.forced = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)

    def _signalled(self) -> None:
        (self.forced if self.asked.is_set() else self.asked).set()

    async def drain(self, busy: Callable[[], bool], grace_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + grace_seconds
        while busy() and clock() < deadline and not self.forced.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def _die_with_supervisor() -> None:
    # The pipe closes however the supervisor ends, SIGKILL included, and on every system.
    while os.read(0, 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)
