"""Responses as Codex uses them, and chat as other agents do. Each reply must pass the SDK's own types."""

import json

import grpc
import pytest

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.schemas import SMALL
from tests.support.sdk_types import checked

RESPONSES, CHAT = "/v1/responses", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
FUNCTION = {"type": "function", "name": "north", "parameters": SMALL}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /[^~]+/"},
}
GROUP = {"type": "namespace", "name": "maps", "description": "Of maps.", "tools": [FUNCTION]}
CODEX = {
    "input": [{"role": "developer", "content": "a"}, {"role": "developer", "content": "b"}, *HI],
    "tools": [FUNCTION, GROUP, PATCH, {"type": "web_search", "external_web_access": True}],
    "include": ["reasoning.encrypted_content"],
    "text": {"verbosity": "low"},
    "store": False,
}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


REPLY = "<think>hm</think>Look." + call("maps__north", city="Oslo") + call("patch", input='+"é🌸"\n')


def offered(api):
    return [tool["function"]["name"] for tool in api.variables["tools"]]


def test_namespaces_custom_tools_and_reasoning_go_out_and_come_back(api):
    events = checked(api.ask(RESPONSES, {**CODEX, "stream": True}, *REPLY))
    response = events[-1]["response"]
    thought, _, function, custom = response["output"]
    assert offered(api) == ["north", "maps__north", "patch"]
    assert api.variables["tools"][1]["function"]["description"] == "Of maps."
    assert [tool["type"] for tool in response["tools"]] == ["function", "namespace", "custom"]
    assert (function["namespace"], function["name"], function["arguments"]) == (
        "maps",
        "north",
        '{"city": "Oslo"}',
    )
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '+"é🌸"\n')
    assert "".join(e["delta"] for e in events if e["type"].endswith("_input.delta")) == custom["input"]

    results = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": [{"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "done"},
    ]
    for kept in ("content", "encrypted_content"):
        items = [{"type": "reasoning", "summary": [], kept: thought[kept]}, *response["output"][1:], *results]
        checked(api.ask(RESPONSES, {**CODEX, "input": CODEX["input"] + items}, "ok"))
        turn, picture, done = api.messages[3:]
        assert (turn["reasoning_content"], turn["content"], done["content"]) == ("hm", "Look.", "done")
        assert [each["function"] for each in turn["tool_calls"]] == [
            {"name": "maps__north", "arguments": {"city": "Oslo"}},
            {"name": "patch", "arguments": {"input": custom["input"]}},
        ]
        assert "The tool returned an image" in picture["content"]


def test_an_input_item_adds_tools_for_the_rest_of_the_conversation(api):
    added = {"type": "additional_tools", "role": "developer", "tools": [GROUP]}
    first = checked(
        api.ask(RESPONSES, {"input": [added, *HI], "tools": [FUNCTION]}, call("maps__north", city="a"))
    )
    assert (offered(api), first["output"][0]["namespace"]) == (["north", "maps__north"], "maps")
    checked(api.ask(RESPONSES, {"input": "more", "previous_response_id": first["id"]}, "ok"))
    assert offered(api) == ["maps__north"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt(api, mode):
    tools = [FUNCTION, {**FUNCTION, "name": "south"}]
    wanted = {"mode": mode, "tools": [{"type": "function", "name": "south", "function": {"name": "south"}}]}
    chat_tools = [{"type": "function", "function": tool} for tool in tools]
    for path, body in (
        (RESPONSES, {"input": "a", "tools": tools, "tool_choice": {"type": "allowed_tools", **wanted}}),
        (
            CHAT,
            {
                "messages": HI,
                "tools": chat_tools,
                "tool_choice": {"type": "allowed_tools", "allowed_tools": wanted},
            },
        ),
    ):
        checked(api.ask(path, body, call("south", city="a")))
        constraint = api.call.request.constraint
        assert (offered(api), "south" in constraint.grammar, "north" in constraint.grammar) == (
            ["north", "south"],
            True,
            False,
        )
        assert bool(constraint.trigger) == (mode == "auto")


def test_a_long_prefill_is_broken_by_real_events(api):
    with api.gateway.http.stream("POST", RESPONSES, json={"input": "a", "stream": True}) as response:
        worker, kinds = api.worker.next_call(), []
        for line in filter(lambda line: line.startswith("data: "), response.iter_lines()):
            event = json.loads(line[6:])
            assert event["sequence_number"] == len(kinds)
            kinds.append(event["type"])
            if len(kinds) == 4:
                worker.finish("ok")
    assert (kinds[1:4], kinds[-1]) == (["response.in_progress"] * 3, "response.completed")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_every_object_and_event_passes_the_sdks_types(api, stream, finish):
    chat = {"messages": HI, "tools": [{"function": {**FUNCTION, "name": "maps__north"}}], "logprobs": True}
    chat |= {"stream_options": {"include_usage": True}}
    schema = {"text": {"format": {"type": "json_schema", "schema": SMALL, "strict": True}}}
    named = {
        "tool_choice": {"type": "custom", "name": "patch"},
        "store": True,
        "reasoning": {"effort": "low"},
    }
    for path, body in ((CHAT, chat), (RESPONSES, CODEX | named), (RESPONSES, {"input": "a", **schema})):
        assert checked(api.ask(path, {**body, "stream": stream}, REPLY[:60], REPLY[60:], finish=finish))


def test_a_failure_passes_the_sdks_types(api):
    with api.gateway.http.stream("POST", RESPONSES, json={"input": "a", "stream": True}) as response:
        api.worker.next_call().end(grpc.StatusCode.INTERNAL, "out of memory")
        response.read()
    assert [event["type"] for event in checked(response)[-2:]] == ["response.failed", "error"]


def test_each_field_of_a_past_turn_is_read(api):
    turn = {"role": "assistant", "refusal": "no", "reasoning_content": "", "reasoning": "why"}
    checked(
        api.ask(
            CHAT,
            {"messages": [*HI, {**turn, "function_call": {"name": "f"}}, {**HI[0], "reasoning": {}}]},
            "ok",
        )
    )
    read = api.messages[1]
    assert (read["content"], read["reasoning_content"], read["tool_calls"][0]["function"]["name"]) == (
        "no",
        "why",
        "f",
    )
    checked(
        api.ask(RESPONSES, {"input": [{"type": "web_search_call", "action": {"query": "Oslo"}}, *HI]}, "ok")
    )
    assert "Oslo" in api.messages[0]["content"]


def test_beside_a_worker_of_the_release_no_request_needs_a_newer_one(pool):
    today = {"chat_format": pb.ChatFormat(tools="gemma4", reasoning="gemma4")}
    gateway, *workers = pool(today, {}, today)
    for _ in range(3):
        gateway.stream(messages=HI, tools=[{"function": FUNCTION}])
    requests = [worker.next_call().request for worker in workers]
    assert {(request.constraint.trigger, request.own_markers) for request in requests} == {
        ("<tool_call>", False)
    }


def test_an_image_in_a_chats_tool_result_becomes_a_note(api):
    result = {
        "role": "tool",
        "tool_call_id": "a",
        "content": [{"type": "image_url", "image_url": {"url": "x"}}],
    }
    checked(api.ask(CHAT, {"messages": [*HI, {"role": "assistant", "reasoning": "hm"}, result]}, "ok"))
    assert (api.messages[1]["reasoning_content"], "an image" in api.messages[2]["content"]) == ("hm", True)


@pytest.mark.parametrize(
    ("path", "body", "code", "words"),
    [
        (
            RESPONSES,
            {"input": "a", "previous_response_id": "resp_0"},
            "previous_response_not_found",
            "resp_0",
        ),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "",
            "input[0].content[0]: this is an image",
        ),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "",
            "an image, and the server reads only text",
        ),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "", "this is audio"),
        (RESPONSES, {**CODEX, "tool_choice": {"type": "web_search"}}, "", "tool_choice"),
        (
            RESPONSES,
            {**CODEX, "tool_choice": {"type": "allowed_tools", "tools": [{**PATCH, "name": "west"}]}},
            "",
            "west",
        ),
        (RESPONSES, {"input": "a", "tools": [{**FUNCTION, "type": "fucntion"}]}, "", "fucntion"),
        (RESPONSES, {"input": "a", "tools": [{"type": "local_shell"}]}, "", "local_shell"),
        (RESPONSES, {"input": "a", "tools": [FUNCTION, FUNCTION]}, "", "the same name"),
        (
            RESPONSES,
            {
                "input": "a",
                "tools": [{**PATCH, "format": {"type": "grammar", "syntax": "regex", "definition": "("}}],
            },
            "",
            "'patch'",
        ),
        (CHAT, {"messages": HI, "continue_final_message": True}, "", "only an assistant's message"),
    ],
)
def test_a_refusal_says_why(api, path, body, code, words):
    response = api.gateway.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], words in error["message"]) == (
        400,
        code or "invalid_request",
        True,
    ), error
