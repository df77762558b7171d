"""A real model through two workers and two nodes, against plain transformers."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import rpc
from tests.support.models import SMOL, reference

TOPICS = ["rivers", "tea", "Rome", "bees", "chess", "snow", "trains", "bread"]
PROMPTS = [f"Here is what I know about {topic}:" for topic in TOPICS] + [
    "def fibonacci(n):",
    "1, 2, 3, 4,",
    "The",
    "日本の首都は",
    "Roses 🌹 are",
    "Dear committee,\n\nI write to",
    "Q: Why is the sky blue?\nA:",
    " ".join(f"Item {number} weighs {number * 7 % 13} grams." for number in range(30)),
]


@pytest.fixture(scope="module")
def model(request):
    return request.config.getoption("--model") or SMOL


@pytest.fixture(scope="module")
def swarm(module_launch, model):
    """As a user starts it: with new interpreters, whose threads share the cores."""
    return module_launch.up(model=model, workers=2, nodes=2, env={"OMP_NUM_THREADS": str(os.cpu_count())})


@pytest.fixture(scope="module")
def expected(model):
    """Each prompt's ids and plain transformers' reply. Lengths differ, so requests leave at different steps."""
    prompts = [reference(model).tokenizer.encode(prompt) for prompt in PROMPTS]
    return [(ids, reference(model).greedy(ids, 8 + index)) for index, ids in enumerate(prompts)]


def generate(swarm, worker, prompt, count):
    with rpc.connect(swarm.status()["workers"][worker]["address"], secret_file=swarm.secret_file) as stub:
        return list(rpc.collect(stub.Generate(rpc.request(prompt, count))).token_ids)


def test_greedy_tokens_alone(swarm, expected):
    for prompt, reply in (expected[8], expected[-1]):
        assert generate(swarm, 0, prompt, len(reply)) == reply


@pytest.mark.parametrize("workers", [1, 2])
def test_greedy_tokens_with_16_requests_in_flight(swarm, expected, workers):
    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(
            lambda i: generate(swarm, i % workers, expected[i][0], len(expected[i][1])), range(16)
        )
        assert list(replies) == [reply for _, reply in expected]


async def test_greedy_text_with_16_streams_through_http(swarm, model, expected):
    async with openai.AsyncOpenAI(base_url=f"{swarm.url}/v1", api_key="unused") as client:

        async def text(prompt, count):
            options = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
            stream = await client.completions.create(model=model, prompt=prompt, max_tokens=count, **options)
            return "".join([chunk.choices[0].text async for chunk in stream])

        texts = await asyncio.gather(
            *(text(p, len(reply)) for p, (_, reply) in zip(PROMPTS, expected, strict=True))
        )
    assert texts == [reference(model).text(reply) for _, reply in expected]


def test_a_chat_follows_the_template_and_ends_at_the_models_own_stop(swarm, model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    plain = reference(model)
    prompt = plain.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens = plain.greedy(prompt, 24)
    ended = plain.tokenizer.eos_token_id in tokens
    tokens = tokens[: tokens.index(plain.tokenizer.eos_token_id) + 1] if ended else tokens

    reply = swarm.sdk.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=24)
    assert reply.choices[0].message.content == plain.text(tokens)
    assert reply.choices[0].finish_reason == ("stop" if ended else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_the_sdk_gets_text_while_the_reply_is_still_being_generated(swarm, model, route):
    swarm.wait_idle()
    options = {
        "model": model,
        "stream": True,
        "max_tokens": 1500,
        "seed": 1,
        "extra_body": {"ignore_eos": True},
    }
    if route == "chat":
        stream = swarm.sdk.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **options)
    else:
        stream = swarm.sdk.completions.create(prompt="Hi", **options)
    with stream:
        pieces = (c.choices[0].delta.content if route == "chat" else c.choices[0].text for c in stream)
        assert len([piece for _, piece in zip(range(5), filter(None, pieces), strict=False)]) == 5
        swarm.wait_until(
            lambda status: all(node["active"] == 1 for node in status["nodes"]), "a running sequence"
        )
    swarm.wait_idle()


def test_two_requests_go_to_two_workers(swarm):
    swarm.wait_idle()
    streams = [swarm.stream(prompt="Hi", max_tokens=1500, ignore_eos=True) for _ in range(2)]
    swarm.wait_until(lambda status: [w["active"] for w in status["workers"]] == [1, 1], "one request on each")
    for stream in streams:
        stream.close()
