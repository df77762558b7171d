"""Copies the keys and responses of a data folder into PostgreSQL."""

import contextlib
import functools
import json
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from petalgate.storage.daily_usage import DailyUsage, add_daily_usage_in
from petalgate.storage.database import Backend, Connection, StorageError
from petalgate.storage.keys import KEYS_SCHEMA, KeyRecord, KeyStore, KeyUsage, add_usage_in
from petalgate.storage.responses import RESPONSES_SCHEMA
from petalgate.storage.responses.runs import NO_RUNNER
from petalgate.storage.responses.usage import count_pending_usage
from petalgate.storage.schema import Schema, open_database
from petalgate_common.errors import StartupError

# Responses in one transaction, and rows in one round trip.
_RESPONSES_AT_ONCE = 32
_ROWS_AT_ONCE = 256
_MAX_NAMED_CONFLICTS = 10
# The tables whose rows belong to a response. Each comes after those that it refers to.
_PARTS = ("events", "runs", "checkpoints", "progress")
# What earlier runs have brought, so that a later one counts no usage twice and restores no deleted response.
_POSTGRES_FORMATS = [
    [
        """CREATE TABLE imported_usage (
            digest TEXT PRIMARY KEY REFERENCES keys ON DELETE CASCADE,
            requests BIGINT NOT NULL,
            prompt_tokens BIGINT NOT NULL,
            completion_tokens BIGINT NOT NULL
        )""",
        "CREATE TABLE imported_responses (id TEXT PRIMARY KEY)",
    ],
    [
        """CREATE TABLE imported_daily_usage (
            digest TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
            -- A day and a model, as JSON, which PostgreSQL's TEXT holds unchanged.
            day_and_model TEXT NOT NULL,
            requests BIGINT NOT NULL,
            prompt_tokens BIGINT NOT NULL,
            completion_tokens BIGINT NOT NULL
        )""",
        "CREATE INDEX imported_daily_usage_by_key ON imported_daily_usage (digest)",
    ],
]
_SCHEMA = Schema("imports", "", [], _POSTGRES_FORMATS, uses=(KEYS_SCHEMA, RESPONSES_SCHEMA))


class ImportCount(NamedTuple):
    copied: int
    present: int


async def import_folder(folder: Path, url: str) -> dict[str, ImportCount]:
    """Returns the counts of keys and of responses. The folder's data stays as it is.

    Conflicts are looked for before anything is copied. Each response is copied whole or not at all, so a run
    that was interrupted can be repeated.
    """
    if not any(_file(folder, schema).exists() for schema in (KEYS_SCHEMA, RESPONSES_SCHEMA)):
        raise StartupError(f"{folder} has no keys.sqlite3 and no responses.sqlite3; check --data-dir")
    _refuse_if_in_use(folder)
    # A copy of the files takes the migrations, so that an earlier release can still open the folder.
    with tempfile.TemporaryDirectory(prefix="petalgate-import-") as scratch:
        copy, target = Path(scratch), open_database(_SCHEMA, folder, url)
        try:
            await target.call(lambda db: None, None)
            await _copy_and_migrate(folder, copy)
            keys, daily = await KeyStore(copy).all_with_daily_usage()
            # The target's thread reads it, while the event loop waits for that thread.
            source = sqlite3.connect(_file(copy, RESPONSES_SCHEMA), check_same_thread=False)
            with contextlib.closing(source):
                return await _import(keys, daily, source, target)
        except sqlite3.Error as error:
            raise StorageError(f"cannot use responses.sqlite3: {error}") from error
        finally:
            await target.close()


def _file(folder: Path, schema: Schema) -> Path:
    return folder / f"{schema.name}.sqlite3"


def _refuse_if_in_use(folder: Path) -> None:
    """A gateway holds its lock from the first response that it stores."""
    for path in folder.glob("gateways/*.lock"):
        try:
            with contextlib.suppress(PermissionError), FileLock(path, blocking=False):
                pass
        except Timeout:
            raise StartupError(f"a gateway is using {folder}; stop it first") from None


async def _copy_and_migrate(folder: Path, copy: Path) -> None:
    for schema in (KEYS_SCHEMA, RESPONSES_SCHEMA):
        if (path := _file(folder, schema)).exists():
            try:
                with (
                    contextlib.closing(sqlite3.connect(path)) as original,
                    contextlib.closing(sqlite3.connect(_file(copy, schema))) as duplicate,
                ):
                    # `backup` would wait for a lock without end, and a query gives up.
                    original.execute("BEGIN")
                    original.execute("SELECT count(*) FROM sqlite_master")
                    original.backup(duplicate)
            except sqlite3.Error as error:
                raise StorageError(f"cannot copy {path} to {copy}: {error}") from error
    keys, responses = (open_database(schema, copy) for schema in (KEYS_SCHEMA, RESPONSES_SCHEMA))
    try:
        for database in (keys, responses):
            await database.call(lambda db: None, None, make=True)
        await count_pending_usage(responses, keys)
    finally:
        await keys.close()
        await responses.close()


async def _import(
    keys: list[KeyRecord], daily: list[DailyUsage], source: sqlite3.Connection, target: Backend
) -> dict[str, ImportCount]:
    stored: list[Any] = await target.read(
        lambda db: db.execute("SELECT digest, name, revoked FROM keys").fetchall(), []
    )
    conflicts = _key_conflicts(keys, stored)
    total = 0
    for rows in _chunks(source.execute("SELECT id, created, owner FROM responses"), _ROWS_AT_ONCE):
        conflicts += await target.read(functools.partial(_response_conflicts, rows=rows), [])
        total += len(rows)
    _refuse(conflicts)

    daily_by_key = defaultdict[str, list[DailyUsage]](list)
    for row in daily:
        daily_by_key[row.digest].append(row)
    copied_keys = 0
    # Oldest first, so a key's name is free by the time that a later key takes it.
    for key in keys:
        work = functools.partial(_import_key, key=key, daily=daily_by_key[key.digest])
        copied_keys += await target.call(work, 0)
    copied = 0
    for rows in _chunks(source.execute("SELECT id FROM responses"), _RESPONSES_AT_ONCE):
        ids = sorted(response_id for (response_id,) in rows)
        copied += await target.call(functools.partial(_import_responses, source=source, ids=ids), 0)
    return {
        "keys": ImportCount(copied_keys, len(keys) - copied_keys),
        "responses": ImportCount(copied, total - copied),
    }


def _chunks(cursor: sqlite3.Cursor, size: int) -> Iterator[list[Any]]:
    while rows := cursor.fetchmany(size):
        yield rows


def _key_conflicts(keys: Sequence[KeyRecord], stored: Sequence[Any]) -> list[str]:
    digests = {digest for digest, _, _ in stored}
    revoked_here = {key.digest for key in keys if key.revoked}
    names = {name for digest, name, revoked in stored if not revoked and digest not in revoked_here}
    new = (key for key in keys if key.digest not in digests and not key.revoked)
    return [f"key named {key.name!r}" for key in new if key.name in names]


def _response_conflicts(db: Connection, rows: Sequence[Any]) -> list[str]:
    query = "SELECT id, created, owner FROM responses WHERE id = ANY(?)"
    stored = db.execute(query, ([row[0] for row in rows],)).fetchall()
    return [f"response {row[0]}" for row in sorted(set(stored) - set(rows))]


def _refuse(conflicts: Sequence[str]) -> None:
    if conflicts:
        named = ", another ".join(conflicts[:_MAX_NAMED_CONFLICTS])
        more = len(conflicts) - _MAX_NAMED_CONFLICTS
        raise StartupError(
            f"nothing was copied, since the database has another {named}{f' and {more} more' if more > 0 else ''}; "
            "revoke or delete one of each pair"
        )


def _import_key(db: Connection, key: KeyRecord, daily: Sequence[DailyUsage]) -> int:
    """A key that is there already gains only what has happened in the folder since: usage, and its revocation."""
    row = key._replace(requests=0, prompt_tokens=0, completion_tokens=0)
    query = f"INSERT INTO keys VALUES ({', '.join('?' * len(row))}) ON CONFLICT (digest) DO NOTHING"
    copied = db.execute(query, row).rowcount
    # This also locks the row against another import.
    db.execute("UPDATE keys SET revoked = coalesce(revoked, ?) WHERE digest = ?", (key.revoked, key.digest))
    query = "DELETE FROM imported_usage WHERE digest = ? RETURNING requests, prompt_tokens, completion_tokens"
    before = db.execute(query, (key.digest,)).fetchone() or KeyUsage()
    now = KeyUsage(*map(max, before, (key.requests, key.prompt_tokens, key.completion_tokens)))
    db.execute("INSERT INTO imported_usage VALUES (?, ?, ?, ?)", (key.digest, *now))
    add_usage_in(db, key.digest, _growth(before, now))
    _import_daily_usage(db, key.digest, daily)
    return copied


def _import_daily_usage(db: Connection, digest: str, daily: Sequence[DailyUsage]) -> None:
    query = "DELETE FROM imported_daily_usage WHERE digest = ? RETURNING *"
    imported = {row[1]: KeyUsage(*row[2:]) for row in db.execute(query, (digest,)).fetchall()}
    added = []
    for row in daily:
        group = json.dumps([row.day, row.model])
        before = imported.get(group, KeyUsage())
        imported[group] = KeyUsage(*map(max, before, row[3:]))
        if any(growth := _growth(before, imported[group])):
            added.append(DailyUsage(digest, row.day, row.model, *growth))
    rows = [(digest, group, *usage) for group, usage in imported.items()]
    db.executemany("INSERT INTO imported_daily_usage VALUES (?, ?, ?, ?, ?)", rows)
    add_daily_usage_in(db, added)


def _growth(before: Sequence[int], now: Sequence[int]) -> KeyUsage:
    return KeyUsage(*(new - old for new, old in zip(now, before, strict=True)))


def _import_responses(db: Connection, source: sqlite3.Connection, ids: Sequence[str]) -> int:
    copied = 0
    for response_id in ids:
        if not db.execute(
            "INSERT INTO imported_responses VALUES (?) ON CONFLICT DO NOTHING", (response_id,)
        ).rowcount:
            continue
        query = "SELECT created, runner, input, body, owner FROM responses WHERE id = ?"
        created, runner, *rest = source.execute(query, (response_id,)).fetchone()
        # A gateway of the database will go on with an unfinished one, or end it.
        row = (response_id, created, None if runner is None else NO_RUNNER, *rest)
        query = "INSERT INTO responses (id, created, runner, input, body, owner) VALUES (?, ?, ?, ?, ?, ?)"
        if not db.execute(f"{query} ON CONFLICT DO NOTHING", row).rowcount:
            continue
        copied += 1
        for table in _PARTS:
            cursor = source.execute(f"SELECT * FROM {table} WHERE response = ?", (response_id,))
            columns = [column[0] for column in cursor.description]
            query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            for rows in _chunks(cursor, _ROWS_AT_ONCE):
                db.executemany(query, rows)
    return copied
