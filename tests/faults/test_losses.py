"""Real signals to the processes of `petalgate up`. A disturbed stream must equal an undisturbed one."""

import contextlib
import os
import signal

import anthropic
import psutil
import pytest

from tests.support.metrics import scrape
from tests.support.processes import is_gone, wait_for
from tests.support.streams import LONG, REQUESTS, one_busy, under_way, undisturbed


@pytest.fixture(scope="module")
def cluster(module_launch, tiny):
    return module_launch.up(model=tiny, workers=2, nodes=2, replicas=2, threads=1, grace=0, max_active=128)


@pytest.fixture(scope="module")
def expected(cluster):
    return undisturbed(cluster)


@pytest.fixture
def swarm(cluster, expected):
    cluster.wait_whole(workers=2, nodes=4)
    return cluster


def test_replicas_share_the_load(swarm):
    """A sequence keeps its route, and a busy machine can make a replica look slow or far for a while."""

    def spreads():
        swarm.wait_idle()
        with contextlib.closing(swarm.stream(**{**LONG, "n": 128, "max_tokens": 500})):
            return all(swarm.wait_until(placed, "both hops of every sequence"))

    def placed(status):
        active = [node["active"] for node in status["nodes"]]
        return sum(active) >= 256 and active

    wait_for(spreads, "work on every node", timeout=240)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("role", ["workers", "nodes"])
def test_streams_outlive_a_worker_or_a_node(swarm, expected, role, number):
    """Each request is sent twice, so that whichever worker is hit has a greedy and a seeded stream."""
    streams = under_way(swarm, [request for request in REQUESTS for _ in range(2)])
    swarm.wait_until(lambda status: [w["active"] for w in status["workers"]] == [3, 3], "an even spread")
    victim = psutil.Process(max(swarm.status()[role], key=lambda entry: entry["active"])["pid"])
    family, moves = [victim, *victim.children()], swarm.process.log.count("moving the request")
    victim.send_signal(number)
    try:
        swarm.wait_until(
            lambda s: victim.pid not in [m["pid"] for m in s[role]], "the loss to show", timeout=10
        )
        assert [stream.read().outcome for stream in streams] == [
            outcome for outcome in expected for _ in range(2)
        ]
        assert swarm.process.log.count("moving the request") - moves == (2 if role == "workers" else 0)
        # Also the sequences that a stopped worker left on the nodes.
        swarm.wait_idle()
    finally:
        if number is signal.SIGSTOP:
            victim.resume()
    if number is signal.SIGKILL:
        wait_for(lambda: all(map(is_gone, family)), "its p2pd to end")
    if (role, number) == ("nodes", signal.SIGKILL):
        swarm.process.wait_for_log(r"announces blocks \S+ and cannot be reached")


def test_choices_a_schema_and_a_tool_call_outlive_their_worker(swarm):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string", "minLength": 250, "maxLength": 260}},
        "required": ["a"],
    }
    chat = {"messages": [{"role": "user", "content": "hi"}], "seed": 3, "max_tokens": 1200}
    requests = [
        {
            **LONG,
            "seed": 1,
            "n": 3,
            "frequency_penalty": 0.5,
            "repetition_penalty": 1.2,
            "logprobs": 1,
            "echo": True,
        },
        {**chat, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {
            **chat,
            "tools": [{"function": {"name": "f", "parameters": schema}}],
            "tool_choice": {"function": {"name": "f"}},
        },
    ]

    def result(stream):
        choices = [choice for chunk in stream.read().chunks for choice in chunk["choices"]]
        calls = [
            call["function"] for choice in choices for call in choice.get("delta", {}).get("tool_calls", [])
        ]
        scored = sorted((c["index"], t) for c in choices for t in (c["logprobs"] or {}).get("tokens", []))
        return stream.outcome, "".join(call.get("name", "") + call["arguments"] for call in calls), scored

    expected = [result(stream) for stream in [swarm.stream(**request) for request in requests]]
    assert [outcome[1][0] for outcome, _, _ in expected] == ["length", "stop", "tool_calls"]
    # With the other worker away, all three are on the victim.
    spare, victim = (psutil.Process(worker["pid"]) for worker in swarm.status()["workers"])
    spare.suspend()
    swarm.wait_until(lambda status: status["workers"][0]["state"] == "lost", "the spare to be out")
    moves = swarm.process.log.count("moving the request")
    streams = [swarm.stream(**request) for request in requests]
    streams[-1].read(lambda stream: len(stream.chunks) > 10)
    victim.kill()
    spare.resume()
    assert [result(stream) for stream in streams] == expected
    assert swarm.process.log.count("moving the request") - moves == 3


def test_a_stream_outlives_its_worker_during_prefill(swarm):
    request = {"prompt": [list(range(first, 303)) * 12 for first in range(3, 19)], "max_tokens": 5, "seed": 1}
    swarm.wait_idle()
    moves, stream = swarm.process.log.count("moving the request"), swarm.stream(**request)
    os.kill(one_busy(swarm, "workers")["pid"], signal.SIGKILL)
    assert stream.read().outcome == swarm.stream(**request).read().outcome
    assert stream.done
    assert swarm.process.log.count("moving the request") - moves == 1


def test_restarting_every_worker_and_node_in_turn_fails_no_request(swarm):
    """A stream is under way at each signal, and outlasts the grace period."""
    request = {**LONG, "seed": 2}
    expected, before = undisturbed(swarm, [request]), swarm.status()
    for role in ("workers", "nodes"):
        for pid in [entry["pid"] for entry in before[role]]:
            streams = under_way(swarm, [request] * 2)
            os.kill(pid, signal.SIGTERM)
            streams.append(swarm.stream(**request))
            assert [stream.read().outcome for stream in streams] == expected * 3
            swarm.wait_until(lambda s, r=role, p=pid: p not in [m["pid"] for m in s[r]], "it to leave")
            swarm.wait_whole(workers=2, nodes=4)
    assert [node["peer_id"] for node in swarm.status()["nodes"]] == [
        node["peer_id"] for node in before["nodes"]
    ]


def test_a_stream_of_the_anthropic_sdk_outlives_its_worker(swarm, tiny):
    client = anthropic.Anthropic(base_url=swarm.url, api_key="unused", max_retries=0)
    request = {"model": str(tiny), "max_tokens": 400, "messages": [{"role": "user", "content": "hi"}]}
    request["extra_body"] = {"seed": 1, "ignore_eos": True}
    expected = client.messages.create(**request)
    swarm.wait_idle()
    moves = scrape(swarm)("moves_total")
    with client.messages.stream(**request) as stream:
        next(stream.text_stream)
        os.kill(one_busy(swarm, "workers")["pid"], signal.SIGKILL)
        found = stream.get_final_message()
    assert (found.content[0].text, found.usage.output_tokens) == (expected.content[0].text, 400)
    assert scrape(swarm)("moves_total") == moves + 1
