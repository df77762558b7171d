"""Stored responses and their events, in SQLite."""

import asyncio
import logging
import secrets
import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson
from filelock import FileLock, Timeout

from petalgate.json_values import Json, dumps
from petalgate.storage.database import Database, StorageError, fatal_storage_errors

_log = logging.getLogger(__name__)

EVENT_BATCH_SIZE = 512
_CLEANUP_SECONDS = 30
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


class StoredEvent(NamedTuple):
    number: int
    type: str
    data: bytes


class StoredResponse(NamedTuple):
    body: bytes
    running: bool
    owner: str


class ResponseStore:
    """Owns `responses.sqlite3`, which several gateways may share. Called on the event loop.

    A gateway that stores a response holds a file lock until it dies. That is how the others know which
    unfinished responses nobody will finish.
    """

    def __init__(self, folder: Path, retention_days: float, max_stored: int) -> None:
        self._database = Database(folder / "responses.sqlite3", _PRAGMAS, _FORMATS)
        self._lock_folder = folder / "gateways"
        self._retention_seconds = retention_days * 86400
        self._max_stored = max_stored
        self._gateway_id = secrets.token_hex(8)
        self._abandoned: set[str] = set()
        self._lock = FileLock(self._lock_folder / f"{self._gateway_id}.lock", thread_local=False)

    @classmethod
    async def open(cls, folder: Path, retention_days: float, max_stored: int) -> Self:
        store = cls(folder, retention_days, max_stored)
        with fatal_storage_errors():
            await store._database.call(store._clean_up, None)
        return store

    async def run_cleanup(self) -> None:
        while True:
            await asyncio.sleep(_CLEANUP_SECONDS)
            try:
                await self._database.call(self._clean_up, None)
            except StorageError as error:
                _log.warning("%s", error)

    async def create(
        self, response_id: str, owner: str, items: bytes, body: bytes, events: Sequence[StoredEvent]
    ) -> None:
        def create(db: sqlite3.Connection) -> None:
            row = (response_id, time.time(), self._gateway_id, items, body, owner)
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            # After the INSERT: its write lock keeps out a cleanup, which could delete the new lock file.
            if not self._lock.is_locked:
                self._lock.acquire()
            _append(db, response_id, events, None)

        await self._database.call(create, None, make=True)

    async def append(
        self, response_id: str, events: Sequence[StoredEvent], last_body: bytes | None = None
    ) -> None:
        await self._database.call(lambda db: _append(db, response_id, events, last_body), None)

    async def get(self, response_id: str) -> StoredResponse | None:
        query = "SELECT body, runner IS NOT NULL, owner FROM responses WHERE id = ? AND created > ?"
        rows = await self._query(query, response_id, time.time() - self._retention_seconds)
        return StoredResponse(*rows[0]) if rows else None

    async def input(self, response_id: str) -> bytes:
        rows = await self._query("SELECT input FROM responses WHERE id = ?", response_id)
        return bytes(rows[0][0]) if rows else b"[]"

    async def events(self, response_id: str, after: int) -> list[StoredEvent]:
        sql = (
            "SELECT number, type, data FROM events WHERE response = ? AND number > ? ORDER BY number LIMIT ?"
        )
        return [StoredEvent(*row) for row in await self._query(sql, response_id, after, EVENT_BATCH_SIZE)]

    async def delete(self, response_id: str) -> None:
        await self._query("DELETE FROM responses WHERE id = ?", response_id)

    def abandon(self, response_id: str) -> None:
        """The next cleanup will mark this response as failed. For one whose end could not be written."""
        self._abandoned.add(response_id)

    async def _query(self, query: str, *values: object) -> list[Any]:
        return await self._database.call(lambda db: db.execute(query, values).fetchall(), [])

    def _clean_up(self, db: sqlite3.Connection) -> None:
        # No response can begin between the check of the locks and the reading of the table.
        db.execute("BEGIN IMMEDIATE")
        alive = set()
        for path in self._lock_folder.glob("*.lock"):
            try:
                with FileLock(path, blocking=False):
                    path.unlink()
            except Timeout:
                alive.add(path.stem)
        running = db.execute("SELECT id, runner, body FROM responses WHERE runner NOT NULL").fetchall()
        for response_id, runner, body in running:
            if runner not in alive or response_id in self._abandoned:
                _end_as_failed(db, response_id, body)
        oldest = time.time() - self._retention_seconds
        db.execute("DELETE FROM responses WHERE runner IS NULL AND created <= ?", (oldest,))
        # --max-stored counts for each API key, so that no key can push out another's responses.
        last = "SELECT created FROM responses WHERE owner = :owner ORDER BY created DESC LIMIT 1 OFFSET :kept"
        for (owner,) in db.execute("SELECT DISTINCT owner FROM responses").fetchall():
            query = f"DELETE FROM responses WHERE runner IS NULL AND owner = :owner AND created <= ({last})"
            db.execute(query, {"owner": owner, "kept": self._max_stored})


def number_events(events: Iterable[Json], first: int) -> list[StoredEvent]:
    numbered = enumerate(events, first)
    return [StoredEvent(n, event["type"], dumps({**event, "sequence_number": n})) for n, event in numbered]


def terminal_event(response: Json, status: str, error: str | None = None) -> Json:
    response["status"] = status
    response["error"] = None if error is None else {"code": "server_error", "message": error}
    # OpenAI has no event for a cancellation.
    return {"type": f"response.{'incomplete' if status == 'cancelled' else status}", "response": response}


def output_from_events(events: Iterable[Json]) -> list[Json]:
    """Rebuilds the output of an interrupted response from its events."""
    output: list[Json] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            output.append({**event["item"], "status": "incomplete"})
        elif event["type"] == "response.output_item.done":
            output[-1] = event["item"]
        elif event["type"] == "response.content_part.added":
            output[-1]["content"].append(event["part"])
        elif event["type"] == "response.function_call_arguments.delta":
            output[-1]["arguments"] += event["delta"]
        elif event["type"] == "response.custom_tool_call_input.delta":
            output[-1]["input"] += event["delta"]
        elif event["type"].endswith("_text.delta"):
            output[-1]["content"][0]["text"] += event["delta"]
    return output


def _append(
    db: sqlite3.Connection, response_id: str, events: Sequence[StoredEvent], body: bytes | None
) -> None:
    """With `body`, the response is over."""
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", [(response_id, *event) for event in events])
    if body is not None:
        db.execute("UPDATE responses SET body = ?, runner = NULL WHERE id = ?", (body, response_id))


def _end_as_failed(db: sqlite3.Connection, response_id: str, body: bytes) -> None:
    rows = db.execute("SELECT data FROM events WHERE response = ? ORDER BY number", (response_id,)).fetchall()
    response = {**orjson.loads(body), "output": output_from_events(orjson.loads(data) for (data,) in rows)}
    event = terminal_event(response, "failed", "the gateway stopped before the response was complete")
    _append(db, response_id, number_events([event], len(rows)), dumps(response))
