"""What every request passes before it is routed. A path that is not listed here needs a key."""

import re
import time

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from petalgate.access.authority import Authority, BadKeyError, Caller
from petalgate.access.signatures import BadProofError
from petalgate.api.body import read_body
from petalgate.api.errors import AdminRequiredError, ForeignHostError, ForeignOriginError, error_response
from petalgate.api.responses.store import Store
from petalgate.pool.errors import GatewayError
from petalgate_proto.secret import Signature
from petalgate_proto.settings import GatewaySettings
from petalgate_proto.values import is_loopback, split_address

_PUBLIC = re.compile(
    r"/(|healthz|readyz|health|docs|openapi\.json|favicon\.ico|(console|docs|static-offline-docs)/.*)"
)
_ADMIN = re.compile(r"/(admin|metrics).*", re.DOTALL)
_CLUSTER = re.compile(r"/cluster.*", re.DOTALL)
_RESPONSE = re.compile(r"/v1/responses/([^/]+)")
# Room for the list of a model's files.
_MAX_SIGNED_BYTES = 2**20
_PREFLIGHT_SECONDS = 600


class Guard:
    def __init__(self, app: ASGIApp, settings: GatewaySettings, authority: Authority, store: Store) -> None:
        self._app = app
        self._settings = settings
        self._authority = authority
        self._store = store
        self._admit: ASGIApp = self._authenticate
        if settings.cors_origin:
            # Outside the check of keys: a preflight has none, and a page must be able to read a refusal.
            self._admit = CORSMiddleware(
                self._authenticate,
                allow_origins=settings.cors_origin,
                allow_methods=("GET", "POST", "DELETE"),
                allow_headers=("*",),
                expose_headers=("X-Request-Id", "Retry-After"),
                max_age=_PREFLIGHT_SECONDS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # Any web page can make a browser post a form or plain text here, with no preflight.
        origin = headers.get("origin", "").lower()
        own = not origin or origin.partition("://")[2] == headers.get("host", "").lower()
        if own or {origin, "*"}.intersection(self._settings.cors_origin):
            await self._admit(scope, receive, send)
        else:
            error = ForeignOriginError(f"the web origin {origin[:200]} is not allowed; see --cors-origin")
            await error_response(error)(scope, receive, send)

    async def _authenticate(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        try:
            keyed = await self._authority.keyed()
            if not keyed and not self._settings.no_auth:
                _refuse_foreign_host(request.headers.get("host", "localhost"))
            if not (request.method in ("GET", "HEAD") and _PUBLIC.fullmatch(path)):
                if signature := Signature.parse(request.headers.get("authorization", "")):
                    body = await read_body(request, _MAX_SIGNED_BYTES)
                    caller = self._authority.by_signature(signature, request.method, _target(scope), body)
                    receive = _replaying(body, receive)
                else:
                    caller = await self._identify(request) if keyed else Caller(admin=True)
                self._authorize(caller, request.method, path)
                request.state.caller = caller
        except GatewayError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _identify(self, request: Request) -> Caller:
        response = request.method == "GET" and _RESPONSE.fullmatch(request.scope["path"])
        if not response or "token" not in request.query_params:
            return await self._authority.by_key(request.headers.get("authorization", ""))
        self._authority.check_token(request.query_params["token"], response[1])
        stored = await self._store.get(response[1])
        # A token dies with its key.
        return (
            await self._authority.by_owner(stored.owner) if stored and stored.owner else Caller(admin=False)
        )

    def _authorize(self, caller: Caller, method: str, path: str) -> None:
        if caller.signature:
            if not (_ADMIN.fullmatch(path) or _CLUSTER.fullmatch(path)):
                raise BadKeyError("the cluster secret is no API key")
        elif _CLUSTER.fullmatch(path) or (path.startswith("/admin/workers") and self._authority.secret):
            raise BadProofError("only a holder of the cluster secret may call this; give --secret")
        elif _ADMIN.fullmatch(path) and not caller.admin:
            raise AdminRequiredError(
                "this needs an admin key; make one with petalgate keys create NAME --admin"
            )
        elif caller.key and method == "POST" and _does_work(path):
            self._authority.quotas.count_request(caller.key, time.monotonic())


def _does_work(path: str) -> bool:
    """A key at its limit can still follow, show and cancel what it has begun."""
    return not path.startswith(("/v1/responses/", "/console/", "/admin/"))


def _refuse_foreign_host(header: str) -> None:
    # A page whose own name was pointed at 127.0.0.1 is of the same origin to the browser.
    try:
        host = split_address(header, default_port=0)[0].lower()
    except ValueError:
        host = header
    if not (is_loopback(host) or host.endswith(".localhost")):
        raise ForeignHostError(
            f"without a key, the gateway answers only as localhost, not as {header[:200]!r}"
        )


def _target(scope: Scope) -> str:
    target: bytes = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    return target.decode("latin-1")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
