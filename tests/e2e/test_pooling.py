"""An embedding model, a reranker and a chat model behind one gateway."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from petalgate.api.openai.embeddings import EmbeddingResponse
from petalgate.api.openai.rerank import RerankResponse
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.pooling.scheduler import MAX_ACTIVE_TEXTS
from tests.support import rpc
from tests.support.localai import Backend
from tests.support.pooling_models import MAX_SEQ_LENGTH, tiny_embedder, tiny_reranker
from tests.support.processes import wait_for

DOCUMENTS = ["a river", "the sea", "", "a hill by a lake"]
MESSAGES = [{"role": "user", "content": "hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/completions": {"prompt": "hi", "max_tokens": 1},
    "/v1/responses": {"input": "hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/embeddings": {"input": "hi"},
    "/v1/rerank": {"query": "hi", "documents": DOCUMENTS},
}


def start_worker(launch, folder, name):
    address = f"unix:{launch.folder}/{name}"
    worker = launch.role("worker", model=name, model_folder=folder, local=True, addr=address)
    worker.address, worker.model_folder = address, folder
    return worker


@pytest.fixture(scope="module")
def workers(module_launch, tiny):
    folder = module_launch.folder
    folders = {"chat": tiny, "embedder": tiny_embedder(folder / "e"), "reranker": tiny_reranker(folder / "r")}
    return {name: start_worker(module_launch, path, name) for name, path in folders.items()}


@pytest.fixture(scope="module")
def gateway(module_launch, workers):
    addresses = [worker.address for worker in workers.values()]
    gateway = module_launch.gateway(worker=addresses, max_body="1M", max_queued=0)
    gateway.wait_whole(workers=3)
    return gateway


def post(gateway, route, **body):
    response = gateway.http.post(route, json=BODIES.get(route, {}) | body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(gateway, texts):
    return np.array([item["embedding"] for item in post(gateway, "/v1/embeddings", input=texts)["data"]])


@pytest.mark.parametrize("route", BODIES)
def test_a_route_takes_the_model_of_its_kind_and_names_it_to_others(gateway, route):
    fitting = {"/v1/embeddings": ["embedder", "chat"], "/v1/rerank": ["reranker"]}.get(route, ["chat"])
    assert post(gateway, route)["model"] == fitting[0]
    for model in ("chat", "embedder", "reranker"):
        response = gateway.http.post(route, json=BODIES[route] | {"model": model})
        assert response.status_code == (200 if model in fitting else 400)
        if model not in fitting:
            error = response.json()["error"]
            assert (error["code"], error["param"]) == ("wrong_model_kind", "model")
            assert error["message"].startswith(f"{model} is ")
            assert error["message"].endswith(f": use {' or '.join(fitting)}")


def test_rerank_lists_the_best_first(gateway):
    reply = RerankResponse.model_validate(whole := post(gateway, "/v1/rerank"))
    scores = [result.relevance_score for result in reply.results]
    assert scores == sorted(set(scores), reverse=True)
    assert {result.index: result.document.text for result in reply.results} == dict(enumerate(DOCUMENTS))
    letters = len("".join(DOCUMENTS).replace(" ", ""))
    assert reply.usage.total_tokens == len(DOCUMENTS) * (len("hi") + 3) + letters
    best = [{key: result[key] for key in ("index", "relevance_score")} for result in whole["results"][:2]]
    for route in ("/rerank", "/v2/rerank"):
        assert (
            post(gateway, route, **BODIES["/v1/rerank"], top_n=2, return_documents=False)["results"] == best
        )


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"documents": []}, 400, "documents"),
        ({"documents": ["a", 1]}, 400, "documents[1]"),
        ({"documents": ["a"] * 2049}, 400, "documents"),
        ({"query": ""}, 400, "query"),
        ({"top_n": -1}, 400, "top_n"),
        ({"max_tokens_per_doc": 5}, 400, "max_tokens_per_doc"),
        ({"query": "q" * 1000, "documents": ["a"] * 2000}, 413, "query"),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_rerank_refuses_bad_input(gateway, body, status, param):
    response = gateway.http.post("/v1/rerank", json=BODIES["/v1/rerank"] | body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_a_long_text_is_cut_but_counted_whole(gateway):
    text = "a b " * MAX_SEQ_LENGTH
    reply = EmbeddingResponse.model_validate(post(gateway, "/v1/embeddings", input=[text, text + "c"]))
    assert reply.usage.prompt_tokens == 2 * MAX_SEQ_LENGTH
    np.testing.assert_allclose(*(item.embedding for item in reply.data), atol=1e-6)
    counted = post(gateway, "/tokenize", model="embedder", prompt=text)
    assert (counted["count"], counted["max_model_len"]) == (2 * MAX_SEQ_LENGTH + 2, MAX_SEQ_LENGTH)
    assert post(gateway, "/detokenize", model="embedder", tokens=counted["tokens"][1:3]) == {"prompt": "a b"}


def test_many_requests_need_no_queue_and_get_their_own_results(gateway):
    texts = [f"text {'x' * (number % 9)} {number}" for number in range(640)]
    with ThreadPoolExecutor(64) as threads:
        parts = list(threads.map(lambda at: embed(gateway, texts[at : at + 10]), range(0, len(texts), 10)))
    np.testing.assert_allclose(np.concatenate(parts), embed(gateway, texts), atol=1e-5)
    gateway.wait_idle()


def test_the_examples_of_the_docs_page_run(gateway):
    document = gateway.http.get("/openapi.json").json()
    for route in ("/v1/embeddings", "/v1/rerank", "/tokenize", "/detokenize"):
        operation = document["paths"][route]["post"]
        request, reply = (
            document["components"]["schemas"][
                part["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            ]
            for part in (operation["requestBody"], operation["responses"]["200"])
        )
        assert (
            gateway.http.post(route, json=request["examples"][0]).json().keys() == reply["properties"].keys()
        )


def order(call, count, **fields):
    prompts = [pb.Prompt(token_ids=[2, 5 + call % 50, 3])] * count
    return pb.Order(call=call, request=pb.GenerateRequest(prompts=prompts, embed_prompt=True, **fields))


def exchange(stub, orders):
    """Sends them in one message, and gives each call's responses."""
    responses, running = {each.call: [] for each in orders}, len(orders)

    def messages():
        yield pb.Orders(orders=orders)
        wait_for(lambda: not running, "the calls to end")

    for report in (
        report for message in stub.Exchange(messages(), timeout=120) for report in message.reports
    ):
        assert not report.code, report.details
        running -= report.HasField("code")
        responses[report.call] += [report.response] * report.HasField("response")
    return responses


def test_requests_share_batches_and_a_full_worker_says_that_one_waits(gateway, workers):
    with rpc.connect(workers["embedder"].address) as stub:
        before = rpc.state(stub).counts
        exchange(stub, [order(call, 1) for call in range(50)])
        after = rpc.state(stub).counts
        assert (after.rows - before.rows, sum(after.steps) - sum(before.steps)) in ((50, 1), (50, 2))
        resume = [pb.Progress(finished=True), pb.Progress()]
        responses = exchange(
            stub, [order(0, MAX_ACTIVE_TEXTS), order(1, 2, report_queued=True, resume=resume)]
        )
    assert responses[1][0].queued
    assert [delta.choice for response in responses[1] for delta in response.deltas] == [1]
    assert sum(len(response.deltas) for response in responses[0]) == MAX_ACTIVE_TEXTS


@pytest.mark.parametrize(
    ("prompt", "embeds", "code"),
    [
        ({"token_ids": [2]}, False, "INVALID_ARGUMENT"),
        ({"token_ids": [2], "max_tokens": 5}, True, "INVALID_ARGUMENT"),
        ({"token_ids": [9999]}, True, "INVALID_ARGUMENT"),
        ({"token_ids": [2, 3], "second_segment": 1}, True, "INVALID_ARGUMENT"),
        ({}, True, "INVALID_ARGUMENT"),
        ({"token_ids": [2] * (MAX_SEQ_LENGTH + 1)}, True, "OUT_OF_RANGE"),
    ],
)
def test_the_worker_refuses_a_bad_call(gateway, workers, prompt, embeds, code):
    with rpc.connect(workers["embedder"].address) as stub, pytest.raises(grpc.RpcError) as refusal:
        list(stub.Generate(pb.GenerateRequest(prompts=[prompt], embed_prompt=embeds)))
    assert refusal.value.code().name == code


def test_localai_gets_the_same_embedding(gateway, workers):
    backend, text = Backend(workers["embedder"].address), "a b " * MAX_SEQ_LENGTH
    with backend.channel:
        np.testing.assert_allclose(
            backend.Embedding(Embeddings=text).embeddings, embed(gateway, text)[0], atol=1e-6
        )
        with pytest.raises(grpc.RpcError, match="only embeds texts"):
            backend.Predict(Prompt="hi")


def test_it_needs_local(launch, workers):
    worker = launch.role(
        "worker", model=workers["reranker"].model_folder, peer_dir=launch.folder, addr="127.0.0.1:0"
    )
    assert worker.wait() == 1
    assert "is a reranking model, which runs whole in one worker; give --local" in worker.log
