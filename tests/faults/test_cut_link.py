"""A worker and a node as in two containers: in network namespaces, with a shared folder and one link."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from petalgate_common.security.secret import Secret
from tests.support.cluster import multiaddr
from tests.support.processes import PETALGATE
from tests.support.streams import LONG, undisturbed

# Long enough for both ends to give up their streams and to forget each other in the DHT.
CUT_SECONDS = float(os.environ.get("CUT_SECONDS", "25"))
REQUEST = {**LONG, "seed": 1, "max_tokens": 600}
# Takes the place of a proxy, and says if anything calls.
PROXY = "import socket; s = socket.create_server(('', 3128)); print('ready'); s.accept(); print('captured')"


class Host:
    def __init__(self, launch, unshare, ip):
        self.ip = ip
        self.proxy = launch.run([*unshare, sys.executable, "-u", "-c", PROXY], name="proxy")
        self.proxy.wait_for_log("ready")
        self.enter = ["nsenter", f"--target={self.proxy.pid}", "--user", "--net", "--preserve-credentials"]

    def configure(self, command):
        subprocess.run([*self.enter, "ip", *command.split()], check=True)


@contextlib.contextmanager
def cut(near, far):
    """Each sends its frames to nobody, so that neither hears of an error."""
    for host, other in [(near, far), (far, near)]:
        host.configure(f"neighbour replace {other.ip} lladdr 02:00:00:00:00:01 dev eth0")
    yield
    for host, other in [(near, far), (far, near)]:
        host.configure(f"neighbour delete {other.ip} dev eth0")


@pytest.fixture
def hosts(launch):
    near = Host(launch, ["unshare", "--map-root-user", "--net"], "10.9.0.1")
    far = Host(launch, [*near.enter, "unshare", "--net"], "10.9.0.2")
    near.configure(f"link add eth0 type veth peer name eth0 netns {far.proxy.pid}")
    for host in (near, far):
        for command in (f"address add {host.ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            host.configure(command)
    return near, far


def test_a_stream_outlives_a_cut_link_and_no_proxy_is_asked(launch, tiny, hosts):
    near, far = hosts
    names = ("http_proxy", "https_proxy", "all_proxy")
    env = dict.fromkeys((*names, *map(str.upper, names)), "http://127.0.0.1:3128")
    secret, address = Secret.generate(), f"unix:{launch.folder}/w.sock"
    shared = {"model": tiny, "listen": "0.0.0.0", "peer_dir": launch.folder / "peers", "secret": secret}
    shared |= {"threads": 1, "env": {**env, "no_proxy": "", "NO_PROXY": ""}}
    node = launch.role("node", program=[*far.enter, PETALGATE], blocks="0:4", **shared)
    patient = {"recovery_timeout": CUT_SECONDS + 60}
    worker = launch.role("worker", program=[*near.enter, PETALGATE], addr=address, **patient, **shared)
    gateway = launch.gateway(worker=address, secret=secret, **patient)
    gateway.wait_whole(workers=1, nodes=1)
    assert multiaddr(node).startswith(f"/ip4/{far.ip}/")
    expected = undisturbed(gateway, [REQUEST])

    stream = gateway.stream(**REQUEST).read(lambda stream: stream.text)
    with cut(near, far):
        started = time.monotonic()
        worker.wait_for_log("lost node .* silent")
        node.wait_for_log("has gone: silent")
        time.sleep(max(started + CUT_SECONDS - time.monotonic(), 0))
    started = time.monotonic()
    gateway.wait_whole(workers=1, nodes=1)
    print(f"back after {time.monotonic() - started:.1f} s")
    assert [stream.read().outcome] == expected
    assert "captured" not in near.proxy.log + far.proxy.log
