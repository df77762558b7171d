"""Starts this machine's file server, which admits the same signed requests as the gateway does."""

import socket
from contextlib import AbstractContextManager

from petalgate.auth.signatures import BadSignatureError, ClockSkewError, SignatureVerifier
from petalgate_common.model_store.server import serve_files
from petalgate_common.model_store.store import ModelStore
from petalgate_common.security.secret import Secret, Signature


def run_file_server(
    listener: socket.socket, store: ModelStore, secret: Secret
) -> AbstractContextManager[None]:
    verifier = SignatureVerifier(secret)

    def check(signature: Signature, method: str, target: str) -> str | None:
        try:
            verifier.verify(signature, method, target)
        except (BadSignatureError, ClockSkewError) as error:
            return str(error)
        return None

    return serve_files(listener, store, check)
