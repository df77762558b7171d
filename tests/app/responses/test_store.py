"""The response store's transactions, on both back ends."""

import asyncio
import contextlib
import sqlite3

import orjson
import pytest

from petalgate.pool.request import Delta
from petalgate.storage.database import Database, DatabaseAwayError
from petalgate.storage.keys import KeyLimits, KeyStore, digest_of
from petalgate.storage.responses import (
    RESPONSES_SCHEMA,
    Checkpoint,
    Progress,
    ResponseStore,
    TakenOverError,
    number_events,
    retention,
)
from tests.support.postgres import query

CHECKPOINT = Checkpoint("org/name", 5, b"settled")
PROGRESS = Progress([Delta(0, "a\0", [1, 2])], "f", 3)


def event(number, kind="response.in_progress"):
    return number_events([{"type": kind}], number)


@pytest.fixture
async def stores(tmp_path):
    opened = []

    async def open_store(database, days=1, max_stored=10):
        opened.append(await ResponseStore.open(tmp_path, days, max_stored, database, 30))
        return opened[-1]

    yield open_store
    for store in opened:
        await store.close()


async def create(store, name="resp_1", owner=""):
    await store.create(name, owner, b"[]", b"{}", event(0), CHECKPOINT)


def lose_answer(store, monkeypatch):
    """The store's next write is committed, but it is told that the database is away."""
    call = store._database.call

    async def unanswered(*args, **options):
        monkeypatch.undo()
        await call(*args, **options)
        raise DatabaseAwayError("the database is away")

    monkeypatch.setattr(store._database, "call", unanswered)


async def key_and_usage(folder, database):
    keys = KeyStore(folder, database)
    digest = digest_of(await keys.create("user", False, KeyLimits(None, None, None)))

    async def usage():
        return (await keys.find(digest))[-3:]

    return digest, usage


async def test_a_write_whose_answer_is_lost_counts_once(stores, database, tmp_path, monkeypatch):
    (owner, usage), store = await key_and_usage(tmp_path, database), await stores(database)
    await create(store, owner=owner)
    lose_answer(store, monkeypatch)
    await store.append("resp_1", event(1), progress=PROGRESS)
    assert (await store.read_claimed("resp_1")).progress == PROGRESS
    lose_answer(store, monkeypatch)
    await store.append("resp_1", event(2, "response.completed"), b"last", usage=(5, 2))
    assert await store.get("resp_1") == (b"last", False, owner)
    assert [each.number for each in await store.all_events("resp_1")] == [0, 1, 2]
    await asyncio.gather(store.count_usage(), (await stores(database)).count_usage())
    assert await usage() == (1, 5, 2)


async def test_usage_counts_once_if_a_gateway_dies_between_the_two_files(stores, tmp_path, monkeypatch):
    (owner, usage), store = await key_and_usage(tmp_path, None), await stores(None)
    await create(store, owner=owner)
    await store.append("resp_1", event(1), b"last", usage=(5, 2))
    with monkeypatch.context() as patch:
        patch.setattr(store._database, "call", None)
        with pytest.raises(TypeError):
            await store.count_usage()
    assert await usage() == (1, 5, 2)
    await (await stores(None)).count_usage()
    assert await usage() == (1, 5, 2)


async def test_a_response_whose_client_got_an_error_is_never_run(stores, database, monkeypatch):
    store = await stores(database)
    lose_answer(store, monkeypatch)
    with pytest.raises(DatabaseAwayError):
        await create(store)
    assert [await store.survey(), await store.survey(), await store.get("resp_1")] == [
        ([], []),
        ([], []),
        None,
    ]


async def test_one_of_many_claims_wins_and_the_old_holder_writes_nothing(stores, database):
    old, *others = [await stores(database) for _ in range(5)]
    await create(old)
    run = await others[0].request_cancel("resp_1")
    won = await asyncio.gather(*(store.claim(run) for store in others))
    assert sorted(won) == [False, False, False, True]
    assert (await old.survey()).to_stop == ["resp_1"]
    for last_body in (None, b"last"):
        with pytest.raises(TakenOverError):
            await old.append("resp_1", event(1), last_body, progress=PROGRESS)
    await others[won.index(True)].end_claimed("resp_1", "cancelled")
    assert [each.type for each in await old.all_events("resp_1")][1:] == ["response.incomplete"]


async def test_only_a_gateway_that_has_renewed_throughout_a_lease_finds_another_dead(stores, postgres_url):
    silent, judge = await stores(postgres_url), await stores(postgres_url)
    await create(silent)
    await create(judge, "resp_2")

    async def orphans():
        return [run.id for run in (await judge.survey()).orphans]

    # This is what an outage of a minute leaves.
    query(postgres_url, "UPDATE gateways SET renewed = renewed - 60, since = since - 600")
    assert await orphans() == []
    await create(judge, "resp_3")
    assert await orphans() == []
    query(postgres_url, "UPDATE gateways SET since = since - 11")
    assert await orphans() == ["resp_1"]


async def test_old_and_surplus_responses_go_but_not_running_ones_or_another_keys(stores, database):
    store, names = await stores(database), [f"resp_{number}" for number in range(70)]
    await create(store, "running", "a")
    for name in ("other", *names):
        await create(store, name, "b" if name == "other" else "a")
        await store.append(name, event(1), b"{}")

    async def kept():
        return [name for name in ("running", "other", *names) if await store.events(name, -1)]

    await stores(database, max_stored=2)
    assert await kept() == ["running", "other", *names[-2:]]
    await stores(database, days=1e-9)
    assert await kept() == ["running"]
    assert [await store.get(name) for name in ("a\0b", "'; --")] == [None, None]


@pytest.mark.parametrize("version", [1, 2])
async def test_an_earlier_format_is_migrated(stores, tmp_path, version):
    def fill(db):
        for name, runner in (("done", None), ("cut", "dead")):
            row = (name, 9e12, runner, b"[1]", b"{}")
            db.execute("INSERT INTO responses (id, created, runner, input, body) VALUES (?, ?, ?, ?, ?)", row)
            db.execute("INSERT INTO events VALUES (?, ?, ?, ?)", (name, *event(0)[0]))

    path = tmp_path / "responses.sqlite3"
    earlier = Database(path, RESPONSES_SCHEMA.sqlite_pragmas, RESPONSES_SCHEMA.sqlite[:version])
    await earlier.call(fill, None, make=True)
    await earlier.close()
    store = await stores(None)
    assert (await store.get("done"), await store.input("done")) == ((b"{}", False, ""), b"[1]")
    assert await store.all_events("done") == event(0)
    assert orjson.loads((await store.get("cut")).body)["status"] == "failed"
    await create(store)
    assert (await store.read_claimed("resp_1")).checkpoint == CHECKPOINT
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (4,)


async def test_a_refused_response_whose_commit_lands_late_is_never_run(stores, database, monkeypatch):
    store, late = await stores(database), []
    await create(store, "resp_0")

    async def stalled(*args, **options):
        monkeypatch.undo()
        late.append(store._database.call(*args, **options))
        raise DatabaseAwayError("the database is away")

    monkeypatch.setattr(store._database, "call", stalled)
    with pytest.raises(DatabaseAwayError):
        await create(store)
    await store.survey()
    await late[0]
    await store.survey()
    assert await store.get("resp_1") is None


async def test_long_responses_are_deleted_a_few_at_a_time(stores, database, monkeypatch):
    store, left = await stores(database), []
    for name in "abc":
        await create(store, name)
        await store.append(name, number_events([{"type": "t"}] * 30, 1), b"{}")
    call = store._database.call

    async def counting(*args):
        result = await call(*args)
        left.append(sum([await store.get(name) is not None for name in "abc"]))
        return result

    monkeypatch.setattr(retention, "_BATCH_EVENTS", 20)
    monkeypatch.setattr(store._database, "call", counting)
    await retention.delete_old(store._database, 2**40, 10)
    monkeypatch.undo()
    assert left == [2, 1, 0, 0]
