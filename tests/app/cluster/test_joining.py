"""The parts of joining that need no model. tests/machines has the whole."""

import hashlib
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from petalgate.cluster.machine_registry import MAX_MACHINES, MachineRegistry
from petalgate.cluster.machine_state import open_machine_state, with_own_secret
from petalgate.launch.banners import join_banner
from petalgate.launch.ports import PortRequest, PortReservations
from petalgate.launch.process_specs import HostAddresses
from petalgate.pool.errors import InvalidRequestError, OverloadedError
from petalgate_common.cluster.messages import (
    LEASE_SECONDS,
    BlockClaim,
    ClusterConfig,
    ClusterDefaults,
    MachineInfo,
)
from petalgate_common.config.launch_settings import UpSettings
from petalgate_common.model_store.store import FileInfo, Manifest

A, B, C, D = (letter * 16 for letter in "abcd")


@pytest.fixture
def machine_registry():
    machine_registry = MachineRegistry()
    machine_registry.config = ClusterConfig(
        manifest=Manifest(model="m", revision=None, num_blocks=10, texts={}, shards={}),
        local=False,
        dht_prefix=None,
        chat_template=None,
        defaults=ClusterDefaults(dtype="auto", quantize="none", max_context=None),
    )
    machine_registry.record_heartbeat(MachineInfo(id=A, spans=[(0, 3)]), now=0)
    return machine_registry


def test_claims_fill_the_gaps_and_then_double_the_least_served(machine_registry):
    def claim(machine, count):
        return machine_registry.grant(BlockClaim(machine=machine, num_blocks=count), now=1)

    assert claim(B, 4) == (3, 7)
    # A report during the download does not undo the claim, and a second attempt does not avoid the first.
    machine_registry.record_heartbeat(MachineInfo(id=B), now=1)
    assert [claim(C, 5), claim(C, 5), claim(D, 4), claim(D, 99)] == [(5, 10), (5, 10), (0, 4), (0, 10)]


def claim_of(machine, memory, most):
    """A block takes 100 of the memory, and a token of KV 0.01 for each block."""
    contexts = [min(100 * (memory - 100 * count) // count, 8000) for count in range(1, most + 1)]
    return BlockClaim(machine=machine, num_blocks=most, context_lengths=contexts)


@pytest.mark.parametrize(
    ("memory", "most", "granted", "moves"),
    [
        (700, 5, (6, 10), {B: (3, 6)}),
        (300, 2, (8, 10), {}),
        # It has the longest context with every block, so it is also a replica.
        (9000, 10, (0, 10), {}),
        # The gap stays open, and a third machine may come.
        (200, 1, (8, 9), {}),
    ],
)
def test_the_machine_that_closes_a_gap_takes_blocks_over_if_that_lengthens_the_context(
    machine_registry, memory, most, granted, moves
):
    assert machine_registry.grant(claim_of(B, 650, 5), now=1) == (3, 8)
    machine_registry.record_heartbeat(MachineInfo(id=B, spans=[(3, 8)], movable=True), now=1)
    assert machine_registry.grant(claim_of(C, memory, most), now=1) == granted
    assert machine_registry.moves == moves


def test_a_move_stands_until_it_is_made_and_only_a_movable_machine_gets_one(machine_registry):
    machine_registry.grant(claim_of(B, 650, 5), now=1)
    machine_registry.grant(claim_of(C, 700, 5), now=1)
    machine_registry.record_heartbeat(MachineInfo(id=B, spans=[(3, 8)], movable=True), now=2)
    assert [machine.spans for machine in machine_registry.machines(2)] == [((0, 3),), ((3, 6),), ((6, 10),)]
    machine_registry.record_heartbeat(MachineInfo(id=B, spans=[(3, 4), (4, 6)], movable=True), now=3)
    assert not machine_registry.moves
    # Started again with --blocks.
    machine_registry.record_heartbeat(MachineInfo(id=B, spans=[(3, 8)]), now=4)
    assert (machine_registry.grant(claim_of(C, 700, 5), now=4), machine_registry.moves) == ((8, 10), {})


def test_a_config_with_any_kv_type_has_the_digest_that_the_release_gives_it(machine_registry):
    config = machine_registry.config
    added = ',"kv_dtype":"auto","tool_format":"auto","reasoning_format":"auto"'
    assert config.digest() == hashlib.sha256(config.model_dump_json().replace(added, "").encode()).hexdigest()
    narrow = config.model_copy(update={"defaults": config.defaults.model_copy(update={"kv_dtype": "int8"})})
    other = config.model_copy(update={"defaults": config.defaults.model_copy(update={"tool_format": "glm"})})
    assert narrow.digest() == config.digest() != other.digest()


def test_a_silent_machines_blocks_go_to_the_next(machine_registry):
    assert machine_registry.grant(BlockClaim(machine=B, num_blocks=3), now=LEASE_SECONDS) == (0, 3)


def test_the_number_of_machines_is_bounded(machine_registry):
    for number in range(1, MAX_MACHINES):
        machine_registry.record_heartbeat(MachineInfo(id=f"{number:016x}"), now=0)
    machine_registry.record_heartbeat(MachineInfo(id=A), now=0)
    with pytest.raises(OverloadedError):
        machine_registry.record_heartbeat(MachineInfo(id=B), now=0)


def test_ports_are_kept_unless_they_are_taken():
    def reserve(earlier, *names):
        with PortReservations(None, earlier) as ports:
            ports.reserve(PortRequest(name, HostAddresses.at("127.0.0.1", None)) for name in names)
            return ports.numbers

    first = reserve({}, "a", "b")
    assert reserve(first, "new", "b", "a").items() > first.items()
    with socket.create_server(("127.0.0.1", first["a"])):
        second = reserve(first, "a", "b")
    assert (second["a"] != first["a"], second["b"]) == (True, first["b"])


def test_two_commands_on_one_machine_keep_apart_and_find_their_records_again(tmp_path):
    with (
        open_machine_state(tmp_path, "join-a:1") as first,
        open_machine_state(tmp_path, "join-a:1") as second,
    ):
        first.update(ports={"files": 1})
        second.update(ports={"files": 2})
    with open_machine_state(tmp_path, "join-a:1") as again:
        assert again.record == first.record != second.record


def test_commands_that_start_together_make_one_secret(tmp_path):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        made = {
            settings.secret for settings in pool.map(with_own_secret, [UpSettings(data_dir=tmp_path)] * 8)
        }
    assert made == {(tmp_path / "cluster-secret").read_text().strip()}
    assert with_own_secret(UpSettings(data_dir=tmp_path, secret="g" * 24)).secret == "g" * 24


def test_machines_must_agree_on_a_shard_that_the_gateway_never_saw(machine_registry):
    manifest = machine_registry.config.manifest.model_copy(update={"shards": {"a.safetensors": None}})
    machine_registry.config = machine_registry.config.model_copy(update={"manifest": manifest})

    def report(machine, digit):
        machine_registry.record_heartbeat(
            MachineInfo(id=machine, files={"a.safetensors": FileInfo(sha256=digit * 64, size=1)}), now=0
        )

    report(B, "1")
    report(C, "1")
    with pytest.raises(InvalidRequestError, match="other weights"):
        report(D, "2")


def test_the_secret_stays_out_of_systemds_journal(capfd, monkeypatch):
    assert "s" * 24 in join_banner("http://10.0.0.1:8000", "s" * 24)
    output = os.fstat(sys.stdout.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{output.st_dev}:{output.st_ino}")
    assert "s" * 24 not in join_banner("http://10.0.0.1:8000", "s" * 24)


def test_up_refuses_listen_when_its_gateway_is_on_loopback(launch):
    process = launch.role("up", listen="0.0.0.0")
    assert (process.wait(), "give --host as well as --listen" in process.log) == (1, True)


def test_blocks_that_were_reported_for_another_model_do_not_count(machine_registry):
    machine_registry.record_heartbeat(
        MachineInfo(id=B, spans=[(3, 7)], card_digest="of the last model"), now=0
    )
    machine_registry.record_heartbeat(MachineInfo(id=B, card_digest=machine_registry.config_digest), now=0)
    assert machine_registry.grant(BlockClaim(machine=C, num_blocks=3), now=0) == (3, 6)


def test_up_refuses_a_name_that_only_this_machine_can_reach(launch):
    # It resolves as a machine's own name does on Debian.
    process = launch.role("up", host="127.1")
    assert (process.wait(), "127.1 stands for 127.0.0.1 here" in process.log) == (1, True)
