"""The parts of joining that need no model. tests/machines has the whole."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import httpx
import pytest

from petalgate.api.cluster_directory import MAX_MACHINES, Directory
from petalgate.launch.home import open_home, with_own_secret
from petalgate.launch.ports import Berth, Ports
from petalgate.launch.seats import Site
from petalgate.launch.welcome import invitation
from petalgate.pool.errors import InvalidRequestError, OverloadedError
from petalgate_proto import member
from petalgate_proto.cluster import LEASE_SECONDS, Card, Claim, Defaults, Greeting, Machine
from petalgate_proto.launching import Enrolment, UpSettings
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.secret import Secret
from petalgate_proto.shelf import Content, Manifest, Shelf
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.checkpoint import Checkpoint
from petalgate_worker.supply import Supply

A, B, C, D = (letter * 16 for letter in "abcd")


@pytest.fixture
def directory():
    directory = Directory()
    directory.card = Card(
        manifest=Manifest(model="m", revision=None, num_blocks=10, texts={}, shards={}),
        local=False,
        dht_prefix=None,
        chat_template=None,
        defaults=Defaults(dtype="auto", quantize="none", max_context=None),
    )
    directory.note(Machine(id=A, spans=[(0, 3)]), now=0)
    return directory


def test_claims_fill_the_gaps_and_then_double_the_least_served(directory):
    def claim(machine, count):
        return directory.grant(Claim(machine=machine, num_blocks=count), now=1)

    assert claim(B, 4) == (3, 7)
    # A report during the download does not undo the claim, and a second attempt does not avoid the first.
    directory.note(Machine(id=B), now=1)
    assert [claim(C, 5), claim(C, 5), claim(D, 4), claim(D, 99)] == [(5, 10), (5, 10), (0, 4), (0, 10)]


def claim_of(machine, memory, most):
    """A block takes 100 of the memory, and a token of KV 0.01 for each block."""
    contexts = [min(100 * (memory - 100 * count) // count, 8000) for count in range(1, most + 1)]
    return Claim(machine=machine, num_blocks=most, context_lengths=contexts)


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
    directory, memory, most, granted, moves
):
    assert directory.grant(claim_of(B, 650, 5), now=1) == (3, 8)
    directory.note(Machine(id=B, spans=[(3, 8)], movable=True), now=1)
    assert directory.grant(claim_of(C, memory, most), now=1) == granted
    assert directory.moves == moves


def test_a_move_stands_until_it_is_made_and_only_a_movable_machine_gets_one(directory):
    directory.grant(claim_of(B, 650, 5), now=1)
    directory.grant(claim_of(C, 700, 5), now=1)
    directory.note(Machine(id=B, spans=[(3, 8)], movable=True), now=2)
    assert [machine.spans for machine in directory.machines(2)] == [((0, 3),), ((3, 6),), ((6, 10),)]
    directory.note(Machine(id=B, spans=[(3, 4), (4, 6)], movable=True), now=3)
    assert not directory.moves
    # Started again with --blocks.
    directory.note(Machine(id=B, spans=[(3, 8)]), now=4)
    assert (directory.grant(claim_of(C, 700, 5), now=4), directory.moves) == ((8, 10), {})


def test_a_card_with_any_kv_type_has_the_digest_that_the_release_gives_it(directory):
    card = directory.card
    assert (
        card.digest()
        == hashlib.sha256(card.model_dump_json().replace(',"kv_dtype":"auto"', "").encode()).hexdigest()
    )
    narrow = card.model_copy(update={"defaults": card.defaults.model_copy(update={"kv_dtype": "int8"})})
    assert narrow.digest() == card.digest()


def test_a_silent_machines_blocks_go_to_the_next(directory):
    assert directory.grant(Claim(machine=B, num_blocks=3), now=LEASE_SECONDS) == (0, 3)


def test_the_number_of_machines_is_bounded(directory):
    for number in range(1, MAX_MACHINES):
        directory.note(Machine(id=f"{number:016x}"), now=0)
    directory.note(Machine(id=A), now=0)
    with pytest.raises(OverloadedError):
        directory.note(Machine(id=B), now=0)


def test_ports_are_kept_unless_they_are_taken():
    def reserve(earlier, *names):
        with Ports(None, earlier) as ports:
            ports.reserve(Berth(name, Site.at("127.0.0.1", None)) for name in names)
            return ports.numbers

    first = reserve({}, "a", "b")
    assert reserve(first, "new", "b", "a").items() > first.items()
    with socket.create_server(("127.0.0.1", first["a"])):
        second = reserve(first, "a", "b")
    assert (second["a"] != first["a"], second["b"]) == (True, first["b"])


def test_two_commands_on_one_machine_keep_apart_and_find_their_records_again(tmp_path):
    with open_home(tmp_path, "join-a:1") as first, open_home(tmp_path, "join-a:1") as second:
        first.remember(ports={"files": 1})
        second.remember(ports={"files": 2})
    with open_home(tmp_path, "join-a:1") as again:
        assert again.record == first.record != second.record


def test_commands_that_start_together_make_one_secret(tmp_path):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        made = {
            settings.secret for settings in pool.map(with_own_secret, [UpSettings(data_dir=tmp_path)] * 8)
        }
    assert made == {(tmp_path / "cluster-secret").read_text().strip()}
    assert with_own_secret(UpSettings(data_dir=tmp_path, secret="g" * 24)).secret == "g" * 24


def test_the_depot_serves_only_the_models_files_and_only_to_the_secret(depot):
    def get(target, secret=depot.secret):
        try:
            with member.call("http://{}:{}".format(*depot.address), "GET", target, b"", secret) as answer:
                return answer.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    assert get("/files/held.safetensors?from=0") == depot.data
    assert get("/files/held.safetensors?from=99999") == b""
    assert [get("/files/held.safetensors?from=0", secret) for secret in (None, Secret("x" * 24))] == [
        401,
        401,
    ]
    for name in ("absent.safetensors", ".manifest.json", "..%2Fcopy", "../copy"):
        assert get(f"/files/{name}?from=0") == 404


@pytest.mark.parametrize("sound", [True, False])
def test_a_download_goes_on_from_where_it_broke_off_and_is_checked_whole(launch, depot, tmp_path, sound):
    gateway = Rendezvous(launch.gateway(secret="s" * 24).url, depot.secret)
    holder = Machine(id=A, endpoints={"files": depot.address}, files={"held.safetensors": depot.content})
    shelf = Shelf(folder=tmp_path / "other", blobs=tmp_path / "other-blobs")
    shelf.dedicate(depot.shelf.manifest())
    shelf.blobs.mkdir()
    (shelf.blobs / f"{depot.content.sha256}.part").write_bytes(depot.data[:1000] if sound else bytes(1000))
    supply = Supply(shelf, Enrolment(machine=B, shelf=shelf, gateway=gateway.url), depot.secret)
    member.call(
        gateway.url, "POST", "/cluster/machines", holder.model_dump_json().encode(), depot.secret
    ).close()
    if not sound:
        with pytest.raises(StartupError, match="another SHA-256"):
            supply.get(["held.safetensors"])
        assert not shelf.held("held.safetensors")
    supply.get(["held.safetensors"])
    assert (shelf.folder / "held.safetensors").read_bytes() == depot.data


def test_an_answer_that_does_not_prove_the_secret_is_refused(hub, zoo):
    (zoo.folder / "impostor").mkdir(exist_ok=True)
    (zoo.folder / "impostor/greeting").write_text('{"version": "0.1.0", "time": 0}')
    impostor = Rendezvous(f"{hub.env['HF_ENDPOINT']}/zoo/impostor", Secret("s" * 24))
    with pytest.raises(StartupError, match="does not hold the cluster secret"):
        impostor.ask("GET", "/cluster/greeting", Greeting)


def test_a_shelf_with_only_some_shards_has_the_whole_models_fingerprint(zoo, tmp_path):
    whole = Checkpoint(str(zoo.get("sharded", shard_size="100KB")))
    shelf = Shelf(folder=tmp_path / "shelf", blobs=tmp_path / "blobs")
    shelf.dedicate(manifest := whole.describe(4, None))
    for name in [*manifest.texts, *Architecture(whole).ends_shards()]:
        shelf.put(name, manifest.files[name].sha256, whole.folder / name)
    part = Checkpoint("elsewhere", folder=shelf.folder)
    assert not all(map(shelf.held, manifest.shards))
    assert (part.fingerprint(), part.digests()) == (whole.fingerprint(), whole.digests())


def test_a_shelved_file_that_was_written_over_is_refused(zoo, tmp_path):
    whole = Checkpoint(str(shutil.copytree(zoo.get(), tmp_path / "copy")))
    shelf = Shelf(folder=tmp_path / "shelf", blobs=tmp_path / "blobs")
    shelf.dedicate(manifest := whole.describe(4, None))
    for name, content in manifest.files.items():
        shelf.put(name, content.sha256, whole.folder / name)
    with (whole.folder / "model.safetensors").open("ab") as file:
        file.write(b"more")
    with pytest.raises(StartupError, match="has changed since the start"):
        Checkpoint("elsewhere", folder=shelf.folder).digests()


def test_machines_must_agree_on_a_shard_that_the_gateway_never_saw(directory):
    manifest = directory.card.manifest.model_copy(update={"shards": {"a.safetensors": None}})
    directory.card = directory.card.model_copy(update={"manifest": manifest})

    def report(machine, digit):
        directory.note(
            Machine(id=machine, files={"a.safetensors": Content(sha256=digit * 64, size=1)}), now=0
        )

    report(B, "1")
    report(C, "1")
    with pytest.raises(InvalidRequestError, match="other weights"):
        report(D, "2")


def test_the_depot_takes_a_signature_once(depot):
    target = "/files/held.safetensors?from=0"
    headers = {"Authorization": str(depot.secret.sign("GET", target))}
    url = "http://{}:{}".format(*depot.address) + target
    assert [httpx.get(url, headers=headers, trust_env=False).status_code for _ in range(2)] == [200, 401]


def test_the_secret_stays_out_of_systemds_journal(capfd, monkeypatch):
    assert "s" * 24 in invitation("http://10.0.0.1:8000", "s" * 24)
    output = os.fstat(sys.stdout.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{output.st_dev}:{output.st_ino}")
    assert "s" * 24 not in invitation("http://10.0.0.1:8000", "s" * 24)


def test_up_does_not_invite_machines_to_a_gateway_on_loopback(launch):
    process = launch.role("up", listen="0.0.0.0")
    assert (process.wait(), "give --host as well as --listen" in process.log) == (1, True)


def test_a_hub_models_fingerprint_is_the_same_without_the_hub(hub, zoo):
    whole = Checkpoint(str(zoo.get("sharded", shard_size="100KB")))
    code = f"from {Checkpoint.__module__} import Checkpoint; print(Checkpoint('zoo/sharded').fingerprint())"
    for offline in "01":
        env = {**os.environ, **hub.env, "HF_HUB_OFFLINE": offline}
        assert (
            subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
            == whole.fingerprint()
        )
    assert not set(hub.downloads) & set(whole.shards)


def test_blocks_that_were_reported_for_another_model_do_not_count(directory):
    directory.note(Machine(id=B, spans=[(3, 7)], card_digest="of the last model"), now=0)
    directory.note(Machine(id=B, card_digest=directory.card_digest), now=0)
    assert directory.grant(Claim(machine=C, num_blocks=3), now=0) == (3, 6)


def test_up_refuses_a_name_that_only_this_machine_can_reach(launch):
    # It resolves as a machine's own name does on Debian.
    process = launch.role("up", host="127.1")
    assert (process.wait(), "127.1 stands for 127.0.0.1 here" in process.log) == (1, True)
