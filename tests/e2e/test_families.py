"""Each family through a real swarm of two nodes, against plain transformers."""

import random

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import rpc
from tests.support.cluster import INSTRUMENTED, multiaddr
from tests.support.families import FAMILIES, SLIDING_WINDOW, SWITCH, family_model
from tests.support.models import STOCK_ONLY, reference


def start_swarm(launch, model, first=None, second=None, **worker):
    shared = {"model": model, "program": INSTRUMENTED, "env": {"ALWAYS_DRAFT": "1", "REPORT_REWINDS": "1"}}
    nodes = [launch.role("node", blocks="0:2", **shared, **first or {})]
    shared["peer"] = multiaddr(nodes[0])
    nodes.append(launch.role("node", blocks="2:4", **shared, **second or {}))
    process = launch.role("worker", addr="127.0.0.1:0", max_step_tokens=32, **shared, **worker)
    stub = launch.enter_context(rpc.connect(process.wait_for_log(r"serving .* on (\S+)")[1]))
    rpc.wait_ready(stub)
    return stub, nodes


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 250), k=count)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_greedy_tokens_of_transformers(launch, zoo, family):
    model = family_model(zoo, family)
    # A draft model with other weights drafts wrong tokens, and so makes the nodes rewind.
    draft = zoo.get(f"draft-{family}", seed=1, tokenizer=FAMILIES[family].get("tokenizer"))
    stub, nodes = start_swarm(launch, model, draft_model=draft)
    # They share steps. The first outgrows the sliding window; the second starts beyond it, in chunks.
    prompts = [tokens(5), tokens(2 * SLIDING_WINDOW + 3, 1)]
    calls = [stub.Generate(rpc.request(prompt, 40)) for prompt in prompts]
    for prompt, call in zip(prompts, calls, strict=True):
        expected = reference(model).greedy(prompt, 40)
        assert len(set(expected)) > 5
        assert rpc.collect(call).token_ids == expected

    # Back to the middle of a sequence, whose sliding window has since moved on.
    prompt = prompts[1][:35] + tokens(3, 2)
    reply = rpc.collect(stub.Generate(rpc.request(prompt, 20)))
    assert reply.token_ids == reference(model).greedy(prompt, 20)
    assert reply.cached_tokens == (0 if family == "phi3-longrope" else 35)
    assert all("rewound" in node.log for node in nodes)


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


def test_the_nodes_of_a_route_may_differ_in_type_and_quantisation(launch, tiny):
    stub, _ = start_swarm(launch, tiny, {"dtype": "bfloat16"}, {"quantize": "int8"}, dtype="float16")
    prompt = tokens(60)
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=prompt, max_tokens=0)], score_prompt=True, logprobs=0
    )
    found = torch.tensor([score.logprob for score in rpc.collect(stub.Generate(request)).prompt_logprobs[1:]])
    exact = reference(tiny).logits(prompt).log_softmax(-1)[range(59), prompt[1:]]
    assert 1e-4 < (found - exact).abs().mean() < 0.15 * exact.std()


@pytest.mark.parametrize("family", STOCK_ONLY)
def test_blocks_that_only_stock_servers_run_are_refused_at_start(launch, zoo, tiny, family):
    model = zoo.get(family, family=family)
    local = {"local": True, "addr": "127.0.0.1:0"}
    for process in [
        launch.role("node", model=model, blocks="0:1"),
        launch.role("worker", model=model, **local),
        launch.role("worker", model=tiny, draft_model=model, **local),
    ]:
        process.wait_for_log(f"^error: .*cannot hold the blocks of a {family} model.*stock Petals server\n$")
