"""Authentication by API key, by a response's token, or by the cluster secret."""

import asyncio
import hmac
import logging
import re
import time
from dataclasses import dataclass

from petalgate.auth.quota import Quotas
from petalgate.auth.rate_limit import TokenizerLimiter
from petalgate.auth.signatures import BadSignatureError, SignatureVerifier
from petalgate.pool.errors import GatewayError
from petalgate.storage.database import StorageError
from petalgate.storage.keys import KeyRecord, KeyStore, digest_of
from petalgate_common.config.settings import GatewayOptions
from petalgate_common.security.secret import Secret, Signature

_log = logging.getLogger(__name__)

TOKEN_SECONDS = 600
_SAVE_SECONDS = 1


class BadKeyError(GatewayError):
    pass


@dataclass(frozen=True)
class Caller:
    admin: bool
    # None where the gateway has no keys, and for the cluster.
    key: KeyRecord | None = None
    # Set for a holder of the cluster secret.
    signature: Signature | None = None

    @property
    def owner(self) -> str:
        return self.key.digest if self.key else ""

    def owns(self, owner: str) -> bool:
        """What was stored before there were keys passes to the admins."""
        return owner == self.owner or (self.admin and not owner)


class Authenticator:
    """Turns a request's credentials into a `Caller`. The auth middleware calls it on the event loop.

    It owns the key store and each key's quotas, and saves their usage.
    """

    def __init__(self, settings: GatewayOptions, *, has_keys: bool) -> None:
        self.secret = settings.cluster_secret()
        self.quotas = Quotas()
        self.tokenizer_limiter = TokenizerLimiter()
        self._keys = KeyStore(settings.data_dir, settings.database)
        self._flag_keys = {d: KeyRecord(d, "--api-key", admin=True) for d in map(digest_of, settings.api_key)}
        self._has_keys = has_keys
        self._token_secret = Secret(Secret.generate())
        self._signatures = SignatureVerifier(self.secret) if self.secret else None

    async def has_keys(self) -> bool:
        """Once it is true it stays so, even if the keys' file is lost."""
        self._has_keys = self._has_keys or await self._keys.exist()
        return self._has_keys

    async def by_key(self, authorization: str) -> Caller:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise BadKeyError(
                "this gateway needs a key, in the header Authorization: Bearer KEY, or X-Api-Key"
            )
        return await self.by_owner(digest_of(key.strip()))

    async def by_owner(self, digest: str) -> Caller:
        # Clients read PETALGATE_API_KEY too, so a stored key can become --api-key by accident. Its record wins.
        key = await self._keys.find(digest) or self._flag_keys.get(digest)
        if key is None or key.revoked:
            raise BadKeyError("the key has been revoked" if key else "the key is wrong")
        return Caller(key.admin, key)

    def by_signature(self, signature: Signature, method: str, target: str, body: bytes) -> Caller:
        if not self._signatures:
            raise BadSignatureError("this gateway has no cluster secret; give it the same one, or give none")
        self._signatures.verify(signature, method, target, body)
        return Caller(admin=True, signature=signature)

    def token(self, response_id: str, expires_at: int) -> str:
        proof = self._token_secret.derive("token", response_id.encode(errors="replace"), b"%d" % expires_at)
        return f"{expires_at}.{proof.hex()}"

    def check_token(self, token: str, response_id: str) -> None:
        match = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", token)
        if not match or not hmac.compare_digest(token, self.token(response_id, int(match[1]))):
            raise BadKeyError("the token is not for this response, or the gateway has restarted")
        if int(match[1]) < time.time():
            raise BadKeyError("the token has expired")

    async def keep_saving_usage(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            await self.save_usage()

    async def save_usage(self) -> None:
        usage, self.quotas.unsaved = self.quotas.unsaved, {}
        try:
            if usage:
                await self._keys.add_usage(usage)
        except StorageError as error:
            _log.warning("the keys' usage is kept in memory for now: %s", error)
            for digest, used in usage.items():
                self.quotas.add_usage(digest, used)
