"""One supervised process: its log, its restarts and its end."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from petalgate.launch.spawner import Spawned, Spawner
from petalgate.launch.voice import Voice
from petalgate_proto.process import ERROR_PREFIX, StartupError
from petalgate_proto.settings import Settings

MAX_CRASHES = 5
_FIRST_BACKOFF_SECONDS = 0.25
# A process that has served this long was lost, rather than crashing again.
_STABLE_SECONDS = 10
# Its twin is rebuilding the moved streams, and a start would take a core from that.
_REPLAY_SECONDS = 2
_MAX_LOG_BYTES = 64 * 2**20


class Child:
    def __init__(
        self,
        name: str,
        role: str,
        settings: Settings,
        logdir: Path,
        voice: Voice,
        *,
        twinned: bool,
        remote: bool,
        spawner: Spawner | None = None,
    ) -> None:
        """A `twinned` process has another that does the same work. A `remote` one is not on the gateway's machine."""
        self.name = name
        self.role = role
        self.log_path = logdir / f"{name}.log"
        # When this run of the process was first seen serving.
        self.serving_since: float | None = None
        self._twinned = twinned
        self._voice = voice
        self._settings = settings
        self._remote = remote
        self._spawner = spawner or Spawner()
        self._run: Spawned | None = None
        self._last_line = ""
        self._stopping = False

    @property
    def pid(self) -> int | None:
        return self._run.process.pid if self._run and self._run.process.poll() is None else None

    async def supervise(self, may_restart: Callable[[], bool]) -> None:
        """Keeps the process running until `stop`. Raises when it cannot."""
        crashes = 0
        while not self._stopping:
            ending = await self._run_once()
            if self._stopping:
                return
            explained = self._last_line.startswith(ERROR_PREFIX)
            cause = (
                self._last_line.removeprefix(ERROR_PREFIX) if explained else f"{ending}; see {self.log_path}"
            )
            if explained and not may_restart():
                raise StartupError(cause)
            served = None if self.serving_since is None else time.monotonic() - self.serving_since
            clean = self._run is not None and self._run.process.returncode == 0
            crashes = 1 if served is not None and (clean or served > _STABLE_SECONDS) else crashes + 1
            self.serving_since = None
            if crashes >= MAX_CRASHES:
                raise StartupError(f"gave up on {self.name}, which ended {crashes} times in a row: {cause}")
            backoff = _FIRST_BACKOFF_SECONDS * 2 ** (crashes - 1)
            if self._twinned and served is not None and not clean:
                backoff = max(backoff, _REPLAY_SECONDS)
            self._voice.say(f"{self.name} {ending}; restarting it in {backoff:g} s")
            await asyncio.sleep(backoff)

    def stop(self) -> None:
        self._stopping = True
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                # A stopped process would not act on it.
                os.kill(pid, signal.SIGCONT)

    def kill(self) -> None:
        self._stopping = True
        if pid := self.pid:
            _kill_group(pid)

    async def _run_once(self) -> str:
        # Its own group keeps the terminal's Ctrl-C from it, so that roles stop in order, and holds its p2pd.
        self._run = process, stdin, stdout = self._spawner.spawn(
            self.role, self._settings, remote=self._remote
        )
        self._last_line = ""
        relay = asyncio.create_task(self._relay(stdout))
        try:
            while (code := process.poll()) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            _kill_group(process.pid)
            stdin.close()
            await asyncio.wait([relay], timeout=1)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    async def _relay(self, stdout: BinaryIO) -> None:
        output = asyncio.StreamReader()
        # The transport closes the pipe at its end.
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), stdout
        )
        while True:
            try:
                line = await output.readline()
            except ValueError:
                line = b"(a line of over 64 KiB was left out)\n"
            if not line:
                return
            self._last_line = line.decode(errors="replace").rstrip()
            self._append_to_log(line)
            # An error at the start is the supervisor's to report, once.
            if self.serving_since or not self._last_line.startswith(ERROR_PREFIX):
                self._voice.relay(self.name, self._last_line)

    def _append_to_log(self, line: bytes) -> None:
        # A full disk must not stop the service; the terminal still gets the line.
        with contextlib.suppress(OSError):
            with self.log_path.open("ab") as log:
                log.write(line)
                full = log.tell() > _MAX_LOG_BYTES
            if full:
                self.log_path.replace(self.log_path.with_suffix(".log.1"))


def _kill_group(pid: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
