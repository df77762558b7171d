"""The client with which `up`, `join` and `start` call their cluster's gateway."""

import hmac
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from petalgate_common.cluster.connectivity import describe_connection_error
from petalgate_common.cluster.messages import PROBE_SECONDS, Endpoint
from petalgate_common.cluster.signed_http import (
    ConnectionFailedError,
    RefusedError,
    read_at_most,
    signed_request,
)
from petalgate_common.errors import StartupError
from petalgate_common.security.secret import REPLY_HEADER, Secret, Signature

_M = TypeVar("_M", bound=BaseModel)

TIMEOUT_SECONDS = PROBE_SECONDS + 2
CLOCK_ADVICE = "the clocks must agree within 3 s, so set them by NTP"
_MAX_REPLY_BYTES = 64 * 2**20


class GatewayUnreachableError(StartupError):
    """The gateway gave no response, so it may only be starting."""


@dataclass(frozen=True)
class GatewayClient:
    """Signs each request, and checks that the reply proves the secret. It has no state, so any thread may call it."""

    url: str
    secret: Secret
    ca_file: Path | None = None
    # The gateway is a child of this process, and its certificate may name none of its local addresses.
    is_child_process: bool = False
    # The model that requests to /cluster/ are about; see `ModelOrder.key`.
    model_key: str = ""

    def request(self, method: str, target: str, kind: type[_M], message: BaseModel | None = None) -> _M:
        body = message.model_dump_json().encode() if message else b""
        if self.model_key and target.startswith("/cluster/"):
            target += f"?model={self.model_key}"
        try:
            with signed_request(
                self.url,
                method,
                target,
                body,
                self.secret,
                ca_file=self.ca_file,
                verify=not self.is_child_process,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                reply = read_at_most(response, _MAX_REPLY_BYTES)
        except RefusedError as error:
            raise StartupError(self._describe_refusal(error)) from error
        except ConnectionFailedError as error:
            raise self.unreachable(error) from error
        signature = Signature.parse(response.request.headers["Authorization"])
        assert signature
        proof, expected = response.headers.get(REPLY_HEADER, ""), self.secret.sign_reply(signature, reply)
        if target.startswith("/cluster/") and not hmac.compare_digest(proof.encode(), expected.encode()):
            raise StartupError(f"what answers at {self.url} does not hold the cluster secret; check the URL")
        try:
            return kind.model_validate_json(reply)
        except ValidationError as error:
            raise StartupError(
                f"cannot read the answer of {self.url} to {target}; install the same Petalgate on both machines"
            ) from error

    @property
    def address(self) -> tuple[str, int]:
        parts = urllib.parse.urlsplit(self.url)
        return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)

    def resolve_endpoint(self, endpoint: Endpoint) -> Endpoint:
        """An endpoint without a host is on the gateway's machine."""
        return endpoint[0] or self.address[0], endpoint[1]

    def unreachable(self, error: BaseException) -> GatewayUnreachableError:
        cause = describe_connection_error(error)
        return GatewayUnreachableError(f"this machine cannot reach the gateway at {self.url}: {cause}")

    def _describe_refusal(self, error: RefusedError) -> str:
        if error.code == "clock_skew":
            return f"this machine's clock is more than a minute off the gateway's; {CLOCK_ADVICE}"
        if error.status in (401, 403):
            return f"the gateway at {self.url} refuses: {error}. Copy the command that `up` printed"
        if error.status == 404:
            return f"no gateway of this version of Petalgate answers at {self.url}; check the URL"
        return f"the gateway at {self.url} answers {error.status}: {error}"
