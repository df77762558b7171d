"""A machine imports torch once, and serves all the same where it cannot fork."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from petalgate.launch.supervisor import spawner as spawning
from petalgate_common.config.provision_messages import PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_common.fork_protocol import ForkServerSettings
from tests.support.processes import is_gone, wait_for

NOTE_IMPORTS = """
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open({path!r}, "a") as notes:
            print(os.getpid(), file=notes)

sys.addaudithook(note)
"""


def search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def children_named(role, parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (role in child.cmdline())
    return found


def test_torch_is_imported_once_and_restarts_outlive_the_fork_server(launch, tiny, tmp_path):
    notes = tmp_path / "imports"
    (tmp_path / "sitecustomize.py").write_text(NOTE_IMPORTS.format(path=str(notes)))
    swarm = launch.up(model=tiny, workers=1, nodes=1, env={"PYTHONPATH": search_path(tmp_path)})
    request = {"prompt": "hi", "max_tokens": 8, "ignore_eos": True, "temperature": 0}
    expected = swarm.text(**request)
    (server,) = children_named("forkserver", swarm.process.pid)

    def replace_node():
        (old,) = children_named("node", swarm.process.pid)
        (p2pd,) = old.children()
        old.kill()
        (pid,) = swarm.wait_until(lambda s: {n["pid"] for n in s["nodes"]} - {old.pid}, "a new node")
        swarm.wait_whole(workers=1, nodes=1)
        assert swarm.text(**request) == expected
        assert p2pd not in swarm.process.family()
        return pid

    replace_node()
    assert "node-0 was killed by SIGKILL; restarting it" in swarm.process.log
    assert notes.read_text().split() == [str(server.pid)]

    server.kill()
    assert swarm.text(**request) == expected
    pid = replace_node()
    assert notes.read_text().split() == [str(server.pid), str(pid)]


def open_pipes(pid):
    count = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += str(descriptor.readlink()).startswith("pipe:")
    return count


def test_a_node_that_dies_while_another_is_forked_leaves_no_zombie(launch, tiny):
    swarm = launch.up(model=tiny, workers=1, nodes=2)
    supervisor = swarm.process.pid
    (server,), (first, second) = children_named("forkserver", supervisor), children_named("node", supervisor)
    (p2pd,), pipes = second.children(), open_pipes(supervisor)

    server.suspend()
    first.kill()
    # The supervisor holds both ends of a new process's output only while it waits for the fork.
    wait_for(lambda: open_pipes(supervisor) > pipes, "the fork to begin")
    second.kill()
    wait_for(lambda: not second.is_running(), "the node to be reaped")
    server.resume()

    wait_for(lambda: p2pd not in swarm.process.family(), "its p2pd to be reaped", timeout=30)
    swarm.wait_until(lambda s: not {n["pid"] for n in s["nodes"]} & {first.pid, second.pid}, "their loss")
    swarm.wait_whole(workers=1, nodes=2)


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """Starts a fork server that imports one module with the given source."""
    monkeypatch.setenv("PYTHONPATH", search_path(tmp_path))
    # OpenBLAS starts its threads only if it may have several.
    monkeypatch.delenv("OMP_NUM_THREADS")
    # The real roles then end at once, with one line.
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    with contextlib.closing(spawning.Spawner()) as spawner:

        def start(source):
            (tmp_path / "preloaded.py").write_text(source)
            settings = ForkServerSettings(modules=["preloaded"], log_level="info", log_format="text")
            asyncio.run(spawner.start_server(settings))
            return spawner

        yield start


@pytest.mark.parametrize(
    ("source", "forks"),
    [
        ("import numpy; numpy.ones((300, 300)) @ numpy.ones((300, 300))", True),
        ("import threading; threading.Thread(target=threading.Event().wait).start()", False),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (600,))", False),
        ("device = open('/dev/zero')", False),
        ("import absent_package", False),
    ],
    ids=["openblas", "thread", "foreign-thread", "device", "failure"],
)
def test_only_imports_that_leave_nothing_running_are_forked(start_server, source, forks):
    start_server(source)
    assert len(children_named("forkserver")) == forks


def test_a_stopped_fork_server_is_killed_and_the_process_starts_without_it(start_server, monkeypatch):
    monkeypatch.setattr(spawning, "_FORK_TIMEOUT_SECONDS", 0.2)
    spawner = start_server("")
    (server,) = children_named("forkserver")
    server.suspend()
    with pytest.raises(StartupError, match="torch is missing"):
        asyncio.run(spawner.prepare(PrepareRequest()))
    assert is_gone(server)


def test_a_fork_server_that_is_still_importing_ends_with_a_killed_supervisor(launch, tmp_path):
    (tmp_path / "torch.py").write_text(
        "import sys, time; print('importing', file=sys.stderr); time.sleep(600)"
    )
    process = launch.role("up", port=0, logdir=tmp_path, env={"PYTHONPATH": search_path(tmp_path)})
    process.wait_for_log("importing")
    (server,) = children_named("forkserver", process.pid)
    process.signal(signal.SIGKILL)
    wait_for(lambda: is_gone(server), "the fork server to end", timeout=10)


def test_the_imports_of_a_machine_that_has_only_nodes_can_be_forked():
    modules = [f"petalgate_worker.{name}" for name in ("provision.prepare", "node.main")]
    with contextlib.closing(spawning.Spawner()) as spawner:
        asyncio.run(
            spawner.start_server(ForkServerSettings(modules=modules, log_level="info", log_format="text"))
        )
        assert len(children_named("forkserver")) == 1
