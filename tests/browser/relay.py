"""A TCP relay in front of a gateway, so that a test can stall and cut a browser's connections."""

import contextlib
import re
import socket
import socketserver
import threading
from urllib.parse import urlsplit

_FIRST_TEXT = re.compile(rb"event: response\.output_text\.delta\n.*\n\n")
_STREAM_HEADERS = re.compile(rb"text/event-stream.*?\r\n\r\n", re.DOTALL)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = bytearray()
        self._port = urlsplit(url).port
        self._clients = []
        self._down = False
        self._stall_after = None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, address):
        self._clients.append(client)
        if not self._down:
            with socket.create_connection(("127.0.0.1", self._port)) as gateway:
                threading.Thread(target=self._answer, args=[gateway, client], daemon=True).start()
                self._ask(client, gateway)

    def stall_next_reply(self):
        """Its connection brings only the first text, so the page stays in mid-reply however quick the model is."""
        self._stall_after = _FIRST_TEXT

    def stall_before_first_event(self):
        """The gateway takes the next request, and the page gets only the headers of its stream."""
        self._stall_after = _STREAM_HEADERS

    @contextlib.contextmanager
    def cut(self):
        self._down = True
        for client in self._clients:
            _hang_up(client)
        yield
        self._down = False

    def close(self):
        self.shutdown()
        with self.cut():
            self.server_close()

    def _ask(self, client, gateway):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                self.requests += data
                gateway.sendall(data)
        _hang_up(gateway)

    def _answer(self, gateway, client):
        sent = b""
        with contextlib.suppress(OSError):
            while data := gateway.recv(65536):
                if (last := self._stall_after) and (text := last.search(sent + data)):
                    self._stall_after = None
                    client.sendall(data[: text.end() - len(sent)])
                    return
                client.sendall(data)
                sent += data
        _hang_up(client)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
