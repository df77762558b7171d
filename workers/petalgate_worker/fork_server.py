"""The fork server: imports torch, transformers and Petals once, and forks the processes of a machine. Linux only.

It never computes, opens a device or makes a gRPC channel, so that a fork inherits nothing but modules.
"""

import ctypes
import gc
import importlib
import importlib.metadata
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from petalgate_common import fork_protocol
from petalgate_common.fork_protocol import FORK_SERVER_ROLE, ForkRequest, ForkServerSettings
from petalgate_common.logs import start_logging

_log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


def serve_forks(settings: ForkServerSettings) -> str:
    """Returns only in a new process, with its role. The supervisor does without a server that has ended."""
    # The socket closes with the supervisor too, but nothing reads it during the imports.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    start_logging(settings.log_level, settings.log_format)
    try:
        _import(settings.modules)
        with socket.socket(fileno=os.dup(0)) as supervisor:
            supervisor.send(fork_protocol.READY)
            while True:
                message, streams, _, _ = socket.recv_fds(supervisor, fork_protocol.MAX_REQUEST_BYTES, 3)
                if not message:
                    os._exit(0)
                request = ForkRequest.model_validate_json(message)
                pid = _fork_detached(new_session=request.new_session)
                for number, stream in enumerate(streams):
                    if not pid:
                        os.dup2(stream, number)
                    os.close(stream)
                if not pid:
                    _take_role(request)
                    return request.role
                supervisor.send(b"%d" % pid)
    except Exception as error:
        # If the cause is a fault of the installation, the first process that starts without us explains it.
        _log.debug("the fork server ends: %r", error)
        os._exit(1)


def _import(modules: tuple[str, ...]) -> None:
    descriptors = _count("fd")
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    if _count("fd") > descriptors:
        # A search for a package's version leaves Petals' wheel open, in a cache and then in a reference cycle.
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        gc.collect()
    # A collection in a fork would otherwise write to, and so copy, every page of objects.
    gc.freeze()
    gc.enable()
    # OpenBLAS stops its threads at a fork. Any other thread, or an open device, means a runtime such as
    # OpenMP, gRPC or CUDA that has started and would not work in a fork.
    if threading.active_count() == 1:
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    if _count("task") > 1 or _count("fd") > descriptors:
        _log.info("the start will be slower: an import left a thread or a file open, so forking is unsafe")
        os._exit(1)


def _count(entries: str) -> int:
    return len(list(Path("/proc/self", entries).iterdir()))


def _fork_detached(*, new_session: bool) -> int:
    """As `os.fork`, but through a parent that ends at once, so that the supervisor adopts the new process."""
    reading, writing = os.pipe()
    if not (parent := os.fork()):
        os.close(reading)
        if os.fork():
            os._exit(0)
        if new_session:
            os.setsid()
        else:
            os.setpgid(0, 0)
        os.write(writing, b"%d" % os.getpid())
        os.close(writing)
        return 0
    os.close(writing)
    os.waitpid(parent, 0)
    with os.fdopen(reading, "rb") as answer:
        return int(answer.read())


def _take_role(request: ForkRequest) -> None:
    os.environ.update(request.variables)
    # Python seeds `random` anew in a fork. NumPy does not, and Petals draws from it to choose blocks.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    _show_in_command_line(request.role)


def _show_in_command_line(role: str) -> None:
    """Writes the role over the last argument, so that `ps` shows what it would for a process started anew."""
    # Field 49 of proc_pid_stat(5), arg_end. Kernels that hide it give 0.
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    end = int(fields[46]) if len(fields) > 46 else 0
    last = FORK_SERVER_ROLE.encode() + b"\0"
    if end and ctypes.string_at(end - len(last), len(last)) == last:
        ctypes.memmove(end - len(last), role.encode().ljust(len(last), b"\0"), len(last))
