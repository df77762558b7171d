"""Llama 3 and 4: a bare JSON object, or one in a function's tag."""

from petalgate_common.chat_formats.spec import ToolFormat

_FUNCTION_TAG = ToolFormat(
    "llama3-function",
    trigger="<function=",
    call_start="<function=$name>",
    call_end="</function>",
    separator="",
)
LLAMA3 = ToolFormat(
    "llama3",
    trigger="",
    call_start='{"name": "$name", "parameters": ',
    call_end="}",
    separator=None,
    stop_tokens=("<|eom_id|>",),
)
FORMATS = (_FUNCTION_TAG, LLAMA3)
