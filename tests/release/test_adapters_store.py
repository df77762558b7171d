"""The release's HTTP client and downloader, and files that pass between a machine of the release and today's."""

import importlib
import os
import subprocess
import sys
import urllib.error

import pytest

from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import ClusterConfig, ClusterDefaults, ClusterMessage, MachineInfo
from petalgate_common.config.provision_messages import JoinParams
from petalgate_common.model_store.store import ModelStore
from petalgate_common.model_store.transfer import PeerClient, SourceError

NAME = "held.safetensors"

_FETCH = """
import sys
from petalgate_proto.launching import Enrolment
from petalgate_proto.secret import Secret
from petalgate_worker.supply import Supply
enrolment = Enrolment.model_validate_json(sys.argv[1])
supply = Supply(enrolment.shelf, enrolment, Secret("s" * 24))
supply.adopt(None)
supply.get(["held.safetensors"])
print(supply.claim(1))
"""
_SERVE = """
import socket, sys
from petalgate.launch.depot import run_depot
from petalgate_proto.secret import Secret
from petalgate_proto.shelf import Shelf
listener = socket.create_server(("127.0.0.1", 0))
with run_depot(listener, Shelf.model_validate_json(sys.argv[1]), Secret("s" * 24)):
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_old_client_gives_urllibs_answers_and_errors(file_server):
    member, rendezvous, reaching = (
        importlib.import_module(f"petalgate_proto.{name}") for name in ("member", "rendezvous", "reaching")
    )
    url, target = f"http://{file_server.host_port}", f"/files/{NAME}?from=0"
    with member.call(url, "GET", target, secret=file_server.secret) as answer:
        assert (answer.read(), len(answer.signature.proof)) == (file_server.data, 64)
    with pytest.raises(urllib.error.HTTPError) as raised:
        member.call(url, "GET", target)
    assert rendezvous.read_refusal(raised.value) == ("unauthorized", "this needs the cluster secret")
    assert reaching.explain(urllib.error.URLError(TimeoutError())).startswith("no answer")


@pytest.mark.parametrize("code", ["release", "adapters"])
def test_the_old_downloader_resumes_from_todays_server(launch, released, file_server, tmp_path, code):
    gateway = GatewayClient(launch.gateway(secret="s" * 24).url, file_server.secret)
    store = ModelStore(folder=tmp_path / "other/model", blobs=tmp_path / "other/blobs")
    store.set_manifest(manifest := file_server.store.manifest())
    store.blobs.mkdir()
    (store.blobs / f"{file_server.info.sha256}.part").write_bytes(file_server.data[:1000])
    defaults = ClusterDefaults(dtype="auto", quantize="none", max_context=None)
    config = ClusterConfig(
        manifest=manifest, local=False, dht_prefix=None, chat_template=None, defaults=defaults
    )
    holder = MachineInfo(
        id="a" * 16, endpoints={"files": file_server.address}, files={NAME: file_server.info}
    )
    gateway.request("POST", "/cluster/card", ClusterMessage, config)
    gateway.request("POST", "/cluster/machines", ClusterMessage, holder)
    params = JoinParams(machine="b" * 16, shelf=store, gateway=gateway.url, card_digest=config.digest())
    env = os.environ | (released if code == "release" else {})
    said = subprocess.check_output(
        [sys.executable, "-c", _FETCH, params.model_dump_json(exclude={"model_key"})], env=env
    )
    assert ((store.folder / NAME).read_bytes(), said) == (file_server.data, b"range(0, 1)\n")


def test_todays_client_resumes_from_the_releases_server(released, file_server, tmp_path):
    command = [sys.executable, "-c", _SERVE, file_server.store.model_dump_json()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | released, **pipes) as server:
        peer = PeerClient(f"127.0.0.1:{int(server.stdout.readline())}", file_server.secret)
        (tmp_path / "blob.part").write_bytes(file_server.data[:1000])
        peer.download(NAME, file_server.info, tmp_path / "blob")
        with pytest.raises(SourceError, match="says: this machine does not hold it"):
            peer.prefetch("absent.safetensors")
    assert (tmp_path / "blob").read_bytes() == file_server.data
