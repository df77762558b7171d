"""Keys, limits and usage on real gateways that share a PostgreSQL."""

import asyncio
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from petalgate.storage.keys import KeyLimits, KeyStore
from tests.support.postgres import PASSWORD, query
from tests.support.processes import PETALGATE, wait_for

ADMIN = "the-admin"


@pytest.fixture
def site(launch, scripted, postgres_url):
    worker, store = scripted(max_active=64), KeyStore(launch.folder, postgres_url)

    def start(name, **options):
        gateway = launch.gateway(
            worker=worker.address, database=postgres_url, data_dir=launch.folder / name, **options
        )
        gateway.wait_whole(workers=1)
        return gateway

    def key(name="ann", requests=None, tokens=None, at_once=None):
        return asyncio.run(store.create(name, False, KeyLimits(requests, tokens, at_once)))

    def pair(**limits):
        gateways, text = [start(name, api_key=ADMIN) for name in "ab"], key(**limits)
        return [gateway.using(text) for gateway in gateways]

    def usage():
        return query(postgres_url, "SELECT requests, prompt_tokens, completion_tokens FROM keys")

    return SimpleNamespace(worker=worker, store=store, start=start, key=key, pair=pair, usage=usage)


def models(client):
    return client.http.get("/v1/models").status_code


def running(client, worker, tokens=1):
    stream, call = client.stream(prompt="abc", max_tokens=500), worker.next_call()
    call.say("x", tokens=[7] * tokens)
    return stream.read(lambda stream: stream.text), call


def finish(stream, call):
    call.finish("y")
    assert (stream.read().text, stream.error, stream.done) == ("xy", None, True)


def statuses_after_a_second(*clients):
    """Keeps them busy meanwhile, so that whatever they remember is as fresh as it can be."""
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        for client in clients:
            models(client)
    return [models(client) for client in clients]


def test_the_first_key_closes_every_gateway_and_a_revoked_one_stops_on_all(site):
    first, second = site.start("a"), site.start("b")
    assert [models(first), models(second)] == [200, 200]
    key = site.key()
    # It is no admin's, so this shows that the gateway knew the key at once.
    assert first.using(key).http.get("/admin/status").status_code == 403
    assert statuses_after_a_second(second, first.using(key), second.using(key)) == [401, 200, 200]
    assert models(second.using(site.key("bob"))) == 200
    assert asyncio.run(site.store.revoke("ann"))
    assert statuses_after_a_second(first.using(key), second.using(key)) == [401, 401]


def test_requests_per_minute_count_across_gateways(site):
    clients = site.pair(requests=3)
    with ThreadPoolExecutor(20) as threads:
        replies = list(
            threads.map(lambda client: client.http.post("/tokenize", json={"prompt": "a"}), clients * 10)
        )
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 17
    assert all(0 < int(reply.headers["retry-after"]) <= 20 for reply in replies if reply.status_code == 429)


def test_concurrent_requests_count_across_gateways(site):
    clients = site.pair(at_once=3)
    with ThreadPoolExecutor(20) as threads:
        replies = [threads.submit(client.post, prompt="a") for client in clients * 10]
        wait_for(lambda: sum(reply.done() for reply in replies) == 17, "the refusals", timeout=30)
        background = clients[0].http.post("/v1/responses", json={"input": "hi", "background": True})
        assert "3 requests running at once" in background.text
        for _ in range(3):
            site.worker.next_call().finish()
    assert sorted(reply.result().status_code for reply in replies) == [200] * 3 + [429] * 17


def test_a_place_is_free_on_another_gateway_when_its_request_ends_or_is_refused(site):
    clients = site.pair(at_once=1)
    for client in clients * 5:
        finish(*running(client, site.worker))
    for client in clients * 2:
        assert client.post(prompt="a", model="unknown").status_code == 404


def test_a_background_response_holds_its_place_on_every_gateway(site):
    first, second = site.pair(at_once=1)
    assert first.http.post("/v1/responses", json={"input": "hi", "background": True}).status_code == 200
    assert second.http.post("/v1/responses", json={"input": "hi", "background": True}).status_code == 429


def test_a_live_gateway_keeps_its_places_and_a_dead_ones_expire(site):
    first, second = site.pair(at_once=2)
    third = site.start("c", api_key=ADMIN).using(first.sdk.api_key)
    held = [running(client, site.worker) for client in (second, first)]
    first.process.signal(signal.SIGKILL)
    probe = {"prompt": "a", "model": "unknown"}
    assert third.post(**probe).status_code == 429
    wait_for(lambda: third.post(**probe).status_code == 404, "the lease to expire", timeout=40)
    held.append(running(third, site.worker))
    assert third.post(**probe).status_code == 429


def test_tokens_per_minute_count_across_gateways(site):
    first, second = site.pair(tokens=100)
    stream, call = running(first, site.worker, tokens=400)
    probe = {"prompt": "a", "model": "unknown"}
    wait_for(lambda: "100 tokens per minute" in second.post(**probe).text, "the running tokens", timeout=30)
    finish(stream, call)
    wait_for(lambda: site.usage() == [(1, 3, 401)], "the usage", timeout=30)
    # 404 tokens, counted once, take 183 s to drain to the limit.
    assert [120 < int(client.post(**probe).headers["retry-after"]) <= 183 for client in (first, second)] == [
        True
    ] * 2


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_while_the_database_is_away_streams_go_on_and_nobody_gets_in_unchecked(site, postgres, fault):
    keyless, gateway = site.start("a"), site.start("b", api_key=ADMIN)
    client = gateway.using(site.key(at_once=1))
    stream, call = running(client, site.worker)
    getattr(postgres, fault)()
    finish(stream, call)
    time.sleep(1)  # The second for which a key is remembered.
    with ThreadPoolExecutor() as threads:
        callers = (client, gateway.using("wrong"), keyless)
        for reply in threads.map(lambda caller: caller.post(prompt="a"), callers):
            error = reply.json()["error"]
            assert (reply.status_code, error["code"]) == (503, "database_unavailable")
            assert ("the database is away" in error["message"], str(postgres.port) in reply.text) == (
                True,
                False,
            )
    assert [each.http.get("/healthz").status_code for each in (keyless, client)] == [200, 200]
    assert gateway.http.get("/metrics").status_code == 200
    postgres.thaw()
    postgres.start()
    wait_for(lambda: models(client) == 200, "the database", timeout=30)
    finish(*running(client, site.worker))
    wait_for(lambda: site.usage() == [(2, 6, 4)], "the usage", timeout=30)
    assert ("the database is away" in gateway.process.log, PASSWORD in gateway.process.log) == (True, False)


def test_a_gateway_that_stops_while_the_database_is_away_leaves_its_usage_to_the_next(launch, site, postgres):
    gateway = site.start("a", api_key=ADMIN)
    stream, call = running(gateway.using(site.key()), site.worker)
    postgres.stop()
    finish(stream, call)
    gateway.process.signal(signal.SIGTERM)
    assert gateway.process.wait() == 0
    [left] = (launch.folder / "a/unsaved-usage").iterdir()
    left.with_name("copy.json").write_bytes(left.read_bytes())
    postgres.start()
    site.start("a", api_key=ADMIN)
    wait_for(lambda: not any(left.parent.iterdir()), "the usage to be taken", timeout=30)
    assert site.usage() == [(1, 3, 2)]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("mysql://u:{password}@127.0.0.1/db", "expected a URL such as postgresql://"),
        ("postgresql://u:a@{password}@127.0.0.1:{port}/db", "write @ as %40"),
        ("postgresql://u:a/{password}@127.0.0.1:{port}/db", "write @ as %40"),
        ("postgresql://u:{password}%zz@127.0.0.1:{port}/db", "cannot read the URL"),
        ("postgresql://petalgate:{password}-not@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://petalgate:{password}@127.0.0.1:{port}/absent", '"absent" does not exist'),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(launch, postgres, url, words):
    env = {"PETALGATE_DATABASE": url.format(password=PASSWORD, port=postgres.port)}
    for command in (["gateway", "--port", "0"], ["keys", "list"]):
        process = launch.run([PETALGATE, *command], env)
        assert process.wait() == 1
        assert (words in process.log, re.search(f"{PASSWORD}|Traceback", process.log)) == (True, None)
