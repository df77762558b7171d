"""The requests of a soak, and what is compared between two runs of one."""

import json
import random
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple

import aiohttp

from petalgate.storage.keys import KeyUsage

_CITIES = ("Paris", "Lima", "Oslo", "Cairo", "Kyoto", "Quito", "Accra", "Perth")
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": list(_CITIES)},
        "days": {"type": "array", "items": {"enum": [1, 2, 3, 4, 5, 6, 7]}, "minItems": 5, "maxItems": 8},
        "note": {"type": "string", "maxLength": 40},
    },
    "required": ["city", "days", "note"],
    "additionalProperties": False,
}
_FUNCTION = {"name": "forecast", "description": "The weather.", "parameters": _SCHEMA, "strict": True}


class Case(NamedTuple):
    name: str
    body: dict[str, Any]

    @property
    def background(self) -> bool:
        return "input" in self.body


class Outcome(NamedTuple):
    text: str
    # Each call's name and arguments. Their ids are random.
    calls: tuple[tuple[str, str], ...]
    finish: str
    usage: KeyUsage


class Event(NamedTuple):
    # None for one that is not stored.
    id: int | None
    data: str


class BrokenStreamError(Exception):
    pass


def make_cases() -> Iterator[Case]:
    """Greedy and seeded ones, with prompts of up to some hundred tokens, so that faults hit prefills too."""
    draw = random.Random(0)
    for index in range(4):
        visits = " ".join(f"On day {day} I was in {draw.choice(_CITIES)}." for day in range(1 + 3 * index**2))
        options = {"seed": index, "temperature": index % 2, "stream": True}
        story, ask = f"{visits} Tell the story of my trip.", f"{visits} What will the weather be there?"

        def chat(text: str, **own: Any) -> dict[str, Any]:
            messages = [{"role": "user", "content": text}]
            return {"messages": messages, "max_tokens": 80, "stream_options": {"include_usage": True}, **own}

        def response(prompt: str, **own: Any) -> dict[str, Any]:
            return {"input": prompt, "max_output_tokens": 120, "background": True, **own}

        required = {"tool_choice": "required", "parallel_tool_calls": False}
        bodies = {
            "plain": chat(story, ignore_eos=True),
            "tool": chat(ask, tools=[{"type": "function", "function": _FUNCTION}], **required),
            "background": response(story, ignore_eos=True),
            "background-tool": response(ask, tools=[{"type": "function", **_FUNCTION}], **required),
            "background-schema": response(
                ask, text={"format": {"type": "json_schema", "name": "trip", "schema": _SCHEMA}}
            ),
        }
        yield from (Case(f"{kind}-{index}", body | options) for kind, body in bodies.items())


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[Event]:
    """As a browser does, it drops an event that the end of the connection cut short."""
    fields: dict[str, str] = {}
    async for line in response.content:
        if line.strip():
            name, _, value = line.decode(errors="replace").rstrip("\r\n").partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield Event(int(fields["id"]) if "id" in fields else None, fields["data"])
            fields = {}


def chat_outcome(events: Sequence[Event]) -> Outcome:
    chunks = [json.loads(event.data) for event in events if event.data != "[DONE]"]
    if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
        raise BrokenStreamError(errors[0])
    if not events or events[-1].data != "[DONE]":
        raise BrokenStreamError("it ended without [DONE]")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    calls: dict[int, tuple[str, str]] = {}
    for call in (call for choice in choices for call in choice["delta"].get("tool_calls") or ()):
        name, arguments = calls.get(call["index"], ("", ""))
        piece = call["function"]
        calls[call["index"]] = name + (piece.get("name") or ""), arguments + (piece.get("arguments") or "")
    usage = chunks[-1]["usage"]
    return Outcome(
        "".join(choice["delta"].get("content") or "" for choice in choices),
        tuple(calls.values()),
        " ".join(choice["finish_reason"] for choice in choices if choice["finish_reason"]),
        KeyUsage(1, usage["prompt_tokens"], usage["completion_tokens"]),
    )


def is_last(event: Event) -> bool:
    return json.loads(event.data)["type"] in ("response.completed", "response.incomplete", "response.failed")


def response_outcome(events: Sequence[Event]) -> Outcome:
    """Of a response's stored events. Raises unless each came once, and the deltas add up to the result."""
    parsed = [json.loads(event.data) for event in events]
    numbers = list(range(len(events)))
    if [event.id for event in events] != numbers or [each["sequence_number"] for each in parsed] != numbers:
        raise BrokenStreamError(f"its events had the ids {[event.id for event in events]}")
    body = parsed[-1]["response"]
    if body["status"] == "failed":
        raise BrokenStreamError(f"it failed: {body['error']}")
    text = "".join(part["text"] for item in body["output"] for part in item.get("content") or ())
    calls = tuple((item["name"], item["arguments"]) for item in body["output"] if "arguments" in item)
    for kind, whole in {"output_text": text, "function_call_arguments": "".join(c[1] for c in calls)}.items():
        streamed = "".join(each["delta"] for each in parsed if each["type"] == f"response.{kind}.delta")
        if streamed != whole:
            raise BrokenStreamError(f"its deltas add up to {streamed!r}, and it ended with {whole!r}")
    added = [each["item"]["id"] for each in parsed if each["type"] == "response.output_item.added"]
    if added != [item["id"] for item in body["output"]]:
        raise BrokenStreamError(f"it began the items {added}, and ended with {body['output']}")
    usage = KeyUsage(1, body["usage"]["input_tokens"], body["usage"]["output_tokens"])
    return Outcome(text, calls, body["status"], usage)
