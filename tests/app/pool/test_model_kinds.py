"""The choice of a model by its kind, and the failover of a request that only embeds."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from petalgate.pool.errors import UnknownModelError, WrongModelKindError
from petalgate.pool.model_kinds import ANY_KIND, CHAT, EMBEDDING, RERANK, choose_model
from petalgate_proto.v1 import worker_pb2 as pb


def choose(kinds, model=None, **served):
    return choose_model(model, kinds, served, lambda name: {"short": "e"}.get(name, name))


def test_the_only_model_of_the_best_kind_is_the_default():
    assert choose(EMBEDDING, a="chat", b="chat", e="embedding") == "e"
    assert choose(EMBEDDING, c="chat", r="rerank") == "c"
    assert choose(ANY_KIND, r="rerank") == "r"
    with pytest.raises(UnknownModelError, match=r"name a model; the models are: e, f, c$"):
        choose(EMBEDDING, c="chat", e="embedding", f="embedding", r="rerank")
    with pytest.raises(WrongModelKindError, match="needs a reranking model: none is served"):
        choose(RERANK, c="chat")


def test_a_short_name_has_the_kind_of_its_model():
    assert choose(EMBEDDING, "short", e="embedding") == "e"
    with pytest.raises(WrongModelKindError, match="e is an embedding model, for /v1/embeddings"):
        choose(CHAT, "short", e="embedding")


def test_scores_that_have_come_outlive_their_worker(pool):
    gateway, worker = pool({"kind": pb.MODEL_KIND_RERANK})
    with ThreadPoolExecutor(1) as thread:
        body = {"query": "q", "documents": ["a", "b"], "return_documents": False}
        reply = thread.submit(gateway.http.post, "/v1/rerank", json=body)
        call = worker.next_call()
        call.say("", "stop", tokens=(), choice=1, embedding=[0.5])
        call.end(grpc.StatusCode.UNAVAILABLE, "a batch failed")
        call = worker.next_call()
        assert [progress.finished for progress in call.request.resume] == [False, True]
        call.say("", "stop", tokens=(), choice=0, embedding=[0.0])
        call.end()
    assert reply.result().json()["results"] == [
        {"index": 1, "relevance_score": 0.5},
        {"index": 0, "relevance_score": 0.0},
    ]
