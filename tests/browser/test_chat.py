"""The chat view, against a real swarm."""

import json
import os
import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.browser.console import STORY, WATCH_LENGTHS, Console
from tests.support.processes import wait_for

LONG = {"temperature": 0, "max_tokens": 60}


def greedy(swarm, *texts, max_tokens):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return swarm.text(messages=messages, temperature=0, max_tokens=max_tokens)


def expect_whole(console, swarm):
    console.wait_for_end()
    whole = greedy(swarm, STORY, max_tokens=LONG["max_tokens"])
    assert console.copied("Copy") == whole
    expect(console.reply).to_have_text(whole, use_inner_text=True)
    expect(console.turn).to_contain_text("Resumed")


def test_text_appears_piece_by_piece_and_only_the_gateway_is_called(page, swarm, key):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    console = Console(page, swarm.url, key)
    page.evaluate(WATCH_LENGTHS, ".markdown")
    console.set(temperature=0, max_tokens=60)
    console.ask(STORY)
    console.wait_for_end()
    expect(console.reply).to_have_text(greedy(swarm, STORY, max_tokens=60), use_inner_text=True)
    assert page.evaluate("lengths.size") > 4
    expect(console.turn).to_contain_text(re.compile(r"First token in [\d.,]+ m?s[\d.]+ tokens/s60 tokens"))
    assert all(url.startswith(f"{swarm.url}/") and key not in url for url in urls)


def test_stop_frees_the_worker_and_leaves_nothing_stored(console, swarm):
    console.add_to_requests(ignore_eos=True)
    console.ask(STORY)
    expect(console.reply).not_to_be_empty()
    swarm.wait_until(lambda status: status["workers"][0]["active"] == 1, "the worker to be busy")
    with console.page.expect_request("**/cancel") as cancel:
        console.button("Stop").click()
    expect(console.turn).to_contain_text("Stopped")
    swarm.wait_idle()
    stored = cancel.value.url.removesuffix("/cancel")
    wait_for(lambda: swarm.http.get(stored).status_code == 404, "the response to be deleted")


def test_a_reload_in_mid_reply_ends_in_the_whole_text(page, swarm, relay, key):
    console = Console(page, relay.url, key)
    console.set(**LONG)
    relay.stall_next_reply()
    console.ask(STORY)
    expect(console.reply).not_to_be_empty()
    with page.expect_request(re.compile(r"starting_after=[1-9]")):
        page.reload()
    expect_whole(console, swarm)


def test_a_dropped_connection_ends_in_the_whole_text(page, swarm, relay, key):
    console = Console(page, relay.url, key)
    console.set(**LONG)
    relay.stall_next_reply()
    console.ask(STORY)
    expect(console.reply).not_to_be_empty()
    with relay.cut():
        expect(console.turn).to_contain_text("Reconnecting")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect_whole(console, swarm)
    expect(page.locator("#health")).to_have_text("Ready")


def test_html_from_the_model_and_the_user_stays_text(console):
    markup = "<img src=x onerror='window.ran=1'> <script>window.ran=1</script> [a](javascript:window.ran=1)"
    # The schema leaves the model nothing else to say.
    console.add_to_requests(
        text={"format": {"type": "json_schema", "name": "x", "schema": {"const": markup}}}
    )
    console.ask(markup)
    expect(console.reply).to_have_text(json.dumps(markup))
    expect(console.turn.locator(".question")).to_have_text(markup)
    assert console.page.locator("#turns :is(img, script, a)").count() == 0
    assert console.page.evaluate("window.ran") is None


def test_a_conversation_goes_on_and_a_retry_replaces_the_last_reply(console, swarm):
    console.set(temperature=0, max_tokens=12)
    console.ask("My name is Ada.")
    console.wait_for_end()
    history = ["My name is Ada.", console.copied("Copy"), "What is my name?"]
    console.set(max_tokens=2)
    console.ask(history[-1])
    expect(console.turn).to_contain_text("2 tokens")
    console.set(max_tokens=10)
    console.button("Retry").click()
    expect(console.reply).to_have_text(greedy(swarm, *history, max_tokens=10))
    expect(console.page.locator(".turn")).to_have_count(2)
    console.button("New chat").click()
    console.page.reload()
    expect(console.page.get_by_text("spread over 2 nodes")).to_be_visible()


def test_the_copied_curl_and_python_give_the_same_reply(console, tmp_path, key):
    console.set(system='You\'re a "pirate".', temperature=0.9, top_k=30, seed=7, max_tokens=12)
    console.ask("What's $(touch ran) `touch ran` \\n 🌸?\nSay!")
    console.wait_for_end()
    text = console.copied("Copy")

    def output(*program, source):
        assert key not in source
        env = {**os.environ, "PETALGATE_API_KEY": key, "no_proxy": "*"}
        return subprocess.check_output([*program, "-c", source], env=env, cwd=tmp_path, text=True)

    assert output(sys.executable, source=console.copied("Copy as Python")) == text
    events = re.findall(r"data: (\{.*)", output("sh", source=console.copied("Copy as curl")))
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == text
    assert not (tmp_path / "ran").exists()


def test_a_refusal_shows_its_cause(console):
    console.ask("word " * 9000)
    expect(console.turn.get_by_role("alert")).to_contain_text(re.compile(r"tokens.*Request \w+"))


def test_the_keyboard_is_enough(page, swarm, key):
    console = Console(page, swarm.url)
    console.add_to_requests(ignore_eos=True)
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("does not know this key")
    page.keyboard.type(f"{key}\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Hello\n")
    expect(console.reply).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(console.turn).to_contain_text("Stopped")
