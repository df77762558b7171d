"""The example pages of the docs, from another origin."""

from playwright.sync_api import expect

from tests.browser.console import STORY, WATCH_LENGTHS


def ask(page, url, gateway, key):
    page.goto(url)
    page.evaluate(WATCH_LENGTHS, "#reply")
    for label, value in {"Gateway": gateway, "Key": key, "Question": STORY}.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button").click()


def test_the_fetch_page_streams(page, site, swarm, key):
    ask(page, f"{site}/fetch.html", swarm.url, key)
    expect(page.get_by_role("status")).to_have_text("Done")
    assert page.evaluate("lengths.size") > 4


def test_a_wrong_key_is_explained_and_another_origin_is_refused(page, site, swarm, key):
    ask(page, f"{site}/fetch.html", swarm.url, key="wrong")
    expect(page.get_by_role("status")).to_contain_text("key")
    ask(page, f"{site}/fetch.html".replace("127.0.0.1", "localhost"), swarm.url, key)
    expect(page.get_by_role("status")).to_have_text("Failed: Failed to fetch")


def test_the_eventsource_page_resumes_after_a_cut_and_a_reload(page, site, swarm, relay, key):
    # A sampled story might have no text.
    page.route(
        "**/v1/responses",
        lambda route: route.continue_(post_data={**route.request.post_data_json, "temperature": 0}),
    )
    relay.stall_next_reply()
    ask(page, f"{site}/eventsource.html", relay.url, key)
    expect(page.locator("#reply")).not_to_be_empty()
    with relay.cut():
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
    expect(page.get_by_role("status")).to_have_text("Done")
    assert b"last-event-id: " in relay.requests.lower()
    url = page.evaluate("sessionStorage.replyUrl")
    assert key not in url
    whole = swarm.http.get(url.partition("?")[0]).json()["output"][0]["content"][0]["text"]
    assert page.locator("#reply").text_content() == whole
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Done")
    assert page.locator("#reply").text_content() == whole
