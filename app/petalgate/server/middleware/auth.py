"""Decides who is calling and what they may call. A path that is not listed as public needs a key."""

import functools
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.auth.authenticator import Authenticator, BadKeyError, Caller
from petalgate.auth.signatures import BadSignatureError
from petalgate.pool.errors import GatewayError
from petalgate.server.http import errors
from petalgate.server.http.body import read_body
from petalgate.storage.keys import KEY_PREFIX
from petalgate.storage.responses import ResponseStore
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.config.values import is_loopback, split_address
from petalgate_common.security.secret import Signature

_PUBLIC = re.compile(
    r"/(|healthz|readyz|health|docs|openapi\.json|favicon\.ico|(console|docs|static-offline-docs)/.*)"
)
_ADMIN = re.compile(r"/(admin|metrics).*", re.DOTALL)
_CLUSTER = re.compile(r"/cluster.*", re.DOTALL)
_RESPONSE = re.compile(r"/v1/responses/([^/]+)")
# A key at its request limit can still cancel and display what it has begun.
_NOT_RATE_LIMITED = ("/v1/responses/", "/console/", "/admin/")
# The largest signed body is the list of a model's files.
_MAX_SIGNED_BYTES = 2**20
_PREFLIGHT_SECONDS = 600


class AuthMiddleware:
    """Checks the origin, then the key, token or signature, and sets `request.state.caller` for the route."""

    def __init__(
        self, app: ASGIApp, settings: GatewaySettings, authenticator: Authenticator, store: ResponseStore
    ) -> None:
        self._app = app
        self._settings = settings
        self._auth = authenticator
        self._store = store
        self._after_origin_check: ASGIApp = self._authenticate
        if settings.cors_origin:
            # Outside the check of keys: a preflight has none, and a page must be able to read a refusal.
            self._after_origin_check = CORSMiddleware(
                self._authenticate,
                allow_origins=settings.cors_origin,
                allow_methods=("GET", "POST", "DELETE"),
                allow_headers=("*",),
                expose_headers=("X-Request-Id", "Request-Id", "Retry-After"),
                max_age=_PREFLIGHT_SECONDS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # Any web page can make a browser post a form or plain text here, with no preflight.
        origin = headers.get("origin", "").lower()
        same_origin = not origin or origin.partition("://")[2] == headers.get("host", "").lower()
        if same_origin or {origin, "*"}.intersection(self._settings.cors_origin):
            await self._after_origin_check(scope, receive, send)
        else:
            message = f"the web origin {origin[:200]} is not allowed; see --cors-origin"
            await errors.error_response(errors.ForeignOriginError(message), scope["path"])(
                scope, receive, send
            )

    async def _authenticate(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        try:
            # Health checks and the cluster's own calls need no database.
            if not self._settings.no_auth and not _is_local_host(
                host := request.headers.get("host", "localhost")
            ):
                await self._refuse_without_keys(request, host)
            if not (request.method in ("GET", "HEAD") and _PUBLIC.fullmatch(path)):
                if signature := Signature.parse(request.headers.get("authorization", "")):
                    body = await read_body(request, _MAX_SIGNED_BYTES)
                    caller = self._auth.by_signature(signature, request.method, _request_target(scope), body)
                    receive = _replay_body(body, receive)
                else:
                    caller = (
                        await self._identify(request) if await self._has_keys(request) else Caller(admin=True)
                    )
                # Before the check, so that the log line of a refusal has the key's name.
                request.state.caller = caller
                await self._authorize(caller, request.method, path)
        except GatewayError as error:
            await errors.error_response(error, path)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _has_keys(self, request: Request) -> bool:
        # The first key counts as itself from its first request on.
        sent = request.headers.get("authorization", "") + request.headers.get("x-api-key", "")
        return await self._auth.has_keys(fresh=KEY_PREFIX in sent)

    async def _refuse_without_keys(self, request: Request, host: str) -> None:
        # Against DNS rebinding: a page whose name was pointed at 127.0.0.1 passes the origin check.
        if not await self._has_keys(request):
            message = f"without a key, the gateway answers only as localhost, not as {host[:200]!r}"
            raise errors.ForeignHostError(message)

    async def _identify(self, request: Request) -> Caller:
        response = request.method == "GET" and _RESPONSE.fullmatch(request.scope["path"])
        if not response or "token" not in request.query_params:
            return await self._by_headers(request.headers)
        await self._auth.load_token_secret()
        self._auth.check_token(request.query_params["token"], response[1])
        stored = await self._store.get(response[1])
        # A token stops working when the key that owns the response is revoked.
        return await self._auth.by_owner(stored.owner) if stored and stored.owner else Caller(admin=False)

    async def _by_headers(self, headers: Headers) -> Caller:
        """Anthropic's clients send X-Api-Key, a bearer token, or both with a stand-in for one."""
        try:
            return await self._auth.by_key(headers.get("authorization", ""))
        except BadKeyError:
            if not headers.get("x-api-key"):
                raise
        return await self._auth.by_key(f"Bearer {headers['x-api-key']}")

    async def _authorize(self, caller: Caller, method: str, path: str) -> None:
        if caller.signature:
            if not (_ADMIN.fullmatch(path) or _CLUSTER.fullmatch(path)):
                raise BadKeyError("the cluster secret is no API key")
        elif _CLUSTER.fullmatch(path) or (path.startswith("/admin/workers") and self._auth.secret):
            raise BadSignatureError("only a holder of the cluster secret may call this; give --secret")
        elif _ADMIN.fullmatch(path) and not caller.admin:
            raise errors.AdminRequiredError(
                "this needs an admin key; make one with petalgate keys create NAME --admin"
            )
        elif caller.key and method == "POST" and not path.startswith(_NOT_RATE_LIMITED):
            await self._auth.quotas.take_request(caller.key)


@functools.lru_cache(16)
def _is_local_host(header: str) -> bool:
    try:
        host = split_address(header, default_port=0)[0].lower()
    except ValueError:
        host = header
    return is_loopback(host) or host.endswith(".localhost")


def _request_target(scope: Scope) -> str:
    target: bytes = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    return target.decode("latin-1")


def _replay_body(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
