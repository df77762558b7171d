"""The cluster secret. Only proofs and keys that derive from it ever leave a process."""

import hashlib
import hmac
import re
import secrets
import time
from typing import NamedTuple, Self

# A proof can be overheard, and a short secret could then be found by brute force offline.
MIN_CHARACTERS = 24
# The scheme of an `Authorization` header that a holder of the secret signs.
SCHEME = "Petalgate-Cluster"
# The header with which the gateway signs its answer to such a request.
REPLY_HEADER = "Petalgate-Proof"


class Signature(NamedTuple):
    time: int
    nonce: str
    proof: str

    @classmethod
    def parse(cls, authorization: str) -> Self | None:
        match = re.fullmatch(rf"{SCHEME} ([0-9]{{1,12}})\.([0-9a-f]{{32}})\.([0-9a-f]{{64}})", authorization)
        return cls(int(match[1]), match[2], match[3]) if match else None

    def __str__(self) -> str:
        return f"{SCHEME} {self.time}.{self.nonce}.{self.proof}"


class Secret:
    """Derives keys, and signs and verifies with HMAC-SHA256. It is immutable, so any thread may call it."""

    def __init__(self, text: str) -> None:
        self._key = text.encode()

    @staticmethod
    def generate() -> str:
        return secrets.token_hex(24)

    def derive(self, purpose: str, *parts: bytes) -> bytes:
        """32 bytes that serve as a key or as a proof. No two purposes or lists of parts give the same."""
        message = b"".join(len(part).to_bytes(8) + part for part in (purpose.encode(), *parts))
        return hmac.digest(self._key, message, hashlib.sha256)

    def verify_proof(self, proof: bytes, purpose: str, *parts: bytes) -> bool:
        return hmac.compare_digest(proof, self.derive(purpose, *parts))

    def sign(self, method: str, target: str, body: bytes = b"") -> Signature:
        """`target` is the path and query as they are sent. The text of the result is the `Authorization` header."""
        return self._signature(int(time.time()), secrets.token_hex(16), method, target, body)

    def verify_signature(self, signature: Signature, method: str, target: str, body: bytes) -> bool:
        expected = self._signature(signature.time, signature.nonce, method, target, body)
        return hmac.compare_digest(signature.proof, expected.proof)

    def sign_reply(self, request: Signature, body: bytes) -> str:
        return self.derive("reply", request.proof.encode(), body).hex()

    def _signature(self, at: int, nonce: str, method: str, target: str, body: bytes) -> Signature:
        proof = self.derive("request", f"{at} {nonce} {method} {target}".encode(), body)
        return Signature(at, nonce, proof.hex())
