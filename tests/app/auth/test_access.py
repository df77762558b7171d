"""Keys, their limits, tokens for browsers, signed requests, and the gateway that has no key."""

import functools
import json
import re
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts

from petalgate.auth.authenticator import Authenticator, BadKeyError
from petalgate.server.app import create_routes
from petalgate_common.cluster.signed_http import RefusedError, signed_request
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.security.secret import Secret
from tests.support.metrics import scrape
from tests.support.postgres import query
from tests.support.processes import PETALGATE, wait_for

SECRET, ADMIN, ORIGIN = "s" * 24, "the-admin", "https://app.example"
PUBLIC = re.compile(r"GET /(|healthz|readyz|health|docs.*|openapi.json|console/.*|static-offline-docs.*)")


@pytest.fixture(scope="module")
def worker(module_scripted):
    return module_scripted()


@pytest.fixture(scope="module")
def keys(module_launch, module_database):
    return functools.partial(module_launch.keys, database=module_database)


@pytest.fixture(scope="module")
def gateway(module_launch, module_database, worker):
    gateway = module_launch.gateway(
        worker=worker.address, api_key=ADMIN, cors_origin=ORIGIN, database=module_database
    )
    gateway.wait_whole(workers=1)
    return gateway


@pytest.fixture(scope="module")
def user(keys, gateway):
    return lambda name, **limits: gateway.using(keys("create", name, **limits))


@pytest.fixture(scope="module")
def users(keys, gateway, user):
    found = SimpleNamespace(**{name: user(name) for name in ("ann", "bob", "gone")})
    assert found.gone.http.get("/v1/models").status_code == 200
    keys("revoke", "gone")
    wait_for(lambda: found.gone.http.get("/v1/models").status_code == 401, "the revocation")
    return found


def stored(client, worker, **options):
    response = client.sdk.responses.create(model="org/name", input="hi", background=True, **options)
    worker.next_call().finish("private")
    wait_for(lambda: client.sdk.responses.retrieve(response.id).status == "completed", "the response")
    return client.sdk.responses.retrieve(response.id)


def answered(client, worker, tokens=1, prompt="a"):
    with ThreadPoolExecutor() as threads:
        response = threads.submit(client.post, prompt=prompt)
        call = worker.next_call()
        call.say("x", "stop", tokens=[7] * tokens)
        call.end()
        return response.result()


def every_route():
    for route in iter_route_contexts(create_routes().routes):
        for method in sorted((route.methods or {"GET"}) - {"HEAD"}):
            yield method, route.path_format


@pytest.mark.parametrize(("method", "pattern"), list(every_route()))
def test_every_route_with_no_key_a_wrong_one_a_revoked_one_and_another_users(
    gateway, worker, users, method, pattern
):
    own = stored(users.ann, worker) if "{response_id}" in pattern else None
    path = re.sub(r"\{\w+\}", own.id if own else "org/name", pattern)

    def status(client):
        response = client.http.request(method, path)
        assert "private" not in response.text or client is users.ann
        return response.status_code

    strangers = [status(client) for client in (gateway.using(None), gateway.using("wrong"), users.gone)]
    if PUBLIC.fullmatch(f"{method} {pattern}"):
        assert 401 not in strangers
        return
    assert strangers == [401] * 3
    if pattern.startswith("/cluster"):
        assert (status(users.bob), status(gateway)) == (401, 401)
    elif pattern.startswith(("/admin", "/metrics")):
        # No `up` runs this gateway, so it can unload no model.
        refusal = 409 if f"{method} {pattern}" == "DELETE /admin/models/{id}" else 400
        assert (status(users.bob), status(gateway)) == (403, 200 if method == "GET" else refusal)
    elif own:
        assert (status(users.bob), status(gateway), status(users.ann)) == (404, 404, 200)
    else:
        assert status(users.bob) in (200, 400)


@pytest.mark.parametrize(
    "path", ["//admin/status", "/console/../admin/status", "/%61dmin/status", "/metrics/", "/metrics%0a"]
)
def test_no_spelling_of_a_path_passes_for_a_lesser_one(gateway, users, path):
    for client in (gateway.using(None), users.bob):
        request = client.http.build_request("GET", "/", extensions={"target": path.encode()})
        assert client.http.send(request).status_code in (401, 403, 404)


def test_a_response_cannot_be_built_on_by_another_key(worker, users):
    own = stored(users.ann, worker)
    reference = {"type": "item_reference", "id": own.output[0].id}
    bodies = {"previous_response_id": own.id, "input": "more"}, {"input": [reference]}
    codes = [users.bob.http.post("/v1/responses", json=body).json()["error"]["code"] for body in bodies]
    assert codes == ["previous_response_not_found", "not_found"]


def test_a_token_reads_one_response_for_as_long_as_its_key_works(keys, gateway, worker, user):
    holder, browser = user("holder"), gateway.using(None).http
    first, second = stored(holder, worker), stored(holder, worker)
    token = holder.http.post(f"/v1/responses/{first.id}/token").json()["token"]
    assert "private" in browser.get(f"/v1/responses/{first.id}?stream=true&token={token}").text
    for method, path in [
        ("GET", f"/v1/responses/{second.id}"),
        ("DELETE", f"/v1/responses/{first.id}"),
        ("GET", "/v1/models"),
    ]:
        assert browser.request(method, f"{path}?token={token}").status_code == 401
    assert browser.get(f"/v1/responses/{first.id}?token=9{token}").status_code == 401
    keys("revoke", "holder")
    wait_for(lambda: browser.get(f"/v1/responses/{first.id}?token={token}").status_code == 401, "a 401", 30)
    assert token not in gateway.process.log


def test_a_token_expires(tmp_path):
    authenticator, now = Authenticator(GatewaySettings(data_dir=tmp_path), has_keys=True), int(time.time())
    authenticator.check_token(authenticator.token("resp_1", now + 60), "resp_1")
    with pytest.raises(BadKeyError, match="expired"):
        authenticator.check_token(authenticator.token("resp_1", now - 1), "resp_1")


def test_requests_per_minute(worker, user):
    client = user("slow", requests_per_minute=2)
    assert [answered(client, worker).status_code for _ in range(2)] == [200, 200]
    refused = client.post(prompt="a")
    assert (refused.status_code, "2 requests per minute" in refused.text) == (429, True)
    assert 1 < int(refused.headers["retry-after"]) <= 30


def test_tokens_per_minute_count_a_reply_that_is_still_running(worker, user):
    client = user("brief", tokens_per_minute=100)
    assert answered(client, worker, tokens=50).status_code == 200
    stream, call = client.stream(prompt="a", max_tokens=500), worker.next_call()
    call.say("many", tokens=[7] * 400)
    stream.read(lambda s: s.text)
    assert "100 tokens per minute" in client.post(prompt="a").text
    stream.close()
    assert call.ended.wait(30)
    assert int(client.post(prompt="a").headers["retry-after"]) > 60


def test_concurrent_requests_count_background_ones(worker, user):
    client = user("single", max_concurrent=1)
    running = client.sdk.responses.create(model="org/name", input="hi", background=True)
    call = worker.next_call()
    assert "1 requests running at once" in client.post(prompt="a").text
    client.sdk.responses.cancel(running.id)
    assert call.ended.wait(30)
    assert answered(client, worker).status_code == 200


def test_the_list_has_usage_totals_and_the_disk_has_no_key(
    module_launch, module_database, keys, gateway, worker, user
):
    client = user("counted")
    answered(client, worker, tokens=5, prompt="abc")
    answered(client, worker, tokens=6, prompt="abcd")
    wait_for(lambda: re.search(r"(?m)^counted .* 2 +7 +11$", keys("list")), "the totals")
    files = b"".join(path.read_bytes() for path in module_launch.folder.rglob("*.sqlite3*"))
    if module_database:
        files = repr(query(module_database, "SELECT * FROM keys")).encode()
    assert b"counted" in files
    for key in (client.sdk.api_key, ADMIN):
        assert key.encode() not in files
        assert key not in gateway.process.log


def test_one_keys_flood_does_not_starve_another(launch, pool):
    flood, other = (launch.keys("create", name) for name in ("flood", "other"))
    gateway, worker = pool({"max_active": 1}, max_queued=4, api_key=ADMIN)
    with ThreadPoolExecutor(8) as threads:
        flooding = [threads.submit(gateway.using(flood).post, prompt="f") for _ in range(5)]
        running = worker.next_call()
        gateway.wait_until(lambda status: status["queued"] == 4, "a full queue")
        assert gateway.using(flood).post(prompt="f").status_code == 429
        lone = threads.submit(gateway.using(other).post, prompt="o")
        wait_for(lambda: any(request.done() for request in flooding), "the flood to give up a place")
        running.finish()
        calls = []
        for _ in range(4):
            calls.append(worker.next_call())
            calls[-1].finish()
    assert [chr(call.request.prompts[0].token_ids[0]) for call in calls] == list("offf")
    assert (lone.result().status_code, sorted(r.result().status_code for r in flooding)) == (
        200,
        [200] * 4 + [429],
    )
    assert calls[0].request.cache_salt != calls[1].request.cache_salt == calls[2].request.cache_salt


def test_a_preflight_needs_no_key_and_a_page_can_read_a_refusal(gateway):
    browser = gateway.using(None).http
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }
    allowed = browser.options("/v1/chat/completions", headers={"origin": ORIGIN, **asking})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    refused = browser.get("/v1/models", headers={"origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)
    foreign = browser.options("/v1/chat/completions", headers={"origin": "https://other.example", **asking})
    assert (foreign.status_code, foreign.json()["error"]["code"]) == (403, "foreign_origin")


def test_a_gateway_without_a_key_stays_on_loopback_and_closes_at_the_first_key(launch, pool):
    # An address of no machine: the refusal comes before the attempt to listen.
    for options, words in [
        ({}, "--no-auth"),
        ({"no_auth": True}, "cannot listen"),
        ({"api_key": "k"}, "cannot listen"),
    ]:
        process = launch.role("gateway", host="192.0.2.1", **options)
        assert (process.wait(), words in process.log) == (1, True)
    gateway, worker = pool({})
    for host, status in [
        ("localhost:1", 200),
        ("[::1]", 200),
        ("rebound.example", 403),
        ("127.0.0.1.example", 403),
    ]:
        assert gateway.http.get("/v1/models", headers={"host": host}).status_code == status
    assert gateway.http.get("/v1/models", headers={"origin": "null"}).status_code == 403
    before = stored(gateway, worker)

    admin, plain = (
        gateway.using(launch.keys("create", "root", admin=True)),
        gateway.using(launch.keys("create", "plain")),
    )
    assert [
        client.http.get(f"/v1/responses/{before.id}").status_code for client in (gateway, plain, admin)
    ] == [401, 404, 200]
    for name in ("root", "plain"):
        launch.keys("revoke", name)
    assert launch.gateway().http.get("/v1/models").status_code == 401


def test_only_a_fresh_signature_with_the_secret_registers_a_worker(launch, monkeypatch):
    gateway = launch.gateway(secret=SECRET, api_key=ADMIN)
    body = json.dumps({"address": f"unix:{launch.folder}/absent.sock"}).encode()

    def code(secret, target="/admin/workers"):
        try:
            with signed_request(gateway.url, "POST", target, body, secret) as response:
                return response.status_code
        except RefusedError as error:
            return error.code

    assert gateway.http.post("/admin/workers", content=body).status_code == 401
    assert (code(None), code(Secret("t" * 24))) == ("invalid_api_key", "invalid_cluster_secret")
    assert code(Secret(SECRET), "/v1/completions") == "invalid_api_key"
    signed = {"authorization": str(Secret(SECRET).sign("POST", "/admin/workers", body))}
    assert (
        gateway.http.post(
            "/admin/workers", content=body.replace(b"absent", b"other"), headers=signed
        ).status_code
        == 401
    )
    assert gateway.status()["workers"] == []
    assert [
        gateway.http.post("/admin/workers", content=body, headers=signed).status_code for _ in range(2)
    ] == [200, 401]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now - 300)
    assert code(Secret(SECRET)) == "clock_skew"


def test_keys_of_a_newer_format_are_refused_untouched(launch):
    path = launch.folder / "keys.sqlite3"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    for words in (["gateway", "--port", "0"], ["keys", "create", "a"]):
        process = launch.run([PETALGATE, *words, "--data-dir", launch.folder])
        assert (process.wait(), "needs a newer Petalgate" in process.log) == (1, True)
    assert path.read_bytes() == before


def test_responses_of_format_1_open_whole(launch, worker):
    first = launch.gateway(worker=worker.address)
    first.wait_whole(workers=1)
    response = stored(first, worker)
    first.process.close()
    with closing(sqlite3.connect(launch.folder / "data/responses.sqlite3")) as database:
        database.executescript(
            "DROP TABLE progress; DROP TABLE checkpoints; DROP TABLE runs; DROP TABLE pending_usage; "
            "DROP INDEX responses_by_owner; ALTER TABLE responses DROP COLUMN owner; PRAGMA user_version = 1"
        )
    assert launch.gateway().sdk.responses.retrieve(response.id) == response


def test_a_burst_is_held_to_the_token_limit(gateway, worker, user):
    client = user("burst", tokens_per_minute=10)
    with ThreadPoolExecutor(6) as threads:
        replies = [threads.submit(client.post, prompt="a" * 500) for _ in range(6)]
        wait_for(lambda: sum(reply.done() for reply in replies) == 5, "the refusals", timeout=30)
        # The limit is checked again when the worker admits a request, so the worker may have seen them all.
        while not worker.calls.empty():
            worker.next_call().finish()
    assert sorted(reply.result().status_code for reply in replies) == [200] + [429] * 5
    assert scrape(gateway)("requests_total", route="/v1/completions", status="429") >= 5


def test_a_key_keeps_its_responses_whatever_others_store_and_keys_follow_their_file(launch, worker):
    ann, bob = (launch.keys("create", name) for name in ("ann", "bob"))
    first = launch.gateway(worker=worker.address, api_key=ADMIN)
    first.wait_whole(workers=1)
    made = [(key, stored(first.using(key), worker).id) for key in (ann, bob, bob)]
    gateway = launch.gateway(max_stored=1, env={"PETALGATE_API_KEY": "a,long-key"})
    assert [gateway.using(key).http.get(f"/v1/responses/{name}").status_code for key, name in made] == [
        200,
        404,
        200,
    ]

    path = launch.folder / "data/keys.sqlite3"
    shutil.copy(path, path.with_suffix(".copy")).replace(path)
    launch.keys("revoke", "ann")
    statuses = [
        gateway.using(key).http.get("/v1/models").status_code for key in (ann, bob, "a", "a,long-key")
    ]
    assert statuses == [401, 200, 401, 200]


def test_a_stored_key_gains_nothing_from_being_in_the_gateways_environment(launch):
    key = launch.keys("create", "plain")
    gateway = launch.gateway(env={"PETALGATE_API_KEY": key}).using(key)
    assert gateway.http.get("/admin/status").status_code == 403
    launch.keys("revoke", "plain")
    assert gateway.http.get("/v1/models").status_code == 401
