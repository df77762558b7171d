"""HTTP requests that the cluster secret signs, to the gateway or to another machine's file server."""

import contextlib
import json
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx

from petalgate_common.cluster.connectivity import describe_connection_error
from petalgate_common.security.secret import Secret

_MAX_ERROR_BODY_BYTES = 8192


class ConnectionFailedError(Exception):
    """No whole response arrived. The message gives the cause in plain words."""

    @property
    def timed_out(self) -> bool:
        return isinstance(self.__cause__, httpx.TimeoutException)


class RefusedError(Exception):
    """A status other than 2xx, with the code and message of a body in OpenAI's error format."""

    def __init__(self, response: httpx.Response) -> None:
        self.status, self.code, message = response.status_code, "", response.reason_phrase
        with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError, RecursionError):
            error = json.loads(read_at_most(response, _MAX_ERROR_BODY_BYTES))["error"]
            self.code, message = str(error["code"]), str(error["message"])
        super().__init__(message)


@contextlib.contextmanager
def signed_request(
    url: str,
    method: str,
    target: str,
    body: bytes = b"",
    secret: Secret | None = None,
    *,
    api_key: str | None = None,
    ca_file: Path | None = None,
    verify: bool = True,
    timeout: float = 5,
) -> Iterator[httpx.Response]:
    """Yields a 2xx response whose body is unread. `target` is the path and query, which the signature covers."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if secret or api_key:
        headers["Authorization"] = str(secret.sign(method, target, body)) if secret else f"Bearer {api_key}"
    try:
        tls = verify and url.startswith("https:") and ssl.create_default_context(cafile=ca_file)
        full_url = url.rstrip("/").removesuffix("/v1") + target
        # Proxy variables are meant for the internet. httpx follows no redirect, which would leak the signature.
        with httpx.stream(
            method, full_url, content=body, headers=headers, verify=tls, timeout=timeout, trust_env=False
        ) as response:
            if not response.is_success:
                raise RefusedError(response)
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise ConnectionFailedError(describe_connection_error(error)) from error


def read_at_most(response: httpx.Response, limit_bytes: int) -> bytes:
    return next(response.iter_raw(limit_bytes), b"")
