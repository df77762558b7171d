"""Builds a response object, and the events that tell each change to it."""

import copy
import time
from collections.abc import Iterable
from typing import Any

from petalgate.api.dialogue.conversation import Dialogue
from petalgate.api.dialogue.parser import Part
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta

Json = dict[str, Any]

# For each kind of text: its item's type, its id's prefix, and its part's type, which also names its events.
_TEXTS = {"content": ("message", "msg", "output_text"), "reasoning": ("reasoning", "rs", "reasoning_text")}
_ARGUMENTS = "response.function_call_arguments"


class Narrator:
    def __init__(self, generation: Generation, dialogue: Dialogue, options: Json) -> None:
        self._generation = generation
        self._dialogue = dialogue
        self._parser = dialogue.parser(generation)
        self._events: list[Json] = []
        self._open: Json | None = None
        self._open_kind = ""
        self._reasoning_tokens = 0
        self._reasoned = False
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
        thinking = not self._reasoned and len(self.response["output"]) <= 1
        for part in self._parser.feed(delta.text, last=delta.finish is not None):
            self._add(part)
        # Exact where </think> is a token; else to within the delta in which the reasoning ends.
        if self.response["output"] and self.response["output"][0]["type"] == "reasoning" and thinking:
            end = self._dialogue.model.markers.get("</think>")
            after = delta.token_ids[delta.token_ids.index(end) + 1 :] if end in delta.token_ids else []
            self._reasoning_tokens = self._generation.completion_tokens - len(after)
            self._reasoned = end in delta.token_ids
        events, self._events = self._events, []
        return events

    def finished(self) -> list[Json]:
        if all(item["type"] == "reasoning" for item in self.response["output"]) and self._finish == "stop":
            self._begin("content", "")
        if self._finish == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        return self.ended("completed" if self._finish == "stop" else "incomplete")

    def ended(self, status: str, error: str | None = None) -> list[Json]:
        self._close("completed" if status == "completed" else "incomplete")
        prompt, output = self._generation.prompt_tokens, self._generation.completion_tokens
        self.response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._generation.cached_tokens},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + output,
        }
        return [*self._events, last_event(self.response, status, error)]

    def _add(self, part: Part) -> None:
        if part.kind == "call" or (part.kind in _TEXTS and part.kind != self._open_kind):
            self._begin(part.kind, part.text)
        assert self._open
        if part.kind == "arguments":
            self._open["arguments"] += part.text
            self._tell(f"{_ARGUMENTS}.delta", delta=part.text)
        elif part.kind != "call":
            content = self._open["content"][0]
            content["text"] += part.text
            self._tell(f"response.{content['type']}.delta", content_index=0, delta=part.text, logprobs=[])

    def _begin(self, kind: str, name: str) -> None:
        self._close("completed")
        index = len(self.response["output"])
        suffix = f"{self.response['id'].removeprefix('resp_')}_{index}"
        item: Json = {"status": "in_progress"}
        if kind == "call":
            call_id = self._dialogue.call_id(self.response["id"], 0, index)
            item |= {
                "id": f"fc_{suffix}",
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": "",
            }
        else:
            item_type, prefix, part_type = _TEXTS[kind]
            item |= {"id": f"{prefix}_{suffix}", "type": item_type, "content": []}
            if kind == "content":
                item["role"] = "assistant"
            else:
                item["summary"] = []
        self._open, self._open_kind = item, kind
        self.response["output"].append(item)
        self._tell("response.output_item.added", item=copy.deepcopy(item))
        if kind != "call":
            part: Json = {
                "type": part_type,
                "text": "",
                **({"annotations": [], "logprobs": []} if kind == "content" else {}),
            }
            item["content"].append(part)
            self._tell("response.content_part.added", content_index=0, part=dict(part))

    def _close(self, status: str) -> None:
        if not (item := self._open):
            return
        item["status"] = status
        if self._open_kind == "call":
            self._tell(f"{_ARGUMENTS}.done", name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            self._tell(f"response.{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            self._tell("response.content_part.done", content_index=0, part=part)
        self._tell("response.output_item.done", item=item)
        self._open, self._open_kind = None, ""

    def _tell(self, kind: str, **fields: Any) -> None:
        assert self._open
        owner = {} if "item" in fields else {"item_id": self._open["id"]}
        self._events.append(
            {"type": kind, "output_index": len(self.response["output"]) - 1, **owner, **fields}
        )


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def last_event(response: Json, status: str, error: str | None = None) -> Json:
    response["status"] = status
    response["error"] = None if error is None else {"code": "server_error", "message": error}
    # OpenAI has no event for a cancellation.
    return {"type": f"response.{'incomplete' if status == 'cancelled' else status}", "response": response}


def output_of(events: Iterable[Json]) -> list[Json]:
    """What a response had written, from its events alone."""
    output: list[Json] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            output.append({**event["item"], "status": "incomplete"})
        elif event["type"] == "response.output_item.done":
            output[-1] = event["item"]
        elif event["type"] == "response.content_part.added":
            output[-1]["content"].append(event["part"])
        elif event["type"] == f"{_ARGUMENTS}.delta":
            output[-1]["arguments"] += event["delta"]
        elif event["type"].endswith("_text.delta"):
            output[-1]["content"][0]["text"] += event["delta"]
    return output
