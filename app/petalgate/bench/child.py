"""A process that a benchmark starts: its merged log, and the end of its whole tree."""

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

from petalgate.bench.output import say
from petalgate_proto.process import ERROR_PREFIX, StartupError

POLL_SECONDS = 0.05
_GRACE_SECONDS = 20
_REAP_SECONDS = 5
_MAX_LINE_BYTES = 2**16


class Child:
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
        # Its pipe closes however we end, SIGKILL included.
        self._guard = subprocess.Popen(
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
            self._signal_group(signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(self._runs_in_group, tree)) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        finally:
            self._signal_group(signal.SIGKILL)
            for member in tree:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            self._guard.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.communicate(timeout=_REAP_SECONDS)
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
        last_words = f": {self._lines[-1].removeprefix(ERROR_PREFIX)}" if self._lines else ""
        raise StartupError(f"{self.name} {ending}{last_words}")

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
                        say(line, self.name)

    def _runs_in_group(self, member: psutil.Process) -> bool:
        try:
            return member.status() != psutil.STATUS_ZOMBIE and os.getpgid(member.pid) == self._process.pid
        except (OSError, psutil.Error):
            return False

    def _signal_group(self, number: int) -> None:
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
