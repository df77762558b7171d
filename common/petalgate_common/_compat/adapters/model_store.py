"""An HTTP request from a member of the cluster to its gateway."""

import ssl
import urllib.request
from http.client import HTTPResponse
from pathlib import Path
from typing import cast

from petalgate_proto.secret import Secret, Signature


class Answer(HTTPResponse):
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
    """Raises what `urllib` does. The caller closes the answer."""
    headers = {"Content-Type": "application/json"}
    signature = secret.sign(method, target, body) if secret else None
    if signature or api_key:
        headers["Authorization"] = str(signature or f"Bearer {api_key}")
    # No proxy handler, since proxy variables are for the internet; and none for redirects.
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
