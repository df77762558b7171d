"""Anthropic's Messages API, through its SDK, with the model's words in the test's hands."""

import anthropic
import grpc
import pytest
from anthropic.types import ErrorResponse

from tests.support.schemas import SMALL
from tests.support.sdk_types import checked

PATH = "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
ASK = {"model": "org/name", "max_tokens": 50, "messages": HI}
TOOLS = [{"name": name, "description": "d", "input_schema": SMALL} for name in ("north", "south")]
CALL = '<tool_call>\n{"name": "north", "arguments": {"city": "Oslo"}}\n</tool_call>'
REPLY = ["<think>h", "m</think>", "Let me", " look.", CALL[:50], CALL[50:], CALL.replace("north", "south")]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def client(api, **key):
    key = key or {"api_key": "k" * 24}
    return anthropic.Anthropic(
        base_url=api.gateway.url, max_retries=0, _strict_response_validation=True, **key
    )


def streamed(api, **request):
    with client(api).messages.stream(**request) as stream:
        return stream.get_final_message()


def test_a_stream_builds_the_same_message_as_a_whole_reply(api):
    request = {**ASK, "tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    whole = checked(api.ask(PATH, request, *REPLY))
    thinking, text, *calls = whole["content"]
    assert (thinking["thinking"], text["text"], whole["stop_reason"]) == ("hm", "Let me look.", "tool_use")
    assert [(call["name"], call["input"]) for call in calls] == [
        (tool["name"], {"city": "Oslo"}) for tool in TOOLS
    ]
    assert len({call["id"] for call in calls}) == 2
    usage, prompt = whole["usage"], api.call.request.prompts[0].token_ids
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (
        len(prompt) - 3,
        3,
        8,
    )
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < 4

    built = api.during(lambda: streamed(api, **request), *REPLY).to_dict()
    for message in (whole, built):
        del message["usage"]["output_tokens_details"]
        for each in (message, *message["content"]):
            each.pop("id", None)
            each.pop("parsed_output", None)
    assert built == whole
    kinds = [event["type"] for event in checked(api.ask(PATH, {**request, "stream": True}, *REPLY))]
    stages = [
        kind.removeprefix("content_block_") for kind in kinds if kind not in ("ping", "content_block_delta")
    ]
    assert stages == ["message_start", *["start", "stop"] * 4, "message_delta", "message_stop"]


def test_what_claude_code_sends_becomes_one_conversation(api):
    cached = {"cache_control": {"type": "ephemeral"}}
    document = {
        "type": "document",
        "title": "T",
        "source": {"type": "text", "media_type": "text/plain", "data": "D"},
    }
    use = {"type": "tool_use", "id": "toolu_1", "name": "north", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}
    request = {
        **ASK,
        "system": [
            {"type": "text", "text": text, **cached} for text in ("x-anthropic-billing-header: 1", "a", "b")
        ],
        "messages": [
            *HI,
            {"role": "user", "content": [document]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": "x"}, use]},
            {
                "role": "user",
                "content": [
                    {**result, "content": [{"type": "text", "text": "r"}, IMAGE]},
                    {"type": "text", "text": "and"},
                ],
            },
            {"role": "system", "content": "late"},
        ],
        "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    }
    checked(api.ask(f"{PATH}?beta=true", request, "ok"))
    system, user, turn, answer, *rest = api.messages
    assert (system["content"], user["content"]) == ("a\n\nb", "hi\n\nT\n\nD")
    assert (turn["reasoning_content"], turn["tool_calls"][0]["function"]["arguments"]) == ("hm", use["input"])
    assert answer["content"].startswith("Error: r\n\n[The tool returned an image")
    assert rest == [{"role": "user", "content": "and"}, {"role": "system", "content": "late"}]
    assert [tool["function"]["name"] for tool in api.variables["tools"]] == ["north", "south"]
    assert (api.variables["enable_thinking"], api.variables["reasoning_effort"]) == (True, "high")
    counted = api.gateway.http.post(f"{PATH}/count_tokens", json=request).json()
    assert counted == {"input_tokens": len(api.call.request.prompts[0].token_ids)}


def test_a_web_search_of_anthropics_and_an_image_in_a_results_document_become_text(api):
    found = {"type": "web_search_tool_result", "content": [{"title": "Oslo", "encrypted_content": "OPAQUE"}]}
    document = {"type": "document", "source": {"type": "content", "content": [IMAGE]}}
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": [document]}
    turns = [{"role": "assistant", "content": [found]}, {"role": "user", "content": [result]}]
    checked(api.ask(PATH, {**ASK, "messages": HI + turns}, "ok"))
    _, search, answer = (message["content"] for message in api.messages)
    assert ("Oslo" in search, "OPAQUE" in search) == (True, False)
    assert answer.startswith("Error: [The tool returned an image")


def test_omitted_thinking_comes_back_in_its_signature(api):
    request = {**ASK, "thinking": {"type": "adaptive", "display": "omitted"}}
    first = api.during(lambda: streamed(api, **request), "<think>hm</think>yes")
    assert first.content[0].thinking == ""
    request["messages"] = [*HI, {"role": "assistant", "content": first.content}, *HI]
    api.during(lambda: streamed(api, **request), "ok")
    assert api.messages[1] == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("choice", "lazy", "names", "parallel"),
    [
        ({"type": "auto"}, True, ["north", "south"], True),
        ({"type": "any", "disable_parallel_tool_use": True}, False, ["north", "south"], False),
        ({"type": "tool", "name": "south"}, False, ["south"], False),
        ({"type": "none"}, False, [], False),
    ],
)
def test_each_tool_choice(api, choice, lazy, names, parallel):
    checked(api.ask(PATH, {**ASK, "tools": TOOLS, "tool_choice": choice}, "ok"))
    constraint = api.call.request.constraint
    assert [name for name in ("north", "south") if name in constraint.grammar] == names
    assert (bool(constraint.trigger), "call)*" in constraint.grammar) == (lazy, parallel)


@pytest.mark.parametrize(
    ("limit", "end", "reason"),
    [
        (50, {}, "end_turn"),
        (50, {"stop_string": "END"}, "stop_sequence"),
        (2, {"finish": "length"}, "max_tokens"),
        (32000, {"finish": "length"}, "model_context_window_exceeded"),
    ],
)
def test_each_stop_reason(api, limit, end, reason):
    message = checked(api.ask(PATH, {**ASK, "max_tokens": limit, "stop_sequences": ["END"]}, "ok", **end))
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, end.get("stop_string"))
    assert list(api.call.request.sampling.stop) == ["END"]


def test_a_cut_call_keeps_what_was_written_and_fits_no_tool(api):
    message = checked(
        api.ask(PATH, {**ASK, "max_tokens": 2, "tools": TOOLS}, CALL.partition("lo")[0], finish="length")
    )
    assert (message["content"][0]["input"], message["stop_reason"]) == (
        {"arguments": '{"city": "Os'},
        "max_tokens",
    )


def test_a_slow_stream_pings_and_a_failure_makes_the_sdk_raise(api):
    with api.gateway.http.stream("POST", PATH, json={**ASK, "stream": True}) as response:
        api.worker.next_call()
        assert "event: ping" in response.iter_lines()
    stream = client(api).messages.create(**ASK, stream=True)
    api.worker.next_call().end(grpc.StatusCode.INTERNAL, "out of memory")
    with pytest.raises(anthropic.APIStatusError, match="out of memory") as raised:
        list(stream)
    assert ErrorResponse.model_validate(raised.value.body).error.type == "api_error"


def test_either_key_header_serves(api):
    right, wrong = "k" * 24, "w" * 24
    assert client(api, auth_token=right).messages.count_tokens(model="org/name", messages=HI).input_tokens
    for key, token in ((right, wrong), (wrong, right)):
        headers = {"X-Api-Key": key, "Authorization": f"Bearer {token}"}
        assert api.gateway.http.post(f"{PATH}/count_tokens", json=ASK, headers=headers).status_code == 200
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client(api, api_key=wrong).messages.create(**ASK)
    body = ErrorResponse.model_validate(raised.value.body)
    assert (body.error.type, body.request_id) == ("authentication_error", raised.value.request_id)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "claude"}, 404, "org/name"),
        ({"messages": []}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            400,
            "messages[0].content[0]: this is an image",
        ),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]},
            400,
            "messages[0].content[0].id:",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, 400, "whose role is user"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "bash_20250124"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "west"}}, 400, "west"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"contains": {}}}}}, 400, "contains"),
        ({"stop_sequences": ["a"] * 65}, 400, "--max-stop-strings"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_says_why(api, change, status, words):
    response = api.gateway.http.post(PATH, json={**ASK, "stream": True, **change})
    error = ErrorResponse.model_validate_json(response.content, strict=True).error
    assert (response.status_code, words in error.message) == (status, True), error.message
