"""Gives each request an id, and logs and counts it when it ends."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from fastapi.routing import iter_route_contexts
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.pool.metrics import GatewayMetrics
from petalgate.server.http.errors import MESSAGES_PATH
from petalgate_common.logs import adopt_request_id

_log = logging.getLogger(__name__)

_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
# nginx's status for a client that left before the response began.
_CLIENT_CLOSED = 499
_ID, _REJECTED = "petalgate.request_id", "petalgate.rejected"


class RequestLogMiddleware:
    """The outermost ASGI layer, so that a request that auth refuses also has an id and a log line."""

    def __init__(self, app: ASGIApp, metrics: GatewayMetrics, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._patterns = [compile_path(route.path)[:2] for route in iter_route_contexts(routes) if route.path]
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope[_ID] = adopt_request_id(Headers(scope=scope).get("x-request-id", ""))
        names = [b"x-request-id", *[b"request-id"] * scope["path"].startswith(MESSAGES_PATH)]
        started, status = time.monotonic(), _CLIENT_CLOSED

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    *((name, request_id.encode()) for name in names),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # The route's pattern and not the path, which is the client's text and may hold a token.
            route = next((name for pattern, name in self._patterns if pattern.match(scope["path"])), "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            status = scope.get(_REJECTED, status)
            log_request(self._metrics, route, method, status, time.monotonic() - started)


def mark_rejected(scope: Any, status: int) -> str:
    """For a request that the HTTP protocol rejects while the app waits for its body. Returns its id."""
    scope[_REJECTED] = status
    return str(scope.get(_ID, ""))


def log_request(metrics: GatewayMetrics, route: str, method: str, status: int, seconds: float) -> None:
    metrics.requests.labels(route, method, status).inc()
    polled = not route.startswith(("/v1/", "/tokenize", "/detokenize")) and status in (200, 304, 503)
    _log.log(logging.DEBUG if polled else logging.INFO, "%s %s %d in %.2f s", method, route, status, seconds)
