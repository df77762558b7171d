"""Verifies requests that the cluster secret has signed."""

import threading
import time

from petalgate.pool.errors import GatewayError
from petalgate_common.security.secret import Secret, Signature

_MAX_SKEW_SECONDS = 60


class BadSignatureError(GatewayError):
    pass


class ClockSkewError(GatewayError):
    pass


class SignatureVerifier:
    """Accepts each signature once, and only while it is fresh. Any thread may call it."""

    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        # Oldest first, with the time after which each is refused for its age.
        self._seen: dict[str, float] = {}
        self._lock = threading.Lock()

    def verify(self, signature: Signature, method: str, target: str, body: bytes = b"") -> None:
        if not self._secret.verify_signature(signature, method, target, body):
            raise BadSignatureError("the cluster secret is wrong")
        now = time.time()
        if abs(skew := signature.time - now) > _MAX_SKEW_SECONDS:
            way = "ahead" if skew > 0 else "behind"
            raise ClockSkewError(f"the caller's clock is {abs(skew):.0f} s {way}; set it right")
        with self._lock:
            while self._seen and self._seen[oldest := next(iter(self._seen))] < now:
                del self._seen[oldest]
            if signature.proof in self._seen:
                raise BadSignatureError("this signature has been used before")
            self._seen[signature.proof] = signature.time + _MAX_SKEW_SECONDS
