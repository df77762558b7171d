"""The authenticator on a real store: what a check waits for, and usage whose commit is in doubt."""

import asyncio
import contextlib
import sqlite3
import sys
import time

import psycopg
import pytest

from petalgate.auth.authenticator import Authenticator, BadKeyError
from petalgate.storage.database import StorageError
from petalgate.storage.keys import KeyLimits, KeyStore, KeyUsage, digest_of
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.errors import StartupError
from tests.support.postgres import query

UNLIMITED = KeyLimits(None, None, None)


def authenticator(folder, database, **options):
    return Authenticator(GatewaySettings(data_dir=folder, database=database, **options), has_keys=False)


@contextlib.contextmanager
def unfinished_write(folder, database):
    """As a commit on a stalled disk, it holds its locks until the block ends."""
    connection = psycopg.connect(database) if database else sqlite3.connect(folder / "keys.sqlite3")
    with contextlib.closing(connection):
        connection.execute("SELECT 1" if database else "BEGIN EXCLUSIVE")
        connection.execute("UPDATE keys SET requests = requests + 1")
        yield


async def test_no_check_of_a_key_waits_for_a_write(tmp_path, database):
    store, auth = KeyStore(tmp_path, database), authenticator(tmp_path, database, api_key=["flag"])
    limited, gone = (
        await store.create("ann", False, KeyLimits(9, 9, 9)),
        await store.create("bob", False, UNLIMITED),
    )
    await store.revoke("bob")
    # A running gateway has made its first snapshot long before a write.
    await auth._keys._store.refresh_snapshot()
    saving = asyncio.create_task(auth.keep_saving_usage())
    auth.quotas.add_usage(digest_of(limited), KeyUsage(1))
    await auth.save_usage()
    await auth.by_key("Bearer flag")
    with unfinished_write(tmp_path, database):
        auth.quotas.add_usage(digest_of(limited), KeyUsage(1))
        blocked = asyncio.create_task(auth.save_usage())
        assert await auth.has_keys()
        assert (await auth.by_key("Bearer flag")).admin
        key = (await auth.by_key(f"Bearer {limited}")).key
        await auth.quotas.take_request(key)
        async with auth.quotas.reserve(key):
            pass
        for text, words in [(gone, "revoked"), ("other", "wrong")]:
            with pytest.raises(BadKeyError, match=words):
                await auth.by_key(f"Bearer {text}")
        assert not blocked.done()
    await blocked
    saving.cancel()
    assert (await store.find(key.digest)).requests == 2


async def test_a_save_that_is_cancelled_counts_once(tmp_path, database):
    store, auth = KeyStore(tmp_path, database), authenticator(tmp_path, database)
    digest = digest_of(await store.create("ann", False, UNLIMITED))
    with unfinished_write(tmp_path, database):
        auth.quotas.add_usage(digest, KeyUsage(1, 2, 3))
        saving = asyncio.create_task(auth.save_usage())
        while auth.quotas.unsaved:  # noqa: ASYNC110
            await asyncio.sleep(0)
        saving.cancel()
    await auth.save_usage()
    assert (await store.find(digest))[-3:] == (1, 2, 3)


async def test_usage_counts_once_when_the_answer_to_its_commit_is_lost(tmp_path, postgres, postgres_url):
    losing = asyncio.Event()

    async def relay(source, sink):
        while data := await source.read(65536):
            if losing.is_set() and b"C\0\0\0\x0bCOMMIT\0" in data:
                losing.clear()
                break
            sink.write(data)
        sink.close()

    async def serve(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", postgres.port)
        await asyncio.gather(relay(reader, server_writer), relay(server_reader, writer))

    store = KeyStore(tmp_path, postgres_url)
    digest = digest_of(await store.create("ann", False, UNLIMITED))
    proxy = await asyncio.start_server(serve, "127.0.0.1", 0)
    port = proxy.sockets[0].getsockname()[1]
    auth = authenticator(tmp_path, postgres_url.replace(f":{postgres.port}/", f":{port}/"))
    losing.set()
    for total in (1, 2):
        auth.quotas.add_usage(digest, KeyUsage(1, 10, 100))
        await auth.save_usage()
        assert (await store.find(digest))[-3:] == (total, 10 * total, 100 * total)
    assert not losing.is_set()
    proxy.close()


async def test_a_caller_that_leaves_while_it_waits_for_a_place_holds_none(tmp_path, postgres_url):
    text = await KeyStore(tmp_path, postgres_url).create("ann", False, KeyLimits(None, None, 1))
    auth = authenticator(tmp_path, postgres_url)
    key = (await auth.by_key(f"Bearer {text}")).key

    async def hold():
        async with auth.quotas.reserve(key):
            await asyncio.Event().wait()

    # Before the question, while it is under way, as its answer comes, and after that.
    for turns in (2**power for power in range(14)):
        task = asyncio.create_task(hold())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await auth.save_usage()
        assert query(postgres_url, "SELECT sum(open_requests) FROM key_leases") == [(0,)]


@pytest.mark.parametrize("shared", ["secret", "database", "nothing"])
async def test_a_token_works_on_a_gateway_that_shares_the_secret_or_the_database(tmp_path, postgres, shared):
    url = postgres.new_database() if shared == "database" else None
    first, second = (
        authenticator(tmp_path, url, secret=("s" if shared == "secret" else n) * 24) for n in "ab"
    )
    await first.has_keys()
    token = first.token("resp_1", int(time.time()) + 60)
    await second.load_token_secret()
    with pytest.raises(BadKeyError) if shared == "nothing" else contextlib.nullcontext():
        second.check_token(token, "resp_1")
    with pytest.raises(BadKeyError):
        second.check_token(token, "resp_2")


async def test_a_name_is_taken_until_its_key_is_revoked(tmp_path, database):
    store, name = KeyStore(tmp_path, database), "'); DROP TABLE keys; -- é"
    await store.create(name, True, KeyLimits(2**31, 2**31, 2**31))
    with pytest.raises(StartupError, match="already a key"):
        await store.create(name, False, UNLIMITED)
    assert [await store.revoke(name), await store.revoke(name)] == [True, False]
    await store.create(name, False, UNLIMITED)
    found = [(key.name, key.admin, key.max_concurrent, bool(key.revoked)) for key in await store.all()]
    assert found == [(name, True, 2**31, True), (name, False, None, False)]


def test_without_psycopg_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "petalgate.storage.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StartupError, match=r"--database needs psycopg.*\[postgres\]"):
        KeyStore(tmp_path, "postgresql://127.0.0.1/unused")


async def test_a_lookup_that_fails_in_any_way_answers_its_request(tmp_path, postgres_url):
    key = await KeyStore(tmp_path, postgres_url).create("ann", False, UNLIMITED)
    query(postgres_url, "DELETE FROM token_secret")
    with pytest.raises(StorageError, match="token_secret is empty"):
        await authenticator(tmp_path, postgres_url).by_key(f"Bearer {key}")


async def test_no_key_is_checked_on_a_server_that_takes_no_writes(tmp_path, postgres_url):
    key = await KeyStore(tmp_path, postgres_url).create("ann", False, UNLIMITED)
    name = query(postgres_url, "SELECT current_database()")[0][0]
    query(postgres_url, f'ALTER DATABASE "{name}" SET default_transaction_read_only = on')
    with pytest.raises(StorageError, match="read-only"):
        await authenticator(tmp_path, postgres_url).by_key(f"Bearer {key}")
