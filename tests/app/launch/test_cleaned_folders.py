"""Processes keep nothing in the temporary folder, and outlive the deletion of their runtime folder."""

import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import multiaddr
from tests.support.processes import is_gone, wait_for
from tests.support.streams import LONG

REQUEST = {**LONG, "seed": 1, "max_tokens": 100}


@pytest.fixture
def folders():
    """The variables that name a temporary folder and a runtime folder. pytest's are too long for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary, tempfile.TemporaryDirectory(dir="/tmp") as run:
        yield {"TMPDIR": temporary, "XDG_RUNTIME_DIR": run}


def empty(folders):
    for path in [path for folder in folders.values() for path in Path(folder).iterdir()]:
        # A process may be making its files again already.
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def cores_files(pid):
    """The name of one that was deleted ends in "(deleted)"."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[5] for line in lines if "petalgate/cores" in line}


def test_up_outlives_a_cleaner_and_restarts_each_of_its_processes_afterwards(launch, tiny, folders):
    swarm = launch.up(model=tiny, workers=1, nodes=2, env=folders)
    expected, status = swarm.stream(**REQUEST).read().outcome, swarm.status()
    family, root = swarm.process.family(), Path(folders["XDG_RUNTIME_DIR"], "petalgate")
    paths = {each.laddr for process in family for each in process.net_connections("unix") if each.laddr}
    assert {Path(path).name.split("-")[0] for path in paths} == {"worker", "p2pd", "p2pclient"}
    assert all(Path(path).is_relative_to(root) for path in paths)
    assert not [path for path in Path(folders["TMPDIR"]).rglob("*") if not path.is_dir()]

    lasting = [process for process in family if "petalgate.server.main" not in process.cmdline()]
    worker_socket = Path(status["workers"][0]["address"].removeprefix("unix:"))
    for _ in range(3):
        stream = swarm.stream(**REQUEST).read(lambda stream: stream.text)
        empty(folders)
        assert stream.read().outcome == expected
        wait_for(worker_socket.is_socket, "the worker's socket")
        wait_for(lambda: mode(worker_socket.parent) == 0o700, "its folder to be private")
        (gateway,) = [p for p in swarm.process.family() if "petalgate.server.main" in p.cmdline()]
        gateway.kill()
        wait_for(lambda gateway=gateway: not gateway.is_running(), "the gateway to be reaped")
        assert swarm.stream(**REQUEST).read().outcome == expected
    assert not any(map(is_gone, lasting))

    # A new worker opens new streams to the old nodes, and the old worker to a new node.
    for role in ("nodes", "workers"):
        victim = swarm.status()[role][0]["pid"]
        empty(folders)
        os.kill(victim, signal.SIGKILL)
        swarm.wait_until(lambda now, r=role, v=victim: v not in [each["pid"] for each in now[r]], "its loss")
        swarm.wait_whole(workers=1, nodes=2)
        assert swarm.stream(**REQUEST).read().outcome == expected

    def share_one_file():
        swarm.complete(**REQUEST)
        pids = [each["pid"] for role in ("nodes", "workers") for each in swarm.status()[role]]
        return [cores_files(pid) for pid in pids] == [{str(root / "cores")}] * 3

    wait_for(share_one_file, "the processes to share the cores again", 60)
    swarm.process.signal(signal.SIGTERM)
    assert swarm.process.wait() == 0
    assert [path.name for path in root.iterdir()] == ["cores"]
    assert "Traceback" not in swarm.process.log


def test_a_worker_and_a_node_that_stand_alone_outlive_a_cleaner(launch, tiny, folders):
    path = Path(folders["TMPDIR"], "sockets/worker.sock")
    path.parent.mkdir()
    path.parent.chmod(0o750)
    node = launch.role("node", model=tiny, env=folders)
    options = {"model": tiny, "peer": multiaddr(node), "env": folders}
    worker = launch.role("worker", addr=f"unix:{path}", **options)
    first = launch.gateway(worker=f"unix:{path}")
    first.wait_whole(workers=1, nodes=1)
    expected, socket_mode = first.stream(**REQUEST).read().outcome, mode(path)

    empty(folders)
    second = launch.gateway(worker=f"unix:{path}")
    launch.role("worker", addr="127.0.0.1:0", gateway=second.url, **options)
    second.wait_whole(workers=2, nodes=1)
    assert (mode(path.parent), mode(path)) == (0o750, socket_mode)
    assert [gateway.stream(**REQUEST).read().outcome for gateway in (first, second)] == [expected] * 2

    for process in (worker, node):
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "Traceback" not in process.log
    assert not list(path.parent.iterdir())
