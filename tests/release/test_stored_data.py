"""A data folder that a release wrote opens whole."""

import json
import shutil
import signal

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import release
from tests.support.cluster import Launcher, flags
from tests.support.processes import PETALGATE, free_port, wait_for
from tests.support.scripted_worker import ScriptedWorker

# The commit that wrote format 1 of responses.sqlite3.
FIRST_RESPONSES_FORMAT = "e2f71b6"
REQUEST = {"prompt": "hi", "max_tokens": 16, "temperature": 0, "ignore_eos": True}


class GenerateOnlyWorker(ScriptedWorker):
    """The gateway of that commit opens a `Generate` call for each request."""

    def Generate(self, request, context):
        yield pb.GenerateResponse()
        yield pb.GenerateResponse(
            deltas=[pb.Delta(token_ids=[7], text="kept", finish_reason=pb.FINISH_REASON_STOP)]
        )


def stored_response(gateway, response_id):
    """The response and all its events."""
    path = f"/v1/responses/{response_id}"
    events = gateway.http.get(path, params={"stream": True}).text.splitlines()
    return gateway.http.get(path).json(), [
        json.loads(line[6:]) for line in events if line.startswith("data: {")
    ]


def finished_response(gateway, **options):
    created = gateway.http.post("/v1/responses", json={"input": "hi", "background": True, **options}).json()
    path = f"/v1/responses/{created['id']}"
    wait_for(lambda: gateway.http.get(path).json()["status"] in ("completed", "incomplete"), "the response")
    return stored_response(gateway, created["id"])


def stop(*processes):
    for process in processes:
        process.signal(signal.SIGTERM)
        assert process.wait() == 0, process.log


def node_places(gateway):
    return {node["peer_id"]: node["blocks"] for node in gateway.status()["nodes"]}


def kept_files(*launchers):
    """What a machine keeps of the cluster, which must not change: secrets, identities, ports and the model."""
    patterns = ("cluster-secret", "identity.key", "machine.json", ".manifest.json")
    paths = [path for each in launchers for name in patterns for path in (each.folder / "data").rglob(name)]
    kept = {
        path: json.loads(path.read_text()) if path.suffix == ".json" else path.read_bytes() for path in paths
    }
    for path in paths:
        if path.name == "machine.json":
            # The release has no such field.
            kept[path].pop("memory", None)
    for path in (path for each in launchers for path in (each.folder / "data").rglob("node.json")):
        kept[path] = json.loads(path.read_text())["port"]
    return kept | {
        path: path.stat().st_ino for each in launchers for path in each.folder.glob("data/blobs/*")
    }


def test_responses_of_the_first_format_open_whole(launch, tmp_path):
    worker = GenerateOnlyWorker()
    launch.callback(worker.die)
    old = launch.gateway(worker=worker.address, env=release.unpack(tmp_path, FIRST_RESPONSES_FORMAT))
    wait_for(lambda: old.http.get("/v1/models").json()["data"], "the worker")
    response, events = finished_response(old)
    stop(old.process)
    assert response["output"][0]["content"][0]["text"] == "kept"
    assert len(events) > 5
    assert stored_response(launch.gateway(), response["id"]) == (response, events)


def test_a_cluster_of_the_release_is_upgraded_and_loses_nothing(released, launch, zoo, tmp_path):
    def machine(name):
        (tmp_path / name).mkdir()
        return launch.enter_context(Launcher(tmp_path / name))

    def petalgate(launcher, *words, env=None, **options):
        return launcher.run([PETALGATE, *words, *flags(options)], env)

    def keys(*words, env=None, **options):
        process = petalgate(launch, "keys", *words, env=env, **options)
        assert process.wait() == 0, process.log
        return process.log.strip()

    def join(launcher, env=None, **options):
        process = petalgate(launcher, "join", f"http://127.0.0.1:{port}", env=env, blocks="2:4", **options)
        process.wait_for_log("Joined ")
        return process

    def up(env=None):
        process = launch.role("up", env=env, **up_options)
        process.wait_for_log("waiting for blocks 2:4")
        return launch._client(f"http://127.0.0.1:{port}", process, {"api_key": admin_key})

    shutil.copytree(zoo.get("release-shards", shard_size="100KB"), launch.folder / "model")
    port, second = free_port(), machine("second")
    up_options = {"model": "model", "port": port, "blocks": "0:2", "nodes": 1, "workers": 1}
    admin_key = keys("create", "admin", admin=True, env=released)
    user_key = keys("create", "user", requests_per_minute=100, max_concurrent=3, env=released)
    revoked_key = keys("create", "lost", env=released)
    keys("revoke", "lost", env=released)

    # The release writes everything.
    gateway = up(released)
    secret = gateway.secret_file.read_text().strip()
    joined = join(second, released, secret=secret)
    gateway.wait_whole(workers=1, nodes=2)
    text, places = gateway.using(user_key).text(**REQUEST), node_places(gateway)
    response, events = finished_response(gateway.using(user_key), max_output_tokens=16)
    stop(joined)

    # A new machine of today joins it, and fetches the model from it.
    joined = join(machine("today"), secret=secret)
    gateway.wait_whole(workers=1, nodes=2)
    assert gateway.text(**REQUEST) == text
    backup = petalgate(launch, "backup", "backup.tar.gz")
    assert backup.wait() == 0, backup.log
    stop(joined, gateway.process)
    listing, files = keys("list", env=released), kept_files(launch, second)
    assert {path.name for path in files} > {"cluster-secret", "identity.key", "node.json", "machine.json"}

    # Both machines are upgraded. The second is given no secret, so it must have kept it.
    assert [line.split() for line in keys("list").splitlines()] == [
        line.split() for line in listing.splitlines()
    ]
    assert listing.splitlines()[2].split()[0] == "user"
    assert int(listing.splitlines()[2].split()[-1]) > 16
    gateway = up()
    joined = join(second)
    gateway.wait_whole(workers=1, nodes=2)
    assert (node_places(gateway), kept_files(launch, second)) == (places, files)
    user = gateway.using(user_key)
    assert user.text(**REQUEST) == text
    assert stored_response(user, response["id"]) == (response, events)
    assert finished_response(user, max_output_tokens=16, previous_response_id=response["id"])[0]["output"]
    assert gateway.using(revoked_key).post(**REQUEST).status_code == 401
    stop(joined)

    # A new machine of the release joins today's.
    join(machine("release"), released, secret=secret)
    gateway.wait_whole(workers=1, nodes=2)
    assert user.text(**REQUEST) == text
    stop(gateway.process)

    # What the release counted has no model, and its `keys` still reads the file beside today's counts.
    counted = json.loads(keys("usage", "user", by="model", json=True))["data"]
    assert [(row["model"], row["requests"]) for row in counted] == [(None, 2), ("model", 3)]
    assert keys("list", env=released) == keys("list")

    # The first machine's disk is lost, and the backup of the running release takes its place.
    shutil.rmtree(launch.folder / "data")
    restore = petalgate(launch, "restore", "backup.tar.gz")
    assert restore.wait() == 0, restore.log
    assert not (launch.folder / "data/blobs").exists()
    gateway = launch._client(gateway.url, launch.role("up", **up_options), {"api_key": admin_key})
    gateway.process.wait_for_log("ready at|waiting for blocks")
    gateway.wait_whole(workers=1, nodes=2)
    user = gateway.using(user_key)
    assert min(places, key=places.get) in node_places(gateway)
    assert (user.text(**REQUEST), stored_response(user, response["id"])) == (text, (response, events))
    assert gateway.using(revoked_key).post(**REQUEST).status_code == 401
