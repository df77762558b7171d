"""What clients send, through a real swarm of the tiny model, whose random bytes make for awkward text."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.support.models import CONTEXT_LENGTH, EOS, VOCAB_SIZE, reference

HI = [{"role": "user", "content": "hi"}]
ROUTES = pytest.mark.parametrize("ask", [{"prompt": "hi"}, {"messages": HI}], ids=["completions", "chat"])
FIXED = {"seed": 1, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def swarm(tiny_swarm):
    return tiny_swarm


def texts(reply):
    return [c["text"] if "text" in c else c["message"]["content"] for c in reply["choices"]]


def refusal(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert "Traceback" not in error["message"]
    return error


@ROUTES
def test_joined_deltas_equal_the_whole_reply(swarm, ask):
    options = {**ask, **FIXED, "max_tokens": 300}
    whole, stream = swarm.complete(**options), swarm.stream(**options).read()
    assert [stream.text] == texts(whole)
    assert any(ord(character) > 127 and character != "\ufffd" for character in stream.text)
    assert (stream.finishes, stream.done) == ({0: "length"}, True)
    assert whole["choices"][0]["finish_reason"] == "length"
    assert stream.chunks[-1]["choices"] == []
    assert stream.usage["completion_tokens"] == whole["usage"]["completion_tokens"] == 300
    assert len({chunk["id"] for chunk in stream.chunks}) == 1


def test_a_reply_may_end_at_any_byte(swarm, tiny):
    tokens = reference(tiny).greedy([5, 6, 7], 30)
    for count in range(1, 31):
        text = swarm.text(prompt=[5, 6, 7], max_tokens=count, temperature=0, ignore_eos=True)
        assert text == reference(tiny).text(tokens[:count])


@ROUTES
def test_no_usage_chunk_unless_asked(swarm, ask):
    stream = swarm.stream(**ask, **FIXED, stream_options=None).read()
    assert stream.done
    assert all(chunk["choices"] and "usage" not in chunk for chunk in stream.chunks)


@ROUTES
def test_a_stop_string_is_never_sent(swarm, ask):
    text = swarm.text(**ask, **FIXED)
    stop = text[20:24]
    stream = swarm.stream(**ask, **FIXED, stop=["never seen", stop]).read()
    assert (stream.text, stream.finishes) == (text[: text.index(stop)], {0: "stop"})
    assert swarm.text(**ask, **FIXED, stop=text[-3:] + "never seen") == text


def test_the_end_of_text_token_stops_a_reply_unless_ignored(swarm, tiny):
    prompt = next([a, 9] for a in range(3, VOCAB_SIZE) if EOS in reference(tiny).greedy([a, 9], 8))
    options = {"prompt": prompt, "temperature": 0, "max_tokens": 9}
    assert swarm.complete(**options)["choices"][0]["finish_reason"] == "stop"
    assert swarm.complete(**options, ignore_eos=True)["usage"]["completion_tokens"] == 9


@ROUTES
def test_n_choices_are_independent_and_the_same_on_every_run(swarm, ask):
    reply = swarm.complete(**ask, **FIXED, n=3)
    assert len(set(texts(reply))) == 3
    assert swarm.stream(**ask, **FIXED, n=3).read().texts == dict(enumerate(texts(reply)))
    single = swarm.complete(**ask, **FIXED)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
        single["usage"]["prompt_tokens"],
        180,
    )


def test_replies_differ_by_seed_and_without_one(swarm):
    replies = [swarm.text(prompt="hi", **{**FIXED, "seed": seed}) for seed in (0, 1, -1, 2**63, None, None)]
    assert len(set(replies)) == 6
    assert swarm.text(prompt="hi", **{**FIXED, "seed": 0}) == replies[0]


def test_every_form_of_prompt(swarm, tiny):
    ids = [reference(tiny).tokenizer.encode(text) for text in ("one", "two")]
    alone = [texts(swarm.complete(prompt=text, n=2, **FIXED)) for text in ("one", "two")]
    assert texts(swarm.complete(prompt=ids[0], n=2, **FIXED)) == alone[0]
    for prompts in (["one", "two"], ids):
        reply = swarm.complete(prompt=prompts, n=2, **FIXED)
        assert texts(reply) == alone[0] + alone[1]
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]


def test_more_choices_than_the_worker_has_room_for(swarm):
    assert len(set(texts(swarm.complete(prompt="hi", n=50, **{**FIXED, "max_tokens": 12})))) == 50


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_k": 1}])
def test_zeros_and_narrow_settings_reach_the_sampler(swarm, narrow):
    greedy = swarm.text(prompt="hi", **FIXED, temperature=0)
    assert swarm.text(prompt="hi", **FIXED, **narrow) == greedy != swarm.text(prompt="hi", **FIXED, top_p=1)


@ROUTES
def test_max_tokens_zero_is_not_unlimited(swarm, ask):
    reply = swarm.complete(**ask, max_tokens=0)
    assert (texts(reply), reply["choices"][0]["finish_reason"]) == ([""], "length")


@ROUTES
def test_nulls_and_harmless_fields_change_nothing(swarm, ask):
    nulls = dict.fromkeys(["model", "n", "stop", "temperature", "top_p", "stream", "logit_bias", "logprobs"])
    harmless = {
        "user": "u",
        "metadata": {"a": 1},
        "service_tier": "auto",
        "novel": [1],
        "tools": [],
        "stop": [],
    }
    assert (
        swarm.text(**ask, **FIXED, **nulls)
        == swarm.text(**ask, **FIXED, **harmless)
        == swarm.text(**ask, **FIXED)
    )


def test_equivalent_messages_make_the_same_prompt(swarm):
    def reply(role, content):
        return swarm.text(messages=[{"role": role, "content": content}], **FIXED)

    parts = [{"type": "text", "text": "ab"}, {"type": "text", "text": "cd"}]
    assert reply("developer", parts) == reply("system", "abcd") != reply("user", "abcd")


def test_nothing_after_a_nul_is_lost(swarm):
    assert swarm.complete(prompt="a\0bcd", max_tokens=1)["usage"]["prompt_tokens"] == 6


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [VOCAB_SIZE]}, f"token id {VOCAB_SIZE} is out of range"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**40]}, "prompt"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({}, "prompt"),
        ({"prompt": "a", "seed": 2**64}, "seed"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "n": 0}, "n"),
        ({"prompt": "a", "stop": [1]}, "stop"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"messages": []}, "messages"),
        ({"messages": HI, "modalities": ["audio"]}, "modalities"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "content[0]: this is an image",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_json_400_that_names_the_cause(swarm, body, named, stream):
    assert named in refusal(swarm.post(**body, stream=stream))["message"]


def test_a_bad_request_does_not_disturb_the_batch(swarm):
    options = {"prompt": "hi", **FIXED, "max_tokens": 200}
    stream = swarm.stream(**options).read(lambda s: s.text)
    refusal(swarm.post(prompt=[10**6]))
    assert stream.read().text == swarm.text(**options)


def test_a_request_past_the_context_length_is_refused_with_both_numbers(swarm):
    error = refusal(swarm.post(prompt=[5] * (CONTEXT_LENGTH + 1), stream=True))
    assert error["code"] == "context_length_exceeded"
    assert all(
        part in error["message"]
        for part in ("prompt is too long", str(CONTEXT_LENGTH + 1), str(CONTEXT_LENGTH))
    )
    assert refusal(swarm.post(prompt="x" * 6 * 2**20))["code"] == "context_length_exceeded"


def test_a_chat_without_a_limit_runs_to_the_context_length(swarm):
    reply = swarm.complete(
        messages=[{"role": "user", "content": "x" * (CONTEXT_LENGTH - 40)}], ignore_eos=True
    )
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        CONTEXT_LENGTH,
    )


def test_the_model_goes_by_the_name_that_was_typed(swarm, tiny):
    (listed,) = swarm.sdk.models.list()
    assert (listed.id, listed.max_model_len) == (str(tiny), CONTEXT_LENGTH)
    assert swarm.http.get(f"/v1/models/{quote(str(tiny), safe='')}").json()["id"] == str(tiny)
    assert str(tiny) in refusal(swarm.post(model="gpt-4", prompt="a"), 404)["message"]


@pytest.mark.parametrize(
    ("prompt", "stream"),
    [("hi", True), ("hi", False), ("x" * 3000, True)],
    ids=["streamed", "whole", "prefill"],
)
def test_a_client_that_leaves_frees_its_work_down_to_the_nodes(swarm, prompt, stream):
    """Running to its end would take this request far longer than `wait_idle` waits."""
    swarm.wait_idle()
    body = json.dumps({"prompt": prompt, "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": stream})
    with socket.create_connection((swarm.http.base_url.host, swarm.http.base_url.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        swarm.wait_until(lambda status: all(node["kv_used_tokens"] for node in status["nodes"]), "KV in use")
    swarm.wait_idle()


def test_200_requests_at_once_each_get_a_whole_answer_or_a_429(swarm):
    def ask(seed):
        with swarm.http.stream(
            "POST", "/v1/completions", json={"prompt": "hi", **FIXED, "seed": seed, "stream": True}
        ) as r:
            r.read()
        if r.status_code == 200:
            assert r.text.count('"finish_reason":"length"') == 1
            assert r.text.endswith("data: [DONE]\n\n")
        else:
            refusal(r, 429)
            assert r.headers["retry-after"]
        return r.status_code

    with ThreadPoolExecutor(200) as threads:
        answers = [threads.submit(ask, seed) for seed in range(200)]
        while not all(answer.done() for answer in answers):
            assert swarm.http.get("/healthz").status_code == 200
    statuses = [answer.result() for answer in answers]
    assert statuses.count(200) >= 30
    assert 429 in statuses
    swarm.wait_idle()
