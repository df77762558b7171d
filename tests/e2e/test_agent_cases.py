"""What agents and editors ask for, on each route that has it, through a real worker."""

import json

import jsonschema
import pytest

from tests.support.chat_templates import FAMILIES
from tests.support.models import reference
from tests.support.schemas import SMALL
from tests.support.sdk_types import checked

CONTEXT_LENGTH = 1024
FILL_IN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"]
HI = [{"role": "user", "content": "hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "Mercury, Venus,"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
YES = {"const": "yes"}


@pytest.fixture(scope="module")
def coder(zoo):
    template, markers = FAMILIES["qwen-xml"]
    tokenizer = {"chat_template": template, "markers": markers, "special_markers": FILL_IN}
    return zoo.get("coder", tokenizer=tokenizer, max_position_embeddings=CONTEXT_LENGTH, num_hidden_layers=2)


@pytest.fixture(scope="module")
def swarm(module_launch, coder):
    return module_launch.up(model=coder, workers=1, nodes=0)


def post(swarm, path, **body):
    return swarm.http.post(f"/v1/{path}", json=body)


def test_a_limit_beyond_the_context_length_ends_there(swarm):
    long = [{"role": "user", "content": "x" * 980}]
    asked = {"messages": long, "max_tokens": 32000, "ignore_eos": True}
    chat, message = (
        checked(post(swarm, "chat/completions", **asked)),
        checked(post(swarm, "messages", **asked)),
    )
    response = checked(post(swarm, "responses", input=long, max_output_tokens=32000, ignore_eos=True))
    assert (chat["choices"][0]["finish_reason"], response["status"]) == ("length", "incomplete")
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert chat["usage"]["total_tokens"] == response["usage"]["total_tokens"] == CONTEXT_LENGTH
    both = swarm.complete(prompt=[[5] * 1020, [5]], max_tokens=10, ignore_eos=True)
    assert both["usage"]["completion_tokens"] == 4 + 10
    for path in ("chat/completions", "messages"):
        refused = post(swarm, path, messages=[{"role": "user", "content": "x" * 1100}], max_tokens=1)
        assert (refused.status_code, "prompt is too long" in refused.json()["error"]["message"]) == (
            400,
            True,
        )


def test_a_last_turn_is_continued_as_transformers_does(swarm, coder):
    plain = reference(coder)
    ids = plain.tokenizer.apply_chat_template(BEGUN, continue_final_message=True, return_dict=False)
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert swarm.http.post("/tokenize", json={"messages": BEGUN, **flags}).json()["tokens"] == ids
    expected = plain.text(plain.greedy(ids, 8))
    assert swarm.text(messages=BEGUN, **flags, **GREEDY) == expected
    assert checked(post(swarm, "messages", messages=BEGUN, **GREEDY))["content"][0]["text"] == expected


def test_a_suffix_is_filled_in(swarm, coder, tiny_swarm):
    plain = reference(coder)
    ids = plain.tokenizer.encode("<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>")
    assert swarm.text(prompt="def f(", suffix="):", **GREEDY) == plain.text(plain.greedy(ids, 8))
    end = plain.tokenizer.convert_tokens_to_ids("<|endoftext|>")
    ended = swarm.complete(prompt="a", suffix="<|fim_middle|>", logit_bias={end: 100})
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["prompt_tokens"] > 10) == ("stop", True)
    for gateway, extra, words in ((tiny_swarm, {}, "fill-in-the-middle"), (swarm, {"echo": True}, "echo")):
        assert words in gateway.post(prompt="a", suffix="b", **extra).json()["error"]["message"]


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"ebnf": 'root ::= "yes"', "grammar": ""}, "yes"),
        ({"regex": "yes"}, "yes"),
        ({"json_schema": YES}, '"yes"'),
        ({"json_schema": json.dumps(YES)}, '"yes"'),
        ({"guided_json": json.dumps(YES)}, '"yes"'),
        ({"structured_outputs": {"json": json.dumps(YES)}}, '"yes"'),
        ({"response_format": {"type": "json_object", "schema": YES}}, '"yes"'),
        ({"response_format": {"type": "json_schema", "schema": YES}}, '"yes"'),
        ({"response_format": {"type": "json_object"}, "json_schema": YES, "guided_json": YES}, '"yes"'),
        ({"structural_tag": "{}"}, None),
        ({"grammar_lazy": True}, None),
        ({"stop_regex": "a"}, None),
        ({"guided_whitespace_pattern": " "}, None),
    ],
)
def test_another_servers_constraint_is_obeyed_or_refused_by_name(swarm, coder, option, expected):
    unthinking = {"logit_bias": {reference(coder).tokenizer.convert_tokens_to_ids("<think>"): -100}}
    for body in ({"messages": HI}, {"prompt": "a"}) if expected else ():
        assert swarm.text(**body, **option, **unthinking) == expected
    for path in ("responses", "messages", *["chat/completions", "completions"] * (not expected)):
        assert (
            post(
                swarm, path, input="a", prompt=None if path == "responses" else "a", messages=HI, **option
            ).json()["error"]["param"]
            in option
        )


def test_each_api_gets_a_call_in_the_models_own_format(swarm, coder):
    schema = {
        **SMALL,
        "properties": {
            "city": {"enum": [" a\n"]},
            "odd": {"type": "null", "propertyNames": {"type": "string"}},
        },
    }
    function = {"name": "f", "parameters": schema}
    shared = {"seed": 0, "logit_bias": {reference(coder).tokenizer.convert_tokens_to_ids("<think>"): -100}}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, **shared}
    chat = checked(
        post(swarm, "chat/completions", messages=HI, tools=[{"function": function}], logprobs=True, **forced)
    )
    response = checked(post(swarm, "responses", input=HI, tools=[{"type": "function", **function}], **forced))
    tools, choice = [{"name": "f", "input_schema": schema}], {"type": "tool", "name": "f"}
    message = checked(post(swarm, "messages", messages=HI, tools=tools, tool_choice=choice, **shared))
    assert "<function=f>" in "".join(entry["token"] for entry in chat["choices"][0]["logprobs"]["content"])
    texts = (
        chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"],
        response["output"][0]["arguments"],
    )
    for arguments in (*map(json.loads, texts), message["content"][0]["input"]):
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("strict", [False, True])
def test_only_strict_refuses_what_cannot_be_enforced(swarm, strict):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    named = {"name": "f", "strict": strict}
    function, form = {**named, "parameters": schema}, {**named, "schema": schema}
    for path, body in (
        ("chat/completions", {"messages": HI, "tools": [{"function": function}], "tool_choice": "required"}),
        ("completions", {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": form}}),
        ("messages", {"messages": HI, "tools": [{**named, "input_schema": schema}]}),
        ("responses", {"input": "a", "tools": [{"type": "function", **function}]}),
        ("responses", {"input": "a", "text": {"format": {"type": "json_schema", **form}}}),
    ):
        response = post(
            swarm, path, **body, **{"max_output_tokens" if path == "responses" else "max_tokens": 2}
        )
        assert (response.status_code, "cannot enforce uniqueItems" in response.text) == (
            400 if strict else 200,
            strict,
        )


def test_the_stop_sequence_that_ended_a_message_is_named(swarm):
    whole = checked(post(swarm, "messages", messages=HI, **{**GREEDY, "max_tokens": 40}))["content"][-1][
        "text"
    ]
    stop = next(character for character in whole[1:] if character.isalnum() and character != whole[0])
    cut = checked(
        post(swarm, "messages", messages=HI, stop_sequences=["never", stop], **{**GREEDY, "max_tokens": 40})
    )
    assert (cut["stop_sequence"], cut["content"][-1]["text"]) == (stop, whole.partition(stop)[0])


def test_a_formats_own_markers_show_only_to_the_parser_of_a_chat(launch, zoo):
    template, markers = FAMILIES["gemma4"]
    folder = zoo.get("gemma-markers", tokenizer={"chat_template": template, "special_markers": markers})
    swarm = launch.up(model=folder, workers=1, nodes=0)
    opening = reference(folder).tokenizer.convert_tokens_to_ids("<|channel>")
    assert swarm.text(prompt="a", logit_bias={opening: 100}, max_tokens=2) == ""
    message = swarm.complete(messages=HI, logit_bias={opening: 100}, max_tokens=2)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("<|channel>", "")
