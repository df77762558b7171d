"""What was acknowledged stays, after a SIGKILL in mid-write and on a full disk."""

import contextlib
import errno
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.processes import PETALGATE, wait_for
from tests.support.scripted_worker import ScriptedWorker

# The command in a loop, without a start of Python between two writes.
CREATING = """
import itertools, sys
from petalgate.cli.root import root_command
command = root_command()
for number in itertools.count():
    command(["keys", "create", f"{sys.argv[1]}-{number}"], standalone_mode=False)
"""


@pytest.fixture
def worker():
    """Answers every call at once, in many small events."""
    worker = ScriptedWorker()

    def answer():
        for call in iter(worker.calls.get, None):
            for _ in range(20):
                call.say("word " * 20)
            call.finish()

    threading.Thread(target=answer, daemon=True).start()
    yield worker
    worker.calls.put(None)
    worker.die()


def store_until_refused(gateway, acknowledged):
    with contextlib.suppress(httpx.TransportError):
        while (response := gateway.http.post("/v1/responses", json={"input": "hi"})).status_code == 200:
            acknowledged.append(response.json())
        return response


def assert_all_there(gateway, keys, responses):
    for key in keys:
        assert gateway.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == 200
    for response in responses:
        assert gateway.http.get(f"/v1/responses/{response['id']}").json() == response


def test_a_sigkill_during_writes(launch, worker):
    draw, keys, responses = random.Random(0), [], []
    admin = launch.keys("create", "admin", admin=True)
    for attempt in range(4):
        gateway = launch.gateway(worker=worker.address).using(admin)
        gateway.wait_whole(workers=1)
        creating = launch.run([sys.executable, "-u", "-c", CREATING, attempt])
        goal = len(responses) + draw.randrange(5, 30)
        with ThreadPoolExecutor() as threads:
            for _ in range(4):
                threads.submit(store_until_refused, gateway, responses)
            wait_for(
                lambda goal=goal, creating=creating: len(responses) > goal and creating.log.count("pg-") > 3,
                "writes",
            )
            for process in (gateway.process, creating):
                process.signal(signal.SIGKILL)
        creating.wait()
        keys += creating.log.split()
    assert_all_there(launch.gateway().using(admin), keys, responses)


def test_a_full_disk(launch, worker):
    disk = launch.folder / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=3m tmpfs "$0" && echo mounted && exec sleep 600'
    holder = launch.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk])
    holder.wait_for_log("mounted")
    inside = ("nsenter", "--target", holder.pid, "--user", "--mount", "--preserve-credentials", PETALGATE)

    def create(name):
        process = launch.run([*inside, "keys", "create", name, "--admin", "--data-dir", disk])
        return process.wait(), process.log.strip()

    def start():
        return launch.gateway(program=inside, worker=worker.address, data_dir=disk).using(admin)

    (_, admin), responses = create("admin"), []
    gateway = start()
    gateway.wait_whole(workers=1)
    filler = Path(f"/proc/{holder.pid}/root{disk}/filler")
    filler.write_bytes(bytes(2**20))
    refusal = store_until_refused(gateway, responses)
    assert (refusal.status_code, "disk is full" in refusal.text, bool(responses)) == (500, True, True)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC), filler.open("ab") as file:
        file.write(bytes(2**20))
    status, said = create("late")
    assert (status, "pg-" in said, "disk is full" in said) == (1, False, True)
    assert_all_there(gateway, [admin], responses)
    assert gateway.post(prompt="a").status_code == 200

    gateway.process.signal(signal.SIGKILL)
    gateway.process.wait()
    filler.unlink()
    assert_all_there(start(), [admin, create("late")[1]], responses)
