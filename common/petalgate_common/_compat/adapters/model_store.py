"""The release's HTTP client on urllib, and its downloader with the hub built in."""

import contextlib
import http.client
import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

from petalgate_common.cluster.connectivity import describe_connection_error
from petalgate_common.cluster.messages import BlockClaim, BlockGrant
from petalgate_common.config.provision_messages import JoinParams
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.store import ModelStore
from petalgate_common.security.secret import Secret, Signature


class Answer(http.client.HTTPResponse):
    # Of its request, against which `Secret.sign_reply` checks it.
    signature: Signature | None


def call(
    url: str,
    method: str,
    target: str,
    body: bytes = b"",
    secret: Secret | None = None,
    ca_file: Path | None = None,
    timeout: float = 5,
    api_key: str | None = None,
    *,
    verify: bool = True,
) -> Answer:
    """Its callers rely on urllib's response and errors, so it cannot be built on `signed_request`."""
    headers = {"Content-Type": "application/json"}
    signature = secret.sign(method, target, body) if secret else None
    if signature or api_key:
        headers["Authorization"] = str(signature or f"Bearer {api_key}")
    # It has no handler for proxies or for redirects.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPDefaultErrorHandler())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    if url.startswith("https:"):
        context = ssl.create_default_context(cafile=ca_file) if verify else ssl._create_unverified_context()
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
    else:
        opener.add_handler(urllib.request.HTTPHandler())
    address = url.rstrip("/").removesuffix("/v1") + target
    request = urllib.request.Request(address, body or None, headers, method=method)
    answer = cast(Answer, opener.open(request, timeout=timeout))
    answer.signature = signature
    return answer


def read_refusal(error: urllib.error.HTTPError) -> tuple[str, str]:
    unreadable = (OSError, ValueError, LookupError, TypeError, RecursionError, http.client.HTTPException)
    with error, contextlib.suppress(*unreadable):
        found = json.loads(error.read(8192))["error"]
        return str(found["code"]), str(found["message"])
    return "", str(error.reason)


def explain(error: BaseException) -> str:
    reason = getattr(error, "reason", None)
    return describe_connection_error(reason if isinstance(reason, BaseException) else error)


class Supply:
    def __init__(
        self, shelf: ModelStore, enrolment: JoinParams | None = None, secret: Secret | None = None
    ) -> None:
        # By name, since the other adapters of this file must work without the worker's dependencies.
        hub = resolve_name("petalgate_worker.provision.hub_client:hub_for")(shelf)
        self._downloader, self._params = ModelDownloader(shelf, hub, enrolment, secret), enrolment

    def adopt(self, copy: Path | None) -> None:
        self._downloader.add_local_copy(copy)

    def get(self, names: Iterable[str]) -> None:
        self._downloader.fetch(names)

    def claim(self, num_blocks: int) -> range:
        gateway = self._downloader.gateway
        assert gateway and self._params
        claim = BlockClaim(machine=self._params.machine, num_blocks=num_blocks)
        request = partial(gateway.request, "POST", "/cluster/claims", BlockGrant, claim)
        return range(*self._downloader.retry(request).blocks)
