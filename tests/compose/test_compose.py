"""The real compose file, with images built from this checkout. Each test leaves two workers and two nodes."""

import json
import shutil
import time

import pytest

from tests.compose.engines import open_engine, run
from tests.compose.project import Project
from tests.compose.queries import ALERT_QUERIES, PANEL_QUERIES
from tests.support.cluster import Gateway
from tests.support.metrics import scrape
from tests.support.models import reference
from tests.support.processes import free_port, wait_for
from tests.support.streams import LONG, one_busy

# The first test pays for building the images.
pytestmark = pytest.mark.timeout(3600)

# A stream must outlast the time that it takes to find a container and to kill it.
STREAM_SECONDS = 8
ASK_PROMETHEUS = """
import json, sys, urllib.parse, urllib.request
get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
queries = [urllib.parse.quote(query) for query in sys.argv[2:]]
answers = [json.load(get(f"http://{sys.argv[1]}:9090/api/v1/query?query={query}")) for query in queries]
print(json.dumps([[float(row["value"][1]) for row in answer["data"]["result"]] for answer in answers]))
"""


class Deployment:
    def __init__(self, engine, compose):
        self._engine = engine
        self.compose = compose

    def docker(self, *words, **options):
        return run(*self._engine.command, *words, **options)

    def up(self, *words):
        self.compose("up", "--detach", "--no-build", "--wait", *self._engine.up_flags, *words, timeout=400)

    def key(self):
        return self.compose("exec", "-T", "gateway", "cat", "/data/admin.key").strip()

    def containers(self, service):
        """By IP address."""
        found = json.loads(self.docker("inspect", *self.compose("ps", "--quiet", service).split()))
        return {net["IPAddress"]: c["Id"] for c in found for net in c["NetworkSettings"]["Networks"].values()}


@pytest.fixture(scope="module")
def deployment(tiny):
    with open_engine() as (engine, scratch):
        compose = Project(scratch / "checkout", engine.environment)
        shutil.copytree(tiny, compose.folder / "models/tiny", copy_function=shutil.copyfile)
        compose.set(
            MODELS="./models",
            PETALGATE_MODEL="/models/tiny",
            PUBLISH=f"127.0.0.1:{free_port()}",
            PUBLISH_PROXY=f"127.0.0.1:{free_port()}",
            PETALGATE_GRACE=120,
            # More only slow a tiny model down.
            PETALGATE_THREADS=1,
        )
        engine.build(compose, ["secrets", "gateway", "postgres-admin-key", "gateways", "worker", "node"])
        with engine.running():
            try:
                deployment = Deployment(engine, compose)
                deployment.up()
                yield deployment
            finally:
                print(compose("--profile=*", "logs", "--tail=60"))
                compose("--profile=*", "down", "--volumes")


@pytest.fixture(scope="module")
def gateway(deployment):
    address = deployment.compose("port", "gateway", "8000").strip()
    gateway = Gateway(f"http://{address}", None, deployment.key())
    with gateway.http:
        yield gateway


@pytest.fixture(scope="module")
def long_request(gateway):
    started = time.monotonic()
    gateway.complete(**{**LONG, "seed": 1, "max_tokens": 100})
    tokens = int(100 * STREAM_SECONDS / (time.monotonic() - started))
    return {**LONG, "seed": 1, "max_tokens": min(max(tokens, 400), 4000)}


@pytest.fixture(scope="module")
def undisturbed(gateway, long_request):
    stream = gateway.stream(**long_request).read()
    assert stream.usage["completion_tokens"] == long_request["max_tokens"]
    return stream.outcome


@pytest.fixture
def under_way(gateway, long_request):
    def start():
        gateway.wait_idle()
        return gateway.stream(**long_request).read(lambda stream: len(stream.text) > 10)

    return start


def test_it_streams_what_transformers_says_to_the_holder_of_the_key(gateway, tiny):
    plain = reference(tiny)
    stream = gateway.stream(prompt="hi", max_tokens=40, temperature=0, ignore_eos=True).read()
    assert stream.text == plain.text(plain.greedy(plain.tokenizer.encode("hi"), 40))
    assert len(stream.chunks) > 2
    gateway.wait_whole(workers=2, nodes=2)
    assert [node["blocks"] for node in gateway.status()["nodes"]] == [[0, 2], [2, 4]]
    assert gateway.using(None).post(prompt="hi").status_code == 401


def test_the_images_hold_no_more_than_they_need(deployment):
    def python(service, code):
        return deployment.compose("exec", "-T", service, "python", "-c", code).split()

    look = (
        "import importlib.util, os, shutil; "
        "print(os.getuid(), bool(importlib.util.find_spec('torch')), shutil.which('cc'))"
    )
    assert python("gateway", look) == ["10001", "False", "None"]
    assert python("node", look) == ["10001", "True", "None"]
    maps = deployment.compose("exec", "-T", "node", "sh", "-c", "cat /proc/[0-9]*/maps || true")
    assert "/kernels/prebuilt/attention-" in maps

    secret = deployment.compose("exec", "-T", "node", "cat", "/secrets/cluster/secret").strip()
    shown = deployment.compose("logs") + deployment.docker(
        "inspect", *deployment.compose("ps", "-aq").split()
    )
    assert secret not in shown
    assert deployment.key() not in shown


def test_scaled_up_it_loses_a_worker_and_a_node_in_mid_stream(deployment, gateway, under_way, undisturbed):
    deployment.up("--scale=worker=3", "--scale=node=4")
    gateway.wait_whole(workers=3, nodes=4)
    containers = deployment.containers("worker") | deployment.containers("node")

    stream = under_way()
    deployment.docker("kill", containers[one_busy(gateway, "workers")["address"].rpartition(":")[0]])
    assert stream.read().outcome == undisturbed
    assert scrape(gateway)("moves_total") == 1

    spans = [node["blocks"] for node in gateway.status()["nodes"]]
    stream = under_way()
    replaceable = gateway.wait_until(
        lambda status: [n for n in status["nodes"] if n["active"] and spans.count(n["blocks"]) > 1],
        "a busy node",
    )
    deployment.docker("kill", containers[replaceable[0]["host"]])
    assert stream.read().outcome == undisturbed
    wait_for(lambda: scrape(gateway)("reroutes_total"), "the reroute to be counted", 10)

    deployment.up()
    gateway.wait_whole(workers=2, nodes=2)


def test_a_crashed_node_comes_back_by_itself_in_mid_stream(deployment, gateway, under_way, undisturbed):
    node, before = gateway.status()["nodes"][0], scrape(gateway)("reroutes_total")
    container = deployment.containers("node")[node["host"]]
    # The engine restarts no container that it was itself told to kill.
    pid = deployment.docker(
        "exec", container, "sh", "-c", "grep -la 'petalgate_worke[r]' /proc/[0-9]*/cmdline"
    )
    stream = under_way()
    deployment.docker("exec", "--detach", container, "sh", "-c", f"kill -9 {pid.split('/')[2]}")
    assert stream.read().outcome == undisturbed
    wait_for(lambda: scrape(gateway)("reroutes_total") > before, "the reroute to be counted", 10)
    gateway.wait_whole(workers=2, nodes=2)


def test_prometheus_scrapes_with_its_key_and_answers_every_query(deployment, gateway):
    def ask(*queries):
        answers = deployment.compose("exec", "-T", "gateway", "python", "-c", ASK_PROMETHEUS, host, *queries)
        return dict(zip(queries, json.loads(answers), strict=True))

    gateway.complete(prompt="hi", max_tokens=5)
    deployment.up("prometheus")
    # By address, so that the probe does not depend on the engine's name server.
    (host,) = deployment.containers("prometheus")
    wait_for(lambda: "ready to receive" in deployment.compose("logs", "prometheus"), "Prometheus")
    twice = "sum_over_time(up[1m]) >= 2"
    wait_for(lambda: ask(twice)[twice], "two scrapes")
    assert [query for query, values in ask(*PANEL_QUERIES).items() if not values] == []
    assert not ask(*ALERT_QUERIES.values())[ALERT_QUERIES["PetalgateNoWorker"]]


_PRINT_STATUS = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", 8000)
connection.request("GET", "/admin/status", headers={"Authorization": f"Bearer {sys.argv[1]}"})
print(connection.getresponse().read().decode())
"""


def test_two_gateways_on_postgresql_finish_a_response_whose_gateway_is_killed(deployment, long_request):
    deployment.up("proxy")
    key = deployment.compose("exec", "-T", "gateways", "cat", "/data/admin.key").strip()
    proxy = Gateway(f"http://{deployment.compose('port', 'proxy', '8000').strip()}", None, key)
    assert proxy.using(deployment.key()).post(prompt="hi").status_code == 401
    request = {"input": "hi", "seed": 1, "ignore_eos": True, "max_output_tokens": long_request["max_tokens"]}
    expected = proxy.http.post("/v1/responses", json=request).json()
    containers = list(deployment.containers("gateways").values())
    assert len(containers) == 2

    def first_tokens(container):
        """How many replies that gateway has begun. Its log has a request only at the end."""
        status = deployment.docker("exec", container, "python", "-c", _PRINT_STATUS, key)
        return json.loads(status)["totals"]["first_tokens"]

    before = {container: first_tokens(container) for container in containers}
    created = proxy.http.post("/v1/responses", json=request | {"background": True}).json()
    owner = wait_for(
        lambda: next((c for c in containers if first_tokens(c) > before[c]), None), "its first token"
    )
    deployment.docker("kill", owner)

    def read():
        return proxy.http.get(f"/v1/responses/{created['id']}").raise_for_status().json()

    assert read()["status"] in ("queued", "in_progress")
    wait_for(lambda: read()["status"] not in ("queued", "in_progress"), "the other gateway to finish it")
    assert read()["output"][0]["content"] == expected["output"][0]["content"]
    assert [proxy.post(prompt="hi", max_tokens=1).status_code for _ in range(6)] == [200] * 6

    password = deployment.compose("exec", "-T", "postgres", "cat", "/secrets/postgres/password").strip()
    everything = deployment.compose("--profile=postgres", "ps", "-aq").split()
    assert password not in deployment.compose("--profile=*", "logs") + deployment.docker(
        "inspect", *everything
    )
    proxy.http.close()
    deployment.compose("--profile=postgres", "stop", "proxy", "gateways", "postgres")


def test_a_revoked_key_is_replaced(deployment, gateway):
    deployment.compose("exec", "-T", "gateway", "petalgate", "keys", "revoke", "admin")
    wait_for(lambda: gateway.http.get("/admin/status").status_code == 401, "the key to be refused")
    deployment.up()
    gateway.http.headers["Authorization"] = f"Bearer {deployment.key()}"
    gateway.wait_whole(workers=2, nodes=2)


def test_down_lets_a_stream_finish_and_up_keeps_the_key_and_the_identities(
    deployment, gateway, under_way, undisturbed
):
    key, nodes = deployment.key(), {node["peer_id"] for node in gateway.status()["nodes"]}
    stream = under_way()
    deployment.compose("--profile=*", "down")
    assert stream.read().outcome == undisturbed

    deployment.up()
    gateway.wait_whole(workers=2, nodes=2)
    assert deployment.key() == key
    assert nodes & {node["peer_id"] for node in gateway.status()["nodes"]}
    assert gateway.text(prompt="hi", max_tokens=5, ignore_eos=True)
