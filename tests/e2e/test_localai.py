"""A worker as LocalAI's backend, through a client that knows only the protocol."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import torch
import yaml

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import rpc
from tests.support.cluster import multiaddr
from tests.support.localai import BUSY, ERROR, READY, UNINITIALIZED, Backend
from tests.support.models import CONTEXT_LENGTH, EOS, IM_START, reference
from tests.support.processes import ROOT, is_gone, wait_for

PROMPT = "the ok"
Code = grpc.StatusCode


def connect(owner, process):
    backend = Backend(process.wait_for_log(r"(?:serving .*|LoadModel) on (\S+)")[1])
    owner.callback(backend.channel.close)
    backend.process = process
    return backend


def start(launch, **options):
    return connect(launch, launch.role("worker", addr="127.0.0.1:0", **options))


def load(backend, model, **fields):
    result = backend.LoadModel(Model=str(model), **fields)
    assert result.success, result.message


def refusal(call, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(**fields)
    return caught.value.code(), caught.value.details()


def greedy_text(model, count=20, ids=None):
    plain = reference(model)
    return plain.text(plain.greedy(ids or plain.tokenizer.encode(PROMPT), count))


def text(backend, **fields):
    return backend.Predict(**{"Prompt": PROMPT, "Tokens": 20, "IgnoreEOS": True, **fields}).message.decode()


@pytest.fixture(scope="module")
def backend(module_launch, tiny):
    """Started as the docs say, and loaded by its client."""
    process = module_launch.role("worker", addr="127.0.0.1:0", env={"PYTHON_GRPC_MAX_WORKERS": "3"})
    backend = connect(module_launch, process)
    assert backend.Health().message == b"OK"
    load(backend, tiny)
    return backend


@pytest.fixture
def stub(backend):
    with rpc.connect(backend.address) as stub:
        yield stub


def test_predict_gives_the_greedy_text_without_the_prompt(backend, tiny):
    reply = backend.Predict(Prompt=PROMPT, Tokens=20, IgnoreEOS=True)
    assert reply.message.decode() == greedy_text(tiny)
    assert (reply.tokens, reply.prompt_tokens) == (20, len(reference(tiny).tokenizer.encode(PROMPT)))


def test_a_reply_that_repeats_the_prompt_is_kept(backend):
    assert text(backend, Prompt="ok", Grammar='root ::= "ok ok!"', IgnoreEOS=False) == "ok ok!"


def test_a_stream_has_whole_characters_and_running_counts(backend):
    fields = {"Prompt": PROMPT, "Tokens": 200, "Grammar": 'root ::= "é🌸日本語"{8}'}
    replies = list(backend.PredictStream(**fields))
    assert "".join(reply.message.decode() for reply in replies) == "é🌸日本語" * 8
    counts = [reply.tokens for reply in replies]
    assert counts == sorted(set(counts))
    assert counts[-1] == backend.Predict(**fields).tokens
    assert {reply.prompt_tokens for reply in replies} == {backend.TokenizeString(Prompt=PROMPT).length}


def test_a_stream_arrives_while_it_is_made_and_stops_when_its_reader_leaves(backend, stub):
    call = backend.PredictStream(Prompt=PROMPT, IgnoreEOS=True)
    assert next(call).tokens < CONTEXT_LENGTH / 2
    assert (backend.Status().state, rpc.state(stub).active) == (BUSY, 1)
    call.cancel()
    wait_for(lambda: backend.Status().state == READY, "the request to end")


@pytest.mark.parametrize(
    ("field", "ours", "value"),
    [
        ("Temperature", "temperature", 0.5),
        ("Seed", "seed", 8),
        ("TopK", "top_k", 2),
        ("TopP", "top_p", 0.25),
        ("MinP", "min_p", 0.5),
        ("Penalty", "repetition_penalty", 3.0),
        ("FrequencyPenalty", "frequency_penalty", -1.5),
        ("PresencePenalty", "presence_penalty", -1.5),
        ("LogitBias", "logit_bias", {70: 6}),
    ],
)
def test_each_field_reaches_the_sampler(backend, stub, field, ours, value):
    base = {"Temperature": 1, "Seed": 7, "Tokens": 60}
    found = text(backend, **base | {field: json.dumps(value) if field == "LogitBias" else value})
    request = rpc.request(
        backend.TokenizeString(Prompt=PROMPT).tokens, 60, **{"temperature": 1, "seed": 7, ours: value}
    )
    assert found == rpc.collect(stub.Generate(request)).text != text(backend, **base)


@pytest.mark.parametrize("seed", [0, -1])
def test_without_a_seed_replies_differ(backend, seed):
    assert text(backend, Temperature=1, Seed=seed) != text(backend, Temperature=1, Seed=seed)


def test_stop_strings_and_the_end_of_text(backend):
    whole = text(backend, Tokens=60)
    stop = re.search("[!-~]", whole[5:])[0]
    assert text(backend, Tokens=60, StopPrompts=["", stop]) == whole[: whole.index(stop)]
    ending = {"Prompt": PROMPT, "Tokens": 9, "LogitBias": json.dumps({EOS: 100})}
    assert (backend.Predict(**ending).tokens, backend.Predict(**ending, IgnoreEOS=True).tokens) == (1, 9)
    turn = {**ending, "LogitBias": json.dumps({IM_START: 100})}
    assert [backend.Predict(**turn, StopPrompts=stop).tokens for stop in ([], ["<|im_start|>"])] == [9, 1]


def test_messages_go_through_the_models_template(backend, tiny):
    messages = [{"role": "system", "content": "ok"}, {"role": "user", "content": "the 🌸"}]
    ids = reference(tiny).tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    fields = {"Prompt": "", "Messages": messages, "UseTokenizerTemplate": True}
    found = backend.TokenizeString(**fields)
    assert (found.length, found.tokens) == (len(ids), ids)
    assert text(backend, **fields) == greedy_text(tiny, ids=ids)


def test_an_embedding_is_the_mean_final_state(backend, tiny):
    plain = reference(tiny)
    mean = plain.model.model(torch.tensor([plain.tokenizer.encode(PROMPT)])).last_hidden_state[0].mean(0)
    found = torch.tensor(backend.Embedding(Embeddings=PROMPT).embeddings)
    torch.testing.assert_close(found, mean / mean.norm(), atol=1e-4, rtol=0)
    assert refusal(backend.Embedding)[0] == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("fields", "code", "reason"),
    [
        ({"LogitBias": "[1]"}, Code.INVALID_ARGUMENT, "LogitBias must be"),
        ({"LogitBias": '{"-1": 1}'}, Code.INVALID_ARGUMENT, "LogitBias must be"),
        ({"LogitBias": '{"9999": 1}'}, Code.INVALID_ARGUMENT, "out of range"),
        ({"Temperature": float("nan")}, Code.INVALID_ARGUMENT, "temperature must be"),
        ({"Grammar": "root ::= ("}, Code.INVALID_ARGUMENT, "grammar"),
        ({"Prompt": "x" * CONTEXT_LENGTH}, Code.OUT_OF_RANGE, "prompt is too long"),
        ({"ModelIdentity": "another"}, Code.NOT_FOUND, "model identity mismatch"),
    ],
)
def test_a_bad_request_says_why(backend, fields, code, reason):
    found, details = refusal(backend.Predict, **{"Prompt": PROMPT, **fields})
    assert found == code
    assert reason in details


def test_localais_variable_is_the_default_of_max_active(stub, launch, tiny):
    assert rpc.state(stub).max_active == 3
    backend = start(launch, model=tiny, local=True, max_active=5, env={"PYTHON_GRPC_MAX_WORKERS": "3"})
    with rpc.connect(backend.address) as other:
        assert rpc.state(other).max_active == 5


def test_a_failed_load_leaves_the_worker_able_to_load(launch, tiny, tmp_path):
    backend = start(launch)
    assert backend.Status().state == UNINITIALIZED
    assert refusal(backend.Predict, Prompt=PROMPT)[0] == Code.FAILED_PRECONDITION
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    for fields, reason in [
        ({"Model": ""}, "no model was named"),
        ({"Model": str(tmp_path / "absent")}, "there is no folder"),
        ({"Model": str(broken)}, "get a fresh copy"),
        ({"DType": "int3"}, "dtype: "),
        ({"Options": ["peers:x"]}, "unknown option 'peers'"),
        ({"Options": ["peer:10.0.0.1"]}, "expected a node's address"),
        ({"Options": ["max_memory:1K"]}, "too little memory"),
    ]:
        result = backend.LoadModel(**{"Model": str(tiny), **fields})
        assert not result.success
        assert reason in result.message
        assert (backend.Status().state, backend.Health().message) == (ERROR, b"OK")
    load(backend, tiny)
    assert (backend.Status().state, text(backend)) == (READY, greedy_text(tiny))


def test_the_cuda_flag_and_the_type_choose_the_placement(launch, tiny):
    backend = start(launch, device="auto")
    result = backend.LoadModel(Model=str(tiny), CUDA=True)
    assert result.success == torch.cuda.is_available()
    assert "(cuda:0" in backend.process.log if result.success else "cuda is missing" in result.message
    load(backend, tiny, DType="bfloat16", Options=["quantize:int8", "cache_reuse:256", "parallel:4"])
    backend.process.wait_for_log(r"\(cpu, bfloat16, quantize int8\)")


def test_models_come_and_go(launch, zoo, tiny):
    backend, other = start(launch, grace=0), zoo.get("other-weights", seed=1)
    stub = launch.enter_context(rpc.connect(backend.address))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: load(backend, tiny), range(3)))
    assert backend.process.log.count(" serving ") == 1
    states = stub.WatchState(pb.WatchStateRequest())
    running = backend.PredictStream(Prompt=PROMPT, IgnoreEOS=True)
    next(states), next(running)

    load(backend, other, ContextSize=50)
    assert refusal(lambda: list(running))[0] == refusal(lambda: list(states))[0] == Code.UNAVAILABLE
    assert text(backend, ModelIdentity=str(other)) == greedy_text(other) != greedy_text(tiny)
    for limit in (0, 1000):
        reply = backend.Predict(Prompt=PROMPT, Tokens=limit, IgnoreEOS=True)
        assert reply.prompt_tokens + reply.tokens == 50

    assert backend.Free().success
    assert backend.Status().state == UNINITIALIZED
    assert refusal(backend.Predict, Prompt=PROMPT)[0] == Code.FAILED_PRECONDITION
    assert refusal(lambda: rpc.state(stub))[0] == Code.UNAVAILABLE
    psutil.Process(backend.process.pid).send_signal(signal.SIGTERM)
    wait_for(lambda: is_gone(psutil.Process(backend.process.pid)), "the worker to end")
    assert "Traceback" not in backend.process.log


def test_free_gives_the_memory_back(launch, zoo):
    backend, model = start(launch), zoo.get("wide", intermediate_size=65536)
    weights = (model / "model.safetensors").stat().st_size
    # Often enough that some Free comes while the request's cache is still being released.
    for _ in range(15):
        load(backend, model)
        text(backend, Tokens=2)
        held = psutil.Process(backend.process.pid).memory_info().rss
        assert backend.Free().success
        # The weights may be held in 16 bits, and the allocator keeps a little.
        assert held - psutil.Process(backend.process.pid).memory_info().rss > weights / 4


def test_a_worker_with_a_model_of_its_own_keeps_it(launch, zoo, tiny):
    backend = start(launch, model=tiny, local=True)
    result = backend.LoadModel(Model=str(zoo.get("other-weights", seed=1)))
    assert not result.success
    assert f"this worker serves {tiny}" in result.message
    load(backend, f"{tiny}/")
    assert backend.Free().success
    assert (backend.Status().state, text(backend)) == (READY, greedy_text(tiny))


def test_peers_come_from_the_flags_or_from_the_model_file_in_the_docs(launch, tiny):
    first = launch.role("node", model=tiny, blocks="0:2")
    peer = multiaddr(first)
    impatient = start(launch, peer=peer, recovery_timeout=10)
    result = impatient.LoadModel(Model=str(tiny))
    assert not result.success
    assert re.search("no node serves blocks [02]:4", result.message)
    assert not [child for child in impatient.process.family()[1:] if child.status() != psutil.STATUS_ZOMBIE]

    launch.role("node", model=tiny, blocks="2:4", peer=peer)
    file = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/localai.md").read_text())[1])
    options = [re.sub(r"/ip4/\S+", peer, option) for option in file["options"]]
    for backend, given in [(start(launch, peer=peer), []), (start(launch), options), (impatient, [])]:
        load(backend, tiny, ContextSize=file["context_size"], CUDA=file["cuda"], Options=given)
        assert text(backend) == greedy_text(tiny)
        with rpc.connect(backend.address) as stub:
            assert len(rpc.state(stub).nodes) == 2
