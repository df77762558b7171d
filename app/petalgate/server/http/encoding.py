"""JSON and server-sent events, as bytes."""

from collections.abc import Mapping

import orjson
from fastapi import Response

# Valid inside JSON strings, but `str.splitlines` and its kin break lines at them.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]

DONE = b"data: [DONE]\n\n"
PING = b": ping\n\n"


def dumps(value: object) -> bytes:
    data = orjson.dumps(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def event(value: object) -> bytes:
    return b"data: " + dumps(value) + b"\n\n"


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, media_type="application/json")
