"""JSON responses and server-sent events (SSE), as bytes."""

from collections.abc import Mapping

from fastapi import Response

from petalgate.json_values import dumps

SSE_DONE = b"data: [DONE]\n\n"
SSE_PING = b": ping\n\n"


def sse_event(value: object) -> bytes:
    return b"data: " + dumps(value) + b"\n\n"


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, media_type="application/json")
