"""New requests wait while `up` restarts its gateway, and none is refused."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from petalgate.launch.supervisor.child import MAX_CRASHES
from petalgate.server.stand_in import refuse_requests
from petalgate_common.config.settings import GatewaySettings
from tests.support.postgres import query
from tests.support.processes import is_gone, wait_for
from tests.support.streams import LONG

SHORT = {"prompt": "hi", "max_tokens": 1}


def gateways(swarm):
    children = psutil.Process(swarm.process.pid).children()
    return [child for child in children if not is_gone(child) and "petalgate.server.main" in child.cmdline()]


def post(swarm, **body):
    """On a connection of its own."""
    return httpx.post(f"{swarm.url}/v1/completions", json=SHORT | body, trust_env=False, timeout=120)


def kill_gateway(swarm):
    (gateway,) = gateways(swarm)
    gateway.kill()
    wait_for(lambda: is_gone(gateway), "the gateway to end")


def unfinished_request(swarm):
    """A connection that keeps a gateway draining for as long as it is open."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(swarm.url).port))
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    connection.sendall(f"{head}content-length: 99\r\nexpect: 100-continue\r\n\r\n".encode())
    assert b"100 Continue" in connection.recv(100)
    return connection


def test_a_gateway_that_drains_is_replaced_at_once_and_finishes_its_streams(launch, tiny):
    swarm = launch.up(model=tiny, workers=1, nodes=0, grace=600, receive_timeout=600)
    expected = swarm.stream(**LONG, seed=1).read().outcome
    # It keeps its connection from one request to the next.
    keeping = swarm.using(None)
    (old,), stop = gateways(swarm), threading.Event()

    def statuses(send):
        found = set()
        while not stop.is_set():
            found.add(send().status_code)
        return found

    with ThreadPoolExecutor() as threads, unfinished_request(swarm) as holding:
        senders = [lambda: post(swarm), lambda: post(swarm), lambda: keeping.post(**SHORT)]
        clients = [threads.submit(statuses, send) for send in senders]
        try:
            stream = swarm.stream(**LONG, seed=1).read(lambda stream: stream.text)
            old.terminate()
            assert stream.read().outcome == expected
            wait_for(lambda: all(c.status != "LISTEN" for c in old.net_connections()), "it to leave the port")
            assert post(swarm).status_code == 200
            assert not is_gone(old)
            holding.close()
            wait_for(lambda: is_gone(old), "the old gateway to end")
            assert post(swarm).status_code == 200
        finally:
            stop.set()
        assert [client.result() for client in clients] == [{200}] * 3

    # `up` waits for a gateway that was replaced, as for any other, and a second signal ends it.
    (old,) = gateways(swarm)
    with unfinished_request(swarm):
        old.terminate()
        (new,) = wait_for(lambda: set(gateways(swarm)) - {old}, "the next gateway")
        swarm.process.signal(signal.SIGTERM)
        wait_for(lambda: is_gone(new), "the newer gateway to end")

        def is_refused():
            with socket.socket() as trial:
                return trial.connect_ex(("127.0.0.1", httpx.URL(swarm.url).port)) != 0

        wait_for(is_refused, "the port to close")
        assert not is_gone(old)
        swarm.process.signal(signal.SIGTERM)
        assert swarm.process.wait() == 0
    assert is_gone(old)
    assert "Traceback" not in swarm.process.log


@pytest.mark.parametrize("cluster", [False, True])
def test_a_killed_gateways_successor_accepts_once_it_has_heard_every_worker(launch, tiny, cluster):
    """The worker that registered cannot do so again before the gateway accepts connections."""
    swarm = launch.up(model=tiny, workers=1, nodes=0, listen="127.0.0.1" if cluster else None)
    (launch.folder / "other").symlink_to(tiny)
    options = {"local": True, "addr": "127.0.0.1:0", "secret_file": swarm.secret_file}
    launch.role("worker", model="other", gateway=swarm.url, **options)
    swarm.wait_whole(workers=2)
    assert post(swarm, model="other", max_tokens=300, ignore_eos=True).status_code == 200
    for _ in range(2):
        kill_gateway(swarm)
        with ThreadPoolExecutor() as threads:
            replies = threads.map(lambda model: post(swarm, model=model), ["other", str(tiny)] * 3)
            assert [reply.status_code for reply in replies] == [200] * 6


def test_it_does_not_wait_for_ever_for_a_worker_that_is_silent(launch, tiny):
    swarm = launch.up(model=tiny, workers=1, nodes=0)
    assert post(swarm, max_tokens=300, ignore_eos=True).status_code == 200
    (worker,) = swarm.status()["workers"]
    os.kill(worker["pid"], signal.SIGSTOP)
    kill_gateway(swarm)
    assert "no worker is connected" in post(swarm).json()["error"]["message"]
    swarm.process.wait_for_log(f"accepting connections with no answer from {worker['address']}")
    os.kill(worker["pid"], signal.SIGCONT)
    wait_for(lambda: post(swarm).status_code == 200, "the worker")


def test_up_answers_for_a_gateway_whose_database_is_away_and_gives_up_on_other_faults(
    launch, tiny, postgres, postgres_url
):
    swarm = launch.up(model=tiny, workers=1, nodes=0, env={"PETALGATE_DATABASE": postgres_url})
    assert post(swarm, max_tokens=300, ignore_eos=True).status_code == 200
    postgres.stop()
    kill_gateway(swarm)
    refusal = post(swarm)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "database_unavailable")
    swarm.process.wait_for_log(f"(?s)(gateway cannot start; trying again.*){{{MAX_CRASHES}}}")
    postgres.start()
    wait_for(lambda: post(swarm).status_code == 200, "the next gateway")

    # A fault that will not pass is no reason to keep trying.
    query(postgres_url, "UPDATE petalgate_formats SET version = 99")
    kill_gateway(swarm)
    assert swarm.process.wait() == 1
    assert "needs a newer Petalgate" in swarm.process.log.splitlines()[-1]


async def test_the_stand_in_answers_a_request_that_was_on_its_way_when_it_stopped():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stop = asyncio.Event()
        serving = asyncio.create_task(refuse_requests(listener, GatewaySettings(), until=stop.wait()))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        # Connections are accepted in order, so this answer shows that the one above has been.
        async with httpx.AsyncClient(trust_env=False) as client:
            assert (await client.get(f"http://127.0.0.1:{listener.getsockname()[1]}/")).status_code == 503
        stop.set()
        # Longer than uvicorn takes to close its idle connections.
        await asyncio.wait([serving], timeout=0.3)
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert (await reader.read()).startswith(b"HTTP/1.1 503")
        writer.close()
        await serving
