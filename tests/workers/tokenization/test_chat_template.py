"""Templates that drop, move or refuse a part of a chat, each as a published one does."""

from dataclasses import replace

import pytest

from petalgate.chat.conversation import Call, Conversation, ToolConfig, Turn
from petalgate.chat.tools import Tool
from petalgate_common.errors import StartupError
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.tokenization.detection import detect_reasoning_format
from tests.support.chat_model import ChatModel
from tests.support.chat_templates import FAMILIES
from tests.support.models import CHATML

CALL = '<tool_call>{{ {"name": c.function.name, "arguments": c.function.arguments} | tojson }}</tool_call>'
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def template(before="", tools="{{ tools | tojson }}", turns="messages", text="{{ m.content }}", **parts):
    calls = (
        "{% for c in "
        + parts.get("calls", "m.tool_calls or []")
        + " %}"
        + parts.get("call", CALL)
        + "{% endfor %}"
    )
    turn = "[{{ m.role }}]" + parts.get("thought", THOUGHT) + text + calls + parts.get("after", "")
    return f"{before}{tools}{{% for m in {turns} %}}{turn}{{% endfor %}}[assistant]"


def refusing(condition):
    return template(after="{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}")


NO_SYSTEM = "messages if m.role != 'system'"
SYSTEMS = "(messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)"
LAST_USER = (
    "{% set ns = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}{% endfor %}"
)
OLD_REASONING = template(LAST_USER, thought="{% if loop.index > ns.user %}" + THOUGHT + "{% endif %}")
LOSSY = {
    "keeps the last system text": template("{{ " + SYSTEMS + "[-1] }}", turns=NO_SYSTEM),
    "keeps the first system text": template("{{ " + SYSTEMS + "[0] }}", turns=NO_SYSTEM),
    "moves system texts to the start": template("{{ " + SYSTEMS + " | join }}", turns=NO_SYSTEM),
    "keeps the last system text and knows no tools": template(
        "{{ " + SYSTEMS + "[-1] }}", "", NO_SYSTEM, call=""
    ),
    "shows calls but no tools": template(tools=""),
    "drops results": template(turns="messages if m.role != 'tool'"),
    "keeps the first call": template(calls="(m.tool_calls or [])[:1]"),
    "drops text beside calls": template(text="{{ m.content if not m.tool_calls }}"),
    "puts text after calls": template(text="", after="{{ m.content }}"),
    "drops reasoning": template(thought=""),
    "drops old reasoning": OLD_REASONING,
    "calls it thinking": template(thought="{{ m.thinking }}"),
    "cuts at the end of reasoning": template(text="{{ m.content.split('</think>')[-1] }}"),
    "drops nested descriptions": template(
        tools="{% for t in tools or [] %}{{ t.function.name }}{{ t.function.description }}{% endfor %}"
    ),
    "fails on a schema": template(
        tools="{{ tools | tojson }}{% for t in tools or [] %}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}{% endfor %}"
    ),
    "needs objects for arguments": template(call=CALL + "{{ '' if c.function.arguments.items() }}"),
    "appends to a list": template("{% set seen = [] %}", after="{% set _ = seen.append(m) %}"),
    "refuses system texts": refusing("m.role == 'system'"),
    "refuses a later system text": refusing("m.role == 'system' and not loop.first"),
    "refuses parallel calls": refusing("m.tool_calls and m.tool_calls | length > 1"),
    "needs roles to alternate": refusing("m.role != loop.cycle('user', 'assistant')"),
    "shows only the last message": "{{ messages[-1].content }}",
}
TOOLS = ToolConfig([Tool("f", "<TOOL>", {"type": "object", "properties": {"k": {"description": "<KEY>"}}})])
START = [Turn("system", "<SYSTEM>"), Turn("developer", "<DEVELOPER>"), Turn("user", "<USER>")]
CALLS = (Call("a", "f", '{"k": "<FIRST>"}'), Call("b", "f", '{"k": "<CUT>'))
LOOP = [
    Turn("assistant", "<TEXT>", None, "<WHY>", CALLS),
    Turn("tool", "<A>", call_id="a"),
    Turn("tool", "<B>", call_id="b"),
]
LATER = [Turn("assistant", "<BEFORE></think><AFTER>"), Turn("user", "<AGAIN>"), Turn("system", "<LATE>")]


def prompt(model, turns, tools=TOOLS):
    return model.text(Conversation(model.state, turns, tools))


@pytest.mark.parametrize("source", LOSSY.values(), ids=LOSSY)
def test_every_text_reaches_the_prompt_in_its_place(source):
    text = prompt(ChatModel(source), START + LOOP + LATER)
    ordered = ["SYSTEM", "DEVELOPER", "USER", "WHY", "TEXT", "FIRST", "BEFORE", "AFTER", "AGAIN", "LATE"]
    assert [word for word in (*ordered, "TOOL", "KEY", "CUT", "A", "B") if f"<{word}>" not in text] == []
    assert sorted(ordered, key=lambda word: text.index(f"<{word}>")) == ordered


def test_a_template_that_loses_nothing_gets_the_chat_as_it_is():
    text = prompt(ChatModel(template(tools="")), [*START, Turn("system", "<LATE>")], ToolConfig())
    assert text == "[system]<SYSTEM>[system]<DEVELOPER>[user]<USER>[system]<LATE>[assistant]"


def test_a_new_question_does_not_change_the_calls_before_it():
    model = ChatModel(OLD_REASONING)
    assert prompt(model, START + LOOP + LATER).startswith(prompt(model, START + LOOP))


def test_nor_does_it_where_the_model_was_told_not_to_reason():
    empty = "{% if loop.index > ns.user and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
    model, loop = ChatModel(template(LAST_USER, thought=empty)), [replace(LOOP[0], reasoning=None), *LOOP[1:]]
    assert prompt(model, START + loop + LATER).startswith(prompt(model, START + loop))
    assert "[assistant]<think>\n\n</think>\n\n<TEXT><tool_call>" in prompt(model, START + loop)


def test_an_enum_that_the_template_leaves_out_is_shown():
    tools = ToolConfig([Tool("f", "d", {"properties": {"unit": {"enum": ["kelvin"]}}})])
    assert "kelvin" in prompt(ChatModel(LOSSY["drops nested descriptions"]), START, tools)


def test_the_reasoning_of_an_earlier_answer_is_the_templates_to_drop():
    def shown(source, answer):
        return "<WHY>" in prompt(ChatModel(source), [*START, answer, Turn("user", "more")])

    answer = Turn("assistant", "yes", None, "<WHY>")
    assert (shown(OLD_REASONING, answer), shown(template(), answer)) == (False, True)
    for inline in ("<think><WHY></think>yes", "<WHY>\n</think>\n\nyes"):
        assert not shown(LOSSY["cuts at the end of reasoning"], Turn("assistant", inline))


def test_what_no_rewrite_can_save_is_refused_by_name():
    with pytest.raises(InvalidRequestError, match="drops message 0, whose role is system"):
        prompt(ChatModel("Hello"), START, ToolConfig())


def test_a_template_that_insists_on_alternation_gets_turns_and_no_transcript():
    turns = [*START, Turn("assistant", "a"), Turn("system", "s"), Turn("user", "u")]
    text = prompt(
        ChatModel(LOSSY["needs roles to alternate"].replace("{{ tools | tojson }}", "")), turns, ToolConfig()
    )
    assert text == "[user]<SYSTEM>\n\n<DEVELOPER>\n\n<USER>[assistant]a[user]s\n\nu[assistant]"


@pytest.mark.parametrize(
    ("source", "tokens", "response_template", "expected"),
    [
        ("<seed:think>{{ r }}</seed:think>", ["<think>", "</think>"], None, "<seed:think>"),
        ("", ["[THINK]", "[/THINK]"], None, "[THINK]"),
        ("<think></think>", [], {"fields": {"thinking": {"open": "<r>\n", "close": "</r>"}}}, "<r>"),
        ("", [], {"fields": {"thinking": {"open_pattern": "<r>", "close": "</r>"}}}, "<think>"),
    ],
)
def test_reasoning_markers_come_from_the_models_own_files(source, tokens, response_template, expected):
    assert detect_reasoning_format(source, tokens, response_template).start == expected


def test_options_override_both_formats():
    model = ChatModel(CHATML, tool_format="qwen-xml", reasoning_format="none")
    conversation = Conversation(model.state, START + LOOP, TOOLS)
    assert model.text(conversation).count("<tool_call>\n<function=") == 3
    assert model.parse(conversation, "<think>a</think>b").content == "<think>a</think>b"
    assert "<function=" not in prompt(
        ChatModel(FAMILIES["qwen-xml"].template, tool_format="built-in"), START + LOOP
    )
    with pytest.raises(StartupError, match="has its own"):
        ChatModel(FAMILIES["harmony"].template, reasoning_format="none")
