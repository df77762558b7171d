"""Reads a request's body as JSON, whatever its content type says, within the size limit."""

import json
from collections.abc import Callable, Coroutine
from email.message import Message
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from petalgate.api.errors import ForeignOriginError, TooLargeError
from petalgate.pool.errors import InvalidRequestError

MAX_DEPTH = 100
_CHARSETS = ("iso-8859-1", "latin1", "latin-1", "windows-1252", "cp1252")


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if request.method == "POST":
                _refuse_foreign_origin(request)
                request = _ParsedRequest(request, await _read(request))
            return await handle(request)

        return parse_and_handle


class _ParsedRequest(Request):
    def __init__(self, original: Request, data: bytes) -> None:
        headers = [header for header in original.scope["headers"] if header[0] != b"content-type"]
        super().__init__(
            {**original.scope, "headers": [*headers, (b"content-type", b"application/json")]},
            original.receive,
        )
        self._body = data
        if data:
            self._json = _parse(data, original.headers.get("content-type", ""))
            check_depth(self._json, "the body")


def check_depth(value: object, name: str) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        groups = (
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        )
        level = [child for group in groups for child in group if type(child) in (dict, list)]
        if not level:
            return
    raise InvalidRequestError(f"{name} is nested more than {MAX_DEPTH} levels deep")


def _refuse_foreign_origin(request: Request) -> None:
    # Any web page can make a browser post a form or plain text here, with no preflight.
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower():
        raise ForeignOriginError(f"requests from the web origin {origin} are not allowed")


async def _read(request: Request) -> bytes:
    limit: int = request.app.state.settings.max_body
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


def _parse(data: bytes, content_type: str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    # The rare forms: a BOM, UTF-16, or a legacy charset that the header names.
    header = Message()
    header["content-type"] = content_type
    charset = header.get_content_charset()
    try:
        return orjson.loads(data.decode(charset if charset in _CHARSETS else json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from error
