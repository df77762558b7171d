"""API keys, in SQLite. Only a key's SHA-256 is kept, which is enough for 192 random bits."""

import hashlib
import secrets
import sqlite3
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from petalgate.storage.database import Database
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


class KeyStore:
    """Owns `keys.sqlite3`: the digest, limits and usage of each API key. Called on an event loop."""

    def __init__(self, folder: Path) -> None:
        self._database = Database(folder / "keys.sqlite3", _PRAGMAS, _FORMATS)

    async def create(self, name: str, admin: bool, limits: KeyLimits) -> str:
        """Returns the key, once its digest is on the disk. It cannot be recovered later."""
        text = f"pg-{secrets.token_hex(24)}"
        key = KeyRecord(digest_of(text), name, admin, *limits, created=time.time())

        def create(db: sqlite3.Connection) -> None:
            try:
                db.execute(f"INSERT INTO keys VALUES ({', '.join('?' * len(key))})", key)
            except sqlite3.IntegrityError as error:
                advice = "revoke it, or choose another name"
                raise StartupError(f"there is already a key {name!r}; {advice}") from error

        await self._database.call(create, None, make=True)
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
        increments = ", ".join(f"{name} = {name} + ?" for name in KeyUsage._fields)
        query = f"UPDATE keys SET {increments} WHERE digest = ?"
        rows = [(*used, digest) for digest, used in usage.items()]
        await self._database.call(lambda db: db.executemany(query, rows), None)

    async def _select(self, clause: str, *values: str) -> list[KeyRecord]:
        query = f"SELECT {', '.join(KeyRecord._fields)} FROM keys {clause}"
        rows: list[Any] = await self._database.call(lambda db: db.execute(query, values).fetchall(), [])
        return [KeyRecord(*row)._replace(admin=bool(row[2])) for row in rows]
