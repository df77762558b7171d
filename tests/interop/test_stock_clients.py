"""An unmodified Petals client on our nodes, with SmolLM2-135M."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.stock import swarm as stock
from tests.interop.swarms import STORY, greedy, serve
from tests.support.cluster import multiaddr
from tests.support.models import SMOL, reference

TOKENS = 8


@pytest.fixture(scope="module")
def nodes(module_launch, smol):
    # Small steps, so that the node must cut the client's prompts.
    shared = {"model": SMOL, "threads": 1, "max_step_tokens": 12, "log_level": "debug"}
    first = module_launch.role("node", blocks="0:15", **shared)
    second = module_launch.role("node", blocks="15:30", peer=multiaddr(first), **shared)
    for node in (first, second):
        node.wait_for_log("serving blocks")
    return first, second


@pytest.fixture(scope="module")
def prompts():
    ids = reference(SMOL).tokenizer.encode(STORY)
    return [ids[:10], ids[-10:]]


@pytest.fixture(scope="module")
def results(module_launch, nodes, smol, prompts):
    script = Path(__file__).with_name("stock_calls.py")
    options = {"peer": multiaddr(nodes[0]), "prompts": json.dumps(prompts), "tokens": TOKENS, **smol}
    return stock.result(stock.start(module_launch, "calls", script=script, **options))


def test_its_steps_share_batches_with_a_workers_and_give_the_text_of_transformers(launch, nodes, smol):
    request, text = greedy(SMOL, STORY, 16)
    peer = multiaddr(nodes[0])
    # With this many steps in flight, some of the worker's are always waiting.
    swarm = serve(launch, nodes=2, model=SMOL, peer=peer, steps_in_flight=4)
    busy = swarm.stream(prompt="hi", max_tokens=2000, ignore_eos=True, n=4).read(lambda stream: stream.text)
    result = stock.generate(launch, [[request["prompt"]]], peer=peer, tokens=16, temperature=0, **smol)
    busy.close()
    assert reference(SMOL).text(result["replies"][0][0]) == text
    assert "a batch from 2 owners" in nodes[0].log + nodes[1].log
    swarm.wait_idle()


def test_a_batch_and_a_resumed_session(results, prompts):
    plain = reference(SMOL)
    assert results["batch"] == [ids + plain.greedy(ids, TOKENS) for ids in prompts]
    assert results["resumed"] == [prompts[0] + plain.greedy(prompts[0], 2 * TOKENS)]


def test_beam_search(results, prompts):
    beams = reference(SMOL).model.generate(
        torch.tensor(prompts[:1]), num_beams=3, num_return_sequences=3, max_new_tokens=TOKENS
    )
    assert results["beams"] == beams.tolist()


@pytest.mark.parametrize("call", ["forward", "long forward", "backward", "deep prompts"])
def test_training_is_refused(results, call):
    assert "serves inference sessions only" in results[call]


def test_a_session_that_cannot_fit_is_refused(results):
    assert "no room for 1 x 1000000000 tokens" in results["too long"]
