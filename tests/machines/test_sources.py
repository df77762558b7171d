"""Where weights come from, and clusters of other kinds. These machines share loopback, and nothing else."""

import contextlib
import shutil
import signal

import pytest

from tests.machines.outcomes import assert_serves, shards_of
from tests.support.certificates import issue
from tests.support.cluster import Gateway, flags
from tests.support.gguf import as_gguf
from tests.support.hub import StandInHub
from tests.support.processes import PETALGATE, free_port


@pytest.fixture
def petalgate(launch):
    def petalgate(machine, *words, env=None, **options):
        folder = launch.folder / machine
        options = {"device": "cpu", "threads": 1, "data_dir": folder, "logdir": folder / "logs", **options}
        return launch.run(
            [PETALGATE, *words, *flags(options)], {**(env or {}), "HF_HOME": str(folder / "hf")}
        )

    return petalgate


def test_a_hub_model_reaches_a_machine_without_internet_under_tls(petalgate, launch, hub, sharded):
    def downloaded():
        return sorted(name for name in hub.downloads if name.endswith(".safetensors"))

    ca, certificate, key = issue(launch.folder / "tls")
    options = {
        "host": "localhost",
        "port": 0,
        "tls_cert": certificate,
        "tls_key": key,
        "nodes": 1,
        "workers": 1,
    }
    up = petalgate("head", "up", model="zoo/six", blocks="0:2", env=hub.env, **options)
    url, secret = up.wait_for_log(r"petalgate join (https\S+) --secret (\S+)").groups()
    assert downloaded() == sorted(shards_of(sharded, (0, 2), ends=True))

    distrustful = petalgate("offline", "join", url, secret=secret)
    assert distrustful.wait() == 1
    assert "its certificate is not trusted" in distrustful.log
    petalgate("offline", "join", url, secret=secret, tls_ca=ca, blocks="2:4", env={"HF_HUB_OFFLINE": "1"})
    up.wait_for_log("waiting for blocks 4:6")
    online = petalgate("online", "join", url, secret=secret, tls_ca=ca, blocks="4:6", env=hub.env)
    up.wait_for_log("Petalgate is ready")
    assert "from the hub" in online.log
    assert downloaded() == sorted(shards_of(sharded, (0, 6), ends=True))
    gateway = Gateway(url, up, verify=False)
    with gateway.http:
        assert_serves(gateway, sharded)


def test_each_machine_fetches_only_its_blocks_of_a_gguf_file_on_the_hub(petalgate, launch, tiny):
    def shards(machine):
        paths = (launch.folder / machine / "hf/assets").glob("*/*/gguf/*/blk.?")
        return sorted(path.name for path in paths)

    (repository := launch.folder / "hub/tiny").mkdir(parents=True)
    shutil.copy(as_gguf(tiny), repository / "tiny-F32.gguf")
    with contextlib.closing(StandInHub(repository.parent)) as hub:
        env = {"HF_ENDPOINT": hub.url}
        options = {"listen": "127.0.0.1", "port": 0, "nodes": 1, "workers": 1, "blocks": "0:1"}
        up = petalgate("head", "up", model="org/tiny:F32", env=env, **options)
        url, secret = up.wait_for_log(r"petalgate join (\S+) --secret (\S+)").groups()
        petalgate("other", "join", url, secret=secret, blocks="1:4", env=env)
        up.wait_for_log("Petalgate is ready")
    assert (shards("head"), shards("other")) == (["blk.0"], ["blk.1", "blk.2", "blk.3"])
    gateway = Gateway(url, up)
    with gateway.http:
        assert_serves(gateway, tiny)


def test_whole_workers_join_a_cluster_without_nodes_and_follow_it_to_another_model(petalgate, sharded, tiny):
    options = {"listen": "127.0.0.1", "port": free_port(), "nodes": 0, "workers": 0}
    up = petalgate("head", "up", model=tiny, **options)
    url, secret = up.wait_for_log(r"petalgate join (\S+) --secret (\S+)").groups()
    join = petalgate("other", "join", url, secret=secret)
    gateway = Gateway(url, up)
    with gateway.http:
        up.wait_for_log("Petalgate is ready")
        assert_serves(gateway, tiny)
        up.signal(signal.SIGTERM)
        assert up.wait() == 0
        petalgate("head", "up", model=sharded, **options).wait_for_log("Petalgate is ready")
        assert "the cluster has changed its model" in join.log
        assert_serves(gateway, sharded)


def test_two_joins_share_a_gap_evenly_and_take_the_kv_type_of_up(petalgate, sharded):
    options = {"listen": "127.0.0.1", "port": free_port(), "nodes": 1, "workers": 1, "blocks": "0:2"}
    up = petalgate("head", "up", model=sharded, kv_dtype="float16", **options)
    url, secret = up.wait_for_log(r"petalgate join (\S+) --secret (\S+)").groups()
    # Room for three of the four blocks that are missing. A block takes 123,392 bytes, and 128 for each token.
    limit = 2 * 123_392 + 2 * 640 * 2 * 128
    first = petalgate("first", "join", url, secret=secret, max_memory=limit)
    first.wait_for_log("holds blocks 2:5")
    second = petalgate("second", "join", url, secret=secret, max_memory=limit)
    first.wait_for_log("serving blocks 2:4, with room for 640 tokens")
    second.wait_for_log("serving blocks 4:6, with room for 640 tokens")
    for process in (up, first, second):
        process.wait_for_log("the context length is 640 tokens")
