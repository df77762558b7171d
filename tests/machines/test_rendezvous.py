"""`up` and two `join`s in three network namespaces. Only the first has the model's files, and none has internet."""

import json
import re
import shlex
import shutil
import signal
import stat
from types import SimpleNamespace

import pytest

from tests.machines.network import SWITCH, cut_power
from tests.machines.outcomes import (
    assert_outlasts_a_cut_link,
    assert_serves,
    places,
    shards_of,
    without_a_cut,
)
from tests.support.processes import is_gone

KEY = "key-of-the-tests"
# Room for two of the six blocks, and beside a worker on the machines that have one.
NODE = {"kv_memory": "1M", "max_memory": "1450K"}
NODE_AND_WORKER = {"kv_memory": "1M", "max_memory": "1610K", "workers": 1}
FORWARDED = range(31330, 31334)


@pytest.fixture(scope="module")
def cluster(network, sharded):
    first, second, third = machines = [network.machine() for _ in range(3)]
    shutil.copytree(sharded, first.folder / "six")
    up = first.petalgate(
        "up", model="six", host=first.address, port=0, api_key=KEY, nodes=1, **NODE_AND_WORKER
    )
    _, _, *pasted = shlex.split(up.wait_for_log(r"  (petalgate join .*)\n")[1])
    up.wait_for_log("waiting for blocks 2:6")
    gateway = first.client(up, KEY)
    early = gateway.post(prompt="hi"), gateway.status()
    carried = network.forward(FORWARDED, third)
    behind_nat = {"announce": SWITCH, "port_range": "31330-31333", **NODE_AND_WORKER}
    # At the same moment, so that both could choose the same blocks.
    joins = [second.petalgate("join", *pasted, **NODE), third.petalgate("join", *pasted, **behind_nat)]
    for process in joins:
        process.wait_for_log("Joined ")
    up.wait_for_log("Petalgate is ready")
    gateway.wait_whole(workers=2, nodes=3)
    return SimpleNamespace(
        machines=machines, up=up, joins=joins, gateway=gateway, pasted=pasted, early=early, carried=carried
    )


def span_of(process):
    return tuple(map(int, re.search(r"holds blocks (\d+):(\d+)", process.log).groups()))


def test_until_others_join_the_gateway_names_the_blocks_and_the_command(cluster):
    refusal, status = cluster.early
    assert refusal.status_code == 503
    assert "blocks 2:6" in refusal.text
    assert status["models"][0]["gaps"][0]["command"].startswith(
        f"petalgate join {cluster.pasted[0]} --secret"
    )


def test_three_machines_serve_a_model_that_none_of_them_holds(cluster, network, sharded):
    assert sorted(map(span_of, [cluster.up, *cluster.joins])) == [(0, 2), (2, 4), (4, 6)]
    assert_serves(cluster.gateway, sharded)
    _, second, third = cluster.machines
    assert second.shards() == shards_of(sharded, span_of(cluster.joins[0]))
    assert third.shards() == shards_of(sharded, span_of(cluster.joins[1]), ends=True)
    assert {path.stem for path in (third.folder / "logs").iterdir()} == {"node-0", "worker-0"}
    assert not network.proxy_was_called()


def test_a_machine_behind_a_nat_uses_only_its_ports_and_gives_out_the_outer_address(cluster):
    status = cluster.gateway.status()
    (joined,) = [worker for worker in status["workers"] if not worker["address"].startswith("unix:")]
    host, port = joined["address"].split(":")
    assert host == SWITCH
    assert cluster.carried[int(port)]
    assert cluster.machines[2].listening_ports() == set(FORWARDED)
    # The ids of another machine's processes would name strangers here.
    assert joined["pid"] is None
    assert [bool(node["pid"]) for node in status["nodes"]] == [True, False, False]


def test_the_secret_is_in_private_files_and_on_no_childs_command_line(cluster):
    secret = cluster.pasted[-1]
    for machine, process in zip(cluster.machines, [cluster.up, *cluster.joins], strict=True):
        (path,) = machine.folder.glob("data/**/cluster-secret")
        assert (path.read_text().strip(), stat.S_IMODE(path.stat().st_mode)) == (secret, 0o600)
        assert not any(secret in " ".join(child.cmdline()) for child in process.family()[1:])


def test_killed_all_at_once_they_come_back_as_they_were_with_the_gateway_last(cluster, sharded):
    def records():
        paths = (
            path for machine in cluster.machines for path in machine.folder.glob("data/machines/*/*.json")
        )
        return [json.loads(path.read_text()) for path in paths]

    before = places(cluster.gateway), records()
    cut_power(cluster.up, *cluster.joins)
    for process in reversed(cluster.joins):
        # As a unit file would have it.
        process.command = [word for word in process.command if word not in cluster.pasted[1:]]
        process.start()
        process.wait_for_log("waiting: this machine cannot reach the gateway")
    cluster.up.start()
    cluster.up.wait_for_log("Petalgate is ready")
    cluster.gateway.wait_whole(workers=2, nodes=3)
    assert (places(cluster.gateway), records()) == before
    assert_serves(cluster.gateway, sharded)
    assert not any(".safetensors" in process.log for process in cluster.joins)


def test_a_stream_outlasts_a_cut_link_and_then_a_machine_that_leaves(cluster, network, sharded):
    gateway, spare = cluster.gateway, network.machine()
    span = span_of(cluster.joins[1])
    (original,) = [peer for peer, blocks in places(gateway)[0].items() if tuple(blocks) == span]
    # Before the spare joins, so that no worker's late report of these streams can make it look busy.
    expected = without_a_cut(gateway)
    join = spare.petalgate("join", *cluster.pasted, blocks="{}:{}".format(*span))
    join.wait_for_log("Joined ")
    gateway.wait_whole(workers=2, nodes=4)
    replicas = {peer: spare for peer, blocks in places(gateway)[0].items() if tuple(blocks) == span}
    assert_outlasts_a_cut_link(gateway, replicas | {original: cluster.machines[2]}, expected)

    gateway.wait_whole(workers=2, nodes=4)
    family = cluster.joins[1].family()
    cluster.joins[1].signal(signal.SIGTERM)
    assert cluster.joins[1].wait() == 0
    assert all(map(is_gone, family))
    assert_serves(gateway, sharded)
