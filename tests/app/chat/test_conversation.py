"""Tools and constraints for a model whose template knows none, and for a worker that fits no chat itself."""

import json

import jsonschema
import pytest

from petalgate.chat.conversation import Call, Conversation, ToolConfig, Turn
from petalgate.chat.tools import Tool
from petalgate.pool.errors import InvalidRequestError
from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.chat_model import ChatModel, family_model
from tests.support.chat_templates import FAMILIES
from tests.support.models import CHATML
from tests.support.schemas import NESTED, SMALL

HI = [Turn("user", "hi")]
TOOLS = [Tool("find", "", NESTED), Tool("find_city", "", SMALL)]


@pytest.fixture(scope="module")
def plain():
    return ChatModel(CHATML + "{{ opening }}")


async def reply(model, config, script="", seed=0, **variables):
    conversation = Conversation(model.state, HI, config, None, variables)
    return model.parse(conversation, await model.generate(conversation, script, seed))


def test_a_template_without_tools_gets_them_with_calls_and_results_as_text(plain):
    call = Call("from_elsewhere", "find_city", '{"city":"Oslo"}')
    turns = [*HI, Turn("assistant", reasoning="Why", calls=(call,)), Turn("tool", "sunny", call_id=call.id)]
    text = plain.text(Conversation(plain.state, turns, ToolConfig(TOOLS)))
    assert all(part in text for part in ('"visits"', '{"city": "Oslo"}', "<think>Why</think>", "sunny"))
    assert '"visits"' not in plain.text(Conversation(plain.state, turns, ToolConfig(TOOLS, "none")))


@pytest.mark.parametrize(
    ("build", "marker"),
    [
        (lambda: ChatModel(CHATML), "<tool_call>"),
        (
            lambda: ChatModel(FAMILIES["mistral"].template, special=["[TOOL_CALLS]"], kind="sentencepiece"),
            "[TOOL_CALLS]",
        ),
    ],
)
async def test_a_call_that_the_model_begins_by_itself_fits_too(build, marker):
    model = build()
    assert not (await reply(model, ToolConfig(TOOLS), "Well.")).calls
    turn = await reply(model, ToolConfig(TOOLS[1:]), f"Well.{marker}")
    assert turn.content.strip() == "Well."
    jsonschema.validate(json.loads(turn.calls[0].arguments), SMALL)


async def test_a_constraint_waits_for_the_end_of_reasoning_that_the_template_opens(plain):
    turn = await reply(plain, ToolConfig(TOOLS, named="find_city"), "hm</think>", opening="<think>\n")
    assert (turn.reasoning, [call.name for call in turn.calls]) == ("hm", ["find_city"])


@pytest.mark.parametrize(("mode", "then"), [("auto", "<tool_call>"), ("required", "")])
async def test_a_model_may_reason_first_and_speak_of_calls_there(plain, mode, then):
    for model in [family_model("hermes"), *[plain] * (mode == "auto")]:
        turn = await reply(model, ToolConfig(TOOLS, mode), f"<think>use <tool_call> now</think>{then}")
        assert (turn.reasoning, bool(turn.calls)) == ("use <tool_call> now", True)


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/nowhere"},
        {"type": "word"},
    ],
)
async def test_an_odd_tool_loses_only_its_odd_keyword(plain, mode, odd):
    color = {"properties": {"color": {"enum": ["red"]}}, "required": ["color"]}
    schema = {**color, "properties": {**color["properties"], "odd": odd}}
    config = ToolConfig([Tool("a", "", color), Tool("b", "", schema)], mode)
    for name in "ab":
        call = f'<tool_call>\n{{"name": "{name}", "arguments": {{"color": "red"}}}}\n</tool_call>'
        assert (await reply(plain, config, call, None)).calls[0].name == name
        with pytest.raises(AssertionError, match="the grammar refuses"):
            await reply(plain, config, call.replace("red", "blue"), None)
    with pytest.raises(InvalidRequestError, match="the tool 'b'"):
        await reply(plain, ToolConfig([Tool("b", "", schema, strict=True)], mode))


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"type": "object"}, {"a": 1}),
        (
            {"properties": {"a": {}, "b": {}}, "additionalProperties": True},
            {"c": 1, "b": [], "d": None, "a": 2},
        ),
        ({"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}}]}, {"b": 1, "a": 2}),
        (
            {"properties": {}, "anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
            {"b": 1, "a": 2},
        ),
        (
            {"properties": {f"k{i}": {} for i in range(70)}, "required": ["k69"]},
            {"k68": 1, "k0": 2, "k69": 3},
        ),
    ],
)
async def test_no_argument_that_the_schema_offers_is_ruled_out(plain, schema, arguments):
    call = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    turn = await reply(plain, ToolConfig([Tool("f", "", schema, strict=True)], "required"), call, None)
    assert json.loads(turn.calls[0].arguments) == arguments


async def test_512_tools_compile(plain):
    schemas = [{"properties": {f"k{i}_{k}": {"enum": [i, k]} for k in range(6)}} for i in range(512)]
    tools = [Tool(f"f{i}", "", schema, strict=True) for i, schema in enumerate(schemas)]
    (call,) = (await reply(plain, ToolConfig(tools, "required", parallel=False))).calls
    jsonschema.validate(json.loads(call.arguments), schemas[int(call.name[1:])])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("UNSPECIFIED", [("system", 0), ("user", 0), ("assistant", 0), ("user", 0)]),
        ("LLAMA3", [("system", 0), ("user", 0), *[("assistant", 1), ("tool", 0)] * 2]),
        ("MISTRAL", [("user", 0), ("assistant", 2), *[("tool", 0)] * 2]),
    ],
)
def test_for_a_worker_of_the_release_the_gateway_fits_the_chat(name, expected):
    calls = (Call("a", "find", ""), Call("b", "find", ""))
    turns = [Turn("system", "SYSTEM"), *HI, Turn("assistant", "TEXT", calls=calls)]
    turns += [Turn("tool", "r", call_id=call.id) for call in calls]
    chat = Conversation(pb.WorkerState(call_format=f"CALL_FORMAT_{name}"), turns, ToolConfig(TOOLS)).chat()
    assert [(m["role"], len(m.get("tool_calls", []))) for m in json.loads(chat.messages_json)] == expected
    assert all(text in chat.messages_json for text in ("SYSTEM", "TEXT"))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *[
            ("hermes", "HERMES"),
            ("llama3", "LLAMA3"),
            ("mistral", "MISTRAL"),
            ("mistral-call-id", "MISTRAL_ARGS"),
        ],
        *[("nemotron", "UNSPECIFIED"), ("qwen-xml", "UNSPECIFIED")],
    ],
)
def test_a_gateway_of_the_release_is_told_only_of_formats_that_it_knows(family, name):
    assert pb.CallFormat.Name(family_model(family).state.call_format) == f"CALL_FORMAT_{name}"
