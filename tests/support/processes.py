"""Real processes for tests and benchmarks. None outlives the one that started it."""

import contextlib
import functools
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import warm_start

ROOT = Path(__file__).parents[2]
PETALGATE = str(Path(sys.executable).with_name("petalgate"))
RUNNING = []

_numbers = itertools.count()
# Below those that the system hands out, and apart from those of a test process that runs beside this one.
_ports = itertools.count(10000 + os.getpid() % 90 * 100)


def wait_for(condition, what, timeout=180):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"waited {timeout} s for {what}"
        # Polling takes CPU time from what is being waited for.
        time.sleep(min(max(waited / 30, 0.05), 0.25))
    return value


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.cache
def _reaper():
    script = Path(__file__).with_name("reaper.py")
    return subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    )


class Process:
    def __init__(self, command, folder, env=None, name="process", *, cold=False):
        """A `cold` one is a new interpreter, also where warm starts are enabled."""
        self._cold = cold
        self.command = [str(part) for part in command]
        self.log_path = Path(folder) / f"{name}-{next(_numbers)}.log"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PETALGATE_")}
        self._env = {**inherited, "PETALGATE_DATA_DIR": str(Path(folder) / "data"), **(env or {})}
        self._folder = folder
        self.start()

    def start(self):
        with self.log_path.open("wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            options |= {"env": self._env, "cwd": self._folder, "start_new_session": True}
            fork = None if self._cold else warm_start.popen(self.command, **options)
            self._popen = fork or subprocess.Popen(self.command, **options)
        self.pid = self._popen.pid
        _reaper().stdin.write(b"+%d\n" % self.pid)
        RUNNING.append(self)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern, timeout=360):
        def found():
            ended = self._popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"{self.command} ended without printing {pattern!r}:\n{self.log}"
            return match

        return wait_for(found, f"{pattern!r} in {self.log_path}", timeout)

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=180):
        return self._popen.wait(timeout)

    def family(self):
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]

    def close(self):
        if self not in RUNNING:
            return
        if self._popen.poll() is None and "up" in self.command:
            # Two signals end it at once, and it still removes its scratch folder.
            self.signal(signal.SIGINT)
            self.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        _reaper().stdin.write(b"-%d\n" % self.pid)
        RUNNING.remove(self)
