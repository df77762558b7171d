"""gpt-oss's Harmony: each message of a reply names its channel, and a call names its recipient."""

import re
import secrets
from dataclasses import replace

from petalgate_common.chat_formats.rewrites import first_turn, functions_of, text_of
from petalgate_common.chat_formats.spec import Chat, Json, JsonArguments, ReasoningFormat, ToolFormat
from petalgate_common.chat_formats.writing import write_calls

MESSAGE_BODY, MESSAGE_END = "<|message|>", "<|end|>"
_ASSISTANT = "<|start|>assistant"
_RAW = secrets.token_hex(12)
_AROUND_RAW = re.compile(rf"(<\|start\|>user<\|message\|>)?{_RAW}\(|\){_RAW}(<\|end\|>)?")


def _write_turns(chat: Chat) -> Chat:
    """Writes calls, results and later system texts, and passes them through the template as a user's text.

    The template spells a call otherwise than the model, keeps one call of a turn, and drops the text beside it.
    """
    start = first_turn(chat.messages)
    later = [
        {"role": "user", "content": f"{_RAW}({text}){_RAW}"} if (text := _write_turn(message)) else message
        for message in chat.messages[start:]
    ]
    edits = (*chat.edits, lambda prompt: _AROUND_RAW.sub("", prompt))
    return replace(chat, messages=chat.messages[:start] + later, edits=edits)


def _write_turn(message: Json) -> str:
    text, functions = text_of(message), functions_of(message)
    if message.get("role") == "system":
        return f"<|start|>developer<|message|>{text}<|end|>"
    if message.get("role") == "tool":
        name = message.get("name", "unknown")
        return f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{text}<|end|>"
    if not functions:
        return ""
    bodies = {"analysis": message.get("reasoning_content"), "commentary": text}
    parts = [f"<|channel|>{channel}<|message|>{body}<|end|>" for channel, body in bodies.items() if body]
    parts += [write_calls(_HARMONY, [function]) + "<|call|>" for function in functions]
    return "".join(_ASSISTANT + part for part in parts)


_HARMONY = ToolFormat(
    "harmony",
    trigger=" to=functions.",
    call_start="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
    other_starts=(
        "<|channel|>commentary to=functions.$name<|message|>",
        " to=functions.$name<|channel|>commentary json<|message|>",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
    ),
    arguments=JsonArguments(compact=True),
    separator=None,
    stop_tokens=("<|call|>", "<|return|>"),
    reasoning=ReasoningFormat(
        "harmony",
        start="<|channel|>analysis<|message|>",
        end=MESSAGE_END + _ASSISTANT,
        answer_start="<|channel|>final<|message|>",
        channels=True,
    ),
    signature="to=functions.$name",
    rewrite=_write_turns,
)
FORMATS = (_HARMONY,)
