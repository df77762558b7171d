"""Each family through a real worker, against plain transformers: one of each kind on two nodes, the rest alone."""

import random
import signal

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.kv_cache.allocation import PROMPT_END_MARGIN
from petalgate_worker.model.loading.registry import open_source
from tests.support import rpc
from tests.support.cluster import INSTRUMENTED, multiaddr
from tests.support.families import FAMILIES, SLIDING_WINDOW, SWITCH, family_model
from tests.support.models import reference

# Between them: full, sliding, chunked and latent attention, sinks, shared KV, per-layer inputs, experts, the gated
# delta rule, Mamba 2, short convolutions and two rotary tables.
ON_NODES = (
    "llama3",
    "gemma4",
    "gpt_oss",
    "llama4",
    "deepseek_v3",
    "qwen3_5",
    "nemotron_h",
    "lfm2",
    "phi3-longrope",
)
GPT2 = "openai-community/gpt2"
HOOKS = {"ALWAYS_DRAFT": "1", "REPORT_REWINDS": "1"}


def start_worker(launch, model, **options):
    process = launch.role(
        "worker",
        addr="127.0.0.1:0",
        max_step_tokens=32,
        model=model,
        program=INSTRUMENTED,
        env=HOOKS,
        **options,
    )
    stub = launch.enter_context(rpc.connect(process.wait_for_log(r"serving .* on (\S+)")[1]))
    rpc.wait_ready(stub)
    return stub, process


def start_node(launch, model, blocks, **options):
    env = HOOKS | {"FAULT_FILE": str(launch.folder / f"faults-{blocks}")}
    return launch.role("node", model=model, blocks=blocks, program=INSTRUMENTED, env=env, **options)


def start_swarm(launch, model, first=None, second=None, **worker):
    nodes = [start_node(launch, model, "0:2", **first or {})]
    nodes.append(start_node(launch, model, "2:4", peer=multiaddr(nodes[0]), **second or {}))
    return start_worker(launch, model, peer=multiaddr(nodes[0]), **worker)[0], nodes


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 250), k=count)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_greedy_tokens_of_transformers(launch, zoo, family, request):
    model = family_model(zoo, family)
    # A draft model with other weights drafts wrong tokens, and so makes the caches rewind, its own too.
    draft = zoo.get(f"draft-{family}", **FAMILIES[family], seed=1)
    on_nodes = family in ON_NODES or request.config.getoption("--every-family")
    if on_nodes:
        stub, holders = start_swarm(launch, model, draft_model=draft)
    else:
        stub, *holders = start_worker(launch, model, local=True, draft_model=draft)

    def generate(*prompts, count=40):
        calls = [stub.Generate(rpc.request(prompt, count)) for prompt in prompts]
        replies = [rpc.collect(call) for call in calls]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.token_ids == reference(model).greedy(prompt, count)
        return replies

    assert len(set(generate(tokens(9, 3))[0].token_ids)) > 5
    # They share steps. The first outgrows the sliding window; the second starts beyond it, in chunks.
    long = tokens(2 * SLIDING_WINDOW + 3, 1)
    answered = long + list(generate(tokens(5), long)[1].token_ids)
    assert all("rewound" in holder.log for holder in holders)

    # A second turn, the prompt with another ending, and a prompt that leaves it before any snapshot.
    cached = [
        generate(each + tokens(3, 2), count=9)[0].cached_tokens for each in (long[:-2], answered, long[:20])
    ]
    if family != "phi3-longrope":
        assert cached[0] >= len(long) - PROMPT_END_MARGIN
        # The last token was never read, and a last draft's tokens are not indexed.
        assert cached[1] >= len(answered) - 9

    if on_nodes:
        prompt, fault = tokens(30, 4), launch.folder / "faults-2:4"
        fault.write_text("pause 0.05\n")
        call = stub.Generate(rpc.request(prompt, 40))
        sent = []
        while len(sent) < 3:
            sent += [token for delta in next(call).deltas for token in delta.token_ids]
        holders[1].signal(signal.SIGKILL)
        fault.unlink()
        start_node(launch, model, "2:4", peer=multiaddr(holders[0]))
        assert sent + list(rpc.collect(call).token_ids) == reference(model).greedy(prompt, 40)
        assert rpc.state(stub).counts.reroutes


def test_longrope_sequences_on_both_sides_of_the_original_length_share_a_prefix(launch, zoo):
    model = family_model(zoo, "phi3-longrope")
    stub, _ = start_swarm(launch, model)
    text = tokens(SWITCH + 40)
    endless = stub.Generate(rpc.request(text, 3900))
    assert [bool(next(endless).deltas) for _ in range(2)] == [False, True]
    lengths = [20, SWITCH - 9, SWITCH, SWITCH + 1]
    calls = [stub.Generate(rpc.request(text[:length], 20)) for length in lengths]
    replies = [rpc.collect(call) for call in calls]
    assert rpc.state(stub).active == 1
    endless.cancel()
    assert [reply.token_ids for reply in replies] == [reference(model).greedy(text[:n], 20) for n in lengths]
    assert replies[-1].cached_tokens == SWITCH


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4-moe"])
def test_choices_share_their_prompt_and_survive_preemption(launch, zoo, family):
    model = family_model(zoo, family)
    layout = Architecture(open_source(str(model))).cache_layout(range(4), torch.float32, step_tokens=32)
    stub, _ = start_worker(launch, model, local=True, kv_memory=3 * layout.bytes_for(128))
    prompt, expected = tokens(70), {}
    request = rpc.request(prompt, 50)
    request.n = 6
    for response in stub.Generate(request):
        for delta in response.deltas:
            expected.setdefault(delta.choice, []).extend(delta.token_ids)
    assert list(expected.values()) == [reference(model).greedy(prompt, 50)] * 6


def test_gpt2_gives_the_text_of_transformers(launch):
    swarm, plain = launch.up(model=GPT2, workers=1, nodes=2), reference(GPT2)
    prompts = ["The capital of France is", "def add(a, b):", "Once upon a time, " * 20]
    reply = swarm.complete(prompt=prompts, max_tokens=24, temperature=0, ignore_eos=True)
    expected = [plain.text(plain.greedy(plain.tokenizer.encode(prompt), 24)) for prompt in prompts]
    assert [choice["text"] for choice in reply["choices"]] == expected


def test_the_nodes_of_a_route_may_differ_in_type_and_quantisation(launch, tiny):
    stub, _ = start_swarm(launch, tiny, {"dtype": "bfloat16"}, {"quantize": "int8"}, dtype="float16")
    prompt = tokens(60)
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=prompt, max_tokens=0)], score_prompt=True, logprobs=0
    )
    found = torch.tensor([score.logprob for score in rpc.collect(stub.Generate(request)).prompt_logprobs[1:]])
    exact = reference(tiny).logits(prompt).log_softmax(-1)[range(59), prompt[1:]]
    assert 1e-4 < (found - exact).abs().mean() < 0.15 * exact.std()


def test_blocks_that_only_stock_servers_run_are_refused_at_start(launch, zoo, tiny):
    model = zoo.get("bloom", family="bloom")
    # Else the first check of the target model would add its own lines to the log.
    Architecture(open_source(str(tiny))).require_supported()
    local = {"local": True, "addr": "127.0.0.1:0"}
    for process in [
        launch.role("node", model=model, blocks="0:1"),
        launch.role("worker", model=model, **local),
        launch.role("worker", model=tiny, draft_model=model, **local),
    ]:
        process.wait_for_log("^error: .*cannot hold the blocks of a bloom model.*stock Petals server.*\n$")
