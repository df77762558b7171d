"""Workers and nodes that are forked from one process, so that torch and transformers are imported once.

Each is a process of its own, with the real command line and real sockets. Run as a script, this is that parent.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import sys
from multiprocessing.connection import Client, Listener

import psutil

from tests.support.cluster import flags
from tests.support.processes import ROOT, is_gone, wait_for

# Relative, since a socket's path has only about 100 bytes.
_SOCKET = "forks.sock"


class Fork:
    def __init__(self, pid, log_path):
        self.process = psutil.Process(pid)
        self.log_path = log_path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            ended = is_gone(self.process)
            match = re.search(pattern, self.log)
            assert match or not ended, f"a fork ended without printing {pattern!r}:\n{self.log}"
            return match

        return wait_for(found, f"{pattern!r} in {self.log_path}")

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        # pytest shows it if the test failed.
        print(self.log_path.name, self.log[-3000:], sep="\n")


class Forks(contextlib.ExitStack):
    """Leaving a `with` block ends the forks so far. They stay in their parent's group, so none outlives it."""

    def __init__(self, launcher):
        super().__init__()
        self._launcher = launcher
        self._numbers = itertools.count()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        launcher.run([sys.executable, "-m", __name__], {"PYTHONPATH": path}, "forks").wait_for_log("ready")

    def role(self, role, *, env=None, **options):
        log_path = self._launcher.folder / f"forked-{role}-{next(self._numbers)}.log"
        log_path.touch()
        options = {"device": self._launcher.device, "dtype": "float32", "threads": 1, **options}
        with contextlib.chdir(self._launcher.folder), Client(_SOCKET) as parent:
            parent.send_bytes(json.dumps([role, flags(options), env or {}, str(log_path)]).encode())
            fork = Fork(int(parent.recv_bytes()), log_path)
        self.callback(fork.close)
        return fork


def _serve():
    from petalgate_worker.__main__ import set_environment

    set_environment()
    import gc

    import llguidance  # noqa: F401
    import transformers

    from petalgate import cli  # noqa: F401
    from petalgate_worker import node, worker  # noqa: F401
    from petalgate_worker.model.families import FAMILIES
    from petalgate_worker.swarm import router  # noqa: F401

    # transformers imports each of these at its first use.
    for kind in FAMILIES:
        assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    assert transformers.AutoTokenizer
    _report_rewinds()
    gc.freeze()
    with Listener(_SOCKET) as listener:
        print("ready", flush=True)
        # Ended forks are never reaped, so no other process can get the id of one.
        while True:
            with listener.accept() as test:
                order = json.loads(test.recv_bytes())
                if not (pid := os.fork()):
                    _become(*order)
                test.send_bytes(b"%d" % pid)


def _report_rewinds():
    """Nothing else shows that a test did make a node take back tokens."""
    from petalgate_worker.model.runner import ModelRunner

    run, ends = ModelRunner.run, {}

    def reporting(self, jobs, span):
        for job in jobs:
            for row in job.rows:
                if row.start < ends.get((job.owner, row.sequence), 0):
                    print("rewound to", row.start, flush=True)
                ends[job.owner, row.sequence] = row.start + row.length
        return run(self, jobs, span)

    ModelRunner.run = reporting


def _become(role, words, env, log_path):
    import logging
    import traceback

    from petalgate.cli import COMMANDS
    from petalgate.options import command
    from petalgate_proto.process import run_role
    from petalgate_worker.__main__ import _run
    from petalgate_worker.engine import speculation

    if "--draft-model" in words:
        # Guesses cost nothing, so that no timing decides whether they are made.
        speculation._GUESS_COST = 0

    def start(settings):
        # As between the command and its role.
        settings = type(settings).model_validate_json(settings.model_dump_json())
        run_role(lambda: _run(settings), settings.log_level)

    try:
        log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(env)
        logging.getLogger().handlers.clear()
        command(role, COMMANDS[role][0], start, ())(words)
    except BaseException:
        traceback.print_exc()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve()
