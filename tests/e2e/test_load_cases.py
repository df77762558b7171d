"""No request holds up another, on real workers. What must come first is told by order, never by a clock."""

import contextlib
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import rpc
from tests.support.models import CHATML

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "seed": 1}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
WORKER = {"addr": "127.0.0.1:0", "local": True, "threads": 1, "speculate": 0}


def text_of(length, seed):
    return random.Random(seed).choices(range(3, 260), k=length)


@pytest.fixture(scope="module")
def model(zoo):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    return zoo.get("long-window", max_position_embeddings=131072, num_hidden_layers=2, **small)


@pytest.fixture(scope="module")
def cluster(module_launch, model):
    return module_launch.up(
        model=model, workers=2, nodes=2, threads=1, max_active=4, max_queued=2, speculate=0
    )


@pytest.fixture
def swarm(cluster):
    cluster.wait_whole(workers=2, nodes=2)
    cluster.wait_idle()
    return cluster


@pytest.fixture
def streams():
    with contextlib.ExitStack() as stack:
        yield lambda gateway, **body: stack.enter_context(contextlib.closing(gateway.stream(**body)))


def computed_tokens(swarm):
    swarm.wait_idle()
    total = 0
    for worker in swarm.status()["workers"]:
        with rpc.connect(worker["address"], secret_file=swarm.secret_file) as stub:
            total += rpc.state(stub).counts.tokens
    return total


def test_texts_to_embed_and_a_chat_are_answered_beside_a_stream_on_each_worker(swarm, streams):
    for _ in range(2):
        streams(swarm, **ENDLESS)
    swarm.wait_until(lambda status: [w["active"] for w in status["workers"]] == [1, 1], "a stream on each")
    with ThreadPoolExecutor() as threads:
        embedding = threads.submit(swarm.http.post, "/v1/embeddings", json={"input": ["some text"] * 32})
        assert swarm.complete(**CHAT)["usage"]["completion_tokens"]
        assert len(embedding.result().json()["data"]) == 32
    assert sum(worker["active"] for worker in swarm.status()["workers"]) >= 2


def test_a_finished_choice_frees_its_place(launch, model, streams):
    gateway = launch.gateway(max_queued=0)
    launch.role("worker", model=model, gateway=gateway.url, max_active=4, max_context=8000, **WORKER)
    gateway.wait_whole(workers=1)
    # All but the last reach the context length with their first token.
    stream = streams(gateway, **{**ENDLESS, "prompt": [text_of(7999, 0)] * 31 + [[5]]})
    stream.read(lambda stream: len(stream.finishes) == 31)
    for _ in range(3):
        streams(gateway, **ENDLESS)
    assert gateway.post(**CHAT).status_code == 429


def test_a_chat_passes_a_request_whose_choices_fill_every_worker(swarm, streams):
    for _ in range(2):
        streams(swarm, **ENDLESS, n=8)
    swarm.wait_until(lambda status: [w["active"] for w in status["workers"]] == [4, 4], "full workers")
    assert swarm.complete(**CHAT)["usage"]["completion_tokens"]


def test_the_queue_on_the_workers_is_bounded_and_moves_to_the_first_free_place(swarm, streams):
    running = [streams(swarm, **ENDLESS) for _ in range(8)]
    with ThreadPoolExecutor() as threads:
        queued = [threads.submit(swarm.complete, **CHAT) for _ in range(2)]
        swarm.wait_until(
            lambda status: [w["waiting"] for w in status["workers"]] == [1, 1], "a queue on each"
        )
        assert swarm.status()["queued"] == 2
        assert "queue of 2 is full" in swarm.post(**CHAT).json()["error"]["message"]
        running[0].close()
        assert all(future.result()["choices"] for future in queued)


def test_a_background_response_that_finds_the_queue_full_is_refused_and_not_accepted(launch, model, streams):
    """Only the worker knows that its KV cache has no room."""
    gateway = launch.gateway(max_queued=0)
    launch.role("worker", model=model, gateway=gateway.url, kv_memory=8192 * 256, **WORKER)
    gateway.wait_whole(workers=1)
    streams(gateway, **{**ENDLESS, "prompt": text_of(3000, 0)})
    response = gateway.http.post("/v1/responses", json={"input": "0123456789" * 600, "background": True})
    assert response.status_code == 429


@pytest.mark.parametrize(("options", "equal"), [({}, False), ({"seed": 7}, True)])
def test_equal_prompts_get_independent_samples_unless_there_is_a_seed(swarm, options, equal):
    first, second = swarm.complete(prompt=["X", "X"], max_tokens=30, ignore_eos=True, **options)["choices"]
    assert (first["text"] == second["text"]) == equal


def test_a_short_chat_passes_a_long_prefill_and_the_conversation_is_reused(launch, model):
    swarm = launch.up(model=model, workers=1, nodes=2, threads=1)
    prompt = text_of(100_000, 1)
    long = swarm.stream(prompt=prompt, max_tokens=1)
    assert swarm.complete(**CHAT)["usage"]["completion_tokens"]
    with rpc.connect(swarm.status()["workers"][0]["address"], secret_file=swarm.secret_file) as stub:
        assert rpc.state(stub).counts.tokens < len(prompt)
    assert long.read().done
    usage = swarm.complete(prompt=prompt + text_of(50, 2), max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(prompt)


def test_requests_that_arrive_together_compute_their_prefix_once(swarm):
    prefix, before = text_of(6000, 3), computed_tokens(swarm)
    with ThreadPoolExecutor() as threads:
        list(
            threads.map(
                lambda seed: swarm.complete(prompt=prefix + text_of(20, seed), max_tokens=1), range(4)
            )
        )
    assert computed_tokens(swarm) - before <= len(prefix) + 4 * 20


@pytest.mark.parametrize(
    ("options", "cached"),
    [({"kv_memory": 1024 * 2 * 2 * 16 * 4}, 416), ({"prefix_cache": 1000}, 400)],
    ids=["memory", "cap"],
)
def test_a_conversation_that_no_longer_fits_keeps_its_start(launch, model, options, cached):
    gateway = launch.gateway()
    launch.role("worker", model=model, gateway=gateway.url, **WORKER, **options)
    gateway.wait_whole(workers=1)
    first = {"prompt": text_of(800, 4), "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    expected = gateway.text(**first)
    gateway.complete(prompt=text_of(600, 5), max_tokens=1)
    again = gateway.complete(**first)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    assert again["choices"][0]["text"] == expected


def test_workers_with_one_name_and_different_templates_are_told_apart(launch, model, tmp_path):
    (tmp_path / "template").write_text("A longer template. " + CHATML)
    gateway = launch.gateway()
    for template in (None, tmp_path / "template"):
        launch.role("worker", model=model, gateway=gateway.url, chat_template=template, **WORKER)
    gateway.wait_whole(workers=2)
    gateway.process.wait_for_log("differ in template")
    assert len({worker["prompt_fingerprint"] for worker in gateway.status()["workers"]}) == 2
    lengths = {worker["address"]: set() for worker in gateway.status()["workers"]}
    for _ in range(16):
        before = {address: steps(address) for address in lengths}
        tokens = gateway.complete(**CHAT)["usage"]["prompt_tokens"]
        (used,) = (address for address in lengths if steps(address) > before[address])
        lengths[used].add(tokens)
    assert all(len(seen) <= 1 for seen in lengths.values()), "a worker got the other's tokens"


@pytest.mark.parametrize("change", [{"eos_token_id": 7}, {"do_sample": True, "temperature": 0.3}])
def test_workers_of_revisions_with_the_same_weights_are_told_apart(launch, model, tmp_path, change):
    config = shutil.copytree(model, tmp_path / "revision") / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    gateway = launch.gateway()
    for folder in (model, config.parent):
        launch.role("worker", model=model, model_folder=folder, gateway=gateway.url, **WORKER)
    gateway.wait_whole(workers=2)
    workers = gateway.status()["workers"]
    assert [len({each[key] for each in workers}) for key in ("fingerprint", "prompt_fingerprint")] == [1, 2]


def steps(address):
    with rpc.connect(address) as stub:
        return rpc.state(stub).counts.rows
