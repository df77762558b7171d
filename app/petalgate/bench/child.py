"""A process that a benchmark starts."""

import collections
import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Self

import psutil

from petalgate.bench.output import log_line
from petalgate_common.errors import StartupError
from petalgate_common.process import ERROR_PREFIX

POLL_SECONDS = 0.05
_GRACE_SECONDS = 20
_REAP_SECONDS = 5
_MAX_LINE_BYTES = 2**16


class ManagedProcess:
    """Owns a process group and a thread that relays its log. Leaving the `with` block ends the whole tree."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None, *, quiet: bool = False
    ) -> None:
        self.name = name
        self._quiet = quiet
        self._lines: collections.deque[str] = collections.deque(maxlen=100)
        self._process = subprocess.Popen(
            command,
            env={**(env or os.environ), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._root = psutil.Process(self._process.pid)
        # Kills the group when its standard input closes, which happens even if we are killed.
        self._killer = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{self._process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Listed first: those with a group of their own cannot be found once their parent is gone.
        tree = self.tree()
        try:
            # macOS answers EPERM for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(self._runs_in_group, tree)) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        finally:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._killer.communicate(timeout=_REAP_SECONDS)
                self._process.wait(_REAP_SECONDS)
            self._relay.join(1)

    def tree(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.Error:
            return []

    def require_running(self) -> None:
        if (code := self._process.poll()) is None:
            return
        self._relay.join(1)
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        last_line = f": {self._lines[-1].removeprefix(ERROR_PREFIX)}" if self._lines else ""
        raise StartupError(f"{self.name} {ending}{last_line}")

    def wait_for_word_after(self, marker: str, seconds: float = 60) -> str:
        """Waits until the log has `marker`, as in "listening on ADDRESS"."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for line in self._lines.copy():
                if words := line.partition(marker)[2].split():
                    return words[0]
            self.require_running()
            time.sleep(POLL_SECONDS)
        raise StartupError(f"{self.name} did not start within {seconds:g} s")

    def _relay_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            while data := log.readline(_MAX_LINE_BYTES):
                if line := data.decode(errors="replace").rstrip():
                    self._lines.append(line)
                    if not self._quiet:
                        log_line(line, self.name)

    def _runs_in_group(self, process: psutil.Process) -> bool:
        try:
            return process.status() != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) == self._process.pid
        except (OSError, psutil.Error):
            return False
