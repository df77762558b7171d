"""Starts the processes of a machine: from a fork server on Linux, and otherwise each as a new interpreter."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from pydantic import ValidationError

from petalgate_common.config.provision_messages import MachinePlan, PrepareReply, PrepareRequest
from petalgate_common.config.settings import Settings
from petalgate_common.errors import StartupError
from petalgate_common.fork_protocol import FORK_SERVER_ROLE, READY, ForkRequest, ForkServerSettings
from petalgate_common.process import SETTINGS_VARIABLE, SOCKETS_VARIABLE, SUPERVISED_VARIABLE, receive_error
from petalgate_common.roles import role_command, role_environment

_PR_SET_CHILD_SUBREAPER = 36
# A fork takes some milliseconds. A server that is silent for this long is killed.
_FORK_TIMEOUT_SECONDS = 10
_MAX_REPLY_BYTES = 2**20

PlanCallback = Callable[[MachinePlan], None]


@dataclass
class _Fork:
    """The part of `subprocess.Popen` that supervision needs, for a process that we adopted."""

    pid: int
    returncode: int | None = None

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


class Spawned(NamedTuple):
    """A child that leads its own process group. The caller reaps it, and closes `control` and `stdout`."""

    process: subprocess.Popen[bytes] | _Fork
    control: socket.socket
    stdout: BinaryIO


class Spawner:
    """Owns the fork server, which imports torch once for the whole machine. Only the main thread calls it.

    A fork is the supervisor's own child and needs the server no more, so losing the server only slows restarts.
    """

    def __init__(self) -> None:
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # A server has found that it cannot fork, and another would spend its imports to find the same.
        self._refused = False
        self._starting = asyncio.Lock()

    async def start_server(self, settings: ForkServerSettings) -> None:
        """Waits for its imports. On macOS there is none, since system libraries do not survive a fork."""
        async with self._starting:
            if sys.platform != "linux" or self._server or self._refused:
                return
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                server = subprocess.Popen(  # noqa: ASYNC220
                    role_command(FORK_SERVER_ROLE),
                    env=role_environment(settings),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    process_group=0,
                )
            ours.setblocking(False)
            ready = False
            try:
                ready = await asyncio.get_running_loop().sock_recv(ours, len(READY)) == READY
                self._refused = not ready
                ours.settimeout(_FORK_TIMEOUT_SECONDS)
            finally:
                self._server = server, ours
                if not ready:
                    self.close()

    def close(self) -> None:
        if self._server:
            (server, connection), self._server = self._server, None
            server.kill()
            server.wait()
            connection.close()

    async def prepare(self, request: PrepareRequest, on_plan: PlanCallback | None = None) -> PrepareReply:
        """Runs the `prepare` role to its end. As a process, it keeps torch and the devices out of the launcher."""
        process, control, stdout = self.spawn("prepare", request)
        reply, lines = PrepareReply(), asyncio.StreamReader(_MAX_REPLY_BYTES)
        loop = asyncio.get_running_loop()
        with control, stdout, ThreadPoolExecutor(1) as waiter:
            exited = waiter.submit(process.wait)
            try:
                pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), stdout)
                with contextlib.closing(pipe):
                    async for line in lines:
                        # A library may print too.
                        with contextlib.suppress(ValidationError):
                            reply = PrepareReply.model_validate_json(line)
                            if reply.plan and on_plan:
                                on_plan(reply.plan)
                code = await asyncio.wrap_future(exited)
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGKILL)
            if error := receive_error(control):
                raise error
        if code < 0:
            raise StartupError(f"the download was killed by {signal.Signals(-code).name}; try again")
        if code:
            raise StartupError(f"getting {request.model} crashed; the launcher's output has the traceback")
        return reply

    def spawn(
        self, role: str, settings: Settings, *, remote: bool = False, sockets: Sequence[socket.socket] = ()
    ) -> Spawned:
        """A `remote` process is not on the gateway's machine. It gets `sockets` from `supervisor_sockets`."""
        supervised = "remote" if remote else "1"
        variables = {SETTINGS_VARIABLE: settings.to_json(), SUPERVISED_VARIABLE: supervised}
        if sockets:
            variables[SOCKETS_VARIABLE] = str(len(sockets))
        if self._server and role != "gateway":
            try:
                return _spawn(role, variables, sockets, self._server[1])
            except OSError:
                self.close()
        return _spawn(role, variables, sockets, None)


def _spawn(
    role: str, variables: dict[str, str], sockets: Sequence[socket.socket], fork_server: socket.socket | None
) -> Spawned:
    # The output of `prepare` is the plan, and it draws its progress on the terminal.
    preparing = role == "prepare"
    control, their_control = socket.socketpair()
    reading, writing = os.pipe()
    with their_control, os.fdopen(writing, "wb"), contextlib.ExitStack() as on_failure:
        ours = on_failure.enter_context(control), on_failure.enter_context(os.fdopen(reading, "rb"))
        if sockets:
            socket.send_fds(control, [b"\0"], [each.fileno() for each in sockets])
        stdin, stdout, stderr = their_control.fileno(), writing, 2 if preparing else writing
        process: subprocess.Popen[bytes] | _Fork
        if fork_server:
            request = ForkRequest(role=role, variables=variables, new_session=preparing)
            process = _fork(fork_server, request, [stdin, stdout, stderr])
        else:
            process = subprocess.Popen(
                role_command(role),
                env={**os.environ, **variables},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=preparing,
                process_group=None if preparing else 0,
            )
        on_failure.pop_all()
    return Spawned(process, *ours)


def _fork(server: socket.socket, request: ForkRequest, streams: list[int]) -> _Fork:
    # We adopt orphans only for the moment of a fork, since we reap none outside our children's process groups.
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    try:
        socket.send_fds(server, [request.model_dump_json().encode()], streams)
        if not (answer := server.recv(32)):
            raise ConnectionError("the fork server has ended")
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    return _Fork(int(answer))
