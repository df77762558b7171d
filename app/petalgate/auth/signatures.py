"""Takes each request that the cluster secret has signed, once, and only while it is fresh."""

import threading
import time

from petalgate.pool.errors import GatewayError
from petalgate_proto.secret import Secret, Signature

_MAX_SKEW_SECONDS = 60


class BadProofError(GatewayError):
    pass


class ClockSkewError(GatewayError):
    pass


class Signatures:
    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        # Oldest first, with the time after which each is refused for its age.
        self._spent: dict[str, float] = {}
        self._lock = threading.Lock()

    def spend(self, signature: Signature, method: str, target: str, body: bytes = b"") -> None:
        if not self._secret.signed(signature, method, target, body):
            raise BadProofError("the cluster secret is wrong")
        now = time.time()
        if abs(skew := signature.time - now) > _MAX_SKEW_SECONDS:
            way = "ahead" if skew > 0 else "behind"
            raise ClockSkewError(f"the caller's clock is {abs(skew):.0f} s {way}; set it right")
        with self._lock:
            while self._spent and self._spent[oldest := next(iter(self._spent))] < now:
                del self._spent[oldest]
            if signature.proof in self._spent:
                raise BadProofError("this signature has been used before")
            self._spent[signature.proof] = signature.time + _MAX_SKEW_SECONDS
