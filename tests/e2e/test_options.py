"""Sampling options, logprobs, embeddings and structured output, through a two-node swarm."""

import json
import re

import jsonschema
import openai
import pytest
import torch

from petalgate_worker.tokenization.vocabulary import token_bytes
from tests.support.models import EOS, reference
from tests.support.schemas import NESTED, SMALL
from tests.support.streams import LONG

HI = [{"role": "user", "content": "hi"}]
GREEDY = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 40, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SMALL}} for name in ("north", "south")]


@pytest.fixture
def swarm(tiny_swarm):
    return tiny_swarm


def test_repetition_penalty_is_that_of_transformers(swarm, tiny):
    plain = reference(tiny)
    options = {"do_sample": False, "max_new_tokens": 40, "eos_token_id": -1, "repetition_penalty": 1.8}
    expected = plain.text(plain.model.generate(torch.tensor([[5, 6, 7]]), **options)[0, 3:])
    assert swarm.text(**GREEDY, repetition_penalty=1.8) == expected != swarm.text(**GREEDY)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_presence_and_frequency_penalties_count_the_reply(swarm, tiny, penalty):
    tokens = []
    for _ in range(40):
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=320)
        counts = counts.sign() if penalty == "presence_penalty" else counts
        tokens.append((reference(tiny).logits([5, 6, 7, *tokens])[-1] + 1.5 * counts).argmax().item())
    assert swarm.text(**GREEDY, **{penalty: -1.5}) == reference(tiny).text(tokens) != swarm.text(**GREEDY)


def test_logit_bias_min_tokens_stop_token_ids_and_min_p(swarm, tiny):
    ending = swarm.complete(prompt="hi", logit_bias={EOS: 100}, min_tokens=7)
    assert (ending["usage"]["completion_tokens"], ending["choices"][0]["finish_reason"]) == (8, "stop")
    tokens = reference(tiny).greedy([5, 6, 7], 10)
    assert swarm.text(**GREEDY, stop_token_ids=[tokens[9]]) == reference(tiny).text(
        tokens[: tokens.index(tokens[9])]
    )
    assert swarm.text(**{**GREEDY, "temperature": 2}, min_p=1) == swarm.text(**GREEDY)


def test_echo_scores_a_prompt_of_several_chunks_as_transformers_does(swarm, tiny):
    prompt = "the café 🌸 " * 20
    ids = reference(tiny).tokenizer.encode(prompt)
    table = reference(tiny).logits(ids).log_softmax(-1)
    for choice in swarm.complete(prompt=prompt, echo=True, logprobs=2, max_tokens=0, n=2)["choices"]:
        scores = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
        assert {len(column) for column in scores.values()} == {len(ids)}
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:] == pytest.approx(
            table[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3
        )
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(table[:-1].amax(-1).tolist(), abs=1e-3)
        for token, offset in list(zip(scores["tokens"], scores["text_offset"], strict=True))[1:]:
            assert prompt[offset] in "é🌸" if token.startswith("bytes:") else prompt.startswith(token, offset)


def test_streamed_echo_and_logprobs_join_to_the_whole(swarm, tiny):
    options = {**GREEDY, "echo": True, "logprobs": 1}
    (whole,), stream = swarm.complete(**options)["choices"], swarm.stream(**options).read()
    assert stream.text == whole["text"] == reference(tiny).text([5, 6, 7]) + swarm.text(**GREEDY)
    parts = [choice["logprobs"] for chunk in stream.chunks for choice in chunk["choices"]]
    for key in ("tokens", "text_offset"):
        assert [value for part in parts for value in part[key]] == whole["logprobs"][key]
    assert len(whole["logprobs"]["tokens"]) == 43


def test_chat_logprobs_are_the_models_own_whatever_the_sampling(swarm, tiny):
    plain = reference(tiny)
    ids = plain.tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    options = {"model": str(tiny), "messages": HI, "logprobs": True, "top_logprobs": 3, "max_tokens": 12}
    options |= {
        "temperature": 0.5,
        "seed": 1,
        "logit_bias": {str(token): -100 for token in (0, 1, 2, *range(259, 320))},
    }
    choice = swarm.sdk.chat.completions.create(**options).choices[0]
    spelt = {
        tuple(piece): token for token, piece in enumerate(token_bytes(plain.tokenizer.backend_tokenizer, 259))
    }
    for entry in choice.logprobs.content:
        table = plain.logits(ids)[-1].log_softmax(-1)
        ids.append(spelt[tuple(entry.bytes)])
        assert entry.logprob == pytest.approx(table[ids[-1]].item(), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            table.topk(3).values.tolist(), abs=1e-3
        )
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert (len(choice.logprobs.content), data.decode(errors="replace")) == (12, choice.message.content)
    chunks = swarm.sdk.chat.completions.create(**options, stream=True)
    streamed = [
        entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
    ]
    assert bytes(byte for entry in streamed for byte in entry.bytes) == data


def test_a_stop_string_does_not_leak_through_logprobs(swarm):
    stream = swarm.stream(
        prompt="hi", guided_choice=["ok END!"], stop="END", logprobs=0, max_tokens=20
    ).read()
    tokens = [
        token
        for chunk in stream.chunks
        for choice in chunk["choices"]
        for token in choice["logprobs"]["tokens"]
    ]
    assert (stream.text, "".join(tokens), stream.finishes) == ("ok ", "ok ", {0: "stop"})


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings_are_the_normalised_mean_of_the_final_states(swarm, tiny, encoding):
    texts = ["hi", "the café 🌸 " * 20]
    reply = swarm.sdk.embeddings.create(model=str(tiny), input=texts, encoding_format=encoding)
    prompts = [reference(tiny).tokenizer.encode(text) for text in texts]
    for ids, found in zip(prompts, reply.data, strict=True):
        mean = reference(tiny).model.model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        assert found.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-3)
    assert reply.usage.prompt_tokens == sum(map(len, prompts))


def test_tokenize_and_detokenize(swarm, tiny):
    found = swarm.http.post("/tokenize", json={"prompt": "the 🌸"}).json()
    assert found["tokens"] == reference(tiny).tokenizer.encode("the 🌸")
    assert swarm.http.post("/detokenize", json={"tokens": found["tokens"][1:]}).json() == {"prompt": "the 🌸"}
    chat = {
        "messages": [*HI, {"role": "system", "content": "late"}, {"role": "assistant", "content": None}],
        "tools": TOOLS,
    }
    count = swarm.http.post("/tokenize", json=chat).json()["count"]
    assert count == swarm.complete(**chat, max_tokens=1)["usage"]["prompt_tokens"]


def test_100_sampled_replies_fit_a_nested_schema(swarm):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": NESTED, "strict": True}}
    choices = swarm.complete(messages=HI, response_format=form, n=100, seed=0, max_tokens=400)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert len({choice["message"]["content"] for choice in choices}) == 100
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), NESTED)


def test_json_object(swarm, tiny):
    closing = {reference(tiny).tokenizer.convert_tokens_to_ids(mark): 4 for mark in '"}'}
    reply = swarm.complete(
        messages=HI, response_format={"type": "json_object"}, n=5, seed=0, logit_bias=closing
    )
    assert all(isinstance(json.loads(choice["message"]["content"]), dict) for choice in reply["choices"])


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"guided_regex": r"[0-9]{3}-[é🌸]"}, r"[0-9]{3}-[é🌸]"),
        ({"structured_outputs": {"choice": ['say "no"\n', "🌸"]}}, 'say "no"\n|🌸'),
        ({"guided_grammar": 'start: "(" /[ab]{2}/ ")"'}, r"\([ab]{2}\)"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, "x[0-9]"),
    ],
)
def test_regex_choice_and_grammar(swarm, option, pattern):
    for choice in swarm.complete(prompt="hi", n=8, max_tokens=30, **option)["choices"]:
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


def test_two_streamed_tool_calls(swarm, tiny):
    for seed in range(50):
        options = {
            "model": str(tiny),
            "messages": HI,
            "tools": TOOLS,
            "tool_choice": "required",
            "seed": seed,
        }
        (whole,) = swarm.sdk.chat.completions.create(**options, max_tokens=400).choices
        if len(whole.message.tool_calls) == 2 and whole.finish_reason == "tool_calls":
            break
    chunks = [chunk.choices[0] for chunk in swarm.sdk.chat.completions.create(**options, stream=True)]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    firsts = [delta for delta in deltas if delta.id or delta.function.name]
    assert ([first.index for first in firsts], len({first.id for first in firsts})) == ([0, 1], 2)
    assert (whole.message.content, chunks[-1].finish_reason, len(deltas) > 4) == (None, "tool_calls", True)
    for first, call in zip(firsts, whole.message.tool_calls, strict=True):
        arguments = "".join(delta.function.arguments for delta in deltas if delta.index == first.index)
        assert (first.function.name, arguments) == (call.function.name, call.function.arguments)
        jsonschema.validate(json.loads(arguments), SMALL)


def test_continuous_usage(swarm):
    # Tokens that come while the gateway is held up share a chunk, and a short reply could fit in one.
    stream = swarm.stream(
        **LONG, seed=1, stream_options={"include_usage": True, "continuous_usage_stats": True}
    ).read()
    counts = [chunk["usage"]["completion_tokens"] for chunk in stream.chunks]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == 400


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", {"guided_json": {"$ref": "#/$defs/Absent"}}, "Absent"),
        ("chat/completions", {"guided_regex": "("}, "cannot compile the regex"),
        ("chat/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "only one of"),
        ("chat/completions", {"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "needs a schema"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"tools": TOOLS, "tool_choice": {"function": {"name": "west"}}}, "west"),
        ("chat/completions", {"logit_bias": {"999": 1}}, "out of range"),
        ("chat/completions", {"stop_token_ids": [999]}, "out of range"),
        ("chat/completions", {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ("embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": "a", "dimensions": 8}, "dimensions"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]"),
        ("responses", {"input": "a", "background": True, "store": False}, "background"),
        ("responses", {"input": "a" * 9999, "background": True}, "prompt is too long"),
        (
            "responses",
            {
                "input": "a",
                "background": True,
                "text": {"format": {"type": "json_schema", "schema": {"type": "x"}}},
            },
            "cannot compile",
        ),
    ],
)
def test_a_refusal_says_why(swarm, path, body, words):
    response = swarm.http.post(f"/v1/{path}", json={"messages": HI, "stream": True, **body})
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_response_with_a_tool_a_result_and_a_schema(swarm, tiny):
    shared = {"model": str(tiny), "tools": [{"type": "function", "name": "north", "parameters": SMALL}]}
    first = swarm.sdk.responses.create(
        **shared, input="hi", tool_choice={"type": "function", "name": "north"}
    )
    (call,) = first.output
    jsonschema.validate(json.loads(call.arguments), SMALL)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    shared |= {
        "tool_choice": "none",
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SMALL}},
    }
    shared["temperature"] = 0
    with swarm.sdk.responses.stream(**shared, input=[result], previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    jsonschema.validate(json.loads(second.output_text), SMALL)
    stateless = swarm.sdk.responses.create(
        **shared, input=[{"role": "user", "content": "hi"}, call, result], store=False
    )
    assert (stateless.output_text, stateless.usage.input_tokens) == (
        second.output_text,
        second.usage.input_tokens,
    )


def test_a_later_turn_reuses_the_cache_and_gives_the_tokens_of_transformers(swarm, tiny):
    first = list(range(300, 200, -1))
    reply = reference(tiny).greedy(first, 10)
    second = [*first, *reply, 8, 9]
    cached = []
    for prompt in (first, second, second):
        found = swarm.complete(**{**GREEDY, "prompt": prompt, "max_tokens": 10}, n=2)
        assert {choice["text"] for choice in found["choices"]} == {
            reference(tiny).text(reference(tiny).greedy(prompt, 10))
        }
        cached.append(found["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached[0] == 0
    assert 100 < cached[1] < 110
    assert cached[2] == len(second) - 1


def test_a_stop_string_does_not_cut_json_short(swarm):
    jsonschema.validate(json.loads(swarm.text(messages=HI, guided_json=SMALL, stop=["city", '"'])), SMALL)


def test_only_a_chat_can_reason_before_its_constraint(swarm):
    assert swarm.text(prompt="a<think>", guided_choice=["yes"]) == "yes"


def test_a_grammar_that_would_slow_the_batch_is_ended(swarm):
    ambiguous = "start: s\ns: s s | s s s | /[a-z]/"
    response = swarm.post(prompt="a", guided_grammar=ambiguous, max_tokens=400, logit_bias={EOS: -100})
    assert response.status_code == 400
    assert "less ambiguous" in response.json()["error"]["message"]
