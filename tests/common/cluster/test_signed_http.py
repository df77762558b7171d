"""The signed HTTP client against a server on loopback that answers with given bytes."""

import socket
import socketserver
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from petalgate_common.cluster.gateway_client import GatewayClient, GatewayUnreachableError
from petalgate_common.cluster.messages import VersionInfo
from petalgate_common.cluster.signed_http import ConnectionFailedError, RefusedError, signed_request
from petalgate_common.errors import StartupError
from petalgate_common.security.secret import Secret

SECRET = Secret("s" * 24)


@pytest.fixture
def server():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            server.requests.append(self.request.recv(2**16))
            self.request.sendall(server.reply)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], "http://{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def refusal(server, body):
    server.reply = b"HTTP/1.0 500 Reason\r\n\r\n" + body
    with pytest.raises(RefusedError) as raised, signed_request(server.url, "GET", "/", secret=SECRET):
        pass
    return raised.value.status, raised.value.code, str(raised.value)


def greet(url):
    return GatewayClient(url, SECRET).request("GET", "/cluster/greeting", VersionInfo)


def test_it_uses_no_proxy_and_follows_no_redirect(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.reply = b"HTTP/1.0 307 Elsewhere\r\nLocation: /other\r\n\r\n"
    with pytest.raises(StartupError, match="answers 307: Elsewhere"):
        greet(server.url)
    # A proxy would be sent the whole URL.
    assert [request.split()[1] for request in server.requests] == [b"/cluster/greeting"]


def test_a_reply_that_does_not_prove_the_secret_is_refused(server):
    server.reply = b'HTTP/1.0 200 OK\r\n\r\n{"version": "0.1.0", "time": 0}'
    with pytest.raises(StartupError, match="does not hold the cluster secret"):
        greet(server.url)


def test_a_refusal_has_its_code_unless_its_body_is_too_long(server):
    body = b'{"error": {"code": "c", "message": "%s"}}'
    assert refusal(server, body % b"m") == (500, "c", "m")
    assert refusal(server, body % (b"m" * 8192)) == (500, "", "Reason")


@given(st.lists(st.sampled_from([*"[]{}:,1\0é", '{"error":', '"code"', '"message"', "null", "[" * 2000])))
def test_any_body_of_a_refusal_gives_its_status(server, pieces):
    assert refusal(server, "".join(pieces).encode()[:9000])[0] == 500


def test_each_failure_to_connect_is_named(server):
    server.reply = b"HTTP/1.0 400 This is not TLS\r\n\r\n"
    with pytest.raises(GatewayUnreachableError, match="TLS failed"):
        greet(server.url.replace("http", "https"))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = "http://{}:{}".format(*port.getsockname())
        with pytest.raises(GatewayUnreachableError, match="connection refused"):
            greet(url)
        port.listen()
        with (
            pytest.raises(ConnectionFailedError, match="no answer") as raised,
            signed_request(url, "GET", "/", timeout=0.05),
        ):
            pass
    assert raised.value.timed_out
