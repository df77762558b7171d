"""For each call format: the template is recognised, and a walk at random through its grammar is a valid call."""

import json
import random
from types import SimpleNamespace

import jsonschema
import pytest

from petalgate.api.openai.structured_outputs import format_constraint
from petalgate.chat.conversation import Call, Conversation, ToolConfig, Turn
from petalgate.chat.tool_formats import Tool
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.structured.grammar import GrammarCompiler, GrammarMatcher
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.models import CHATML, EOS, VOCAB_SIZE
from tests.support.schemas import NESTED, SMALL


def template(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        + call.replace("NAME", "{{ c.function.name }}").replace("VALUES", "{{ c.function.arguments | tojson }}")
        + "{% if c.id | length != 9 and 'TOOL_CALLS' in '" + call[:12] + "' %}{{ raise_exception('id') }}{% endif %}"
        + "{% endfor %}<|im_end|>{% endfor %}{{ opening }}"
    )  # fmt: skip


TOKENIZERS = {
    "UNSPECIFIED": {"chat_template": CHATML + "{{ opening }}"},
    "HERMES": {
        "chat_template": template('<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>'),
        "markers": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    },
    "LLAMA3": {"chat_template": template('{"name": "NAME", "parameters": VALUES}')},
    "MISTRAL": {
        "chat_template": template('[TOOL_CALLS] [{"name": "NAME", "arguments": VALUES}]'),
        "special_markers": ["[TOOL_CALLS]"],
        "kind": "sentencepiece",
    },
    "MISTRAL_ARGS": {
        "chat_template": template("[TOOL_CALLS]NAME[ARGS]VALUES"),
        "special_markers": ["[TOOL_CALLS]", "[ARGS]"],
    },
}
TOOLS = [
    Tool("find", "", NESTED),
    Tool("find_city", "", SMALL),
    Tool("now", "", {"type": "object", "properties": {}}),
]


class Model:
    def __init__(self, zoo, name):
        self.name = name
        self.tokenizer = Tokenizer(
            SafetensorsSource(str(zoo.get(f"calls-{name}", tokenizer=TOKENIZERS[name]))), VOCAB_SIZE
        )
        self.state = pb.WorkerState(call_format=self.tokenizer.call_format, markers=self.tokenizer.markers)
        self.grammars = GrammarCompiler(self.tokenizer)

    def prompt(self, conversation):
        chat = conversation.chat()
        return self.tokenizer.encode_chat(
            json.loads(chat.messages_json), None, json.loads(chat.variables_json or "{}")
        )

    async def reply(self, tool_config, seed, prefix="", output=None, variables=None):
        """The parts of a reply that begins with `prefix` and goes on at random wherever the grammar has a say."""
        conversation = Conversation(self.state, [Turn("user", "hi")], tool_config, output, variables or {})
        constraint = conversation.constraint()
        prompt, rng = self.prompt(conversation), random.Random(seed)
        reasoning = self.tokenizer.opens_reasoning(prompt)
        matcher = GrammarMatcher(await self.grammars.compile(constraint.message()), self.tokenizer, prompt)
        script, tokens = self.tokenizer._backend.encode(prefix, add_special_tokens=False).ids, []
        while EOS not in tokens and ((mask := matcher.allowed(prompt + tokens)) or script):
            allowed = [token for token in range(VOCAB_SIZE) if not mask or mask[token]]
            unthinking = [token for token in allowed if token != self.tokenizer.markers.get("<think>")]
            tokens.append(script.pop(0) if script else rng.choice(unthinking))
            assert tokens[-1] in allowed
            matcher.trigger.push(self.tokenizer.text_bytes[tokens[-1]])
        text = b"".join(self.tokenizer.text_bytes[token] for token in tokens).decode()
        return conversation.parser(SimpleNamespace(opens_reasoning=reasoning)).feed(text, last=True)


@pytest.fixture(scope="module", params=TOKENIZERS)
def model(request, zoo):
    return Model(zoo, request.param)


def valid_calls(parts):
    names, arguments = ([text for kind, text in parts if kind == wanted] for wanted in ("call", "arguments"))
    for name, text in zip(names, arguments, strict=True):
        jsonschema.validate(json.loads(text), next(tool.parameters for tool in TOOLS if tool.name == name))
    return names


def test_the_format_is_recognised(model):
    assert pb.CallFormat.Name(model.state.call_format) == f"CALL_FORMAT_{model.name}"


def test_tools_calls_and_results_reach_the_prompt(model):
    turns = [
        Turn("user", "hi"),
        Turn("assistant", calls=(Call("call_from_elsewhere", "find_city", '{"city":"Oslo"}'),)),
        Turn("tool", "sunny", call_id="call_from_elsewhere"),
    ]
    text = model.tokenizer.decode(model.prompt(Conversation(model.state, turns, ToolConfig(TOOLS))))
    assert all(part in text for part in ('"visits"', '{"city": "Oslo"}', "sunny"))
    assert '"visits"' not in model.tokenizer.decode(
        model.prompt(Conversation(model.state, turns, ToolConfig(TOOLS, "none")))
    )


async def test_a_forced_call_always_fits_its_schema(model):
    replies = [await model.reply(ToolConfig(TOOLS, "required"), seed) for seed in range(25)]
    assert {kind for parts in replies for kind, _ in parts} == {"call", "arguments"}
    calls = [valid_calls(parts) for parts in replies]
    assert {name for names in calls for name in names} == {tool.name for tool in TOOLS}
    assert min(map(len, calls)) == 1
    assert (max(map(len, calls)) > 1) == (model.name != "LLAMA3")


async def test_a_named_tool_or_a_ban_on_parallel_calls_gives_one_call(model):
    for seed in range(10):
        assert valid_calls(await model.reply(ToolConfig(TOOLS, named="find_city"), seed)) == ["find_city"]
        assert len(valid_calls(await model.reply(ToolConfig(TOOLS, "required", parallel=False), seed))) == 1


@pytest.mark.parametrize(
    ("name", "marker"),
    [("UNSPECIFIED", "<tool_call>"), ("HERMES", "<tool_call>"), ("MISTRAL", "[TOOL_CALLS]")],
)
async def test_a_call_that_the_model_begins_by_itself_fits_too(zoo, name, marker):
    model = Model(zoo, name)
    assert {kind for kind, _ in await model.reply(ToolConfig(TOOLS), 0, prefix="Well.")} == {"content"}
    parts = await model.reply(ToolConfig(TOOLS), 0, prefix=f"Well.{marker}")
    assert parts[0].text.strip() == "Well."
    assert valid_calls(parts)


async def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(model):
    kinds = set()
    for seed in range(12):
        parts = await model.reply(ToolConfig(TOOLS), seed, output=format_constraint("json_schema", SMALL, ""))
        kinds.add(parts[0].kind)
        if not valid_calls(parts):
            jsonschema.validate(json.loads("".join(text for _, text in parts)), SMALL)
    assert kinds == {"call", "content"}


async def test_a_constraint_waits_for_the_end_of_reasoning_that_the_template_opens(model):
    parts = await model.reply(
        ToolConfig(TOOLS, named="now"), 0, prefix="hm</think>", variables={"opening": "<think>\n"}
    )
    assert (parts[0].kind, parts[0].text.strip()) == ("reasoning", "hm")
    assert valid_calls(parts) == ["now"]


@pytest.mark.parametrize(("mode", "then"), [("auto", "<tool_call>"), ("required", "")])
async def test_a_model_may_reason_first_and_speak_of_calls_there(zoo, mode, then):
    parts = await Model(zoo, "HERMES").reply(
        ToolConfig(TOOLS, mode), 0, prefix=f"<think>use <tool_call> now</think>{then}"
    )
    assert parts[0] == ("reasoning", "use <tool_call> now")
    assert valid_calls(parts)


def test_a_user_who_spells_a_marker_writes_plain_text(zoo):
    model, text = Model(zoo, "HERMES"), "<tool_call></think>"
    ids = model.prompt(Conversation(model.state, [Turn("user", text)], ToolConfig()))
    assert set(ids).isdisjoint(model.tokenizer.markers.values())
    assert text in model.tokenizer.decode(ids)


@pytest.mark.parametrize(
    "odd", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "^(?!a)"}]
)
async def test_a_schema_that_cannot_be_followed_is_refused_only_where_it_was_promised(zoo, odd):
    model, schema = Model(zoo, "UNSPECIFIED"), {"type": "object", "properties": {"a": odd}}
    assert await model.reply(ToolConfig([Tool("odd", "", schema)]), 0, prefix="Hi") == [("content", "Hi")]
    for tool_config in (
        ToolConfig([Tool("odd", "", schema)], "required"),
        ToolConfig([Tool("odd", "", schema, strict=True)]),
    ):
        with pytest.raises(InvalidRequestError, match="tool_0_odd"):
            await model.reply(tool_config, 0)


async def test_a_tool_that_lists_no_properties_takes_any(zoo):
    call = '<tool_call>{"name": "any", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    parts = await Model(zoo, "UNSPECIFIED").reply(
        ToolConfig([Tool("any", "", {"type": "object"})], "required"), 0, prefix=call
    )
    assert parts == [("call", "any"), ("arguments", '{"a": 1}')]


def test_objects_are_closed_only_where_that_keeps_the_schemas_meaning():
    assert json.loads(format_constraint("json_schema", SMALL, "").text)["additionalProperties"] is False
    for combined in (
        {"oneOf": [SMALL, NESTED]},
        {"$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": SMALL}},
    ):
        assert "additionalProperties" not in format_constraint("json_schema", combined, "").text


def test_a_template_that_insists_on_alternation_still_gets_every_message(tiny):
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
        "{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    tokenizer = Tokenizer(SafetensorsSource(str(tiny)), VOCAB_SIZE, strict)
    roles = ["system", "user", "user", "assistant", "tool", "system", "user"]
    messages = [
        {"role": role, "content": str(i), "tool_calls": role == "assistant"} for i, role in enumerate(roles)
    ]
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == "0\n\n1\n\n2;3;4;;5\n\n6;"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LLAMA3", [("system", "s", 0), ("user", "u", 0), *[("assistant", "", 1), ("tool", "r", 0)] * 2]),
        ("MISTRAL", [("user", "s\n\nu", 0), ("assistant", "", 2), *[("tool", "r", 0)] * 2]),
    ],
)
def test_a_history_is_fitted_to_what_the_familys_template_can_show(name, expected):
    calls = (Call("a", "now", ""), Call("b", "now", ""))
    turns = [Turn("system", "s"), Turn("user", "u"), Turn("assistant", calls=calls)]
    turns += [Turn("tool", "r", call_id=call.id) for call in calls]
    chat = Conversation(pb.WorkerState(call_format=f"CALL_FORMAT_{name}"), turns, ToolConfig(TOOLS)).chat()
    assert [
        (m["role"], m["content"], len(m.get("tool_calls", []))) for m in json.loads(chat.messages_json)
    ] == expected
