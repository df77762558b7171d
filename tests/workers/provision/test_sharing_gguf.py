"""A GGUF file's shards pass between machines, each with its own shelf, file server and reports."""

import contextlib
import itertools
import shutil
import socket

import huggingface_hub
import pytest

from petalgate.launch.depot import run_depot
from petalgate.launch.home import open_home
from petalgate.launch.reporter import Reporter
from petalgate.launch.voice import Voice
from petalgate_proto.cluster import Card, Defaults, Listing
from petalgate_proto.launching import Enrolment
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.secret import Secret
from petalgate_worker.model.loading.gguf.files import open_gguf
from petalgate_worker.supply import Supply
from tests.support.cluster import Launcher
from tests.support.hub import StandInHub
from tests.support.processes import wait_for
from tests.support.raw_gguf import BLOCKS, flipping, of_block, read_all, write_random_gguf

SECRET = "s" * 24


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("gateway")) as launch:
        yield Rendezvous(launch.gateway(secret=SECRET).url, Secret(SECRET))


class Cluster(contextlib.ExitStack):
    """What `up --host` and `join` do before they start their processes."""

    def __init__(self, gateway, folder):
        super().__init__()
        self.gateway, self.folder, self.numbers = gateway, folder, itertools.count()

    def lead(self, model, copy=None):
        files = open_gguf(model, folder=copy)
        defaults = Defaults(dtype="auto", quantize="none", max_context=None)
        manifest = files.describe(BLOCKS, None)
        # The prefix makes the gateway forget the last test's machines.
        self.card = Card(
            manifest=manifest, local=False, dht_prefix=self.folder.name, chat_template=None, defaults=defaults
        )
        home = self._home()
        supply = Supply(home.shelf)
        supply.put_index(files.index())
        supply.adopt(files.path)
        supply.get(manifest.texts)
        self._serve(home, self.gateway.url)
        return home.shelf

    def join(self, copy=None):
        home = self._home()
        enrolment = Enrolment(
            machine=home.record.id, shelf=home.shelf, gateway=self.gateway.url, card_digest=self.card.digest()
        )
        supply = Supply(home.shelf, enrolment, self.gateway.secret)
        supply.adopt(copy)
        supply.get(self.card.manifest.texts)
        return supply, home.shelf

    def _home(self):
        home = self.enter_context(open_home(self.folder / f"machine-{next(self.numbers)}", "machine"))
        home.shelf.dedicate(self.card.manifest)
        return home

    def _serve(self, home, join_url):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.enter_context(run_depot(listener, home.shelf, self.gateway.secret))
        endpoints, voice = {"files": listener.getsockname()}, Voice("test", "text")
        reporter = Reporter(self.gateway, home, self.card, endpoints, home.folder, voice, join_url)
        self.enter_context(reporter.running())

        def listed():
            listing = self.gateway.ask("GET", "/cluster/machines", Listing)
            return home.record.id in {machine.id for machine in listing.machines}

        wait_for(listed, "the machine's report")


@pytest.fixture
def cluster(gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with Cluster(gateway, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def ranged_hub(tmp_path, monkeypatch):
    with contextlib.closing(StandInHub(tmp_path / "repositories")) as hub:
        hub.use(monkeypatch, tmp_path / "hf")
        for name, value in hub.env(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        yield hub


def opened(shelf):
    return open_gguf("name", folder=shelf.folder)


def stored_bytes(shelf):
    return sum(path.stat().st_size for path in shelf.blobs.iterdir() if not path.is_symlink())


def test_a_machine_takes_only_its_block_of_a_split_file_resumes_and_checks_it(cluster, tmp_path):
    tensors = write_random_gguf(tmp_path / "model/m.gguf", split_max_tensors=9)
    head = cluster.lead("name", tmp_path / "model")
    supply, shelf = cluster.join()
    whole, files, block = open_gguf(str(tmp_path / "model")), opened(shelf), of_block(tensors, 3)
    shards = {files.shard_of(name) for name in block}
    supply.get(shards)
    assert (len(shards), read_all(files, block)) == (2, block)
    assert 0 < stored_bytes(shelf) - sum(map(len, block.values())) < 4096 > stored_bytes(head)
    assert files.digests() == opened(head).digests() == whole.digests()
    with pytest.raises(StartupError, match=r"does not hold blk\.0"):
        files.buffer("blk.0.attn_q.weight")

    # Block 1 is in two ranges of the file, and an earlier attempt has ended in the second.
    block, content = of_block(tensors, 1), cluster.card.manifest.shards["blk.1"]
    begun = block["blk.1.attn_q.weight"].ljust(122_112, b"\0") + block["blk.1.ffn_up.weight"][:1000]
    unfinished = shelf.blobs / f"{content.sha256}.part"
    unfinished.write_bytes(begun[:-1] + bytes([begun[-1] ^ 1]))
    with pytest.raises(StartupError, match="another SHA-256"):
        supply.get(["blk.1"])
    unfinished.write_bytes(begun)
    supply.get(["blk.1"])
    assert read_all(files, block) == block


def test_a_transfer_that_keeps_breaking_off_is_finished(cluster, tmp_path, monkeypatch):
    block = of_block(write_random_gguf(tmp_path / "m.gguf"), 1)
    cluster.lead("name", tmp_path / "m.gguf")
    supply, shelf = cluster.join()
    sent, sendfile = [], socket.socket.sendfile

    def send_some(connection, file, offset, count):
        sent.append(min(count, 50_000))
        sendfile(connection, file, offset, min(count, 50_000))
        if count > 50_000:
            raise ConnectionResetError

    monkeypatch.setattr(socket.socket, "sendfile", send_some)
    supply.get(["blk.1"])
    assert read_all(opened(shelf), block) == block
    assert (max(sent), sum(sent)) == (50_000, cluster.card.manifest.shards["blk.1"].size)


def test_a_copy_is_used_in_place_and_other_weights_are_refused(cluster, tmp_path):
    tensors = write_random_gguf(path := tmp_path / "m.gguf")
    head = cluster.lead("name", path)
    copy = shutil.copy(path, tmp_path / "renamed.gguf")
    _, shelf = cluster.join(copy)
    assert (read_all(opened(shelf), tensors), stored_bytes(shelf)) == (tensors, stored_bytes(head))

    copy.write_bytes(flipping(tensors["blk.2.ffn_up.weight"])(path.read_bytes()))
    with pytest.raises(StartupError, match=r"renamed\.gguf has changed since the start"):
        opened(shelf).digests(["blk.2"])
    with pytest.raises(StartupError, match="holds other weights than the cluster's"):
        cluster.join(copy)
    supply, shelf = cluster.join()
    shutil.copy(copy, path)
    with pytest.raises(StartupError, match="sent has another SHA-256"):
        supply.get(["blk.2"])
    assert not shelf.held("blk.2")


def test_a_hub_model_reaches_machines_with_and_without_internet(cluster, ranged_hub, tmp_path, monkeypatch):
    hub, tensors = ranged_hub, write_random_gguf(ranged_hub.root / "m/m-Q8_0.gguf")
    head = cluster.lead("org/m:Q8_0")
    assert cluster.card.manifest.shards["blk.0"] is None
    for number, offline in enumerate([False, True]):
        hub.use(monkeypatch, tmp_path / f"hf-{number}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        hub.sent_bytes, block, name = 0, of_block(tensors, number), f"blk.{number}"
        supply, shelf = cluster.join()
        supply.get([name])
        assert (read_all(opened(shelf), block), bool(head.held(name))) == (block, offline)
        assert 0 <= hub.sent_bytes - sum(map(len, block.values())) < 64
        assert opened(shelf).digests([name]) == open_gguf(str(hub.root / "m")).digests([name])


def test_a_machine_with_the_whole_file_supplies_the_hashes_that_the_hub_lacks(
    cluster, ranged_hub, tmp_path, monkeypatch
):
    hub, tensors = ranged_hub, write_random_gguf(ranged_hub.root / "m/m-Q8_0.gguf")
    huggingface_hub.hf_hub_download("org/m", "m-Q8_0.gguf")
    cluster.lead("org/m:Q8_0")
    hub.use(monkeypatch, tmp_path / "other-hf")
    # Below, it asks no other machine, and so goes to the hub.
    _, shelf = cluster.join()
    hub.alter = flipping(tensors["blk.2.ffn_up.weight"])
    with pytest.raises(StartupError, match="the hub's copy has another SHA-256"):
        Supply(shelf).get(["blk.2"])
    hub.alter = bytes
    Supply(shelf).get(["blk.2"])
    assert read_all(opened(shelf), of_block(tensors, 2)) == of_block(tensors, 2)
