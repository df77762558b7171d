"""A reply through refusals, hung connections, reloads and changes of key."""

import pytest
from playwright.sync_api import expect

from tests.browser.chat_gateway import KEY, OTHER_KEY
from tests.support.processes import wait_for


def wait_released(chat, call, before):
    assert call.ended.wait(60)
    wait_for(lambda: chat.stored() <= before, "the response to be deleted")


def test_a_retry_that_is_refused_or_offline_keeps_the_reply(page, chat, chat_relay):
    key = chat.launch.keys("create", "single", max_concurrent=1)
    console = chat.open(page, chat_relay.url, key)
    chat.answer(console, "one", "Good")
    chat.post_response(key)
    rival = chat.worker.next_call()
    with page.expect_response("**/v1/responses") as refusal:
        console.button("Retry").click()
    assert refusal.value.status == 429
    expect(console.turn.get_by_role("alert")).to_be_visible()
    rival.finish()
    with chat_relay.cut():
        console.button("Retry").click()
        expect(console.turn.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(console.reply).to_have_text("Good")
    page.reload()
    assert console.copied("Copy") == "Good"

    console.button("Retry").click()
    call = chat.worker.next_call()
    expect(console.turn).to_contain_text("Reading the prompt")
    expect(console.reply).to_have_text("Good")
    call.finish("Better")
    expect(console.reply).to_have_text("Better")


@pytest.mark.parametrize("press", ["mouse", "keyboard"])
def test_pressing_stop_twice_does_not_send_the_draft(page, chat, press):
    console = chat.open(page)
    chat.begin(console, "one", "Be")
    console.message.fill("draft")
    if press == "mouse":
        console.button("Stop").dblclick()
    else:
        # The key is held down, so the second press is a repeat.
        console.button("Stop").focus()
        page.keyboard.down("Enter")
        page.keyboard.down("Enter")
    expect(console.turn).to_contain_text("Stopped")
    expect(page.locator(".question")).to_have_text(["one"])
    expect(console.message).to_have_value("draft")


@pytest.mark.parametrize("then", ["stop", "reload"])
def test_a_reply_keeps_the_key_that_began_it(page, chat, then):
    console, before = chat.open(page), chat.stored()
    call = chat.begin(console, "one", "Be")
    console.button("API key").click()
    console.give_key(OTHER_KEY)
    expect(page.get_by_role("dialog")).to_be_hidden()
    if then == "stop":
        console.button("Stop").click()
    else:
        page.reload()
        call.finish("gun")
        expect(console.reply).to_have_text("Begun")
    wait_released(chat, call, before)
    page.wait_for_function("key => !JSON.stringify(sessionStorage).includes(key)", arg=KEY)


@pytest.mark.parametrize("stall", ["stall_before_first_event", "stall_next_reply"])
def test_stop_on_a_hung_connection_stops_at_once(page, chat, chat_relay, stall):
    console, before = chat.open(page, chat_relay.url), chat.stored()
    getattr(chat_relay, stall)()
    console.ask("one")
    call = chat.worker.next_call()
    call.say("Be")
    if stall == "stall_next_reply":
        expect(console.reply).to_have_text("Be")
    # Now no request gets an answer, until the page has been loaded again.
    page.route("**/responses{,/**}", lambda route: None)
    console.button("Stop").click()
    assert "Stopped" in console.turn.text_content()
    assert console.button("Send").is_visible()
    page.goto("about:blank")
    page.unroute_all()
    page.goto(chat_relay.url)
    wait_released(chat, call, before)


def test_a_reload_before_the_first_event_resumes_the_reply(page, chat, chat_relay):
    console, before = chat.open(page, chat_relay.url), chat.stored()
    chat_relay.stall_before_first_event()
    console.ask("one")
    call = chat.worker.next_call()
    page.reload()
    call.finish("Whole")
    expect(console.reply).to_have_text("Whole")
    wait_released(chat, call, before)
    assert chat.worker.calls.empty()


def test_a_request_that_had_not_arrived_at_a_reload_is_sent_again(page, chat):
    console = chat.open(page)
    page.evaluate("() => { window.fetch = () => new Promise(() => {}) }")
    console.ask("one")
    page.reload()
    chat.worker.next_call().finish("Whole")
    expect(console.reply).to_have_text("Whole")


def test_a_tag_finds_only_its_own_keys_responses(chat):
    def post(path, key=KEY, **body):
        return chat.gateway.http.post(path, json=body, headers={"Authorization": f"Bearer {key}"})

    ids = []
    for _ in range(2):
        ids.append(chat.post_response(metadata={"petalgate_tag": "t"}))
        chat.worker.next_call().finish()
    assert len(set(ids)) == 2
    assert post("/console/responses", tag="t").json() == {"ids": ids}
    assert post("/console/responses", tag="u").json() == {"ids": []}
    assert post("/console/responses", OTHER_KEY, tag="t").json() == {"ids": []}
    assert post("/console/responses", "wrong", tag="t").status_code == 401


def test_a_key_that_is_revoked_says_so_and_takes_no_keystrokes(page, chat):
    console = chat.open(page, key=(key := chat.launch.keys("create", "leaver", "--admin")))
    chat.answer(console, "one", "**bold**")
    console.message.press_sequentially("before ")
    chat.launch.keys("revoke", "leaver")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    page.keyboard.type("after")
    expect(console.message).to_have_value("before after")
    console.button("Change key").click()
    expect(page.get_by_role("dialog")).to_contain_text("revoked")
    with page.expect_response("**/v1/models"):
        console.give_key(key)
    expect(page.get_by_role("dialog")).to_contain_text("revoked")
    console.give_key(KEY)
    expect(page.locator("#health")).to_have_text("Ready")
    expect(console.message).to_be_focused()


def test_replies_are_rendered_once_a_good_key_follows_a_bad_one(page, chat):
    console = chat.open(page)
    chat.answer(console, "one", "**bold**")
    page.evaluate("sessionStorage['petalgate.key'] = '\"bad\"'")
    page.clock.install()
    with page.expect_response("**/console/markdown"):
        page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("does not know this key")
    # Longer than any retry would go on.
    for _ in range(8):
        page.clock.run_for(10_000)
    expect(console.reply).to_have_text("**bold**")
    console.give_key(KEY)
    expect(console.reply.locator("strong")).to_have_text("bold")


def test_send_without_a_key_asks_for_one_again(page, chat):
    console = chat.open(page, key=None)
    console.button("Cancel").click()
    console.ask("one")
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(console.turn).to_have_count(0)
    console.give_key(KEY)
    expect(console.picker).to_have_value("org/name")
    expect(console.message).to_have_value("one")
