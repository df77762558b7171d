"""Every format, from its template through its grammar to its parser, and back into the next prompt."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.chat.conversation import Call, Conversation, ToolConfig, Turn
from petalgate.chat.grammar.json_output import json_constraint
from petalgate.chat.grammar.lark_regex import lark_to_regex
from petalgate.chat.tools import Tool, custom_tool
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_common.chat_formats.registry import TOOL_FORMATS
from petalgate_common.chat_formats.writing import json_type, write_calls
from tests.support.chat_model import family_model
from tests.support.schemas import NESTED, SMALL

HI = [Turn("user", "hi")]
SEARCH = {
    "type": "object",
    "properties": {
        "limit": {"type": "integer"},
        "filter": {"properties": {"a": {"type": "boolean"}, "b": {"type": "string"}}, "required": ["b"]},
        "query": {"type": "string"},
    },
    "required": ["query"],
}
DETAILED = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[a-c]{2}$|^\\d$"},
        "either": {"type": ["string", "integer"], "minimum": 5, "maximum": 9, "maxLength": 2},
        "pair": {"type": "array", "prefixItems": [{"const": True}, {"enum": ["1", None]}], "items": False},
    },
    "required": ["day", "code", "either"],
}
TOOLS = [
    Tool("find", "", NESTED, strict=True),
    Tool("find_city", "", DETAILED, strict=True),
    Tool("now", "", {"type": "object", "properties": {}}),
]

TEXTS = st.lists(st.sampled_from([*' \n\t"\\<>/{}[],:é🌸a', "true", "12", "null", "  x\n"]), max_size=6).map(
    "".join
)
KEYS = st.sampled_from(["path", "old_text", "a-b", "x.y", "é", "name"])
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.sampled_from([0.5, -1.25]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def schema_of(value):
    """Lists an object's keys in another order than the value has."""
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(value[key]) for key in reversed(value)}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(schema_of, value)), "items": False}
    return {"type": json_type(value)}


@pytest.fixture(scope="module", params=TOOL_FORMATS)
def model(request):
    assert family_model(request.param).state.chat_format.tools == request.param
    return family_model(request.param)


def format_of(model):
    return TOOL_FORMATS[model.state.chat_format.tools]


def results(turn):
    return [Turn("tool", "RESULT", call_id=call.id) for call in turn.calls]


def written(model, turn, config):
    """The turn as the template has the model write it."""
    before, after = (
        model.text(Conversation(model.state, t, config)) for t in (HI, [*HI, turn, *results(turn)])
    )
    assert after.startswith(before)
    return after.removeprefix(before).partition("<|im_end|>")[0].partition("<|call|>")[0]


def turn_with(model, arguments, content="", reasoning=None):
    if not format_of(model).trigger:
        content = ""
    arguments = arguments[:1] if format_of(model).separator is None else arguments
    calls = tuple(Call(f"id{i}", f"f{i}", json.dumps(each)) for i, each in enumerate(arguments))
    return Turn("assistant", content, None, reasoning, calls)


def comparable(turn):
    """As text, which tells 1 from True and keeps the order of keys."""
    calls = [(call.name, json.dumps(json.loads(call.arguments))) for call in turn.calls]
    return turn.content, turn.reasoning, calls


@settings(max_examples=15)
@given(
    arguments=st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3),
    content=st.sampled_from(["", "I will\nlook."]),
    reasoning=st.sampled_from([None, "Hm, a <b>"]),
    cuts=st.lists(st.integers(0, 400), max_size=20),
)
def test_random_calls_cut_at_random_places_are_parsed_back(model, arguments, content, reasoning, cuts):
    config = ToolConfig([Tool(f"f{i}", "", schema_of(each)) for i, each in enumerate(arguments)])
    turn, conversation = (
        turn_with(model, arguments, content, reasoning),
        Conversation(model.state, HI, config),
    )
    text = written(model, turn, config)
    assert asyncio.run(model.generate(conversation, text)) == text
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), 10**5])]
    parsed = model.parse(conversation, *pieces)
    assert comparable(parsed) == comparable(turn)
    assert parsed == model.parse(conversation, *text, "")
    # The next prompt then begins with this one and its reply.
    assert written(model, parsed, config) == text


@settings(max_examples=30)
@given(data=st.data())
def test_any_text_gives_the_same_parts_however_it_is_cut_and_loses_no_word(model, data):
    config = ToolConfig([Tool("f0", "", SEARCH)])
    whole = written(model, turn_with(model, [{"query": "q", "filter": {"b": "x"}}], "Text", "Why"), config)
    edits = data.draw(st.lists(st.tuples(st.integers(0, len(whole)), st.integers(0, 12)), max_size=3))
    text = whole
    for at, length in edits:
        text = text[:at] + text[at + length :]
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + "§" + text[at : data.draw(st.integers(at, len(text)) | st.none())]
    conversation = Conversation(model.state, HI, config)
    parsed = model.parse(conversation, text)
    assert parsed == model.parse(conversation, *text, "")
    # A Harmony header and the keys of a nested end tag are no text.
    assert "§" in repr(parsed) or format_of(model).name in ("harmony", "minimax-m3")


async def test_arguments_come_in_any_order_and_the_required_ones_must_come(model):
    config = ToolConfig([Tool("f0", "", SEARCH, strict=True)])
    conversation = Conversation(model.state, HI, config)
    for items in itertools.permutations({"query": "q", "limit": 5, "filter": {"b": "", "a": True}}.items()):
        text = await model.generate(conversation, written(model, turn_with(model, [dict(items)]), config))
        assert json.loads(model.parse(conversation, text).calls[0].arguments) == dict(items)
    for wrong in ({"limit": 5}, {"query": "q", "limit": "many"}, {"query": "q", "other": 1}):
        with pytest.raises(AssertionError, match="the grammar refuses"):
            await model.generate(conversation, written(model, turn_with(model, [wrong]), config))


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "strict", "values"),
    [
        ({**TEXT, "minLength": 1, "maxLength": 65535}, True, ["a </b> c"]),
        ({**TEXT, "pattern": "\\.py$", "maxLength": 255}, True, ["a b/c.py"]),
        ({"anyOf": [{**TEXT, "minLength": 8}, {"type": "null"}]}, True, [None, "long enough"]),
        ({"type": ["string", "number"]}, True, ["10px", "0x10", "+47", 10]),
        ({"type": ["string", "array"], "items": TEXT}, True, ["[WIP] fix", ["a"]]),
        ({"anyOf": [{**TEXT, "maxLength": 3}, {"type": "array", "items": TEXT}]}, False, [["longer"]]),
        ({"properties": {"a": TEXT}, "additionalProperties": TEXT}, False, [{"ab": "1", "src/a b": "2"}]),
        ({"type": "integer", "enum": ["1"]}, False, [1]),
        ({"oneOf": [{"const": f"v{i}", "title": "t"} for i in range(600)]}, True, ["v599"]),
    ],
)
async def test_the_grammar_allows_a_valid_value_and_the_parser_keeps_it(model, schema, strict, values):
    properties = {"v": schema, "w": TEXT}
    config = ToolConfig([Tool("f0", "", {"properties": properties, "additionalProperties": TEXT}, strict)])
    conversation = Conversation(model.state, HI, config)
    for value in values:
        turn = turn_with(model, [{"v": value, "w": "1.10", "vw": "2"}])
        text = await model.generate(conversation, written(model, turn, config))
        assert comparable(model.parse(conversation, text)) == comparable(turn)


def test_strict_refuses_shapes_whose_types_tags_cannot_tell_apart():
    shapes = [
        {"properties": {"k": {"const": kind}, "v": {"type": kind}}, "required": ["k"]}
        for kind in ("string", "integer")
    ]
    config = ToolConfig([Tool("f", "", {"oneOf": shapes}, strict=True)])
    assert Conversation(family_model("kimi-k3").state, HI, config).constraint()
    with pytest.raises(InvalidRequestError, match="oneOf"):
        Conversation(family_model("qwen-xml").state, HI, config).constraint()


def valid_names(turn):
    schemas = {tool.name: tool.parameters for tool in TOOLS}
    for call in turn.calls:
        jsonschema.validate(
            json.loads(call.arguments), schemas[call.name], format_checker=jsonschema.FormatChecker()
        )
    return [call.name for call in turn.calls]


async def test_a_forced_call_always_fits_its_schema(model):
    async def names(config, seed):
        conversation = Conversation(model.state, HI, config)
        turn = model.parse(conversation, await model.generate(conversation, seed=seed))
        assert turn.content == ""
        return valid_names(turn)

    found = [await names(ToolConfig(TOOLS, "required"), seed) for seed in range(20)]
    assert {name for each in found for name in each} == {tool.name for tool in TOOLS}
    assert (min(map(len, found)), max(map(len, found)) > 1) == (1, format_of(model).separator is not None)
    for seed in range(4):
        assert await names(ToolConfig(TOOLS, named="find_city"), seed) == ["find_city"]
        assert await names(ToolConfig(TOOLS, "required", parallel=False, allowed={"now"}), seed) == ["now"]


async def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(model):
    conversation = Conversation(model.state, HI, ToolConfig(TOOLS), json_constraint(SMALL, ""))
    turns = [model.parse(conversation, await model.generate(conversation, seed=seed)) for seed in range(16)]
    assert {bool(valid_names(turn)) for turn in turns} == {True, False}
    for turn in turns:
        assert bool(turn.calls) != bool(turn.content)
        jsonschema.validate(json.loads(turn.content or '{"city": ""}'), SMALL)


@pytest.mark.parametrize("output", [Constraint("regex", "y/es"), Constraint("grammar", 'root ::= "y/es"')])
async def test_a_constraint_applies_to_the_answer_after_any_reasoning(model, output):
    reasoning = model.tokenizer.reasoning
    # Kimi K3's template opens the reasoning.
    opening = reasoning.start * bool(reasoning.answer_end)
    conversation = Conversation(model.state, HI, ToolConfig(), output, {"opening": opening})
    script = reasoning.start.removeprefix(opening) + reasoning.label + "no" + reasoning.end
    turn = model.parse(conversation, await model.generate(conversation, script, seed=0))
    assert (turn.reasoning, turn.content) == ("no", "y/es")


async def test_a_custom_tools_input_follows_its_grammar(model):
    regex = lark_to_regex('start: "[" ("\\"a\\"\\n" | "\\\\")~2 "]"', "")
    conversation = Conversation(model.state, HI, ToolConfig([custom_tool("patch", "", regex)], named="patch"))
    turns = [model.parse(conversation, await model.generate(conversation, seed=seed)) for seed in range(4)]
    allowed = {f"[{a}{b}]" for a, b in itertools.product(['"a"\n', "\\"], repeat=2)}
    assert {json.loads(turn.calls[0].arguments)["input"] for turn in turns} <= allowed


def test_a_long_string_is_passed_on_before_it_ends_and_a_cut_call_is_no_json(model):
    config = ToolConfig([Tool("f0", "", SEARCH)])
    text = written(model, turn_with(model, [{"query": "first second"}]), config)
    conversation = Conversation(model.state, HI, config)
    parser = conversation.parser(SimpleNamespace(opens_reasoning=False))
    assert parser.feed(text.partition("second")[0])[-1].text.endswith('"first ')
    for end in range(text.index("first"), text.index("second") + len("second")):
        with pytest.raises(json.JSONDecodeError):
            json.loads(model.parse(conversation, text[:end]).calls[0].arguments)


def test_our_own_writing_of_a_call_is_parsed_back(model):
    arguments = {"query": " a\n", "limit": 5, "filter": {"a": True, "b": "1"}}
    text = write_calls(format_of(model), [{"name": "f0", "arguments": arguments}])
    turn = model.parse(Conversation(model.state, HI, ToolConfig([Tool("f0", "", SEARCH)])), text)
    assert (turn.content, json.loads(turn.calls[0].arguments)) == ("", arguments)


def test_a_call_of_an_unknown_tool_stays_text(model):
    text = "See " * bool(format_of(model).trigger) + write_calls(
        format_of(model), [{"name": "g", "arguments": {}}]
    )
    turn = model.parse(Conversation(model.state, HI, ToolConfig(TOOLS)), text)
    assert (turn.content, turn.calls) == (text, ())


def test_markers_in_what_a_user_or_a_tool_says_stay_text(model):
    text = "".join(model.tokenizer.markers)

    def prompt(said):
        turns = [Turn("user", said), turn_with(model, [{"a": said}]), Turn("tool", said, call_id="id0")]
        return model.prompt(Conversation(model.state, turns, ToolConfig([Tool("f0", said, {})])))

    markers = model.tokenizer.markers.values()
    assert [t for t in prompt(f"a{text}") if t in markers] == [t for t in prompt("a") if t in markers]
    assert model.tokenizer.decode(prompt(f"a{text}")).count(f"a{text}") >= 4


def test_a_continued_turn_goes_on_as_content(model):
    conversation = Conversation(
        model.state, [*HI, Turn("assistant", "Mercury, ")], ToolConfig(TOOLS), continued=True
    )
    assert model.text(conversation).endswith(model.tokenizer.reasoning.answer_start + "Mercury, ")
    assert model.parse(conversation, " Venus") == Turn("assistant", " Venus")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  12 \n", "  12 \n"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/list"}, "['a', True]", ["a", True]),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, '"a"', '"a"'),
        ({}, str(2**70), 2**70),
    ],
)
def test_a_value_without_quotes_gets_its_type_from_the_schema(schema, text, value):
    model = family_model("qwen-xml")
    tool = Tool("f", "", {"properties": {"k": schema}, "$defs": {"list": {"type": "array"}}})
    reply = f"<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = model.parse(Conversation(model.state, HI, ToolConfig([tool])), *reply, "").calls
    assert json.loads(call.arguments) == {"k": value}


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.now<|channel|>commentary json",
        "<|channel|>commentary to=functions.now",
        "<|channel|>analysis to=functions.now <|constrain|>json",
    ],
)
async def test_harmony_takes_each_order_of_a_calls_header(header):
    model = family_model("harmony")
    conversation = Conversation(model.state, HI, ToolConfig(TOOLS))
    text = f"<|channel|>analysis<|message|>Ask to=functions.x<|end|><|start|>assistant{header}<|message|>{{}}"
    turn = model.parse(conversation, await model.generate(conversation, text))
    assert comparable(turn) == ("", "Ask to=functions.x", [("now", "{}")])
