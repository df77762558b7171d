"""Looks up keys without waiting for a write, and on PostgreSQL without a round trip for each request."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Collection

from petalgate.storage.database import StorageError
from petalgate.storage.keys import KeyRecord, KeyStore
from petalgate_common.security.secret import Secret

# How long what was read from PostgreSQL is believed, from the start of that read.
_VALID_SECONDS = 1
# What is used after this age is read again in the background, so that a busy key never waits.
_REFRESH_SECONDS = 0.5
_SNAPSHOT_SECONDS = 0.25


class KeyLookup:
    """Reads SQLite for each request. `KeyStore` answers from a snapshot while a write locks the file."""

    def __init__(self, store: KeyStore, flag_digests: Collection[str]) -> None:
        """`flag_digests` are those of --api-key, which are seldom stored."""
        self._store = store
        self._flag_digests = flag_digests
        # What all gateways on the database sign tokens with. Every read of PostgreSQL brings it.
        self.token_secret: Secret | None = None

    async def exist(self, *, fresh: bool = False) -> bool:
        return await self._store.exist()

    async def find(self, digest: str) -> KeyRecord | None:
        return await self._store.find(digest, likely_stored=digest not in self._flag_digests)

    async def load_token_secret(self) -> None:
        """SQLite holds none."""

    async def run(self) -> None:
        while True:
            # A request that meets the same error reports it.
            with contextlib.suppress(StorageError):
                await self._store.refresh_snapshot()
            await asyncio.sleep(_SNAPSHOT_SECONDS)


class KeyCache(KeyLookup):
    """Remembers PostgreSQL's keys for a second. Called on the event loop.

    An unknown key is always looked up, so a new one works at once. One read is under way at a time, and the next
    carries all that was asked meanwhile, so a flood of wrong keys does not queue in front of a right one.
    """

    def __init__(self, store: KeyStore, flag_digests: Collection[str]) -> None:
        super().__init__(store, flag_digests)
        # By digest, with the time at which its read began. It holds only stored keys and those of --api-key.
        self._keys: dict[str, tuple[KeyRecord | None, float]] = {}
        self._exist = (False, -float("inf"))
        self._wanted: set[str] = set()
        self._waiting: list[asyncio.Future[None]] = []
        self._reading: asyncio.Task[None] | None = None

    async def exist(self, *, fresh: bool = False) -> bool:
        age = time.monotonic() - self._exist[1]
        if fresh or age >= _VALID_SECONDS:
            await self._read()
        elif age >= _REFRESH_SECONDS:
            self._read_soon()
        return self._exist[0]

    async def find(self, digest: str) -> KeyRecord | None:
        key, read_at = self._keys.get(digest, (None, None))
        if read_at is not None:
            age = time.monotonic() - read_at
            # An --api-key that is not stored needs no database, so /metrics can be read while that is away.
            if age < _VALID_SECONDS or key is None:
                if age >= _REFRESH_SECONDS:
                    self._wanted.add(digest)
                    self._read_soon()
                return key
        self._wanted.add(digest)
        await self._read()
        return self._keys.get(digest, (None, None))[0]

    async def load_token_secret(self) -> None:
        if self.token_secret is None:
            await self._read()

    async def run(self) -> None:
        # The first read, which also covers each --api-key.
        self._read_soon()
        await asyncio.Event().wait()

    async def _read(self) -> None:
        """Waits for a read that begins after this call."""
        self._waiting.append(done := asyncio.get_running_loop().create_future())
        self._read_soon()
        await done

    def _read_soon(self) -> None:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_wanted())

    async def _read_wanted(self) -> None:
        while True:
            wanted, waiting = {*self._wanted, *self._flag_digests}, self._waiting
            self._wanted, self._waiting = set(), []
            began_at = time.monotonic()
            try:
                found, exist, secret = await self._store.look_up(wanted)
                self.token_secret = Secret(secret)
            # Whatever it is, those who wait must hear of it.
            except Exception as error:
                for done in (*waiting, *self._waiting):
                    if not done.cancelled():
                        done.set_exception(copy.copy(error))
                self._wanted, self._waiting = set(), []
                return
            self._exist = (exist, began_at)
            for digest in wanted:
                if digest in found or digest in self._flag_digests:
                    self._keys[digest] = (found.get(digest), began_at)
                else:
                    self._keys.pop(digest, None)
            for done in waiting:
                if not done.cancelled():
                    done.set_result(None)
            if not self._waiting:
                return
