"""Hands the model's files on this machine's shelf to other holders of the cluster secret."""

import contextlib
import json
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import IO, Any

from petalgate.access.signatures import BadProofError, ClockSkewError, Signatures
from petalgate.launch.roles import role_command, role_environment
from petalgate_proto.launching import Errand
from petalgate_proto.process import ERROR_PREFIX, SUPERVISED_VARIABLE
from petalgate_proto.secret import Secret, Signature
from petalgate_proto.shelf import Shelf

MAX_CONNECTIONS = 64
_REQUEST_SECONDS = 5
_STALL_SECONDS = 60


def parse_target(target: str) -> tuple[str, int] | None:
    """The file's name, and the byte to start at."""
    match = re.fullmatch(r"/files/([^/?]+)\?from=([0-9]{1,18})", target)
    return (urllib.parse.unquote(match[1]), int(match[2])) if match else None


class _Errands:
    """Gets files from the hub for machines that cannot reach it, one at a time."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._lock = threading.Lock()
        self._running: tuple[str, subprocess.Popen[bytes], IO[bytes]] | None = None
        self._failures: dict[str, str] = {}

    def ask(self, name: str) -> str | None:
        """Why the last attempt failed. Else the file is on its way, and the caller asks again."""
        with self._lock:
            if self._running and self._running[1].poll() is not None:
                self._end()
            if name in self._failures:
                return self._failures.pop(name)
            if not self._running and not self._shelf.held(name):
                log = tempfile.TemporaryFile()  # noqa: SIM115
                environment = role_environment(Errand(shelf=self._shelf, name=name))
                process = subprocess.Popen(
                    role_command("fetch"),
                    env={**environment, SUPERVISED_VARIABLE: "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                self._running = name, process, log
            return None

    def close(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        if self._running:
            (name, process, log), self._running = self._running, None
            with log, process:
                process.kill()
                if process.wait():
                    log.seek(0)
                    last_line = log.read().decode(errors="replace").rstrip().rpartition("\n")[2]
                    self._failures[name] = last_line.removeprefix(ERROR_PREFIX).partition(". ")[0]


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, shelf: Shelf, secret: Secret) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener.dup()
        self.shelf = shelf
        self.manifest = shelf.manifest()
        self.signatures = Signatures(secret)
        self.errands = _Errands(shelf)
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                super().finish_request(request, client_address)
        finally:
            self._room.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _REQUEST_SECONDS

    def handle(self) -> None:
        # The socket's timeout is for one read, so a stranger could hold a place by trickling bytes.
        self._deadline = threading.Timer(_REQUEST_SECONDS, self._cut)
        self._deadline.daemon = True
        self._deadline.start()
        try:
            super().handle()
        finally:
            self._deadline.cancel()

    def do_GET(self) -> None:
        server = self.server
        if not (signature := Signature.parse(self.headers.get("Authorization", ""))):
            return self._answer(HTTPStatus.UNAUTHORIZED, "this needs the cluster secret")
        try:
            server.signatures.spend(signature, "GET", self.path)
        except (BadProofError, ClockSkewError) as error:
            return self._answer(HTTPStatus.UNAUTHORIZED, str(error))
        self._deadline.cancel()
        name, start = parse_target(self.path) or ("", 0)
        if name not in server.manifest.files:
            return self._answer(HTTPStatus.NOT_FOUND, "the model has no such file")
        if content := server.shelf.held(name):
            return self._send(name, start, max(content.size - start, 0))
        if not server.manifest.revision:
            return self._answer(HTTPStatus.NOT_FOUND, "this machine does not hold it")
        failure = server.errands.ask(name)
        return self._answer(HTTPStatus.ACCEPTED if failure is None else HTTPStatus.BAD_GATEWAY, failure or "")

    def log_message(self, *_: Any) -> None:
        pass

    def _cut(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _send(self, name: str, start: int, length: int) -> None:
        path, ranges = self.server.shelf.locate(name)
        with path.open("rb") as file:
            self._begin(HTTPStatus.OK, length)
            self.connection.settimeout(_STALL_SECONDS)
            for first, stop in ranges:
                if first + start < stop:
                    self.connection.sendfile(file, first + start, stop - first - start)
                start = max(start - (stop - first), 0)

    def _answer(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps({"error": {"code": status.name.lower(), "message": message}}).encode()
        self._begin(status, len(body))
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, length: int) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()


@contextlib.contextmanager
def run_depot(listener: socket.socket, shelf: Shelf, secret: Secret) -> Iterator[None]:
    with _Server(listener, shelf, secret) as server, contextlib.closing(server.errands):
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
