"""Holds replies against the types of their API's own SDK, with no coercion."""

import functools
import json

from pydantic import TypeAdapter


@functools.cache
def _adapters(path):
    """For a whole reply, and for an event."""
    if path == "/v1/messages":
        from anthropic.types import Message, RawMessageStreamEvent

        return TypeAdapter(Message), TypeAdapter(RawMessageStreamEvent)
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent

    types = (
        (Response, ResponseStreamEvent) if path == "/v1/responses" else (ChatCompletion, ChatCompletionChunk)
    )
    return tuple(map(TypeAdapter, types))


def checked(response):
    """The body of a 200, or the list of a stream's events."""
    assert response.status_code == 200, response.text
    whole, event = _adapters(response.request.url.path)
    if "event-stream" not in response.headers["content-type"]:
        whole.validate_json(response.content, strict=True)
        return response.json()
    events = []
    for line in response.text.split("\n"):
        if line.startswith("data: {"):
            events.append(json.loads(line[6:]))
            # Anthropic's SDK has no type for a ping, and drops it.
            if events[-1] != {"type": "ping"}:
                event.validate_json(line[6:], strict=True)
    return events
