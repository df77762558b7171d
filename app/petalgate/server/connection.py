"""Adds to uvicorn's HTTP protocol a receive timeout, a send timeout and a limit on the size of headers."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from petalgate.json_values import dumps
from petalgate.pool.metrics import GatewayMetrics
from petalgate.server.http.errors import build_error_body
from petalgate.server.middleware.request_log import log_request, mark_rejected
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.logs import adopt_request_id

_MAX_HEAD_BYTES = 2**16


def http_protocol_class(settings: GatewaySettings, metrics: GatewayMetrics) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        _receive_timer: asyncio.TimerHandle | None = None
        _send_timer: asyncio.TimerHandle | None = None
        # Bytes of headers, or of a chunked body's trailers, since the last piece of a body.
        _head_bytes = 0
        _in_request = _in_body = False

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_receive_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            for timer in filter(None, (self._receive_timer, self._send_timer)):
                timer.cancel()

        def data_received(self, data: bytes) -> None:
            # Also for the empty lines that may come before a request.
            self._start_receive_timer()
            while data and not self.transport.is_closing():
                if not (room := _MAX_HEAD_BYTES - self._head_bytes):
                    message = f"the URL and headers exceed {_MAX_HEAD_BYTES} bytes"
                    self._reject(431, "headers_too_large", message)
                    return
                head, data = data[:room], data[room:]
                self._head_bytes += len(head)
                super().data_received(head)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._in_request = True
            self._start_receive_timer()

        def on_headers_complete(self) -> None:
            self._head_bytes, self._in_body = 0, True
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            super().on_message_complete()
            if self._receive_timer:
                self._receive_timer.cancel()
            self._receive_timer, self._head_bytes = None, 0
            self._in_request = self._in_body = False

        def pause_writing(self) -> None:
            super().pause_writing()
            # Closing would wait for ever for a reader that has stopped, so the connection is reset.
            self._send_timer = self.loop.call_later(settings.send_timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._send_timer:
                self._send_timer.cancel()

        def _start_receive_timer(self) -> None:
            if not self._receive_timer:
                self._receive_timer = self.loop.call_later(settings.receive_timeout, self._time_out)

        def _time_out(self) -> None:
            self._receive_timer = None
            if self._in_request:
                message = f"the request took over {settings.receive_timeout:g} s to arrive"
                self._reject(408, "request_timeout", f"{message} (--receive-timeout)")
            elif not self.cycle or self.cycle.response_complete:
                self.transport.close()

        def _reject(self, status: int, code: str, message: str) -> None:
            cycle = self.cycle
            # The error must not be written into an earlier request's response, or after this one's has begun.
            if not cycle or (not cycle.response_started if self._in_body else cycle.response_complete):
                request_id = adopt_request_id(mark_rejected(cycle.scope, status) if self._in_body else "")
                if not self._in_body:
                    log_request(metrics, "other", "other", status, 0)
                path = cycle.scope["path"] if self._in_body else ""
                body = dumps(build_error_body(status, code, message, None, path))
                head = (
                    f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
                    f"content-length: {len(body)}\r\nx-request-id: {request_id}\r\nconnection: close\r\n\r\n"
                )
                self.transport.write(head.encode() + body)
            self.transport.close()

    return Connection
