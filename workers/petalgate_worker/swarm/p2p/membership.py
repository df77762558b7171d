"""Who belongs to a swarm that has a cluster secret.

A proof is an HMAC over the ids of its sender and its receiver. libp2p authenticates both ends of every
stream, so a proof is of no use to anyone else, nor in the other direction, and needs no nonce or clock.
"""

from __future__ import annotations

import enum
import logging
import time
from typing import TYPE_CHECKING, Literal

from petalgate_common.security.secret import Secret

if TYPE_CHECKING:
    from hivemind.p2p import PeerID

_log = logging.getLogger(__name__)

_MAX_VERIFIED = 1024
# Strangers can make up ids, and must not fill the log.
_MAX_REPORTS = 16
_REPORT_SECONDS = 60

_Purpose = Literal["dht", "hello"]


class SecretMismatch(enum.Enum):
    MISSING = "{checker} has a cluster secret and {other} has none"
    UNEXPECTED = "{other} has a cluster secret and {checker} has none"
    DIFFERENT = "{checker} and {other} have different cluster secrets"

    def explain(self, checker: str, other: str) -> str:
        return self.value.format(checker=checker, other=other)


class Membership:
    """Makes and checks proofs, and remembers the peers whose proof was right. The event loop calls it."""

    def __init__(self, secret: Secret | None, own_id: PeerID) -> None:
        self._secret = secret
        self._own_id: bytes = own_id.to_bytes()
        # Least recently verified first.
        self._verified: dict[PeerID, None] = {}
        self._reported: dict[PeerID, float] = {}

    @property
    def open(self) -> bool:
        return self._secret is None

    def prove(self, purpose: _Purpose, peer: PeerID) -> bytes:
        return self._secret.derive(purpose, self._own_id, peer.to_bytes()) if self._secret else b""

    def check(self, purpose: _Purpose, peer: PeerID, proof: bytes) -> SecretMismatch | None:
        if self._secret is None:
            return SecretMismatch.UNEXPECTED if proof else None
        if not self._secret.verify_proof(proof, purpose, peer.to_bytes(), self._own_id):
            return SecretMismatch.DIFFERENT if proof else SecretMismatch.MISSING
        self._verified.pop(peer, None)
        self._verified[peer] = None
        if len(self._verified) > _MAX_VERIFIED:
            del self._verified[next(iter(self._verified))]
        return None

    def admits(self, peer: PeerID) -> bool:
        return self.open or peer in self._verified

    def report(self, peer: PeerID, reason: str) -> None:
        now = time.monotonic()
        self._reported = {other: at for other, at in self._reported.items() if now - at < _REPORT_SECONDS}
        if peer not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported[peer] = now
            _log.warning("not in one swarm with peer %s: %s", peer, reason)
