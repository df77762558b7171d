"""A stock server that is small, impatient, of another type, or half dead."""

import asyncio
import os
import signal

import pytest
import torch

from benchmarks.stock import swarm as stock
from petalgate_common.async_tasks import race
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.security.secret import Secret
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Row
from petalgate_worker.swarm.client.router import open_swarm_router
from tests.interop.swarms import active, greedy, peer_id, serve, wait_equally_near
from tests.support import rpc
from tests.support.models import reference
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def options(tiny):
    return {"model": tiny, "dht_prefix": "tiny-hf", "threads": 1}


@pytest.fixture(scope="module")
def cluster(module_launch, tiny, options):
    limits = {"cache_tokens": 700, "max_length": 600, "idle_timeout": 2}
    peer, [server] = stock.servers(module_launch, ["0:4"], **limits, **options)
    gateway = serve(module_launch, nodes=1, model=tiny, peer=peer, step_timeout=8)
    gateway.peer, gateway.server = peer, server
    return gateway


@pytest.fixture
def swarm(cluster):
    cluster.wait_whole(workers=1, nodes=1)
    cluster.wait_idle()
    return cluster


def test_the_context_length_is_the_servers_longest_session(swarm):
    assert swarm.http.get("/v1/models").json()["data"][0]["max_model_len"] == 600
    assert "context length of 600" in swarm.post(prompt=[5] * 600).json()["error"]["message"]


def test_the_workers_state_describes_the_server(swarm):
    swarm.complete(prompt=[5], max_tokens=2)
    with rpc.connect(swarm.status()["workers"][0]["address"]) as stub:
        [server] = rpc.state(stub).nodes
    assert (server.stock, server.address, server.step_seconds > 0) == (True, swarm.peer, True)


def test_a_worker_with_a_secret_leaves_stock_servers_alone(swarm, launch, tiny):
    seen = len(swarm.server.log)
    worker = launch.role("worker", model=tiny, addr="127.0.0.1:0", peer=swarm.peer, secret=Secret.generate())
    worker.wait_for_log(f"{peer_id(swarm.server)}: this process has a cluster secret and that peer has none")
    worker.wait_for_log("serving")
    assert "rpc_inference.open" not in swarm.server.log[seen:]


def test_a_stream_outgrows_its_session(swarm, tiny):
    request, text = greedy(tiny, [5, 6, 7], 300)
    seen = len(swarm.server.log)
    assert swarm.text(**request) == text
    assert swarm.server.log[seen:].count("rpc_inference.open") == 2


def test_requests_that_do_not_fit_together_take_turns(swarm, launch, tiny):
    """Two workers, since one alone knows what it holds and would not hear the server's refusal."""
    other = serve(launch, nodes=1, model=tiny, peer=swarm.peer)
    cases = [greedy(tiny, list(range(first, first + 200)), 100) for first in range(5, 11)]
    streams = [(swarm, other)[index % 2].stream(**request) for index, (request, _) in enumerate(cases)]
    assert [stream.read().text for stream in streams] == [text for _, text in cases]
    assert "Could not allocate" in swarm.server.log
    assert "not using" not in swarm.worker.log + other.worker.log


async def test_a_server_has_room_only_if_a_whole_session_fits(swarm, tiny):
    settings = WorkerSettings(model=str(tiny), peer=[swarm.peer])
    async with open_swarm_router(settings, Architecture(SafetensorsSource(str(tiny)))) as router:

        async def fill():
            while not (route := router.choose(1, {})):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            (hop,) = route
            assert hop.connection.has_room(20)
            await hop.step([Row(1, 0, 300, 1, limit=600)], torch.ones(300, 64))
            await hop.connection._ask_info()
            assert hop.connection.welcome.kv_capacity_tokens - hop.connection.status.kv_used_tokens > 20
            assert not hop.connection.has_room(20)

        await race(fill(), router.run())


def test_a_session_that_the_server_ends_is_replayed(swarm, tiny):
    request, text = greedy(tiny, [8, 9], 200)
    stream = swarm.stream(**request).read(lambda stream: stream.text)
    seen = len(swarm.server.log)
    swarm.worker.signal(signal.SIGSTOP)
    try:
        wait_for(lambda: "timed out" in swarm.server.log[seen:], "the server to end the session")
    finally:
        swarm.worker.signal(signal.SIGCONT)
    assert stream.read().text == text
    assert "lost stock server" not in swarm.worker.log


@pytest.mark.parametrize(
    "fault",
    [lambda pid: os.kill(pid, signal.SIGKILL), lambda pid: os.killpg(pid, signal.SIGSTOP)],
    ids=["its handlers outlive it", "it falls silent"],
)
def test_streams_leave_a_server_that_is_half_dead(swarm, launch, tiny, options, fault):
    request, text = greedy(tiny, [8, 9], 250)
    _, [victim] = stock.servers(launch, ["0:4"], peer=swarm.peer, **options)
    swarm.wait_whole(workers=1, nodes=2)
    wait_equally_near(swarm)
    streams = [swarm.stream(**request) for _ in range(2)]
    name = peer_id(victim)
    swarm.wait_until(lambda status: active(status)[name], "a stream on the victim")
    fault(victim.pid)
    assert [stream.read().text for stream in streams] == [text] * 2
    # From the worker itself, since the gateway hears of it later.
    with rpc.connect(swarm.status()["workers"][0]["address"]) as stub:
        assert [server.peer_id for server in rpc.state(stub).nodes] == [peer_id(swarm.server)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_server_and_a_worker_may_differ_in_type(launch, tiny, options, dtype):
    other = {"float32": "bfloat16", "bfloat16": "float32"}[dtype]
    peer, _ = stock.servers(launch, ["0:4"], dtype=other, **options)
    swarm = serve(launch, nodes=1, model=tiny, peer=peer, dtype=dtype)
    ids = list(range(5, 25))
    expected = reference(tiny).logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    scores = swarm.complete(prompt=ids, max_tokens=2, echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert scores["token_logprobs"][1 : len(ids)] == pytest.approx(expected.tolist(), abs=0.3)
