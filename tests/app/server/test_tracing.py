"""The gateway's traces, and the `OTEL_*` variables. tests/compose/test_traces.py has a real swarm and receiver."""

import json
import os
import signal
import socket
import subprocess
import sys

import grpc
import pytest

from tests.support.processes import wait_for
from tests.support.stored_responses import Follower, gateways_with_key
from tests.support.traces import PROMPTLY, Receiver, traceparent, tree

PRIVATE = "my-private-words"
ROOT = "POST /v1/completions"
HOPS = [
    {"peer_id": "QmA", "blocks": {"end": 2}, "steps": 9, "seconds": 1},
    {"peer_id": "QmB", "blocks": {"start": 2, "end": 4}, "steps": 9, "seconds": 3},
]
TIMING = {"seconds": 7, "admitted_seconds": 0, "first_token_seconds": 2, "prefill": HOPS, "decode": HOPS}


@pytest.fixture(scope="module")
def receiver():
    yield (receiver := Receiver())
    receiver.close()
    assert PRIVATE.encode() not in receiver.bytes


@pytest.fixture(scope="module")
def exporting(receiver):
    return {**PROMPTLY, "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}


@pytest.fixture(scope="module")
def traced(module_launch, module_scripted, exporting):
    worker = module_scripted()
    gateway = module_launch.gateway(worker=worker.address, env=exporting)
    gateway.wait_whole(workers=1)
    return gateway, worker


def stream(gateway, headers):
    body = {"prompt": PRIVATE, "stream": True}
    return gateway.http.stream("POST", f"/v1/completions?{PRIVATE}", json=body, headers=headers)


def complete(gateway, worker, headers, timing=None):
    with stream(gateway, headers) as response:
        call = worker.next_call()
        call._report(response={"timing": timing})
        call.finish(PRIVATE)
        assert b"[DONE]" in response.read()
    return call.request.trace_context


def test_a_request_continues_the_clients_trace_and_hands_it_to_the_worker(traced, receiver):
    context = complete(*traced, {**traceparent(1), "tracestate": "a=b"}, {**TIMING, "traced": True})
    root, *_, attempt = spans = receiver.trace(1, 4)
    assert tree(spans) == [ROOT, ["tokenize", "queue", "attempt"]]
    assert context == {"traceparent": f"00-{1:032x}-{attempt.id:016x}-01", "tracestate": "a=b"}
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "org/name",
        "gen_ai.usage.input_tokens": len(PRIVATE),
        "gen_ai.usage.output_tokens": 1,
        "http.response.status_code": 200,
    }
    assert root.attributes.items() >= expected.items()
    assert (root.resource["service.name"], root.error) == ("petalgate-gateway", "")
    assert traced[0].http.get("/admin/requests").json()["data"][0]["trace_id"] == f"{1:032x}"


def test_the_gateway_shows_the_hops_of_a_worker_that_exports_nothing(traced, receiver):
    complete(*traced, traceparent(2), TIMING)
    spans, hops = receiver.trace(2, 10), ["hop 0:2", "hop 2:4"]
    assert tree(spans) == [ROOT, ["tokenize", "queue", "attempt", ["prefill", hops, "decode", hops]]]
    times = [
        (span.attributes["petalgate.hop.peer_id"], round((span.end - span.start) / 1e9, 3))
        for span in spans
        if span.name in hops
    ]
    # The prefill's steps overlapped, so its hops share its two seconds.
    assert times == [("QmA", 0.5), ("QmB", 1.5), ("QmA", 1), ("QmB", 3)]


def test_each_attempt_is_a_span_and_a_failure_marks_the_trace(traced, receiver):
    gateway, worker = traced
    with stream(gateway, traceparent(3)) as response:
        worker.next_call().end(grpc.StatusCode.UNAVAILABLE, PRIVATE)
        worker.next_call().end(grpc.StatusCode.INTERNAL, PRIVATE)
        response.read()
    root, _, _, lost, *_ = spans = receiver.trace(3, 6)
    assert tree(spans) == [ROOT, ["tokenize", "queue", "attempt", "queue", "attempt"]]
    assert (lost.error, lost.attributes["petalgate.worker"]) == ("the worker was lost", worker.address)
    assert (root.attributes["error.type"], root.attributes["petalgate.moves"]) == ("generation_failed", 1)


def test_an_unsampled_request_and_a_poll_have_no_trace_and_a_bad_header_gets_a_new_one(traced, receiver):
    assert complete(*traced, traceparent(4, sampled=False)) == {}
    traced[0].http.get("/v1/models", headers=traceparent(4))
    new = int(complete(*traced, {"traceparent": PRIVATE})["traceparent"].split("-")[1], 16)
    assert tree(receiver.trace(new, 4), parent=0)[0] == ROOT
    assert not [span for span in receiver.spans if span.trace == 4]


def test_the_protocol_sampler_and_name_are_honoured_and_the_last_spans_are_sent(launch, scripted, receiver):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": receiver.grpc_url,
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_SERVICE_NAME": "ours",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
    }
    gateway = launch.gateway(worker=(worker := scripted()).address, env=env)
    gateway.wait_whole(workers=1)
    assert complete(gateway, worker, {}) == {}
    complete(gateway, worker, traceparent(5))
    gateway.process.signal(signal.SIGTERM)
    assert receiver.trace(5, 4)[0].resource["service.name"] == "ours"


def test_a_takeover_has_a_log_line_and_continues_the_trace(launch, scripted, receiver, exporting):
    gateways, worker = gateways_with_key(launch, None), scripted()
    first = gateways.start(worker, env=exporting)
    first.http.headers.update({**traceparent(6), "x-request-id": "mine"})
    follower = Follower.create(first)
    worker.next_call().say("so far")
    follower.read("so far")
    gateways.kill(first)
    second = gateways.start(worker, env=exporting, log_format="json")
    worker.next_call().finish()
    line = json.loads(second.process.wait_for_log(r'.*"route": "/v1/responses".*\n')[0])
    expected = {"request_id": "mine", "key": "user", "completion_tokens": 1, "trace_id": f"{6:032x}"}
    assert line.items() >= expected.items()
    wait_for(lambda: (6, "POST /v1/responses") in [(s.trace, s.name) for s in receiver.spans], "its span", 60)


def test_a_receiver_that_never_answers_holds_up_no_request_and_no_shutdown(launch, scripted):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {**PROMPTLY, "OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
        gateway = launch.gateway(worker=(worker := scripted()).address, env=env)
        gateway.wait_whole(workers=1)
        assert complete(gateway, worker, {})
        silent.settimeout(60)
        with silent.accept()[0]:
            assert complete(gateway, worker, {})
            gateway.process.signal(signal.SIGTERM)
            # Less than the 30 s for which the SDK would wait.
            assert gateway.process.wait(25) == 0


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, ""),
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER must be otlp or none, not zipkin"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be http/protobuf or grpc, not http/json"),
    ],
)
def test_when_off_nothing_of_it_is_imported(exporting, variables, warning):
    program = (
        "import sys; from petalgate_common.tracing import tracer, worker_spans; tracer.start_tracing('worker');"
        "print(tracer.open_span('a', 0, {}), [name for name in sys.modules if 'opentelemetry' in name])"
    )
    env = {**os.environ, **exporting, **variables}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True
    )
    assert done.stdout == "None []\n"
    assert warning in done.stderr and bool(warning) == bool(done.stderr)
