"""Serves a store's files to the other machines of the cluster. `transfer` describes the protocol."""

import asyncio
import contextlib
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus

import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from petalgate_common.config.provision_messages import FetchRequest
from petalgate_common.model_store.download_log import DownloadLog
from petalgate_common.model_store.store import ModelStore, skip_bytes
from petalgate_common.model_store.transfer import parse_target
from petalgate_common.process import SUPERVISED_VARIABLE, receive_error
from petalgate_common.roles import role_command, role_environment
from petalgate_common.security.secret import Signature

MAX_CONNECTIONS = 64
_REQUEST_SECONDS = 5
_STALL_SECONDS = 60
_CHUNK_BYTES = 2**20

# Takes a request's signature, method and target, and returns the reason to refuse it, if there is one.
SignatureCheck = Callable[[Signature, str, str], str | None]


class _HubFetcher:
    """Gets files for machines that cannot reach the hub, one at a time, each in a `fetch` process."""

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._download_log = DownloadLog.of(store.blobs.parent, store.manifest().model).path
        self._running: tuple[str, subprocess.Popen[bytes], socket.socket] | None = None
        self._failures: dict[str, str] = {}

    def request(self, name: str) -> str | None:
        """Returns why the last attempt failed. Otherwise the file is on its way, and the caller asks again."""
        if self._running and self._running[1].poll() is not None:
            self.close()
        if not (self._running or name in self._failures or self._store.lookup(name)):
            control, stdin = socket.socketpair()
            environment = role_environment(
                FetchRequest(shelf=self._store, name=name, download_log=self._download_log)
            )
            with stdin:
                process = subprocess.Popen(
                    role_command("fetch"),
                    env=environment | {SUPERVISED_VARIABLE: "1"},
                    stdin=stdin.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._running = name, process, control
        return self._failures.pop(name, None)

    def close(self) -> None:
        if self._running:
            (name, process, control), self._running = self._running, None
            with control:
                process.kill()
                if code := process.wait():
                    self._failures[name] = str(receive_error(control) or f"its download ended with {code}")


class _FileApp:
    """The ASGI application. It owns the `fetch` process, and only the server's thread calls it."""

    def __init__(self, store: ModelStore, check: SignatureCheck) -> None:
        self._store, self._manifest, self._check = store, store.manifest(), check
        self.fetcher = _HubFetcher(store)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response, byte_range = self._respond(scope)
        # The signature does not cover the client's own Range header.
        headers = [(b"range", byte_range.encode())] if byte_range else []

        async def send_while_connected(message: Message) -> None:
            # Older versions of `FileResponse` would read the rest of the file for a client that has left.
            if await Request(scope, receive).is_disconnected():
                raise ClientDisconnect
            await send(message)

        with contextlib.suppress(ClientDisconnect):
            await response({**scope, "headers": headers}, receive, send_while_connected)

    def _respond(self, scope: Scope) -> tuple[Response, str | None]:
        target = f"{scope['raw_path'].decode()}?{scope['query_string'].decode()}".removesuffix("?")
        if not (signature := Signature.parse(Headers(scope=scope).get("Authorization", ""))):
            return _status(HTTPStatus.UNAUTHORIZED, "this needs the cluster secret"), None
        if reason := self._check(signature, scope["method"], target):
            return _status(HTTPStatus.UNAUTHORIZED, reason), None
        name, start = parse_target(target) or ("", 0)
        if name not in self._manifest.files or scope["method"] != "GET":
            return _status(HTTPStatus.NOT_FOUND, "the model has no such file"), None
        if self._store.lookup(name):
            return self._file_from(name, start)
        if not self._manifest.revision:
            return _status(HTTPStatus.NOT_FOUND, "this machine does not hold it"), None
        failure = self.fetcher.request(name)
        return _status(HTTPStatus.BAD_GATEWAY if failure else HTTPStatus.ACCEPTED, failure or ""), None

    def _file_from(self, name: str, start: int) -> tuple[Response, str | None]:
        """A GGUF shard may lie in several ranges of its file. Each response has one, and the client asks again."""
        path, ranges = self._store.locate(name)
        if not (rest := skip_bytes(ranges, start)):
            return Response(), None
        response = FileResponse(path, media_type="application/octet-stream")
        response.chunk_size = _CHUNK_BYTES
        return response, f"bytes={rest[0][0]}-{rest[0][1] - 1}"


def _status(status: HTTPStatus, message: str) -> Response:
    return JSONResponse({"error": {"code": status.name.lower(), "message": message}}, status)


class _BoundedConnection(H11Protocol):
    """Bounds the number of connections, and how slowly a client may send its one request or read the reply."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any unsent byte then pauses writing, so a client that stops near the end is cut off too.
        transport.set_write_buffer_limits(0)
        self.loop.call_later(_REQUEST_SECONDS, lambda: None if self.cycle else transport.abort())
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(_STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stall_timer.cancel()

    def shutdown(self) -> None:
        self.transport.abort()


@contextlib.contextmanager
def serve_files(listener: socket.socket, store: ModelStore, check: SignatureCheck) -> Iterator[None]:
    """Serves from a thread of its own, since the launcher's is busy with downloads and then with its processes."""
    app = _FileApp(store, check)
    config = uvicorn.Config(
        app,
        http=_BoundedConnection,
        loop="asyncio",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        headers=[("Connection", "close")],
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
        app.fetcher.close()
