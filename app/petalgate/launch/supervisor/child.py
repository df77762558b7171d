"""One supervised process: its log, its restarts and its exit."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import BinaryIO

from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.spawner import Spawned, Spawner
from petalgate_common.async_tasks import race
from petalgate_common.config.settings import Settings
from petalgate_common.errors import StartupError
from petalgate_common.process import ERROR_PREFIX, receive_error

MAX_CRASHES = 5
# On top of a role's own grace period, before it is killed.
EXIT_SECONDS = 5
_FIRST_BACKOFF_SECONDS = 0.25
# A process that ends after serving this long starts a new count of crashes.
_STABLE_SECONDS = 10
# The replica of a lost process recomputes its streams' KV caches, and a restart would take a core from that.
_REPLAY_SECONDS = 2
_RETRY_SECONDS = 1
_MAX_LOG_BYTES = 64 * 2**20


def kill_group(pid: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _wait_for_group(spawned: Spawned) -> int:
    """Returns the child's exit status once it has ended, and kills what is left of its process group."""
    code = spawned.process.wait()
    kill_group(spawned.process.pid)
    # Its orphans are ours to reap if it ended during the fork of another, or if we are a container's process 1.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-spawned.process.pid, 0)
    return code


@dataclass(eq=False)
class SupervisedProcess:
    """Keeps one role running and writes its log file. It owns the process, and lives on the supervisor's loop."""

    name: str
    role: str
    settings: Settings
    logdir: Path
    log: LogMux
    _: KW_ONLY
    # Another process does the same work.
    has_replica: bool = False
    # It is not on the gateway's machine.
    remote: bool
    spawner: Spawner = field(default_factory=Spawner)
    # Both are of the current run, and None between runs.
    pid: int | None = None
    serving_since: float | None = None

    def __post_init__(self) -> None:
        self.log_path = self.logdir / f"{self.name}.log"
        self._stopping = asyncio.Event()

    async def supervise(self, may_restart: Callable[[], bool]) -> None:
        """Keeps the process running until `stop`. Raises when it cannot."""
        crashes = 0
        while not self._stopping.is_set():
            ended = await self._run_once()
            if self._stopping.is_set():
                return
            if ended is None:
                self.log.info(f"{self.name} is finishing its streams; starting another for new requests")
                crashes, self.serving_since = 0, None
                continue
            code, error = ended
            if error and not may_restart():
                raise error
            if error and code == os.EX_TEMPFAIL:
                self.log.info(f"{self.name} cannot start; trying again in {_RETRY_SECONDS} s: {error}")
                await self._stand_in(race(asyncio.sleep(_RETRY_SECONDS), self._stopping.wait()))
                continue
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            uptime = time.monotonic() - self.serving_since if self.serving_since else 0
            self.serving_since = None
            crashes = 1 if uptime > _STABLE_SECONDS or (uptime and code == 0) else crashes + 1
            if crashes >= MAX_CRASHES:
                cause = error or f"{how}; see {self.log_path}"
                raise StartupError(f"gave up on {self.name}, which ended {crashes} times in a row: {cause}")
            backoff = _FIRST_BACKOFF_SECONDS * 2 ** (crashes - 1)
            if self.has_replica and uptime and code != 0:
                backoff = max(backoff, _REPLAY_SECONDS)
            self.log.info(f"{self.name} {how}; restarting it in {backoff:g} s")
            await race(asyncio.sleep(backoff), self._stopping.wait())

    def stop(self) -> None:
        self._stopping.set()
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
                # A suspended process would not act on the SIGTERM.
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._stopping.set()
        if self.pid:
            kill_group(self.pid)

    async def _stand_in(self, pause: Awaitable[None]) -> None:
        """Waits out the pause after a `TemporaryError`."""
        await pause

    async def _run_once(self) -> tuple[int, StartupError | None] | None:
        """The exit status and the error. None says that the process still drains, and may be replaced now."""
        # Its own group keeps the terminal's Ctrl-C from it, so that roles stop in order, and holds its p2pd.
        spawned = self.spawner.spawn(self.role, self.settings, remote=self.remote)
        self.pid = spawned.process.pid
        return await self._wait(spawned)

    async def _wait(self, spawned: Spawned) -> tuple[int, StartupError | None]:
        process, control, stdout = spawned
        relay = asyncio.create_task(self._relay(stdout))
        # The loop's own executor has fewer threads than there may be children.
        with control, ThreadPoolExecutor(1) as waiter:
            try:
                code = await asyncio.wrap_future(waiter.submit(_wait_for_group, spawned))
            finally:
                kill_group(process.pid)
                if self.pid == process.pid:
                    self.pid = None
                await asyncio.wait([relay], timeout=1)
            if error := receive_error(control):
                # The error of a process that never served is printed once, when the supervisor gives up.
                self._write_log(f"{ERROR_PREFIX}{error}\n".encode(), echo=bool(self.serving_since))
        return code, error

    async def _relay(self, stdout: BinaryIO) -> None:
        loop, output = asyncio.get_running_loop(), asyncio.StreamReader()
        # The transport closes the pipe at its end.
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(output), stdout)
        while not output.at_eof():
            try:
                if line := await output.readline():
                    self._write_log(line)
            except ValueError:
                self._write_log(b"(a line of over 64 KiB was left out)\n")

    def _write_log(self, line: bytes, *, echo: bool = True) -> None:
        # A full disk must not stop the service; the terminal still gets the line.
        with contextlib.suppress(OSError):
            with self.log_path.open("ab") as file:
                file.write(line)
            if self.log_path.stat().st_size > _MAX_LOG_BYTES:
                self.log_path.replace(self.log_path.with_suffix(".log.1"))
        if echo:
            self.log.relay(self.name, line.decode(errors="replace").rstrip())
