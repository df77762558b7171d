"""Mistral: a JSON list up to Nemo, and since then a name before each call's arguments."""

from dataclasses import replace

from petalgate_common.chat_formats.spec import ReasoningFormat, ToolFormat

REASONING = ReasoningFormat("mistral", "[THINK]", "[/THINK]")

MISTRAL = ToolFormat(
    "mistral",
    trigger="[TOOL_CALLS]",
    opening="[TOOL_CALLS] [",
    call_start='{"name": "$name", "arguments": ',
    call_end="}",
    separator=", ",
    closing="]",
    past_id="$id",
)
MISTRAL_ARGS = ToolFormat(
    "mistral-args", trigger="[TOOL_CALLS]", call_start="[TOOL_CALLS]$name[ARGS]", separator="", past_id="$id"
)
_CALL_ID = replace(
    MISTRAL_ARGS,
    name="mistral-call-id",
    call_start="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]",
    other_starts=(MISTRAL_ARGS.call_start,),
)
FORMATS = (MISTRAL, MISTRAL_ARGS, _CALL_ID)
