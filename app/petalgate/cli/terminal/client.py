"""Calls to a gateway. `http.client` reads no proxy variable and follows no redirect, so a key goes nowhere else."""

import contextlib
import json
import ssl
from collections.abc import Generator, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from pydantic import BaseModel, ValidationError

from petalgate.terminal.answers import Chunk
from petalgate.terminal.settings import ClientSettings
from petalgate.terminal.text import one_line
from petalgate_proto.process import StartupError

_M = TypeVar("_M", bound=BaseModel)

_TIMEOUT_SECONDS = 10
# A request may wait in the gateway's queue before its first byte.
_STREAM_SILENCE_SECONDS = 300
_MAX_BYTES = 2**24


class CallError(StartupError):
    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class Client:
    def __init__(self, settings: ClientSettings) -> None:
        self.url = settings.url.rstrip("/").removesuffix("/v1")
        try:
            self._parts = urlsplit(self.url)
            self._port = self._parts.port or (443 if self._parts.scheme == "https" else 80)
        except ValueError as error:
            raise StartupError(f"--url: {error}") from error
        if self._parts.username is not None or not self._parts.hostname:
            raise StartupError("--url: expected a host and no user name; a key goes in --api-key")
        self._headers = {"Authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}
        try:
            secure = self._parts.scheme == "https"
            self._tls = ssl.create_default_context(cafile=settings.ca_file) if secure else None
        except OSError as error:
            raise StartupError(f"cannot read --ca-file {settings.ca_file}: {error}") from error

    def get(self, path: str) -> Any:
        with self._call("GET", path, None, _TIMEOUT_SECONDS) as response:
            return self._parse(response.read(_MAX_BYTES))

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Chunk]:
        """Closing the generator hangs up, which stops the generation."""
        with self._call("POST", path, json.dumps(body).encode(), _STREAM_SILENCE_SECONDS) as response:
            while line := response.readline(_MAX_BYTES):
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: ") and line.endswith(b"\n"):
                    chunk = self.shaped(Chunk, self._parse(line[6:]))
                    if chunk.error:
                        raise CallError(chunk.error.message)
                    yield chunk
        raise CallError(f"the connection to {self.url} was lost in mid-reply")

    def shaped(self, kind: type[_M], document: Any) -> _M:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            raise CallError(f"{self.url} is not a gateway of this version of Petalgate") from error

    @contextlib.contextmanager
    def _call(self, method: str, path: str, body: bytes | None, timeout: float) -> Iterator[HTTPResponse]:
        host = self._parts.hostname or ""
        headers = {**self._headers, "Content-Type": "application/json"}
        try:
            connection = (
                HTTPSConnection(host, self._port, timeout=_TIMEOUT_SECONDS, context=self._tls)
                if self._tls
                else HTTPConnection(host, self._port, timeout=_TIMEOUT_SECONDS)
            )
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(timeout)
                # A gateway that refuses a large body hangs up on the rest, and its answer says why.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, quote(self._parts.path, safe="/%") + path, body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
        except ssl.SSLCertVerificationError as error:
            raise CallError(
                f"the certificate of {self.url} is not trusted ({error.verify_message}); see --ca-file"
            ) from error
        except ConnectionRefusedError as error:
            raise CallError(f"no gateway listens at {self.url}; start one, or give --url") from error
        except (OSError, HTTPException, UnicodeError) as error:
            raise CallError(f"the connection to {self.url} failed: {error}") from error

    def _refusal(self, response: HTTPResponse) -> CallError:
        try:
            message = json.loads(response.read(_MAX_BYTES))["error"]["message"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return CallError(f"{self.url} answered {response.status} {response.reason}; is it a gateway?")
        if response.status == 401 and not self._headers:
            message = f"{self.url} needs a key; give it with --api-key or PETALGATE_API_KEY"
        return CallError(str(message))

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CallError(f"{self.url} did not answer in JSON; is it a gateway?") from error
