"""One HTTP connection, with bounds on how slowly a client may send or read, and on the size of its headers."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from petalgate.api.encoding import dumps
from petalgate.api.errors import coded_body
from petalgate.api.trace import note_end, note_refusal
from petalgate.pool.meters import Meters
from petalgate_proto.logs import adopt_request_id
from petalgate_proto.settings import GatewaySettings

_MAX_HEAD_BYTES = 2**16


def bounded_protocol(settings: GatewaySettings, meters: Meters) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        _sending: asyncio.TimerHandle | None = None
        _stall: asyncio.TimerHandle | None = None
        # Since the last piece of a body: headers, or the trailers of a chunked body.
        _head_bytes = 0
        _begun = _in_body = False

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_clock()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            for timer in filter(None, (self._sending, self._stall)):
                timer.cancel()

        def data_received(self, data: bytes) -> None:
            # Also for the empty lines that may come before a request.
            self._start_clock()
            while data and not self.transport.is_closing():
                if not (room := _MAX_HEAD_BYTES - self._head_bytes):
                    self._refuse(
                        431, "headers_too_large", f"the URL and headers exceed {_MAX_HEAD_BYTES} bytes"
                    )
                    return
                head, data = data[:room], data[room:]
                self._head_bytes += len(head)
                super().data_received(head)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._begun = True
            self._start_clock()

        def on_headers_complete(self) -> None:
            self._head_bytes, self._in_body = 0, True
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            super().on_message_complete()
            if self._sending:
                self._sending.cancel()
            self._sending, self._head_bytes, self._begun, self._in_body = None, 0, False, False

        def pause_writing(self) -> None:
            super().pause_writing()
            # Closing would wait for ever for a reader that has stopped, so the connection is reset.
            self._stall = self.loop.call_later(settings.send_timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall:
                self._stall.cancel()

        def _start_clock(self) -> None:
            self._sending = self._sending or self.loop.call_later(settings.receive_timeout, self._time_out)

        def _time_out(self) -> None:
            self._sending = None
            if self._begun:
                message = (
                    f"the request took over {settings.receive_timeout:g} s to arrive (--receive-timeout)"
                )
                self._refuse(408, "request_timeout", message)
            elif not self.cycle or self.cycle.response_complete:
                self.transport.close()

        def _refuse(self, status: int, code: str, message: str) -> None:
            cycle = self.cycle
            # Not into another reply, nor after this request's own.
            if not cycle or (not cycle.response_started if self._in_body else cycle.response_complete):
                request_id = adopt_request_id(note_refusal(cycle.scope, status) if self._in_body else "")
                if not self._in_body:
                    note_end(meters, "other", "other", status, 0)
                body = dumps(coded_body(status, code, message, None))
                head = (
                    f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
                    f"content-length: {len(body)}\r\nx-request-id: {request_id}\r\nconnection: close\r\n\r\n"
                )
                self.transport.write(head.encode() + body)
            self.transport.close()

    return Connection
