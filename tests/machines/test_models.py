"""Models come and go on `up` and two `join`s in three network namespaces. No machine has room for one whole."""

import contextlib
import json
import shlex
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.machines.network import cut_power
from tests.machines.outcomes import assert_serves, shards_of
from tests.support.managed import listed, run_models, wait_for_state
from tests.support.processes import wait_for

KEY = "key-of-the-tests"
# Room for two blocks of each of two models, and beside their workers on the first machine.
NODE = {"kv_memory": "1M", "max_memory": "2700K"}
NODE_AND_WORKER = {"kv_memory": "1M", "max_memory": "3030K", "workers": 1}
STREAM = {"model": "six", "prompt": "hi", "max_tokens": 150, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def second(zoo):
    return zoo.get("other-six", shard_size="100KB", num_hidden_layers=6, seed=1)


@pytest.fixture(scope="module")
def cluster(network, sharded, second):
    head, *others = machines = [network.machine() for _ in range(3)]
    for name, model in (("six", sharded), ("second", second), ("third", second)):
        shutil.copytree(model, head.folder / name)
    up = head.petalgate(
        "up", model="six", host=head.address, port=8000, api_key=KEY, nodes=1, blocks="0:2", **NODE_AND_WORKER
    )
    _, _, *pasted = shlex.split(up.wait_for_log(r"  (petalgate join .*)\n")[1])
    joins = [
        m.petalgate("join", *pasted, blocks=span, **NODE)
        for m, span in zip(others, ("2:4", "4:6"), strict=True)
    ]
    up.wait_for_log("Petalgate is ready")
    gateway = head.client(up, KEY)
    wait_for(lambda: len(listed(gateway)["six"]["machines"]) == 3, "three machines")
    return SimpleNamespace(machines=machines, up=up, joins=joins, gateway=gateway, pasted=pasted)


def models(cluster, *words, status=0):
    return run_models(cluster.machines[0], cluster.gateway, *words, key=KEY, status=status)


def nodes_of(cluster, model):
    return {
        node["peer_id"]: node["blocks"]
        for node in cluster.gateway.status()["nodes"]
        if node["model"] == model
    }


def process_counts(cluster):
    return [len(process.family()) for process in (cluster.up, *cluster.joins)]


def blobs(cluster):
    return [{path.name for path in m.folder.glob("data/blobs/[0-9a-f]*")} for m in cluster.machines[1:]]


@contextlib.contextmanager
def streaming_the_first_model(gateway):
    """One stream follows another, and each must have the text of an undisturbed one."""
    expected, ended = gateway.stream(**STREAM).read().outcome, threading.Event()

    def keep_streaming():
        outcomes = []
        while not ended.is_set():
            outcomes.append(gateway.stream(**STREAM).read().outcome)
        return outcomes

    with ThreadPoolExecutor(1) as threads:
        streams = threads.submit(keep_streaming)
        try:
            yield
        finally:
            ended.set()
    assert expected[-1]
    assert streams.result() == [expected] * max(len(streams.result()), 1)


def test_up_prints_one_way_to_join(cluster):
    assert cluster.up.log.count("petalgate join ") == 1
    assert "--peer" not in cluster.up.log


def test_a_second_model_comes_and_goes_while_the_first_streams_and_a_third_is_refused(cluster, second):
    gateway = cluster.gateway
    before = nodes_of(cluster, "six"), process_counts(cluster), blobs(cluster)
    with streaming_the_first_model(gateway):
        output = models(cluster, "load", "second", "--alias", "small")
        assert all(f"{machine.address}: " in output for machine in cluster.machines)
        assert sorted(nodes_of(cluster, "second").values()) == [[0, 2], [2, 4], [4, 6]]
        assert_serves(gateway, second, model="small")
        places = {each["host"]: each for each in listed(gateway)["second"]["machines"]}
        for machine in cluster.machines[1:]:
            (span,) = places[machine.address]["blocks"]
            held = {path.name for path in machine.folder.glob("data/machines/*/models/*/model/*.safetensors")}
            assert held == shards_of(second, span)
            assert places[machine.address]["memory_bytes"] > 2**20

        refusal = models(cluster, "load", "third", status=1)
        assert "third does not fit. Its weights take" in refusal
        assert all(f"{machine.address}: " in refusal for machine in cluster.machines)
        assert "You could unload six (" in refusal
        assert list(listed(gateway)) == ["six", "second"]

        assert "unload it first" in models(cluster, "rm", "second", status=1)
        models(cluster, "unload", "small")
        assert gateway.post(model="second", prompt="hi").status_code == 404
        models(cluster, "rm", "second")
    assert (nodes_of(cluster, "six"), process_counts(cluster), blobs(cluster)) == before
    assert list(listed(gateway)) == ["six"]
    assert not [event for event in gateway.status()["events"] if event["kind"].endswith("lost")]
    assert (cluster.machines[0].folder / "second/config.json").exists()


def test_a_load_that_a_kill_of_up_interrupts_is_undone_and_named(cluster, sharded):
    gateway, up = cluster.gateway, cluster.up
    before = process_counts(cluster), blobs(cluster)
    assert gateway.http.post("/admin/models?wait=false", json={"model": "second"}).status_code == 202

    def starting():
        return any(each["state"] == "starting" for each in listed(gateway)["second"]["machines"][1:])

    wait_for(starting, "a joined machine to start its node")
    cut_power(up)
    (catalog,) = cluster.machines[0].folder.glob("data/machines/*/models.json")
    assert json.loads(catalog.read_text())["models"][1]["step"] == "loading"
    assert blobs(cluster) != before[1]

    up.start()
    up.wait_for_log("second is not loaded: its load was interrupted by a restart, and undone")
    up.wait_for_log("Petalgate is ready")
    assert "interrupted" in wait_for_state(gateway, "second", "failed")["problem"]
    wait_for(lambda: (process_counts(cluster), blobs(cluster)) == before, "the load to be undone")
    assert_serves(gateway, sharded)


def test_the_set_survives_restarts_and_a_later_machine_takes_what_is_missing(
    cluster, network, sharded, second
):
    gateway = cluster.gateway
    assert gateway.http.post("/admin/models", json={"model": "second"}).json()["state"] == "ready"
    before = nodes_of(cluster, "second")
    staying, leaving = cluster.joins
    gone = listed(gateway)["second"]["machines"]
    (gap,) = next(each["blocks"] for each in gone if each["host"] == cluster.machines[2].address)
    leaving.signal(signal.SIGTERM)
    assert leaving.wait() == 0
    cut_power(cluster.up, staying)
    for process in (staying, cluster.up):
        process.start()
    staying.wait_for_log(r"Joined \S+ with blocks \S+ of second")
    staying.wait_for_log(r"Joined \S+ with blocks \S+ of six")
    cluster.up.wait_for_log("waiting for blocks 4:6")

    later = network.machine().petalgate("join", *cluster.pasted, kv_memory="1M", max_memory="2950K")
    later.wait_for_log(r"with blocks {}:{} of second".format(*gap))
    for model in ("six", "second"):
        wait_for_state(gateway, model, "ready")
    assert_serves(gateway, sharded, model="six")
    assert_serves(gateway, second, model="second")
    after = nodes_of(cluster, "second")
    assert [after.get(peer) for peer, span in before.items() if span != gap] == [
        span for span in before.values() if span != gap
    ]
