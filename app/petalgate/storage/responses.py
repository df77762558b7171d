"""Stored responses and their events, in SQLite."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import orjson

from petalgate.api.encoding import dumps
from petalgate.api.responses.events import last_event, output_of
from petalgate.database import Database, StorageError, fatal_storage_errors

_log = logging.getLogger(__name__)

EVENTS_AT_ONCE = 512
_TIDY_SECONDS = 30
# A commit then survives the death of the process, without an fsync for every token.
_PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
_FORMATS = [
    [
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            created REAL NOT NULL,
            -- The gateway that is generating it; null once it is over.
            runner TEXT,
            -- Every input item, those of previous responses included, as a JSON list.
            input BLOB NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX responses_by_age ON responses (created)",
        "CREATE INDEX responses_running ON responses (runner) WHERE runner IS NOT NULL",
        """CREATE TABLE events (
            response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
            number INTEGER NOT NULL,
            type TEXT NOT NULL,
            data BLOB NOT NULL,
            PRIMARY KEY (response, number)
        ) WITHOUT ROWID""",
    ],
    # The digest of the key that made it; empty if the gateway had no keys.
    [
        "ALTER TABLE responses ADD COLUMN owner TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX responses_by_owner ON responses (owner, created)",
    ],
]


class Event(NamedTuple):
    number: int
    type: str
    data: bytes


class Stored(NamedTuple):
    body: bytes
    running: bool
    owner: str


class Store:
    """Nothing is written until a response is. Several gateways may share the folder."""

    def __init__(self, folder: Path, retention_days: float, max_stored: int) -> None:
        self._database = Database(folder / "responses.sqlite3", _PRAGMAS, _FORMATS)
        self._locks = folder / "gateways"
        self._retention_seconds = retention_days * 86400
        self._max_stored = max_stored
        self._runner = secrets.token_hex(8)
        self._abandoned: set[str] = set()
        self._lock: BinaryIO | None = None

    @classmethod
    async def open(cls, folder: Path, retention_days: float, max_stored: int) -> Self:
        store = cls(folder, retention_days, max_stored)
        with fatal_storage_errors():
            await store._database.call(store._tidy, None)
        return store

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            try:
                await self._database.call(self._tidy, None)
            except StorageError as error:
                _log.warning("%s", error)

    async def create(
        self, response_id: str, owner: str, items: bytes, body: bytes, events: Sequence[Event]
    ) -> None:
        def create(database: sqlite3.Connection) -> None:
            self._hold_lock()
            row = (response_id, time.time(), self._runner, items, body, owner)
            database.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            _append(database, response_id, events, None)

        await self._database.call(create, None, make=True)

    async def append(self, response_id: str, events: Sequence[Event], last_body: bytes | None = None) -> None:
        await self._database.call(lambda database: _append(database, response_id, events, last_body), None)

    async def get(self, response_id: str) -> Stored | None:
        def get(database: sqlite3.Connection) -> Stored | None:
            query = "SELECT body, runner IS NOT NULL, owner FROM responses WHERE id = ? AND created > ?"
            row = database.execute(query, (response_id, time.time() - self._retention_seconds)).fetchone()
            return row and Stored(*row)

        return await self._database.call(get, None)

    async def input(self, response_id: str) -> bytes:
        query = "SELECT input FROM responses WHERE id = ?"
        row = await self._database.call(
            lambda database: database.execute(query, (response_id,)).fetchone(), None
        )
        return bytes(row[0]) if row else b"[]"

    async def events(self, response_id: str, after: int) -> list[Event]:
        query = (
            "SELECT number, type, data FROM events WHERE response = ? AND number > ? ORDER BY number LIMIT ?"
        )
        values = (response_id, after, EVENTS_AT_ONCE)
        return await self._database.call(
            lambda database: list(map(Event._make, database.execute(query, values))), []
        )

    async def delete(self, response_id: str) -> None:
        await self._database.call(
            lambda database: database.execute("DELETE FROM responses WHERE id = ?", (response_id,)), None
        )

    def abandon(self, response_id: str) -> None:
        """Leaves a response whose end could not be written for the next tidying to end."""
        self._abandoned.add(response_id)

    def _hold_lock(self) -> None:
        """The system lets go of the lock when the process dies, which tells other gateways that it has."""
        if self._lock is None:
            self._locks.mkdir(exist_ok=True)
            draft = self._locks / f"{self._runner}.draft"
            lock = draft.open("wb")
            fcntl.flock(lock, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".lock"))
            self._lock = lock

    def _tidy(self, database: sqlite3.Connection) -> None:
        # No response can begin between the look at the locks and the look at the table.
        database.execute("BEGIN IMMEDIATE")
        alive = set()
        for path in self._locks.glob("*.lock"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    alive.add(path.stem)
        for response_id, runner, body in database.execute(
            "SELECT id, runner, body FROM responses WHERE runner NOT NULL"
        ).fetchall():
            if runner not in alive or response_id in self._abandoned:
                _end_as_failed(database, response_id, body)
        database.execute(
            "DELETE FROM responses WHERE runner IS NULL AND created <= ?",
            (time.time() - self._retention_seconds,),
        )
        # Counted by key, so that none can push out another's.
        last = "SELECT created FROM responses WHERE owner = :owner ORDER BY created DESC LIMIT 1 OFFSET :kept"
        for (owner,) in database.execute("SELECT DISTINCT owner FROM responses").fetchall():
            query = f"DELETE FROM responses WHERE runner IS NULL AND owner = :owner AND created <= ({last})"
            database.execute(query, {"owner": owner, "kept": self._max_stored})


def _append(
    database: sqlite3.Connection, response_id: str, events: Sequence[Event], last_body: bytes | None
) -> None:
    database.executemany(
        "INSERT INTO events VALUES (?, ?, ?, ?)", [(response_id, *event) for event in events]
    )
    if last_body is not None:
        database.execute(
            "UPDATE responses SET body = ?, runner = NULL WHERE id = ?", (last_body, response_id)
        )


def _end_as_failed(database: sqlite3.Connection, response_id: str, body: bytes) -> None:
    rows = database.execute(
        "SELECT data FROM events WHERE response = ? ORDER BY number", (response_id,)
    ).fetchall()
    response = {**orjson.loads(body), "output": output_of(orjson.loads(data) for (data,) in rows)}
    event = last_event(response, "failed", "the gateway stopped before the response was complete")
    last = Event(len(rows), event["type"], dumps({**event, "sequence_number": len(rows)}))
    _append(database, response_id, [last], dumps(response))
