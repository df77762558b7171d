"""Gives each request its id, its line in the log and its place in the counts."""

import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.pool.meters import Meters
from petalgate_proto.logs import adopt_request_id

_log = logging.getLogger(__name__)

_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
# As nginx has it.
_CLIENT_LEFT = 499


class Trace:
    def __init__(self, app: ASGIApp, meters: Meters) -> None:
        self._app = app
        self._meters = meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = adopt_request_id(Headers(scope=scope).get("x-request-id", ""))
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
            route: str = getattr(scope.get("route"), "path_format", "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._meters.requests.labels(route, method, status).inc()
            polled = not route.startswith(("/v1/", "/tokenize", "/detokenize", "other")) and status in (
                200,
                304,
                503,
            )
            level = logging.DEBUG if polled else logging.INFO
            _log.log(level, "%s %s %d in %.2f s", method, route, status, time.monotonic() - started)
