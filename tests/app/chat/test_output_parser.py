import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.chat.parsing.output_parser import OutputParser
from petalgate_common.chat_formats.registry import TOOL_FORMATS

HERMES, LLAMA, MISTRAL, ARGS = map(TOOL_FORMATS.get, ("hermes", "llama3", "mistral", "mistral-args"))
CALL = '{"name": "f", "arguments": {"a": "}\\"{\\\\"}}'
F = [("call", "f"), ("arguments", '{"a": "}\\"{\\\\"}')]


def parse(pieces, call_format=None, reasoning="possible"):
    parser, joined = OutputParser(reasoning, call_format, {"f", "g"}), []
    for index, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, last=index == len(pieces) - 1):
            before = joined.pop()[1] if joined and joined[-1][0] == kind != "call" else ""
            joined.append((kind, before + text))
    return joined


@pytest.mark.parametrize(
    ("text", "call_format", "expected"),
    [
        (" plain <tool_call> ", None, [("content", " plain <tool_call> ")]),
        ("<think>\nhm\n</think>\n\nyes", None, [("reasoning", "hm"), ("content", "yes")]),
        ("<think>cut </thi", None, [("reasoning", "cut </thi")]),
        ("a <think>b</think>", None, [("content", "a <think>b</think>")]),
        ("<thin", None, [("content", "<thin")]),
        (" a < b \n", HERMES, [("content", " a < b \n")]),
        (
            f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n",
            HERMES,
            [("content", "Sure."), *F, *F],
        ),
        (f"<think>x</think>\n<tool_call>{CALL}", HERMES, [("reasoning", "x"), *F]),
        (
            '<tool_call>{"arguments": {"é": 1}, "name": "g"}</tool_call>',
            HERMES,
            [("call", "g"), ("arguments", '{"é": 1}')],
        ),
        ('<tool_call>{"name": "g"}</tool_call>', HERMES, [("call", "g"), ("arguments", "{}")]),
        ("a <tool_call> b</tool_call>", HERMES, [("content", "a <tool_call> b</tool_call>")]),
        (f'<tool_call>{CALL[:-1]}, "why": 1}}</tool_call>', HERMES, [*F, ("content", ', "why": 1}')]),
        (f"<tool_call>{CALL[:-1]}\n</tool_call>done", HERMES, [*F, ("content", "done")]),
        ('<tool_call>{"name": "f", "arguments": {"a', HERMES, [("call", "f"), ("arguments", '{"a')]),
        (CALL.replace("arguments", "parameters"), LLAMA, F),
        (' {"name": "Ada", "age": 36}', LLAMA, [("content", ' {"name": "Ada", "age": 36}')]),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", MISTRAL, F + F),
        (
            "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{}",
            ARGS,
            [("call", "f"), ("arguments", "{}"), ("call", "g"), ("arguments", "{}")],
        ),
    ],
)
def test_whole_and_character_by_character(text, call_format, expected):
    assert parse([text], call_format) == parse([*text, ""], call_format) == expected


def test_a_prompt_may_open_the_reasoning():
    assert parse(["hm</think>yes"], reasoning="open") == [("reasoning", "hm"), ("content", "yes")]


def test_arguments_come_out_before_the_call_is_complete():
    parser = OutputParser("no", HERMES, {"f"})
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a') == [("call", "f"), ("arguments", '{"a')]


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "f[ARGS]",
    CALL,
    '{"name": "g"}',
]
FRAGMENTS += ['{"name": "f", "parameters": ', '{"name": "x", "arguments": {}}', *'{}[]",;\\< \nx']


@settings(max_examples=500)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    cuts=st.lists(st.integers(0, 200), max_size=30),
    call_format=st.sampled_from([None, HERMES, LLAMA, MISTRAL, ARGS]),
    reasoning=st.sampled_from(["open", "possible", "no"]),
)
def test_however_the_text_is_split_the_parts_are_the_same(fragments, cuts, call_format, reasoning):
    text = "".join(fragments)
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), 10**4])]
    assert (
        parse(pieces, call_format, reasoning)
        == parse([*text, ""], call_format, reasoning)
        == parse([text], call_format, reasoning)
    )


@given(
    st.dictionaries(
        st.text(),
        st.recursive(
            st.text() | st.integers(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=4
        ),
    )
)
def test_any_arguments_come_through_whole(arguments):
    text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>done"
    call, (_, found), content = parse([*text], HERMES)
    assert (call, json.loads(found), content) == (("call", "f"), arguments, ("content", "done"))


def test_without_parallel_calls_a_second_stays_text():
    parts = OutputParser("no", LLAMA, {"f"}, parallel=False).feed(f"{CALL} {CALL}", last=True)
    assert parts == [*F, ("content", CALL)]


def test_an_answer_that_happens_to_name_a_tool_is_no_call():
    assert parse(['{"name": "f", "age": 3}'], LLAMA) == [("content", '{"name": "f", "age": 3}')]
