"""Builds a response object from a generation's deltas, and the stream events that announce each change."""

import copy
import time
from typing import Any

from pydantic_core import from_json

from petalgate.api.openai.responses.tools import CustomTool, Toolbox
from petalgate.api.reasoning import pack_reasoning
from petalgate.chat.conversation import Conversation
from petalgate.chat.parsing.reasoning_tokens import ReasoningTokens
from petalgate.chat.parsing.text_stream import OutputPart
from petalgate.chat.tools import CUSTOM_INPUT
from petalgate.json_values import Json
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.storage.responses import terminal_event, usage_object

# For each kind of output: the prefix of its item's id, and the item before anything is generated.
_ITEMS: dict[str, tuple[str, Json]] = {
    "content": ("msg", {"type": "message", "content": [], "role": "assistant"}),
    "reasoning": ("rs", {"type": "reasoning", "content": [], "summary": []}),
    "call": ("fc", {"type": "function_call", "arguments": ""}),
    "custom": ("ctc", {"type": "custom_tool_call", "input": ""}),
}
# The one content part of a text item. Its type also names its events.
_TEXTS: dict[str, Json] = {
    "content": {"type": "output_text", "text": "", "annotations": [], "logprobs": []},
    "reasoning": {"type": "reasoning_text", "text": ""},
}
_ARGUMENTS = "response.function_call_arguments"
_INPUT = "response.custom_tool_call_input"


class ResponseEventBuilder:
    """The Responses API's encoder. One `ResponseRun` calls it, and only the last output item is ever open."""

    def __init__(
        self,
        generation: Generation,
        conversation: Conversation,
        options: Json,
        toolbox: Toolbox | None = None,
        *,
        packs_reasoning: bool = False,
    ) -> None:
        self._generation = generation
        self._conversation = conversation
        self._parser = conversation.parser(generation)
        self._events: list[Json] = []
        self._item: Json | None = None
        self._item_kind = ""
        self._tools = toolbox.by_name if toolbox else {}
        self._packs_reasoning = packs_reasoning
        self._calls = 0
        # Of the open call to a custom tool.
        self._arguments = ""
        self._reasoning_tokens = ReasoningTokens(conversation.reasoning, conversation.model.markers)
        self._finish: str | None = None
        self.response: Json = {
            "id": generation.request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model,
            "status": "queued" if options["background"] else "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **options,
        }

    def created(self) -> list[Json]:
        return [{"type": "response.created", "response": copy.deepcopy(self.response)}]

    def started(self) -> list[Json]:
        self.response["status"] = "in_progress"
        return [{"type": "response.in_progress", "response": copy.deepcopy(self.response)}]

    def advance(self, delta: Delta) -> list[Json]:
        self._finish = delta.finish
        parts = self._parser.feed(delta.text, last=delta.finish is not None)
        self._reasoning_tokens.add(delta, parts)
        for part in parts:
            self._add(part)
        events, self._events = self._events, []
        return events

    def finished(self) -> list[Json]:
        if all(item["type"] == "reasoning" for item in self.response["output"]) and self._finish == "stop":
            self._open_item("content", "")
        if self._finish == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        return self.ended("completed" if self._finish == "stop" else "incomplete")

    def ended(self, status: str, error: str | None = None) -> list[Json]:
        self._close_item("completed" if status == "completed" else "incomplete")
        generation, reasoning_tokens = self._generation, self._reasoning_tokens.count
        self.response["usage"] = usage_object(
            generation.prompt_tokens, generation.completion_tokens, generation.cached_tokens, reasoning_tokens
        )
        return [*self._events, terminal_event(self.response, status, error)]

    def _add(self, part: OutputPart) -> None:
        if part.kind == "call" or (part.kind in _TEXTS and part.kind != self._item_kind):
            self._open_item(part.kind, part.text)
        assert self._item
        if part.kind == "arguments" and self._item_kind == "custom":
            self._arguments += part.text
            self._extend_input(_custom_input(self._arguments) or "")
        elif part.kind == "arguments":
            self._item["arguments"] += part.text
            self._emit(f"{_ARGUMENTS}.delta", delta=part.text)
        elif part.kind != "call":
            content = self._item["content"][0]
            content["text"] += part.text
            self._emit(f"response.{content['type']}.delta", content_index=0, delta=part.text, logprobs=[])

    def _extend_input(self, text: str) -> None:
        assert self._item
        if len(text) > len(self._item["input"]):
            self._emit(f"{_INPUT}.delta", delta=text[len(self._item["input"]) :])
            self._item["input"] = text

    def _open_item(self, kind: str, name: str) -> None:
        self._close_item("completed")
        index = len(self.response["output"])
        tool = self._tools.get(name) if kind == "call" else None
        kind = "custom" if tool and isinstance(tool.given, CustomTool) else kind
        prefix, empty = _ITEMS[kind]
        item_id = f"{prefix}_{self.response['id'].removeprefix('resp_')}_{index}"
        item: Json = {"status": "in_progress", "id": item_id, **copy.deepcopy(empty)}
        if kind not in _TEXTS:
            written, self._arguments = self._parser.written_ids[self._calls], ""
            self._calls += 1
            item |= {
                "call_id": self._conversation.call_id(self.response["id"], 0, index, written),
                "name": name,
            }
        if tool and tool.namespace:
            item |= {"name": tool.given.name, "namespace": tool.namespace}
        self._item, self._item_kind = item, kind
        self.response["output"].append(item)
        self._emit("response.output_item.added", item=copy.deepcopy(item))
        if kind in _TEXTS:
            item["content"].append(dict(_TEXTS[kind]))
            self._emit("response.content_part.added", content_index=0, part=_TEXTS[kind])

    def _close_item(self, status: str) -> None:
        if not (item := self._item):
            return
        item["status"] = status
        if self._item_kind == "call":
            self._emit(f"{_ARGUMENTS}.done", name=item["name"], arguments=item["arguments"])
        elif self._item_kind == "custom":
            if _custom_input(self._arguments) is None:
                self._extend_input(self._arguments)
            self._emit(f"{_INPUT}.done", input=item["input"])
        else:
            part = item["content"][0]
            if self._item_kind == "reasoning" and self._packs_reasoning:
                item["encrypted_content"] = pack_reasoning(part["text"])
            self._emit(f"response.{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            self._emit("response.content_part.done", content_index=0, part=part)
        self._emit("response.output_item.done", item=item)
        self._item, self._item_kind = None, ""

    def _emit(self, kind: str, **fields: Any) -> None:
        assert self._item
        index = len(self.response["output"]) - 1
        item_id = {} if "item" in fields else {"item_id": self._item["id"]}
        self._events.append({"type": kind, "output_index": index, **item_id, **fields})


def _custom_input(arguments: str) -> str | None:
    """The input so far. None if the arguments are not, or not yet, of the form that the model was asked for."""
    try:
        value = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return None
    text = value.get(CUSTOM_INPUT) if isinstance(value, dict) else None
    return text if isinstance(text, str) else None


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]
