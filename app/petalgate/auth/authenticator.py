"""Authentication by API key, by a response's token, or by the cluster secret."""

import asyncio
import hmac
import re
import time
from dataclasses import dataclass

from petalgate.auth.key_cache import KeyCache, KeyLookup
from petalgate.auth.quota import Quotas
from petalgate.auth.rate_limit import TokenizerLimiter
from petalgate.auth.shared_quota import SharedQuotas
from petalgate.auth.signatures import BadSignatureError, SignatureVerifier
from petalgate.auth.usage_writer import UsageWriter
from petalgate.pool.errors import GatewayError
from petalgate.storage.keys import KEYS_SCHEMA, KeyRecord, KeyStore, digest_of
from petalgate.storage.schema import open_database
from petalgate_common.async_tasks import race
from petalgate_common.config.settings import GatewayOptions
from petalgate_common.security.secret import Secret, Signature

TOKEN_SECONDS = 600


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
        folder, url = settings.data_dir, settings.database
        # With its own connection, so that no request waits behind a commit of usage.
        self.quotas = SharedQuotas(open_database(KEYS_SCHEMA, folder, url)) if url else Quotas()
        self.tokenizer_limiter = TokenizerLimiter()
        self._flag_keys = {d: KeyRecord(d, "--api-key", admin=True) for d in map(digest_of, settings.api_key)}
        store = KeyStore(folder, url)
        self._keys = (KeyCache if url else KeyLookup)(store, self._flag_keys)
        self._usage = UsageWriter(store, self.quotas, folder / "unsaved-usage" if url else None)
        self._has_keys = has_keys
        self._own_token_secret = self.secret or Secret(Secret.generate())
        self._signatures = SignatureVerifier(self.secret) if self.secret else None

    async def has_keys(self, *, fresh: bool = False) -> bool:
        """Once it is true it stays so, even if the keys are lost. Unless `fresh`, a no may be a second old."""
        if not self._has_keys and await self._keys.exist(fresh=fresh):
            self._has_keys = True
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
        self.quotas.note_limits(key)
        return Caller(key.admin, key)

    def by_signature(self, signature: Signature, method: str, target: str, body: bytes) -> Caller:
        if not self._signatures:
            raise BadSignatureError("this gateway has no cluster secret; give it the same one, or give none")
        self._signatures.verify(signature, method, target, body)
        return Caller(admin=True, signature=signature)

    async def load_token_secret(self) -> None:
        """Reads the database's secret, if no check of a key has yet. Call it before `check_token`."""
        await self._keys.load_token_secret()

    def token(self, response_id: str, expires_at: int) -> str:
        secret = self._keys.token_secret or self._own_token_secret
        proof = secret.derive("token", response_id.encode(errors="replace"), b"%d" % expires_at)
        return f"{expires_at}.{proof.hex()}"

    def check_token(self, token: str, response_id: str) -> None:
        match = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", token)
        if not match or not hmac.compare_digest(token, self.token(response_id, int(match[1]))):
            raise BadKeyError("the token is not for this response, or the gateway has restarted")
        if int(match[1]) < time.time():
            raise BadKeyError("the token has expired")

    async def keep_saving_usage(self) -> None:
        """Also keeps the keys in memory fresh, and this gateway's share of their limits."""
        await race(self._usage.run(), self._keys.run(), self.quotas.run())

    async def save_usage(self) -> None:
        await asyncio.gather(self._usage.flush(), self.quotas.flush())
