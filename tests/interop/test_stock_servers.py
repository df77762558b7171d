"""Our worker on unmodified Petals servers, with SmolLM2-135M."""

import json

import pytest

from benchmarks.stock import swarm as stock
from tests.interop.swarms import STORY, active, greedy, peer_id, serve, wait_equally_near
from tests.support.models import SMOL, reference


@pytest.fixture(scope="module")
def cluster(module_launch, smol):
    peer, servers = stock.servers(module_launch, ["0:15", "15:30"], **smol)
    gateway = serve(module_launch, nodes=2, model=SMOL, peer=peer, max_step_tokens=32)
    gateway.peer, gateway.servers = peer, servers
    return gateway


@pytest.fixture
def swarm(cluster):
    cluster.wait_whole(workers=1, nodes=2)
    cluster.wait_idle()
    return cluster


def test_concurrent_streams_give_the_text_of_transformers(swarm):
    """The last prompt takes several steps, which are in flight together."""
    cases = [greedy(SMOL, prompt, 12) for prompt in (STORY, "def fibonacci(n):", "Paris", f"{STORY} " * 6)]
    streams = [swarm.stream(**request) for request, _ in cases]
    assert [stream.read().text for stream in streams] == [text for _, text in cases]
    assert all(len(stream.chunks) > 6 for stream in streams)


def test_logprobs_of_prompt_and_reply_are_those_of_transformers(swarm):
    request, _ = greedy(SMOL, STORY, 3)
    ids = request["prompt"] + reference(SMOL).greedy(request["prompt"], 3)
    expected = reference(SMOL).logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    scores = swarm.complete(**request, echo=True, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_reply_follows_its_schema(swarm):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    text = swarm.text(
        messages=[{"role": "user", "content": "Name a capital."}],
        response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        temperature=0,
    )
    assert json.loads(text) in [{"city": "Paris"}, {"city": "Rome"}]


def test_a_long_limit_takes_little_room_and_cancelling_frees_it(swarm):
    stream = swarm.stream(prompt=STORY, max_tokens=8000, ignore_eos=True).read(lambda stream: stream.text)

    def used(status):
        tokens = [node["kv_used_tokens"] for node in status["nodes"]]
        return all(tokens) and tokens

    # These are the servers' own figures.
    assert max(swarm.wait_until(used, "both servers to report the session")) < 300
    stream.close()
    swarm.wait_idle()


def test_streams_outlive_a_stock_server_that_has_a_replica(swarm, launch, smol):
    request, text = greedy(SMOL, STORY, 40)
    _, [victim] = stock.servers(launch, ["15:30"], peer=swarm.peer, **smol)
    swarm.wait_whole(workers=1, nodes=3)
    wait_equally_near(swarm)
    seen = len(swarm.servers[1].log)
    streams = [swarm.stream(**request) for _ in range(2)]
    for stream in streams:
        stream.read(lambda stream: stream.text)
    name = peer_id(victim)
    swarm.wait_until(lambda status: active(status)[name], "a stream on the victim")
    victim.close()
    assert [stream.read().text for stream in streams] == [text] * 2
    assert f"lost stock server {name}" in swarm.worker.log
    # The other replica began with one of the streams, and took over the second.
    assert swarm.servers[1].log[seen:].count("rpc_inference.open") >= 2


def test_our_node_joins_and_is_preferred_and_both_clients_take_a_mixed_route(swarm, launch, smol):
    request, text = greedy(SMOL, STORY, 24)
    first, second = swarm.servers
    node = launch.role("node", model=SMOL, blocks="10:30", peer=swarm.peer, threads=1)
    swarm.wait_whole(workers=1, nodes=3)
    seen = [len(server.log) for server in swarm.servers]
    assert swarm.stream(**request).read().text == text
    assert "rpc_inference.open(blocks=0:10" in first.log[seen[0] :]
    assert "rpc_inference.open" not in second.log[seen[1] :]

    allowed = [peer_id(first), peer_id(node)]
    result = stock.generate(
        launch, [[request["prompt"]]], peer=swarm.peer, allow=allowed, tokens=24, temperature=0, **smol
    )
    assert reference(SMOL).text(result["replies"][0][0]) == text
