"""Models whose tokenizer does not match their rows, and models that overflow float16."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.models import EOS, VOCAB_SIZE, make_tokenizer, reference

# The tokenizer's own size. The tokens that are added to it lie past the flawed model, as Gemma 3 1B's does.
ROWS = len(make_tokenizer())
IMAGE, THINK, WORD = "<image>", "<think>", "zebra"
PAST = {IMAGE: ROWS, THINK: ROWS + 1, WORD: ROWS + 2}
# Each overflows float16 in one place.
IN_BLOCK, IN_NORM, IN_HEAD = OVERFLOWING = "\x01\x02\x03"
OVERFLOWING_IDS = make_tokenizer().encode(OVERFLOWING, add_special_tokens=False)
SOUND = {"temperature": 0, "logit_bias": dict.fromkeys(OVERFLOWING_IDS, -100)}
SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def model(zoo, tmp_path_factory):
    tokenizer = {"special_markers": [IMAGE], "markers": [THINK, WORD]}
    source = zoo.get("short-vocabulary", vocab_size=ROWS, tokenizer=tokenizer)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("flawed") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, PAST[IMAGE], -1]}))
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    # The first three dimensions are zero but for one token each, and one large weight reads each.
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:3] = 0
    tensors["model.embed_tokens.weight"][:, :3] = 0
    tensors["model.embed_tokens.weight"][OVERFLOWING_IDS, range(3)] = 1000
    tensors["model.layers.0.input_layernorm.weight"][0] = 60000
    tensors["model.norm.weight"][1] = 60000
    tensors["lm_head.weight"][7, 2] = 60000
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def flawed(module_launch, model, tiny):
    # The draft model has more rows than the model.
    return module_launch.up(model=model, draft_model=tiny, workers=1, nodes=0, dtype="float16")


@pytest.fixture
def bystander(flawed):
    """A stream that begins before the test's requests, and must not notice them."""
    body = {"prompt": "the ok", "max_tokens": 200, "ignore_eos": True, **SOUND}
    stream = flawed.stream(**body).read(lambda stream: stream.text)
    yield
    assert (stream.read().finishes, stream.error) == ({0: "length"}, None)
    assert "a step failed" not in flawed.process.log


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("server", ["flawed", "tiny_swarm"], ids=["fewer-rows", "more-rows"])
def test_json_and_tools_work_whatever_the_number_of_rows(request, server):
    gateway = request.getfixturevalue(server)
    # Rows that have no token must not be chosen, however likely.
    bias = {} if server == "flawed" else dict.fromkeys(range(ROWS, VOCAB_SIZE), 100)
    body = {"messages": HELLO, "max_tokens": 100, "temperature": 0, "logit_bias": bias}
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    assert json.loads(gateway.text(**body, response_format=answer)).keys() == {"yes"}
    tools = [{"type": "function", "function": {"name": "vote", "parameters": SCHEMA}}]
    reply = gateway.complete(**body, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"yes"}


def test_a_row_without_a_token_has_no_text(tiny_swarm):
    last = VOCAB_SIZE - 1
    prompt = [*make_tokenizer().encode("ok", add_special_tokens=False), last]
    reply = tiny_swarm.complete(prompt=prompt, max_tokens=2, logit_bias={last: 100}, echo=True, logprobs=1)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ok", ["ok", "", "", ""])


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize(("text", "token"), PAST.items())
def test_a_token_past_the_model_is_refused_by_name(flawed, text, token):
    for route, body in [
        ("/v1/completions", {"prompt": f"a{text}"}),
        ("/v1/completions", {"prompt": text + "a" * 20, "stream": True, "echo": True, "logprobs": 1}),
        ("/v1/embeddings", {"input": ["a", text]}),
        ("/tokenize", {"prompt": text}),
    ]:
        assert f"token id {token}, {text!r}, is out" in error_of(flawed.http.post(route, json=body), 400)
    for route, body in [
        ("/v1/completions", {"prompt": [5, token]}),
        ("/v1/completions", {"prompt": [5, token], "echo": True}),
        ("/v1/completions", {"prompt": "a", "logit_bias": {token: 1}}),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [token], "min_tokens": 2}),
        ("/v1/completions", {"prompt": "a", "guided_grammar": f"start: <[{token}]>"}),
        ("/detokenize", {"tokens": [token]}),
    ]:
        assert f"token id {token}" in error_of(flawed.http.post(route, json=body), 400)


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("text", PAST)
def test_a_token_past_the_model_is_text_in_a_message_and_a_stop_string(flawed, text):
    messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    ids = flawed.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert flawed.http.post("/detokenize", json={"tokens": ids}).json()["prompt"].count(text) == 3
    reply = flawed.complete(messages=messages, stop=[text], min_tokens=4, max_tokens=4, **SOUND)
    assert reply["usage"]["completion_tokens"] == 4


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize(
    ("text", "place"),
    [(IN_BLOCK, "on every route"), (IN_NORM, "in the model's head"), (IN_HEAD, "in the model's head")],
    ids=["block", "norm", "head"],
)
def test_an_overflow_is_an_error_of_that_request_alone(flawed, model, text, place):
    start = "A start that is long enough to be kept in the prefix cache. " * 2
    prompt = start + text
    assert reference(model).logits(make_tokenizer().encode(prompt)).isfinite().all()
    for body in [
        {"prompt": prompt, "max_tokens": 1, "temperature": 0},
        {"prompt": prompt, "top_p": 0.5, "logprobs": 1, "n": 2},
        {"prompt": f"{prompt}ok", "max_tokens": 0, "echo": True, "logprobs": 0},
    ]:
        message = error_of(flawed.post(**body), 500)
        assert place in message and "--dtype" in message
    # In mid-reply, after the model has written the token itself.
    stream = flawed.stream(prompt="a", logit_bias={OVERFLOWING_IDS[OVERFLOWING.index(text)]: 100}).read()
    assert (stream.text, stream.finishes) == (text, {})
    assert place in stream.error["message"]
    embedded = flawed.http.post("/v1/embeddings", json={"input": prompt})
    if text == IN_HEAD:
        assert sum(value**2 for value in embedded.json()["data"][0]["embedding"]) == pytest.approx(1)
    else:
        assert place in error_of(embedded, 500)
    # The NaNs are not left in a cached prefix.
    assert (
        flawed.complete(prompt=start, max_tokens=2, min_tokens=2, **SOUND)["usage"]["completion_tokens"] == 2
    )
