"""A safetensors model in a machine's store: its hashes, and its files from the hub."""

import contextlib
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from petalgate.cluster.file_server import run_file_server
from petalgate_common.config.values import join_address
from petalgate_common.errors import StartupError
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.store import ModelStore
from petalgate_common.model_store.transfer import PeerClient, SourceError
from petalgate_common.security.secret import Secret
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.provision.hub_client import hub_for
from tests.support.hub import StandInHub

WEIGHTS = bytes(range(256)) * 2**16


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A hub with the model org/m."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with contextlib.closing(StandInHub(tmp_path / "repositories")) as hub:
        hub.use(monkeypatch, tmp_path / "hf")
        for name, value in hub.env(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        (hub.root / "m").mkdir(parents=True)
        for name, data in {
            "config.json": b"{}",
            "tokenizer.json": b"[]",
            "model.safetensors": WEIGHTS,
        }.items():
            (hub.root / "m" / name).write_bytes(data)
        yield hub


@pytest.fixture
def hub_store(stand_in, tmp_path):
    store = ModelStore(folder=tmp_path / "model", blobs=tmp_path / "blobs")
    store.set_manifest(SafetensorsSource("org/m").describe(1, None))
    return store


def test_a_shard_from_the_hub_is_not_read_for_its_hash(hub_store):
    huggingface_hub.hf_hub_download("org/m", "model.safetensors")
    before = psutil.Process().io_counters().read_chars
    for _run in range(2):
        ModelDownloader(hub_store, hub_for(hub_store)).fetch(hub_store.manifest().files)
        digests = SafetensorsSource("org/m", folder=hub_store.folder).digests()
        assert digests == {"model.safetensors": hashlib.sha256(WEIGHTS).hexdigest()}
    assert psutil.Process().io_counters().read_chars - before < len(WEIGHTS) / 2


def test_a_cached_shard_that_was_written_over_is_downloaded_anew(hub_store):
    link = Path(huggingface_hub.hf_hub_download("org/m", "model.safetensors"))
    link.write_bytes(WEIGHTS[::-1])
    os.utime(link, (0, link.lstat().st_mtime + 0.001))
    ModelDownloader(hub_store, hub_for(hub_store)).fetch(["model.safetensors"])
    assert (hub_store.folder / "model.safetensors").read_bytes() == WEIGHTS


def test_a_machine_says_why_it_could_not_get_a_file_for_another(stand_in, hub_store):
    (stand_in.root / "m/model.safetensors").unlink()
    secret = Secret("s" * 24)
    with socket.create_server(("127.0.0.1", 0)) as listener, run_file_server(listener, hub_store, secret):
        peer = PeerClient(join_address(*listener.getsockname()), secret)
        with pytest.raises(SourceError, match=r"says: the hub did not give it \(\w+\)$"):
            for _poll in range(120):
                peer.prefetch("model.safetensors")


def test_a_store_with_only_some_shards_has_the_whole_models_fingerprint(zoo, tmp_path):
    whole = SafetensorsSource(str(zoo.get("sharded", shard_size="100KB")))
    store = ModelStore(folder=tmp_path / "store", blobs=tmp_path / "blobs")
    store.set_manifest(manifest := whole.describe(4, None))
    for name in [*manifest.texts, *Architecture(whole).embedding_and_head_shards()]:
        store.put(name, manifest.files[name].sha256, whole.folder / name)
    part = SafetensorsSource("elsewhere", folder=store.folder)
    assert not all(map(store.lookup, manifest.shards))
    assert (part.fingerprint(), part.digests()) == (whole.fingerprint(), whole.digests())


def test_a_stored_file_that_was_written_over_is_refused(zoo, tmp_path):
    whole = SafetensorsSource(str(shutil.copytree(zoo.get(), tmp_path / "copy")))
    store = ModelStore(folder=tmp_path / "store", blobs=tmp_path / "blobs")
    store.set_manifest(manifest := whole.describe(4, None))
    for name, info in manifest.files.items():
        store.put(name, info.sha256, whole.folder / name)
    with (whole.folder / "model.safetensors").open("ab") as file:
        file.write(b"more")
    with pytest.raises(StartupError, match="has changed since the start"):
        SafetensorsSource("elsewhere", folder=store.folder).digests()


def test_a_hub_models_fingerprint_is_the_same_without_the_hub(hub, zoo):
    whole = SafetensorsSource(str(zoo.get("sharded", shard_size="100KB")))
    code = f"from {SafetensorsSource.__module__} import SafetensorsSource as S; print(S('zoo/sharded').fingerprint())"
    for offline in "01":
        env = {**os.environ, **hub.env, "HF_HUB_OFFLINE": offline}
        assert (
            subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
            == whole.fingerprint()
        )
    assert not set(hub.downloads) & set(whole.shards)
