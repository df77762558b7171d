"""A quantised GGUF file through real processes."""

import json

import pytest
import torch

from tests.support.gguf import as_gguf, write_gguf
from tests.support.localai import Backend
from tests.support.models import reference

CHAT = [{"role": "user", "content": "the ok"}]
GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    """It is alone in its folder, so all that is served comes from the file."""
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    return write_gguf(tiny, path, lambda name: "F16" if "attn_v" in name else "Q8_0")


@pytest.fixture(scope="module")
def cluster(module_launch, quantised, tiny):
    return module_launch.up(model=quantised, workers=1, nodes=2, draft_model=as_gguf(tiny, "Q4_0"))


def test_two_nodes_serve_the_file_under_its_name(cluster, quantised):
    assert [model.id for model in cluster.sdk.models.list()] == [str(quantised)]
    assert sorted(node["blocks"] for node in cluster.status()["nodes"]) == [[0, 2], [2, 4]]


def test_scores_are_near_those_of_the_unquantised_model(cluster, tiny):
    prompt = list(range(3, 63))
    reply = cluster.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0)
    found = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    exact = reference(tiny).logits(prompt).log_softmax(-1)[range(59), prompt[1:]]
    assert 1e-4 < (found - exact).abs().mean() < 0.15 * exact.std()


def test_a_chat_streams_with_the_template_of_the_file(cluster, tiny):
    ids = reference(tiny).tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    stream = cluster.stream(messages=CHAT, **GREEDY).read()
    assert (stream.usage["prompt_tokens"], stream.usage["completion_tokens"]) == (len(ids), 24)
    assert stream.text == cluster.text(prompt=ids, **GREEDY)


def test_a_grammar_holds_over_the_vocabulary_of_the_file(cluster):
    schema = {"type": "object", "properties": {"ok": {"const": "the"}}, "required": ["ok"]}
    wanted = {"name": "reply", "schema": schema | {"additionalProperties": False}}
    text = cluster.text(
        messages=CHAT, temperature=0, response_format={"type": "json_schema", "json_schema": wanted}
    )
    assert json.loads(text) == {"ok": "the"}


def test_localai_loads_a_file_from_its_models_folder(cluster, launch, quantised):
    worker = launch.role("worker", addr="127.0.0.1:0")
    backend = Backend(worker.wait_for_log(r"LoadModel on (\S+)")[1])
    launch.callback(backend.channel.close)
    result = backend.LoadModel(Model=quantised.name, ModelFile=str(quantised))
    assert result.success, result.message
    reply = backend.Predict(Prompt="the ok", Tokens=24, IgnoreEOS=True, ModelIdentity=quantised.name)
    assert reply.message.decode() == cluster.text(prompt="the ok", **GREEDY)
