"""Gemma 4."""

from petalgate_common.chat_formats.spec import QuotedArguments, ReasoningFormat, ToolFormat

FORMATS = (
    ToolFormat(
        "gemma4",
        trigger="<|tool_call>",
        call_start="<|tool_call>call:$name",
        arguments=QuotedArguments('<|"|>'),
        call_end="<tool_call|>",
        separator="",
        stop_tokens=("<|tool_response>",),
        reasoning=ReasoningFormat("gemma4", "<|channel>", "<channel|>", label="thought\n"),
    ),
)
