"""API keys, in SQLite. Only a key's SHA-256 is kept, which is enough for 192 random bits."""

import hashlib
import secrets
import sqlite3
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from petalgate.database import Database
from petalgate_proto.process import StartupError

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


class Key(NamedTuple):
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


class Limits(NamedTuple):
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Keys:
    def __init__(self, folder: Path) -> None:
        self._database = Database(folder / "keys.sqlite3", _PRAGMAS, _FORMATS)

    async def create(self, name: str, admin: bool, limits: Limits) -> str:
        """The key itself, which is on the disk by then and cannot be had again."""
        text = f"pg-{secrets.token_hex(24)}"
        key = Key(digest_of(text), name, admin, *limits, created=time.time())

        def create(database: sqlite3.Connection) -> None:
            try:
                database.execute(f"INSERT INTO keys VALUES ({', '.join('?' * len(key))})", key)
            except sqlite3.IntegrityError as error:
                raise StartupError(
                    f"there is already a key {name!r}; revoke it, or choose another name"
                ) from error

        await self._database.call(create, None, make=True)
        return text

    async def revoke(self, name: str) -> bool:
        query = "UPDATE keys SET revoked = ? WHERE name = ? AND revoked IS NULL"
        return await self._database.call(
            lambda database: database.execute(query, (time.time(), name)).rowcount > 0, False
        )

    async def all(self) -> list[Key]:
        return await self._select("ORDER BY created")

    async def exist(self) -> bool:
        """Revoked ones count, so that revoking the last key opens nothing."""
        return bool(await self._select("LIMIT 1"))

    async def find(self, digest: str) -> Key | None:
        return next(iter(await self._select("WHERE digest = ?", digest)), None)

    async def add_usage(self, usage: Mapping[str, Usage]) -> None:
        query = (
            f"UPDATE keys SET {', '.join(f'{name} = {name} + ?' for name in Usage._fields)} WHERE digest = ?"
        )
        rows = [(*used, digest) for digest, used in usage.items()]
        await self._database.call(lambda database: database.executemany(query, rows), None)

    async def _select(self, clause: str, *values: str) -> list[Key]:
        query = f"SELECT {', '.join(Key._fields)} FROM keys {clause}"
        rows: list[Any] = await self._database.call(
            lambda database: database.execute(query, values).fetchall(), []
        )
        return [Key(*row)._replace(admin=bool(row[2])) for row in rows]
