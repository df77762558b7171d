"""Request ids, logs, labels and events."""

import json

import grpc

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.metrics import scrape
from tests.support.processes import wait_for


def test_a_request_id_is_in_the_header_the_error_the_log_and_the_call(pool):
    gateway, worker = pool({}, log_format="json")
    stream, call = gateway.stream(prompt="a private prompt"), worker.next_call()
    call.end(grpc.StatusCode.INTERNAL, "out of memory")
    request_id = stream.response.headers["x-request-id"]
    assert stream.read().chunks[-1]["request_id"] == call.request.request_id == request_id

    for given, kept in [("trace-7", True), ("a b", False), ("x" * 200, False)]:
        response = gateway.http.get("/v1/models/private", headers={"x-request-id": given})
        assert response.json()["request_id"] == response.headers["x-request-id"]
        assert (response.headers["x-request-id"] == given) == kept
    gateway.process.wait_for_log(response.headers["x-request-id"])
    lines = {
        line.get("request_id"): line["message"] for line in map(json.loads, gateway.process.log.splitlines())
    }
    assert lines[request_id].startswith("POST /v1/completions 200")
    assert lines["trace-7"].startswith("GET /v1/models/{model} 404")
    assert "private" not in gateway.process.log


def test_no_text_of_a_client_becomes_a_label(pool):
    gateway, _ = pool({})
    for method, path in [
        ("GET", "/mine"),
        ("GET", "/v1/models/mine"),
        ("GET", "/v1/responses/mine"),
        ("PROPFIND", "/"),
    ]:
        gateway.http.request(method, path)
    gateway.post(model="mine", prompt="mine")
    text = gateway.http.get("/metrics").text
    assert "mine" not in text
    assert "PROPFIND" not in text
    assert scrape(gateway)("requests_total", status="404") >= 4


def test_a_move_and_a_lost_node_are_counted_and_logged(pool):
    node = pb.NodeState(
        peer_id="Qm123456", blocks=pb.BlockRange(start=2, end=4), address="/ip4/10.0.0.2/tcp/1/p2p/Qm123456"
    )
    gateway, first, second = pool(*[{"num_blocks": 4, "nodes": [node]}] * 2)
    gateway.wait_until(lambda status: len(status["events"]) == 4, "the first events")
    assert gateway.status()["nodes"][0]["host"] == "10.0.0.2"
    stream = gateway.stream(prompt="a")
    first.next_call()
    first.die()
    second.next_call().finish("saved")
    assert stream.read().text == "saved"
    second.state.MergeFrom(
        pb.WorkerState(phase=pb.PHASE_INCOMPLETE, missing_blocks=[node.blocks], counts={"reroutes": 2})
    )
    second.state.ClearField("nodes")

    kinds = {"worker_lost", "stream_moved", "node_lost", "stream_rerouted"}
    wait_for(lambda: {event["kind"] for event in gateway.status()["events"][4:]} == kinds, kinds)
    ((model,), value) = gateway.status()["models"], scrape(gateway)
    assert (model["ready"], model["gaps"][0]["blocks"]) == (False, [2, 4])
    assert model["gaps"][0]["command"] == "petalgate node --model org/name --blocks 2:4"
    assert [
        value(name) for name in ("moves_total", "reroutes_total", "model_coverage_ratio", "model_ready")
    ] == [1, 2, 0.5, 0]


def test_a_gap_is_what_no_worker_can_reach(pool):
    def missing(*ranges):
        blocks = [pb.BlockRange(start=start, end=end) for start, end in ranges]
        return {"num_blocks": 12, "phase": pb.PHASE_INCOMPLETE, "missing_blocks": blocks}

    gateway, *_ = pool(missing((0, 4), (6, 10)), missing((2, 7), (9, 12)))
    assert [gap["blocks"] for gap in gateway.status()["models"][0]["gaps"]] == [[2, 4], [6, 7], [9, 10]]
