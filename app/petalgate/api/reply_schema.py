"""How a route that encodes its own replies describes them in the OpenAPI document."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class ReplySchema(BaseModel):
    """Only describes a reply. The encoders build plain JSON, which is faster, and tests hold them to this."""

    model_config = ConfigDict(use_attribute_docstrings=True)


def documented(schema: type[ReplySchema], events: str = "") -> dict[int | str, dict[str, Any]]:
    """A route's `responses`. `events` says what it streams, if it can."""
    reply: dict[str, Any] = {"model": schema}
    if events:
        reply["description"] = f"JSON, or with `stream`, server-sent events: {events}"
        reply["content"] = {"text/event-stream": {"schema": {"type": "string"}}}
    return {200: reply}
