"""A real swarm, one of whose nodes is slowed on purpose, and a real OpenTelemetry receiver."""

import re
import signal
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from tests.compose.trace_viewer import TraceViewer
from tests.support import rpc
from tests.support.cluster import INSTRUMENTED, multiaddr
from tests.support.metrics import scrape
from tests.support.processes import wait_for
from tests.support.traces import PROMPTLY

DELAY = 0.25
REQUEST = {"prompt": "hi", "max_tokens": 6, "ignore_eos": True, "seed": 1}
SECONDS = {"µs": 1e-6, "ms": 1e-3, "s": 1}


@pytest.fixture(scope="module")
def swarm(module_launch, tiny):
    viewer, faults, nodes = TraceViewer(module_launch), {}, {}
    shared = {"model": tiny, "threads": 1}
    for blocks in ("0:2", "2:4"):
        faults[blocks] = module_launch.folder / f"fault-{blocks}"
        env = {"FAULT_FILE": str(faults[blocks])}
        nodes[blocks] = module_launch.role("node", blocks=blocks, program=INSTRUMENTED, env=env, **shared)
        shared.setdefault("peer", multiaddr(nodes[blocks]))
    gateway = module_launch.gateway(env={**PROMPTLY, "OTEL_EXPORTER_OTLP_ENDPOINT": viewer.url})
    over_grpc = {"OTEL_EXPORTER_OTLP_ENDPOINT": viewer.grpc_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    options = {"addr": "127.0.0.1:0", "gateway": gateway.url, "speculate": 0, "max_step_tokens": 16, **shared}
    module_launch.role("worker", env={**PROMPTLY, **over_grpc}, **options)
    gateway.wait_whole(workers=1, nodes=2)
    ids = {blocks: multiaddr(node).rpartition("/")[2] for blocks, node in nodes.items()}
    return SimpleNamespace(gateway=gateway, viewer=viewer, faults=faults, nodes=nodes, ids=ids, shared=shared)


@pytest.fixture
def slow_down(swarm):
    yield lambda blocks: swarm.faults[blocks].write_text(f"delay {DELAY}")
    for path in swarm.faults.values():
        path.unlink(missing_ok=True)


def summary(gateway, response):
    def listed():
        recent = gateway.http.get("/admin/requests").json()["data"]
        return next((each for each in recent if each["id"] == response.headers["x-request-id"]), None)

    return wait_for(listed, "the request to be listed", 60)


def test_the_receiver_shows_the_slowed_node_as_the_slow_one(swarm, slow_down):
    slow_down("2:4")
    trace_id = summary(swarm.gateway, swarm.gateway.post(**REQUEST))["trace_id"]
    viewer = swarm.viewer
    # Each of these is the last span that its process sends.
    viewer.wait_for("petalgate-gateway", "POST /v1/completions", "petalgate-worker", "generate")
    viewer.press("\r")
    screen = viewer.wait_for("Trace Timeline", trace_id, "Toggle folding")
    rows = re.findall(r"(?m)^││([ │├└]*)▼? ?([a-zA-Z][^│]*?) ([\d.]+)([µnm]?s?) *│", screen)
    # Each span's depth in the tree, and its name.
    assert sorted((len(indent.rstrip()), name) for indent, name, _, _ in rows) == [
        (0, "POST /v1/completions"),
        *[(1, name) for name in ("attempt", "queue", "tokenize")],
        (2, "generate"),
        *[(3, name) for name in ("decode", "prefill")],
        *[(4, name) for name in ("hop 0:2", "hop 0:2", "hop 2:4", "hop 2:4")],
    ], screen
    # The later rows are those of decoding.
    seconds = {name: float(number) * SECONDS[unit] for _, name, number, unit in rows if "hop" in name}
    assert seconds["hop 0:2"] < seconds["hop 2:4"] >= 5 * DELAY, screen
    viewer.press("j" * max(index for index, row in enumerate(rows) if row[1] == "hop 2:4"))
    viewer.wait_for(f"petalgate.hop.peer_id: {swarm.ids['2:4']}", "petalgate.hop.steps: 5")


def test_the_list_of_requests_shows_it_too_also_for_a_client_that_gave_up(swarm, slow_down):
    slow_down("0:2")
    stream = swarm.gateway.stream(**{**REQUEST, "max_tokens": 400})
    stream.read(lambda stream: len(stream.chunks) > 7).close()
    request = summary(swarm.gateway, stream.response)
    slow, fast = request["hops"]
    assert (request["reason"], request["moves"]) == ("client_closed", 0)
    assert [(hop["peer_id"], hop["blocks"]) for hop in (slow, fast)] == [
        (swarm.ids["0:2"], [0, 2]),
        (swarm.ids["2:4"], [2, 4]),
    ]
    assert slow["steps"] == fast["steps"] > 1
    assert fast["seconds"] < slow["seconds"] >= slow["steps"] * DELAY
    assert request["first_token_seconds"] >= DELAY and 0 < request["tokens_per_second"] < 2 / DELAY


def test_a_client_that_gave_up_before_its_first_token_has_hops_too(swarm, slow_down):
    slow_down("2:4")
    gateway = swarm.gateway
    gateway.wait_idle()
    before = scrape(gateway)("batch_size_count")
    stream = gateway.stream(**{**REQUEST, "prompt": list(range(3, 303)) * 2})
    wait_for(
        lambda: scrape(gateway)("batch_size_count") > before + 2 / DELAY, "some chunks of the prompt", 60
    )
    stream.close()
    request = summary(gateway, stream.response)
    fast, slow = request["hops"]
    assert request["first_token_seconds"] is None and fast["seconds"] < slow["seconds"] >= DELAY


def test_each_process_shows_its_version(swarm):
    value = scrape(swarm.gateway)
    counts = [
        value("build_info", role=r, version=version("petalgate")) for r in ("gateway", "worker", "node")
    ]
    assert counts == [1, 1, 2]


def test_a_move_between_nodes_is_counted_for_the_request_and_for_the_node(swarm, slow_down, launch):
    gateway = swarm.gateway
    slow_down("2:4")
    stream = gateway.stream(**{**REQUEST, "max_tokens": 400}).read(lambda stream: len(stream.chunks) > 2)
    successor = multiaddr(launch.role("node", blocks="2:4", **swarm.shared)).rpartition("/")[2]
    swarm.nodes["2:4"].signal(signal.SIGKILL)
    assert stream.read().done
    request = summary(gateway, stream.response)
    assert [request[name] for name in ("moves", "node_moves", "worker_moves", "reason")] == [1, 1, 0, None]
    assert [hop["peer_id"] for hop in request["hops"]] == [*swarm.ids.values(), successor]
    with rpc.connect(gateway.status()["workers"][0]["address"]) as stub:
        assert rpc.state(stub).counts.reroutes_by_node == {swarm.ids["2:4"]: 1}
