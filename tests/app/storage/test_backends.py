"""The interface that stores are written against, on SQLite and on a real PostgreSQL."""

import asyncio
import threading
import time

import pytest

from petalgate.storage.database import DatabaseAwayError, StorageError
from petalgate.storage.schema import Schema, open_database

FIRST = ["CREATE TABLE notes (name TEXT PRIMARY KEY, data BYTEA)"]
SECOND = ["ALTER TABLE notes ADD COLUMN size INTEGER NOT NULL DEFAULT 7"]


@pytest.fixture
async def opened(tmp_path):
    backends = []

    def open_notes(url, formats=(FIRST,)):
        schema = Schema("notes", "PRAGMA journal_mode = WAL;", formats, formats)
        backends.append(open_database(schema, tmp_path, url))
        return backends[-1]

    yield open_notes
    for backend in backends:
        await backend.close()


def add(name, data=b""):
    return lambda db: db.execute("INSERT INTO notes (name, data) VALUES (?, ?)", (name, data)).rowcount


def names(db):
    return [name for (name,) in db.execute("SELECT name FROM notes ORDER BY name").fetchall()]


async def test_one_statement_means_the_same_in_both(opened, database):
    notes, text = opened(database), "'; -- ? :a %s $1 é"
    assert await notes.read(names, []) == []
    rows = [(text, b"\0\xff"), ("b", b"")]
    await notes.call(lambda db: db.executemany("INSERT INTO notes VALUES (?, ?)", rows), None, make=True)
    sql = f"SELECT data, '?:a%', {notes.now_sql} FROM notes WHERE name = :name OR name = :name -- it's ?"
    [(data, literal, now)] = await notes.read(lambda db: db.execute(sql, {"name": text}).fetchall(), [])
    assert (data, literal) == (b"\0\xff", "?:a%")
    assert now == pytest.approx(time.time(), abs=60)
    assert await notes.read(lambda db: db.execute(sql, {"name": "b\0"}).fetchall(), None) == []


async def test_work_that_fails_is_rolled_back_and_a_read_cannot_write(opened, database):
    notes = opened(database)
    await notes.call(add("a"), 0, make=True)
    with pytest.raises(StorageError, match=r"(?i)unique") as caught:
        await notes.call(lambda db: add("b")(db) + add("a")(db), 0)
    assert not isinstance(caught.value, DatabaseAwayError)
    with pytest.raises(ZeroDivisionError):
        await notes.call(lambda db: add("c")(db) / 0, 0)
    with pytest.raises(StorageError, match=r"read-?only"):
        await notes.read(add("d"), 0)
    assert await notes.read(names, []) == ["a"]


async def test_a_read_passes_a_write(opened, database):
    notes, written, finish = opened(database), threading.Event(), threading.Event()
    await notes.call(add("a"), 0, make=True)
    writing = asyncio.create_task(notes.call(lambda db: (add("b")(db), written.set(), finish.wait(60)), None))
    await asyncio.to_thread(written.wait)
    assert await notes.read(names, []) == ["a"]
    finish.set()
    await writing
    assert await notes.read(names, []) == ["a", "b"]


async def test_a_lock_makes_reading_and_then_writing_atomic(opened, database):
    backends = [opened(database) for _ in range(4)]
    await backends[0].call(add("0"), 0, make=True)

    def add_next(db):
        backends[0].lock(db, "notes")
        add(str(len(names(db))))(db)

    await asyncio.gather(*(backend.call(add_next, None) for backend in backends * 10))
    assert len(await backends[0].read(names, [])) == 41


async def test_processes_migrate_at_once_and_a_newer_format_is_refused(opened, database):
    await opened(database).call(add("a"), 0, make=True)
    with pytest.raises(StorageError):
        await opened(database, [FIRST, [*SECOND, "nonsense"]]).call(names, [])
    newer = [opened(database, [FIRST, SECOND]) for _ in range(4)]
    sizes = [
        each.call(lambda db: db.execute("SELECT name, size FROM notes").fetchall(), []) for each in newer
    ]
    assert await asyncio.gather(*sizes) == [[("a", 7)]] * 4
    with pytest.raises(StorageError, match="needs a newer Petalgate") as caught:
        await opened(database).read(names, [])
    assert "notes" in str(caught.value)


async def test_a_restart_goes_unnoticed_and_a_stopped_server_is_away(opened, postgres, postgres_url):
    notes = opened(postgres_url)
    await notes.call(add("a"), 0)
    postgres.restart(crash=True)
    await notes.call(add("b"), 0)
    postgres.stop()
    with pytest.raises(DatabaseAwayError, match=r"the database is away: .*refused"):
        await notes.call(add("c"), 0)
    postgres.start()
    assert await notes.read(names, []) == ["a", "b"]


async def test_a_frozen_server_hangs_no_caller(opened, postgres, postgres_url):
    notes = opened(postgres_url)
    await notes.call(add("a"), 0)
    postgres.freeze()
    # One has a connection, one must make its own, and the others are queued.
    calls = [*(notes.call(add(f"b{n}"), 0) for n in range(100)), notes.read(names, [])]
    errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 25)
    assert {type(error) for error in errors} == {DatabaseAwayError}
    postgres.thaw()
    assert await notes.call(names, []) == ["a"]


async def test_a_server_that_freezes_in_a_transaction_is_away(opened, postgres, postgres_url):
    def work(db):
        postgres.freeze()
        # More than the sockets hold, so that sending waits too.
        rows = [(str(n), bytes(2**20)) for n in range(32)]
        db.executemany("INSERT INTO notes VALUES (?, ?)", rows)

    with pytest.raises(DatabaseAwayError):
        await asyncio.wait_for(opened(postgres_url).call(work, None), 25)
    postgres.thaw()


async def test_a_frozen_gateway_loses_its_locks_and_its_transaction(opened, postgres_url):
    frozen, other = opened(postgres_url), opened(postgres_url)
    written, thawed = threading.Event(), threading.Event()
    writing = asyncio.create_task(
        frozen.call(lambda db: (add("a", b"frozen")(db), written.set(), thawed.wait(60)), None)
    )
    await asyncio.to_thread(written.wait)
    try:
        assert await other.call(add("a", b"other"), 0) == 1
    finally:
        thawed.set()
    with pytest.raises(DatabaseAwayError):
        await writing
    assert await frozen.call(lambda db: db.execute("SELECT data FROM notes").fetchall(), []) == [(b"other",)]
