"""Usage by day, key and model, and limits that change, through `petalgate keys` and real gateways."""

import asyncio
import csv
import json
import signal
import sqlite3
from contextlib import closing

import pytest

from petalgate.auth.quota import Quotas
from petalgate.pool.errors import OverloadedError
from petalgate.storage.daily_usage import DailyUsage, utc_today
from petalgate.storage.database import Database
from petalgate.storage.keys import (
    KEYS_SCHEMA,
    KeyLimits,
    KeyRecord,
    KeyStore,
    KeyUsage,
    UsageBatch,
    digest_of,
)
from petalgate.storage.postgres import PostgresDatabase
from petalgate.storage.responses import RESPONSES_SCHEMA
from petalgate.storage.responses.usage import count_pending_usage
from petalgate.storage.schema import open_database
from tests.support.postgres import query
from tests.support.processes import PETALGATE, wait_for
from tests.support.stored_responses import Follower, gateways_with_key

NO_LIMITS = KeyLimits(None, None, None)


def usage(launch, *words, **options):
    return [
        tuple(row.values()) for row in json.loads(launch.keys("usage", *words, json=True, **options))["data"]
    ]


def add_key(folder, name, *days, undated=(0, 0, 0), database=None):
    """Each of `days` is a day, a model and three counts."""

    async def add():
        store = KeyStore(folder, database)
        known = [key.digest for key in await store.all() if key.name == name]
        digest = known[0] if known else digest_of(await store.create(name, False, NO_LIMITS))
        total = KeyUsage(*map(sum, zip(undated, *(day[2:] for day in days), strict=True)))
        await store.add_batch(
            UsageBatch(name, 1, {digest: total}, [DailyUsage(digest, *day) for day in days])
        )
        return digest

    return asyncio.run(add())


def complete(client, worker, tokens=1):
    stream = client.stream(model=worker.state.model, prompt="abc")
    call = worker.next_call()
    call.say("x", "stop", tokens=[7] * tokens)
    call.end()
    assert stream.read().done


def test_foreground_background_and_taken_over_requests_count_for_their_model_and_day(
    launch, scripted, database
):
    gateways, first_day = gateways_with_key(launch, database), utc_today()
    one, other = scripted(model="org/one"), scripted(model="org/other")
    gateway = gateways.start(one, other, api_key="not-stored")
    complete(gateway, one, tokens=2)
    complete(gateway, one, tokens=3)
    complete(gateway.using("not-stored"), one)
    follower = Follower.create(gateway, model="org/other")
    other.next_call().say("so far", tokens=[7] * 10)
    follower.read("so far")
    wait_for(lambda: gateways.usage() == (2, 6, 5), "the usage")
    gateways.kill(gateway)
    gateway = gateways.start(one, other)
    other.next_call().finish(" and the rest")
    prompt_tokens = follower.connect(gateway).read().response["usage"]["input_tokens"]
    gateways.stop(gateway)

    days = {"since": first_day, "until": utc_today(), "database": database}
    assert usage(launch, by="key,model", **days) == [
        ("user", "org/one", 2, 6, 5),
        ("user", "org/other", 1, prompt_tokens, 11),
    ]
    assert gateways.usage() == (3, 6 + prompt_tokens, 16)


def test_unsaved_usage_of_both_formats_is_added(launch, scripted, postgres, postgres_url):
    gateways, worker = gateways_with_key(launch, postgres_url), scripted()
    gateway = gateways.start(worker)
    [(digest,)] = query(postgres_url, "SELECT digest FROM keys")
    stream, call = gateway.stream(prompt="abc"), worker.next_call()
    postgres.stop()
    call.finish("x")
    assert stream.read().done
    gateway.process.signal(signal.SIGTERM)
    assert gateway.process.wait() == 0
    [left] = (launch.folder / "data/unsaved-usage").iterdir()
    assert json.loads(left.read_text())["format"] == 2
    left.with_name("old.json").write_text(
        json.dumps({"format": 1, "batches": [["old", 1, {digest: [4, 5, 6]}]]})
    )
    postgres.start()
    gateways.start(worker)
    wait_for(lambda: not any(left.parent.iterdir()), "the usage to be taken")
    assert usage(launch, by="model", database=postgres_url) == [(None, 4, 5, 6), ("org/name", 1, 3, 1)]


def test_usage_that_waits_in_the_previous_format_is_counted_without_a_model(launch, database):
    folder = launch.folder / "data"
    if database:
        old = PostgresDatabase(
            database, {each.name: each.postgres[:1] for each in (KEYS_SCHEMA, RESPONSES_SCHEMA)}
        )
        old_keys = old
    else:
        old = Database(
            folder / "responses.sqlite3", RESPONSES_SCHEMA.sqlite_pragmas, RESPONSES_SCHEMA.sqlite[:3]
        )
        old_keys = open_database(KEYS_SCHEMA, folder)

    async def upgrade():
        row = KeyRecord("digest", "ann", False, requests=1, prompt_tokens=2, completion_tokens=3)
        insert = f"INSERT INTO keys VALUES ({', '.join('?' * len(row))})"
        await old_keys.call(lambda db: db.execute(insert, row), None, make=True)
        pending = "INSERT INTO pending_usage VALUES ('resp', 'digest', 10, 20)"
        await old.call(lambda db: db.execute(pending), None, make=True)
        new = open_database(RESPONSES_SCHEMA, folder, database)
        await count_pending_usage(new, None if database else old_keys)
        for each in (old, old_keys, new):
            await each.close()

    asyncio.run(upgrade())
    assert usage(launch, database=database) == [(None, "ann", None, 2, 12, 23)]


def test_an_import_brings_daily_usage_once(launch, postgres_url):
    def imported():
        process = launch.run([PETALGATE, "database", "import"], {"PETALGATE_DATABASE": postgres_url})
        assert process.wait() == 0, process.log
        return usage(launch, database=postgres_url)

    folder = launch.folder / "data"
    add_key(folder, "ann", ("2026-01-01", "a", 1, 2, 3), undated=KeyUsage(7, 8, 9))
    assert imported() == [(None, "ann", None, 7, 8, 9), ("2026-01-01", "ann", "a", 1, 2, 3)]
    add_key(folder, "ann", ("2026-01-01", "a", 100, 100, 100), database=postgres_url)
    add_key(folder, "ann", ("2026-01-01", "a", 10, 10, 10), ("2026-01-02", "b", 4, 5, 6))
    assert imported() == [
        (None, "ann", None, 7, 8, 9),
        ("2026-01-01", "ann", "a", 111, 112, 113),
        ("2026-01-02", "ann", "b", 4, 5, 6),
    ]


def test_filters_sums_and_the_three_outputs_agree_and_keep_names_as_text(launch):
    folder, model = launch.folder / "data", "@x\x1b]0;title\x07\n;=1+1"
    add_key(
        folder,
        "ann",
        ("2026-01-01", "a", 1, 10, 100),
        ("2026-01-02", "b", 2, 20, 200),
        undated=KeyUsage(4, 0, 0),
    )
    add_key(folder, '=cmd|"x",', ("2026-01-02", model, 8, 80, 800))
    assert usage(launch, "ann", since="2026-01-02") == [("2026-01-02", "ann", "b", 2, 20, 200)]
    assert usage(launch, until="2026-01-01", by="day") == [("2026-01-01", 1, 10, 100)]
    assert usage(launch, only_model=model, by="model") == [(model, 8, 80, 800)]
    listed = json.loads(launch.keys("list", json=True))["data"]
    totals = [(key["name"], *(key[field] for field in KeyUsage._fields)) for key in listed]
    assert usage(launch, by="key") == sorted(totals)
    assert (listed[0]["revoked"], listed[0]["max_concurrent"], "digest" in listed[0]) == (None, None, False)
    assert list(csv.reader(launch.keys("usage", csv=True).splitlines())) == [
        ["day", "key", "model", "requests", "prompt_tokens", "completion_tokens"],
        ["", "ann", "", "4", "0", "0"],
        ["2026-01-01", "ann", "a", "1", "10", "100"],
        ["2026-01-02", '\'=cmd|"x",', "'@x\ufffd]0;title\ufffd\ufffd;'=1+1", "8", "80", "800"],
        ["2026-01-02", "ann", "b", "2", "20", "200"],
    ]
    table = launch.keys("usage").splitlines()
    assert (table[1].split(), table[-1].split()) == (
        ["-", "ann", "-", "4", "0", "0"],
        ["total", "15", "110", "1100"],
    )
    assert (len(table), all(line.isprintable() for line in table)) == (6, True)


def test_mistakes_are_named_and_create_nothing(launch):
    add_key(launch.folder / "data", "ann")
    typo = ["--data-dir", launch.folder / "typo"]
    missing = f"the data folder {typo[1]} does not exist"
    for words, expected in [
        (["list", *typo], missing),
        (["usage", *typo], missing),
        (["revoke", "ann", *typo], missing),
        (["update", "ann", "--max-concurrent", "1", *typo], missing),
        (["update", "ann"], "give a limit to change"),
        (["update", "bob", "--max-concurrent", "1"], "no working key 'bob'"),
        (["update", "ann", "--max-concurrent", "0"], "--max-concurrent: expected a number from 1"),
        (["usage", "bob"], "no key 'bob'"),
        (["usage", "--since", "2026-02-30"], "--since: expected a day"),
        (["usage", "--since", "2026-02-02", "--until", "2026-02-01"], "--since is after --until"),
        (["usage", "--by", "days"], "did you mean 'day'"),
        (["usage", "--json", "--csv"], "either --json or --csv"),
    ]:
        process = launch.run([PETALGATE, "keys", *words])
        assert (process.wait(), process.log.count("\n"), expected in process.log) == (1, 1, True), process.log
    assert not typo[1].exists()


def test_changed_limits_hold_on_a_running_gateway(launch, scripted, database):
    gateways, worker = gateways_with_key(launch, database, tokens_per_minute=10**6), scripted()
    gateway = gateways.start(worker)

    def probe():
        """It names no model that is served, so it spends no token."""
        return gateway.post(prompt="a", model="unknown").text

    def update(expected, **limits):
        row = launch.keys("update", "user", database=database, **limits).splitlines()[1].split()
        # Twice, since the old limit's fresh allowance lets one through while the gateway remembers that limit.
        wait_for(lambda: all(expected in probe() for _ in range(2)), expected)
        return row[3:6]

    # At the next limit, these tokens would take two days to drain.
    complete(gateway, worker, tokens=3000)
    stream, call = gateway.stream(prompt="abc"), worker.next_call()
    assert update("1 requests running at once", max_concurrent=1) == ["-", "1000000", "1"]
    call.finish("x")
    assert stream.read().done
    wait_for(lambda: gateways.usage()[0] == 2, "the usage")
    assert update("1 requests per minute", requests_per_minute=1, tokens_per_minute=1) == ["1", "1", "1"]
    assert update("model_not_found", requests_per_minute="none") == ["-", "1", "1"]
    complete(gateway, worker, tokens=50)
    wait_for(lambda: "1 tokens per minute" in probe(), "the limit")
    assert update("model_not_found", tokens_per_minute="none", max_concurrent="none") == ["-"] * 3


def test_a_request_that_began_before_a_change_spends_under_the_new_limit():
    quotas, before = Quotas(), KeyRecord("digest", "ann", False)
    quotas.note_limits(after := before._replace(tokens_per_minute=10))
    quotas.spend_tokens(before, 100, now=0)
    with pytest.raises(OverloadedError, match="10 tokens per minute"):
        quotas.admit(after, now=1)


def test_a_changed_limit_is_known_while_a_write_locks_the_file(tmp_path):
    async def limit_after_a_change():
        store = KeyStore(tmp_path)
        digest = digest_of(await store.create("ann", False, NO_LIMITS))
        await store.refresh_snapshot()
        await KeyStore(tmp_path).update_limits("ann", {"max_concurrent": 3})
        await store.refresh_snapshot()
        with closing(sqlite3.connect(tmp_path / "keys.sqlite3")) as writer:
            writer.execute("BEGIN EXCLUSIVE")
            return (await store.find(digest)).max_concurrent

    assert asyncio.run(limit_after_a_change()) == 3
