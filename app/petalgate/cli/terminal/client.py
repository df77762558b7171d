"""The HTTP client of `petalgate status`, `chat` and `models`."""

import contextlib
import json
import ssl
from collections.abc import Generator, Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from petalgate.cli.terminal.escaping import one_line
from petalgate.cli.terminal.schemas import ChatChunk
from petalgate.cli.terminal.settings import ClientSettings
from petalgate_common.cluster.signed_http import read_at_most
from petalgate_common.errors import StartupError

_M = TypeVar("_M", bound=BaseModel)

_TIMEOUT_SECONDS = 10
# A request may wait in the gateway's queue before its first byte.
_STREAM_SILENCE_SECONDS = 300
_MAX_BYTES = 2**24


class CallError(StartupError):
    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class ApiClient:
    """Uses no proxy and follows no redirect, so the key goes to --url only. Each failure is a `CallError`."""

    def __init__(self, settings: ClientSettings) -> None:
        self.url = settings.url.rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            _ = parts.port  # Raises if it is out of range.
        except ValueError as error:
            raise StartupError(f"--url: {error}") from error
        if parts.username is not None or not parts.hostname:
            raise StartupError("--url: expected a host and no user name; a key goes in --api-key")
        self._base_url = f"{parts.scheme}://{parts.netloc}{parts.path}"
        self._auth = {"Authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}
        try:
            self._tls = parts.scheme == "https" and ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise StartupError(f"cannot read --ca-file {settings.ca_file}: {error}") from error

    def get(self, path: str) -> Any:
        with self._call("GET", path, None, _TIMEOUT_SECONDS) as response:
            return self._parse(read_at_most(response, _MAX_BYTES))

    def send(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with self._call(method, path, data, _TIMEOUT_SECONDS) as response:
            return self._parse(read_at_most(response, _MAX_BYTES))

    def stream(self, path: str, body: dict[str, Any]) -> Generator[ChatChunk]:
        """Closing the generator closes the connection, which stops the generation."""
        with self._call("POST", path, json.dumps(body).encode(), _STREAM_SILENCE_SECONDS) as response:
            for line in _lines(response):
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    chunk = self.validate(ChatChunk, self._parse(line[6:]))
                    if chunk.error:
                        raise CallError(chunk.error.message)
                    yield chunk
        raise CallError(f"the connection to {self.url} was lost in mid-reply")

    def validate(self, kind: type[_M], document: Any) -> _M:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            raise CallError(f"{self.url} is not a gateway of this version of Petalgate") from error

    @contextlib.contextmanager
    def _call(self, method: str, path: str, body: bytes | None, seconds: float) -> Iterator[httpx.Response]:
        headers = {**self._auth, "Content-Type": "application/json", "Accept-Encoding": "identity"}
        timeout = httpx.Timeout(seconds, connect=_TIMEOUT_SECONDS)
        try:
            with (
                httpx.Client(headers=headers, verify=self._tls, timeout=timeout, trust_env=False) as http,
                http.stream(method, self._base_url + path, content=body) as response,
            ):
                if response.status_code not in (200, 202):
                    raise self._status_error(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise self._connection_error(error) from error

    def _connection_error(self, error: BaseException) -> CallError:
        # httpx has one class for all failures to connect. The OSError behind it tells them apart.
        while not isinstance(error, OSError) and error.__context__:
            error = error.__context__
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = error.verify_message
            return CallError(f"the certificate of {self.url} is not trusted ({reason}); see --ca-file")
        if isinstance(error, ConnectionRefusedError):
            return CallError(f"no gateway listens at {self.url}; start one, or give --url")
        return CallError(f"the connection to {self.url} failed: {error}")

    def _status_error(self, response: httpx.Response) -> CallError:
        status = response.status_code
        try:
            message = json.loads(read_at_most(response, _MAX_BYTES))["error"]["message"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return CallError(f"{self.url} answered {status} {response.reason_phrase}; is it a gateway?")
        if status == 401 and not self._auth:
            message = f"{self.url} needs a key; give it with --api-key or PETALGATE_API_KEY"
        return CallError(str(message))

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CallError(f"{self.url} did not answer in JSON; is it a gateway?") from error


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Skips overlong lines. `iter_lines` has no bound, and also splits at U+2028, which JSON text may hold."""
    rest = b""
    for data in response.iter_raw():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
        if len(rest) > _MAX_BYTES:
            rest = b""
