"""What the browser keeps: conversations with their settings, models and drafts."""

import json

from playwright.sync_api import expect

from tests.browser.chat_gateway import KEY, OTHER_KEY
from tests.support.processes import wait_for
from tests.support.scripted_worker import ScriptedWorker


def setting(console, name):
    return console.page.locator(f"#settings [name={name}]")


def prompt_of(request):
    return "".join(map(chr, request.prompts[0].token_ids))


def test_a_conversation_keeps_its_settings_whatever_another_tab_sets(page, chat):
    first, second = chat.open(page), chat.open(page.context.new_page())
    first.set(system="Be brief.", temperature=0.25)
    second.set(seed=7)
    page.reload()
    expect(setting(first, "system")).to_have_value("Be brief.")
    expect(setting(first, "seed")).to_have_value("")
    request = chat.answer(first, "one", "1").request
    assert "Be brief." in prompt_of(request)
    assert request.sampling.temperature == 0.25

    chat.answer(second, "two", "2")
    second.chats.get_by_text("one").click()
    expect(setting(second, "temperature")).to_have_value("0.25")
    second.chats.get_by_text("two").click()
    expect(setting(second, "temperature")).to_have_value("")
    expect(setting(second, "seed")).to_have_value("7")


def test_earlier_conversations_can_be_reopened_and_deleted(page, chat):
    console = chat.open(page)
    call = chat.begin(console, "<b>first</b>", "It goes")
    console.button("New chat").click()
    chat.answer(console, "second", "Another")
    call.finish(" on.")
    expect(console.chats.locator(".working")).to_have_count(0)
    page.close()

    console = chat.open(page.context.new_page())
    expect(console.chats.locator("span")).to_have_text(["second", "<b>first</b>"])
    console.chats.last.click()
    expect(console.reply).to_have_text("It goes on.")
    assert "It goes on." in prompt_of(chat.answer(console, "more", "More").request)
    console.page.once("dialog", lambda dialog: dialog.accept())
    console.button("Delete <b>first</b>").click()
    expect(console.turn).to_have_count(0)
    console.page.reload()
    expect(console.chats.locator("span")).to_have_text(["second"])
    kept = console.page.evaluate("JSON.stringify(localStorage)")
    assert "<b>first" not in kept
    assert KEY not in kept


def test_two_tabs_on_one_conversation_lose_nothing(page, chat):
    first, second = chat.open(page), chat.open(page.context.new_page(), key=OTHER_KEY)
    call = chat.begin(first, "one", "Be")
    # Its key cannot read the reply.
    second.chats.click()
    expect(second.turn.get_by_role("alert")).to_be_visible()
    call.finish("gun")
    expect(second.reply).to_have_text("Begun")
    chat.answer(second, "two", "Added")
    expect(page.locator(".markdown")).to_have_text(["Begun", "Added"])
    page.reload()
    expect(page.locator(".markdown")).to_have_text(["Begun", "Added"])
    expect(page.locator(".failure")).to_have_count(0)


def test_a_reply_whose_tab_was_closed_goes_on_in_another(page, chat):
    other, before = chat.open(page.context.new_page()), chat.stored()
    call = chat.begin(chat.open(page), "one", "Be")
    page.close()
    call.finish("gun")
    other.chats.click()
    expect(other.reply).to_have_text("Begun")
    wait_for(lambda: chat.stored() <= before, "the response to be deleted")


def test_a_draft_outlasts_a_reload_and_stays_with_its_conversation(page, chat):
    console = chat.open(page)
    chat.answer(console, "one", "1")
    console.message.fill("half a\nthought")
    page.reload()
    expect(console.message).to_have_value("half a\nthought")
    console.button("New chat").click()
    expect(console.message).to_have_value("")
    console.message.fill("another")
    console.chats.click()
    expect(console.message).to_have_value("half a\nthought")
    console.button("New chat").click()
    expect(console.message).to_have_value("another")


def test_full_storage_is_reported_and_the_tab_keeps_the_conversation(page, chat):
    console = chat.open(page)
    page.evaluate(
        """() => { for (let size = 2 ** 23; size >= 1; size /= 2)
            try { localStorage.setItem(size, "x".repeat(size)) } catch {} }"""
    )
    chat.answer(console, "one", "Kept")
    page.reload()
    expect(console.reply).to_have_text("Kept")
    expect(page.get_by_text("storage is full")).to_be_visible()


def test_what_the_first_release_stored_opens_whole(page, chat):
    """Its settings and theme were in localStorage. The key and the one conversation were in sessionStorage."""
    running = chat.post_response()
    chat.worker.next_call().finish("Resumed text")
    asked = {"model": "org/name", "system": "Be brief.", "sampling": {"seed": 7}}
    reply = {"settings": asked, "id": "resp_0", "cursor": 9, "reasoning": "hmm", "status": "completed"}
    turns = [
        {"question": "one", "reply": {**reply, "text": "**Done**", "over": True, "tokens": 3}},
        {"question": "two", "reply": {**reply, "id": running, "cursor": 0, "text": "", "over": False}},
    ]
    settings = {"model": "org/name", "system": "Be brief.", "seed": "7"}
    page.goto(f"{chat.gateway.url}/healthz")
    for area, name, value in [
        ("localStorage", "settings", json.dumps(settings)),
        ("localStorage", "theme", "dark"),
        ("sessionStorage", "key", json.dumps(KEY)),
        ("sessionStorage", "turns", json.dumps(turns)),
    ]:
        page.evaluate(f"value => {area}.setItem('petalgate.{name}', value)", value)
    console = chat.open(page, key=None)
    for _ in range(2):
        expect(page.locator(".markdown")).to_have_text(["Done", "Resumed text"])
        expect(page.locator(".turn").first).to_contain_text("3 tokens")
        expect(page.locator("details").first).to_contain_text("hmm")
        expect(setting(console, "system")).to_have_value("Be brief.")
        expect(setting(console, "seed")).to_have_value("7")
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(console.chats).to_have_count(1)
        page.reload()


def test_the_picker_follows_the_chat_models_and_each_conversation_keeps_its_own(page, chat):
    console = chat.open(page)
    chat.answer(console, "one", "1")
    workers = [
        ScriptedWorker(model="org/vectors", kind="MODEL_KIND_EMBEDDING"),
        other := ScriptedWorker(model="org/other"),
    ]
    try:
        for count, worker in enumerate(workers, 2):
            chat.gateway.http.post("/admin/workers", json={"address": worker.address}).raise_for_status()
            chat.gateway.wait_whole(workers=count)
        expect(console.picker.locator("option")).to_have_text(["name (org)", "other (org)"])
        console.button("New chat").click()
        console.picker.select_option("org/other")
        page.reload()
        expect(console.picker).to_have_value("org/other")
        console.ask("two")
        other.next_call().finish("from the other")
        expect(console.reply).to_have_text("from the other")
        console.chats.get_by_text("one").click()
        expect(console.picker).to_have_value("org/name")
    finally:
        for worker in workers:
            worker.die()
    expect(console.picker.locator("option")).to_have_text(["name (org)"])
    console.chats.get_by_text("two").click()
    expect(console.picker.locator(":checked")).to_have_text("Unavailable: other (org)")
