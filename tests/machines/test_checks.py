"""`join` names what is wrong. The gateway's machine holds nothing, and listens on every address."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest

from tests.machines.network import SWITCH


@pytest.fixture(scope="module")
def cluster(network, sharded):
    head = network.machine()
    shutil.copytree(sharded, head.folder / "six")
    up = head.petalgate(
        "up", model="six", host="0.0.0.0", no_auth=True, blocks="none", workers=0, port_range="31000-31009"
    )
    url, secret = up.wait_for_log(r"petalgate join (\S+) --secret (\S+)").groups()
    return SimpleNamespace(head=head, up=up, url=url, secret=secret)


@pytest.fixture
def machine(network):
    return network.machine()


@pytest.fixture
def refusal(cluster, machine):
    def refusal(url=cluster.url, **options):
        process = machine.petalgate("join", url, **{"secret": cluster.secret, **options})
        assert process.wait() == 1
        assert "Traceback" not in process.log
        return process.log.splitlines()[-1]

    return refusal


def test_up_with_none_of_the_model_says_what_it_needs(cluster):
    assert cluster.url == f"http://{cluster.head.address}:8000"
    assert "holds no blocks of 6; other machines must bring blocks 0:6" in cluster.up.log
    cluster.up.wait_for_log("waiting for a worker")


def test_up_without_a_key_stays_on_loopback(machine):
    process = machine.petalgate("up", model="absent", host=machine.address)
    assert process.wait() == 1
    assert process.log.startswith("error: with no key")


def test_a_wrong_or_missing_secret(refusal):
    assert "the cluster secret is wrong" in refusal(secret="x" * 48)
    assert "give --secret" in refusal(secret=None)


def test_a_gateway_that_cannot_be_reached(cluster, refusal):
    assert "connection refused" in refusal(cluster.url.replace("8000", "8001"))
    with cluster.head.firewalled("8000"):
        assert f"cannot reach the gateway at {cluster.url}: no answer" in refusal()


def test_a_port_that_is_closed_on_the_way_out(cluster, refusal):
    with cluster.head.firewalled("31000-31009"):
        assert f"this machine cannot reach {cluster.head.address}:31000 (files): no answer" in refusal()


def test_a_port_that_is_closed_on_the_way_in(machine, refusal):
    with machine.firewalled("32001"):
        line = refusal(port_range="32000-32009")
    assert f"the gateway cannot reach this machine's {machine.address}:32001 (node-0): no answer" in line


def test_an_announced_address_that_leads_elsewhere(refusal):
    with socket.create_server((SWITCH, 32000)), socket.create_server((SWITCH, 32001)):
        assert "something else answers there" in refusal(announce=SWITCH, port_range="32000-32001")


def test_a_tunnel_that_is_slow_to_pass_calls_on_is_accepted(network, machine, refusal):
    network.forward(range(32010, 32012), machine, delay_seconds=1)
    # The memory is checked after the ports.
    assert "not one block" in refusal(announce=SWITCH, port_range="32010-32011", max_memory="100K")


def test_too_few_ports_or_a_foreign_address(refusal):
    assert "is left for worker-0; widen --port-range" in refusal(port_range="32000-32001", workers=1)
    assert "--listen takes an address of this machine" in refusal(listen=SWITCH)


@pytest.mark.parametrize(
    ("seconds", "words"), [(10, "10 s ahead of"), (-10, "10 s behind"), (900, "than a minute")]
)
def test_a_clock_that_is_off(machine, refusal, monkeypatch, seconds, words):
    (machine.folder / "sitecustomize.py").write_text(
        f"import time\ntrue = time.time\ntime.time = lambda: true() + {seconds + 0.3 * (1 if seconds > 0 else -1)}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(machine.folder), prepend=":")
    assert words in refusal()


def test_another_version(machine, refusal, monkeypatch):
    (installed := machine.folder / "petalgate-9.9.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: petalgate\nVersion: 9.9\n")
    monkeypatch.setenv("PYTHONPATH", str(machine.folder), prepend=":")
    assert "and this machine 9.9; install the same on both" in refusal()


def test_other_weights(refusal, zoo):
    other = zoo.get("other-six", seed=1, shard_size="100KB", num_hidden_layers=6)
    assert "holds other weights than the cluster's six" in refusal(model_folder=other)
    assert "the cluster serves six, not seven" in refusal(model="seven")


def test_a_file_that_has_rotted_on_the_machine_that_hands_it_out(cluster, machine, refusal):
    shard = sorted((cluster.head.folder / "six").glob("*.safetensors"))[3]
    sound = shard.read_bytes()
    shard.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    try:
        assert (
            f"cannot get {shard.name} of six: what {cluster.head.address}:31000 sent has another" in refusal()
        )
    finally:
        shard.write_bytes(sound)
    assert shard.name not in machine.shards()


def test_too_little_memory_for_one_block(refusal):
    assert "not one block of six fits" in refusal(max_memory="100K")


def test_a_record_of_a_newer_format_is_refused_untouched(machine, refusal):
    refusal(announce=SWITCH)
    (path,) = machine.folder.glob("data/machines/*/machine.json")
    path.write_text(newer := json.dumps({"format": 2, "ports": []}))
    assert "has format 2, from a newer Petalgate" in refusal()
    assert path.read_text() == newer
