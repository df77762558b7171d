"""Finds how a model writes tool calls and reasoning, by rendering a short chat with its template."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from petalgate_common.chat_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from petalgate_common.chat_formats.rewrites import with_function
from petalgate_common.chat_formats.spec import THINK, Chat, Json, ReasoningFormat, ToolFormat
from petalgate_common.chat_formats.writing import fill, write_arguments
from petalgate_worker.tokenization.rendering import Render

PROBE_TEXT, PROBE_REASONING = "probe_text", "probe_reasoning"
_CALL = {"name": "probe_call", "arguments": {"k": "v"}}
_TOOL = {"name": "probe_tool", "description": "d", "parameters": {"type": "object", "properties": {}}}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINKING_TAG = re.compile(r"</([\w:|]*think[\w:|]*)>", re.IGNORECASE)


@dataclass(frozen=True)
class MessageStyle:
    """The form in which a template takes an assistant's turn."""

    arguments_as_json: bool = False
    # It shows calls only in a turn whose content is None.
    null_content: bool = False
    reasoning_key: str = _REASONING_KEYS[0]

    def apply(self, chat: Chat) -> Chat:
        return replace(chat, messages=list(map(self._message, chat.messages)))

    def _message(self, given: Json) -> Json:
        message = {self.reasoning_key if k == _REASONING_KEYS[0] else k: v for k, v in given.items()}
        if message.get("tool_calls") and self.null_content:
            message["content"] = message.get("content") or None
        if message.get("tool_calls") and self.arguments_as_json:
            message["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
        return message


def _with_json_arguments(call: Json) -> Json:
    if not isinstance(arguments := call["function"].get("arguments", {}), str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return with_function(call, arguments=arguments)


def probe(
    render: Render, style: MessageStyle, text: str = "", reasoning: str = "", *, asks_again: bool = False
) -> str:
    """The prompt after one call and its result. Empty if the template refuses them."""
    turn = {"role": "assistant", "content": text, **({"reasoning_content": reasoning} if reasoning else {})}
    messages: list[Json] = [
        {"role": "user", "content": "q"},
        {**turn, "tool_calls": [{"id": "a" * 9, "type": "function", "function": _CALL}]},
        {"role": "tool", "tool_call_id": "a" * 9, "name": _CALL["name"], "content": "r"},
        *[{"role": "assistant", "content": "a"}, {"role": "user", "content": "q"}] * asks_again,
    ]
    chat = style.apply(Chat(messages, [{"type": "function", "function": _TOOL}]))
    with contextlib.suppress(Exception):
        return render(chat, {"enable_thinking": True})
    return ""


def shows_tools(render: Render, style: MessageStyle) -> bool:
    return str(_TOOL["name"]) in probe(render, style)


def detect_tool_format(render: Render) -> tuple[ToolFormat | None, MessageStyle]:
    found, style = None, MessageStyle()
    for tried in (MessageStyle(a, b) for a, b in product((False, True), repeat=2)):
        text = "".join(probe(render, tried).split())
        if found := next((each for each in TOOL_FORMATS.values() if _call_pattern(each).search(text)), None):
            style = tried
            break
    keyed = (replace(style, reasoning_key=key) for key in _REASONING_KEYS)
    return found, next((s for s in keyed if PROBE_REASONING in probe(render, s, "", PROBE_REASONING)), style)


def _call_pattern(tool_format: ToolFormat) -> re.Pattern[str]:
    """Matches the probe's call up to the end of its arguments, in a text without white space."""
    written = tool_format.opening + tool_format.call_start + write_arguments(tool_format, _CALL["arguments"])
    pieces = re.split(r"\$(?:index|id)", fill(tool_format.signature or written, name=_CALL["name"]))
    return re.compile(r"\w+".join(re.escape("".join(piece.split())) for piece in pieces))


def detect_reasoning_format(source: str, tokens: Collection[str], response_template: Any) -> ReasoningFormat:
    """`source` is the template and what it rendered. `response_template` is transformers', if the model has one."""
    known = {(each.start, each.end): each for each in REASONING_FORMATS.values()}
    for markers in _candidates(source, tokens, response_template):
        return known.get(markers) or ReasoningFormat("", *markers)
    return THINK


def _candidates(source: str, tokens: Collection[str], response_template: Any) -> Iterator[tuple[str, str]]:
    fields = response_template.get("fields", {}) if isinstance(response_template, dict) else {}
    for field in filter(None, map(fields.get, _REASONING_KEYS)):
        if all(isinstance(field.get(key), str) and field[key].strip() for key in ("open", "close")):
            yield field["open"].strip(), field["close"].strip()
    for text in (source, " ".join(tokens)):
        tags = [(f"<{name}>", f"</{name}>") for name in _THINKING_TAG.findall(text)]
        listed = [(each.start, each.end) for each in REASONING_FORMATS.values() if each.start]
        yield from (pair for pair in listed + tags if all(marker in text for marker in pair))
