"""API keys and their usage. Only a key's SHA-256 is kept, which is enough for 192 random bits."""

import hashlib
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from petalgate.storage.database import Connection
from petalgate.storage.schema import Schema, open_database
from petalgate_common.errors import StartupError

# With a rollback journal, keys can still be read from a full disk.
_PRAGMAS = "PRAGMA synchronous = EXTRA;"
_FORMATS = [
    [
        """CREATE TABLE keys (
            digest TEXT PRIMARY KEY,
            name TEXT NOT NULL,
            admin INTEGER NOT NULL,
            -- Null: no limit.
            requests_per_minute INTEGER,
            tokens_per_minute INTEGER,
            max_concurrent INTEGER,
            created REAL NOT NULL,
            revoked REAL,
            requests INTEGER NOT NULL,
            prompt_tokens INTEGER NOT NULL,
            completion_tokens INTEGER NOT NULL
        )""",
        "CREATE UNIQUE INDEX keys_by_name ON keys (name) WHERE revoked IS NULL",
    ]
]
_POSTGRES_FORMATS = [
    [
        """CREATE TABLE keys (
            digest TEXT PRIMARY KEY,
            name TEXT NOT NULL,
            admin BOOLEAN NOT NULL,
            requests_per_minute BIGINT,
            tokens_per_minute BIGINT,
            max_concurrent BIGINT,
            created DOUBLE PRECISION NOT NULL,
            revoked DOUBLE PRECISION,
            requests BIGINT NOT NULL,
            prompt_tokens BIGINT NOT NULL,
            completion_tokens BIGINT NOT NULL
        )""",
        "CREATE UNIQUE INDEX keys_by_name ON keys (name) WHERE revoked IS NULL",
    ]
]
KEYS_SCHEMA = Schema("keys", _PRAGMAS, _FORMATS, _POSTGRES_FORMATS)


class KeyRecord(NamedTuple):
    digest: str
    name: str
    admin: bool
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    created: float = 0
    revoked: float | None = None
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class KeyLimits(NamedTuple):
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None


class KeyUsage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def add_usage_in(db: Connection, digest: str, usage: KeyUsage) -> None:
    """Adds to a key's usage as part of the caller's transaction. A digest that is not stored is ignored.

    On PostgreSQL another store may call it, if its `Schema.uses` has `KEYS_SCHEMA`. It locks the key's row, so
    call it last, and for several keys in the order of their digests.
    """
    increments = ", ".join(f"{name} = {name} + ?" for name in KeyUsage._fields)
    db.execute(f"UPDATE keys SET {increments} WHERE digest = ?", (*usage, digest))


class KeyStore:
    """Owns the digest, limits and usage of each API key. Called on an event loop.

    They are in `keys.sqlite3` in the folder, or in PostgreSQL if `database` is its URL.
    """

    def __init__(self, folder: Path, database: str | None = None) -> None:
        self._database = open_database(KEYS_SCHEMA, folder, database)

    async def create(self, name: str, admin: bool, limits: KeyLimits) -> str:
        """Returns the key, once its digest is on the disk. It cannot be recovered later."""
        text = f"pg-{secrets.token_hex(24)}"
        key = KeyRecord(digest_of(text), name, admin, *limits, created=time.time())

        query = f"INSERT INTO keys VALUES ({', '.join('?' * len(key))}) ON CONFLICT DO NOTHING"
        if not await self._database.call(lambda db: db.execute(query, key).rowcount, 0, make=True):
            raise StartupError(f"there is already a key {name!r}; revoke it, or choose another name")
        return text

    async def revoke(self, name: str) -> bool:
        query = "UPDATE keys SET revoked = ? WHERE name = ? AND revoked IS NULL"
        return await self._database.call(lambda db: db.execute(query, (time.time(), name)).rowcount, 0) > 0

    async def all(self) -> list[KeyRecord]:
        return await self._select("ORDER BY created")

    async def exist(self) -> bool:
        """Revoked ones count, so that revoking the last key does not open the gateway to all."""
        return bool(await self._select("LIMIT 1"))

    async def find(self, digest: str) -> KeyRecord | None:
        return next(iter(await self._select("WHERE digest = ?", digest)), None)

    async def add_usage(self, usage: Mapping[str, KeyUsage]) -> None:
        def add(db: Connection) -> None:
            for digest in sorted(usage):
                add_usage_in(db, digest, usage[digest])

        await self._database.call(add, None)

    async def _select(self, clause: str, *values: str) -> list[KeyRecord]:
        query = f"SELECT {', '.join(KeyRecord._fields)} FROM keys {clause}"
        rows: list[Any] = await self._database.read(lambda db: db.execute(query, values).fetchall(), [])
        return [KeyRecord(*row)._replace(admin=bool(row[2])) for row in rows]
