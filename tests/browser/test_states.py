"""What the console shows for words and faults that only a scripted worker gives on demand."""

import grpc
import pytest
from playwright.sync_api import expect

from tests.browser.console import Console

MARKUP = "<img src=x onerror=window.ran=1>"


@pytest.fixture
def gateway(launch, scripted):
    gateway = launch.gateway(worker=scripted.address)
    gateway.wait_whole(workers=1)
    return gateway


def test_markdown_that_grows_and_then_fails(page, gateway, scripted):
    console = Console(page, gateway.url)
    console.ask("hi")
    call = scripted.next_call()
    expect(console.turn).to_contain_text("Reading the prompt")
    call.say("<think>hmm</think># Title 🌸\r\n\r\nSome **bold**\n\n1. one\n\n2")
    expect(console.reply.locator("li")).to_have_count(1)
    code = "def f():\n    return '<b>'  # note\n"
    call.say(f". two\n\n```python\n{code}")
    expect(console.reply.locator("ol")).to_have_text("one two")
    expect(console.reply.locator(".keyword")).to_have_text(["def", "return"])
    assert console.copied("Copy") == code
    # More than the gateway renders at once: in many blocks, and then in one.
    call.say("```\n\n" + f"{'word ' * 200}\n\n" * 40 + "*fine*\n\n" + "x" * 40_000 + " end")
    expect(console.reply.locator("em")).to_have_text("fine")
    expect(console.reply.locator(".plain")).to_have_text("x" * (40_000 - 2**15 + len("*fine*\n\n")) + " end")
    expect(console.reply.locator("h1")).to_have_text("Title 🌸")
    expect(console.turn.locator("details")).to_contain_text("hmm")
    call.end(grpc.StatusCode.INVALID_ARGUMENT, MARKUP)
    expect(console.turn.get_by_role("alert")).to_contain_text(MARKUP)


def test_a_peers_words_stay_text(page, launch, scripted):
    scripted.state.model = MARKUP
    scripted.state.nodes.add(peer_id="<b>x", address=f"/dns/{MARKUP}/tcp/1", blocks={"start": 0, "end": 4})
    console = Console(page, launch.gateway(worker=scripted.address).url)
    expect(console.picker).to_have_value(MARKUP)
    console.show("Swarm")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator(".map .name b")).to_have_text("<b>x")
    assert page.locator("#board img").count() == 0


def test_the_map_marks_spare_blocks_and_a_slow_node(page, gateway, scripted):
    for name, start, end, seconds in [("wide", 0, 3, 0.03), ("quick", 2, 3, 0.01), ("tardy", 3, 4, 0.025)]:
        scripted.state.nodes.add(peer_id=name, blocks={"start": start, "end": end}, step_seconds=seconds)
    Console(page, f"{gateway.url}/#swarm")
    expect(page.locator(".cells i")).to_have_class(["held", "held", "spare", "held"])
    expect(page.locator(".bar.slow")).to_have_text(["3:425 ms a step · slow"])


def test_a_gateway_without_workers_and_one_that_has_gone(page, launch):
    gateway = launch.gateway()
    console = Console(page, gateway.url)
    expect(page.locator("#welcome")).to_contain_text("No worker has connected")
    console.show("Swarm")
    expect(page.get_by_role("heading", name="No model yet")).to_be_visible()
    gateway.process.close()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_plain_key_chats_and_an_admin_key_opens_the_swarm_view(page, launch, scripted):
    plain = launch.keys("create", "guest")
    gateway = launch.gateway(worker=scripted.address, api_key="admin")
    gateway.wait_whole(workers=1)
    console = Console(page, gateway.url, plain)
    console.ask("hi")
    scripted.next_call().finish("**hello**")
    expect(console.reply.locator("strong")).to_have_text("hello")
    console.show("Swarm")
    console.button("Enter a key").click()
    console.give_key("admin")
    expect(page.get_by_role("heading", name="org/name")).to_be_visible()
    console.button("API key").click()
    console.button("Forget key").click()
    expect(page.locator("#health")).to_have_text("Key needed")
    expect(page.get_by_role("heading", name="org/name")).to_be_hidden()
