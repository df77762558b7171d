"""Starts the processes of a machine: from a fork server on Linux, and otherwise each as a new interpreter."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from petalgate.launch.roles import role_command, role_environment
from petalgate_proto.forking import FORK_SERVER_ROLE, READY, ForkRequest, ForkServerSettings
from petalgate_proto.process import SETTINGS_VARIABLE, SUPERVISED_VARIABLE
from petalgate_proto.settings import Settings

_PR_SET_CHILD_SUBREAPER = 36
# A fork takes some milliseconds. A server that is silent for this long is killed.
_FORK_TIMEOUT_SECONDS = 10


class _Fork:
    """The part of `subprocess.Popen` that supervision needs, for a process that we adopted."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        self._reap(os.WNOHANG)
        return self.returncode

    def wait(self) -> int:
        self._reap(0)
        assert self.returncode is not None
        return self.returncode

    def _reap(self, options: int) -> None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)


class Spawned(NamedTuple):
    """A child of this process that leads its own process group. The caller reaps it and closes both pipes."""

    process: subprocess.Popen[bytes] | _Fork
    # The process kills its group when this closes.
    stdin: BinaryIO
    stdout: BinaryIO


class Spawner:
    """Owns the fork server, which imports torch once for the whole machine. Only the main thread calls it.

    A fork is the supervisor's own child and needs the server no more, so losing the server only slows restarts.
    """

    def __init__(self) -> None:
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start_server(self, settings: ForkServerSettings) -> None:
        """Waits for its imports. On macOS there is none, since system libraries do not survive a fork."""
        if sys.platform != "linux" or self._server:
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            server = subprocess.Popen(
                role_command(FORK_SERVER_ROLE),
                env=role_environment(settings),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        self._server = server, ours
        if ours.recv(len(READY)) == READY:
            ours.settimeout(_FORK_TIMEOUT_SECONDS)
        else:
            self.close()

    def close(self) -> None:
        if self._server:
            (server, connection), self._server = self._server, None
            server.kill()
            server.wait()
            connection.close()

    def spawn(self, role: str, settings: Settings, *, remote: bool = False) -> Spawned:
        """A `remote` process is not on the gateway's machine."""
        variables = {
            SETTINGS_VARIABLE: settings.model_dump_json(),
            SUPERVISED_VARIABLE: "remote" if remote else "1",
        }
        if self._server and role != "gateway":
            try:
                return self._spawn(role, variables, self._server[1])
            except OSError:
                self.close()
        return self._spawn(role, variables, None)

    def _spawn(self, role: str, variables: dict[str, str], server: socket.socket | None) -> Spawned:
        # Its output is the plan, and it draws its progress on the terminal.
        preparing = role == "prepare"
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            (their_stdin, stdin), (stdout, their_stdout) = _pipe(), _pipe()
            for stack, ends in ((theirs, (their_stdin, their_stdout)), (on_failure, (stdin, stdout))):
                for end in ends:
                    stack.enter_context(end)
            streams = [their_stdin.fileno(), their_stdout.fileno(), 2 if preparing else their_stdout.fileno()]
            process: subprocess.Popen[bytes] | _Fork
            if server:
                request = {"role": role, "variables": variables, "new_session": preparing}
                process = _fork(server, ForkRequest.model_validate(request), streams)
            else:
                process = subprocess.Popen(
                    role_command(role),
                    env={**os.environ, **variables},
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                    start_new_session=preparing,
                    process_group=None if preparing else 0,
                )
            on_failure.pop_all()
        return Spawned(process, stdin, stdout)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _fork(server: socket.socket, request: ForkRequest, streams: list[int]) -> _Fork:
    with _adopting_orphans():
        socket.send_fds(server, [request.model_dump_json().encode()], streams)
        if not (answer := server.recv(32)):
            raise ConnectionError("the fork server has ended")
    return _Fork(int(answer))


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Only for the moment of a fork: the p2pd of a killed node would otherwise stay as our zombie."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
