"""A GGUF file's shards pass between machines, each with its own store, file server and heartbeats."""

import contextlib
import itertools
import shutil
import socket

import huggingface_hub
import pytest
from starlette.responses import FileResponse

from petalgate.cluster.file_server import run_file_server
from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.cluster.machine_state import open_machine_state
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import ClusterConfig, ClusterDefaults, MachineList
from petalgate_common.config.provision_messages import JoinParams
from petalgate_common.errors import StartupError
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.gguf_shards import put_index
from petalgate_common.security.secret import Secret
from petalgate_worker.model.loading.gguf.files import open_gguf
from petalgate_worker.provision.hub_client import hub_for
from tests.support.cluster import Launcher
from tests.support.hub import StandInHub
from tests.support.processes import wait_for
from tests.support.raw_gguf import BLOCKS, flipping, of_block, read_all, write_random_gguf

SECRET = "s" * 24


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("gateway")) as launch:
        yield GatewayClient(launch.gateway(secret=SECRET).url, Secret(SECRET))


class Cluster(contextlib.ExitStack):
    """What `up --host` and `join` do before they start their processes."""

    def __init__(self, gateway, folder):
        super().__init__()
        self.gateway, self.folder, self.numbers = gateway, folder, itertools.count()

    def up(self, model, copy=None):
        files = open_gguf(model, folder=copy)
        defaults = ClusterDefaults(dtype="auto", quantize="none", max_context=None)
        manifest = files.describe(BLOCKS, None)
        # The prefix makes the gateway forget the last test's machines.
        self.config = ClusterConfig(
            manifest=manifest, local=False, dht_prefix=self.folder.name, chat_template=None, defaults=defaults
        )
        state = self._state()
        downloader = ModelDownloader(state.store, hub_for(state.store))
        put_index(state.store, files.index())
        downloader.add_local_copy(files.path)
        downloader.fetch(manifest.texts)
        self._serve(state, self.gateway.url)
        return state.store

    def join(self, copy=None):
        state = self._state()
        params = JoinParams(
            machine=state.record.id,
            shelf=state.store,
            gateway=self.gateway.url,
            card_digest=self.config.digest(),
        )
        downloader = ModelDownloader(state.store, hub_for(state.store), params, self.gateway.secret)
        downloader.add_local_copy(copy)
        downloader.fetch(self.config.manifest.texts)
        return downloader, state.store

    def _state(self):
        state = self.enter_context(
            open_machine_state(self.folder / f"machine-{next(self.numbers)}", "machine")
        )
        state.store.set_manifest(self.config.manifest)
        return state

    def _serve(self, state, join_url):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.enter_context(run_file_server(listener, state.store, self.gateway.secret))
        endpoints, log = {"files": listener.getsockname()}, LogMux("test", "text")
        heartbeat = HeartbeatSender(self.gateway, state, self.config, endpoints, state.folder, log, join_url)
        self.enter_context(heartbeat.running())

        def listed():
            listing = self.gateway.request("GET", "/cluster/machines", MachineList)
            return state.record.id in {machine.id for machine in listing.machines}

        wait_for(listed, "the machine's heartbeat")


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


def opened(store):
    return open_gguf("name", folder=store.folder)


def stored_bytes(store):
    return sum(path.stat().st_size for path in store.blobs.iterdir() if not path.is_symlink())


def test_a_machine_takes_only_its_block_of_a_split_file_resumes_and_checks_it(cluster, tmp_path):
    tensors = write_random_gguf(tmp_path / "model/m.gguf", split_max_tensors=9)
    head = cluster.up("name", tmp_path / "model")
    downloader, store = cluster.join()
    whole, files, block = open_gguf(str(tmp_path / "model")), opened(store), of_block(tensors, 3)
    shards = {files.shard_of(name) for name in block}
    downloader.fetch(shards)
    assert (len(shards), read_all(files, block)) == (2, block)
    assert 0 < stored_bytes(store) - sum(map(len, block.values())) < 4096 > stored_bytes(head)
    assert files.digests() == opened(head).digests() == whole.digests()
    with pytest.raises(StartupError, match=r"does not hold blk\.0"):
        files.buffer("blk.0.attn_q.weight")

    # Block 1 is in two ranges of the file, and an earlier attempt has ended in the second.
    block, info = of_block(tensors, 1), cluster.config.manifest.shards["blk.1"]
    begun = block["blk.1.attn_q.weight"].ljust(122_112, b"\0") + block["blk.1.ffn_up.weight"][:1000]
    unfinished = store.blobs / f"{info.sha256}.part"
    unfinished.write_bytes(begun[:-1] + bytes([begun[-1] ^ 1]))
    with pytest.raises(StartupError, match="another SHA-256"):
        downloader.fetch(["blk.1"])
    unfinished.write_bytes(begun)
    downloader.fetch(["blk.1"])
    assert read_all(files, block) == block


def test_a_transfer_that_keeps_breaking_off_is_finished(cluster, tmp_path, monkeypatch):
    block = of_block(write_random_gguf(tmp_path / "m.gguf"), 1)
    cluster.up("name", tmp_path / "m.gguf")
    downloader, store = cluster.join()
    sent, respond = [], FileResponse.__call__

    async def break_off(response, scope, receive, send):
        async def send_some(message):
            if body := message.get("body"):
                sent.append(min(len(body), 50_000))
                message = {**message, "body": body[:50_000], "more_body": len(body) > 50_000}
            await send(message)

        await respond(response, scope, receive, send_some)

    monkeypatch.setattr(FileResponse, "__call__", break_off)
    downloader.fetch(["blk.1"])
    assert read_all(opened(store), block) == block
    assert (max(sent), sum(sent)) == (50_000, cluster.config.manifest.shards["blk.1"].size)


def test_a_copy_is_used_in_place_and_other_weights_are_refused(cluster, tmp_path):
    tensors = write_random_gguf(path := tmp_path / "m.gguf")
    head = cluster.up("name", path)
    copy = shutil.copy(path, tmp_path / "renamed.gguf")
    _, store = cluster.join(copy)
    assert (read_all(opened(store), tensors), stored_bytes(store)) == (tensors, stored_bytes(head))

    copy.write_bytes(flipping(tensors["blk.2.ffn_up.weight"])(path.read_bytes()))
    with pytest.raises(StartupError, match=r"renamed\.gguf has changed since the start"):
        opened(store).digests(["blk.2"])
    with pytest.raises(StartupError, match="holds other weights than the cluster's"):
        cluster.join(copy)
    downloader, store = cluster.join()
    shutil.copy(copy, path)
    with pytest.raises(StartupError, match="sent has another SHA-256"):
        downloader.fetch(["blk.2"])
    assert not store.lookup("blk.2")


def test_a_hub_model_reaches_machines_with_and_without_internet(cluster, ranged_hub, tmp_path, monkeypatch):
    hub, tensors = ranged_hub, write_random_gguf(ranged_hub.root / "m/m-Q8_0.gguf")
    head = cluster.up("org/m:Q8_0")
    assert cluster.config.manifest.shards["blk.0"] is None
    for number, offline in enumerate([False, True]):
        hub.use(monkeypatch, tmp_path / f"hf-{number}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        hub.sent_bytes, block, name = 0, of_block(tensors, number), f"blk.{number}"
        downloader, store = cluster.join()
        downloader.fetch([name])
        assert (read_all(opened(store), block), bool(head.lookup(name))) == (block, offline)
        assert 0 <= hub.sent_bytes - sum(map(len, block.values())) < 64
        assert opened(store).digests([name]) == open_gguf(str(hub.root / "m")).digests([name])


def test_a_machine_with_the_whole_file_supplies_the_hashes_that_the_hub_lacks(
    cluster, ranged_hub, tmp_path, monkeypatch
):
    hub, tensors = ranged_hub, write_random_gguf(ranged_hub.root / "m/m-Q8_0.gguf")
    huggingface_hub.hf_hub_download("org/m", "m-Q8_0.gguf")
    cluster.up("org/m:Q8_0")
    hub.use(monkeypatch, tmp_path / "other-hf")
    # Below, it asks no other machine, and so goes to the hub.
    _, store = cluster.join()
    hub.alter = flipping(tensors["blk.2.ffn_up.weight"])
    with pytest.raises(StartupError, match="the hub's copy has another SHA-256"):
        ModelDownloader(store, hub_for(store)).fetch(["blk.2"])
    hub.alter = bytes
    ModelDownloader(store, hub_for(store)).fetch(["blk.2"])
    assert read_all(opened(store), of_block(tensors, 2)) == of_block(tensors, 2)
