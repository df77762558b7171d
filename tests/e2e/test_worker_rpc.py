"""A `--local` worker, through gRPC alone, in an environment without hivemind."""

import contextlib
import queue
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import rpc
from tests.support.models import reference
from tests.support.processes import free_port


@pytest.fixture(scope="module")
def gateway(module_launch):
    return module_launch.gateway()


@pytest.fixture(scope="module")
def address(module_launch, tiny, gateway):
    hidden = module_launch.folder / "hidden"
    hidden.mkdir()
    (hidden / "sitecustomize.py").write_text("import sys\nsys.modules['hivemind'] = None\n")
    env = {"PYTHONPATH": str(hidden), "http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    options = {
        "model": tiny,
        "local": True,
        "addr": "127.0.0.1:0",
        "gateway": gateway.url,
        "max_context": 2000,
    }
    return module_launch.role("worker", env=env, **options).wait_for_log(r"serving .* on (\S+)")[1]


@pytest.fixture
def stub(address):
    with rpc.connect(address) as stub:
        yield stub


def test_local_blocks_give_the_tokens_of_transformers(stub, tiny):
    prompt = list(range(3, 300))
    responses = list(stub.Generate(rpc.request(prompt, 40)))
    assert rpc.collect(responses).token_ids == reference(tiny).greedy(prompt, 40)
    assert (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens) == (297, 40)


def test_a_worker_registers_itself_and_reports_its_context_length(address, gateway):
    gateway.wait_whole(workers=1)
    (worker,) = gateway.status()["workers"]
    assert (worker["address"], worker["pid"]) == (address, None)
    assert gateway.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2000
    assert gateway.complete(prompt="hi", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_resuming_after_any_token_gives_the_rest_of_the_same_reply(stub, tiny):
    """The cuts fall inside characters and inside a stop string that is half matched."""
    options = {"temperature": 1, "seed": 5}
    free = rpc.collect(stub.Generate(rpc.request([5, 6], 60, **options)))
    options["stop"] = [free.text[10:16] + "never", free.text[35:41]]
    whole = rpc.collect(stub.Generate(rpc.request([5, 6], 60, **options)))
    assert whole.finish_reason == pb.FINISH_REASON_STOP
    assert any(ord(character) > 127 and character != "\ufffd" for character in whole.text)
    for cut in range(len(whole.token_ids)):
        # What the first worker had sent by then: all but an unfinished character or stop string.
        sent = reference(tiny).text(whole.token_ids[:cut]).removesuffix("\ufffd")
        held = [k for stop in options["stop"] for k in range(len(stop)) if sent.endswith(stop[:k])]
        offset = len(sent) - max(held)
        resume = [pb.Progress(token_ids=whole.token_ids[:cut], text_offset=offset)]
        rest = rpc.collect(stub.Generate(rpc.request([5, 6], 60, resume=resume, **options)))
        assert (rest.token_ids, rest.text) == (whole.token_ids[cut:], whole.text[offset:])


def test_tokenize_and_detokenize(stub):
    (result,) = stub.Tokenize(pb.TokenizeRequest(inputs=[pb.TokenizeInput(text="the 🌸")])).results
    assert stub.Detokenize(pb.DetokenizeRequest(token_ids=result.token_ids)).text == "<s>the 🌸"


def test_messages_past_four_mebibytes_pass_both_ways(stub):
    text = stub.Detokenize(pb.DetokenizeRequest(token_ids=[2] * 400_000)).text
    assert len(text) > 4 * 2**20
    assert (
        len(stub.Tokenize(pb.TokenizeRequest(inputs=[pb.TokenizeInput(text=text)])).results[0].token_ids)
        == 400_001
    )


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (pb.GenerateRequest(), "INVALID_ARGUMENT"),
        (rpc.request([], 5), "INVALID_ARGUMENT"),
        (rpc.request([5], 5, temperature=float("nan")), "INVALID_ARGUMENT"),
        (rpc.request([5], 5, stop=[""]), "INVALID_ARGUMENT"),
        (rpc.request([5], 1, resume=[pb.Progress(token_ids=[5, 5])]), "INVALID_ARGUMENT"),
        (rpc.request([5], 2000), "OUT_OF_RANGE"),
        (pb.GenerateRequest(fingerprint="other"), "FAILED_PRECONDITION"),
    ],
)
def test_each_refusal_has_its_own_code(stub, request_, code):
    with pytest.raises(grpc.RpcError) as refusal:
        list(stub.Generate(request_))
    assert refusal.value.code().name == code


def test_health_and_reflection(address):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert "petalgate.v1.Worker" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_silent_call_survives_a_caller_that_pings_often(address):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(address, pings) as channel, pytest.raises(grpc.RpcError) as end:
        list(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=2))
    assert end.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def test_embed(stub):
    inputs = [pb.TokenIds(token_ids=ids) for ids in ([5, 6], [7], [5, 6])]
    first, other, again = (
        list(found.values) for found in stub.Embed(pb.EmbedRequest(inputs=inputs)).embeddings
    )
    assert first == pytest.approx(again, abs=1e-5)
    assert first != pytest.approx(other, abs=1e-2)
    assert sum(value**2 for value in first) == pytest.approx(1)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("auto", marks=pytest.mark.cuda)])
def test_a_16_bit_model_stays_close_to_float32(launch, tiny, dtype):
    swarm = launch.up(model=tiny, workers=1, nodes=1, dtype=dtype)
    prompt = list(range(3, 40))
    scores = swarm.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=2)["choices"][0]["logprobs"]
    expected = reference(tiny).logits(prompt).log_softmax(-1)[range(36), prompt[1:]]
    assert scores["token_logprobs"][1:37] == pytest.approx(expected.tolist(), abs=0.5)


def test_a_worker_that_stops_with_open_calls_logs_no_exception(launch, tiny):
    worker = launch.role("worker", model=tiny, local=True, addr="127.0.0.1:0")
    address = worker.wait_for_log(r"serving .* on (\S+)")[1]
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stub, orders = stack.enter_context(rpc.connect(address)), queue.SimpleQueue()
            orders.put(pb.Orders(orders=[pb.Order(call=1, request=rpc.request([5, 6], 1))]))
            stack.callback(orders.put, None)
            call = stub.Exchange(iter(orders.get, None), wait_for_ready=True)
            stack.callback(call.cancel)
            next(call)
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
    assert "Traceback" not in worker.log
