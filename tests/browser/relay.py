"""A TCP relay in front of a gateway, so that a test can cut a browser's connections."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit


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
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, address):
        self._clients.append(client)
        if not self._down:
            with socket.create_connection(("127.0.0.1", self._port)) as gateway:
                threading.Thread(target=_pump, args=[gateway, client, bytearray()], daemon=True).start()
                _pump(client, gateway, self.requests)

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


def _pump(source, sink, record):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            record += data
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
