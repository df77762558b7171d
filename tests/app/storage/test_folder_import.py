"""`petalgate database import`, from folders that today's gateway and each release's have written."""

import queue
import sqlite3
from contextlib import closing

import pytest

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import release
from tests.support.postgres import query
from tests.support.processes import PETALGATE, wait_for
from tests.support.scripted_worker import Call, ScriptedWorker


def generate(worker, request, context):
    """The first release has a call for each request, where later ones share a stream."""
    reports = queue.Queue()
    context.add_callback(lambda: reports.put(pb.Report()))
    worker.calls.put(Call(pb.Order(request=request), reports))
    while (report := reports.get()).HasField("response"):
        yield report.response


def run_import(launch, url):
    process = launch.run([PETALGATE, "database", "import"], {"PETALGATE_DATABASE": url})
    return process.wait(), process.log.strip()


def start(launch, worker, **options):
    gateway = launch.gateway(worker=worker.address, **options)
    wait_for(lambda: gateway.http.get("/readyz").status_code == 200, "the worker", timeout=30)
    return gateway


def begin(client, worker, text):
    response_id = client.http.post(
        "/v1/responses", json={"model": "org/name", "input": "hi\0", "background": True}
    ).json()["id"]
    call = worker.next_call()
    call.say(text)
    with client.http.stream("GET", f"/v1/responses/{response_id}?stream=true") as stream:
        next(line for line in stream.iter_lines() if "output_text.delta" in line)
    return response_id, call


def events(client, response_id):
    return client.http.get(f"/v1/responses/{response_id}?stream=true").text


def stored(client, worker):
    response_id, call = begin(client, worker, "a\0é")
    call.finish("z")
    assert "response.completed" in events(client, response_id)
    return response_id


def dump(launch):
    found = []
    for path in sorted((launch.folder / "data").glob("*.sqlite3")):
        with closing(sqlite3.connect(path)) as db:
            found += [db.execute("PRAGMA user_version").fetchone(), *db.iterdump()]
    return found


@pytest.mark.parametrize("commit", ["e2f71b6", release.COMMIT, None])
def test_a_folder_arrives_whole_and_once_and_stays_as_it_was(
    launch, scripted, postgres_url, monkeypatch, commit
):
    monkeypatch.setattr(ScriptedWorker, "Generate", generate)
    worker, env = scripted(), release.unpack(launch.folder / "release", commit) if commit else None
    # The first release had no keys.
    key = None if commit == "e2f71b6" else launch.keys("create", "ann", max_concurrent=2)
    old = start(launch, worker, env=env).using(key)
    finished = stored(old, worker)
    expected = old.http.get(f"/v1/responses/{finished}").json(), events(old, finished)
    if key:
        wait_for(lambda: launch.keys("list").endswith(" 2"), "the usage", timeout=30)
    unfinished, _ = begin(old, worker, "half")
    assert "stop it first" in run_import(launch, postgres_url)[1]
    old.process.close()

    before, keys = dump(launch), int(bool(key))
    report = "keys: {} copied, {} copied before\nresponses: {} copied, {} copied before"
    assert run_import(launch, postgres_url) == (0, report.format(keys, 0, 2, 0))
    assert run_import(launch, postgres_url) == (0, report.format(0, keys, 0, 2))
    assert dump(launch) == before
    assert launch.keys("list", database=postgres_url) == launch.keys("list")

    new = start(launch, worker, database=postgres_url, data_dir=launch.folder / "empty").using(key)
    assert (new.http.get(f"/v1/responses/{finished}").json(), events(new, finished)) == expected
    if not commit:
        worker.next_call().finish(" and the rest")
    events(new, unfinished)
    ended = new.http.get(f"/v1/responses/{unfinished}").json()
    outcome = ("failed", "half") if commit else ("completed", "half and the rest")
    assert (ended["status"], ended["output"][0]["content"][0]["text"]) == outcome
    assert new.http.delete(f"/v1/responses/{finished}").status_code == 200
    assert run_import(launch, postgres_url)[0] == 0
    assert new.http.get(f"/v1/responses/{finished}").status_code == 404


def test_a_second_import_brings_what_changed_and_undoes_nothing(launch, postgres_url):
    def use_in_folder():
        with closing(sqlite3.connect(launch.folder / "data/keys.sqlite3")) as db, db:
            db.execute("UPDATE keys SET requests = requests + 1")

    for name in ("ann", "bob"):
        launch.keys("create", name)
    use_in_folder()
    assert run_import(launch, postgres_url)[0] == 0
    query(postgres_url, "UPDATE keys SET requests = requests + 10")
    launch.keys("revoke", "bob", database=postgres_url)
    launch.keys("revoke", "ann")
    launch.keys("create", "ann")
    use_in_folder()
    assert run_import(launch, postgres_url)[0] == 0
    keys = query(postgres_url, "SELECT name, revoked IS NULL, requests FROM keys ORDER BY created")
    assert keys == [("ann", False, 12), ("bob", False, 12), ("ann", True, 1)]


def test_conflicts_are_refused_by_name_before_anything_is_copied(launch, scripted, postgres_url):
    worker = scripted()
    launch.keys("create", "first")
    gateway = start(launch, worker).using(launch.keys("create", "ann"))
    response_id = stored(gateway, worker)
    gateway.process.close()
    launch.keys("create", "ann", database=postgres_url)
    assert "another key named 'ann';" in run_import(launch, postgres_url)[1]
    query(postgres_url, "INSERT INTO responses VALUES (%s, 0, NULL, '', '', '')", response_id)
    code, message = run_import(launch, postgres_url)
    assert (code, f"another key named 'ann', another response {response_id};" in message) == (1, True)
    assert query(postgres_url, "SELECT count(*) FROM keys") == [(1,)]


def test_a_folder_that_is_empty_damaged_or_newer_is_refused(launch, postgres_url):
    def refusal(url=postgres_url):
        code, message = run_import(launch, url)
        assert (code, "Traceback" in message) == (1, False)
        return message

    assert "give --database" in refusal("")
    assert "has no keys.sqlite3" in refusal()
    launch.keys("create", "ann")
    path = launch.folder / "data/responses.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    assert "responses.sqlite3: its format, 99, needs a newer Petalgate" in refusal()
    path.write_bytes(b"damaged" * 1000)
    assert "not a database" in refusal()
    assert query(postgres_url, "SELECT count(*) FROM keys") == [(0,)]
