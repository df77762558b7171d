"""One worker, no replicas, and a KV cache of 512 tokens. Every stream passes through every process."""

import os
import signal

import pytest

from tests.support.metrics import scrape
from tests.support.processes import is_gone, wait_for
from tests.support.streams import REQUESTS, under_way, undisturbed

# Two blocks, keys and values, two heads of 16 floats.
KV_BYTES = 512 * 2 * 2 * 2 * 16 * 4
SINGLE = [{**REQUESTS[1], "n": 1}]


@pytest.fixture(scope="module")
def swarm(module_launch, tiny):
    return module_launch.up(model=tiny, workers=1, nodes=2, threads=1, kv_memory=KV_BYTES, grace=300)


def test_the_context_length_is_what_the_tightest_span_can_hold(swarm):
    assert swarm.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512
    assert swarm.post(prompt=[5] * 512).json()["error"]["code"] == "context_length_exceeded"
    assert swarm.complete(prompt=[5] * 500, max_tokens=13, ignore_eos=True)["usage"]["total_tokens"] == 512


def test_a_full_cache_pauses_sequences_and_changes_no_text(swarm):
    requests = [
        {"prompt": [5 + seed] * 60, "max_tokens": 180, "seed": seed, "ignore_eos": True} for seed in range(6)
    ]
    alone = [swarm.stream(**request).read().outcome for request in requests]
    streams = [swarm.stream(**request) for request in requests]
    swarm.wait_until(lambda status: status["workers"][0]["waiting"], "a paused sequence")
    assert [stream.read().outcome for stream in streams] == alone
    swarm.wait_idle()


@pytest.mark.parametrize("role", ["workers", "nodes"])
def test_a_stream_waits_for_up_to_restart_the_only_one(swarm, role):
    expected, streams = undisturbed(swarm, SINGLE), under_way(swarm, SINGLE)
    os.kill(swarm.status()[role][-1]["pid"], signal.SIGKILL)
    reason = {"workers": "no worker", "nodes": "blocks 2:4"}[role]
    wait_for(lambda: reason in swarm.http.get("/readyz").text, "the loss to show")
    assert swarm.post(prompt="a", stream=True).status_code == 503
    assert [stream.read().outcome for stream in streams] == expected


def count_reroutes(swarm):
    return scrape(swarm)("reroutes_total")


def test_a_node_without_a_replica_lets_its_streams_finish(swarm):
    expected, streams = undisturbed(swarm, SINGLE), under_way(swarm, SINGLE)
    node, reroutes = swarm.status()["nodes"][0]["pid"], count_reroutes(swarm)
    os.kill(node, signal.SIGTERM)
    assert [stream.read().outcome for stream in streams] == expected
    swarm.wait_until(lambda status: node not in [entry["pid"] for entry in status["nodes"]], "it to leave")
    swarm.wait_whole(workers=1, nodes=2)
    assert count_reroutes(swarm) == reroutes


def test_children_end_when_up_is_killed(swarm):
    family = swarm.process.family()
    assert sum(process.name() == "p2pd" for process in family) == 3
    swarm.process.signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)), "every child to end", timeout=20)
