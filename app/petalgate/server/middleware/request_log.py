"""Gives each request its id, its line in the log and its place in the counts."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from fastapi.routing import iter_route_contexts
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.pool.meters import Meters
from petalgate_proto.logs import adopt_request_id

_log = logging.getLogger(__name__)

_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
# As nginx has it.
_CLIENT_LEFT = 499
_ID, _REFUSED = "petalgate.request_id", "petalgate.refused"


class Trace:
    def __init__(self, app: ASGIApp, meters: Meters, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._patterns = [compile_path(route.path)[:2] for route in iter_route_contexts(routes) if route.path]
        self._meters = meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope[_ID] = adopt_request_id(Headers(scope=scope).get("x-request-id", ""))
        started, status = time.monotonic(), _CLIENT_LEFT

        async def stamp(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, stamp)
        finally:
            # The route's pattern and not the path, which is the client's text and may hold a token.
            route = next((name for pattern, name in self._patterns if pattern.match(scope["path"])), "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            note_end(self._meters, route, method, scope.get(_REFUSED, status), time.monotonic() - started)


def note_refusal(scope: Any, status: int) -> str:
    """For a request that its connection answers in the app's place. Gives its id."""
    scope[_REFUSED] = status
    return str(scope.get(_ID, ""))


def note_end(meters: Meters, route: str, method: str, status: int, seconds: float) -> None:
    meters.requests.labels(route, method, status).inc()
    polled = not route.startswith(("/v1/", "/tokenize", "/detokenize")) and status in (200, 304, 503)
    _log.log(logging.DEBUG if polled else logging.INFO, "%s %s %d in %.2f s", method, route, status, seconds)
