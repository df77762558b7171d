"""The one table from the gateway's errors to HTTP statuses and error bodies, in OpenAI's shape or Anthropic's."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from petalgate.auth.authenticator import BadKeyError
from petalgate.auth.signatures import BadSignatureError, ClockSkewError
from petalgate.cluster.models.errors import ModelChangeFailedError, ModelConflictError
from petalgate.pool import errors
from petalgate.server.http.encoding import json_response
from petalgate.storage.database import DatabaseAwayError, FileLockedError, StorageError
from petalgate_common.logs import REQUEST_ID

# Under this path, errors have Anthropic's shape.
MESSAGES_PATH = "/v1/messages"
_MAX_MESSAGE_CHARACTERS = 4000
_DATABASE_AWAY = "the database is away; try again soon. The gateway's log has the cause"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    500: "api_error",
    503: "overloaded_error",
}


class TooLargeError(errors.GatewayError):
    """A body, or the stored responses that it refers to, exceeds --max-body."""


class NotFoundError(errors.GatewayError):
    """There is no such stored response, output item or console file."""


class PreviousResponseNotFoundError(errors.GatewayError):
    """`previous_response_id` names no stored response."""


class AdminRequiredError(errors.GatewayError):
    """The key is valid, but the route needs an admin key."""


class ForeignHostError(errors.GatewayError):
    """A gateway without keys was addressed by a name other than localhost."""


class ForeignOriginError(errors.GatewayError):
    """The request comes from a web page that --cors-origin does not list."""


_STATUS_AND_CODE: dict[type[errors.GatewayError], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request"),
    errors.TooLongError: (400, "context_length_exceeded"),
    errors.WrongModelKindError: (400, "wrong_model_kind"),
    PreviousResponseNotFoundError: (400, "previous_response_not_found"),
    BadKeyError: (401, "invalid_api_key"),
    BadSignatureError: (401, "invalid_cluster_secret"),
    ClockSkewError: (401, "clock_skew"),
    AdminRequiredError: (403, "admin_required"),
    ForeignHostError: (403, "foreign_host"),
    ForeignOriginError: (403, "foreign_origin"),
    errors.UnknownModelError: (404, "model_not_found"),
    NotFoundError: (404, "not_found"),
    errors.GenerationCancelledError: (409, "cancelled"),
    ModelConflictError: (409, "model_conflict"),
    ModelChangeFailedError: (409, "model_change_failed"),
    TooLargeError: (413, "request_too_large"),
    errors.OverloadedError: (429, "rate_limit_exceeded"),
    errors.GenerationFailedError: (500, "generation_failed"),
    StorageError: (500, "storage_failed"),
    FileLockedError: (500, "storage_failed"),
    DatabaseAwayError: (503, "database_unavailable"),
    errors.UnavailableError: (503, "model_unavailable"),
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error
    request_id: str


class MessagesErrorBody(ErrorBody):
    type: Literal["error"] = "error"


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"default": {"model": ErrorBody, "description": "Error"}}
MESSAGES_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {"model": MessagesErrorBody, "description": "Error"}
}


def error_body(error: errors.GatewayError, path: str = "") -> dict[str, Any]:
    # The cause names the database's host and user, and this caller's key may be unchecked.
    message = _DATABASE_AWAY if isinstance(error, DatabaseAwayError) else str(error)
    return build_error_body(*_STATUS_AND_CODE[type(error)], message, error.param, path)


def error_response(error: errors.GatewayError, path: str = "") -> Response:
    status, _ = _STATUS_AND_CODE[type(error)]
    headers = {"Retry-After": str(error.retry_seconds)} if status in (429, 503) else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return json_response(error_body(error, path), status, headers)


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(errors.GatewayError)
    async def refused(request: Request, error: errors.GatewayError) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        # A union gives an error for each branch. The deepest one is about the form that the client meant.
        problems = error.errors()
        same_field = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
        deepest = max(same_field, key=lambda problem: len(problem["loc"]))
        return error_response(_to_gateway_error(deepest, error.body), request.scope["path"])

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        body = build_error_body(error.status_code, code, message, None, request.scope["path"])
        return json_response(body, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return error_response(
            errors.GenerationFailedError("the gateway failed; its log has the cause"), request.scope["path"]
        )


def build_error_body(
    status: int, code: str, message: str, param: str | None, path: str = ""
) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    text = message[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
    error = Error(message=text, type="rate_limit_error" if status == 429 else kind, param=param, code=code)
    if path.startswith(MESSAGES_PATH):
        error.type = _ANTHROPIC_TYPES.get(status, error.type)
        return MessagesErrorBody(error=error, request_id=REQUEST_ID.get()).model_dump()
    return ErrorBody(error=error, request_id=REQUEST_ID.get()).model_dump()


def _to_gateway_error(problem: Mapping[str, Any], body: Any) -> errors.InvalidRequestError:
    path = _without_tags(
        [part for part in problem["loc"][1:] if isinstance(part, int) or _is_field(part)], body
    )
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("model_attributes_type", "model_type", "missing") and not path:
        message = "the body must be a JSON object"
    elif problem["type"] in ("model_attributes_type", "model_type"):
        message = "expected a JSON object"
    return errors.InvalidRequestError(f"{param}: {message}" if param else message, param or None)


def _without_tags(path: list[str | int], value: Any) -> list[str | int]:
    """Where a union is told apart by `type`, pydantic puts that type in the path."""
    kept = []
    tag = None
    for part, following in zip_longest(path, path[1:]):
        # A block of the type "text" also has a field of that name.
        if part == tag and (part not in value or following == part):
            tag = None
            continue
        kept.append(part)
        is_index = isinstance(value, list) and isinstance(part, int) and part < len(value)
        value = value[part] if is_index else value.get(part) if isinstance(value, dict) else None
        # An input item is a message by default.
        tag = str(value.get("type") or "message") if isinstance(value, dict) else None
    return kept


def _is_field(part: str) -> bool:
    """Pydantic also puts the name of a union's branch in the path."""
    return part.isidentifier() and part.islower() and part not in ("str", "int", "float", "bool", "none")
