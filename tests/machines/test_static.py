"""One file and one command on three network namespaces. Each has a copy of only its own shards."""

import shutil
from types import SimpleNamespace

import pytest

from tests.machines.network import cut_power
from tests.machines.outcomes import (
    assert_outlasts_a_cut_link,
    assert_serves,
    places,
    shards_of,
    without_a_cut,
)

FILE = """
model = "six"
secret = "the-secret-of-the-static-tests"
no-auth = true

[gateway]
address = "{0}:8100"

[[worker]]
address = "{0}"

[[node]]
address = "{0}"
blocks = "0:3"

[[node]]
address = "{1}:31337"
blocks = "3:6"

[[node]]
address = "{2}"
blocks = "3:6"
max-memory = "16M"
"""


@pytest.fixture(scope="module")
def cluster(network, sharded):
    first, second, third = machines = [network.machine() for _ in range(3)]
    for machine in machines:
        (machine.folder / "cluster.toml").write_text(FILE.format(*(each.address for each in machines)))

    def copy(folder, shards):
        others = shards_of(sharded, (0, 6), ends=True) - shards
        shutil.copytree(sharded, folder, ignore=lambda *_: others)

    copy(first.folder / "six", shards_of(sharded, (0, 3), ends=True))
    # The third gets its shards from this one, since the gateway's machine has never seen them.
    copy(second.folder / "copy", shards_of(sharded, (3, 6)))
    last = third.petalgate("start", "cluster.toml")
    last.wait_for_log("waiting: this machine cannot reach the gateway")
    head = first.petalgate("start", "cluster.toml")
    last.wait_for_log("waiting: cannot get model-.*no other machine holds it")
    middle = second.petalgate("start", "cluster.toml", model_folder="copy")
    head.wait_for_log("Petalgate is ready")
    gateway = first.client(head)
    gateway.wait_whole(workers=1, nodes=3)
    return SimpleNamespace(machines=machines, processes=[head, middle, last], gateway=gateway)


def test_each_machine_starts_its_own_entries(cluster, network, sharded):
    assert_serves(cluster.gateway, sharded)
    logs = [{path.stem for path in (machine.folder / "logs").iterdir()} for machine in cluster.machines]
    assert logs == [{"gateway", "worker-0", "node-0"}, {"node-1"}, {"node-2"}]
    assert cluster.gateway.url.endswith(":8100")
    assert f"/ip4/{cluster.machines[1].address}/tcp/31337/" in cluster.processes[1].log
    assert all(machine.shards() < shards_of(sharded, (0, 6), ends=True) for machine in cluster.machines)
    assert not network.proxy_was_called()


def test_a_stream_outlasts_a_cut_link(cluster):
    replicas = {
        process.wait_for_log(r"its address is \S+/p2p/(\w+)")[1]: machine
        for process, machine in zip(cluster.processes[1:], cluster.machines[1:], strict=True)
    }
    assert_outlasts_a_cut_link(cluster.gateway, replicas, without_a_cut(cluster.gateway))


def test_killed_all_at_once_they_come_back_with_the_gateway_first(cluster, sharded):
    head, middle, last = cluster.processes
    before = places(cluster.gateway)
    cut_power(*cluster.processes)
    head.start()
    head.wait_for_log("waiting for blocks 3:6")
    last.start()
    head.wait_for_log("Petalgate is ready")
    assert_serves(cluster.gateway, sharded)
    middle.start()
    cluster.gateway.wait_whole(workers=1, nodes=3)
    assert places(cluster.gateway) == before


def test_a_machine_that_the_file_does_not_list(cluster, network):
    process = network.machine().petalgate("start", cluster.machines[0].folder / "cluster.toml")
    assert process.wait() == 1
    assert "none of the addresses" in process.log
