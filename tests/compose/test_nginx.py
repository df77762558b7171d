"""docker/nginx.conf, in a real nginx, in front of a real gateway."""

import getpass
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.compose.engines import tool
from tests.support.certificates import issue
from tests.support.cluster import Gateway
from tests.support.processes import ROOT, free_port

# What nginx waits for an answer unless it is told otherwise.
NGINX_PATIENCE_SECONDS = 60


@pytest.fixture
def proxy(launch, gateway, tmp_path):
    ca, certificate, key = issue(tmp_path / "tls")
    port, server = free_port(), (ROOT / "docker/nginx.conf").read_text()
    for example, ours in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "llm.example.com": "localhost",
        "/etc/ssl/petalgate/cert.pem": certificate,
        "/etc/ssl/petalgate/key.pem": key,
        "http://127.0.0.1:8000": gateway.url,
    }.items():
        assert example in server
        server = server.replace(example, str(ours))
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    process = f"user {getpass.getuser()}; "
    process += "daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {}"
    (tmp_path / "nginx.conf").write_text(f"{process}\nhttp {{ access_log off; {folders}\n{server} }}")
    nginx = launch.run([tool("nginx"), "-p", tmp_path, "-e", "stderr", "-c", tmp_path / "nginx.conf"])
    nginx.wait_for_log("event method")
    proxy = Gateway(f"https://localhost:{port}", nginx, verify=ssl.create_default_context(cafile=ca))
    proxy.http.headers = gateway.http.headers
    with proxy.http:
        yield proxy


def test_each_token_arrives_before_the_next_is_made(proxy, worker):
    proxy.http.timeout = httpx.Timeout(20)
    stream, call = proxy.stream(prompt="a"), worker.next_call()
    for piece in "xyz":
        call.say(piece)
        assert stream.read(lambda stream, piece=piece: piece in stream.text).text.endswith(piece)
    stream.close()
    assert call.ended.wait(20)


def test_a_first_token_may_take_over_a_minute(proxy, worker):
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(proxy.text, prompt="a")
        stream = proxy.stream(prompt="b")
        calls = [worker.next_call(), worker.next_call()]
        time.sleep(NGINX_PATIENCE_SECONDS + 3)
        for call in calls:
            call.finish("late")
        assert (whole.result(), stream.read().text) == ("late", "late")


def test_only_a_key_and_the_own_origin_pass(proxy):
    def post(prompt="a", **headers):
        return proxy.http.post("/tokenize", json={"prompt": prompt}, headers=headers).status_code

    assert post(origin=proxy.url) == 200
    assert post(origin="https://localhost") == 403
    assert post(host="127.0.0.1") == 421
    assert post(authorization="Bearer wrong") == 401
    assert post("a" * 2**21) == 200
