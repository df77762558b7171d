"""Why a request was refused or failed, in words that may be logged. An error's message can quote the client."""

import re
from collections.abc import Mapping
from typing import Any

from petalgate.pool.errors import GatewayError, GenerationFailedError
from petalgate.server.http.errors import error_body

CLIENT_CLOSED = "client_closed"
CRASHED = "generation_failed: the gateway failed"
# The messages of these codes hold only our own words and numbers. Any other message is left out.
_OWN_WORDS = (
    "clock_skew",
    "context_length_exceeded",
    "invalid_api_key",
    "invalid_cluster_secret",
    "model_unavailable",
    "rate_limit_exceeded",
    "request_too_large",
)
_MAX_CHARACTERS = 300
# The rest of a `param` can name the client's own keys, as in a JSON schema.
_TOP_FIELD = re.compile(r"[a-z_]{1,40}(?=$|[.\[])")


def reason_of_error(error: GatewayError) -> str:
    # With a cause, the message is that of an exception in the worker, whose log has it.
    if isinstance(error, GenerationFailedError):
        return f"generation_failed: {'the worker failed' if error.__cause__ else error}"[:_MAX_CHARACTERS]
    return reason_of_body(error_body(error)["error"])


def reason_of_body(error: Mapping[str, Any]) -> str:
    """`error` is that member of an error's body."""
    if error["code"] in _OWN_WORDS:
        return f"{error['code']}: {error['message']}"[:_MAX_CHARACTERS]
    field = _TOP_FIELD.match(error["param"] or "")
    return f"{error['code']}: {field[0]}" if field else str(error["code"])
