"""API keys and their usage. Only a key's SHA-256 is kept, which is enough for 192 random bits."""

import asyncio
import contextlib
import hashlib
import operator
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from petalgate.storage.daily_usage import (
    DAILY_USAGE_TABLE,
    DailyUsage,
    add_daily_usage_in,
    select_daily_usage,
)
from petalgate.storage.database import Connection, Database, FileLockedError, StorageError
from petalgate.storage.key_limits import LIMITS_FORMAT_1
from petalgate.storage.schema import Schema, open_database
from petalgate_common.errors import StartupError

_T = TypeVar("_T")

KEY_PREFIX = "pg-"
# How long a snapshot stands in for a locked file. No key changes while it is locked.
_SNAPSHOT_VALID_SECONDS = 60
_DOUBT_SECONDS = 0.25
# How long PostgreSQL remembers the last batch of a gateway that has stopped.
_BATCH_DAYS = 90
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
        "CREATE TABLE usage_batches (writer TEXT PRIMARY KEY, number BIGINT NOT NULL, saved TIMESTAMPTZ NOT NULL)",
        "CREATE TABLE token_secret (secret TEXT NOT NULL)",
        "INSERT INTO token_secret VALUES (gen_random_uuid()::text || gen_random_uuid()::text)",
        *LIMITS_FORMAT_1,
    ],
    [DAILY_USAGE_TABLE],
]
# Changes whenever a key is made or revoked, or gets other limits.
_SNAPSHOT_MARK = """SELECT count(*), count(revoked), max(created),
    group_concat(printf('%d %d %d', requests_per_minute, tokens_per_minute, max_concurrent)) FROM keys"""
# The column of `key_buckets` for each limit that has one.
_BUCKETS = {"requests_per_minute": "requests", "tokens_per_minute": "tokens"}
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

    def plus(self, other: Sequence[int]) -> "KeyUsage":
        return KeyUsage(*map(operator.add, self, other))


class UsageBatch(NamedTuple):
    # One process, which numbers its batches from 1.
    writer: str
    number: int
    usage: dict[str, KeyUsage]
    # The same usage, by day and model.
    daily: Sequence[DailyUsage] = ()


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
        # SQLite's keys by digest. The database's threads write it, each while it has a lock on the file.
        self._snapshot: dict[str, KeyRecord] | None = None
        self._snapshot_mark: object = None
        self._snapshot_at = 0.0

    async def create(self, name: str, admin: bool, limits: KeyLimits) -> str:
        """Returns the key, once its digest is on the disk. It cannot be recovered later."""
        text = f"{KEY_PREFIX}{secrets.token_hex(24)}"
        key = KeyRecord(digest_of(text), name, admin, *limits, created=time.time())

        query = f"INSERT INTO keys VALUES ({', '.join('?' * len(key))}) ON CONFLICT DO NOTHING"
        if not await self._database.call(lambda db: db.execute(query, key).rowcount, 0, make=True):
            raise StartupError(f"there is already a key {name!r}; revoke it, or choose another name")
        return text

    async def revoke(self, name: str) -> bool:
        query = "UPDATE keys SET revoked = ? WHERE name = ? AND revoked IS NULL"
        return await self._database.call(lambda db: db.execute(query, (time.time(), name)).rowcount, 0) > 0

    async def update_limits(self, name: str, changes: Mapping[str, int | None]) -> KeyRecord | None:
        """`changes` is by field of `KeyLimits`. Returns the key as it now is, or None if no working key has that name.

        What was spent of a changed limit is forgotten, since it could take hours to drain at a lower rate.
        """

        def update(db: Connection) -> KeyRecord | None:
            self._database.lock(db, "key_limits")
            if not (found := _select(db, "WHERE name = ? AND revoked IS NULL", name)):
                return None
            for field in KeyLimits._fields:
                if field in changes and changes[field] != getattr(found[0], field):
                    query = f"UPDATE keys SET {field} = ? WHERE digest = ?"
                    db.execute(query, (changes[field], found[0].digest))
                    if self._database.dialect == "postgres" and field in _BUCKETS:
                        query = f"UPDATE key_buckets SET {_BUCKETS[field]} = 0 WHERE digest = ?"
                        db.execute(query, (found[0].digest,))
            return _select(db, "WHERE digest = ?", found[0].digest)[0]

        return await self._database.call(update, None)

    async def all_with_daily_usage(self) -> tuple[list[KeyRecord], list[DailyUsage]]:
        """Both are of one moment."""
        return await self._database.read(
            lambda db: (_select(db, "ORDER BY created"), select_daily_usage(db)), ([], [])
        )

    async def all(self) -> list[KeyRecord]:
        return await self._database.read(lambda db: _select(db, "ORDER BY created"), [])

    async def exist(self) -> bool:
        """Revoked ones count, so that revoking the last key does not open the gateway to all."""
        return await self._check(_exist, False, bool, doubt_no=True)

    async def find(self, digest: str, *, likely_stored: bool = True) -> KeyRecord | None:
        def find(db: Connection) -> KeyRecord | None:
            key = next(iter(_select(db, "WHERE digest = ?", digest)), None)
            if key and self._snapshot is not None:
                self._snapshot[digest] = key
            return key

        return await self._check(find, None, lambda keys: keys.get(digest), doubt_no=likely_stored)

    async def refresh_snapshot(self) -> None:
        """Copies SQLite's keys into memory. From then on, `exist` and `find` do not wait for a write."""
        if isinstance(self._database, Database):
            with contextlib.suppress(FileLockedError):
                if not await self._database.read(self._take_snapshot, False, wait=False):
                    self._snapshot, self._snapshot_mark, self._snapshot_at = {}, None, time.monotonic()

    async def look_up(self, digests: Collection[str]) -> tuple[dict[str, KeyRecord], bool, str]:
        """For PostgreSQL: those of these keys that it has, whether it has any, and its secret for tokens."""

        def look_up(db: Connection) -> tuple[dict[str, KeyRecord], bool, str]:
            keys = _select(db, "WHERE digest = ANY(?)", list(digests))
            if not (
                row := db.execute("SELECT EXISTS (SELECT FROM keys), secret FROM token_secret").fetchone()
            ):
                raise StorageError("the database's table token_secret is empty; insert a long random text")
            exist, secret = row
            return {key.digest: key for key in keys}, exist, secret

        return await self._database.read(look_up, ({}, False, ""))

    async def add_usage(self, usage: Mapping[str, KeyUsage]) -> None:
        await self._database.call(lambda db: self._add_usage(db, usage), None)

    async def add_batch(self, batch: UsageBatch) -> None:
        """After a `StorageError`, send the same batch again before a later one. It then counts once."""
        # SQLite's caller always learns whether a transaction was committed.
        if isinstance(self._database, Database):
            await self._database.call(lambda db: self._add_usage(db, batch.usage, batch.daily), None)
            return

        def add(db: Connection) -> None:
            note = (
                "INSERT INTO usage_batches AS old VALUES (?, ?, now()) ON CONFLICT (writer) "
                "DO UPDATE SET number = excluded.number, saved = now() WHERE old.number < excluded.number"
            )
            if db.execute(note, (batch.writer, batch.number)).rowcount:
                self._add_usage(db, batch.usage, batch.daily)
            if batch.number == 1:
                db.execute(f"DELETE FROM usage_batches WHERE saved < now() - interval '{_BATCH_DAYS} days'")

        await self._database.call(add, None)

    def _add_usage(
        self, db: Connection, usage: Mapping[str, KeyUsage], daily: Sequence[DailyUsage] = ()
    ) -> None:
        for digest in sorted(usage):
            add_usage_in(db, digest, usage[digest])
        add_daily_usage_in(db, daily)
        # The commit is about to lock out readers, and nobody else can change a key before it ends.
        if self._snapshot is not None:
            self._take_snapshot(db)

    def _take_snapshot(self, db: Connection) -> bool:
        mark = db.execute(_SNAPSHOT_MARK).fetchone()
        if mark != self._snapshot_mark:
            self._snapshot, self._snapshot_mark = {key.digest: key for key in _select(db, "")}, mark
        self._snapshot_at = time.monotonic()
        return True

    async def _check(
        self,
        work: Callable[[Connection], _T],
        absent: _T,
        from_snapshot: Callable[[dict[str, KeyRecord]], _T],
        *,
        doubt_no: bool,
    ) -> _T:
        """With `doubt_no`, a snapshot's no is believed only after a short wait, since a key may be newer."""
        began_at = time.monotonic()
        while isinstance(self._database, Database) and (keys := self._snapshot) is not None:
            try:
                return await self._database.read(work, absent, wait=False)
            except FileLockedError:
                now = time.monotonic()
                if now - self._snapshot_at > _SNAPSHOT_VALID_SECONDS:
                    break
                answer = from_snapshot(self._snapshot or keys)
                if answer or not doubt_no or now - began_at > _DOUBT_SECONDS:
                    return answer
            await asyncio.sleep(_DOUBT_SECONDS / 25)
        return await self._database.read(work, absent)


def _exist(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM keys LIMIT 1").fetchall())


def _select(db: Connection, clause: str, *values: object) -> list[KeyRecord]:
    rows = db.execute(f"SELECT {', '.join(KeyRecord._fields)} FROM keys {clause}", values).fetchall()
    return [KeyRecord(*row)._replace(admin=bool(row[2])) for row in rows]
