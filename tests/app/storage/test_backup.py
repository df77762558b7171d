"""`petalgate backup` and `petalgate restore`: under load, and with all that they must refuse."""

import asyncio
import contextlib
import gzip
import hashlib
import io
import itertools
import json
import os
import queue
import signal
import sqlite3
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from petalgate.storage.backup.manifest import GZIP_NAME, MANIFEST_NAME
from petalgate.storage.backup.restore import restore_backup
from petalgate.storage.keys import KeyLimits, KeyStore
from petalgate_common.errors import StartupError
from tests.support.processes import PETALGATE, wait_for
from tests.support.stored_responses import Follower

CLIENTS = 4
KEPT = [
    "cluster-secret",
    "unsaved-usage/a.json",
    "nodes/n-0/identity.key",
    "machines/m-0/machine.json",
    "machines/m-0/models.json",
    "machines/m-0/models/org--é/state.json",
    "machines/m-0/node-0/nodes/n-0/node.json",
    "notes/model",
]
REMADE = [
    "blobs/0123",
    "downloads/a.jsonl",
    "machines/m-0/model/.manifest.json",
    "machines/m-0/models/org--é/model/config.json",
    "machines/m-0/lock",
    "gateways/a.lock",
    "nodes/n-0/.0123.tmp",
]


def run(launch, *words):
    process = launch.run([PETALGATE, *words])
    code = process.wait()
    assert "Traceback" not in process.log
    return code, process.log


def refusal(launch, *words):
    code, log = run(launch, *words)
    assert code == 1, log
    return log


def make_key(folder, name):
    return asyncio.run(KeyStore(folder).create(name, False, KeyLimits(10**6, None, 50)))


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def events(client, response_id):
    lines = client.http.get(f"/v1/responses/{response_id}?stream=true").text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_backup_under_load_restores_every_key_and_finished_response(launch, scripted):
    folder, restored, worker = launch.folder / "data", launch.folder / "restored", scripted(max_active=64)
    keys = [make_key(folder, f"client-{number}") for number in range(CLIENTS)]
    revoked = make_key(folder, "lost")
    launch.keys("revoke", "lost")
    gateway = launch.gateway(worker=worker.address, api_key="admin")
    gateway.wait_whole(workers=1)
    unfinished = Follower.create(gateway.using(keys[0]))
    worker.next_call().say("half")
    unfinished.read("half")
    finished, stop = [], threading.Event()

    def answer():
        with contextlib.suppress(queue.Empty):
            call = worker.calls.get(timeout=0.05)
            call.say("word ")
            call.finish(str(next(numbers)))

    def ask(key):
        client = gateway.using(key)
        return lambda: finished.append((key, Follower.create(client).read().events))

    def repeat(step, until):
        while not until():
            step()

    numbers = itertools.count()
    steps = [
        *map(ask, keys),
        lambda: (keys.append(make_key(folder, f"new-{next(numbers)}")), stop.wait(0.05)),
    ]
    with ThreadPoolExecutor(len(steps) + 1) as threads:
        load = [threads.submit(repeat, step, stop.is_set) for step in steps]
        threads.submit(repeat, answer, lambda: all(each.done() for each in load))
        try:
            wait_for(lambda: len(finished) >= 20, "the load")
            responses_before, keys_before = list(finished), list(keys)
            backup = launch.run([PETALGATE, "backup", "backup.tar.gz"])
            assert backup.wait() == 0, backup.log
            wait_for(lambda: len(finished) > len(responses_before) + CLIENTS, "the load to go on")
            stop.set()
            for each in load:
                each.result(timeout=120)
        finally:
            stop.set()
            gateway.process.close()
    assert {stream[-1]["type"] for _, stream in finished} == {"response.completed"}

    assert run(launch, "restore", "backup.tar.gz", "--data-dir", restored)[0] == 0
    with contextlib.closing(sqlite3.connect(restored / "responses.sqlite3")) as db:
        stored, running = db.execute("SELECT count(*), count(runner) FROM responses").fetchone()
    worker = scripted(max_active=64)
    gateway = launch.gateway(worker=worker.address, api_key="admin", data_dir=restored)
    for _ in range(running):
        worker.next_call().finish(" and the rest")
    for key in keys_before:
        assert gateway.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == 200
    assert gateway.using(revoked).http.get("/v1/models").status_code == 401
    clients = {key: gateway.using(key) for key in keys[:CLIENTS]}
    for key, stream in responses_before:
        response = stream[-1]["response"]
        assert clients[key].http.get(f"/v1/responses/{response['id']}").json() == response
        assert events(clients[key], response["id"]) == stream
    assert unfinished.connect(clients[keys[0]]).read().text == "half and the rest"

    # Each response counts once, whichever file held its usage at that moment.
    gateway.process.signal(signal.SIGTERM)
    assert gateway.process.wait() == 0
    counted = json.loads(launch.keys("usage", by="model", json=True, data_dir=restored))["data"]
    assert [(row["model"], row["requests"]) for row in counted] == [("org/name", stored)]


def test_all_but_weights_locks_and_temporary_files_comes_back_private(launch):
    folder, restored = launch.folder / "data", launch.folder / "new/restored"
    write_files(folder, KEPT + REMADE)
    (folder / "cluster-secret").rename(launch.folder / "mounted-secret")
    (folder / "cluster-secret").symlink_to(launch.folder / "mounted-secret")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    with (folder / "model.gguf").open("wb") as file:
        file.truncate(2**27)
    assert run(launch, "backup", folder / "earlier.tar.gz")[0] == 0
    code, log = run(launch, "backup", "b.tar.gz", "--database", "postgresql://127.0.0.1/unused")
    assert (code, "PostgreSQL are not in a backup; copy them with pg_dump" in log) == (0, True)
    left_out = {line.split("'")[1] for line in log.splitlines() if "left out" in line}
    assert left_out == {"earlier.tar.gz", "loop", "model.gguf", "pipe"}
    code, log = run(launch, "restore", "b.tar.gz", "--data-dir", restored)
    assert (code, "pg_restore" in log) == (0, True)
    assert files_of(restored) == {name: name.encode() for name in KEPT}
    modes = {
        path.stat().st_mode & 0o77 for path in (launch.folder / "b.tar.gz", restored, *restored.rglob("*"))
    }
    assert modes == {0}

    write_files(beside_weights := launch.folder / "weights", ["blobs/0123"])
    assert run(launch, "restore", "b.tar.gz", "--data-dir", beside_weights)[0] == 0
    assert files_of(beside_weights) == files_of(restored) | {"blobs/0123": b"blobs/0123"}


def test_nothing_is_overwritten_and_a_failed_backup_leaves_nothing(launch):
    folder, out = launch.folder / "data", launch.folder / "out"
    out.mkdir()
    assert f"{folder} does not exist" in refusal(launch, "backup", out / "b")
    assert "holds no data" in refusal(launch, "backup", out / "b", "--data-dir", out)
    make_key(folder, "ann")
    assert "there is no folder" in refusal(launch, "backup", out / "absent/b")
    assert run(launch, "backup", out / "b")[0] == 0
    make_key(folder, "bob")
    before = files_of(out), files_of(folder)
    assert "or --overwrite" in refusal(launch, "backup", out / "b")
    assert "is not a backup" in refusal(launch, "backup", folder / "keys.sqlite3", "--overwrite")
    assert "already holds 'keys.sqlite3'" in refusal(launch, "restore", out / "b")
    assert "No such file" in refusal(launch, "restore", out / "absent", "--data-dir", out / "new")

    with contextlib.closing(sqlite3.connect(folder / "keys.sqlite3")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        stopped = launch.run([PETALGATE, "backup", out / "stopped"])
        wait_for(lambda: len(list(out.iterdir())) == 2, "its scratch folder")
        opened = psutil.Process(stopped.pid).open_files
        wait_for(
            lambda: any(each.path.endswith("keys.sqlite3") for each in opened()), "it to wait for the lock"
        )
        stopped.signal(signal.SIGTERM)
    assert stopped.wait() == 128 + signal.SIGTERM
    (folder / "responses.sqlite3").write_bytes(b"damaged" * 1000)
    assert "responses.sqlite3: file is not a database" in refusal(launch, "backup", out / "b", "--overwrite")
    (folder / "responses.sqlite3").unlink()
    assert (files_of(out), files_of(folder), list(out.iterdir())) == (*before, [out / "b"])
    assert run(launch, "backup", out / "b", "--overwrite")[0] == 0
    assert files_of(out) != before[0]


def archive(files, *, members=None, kind=tarfile.REGTYPE, **changes):
    """A backup whose manifest lists `files`, and which holds `members`."""
    entries = [
        {"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for path, data in files.items()
    ]
    manifest = {
        "format": 1,
        "version": "1",
        "created": 0,
        "uses_database": False,
        "files": entries,
        **changes,
    }
    contents = {f"data/{path}": data for path, data in (files if members is None else members).items()}
    packed = io.BytesIO()
    with (
        gzip.GzipFile(GZIP_NAME, "wb", fileobj=packed, mtime=0) as file,
        tarfile.open(fileobj=file, mode="w") as tar,
    ):
        for name, data in {MANIFEST_NAME: json.dumps(manifest).encode(), **contents}.items():
            member = tarfile.TarInfo(name)
            member.size, member.linkname = len(data), ".."
            member.type = tarfile.REGTYPE if name == MANIFEST_NAME else kind
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def newer_database():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA user_version = 99")
        return db.serialize()


SOUND = {"a": b"first", "b/c": b"second"}
REFUSED = {
    "empty": (b"", "is not a backup"),
    "foreign": (gzip.compress(b"other" * 1000), "is not a backup"),
    "newer": (archive(SOUND, format=2), "format 2, from a newer Petalgate"),
    "newer database": (archive({"keys.sqlite3": newer_database()}), "format 99 of keys.sqlite3"),
    "no database": (archive({"keys.sqlite3": b"other" * 1000}), "not a database"),
    "cut short": (archive(SOUND)[:-4], "is damaged"),
    "changed": (archive(SOUND, members={**SOUND, "b/c": b"SECOND"}), "'b/c' does not match its checksum"),
    "missing": (archive(SOUND, members={"a": b"first"}), "'data/b/c' is missing"),
    "extra": (archive(SOUND, members={**SOUND, "d": b""}), "'data/d' is not in its list"),
    "parent": (archive({"../../outside": b"x"}), "does not stay in the data folder"),
    "absolute": (archive({"/proc/self/cwd/outside": b"x"}), "does not stay in the data folder"),
    "link": (archive({"a": b""}, kind=tarfile.SYMTYPE), "has been changed"),
    "clash": (archive({"a": b"", "a/b": b""}), "clashes"),
    "long header": (archive({}, members={"x" * 2**21: b""}), "holds more than"),
}


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.parametrize("exists", [False, True])
def test_a_damaged_foreign_or_newer_archive_is_refused_and_leaves_nothing(
    tmp_path, monkeypatch, case, exists
):
    monkeypatch.chdir(tmp_path)
    content, message = REFUSED[case]
    (tmp_path / "b").write_bytes(content)
    if exists:
        (tmp_path / "new/data").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(StartupError, match=message):
        restore_backup(Path("b"), Path("new/data"))
    assert sorted(tmp_path.rglob("*")) == before


def test_no_changed_byte_restores_other_data(tmp_path):
    sound, refused = archive(SOUND), 0
    for index in range(0, len(sound), 3):
        (tmp_path / "b").write_bytes(sound[:index] + bytes([sound[index] ^ 0x10]) + sound[index + 1 :])
        try:
            restore_backup(tmp_path / "b", tmp_path / str(index))
        except StartupError:
            refused += 1
        else:
            # The gzip header has a time, which nothing checks.
            assert files_of(tmp_path / str(index)) == SOUND
    assert 0 < len(sound[::3]) - refused < 10
