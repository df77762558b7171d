"""Finds what a template drops of a chat: each text gets numbered marks, which the prompt must then show."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from petalgate_common.chat_formats.rewrites import first_turn, with_function
from petalgate_common.chat_formats.spec import Chat, Json, ReasoningFormat

# Set in a message whose reasoning must reach the prompt. No template sees it.
KEEPS_REASONING = "_keeps_reasoning"

# Digits, which no change of case and no escaping alters.
_NONCE = str(10**17 + secrets.randbelow(10**17))
_MARK = re.compile(f"{_NONCE}([0-9]{{7}})")


class Damage(NamedTuple):
    """Ordered from the least to the worst."""

    refused: bool = False
    lost: int = 0
    misplaced: int = 0


def flag_reasoning(messages: list[Json]) -> list[Json]:
    """Reasoning must be kept before a call, and since the user last spoke. Elsewhere the template decides."""
    last = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    return [
        {**message, KEEPS_REASONING: True} if index > last or message.get("tool_calls") else message
        for index, message in enumerate(messages)
    ]


class Marks:
    """Makes marked copies of chats and tools, and knows what each mark stands for."""

    def __init__(self) -> None:
        self._places: list[str] = []
        # The marks that must come in this order.
        self._ordered: list[int] = []

    def chat(self, chat: Chat, reasoning: ReasoningFormat) -> Chat:
        start = first_turn(chat.messages)
        messages = [
            self._message(m, index, index >= start, reasoning) for index, m in enumerate(chat.messages)
        ]
        tools = [
            with_function(tool, name=tool["function"]["name"] + self._mark("a tool")) for tool in chat.tools
        ]
        return replace(chat, messages=messages, tools=tools)

    def descriptions(self, value: Any) -> Any:
        """A copy of a tool with a mark in each description."""
        if isinstance(value, list):
            return list(map(self.descriptions, value))
        if not isinstance(value, dict):
            return value
        copy = {key: self.descriptions(item) for key, item in value.items()}
        if isinstance(text := copy.get("description"), str) and text:
            copy["description"] += self._mark("a description")
        return copy

    def lost(self, prompt: str) -> list[str]:
        found = set(map(int, _MARK.findall(prompt)))
        return [place for index, place in enumerate(self._places) if index not in found]

    def damage(self, prompt: str) -> Damage:
        first = {int(match[1]): match.start() for match in reversed(list(_MARK.finditer(prompt)))}
        positions = [first[index] for index in self._ordered if index in first]
        lost = sum(index not in first for index in range(len(self._places)))
        return Damage(False, lost, sum(a > b for a, b in pairwise(positions)))

    def _message(self, given: Json, index: int, is_turn: bool, reasoning: ReasoningFormat) -> Json:
        message, place = dict(given), f"message {index}, whose role is {given.get('role')!s:.20}"
        if message.get("reasoning_content") and message.get(KEEPS_REASONING):
            message["reasoning_content"] = (
                f"{message['reasoning_content']}{self._mark(f'the reasoning of {place}')}"
            )
        if isinstance(text := message.get("content"), str) and text.strip():
            inline = _inline_reasoning(text, reasoning) if message.get("role") == "assistant" else ""
            ordered = is_turn and message.get("role") != "tool"
            marked = self._mark(place, ordered=ordered) + text[len(inline) :] + self._mark(place)
            message["content"] = inline + marked
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._call(c, f"a call of {place}", not i) for i, c in enumerate(calls)]
        return message

    def _call(self, given: Json, place: str, ordered: bool) -> Json:
        call = with_function(given, name=given["function"]["name"] + self._mark(place, ordered=ordered))
        if isinstance(arguments := call["function"].get("arguments"), dict):
            call["function"]["arguments"] = {**arguments, self._mark(place): self._mark(place)}
        elif isinstance(arguments, str):
            call["function"]["arguments"] = arguments + self._mark(place)
        return call

    def _mark(self, place: str, *, ordered: bool = False) -> str:
        if ordered:
            self._ordered.append(len(self._places))
        self._places.append(place)
        return f"{_NONCE}{len(self._places) - 1:07}"


def _inline_reasoning(text: str, reasoning: ReasoningFormat) -> str:
    """Reasoning that the client left at the start of a text is the template's to keep or drop.

    Its opening marker may have been in the prompt. Then only a line break tells its end from a mention of it.
    """
    before, end, after = text.partition(reasoning.end) if reasoning.end else ("", "", "")
    opened = before.lstrip().startswith(reasoning.start) or before.endswith("\n") or after.startswith("\n")
    return before + end if end and opened else ""


def schema_words(schema: Any) -> Iterator[str]:
    """The names of properties and the values of enums, which a model must be shown."""
    if isinstance(schema, dict):
        for key in ("properties", "enum"):
            words = schema[key] if isinstance(schema.get(key), dict | list) else ()
            yield from (str(word) for word in words if type(word) in (str, int))
    for item in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from schema_words(item)
