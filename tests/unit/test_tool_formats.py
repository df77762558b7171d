"""For each call format: the template is recognised, and a walk at random through its grammar is a valid call."""

import json
import random
from types import SimpleNamespace

import jsonschema
import pytest

from petalgate.api.dialogue.calls import Tool
from petalgate.api.dialogue.conversation import Call, Dialogue, ToolUse, Turn
from petalgate.api.options import SamplingOptions
from petalgate.api.structure import format_constraint
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.grammar import Grammars, Guide
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.checkpoint import Checkpoint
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
            Checkpoint(str(zoo.get(f"calls-{name}", tokenizer=TOKENIZERS[name]))), VOCAB_SIZE
        )
        self.state = pb.WorkerState(call_format=self.tokenizer.call_format, markers=self.tokenizer.markers)
        self.grammars = Grammars(self.tokenizer)

    def prompt(self, dialogue):
        chat = dialogue.chat()
        return self.tokenizer.encode_chat(
            json.loads(chat.messages_json), None, json.loads(chat.variables_json or "{}")
        )

    async def reply(self, use, seed, said="", output=None, variables=None):
        """The parts of a reply that begins with `said` and goes on at random wherever the grammar has a say."""
        dialogue = Dialogue(self.state, [Turn("user", "hi")], use, output, variables or {})
        constraint = dialogue.request(SamplingOptions(), "", None).constraint
        grammar = await self.grammars.compile(
            pb.Constraint(**{constraint.kind: constraint.text}, trigger=constraint.trigger)
        )
        reasoning = self.tokenizer.opens_reasoning(self.prompt(dialogue))
        guide, draw = Guide(grammar, self.tokenizer, reasoning=reasoning), random.Random(seed)
        tokens = self.tokenizer._backend.encode(said, add_special_tokens=False).ids
        while EOS not in tokens and (mask := guide.allowed(tokens, 0)):
            tokens.append(draw.choice([token for token, allowed in enumerate(mask) if allowed]))
        text = b"".join(self.tokenizer.text_bytes[token] for token in tokens).decode()
        return dialogue.parser(SimpleNamespace(opens_reasoning=reasoning)).feed(text, last=True)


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
    text = model.tokenizer.decode(model.prompt(Dialogue(model.state, turns, ToolUse(TOOLS))))
    assert all(part in text for part in ('"visits"', '{"city": "Oslo"}', "sunny"))
    assert '"visits"' not in model.tokenizer.decode(
        model.prompt(Dialogue(model.state, turns, ToolUse(TOOLS, "none")))
    )


async def test_a_forced_call_always_fits_its_schema(model):
    replies = [await model.reply(ToolUse(TOOLS, "required"), seed) for seed in range(25)]
    assert {kind for parts in replies for kind, _ in parts} == {"call", "arguments"}
    calls = [valid_calls(parts) for parts in replies]
    assert {name for names in calls for name in names} == {tool.name for tool in TOOLS}
    assert min(map(len, calls)) == 1
    assert (max(map(len, calls)) > 1) == (model.name != "LLAMA3")


async def test_a_named_tool_or_a_ban_on_parallel_calls_gives_one_call(model):
    for seed in range(10):
        assert valid_calls(await model.reply(ToolUse(TOOLS, named="find_city"), seed)) == ["find_city"]
        assert len(valid_calls(await model.reply(ToolUse(TOOLS, "required", several=False), seed))) == 1


@pytest.mark.parametrize(
    ("name", "marker"),
    [("UNSPECIFIED", "<tool_call>"), ("HERMES", "<tool_call>"), ("MISTRAL", "[TOOL_CALLS]")],
)
async def test_a_call_that_the_model_begins_by_itself_fits_too(zoo, name, marker):
    model = Model(zoo, name)
    assert await model.reply(ToolUse(TOOLS), 0, said="Well.") != []
    parts = await model.reply(ToolUse(TOOLS), 0, said=f"Well.{marker}")
    assert parts[0].text.strip() == "Well."
    assert valid_calls(parts)


async def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(model):
    kinds = set()
    for seed in range(12):
        parts = await model.reply(ToolUse(TOOLS), seed, output=format_constraint("json_schema", SMALL, ""))
        kinds.add(parts[0].kind)
        if not valid_calls(parts):
            jsonschema.validate(json.loads("".join(text for _, text in parts)), SMALL)
    assert kinds == {"call", "content"}


async def test_a_constraint_waits_for_the_end_of_reasoning_that_the_template_opens(model):
    parts = await model.reply(
        ToolUse(TOOLS, named="now"), 0, said="hm</think>", variables={"opening": "<think>\n"}
    )
    assert (parts[0].kind, parts[0].text.strip()) == ("reasoning", "hm")
    assert valid_calls(parts) == ["now"]
