"""docker/proxy.conf, in a real nginx, in front of two real gateways on PostgreSQL."""

import getpass
import signal
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.compose.engines import tool
from tests.support.cluster import Gateway
from tests.support.processes import ROOT, free_port, wait_for

HOSTS = ("127.0.0.2", "127.0.0.3")


class NameServer(socketserver.BaseRequestHandler):
    """Answers as the container engine does for a service with two replicas."""

    def handle(self):
        query, connection = self.request
        records = [struct.pack("!HHHIH4s", 0xC00C, 1, 1, 60, 4, socket.inet_aton(host)) for host in HOSTS]
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(records), 0, 0)
        connection.sendto(header + query[12:] + b"".join(records), self.client_address)


@pytest.fixture
def resolver():
    with socketserver.UDPServer(("127.0.0.1", 0), NameServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def stack(postgres_url, launch, worker, resolver, tmp_path):
    env, inner, outer = {"PETALGATE_DATABASE": postgres_url}, free_port(), free_port()
    key = launch.keys("create", "admin", "--admin", env=env).split()[-1]
    gateways = [
        launch.gateway(host=host, port=inner, worker=worker.address, grace=600, env=env).using(key)
        for host in HOSTS
    ]
    config = (ROOT / "docker/proxy.conf").read_text()
    for example, ours in {
        "/tmp/": f"{tmp_path}/",
        "listen 8000": f"listen 127.0.0.1:{outer}",
        "gateways:8000": f"gateways:{inner}",
        "daemon off;": f"daemon off; master_process off; user {getpass.getuser()};",
    }.items():
        assert example in config
        config = config.replace(example, ours)
    (tmp_path / "proxy.conf").write_text(config)
    (tmp_path / "resolver.conf").write_text(f"resolver {resolver} valid=2s ipv6=off;")
    nginx = launch.run([tool("nginx"), "-p", tmp_path, "-e", "stderr", "-c", tmp_path / "proxy.conf"])
    nginx.wait_for_log("event method")
    for gateway in gateways:
        with gateway.http:
            gateway.wait_whole(workers=1, nodes=1)
    proxy = Gateway(f"http://127.0.0.1:{outer}", nginx, key)
    with proxy.http:
        yield SimpleNamespace(proxy=proxy, processes=[gateway.process for gateway in gateways])


def tokenize(proxy, prompt="a", **headers):
    return proxy.http.post("/tokenize", json={"prompt": prompt}, headers=headers).status_code


def served_by(stack, request_id):
    return wait_for(lambda: [each for each in stack.processes if request_id in each.log], request_id)[0]


def test_both_gateways_serve_and_one_that_drains_or_is_gone_is_passed_over(stack, worker):
    proxy = stack.proxy
    assert [tokenize(proxy, **{"x-request-id": f"id-{n:02}"}) for n in range(30)] == [200] * 30
    assert {served_by(stack, f"id-{n:02}") for n in range(30)} == set(stack.processes)
    assert tokenize(proxy, "a" * 2**21, origin=proxy.url) == 200
    assert tokenize(proxy, authorization="Bearer wrong") == 401

    first, second = stack.processes
    # A stream straight to the first gateway keeps it draining.
    direct = Gateway(first.wait_for_log(r"listening on (\S+)")[1], first)
    direct.http.headers = proxy.http.headers
    stream, call = direct.stream(prompt="a"), worker.next_call()
    first.signal(signal.SIGTERM)
    first.wait_for_log("draining")
    assert [tokenize(proxy) for _ in range(20)] == [200] * 20
    call.finish("whole")
    assert (stream.read().text, first.wait()) == ("whole", 0)
    direct.http.close()
    assert [tokenize(proxy) for _ in range(20)] == [200] * 20

    stream, call = proxy.stream(prompt="a"), worker.next_call()
    second.signal(signal.SIGTERM)
    second.wait_for_log("draining")
    for piece in "xyz":
        call.say(piece)
        assert stream.read(lambda stream, piece=piece: piece in stream.text).text.endswith(piece)
    stream.close()


def test_a_request_whose_gateway_dies_before_it_answers_goes_to_the_other(stack, worker):
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(stack.proxy.text, prompt="a")
        worker.next_call()

        def has_a_client(process):
            connections = process.family()[0].net_connections()
            return any(each.status == "ESTABLISHED" and each.laddr.ip in HOSTS for each in connections)

        (victim,) = filter(has_a_client, stack.processes)
        victim.signal(signal.SIGKILL)
        worker.next_call().finish("again")
        assert reply.result() == "again"
    assert "/v1/completions" not in stack.proxy.process.log
