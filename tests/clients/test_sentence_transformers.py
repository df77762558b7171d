"""Embeddings and rerank scores are those of sentence-transformers, which runs in a process of its own."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from petalgate_worker.pooling.model import PoolingModel
from petalgate_worker.pooling.source import open_pooling_model
from petalgate_worker.pooling.tokenizer import PoolingTokenizer
from tests.support.pooling_models import (
    CROSS_ENCODER,
    MINILM,
    tiny_embedder,
    tiny_model,
    tiny_reranker,
    write_json,
)
from tests.support.processes import ROOT

TOLERANCE = 1e-4
LONG = " ".join(f"Line {number} of the report names river {number * 7}." for number in range(60))
TEXTS = [
    "The Seine runs through Paris.",
    "Berlin lies on the Spree, and has about 3.7 million inhabitants.",
    "a",
    "  spaces at both ends\n",
    "Größe, 東京 and 🙂, with a [SEP] inside",
    LONG,
    # Only a part of these is tokenized.
    LONG * 4,
    " " * 10_000 + LONG,
]
QUERY = "Which river flows through Paris?"
PAIRS = [
    *((QUERY, text) for text in [*TEXTS, ""]),
    (LONG, "a"),
    (LONG, LONG + " and more"),
    (LONG + " and more", LONG),
]
_FLAGS = (
    "lasttoken",
    "weightedmean_tokens",
    "mean_sqrt_len_tokens",
    "mean_tokens",
    "max_tokens",
    "cls_token",
)
EVERY_MODE = {"word_embedding_dimension": 32, **{f"pooling_mode_{flag}": True for flag in _FLAGS}}
PROMPT = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
DECODER = {"num_key_value_heads": 2, "head_dim": 8}


def _embedder(files, *args, **config):
    return lambda folder: write_json(tiny_embedder(folder, *args, **config), files)


def _cut_on_the_left(folder):
    config = json.loads((tiny_embedder(folder) / "tokenizer_config.json").read_text())
    return write_json(folder, {"tokenizer_config.json": config | {"truncation_side": "left"}})


# How to make each model's folder, and what the reference is to do with it first.
TINY = {
    "every mode": (_embedder({"1_Pooling/config.json": EVERY_MODE}), {}),
    "a prompt that is not pooled": (
        _embedder(
            {
                "1_Pooling/config.json": EVERY_MODE | {"include_prompt": False},
                "config_sentence_transformers.json": PROMPT,
                "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
            }
        ),
        {},
    ),
    "dense, as saved today": (
        tiny_embedder,
        {"save": True, "dense": True, "options": {"truncate_dim": 9} | PROMPT},
    ),
    "cut on the left": (_cut_on_the_left, {}),
    "a plain encoder": (lambda folder: tiny_model(folder, "BertForMaskedLM"), {}),
    "a decoder": (
        _embedder(
            {"1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True}},
            "Qwen3ForCausalLM",
            **DECODER,
        ),
        {},
    ),
    "the encoder of T5": (_embedder({}, "T5EncoderModel", d_kv=8, d_ff=48), {}),
    "a reranker with a sigmoid": (tiny_reranker, {"kind": "rerank"}),
    "a reranker, as saved today": (
        lambda folder: tiny_reranker(folder, sentence_transformers={"activation_fn": "torch.nn.Tanh"}),
        {"kind": "rerank", "save": True, "options": {"max_length": 50} | PROMPT},
    ),
    "a decoder that reranks": (
        lambda folder: tiny_model(folder, "Qwen3ForSequenceClassification", num_labels=1, **DECODER),
        {"kind": "rerank"},
    ),
}


@pytest.fixture(scope="module")
def reference(module_launch):
    """By name, each model's folder or id, and its results."""
    folder = module_launch.folder
    models = {
        MINILM: {"model": MINILM, "kind": "embedding"},
        CROSS_ENCODER: {"model": CROSS_ENCODER, "kind": "rerank"},
    }
    for number, (name, (make, job)) in enumerate(TINY.items()):
        models[name] = {"model": str(make(folder / f"model{number}")), "kind": "embedding", **job}
        models[name]["save"] = job.get("save") and str(folder / f"saved{number}")
    write_json(folder, {"jobs.json": {"models": models, "texts": TEXTS, "pairs": PAIRS}})
    script = Path(__file__).with_name("pooling_reference.py")
    command = [sys.executable, script, folder / "jobs.json", folder / "results.json"]
    process = module_launch.run(command, {"PYTHONPATH": str(ROOT / ".venv-pooling")})
    assert process.wait(600) == 0, process.log
    results = json.loads((folder / "results.json").read_text())
    return {name: (job.get("save") or job["model"], np.array(results[name])) for name, job in models.items()}


@pytest.fixture(scope="module")
def gateway(module_launch):
    addresses = [f"unix:{module_launch.folder}/{name}" for name in ("e", "r")]
    for model, address in zip((MINILM, CROSS_ENCODER), addresses, strict=True):
        module_launch.role("worker", model=model, local=True, addr=address)
    gateway = module_launch.gateway(worker=addresses)
    gateway.wait_whole(workers=2)
    return gateway


def test_embeddings_in_one_request_and_in_many(gateway, reference):
    def embed(texts):
        # The SDK asks for base64.
        return [item.embedding for item in gateway.sdk.embeddings.create(model=MINILM, input=texts).data]

    with ThreadPoolExecutor(len(TEXTS)) as threads:
        apart = [vector for (vector,) in threads.map(embed, TEXTS)]
    for ours in (embed(TEXTS), apart):
        np.testing.assert_allclose(ours, reference[MINILM][1], rtol=0, atol=TOLERANCE)


def test_rerank_scores(gateway, reference):
    ours = []
    for query in dict(PAIRS):
        documents = [document for each, document in PAIRS if each == query]
        results = gateway.http.post("/v1/rerank", json={"query": query, "documents": documents}).json()[
            "results"
        ]
        assert query != QUERY or results[0]["document"]["text"] == "The Seine runs through Paris."
        ours += [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    np.testing.assert_allclose(ours, reference[CROSS_ENCODER][1], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", TINY)
def test_a_models_own_pooling_prompt_and_length(reference, name):
    folder, expected = reference[name]
    source = open_pooling_model(folder)
    tokenizer = PoolingTokenizer(source, source.context_length)
    model = PoolingModel(source, tokenizer, torch.device("cpu"), torch.float32)
    inputs = PAIRS if source.kind == "rerank" else [[text] for text in TEXTS]
    ours = model.run([tokenizer.encode(*texts) for texts in inputs])
    assert model.allows_padding
    np.testing.assert_allclose(ours.squeeze(), expected, rtol=0, atol=TOLERANCE)
