"""The HTTP edge: bodies, origins, event framing and errors after the headers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

HI = [{"role": "user", "content": "hi"}]
MAX_BODY = 6 * 2**20


@pytest.fixture(scope="module")
def worker(module_scripted):
    return module_scripted()


@pytest.fixture(scope="module")
def gateway(module_launch, worker):
    gateway = module_launch.gateway(worker=worker.address, ping_interval=0.2, max_body=MAX_BODY)
    gateway.wait_whole(workers=1)
    return gateway


def answered(gateway, worker, content, reply="ok", **headers):
    with ThreadPoolExecutor() as threads:
        response = threads.submit(gateway.http.post, "/v1/completions", content=content, headers=headers)
        worker.next_call().finish(reply)
        return response.result()


@pytest.mark.parametrize(
    ("encoding", "content_type"),
    [
        ("utf-8", "application/x-www-form-urlencoded"),
        ("utf-8", "application/json; charset=utf-8"),
        ("utf-8-sig", "text/plain"),
        ("utf-16", "application/json"),
        ("utf-16-le", "application/json"),
        ("utf-16-be", "application/json; charset=utf-16"),
        ("utf-32", "application/json"),
        ("latin-1", "application/json; charset=ISO-8859-1"),
        ("cp1252", 'application/json; charset="Windows-1252"'),
        ("utf-8", "text/plain; charset=ISO-8859-1"),
    ],
)
def test_a_body_is_json_whatever_its_content_type(gateway, worker, encoding, content_type):
    response = answered(
        gateway, worker, '{"prompt": "café"}'.encode(encoding), **{"content-type": content_type}
    )
    assert (response.status_code, worker.tokenized[-1].text) == (200, "café")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\\ud83d"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 10**5,
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_malformed_body_is_a_400(gateway, content):
    response = gateway.http.post("/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "body" in response.json()["error"]["message"]


def test_a_page_from_a_foreign_origin_cannot_post(gateway, worker):
    for path in ("/v1/completions", "/admin/workers"):
        foreign = gateway.http.post(
            path, content=b'{"prompt": "a"}', headers={"origin": "http://elsewhere.example"}
        )
        assert foreign.status_code == 403
    assert answered(gateway, worker, b'{"prompt": "a"}', origin=gateway.url).status_code == 200


def test_bodies_work_up_to_the_limit_and_are_a_413_above(gateway, worker):
    def body(size):
        return b'{"prompt": "' + b"x" * (size - 14) + b'"}'

    reply = answered(gateway, worker, body(MAX_BODY), reply="y" * MAX_BODY)
    assert len(reply.json()["choices"][0]["text"]) == MAX_BODY
    for content in (body(MAX_BODY + 1), iter([body(MAX_BODY + 1)])):
        response = gateway.http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_line_separators_are_escaped_and_events_end_in_lf(gateway, worker):
    text = "a\u2028b\x85c\u2029d\r\n"
    response = answered(gateway, worker, b'{"prompt": "a", "stream": true}', reply=text)
    assert response.text.splitlines() == response.text.split("\n")[:-1]
    (line,) = [line for line in response.text.splitlines() if line.startswith("data: {")]
    assert json.loads(line[6:])["choices"][0]["text"] == text


def test_a_slow_first_token_is_covered_by_pings(gateway, worker):
    stream = gateway.stream(messages=HI)
    assert stream.response.headers["x-accel-buffering"] == "no"
    assert ": ping" in stream._lines
    assert stream.read(lambda s: len(s.chunks) == 2).chunks[1]["choices"][0]["delta"] == {}
    worker.next_call().finish("late")
    assert stream.read().text == "late"


def test_each_token_is_sent_before_the_next_exists(gateway, worker):
    stream, call = gateway.stream(messages=HI), worker.next_call()
    for sent in ("a", "ab", "abc"):
        call.say(sent[-1])
        assert stream.read(lambda s, sent=sent: len(s.text) == len(sent)).text == sent
    call.finish()
    deltas = [choice["delta"] for chunk in stream.read().chunks for choice in chunk["choices"]]
    assert sum("role" in delta for delta in deltas) == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [(grpc.StatusCode.INTERNAL, "out of memory"), (grpc.StatusCode.OK, "before it was complete")],
)
def test_a_failure_after_the_headers_makes_the_sdk_raise(gateway, worker, code, message):
    stream = gateway.sdk.chat.completions.create(model="org/name", messages=HI, stream=True)
    call = worker.next_call()
    call.say("a")
    call.end(code, message)
    finishes = []
    with pytest.raises(openai.APIError, match=message):
        for chunk in stream:
            finishes.append(chunk.choices[0].finish_reason)
    assert set(finishes) == {None}


@pytest.mark.parametrize("name", ["org/name", "org%2Fname"])
def test_a_model_id_may_hold_a_slash(gateway, name):
    assert gateway.http.get(f"/v1/models/{name}").json()["id"] == "org/name"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [("/v1/models/other", 404, "org/name"), ("/v2/x", 404, "/v2/x"), ("/v1/completions", 405, "GET")],
)
def test_every_error_has_the_openai_shape(gateway, path, status, words):
    response = gateway.http.get(path)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_the_api_docs_show_the_real_shapes_and_load_nothing_from_elsewhere(gateway):
    schemas = gateway.http.get("/openapi.json").json()["components"]["schemas"]
    assert {"messages", "temperature", "stream_options"} <= schemas["ChatRequest"]["properties"].keys()
    assert schemas["CompletionRequest"]["required"] == ["prompt"]
    page = gateway.http.get("/docs").text
    assert "swagger-ui" in page
    assert "://" not in page


def test_the_gateway_imports_no_model_code():
    code = "import sys, petalgate.cli, petalgate.gateway, petalgate.launch.up; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "petals", "petalgate_worker"} & set(modules)


def test_no_keep_alive_follows_the_last_event(pool):
    """A chat's keep-alive is a chunk, and here one is always due."""
    gateway, worker = pool({}, ping_interval=1e-6)
    for _ in range(30):
        stream = gateway.stream(messages=[{"role": "user", "content": "hi"}])
        worker.next_call().finish("a")
        assert [line for line in stream._lines if line][-1] == "data: [DONE]"
