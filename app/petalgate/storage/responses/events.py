"""A response's events as they are stored, and what can be told from them alone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson

from petalgate.json_values import Json, dumps


class StoredEvent(NamedTuple):
    number: int
    type: str
    data: bytes


def number_events(events: Iterable[Json], first: int) -> list[StoredEvent]:
    numbered = enumerate(events, first)
    return [StoredEvent(n, event["type"], dumps({**event, "sequence_number": n})) for n, event in numbered]


def terminal_event(response: Json, status: str, error: str | None = None) -> Json:
    response["status"] = status
    response["error"] = None if error is None else {"code": "server_error", "message": error}
    # OpenAI has no event for a cancellation.
    return {"type": f"response.{'incomplete' if status == 'cancelled' else status}", "response": response}


def output_from_events(events: Iterable[Json]) -> list[Json]:
    """Rebuilds the output of an interrupted response from its events."""
    output: list[Json] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            output.append({**event["item"], "status": "incomplete"})
        elif event["type"] == "response.output_item.done":
            output[-1] = event["item"]
        elif event["type"] == "response.content_part.added":
            output[-1]["content"].append(event["part"])
        elif event["type"] == "response.function_call_arguments.delta":
            output[-1]["arguments"] += event["delta"]
        elif event["type"] == "response.custom_tool_call_input.delta":
            output[-1]["input"] += event["delta"]
        elif event["type"].endswith("_text.delta"):
            output[-1]["content"][0]["text"] += event["delta"]
    return output


def response_so_far(body: bytes, events: Sequence[StoredEvent]) -> Json:
    """A running response as its own gateway would give it. `body` is the response as it was created."""
    parsed = [orjson.loads(event.data) for event in events]
    latest = next((event["response"] for event in reversed(parsed) if "response" in event), None)
    response: Json = latest or orjson.loads(body)
    if response["status"] in ("queued", "in_progress"):
        response["output"] = output_from_events(parsed)
        if response["output"] and response["output"][-1]["status"] == "incomplete":
            response["output"][-1]["status"] = "in_progress"
    return response


def usage_object(
    prompt_tokens: int, output_tokens: int, cached_tokens: int, reasoning_tokens: int = 0
) -> Json:
    return {
        "input_tokens": prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": prompt_tokens + output_tokens,
    }
