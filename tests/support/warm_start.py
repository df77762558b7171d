"""Starts Python programs as forks of a template process that has already imported their libraries.

Importing torch, transformers and hivemind takes longer than most tests do. A fork is otherwise like a new
interpreter: it is a child of the process that asked, with its own command line, environment, folder and streams.
When it execs or spawns Python in turn, as `petalgate node` and `petalgate up` do, that start is warm too.

Run as a script, this file is the template. It imports only the standard library, so any venv can run it. Linux only.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

# Variables that take effect while Python starts or a library loads. A fork cannot have other values for them.
_READ_AT_IMPORT = (
    "PYTHONPATH",
    "LD_",
    "OMP_",
    "GOMP_",
    "MKL_",
    "ATEN_",
    "TORCH_",
    "CUDA_",
    "TRITON_",
    "TRANSFORMERS_",
)
_SUPERVISORS = {"up", "join", "start"}
_MAX_REQUEST_BYTES = 2**20
# Room for a fork's command line, which is written over the template's.
_PADDING = " " * 4096
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)
_templates = []


def enable(python, preload, env=None, subcommands=None):
    """From now on `python` starts warm, given `env`. The first template that suits a command is used.

    `preload` is the script that makes the template's imports, with its arguments.
    """
    if sys.platform == "linux":
        _templates.append(Template(python, os.environ | (env or {}), preload, subcommands))


def popen(command, *, env, cwd, stdin, stdout, stderr, start_new_session=False, process_group=None):
    """As `subprocess.Popen`. Gives None if no template suits the command."""
    command, network = [str(word) for word in command], "/proc/thread-self/ns/net"
    if command[0] == "nsenter" and command[1].startswith("--net="):
        network, command = command[1].removeprefix("--net="), command[2:]
    if Path(command[0]).name == "petalgate":
        command = [str(Path(command[0]).with_name(Path(sys.executable).name)), *command]
    template = next((each for each in _templates if each.suits(command, env)), None)
    if template is None or subprocess.PIPE in (stdin, stdout, stderr):
        return None
    request = {"command": command, "env": dict(env), "cwd": str(cwd)}
    request |= {"new_session": start_new_session, "new_group": process_group == 0}
    with Path(os.devnull).open("r+b") as null, Path(network).open() as namespace:
        streams = [null if stream == subprocess.DEVNULL else stream for stream in (stdin, stdout, stderr)]
        descriptors = [each if isinstance(each, int) else each.fileno() for each in (*streams, namespace)]
        return Fork(template.fork(request, descriptors))


def _subcommand(command):
    """The `up` of `python petalgate up`."""
    return command[2] if len(command) > 2 else None


class Fork:
    """The part of `subprocess.Popen` that tests and the supervisor use."""

    def __init__(self, pid):
        self.pid = pid
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class Template:
    """The connection to one template process, which starts at its first use and ends when the connection closes."""

    def __init__(self, python, env, preload=(), subcommands=None, connection=None):
        self._python, self._env, self._preload = str(python), dict(env), preload
        self._subcommands = subcommands
        self._connection = connection
        self._lock = threading.Lock()

    def suits(self, command, env):
        if self._subcommands and _subcommand(command) not in self._subcommands:
            return False
        names = {name for name in (*env, *self._env) if name.startswith(_READ_AT_IMPORT)}
        same_imports = all(env.get(name) == self._env.get(name) for name in names)
        fits = len(os.fsencode(" ".join(command))) < len(_PADDING)
        return command[0] == self._python and "-c" not in command and same_imports and fits

    def fork(self, request, descriptors):
        with self._lock:
            self._connection = self._connection or self._start()
            # The fork's own parent ends at once, so this process adopts it, and can wait for it.
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            try:
                socket.send_fds(self._connection, [json.dumps(request).encode()], descriptors)
                return int(self._connection.recv(32))
            finally:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [self._python, "-P", "-u", __file__, _PADDING, *self._preload]
            self._process = subprocess.Popen(command, env=self._env, stdin=theirs, start_new_session=True)
        assert ours.recv(32) == b"ready", f"{self._preload} failed"
        return ours


# The rest runs in the template and its forks.


class _Exec(BaseException):
    """Unwinds a program that calls `os.execve`. Its arguments are the new command and environment."""


class _WarmPopen(subprocess.Popen):
    def __new__(cls, command, **options):
        inherited = {"env": os.environ, "cwd": Path.cwd(), "stdin": 0, "stdout": 1, "stderr": 2}
        fork = popen(command, **inherited | options) if command[0] == sys.executable else None
        return fork or super().__new__(cls)


def _serve(connection):
    """Returns only in a fork, with the command that it is to run and its environment."""
    # Ctrl-C reaches a supervisor's whole group, and its template is in that group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 4)
        if not message:
            os._exit(0)
        if not (parent := os.fork()):
            break
        os.waitpid(parent, 0)
        for descriptor in descriptors:
            os.close(descriptor)
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)

    request = json.loads(message)
    if request["new_session"]:
        os.setsid()
    elif request["new_group"]:
        os.setpgid(0, 0)
    *streams, network = descriptors
    if not os.path.samestat(os.fstat(network), Path("/proc/self/ns/net").stat()):
        assert not _libc.setns(network, _CLONE_NEWNET), os.strerror(ctypes.get_errno())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(request["cwd"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _set_command_line(request["command"])
    with connection:
        connection.send(b"%d" % os.getpid())
    return request["command"], request["env"]


def _set_command_line(command):
    """For `ps`. The words end where the template's did, since the fork server rewrites its last one."""
    # Fields 48 and 49 of proc_pid_stat(5).
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    words = b"".join(os.fsencode(word) + b"\0" for word in command)
    ctypes.memmove(start, words.rjust(end - start), end - start)


def _set_environment(env, set_by_preload):
    """Also renews what the libraries took from the template's environment, or drew at random."""
    os.environ.clear()
    os.environ.update(set_by_preload | env)
    tempfile.tempdir = None
    if "torch" in sys.modules:
        importlib.reload(sys.modules["huggingface_hub.constants"])
        sys.modules["numpy.random"].seed()
        sys.modules["torch"].default_generator.seed()


def _execve(path, command, env):
    raise _Exec(command, env)


def _run(command):
    words = [word for word in command[1:] if word not in ("-P", "-u")]
    if words[0] == "-m":
        sys.argv = words[1:]
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)
        sys.modules.pop(f"{words[1]}.__main__", None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def _main():
    gc.disable()
    sys.argv = sys.argv[2:]
    given = set(os.environ)
    runpy.run_path(sys.argv[0])
    # A role sets these before it imports its libraries.
    set_by_preload = {
        name: value for name, value in os.environ.items() if name.startswith("HF_") and name not in given
    }
    assert threading.active_count() == 1, "a fork would lose the thread that an import has started"
    gc.freeze()
    gc.enable()
    connection = socket.socket(fileno=os.dup(0))
    connection.send(b"ready")
    command, env = _serve(connection)

    if _subcommand(command) in _SUPERVISORS:
        # A process can adopt only its own descendants, so a supervisor gets a template of its own.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if pid := os.fork():
            theirs.close()
            _templates.append(Template(sys.executable, env, connection=ours))
            subprocess.Popen = _WarmPopen
            atexit.register(os.waitpid, pid, 0)
            atexit.register(os.kill, pid, signal.SIGKILL)
        else:
            ours.close()
            _set_command_line([sys.executable, __file__])
            command, env = _serve(theirs)

    os.execve = _execve
    while True:
        _set_environment(env, set_by_preload)
        try:
            return _run(command)
        except _Exec as replaced:
            command, env = replaced.args
            _set_command_line(command)


if __name__ == "__main__":
    _main()
