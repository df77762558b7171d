"""Gives each request an id and its stats, and counts it when its HTTP exchange ends."""

import contextlib
from collections.abc import Sequence
from typing import Any

import orjson
from fastapi.routing import iter_route_contexts
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.pool.metrics import GatewayMetrics
from petalgate.pool.request_stats import REQUEST_STATS, RequestStats
from petalgate.server.http.errors import MESSAGES_PATH
from petalgate.server.http.reasons import CLIENT_CLOSED, CRASHED, reason_of_body
from petalgate_common.logs import REQUEST_ID, adopt_request_id

_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
# nginx's status for a client that left before the response began.
_CLIENT_CLOSED = 499
_ID, _REJECTED = "petalgate.request_id", "petalgate.rejected"
_REJECTIONS = {408: "request_timeout", 431: "headers_too_large"}
_MAX_MODEL_CHARACTERS = 200


class RequestLogMiddleware:
    """The outermost ASGI layer, so that a request that auth refuses also has an id and a log line."""

    def __init__(self, app: ASGIApp, metrics: GatewayMetrics, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._patterns = [compile_path(route.path)[:2] for route in iter_route_contexts(routes) if route.path]
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = scope[_ID] = adopt_request_id(headers.get("x-request-id", ""))
        names = [b"x-request-id", *[b"request-id"] * scope["path"].startswith(MESSAGES_PATH)]
        # The route's pattern and not the path, which is the client's text and may hold a token.
        route = next((name for pattern, name in self._patterns if pattern.match(scope["path"])), "other")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        stats = RequestStats(request_id, method, route, _CLIENT_CLOSED)
        self._metrics.history.open(stats, headers)
        REQUEST_STATS.set(stats)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                stats.status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    *((name, request_id.encode()) for name in names),
                ]
            elif stats.status >= 400:
                # Ranges of a model's file, and a preflight, are refused in plain text.
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    stats.fail(reason_of_body(orjson.loads(message["body"])["error"]))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            stats.fail(CRASHED)
            raise
        finally:
            _finish(stats, scope)
            self._metrics.requests.labels(route, method, stats.status).inc()
            stats.release()


def _finish(stats: RequestStats, scope: Scope) -> None:
    state = scope.get("state", {})
    if (caller := state.get("caller")) and caller.key:
        stats.key = caller.key.name
    # The name in the body, if the request never got as far as a model.
    if stats.model is None and isinstance(model := state.get("model"), str):
        stats.model = model[:_MAX_MODEL_CHARACTERS]
    if _REJECTED in scope:
        stats.status, stats.reason = scope[_REJECTED], _REJECTIONS.get(scope[_REJECTED])
    elif stats.status == _CLIENT_CLOSED:
        stats.fail(CLIENT_CLOSED)


def mark_rejected(scope: Any, status: int) -> str:
    """For a request that the HTTP protocol rejects while the app waits for its body. Returns its id."""
    scope[_REJECTED] = status
    return str(scope.get(_ID, ""))


def log_request(metrics: GatewayMetrics, route: str, method: str, status: int, seconds: float) -> None:
    """For a request that the HTTP protocol rejects before the app has seen it."""
    metrics.requests.labels(route, method, status).inc()
    stats = RequestStats(REQUEST_ID.get(), method, route, status, reason=_REJECTIONS.get(status))
    stats.started -= seconds
    metrics.history.open(stats, {})
    stats.release()
