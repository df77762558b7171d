"""A JSON object in tags: Hermes, Qwen 2.5 and 3, Granite 4 and many others."""

from petalgate_common.chat_formats.spec import ToolFormat

HERMES = ToolFormat(
    "hermes",
    trigger="<tool_call>",
    call_start='<tool_call>\n{"name": "$name", "arguments": ',
    call_end="}\n</tool_call>",
)
_NEMOTRON = ToolFormat(
    "nemotron",
    trigger="<TOOLCALL>",
    opening="<TOOLCALL>[",
    call_start='{"name": "$name", "arguments": ',
    call_end="}",
    separator=", ",
    closing="]</TOOLCALL>",
)
FORMATS = (HERMES, _NEMOTRON)
