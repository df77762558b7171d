"""What the swarm view says when processes die, stop and return."""

import re
import shlex
import signal
import time

import pytest
from playwright.sync_api import expect

from petalgate_proto.v1 import worker_pb2 as pb
from tests.browser.console import Console
from tests.support.cluster import multiaddr
from tests.support.processes import PETALGATE, free_port
from tests.support.scripted_worker import ScriptedWorker

PHONE = {"width": 340, "height": 640}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def event(page, text):
    return page.locator(".events li", has_text=text)


def test_a_swarm_that_loses_its_only_worker_and_then_its_only_node(page, launch, tiny):
    secret = launch.folder / "the secret's file"
    secret.write_text("s" * 24)
    gateway = launch.gateway(secret_file=secret, api_key="admin")
    shared = {"model": tiny, "secret_file": secret, "dht_prefix": "unusual"}
    node = launch.role("node", blocks="0:4", **shared)
    shared |= {"peer": multiaddr(node), "gateway": gateway.url, "addr": f"127.0.0.1:{free_port()}"}
    worker = launch.role("worker", **shared)
    console = Console(page, f"{gateway.url}/#swarm", "admin")
    expect(page.locator(".cells .held")).to_have_count(4)
    version = gateway.status()["version"]
    expect(page.locator("#board [data-label=Version]")).to_have_text([version, version])
    expect(page.locator(".gateway")).to_contain_text(f"Gateway {version}")

    expect(event(page, re.compile("Node .* joined"))).to_be_visible()
    worker.signal(signal.SIGKILL)
    expect(region(page, "Workers").locator(".badge")).to_have_text("lost")
    page.reload()
    expect(page.locator(".map .badge")).to_have_text("unknown")
    expect(page.locator(".cells .unknown")).to_have_count(4)
    launch.role("worker", **shared)
    expect(page.locator(".cells .held")).to_have_count(4)

    node.signal(signal.SIGTERM)
    peer = shared["peer"][-6:]
    expect(event(page, f"Node …{peer} at 127.0.0.1 (blocks 0:4 of {tiny}) stopped")).to_be_visible()
    expect(page.locator(".gaps")).to_contain_text(f"The cluster secret is in {secret}")
    assert event(page, "Lost node").count() == page.locator(".bar.lost").count() == 0
    assert "s" * 24 not in page.content()

    # As on another machine, the new node knows nothing of the old one.
    elsewhere = {"PETALGATE_DATA_DIR": str(launch.folder / "elsewhere")}
    launch.run([PETALGATE, *shlex.split(console.copied("Copy"))[1:]], elsewhere)
    expect(page.locator("#health")).to_have_text("Ready")
    assert gateway.status()["nodes"][0]["peer_id"][-6:] != peer
    assert gateway.complete(prompt="a", max_tokens=2)["usage"]["completion_tokens"]


def test_a_gateway_that_shuts_down_and_starts_again(page, launch, scripted):
    options = {"worker": scripted.address, "port": free_port(), "grace": 300}
    gateway = launch.gateway(**options)
    gateway.wait_whole(workers=1)
    stream = gateway.stream(prompt="a")
    call = scripted.next_call()
    Console(page, f"{gateway.url}/#swarm")
    expect(page.locator("#board .model .badge")).to_have_text("Serving")

    gateway.process.signal(signal.SIGTERM)
    expect(page.locator("#board .model .badge")).to_have_text("Shutting down")
    expect(page.locator("#health")).to_have_text("Shutting down")
    assert gateway.post(prompt="b").status_code == 503
    expect(event(page, "The gateway began to shut down")).to_be_visible()
    call.finish("whole")
    assert stream.read().text == "whole"
    gateway.process.wait()

    launch.gateway(**options)
    expect(event(page, "The gateway started")).to_have_count(2)
    expect(page.locator(".events time").first).to_have_text(
        re.compile(r"^[A-Z][a-z]{2} \d+, \d\d:\d\d:\d\d$")
    )


@pytest.fixture
def gateway(launch, scripted):
    gateway = launch.gateway(worker=scripted.address)
    gateway.wait_whole(workers=1)
    return gateway


def test_the_charts_know_of_requests_from_before_the_page_was_opened(page, gateway, scripted):
    chart = page.locator(".chart", has_text="Time to first token")
    Console(page, f"{gateway.url}/#swarm")
    expect(chart).to_contain_text("none since the gateway started")
    page.goto("about:blank")
    stream = gateway.stream(prompt="a")
    scripted.next_call().finish("b")
    stream.read()
    Console(page, f"{gateway.url}/#swarm")
    expect(chart.locator(".value")).to_have_text(re.compile(r"^\d"))

    def later(route):
        status = route.fetch().json()
        route.fulfill(json={**status, "time": time.time() + 130})

    # In place of a wait of two minutes.
    page.route("**/admin/status*", later)
    expect(chart).to_contain_text("none in the last two minutes")
    page.unroute_all(behavior="ignoreErrors")


def test_a_move_names_its_node_and_a_new_event_leaves_the_selection_alone(page, gateway, scripted):
    scripted.state.nodes.add(peer_id="Qmabcdef", address="/ip4/10.0.0.2/tcp/1", blocks={"start": 0, "end": 4})
    Console(page, f"{gateway.url}/#swarm")
    name = "…abcdef at 10.0.0.2 (blocks 0:4 of org/name)"
    event(page, f"Node {name} joined").locator("span").select_text()
    scripted.state.counts.CopyFrom(pb.Counts(reroutes=2, reroutes_by_node={"Qmabcdef": 2}))
    scripted.state.ClearField("nodes")
    expect(event(page, f"2 streams of worker {scripted.state.id} left node {name}")).to_be_visible()
    expect(event(page, f"Lost node {name}")).to_be_visible()
    assert page.evaluate("getSelection().toString()") == f"Node {name} joined"


def test_several_models_and_one_that_was_stopped(page, gateway, launch):
    kinds = {"embedder": pb.MODEL_KIND_EMBEDDING, "ranker": pb.MODEL_KIND_RERANK}
    others = [ScriptedWorker(model=name, kind=kind, version="0.0.1") for name, kind in kinds.items()]
    for worker in others:
        launch.callback(worker.die)
        gateway.http.post("/admin/workers", json={"address": worker.address})
    Console(page, f"{gateway.url}/#swarm")
    expect(region(page, "Model embedder")).to_contain_text("embedding model · whole in 1 worker")
    expect(region(page, "Workers").get_by_text("0.0.1 differs")).to_have_count(2)
    expect(page.locator(".map")).to_have_count(1)

    expect(event(page, "joined")).to_have_count(3)
    others[1].state.phase = pb.PHASE_DRAINING
    expect(region(page, "Model ranker").locator(".badge")).to_have_text("Shutting down")
    others[1].die()
    expect(region(page, "Model ranker").locator(".badge")).to_have_text("Stopped")
    expect(event(page, "(ranker) stopped")).to_be_visible()
    expect(page.locator("#health")).to_have_text("Ready")
    assert "lost" not in page.locator("#board").inner_text().lower()
    others[0].die()
    expect(region(page, "Model embedder").locator(".badge")).to_have_text("Unavailable")
    expect(page.locator("#health")).to_have_text("Degraded")


def test_a_narrow_screen_shows_whole_addresses_and_slow_as_a_word_and_scrolls(page, gateway, scripted):
    scripted.state.num_blocks = 40
    for name, start, end, seconds in [("wide", 0, 39, 0.039), ("tardy", 39, 40, 0.117)]:
        scripted.state.nodes.add(peer_id=name, blocks={"start": start, "end": end}, step_seconds=seconds)
    Console(page, f"{gateway.url}/#swarm")
    expect(page.locator(".hop")).to_have_text(
        "Slowest hop: node tardy, blocks 39:40, takes 117 ms of a step's 156 ms (75%)."
    )
    cut = "e => [e, ...e.querySelectorAll('*')].some(e => e.scrollWidth > e.clientWidth)"
    for width in (1280, 1000, 700, PHONE["width"]):
        page.set_viewport_size({**PHONE, "width": width})
        assert not region(page, "Workers").evaluate(cut)
        expect(region(page, "Workers")).to_contain_text(scripted.address)
    slow = page.locator(".map-row", has_text="tardy").get_by_text("slow", exact=True)
    expect(slow).to_be_in_viewport(ratio=1)
    page.keyboard.press("PageDown")
    expect(page.locator(".gateway")).not_to_be_in_viewport()
