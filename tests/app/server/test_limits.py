"""Each limit at its default, just below and just above, in a gateway whose memory and CPU time are capped."""

import contextlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from petalgate_common.config.settings import RequestLimits

LIMITS = RequestLimits()
HEADROOM_BYTES, CPU_SECONDS = 384 * 2**20, 60
HI = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def worker(module_scripted):
    return module_scripted(window=2**22)


@pytest.fixture(scope="module")
def gateway(module_launch, worker):
    gateway = module_launch.gateway(worker=worker.address)
    gateway.wait_whole(workers=1)
    process = psutil.Process(gateway.process.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM_BYTES,) * 2)
    process.rlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    return gateway


def nested(depth):
    return [] if depth == 1 else [nested(depth - 1)]


def padded(size):
    return {"prompt": "a", "x": "," * (size - len('{"prompt":"a","x":""}'))}


CASES = {
    "body": ("max_body", "/v1/completions", padded),
    "depth": ("max_json_depth", "/v1/completions", lambda n: {"prompt": "a", "x": nested(n - 1)}),
    "values": ("max_json_values", "/v1/completions", lambda n: {"prompt": 'a,"[', "x": [{}] * (n - 3)}),
    "messages": ("max_messages", "/v1/chat/completions", lambda n: {"messages": [HI] * n}),
    "items": ("max_messages", "/v1/responses", lambda n: {"input": [HI] * n, "store": False}),
    "n": ("max_n", "/v1/completions", lambda n: {"prompt": "a", "n": n}),
    "prompts": ("max_prompts", "/v1/completions", lambda n: {"prompt": ["a"] * n}),
    "texts": ("max_prompts", "/v1/embeddings", lambda n: {"input": ["a"] * n}),
    "stops": ("max_stop_strings", "/v1/completions", lambda n: {"prompt": "a", "stop": ["b"] * n}),
    "schema": (
        "max_schema",
        "/v1/completions",
        lambda n: {"prompt": "a", "guided_json": {"title": "t" * (n - 12)}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_request_at_the_limit_is_served_and_one_above_is_refused(gateway, worker, case):
    option, path, make = CASES[case]

    def post(size):
        return gateway.http.post(path, content=json.dumps(make(size), separators=(",", ":")))

    refused = post(getattr(LIMITS, option) + 1)
    assert refused.status_code == (413 if case == "body" else 400)
    assert "--" + option.replace("_", "-") in refused.json()["error"]["message"]
    with ThreadPoolExecutor() as threads:
        served, call = threads.submit(post, getattr(LIMITS, option)), worker.next_call()
        for choice in range(len(call.request.resume)):
            call.say("ok", "stop", choice=choice)
        call.end()
    assert served.result().status_code == 200


@pytest.mark.parametrize("unit", [b"[],", b'"",', b"0,", b'{"a":[]},', b"[", b'"'])
def test_a_whole_body_of_small_values_is_refused_within_the_cap(gateway, unit):
    body = b'{"prompt":[' + unit * ((LIMITS.max_body - 20) // len(unit)) + b"0]}"
    assert gateway.http.post("/v1/completions", content=body).status_code == 400


def test_a_limit_can_be_set(pool):
    options = {"max_json_depth": 8, "max_json_values": 20, "max_messages": 2, "max_n": 2, "max_prompts": 2}
    options |= {"max_stop_strings": 1, "max_schema": 100, "max_body": 1000}
    gateway, _ = pool({}, **options)
    for option, path, make in CASES.values():
        response = gateway.http.post(path, json=make(options[option] + 1))
        assert f"{options[option]} " in response.json()["error"]["message"]
        assert "--" + option.replace("_", "-") in response.json()["error"]["message"]


def exchange(gateway, data):
    """All that comes back before the gateway closes the connection."""
    with socket.create_connection((gateway.http.base_url.host, gateway.http.base_url.port), 30) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_headers_have_64_kib(gateway):
    head = b"GET /healthz HTTP/1.1\r\nConnection: close\r\nX: "
    for extra, status in [(0, b"200"), (1, b"431")]:
        assert (
            exchange(gateway, head + b"x" * (2**16 - len(head) - 4 + extra) + b"\r\n\r\n").split()[1]
            == status
        )


def test_a_request_must_arrive_in_time_and_its_reply_may_take_longer(pool):
    gateway, worker = pool({}, receive_timeout=1)
    stream, call = gateway.stream(prompt="a"), worker.next_call()
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n"
    with ThreadPoolExecutor() as threads:
        silent, *slow = threads.map(lambda data: exchange(gateway, data), [b"", head, head + b"\r\n{"])
    assert silent == b""
    for answer in slow:
        assert answer.startswith(b"HTTP/1.1 408")
        assert "--receive-timeout" in json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"]
    call.finish("late")
    assert stream.read().text == "late"
    assert "Traceback" not in gateway.process.log


def test_trailers_are_bounded_like_headers(gateway):
    head = (
        b"POST /v1/completions HTTP/1.1\r\nX-Request-Id: trailing\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"
    )
    with contextlib.suppress(ConnectionError):
        exchange(gateway, head + b"x: y\r\n" * 2**15)
    gateway.process.wait_for_log(r"\[trailing\] POST /v1/completions 431", timeout=30)


def test_references_cannot_stand_for_more_than_a_body(pool):
    gateway, worker = pool({}, max_body=10_000)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(gateway.sdk.responses.create, model="org/name", input="hi")
        worker.next_call().finish("x" * 4000)
    references = [{"type": "item_reference", "id": first.result().output[0].id}] * 3
    assert gateway.http.post("/v1/responses", json={"input": references}).status_code == 413
