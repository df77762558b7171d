"""Reads a request's body as JSON, whatever its content type says, within the limits."""

import json
from collections.abc import Callable, Coroutine
from email.parser import HeaderParser
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from petalgate.cluster.models.admission import ModelAdmission
from petalgate.json_values import check_depth
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.model_kinds import ANY_KIND, CHAT, EMBEDDING, RERANK
from petalgate.server.http.body_limits import check_fields, check_value_count
from petalgate.server.http.errors import TooLargeError
from petalgate_common.config.settings import RequestLimits

_LEGACY_CHARSETS = ("iso-8859-1", "latin1", "latin-1", "windows-1252", "cp1252")
_MODEL_ROUTES = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), CHAT),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), CHAT),
    **dict.fromkeys(("/tokenize", "/detokenize"), ANY_KIND),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RERANK),
    "/v1/embeddings": EMBEDDING,
}


class JsonRoute(APIRoute):
    """Parses a POST's body and checks its limits, before FastAPI validates it into the route's schema."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if request.method == "POST":
                limits: RequestLimits = request.app.state.settings
                request = _ParsedRequest(request, await read_body(request, limits.max_body), limits)
                await request.admit_to_model()
            return await handle(request)

        return parse_and_handle


class _ParsedRequest(Request):
    def __init__(self, original: Request, data: bytes, limits: RequestLimits) -> None:
        super().__init__(original.scope, original.receive)
        content_type = original.headers.get("content-type", "")
        # FastAPI reads only a body that is labelled as JSON, and `curl -d` labels it as a form.
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"
        self._body = data
        if data:
            self._json = _parse(data, content_type, limits.max_json_values)
            # For the request's log line.
            self.state.model = self._json.get("model") if isinstance(self._json, dict) else None
            check_depth(self._json, "the body", limits.max_json_depth, "(--max-json-depth)")
            self.state.schema_bytes = check_fields(self._json, original.scope["path"], limits)

    async def admit_to_model(self) -> None:
        """Puts the model's id in place of a short name. The route's schema refuses a body of the wrong shape."""
        kinds = _MODEL_ROUTES.get(self.scope["path"])
        if not (kinds and self._body and isinstance(self._json, dict)):
            return
        admission: ModelAdmission = self.app.state.model_admission
        if isinstance(name := self._json.get("model"), str | None) and (
            model := await admission.admit(name, kinds)
        ):
            self._json["model"] = model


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
        data = _decode(data, content_type).encode()
        check_value_count(data, max_values)
        return orjson.loads(data)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from error


def _decode(data: bytes, content_type: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # The header comes second, because some clients label their UTF-8 as Latin-1.
        if (charset := _charset(content_type)) not in _LEGACY_CHARSETS:
            raise
        return data.decode(charset)


def _charset(content_type: str) -> str:
    try:
        return HeaderParser().parsestr(f"content-type: {content_type}").get_content_charset("")
    except (ValueError, TypeError):
        return ""
