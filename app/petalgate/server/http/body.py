"""Reads a request's body as JSON, whatever its content type says, within the limits."""

import contextlib
import json
from collections.abc import Callable, Coroutine
from email.message import Message
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from petalgate.api.errors import TooLargeError
from petalgate.api.limits import check_depth, check_fields, check_value_count
from petalgate.pool.errors import InvalidRequestError
from petalgate_proto.settings import RequestLimits

_CHARSETS = ("iso-8859-1", "latin1", "latin-1", "windows-1252", "cp1252")


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if request.method == "POST":
                limits: RequestLimits = request.app.state.settings
                request = _ParsedRequest(request, await read_body(request, limits.max_body), limits)
            return await handle(request)

        return parse_and_handle


class _ParsedRequest(Request):
    def __init__(self, original: Request, data: bytes, limits: RequestLimits) -> None:
        headers = [header for header in original.scope["headers"] if header[0] != b"content-type"]
        super().__init__(
            {**original.scope, "headers": [*headers, (b"content-type", b"application/json")]},
            original.receive,
        )
        self._body = data
        if data:
            self._json = _parse(data, original.headers.get("content-type", ""), limits.max_json_values)
            check_depth(self._json, "the body", limits.max_json_depth, "(--max-json-depth)")
            check_fields(self._json, original.scope["path"], limits)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = TooLargeError(f"the body is larger than {limit} bytes (--max-body)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect as error:
        raise InvalidRequestError("the client left before its body was complete") from error
    return bytes(data)


def _parse(data: bytes, content_type: str, max_values: int) -> Any:
    try:
        # The rare forms: a BOM, UTF-16, or a legacy charset that the header names.
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        check_value_count(data, max_values)
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
        header = Message()
        header["content-type"] = content_type
        charset = header.get_content_charset()
        return orjson.loads(data.decode(charset if charset in _CHARSETS else "utf-8"))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from error
