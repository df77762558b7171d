"""One line ends each request, whatever became of it, and `/admin/requests` lists the same."""

import json
import socket
from importlib.metadata import version

import grpc
import pytest

from petalgate.pool.request_history import MAX_RECENT, RequestHistory
from petalgate.pool.request_stats import RequestStats
from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.metrics import scrape
from tests.support.processes import wait_for
from tests.support.stored_responses import Follower

PRIVATE = "my-private-words"
NAME = 'ann" reason=none'
CHAT = {"messages": [{"role": "user", "content": PRIVATE}]}


@pytest.fixture(scope="module")
def worker(module_scripted):
    return module_scripted(version="9.9", nodes=[{"peer_id": "QmOld", "blocks": {"end": 4}}])


@pytest.fixture(scope="module")
def gateway(module_launch, worker):
    key = module_launch.keys("create", NAME, admin=True)
    gateway = module_launch.gateway(worker=worker.address, log_format="json")
    gateway.http.headers.update(bearer(key))
    gateway.wait_whole(workers=1, nodes=1)
    yield gateway
    assert PRIVATE not in gateway.process.log


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def lines_of(gateway, request_id):
    lines = map(json.loads, gateway.process.log.split("\n")[:-1])
    return [line for line in lines if line.get("request_id") == request_id and "route" in line]


def line_of(gateway, response):
    request_id = response if isinstance(response, str) else response.headers["x-request-id"]
    wait_for(lambda: lines_of(gateway, request_id), "the request's line", 60)
    listed = gateway.http.get("/admin/requests")
    (line,) = lines_of(gateway, request_id)
    assert PRIVATE not in json.dumps(line) + listed.text
    (entry,) = [each for each in listed.json()["data"] if each["id"] == request_id]
    shared = entry.keys() - {"id", "time", "hops"}
    assert {name: line.get(name) for name in shared} == {name: entry[name] for name in shared}
    return line | {"hops": entry["hops"]}


def hop(peer_id, start, steps, seconds):
    return pb.HopTime(
        peer_id=peer_id, blocks={"start": start, "end": start + 2}, steps=steps, seconds=seconds
    )


def test_a_reply_has_its_key_counts_times_and_hops(gateway, worker):
    stream, call = gateway.stream(prompt=PRIVATE), worker.next_call()
    call.say(PRIVATE, tokens=[1, 2], cached_tokens=5)
    stream.read(lambda stream: stream.text)
    call._report(response={"timing": {"prefill": [hop("a", 0, 1, 9)]}})
    timing = {
        "prefill": [hop("b", 2, 1, 0.5), hop("a", 0, 1, 1)],
        "decode": [hop("b", 2, 2, 2)],
        "reroutes": 2,
    }
    call._report(response={"timing": timing})
    call.finish()
    assert stream.read().done
    line = line_of(gateway, stream.response)
    assert line.items() >= {"key": NAME, "model": "org/name", "status": 200, "moves": 2}.items()
    assert [line[f"{kind}_tokens"] for kind in ("prompt", "completion", "cached")] == [len(PRIVATE), 3, 5]
    assert 0 < line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert line["tokens_per_second"] > 0 and not {"reason", "trace_id"} & line.keys()
    assert line["hops"] == [
        {"peer_id": "a", "blocks": [0, 2], "steps": 1, "seconds": 1},
        {"peer_id": "b", "blocks": [2, 4], "steps": 3, "seconds": 2.5},
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", {**CHAT, "model": "org/name", "max_tokens": 9}),
        ("/v1/responses", {"input": PRIVATE}),
        ("/v1/responses", {"input": PRIVATE, "background": True}),
    ],
)
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (grpc.StatusCode.INTERNAL, "generation_failed: the worker failed"),
        (grpc.StatusCode.INVALID_ARGUMENT, "invalid_request"),
    ],
)
def test_a_stream_that_fails_after_its_200_has_a_reason_but_not_the_workers_words(
    gateway, worker, path, body, code, reason
):
    with gateway.http.stream("POST", path, json={**body, "stream": True}) as response:
        worker.next_call().end(code, f"cannot take {PRIVATE}")
        assert PRIVATE in response.read().decode()
    line = line_of(gateway, response)
    assert (line["status"], line["reason"]) == (200, reason)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({**CHAT, "temperature": PRIVATE}, "invalid_request: temperature"),
        (
            {**CHAT, "tool_choice": {"type": "function", "function": {"name": PRIVATE}}},
            "invalid_request: tool_choice",
        ),
        ({"messages": [{"role": "user", "content": [{"type": PRIVATE}]}]}, "invalid_request: messages"),
        ({"prompt": [1] * 5000}, "context_length_exceeded: prompt is too long: 5000 tokens plus"),
    ],
)
def test_a_refusal_names_its_code_and_field_and_quotes_nothing(gateway, body, reason):
    line = line_of(gateway, gateway.post(**body))
    assert (line["status"], line["key"], line["reason"][: len(reason)]) == (400, NAME, reason)


def test_a_refusal_for_the_key_says_which_limit(gateway, module_launch):
    line = line_of(gateway, gateway.http.post("/v1/completions", headers=bearer(PRIVATE)))
    assert (line["status"], line["reason"], line.get("key")) == (
        401,
        "invalid_api_key: the key is wrong",
        None,
    )
    limited = bearer(module_launch.keys("create", "bob", requests_per_minute=1))
    gateway.http.post("/v1/completions", headers=limited)
    line = line_of(gateway, gateway.http.post("/v1/completions", headers=limited))
    assert (line["status"], line["key"]) == (429, "bob")
    assert line["reason"].startswith("rate_limit_exceeded: this key may use 1 requests per minute")


@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "prompt"), ("/v1/responses", "input")])
@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 499)])
def test_a_client_that_leaves(gateway, worker, path, field, stream, status):
    body, request_id = json.dumps({field: PRIVATE, "stream": stream}), f"left-{field}-{status}"
    headers = {**gateway.http.headers, "content-length": len(body), "x-request-id": request_id}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{head}\r\n{body}".encode())
        worker.next_call()
        assert not stream or client.recv(12) == b"HTTP/1.1 200"
    line = line_of(gateway, request_id)
    assert (line["status"], line["reason"]) == (status, "client_closed")


@pytest.mark.parametrize("cancel", [False, True])
def test_a_background_response_is_logged_when_it_ends_and_not_at_its_post(gateway, worker, cancel):
    response = gateway.http.post("/v1/responses", json={"input": PRIVATE, "background": True})
    call, follower = worker.next_call(), Follower(response.json()["id"])
    call.say("so far")
    follower.connect(gateway).read("so far")
    assert lines_of(gateway, response.headers["x-request-id"]) == []
    if cancel:
        gateway.http.post(f"/v1/responses/{response.json()['id']}/cancel")
    else:
        call.finish()
    follower.read()
    line = line_of(gateway, response)
    assert (line["completion_tokens"], line.get("reason")) == ((1, "cancelled") if cancel else (2, None))


def test_names_stay_text_in_a_log_of_text(launch, scripted):
    key = launch.keys("create", NAME, admin=True)
    gateway = launch.gateway(worker=scripted().address)
    gateway.http.headers.update(bearer(key))
    gateway.wait_whole(workers=1)
    model = 'x" key=root\n2026 INFO \x1b[2J\u2028%s' + "y" * 999
    request_id = gateway.post(model=model, prompt=PRIVATE).headers["x-request-id"]
    line = gateway.process.wait_for_log(rf"\[{request_id}\] POST /v1/completions 404 in [\d.]+ s (.*)\n")[1]
    assert line.startswith(f"key={json.dumps(NAME)} model={json.dumps(model[:200])} reason=")
    assert line.isascii() and line.isprintable() and "model_not_found" in line


def test_the_list_is_bounded_and_for_admins(gateway, module_launch):
    ids = [gateway.post().headers["x-request-id"] for _ in range(3)]
    gateway.http.get("/v1/models")
    listed = gateway.http.get("/admin/requests?limit=2").json()["data"]
    assert [each["id"] for each in listed] == [ids[2], ids[1]]
    assert gateway.http.get("/admin/requests?limit=0").status_code == 400
    user = bearer(module_launch.keys("create", "eve"))
    assert gateway.http.get("/admin/requests", headers=user).status_code == 403

    history = RequestHistory()
    for number in range(MAX_RECENT + 1):
        history.open(stats := RequestStats(str(number), route="/v1/completions"), {})
        stats.release()
    assert (len(history.recent), history.recent[-1]["id"]) == (MAX_RECENT, "1")


def test_the_metrics_show_each_version_and_none_for_an_old_node(gateway, worker):
    value = scrape(gateway)
    assert value("build_info", role="gateway", version=version("petalgate")) == 1
    assert value("build_info", role="worker", process=worker.address, version="9.9") == 1
    assert value("build_info", role="node", process="QmOld", version="") == 1
