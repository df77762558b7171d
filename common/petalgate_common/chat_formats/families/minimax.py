"""MiniMax: lines of JSON in M1, tags in M2, and nested tags in M3."""

from petalgate_common.chat_formats.spec import TaggedArguments, ToolFormat

_M1 = ToolFormat(
    "minimax-m1",
    trigger="<tool_calls>",
    opening="<tool_calls>\n",
    call_start='{"name": "$name", "arguments": ',
    call_end="}",
    closing="\n</tool_calls>",
)
_M2 = ToolFormat(
    "minimax-m2",
    trigger="<minimax:tool_call>",
    opening="<minimax:tool_call>\n",
    call_start='<invoke name="$name">\n',
    arguments=TaggedArguments('<parameter name="$key">', "</parameter>"),
    call_end="</invoke>",
    closing="\n</minimax:tool_call>",
)
# A token that comes before each tag.
_PREFIX = "]<]minimax[>["
_M3 = ToolFormat(
    "minimax-m3",
    trigger=f"{_PREFIX}<tool_call>",
    opening=f"{_PREFIX}<tool_call>\n",
    call_start=f'{_PREFIX}<invoke name="$name">',
    arguments=TaggedArguments(f"{_PREFIX}<$key>", f"{_PREFIX}</$key>", after="", item_key="item"),
    call_end=f"{_PREFIX}</invoke>",
    closing=f"\n{_PREFIX}</tool_call>",
)
FORMATS = (_M1, _M2, _M3)
