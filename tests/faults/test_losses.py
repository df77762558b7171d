"""Real signals to the processes of `petalgate up`. A disturbed stream must equal an undisturbed one."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.processes import is_gone, wait_for
from tests.support.streams import LONG, busy, under_way, undisturbed


@pytest.fixture(scope="module")
def cluster(module_launch, tiny):
    return module_launch.up(model=tiny, workers=2, nodes=2, replicas=2, threads=1, grace=0.5)


@pytest.fixture(scope="module")
def expected(cluster):
    return undisturbed(cluster)


@pytest.fixture
def swarm(cluster, expected):
    cluster.wait_whole(workers=2, nodes=4)
    return cluster


def test_replicas_share_the_load(swarm):
    streams = [swarm.stream(**{**LONG, "n": 12, "max_tokens": 2000}) for _ in range(2)]
    swarm.wait_until(lambda status: all(node["active"] for node in status["nodes"]), "work on every node")
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("role", ["workers", "nodes"])
def test_streams_outlive_a_worker_or_a_node(swarm, expected, role, number):
    streams = under_way(swarm)
    victim = psutil.Process(busy(swarm, role)[-1]["pid"])
    family = [victim, *victim.children()]
    victim.send_signal(number)
    try:
        assert busy(swarm, "workers"), "the replies ended before the fault"
        assert [stream.read().outcome for stream in streams] == expected
        # Also the sequences that a stopped worker left on the nodes.
        swarm.wait_idle()
    finally:
        if number is signal.SIGSTOP:
            victim.resume()
    if number is signal.SIGKILL:
        wait_for(lambda: all(map(is_gone, family)), "its p2pd to end")


def test_a_stream_outlives_its_worker_during_prefill(swarm):
    request = {"prompt": list(range(3, 303)) * 12, "n": 4, "max_tokens": 5, "seed": 1}
    stream = swarm.stream(**request)
    os.kill(busy(swarm, "workers")[0]["pid"], signal.SIGKILL)
    assert stream.read().outcome == swarm.stream(**request).read().outcome
    assert stream.done


def test_restarting_every_worker_and_node_in_turn_fails_no_request(swarm):
    request = {**LONG, "max_tokens": 40, "seed": 2}
    expected, stop = swarm.stream(**request).read().outcome, threading.Event()

    def client():
        for count in itertools.count():
            if stop.wait(0.5):
                return count
            assert swarm.stream(**request).read().outcome == expected

    before = swarm.status()
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(2)]
        try:
            for role in ("workers", "nodes"):
                for pid in [member["pid"] for member in before[role]]:
                    os.kill(pid, signal.SIGTERM)
                    swarm.wait_until(
                        lambda s, r=role, p=pid: p not in [m["pid"] for m in s[r]], "it to leave"
                    )
                    swarm.wait_whole(workers=2, nodes=4)
        finally:
            stop.set()
    assert all(client.result() for client in clients)
    assert [node["peer_id"] for node in swarm.status()["nodes"]] == [
        node["peer_id"] for node in before["nodes"]
    ]
