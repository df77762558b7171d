"""The gateway as the other machines see it: signed questions, checked answers, and faults with their causes."""

import contextlib
import hmac
import http.client
import json
import urllib.error
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from petalgate_proto import member
from petalgate_proto.cluster import PROBE_SECONDS, Endpoint
from petalgate_proto.process import StartupError
from petalgate_proto.reaching import explain
from petalgate_proto.secret import REPLY_HEADER, Secret

_M = TypeVar("_M", bound=BaseModel)

TIMEOUT_SECONDS = PROBE_SECONDS + 2
CLOCK_ADVICE = "the clocks must agree within 3 s, so set them by NTP"
_MAX_REPLY_BYTES = 64 * 2**20
_MAX_REFUSAL_BYTES = 8192


@dataclass(frozen=True)
class Rendezvous:
    url: str
    secret: Secret
    ca_file: Path | None = None
    # The gateway is a child of this process, and its certificate may name none of its local addresses.
    own: bool = False

    def ask(self, method: str, target: str, kind: type[_M], message: BaseModel | None = None) -> _M:
        body = message.model_dump_json().encode() if message else b""
        try:
            with member.call(
                self.url,
                method,
                target,
                body,
                self.secret,
                self.ca_file,
                TIMEOUT_SECONDS,
                verify=not self.own,
            ) as response:
                reply: bytes = response.read(_MAX_REPLY_BYTES)
                proof = response.headers.get(REPLY_HEADER, "")
        except urllib.error.HTTPError as error:
            raise StartupError(self._explain_refusal(error)) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self.unreachable(error) from error
        assert response.signature
        expected = self.secret.sign_reply(response.signature, reply)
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

    def locate(self, endpoint: Endpoint) -> Endpoint:
        return endpoint[0] or self.address[0], endpoint[1]

    def unreachable(self, error: BaseException) -> StartupError:
        return StartupError(f"this machine cannot reach the gateway at {self.url}: {explain(error)}")

    def _explain_refusal(self, error: urllib.error.HTTPError) -> str:
        code, message = read_refusal(error)
        if code == "clock_skew":
            return f"this machine's clock is more than a minute off the gateway's; {CLOCK_ADVICE}"
        if error.code in (401, 403):
            return f"the gateway at {self.url} refuses: {message}. Copy the command that `up` printed"
        if error.code == 404:
            return f"no gateway of this version of Petalgate answers at {self.url}; check the URL"
        return f"the gateway at {self.url} answers {error.code}: {message}"


def read_refusal(error: urllib.error.HTTPError) -> tuple[str, str]:
    """The code and message of an error body in OpenAI's form."""
    with (
        error,
        contextlib.suppress(
            OSError, ValueError, LookupError, TypeError, RecursionError, http.client.HTTPException
        ),
    ):
        found = json.loads(error.read(_MAX_REFUSAL_BYTES))["error"]
        return str(found["code"]), str(found["message"])
    return "", str(error.reason)
