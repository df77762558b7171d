"""Kimi: JSON in K2, and tags in K3, which also puts its reasoning and its answer in them."""

from petalgate_common.chat_formats.spec import ReasoningFormat, TaggedArguments, ToolFormat

_K2 = ToolFormat(
    "kimi-k2",
    trigger="<|tool_calls_section_begin|>",
    opening="<|tool_calls_section_begin|>",
    call_start="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    separator="",
    closing="<|tool_calls_section_end|>",
    past_id="functions.$name:$index",
)
_K3 = ToolFormat(
    "kimi-k3",
    trigger="<|open|>tools<|sep|>",
    opening="<|open|>tools<|sep|>",
    call_start='<|open|>call tool="$name" index="$index"<|sep|>',
    arguments=TaggedArguments(
        '<|open|>argument key="$key" type="$type"<|sep|>',
        "<|close|>argument<|sep|>",
        after="",
        types={name: name for name in ("null", "boolean", "number", "string", "array", "object")},
    ),
    call_end="<|close|>call<|sep|>",
    separator="",
    closing="<|close|>tools<|sep|>",
    stop_tokens=("<|end_of_msg|>",),
    reasoning=ReasoningFormat(
        "kimi-k3",
        start="<|open|>think<|sep|>",
        end="<|close|>think<|sep|>",
        answer_start="<|open|>response<|sep|>",
        answer_end="<|close|>response<|sep|>",
        reply_end="<|close|>message<|sep|>",
    ),
)
FORMATS = (_K2, _K3)
